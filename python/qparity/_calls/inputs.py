"""What a pair's stretches really started from, which decides how its values can be compared."""

from __future__ import annotations

from collections.abc import Callable

from qparity._calls.graph import Graph
from qparity._calls.pairs import Anchors, Pair
from qparity._calls.rounding import Rounding
from qparity._calls.stepper import Mode
from qparity._keys import LOSS
from qparity._native import Phase
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import OPTIMIZER, Origin, Run

_ROLES = FOLLOWER, LEADER


class Inputs:
    def __init__(
        self,
        runs: list[Run],
        graph: Graph,
        anchors: Anchors,
        mode: Mode,
        real: Callable[[Pair], Rounding],
    ) -> None:
        self._runs, self._graph, self._anchors = runs, graph, anchors
        self._mode, self._real = mode, real
        self._adopts = all(run.adopts for run in runs)

    def are_equal(self, pair: Pair) -> bool:
        """So that no flip can have spread."""
        if self._mode.lockstep:
            if not self._adopts and not all(each.same for each in self.own(pair)):
                return False
            return not self._mode.misled
        real = self._real(pair)
        if self._graph.is_identical(pair) and real.is_in_one_type():
            return True
        return pair.entry.phase == Phase.END and all(
            call.place.layer in (OPTIMIZER, LOSS) for calls in real.calls for call in calls
        )

    def own(self, pair: Pair) -> list[Pair]:
        """The pairs that its stretch starts from, at which each side kept its own value."""
        leaves = (node.version for nodes in self._real(pair).nodes for node in nodes)
        found = (each for leaf in leaves if leaf for each in self._anchors.pairs.get(leaf, ()))
        itself = {pair.ref(role).version for role in _ROLES}
        others = (p for p in found if itself.isdisjoint(p.ref(role).version for role in _ROLES))
        return [p for p in others if not p.point.given and p.point.own is None]

    def are_all_seen(self, pair: Pair) -> bool:
        """Whether the reference's calls show all that it makes of the stretch's inputs."""
        real, paired = self._real(pair), self._anchors.pairs
        leaves = [node.version for node in real.nodes[FOLLOWER] if node.version]
        unseen = any(each.origin == Origin.OUTSIDE and each not in paired for each in leaves)
        seen = bool(real.calls[FOLLOWER]) and not unseen and not self._runs[FOLLOWER].leaks
        return seen and real.is_faithful(FOLLOWER)
