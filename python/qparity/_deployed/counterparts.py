"""Where no trained value equals a deployed one: which should have."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from qparity._arrays import Array
from qparity._deployed.follower import Follower
from qparity._deployed.graph import Kind, Trace, Value, ancestors
from qparity._deployed.places import Place, Places
from qparity._deployed.pool import Reading

_SAMPLES = 512
# The distance between two tensors, over the larger's size, up to which values say that they belong
# together.
_NEAR = 0.35


@dataclasses.dataclass
class _Option:
    own: Value
    reading: Reading
    distance: float


def _distance(a: Array, b: Array) -> float:
    size = math.sqrt(max(a @ a, b @ b))
    return float(np.linalg.norm(a - b) / size) if size else 0.0


def _is_dequantized(value: Value) -> bool:
    grid = value.grid
    return grid is not None and grid.fresh and grid.is_scaled and bool((grid.step() != 1).any())


def _is_clamped(value: Value) -> bool:
    op = value.base.op
    return op is not None and op.kind == Kind.CLAMP


def _same_step(a: Value, b: Value) -> bool:
    steps = [each.grid.step() for each in (a, b) if each.grid is not None]
    return [each.size for each in steps] == [1, 1] and bool(np.isclose(*steps, 1e-6, 0))


def _readings(value: Value, shape: tuple[int, ...]) -> Iterator[Reading]:
    """As it is, and in each other order of its axes that gives this shape."""
    yield Reading(value)
    axes = tuple(range(len(value.shape)))
    for order in itertools.permutations(axes) if len(axes) == len(shape) <= 5 else ():
        if order != axes and tuple(value.shape[each] for each in order) == shape:
            yield Reading(value, order)


class Counterparts:
    def __init__(self, own: Trace, theirs: Trace, follower: Follower, places: Places) -> None:
        self._theirs, self._follower = theirs, follower
        self._places = places.all()
        self._read = {op.inputs[0].base for op in own.ops if op.weight}
        self._feeding = follower.weights.inputs()
        self._by_size: dict[int, list[Value]] = {}
        for value in own.results:
            if value.eps and value.load is not None:
                self._by_size.setdefault(value.size, []).append(value)
        self._sample = functools.cache(lambda reading: reading.sample(_SAMPLES))

    def propose(self, taken: dict[int, Reading]) -> dict[int, Reading]:
        """By a trained result's number. Behind a difference, only those whose values are near."""
        found: dict[int, Reading] = {}
        # For what lies behind a proposal: the last trained result that has one, and whether a
        # product has come since.
        behind: dict[Value, tuple[int, bool]] = {}
        for op in self._theirs.ops:
            after, further = max([(-1, True), *(behind[x] for x in op.inputs if x in behind)])
            further |= op.weight is not None
            for value in op.outputs:
                option, place = None, self._places.get(value)
                if place is not None and (further or value.grid is not None):
                    option = self._best(place, after, taken | found)
                if option is not None:
                    found[option.own.number] = option.reading
                    behind[value] = option.own.number, False
                elif after >= 0 and value not in self._follower.explained:
                    behind[value] = after, further
        return found

    def _best(self, place: Place, after: int, taken: dict[int, Reading]) -> _Option | None:
        options = [
            _Option(own, each, _distance(self._sample(Reading(own)), self._sample(each)))
            for value in place.values
            for own in place.among or self._by_size.get(value.size, [])
            if own.size == value.size and own.number not in taken and own.number > after
            for each in _readings(value, own.shape)
        ]
        nearest = min((each.distance for each in options), default=math.inf)
        if nearest < _NEAR:
            # Rounding to another grid moves a value further than no rounding does.
            limit = nearest * (4 if place.values[0].grid else 1 if place.among else 1.25)
            near = (each for each in options if each.distance <= limit or self._both_feed(each))
            return max(near, key=self._fitness)
        if after >= 0 or place.if_near:
            return None
        options = [each for each in options if _is_the_usual_layout(each)]
        if place.among:
            return min(options, key=lambda each: each.distance, default=None)
        return max(filter(self._is_in_place, options), key=self._fitness, default=None)

    def _both_feed(self, option: _Option) -> bool:
        """Whether both are quantized for one product, however far clipping has moved them apart."""
        own, theirs = option.own.grid, option.reading.value.grid
        roundings = own and own.rounding, theirs and theirs.rounding
        return all(roundings) and roundings in self._feeding and _is_the_usual_layout(option)

    def _fitness(self, option: _Option) -> tuple[float, ...]:
        own, theirs = option.own, option.reading.value
        if theirs.grid is None:
            return (
                (own, theirs) in self._feeding,
                own in self._read,
                False,
                False,
                False,
                -option.distance,
            )
        role = _is_dequantized(own) and _is_dequantized(theirs)
        roundings = own.grid and own.grid.rounding, theirs.grid.rounding
        # Of two that quantize one tensor alike, the one that has not been paired otherwise.
        fed = {each for first, each in self._feeding if first is roundings[0]}
        feeds = role * (1 + (roundings[1] in fed) - bool(fed - {roundings[1]}))
        # One that has its equal already is not also that of a second quantizer.
        partners = (each.value.grid for each in self._follower.partners.get(own, ()))
        free = role and (
            own not in self._follower.partners
            or any(each and each.rounding is roundings[1] for each in partners)
        )
        # Before a ReLU more of its levels show.
        first = role and own.op is roundings[0] and not _is_clamped(theirs)
        return free, feeds, role and _same_step(own, theirs), role, first, -option.distance

    def _is_in_place(self, option: _Option) -> bool:
        """Whether as many products lead to each, from values that are equal."""
        own, theirs, follower = option.own, option.reading.value, self._follower
        if own in follower.partners or not (own in self._read or _is_dequantized(own)):
            return False
        stretches = [
            follower.stretch(own),
            ancestors([theirs], lambda each: each.constant or each in follower.explained),
        ]
        own_inputs, inputs = ({x for op in each for x in op.inputs} for each in stretches)
        starts = {each.value for x in own_inputs for each in follower.partners.get(x, ())}
        counts = [sum(op.weight is not None for op in each) for each in stretches]
        return (
            counts[0] == counts[1] and {x for x in inputs & follower.explained if x.eps} <= starts
        )


def _is_the_usual_layout(option: _Option) -> bool:
    """Where values cannot say: as it is, unless only channels last gives the trained shape."""
    shape = option.reading.value.shape
    last = (0, len(shape) - 1, *range(1, len(shape) - 1))
    turned = len(shape) > 2 and tuple(shape[each] for each in last) == option.own.shape != shape
    return option.reading.order == (last if turned else None)
