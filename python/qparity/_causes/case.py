"""What a hypothesis is given, and what it answers."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable

import numpy as np

from qparity._arrays import Array
from qparity._pairing import class_name
from qparity._quantizers.audit import SideRun
from qparity._row import Row


@dataclasses.dataclass
class Cause:
    id: str
    explanation: str
    side: int | None = None


@dataclasses.dataclass
class Case:
    """The first row that differs, and all that is known of its step."""

    key: str
    row: Row
    side_runs: list[SideRun]
    step: int
    training: bool
    # The reference's and the candidate's constants that are known to make all the difference.
    constants: list[tuple[float, float]] = dataclasses.field(default_factory=list)
    # Whether the difference goes away after a change to the models.
    vanishes: Callable[[Callable[[], object]], bool] = lambda change: True

    def __post_init__(self) -> None:
        self.layer = self.row.entry.layer
        self.phase = self.row.entry.phase
        self.names = [each.side.name for each in self.side_runs]
        self.modules = [each.module(self.layer) for each in self.side_runs]
        self.trace = self.side_runs[0].trace
        self.before = self.side_runs[0].start
        self.is_norm_or_dropout = bool(re.search("Norm|Dropout", class_name(self.modules[0])))
        # False for what a module hands to its children.
        self.is_own = self.key == self.row.entry.key

    def lone(self, test: Callable[[Array], object]) -> int | None:
        """The side whose value passes the test, if the other's does not."""
        passed = [bool(test(value)) for value in self.row.values]
        return passed.index(True) if passed[0] != passed[1] else None

    def left_in_float(self, side: int, how: str) -> Cause:
        names = self.names
        cause = "left-in-float" if names[side] != "reference" else "exclusion-missed"
        return Cause(cause, f"{names[1 - side]} quantizes here, and {names[side]} {how}")


def close(a: Array, b: Array) -> bool:
    return a.shape == b.shape and bool(np.allclose(a, b, rtol=1e-4, atol=0))
