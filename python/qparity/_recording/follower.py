"""A run that follows a dump: its steps, and what they have shown."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from qparity import _native
from qparity._arrays import TF32_EPSILON, Array, is_float, same
from qparity._calls.blanks import EMPTY, has_gradient, has_output
from qparity._calls.coverage import some
from qparity._calls.lockstep import INTERVAL
from qparity._calls.tally import Tally
from qparity._frameworks.side import Side
from qparity._keys import ROOT, layer_of, name_of
from qparity._names import Names
from qparity._native import Entry, Phase
from qparity._pairing import Pairing
from qparity._recording import steps
from qparity._recording.following import Following
from qparity._recording.front_end import front_end
from qparity._recording.judge import Case, Step, StepJudge
from qparity._recording.leader import Leader, LeaderStep
from qparity._recording.steps import Recorded

_JUDGED_WHOLE = (
    "some steps were judged as a whole, where an error of several percent can hide, since the dump "
    "that was followed has no modules' borders for them; record it with layers=True to have them "
    "in every step"
)


class Follower:
    def __init__(self, side: Side, optimizer: Any, leader: Leader, rules: _native.Rules) -> None:
        """`rules` are its own, and gain the leader's."""
        self.side, self.optimizer, self.leader = side, optimizer, leader
        leader.add_rules_to(rules)
        own, theirs = side.product_errors(), leader.product_errors
        errors = {kind: max(own.get(kind, 0), theirs.get(kind, 0)) for kind in own | theirs}
        names = Names(Pairing([side, side], [{}, {}]))
        totals = side.framework == "paddle" and not leader.sums_gradients
        on_cpu = "cpu" in side.device()
        self.case = Case((side.name, leader.side), names, rules, errors, on_cpu, totals)
        self.case.counter.sides = self.case.sides
        self.tally = Tally()
        # Of the calls that have been examined, and of the steps.
        self.kinds: set[Any] = set()
        self.modes: set[bool] = set()
        self.notes: dict[str, None] = {}
        self.had_output = self.had_gradient = False

    def verdict(self, steps: int) -> _native.Verdict:
        """What it knows, and the numbers in its dump do not show."""
        case, verdict = self.case, _native.Verdict()
        verdict.sides, verdict.compared = case.sides, case.counter.compared
        verdict.first = case.first
        verdict.steps = steps if case.first is None else case.first.step + 1
        if case.first is None:
            verdict.reason = self._why_untested()
            for note in (*self.notes, *self._notes_on_types()):
                verdict.note(note)
        verdict.conclude()
        return verdict

    def _why_untested(self) -> str:
        if self.optimizer is not None and not self.had_gradient:
            return (
                "an optimizer was given, but no gradient was compared; call backward() inside "
                "recorder.step(), or leave out the optimizer"
            )
        return self.case.doubt if self.had_output else EMPTY

    def _notes_on_types(self) -> list[str]:
        if not (layers := sorted(self.case.coarse)):
            return []
        tf32 = TF32_EPSILON in self.case.product_errors.values()
        advice = "switch TF32 off in torch.backends" if tf32 else "record both runs in float32 too"
        return [
            f"the runs differ by the rounding of a type coarser than float32 in {some(layers)}, "
            f"where an error of several percent can hide; {advice} for a tighter check"
        ]


class FollowingStep:
    def __init__(self, follower: Follower, number: int, theirs: LeaderStep) -> None:
        self._follower, self._number, self._theirs = follower, number, theirs
        side = self._side = follower.side
        self._training = bool(side.root.training)
        self._start = steps.start_of(side) if number == 0 else []
        self._adopt(theirs.values, "@before")
        self._before = {f"{key}@after": value for key, value in side.state().items()}
        self._generator = steps.generator_digest(side)
        self._dropouts = steps.dropouts(side)
        inner = side.modules().keys() - {ROOT} - self._dropouts
        given = (layer_of(key) for key in theirs.values if name_of(key).startswith("output"))
        self._whole = bool(inner) and inner.isdisjoint(given)
        self._examined = number % INTERVAL == 0 or self._training not in follower.modes
        known = None if self._examined else follower.kinds
        self._calls = front_end(side, follower.optimizer, follower.tally, known)
        summed, tapped = follower.leader.sums_gradients, steps.tapped(side, not self._whole)
        self._taps = Following(side, tapped, summed, theirs.values, self._calls)

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return self._taps.watching()

    def finish(self) -> Recorded:
        follower, taps, run, theirs = self._follower, self._taps, self._calls.run, self._theirs
        taken = self._start + steps.finish(taps)
        if run.failure:
            raise _native.Error(run.failure)
        for key, tensor in steps.state_of(self._side, follower.optimizer).items():
            taken.append(taps.take_state(Entry(f"{key}@after", layer_of(key), Phase.END), tensor))
        reseeded = theirs.generator is not None and not same(theirs.generator, self._generator)
        epsilon = max(self._side.state_epsilon(), taps.epsilon)
        step = Step(
            self._number,
            self._training,
            taken,
            theirs,
            run,
            epsilon,
            taps.anchors,
            taps.alike,
            self._before,
            self._whole,
            reseeded,
            self._dropouts,
            self._examined,
        )
        judge = StepJudge(follower.case, step)
        # A replay may make a call that draws.
        random = self._side.random_state()
        try:
            if judge.needs_calls():
                self._calls.complete()
            rows = judge.rows()
        finally:
            self._side.set_random_state(random)
        self._adopt(theirs.values, "@after")
        follower.modes.add(self._training)
        follower.had_output |= not taps.outputs or has_output(rows, {*taps.outputs})
        follower.had_gradient |= has_gradient(rows)
        if self._whole:
            follower.notes[_JUDGED_WHOLE] = None
        return Recorded(rows, epsilon, self._generator)

    def close(self) -> None:
        self._calls.close()

    def _adopt(self, theirs: Mapping[str, Array], suffix: str) -> None:
        side = self._side
        for key, tensor in steps.state_of(side, self._follower.optimizer).items():
            other = theirs.get(key + suffix)
            # A float, as in dump format 1, would spoil a large integer.
            if other is not None and (side.epsilon(tensor) or not is_float(other)):
                if other.squeeze().shape == tuple(n for n in tensor.shape if n != 1):
                    side.assign(tensor, other)
