"""What `check` does otherwise for a distributed candidate."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from qparity._calls.lockstep import CallLockstep
from qparity._frameworks.side import Side
from qparity._pairing import LEADER
from qparity._ranks import wrappers
from qparity._ranks.lockstep import RankLockstep
from qparity._ranks.meetings import Meetings, meeting
from qparity._ranks.wrappers import RankSide, Spread


class Job:
    def __init__(self, sides: list[Side], spread: Spread, reason: str) -> None:
        """`reason` says why the check cannot be made. No rank then waits for another."""
        self.reason, self._spread = reason, spread
        self.sides: list[Side] = sides if reason else [RankSide(s.model, s.name) for s in sides]
        self._meetings: Meetings | None = None
        self._lockstep: RankLockstep | None = None

    @staticmethod
    def of(sides: list[Side]) -> Job | None:
        """None if each rank is to check its own two models, as with DDP on both sides."""
        own, theirs = (wrappers.spread_of(each.model) for each in sides)
        if not (spread := theirs or own) or (
            own and theirs and not (own.sharded or theirs.sharded)
        ):
            return None
        return Job(sides, spread, wrappers.why_unsupported(own, spread, sides))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds the restoring of the models, which would put a broken reducer back."""
        try:
            with contextlib.nullcontext() if self.reason else meeting() as self._meetings:
                yield
        finally:
            if self._lockstep is not None and self._lockstep.is_amid_a_step:
                wrappers.renew_static_graphs(self.sides[LEADER].model)

    def lockstep(self, *options: Any) -> CallLockstep:
        if self._meetings is None:
            return CallLockstep(*options)
        self._lockstep = RankLockstep(self._meetings, self._spread.peers, *options)
        return self._lockstep
