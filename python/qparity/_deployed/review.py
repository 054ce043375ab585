"""What a meeting has shown: its differences, each in its layer and with its cause."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator

import numpy as np

from qparity._arrays import FLOAT32_EPSILON, Array
from qparity._deployed import layers
from qparity._deployed.bounds import bound_of
from qparity._deployed.causes import kernels, levels
from qparity._deployed.causes.levels import Case, Cause
from qparity._deployed.causes.stretches import Stretch, other_bias
from qparity._deployed.causes.weights import WeightPair
from qparity._deployed.difference import Difference, quantized
from qparity._deployed.graph import Op, Value, ancestors
from qparity._deployed.meeting import Meeting
from qparity._deployed.pairs import Pair
from qparity._deployed.places import accounted_for
from qparity._deployed.unreached import Unreached
from qparity._errors import first_line
from qparity._keys import is_within, layer_of

_HALF_EPSILON = 2.0**-7


def _first_suspect(ops: list[Op], sound: set[Value]) -> Op | None:
    suspects = [op for op in ops if op.outputs[0] not in sound and op.name] or ops[-1:]
    return layers.main_op(suspects) if suspects else None


class Review:
    def __init__(self, meeting: Meeting, moved_state: dict[str, Array]) -> None:
        """`moved_state` is as the trained side's Runner gives it."""
        self._meeting, self._follower, self._moved = meeting, meeting.follower, moved_state
        self._readers = meeting.own.readers, meeting.theirs.readers
        self.weights = [WeightPair(each, *self._readers) for each in self._follower.weights.matches]
        self._by_op = {each.match.own.op: each for each in self.weights}
        self._failed = [each for each in self._follower.pairs if not each.passed]
        self.failure = ""
        self.unreached = Unreached(meeting)

    def differences(self) -> list[Difference]:
        # A weight's difference is reported once, though it shows in the layer's output too.
        by_tensor: dict[Pair | WeightPair, Difference] = {}
        outputs = (each for each in self._meeting.outputs.values() if not each.passed)
        for pair in (*self._failed, *outputs):
            ops = self._follower.stretch(pair.own)
            makers = (x.op for op in ops for x in op.inputs if not x.constant)
            near = {op.layer for op in (*ops, *makers) if op}
            for each in self._explained(pair, ops):
                by_tensor.setdefault(each.what, each)
                each.near = near
        lone = (each for each in self.weights if self._is_a_finding(each) and each not in by_tensor)
        found = [*map(self._of_weights, lone), *by_tensor.values()]
        differing = {each.what.own for each in found if isinstance(each.what, Pair)}
        found += (
            each
            for each in self.unreached.of_quantizers()
            if each.op and each.op.outputs[0] not in differing
        )
        layers_found = {each.layer for each in found if not each.doubtful}
        found += (each for each in self.unreached.of_ends() if each.layer not in layers_found)
        known = {each.op for each in found}
        uncaused = [
            each.what.own for each in found if isinstance(each.what, Pair) and not each.cause
        ]
        found += (each for each in self._of_biases(uncaused) if each.op not in known)
        for each in found:
            self._blame_an_observer(each)
        # Within a layer, what has a cause says most.
        starts: dict[str, int] = {}
        for each in sorted(found, key=lambda each: each.order):
            starts.setdefault(each.layer, each.order)
        return sorted(found, key=lambda each: (starts[each.layer], not each.cause, each.order))

    def _is_a_finding(self, pair: WeightPair) -> bool:
        """Other weights that gave the same on equal data would not on all data."""
        if not pair.gap.beyond or not pair.match.placed or pair.is_a_finding:
            return pair.is_a_finding
        own, theirs = ({each.value.base for each in stages} for stages in pair.stages)
        equals = (each for x in own if x.array.any() for each in self._follower.partners.get(x, ()))
        passed = own.isdisjoint(each.own for each in self._failed)
        return passed and any(each.value.base in theirs for each in equals)

    def _of_weights(self, pair: WeightPair, cause: Cause | None = None) -> Difference:
        own, theirs = pair.match.own, pair.match.theirs
        rounding = theirs.value.grid.rounding if theirs.value.grid else None
        maker = theirs.value.base.op if theirs.quantized else None
        op = next((each for each in (rounding, maker) if each and each.name), theirs.op)
        return Difference(pair, own.op, op, cause or pair.explain())

    @functools.cached_property
    def _sound(self) -> tuple[set[Value], set[Value]]:
        """Each side's values that lead to one which has passed."""
        meeting, follower, failed = self._meeting, self._follower, self._failed
        return (
            accounted_for(meeting.own, follower.partners.keys(), {each.own for each in failed}),
            accounted_for(meeting.theirs, follower.explained, {each.theirs for each in failed}),
        )

    def _explained(self, pair: Pair, ops: list[Op]) -> list[Difference]:
        """`ops` are its stretch. A difference must not be lost for want of its cause."""
        try:
            return list(self._of_values(pair, ops))
        except Exception as error:
            logging.getLogger("qparity").debug("no cause could be sought", exc_info=True)
            self.failure = f"the search for a cause failed ({first_line(error)})"
            return [Difference(pair, layers.main_op(ops) if ops else None, pair.theirs.op)]

    def _of_values(self, pair: Pair, ops: list[Op]) -> Iterator[Difference]:
        explained, weights = self._follower.explained, self._by_op
        their_ops = ancestors([pair.theirs], lambda each: each.constant or each in explained)
        op, their_op = map(_first_suspect, (ops, their_ops), self._sound)
        if pair.second:
            ops, op = [], pair.own.op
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
        grid, own = pair.own.grid, quantized(pair.own, pair.mine)
        source = grid.unrounded() if grid and own.step is not None else None
        error = pair.bound
        if grid is not None and source is not None:
            error = grid.carried(np.asarray(bound_of(grid.origin)), is_error=True)
            source = np.broadcast_to(source, pair.own.shape)
        eps = max(pair.own.eps, FLOAT32_EPSILON)
        return Case(
            own,
            quantized(pair.theirs, pair.other, pair),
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
        before = (op for each in uncaused for op in self._follower.stretch(each))
        read = {x.base for op in before for x in op.inputs} | {each.base for each in uncaused}
        for pair in (each for each in self.weights if each.match.alike):
            own, theirs = (stages[-1].value for stages in pair.stages)
            added = own in self._follower.partners and own in read
            if (shifts := pair.other_bias(added and theirs not in self._sound[1])) is not None:
                ops = pair.match.own.op, pair.match.theirs.op
                yield Difference(pair, *ops, other_bias(*shifts, pair.norm), ("bias", *shifts))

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
