"""Which calls of each side a script needs, so that its inputs can take any values."""

from __future__ import annotations

from typing import Any

import numpy as np

from qparity._calls import arrays, replay
from qparity._calls.graph import Node, Value, ancestors
from qparity._evidence.parting import End, Parting
from qparity._pairing import FOLLOWER, LEADER

_ROLES = FOLLOWER, LEADER
# How far back one side's input is looked for among the other's.
_DEPTH = 4


class Cones:
    """Two inputs get unrelated values. So if one follows from the other, the sides would differ
    for that reason alone, and go on differing once the fault is fixed."""

    def __init__(self, parting: Parting, ends: tuple[End, End]) -> None:
        self._ends, self._rows = ends, dict(parting.rows)
        self._inside = [set(each) for each in parting.nodes]
        for role in _ROLES:
            theirs = self._inputs(1 - role)
            self._inside[role] -= {n for n in self.nodes(role) if self._is_among((n, 0), theirs)}
        for role in _ROLES * 2:
            theirs = self._inputs(1 - role)
            for value in self._inputs(role):
                if not self._is_among(value, theirs):
                    self._inside[role].update(self._way_to(value, theirs, _DEPTH) or ())

    def nodes(self, role: int) -> list[Node]:
        return ancestors([self._ends[role].value], lambda node: node not in self._inside[role])

    def row(self, value: Value) -> Any:
        if value not in self._rows:
            ((self._rows[value],),) = replay.replay([[value]], replay.in_float64)
        return self._rows[value]

    def _inputs(self, role: int) -> list[Value]:
        read = [value for node in self.nodes(role) for value in node.operands.values()]
        return [
            each for each in (*read, self._ends[role].value) if each[0] not in self._inside[role]
        ]

    def _is_among(self, value: Value, others: list[Value]) -> bool:
        def is_equal(other: Value) -> bool:
            own, theirs = self.row(value), self.row(other)
            if not arrays.is_dense(own) or own.shape != theirs.shape:
                return False
            return bool(np.allclose(own, theirs, 2.0**-36, 0, True))

        return value in others or any(
            is_equal(each) for each in others if _size(each) == _size(value)
        )

    def _way_to(self, value: Value, goals: list[Value], depth: int) -> list[Node] | None:
        """The calls that make it from any of them."""
        node = value[0]
        if self._is_among(value, goals):
            return []
        # Behind a border lies another layer.
        if not depth or node.call is None:
            return None
        ways = [self._way_to(each, goals, depth - 1) for each in node.operands.values()]
        found = [each for each in ways if each is not None]
        return [node, *(each for way in found for each in way)] if found else None


def _size(value: Value) -> int | None:
    node, at = value
    version = node.call.outputs[at] if node.call else node.version
    version = node.patch.ref(FOLLOWER).version if node.patch and not version else version
    return version.size if version else None
