"""Sums, means, variances, vector norms and extremes along axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from qparity._aten.oracles.arrays import shaped, stored
from qparity._aten.oracles.call import Call
from qparity._aten.oracles.formula import hold
from qparity._aten.oracles.judging import Oracle
from qparity._aten.oracles.near import Near
from qparity._trace import Examined

Axes = tuple[int, ...]


def axes_of(dims: Any, rank: int) -> Axes:
    """No dimension at all stands for every one."""
    dims = [dims] if isinstance(dims, int) else dims
    return tuple(sorted(dim % rank for dim in dims or range(rank)))


def _reduce(call: Call, formula: Callable[[Near, Axes], Any]) -> Examined | None:
    if not call.result.is_floating_point() or not call["self"].numel():
        return None
    x = np.atleast_1d(stored(call["self"]))
    axes = axes_of(call.get("dim"), x.ndim)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    results = [shaped(each, shape) for each in call.results]
    free = [axis for axis in range(x.ndim) if axis not in axes]
    # With dtype= the operand may be cast first.
    cast = [[call.result.dtype]] * (call.result.dtype != call["self"].dtype)
    return hold(call, lambda x: formula(x, axes), [x], results, free, readings=[None, *cast])


def _is_split(call: Call) -> bool:
    """The CPU's kernel splits a long sum to one value among its threads, and stores their parts."""
    long = call.result.numel() == 1 and call["self"].numel() >= 1 << 15
    return bool(long and torch.get_num_threads() > 1 and not call.on_cuda)


def _sum(call: Call) -> Examined | None:
    if _is_split(call):
        return _reduce(call, lambda x, axes: x.sum_in(call.result.dtype, axes, 1))
    return _reduce(call, Near.sum)


def _nansum(call: Call) -> Examined | None:
    def formula(x: Near, axes: Axes) -> Near:
        # Over several axes the CPU's kernel adds row after row to the result.
        rows = x.count(axes) // min(x.value.shape[axis] for axis in axes) if len(axes) > 1 else 0
        return x.where(~np.isnan(x.value), 0).sum_in(
            call.result.dtype, axes, rows + _is_split(call)
        )

    return _reduce(call, formula)


def _moments(call: Call) -> Examined | None:
    correction = call.get("correction", int(call.get("unbiased", True)))

    def formula(x: Near, axes: Axes) -> Any:
        mean = x.mean(axes)
        spread = (x - mean).square().sum(axes) / max(x.count(axes) - correction, 0)
        spread = spread.sqrt() if call.name.startswith("std") else spread
        return (spread, mean) if call.name.endswith("mean") else spread

    return _reduce(call, formula)


def _norm(call: Call) -> Examined | None:
    formulas: dict[float, Callable[[Near, Axes], Any]] = {
        1: lambda x, axes: abs(x).sum(axes),
        2: lambda x, axes: x.square().sum(axes).sqrt(),
        math.inf: lambda x, axes: np.abs(x.value).max(axes, keepdims=True),
    }
    formula = formulas.get(call.get("ord", call.get("p", 2)))
    return _reduce(call, formula) if formula else None


def _extremes(*picks: Any) -> Oracle:
    def formula(x: Near, axes: Axes) -> Any:
        found = [pick(x.value, axes, keepdims=True) for pick in picks]
        return found if len(found) > 1 else found[0]

    def oracle(call: Call) -> Examined | None:
        examined = _reduce(call, formula) if len(call.operands) == 1 else None
        if examined:
            examined.oracle = "exact"
        return examined

    return oracle


ORACLES: dict[str, Oracle] = {
    "sum": _sum,
    "nansum": _nansum,
    "mean": lambda call: _reduce(call, Near.mean),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), _moments),
    **dict.fromkeys(("norm", "linalg_vector_norm"), _norm),
    "amax": _extremes(np.max),
    "amin": _extremes(np.min),
    "aminmax": _extremes(np.min, np.max),
    "_aminmax": _extremes(np.min, np.max),
}
