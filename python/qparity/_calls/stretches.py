"""The two stretches that lead to a pair, and which of their values the other side has too."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from qparity._arrays import FLOAT32_EPSILON
from qparity._calls import arrays, replay
from qparity._calls.graph import Graph, Node, Value, calls_in, stretch
from qparity._calls.pairs import Pair
from qparity._trace import Version


def fingerprint(flat: Any) -> tuple[float, ...] | None:
    """The same for any order of the elements."""
    if not arrays.is_dense(flat):
        return None
    x = arrays.numbers(flat).ravel()
    if not np.isfinite(x).all():
        x = np.nan_to_num(x, nan=0.5, posinf=0, neginf=0)
    x = x.clip(-arrays.HUGE, arrays.HUGE)
    sums = np.maximum(x, 0).sum(), np.abs(x).sum(), np.sqrt(np.square(x).sum())
    return float(x.size), *map(float, sums)


def _alike(a: tuple[float, ...] | None, b: tuple[float, ...] | None, within: float) -> bool:
    if a is None or b is None:
        return False
    return a[0] == b[0] and all(
        math.isclose(x, y, rel_tol=within) for x, y in zip(a, b, strict=True)
    )


class Stretches:
    def __init__(self, graph: Graph, pair: Pair) -> None:
        self.roots = graph.roots[pair]
        self.nodes = [stretch(root) for root in self.roots]
        inputs = {value for nodes in self.nodes for n in nodes for value in n.operands.values()}
        shared = [value for value in inputs | set(self.roots) if value[0].shared]
        # In float64, the values from which both start.
        self.known = dict(
            zip(shared, next(replay.replay([shared], replay.in_float64)), strict=True)
        )
        self._prints: dict[Value, Any] = {
            value: fingerprint(flat) for value, flat in self.known.items()
        }
        for _ in replay.replay([[root] for root in self.roots], self._printing, self.known):
            pass

    def _printing(self, node: Node, operands: dict[Version, Any]) -> list[Any]:
        results = replay.in_float64(node, operands)
        self._prints |= {(node, index): fingerprint(each) for index, each in enumerate(results)}
        return results

    def without_equal(self, role: int) -> list[Node]:
        """The calls that lead to the root from the last values that the other side has too."""
        others = {value for node in self.nodes[1 - role] for value in node.operands.values()}
        theirs: dict[float, list[Any]] = {}
        for value in others | {self.roots[1 - role]}:
            if (mark := self._prints[value]) is not None:
                theirs.setdefault(mark[0], []).append(mark)
        coarse = any(
            each.dialect.rounds_constants for nodes in self.nodes for each in calls_in(nodes)
        )
        within = 4 * FLOAT32_EPSILON if coarse else 1e-12
        found: set[Node] = set()
        waiting = [self.roots[role]]
        while waiting:
            value = waiting.pop()
            node, mark = value[0], self._prints[value]
            paired = mark and any(_alike(mark, each, within) for each in theirs.get(mark[0], ()))
            if node not in found and not node.shared and (value == self.roots[role] or not paired):
                found.add(node)
                waiting += node.operands.values()
        return [node for node in self.nodes[role] if node in found and node.call is not None]
