"""What a meeting has shown: its differences, each in its layer and with its cause."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from qparity._arrays import FLOAT32_EPSILON, Array
from qparity._deployed import layers, quantizers
from qparity._deployed.bounds import bound_of
from qparity._deployed.causes import kernels, levels
from qparity._deployed.causes.levels import Case, Cause, Quantized
from qparity._deployed.causes.stretches import Stretch
from qparity._deployed.causes.weights import WeightPair
from qparity._deployed.counterparts import accounted_for
from qparity._deployed.graph import Op, Value, ancestors
from qparity._deployed.meeting import Meeting
from qparity._deployed.pairs import Pair
from qparity._deployed.pool import Reading
from qparity._keys import ROOT, is_within, layer_of

_HALF_EPSILON = 2.0**-7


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
    # Whether the deployed kernel is not what its own operands give; or the trained side is to blame.
    wrong_kernel: bool = False
    trained_sides: bool = False

    @property
    def layer(self) -> str:
        return self.op.layer if self.op else ROOT

    @property
    def order(self) -> int:
        return self.op.order if self.op else 0


def _quantized(value: Value, array: Array, pair: Pair | None = None) -> Quantized:
    if value.grid is None or not value.grid.is_scaled:
        return Quantized(array)
    parts = value.grid.step(), *value.grid.ends()
    return Quantized(array, *(parts if pair is None else map(pair.aligned, parts)))


class Review:
    def __init__(self, meeting: Meeting, moved_state: dict[str, Array]) -> None:
        """`moved_state` is as the trained side's Runner gives it."""
        self._meeting, self._follower, self._moved = meeting, meeting.follower, moved_state
        self._readers = meeting.own.readers(), meeting.theirs.readers()
        self.weights = [WeightPair(each, *self._readers) for each in self._follower.weights.matches]
        self.notes: list[str] = []

    def differences(self) -> list[Difference]:
        found = [self._of_weights(each) for each in self.weights if each.is_a_finding]
        # A weight's difference is reported once, though it shows in the layer's output too.
        reported = {id(each.what) for each in found}
        for pair in (*self._follower.pairs, *self._meeting.outputs.values()):
            for each in self._of_values(pair) if not pair.passed else ():
                if id(each.what) not in reported:
                    reported.add(id(each.what))
                    found.append(each)
        differing = {each.what.own for each in found if isinstance(each.what, Pair)}
        found += (each for each in self._of_quantizers() if each.op and each.op.outputs[0] not in differing)
        for each in found:
            self._blame_an_observer(each)
        return sorted(found, key=lambda each: each.order)

    def _of_weights(self, pair: WeightPair) -> Difference:
        own, theirs = pair.match.own, pair.match.theirs
        rounding = theirs.value.grid.rounding if theirs.value.grid else None
        return Difference(pair, own.op, rounding or theirs.op, pair.explain())

    @functools.cached_property
    def _sound(self) -> tuple[set[Value], set[Value]]:
        """Each side's values that lead to one which has passed."""
        failed = [each for each in self._follower.pairs if not each.passed]
        own = self._follower.partners.keys() - {each.own for each in failed}
        theirs = self._follower.explained - {each.theirs for each in failed}
        return accounted_for(self._meeting.own, own), accounted_for(self._meeting.theirs, theirs)

    def _of_values(self, pair: Pair) -> Iterator[Difference]:
        ops = self._follower.stretch(pair.own)
        explained = self._follower.explained
        their_ops = ancestors([pair.theirs], lambda each: each.constant or each in explained)
        suspects = [
            [op for op in each if op.outputs[0] not in sound and op.name] or each[-1:]
            for each, sound in zip((ops, their_ops), self._sound, strict=True)
        ]
        op, their_op = (layers.main_op(each) if each else None for each in suspects)
        # It has gone on from an equal value, and what differs came after that.
        if len(self._follower.partners.get(pair.own, ())) > 1:
            ops, op = [], pair.own.op
        wrong = next(((o, w) for o in their_ops if (w := kernels.wrong_elements(o)) is not None and w.any()), None)
        if wrong is not None and kernels.saturates(*wrong):
            text = "its int8 kernel adds two products in 16 bits, as on x86 without VNNI, and saturates"
            yield Difference(pair, op, wrong[0], Cause("int8-saturation", text), wrong_kernel=True)
            return
        if cause := self._of_one_quantizer(pair):
            own, theirs = (each.grid and each.grid.rounding for each in (pair.own, pair.theirs))
            reads = cause.id in ("zero-point", "scale-formula") and pair.own.op is not own
            theirs = pair.theirs.base.op if reads or theirs not in their_ops else theirs
            yield Difference(pair, own or pair.own.op, theirs, cause, wrong_kernel=bool(wrong))
            return
        weights = {each.match.own.op: each for each in self.weights}
        guess = Stretch(pair, ops, self._readers[0], weights).guess()
        if guess is not None and guess.weights is not None:
            yield self._of_weights(guess.weights)
        elif guess is not None:
            theirs = weights[guess.op].match.theirs.op if guess.op in weights else their_op
            yield Difference(pair, guess.op, theirs, guess.cause)
        else:
            for each in (weights[o] for o in ops if o in weights and weights[o].gap.beyond):
                if (found := self._of_weights(each)).cause or each.is_a_finding:
                    yield found
            cause = self._of_the_whole(pair, their_ops)
            yield Difference(pair, op, wrong[0] if wrong else their_op, cause, wrong_kernel=bool(wrong))

    def _case(self, pair: Pair) -> Case:
        grid, own = pair.own.grid, _quantized(pair.own, pair.mine)
        source = grid.unrounded() if grid and own.step is not None else None
        error = pair.bound
        if grid is not None and source is not None:
            error = grid.carried(np.asarray(bound_of(grid.origin)), is_error=True)
            source = np.broadcast_to(source, pair.own.shape)
        eps = max(pair.own.eps, FLOAT32_EPSILON)
        return Case(own, _quantized(pair.theirs, pair.other, pair), source, error, eps, False)

    def _of_one_quantizer(self, pair: Pair) -> Cause | None:
        if pair.ties:
            return Cause("tie-rounding", f"it rounds exact ties {pair.ties}, unlike training")
        return levels.explain(self._case(pair)) if pair.own.eps else None

    def _of_the_whole(self, pair: Pair, their_ops: list[Op]) -> Cause | None:
        if not pair.own.eps:
            return None
        case = self._case(pair)
        x = pair.mine if case.source is None else case.source
        eps = max((each.eps for op in their_ops for each in (*op.inputs, *op.outputs)), default=0)
        half = 0 if case.theirs.step is None else case.theirs.step / 2
        gap = np.abs(pair.other - x.clip(case.theirs.low, case.theirs.high)) - half
        if pair.own.eps < eps <= _HALF_EPSILON and gap.max() <= 8 * eps * np.abs(x).max():
            return Cause("low-precision", "it computes this in a half type, and training did not")
        if pair.gap.beyond >= 8 and (factor := levels.factors(case, x, axis=None)) is not None:
            return Cause("operand-scaled", f"its values are {float(factor):.5g} times training's")
        return None

    def _of_quantizers(self) -> Iterator[Difference]:
        """Those that gave the same on this batch, but would not on another."""
        for pair in self._follower.pairs:
            own = pair.own
            if not pair.passed or not _is_comparable(own):
                continue
            for reading in self._follower.partners[own]:
                if _is_comparable(reading.value) and (found := self._of_settings(pair, reading)):
                    yield found
                    break

    def _of_settings(self, pair: Pair, reading: Reading) -> Difference | None:
        pair = dataclasses.replace(pair, reading=reading)
        assert pair.own.grid is not None and reading.value.grid is not None
        own, theirs = _quantized(pair.own, pair.mine), _quantized(reading.value, pair.other, pair)
        assert own.step is not None and theirs.step is not None
        ops = pair.own.grid.rounding, reading.value.grid.rounding
        case = Case(own, theirs, None, 0.0, max(pair.own.eps, FLOAT32_EPSILON), False)
        if (np.abs(own.step - theirs.step) > 4 * case.eps * own.step).any():
            # Levels of a coarser grid lie on a finer one too.
            if quantizers.keeps_its_inputs_grid(pair.own) or len(self._grids_of(pair.own)) > 1:
                return None
            return Difference(pair, *ops, levels.other_scale(case), ("scale", own.step, theirs.step))
        cause = levels.other_range(own, theirs)
        if cause is None or not np.isfinite(theirs.high - theirs.low).all():
            return None
        ends = [np.stack(np.broadcast_arrays(each.low, each.high)) for each in (own, theirs)]
        if cause.id != "zero-point":
            reached = [_within_reach(each, value) for each, value in zip(ends, (pair.own, reading.value), strict=True)]
            if reached[0] is None:
                return None
            if reached[1] is None:
                reached[1] = _within_reach(ends[1], pair.own)
            levels_apart = np.abs(reached[0] - reached[1]).max() / own.step.min()
            if 0.5 < levels_apart < 1.5:
                self.notes.append(
                    f"the range of {ops[0].layer} is one level off, which no batch reached: {cause.text}"
                )
            if levels_apart < 1.5:
                return None
        return Difference(pair, *ops, cause, ("range", *ends))

    def _grids_of(self, own: Value) -> set[float]:
        partners = (each.value.grid for each in self._follower.partners[own])
        return {float(each.step().max()) for each in partners if each and each.is_scaled}

    def _blame_an_observer(self, found: Difference) -> None:
        """If the deployed scale is the one that the trained side had before this batch."""
        what = found.what
        own, theirs = (what.own, what.theirs) if isinstance(what, Pair) else (what.match.own.value, what.match.theirs.value)
        if own.grid is None or own.grid.rounding is None or theirs.grid is None:
            return
        steps = np.unique(theirs.grid.step())
        for key, before in self._moved.items():
            scales = np.unique(before)
            if is_within(layer_of(key), own.grid.rounding.module) and scales.shape == steps.shape:
                if np.allclose(scales, steps, rtol=1e-6, atol=0):
                    text = f"it goes on observing in eval mode, which moves {key}; switch its observers off"
                    found.cause, found.trained_sides = Cause("observer-updated-in-eval", text), True


def _is_comparable(value: Value) -> bool:
    grid = value.grid
    whole = grid is not None and grid.rounding and grid.fresh and grid.static and grid.is_scaled
    return bool(whole) and not value.unfinished


def _within_reach(ends: Array, value: Value) -> Array | None:
    """A quantizer's ends, as far as any input can take it."""
    assert value.grid is not None
    reach = value.grid.origin and quantizers.reach(value.grid.origin)
    if not reach:
        return None
    a, b = (np.nan_to_num(value.grid.carried(np.asarray(each)), nan=0.0) for each in reach)
    return np.asarray(ends.clip(np.minimum(a, b).min(), np.maximum(a, b).max()))
