"""Holds a call to a formula, in blocks that fit the cache."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from qparity._aten.oracles import causes
from qparity._aten.oracles.arrays import numbers, rounded
from qparity._aten.oracles.call import Call
from qparity._aten.oracles.inner_rounding import inner_type, stores_on_some_paths
from qparity._aten.oracles.judging import (
    NOTHING_TO_SCALE,
    all_of,
    forgiving,
    judge,
)
from qparity._aten.oracles.near import Arithmetic, Near
from qparity._trace import Examined

_BLOCK = 1 << 16
# From a Near for each operand that is a number or an array, to one for each result.
Formula = Callable[..., Any]
# For each operand, the type that the kernel rounds it to on reading; None for as it is.
Reading = Sequence[Any]
# A stored result, its value and its bound.
Expected = tuple[Any, Any, Any]


def accumulator(dtype: Any) -> Any:
    return torch.float64 if dtype == torch.float64 else torch.float32


def arithmetic_of(call: Call) -> Arithmetic:
    return Arithmetic(accumulator(call.narrowest), inner_type(call))


def blocks(shape: Sequence[int], axes: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    cuts = [[slice(None)] for _ in shape]
    size = math.prod(shape)
    for axis in axes:
        if size <= _BLOCK:
            break
        rest = size // shape[axis]
        step = max(1, _BLOCK // rest)
        cuts[axis] = [slice(start, start + step) for start in range(0, shape[axis], step)]
        size = rest * step
    return itertools.product(*cuts)


def part_of(array: Any, block: tuple[slice, ...]) -> Any:
    if not isinstance(array, np.ndarray) or array.ndim == 0:
        return array
    if array.ndim == len(block) and 1 not in array.shape:
        return array[block]
    cuts = zip(block[len(block) - array.ndim :], array.shape, strict=True)
    return array[tuple(slice(None) if size == 1 else cut for cut, size in cuts)]


@dataclasses.dataclass(frozen=True)
class _Way:
    """One way in which a sound kernel may evaluate the formula."""

    formula: Formula
    arithmetic: Arithmetic
    reading: Reading | None

    def _read(self, operand: Any, dtype: Any) -> Any:
        if not isinstance(operand, (np.ndarray, int, float)):
            return operand
        operand = numbers(operand) if isinstance(operand, np.ndarray) else float(operand)
        return self.arithmetic.exact(operand if dtype is None else rounded(operand, dtype))

    def expect(self, operands: list[Any], results: list[Any]) -> list[Expected]:
        reading = self.reading or [None] * len(operands)
        answer = self.formula(*map(self._read, operands, reading))
        expected = []
        for result, near in zip(results, answer if len(results) > 1 else [answer], strict=True):
            if result is None:
                continue
            value, bound = (near.value, near.bound) if isinstance(near, Near) else (near, 0.0)
            if np.shape(value) != result.shape:
                value = np.broadcast_to(value, result.shape)
            if self.arithmetic.careful and isinstance(near, Near) and near.error is not None:
                bound = forgiving(numbers(result), value, bound)
            expected.append((result, value, bound))
        return expected


def least(a: float, b: float) -> float:
    return max(a, b) if NOTHING_TO_SCALE in (a, b) else min(a, b)


def hold(
    call: Call,
    formula: Formula,
    operands: Sequence[Any],
    results: Sequence[Any],
    axes: Sequence[int],
    arithmetic: Arithmetic | None = None,
    readings: Sequence[Reading | None] = (None,),
) -> Examined:
    """Operands and results are stored arrays that broadcast against each other; other operands
    are passed on. The formula treats the positions along `axes` independently. Where several
    readings are given, any may be the kernel's."""
    arithmetic = arithmetic or arithmetic_of(call)
    ways = [
        _Way(formula, dataclasses.replace(arithmetic, stores=stores, careful=careful), reading)
        for careful in (False, True)
        for stores in ([None, call.narrowest] if stores_on_some_paths(call) else [None])
        for reading in readings
    ]
    shapes = [each.shape for each in (*operands, *results) if isinstance(each, np.ndarray)]
    rank = max(map(len, shapes))
    shape = [max(s[axis] for s in shapes if len(s) >= -axis) for axis in range(-rank, 0)]
    smallest = [NOTHING_TO_SCALE] * sum(each is not None for each in results)
    for block in blocks(shape, axes):
        judged = _judge_block(ways, _parts(operands, block), _parts(results, block))
        if any(each.finding for each in judged):
            expected = _assembled(ways, operands, results, blocks(shape, axes))
            return all_of(causes.judge_with_gain(call, *each) for each in expected)
        smallest = [least(a, b.smallest_error) for a, b in zip(smallest, judged, strict=True)]
    return Examined("formula", None, max(smallest, default=NOTHING_TO_SCALE))


def _parts(arrays: Sequence[Any], block: tuple[slice, ...]) -> list[Any]:
    return [part_of(each, block) for each in arrays]


def _assembled(
    ways: list[_Way], operands: Sequence[Any], results: Sequence[Any], every: Iterator[Any]
) -> list[Expected]:
    """A finding needs its index and its count in the whole result."""
    whole = [(r, np.empty(r.shape), np.empty(r.shape)) for r in results if r is not None]
    for block in every:
        best = _best(ways, _parts(operands, block), _parts(results, block))
        for (_, value, bound), part in zip(whole, best, strict=True):
            part_of(value, block)[...], part_of(bound, block)[...] = part[1:]
    return whole


def _judge_block(ways: list[_Way], operands: list[Any], results: list[Any]) -> list[Examined]:
    """Moves the way that fits to the front, for the next block."""
    for index, way in enumerate(ways):
        if way.arithmetic.careful:
            break
        judged = [judge(*each) for each in way.expect(operands, results)]
        if not any(each.finding for each in judged):
            ways.insert(0, ways.pop(index))
            return judged
    return [judge(*each) for each in _best(ways, operands, results)]


def _best(ways: list[_Way], operands: list[Any], results: list[Any]) -> list[Expected]:
    """For each element the way that suits it best: a vector loop and its tail may differ."""
    best: list[Expected] = []
    for way in ways:
        if way.arithmetic.careful:
            expected = way.expect(operands, results)
            best = list(map(_closer, best, expected)) if best else expected
    return best


def _closer(a: Expected, b: Expected) -> Expected:
    actual = numbers(a[0])

    def excess(expected: Expected) -> Any:
        _, value, bound = expected
        gap = np.abs(actual - value) - bound
        same = (actual == value) | (np.isnan(actual) & np.isnan(value)) | np.isinf(bound)
        return np.where(same, -np.inf, np.where(np.isnan(gap), np.inf, gap))

    second = excess(b) < excess(a)
    return a[0], np.where(second, b[1], a[1]), np.where(second, b[2], a[2])
