"""Computes values of the graph, and lets go of each as soon as nothing else needs it."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from qparity._aten import evaluate, tensors
from qparity._aten.widen import wide_type, widened
from qparity._calls.graph import Node, Value, ancestors
from qparity._lockstep.pairing import FOLLOWER, LEADER
from qparity._trace import Version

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
            return [None] * len(call.outputs) if failed else evaluate.in_float64(call, operands)
        except evaluate.Unreplayable:
            return [None] * len(call.outputs)
    if node.patch is not None:
        return [None if failed else _patched(node, operands)]
    if operands and not failed:
        return list(operands.values())
    assert node.version is not None and node.version.held is not None
    return [widened(node.version.held.flat)]


def _patched(node: Node, operands: dict[Version, Any]) -> Any:
    assert node.patch is not None
    own, theirs = node.patch.ref(FOLLOWER), node.patch.ref(LEADER)
    value = tensors.view(operands[theirs.version], theirs)
    if own.version in operands:
        flat = operands[own.version].clone()
    else:
        flat = value.new_empty(own.version.size, dtype=wide_type(own.dtype))
    target = tensors.view(flat, own)
    if not tensors.repeats_elements(target):
        target.copy_(tensors.fitted(value, target, node.patch.transposed, mixed=False))
    return flat


class Noise:
    """Relative errors, the same ones whenever they are asked for."""

    def __init__(self) -> None:
        random = torch.Generator().manual_seed(0)
        self._numbers = 2 * torch.rand(2 * _PERIOD, generator=random, dtype=torch.float64) - 1

    def factor(self, size: float, *seed: int) -> float:
        """Off by between `size` and twice that."""
        number = float(self._numbers[hash(seed) % _PERIOD])
        return 1 + size * (number + (1 if number > 0 else -1))

    def shaken(self, flat: Any, size: float, *seed: int, full: bool = False) -> Any:
        """Each element moves by up to `size`, or by `full` that, and the other way if it is
        negative. Levels, counts and masks stay, as arithmetic on them is exact."""
        if flat is None or not tensors.is_float(flat.dtype) or not tensors.is_dense(flat):
            return flat
        if not flat.is_complex() and tensors.is_whole(flat):
            return flat
        start = hash(seed) % _PERIOD
        numbers = self._numbers[start : start + min(_PERIOD, len(flat))].to(flat.device)
        factors = 1 + size * (numbers.sign() if full else numbers)
        shaken, whole = torch.empty_like(flat), len(flat) - len(flat) % _PERIOD
        if whole:
            torch.mul(flat[:whole].view(-1, _PERIOD), factors, out=shaken[:whole].view(-1, _PERIOD))
        torch.mul(flat[whole:], factors[: len(flat) - whole], out=shaken[whole:])
        if not flat.is_complex() and flat.min() < -(2.0**100):
            return torch.where(tensors.is_mask(flat), flat, shaken)
        return shaken
