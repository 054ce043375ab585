"""Two eager models that each rank checks by itself, since neither or both are distributed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from qparity._calls.difference import SIDES
from qparity._calls.lockstep import CallLockstep, RunSide
from qparity._calls.stepper import Mode
from qparity._ranks import races, wrappers
from qparity._trace import ITEM, Run, versions_behind


class AloneLockstep(CallLockstep):
    def _take(self, step: Callable[[], Run]) -> Run:
        return super()._take(lambda: races.watched(step))

    def _in_turn(self, run: RunSide, batch: Any, mode: Mode) -> list[Run]:
        runs = super()._in_turn(run, batch, mode)
        joint = list(map(_depends_on_other_ranks, runs))
        if sum(joint) == 1 and not any(each.error for each in runs):
            if not any(wrappers.spread_of(side.model) for side in self._sides):
                role = joint.index(True)
                runs[role].failure = runs[role].failure or (
                    f"only the {SIDES[role]} takes values from other ranks, and no wrapper says "
                    "how they share the work; make it the candidate and wrap it in DDP, so that "
                    "the ranks are held to one process"
                )
        return runs


def _depends_on_other_ranks(run: Run) -> bool:
    """But for a number that is only logged."""
    ends = [each.ref.version for each in run.points if each.ref and not each.name.startswith(ITEM)]
    return any(each.joint and each.joint.ranks > 1 for each in versions_behind(ends))
