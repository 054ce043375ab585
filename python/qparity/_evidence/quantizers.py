"""Finds the quantizers among a side's calls, by what they do and not by their modules' names."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qparity._arrays import Array
from qparity._trace import Call, Grid, Ref, Version

# How far a scaling may be from its rounding, in calls.
_REACH = 8
Read = Callable[[Ref], "Array | None"]


@dataclasses.dataclass(eq=False)
class Quantizer:
    rounding: Call
    grid: Grid
    # For one that is written out in several calls: the stage that each of those is.
    stages: dict[Call, str] = dataclasses.field(default_factory=dict)
    # The grid's scale is multiplied by each of these, or divided where it says so.
    factors: list[tuple[Ref | float, bool]] = dataclasses.field(default_factory=list)

    def scale_refs(self) -> list[Ref]:
        parts = (self.grid.scale, *(factor for factor, _ in self.factors))
        return [each for each in parts if isinstance(each, Ref)]

    def scale(self, read: Read) -> Array | None:
        """The distance between two levels, with an axis for each along which it varies."""
        scale = np.asarray(self.grid.factor, np.float64)
        for factor, divides in [(self.grid.scale, False), *self.factors]:
            if (x := _array(factor, read)) is None:
                return None
            x = x[(..., *(slice(None) if step else slice(1) for step in x.strides))]
            # Where the tensor was reshaped in between, they do not line up.
            if any(
                a != b != 1 != a for a, b in zip(x.shape[::-1], scale.shape[::-1], strict=False)
            ):
                return None
            scale = scale / x if divides else scale * x
        return np.asarray(np.squeeze(scale), np.float32, order="C")

    def unclipped(self) -> Ref | None:
        """For one that is written out: what its first clamp is given."""
        clamps = (call for call, stage in self.stages.items() if stage == "clip")
        first = min(clamps, key=lambda each: each.time, default=None)
        return first.args[0] if first and isinstance(first.args[0], Ref) else None

    def position(self, read: Read) -> Array | None:
        """The input in units of levels, before it is clipped."""
        return _array(self.unclipped(), read) if self.stages else self.inside(read).get("scale")

    def beyond(self, position: Array) -> int:
        """How many of these round to no level."""
        grid = self.grid
        return int(
            np.count_nonzero((position < grid.lowest - 0.5) | (position > grid.highest + 0.5))
        )

    def inside(self, read: Read) -> dict[str, Array]:
        """For one that is a single call: what its kernel keeps to itself, by stage."""
        grid, scale = self.grid, self.scale(read)
        x, y, zero = (_array(each, read) for each in (grid.input, grid.output, grid.zero))
        if x is None or y is None or scale is None or zero is None:
            return {}
        axes = [-1 if axis == grid.axis % x.ndim else 1 for axis in range(x.ndim)]
        scale, zero = (each.reshape(axes if each.size > 1 else ()) for each in (scale, zero))
        scaled, level = (np.asarray(each / np.float64(scale) + zero) for each in (x, y))
        # One that is switched off hands its input on.
        level = np.where(np.abs(level - level.round()) < 2**-4, level.round(), level)
        return {"scale": scaled, "clip": scaled.clip(grid.lowest, grid.highest), "round": level}


def _array(value: Ref | float | None, read: Read) -> Array | None:
    if isinstance(value, Ref):
        return read(value)
    return None if value is None else np.asarray(value)


def quantizers_in(
    calls: list[Call], also: Callable[[Call], bool] = lambda _: False
) -> list[Quantizer]:
    """`calls` are those of the forward pass. `also` says which others count as roundings."""
    chains = _Chains(calls)
    found = []
    for call in calls:
        if (grid := call.dialect.grid(call)) is not None:
            found.append(Quantizer(call, grid))
        elif (_rounds(call) or also(call)) and (quantizer := chains.around(call)) is not None:
            found.append(quantizer)
    return found


def _rounds(call: Call) -> bool:
    if not call.reads or not call.outputs:
        return False
    given, made = call.reads[0].dtype, call.outputs[0].dtype
    to_float8 = made.is_floating_point and made.itemsize == 1 < given.itemsize
    return bool(call.dialect.rounding_mode(call)) or (to_float8 and len(call.reads) == 1)


def _factor_of(call: Call, size: int) -> tuple[Ref, Ref | float] | None:
    """The tensor and the factor, if it multiplies or divides by something smaller."""
    if call.dialect.arithmetic(call) not in ("mul", "div"):
        return None
    a, b = call.args[:2]
    if (
        not (isinstance(a, Ref) and a.version.size >= size)
        and call.dialect.arithmetic(call) == "mul"
    ):
        a, b = b, a
    smaller = isinstance(b, (int, float)) or (isinstance(b, Ref) and b.version.size < size)
    return (a, b) if isinstance(a, Ref) and smaller else None


def _scalings(
    first: list[Call], size: int, onward: Callable[[Call], Any]
) -> dict[Call, tuple[Ref, Ref | float]]:
    """Those that follow one another in one layer, as in level / 127 * peak."""
    found: dict[Call, tuple[Ref, Ref | float]] = {}
    calls = first
    while len(calls) == 1 and (operands := _factor_of(calls[0], size)) is not None:
        found[calls[0]] = operands
        layer = calls[0].place.layer
        calls = [c for c in onward(calls[0]) if c and c.outputs and c.outputs[0].size == size]
        if any(each.place.layer != layer for each in calls):
            break
    return found


def result_of(call: Call) -> Ref:
    return call.results()[0]


class _Chains:
    def __init__(self, calls: list[Call]) -> None:
        self._makers = {version: call for call in calls for version in call.outputs}
        self._readers: dict[Version, list[Call]] = collections.defaultdict(list)
        for call in calls:
            for version in call.reads:
                self._readers[version].append(call)

    def around(self, rounding: Call) -> Quantizer | None:
        """It has to be scaled back, or else to be both scaled and clamped."""
        size = rounding.outputs[0].size
        before = self._to_scaling(rounding, size, self._makers_of)
        after = self._to_scaling(rounding, size, self._readers_of)
        clamps = [each for each in (*before, *after) if each.dialect.clamps(each)]
        scaling = _scalings(before[-1:], size, self._makers_of)
        back = _scalings(after[-1:], size, self._readers_of)
        if not back and not (scaling and clamps):
            return None
        stages = {each: "clip" for each in clamps} | {rounding: "round"}
        stages |= dict.fromkeys(scaling, "scale") | dict.fromkeys(back, "dequantize")
        given = list(scaling.values())[-1][0] if scaling else result_of(rounding)
        grid = Grid(given, result_of(list(back)[-1]) if scaling and back else None, 1.0)
        factors = [
            (factor, call.dialect.arithmetic(call) == ("div" if back else "mul"))
            for call, (_, factor) in (back or scaling).items()
        ]
        limits = [each.dialect.limits(each) for each in clamps]
        grid.lowest = max((low for low, _ in limits), default=-math.inf)
        grid.highest = min((high for _, high in limits), default=math.inf)
        return Quantizer(rounding, grid, stages, factors)

    def _makers_of(self, call: Call) -> list[Call | None]:
        return [self._makers.get(each) for each in call.reads]

    def _readers_of(self, call: Call) -> list[Call]:
        return self._readers[call.outputs[0]]

    def _to_scaling(self, start: Call, size: int, onward: Callable[[Call], Any]) -> list[Call]:
        """The shortest way to one. If there is none, to a clamp."""
        paths, seen, clamped = collections.deque([[start]]), {start}, []
        while paths and len(path := paths.popleft()) <= _REACH:
            for call in onward(path[-1]):
                if call is None or call in seen or not call.outputs or call.outputs[0].size != size:
                    continue
                seen.add(call)
                if _factor_of(call, size):
                    return [*path[1:], call]
                if call.dialect.clamps(call):
                    clamped = [*path[1:], call]
                # A zero point is a rounded quotient of two tensors of one size.
                if call.dialect.clamps(call) or call.dialect.arithmetic(call) in ("keep", "mul"):
                    paths.append([*path, call])
        return clamped
