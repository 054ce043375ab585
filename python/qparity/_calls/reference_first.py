"""The lockstep for a reference that can adopt nothing: neither a value nor a dropout's mask."""

from __future__ import annotations

from typing import Any

from qparity import _native
from qparity._calls import rows
from qparity._calls.lockstep import CallLockstep
from qparity._calls.stepper import Mode, Start, Stepper
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import Run


class ReferenceFirst(CallLockstep):
    """The sides change places while they run, and are judged in their own."""

    def __init__(self, steppers: list[Stepper], *options: Any) -> None:
        super().__init__(steppers, *options)
        self._turned = CallLockstep(steppers[::-1], _native.Rules())
        self._turned._tally = self._tally

    def _run_both(self, starts: list[Start], batch: Any, mode: Mode) -> list[Run]:
        names = self._present_names()
        runs = self._turned._run_both(starts[::-1], batch, mode)
        self._learn(runs)
        candidate, reference = runs
        # The judge looks for this on the reference's points.
        theirs = names.by_key(LEADER, candidate)
        for key, point in names.by_key(FOLLOWER, reference).items():
            point.same = key in theirs and theirs[key].same
        return [reference, candidate]

    def _learn(self, runs: list[Run]) -> None:
        """Which modules correspond. The review finds that out for its own pairing only."""
        names, revised = self._turned._known_names(), not any(run.compiled for run in runs)
        while revised:
            traces = [rows.trace_of(role, run, names, set())[0] for role, run in enumerate(runs)]
            revised = names.pairing.revise(traces)
