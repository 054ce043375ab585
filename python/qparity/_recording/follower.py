"""A run that follows a dump: its steps, and what they have shown."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from qparity import _journal as journal
from qparity import _native
from qparity._arrays import Array, same
from qparity._calls import arrays
from qparity._calls.blanks import EMPTY
from qparity._calls.difference import Difference
from qparity._calls.findings import Findings
from qparity._calls.lockstep import INTERVAL
from qparity._calls.tally import Tally
from qparity._frameworks.side import Side
from qparity._keys import ROOT, layer_of, name_of
from qparity._names import Names
from qparity._native import Phase
from qparity._pairing import Pairing
from qparity._recording import causes, pairs, settings, start, steps
from qparity._recording.bounds import Starts
from qparity._recording.following import Following
from qparity._recording.front_end import front_end
from qparity._recording.judge import Case, FollowerJudge, Step
from qparity._recording.leader import GENERATOR, PROGRAM, SETTINGS, Layout, Leader, LeaderStep
from qparity._recording.steps import Recorded
from qparity._recording.taps import Taken
from qparity._recording.unseen_ties import UnseenTies
from qparity._row import Row
from qparity._trace import Ref, Run


class Follower:
    def __init__(
        self, side: Side, optimizer: Any, leader: Leader, rules: _native.Rules, restores: bool
    ) -> None:
        """`rules` are its own, and gain the leader's. One that `restores` takes its first state
        from the dump, where any other has to have it."""
        self.side, self.optimizer, self.leader = side, optimizer, leader
        self.restores = restores
        leader.add_rules_to(rules)
        self.findings = Findings(rules, keep_going=False)
        own, theirs = side.product_errors(), leader.product_errors
        self.product_errors = {k: max(own.get(k, 0), theirs.get(k, 0)) for k in own | theirs}
        advice = "record it with layers=True"
        if side.framework != "torch":
            advice = "record both runs in float32"
        elif leader.layout != Layout.CALLS:
            advice = "record it again, with this release of qparity"
        totals = side.framework == "paddle" and leader.layout != Layout.SUMMED
        names = Names(Pairing([side, side], [{}, {}]))
        self.case = Case((leader.side, side.name), names, "cpu" in side.device(), totals, advice)
        self.tally = Tally()
        # Of the calls that have been examined, and of the steps.
        self.kinds: set[Any] = set()
        self.modes: set[bool] = set()
        self.attributes: dict[bool, settings.Attributes] = collections.defaultdict(
            lambda: settings.Attributes(side)
        )
        # The leader's state after the last step that was followed.
        self.left: dict[str, Array] | None = None
        # The parameters for whose next update the leader has gradients from before our first step.
        self.accumulated: set[str] = set()
        self.had_output = self.had_gradient = False
        # The last step that was begun. An exception may have ended it, and the loop gone on.
        self.begun = -1

    def verdict(self, steps: range) -> _native.Verdict:
        """What it knows, and the numbers in its dump do not show."""
        verdict = self.findings.verdict
        verdict.sides, verdict.steps = self.case.sides, len(steps)
        if (first := verdict.first) is None:
            verdict.reason = self._why_untested()
        else:
            verdict.steps = first.step + 1 - steps.start
        verdict.conclude()
        return verdict

    def _why_untested(self) -> str:
        if self.optimizer is not None and not self.had_gradient:
            return (
                "an optimizer was given, but no gradient was compared; call backward() inside "
                "recorder.step(), or leave out the optimizer"
            )
        return self.findings.doubt if self.had_output else EMPTY

    def add(self, found: Difference) -> bool:
        """False if a rule accepts it."""
        if not self.findings.add(found):
            return False
        causes.name_sides(found.finding, self.case.sides)
        self.findings.verdict.first = found.finding
        return True


class FollowingStep:
    def __init__(self, follower: Follower, number: int) -> None:
        self._follower, self._number = follower, number
        side, leader = follower.side, follower.leader
        self._side, self._theirs = side, leader.step(number)
        self._training = bool(side.root.training)
        self._is_retried, follower.begun = follower.begun == number, number
        self._at_the_start: list[Difference] = []
        follower.findings.verdict.steps = number
        follower.findings.begin_step(self._training)
        with arrays.quietly():
            self._start = self._take_start()
        modules = side.modules()
        self._unrestored: start.Unrestored | None = None
        if follower.restores:
            (attributes := follower.attributes[self._training]).look(modules)
            self._unrestored = start.Unrestored(self._theirs, attributes)
        # The optimizer's settings as the step begins, and as it ends.
        self._updates: list[list[Any]] = []
        self._note_settings()
        self._generator = steps.generator_digest(side)
        theirs = self._theirs.generator
        self._reseeded = theirs is not None and not same(theirs, self._generator)
        self._dropouts = steps.dropouts(side, modules)
        outer = {ROOT} | self._dropouts
        given = (layer_of(key) for key in self._theirs.values if name_of(key).startswith("output"))
        self._thin = len(modules) > len(outer) and (modules.keys() - outer).isdisjoint(given)
        self._examined = number % INTERVAL == 0 or self._training not in follower.modes
        known = None if self._examined else follower.kinds
        self._calls = front_end(side, follower.optimizer, follower.tally, known)
        state = steps.state_of(side, follower.optimizer) if PROGRAM in self._theirs.texts else {}
        self._starts = [
            (steps.entry_at(key, Phase.START), self._calls.ref(t)) for key, t in state.items()
        ]
        self._taps = Following(
            side,
            outer if self._thin else modules,
            leader.layout,
            self._theirs.values,
            self._calls,
            self._reseeded or theirs is None,
        )

    def _note_settings(self) -> None:
        side, optimizer = self._side, self._follower.optimizer
        self._updates.append(settings.of_updates(side, optimizer, side.tensors()))
        if self._unrestored is not None:
            own = settings.of_optimizer(self._side, self._follower.optimizer)
            self._unrestored.optimizer.append(own)

    def _take_start(self) -> list[Taken]:
        """Leaves the model with the leader's state. Gives its own, as far as the dump has that."""
        follower, side, optimizer = self._follower, self._side, self._follower.optimizer
        stored, left = start.state_in(self._theirs, "@before"), follower.left
        self._before = (left or self._state_to_begin_with(stored)) | stored
        state = side.tensors()
        if left is not None and follower.leader.layout != Layout.CALLS:
            # Such a dump does not say what has moved between its steps.
            return []
        if left is not None:
            state = {
                key: tensor
                for key, tensor in (state | side.slots(optimizer, state)).items()
                if key in stored or (key in state and steps.is_observed(side, key, tensor))
            }
        elif follower.leader.layout == Layout.CALLS or not stored:
            state |= side.slots(optimizer, state)
        own = [
            Taken(steps.entry_at(key, Phase.START), side.to_array(t), side.narrow_type(t))
            for key, t in state.items()
        ]
        if left is None:
            held = steps.holding_gradients(side, side.tensors())
            follower.accumulated = start.accumulated(follower.leader, self._number) - {*held}
            own += self._frozen(Phase.START)
            differences = start.at_first(own, self._before)
        else:
            differences = start.between_steps(own, self._before, left, follower.findings)
        self._at_the_start = [] if follower.findings.settled else list(differences)
        start.adopt(
            side, optimizer, {key: self._before[key] for key in state.keys() & self._before}
        )
        return [each for each in own if each.entry.key in self._theirs.values]

    def _state_to_begin_with(self, stored: dict[str, Array]) -> dict[str, Array]:
        """What the leader's step before the first one left, if there was such a step."""
        follower, leader, earlier = self._follower, self._follower.leader, LeaderStep()
        if self._number - 1 in leader.steps:
            earlier = leader.step(self._number - 1, "@after")
        state = start.state_in(earlier, "@after")
        if follower.restores:
            types = earlier.types | self._theirs.types
            named = {key.partition("@")[0]: name or "float32" for key, name in types.items()}
            plain = self._theirs.texts.get(SETTINGS, {}).get("slots", {})
            start.restore(self._side, follower.optimizer, state | stored, named, plain)
        return state

    def _frozen(self, phase: Phase) -> list[Taken]:
        return (
            steps.frozen(self._side, phase) if self._follower.leader.layout == Layout.CALLS else []
        )

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return self._taps.watching()

    def finish(self) -> Recorded:
        follower, side, taps, theirs = self._follower, self._side, self._taps, self._theirs
        taken = steps.finish(taps)
        if self._calls.run.failure:
            raise _native.Error(self._calls.run.failure)
        for key, tensor in steps.state_of(side, follower.optimizer).items():
            taken.append(taps.take(steps.entry_at(key, Phase.END), tensor))
        taken += self._frozen(Phase.END)
        self._note_settings()
        self._judge_start()
        required, spare = pairs.lone_keys(self._start + taken, theirs)
        bounds: dict[str, Any] = {}
        # A replay may make a call that draws.
        random = side.random_state()
        try:
            if not follower.findings.settled:
                with arrays.quietly():
                    bounds = self._judge(taken, required, spare)
        finally:
            side.set_random_state(random)
        follower.left = start.state_in(theirs, "@after")
        start.adopt(side, follower.optimizer, follower.left)
        if follower.accumulated:
            waiting = start.not_updated(follower.accumulated, self._before, follower.left)
            follower.accumulated = waiting
        follower.modes.add(self._training)
        sizes = {each.entry.key: each.value.size for each in taken}
        follower.had_output |= not taps.outputs or any(map(sizes.get, taps.outputs))
        # Any backward pass, right or wrong, makes 0 of 0.
        backward = (each for each in taken if each.entry.phase == Phase.BACKWARD)
        follower.had_gradient = follower.had_gradient or any(t.value.any() for t in backward)
        return self._recorded(self._start + taken, spare, bounds)

    def close(self) -> None:
        self._calls.close()

    # The verdict

    def _judge_start(self) -> None:
        """Not before the step has ended, since the leader may have skipped this batch too."""
        if not self._is_retried:
            any(map(self._follower.add, self._at_the_start))
        for each in self._at_the_start if self._is_retried else ():
            self._follower.findings.cannot_compare(
                each.entry,
                f"an exception ended a first try of step {self._number}, which has moved "
                f"{each.entry.key}; leave that batch out of both runs",
            )

    def _judge(self, taken: list[Taken], required: set[str], spare: set[str]) -> dict[str, Any]:
        """Gives the bounds by key. A finding goes to the follower."""
        follower, theirs, live = self._follower, self._theirs, self._calls.run
        dump, points = self._leaders_run()
        wanted = [
            each for each in taken if each.entry.key not in spare and not self._is_repeated(each)
        ]
        found = [pairs.pair_of(each, theirs, points.get(each.entry.key)) for each in wanted]
        follower.findings.verdict.compared += len(found)
        found = [each for each in found if dump.has_calls or not each.same]
        # What lacks a gradient has none after it either, and is not updated.
        end = next((at for at, p in enumerate(found) if p.entry.phase == Phase.END), len(found))
        lacking = required - {each.entry.key for each in taken}
        found[end:end] = [
            pairs.missing(key, theirs)
            for key in theirs.values
            if key in lacking and not key.endswith("@before")
        ]
        alike = (
            pairs.starting_alike(entry, points[entry.key][0], ref)
            for entry, ref in self._starts
            if ref is not None and entry.key in points
        )
        found[:0] = (each for each in alike if each.fits)
        if not found and not self._examined and not live.wrong:
            return {}
        self._calls.complete()
        anchors = self._taps.anchors | {ref.version: -math.inf for ref, _ in points.values()}
        borders = (each.ref.version for each in taken if each.ref and each.at_border)
        epsilon = 0 if self._has_leaders_types(taken) else max(self._taps.epsilon, theirs.epsilon)
        step = Step(
            self._number,
            self._training,
            [dump, live],
            Starts(anchors, epsilon, follower.product_errors),
            self._taps.masks,
            self._dropouts - self._taps.altered,
            self._before,
            {each.entry.key: each.level for each in taken},
            self._thin,
            any(name_of(key).startswith("output") and ".grad" not in key for key in spare),
            self._reseeded,
            self._examined,
            self._other_updates(),
            UnseenTies({*anchors, *self._taps.masks, *borders}, self._held),
        )
        judge = FollowerJudge(follower.case, step, found)
        any(map(follower.add, self._explained(judge.differences(follower.findings), taken)))
        return {each.key: judge.bound(each) for each in found if each.fits and not each.same}

    def _held(self) -> Iterator[Array]:
        """The state as the step found it, and the tensors in plain attributes, such as a mask."""
        yield from self._before.values()
        for module in self._side.modules().values():
            yield from map(self._side.peek, filter(self._side.is_tensor, vars(module).values()))

    def _other_updates(self) -> dict[str, tuple[str, Any, Any]]:
        """A scheduler may move before the update or after it, so a setting counts only if the runs
        share no value of it at either end of the step."""
        theirs = self._theirs.texts.get(SETTINGS, {}).get("updates", [[], []])
        first, *rest = (settings.other_updates(a, b) for a in theirs for b in self._updates)
        return {key: each for key, each in first.items() if all(key in more for more in rest)}

    def _leaders_run(self) -> tuple[Run, dict[str, tuple[Ref, float]]]:
        if PROGRAM in self._theirs.texts and self._side.framework == "torch":
            from qparity._recording import program

            if (loaded := program.load(self._theirs, self._calls.run)) is not None:
                return loaded.run, loaded.points
        return Run(has_calls=False), {}

    def _is_repeated(self, state: Taken) -> bool:
        """Whether the step has left a statistic as the forward pass did, on both sides."""
        key, theirs = state.entry.key, self._theirs.values
        earlier = self._taps.find(key.removesuffix("@after"))
        if earlier is None or earlier is state or not {key, earlier.entry.key} <= theirs.keys():
            return False
        return same(earlier.value, state.value) and same(theirs[earlier.entry.key], theirs[key])

    def _has_leaders_types(self, taken: list[Taken]) -> bool:
        """If it has at the borders, it is taken to have them in between."""
        types = self._theirs.types
        return self._taps.epsilon == self._theirs.epsilon and all(
            types[key] == (each.narrow_type or each.value.dtype.name)
            for each in taken
            if (key := each.entry.key) in types
        )

    def _explained(self, found: Iterator[Difference], taken: list[Taken]) -> Iterator[Difference]:
        follower, live = self._follower, self._calls.run
        for each in found:
            pairing, theirs = follower.case.names.pairing, self._theirs
            runs = causes.side_runs(self._side, pairing, self._taps, taken, theirs, self._before)
            causes.add_cause(each, runs, self._number, self._training)
            if each.wrong is not None:
                if not self._taps.alike.isdisjoint(each.wrong.outputs):
                    each.finding.side = "both"
                    each.finding.side_reason = "they agree, but not with its result in float64"
            elif self._lacks_gradients(each.entry):
                follower.findings.cannot_compare(
                    each.entry,
                    f"{each.entry.key} differs in step {self._number}, but this run began within "
                    "an accumulation of gradients, which a dump cannot restore; start just after "
                    "an update",
                )
                continue
            elif self._unrestored is not None:
                scaled = any("_amp_" in call.name for call in live.calls)
                if why := self._unrestored.may_explain(each, scaled):
                    follower.findings.cannot_compare(
                        each.entry,
                        f"{each.entry.key} differs in step {self._number}, but {why}; a dump "
                        "cannot restore that, so bring it to the step that you start at",
                    )
                    continue
            yield each

    def _lacks_gradients(self, entry: _native.Entry) -> bool:
        """Whether it is a parameter or a slot that the leader updates from more of them."""
        key = entry.key.removesuffix("@after")
        owners = {key, key.rpartition(".")[0]}
        return entry.phase == Phase.END and not owners.isdisjoint(self._follower.accumulated)

    # The dump

    def _recorded(self, taken: list[Taken], spare: set[str], bounds: dict[str, Any]) -> Recorded:
        """Two dumps must have the same keys, so the leader's stands in for a border it lacks."""
        theirs, findings = self._theirs, self._follower.findings
        own = {each.entry.key for each in taken}
        taken = [each for each in taken if each.entry.key not in spare] + [
            Taken(pairs.entry_for(key), value, theirs.types[key])
            for key, value in theirs.values.items()
            if key in spare and key not in own
        ]
        more = [journal.stored(GENERATOR, self._generator)]
        for each in taken:
            key = each.entry.key
            if (other := theirs.values.get(key)) is None or other is each.value:
                continue
            row = Row(each.entry, (each.value, other))
            if row.values[1].shape != each.value.shape or same(*row.values):
                continue
            bound = bounds.get(key, bounds.get(key.removesuffix("@after")))
            row.bound = None if bound is None else _shaped(bound, each.value)
            if not findings.settled and not row.passes(findings.rules):
                # It is in doubt or accepted, as the verdict in the dump says.
                with arrays.quietly():
                    row.bound = np.asarray(2 * arrays.gap(*row.values).max())
            more += journal.stored_bound(row, findings.settled)
        return steps.recorded(taken, self._taps.epsilon, more)


def _shaped(bound: Any, like: Array) -> Array:
    bound = np.asarray(bound)
    return bound.reshape(like.shape) if bound.size == like.size else np.asarray(bound.max())
