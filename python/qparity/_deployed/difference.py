"""One thing in which a deployed model differs from the trained one."""

from __future__ import annotations

import dataclasses

from qparity._arrays import Array
from qparity._deployed.causes.levels import Cause, Quantized
from qparity._deployed.causes.weights import WeightPair
from qparity._deployed.graph import Op, Value
from qparity._deployed.pairs import Pair
from qparity._keys import ROOT


@dataclasses.dataclass
class Difference:
    # What differs. A Pair that has passed stands for its two quantizers.
    what: Pair | WeightPair
    # The trained side's op, which gives the layer and the line, and the deployed side's.
    op: Op | None
    their_op: Op | None
    cause: Cause | None = None
    # For quantizers: the name of the setting, and each side's.
    setting: tuple[str, Array, Array] | None = None
    # Whether the deployed kernel is wrong on its own operands; or the trained side is to blame.
    wrong_kernel: bool = False
    trained_sides: bool = False
    # For a range: whether it is unknown if any input reaches the part that differs.
    doubtful: bool = False
    # The layers in which the same fault could show under other fusions.
    near: set[str] = dataclasses.field(default_factory=set)

    @property
    def layer(self) -> str:
        extra = self.cause is not None and self.cause.id == "extra-quantizer"
        own = self.op.layer if self.op else ROOT
        # Only the deployed side has a layer for a quantizer that training lacked.
        return (
            extra and isinstance(self.what, Pair) and self.their_op and self.their_op.layer
        ) or own

    @property
    def order(self) -> int:
        return self.op.order if self.op else 0


def quantized(value: Value, array: Array, pair: Pair | None = None) -> Quantized:
    if value.grid is None or not value.grid.is_scaled:
        return Quantized(array)
    parts = value.grid.step(), *value.grid.ends()
    return Quantized(array, *(parts if pair is None else map(pair.aligned, parts)))
