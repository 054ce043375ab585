"""The points that both sides have, causes before effects."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from qparity._arrays import Array
from qparity._calls import arrays
from qparity._keys import ROOT, layer_of, parent_of
from qparity._names import Names
from qparity._native import Entry, Phase
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import ITEM, Origin, Point, Ref, Run, Version, is_short
from qparity._types import DType, dtype_named, epsilon_of

# The owner of the batch's tensors, which go by their order.
BATCH = "(batch)"


@dataclasses.dataclass(eq=False)
class Pair:
    key: str
    entry: Entry
    # The reference's and the candidate's. One is None if it lacks a point that is required.
    points: tuple[Point | None, Point | None]
    transposed: bool = False
    # Where it lies among the reference's calls.
    moment: float = 0.0

    def __post_init__(self) -> None:
        self.refs: list[Ref | None] = [None if p is None else p.ref for p in self.points]
        self.point = next(each for each in self.points if each is not None)
        self.same = self.point.same and None not in self.refs
        self.idle = all(each is not None and each.idle for each in self.points)
        self.replayed = any(each is not None and each.replayed for each in self.points)
        self.factor = max(each.factor for each in self.points if each is not None)
        self.fits = None not in self.refs and arrays.fits(
            self._point(LEADER).shape(), self._point(FOLLOWER).shape(), self.transposed
        )

    def ref(self, role: int) -> Ref:
        ref = self.refs[role]
        assert ref is not None
        return ref

    def is_a_parameters_gradient(self) -> bool:
        point = self.point
        return point.phase == Phase.BACKWARD and not (point.at_border or point.given)

    def was_read(self) -> bool:
        return any(ref is not None and ref.version.touched for ref in self.refs)

    def time(self, role: int) -> float:
        return self._point(role).time

    def value(self, role: int) -> Array:
        return self._point(role).value()

    def values(self) -> tuple[Array, Array]:
        """What the sides really computed, in the reference's shape."""
        own = self.value(FOLLOWER)
        return own, self.fit(self.value(LEADER), own)

    def dtypes(self) -> tuple[DType, DType]:
        """Of those values. The candidate's may have taken on the reference's masks."""
        own, theirs = self._point(FOLLOWER).dtype(), self._point(LEADER).dtype()
        if own != theirs and self._mixes_floats() and arrays.may_hold_masks(self.value(FOLLOWER)):
            theirs = dtype_named("float64" if 8 in (own.itemsize, theirs.itemsize) else "float32")
        return own, theirs

    def distance(self) -> float:
        """Between the real values, relative to their norm. In float32 only whether there is any."""
        if self.same or not any(self.ref(role).dtype.itemsize == 2 for role in (FOLLOWER, LEADER)):
            return float(not self.same)
        own, theirs = (np.asarray(each.real, np.float32) for each in self.values())
        distance = float(np.sqrt(np.square(own - theirs).sum() / np.square(own).sum()))
        return distance if math.isfinite(distance) else 1.0

    def fit(self, theirs: Array, own: Array) -> Array:
        """Each type's lowest number stands for the same infinity."""
        theirs = arrays.fitted(theirs, own, self.transposed)
        if self.factor != 1:
            theirs = np.asarray(theirs / self.factor)
        if self._mixes_floats() and arrays.may_hold_masks(own):
            return np.where(arrays.is_mask(own) & arrays.is_mask(theirs), own, theirs)
        return theirs

    def _mixes_floats(self) -> bool:
        types = {self.ref(role).dtype for role in (FOLLOWER, LEADER)}
        return len(types) == 2 and all(t.is_floating_point and epsilon_of(t) for t in types)

    def _point(self, role: int) -> Point:
        point = self.points[role]
        assert point is not None
        return point


def pairs_of(runs: list[Run], names: Names, statistics: set[str], lockstep: bool) -> list[Pair]:
    """`statistics` are the keys of the state that forward passes move, and not the optimizer."""
    points = [names.by_key(role, run) for role, run in enumerate(runs)]
    if not lockstep and not _called_alike(runs, points):
        points = [{k: p for k, p in each.items() if not _is_the_models(p)} for each in points]
    whole = not any(run.error for run in runs)
    if whole and not names.pairing.across:
        _add_unchanged_batch(runs, points)
    timed = []
    for key, point in points[FOLLOWER].items():
        theirs = points[LEADER].get(key)
        if theirs is None and not (point.required and whole):
            continue
        if point.ref is None and (theirs is None or theirs.ref is None):
            continue
        transposed = names.is_transposed(point, runs[FOLLOWER])
        pair = Pair(key, names.entry(key, point), (point, theirs), transposed)
        if point.at_border and not point.required and not _correspond(pair, runs, lockstep):
            continue
        if not point.at_border and theirs is None:
            continue
        if point.phase == Phase.END and point.owner in statistics and point.name == "@after":
            entry = Entry(point.owner, layer_of(key), Phase.OBSERVE)
            early = Pair(point.owner, entry, pair.points, transposed)
            timed.append((_when_observed(entry.layer, runs[FOLLOWER]), early))
        else:
            timed.append(((point.time, 0), pair))
    for key, point in points[LEADER].items():
        if point.required and point.at_border and whole and key not in points[FOLLOWER]:
            time = runs[FOLLOWER].exits.get(point.owner, len(runs[FOLLOWER].calls)) + 0.25
            timed.append(((time, 0), Pair(key, names.entry(key, point), (None, point))))
    timed.sort(key=lambda each: (each[1].entry.phase != Phase.START, each[0]))
    for (moment, _), pair in timed:
        pair.moment = -math.inf if pair.entry.phase == Phase.START else moment
    return [pair for _, pair in timed]


class Anchors:
    """The versions whose real content is held, since they are part of a pair."""

    def __init__(self, pairs: list[Pair]) -> None:
        # From when on calls have read that content, and not the one that it replaced.
        self.since: dict[Version, float] = {}
        self.pairs: dict[Version, list[Pair]] = {}
        self._mixed: dict[Version, list[Pair]] = {}
        for pair in (each for each in pairs if each.fits):
            adopted = pair.point.at_border and not pair.same
            for role in (FOLLOWER, LEADER):
                version, time = pair.ref(role).version, pair.time(role) if adopted else -math.inf
                self.since[version] = max(time, self.since.get(version, time))
                self.pairs.setdefault(version, []).append(pair)
            if pair.ref(FOLLOWER).dtype != pair.ref(LEADER).dtype:
                self._mixed.setdefault(pair.ref(FOLLOWER).version, []).append(pair)

    def rounded_types(self, leaves: set[Version]) -> set[DType]:
        """Of the inputs that one side has rounded and the other has not: state, and a tensor that
        was adopted in one place and is read in another."""
        return {
            pair.ref(role).dtype
            for version in leaves
            for pair in self._mixed.get(version, ())
            if not pair.point.at_border or pair.ref(LEADER).version not in leaves
            for role in (FOLLOWER, LEADER)
        }


def _add_unchanged_batch(runs: list[Run], points: list[dict[str, Point]]) -> None:
    """The side that runs first has a tensor of the batch after its step only if it changed it."""
    for run, own, theirs in zip(runs, points, points[::-1], strict=True):
        for key, end in theirs.items():
            if end.owner == BATCH and key not in own:
                if (start := own.get(key.removesuffix("@after"))) is not None:
                    own[key] = Point(BATCH, end.name, False, end.phase, start.ref, len(run.calls))


def _is_the_models(point: Point) -> bool:
    return point.at_border and point.owner == ROOT


def _called_alike(runs: list[Run], points: list[dict[str, Point]]) -> bool:
    """For two step functions: whether each calls the model once, and with the same tensors."""
    own, theirs = (
        {key: p for key, p in each.items() if _is_the_models(p) and p.name.startswith("input")}
        for each in points
    )
    once = all(run.counts.get(ROOT) == 1 for run in runs)
    return once and own.keys() == theirs.keys() and all(each.same for each in own.values())


def _correspond(pair: Pair, runs: list[Run], lockstep: bool) -> bool:
    point = pair.point
    if lockstep and point.name.startswith("output") and point.phase == Phase.FORWARD:
        return True
    # Two modules may take a mask in different forms, and are still held to one output.
    kinds = {pair.ref(role).dtype.is_float for role in (FOLLOWER, LEADER)}
    # No call shows what became of an integer, such as a size.
    if point.name.startswith(ITEM) and kinds == {True} and not _is_used(point, runs[FOLLOWER]):
        return False
    return pair.fits and len(kinds) == 1


def _is_used(point: Point, run: Run) -> bool:
    """Whether a number that Python got may have come back, and was not just logged."""
    (leak,) = [each for each in run.leaks if each.point is point]
    return any(
        not all(map(is_short, call.numbers()))
        or any(version.origin == Origin.OUTSIDE for version in call.reads)
        for call in run.calls[leak.time :]
        if leak.may_reach(call.place.layer, call.time)
    )


def _when_observed(layer: str, run: Run) -> tuple[float, int]:
    """Before its module's output, and an observer before its quantizer."""
    path = layer
    while path not in run.exits and path != ROOT:
        path = parent_of(path)
    return run.exits.get(path, len(run.calls) - 0.75), -1 - layer.count(".")
