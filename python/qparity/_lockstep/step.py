"""One step of a check: what the sides started from, what they gave, and the judge's word on it."""

from __future__ import annotations

import dataclasses
from typing import NoReturn

import numpy as np

from qparity import _native
from qparity._arrays import Array
from qparity._causes import explain
from qparity._causes.case import Case
from qparity._keys import LOSS_KEY, layer_of
from qparity._lockstep.audit import SideRun
from qparity._lockstep.noise import ABSENT, Row
from qparity._lockstep.pairing import FOLLOWER, LEADER, Pairing
from qparity._lockstep.player import Player
from qparity._lockstep.trace import Trace
from qparity._native import Entry, Phase


class Over(Exception):
    """The verdict has its finding, or its reason to be inconclusive."""


@dataclasses.dataclass
class Step:
    players: list[Player]
    pairing: Pairing
    rules: _native.Rules
    verdict: _native.Verdict
    training: bool
    # Each side's state, by the follower's keys.
    starts: list[dict[str, Array]]

    def __post_init__(self) -> None:
        self.number = self.verdict.steps
        self.tolerances = self.rules.tolerances_alone()
        self.rows: list[Row] = []
        self.traces = [Trace(), Trace()]
        # Why this step cannot count as having agreed, though the check may go on to a finding.
        self.doubts: list[str] = []
        follower, leader = (player.side for player in self.players)
        self.alike = (follower.framework, follower.device()) == (leader.framework, leader.device())
        self.state_epsilon = max(follower.state_epsilon(), leader.state_epsilon())

    def side_runs(self) -> list[SideRun]:
        return [
            SideRun(player.side, role, self.pairing, self.starts[role], self.traces[role])
            for role, player in enumerate(self.players)
        ]

    def judge(self, rows: dict[str, Row]) -> None:
        self.rows += rows.values()
        for key, row in rows.items():
            if (finding := self.difference(row)) is not None:
                explain(Case(key, row, self.side_runs(), self.number, self.training), finding)
                self.settle(row.entry, finding)

    def difference(self, row: Row) -> _native.Finding | None:
        """Accepted or not, since that may depend on its cause."""
        return row.judge(self.verdict, self.tolerances, self.number, self.training)

    def settle(self, entry: Entry, finding: _native.Finding) -> None:
        """Ends the check, unless a rule accepts the finding."""
        if self.verdict.accept(self.rules, entry, finding):
            self.verdict.compared -= 1
            return
        self.verdict.first = finding
        raise Over

    def give_up(self, reason: str) -> NoReturn:
        self.verdict.reason = reason
        raise Over

    def doubt(self, key: str, reason: str) -> None:
        """That a tensor could not be compared, unless the user accepts any difference in it."""
        row = Row(Entry(key, layer_of(key), Phase.FORWARD), (np.zeros(()), ABSENT))
        if row.passes(self.rules):
            row.judge(self.verdict, self.rules, self.number, self.training)
        else:
            self.doubts.append(reason)

    def essential_rows(self) -> list[Row]:
        """What a dump keeps of a step that agreed."""

        def is_essential(entry: Entry) -> bool:
            if entry.phase in (Phase.START, Phase.OBSERVE):
                return entry.phase == Phase.OBSERVE or self.number == 0
            return entry.key == LOSS_KEY or entry.key.removesuffix(".grad") in self.starts[FOLLOWER]

        return [row for row in self.rows if is_essential(row.entry)]

    def inputs_of(self, layer: str) -> list[Row]:
        """What the layer was handed, under its own name, for whoever looks at the dump."""
        trace = self.traces[FOLLOWER]
        return [
            Row(Entry(key, layer, entry.phase), (used, used))
            for key, entry in trace.entries.items()
            if layer_of(key) == layer and entry.key != key and (used := trace.used(key)) is not None
        ]


def state_rows(states: list[dict[str, Array]], phase: Phase) -> dict[str, Row]:
    suffix = "@before" if phase == Phase.START else "@after"
    return {
        key: Row(Entry(key + suffix, layer_of(key), phase), (own, states[LEADER][key]))
        for key, own in states[FOLLOWER].items()
        if key in states[LEADER]
    }
