"""Traces an ONNX graph: from a runtime's tensors, or by running it node by node."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnxruntime

from qparity._arrays import Array
from qparity._deployed import layers, referee
from qparity._deployed.graph import Value
from qparity._deployed.runners.onnx_blocks import Blocks
from qparity._deployed.runners.onnx_integers import KERNELS
from qparity._deployed.runners.onnx_nodes import Node, Nodes, Units, numeric
from qparity._deployed.tracer import Tracer
from qparity._keys import escaped


def _outer_names(node: Any) -> Iterator[str]:
    for graph in (each.g for each in node.attribute if each.type == onnx.AttributeProto.GRAPH):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        for inner in graph.node:
            yield from (name for name in (*inner.input, *_outer_names(inner)) if name not in own)
            own.update(inner.output)


def _module_of(node: Any) -> str:
    """From what exporters note, such as `/layer1/layer1.0/conv1/Conv`."""
    scopes = next(
        (each.value for each in node.metadata_props if each.key.endswith("name_scopes")), ""
    )
    if paths := re.findall(r"'([^']*)'", scopes)[:-1]:
        return escaped(paths[-1])
    *parts, last = node.name.strip("/").split("/")
    kept = (
        [a for a, b in zip(parts, [*parts[1:], ""], strict=True) if not b.startswith(a + ".")]
        if parts
        else [last]
    )
    return escaped(".".join(kept))


class Graph:
    def __init__(self, model: Any) -> None:
        self._model = model
        self.arrays = {
            each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer
        }
        self.outputs = [each.name for each in model.graph.output]
        self._nodes = [(each, self._node(each)) for each in model.graph.node]
        fixed = set(self.arrays)
        for _, node in self._nodes:
            if fixed.issuperset(filter(None, node.inputs)) and not node.type.startswith("Random"):
                fixed.update(node.outputs)
        # What does not depend on the batch, and the values that an earlier trace made of that.
        self.fixed = fixed
        self._values: dict[str, Value] = {}
        self._units: dict[str, Units] = {}

    def _node(self, proto: Any) -> Node:
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in proto.attribute}
        inputs = [*proto.input, *dict.fromkeys(_outer_names(proto))]
        node = Node(proto.op_type, proto.domain, attributes, inputs, [*proto.output], None)
        if not proto.domain:
            names = tuple(filter(None, inputs))
            node.again = lambda arrays: list(
                map(numeric, self._compute(proto, node, dict(zip(names, arrays, strict=True))))
            )
        return node

    def _compute(self, proto: Any, node: Node, given: dict[str, Array]) -> list[Array]:
        """The quantized ops by the referee, since a runtime's kernels for them may be wrong."""
        if node.type in referee.OPS and not node.attributes.get("channels_last"):
            result = referee.OPS[node.type](node.attributes, *map(given.get, node.inputs))
            return result if isinstance(result, list) else [result]
        if node.type == "Constant" and "value" in node.attributes:
            return [onnx.numpy_helper.to_array(node.attributes["value"])]
        types = tuple((name, each.dtype) for name, each in given.items())
        feeds = {name: np.asarray(each, order="C") for name, each in given.items()}
        return list(_alone(proto.SerializeToString(), self._opsets, types).run(None, feeds))

    @functools.cached_property
    def _opsets(self) -> tuple[tuple[str, int], ...]:
        return tuple((each.domain, each.version) for each in self._model.opset_import)

    def trace(
        self, tracer: Tracer, feeds: dict[str, Array], results: dict[str, Array]
    ) -> dict[str, Value]:
        """Gives the outputs. A result that is not among `results` is computed here."""
        arrays, listener, blocks = self.arrays | feeds | results, tracer.listener, Blocks()
        nodes = Nodes(tracer, arrays.__getitem__)
        if listener is None:
            nodes.values, nodes.units = dict(self._values), dict(self._units)
        for name in feeds:
            tracer.given(nodes.value(name))
            _follow(nodes, arrays, name)
        for proto, node in self._nodes:
            if node.outputs[0] in nodes.values:
                continue
            tracer.module = _module_of(proto) if listener else ""
            tracer.layer = layers.serving(tracer.module)
            names = [*filter(None, node.outputs)]
            if listener is not None and node.outputs[0] not in self.fixed:
                for name in filter(None, node.inputs):
                    if (value := nodes.value(name)).constant and (
                        array := listener.before(value)
                    ) is not None:
                        value.hold(array)
                        arrays[name] = _stored(array, nodes.units.get(name), arrays[name].dtype)
            if not all(name in arrays for name in names):
                given = {name: arrays[name] for name in node.inputs if name}
                arrays.update(zip(names, self._compute(proto, node, given), strict=False))
            node, first = (
                dataclasses.replace(node, inputs=[*node.inputs]),
                len(tracer.trace.results),
            )
            blocks.take_out(node, arrays)
            KERNELS.get(node.type, Nodes.add)(nodes, node)
            for name in (each for each in names if nodes.values[each].number >= first):
                _follow(nodes, arrays, name)
        if listener is None and not self._values:
            self._values = {
                name: each
                for name, each in nodes.values.items()
                if name.removesuffix(" unpacked") in self.fixed
            }
            self._units = {name: each for name, each in nodes.units.items() if name in self.fixed}
            self.arrays |= {name: each for name, each in results.items() if name in self.fixed}
        return {name: nodes.raw(name) for name in self.outputs}


def _follow(nodes: Nodes, arrays: dict[str, Array], name: str) -> None:
    value, listener = nodes.values[name], nodes.tracer.listener
    if listener is not None and (array := listener.after(value)) is not None:
        value.hold(np.array(array))
        arrays[name] = _stored(value.array, nodes.units.get(name), arrays[name].dtype)


def _stored(array: Array, units: Units | None, dtype: Any) -> Array:
    return (array if units is None else np.rint(array / units[0] + units[1])).astype(dtype)


@functools.lru_cache(maxsize=1024)
def _alone(
    node: bytes, opsets: tuple[tuple[str, int], ...], types: tuple[tuple[str, Any], ...]
) -> Any:
    """A session of one node."""
    helper, proto = onnx.helper, onnx.NodeProto.FromString(node)
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each), None)
        for name, each in types
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in proto.output if name]
    imports = [helper.make_opsetid(*each) for each in opsets]
    model = helper.make_model(
        helper.make_graph([proto], "node", inputs, outputs), opset_imports=imports, ir_version=10
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
