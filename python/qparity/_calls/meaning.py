"""Are the two programs the same function? Both are replayed in float64, from the same values.

Rounding noise is then 1e-16 in any working type. What remains is that one side may hold a constant
that was rounded to float32, so a pair may differ by as much as rounding those again moves it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from qparity import _native
from qparity._arrays import FLOAT32_EPSILON
from qparity._calls import arrays, replay
from qparity._calls.graph import Graph, Node
from qparity._calls.pairs import Pair
from qparity._native import Phase
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import ITEM, Call, Origin, Version, is_short
from qparity._types import epsilon_of

_FLOAT64_NOISE = 2.0**-48
_EQUAL = 2.0**-36
# An element counts as no smaller than this share of the largest.
_LEAST = 2.0**-8
_MARGIN = 8
# Two of them are opposite, so that one crosses any tie that is near enough.
_SHADOWS = ((0, 1), (0, -1), (1, 1))


@dataclasses.dataclass
class Gap:
    """What the replay made of a pair that it could not show to be equal."""

    # None if the replay cannot tell.
    finding: _native.Finding | None = None
    values: tuple[Any, Any] = (None, None)
    bound: Any = 0.0

    def is_slight(self) -> bool:
        """Whether one rounding in float32 would account for it."""
        if self.finding is None or not arrays.is_float(own := self.values[FOLLOWER]):
            return False
        return arrays.mismatch(*self.values, 2 * FLOAT32_EPSILON * arrays.size_of(own)) is None


def _rounding_of(number: float) -> float:
    """The relative error that a constant may have, by its digits."""
    if is_short(number):
        return 0.0
    single = float(np.float32(number)) == number
    # Such as weight decay's 1 - lr * decay, which says all that it has to say in its last digits.
    typed = float(f"{number:.12g}") == number and abs(number - 1) > 2.0**-10
    return FLOAT32_EPSILON if single or typed else 0.0


def _lone_roundings(nodes: list[Node]) -> list[dict[float, float]]:
    """For each side, the rounding errors of the numbers that the other lacks."""
    numbers: list[set[float]] = [set(), set()]
    for node in nodes:
        numbers[node.role].update(node.call.numbers() if node.call else ())
    roundings = [
        {each: _rounding_of(each) for each in own - other if isinstance(each, float)}
        for own, other in (numbers, numbers[::-1])
    ]
    for node in nodes:
        if node.call is not None and node.call.dialect.rounds_constants:
            inexact = (each for each in node.call.numbers() if float(np.float32(each)) != each)
            roundings[node.role] |= dict.fromkeys(inexact, FLOAT32_EPSILON)
    return roundings


def _slack_of_tensors(nodes: list[Node]) -> dict[Node, float]:
    """How far to move each tensor that only one side has."""
    ops: dict[str, list[list[Any]]] = {}
    readers: dict[Node, str] = {}
    for node in nodes:
        if node.call is not None:
            ops.setdefault(node.call.place.layer, [[], []])[node.role].append(node.call.op)
            readers |= {operand: node.call.place.layer for operand, _ in node.operands.values()}
    leaves = {node: node.version for node in nodes if node.version is not None and node in readers}
    kinds = {(node.role, readers[node], v.dtype, v.size) for node, v in leaves.items()}
    draws = {node.role for node, version in leaves.items() if version.draw}
    slack = {}
    for node, version in leaves.items():
        epsilon, layer = epsilon_of(version.dtype), readers[node]
        own, theirs = ops[layer]
        if version.is_exact():
            continue
        # Both sides may have drawn the same noise, in other units.
        if version.origin == Origin.FROZEN or (version.origin == Origin.DRAWN and len(draws) < 2):
            continue
        if own == theirs and (1 - node.role, layer, version.dtype, version.size) in kinds:
            # The other side has its like in the same place, which was rounded in the same way.
            epsilon = min(epsilon, FLOAT32_EPSILON)
        # State may have been computed, as by folding. A constant was rounded once.
        once = epsilon > FLOAT32_EPSILON and not version.observed
        slack[node] = epsilon * (1.5 / _MARGIN if once else 1 + version.age / _MARGIN)
    return slack


def views(pair: Pair, flats: list[Any]) -> tuple[Any, Any]:
    own, theirs = (pair.ref(role).view(flats[role]) for role in (FOLLOWER, LEADER))
    return own, pair.fit(theirs, own)


def _equal_within(pair: Pair, value: Any) -> Any:
    if not arrays.is_float(value):
        return 0.0
    sizes = arrays.magnitudes(value)
    usual = arrays.upper_quartile(sizes, value) + _LEAST * arrays.largest(value)
    sizes += usual
    # One side may add an epsilon before item(), and the other after it.
    sizes *= 2.0**-19 if pair.point.name.startswith(ITEM) else _EQUAL
    return sizes


class Meaning:
    def __init__(self, graph: Graph, pairs: list[Pair], noise: replay.Noise) -> None:
        self._graph = graph
        self._noise = noise
        results = replay.replay([graph.roots[pair] for pair in pairs], replay.in_float64)
        self._unequal = [
            pair for pair, flats in zip(pairs, results, strict=True) if not _is_equal(pair, flats)
        ]
        self._gaps = self._second_look() if self._unequal else iter(())

    def gap(self, pair: Pair) -> Gap | None:
        """Pairs must be asked for in their order."""
        if pair not in self._unequal:
            return None
        return next(gap for each, gap in self._gaps if each is pair)

    def _second_look(self) -> Iterator[tuple[Pair, Gap | None]]:
        nodes = self._graph.unshared()
        self._across = len({node.call.dialect for node in nodes if node.call}) > 1
        self._roundings = _lone_roundings(nodes)
        self._slack = _slack_of_tensors(nodes)
        sizes = [size for each in self._roundings for size in each.values()]
        self._coarsest = max([0.0, *sizes, *self._slack.values()])
        groups = [self._graph.roots[pair] for pair in self._unequal]
        for pair, rows in zip(self._unequal, replay.replay(groups, self._shadowed), strict=True):
            yield pair, self._judge(pair, rows)

    def _shadowed(self, node: Node, operands: dict[Version, list[Any]]) -> list[list[Any]]:
        """Each value is the plain one, and unless it is shared one more for each shadow."""
        plain = replay.in_float64(node, {key: each[0] for key, each in operands.items()})
        results = [plain]
        for index, (seed, sign) in enumerate(() if node.shared else _SHADOWS, 1):
            if node.version is not None:
                size = self._slack.get(node, 0.0)
                results.append(
                    [self._noise.shaken(plain[0], sign * size, seed, node.order, full=True)]
                )
                continue
            shaken = {
                key: self._noise.shaken(
                    each[index % len(each)], sign * _FLOAT64_NOISE, seed, node.order, at
                )
                for at, (key, each) in enumerate(operands.items())
            }
            call = node.call and self._with_other_roundings(node.call, node.role, seed, sign)
            results.append(replay.in_float64(dataclasses.replace(node, call=call), shaken))
        return [list(each) for each in zip(*results, strict=True)]

    def _with_other_roundings(self, call: Call, role: int, seed: int, sign: int) -> Call:
        def moved(value: Any) -> Any:
            size = self._roundings[role].get(value) if isinstance(value, float) else None
            return value * self._noise.factor(sign * size, seed, hash(value)) if size else value

        args, kwargs = call.mapped(moved)
        return dataclasses.replace(call, args=args, kwargs=kwargs)

    def _judge(self, pair: Pair, rows: list[list[Any]]) -> Gap | None:
        if any(flat is None for each in rows for flat in each):
            return Gap()
        values = views(pair, [each[0] for each in rows])
        spread = arrays.zeros_like(values[FOLLOWER])
        for index in range(1, len(_SHADOWS) + 1):
            shadows = views(pair, [each[index % len(each)] for each in rows])
            for plain, shadow in zip(values, shadows, strict=True):
                np.maximum(spread, arrays.gap(plain, shadow), out=spread)
        usual = arrays.upper_quartile(spread, values[FOLLOWER])
        bound = _equal_within(pair, values[FOLLOWER]) + _MARGIN * np.maximum(spread, usual)
        if (finding := arrays.mismatch(*values, bound)) is not None:
            return Gap(finding, values, bound)
        # Flips that spread through a long stretch would excuse anything.
        size = arrays.largest(values[FOLLOWER])
        spreading = usual > 2**10 * self._coarsest * size
        # An optimizer has none. Adam's 1 - beta2 magnifies the rounding of beta2 as much.
        spreading &= not (self._across and pair.entry.phase == Phase.END)
        gap = arrays.largest(arrays.gap(*values))
        # And a constant in a half type makes the bound no tighter than measured noise.
        coarse = self._coarsest > FLOAT32_EPSILON and gap > 2**10 * FLOAT32_EPSILON * size
        return Gap() if (spreading or coarse) and gap > 2.0**-40 else None


def _is_equal(pair: Pair, flats: list[Any]) -> bool:
    if any(each is None for each in flats):
        return False
    own, theirs = views(pair, flats)
    # No element's bound is less than this, which is quicker to find than theirs.
    if arrays.is_nearer(own, theirs, _EQUAL * _LEAST):
        return True
    return arrays.mismatch(own, theirs, _equal_within(pair, own)) is None
