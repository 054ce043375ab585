"""Holds results to values and bounds, and joins the outcomes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from qparity import _native
from qparity._aten.oracles.arrays import BFLOAT16, numbers, stored
from qparity._aten.oracles.call import Call
from qparity._trace import Examined

# None leaves the call to the next oracle.
Oracle = Callable[[Call], Examined | None]
# The smallest error of a result that is empty or all 0: no relative error could change it.
NOTHING_TO_SCALE = -1.0
_TYPES = {BFLOAT16: torch.bfloat16, np.dtype("f2"): torch.float16, np.dtype("f4"): torch.float32}


@functools.cache
def _float_type(dtype: Any) -> _native.FloatType:
    info = torch.finfo(dtype)
    # PyTorch states half the true epsilon for this type.
    epsilon = 0.25 if "e5m2" in str(dtype) else info.eps
    return _native.FloatType(epsilon, info.tiny, info.max)


def judge(result: Any, value: Any, bound: Any = 0.0, oracle: str = "formula") -> Examined:
    """`result` is a tensor or a stored array, and `bound` broadcasts to it."""
    if isinstance(result, torch.Tensor):
        dtype, result = result.dtype.to_real(), stored(result)
    else:
        dtype = _TYPES.get(result.dtype, torch.float64)
    if np.shape(value) != result.shape:
        words = f"the result has shape {list(result.shape)}, not {list(np.shape(value))}"
        return Examined(oracle, _native.Finding(words))
    if result.size == 0:
        return Examined(oracle, None, NOTHING_TO_SCALE)
    actual = numbers(result)
    if actual.dtype.kind == "f":
        actual, value = np.asarray(actual, order="C"), np.asarray(value, np.float64, order="C")
    else:
        actual, value = (np.asarray(each, np.int64, order="C") for each in (actual, value))
        dtype = torch.float64
    if np.size(bound) != 1 and np.shape(bound) != result.shape:
        bound = np.broadcast_to(bound, result.shape)
    bound = np.asarray(bound, np.float64, order="C")
    finding, smallest = _native.judge_call(actual, value, bound, _float_type(dtype))
    if math.isinf(smallest) and not np.any(np.isfinite(value) & (value != 0)):
        smallest = NOTHING_TO_SCALE
    return Examined(oracle, finding, smallest)


def all_of(parts: Iterable[Examined]) -> Examined:
    """For the results of one call. It stops at the first finding."""
    whole = Examined("formula", None, NOTHING_TO_SCALE)
    for part in parts:
        if part.finding:
            return part
        smallest = max(whole.smallest_error, part.smallest_error)
        whole = Examined(part.oracle, None, smallest, whole.near_ties + part.near_ties)
    return whole


def any_of(attempts: Iterable[Examined]) -> Examined:
    """For the ways in which a sound kernel may work. If none fits, the one that fits best."""
    failed = []
    for attempt in attempts:
        if not attempt.finding:
            return attempt
        failed.append(attempt)
    return min(reversed(failed), key=lambda each: each.finding.differing if each.finding else 0)


def forgiving(actual: Any, value: Any, bound: Any) -> Any:
    """The bound, made infinite where it is unknown, and where one side has NaN for the other's
    infinity: that depends on the order of the operations."""
    either = (np.isnan(actual) & np.isinf(value)) | (np.isinf(actual) & np.isnan(value))
    return np.where(either | np.isnan(bound), np.inf, bound)
