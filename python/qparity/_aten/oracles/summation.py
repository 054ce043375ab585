"""How far a sound sum may be off.

The worst case, one rounding error of the magnitudes for each term, would hide 1e-5 from 170 terms
on. So a sum is first held to what independent rounding errors give. Those of quantized data are
not independent, and drift. If the first bound fails, the very terms are summed in float32 in the
orders that kernels use, and what that loses is allowed too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

# The kernel's order is not known, so it may lose this many times what the tried ones do.
MARGIN = 4


def bound(value: Any, magnitude: Any, count: int, dtype: Any) -> Any:
    """`magnitude` is the sum of the terms' magnitudes. Where they cancel, the partial sums are far
    below it; where they do not, each is of the size of `value`."""
    epsilon = torch.finfo(dtype).eps
    if dtype == torch.float64:
        # The worst case is small enough, and the oracle's own sum is no better than the kernel's.
        return np.asarray(magnitude, np.float64) * ((count + 2) * epsilon)
    total = np.abs(value)
    total *= min(math.sqrt(count), 32) / 2
    total += magnitude
    total *= 2 * epsilon
    return total


def _running_errors(terms: Any) -> Any:
    single = np.cumsum(terms, -1, dtype=np.float32)
    return single - np.cumsum(terms, -1, dtype=np.float64)


def _worst(errors: Any) -> Any:
    return np.take_along_axis(errors, np.abs(errors).argmax(-1)[..., None], -1)[..., 0]


def drifts(terms: Any) -> Iterator[Any]:
    """For each order, the signed error of summing the last axis: the largest on the way."""
    count = terms.shape[-1]
    single = terms.astype(np.float32)
    yield _worst(_running_errors(single))
    yield _worst(_running_errors(single[..., ::-1]))
    for size in (8, 16, 64, 256, 1024, 4096):
        if size >= count:
            return
        padding = [(0, 0)] * (terms.ndim - 1) + [(0, -count % size)]
        blocks = np.pad(single, padding).reshape(*terms.shape[:-1], -1, size)
        # Block by block, and lane by lane as vector code does.
        for parts in (blocks, blocks.swapaxes(-1, -2)):
            sums = np.cumsum(parts, -1, dtype=np.float32)[..., -1]
            yield np.cumsum(sums, -1, dtype=np.float32)[..., -1] - single.sum(-1, dtype=np.float64)


def drift_along(terms: Any, axes: tuple[int, ...], dtype: Any) -> Any:
    """What to allow beyond `bound` for a sum over `axes`, which are kept."""
    if dtype == torch.float64 or terms.size == 0 or not axes:
        return 0.0
    shape = [1 if axis in axes else size for axis, size in enumerate(terms.shape)]
    rows = np.moveaxis(terms, axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
    return MARGIN * np.abs(list(drifts(rows))).max(0).reshape(shape)


def drift_of_product(left: Any, right: Any, dtype: Any) -> Any:
    """The same for a matrix product, whose kernel adds one term after another."""
    if dtype == torch.float64:
        return 0.0
    single, exact, worst = np.float32(0), np.float64(0), np.float64(0)
    for index in range(left.shape[-1]):
        terms = left[..., index, None] * right[..., index, None, :]
        single, exact = (single + terms).astype(np.float32), exact + terms
        worst = np.maximum(worst, np.abs(single - exact))
    return MARGIN * worst
