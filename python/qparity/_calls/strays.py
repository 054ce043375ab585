"""Real values that lie far apart, though a graph means what the other side does.

A formula may lose its digits or its range, and a write may be one that no call shows. Rounding
flips spread freely without borders, so this finds only what is well beyond them.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from qparity import _native
from qparity._arrays import FLOAT32_EPSILON
from qparity._calls import arrays, replay
from qparity._calls.difference import SIDES, Blame
from qparity._calls.graph import Graph, Node
from qparity._calls.judge import Memory
from qparity._calls.pairs import Pair
from qparity._calls.spread import Spread
from qparity._native import Phase
from qparity._trace import Call, Run, Version
from qparity._types import epsilon_of

# The drift that is worth a look: for smooth float32, and with quantizers or half types.
_SMOOTH, _ROUGH = 2.0**-14, 2.0**-3
# Of the noise, in turn, until one explains the values.
_FACTORS = (2, 4, 8, 16)


class Strays:
    def __init__(
        self, graph: Graph, runs: list[Run], eager: int, drifts: dict[Pair, float], memory: Memory
    ) -> None:
        self._graph, self._runs, self._eager = graph, runs, eager
        self._drifts, self._memory = drifts, memory
        self._spreads: list[Spread] = []

    @functools.cached_property
    def _far(self) -> list[Pair]:
        calls = self._runs[self._eager].calls
        half = any(epsilon_of(v.dtype) > FLOAT32_EPSILON for call in calls for v in call.outputs)
        rough = half or any(call.dialect.rounds(call) for call in calls)
        cleared = self._memory.explained_drift
        gradients = [p for p in self._drifts if p.entry.phase == Phase.BACKWARD]
        far = [
            pair
            for pair, drift in self._drifts.items()
            if drift > max(_ROUGH if rough else _SMOOTH, 4 * cleared.get(pair.key, 0))
        ]
        if set(far).isdisjoint(gradients):
            return far
        # Some gradients are nothing but noise, as that of a bias before a batch norm is.
        sizes = {pair: max(map(arrays.largest, pair.values())) for pair in gradients}
        least = max(sizes.values()) * (2.0**-7 if half else _SMOOTH)
        return [pair for pair in far if sizes.get(pair, np.inf) > least]

    def finding(self, pair: Pair) -> _native.Finding | None:
        values = pair.values()
        # No rounding makes a number of an infinity.
        if not all(np.isfinite(each).all() for each in values):
            if (finding := arrays.mismatch(*values, 1e300)) is not None:
                return finding
        if pair not in self._far:
            return None
        for trial, factor in enumerate(_FACTORS):
            if trial == len(self._spreads):
                rest = self._far[self._far.index(pair) :]
                noise = self._memory.noise
                self._spreads.append(Spread(self._graph, rest, self._eager, noise, factor))
            bound = self._spreads[trial].bound(pair)
            if bound is None or (finding := arrays.mismatch(*values, bound)) is None:
                self._memory.explained_drift[pair.key] = self._drifts[pair]
                return None
        return finding

    def blame(self, pair: Pair) -> Blame:
        for role in (1 - self._eager, self._eager):
            if (call := self._first_astray(pair, role)) is not None:
                blame = Blame.of(role, call)
                blame.explanation = (
                    f"the sides are equal in float64, and {SIDES[role]}'s formula loses its digits "
                    "or its range here"
                )
                return blame
        return Blame(explanation="the sides' calls are equal, and do not account for the values")

    def _first_astray(self, pair: Pair, role: int) -> Call | None:
        """The first call whose result in its own types is far from that in float64."""
        roots = self._graph.roots[pair]
        found: list[Node] = []

        def compute(node: Node, operands: dict[Version, Any]) -> list[Any]:
            wide = replay.in_float64(node, {key: each[0] for key, each in operands.items()})
            call = node.call
            if call is None or found or any(each is None for each in wide):
                return [(each, each) for each in wide]
            own, _ = call.dialect.examine(call, {key: each[1] for key, each in operands.items()})
            for version, a, b in zip(call.outputs, wide, own, strict=True):
                share = max(_SMOOTH, 16 * epsilon_of(version.dtype))
                bound = share * arrays.largest(a)
                if arrays.mismatch(a, arrays.widened(b), bound):
                    found.append(node)
            return list(zip(wide, own, strict=True))

        next(replay.replay([[roots[role]]], compute))
        # The calls are made again by eager's kernels, so one that both sides have is eager's.
        if (
            not found
            or (call := found[0].call) is None
            or (found[0].shared and role != self._eager)
        ):
            return None
        # A flip is not astray, and hides what follows.
        if call.dialect.rounds(call) or not call.outputs[0].dtype.is_float:
            return None
        twins = (each for each in self._runs[role].calls if each.outputs)
        return next(each for each in twins if self._graph.made(each.outputs[0]) == (found[0], 0))
