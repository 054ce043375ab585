"""Computes values of the graph, and lets go of each as soon as nothing else needs it."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from qparity._calls import arrays
from qparity._calls.graph import Node, Value, ancestors
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import Unreplayable, Version
from qparity._types import wide_type

T = TypeVar("T")
Compute = Callable[[Node, dict[Version, T]], list[T]]
# A prime, and so no axis's length. Drawing numbers costs more than the calls that they shake.
_PERIOD = 65521


def replay(
    groups: list[list[Value]], compute: Compute[T], known: Mapping[Value, T] | None = None
) -> Iterator[list[T]]:
    """Gives the values of one group after another. What is `known` is not computed."""
    values = dict(known or {})
    done = {node for node, _ in values}
    wanted = [value for group in groups for value in group]
    uses = collections.Counter(wanted)
    for node in ancestors(wanted, done.__contains__):
        uses.update(node.operands.values())

    def take(value: Value) -> T:
        uses[value] -= 1
        return values[value] if uses[value] else values.pop(value)

    for group in groups:
        for node in ancestors(group, done.__contains__):
            done.add(node)
            operands = {version: take(value) for version, value in node.operands.items()}
            for index, result in enumerate(compute(node, operands)):
                if uses[node, index]:
                    values[node, index] = result
        yield [take(value) for value in group]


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
