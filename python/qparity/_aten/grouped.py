"""The grouped matrix product of a mixture of experts, which PyTorch does not have in float64."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def products(named: dict[str, Any], result: Any) -> Iterator[tuple[Any, Any, Any]]:
    """For each group: its two matrices, and its part of the result."""
    left, right = named["self"], named["mat2"]
    if named["offs"] is None:
        yield from zip(left, right, result, strict=True)
        return
    ends = named["offs"].tolist()
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if left.ndim == right.ndim:
            yield left[:, start:end], right[start:end], result[group]
        elif left.ndim == 2:
            yield left[start:end], right[group], result[start:end]
        else:
            yield left[group], right[:, start:end], result[:, start:end]


def multiply(named: dict[str, Any]) -> Any:
    left, right = named["self"], named["mat2"]
    groups = len(left if named["offs"] is None else named["offs"])
    shape = [groups] * (left.ndim == right.ndim) + [left.shape[-2], right.shape[-1]]
    result = left.new_zeros(shape)
    for a, b, part in products(named, result):
        part.copy_(a @ b)
    return result
