"""Compares the forward and the backward pass of a step: at every border, and without taps."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from qparity._arrays import same
from qparity._keys import LOSS_KEY, ROOT, layer_of
from qparity._lockstep.blanks import has_gradient
from qparity._lockstep.local_replay import LocalReplay
from qparity._lockstep.noise import ABSENT, Noise, Rerun, Row, rows_of
from qparity._lockstep.pairing import FOLLOWER, LEADER
from qparity._lockstep.step import Step
from qparity._lockstep.tap import Tap
from qparity._lockstep.trace import Trace
from qparity._native import Entry, Phase
from qparity._shake import Shake


class Passes:
    def __init__(self, step: Step) -> None:
        self._step = step
        self._follower, self._leader = step.players
        self._statistics = self._find_statistics()
        self._same_draws = step.alike and self._leader.side.shares_generator
        # The leader's tapped run, if the follower is to take its dropout masks.
        self._masks: Trace | None = None
        # Each side's state after the passes.
        self.after = [self._follower.start, self._leader.start]
        self.tapped: set[str] = set()
        self.changed_by_taps = False
        self.gradients_compared = False

    def _find_statistics(self) -> list[str]:
        sides = self._follower.side, self._leader.side
        tensors = [side.tensors() for side in sides]
        found = {
            own
            for other, own in self._step.pairing.state.items()
            if own in tensors[FOLLOWER] and other in tensors[LEADER]
            if sides[FOLLOWER].is_statistic(own, tensors[FOLLOWER][own])
            or sides[LEADER].is_statistic(other, tensors[LEADER][other])
        }
        return [key for key in tensors[FOLLOWER] if key in found]

    def run_leader_untapped(self) -> Trace:
        trace = self._leader.run(self._tap(LEADER, inner=False), hooked=False)
        self.after[LEADER] = self._leader.now()
        return trace

    def compare_whole(self, untapped: Trace) -> None:
        """For a leader that takes no taps, or a follower that can adopt nothing."""
        self._step.traces = [self._follow(None), untapped]
        self.after[FOLLOWER] = self._follower.now()
        self._judge_whole(*self._step.traces)

    def compare_tapped(self, untapped: Trace) -> None:
        step = self._step
        while True:
            other = self._leader.run(self._tap(LEADER, known=untapped))
            self.after[LEADER] = self._leader.now()
            self._masks = None if self._same_draws and self._leader.side.eager else other
            own = self._follow(other)
            step.traces = [own, other]
            if not step.pairing.revise(step.traces):
                break
        self.after[FOLLOWER] = self._follower.now()
        self._require_taps(own, other)
        step.judge(self._rows(own, other, other))
        self.tapped = {layer_of(key) for key in own.entries if key in other.values} & set(own.calls)

    def tap_alone(self) -> Trace:
        """The follower's borders, for the referee, where the leader has none to compare."""
        random = self._follower.side.random_state()
        trace = self._follower.run(self._tap(FOLLOWER))
        self._follower.side.set_random_state(random)
        return trace

    def compare_untapped(self, untapped: Trace) -> None:
        """After compare_tapped, in case the taps changed the leader's result."""
        step = self._step
        tapped = step.traces[LEADER].values
        if all(same(each, tapped.get(key, each)) for key, each in untapped.values.items()):
            return
        self.changed_by_taps = True
        kept = step.traces, step.rows
        step.traces = [self._follow(None), untapped]
        step.rows = [row for row in step.rows if row.entry.phase == Phase.START]
        self._judge_whole(*step.traces)
        step.traces, step.rows = kept

    def _judge_whole(self, own: Trace, untapped: Trace) -> None:
        """Nothing can be adopted, so flips spread, and the noise is that of the whole model."""
        rows = self._rows(own, untapped, None)
        if not all(row.passes(self._step.rules) for row in rows.values()):
            name = self._leader.side.name
            self._step.verdict.note(f"found in the {name} as it runs without taps")
        self._step.judge(rows)

    def _tap(self, role: int, **options: Any) -> Tap:
        step = self._step
        aliases = all(player.side.keeps_aliases for player in step.players)
        side = step.players[role].side
        return Tap(side, step.pairing, role, self._statistics, aliases=aliases, **options)

    def _follow(
        self, leader: Trace | None, shake: Shake | None = None, wanted: list[str] | None = None
    ) -> Trace:
        """Without a leader and a shake, the follower runs as it would without us."""
        inner = leader is not None or shake is not None
        tap = self._tap(
            FOLLOWER, leader=leader, masks=self._masks, shake=shake, inner=inner, wanted=wanted
        )
        return self._follower.run(tap, hooked=self._follower.side.eager, shake=shake)

    def _require_taps(self, own: Trace, other: Trace) -> None:
        if not self._leader.side.may_lose_taps:
            return
        called = set(own.calls) - {ROOT}
        expected = [key for key in own.values if "/output" in key and layer_of(key) in called]
        lost = [key for key in expected if key not in other.values]
        # A compiler may drop a value that nothing uses, but none that has a gradient.
        needed = [
            key for key in lost if f"{key}.grad" in own.values and other.calls.get(layer_of(key))
        ]
        if needed or (lost and len(lost) == len(expected)):
            self._step.give_up(
                f"the tap at {(needed or lost)[0]} did not come back from the compiled model, so "
                "it may run code compiled earlier; call torch.compiler.reset() and try again"
            )

    def _rows(self, own: Trace, other: Trace, followed: Trace | None) -> dict[str, Row]:
        """With their bounds. `followed` is the run whose values `own` adopted, if any."""
        step = self._step
        # A gradient that only the leader has.
        for key, array in other.values.items():
            if key.removesuffix(".grad") in step.starts[FOLLOWER] and key not in own.entries:
                own.entries[key] = Entry(key, layer_of(key), Phase.BACKWARD)
                own.values[key] = np.zeros_like(array)
        self._fill_input_gradients(own, other)
        rows = _with_lone_outputs(rows_of(own, other), own, other)
        if LOSS_KEY not in rows and not own.outputs and not other.outputs:
            step.give_up("the models return nothing to compare; return tensors, or give a loss")
        if not self._leader.side.trains():
            rows = {key: row for key, row in rows.items() if row.entry.phase != Phase.BACKWARD}
            self._allow_full_range(rows, other)
        self.gradients_compared |= has_gradient(rows.values())
        errors = {each.side.name: each.side.product_errors() for each in step.players}
        noise = Noise(self._follower.side, own, other, step.tolerances, followed is None, errors)
        reruns: list[Rerun] = [lambda shake, keys: self._follow(followed, shake, keys).values]
        if followed is not None:
            make_tap = functools.partial(self._tap, FOLLOWER, leader=followed, masks=self._masks)
            reruns.insert(0, LocalReplay(self._follower, own, make_tap))
        noise.bound(rows, *reruns)
        # A probe needs the arguments that come after the first.
        own.arguments = {
            path: (args, kwargs)
            for path, (args, kwargs) in own.arguments.items()
            if len(args) + len(kwargs) > 1
        }
        for note in noise.notes:
            step.verdict.note(note)
        for key, reason in noise.doubts.items():
            step.doubt(key, reason)
        if followed is not None:
            step.verdict.near_ties += noise.near_ties
        failing = next((key for key, row in rows.items() if not row.passes(step.rules)), None)
        if failing is not None and all(each is not ABSENT for each in rows[failing].values):
            self._rule_out_chance(failing, rows[failing], followed)
        return rows

    def _fill_input_gradients(self, own: Trace, other: Trace) -> None:
        """A side that cuts the gradient off from the model's input gives it a gradient of 0."""
        # Another framework's copy of a batch needs no gradient, and a Paddle program gives none.
        leader = self._leader.side
        if not self._step.alike or (leader.framework == "paddle" and not leader.tappable):
            return
        for having, lacking in ((own, other), (other, own)):
            for key, entry in list(having.entries.items()):
                if key.startswith(f"{ROOT}/input") and entry.phase == Phase.BACKWARD:
                    if key in having.values and key not in lacking.values:
                        lacking.entries.setdefault(key, entry)
                        lacking.values[key] = np.zeros_like(having.values[key])

    def _allow_full_range(self, rows: dict[str, Row], integers: Trace) -> None:
        side = self._follower.side
        modules = side.modules()
        for key in rows.keys() & integers.levels.keys():
            ceiling = side.reduced_ceiling(modules.get(layer_of(key)))
            own, other = rows[key].values
            if ceiling is not None and "/output" in key and other.max() > ceiling * 1.001:
                rows[key].values = own, np.minimum(other, ceiling)
                self._step.verdict.note(
                    f"{layer_of(key)} trains with reduce_range, and so clips values that its "
                    "integer kernel keeps; that is PyTorch's convention"
                )

    def _rule_out_chance(self, key: str, row: Row, leader: Trace | None) -> None:
        if self._same_draws:
            return
        follower = self._follower
        module = follower.side.modules().get(row.entry.layer)
        if leader is not None and follower.side.dropout_rate(module):
            return  # It would have taken any mask that fits its rate.
        random = follower.random
        follower.side.reseed(self._step.number)
        follower.random = follower.side.random_state()
        other_draw = self._follow(leader).values.get(key, row.values[0])
        follower.random = random
        follower.side.set_random_state(random)
        if not same(other_draw, row.values[0]):
            self._step.give_up(
                f"{key} differs, but it depends on random numbers that the sides draw in different "
                "ways; switch dropout off in before_step"
            )


def _with_lone_outputs(rows: dict[str, Row], own: Trace, other: Trace) -> dict[str, Row]:
    """What only one model returns comes before the loss and the gradients, which it may explain."""
    lone = {
        key: Row(
            Entry(key, ROOT, Phase.FORWARD),
            (own.values.get(key, ABSENT), other.values.get(key, ABSENT)),
        )
        for key in own.outputs + other.outputs
        if (key in own.values) != (key in other.values)
    }
    keys = list(rows)
    end = next(
        (i for i, key in enumerate(keys) if key == LOSS_KEY or key.endswith(".grad")), len(keys)
    )
    return {key: rows[key] for key in keys[:end]} | lone | rows
