"""How far a follower's tensor may be from the leader's: the rounding noise of its own calls."""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from qparity._arrays import FLOAT32_EPSILON, Array
from qparity._calls import arrays, replay, rounding
from qparity._calls.graph import Node, Value, calls_in, real_stretch, stretch
from qparity._calls.pairs import Anchors, Pair
from qparity._calls.rounding import Rounding
from qparity._keys import LOSS, name_of
from qparity._native import Phase
from qparity._trace import OPTIMIZER, Call, Version
from qparity._types import DType, epsilon_of

# The judge's roles. The dump is its reference, and the run that follows it its candidate.
DUMP, LIVE = 0, 1
# Adam's bias correction loses most of its digits in float32, where the leader may compute it.
_OF_A_CHANGE = 2.0**-11
# Of the largest element: about what one module with long sums is allowed in float32.
LAST_DIGITS = 64 * FLOAT32_EPSILON
_FEWEST_TO_AVERAGE = 64
_PRODUCTS = {"convolution": ("conv",), "matmul": ("mm", "mv", "linear", "attention", "rnn")}


class Starts(Anchors):
    """Where the stretches begin, and how coarsely the leader may have computed in them."""

    def __init__(
        self, since: dict[Version, float], epsilon: float, product_errors: Mapping[str, float]
    ) -> None:
        super().__init__([])
        self.since = since
        self._epsilon, self._product_errors = epsilon, product_errors
        self._calls: list[Call] = []

    def of(self, pair: Pair) -> Starts:
        starts = Starts(self.since, self._epsilon, self._product_errors)
        if self._product_errors:
            starts._calls = calls_in(stretch(real_stretch(LIVE, pair.ref(LIVE), self.since)))
        return starts

    def rounded_types(self, leaves: set[Version]) -> set[DType]:
        errors = [
            error
            for kind, error in self._product_errors.items()
            if any(part in call.name for call in self._calls for part in _PRODUCTS[kind])
        ]
        return {DType("the leader's", 4, True, eps=max([self._epsilon, *errors]))}


class Stretch(Rounding):
    """The calls that lead to a pair: the follower's, and the leader's if the dump has them."""

    def __init__(self, pair: Pair, starts: Starts, noise: replay.Noise) -> None:
        super().__init__(pair, starts.of(pair), noise)
        self.pair = pair
        self.coarse = self.epsilon > FLOAT32_EPSILON
        # A gradient's sums may cancel, and leave their own rounding errors. Those are float32's in
        # any type, and such noise in a half type would hide a fault of 10%.
        cancels = pair.entry.phase == Phase.BACKWARD and not self.coarse
        self.sizes = rounding.GENEROUS if cancels else rounding.USUAL

    def floor(self, value: Any) -> Any:
        entry = self.pair.entry
        # An observer's range is no long sum, unlike a batch norm's statistics.
        if entry.phase == Phase.OBSERVE and "running_" not in name_of(entry.key):
            if arrays.is_float(value):
                return arrays.last_digits(self.epsilon) * arrays.size_of(value)
        return super().floor(value)

    def signature(self) -> Hashable:
        """The same for the follower's calls in another step or micro-batch, with any shapes."""

        def of(call: Call) -> Hashable:
            arguments = (*call.args, *call.kwargs.values())
            # The integers of a call that reads nothing are sizes.
            kinds = (float, int, str) if call.reads else (float, str)
            plain = (repr(each) for each in arguments if isinstance(each, kinds))
            return call.op, call.outputs[0].dtype, *plain

        counts = collections.Counter(map(of, self.calls[LIVE]))
        return re.sub(r"#\d+", "", self.pair.key), frozenset(counts.items())

    def distance(self) -> float:
        return self._distance(*self.pair.values())

    def _distance(self, a: Any, b: Any) -> float:
        """Relative to the larger norm, since one may be all rounding, as a bias's gradient before a
        batch norm is. A flip is rare and large, and so no measure."""
        apart = arrays.gap(a, b).reshape(-1)
        if any(call.dialect.rounds(call) for call in self.calls[LIVE]):
            apart = np.sort(apart)[: -2 - apart.size // 8]
        norm = max(np.square(x[x < arrays.HUGE]).sum() for x in map(arrays.magnitudes, (a, b)))
        return float(np.sqrt(np.square(apart).sum() / max(norm, 1e-300)))

    def usual_distance(self) -> float:
        """How far apart two runs are whose every operand is rounded in another way."""
        plain, shaken = self.exact(LIVE), self._shaken(LIVE, 0.5, 0)
        usual = 0.0 if plain is None or shaken is None else self._distance(plain, shaken)
        # The result's own rounding, which does not average out over a quantizer's few values.
        return max(1.5 * usual, self.epsilon / (1 if self.is_small() else 2))

    def is_small(self) -> bool:
        return bool(self.pair.value(LIVE).size < _FEWEST_TO_AVERAGE)

    def is_long(self) -> bool:
        """For a step without inner borders: whether it runs through the model."""
        phases = {call.place.phase for call in self.calls[LIVE] if call.place.layer != LOSS}
        return Phase.FORWARD in phases or (self.pair.entry.phase != Phase.END and bool(phases))

    def is_plain_update(self) -> bool:
        """Whether an optimizer made it, and worked in no coarser type on the way."""
        calls = [each for each in self.calls[LIVE] if each.place.layer == OPTIMIZER]
        made = (epsilon_of(version.dtype) for call in calls for version in call.outputs)
        own = epsilon_of(self.pair.ref(LIVE).dtype)
        return bool(calls) and (not own or max(made, default=0) <= own)

    def update_bound(self, before: Array | None) -> Any:
        """An update is far smaller than its weight, whose noise would hide a wrong one."""
        value, dtype = self.pair.value(LIVE), self.pair.ref(LIVE).dtype
        if not arrays.is_float(value):
            return 0.0
        sizes = np.maximum(arrays.magnitudes(value), dtype.tiny)
        moved = before is not None and before.shape == sizes.shape
        change = arrays.gap(value, before) if moved and before is not None else sizes
        epsilon = max(map(epsilon_of, self.pair.dtypes()))
        return 2 * epsilon * sizes + max(16 * epsilon, _OF_A_CHANGE) * arrays.largest(change)


def whole_bounds(
    stretches: list[Stretch], calls: list[Call], starts: Collection[Version], noise: replay.Noise
) -> list[Any]:
    """For a step without inner borders. Its stretches are most of the model, and so are replayed
    together. One flip sets off others in later layers, anywhere in the same example."""
    groups = [[root] for root in _roots(stretches, calls, starts)]

    def values(compute: replay.Compute[Any]) -> Iterable[Any]:
        for each, (flat,) in zip(stretches, replay.replay(groups, compute), strict=True):
            yield None if flat is None else each.pair.ref(LIVE).view(flat)

    def shaking(size: float, seed: int) -> replay.Compute[Any]:
        def compute(node: Node, operands: dict[Version, Any]) -> list[Any]:
            time = node.call.time if node.call else 0
            shaken = {
                version: noise.shaken(flat, size, seed, time, index)
                for index, (version, flat) in enumerate(operands.items())
            }
            return replay.in_float64(node, shaken)

        return compute

    coarsest = max(stretches, key=lambda each: each.epsilon)
    unit, margin = (coarsest.epsilon, 2) if coarsest.coarse else (4 * coarsest.epsilon, 4)
    floors = [each.floor(each.pair.value(LIVE)) for each in stretches]
    bounds, plain = list(floors), list(values(replay.in_float64))
    spreads = [arrays.zeros_like(each.pair.value(LIVE)) for each in stretches]
    for seed, size in enumerate(rounding.USUAL if coarsest.coarse else rounding.GENEROUS):
        for sign in (1, -1):
            for at, shaken in enumerate(values(shaking(sign * size * unit, seed))):
                if plain[at] is not None and shaken is not None:
                    np.maximum(spreads[at], arrays.gap(plain[at], shaken), out=spreads[at])
        left = False
        for at, each in enumerate(stretches):
            if arrays.mismatch(*each.pair.values(), bounds[at]) is not None:
                bounds[at] = floors[at] + margin * _spreading(spreads[at], each.pair.entry.phase)
                left |= arrays.mismatch(*each.pair.values(), bounds[at]) is not None
        if not left:
            break
    return bounds


def _spreading(spread: Array, phase: Phase) -> Any:
    if phase != Phase.FORWARD or spread.ndim < 2 or not spread.size:
        return float(spread.max(initial=0))
    by_example = spread.max(axis=tuple(range(1, spread.ndim)), keepdims=True)
    return np.broadcast_to(np.maximum(by_example, np.quantile(by_example, 0.75)), spread.shape)


def _roots(stretches: list[Stretch], calls: list[Call], starts: Collection[Version]) -> list[Value]:
    """As real_stretch gives them, but in one graph."""
    needed = {call for each in stretches for call in each.calls[LIVE]}
    leaves: dict[Version, Value] = {}
    made: dict[Version, Value] = {}

    def read(version: Version) -> Value:
        if version in made and version not in starts:
            return made[version]
        return leaves.setdefault(version, (Node(LIVE, version=version), 0))

    for call in filter(needed.__contains__, calls):
        node = Node(LIVE, call, {version: read(version) for version in call.reads})
        made |= {version: (node, index) for index, version in enumerate(call.outputs)}
    versions = (each.pair.ref(LIVE).version for each in stretches)
    return [made.get(version) or read(version) for version in versions]
