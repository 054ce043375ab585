"""How far rounding moves each pair's value, where a whole pass of one side is opaque."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from qparity._arrays import FLOAT32_EPSILON
from qparity._calls import arrays, replay
from qparity._calls.graph import Graph, Node, ancestors, calls_in
from qparity._calls.pairs import Pair
from qparity._native import Phase
from qparity._pairing import FOLLOWER
from qparity._trace import Version
from qparity._types import epsilon_of

_SIZES = (1.0, 2.0, 2.0)


class Spread:
    def __init__(
        self,
        graph: Graph,
        pairs: list[Pair],
        role: int,
        noise: replay.Noise,
        factor: int = 1,
    ) -> None:
        """The calls of `role` are replayed for all the pairs at once, since they share most.
        Each `factor` on the noise draws other numbers."""
        groups = [[graph.roots[pair][role]] for pair in pairs]
        nodes = ancestors([value for (value,) in groups], lambda node: False)
        calls = [call for call in calls_in(nodes) if not call.quantizes]
        made = (epsilon_of(version.dtype) for call in calls for version in call.outputs)
        self._epsilon = max([FLOAT32_EPSILON, *made, *(call.operand_loss for call in calls)])
        self._half = self._epsilon > FLOAT32_EPSILON
        places = {node: index for index, node in enumerate(nodes)}

        def values(size: float, seed: int) -> list[Any]:
            def compute(node: Node, operands: dict[Version, Any]) -> list[Any]:
                shaken = {
                    version: noise.shaken(flat, size, seed + 8 * (factor - 1), places[node], index)
                    for index, (version, flat) in enumerate(operands.items())
                }
                return replay.in_float64(node, shaken if size else operands)

            rows = zip(pairs, replay.replay(groups, compute), strict=True)
            return [None if row is None else _fitted(pair, role, row) for pair, (row,) in rows]

        plain = values(0, 0)
        self._spreads = {
            p: arrays.zeros_like(x) for p, x in zip(pairs, plain, strict=True) if x is not None
        }
        for (seed, size), sign in itertools.product(enumerate(_SIZES), (1, -1)):
            size *= sign * self._epsilon * (factor**0.5 if self._half else 4 * factor)
            for pair, a, b in zip(pairs, plain, values(size, seed), strict=True):
                if a is not None and b is not None:
                    np.maximum(self._spreads[pair], arrays.gap(a, b), out=self._spreads[pair])
        gradients = (
            x for p, x in zip(pairs, plain, strict=True) if p.entry.phase == Phase.BACKWARD
        )
        self._largest = max((arrays.largest(x) for x in gradients if x is not None), default=0.0)

    def bound(self, pair: Pair) -> Any:
        """None if its calls cannot be made again."""
        if (spread := self._spreads.get(pair)) is None:
            return None
        value = pair.value(FOLLOWER)
        floor = arrays.last_digits(self._epsilon) * arrays.size_of(value) * arrays.is_float(value)
        # One flip sets off others in later layers, anywhere.
        return np.asarray(floor + (2 if self._half else 4) * spread.max(initial=0))

    def is_negligible(self, pair: Pair) -> bool:
        """For a gradient: whether it is no more than the rounding errors of the largest."""
        return (
            arrays.largest(pair.value(FOLLOWER))
            < arrays.last_digits(FLOAT32_EPSILON) * self._largest
        )


def _fitted(pair: Pair, role: int, row: Any) -> Any:
    value = pair.ref(role).view(row)
    return value if role == FOLLOWER else pair.fit(value, pair.value(FOLLOWER))
