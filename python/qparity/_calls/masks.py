"""Two frameworks draw other numbers, so the reference's dropout takes the candidate's mask."""

from __future__ import annotations

import collections
import math
from typing import Any

from qparity._arrays import Array
from qparity._frameworks.side import Side
from qparity._keys import LOSS, ROOT, parent_of
from qparity._names import Names
from qparity._pairing import LEADER
from qparity._trace import Ref, Run, Version


def drop_rate(draw: tuple[Any, ...]) -> float | None:
    """None for a draw that is no mask."""
    if draw[:1] == ("aten.bernoulli_",):
        return 1 - float(draw[1]) if len(draw) > 1 else 0.5
    return float(draw[1]) if draw[:1] == ("pd_op.dropout",) else None


class Masks:
    """Those of one layer are paired by their order."""

    def __init__(self, side: Side, names: Names, leader: Run | None) -> None:
        self._pairing = names.pairing
        self._waiting: dict[str, list[Ref]] = collections.defaultdict(list)
        # The layers that are a dropout on both sides, and nothing else.
        self._dropouts: set[str] = set()
        if leader is None or side.other is None or not names.pairing.across:
            return
        seen: set[Version] = set()
        own, theirs = side.modules(), side.other.modules()
        for call in leader.calls:
            for ref in (each for each in call.leaves() if isinstance(each, Ref)):
                if ref.version not in seen and drop_rate(ref.version.draw) is not None:
                    seen.add(ref.version)
                    path, layer = call.place.layer, names.layer(LEADER, call.place.layer)
                    self._waiting[layer].append(ref)
                    if side.dropout_rate(own.get(layer)) and (
                        side.other.dropout_rate(theirs.get(path))
                    ):
                        self._dropouts.add(layer)

    def _shared(self, layer: str) -> str:
        while layer not in (ROOT, LOSS) and self._pairing.leader_path(layer) is None:
            layer = parent_of(layer)
        return layer

    def in_place_of(self, own: Ref, layer: str) -> Array | None:
        """Which elements the candidate keeps, if it drops as many as `own` should."""
        if not self._waiting or (rate := drop_rate(own.version.draw)) is None:
            return None
        if not (waiting := self._waiting.get(self._shared(layer))):
            return None
        theirs = waiting.pop(0)
        assert own.geometry is not None and theirs.version.held is not None
        kept: Array = theirs.version.held.read(theirs) != 0
        if kept.shape != own.geometry.shape:
            return None
        if layer in self._dropouts:
            # Elsewhere the order may mislead. Here a difference is not down to chance.
            own.version.draw = theirs.version.draw = ()
        elif not math.isclose(rate, drop_rate(theirs.version.draw) or 0, rel_tol=1e-6):
            return None
        expected = rate * kept.size
        excess = abs(kept.size - int(kept.sum()) - expected)
        return kept if excess <= 6 * math.sqrt(expected * (1 - rate)) + 1 else None
