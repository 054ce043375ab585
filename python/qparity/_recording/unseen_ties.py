"""Near-ties in NumPy or an extension. No call shows them, so no replay can excuse one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

import numpy as np

from qparity._arrays import Array
from qparity._calls import arrays, budget
from qparity._keys import LOSS
from qparity._native import Phase
from qparity._recording.bounds import DUMP, LAST_DIGITS, LIVE, Stretch
from qparity._trace import Origin, Version

# The share of elements that near-ties may move: in a quantizer's result, and after a product, which
# spreads each over a row.
_AT_TIES, _BEHIND_TIES = 1 / 16, 1 / 4


class UnseenTies:
    def __init__(self, named: Collection[Version], held: Callable[[], Iterable[Array]]) -> None:
        """No call has made the `named` borders either, nor the values that the model has `held`."""
        self._named, self._held = named, held

    def may_explain(self, stretch: Stretch) -> bool:
        """Whether code that makes no calls takes part, and differs as rarely as near-ties do."""
        pair = stretch.pair
        if pair.same or pair.entry.phase not in (Phase.FORWARD, Phase.BACKWARD):
            return False
        if not stretch.calls[LIVE]:
            is_output = pair.entry.phase == Phase.FORWARD and pair.key.startswith(
                f"{pair.entry.layer}/output"
            )
            return is_output and _is_rare(*pair.values(), _AT_TIES)
        theirs, own = (self._unseen_operands(stretch, role) for role in (DUMP, LIVE))
        if [each.size for each in theirs] != [each.size for each in own]:
            return _is_rare(*pair.values(), _BEHIND_TIES)
        apart = [each for each in zip(theirs, own, strict=True) if _share_off(*each)]
        return bool(apart) and all(_is_rare(*each, _AT_TIES) for each in apart)

    def _unseen_operands(self, stretch: Stretch, role: int) -> list[Array]:
        calls = (x for x in stretch.calls[role] if x.place.layer != LOSS)
        rows = (
            each.held.row()
            for each in dict.fromkeys(version for call in calls for version in call.reads)
            if each.origin in (Origin.OUTSIDE, Origin.GIVEN) and each not in self._named
            if each.held is not None and each.size > 1
        )
        return [each for each in rows if not self._is_held(each)]

    def _is_held(self, row: Array) -> bool:
        """In any order, as a weight may lie in memory."""
        alike = (each for each in self._held() if each.size == row.size)
        own = np.sort(arrays.widened(row))
        return any(np.array_equal(np.sort(each, axis=None), own) for each in alike)


def _share_off(a: Array, b: Array) -> float:
    bound = LAST_DIGITS * arrays.largest(a) if arrays.is_float(a) else 0.0
    return float((arrays.gap(a, b) > bound).mean())


def _is_rare(a: Array, b: Array, most: float) -> bool:
    return 0 < _share_off(a, b) <= most and budget.exceeded(a, b, "") is None
