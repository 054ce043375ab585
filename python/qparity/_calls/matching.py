"""Finds the modules' borders in a run that has none, by their values in a float64 replay.

A compiler has moved, fused and dropped ops, and what it notes of their layers is patchy. But up to
a fault, a border's value is among those that the graph computes.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from qparity._calls import arrays, replay
from qparity._calls.graph import Graph, Node, Value, stretch
from qparity._calls.pairs import Pair
from qparity._calls.stretches import fingerprint
from qparity._keys import ROOT
from qparity._names import Names
from qparity._native import Phase
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import Call, Geometry, Held, Point, Ref, Run, Version
from qparity._types import dtype_named

_EQUAL = 1e-9
# Beyond this share of its norm, a value is not taken for a border's wrong counterpart.
_FARTHEST = 0.5


@dataclasses.dataclass
class Match:
    # The new points of the run without borders.
    points: list[Point]
    # The layer in which the other side first makes a value that has no equal, if one does.
    layer: str | None


class Matching:
    def __init__(
        self, graph: Graph, runs: list[Run], names: Names, role: int, pairs: list[Pair]
    ) -> None:
        """`role` is that of the run without borders. It looks at all that leads to `pairs`."""
        self._graph, self._names, self._role = graph, names, role
        self._run, self._guide = runs[role], runs[1 - role]
        self._prints: dict[Value, tuple[float, ...] | None] = {}
        for _ in replay.replay([graph.roots[pair] for pair in pairs], self._printing):
            pass
        self._own, self._theirs = self._index(self._run), self._index(self._guide)
        self._refs: dict[Version, list[Ref]] = collections.defaultdict(list)
        for call in self._run.calls:
            for ref in (*call.results(), *call.leaves()):
                if isinstance(ref, Ref) and ref.geometry and ref.covers():
                    self._refs[ref.version].append(ref)

    def _printing(self, node: Node, operands: dict[Version, Any]) -> list[Any]:
        results = replay.in_float64(node, operands)
        self._prints |= {(node, index): fingerprint(each) for index, each in enumerate(results)}
        return results

    def _print(self, version: Version) -> tuple[float, ...] | None:
        return self._prints.get(self._graph.made(version))  # type: ignore[arg-type]

    def _index(self, run: Run) -> dict[float, tuple[list[Version], Any]]:
        """By size: the versions in their order, and their fingerprints."""
        found: dict[float, list[Version]] = collections.defaultdict(list)
        for version in (each for call in run.calls for each in call.outputs):
            if (mark := self._print(version)) is not None:
                found[mark[0]].append(version)
        return {n: (each, np.array(list(map(self._print, each)))) for n, each in found.items()}

    def _equals(self, value: Value | None, index: Any) -> list[Version]:
        mark = self._prints.get(value)  # type: ignore[arg-type]
        if mark is None or mark[0] not in index:
            return []
        versions, marks = index[mark[0]]
        alike = (np.abs(marks - mark) <= _EQUAL * np.abs(mark)).all(1)
        return [versions[each] for each in np.flatnonzero(alike)]

    def place_calls(self) -> None:
        """Each takes the layer of the call that gives its value on the other side. One that has no
        such twin goes with the call that it serves, or else with the one that it follows."""
        calls = [each for each in self._run.calls if each.outputs]
        readers: dict[Version, Call] = {}
        for call in reversed(calls):
            value = self._graph.made(call.outputs[0])
            twins = [each.call for each in self._equals(value, self._theirs) if each.call]
            twins.sort(key=lambda each: each.place.phase != call.place.phase)
            served = next((readers[each] for each in call.outputs if each in readers), None)
            if twins and not call.placed:
                layer = self._names.pairing.path_on(self._role, twins[0].place.layer)
                call.place = call.place._replace(
                    layer=layer, line=call.place.line or twins[0].place.line
                )
            elif served and not call.placed:
                call.place = served.place._replace(line=call.place.line or served.place.line)
            if twins or served:
                call.placed = True
                readers |= dict.fromkeys(call.reads, call)
        for call in (each for each in calls if not each.placed):
            makers = [each.call for each in call.reads if each.call is not None]
            if makers and (last := max(makers, key=lambda each: each.time)).placed:
                place = last.place
                call.place = call.place._replace(
                    layer=place.layer, line=call.place.line or place.line
                )

    def borders(self, pair: Pair, paired: set[Point]) -> Match:
        """Pairs those that have an equal, and the first that has none with what is nearest."""
        guide = 1 - self._role
        root = self._graph.roots[pair][guide]
        inside, lone = set(stretch(root)), self._lone(root, self._own)
        inside |= {each for node in inside for each, _ in node.operands.values()}
        wrong = self._lone(self._graph.roots[pair][self._role], self._theirs)
        # Where no output was compared, a gradient may be the first sign of a wrong forward pass.
        outputs = (
            p.ref
            for p in self._guide.points
            if p.owner == ROOT and p.name.startswith("output") and p.phase == Phase.FORWARD
        )
        backward = _is_late(pair) and not any(
            r and self._graph.made(r.version) in lone for r in outputs
        )
        points, layer, grafted = [], None, False
        for point in sorted(self._guide.points, key=lambda each: each.time):
            if point in paired or not _is_border(point):
                continue
            assert point.ref is not None
            value = self._graph.made(point.ref.version)
            if value is None or value[0] not in inside:
                continue
            # What the model returns may be what its last module does.
            if value == root and pair.point.owner != ROOT:
                continue
            if equals := self._equals(value, self._own):
                points.append((point, equals[:4], _EQUAL * 1e3))
            elif value in lone and not grafted and (point.phase == Phase.BACKWARD) == backward:
                key = self._names.key(guide, point)
                layer = self._names.entry(key, point).layer if key else None
                versions, _ = self._own.get(point.ref.version.size, ([], None))
                options = [each for each in versions if self._graph.made(each) in wrong]
                points.append((point, options[:64], _FARTHEST))
                grafted = True
        return Match(list(self._counterparts(points)), layer)

    def _lone(self, root: Value, others: Any) -> set[Value]:
        """The values that lead to the root from the last ones that the other side has too."""
        found, waiting = set(), [root]
        while waiting:
            value = waiting.pop()
            if value not in found and not value[0].shared:
                if value == root or not self._equals(value, others):
                    found.add(value)
                    waiting += value[0].operands.values()
        return found

    def _counterparts(self, wanted: list[tuple[Point, list[Version], float]]) -> Iterator[Point]:
        groups: list[Any] = [
            [self._graph.made(each)]
            for point, options, _ in wanted
            for each in (point.ref.version, *options)  # type: ignore[union-attr]
        ]
        rows = replay.replay(groups, replay.in_float64)
        for point, options, farthest in wanted:
            assert point.ref is not None
            target = point.ref.view(next(rows)[0])
            best: tuple[float, Ref | None, Any] = farthest, None, None
            for version in options:
                (row,) = next(rows)
                for ref in self._views(version, point.ref):
                    if (distance := _distance(target, ref.view(row))) < best[0]:
                        best = distance, ref, row
            if best[1] is not None:
                yield self._point_at(point, best[1], best[2])

    def _views(self, version: Version, like: Ref) -> Iterator[Ref]:
        """The ways to see it in that shape."""
        assert like.geometry is not None
        if version.dtype.is_float != like.dtype.is_float:
            return
        shape = like.geometry.shape
        stride = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        found = [each.geometry for each in self._refs[version] if each.dtype is version.dtype]
        found += [like.geometry, Geometry(shape, stride, 0)]
        for geometry in dict.fromkeys(found):
            if geometry is not None and arrays.fits(geometry.shape, shape, False):
                yield Ref(version, version.dtype, geometry)

    def _point_at(self, theirs: Point, ref: Ref, row: Any) -> Point:
        owner = self._names.pairing.path_on(self._role, theirs.owner)
        point = Point(owner, theirs.name, True, theirs.phase, ref, 0, theirs.author).date()
        point.replayed = True
        _hold(point, row, self._run)
        return point


def _hold(point: Point, row: Any, run: Run) -> None:
    assert point.ref is not None
    version, dtype = point.ref.version, point.ref.dtype
    if version.held is None:
        narrow = dtype.is_floating_point and dtype.itemsize <= 4
        version.held = Held(row.astype(np.float32) if narrow else row)
        run.held.append(version.held)
    if dtype.is_floating_point and dtype.itemsize < 4:
        point.own_type = dtype_named("float32")


def move_behind(call: Call, graph: Graph, run: Run) -> list[Point]:
    """For a call that only this run makes, on a border's value: the border lies behind it, since
    what follows reads its result. Gives the points that have moved."""
    given = call.args[0] if call.args else None
    if not isinstance(given, Ref) or len(call.made) != 1:
        return []
    made, phase = call.made[0][1], call.place.phase
    readers = [c for c in run.calls if given.version in c.reads and c.place.phase == phase]
    # A graph also hands on what it saves for the backward pass.
    readers = [each for each in readers if each.name != "aten.clone"]
    if readers != [call] or (made.geometry, made.dtype) != (given.geometry, given.dtype):
        return []
    points = [p for p in run.points if p.replayed and p.ref and p.ref.version is given.version]
    value = graph.made(made.version)
    if points and value is not None:
        ((row,),) = replay.replay([[value]], replay.in_float64)
        for point in points:
            assert point.ref is not None
            point.ref = dataclasses.replace(point.ref, version=made.version)
            _hold(point.date(), row, run)
    return points


def role_without_borders(runs: list[Run]) -> int | None:
    flat = [role for role in (FOLLOWER, LEADER) if runs[role].flat]
    return flat[0] if len(flat) == 1 else None


def _is_late(pair: Pair) -> bool:
    return pair.entry.phase in (Phase.BACKWARD, Phase.END)


def _is_border(point: Point) -> bool:
    if not point.at_border or point.owner == ROOT or point.ref is None:
        return False
    named = point.name.startswith(("input", "output"))
    return named and point.ref.geometry is not None and point.ref.covers()


def _distance(a: Any, b: Any) -> float:
    gap = np.sqrt(np.square(arrays.gap(a, b.reshape(a.shape))).sum())
    sizes = arrays.magnitudes(a)
    return float(gap and gap / np.sqrt(np.square(sizes[sizes < arrays.HUGE]).sum()))
