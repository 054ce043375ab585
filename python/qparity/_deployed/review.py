"""What a meeting has shown: its differences, each in its layer and with its cause."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Iterator

import numpy as np

from qparity._arrays import FLOAT32_EPSILON, Array
from qparity._deployed import layers, quantizers
from qparity._deployed.bounds import bound_of
from qparity._deployed.causes import kernels, levels
from qparity._deployed.causes.levels import Case, Cause, Quantized
from qparity._deployed.causes.stretches import Stretch, other_bias
from qparity._deployed.causes.weights import WeightPair
from qparity._deployed.graph import Op, Value, ancestors
from qparity._deployed.grids import Levels
from qparity._deployed.meeting import Meeting
from qparity._deployed.pairs import Pair
from qparity._deployed.places import accounted_for
from qparity._deployed.pool import Reading
from qparity._errors import first_line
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
    # Whether the deployed kernel is wrong on its own operands; or the trained side is to blame.
    wrong_kernel: bool = False
    trained_sides: bool = False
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


def _quantized(value: Value, array: Array, pair: Pair | None = None) -> Quantized:
    if value.grid is None or not value.grid.is_scaled:
        return Quantized(array)
    parts = value.grid.step(), *value.grid.ends()
    return Quantized(array, *(parts if pair is None else map(pair.aligned, parts)))


def _first_suspect(ops: list[Op], sound: set[Value]) -> Op | None:
    suspects = [op for op in ops if op.outputs[0] not in sound and op.name] or ops[-1:]
    return layers.main_op(suspects) if suspects else None


class Review:
    def __init__(self, meeting: Meeting, moved_state: dict[str, Array]) -> None:
        """`moved_state` is as the trained side's Runner gives it."""
        self._meeting, self._follower, self._moved = meeting, meeting.follower, moved_state
        self._readers = meeting.own.readers(), meeting.theirs.readers()
        self.weights = [WeightPair(each, *self._readers) for each in self._follower.weights.matches]
        self.failure = ""
        # The layers whose range is one level off, which the batch did not reach.
        self.one_level_wider: list[str] = []

    def differences(self) -> list[Difference]:
        # A weight's difference is reported once, though it shows in the layer's output too.
        by_tensor: dict[Pair | WeightPair, Difference] = {}
        for pair in (*self._follower.pairs, *self._meeting.outputs.values()):
            for each in self._explained(pair) if not pair.passed else ():
                by_tensor.setdefault(each.what, each)
                ops = self._follower.stretch(pair.own)
                makers = (x.op for op in ops for x in op.inputs if not x.constant)
                each.near = {op.layer for op in (*ops, *makers) if op}
        lone = (each for each in self.weights if each.is_a_finding and each not in by_tensor)
        found = [*map(self._of_weights, lone), *by_tensor.values()]
        differing = {each.what.own for each in found if isinstance(each.what, Pair)}
        found += (
            each
            for each in self._of_quantizers()
            if each.op and each.op.outputs[0] not in differing
        )
        known = {each.op for each in found}
        uncaused = [each.what.own for each in found if isinstance(each.what, Pair) and not each.cause]
        found += (each for each in self._of_biases(uncaused) if each.op not in known)
        for each in found:
            self._blame_an_observer(each)
        # Within a layer, what has a cause says most.
        starts: dict[str, int] = {}
        for each in sorted(found, key=lambda each: each.order):
            starts.setdefault(each.layer, each.order)
        return sorted(found, key=lambda each: (starts[each.layer], not each.cause, each.order))

    def _of_weights(self, pair: WeightPair, cause: Cause | None = None) -> Difference:
        own, theirs = pair.match.own, pair.match.theirs
        rounding = theirs.value.grid.rounding if theirs.value.grid else None
        maker = theirs.value.base.op if theirs.quantized else None
        op = next((each for each in (rounding, maker) if each and each.name), theirs.op)
        return Difference(pair, own.op, op, cause or pair.explain())

    @functools.cached_property
    def _sound(self) -> tuple[set[Value], set[Value]]:
        """Each side's values that lead to one which has passed."""
        failed = [each for each in self._follower.pairs if not each.passed]
        meeting, follower = self._meeting, self._follower
        return (
            accounted_for(meeting.own, follower.partners.keys(), {each.own for each in failed}),
            accounted_for(meeting.theirs, follower.explained, {each.theirs for each in failed}),
        )

    def _explained(self, pair: Pair) -> list[Difference]:
        """A difference must not be lost for want of its cause."""
        try:
            return list(self._of_values(pair))
        except Exception as error:
            logging.getLogger("qparity").debug("no cause could be sought", exc_info=True)
            self.failure = f"the search for a cause failed ({first_line(error)})"
            ops = self._follower.stretch(pair.own)
            return [Difference(pair, layers.main_op(ops) if ops else None, pair.theirs.op)]

    def _of_values(self, pair: Pair) -> Iterator[Difference]:
        ops, explained = self._follower.stretch(pair.own), self._follower.explained
        their_ops = ancestors([pair.theirs], lambda each: each.constant or each in explained)
        op, their_op = map(_first_suspect, (ops, their_ops), self._sound)
        if pair.second:
            ops, op = [], pair.own.op
        weights = {each.match.own.op: each for each in self.weights}
        wrong, saturates = kernels.first_wrong(their_ops)
        if not saturates and (cause := self._of_one_quantizer(pair)):
            own, theirs = (each.grid and each.grid.rounding for each in (pair.own, pair.theirs))
            theirs = theirs if theirs in their_ops else pair.theirs.base.op
            yield Difference(pair, own or pair.own.op, theirs, cause, wrong_kernel=bool(wrong))
            return
        guesses = [] if saturates else Stretch(pair, ops, self._readers[0], weights).guesses()
        for guess in guesses:
            theirs = weights[guess.op].match.theirs.op if guess.op in weights else their_op
            if guess.weights is not None:
                yield self._of_weights(guess.weights, guess.cause)
            else:
                yield Difference(pair, guess.op, theirs, guess.cause)
        if not guesses:
            # They are not all that differs.
            for each in (weights[o] for o in ops if o in weights and weights[o].gap.beyond):
                if (found := self._of_weights(each)).cause:
                    yield found
            cause = kernels.SATURATION if saturates else self._of_the_whole(pair, their_ops)
            yield Difference(pair, op, wrong or their_op, cause, wrong_kernel=bool(wrong))

    def _case(self, pair: Pair) -> Case:
        grid, own = pair.own.grid, _quantized(pair.own, pair.mine)
        source = grid.unrounded() if grid and own.step is not None else None
        error = pair.bound
        if grid is not None and source is not None:
            error = grid.carried(np.asarray(bound_of(grid.origin)), is_error=True)
            source = np.broadcast_to(source, pair.own.shape)
        eps = max(pair.own.eps, FLOAT32_EPSILON)
        return Case(
            own,
            _quantized(pair.theirs, pair.other, pair),
            source,
            error,
            eps,
            False,
            not grid or grid.static,
        )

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
            grid = pair.theirs.grid
            if grid and grid.levels and np.allclose(grid.step() / grid.levels.scale, factor, 1e-3):
                said = f"quantizes with a scale that is {1 / float(factor):.4g} times training's"
                return Cause("scale-formula", f"it {said}, and dequantizes with training's own")
            return Cause("operand-scaled", f"its values are {float(factor):.5g} times training's")
        return None

    def _of_biases(self, uncaused: list[Value]) -> Iterator[Difference]:
        """A ReLU may hide a channel on every batch. And where training had no bias its product has
        passed, and one that was added shows in a later value."""
        ops = (op for each in uncaused for op in self._follower.stretch(each))
        read = {x.base for op in ops for x in op.inputs} | {each.base for each in uncaused}
        for pair in (each for each in self.weights if each.match.alike):
            own, theirs = (stages[-1].value for stages in pair.stages)
            added = own in self._follower.partners and own in read
            if (shifts := pair.other_bias(added and theirs not in self._sound[1])) is not None:
                ops = pair.match.own.op, pair.match.theirs.op
                yield Difference(pair, *ops, other_bias(*shifts, pair.norm), ("bias", *shifts))

    def _of_quantizers(self) -> Iterator[Difference]:
        """Those that gave the same on this batch, but would not on another."""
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
        own, theirs = _quantized(pair.own, pair.mine), _quantized(reading.value, pair.other, pair)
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
        if cause.id != "zero-point":
            mine, shared = (quantizers.within_reach(each, pair.own.grid) for each in ends)
            if mine is None or shared is None:
                return None
            other = quantizers.within_reach(ends[1], reading.value.grid)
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
        return Difference(pair, *ops, cause, ("range", ends[0], ends[1]))

    def _grids_of(self, own: Value) -> set[float]:
        partners = (each.value.grid for each in self._follower.partners[own])
        return {float(each.step().max()) for each in partners if each and each.is_scaled}

    def _blame_an_observer(self, found: Difference) -> None:
        """If the deployed scale is the one that the trained side had before this batch."""
        what = found.what
        own, theirs = (
            (what.own, what.theirs)
            if isinstance(what, Pair)
            else (what.match.own.value, what.match.theirs.value)
        )
        if own.grid is None or own.grid.rounding is None or theirs.grid is None:
            return
        steps = np.unique(theirs.grid.step())
        for key, before in self._moved.items():
            scales = np.unique(before)
            if is_within(layer_of(key), own.grid.rounding.module) and scales.shape == steps.shape:
                if np.allclose(scales, steps, rtol=1e-6, atol=0):
                    text = f"it observes in eval mode, which moves {key}; switch its observers off"
                    found.cause, found.trained_sides = Cause("observer-updated-in-eval", text), True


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
