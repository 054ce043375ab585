"""Computes values of the graph, and lets go of each as soon as nothing else needs it."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from qparity import _heap
from qparity._calls import arrays
from qparity._calls.graph import Node, Value, ancestors
from qparity._native import Phase
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import Unreplayable, Version
from qparity._types import wide_type

T = TypeVar("T")
Compute = Callable[[Node, dict[Version, T]], list[T]]
# A prime, and so no axis's length. Drawing numbers costs more than the calls that they shake.
_PERIOD = 65521
# In numbers: a value that is worth making twice, and how many of those are kept all the same.
_LARGE, _MOST_KEPT = 1 << 14, 1 << 26
# In calls: enough for a quantizer.
_FEW = 64


def replay(
    groups: list[list[Value]], compute: Compute[T], known: Mapping[Value, T] | None = None
) -> Iterator[list[T]]:
    """Gives the values of one group after another. What is `known` is not computed."""
    values = dict(known or {})
    done = {node for node, _ in values}
    wanted = [value for group in groups for value in group]
    nodes = ancestors(wanted, done.__contains__)
    again = _cheaper_made_again(nodes)
    uses, late_uses = collections.Counter(wanted), collections.Counter[Value]()
    late_values: dict[Value, T] = {}

    def is_late(value: Value, reader: Node) -> bool:
        return value in again and not _in_forward(reader) and reader.call is not None

    for node in nodes:
        for value in node.operands.values():
            (late_uses if is_late(value, node) else uses)[value] += 1

    def take(value: Value, late: bool = False) -> T:
        left, held = (late_uses, late_values) if late else (uses, values)
        if late and value not in held:
            (held[value],) = next(replay([[value]], compute, known))
        left[value] -= 1
        return held[value] if left[value] else held.pop(value)

    for group in groups:
        for node in ancestors(group, done.__contains__):
            done.add(node)
            operands = {
                version: take(value, is_late(value, node))
                for version, value in node.operands.items()
            }
            for index, result in enumerate(compute(node, operands)):
                if uses[node, index]:
                    values[node, index] = result
            _heap.made(_size((node, 0)))
        yield [take(value) for value in group]


def _in_forward(node: Node) -> bool:
    return node.call is not None and node.call.place.phase == Phase.FORWARD


def _size(value: Value) -> int:
    node, index = value
    if node.call is not None:
        return node.call.outputs[index].size if node.call.outputs else 0
    return 0 if node.version is None else node.version.size


def _cheaper_made_again(nodes: list[Node]) -> set[Value]:
    """The weights, and what the forward pass makes of each, where keeping them all for the backward
    pass would take the whole model in float64."""
    forward = {value for node in filter(_in_forward, nodes) for value in node.operands.values()}
    later = (node for node in nodes if node.call is not None and not _in_forward(node))
    kept = {
        value
        for node in later
        for value in node.operands.values()
        if (value in forward or _in_forward(value[0])) and _size(value) >= _LARGE
    }
    if sum(map(_size, kept)) <= _MOST_KEPT:
        return set()
    # For each node that few lead to, those.
    origins: dict[Node, set[Node]] = {}
    for node in nodes:
        operands = [origins.get(each) for each, _ in node.operands.values()]
        if None not in operands and (node.call is None or _in_forward(node)):
            if len(found := {node}.union(*filter(None, operands))) <= _FEW:
                origins[node] = found
    weights = {
        value
        for value in kept
        if any(not n.operands and _size((n, 0)) == _size(value) for n in origins.get(value[0], ()))
    }
    return weights if sum(map(_size, weights)) > _MOST_KEPT else set()


def in_float64(node: Node, operands: dict[Version, Any]) -> list[Any]:
    """A row for each output, or None for what depends on a call that cannot be made again."""
    call, failed = node.call, any(each is None for each in operands.values())
    if call is not None:
        try:
            return [None] * len(call.outputs) if failed else call.dialect.in_float64(call, operands)
        except Unreplayable:
            return [None] * len(call.outputs)
    if node.patch is not None:
        return [None if failed else _patched(node, operands)]
    if operands and not failed:
        return list(operands.values())
    assert node.version is not None and node.version.held is not None
    return [arrays.widened(node.version.held.row())]


def _patched(node: Node, operands: dict[Version, Any]) -> Any:
    assert node.patch is not None
    own, theirs = node.patch.ref(FOLLOWER), node.patch.ref(LEADER)
    value = theirs.view(operands[theirs.version])
    if own.version in operands:
        flat = operands[own.version].copy()
    else:
        flat = np.empty(own.version.size, wide_type(own.dtype).name)
    assert own.geometry is not None
    target = dataclasses.replace(own, geometry=own.geometry._replace(conjugate=False)).view(flat)
    if not arrays.repeats_elements(target):
        value = arrays.fitted(value, target, node.patch.transposed)
        value = value if node.patch.factor == 1 else value / node.patch.factor
        target[...] = value.conj() if own.geometry.conjugate else value
    return flat


class Noise:
    """Relative errors, the same ones whenever they are asked for."""

    def __init__(self) -> None:
        # Unlike a Generator's, these are the same in every version of NumPy.
        self._numbers = (
            np.random.RandomState(0).randint(0, 2**53, 2 * _PERIOD, np.int64) / 2**52 - 1
        )

    def factor(self, size: float, *seed: int) -> float:
        """Off by between `size` and twice that."""
        number = float(self._numbers[hash(seed) % _PERIOD])
        return 1 + size * (number + (1 if number > 0 else -1))

    def shaken(self, flat: Any, size: float, *seed: int, full: bool = False) -> Any:
        """Each element moves by up to `size`, or by `full` that, and the other way if it is
        negative. Levels, counts and masks stay, as arithmetic on them is exact."""
        if not arrays.is_dense(flat) or not arrays.is_float(flat):
            return flat
        real = flat.dtype.kind == "f"
        if real and _is_whole(flat[:64]) and _is_whole(flat):
            return flat
        start = hash(seed) % _PERIOD
        numbers = self._numbers[start : start + min(_PERIOD, len(flat))]
        factors = 1 + size * (np.sign(numbers) if full else numbers)
        shaken, whole = np.empty_like(flat), len(flat) - len(flat) % _PERIOD
        if whole:
            periods = flat[:whole].reshape(-1, _PERIOD)
            np.multiply(periods, factors, out=shaken[:whole].reshape(-1, _PERIOD))
        np.multiply(flat[whole:], factors[: len(flat) - whole], out=shaken[whole:])
        if real and flat.min() < -(2.0**100):
            np.copyto(shaken, flat, where=arrays.is_mask(flat))
        return shaken


def _is_whole(flat: Any) -> bool:
    return bool(np.array_equal(flat, np.floor(flat)))
