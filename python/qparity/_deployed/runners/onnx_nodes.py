"""An ONNX graph's nodes, and those that ONNX Runtime fuses them into, in a trace's terms."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qparity._arrays import FLOAT32_EPSILON, Array
from qparity._deployed import graph, referee
from qparity._deployed.graph import Affine, Again, Kind, Op, Product, Value, value_of
from qparity._deployed.grids import Levels, Rearranged
from qparity._deployed.tracer import Tracer, dequantizing, normalizing

_KINDS = {
    Kind.MOVE: "Concat Slice Split Gather GatherElements GatherND Pad Tile Expand MaxPool "
    "NhwcMaxPool GlobalMaxPool ReduceMax ReduceMin DepthToSpace SpaceToDepth Trilu",
    Kind.AVERAGE: "AveragePool GlobalAveragePool ReduceMean ReduceSum",
    Kind.ROUND: "Round",
    Kind.FLOOR: "Floor Ceil",
    Kind.SELECT: "Abs Neg Sign Where Min Max Equal Less Greater LessOrEqual GreaterOrEqual And Or "
    "Not",
    Kind.POINTWISE: "Sigmoid Tanh Erf Exp Log Sqrt Pow Reciprocal Gelu HardSigmoid HardSwish "
    "LeakyRelu PRelu Elu Softplus Sin Cos",
    **{kind: kind.name.title() for kind in graph.ARITHMETIC},
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names.split()}
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_PRODUCTS = ("Conv", "FusedConv", "ConvTranspose", "Gemm", "FusedGemm", "MatMul", "FusedMatMul")
# The scale and the zero point under which a tensor's integers are read.
Units = tuple[Array, Array]
_RAW: Units = np.ones(()), np.zeros(())


@dataclasses.dataclass
class Node:
    type: str
    domain: str
    attributes: dict[str, Any]
    # An operand that is left out has no name. Those that its subgraphs read come last.
    inputs: list[str]
    outputs: list[str]
    # Makes it on the arrays of the named inputs. None if it has no form for floats.
    again: Again | None

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""


def numeric(array: Array) -> Array:
    """In a type that NumPy computes in."""
    if array.dtype.kind in "biuf" and array.dtype.type.__module__ == "numpy":
        return array
    return array.astype(np.int8 if referee.is_integer(array.dtype) else np.float32)


class Nodes:
    """Integers whose quantizer is known are held as the numbers that they stand for."""

    def __init__(self, tracer: Tracer, arrays: Callable[[str], Array]) -> None:
        self.tracer, self.array = tracer, arrays
        self.values: dict[str, Value] = {}
        self.units: dict[str, Units] = {}

    def value(self, name: str) -> Value:
        if name not in self.values:
            self.values[name] = value_of(numeric(self.array(name)))
        return self.values[name]

    def optional(self, name: str) -> Array | None:
        return self.array(name) if name else None

    def operands(self, node: Node) -> list[Value]:
        return [self.value(name) for name in node.inputs if name]

    def result(self, name: str, units: Units | None = None) -> Value:
        raw = numeric(self.array(name))
        if units is None:
            value = value_of(raw)
        else:
            scale, zero = (each.astype(np.float32) for each in units)
            value = Value(
                raw.shape, FLOAT32_EPSILON, lambda: np.asarray((raw - zero) * scale, np.float32)
            )
            self.units[name] = units
        self.values[name] = value
        return value

    def finish(self, node: Node, op: Op, units: Units | None = None) -> None:
        results = [
            self.result(name, None if at else units) for at, name in enumerate(node.outputs) if name
        ]
        self.tracer.add(op, *results)

    def rereading(self, node: Node, name: str, scale: str, zero: str, attributes: Any) -> Op:
        """From a tensor's present units to those of these names."""
        x, (before, old_zero) = self.value(name), self.units.get(name, _RAW)
        given = self.array(scale) if scale else _RAW[0], self.optional(zero)
        now, new_zero = (referee.spread(each, x.shape, attributes) for each in given)
        affine = Affine(np.asarray(now / before), np.asarray((old_zero - new_zero) * now))
        follows = [self.value(scale)] if scale and not self.value(scale).constant else []
        return Op(node.type, Kind.AFFINE, [x, *follows], affine=affine)

    def read(self, node: Node, at: int, scale: int, zero: int, **attributes: Any) -> Value:
        """The integer operand `at`, under the scale and zero point that the node has for it."""
        names = node.input(at), node.input(scale) if scale >= 0 else "", node.input(zero)
        op = self.rereading(node, *names, attributes)
        assert op.affine is not None
        x = op.inputs[0]
        if x.eps and (op.affine.gain == 1).all() and not op.affine.shift.any():
            return x
        value = self.tracer.stage(op, x.shape)
        # A kernel that reads them under other units than they were made in is a dequantizer too.
        if x.eps and not x.constant and scale >= 0:
            self.tracer.show(value)
        return value

    def levels(
        self, node: Node, shape: tuple[int, ...], scale: Array, zero: Array | None
    ) -> Levels:
        return referee.levels_of(
            shape, scale, zero, self.array(node.outputs[0]).dtype, node.attributes
        )

    def quantize(self, node: Node, x: Value, scale: int, zero: int) -> None:
        scales = self.value(node.input(scale))
        levels = self.levels(node, x.shape, scales.array, self.optional(node.input(zero)))
        inputs = [x] if scales.constant else [x, scales]
        self.finish(node, Op(node.type, Kind.QUANTIZE, inputs, levels=levels), levels[:2])

    def add(self, node: Node) -> None:
        """Any node but a fused integer kernel."""
        shape, inputs = self.array(node.outputs[0]).shape, self.operands(node)
        units = self.units.get(node.input(0))
        if node.type in ("Shape", "Size") or not inputs:
            self.value(node.outputs[0])
        elif node.type == "QuantizeLinear" and referee.is_integer(
            self.array(node.outputs[0]).dtype
        ):
            self.quantize(node, inputs[0], 1, 2)
        elif node.type == "DequantizeLinear":
            names = node.input(0), node.input(1), node.input(2)
            self.finish(node, self.rereading(node, *names, node.attributes))
        elif node.type in (*_RESHAPES, "Transpose"):
            self._view(node, inputs[0], shape, units)
        elif (
            units is not None
            and self.array(node.outputs[0]).dtype == self.array(node.input(0)).dtype
        ):
            self._on_integers(node, units, shape)
        else:
            raw = [self.raw(name) for name in node.inputs if name]
            self.finish(node, self._in_floats(node, raw, shape))

    def raw(self, name: str) -> Value:
        """With its integers as they are."""
        x = self.value(name)
        if name not in self.units:
            return x
        scale, zero = self.units[name]
        levels = self.tracer.stage(
            Op("", Kind.AFFINE, [x], affine=Affine(1 / scale, zero)), x.shape
        )
        levels.hold(numeric(self.array(name)).astype(np.float32))
        return levels

    def _view(self, node: Node, x: Value, shape: tuple[int, ...], units: Units | None) -> None:
        order = node.attributes.get("perm")

        def view(array: Array) -> Array:
            return array.transpose(order) if node.type == "Transpose" else array.reshape(shape)

        moved = units and (
            Rearranged(x.shape, view).of(units[0]),
            Rearranged(x.shape, view).of(units[1]),
        )
        result = self.result(node.outputs[0], moved)
        result.hidden = node.type != "Transpose"
        self.tracer.add(Op(node.type, Kind.VIEW, [x], lambda arrays: [view(arrays[0])]), result)

    def _on_integers(self, node: Node, units: Units, shape: tuple[int, ...]) -> None:
        """Its result is read as its operand is."""
        op, (scale, zero) = self._in_floats(node, self.operands(node), shape), units
        if scale.size > 1 and op.kind != Kind.CLAMP:
            raw = [self.raw(name) for name in node.inputs if name]
            self.finish(node, self._in_floats(node, raw, shape))
        elif op.kind == Kind.CLAMP:
            op.inputs = [self.raw(node.input(0))]
            clamped = self.tracer.stage(op, shape)
            self.finish(
                node,
                Op(node.type, Kind.AFFINE, [clamped], affine=dequantizing(scale, zero)),
                units,
            )
        elif op.kind in (Kind.MOVE, Kind.COPY):
            self.finish(node, op, units)
        else:
            levels = Levels(scale, zero, *referee.range_of(self.array(node.outputs[0]).dtype))
            x = self.tracer.stage(op, shape)
            self.finish(node, Op(node.type, Kind.QUANTIZE, [x], levels=levels), units)

    def _in_floats(self, node: Node, inputs: list[Value], shape: tuple[int, ...]) -> Op:
        name, attributes, x = node.type, node.attributes, inputs[0]
        fixed = all(each.constant for each in inputs[1:])
        if name == "Relu" or (name == "Clip" and fixed):
            given = (self.optional(node.input(at)) for at in (1, 2))
            ends = (
                (0.0 if name == "Relu" else attributes.get("min", -math.inf)),
                attributes.get("max", math.inf),
            )
            low, high = (
                end if each is None else float(each.item())
                for each, end in zip(given, ends, strict=True)
            )
            return Op(name, Kind.CLAMP, [x], limits=(low, high))
        if name == "BatchNormalization" and fixed and len(node.outputs) == 1:
            weight, bias, mean, variance = (each.array for each in inputs[1:])
            affine = normalizing(
                mean, variance, weight, bias, attributes.get("epsilon", 1e-5), 1, len(shape)
            )
            return Op(name, Kind.AFFINE, [x], affine=affine)
        if name in _PRODUCTS:
            return self.product(node, inputs, shape)
        kind = _KIND_OF.get(name, Kind.OTHER)
        if name == "Resize":
            kind = {b"nearest": Kind.MOVE, b"linear": Kind.AVERAGE}.get(
                attributes.get("mode", b"nearest"), kind
            )
        elif name == "Cast":
            to_floats = self.array(node.outputs[0]).dtype.kind == "f"
            kind = Kind.COPY if to_floats or x.grid or not x.eps else Kind.FLOOR
        elif name in ("ReorderInput", "ReorderOutput") and x.shape == shape:
            kind = Kind.COPY
        elif name == "QuantizeLinear":
            kind = Kind.SELECT
        return Op(name, kind, inputs, node.again)

    def product(self, node: Node, inputs: list[Value], shape: tuple[int, ...]) -> Op:
        by_rows = node.type.endswith("Conv") or node.attributes.get("transB")
        product = Product(
            graph.by_rows if by_rows else graph.by_columns, 1 if "Conv" in node.type else -1
        )
        if node.type == "ConvTranspose":
            product.matrix = graph.of_transposed_convolution(shape[1])
        if not shape or (
            len(inputs[1].shape) != 2 and "Conv" not in node.type and inputs[1].constant
        ):
            return Op(node.type, Kind.OTHER, inputs, node.again)
        if "activation" not in node.attributes and len(inputs) < 4:
            return Op(node.type, Kind.PRODUCT, inputs, node.again, product=product)
        inner = self.tracer.stage(Op(node.type, Kind.PRODUCT, inputs[:3], product=product), shape)
        return Op(node.type, Kind.OTHER, [inner, *inputs[3:]])
