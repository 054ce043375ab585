"""Settings that gave the same on this batch, but would not on another."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from qparity._arrays import FLOAT32_EPSILON
from qparity._calls.arrays import HUGE
from qparity._deployed import quantizers
from qparity._deployed.causes import levels
from qparity._deployed.causes.levels import Case, Cause
from qparity._deployed.difference import Difference, quantized
from qparity._deployed.graph import Kind, Op, Value
from qparity._deployed.grids import Levels
from qparity._deployed.meeting import Meeting
from qparity._deployed.pairs import Pair
from qparity._deployed.pool import Reading


class Unreached:
    def __init__(self, meeting: Meeting) -> None:
        self._meeting, self._follower = meeting, meeting.follower
        # The layers whose range is one level off.
        self.one_level_wider: list[str] = []

    def of_quantizers(self) -> Iterator[Difference]:
        equals: dict[Reading, list[Pair]] = {}
        for pair in (
            each for each in self._follower.pairs if each.passed and _is_comparable(each.own)
        ):
            for reading in self._follower.partners[pair.own]:
                if _is_comparable(reading.value):
                    equals.setdefault(reading, []).append(pair)
        feeding = self._follower.weights.inputs()
        for reading, pairs in equals.items():
            # Several layers may quantize one tensor alike.
            rounding = reading.value.grid and reading.value.grid.rounding
            own = [p for p in pairs if p.own.grid and (p.own.grid.rounding, rounding) in feeding]
            found = [self._of_settings(each, reading) for each in own or pairs]
            if all(found):
                yield from filter(None, found[:1])

    def _of_settings(self, pair: Pair, reading: Reading) -> Difference | None:
        pair = dataclasses.replace(pair, reading=reading)
        assert pair.own.grid is not None and reading.value.grid is not None
        own, theirs = quantized(pair.own, pair.mine), quantized(reading.value, pair.other, pair)
        assert own.step is not None and theirs.step is not None
        ops = pair.own.grid.rounding, reading.value.grid.rounding
        case = Case(own, theirs, None, 0.0, max(pair.own.eps, FLOAT32_EPSILON), False)
        if levels.scales_differ(own.step, theirs.step, case.eps).any():
            # Levels of a coarser grid lie on a finer one too.
            if quantizers.keeps_its_inputs_grid(pair.own) or len(self._grids_of(pair.own)) > 1:
                return None
            return Difference(
                pair, *ops, levels.other_scale(case), ("scale", own.step, theirs.step)
            )
        cause = levels.other_range(own, theirs)
        if cause is None or not np.isfinite(theirs.high - theirs.low).all():
            return None
        ends = [np.stack(np.broadcast_arrays(each.low, each.high)) for each in (own, theirs)]
        if moved := _moved_zero(pair.own.grid.levels, reading.value.grid.levels):
            cause = Cause("zero-point", f"its zero point is {moved:+g} from training's")
        doubtful = False
        if cause.id != "zero-point":
            doubtful = quantizers.within_reach(ends[0], pair.own.grid) is None
            guesses = (quantizers.within_reach(e, pair.own.grid, guess=True) for e in ends)
            mine, shared = (e if g is None else g for e, g in zip(ends, guesses, strict=True))
            other = quantizers.within_reach(ends[1], reading.value.grid, guess=doubtful)
            # An op that is not understood may have clamped it.
            if other is None and quantizers.keeps_its_inputs_grid(reading.value):
                return None
            levels_apart = (
                np.abs(mine - (shared if other is None else other)).max() / own.step.min()
            )
            if 0.5 < levels_apart < 1.5:
                self.one_level_wider.append(ops[0].layer)
            if levels_apart < 1.5:
                return None
        return Difference(pair, *ops, cause, ("range", ends[0], ends[1]), doubtful=doubtful)

    def _grids_of(self, own: Value) -> set[float]:
        partners = (each.value.grid for each in self._follower.partners[own])
        return {float(each.step().max()) for each in partners if each and each.is_scaled}

    def of_ends(self) -> Iterator[Difference]:
        """A clamp or a quantizer that one side lacks, before a product or an output."""
        passed = {each.own: each for each in self._follower.pairs if each.passed}
        matches = (each for each in self._follower.weights.matches if each.own.in_product)
        equal = [
            (each.own.op.inputs[0], each.theirs.op.inputs[0]) for each in matches if each.placed
        ]
        equal += ((each.own, each.theirs) for each in self._meeting.outputs.values() if each.passed)
        for own, theirs in equal:
            if own.base not in passed or own.constant:
                continue
            mine, other = quantizers.reach(own), quantizers.reach(theirs)
            if (doubtful := mine is None or other is None) and _follow_one_function(own, theirs):
                mine, other = (quantizers.reach(each, guess=True) for each in (own, theirs))
            if mine is None or other is None or (doubtful and passed[own.base].requantized):
                continue
            ends = np.array([mine, other])
            ends[np.abs(ends) > HUGE] *= np.inf
            differ = np.isinf(ends[0]) != np.isinf(ends[1])
            ops = _last_limit(own), _last_limit(theirs)
            if not any(op.outputs[0].grid for op in ops) and all(
                op.kind == Kind.CLAMP for op in ops
            ):
                differ = ~np.isclose(*ends, rtol=8 * max(own.eps, theirs.eps), atol=0)
            if differ.any():
                cause = Cause("level-range", levels.clipping(*ends))
                if own.grid and own.grid.rounding and theirs.grid is None:
                    said = "it lacks a quantizer of training's, on whose levels this batch lies"
                    cause = Cause("left-in-float", said)
                setting = "range", ends[0], ends[1]
                yield Difference(passed[own.base], *ops, cause, setting, doubtful=doubtful)


def _follow_one_function(own: Value, theirs: Value) -> bool:
    """As opposed to a kernel into which a runtime has fused the limit."""
    kind = _kind_before_limits(own)
    functions = Kind.POINTWISE, Kind.SELECT, Kind.MUL, Kind.DIV, Kind.SUB, Kind.OTHER
    return kind in functions and kind == _kind_before_limits(theirs)


def _kind_before_limits(value: Value) -> Kind | None:
    while (op := value.op) is not None:
        if value.grid is not None and value.grid.origin is not None:
            value = value.grid.origin
        elif (mapping := quantizers.mapping_of(op)) is not None:
            value = mapping[0]
        elif op.kind in (Kind.VIEW, Kind.COPY, Kind.CLAMP):
            value = op.inputs[0]
        else:
            return op.kind
    return None


def _last_limit(value: Value) -> Op:
    """The op that made it, before any that only move or scale it."""
    while True:
        op = value.op
        assert op is not None
        mapping = quantizers.mapping_of(op)
        if mapping is None and op.kind not in (Kind.VIEW, Kind.COPY, Kind.MOVE):
            return op
        value = mapping[0] if mapping else op.inputs[0]
        if value.op is None:
            return op


def _moved_zero(own: Levels | None, theirs: Levels | None) -> float:
    """Between two quantizers with as many levels, whatever clamps them afterwards."""
    if own is None or theirs is None or own.highest - own.lowest != theirs.highest - theirs.lowest:
        return 0.0
    moves = np.ravel(theirs.zero - theirs.lowest) - np.ravel(own.zero - own.lowest)
    return float(moves[np.abs(moves).argmax()])


def _is_comparable(value: Value) -> bool:
    grid = value.grid
    whole = grid is not None and grid.rounding and grid.fresh and grid.static and grid.is_scaled
    return bool(whole) and not value.unfinished
