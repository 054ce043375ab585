"""Where each rank's tensor may lie in the reference's, going by their shapes."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

from qparity._trace import Placement

Window = tuple[slice, ...]


@dataclasses.dataclass
class Layout:
    """For each rank: the number of its batch, and its place among the ranks that share that."""

    batch: list[int]
    peer: list[int]
    # How many ranks a gradient is averaged over, by DDP or FSDP.
    averaged: int

    @property
    def batches(self) -> int:
        return max(self.batch) + 1

    def firsts(self) -> list[int]:
        """A rank for each batch."""
        return [self.batch.index(each) for each in range(self.batches)]


@dataclasses.dataclass
class Part:
    shape: tuple[int, ...]
    placement: Placement | None

    def span(self) -> tuple[int, ...]:
        """What it would be without the sharding that it declares."""
        return self.placement.whole if self.placement else self.shape


@dataclasses.dataclass
class Tiling:
    windows: list[Window]
    # Whether the ranks' batches lie side by side in it, and their peers' parts.
    by_batch: bool
    by_peer: bool


def tilings(whole: tuple[int, ...], parts: list[Part], layout: Layout) -> Iterator[Tiling]:
    """Each covers the whole. Those that have the batches on an earlier axis come first."""
    spans = [each.span() for each in parts]
    if any(len(each) != len(whole) for each in spans):
        return
    axes = [axis for axis, n in enumerate(whole) if any(each[axis] != n for each in spans)]
    both = [(batch, peer) for batch, peer in zip(layout.batch, layout.peer, strict=True)]
    orders: dict[str, list[tuple[int, ...]]] = {
        "batch": [each[:1] for each in both],
        "peer": [each[1:] for each in both],
        "batch and peer": list(both),
    }
    for names in itertools.permutations(orders, len(axes)):
        if len(names) > 1 and "batch and peer" in names:
            continue
        starts = {
            axis: _starts([each[axis] for each in spans], orders[name], whole[axis])
            for axis, name in zip(axes, names, strict=True)
        }
        if all(starts.values()):
            windows = [
                _window(part, {axis: each[rank] for axis, each in starts.items()})
                for rank, part in enumerate(parts)
            ]
            yield Tiling(windows, any("batch" in n for n in names), any("peer" in n for n in names))


def _starts(sizes: list[int], order: list[tuple[int, ...]], total: int) -> list[int]:
    """Empty unless the parts fill the axis in that order."""
    by_place = dict(zip(order, sizes, strict=True))
    if sum(by_place.values()) != total or [by_place[each] for each in order] != sizes:
        return []
    return [sum(size for place, size in by_place.items() if place < each) for each in order]


def _window(part: Part, starts: dict[int, int]) -> Window:
    inner = part.placement.offset if part.placement else (0,) * len(part.shape)
    begins = (starts.get(axis, 0) + offset for axis, offset in enumerate(inner))
    return tuple(slice(at, at + n) for at, n in zip(begins, part.shape, strict=True))
