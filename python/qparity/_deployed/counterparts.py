"""Where no trained value equals a deployed one: which should have."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Set

import numpy as np

from qparity._arrays import Array
from qparity._deployed.follower import Follower
from qparity._deployed.graph import Kind, Op, Trace, Value, ancestors
from qparity._deployed.pool import Reading, finite, readings_of, sample

_SAMPLES = 512
# The distance between two tensors, over the larger's size, up to which values say that they belong
# together.
_NEAR, _VERY_NEAR = 0.35, 0.01


def accounted_for(
    trace: Trace, equal: Set[Value], differing: Set[Value] = frozenset()
) -> set[Value]:
    """The equal values, and all that lead to one. A maximum says little of its tensor."""
    found = set(equal)
    for op in reversed(trace.ops):
        for result in (each for each in op.outputs if each in found and each not in differing):
            whole = op.kind in (Kind.PRODUCT, Kind.AVERAGE)
            found.update(each for each in op.inputs if whole or each.size <= 16 * result.size)
    return found - differing


def unexplained_quantizers(trace: Trace, explained: set[Value]) -> dict[Op, list[Value]]:
    """By the op that rounds, its results, if the trained side has none of them."""
    feeding = {op.inputs[0].grid.rounding for op in trace.ops if op.weight and op.inputs[0].grid}
    members: dict[Op, list[Value]] = {}
    for value in trace.results:
        if (op := value.grid and value.grid.rounding) and (op.levels or op in feeding):
            members.setdefault(op, []).append(value)
    return {op: values for op, values in members.items() if explained.isdisjoint(values)}


def _with_what_follows(value: Value, readers: dict[Value, list[Op]]) -> list[Value]:
    """Up to the next product, or to where the graph branches."""
    values = [value]
    while len(ops := readers.get(values[-1], [])) == 1 and not ops[0].product:
        if ops[0].outputs[0].size != value.size:
            break
        values.append(ops[0].outputs[0])
    return values


@dataclasses.dataclass
class _Place:
    # One of them should have an equal on the trained side.
    values: list[Value]
    # A trained value that is further away is none of theirs.
    within: float


@dataclasses.dataclass
class _Option:
    own: Value
    reading: Reading
    distance: float


def _distance(a: Array, b: Array) -> float:
    size = math.sqrt(max(a @ a, b @ b))
    return float(np.linalg.norm(a - b) / size) if size else 0.0


def _is_a_quantizers_end(value: Value) -> bool:
    return value.grid is not None and value.grid.fresh and value.grid.is_scaled


def _same_step(a: Value, b: Value) -> bool:
    steps = [each.grid.step() for each in (a, b) if each.grid is not None]
    return (
        len(steps) == 2
        and steps[0].size == 1 == steps[1].size
        and bool(np.isclose(*steps, 1e-6, 0))
    )


class Counterparts:
    """The deployed side is the more fused, so its quantizers and its products' inputs are the
    places at which the trained side must have a value too."""

    def __init__(self, own: Trace, theirs: Trace, follower: Follower) -> None:
        self._own, self._theirs, self._follower = own, theirs, follower
        self._read = {op.inputs[0].base for op in own.ops if op.weight}
        self._by_size: dict[int, list[Value]] = {}
        for value in own.results:
            if value.eps and value.load is not None:
                self._by_size.setdefault(value.size, []).append(value)
        self._sample = functools.cache(
            lambda each: finite(sample(each.array, each.shape, _SAMPLES))
        )

    def _places(self, sound: set[Value]) -> dict[Value, _Place]:
        """By the first of its values."""
        explained, readers = self._follower.explained, self._theirs.readers()
        places = []
        for values in unexplained_quantizers(self._theirs, explained).values():
            ends = [each for each in values if _is_a_quantizers_end(each) and not each.unfinished]
            places.append(_Place(ends or values, _NEAR if values[0] in sound else math.inf))
        listed = {each.base for place in places for each in place.values}
        for x in (op.inputs[0].base for op in self._theirs.ops if op.weight):
            if x not in sound and x not in listed and not x.hidden:
                places.append(_Place([x], math.inf))
                listed.add(x)
        # A small error in a product may be lost in the bound of a later sum.
        for match in self._follower.weights.matches:
            values = _with_what_follows(match.theirs.op.outputs[0], readers)
            if match.placed and values[0] in sound and explained.isdisjoint(values):
                if not any(each.grid for each in values):
                    places.append(_Place([each for each in values if not each.hidden], _VERY_NEAR))
        for place in places:
            place.values = [each for each in place.values if each.eps and each.load]
        return {place.values[0]: place for place in reversed(places) if place.values}

    def propose(self, taken: dict[int, Reading]) -> dict[int, Reading]:
        """By a trained result's number. Behind a difference, only those whose values are near."""
        explained = self._follower.explained
        places = self._places(accounted_for(self._theirs, explained))
        found: dict[int, Reading] = {}
        # For what lies behind a proposal: the last trained result that has one, and whether a
        # product has come since.
        behind: dict[Value, tuple[int, bool]] = {}
        for op in self._theirs.ops:
            after, further = max([(-1, True), *(behind[x] for x in op.inputs if x in behind)])
            further |= op.weight is not None
            for value in op.outputs:
                option, place = None, places.get(value)
                if place is not None and (further or value.grid is not None):
                    option = self._best(place.values, after, taken | found)
                if option and place and option.distance < place.within:
                    found[option.own.number] = option.reading
                    behind[value] = option.own.number, False
                elif after >= 0 and value not in explained:
                    behind[value] = after, further
        return found

    def _best(self, values: list[Value], after: int, taken: dict[int, Reading]) -> _Option | None:
        options = [
            _Option(own, reading, _distance(self._sample(own), theirs))
            for value in values
            for reading in readings_of(value)
            for theirs in [reading.sample(_SAMPLES)]
            for own in self._by_size.get(value.size, ())
            if own.number not in taken and own.number > after
        ]
        if not options:
            return None
        nearest = min(each.distance for each in options)
        if nearest < _NEAR:
            # Rounding to another grid moves a value further than no rounding does.
            limit = 4 * nearest if values[0].grid else 1.25 * nearest
            return max((each for each in options if each.distance <= limit), key=self._fitness)
        placed = [] if after >= 0 else [each for each in options if self._is_in_place(each)]
        return max(placed, key=self._fitness, default=None)

    def _fitness(self, option: _Option) -> tuple[bool, bool, bool, float, int]:
        own, theirs = option.own, option.reading.value
        quantized = _is_a_quantizers_end(own) and not own.unfinished and theirs.grid is not None
        # One that has its equal already is not also that of a second quantizer.
        free = own not in self._follower.partners or theirs.grid is None or self._shares(option)
        role = quantized if theirs.grid else own in self._read
        return role and free, role and _same_step(own, theirs), role, -option.distance, -own.number

    def _shares(self, option: _Option) -> bool:
        grid = option.reading.value.grid
        partners = (each.value.grid for each in self._follower.partners[option.own])
        return grid is not None and any(
            each and each.rounding is grid.rounding for each in partners
        )

    def _is_in_place(self, option: _Option) -> bool:
        """Whether as many products lead to each, from values that are equal."""
        own, theirs, follower = option.own, option.reading.value, self._follower
        turned = (theirs.shape[0], theirs.shape[-1], *theirs.shape[1:-1]) if theirs.shape else ()
        if option.reading.turned != (own.shape == turned != theirs.shape):
            return False
        if own in follower.partners or not (own in self._read or _is_a_quantizers_end(own)):
            return False
        stretches = [
            follower.stretch(own),
            ancestors([theirs], lambda each: each.constant or each in follower.explained),
        ]
        starts = {
            each.value
            for op in stretches[0]
            for x in op.inputs
            for each in follower.partners.get(x, ())
        }
        their_starts = {x for op in stretches[1] for x in op.inputs if x in follower.explained}
        counts = [sum(op.weight is not None for op in each) for each in stretches]
        return counts[0] == counts[1] and {each for each in their_starts if each.eps} <= starts
