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

    def scale(self, read: Read) -> Array | None:
        """The distance between two levels, with an axis for each along which it varies."""
        scale = _array(self.grid.scale, read)
        if scale is None:
            return None
        scale = scale[(..., *(slice(None) if step else slice(1) for step in scale.strides))]
        scale = 1 / scale if self.grid.inverted else scale
        return np.asarray(np.squeeze(scale) * self.grid.factor, np.float32, order="C")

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


def quantizers_in(calls: list[Call]) -> list[Quantizer]:
    """`calls` are those of the forward pass."""
    chains = _Chains(calls)
    found = []
    for call in calls:
        if (grid := call.dialect.grid(call)) is not None:
            found.append(Quantizer(call, grid))
        elif _rounds(call) and (quantizer := chains.around(call)) is not None:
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


def result_of(call: Call) -> Ref:
    return next(ref for _, ref in (*call.made, *call.written))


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
        before = self._to_scaling(rounding, size, lambda c: [self._makers.get(v) for v in c.reads])
        after = self._to_scaling(rounding, size, lambda call: self._readers[call.outputs[0]])
        clamps = [each for each in (*before, *after) if each.dialect.clamps(each)]
        scaling, back = (
            path[-1] if path and _factor_of(path[-1], size) else None for path in (before, after)
        )
        if back is None and (scaling is None or not clamps):
            return None
        stages = {each: "clip" for each in clamps} | {rounding: "round"}
        stages |= {call: name for call, name in ((scaling, "scale"), (back, "dequantize")) if call}
        grid = Grid(result_of(rounding), None, 1.0)
        for call, inverting in ((scaling, "mul"), (back, "div")):
            if call is not None and (found := _factor_of(call, size)) is not None:
                # As in level / 127 * peak, where the peak is what has a history.
                if isinstance(found[1], Ref) or not isinstance(grid.scale, Ref):
                    grid.scale, grid.inverted = found[1], call.dialect.arithmetic(call) == inverting
                grid.input = found[0] if call is scaling else grid.input
        grid.output = result_of(back) if scaling and back else None
        limits = [each.dialect.limits(each) for each in clamps]
        grid.lowest = max((low for low, _ in limits), default=-math.inf)
        grid.highest = min((high for _, high in limits), default=math.inf)
        return Quantizer(rounding, grid, stages)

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
                if call.dialect.clamps(call) or call.dialect.arithmetic(call):
                    paths.append([*path, call])
        return clamped
