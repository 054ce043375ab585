"""Takes two models through the same steps, and keeps count of what was covered."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from qparity import _native
from qparity._arrays import is_float, same
from qparity._lockstep.audit import SideRun, audit
from qparity._lockstep.coverage import Seen, counted
from qparity._lockstep.doubts import lone_state, no_gradients, shared_modules
from qparity._lockstep.journal import Journal
from qparity._lockstep.noise import Row, magnitude
from qparity._lockstep.pairing import FOLLOWER, LEADER, Pairing
from qparity._lockstep.passes import Passes
from qparity._lockstep.player import Player, split_batch
from qparity._lockstep.snapshot import Snapshot
from qparity._lockstep.step import Over, Step, state_rows
from qparity._lockstep.update import compare_update
from qparity._native import Entry, Phase


class Lockstep:
    def __init__(
        self,
        players: list[Player],
        rules: _native.Rules,
        before_step: Callable[[Any, int], object] | None = None,
        journal: Journal | None = None,
    ) -> None:
        self.verdict = _native.Verdict()
        self._players = players
        self._sides = [player.side for player in players]
        self.verdict.sides = [side.name for side in self._sides]
        self.verdict.list_rules(rules)
        self._rules = rules
        self._before_step = before_step
        self._journal = journal
        self.seen = Seen()
        self._doubt = ""
        self._pairing: Pairing | None = None
        self._steps_changed_by_taps = 0

    @property
    def pairing(self) -> Pairing:
        assert self._pairing is not None
        return self._pairing

    def run(self, batches: Iterable[Any], must_train: bool) -> None:
        """Leaves the verdict with a finding, with a reason to be inconclusive, or with neither."""
        shared = shared_modules(self._sides)
        finished = all(map(self.step, batches))
        if (count := self._steps_changed_by_taps) and self.verdict.steps:
            leader = self._sides[LEADER]
            unsteady = "" if "cpu" in leader.device() else " (or its kernels vary from run to run)"
            self.verdict.note(
                f"taps changed the {leader.name}'s result in {counted(count, 'step')}{unsteady}, "
                "so it was also judged untapped, against the noise that each step's near-ties allow"
            )
        if not finished or not self.verdict.steps:
            return
        untrained = ""
        if must_train and not self.seen.gradients_compared:
            untrained = no_gradients(self._sides[LEADER], self.seen.steps_by_mode[True])
        self.verdict.reason = shared or self.seen.blanks.reason() or self._doubt or untrained

    def lines(self) -> list[tuple[str, str]]:
        return [("judged", "module by module, against measured noise, and not call by call")]

    def step(self, batch: Any) -> bool:
        """False once the verdict is settled."""
        step = self._begin(batch)
        try:
            self._compare_start(step)
            after = self._compare_passes(step)
            self._doubt_lone_state(step, after)
            compare_update(step, after)
            self._probe(step)
        except Over:
            if self.verdict.first is not None:
                self._write(step, step.rows + step.inputs_of(self.verdict.first.layer), whole=True)
            return False
        finally:
            for note in {note: None for side in self._sides for note in side.notes}:
                self.verdict.note(note)
        self._write(step, step.essential_rows(), whole=False)
        self.seen.steps_by_mode[step.training] += 1
        self.seen.blanks.see(step.number, step.rows, {*step.traces[FOLLOWER].outputs})
        self._doubt = self._doubt or next(iter(step.doubts), "")
        return True

    def _write(self, step: Step, rows: list[Row], whole: bool) -> None:
        self.verdict.steps += 1
        if self._journal is not None:
            self._journal.append(step.number, step.training, rows, whole)

    def _begin(self, batch: Any) -> Step:
        self._prepare()
        follower = self._sides[FOLLOWER]
        training = bool(follower.root.training)
        types = [{*map(side.epsilon, side.tensors().values())} - {0.0} for side in self._sides]
        self._cast = len(types[0]) == len(types[1]) == 1 and types[0] != types[1]
        split = split_batch(batch, follower.root.forward)
        for player, other in zip(self._players, self._sides[::-1], strict=True):
            player.begin(split, other, self._cast, training)

        self._frozen = [side.frozen_state() for side in self._sides]
        states = [{**p.start.state, **f} for p, f in zip(self._players, self._frozen, strict=True)]
        if self._pairing is None or self._pairing.keys != [set(state) for state in states]:
            self._pairing = Pairing(self._sides, states)
        starts = [self._pairing.as_follower(role, states[role]) for role in (FOLLOWER, LEADER)]
        return Step(self._players, self._pairing, self._rules, self.verdict, training, starts)

    def _prepare(self) -> None:
        """Calls before_step for each side, and marks the state that this leaves."""
        follower, leader = self._sides
        # torch.compile(model) and torch.export use the very tensors of `model`.
        shared = {*map(id, follower.tensors().values())} & {*map(id, leader.tensors().values())}
        entangled = shared or follower.root is leader.root
        origin = Snapshot(follower) if self._before_step and entangled else None
        random = follower.random_state()
        for player in self._players:
            follower.set_random_state(random)
            if origin is not None:
                origin.restore()
            if self._before_step is not None:
                player.side.prepare(self._before_step, self.verdict.steps)
            player.mark_start(None if player is self._players[0] else self._players[0].start)

    def _compare_start(self, step: Step) -> None:
        rows = state_rows(step.starts, Phase.START)
        for key, row in rows.items():
            converted = self._cast or any(key in each for each in self._frozen)
            if converted and is_float(row.values[0]):
                row.bound = 2 * step.state_epsilon * magnitude(row.values[0], step.state_epsilon)
        step.judge(rows)

    def _compare_passes(self, step: Step) -> list[Snapshot]:
        """Gives the state that each side goes on from."""
        follower, leader = self._sides
        first_in_mode = not self.seen.steps_by_mode[step.training]
        passes = Passes(step)
        untapped = passes.run_leader_untapped()
        for player in self._players if first_in_mode else ():
            if reason := player.side.why_not_compiled(player.run_forward):
                step.give_up(reason)
        try:
            if leader.tappable and follower.eager:
                passes.compare_tapped(untapped)
                self._audit(step, step.side_runs())
                passes.compare_untapped(untapped)
            else:
                passes.compare_whole(untapped)
                if follower.eager and any(map(follower.stock, follower.modules().values())):
                    alone = dataclasses.replace(
                        step.side_runs()[FOLLOWER], trace=passes.tap_alone()
                    )
                    self._audit(step, [alone, step.side_runs()[LEADER]])
        finally:
            self.seen.modules |= passes.tapped
            self._steps_changed_by_taps += passes.changed_by_taps
            self.seen.gradients_compared |= passes.gradients_compared
        return passes.after

    def _doubt_lone_state(self, step: Step, after: list[Snapshot]) -> None:
        for role, player in enumerate(self._players if self._sides[LEADER].trains() else ()):
            keys, start, end = step.pairing.unpaired[role], player.start.state, after[role].state
            changed = {key for key in keys if key in start and not same(start[key], end[key])}
            for key, reason in lone_state(player.side, keys, player.training, changed.__contains__):
                step.doubt(key, reason)

    def _audit(self, step: Step, side_runs: list[SideRun]) -> None:
        for finding in audit(side_runs, self.seen.audited, step.doubt):
            finding.place(step.number, step.training)
            self.verdict.compared += 1
            step.settle(Entry(finding.tensor, finding.layer, Phase.FORWARD), finding)

    def _probe(self, step: Step) -> None:
        random = [side.random_state() for side in self._sides]
        probes = list(self.seen.prober.probes(step.side_runs(), step.doubt))
        for side, state in zip(self._sides, random, strict=True):
            side.set_random_state(state)
        for probe in probes:
            step.rows += probe.rows
            if (finding := step.difference(probe.rows[-1])) is not None:
                finding.probe = True
                finding.cause, finding.explanation = probe.cause, probe.explanation
                step.settle(probe.rows[-1].entry, finding)
