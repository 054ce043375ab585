"""Fits a step's tensors into a budget. The largest become digests."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable

import numpy as np

from qparity import _heap, _native
from qparity._journal import Stored, stored, stored_bound
from qparity._keys import DIGEST, is_within
from qparity._native import Phase
from qparity._pairing import FOLLOWER, LEADER
from qparity._row import ABSENT, Row

# In bytes for each side: a step that agrees, one that does not, and that where there are no dumps.
AGREEING, DIVERGING, IN_MEMORY = (each << 20 for each in (8, 256, 8))
# No digest is worth its loss for fewer bytes.
_ALWAYS_WHOLE = 256


@dataclasses.dataclass
class _Item:
    # By side.
    tensors: dict[int, Stored]
    # The lowest is stored first.
    rank: int
    row: Row | None = None
    whole: bool = True

    @functools.cached_property
    def size(self) -> int:
        sizes = (
            int(array.nbytes) // (2 if "float8" in dtype or dtype == "bfloat16" else 1)
            for _, array, dtype in self.tensors.values()
        )
        return max(sizes, default=0)


def thinned(
    rows: Iterable[Row],
    scales: list[list[Stored]],
    each_bound: bool,
    budget: int | None,
    wanted: list[str],
    digests: bool,
) -> list[list[Stored]]:
    """Gives each side's tensors.

    Args:
        each_bound: Whether each element's bound is kept, and not only each tensor's largest.
        budget: In bytes for each side.
        wanted: Layers that come before all others, and keys that are stored whatever they take.
        digests: Without them, what does not fit is left out.
    """
    items: dict[str, _Item] = {}
    added = 0
    for row in rows:
        item = items[row.entry.key] = _item(row, wanted)
        added += item.size
        _heap.made(sum(each.size for each in row.values))
        # Meanwhile too, or all of a step's tensors would be held at once.
        if budget is not None and 4 * added > budget:
            _fit(items.values(), budget, digests)
            added = 0
    computed: dict[str, _Item] = {}
    for side, own in enumerate(scales):
        for each in own:
            computed.setdefault(each[0], _Item({}, 2)).tensors[side] = each
    every = [*items.values(), *computed.values()]
    if budget is not None:
        _fit(every, budget, digests)
    tensors: list[list[Stored]] = [[], []]
    for item in (each for each in every if each.tensors):
        for side, each in item.tensors.items():
            tensors[side].append(each)
        tensors[FOLLOWER] += stored_bound(item.row, each_bound) if item.row else []
    return tensors


def _fit(items: Iterable[_Item], budget: int, digests: bool) -> None:
    whole = (each for each in items if each.whole)
    for item in sorted(whole, key=lambda each: (each.rank, each.size)):
        if item.rank == 0 or item.size <= max(budget, _ALWAYS_WHOLE):
            budget = max(budget - item.size, 0)
        else:
            item.tensors, item.row, item.whole = _digests(item) if digests else {}, None, False


def _item(row: Row, wanted: list[str]) -> _Item:
    entry = row.entry
    tensors = {
        side: stored(entry.key, array, row.narrow_types[side])
        for side, array in enumerate(row.values)
        if array is not ABSENT
    }
    # The weights are stored once, and must not cut short a history that later steps have room for.
    rank = {Phase.OBSERVE: 2, Phase.START: 4, Phase.END: 4}.get(entry.phase, 3)
    if any(is_within(entry.layer, each) for each in wanted):
        rank = 1
    return _Item(tensors, 0 if entry.key.replace(".float64", "") in wanted else rank, row)


def _digests(item: _Item) -> dict[int, Stored]:
    same = item.row is not None and item.row.values[FOLLOWER] is item.row.values[LEADER]
    found: dict[int, Stored] = {}
    for side, (key, array, _) in item.tensors.items():
        numbers = found[FOLLOWER][1] if same and found else np.array(_native.digest(array))
        found[side] = stored(key + DIGEST, numbers)
    return found
