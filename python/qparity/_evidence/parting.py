"""The few calls in which two sides part, with their values in float64. It outlives its step."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from qparity import _native
from qparity._arrays import FLOAT32_EPSILON, Array
from qparity._calls import arrays, replay
from qparity._calls.graph import Graph, Node, Value
from qparity._calls.meaning import views
from qparity._calls.pairs import Pair
from qparity._calls.stretches import Stretches
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import Call, Ref

Rows = dict[Value, Any]
_ROLES = FOLLOWER, LEADER
_MOST_TRIALS = 40
# Of each side's first values, in the search for the two that part.
_MOST_CONSIDERED = 24


class End(NamedTuple):
    value: Value
    ref: Ref


@dataclasses.dataclass
class Parting:
    pair: Pair
    roots: list[Value]
    # Each side's calls from the last values that the other has too.
    nodes: list[list[Node]]
    # All that those read and make.
    rows: Rows
    bound: Any = 0.0

    @staticmethod
    def of(graph: Graph, pair: Pair, most: int, by_value: bool = True) -> Parting | None:
        """None if it has more than `most` numbers, or if a call cannot be made again. Without
        `by_value` it has every call that the other side does not make."""
        if pair not in graph.roots:
            return None
        stretches = Stretches(graph, pair)
        if by_value:
            nodes = [stretches.without_equal(role) for role in _ROLES]
        else:
            nodes = [[node for node in each if node.call] for each in stretches.nodes]
        sizes = {root: pair.ref(role).version.size for role, root in enumerate(stretches.roots)}
        for node in itertools.chain(*nodes):
            assert node.call is not None
            sizes |= {value: version.size for version, value in node.operands.items()}
            sizes |= {(node, at): version.size for at, version in enumerate(node.call.outputs)}
        if sum(sizes.values()) > most:
            return None
        rows = next(replay.replay([list(sizes)], replay.in_float64, stretches.known))
        if not all(map(arrays.is_dense, rows)):
            return None
        parting = Parting(
            pair, stretches.roots, nodes, dict(zip(sizes, map(np.array, rows), strict=True))
        )
        own, theirs = parting.values(parting.rows, parting.rows)
        gap = arrays.largest(arrays.gap(own, theirs))
        parting.bound = min(4 * FLOAT32_EPSILON * arrays.largest(own), gap / 4)
        return parting

    def values(self, own: Rows, theirs: Rows) -> tuple[Array, Array]:
        """The pair's tensor on each side."""
        return views(self.pair, [own[self.roots[FOLLOWER]], theirs[self.roots[LEADER]]])

    def mismatch(self, own: Rows, theirs: Rows) -> _native.Finding | None:
        return arrays.mismatch(*self.values(own, theirs), self.bound)

    def again(
        self,
        role: int,
        edits: Mapping[Value, Callable[[Array], Array]],
        calls: Mapping[Call, Call] | None = None,
    ) -> Rows:
        """With some values edited, and some calls in place of others."""
        rows = self.rows | {value: edit(self.rows[value]) for value, edit in edits.items()}
        changed = set(edits)
        for node in self.nodes[role]:
            assert node.call is not None
            call = (calls or {}).get(node.call, node.call)
            if call is node.call and changed.isdisjoint(node.operands.values()):
                continue
            operands = {version: rows[value] for version, value in node.operands.items()}
            made = replay.in_float64(dataclasses.replace(node, call=call), operands)
            for value, row in zip(((node, at) for at in itertools.count()), made, strict=False):
                row = np.full(len(self.rows[value]), np.nan) if row is None else row
                rows[value] = edits[value](row) if value in edits else row
                changed.add(value)
        return rows

    @functools.cached_property
    def cut(self) -> tuple[End, End]:
        """The first two values that differ, and after which the sides do the same."""
        ranked = sorted(
            itertools.product(self._ends(FOLLOWER), self._ends(LEADER)),
            key=lambda ends: sum(map(self._rank, ends)),
        )
        unequal = (ends for ends in ranked if self._are_unequal_twins(*ends))
        for ends in itertools.islice(unequal, _MOST_TRIALS):
            # Both ways, since floor(x) would not change the other side's round(x).
            if not self.mismatch(self.rows, self.fixed(LEADER, ends)):
                if not self.mismatch(self.fixed(FOLLOWER, ends), self.rows):
                    return ends
        return self.last

    @property
    def last(self) -> tuple[End, End]:
        own, theirs = (End(self.roots[role], self.pair.ref(role)) for role in _ROLES)
        return own, theirs

    def fixed(self, role: int, ends: tuple[End, End]) -> Rows:
        """The side's values if it went on from the other's end."""
        own, other = ends[role], ends[1 - role]
        theirs = other.ref.view(self.rows[other.value])

        def edit(row: Array) -> Array:
            target = own.ref.view(row := row.copy())
            if not arrays.repeats_elements(target):
                target[...] = arrays.fitted(theirs, target, self._is_turned(own))
            return row

        return self.again(role, {own.value: edit})

    def _is_turned(self, end: End) -> bool:
        return self.pair.transposed and end.ref in self.pair.refs

    def _rank(self, end: End) -> int:
        nodes = self.nodes[end.value[0].role]
        return nodes.index(end.value[0]) + 1 if end.value[0] in nodes else 0

    def _ends(self, role: int) -> Iterator[End]:
        seen = set()
        for node in self.nodes[role][:_MOST_CONSIDERED]:
            assert node.call is not None
            made = {version: (node, at) for at, version in enumerate(node.call.outputs)}
            for ref in (*node.call.leaves(), *node.call.results()):
                if isinstance(ref, Ref) and ref.geometry and ref.covers():
                    value = made.get(ref.version) or node.operands.get(ref.version)
                    if value is not None and value not in seen:
                        seen.add(value)
                        yield End(value, ref)
        if self.roots[role] not in seen:
            yield self.last[role]

    def _are_unequal_twins(self, a: End, b: End) -> bool:
        own, theirs = (each.ref.view(self.rows[each.value]) for each in (a, b))
        if not (self._rank(a) or self._rank(b)) or own.dtype.kind != theirs.dtype.kind:
            return False
        return own.shape == theirs.shape and not np.array_equal(own, theirs, equal_nan=True)
