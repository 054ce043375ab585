"""The user's layer that each op serves, and the keys of the tensors that are compared."""

from __future__ import annotations

import collections
import re

from qparity._deployed.graph import Kind, Op, Trace, Value
from qparity._keys import ROOT, numbered

# The names under which tools hang a quantizer into a layer.
_INSERTED = re.compile(
    r"(^|\.)(activation_post_process(_\d+)?|weight_fake_quant|\w+_fake_quantizer|_fake_quant_\w+"
    r"|(input|weight|bias|output|act)_quant|(activation|weight)_quanter|_observe[dr])(\..*|$)"
)
# Their last part says nothing that the layer's name does not.
_OF_THE_OUTPUT = re.compile(r"(^|\.)activation_post_process.*")
_FOLLOWING = (
    Kind.VIEW,
    Kind.COPY,
    Kind.CLAMP,
    Kind.AFFINE,
    Kind.ADD,
    Kind.MUL,
    Kind.DIV,
    Kind.QUANTIZE,
)


def serving(module: str) -> str:
    """Empty for a quantizer that a tool has put at the top of a flat graph."""
    return _INSERTED.sub("", module)


def place(trace: Trace) -> None:
    """Gives a layer to each op that has none: that of what it follows, or else of what it feeds."""
    for op in trace.ops:
        maker = next((each.op for each in op.inputs if not each.constant), None)
        unplaced = not op.layer
        while unplaced and maker is not None:
            # What has been quantized already, or belongs to no layer, is quantized for its reader.
            again = op.kind == Kind.QUANTIZE and (
                maker.kind == Kind.QUANTIZE or maker.layer == ROOT
            )
            op.layer = "" if again else maker.layer or op.layer
            data = [each for each in maker.inputs if not each.constant]
            unplaced = (
                not again and op.kind != Kind.VIEW and maker.kind in _FOLLOWING and len(data) == 1
            )
            maker = data[0].op if data else None
    for op in reversed(trace.ops):
        op.layer = op.layer or ROOT
        for maker in (each.op for each in op.inputs):
            if maker is not None and not maker.layer:
                maker.layer = op.layer


def main_op(ops: list[Op]) -> Op:
    """The first that does more than arrange values."""
    return next((op for op in ops if op.kind not in (Kind.INPUT, Kind.VIEW, Kind.COPY)), ops[-1])


class Keys:
    def __init__(self, trace: Trace) -> None:
        self._counts: collections.Counter[str] = collections.Counter()
        self._inputs = {
            op.inputs[0].base
            for op in trace.ops
            if op.weight and (x := op.inputs[0].base.op) and x.layer == op.layer
        }

    def new(self, layer: str, name: str) -> str:
        key = f"{layer}/{name}"
        self._counts[key] += 1
        return numbered(key, self._counts[key])

    def of(self, value: Value) -> str:
        assert value.op is not None
        if value in self._inputs or value.op.kind == Kind.INPUT:
            return self.new(value.op.layer, "input")
        module = _OF_THE_OUTPUT.sub("", value.op.module)
        return self.new(
            module if module.startswith(value.op.layer + ".") else value.op.layer, "output"
        )
