"""A finding, with what is needed to explain it and to tell what follows from it."""

from __future__ import annotations

import dataclasses
from typing import Any

from qparity import _native
from qparity._calls.pairs import Pair
from qparity._native import Entry
from qparity._trace import Call

SIDES = ("reference", "candidate")


@dataclasses.dataclass
class Blame:
    # The reference's call and the candidate's.
    calls: list[Call | None] = dataclasses.field(default_factory=lambda: [None, None])
    cause: str = ""
    explanation: str = ""
    # Pairs of the reference's and the candidate's constants that make all the difference.
    constants: list[tuple[float, float]] = dataclasses.field(default_factory=list)
    # The side without whose call the two agree.
    extra: int | None = None

    @staticmethod
    def of(role: int, call: Call | None) -> Blame:
        blame = Blame()
        blame.calls[role] = call
        return blame


@dataclasses.dataclass
class Difference:
    entry: Entry
    finding: _native.Finding
    blame: Blame = dataclasses.field(default_factory=Blame)
    pair: Pair | None = None
    # The calls and versions that lead to it.
    inputs: set[Any] = dataclasses.field(default_factory=set)
    # If only the replay shows it: both sides' values there, and their bound.
    replayed: tuple[Any, Any, Any] | None = None
    # If an oracle found it: the call whose result is wrong. The one to blame may lie before it.
    wrong: Call | None = None

    def __post_init__(self) -> None:
        self.finding.layer, self.finding.phase = self.entry.layer, self.entry.phase
        self.finding.tensor = self.entry.key.partition("@")[0]
