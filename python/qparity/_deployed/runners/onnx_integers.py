"""ONNX's and ONNX Runtime's integer kernels, each as the float op that it stands for."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from qparity._arrays import Array
from qparity._deployed import graph, referee
from qparity._deployed.graph import Kind, Op, Product, Value
from qparity._deployed.grids import along
from qparity._deployed.runners.onnx_nodes import Node, Nodes


def _shape(nodes: Nodes, node: Node) -> tuple[int, ...]:
    return tuple(nodes.array(node.outputs[0]).shape)


def _turned(nodes: Nodes, x: Value, source: int, target: int) -> Value:
    shape = np.moveaxis(np.broadcast_to(0, x.shape), source, target).shape
    return nodes.tracer.view(x, shape, lambda array: np.moveaxis(array, source, target))


def _bias(nodes: Nodes, node: Node, at: int, scales: tuple[int, int]) -> list[Value]:
    if not node.input(at):
        return []
    a, b = (nodes.array(node.input(each)).astype(np.float64).ravel() for each in scales)
    return [nodes.tracer.stored(node.type, nodes.array(node.input(at)), a * b, np.zeros(()))]


def _matmul(node: Node, inputs: list[Value], in_integers: bool = True) -> Op:
    turned, alpha = node.attributes.get("transB"), node.attributes.get("alpha", 1.0)

    def again(arrays: list[Array]) -> list[Array]:
        x, weight, *bias = arrays
        x = x.T if node.attributes.get("transA") else x
        return [alpha * (x @ (weight.T if turned else weight) + sum(bias))]

    if len(inputs[1].shape) != 2 and inputs[1].constant:
        return Op(node.type, Kind.OTHER, inputs, again)
    product = Product(graph.by_rows if turned else graph.by_columns, -1, in_integers)
    return Op(node.type, Kind.PRODUCT, inputs, again, product=product)


def _convolution(node: Node, inputs: list[Value]) -> Op:
    window = referee.window_of(node.attributes, inputs[0].shape[2:], inputs[1].shape[2:])

    def again(arrays: list[Array]) -> list[Array]:
        sums = referee.convolve(arrays[0], arrays[1], window)
        return [sums + sum(along(each, 1, sums.ndim).astype(sums.dtype) for each in arrays[2:])]

    return Op(
        node.type, Kind.PRODUCT, inputs, again, product=Product(graph.by_rows, 1, True, window)
    )


def _linear_convolution(nodes: Nodes, node: Node) -> None:
    x, shape, last = (
        nodes.read(node, 0, 1, 2),
        _shape(nodes, node),
        node.attributes.get("channels_last"),
    )
    inputs = [_turned(nodes, x, -1, 1) if last else x, nodes.read(node, 3, 4, 5, axis=0)]
    op = _convolution(node, inputs + _bias(nodes, node, 8, (1, 4)))
    if not last:
        nodes.quantize(node, nodes.tracer.stage(op, shape), 6, 7)
        return
    # The result is offered with its channels where the trained side has them.
    sums = nodes.tracer.stage(op, (shape[0], shape[-1], *shape[1:-1]))
    levels = nodes.levels(node, shape, nodes.array(node.input(6)), nodes.optional(node.input(7)))
    stored = nodes.result(node.outputs[0], levels[:2])
    result = Value(sums.shape, stored.eps, lambda: np.moveaxis(stored.array, -1, 1))
    nodes.tracer.add(Op(node.type, Kind.QUANTIZE, [sums], levels=levels), result)
    nodes.values[node.outputs[0]] = _turned(nodes, result, 1, -1)


def _linear_matmul(nodes: Nodes, node: Node) -> None:
    op = _matmul(node, [nodes.read(node, 0, 1, 2, axis=-2), nodes.read(node, 3, 4, 5, axis=-1)])
    nodes.quantize(node, nodes.tracer.stage(op, _shape(nodes, node)), 6, 7)


def _gemm(nodes: Nodes, node: Node) -> None:
    weight = nodes.read(node, 3, 4, 5, axis=0 if node.attributes.get("transB") else 1)
    op = _matmul(node, [nodes.read(node, 0, 1, 2), weight, *_bias(nodes, node, 6, (1, 4))])
    if node.input(7):
        nodes.quantize(node, nodes.tracer.stage(op, _shape(nodes, node)), 7, 8)
    else:
        _finish_in_floats(nodes, node, op)


def _finish_in_floats(nodes: Nodes, node: Node, op: Op) -> None:
    """As a stage and a copy, so that the kernel's result can be held to its sums."""
    sums = nodes.tracer.stage(op, _shape(nodes, node))
    nodes.finish(
        node, Op(node.type, Kind.AFFINE, [sums], affine=graph.Affine(np.ones(()), np.zeros(())))
    )


def _integer_sums(nodes: Nodes, node: Node) -> None:
    conv = node.type == "ConvInteger"
    inputs = [
        nodes.read(node, 0, -1, 2, axis=-2),
        nodes.read(node, 1, -1, 3, axis=0 if conv else -1),
    ]
    op = _convolution(node, inputs) if conv else _matmul(node, inputs)
    _finish_in_floats(nodes, node, op)


def _matmul_to_float(nodes: Nodes, node: Node) -> None:
    inputs = [nodes.read(node, 0, 2, 4), nodes.read(node, 1, 3, 5, axis=-1)]
    bias = [nodes.value(node.input(6))] if node.input(6) else []
    _finish_in_floats(nodes, node, _matmul(node, inputs + bias))


def _dynamic_quantizer(nodes: Nodes, node: Node, x: Value, scale: Array, zero: Array) -> Op:
    peak = Op(
        node.type, Kind.MOVE, [x], lambda arrays: [np.asarray(np.abs(arrays[0]).max(initial=0))]
    )
    levels = referee.levels_of(x.shape, scale, zero, zero.dtype, {})
    return Op(node.type, Kind.QUANTIZE, [x, nodes.tracer.stage(peak, ())], levels=levels)


def _quantize_dynamically(nodes: Nodes, node: Node) -> None:
    x, (name, scale, zero) = nodes.value(node.input(0)), node.outputs
    op = _dynamic_quantizer(nodes, node, x, nodes.array(scale), nodes.array(zero))
    assert op.levels is not None
    nodes.tracer.add(op, nodes.result(name, op.levels[:2]))

    def again(arrays: list[Array]) -> list[Array]:
        return list(referee.OPS[node.type]({}, arrays[0])[1:])

    nodes.tracer.add(Op(node.type, Kind.OTHER, [x], again), nodes.result(scale), nodes.result(zero))


def _dynamic_matmul(nodes: Nodes, node: Node) -> None:
    inputs = [nodes.value(node.input(0)), nodes.read(node, 1, 2, 3, axis=-1)]
    bias = [nodes.value(node.input(4))] if node.input(4) else []
    nodes.finish(node, _matmul(node, inputs + bias, in_integers=False))


def _unpacked(packed: Array, rows: int, bits: int) -> Array:
    parts = packed.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray(parts & (2**bits - 1)).reshape(rows, -1)


def _matmul_of_few_bits(nodes: Nodes, node: Node) -> None:
    depth, rows, bits, block = (node.attributes[each] for each in ("K", "N", "bits", "block_size"))
    weight = nodes.values.get(key := f"{node.input(1)} unpacked")
    if weight is None:
        groups, zero = np.arange(depth) // block, nodes.optional(node.input(3))
        if zero is not None:
            zero = (
                _unpacked(zero, rows, bits) if zero.dtype == np.uint8 else zero.reshape(rows, -1)
            )[:, groups].T
        levels = _unpacked(nodes.array(node.input(1)), rows, bits)[:, :depth].T
        scale = nodes.array(node.input(2)).reshape(rows, -1)[:, groups].T
        zero = np.asarray(2.0 ** (bits - 1)) if zero is None else zero.astype(np.float32)
        weight = nodes.values[key] = nodes.tracer.stored(
            node.type, levels, scale.astype(np.float32), zero
        )
    bias = [nodes.value(node.input(5))] if node.input(5) else []
    nodes.finish(
        node, _matmul(node, [nodes.value(node.input(0)), weight, *bias], in_integers=False)
    )


def _requantizing(first: int, scale: int | None) -> Callable[[Nodes, Node], None]:
    """For a kernel whose operands come in threes from `first` on. The result's scale and zero
    point follow them, unless `scale` gives their place."""

    def add(nodes: Nodes, node: Node) -> None:
        places = [*range(first, len(node.inputs) - 2, 3)]
        inputs = [nodes.read(node, at, at + 1, at + 2) for at in places]
        kind = {"QLinearAdd": Kind.ADD, "QLinearMul": Kind.MUL}.get(node.type, Kind.OTHER)
        x = nodes.tracer.stage(Op(node.type, kind, inputs), _shape(nodes, node))
        at = places[-1] + 3 if scale is None else scale
        nodes.quantize(node, x, at, at + 1)

    return add


_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool", "ReduceMean")
KERNELS: dict[str, Callable[[Nodes, Node], None]] = {
    "QLinearConv": _linear_convolution,
    "QLinearMatMul": _linear_matmul,
    "QGemm": _gemm,
    "ConvInteger": _integer_sums,
    "MatMulInteger": _integer_sums,
    "MatMulIntegerToFloat": _matmul_to_float,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulNBits": _matmul_of_few_bits,
    "QLinearConcat": _requantizing(2, 0),
    "QLinearWhere": _requantizing(1, None),
    **{f"QLinear{name}": _requantizing(0, None) for name in ("Add", "Mul", *_UNARY)},
}
