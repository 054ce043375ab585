"""Ops that add or average values at places that do not depend on them: scatters, pools, scans.

Each is linear with no negative weight, so the op itself gives the sum of the terms' magnitudes.
The kernels add one term after another, so the bound is the worst case: a rounding for each term.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch

from qparity._aten.oracles import causes, rerun
from qparity._aten.oracles.arrays import numbers, rounded, stored, values, wide
from qparity._aten.oracles.call import Call
from qparity._aten.oracles.formula import accumulator, hold
from qparity._aten.oracles.inner_rounding import inner_type
from qparity._aten.oracles.judging import Oracle, forgiving, judge
from qparity._aten.oracles.near import Near
from qparity._trace import Examined

_aten = torch.ops.aten
_SUMS = """
    index_add scatter_add cumsum trace col2im unfold_backward _unsafe_masked_index_put_accumulate
    reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
    replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward
    adaptive_max_pool2d_backward adaptive_max_pool3d_backward max_pool3d_with_indices_backward
    fractional_max_pool2d_backward fractional_max_pool3d_backward
""".split()
_AVERAGES = """
    avg_pool2d avg_pool3d avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d
    _adaptive_avg_pool3d _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward
""".split()


def _bound(call: Call, magnitude: Any, roundings: Any) -> Any:
    """`roundings` are those before the result's own."""
    inner, single = inner_type(call, known=False), torch.finfo(accumulator(call.narrowest))
    info = torch.finfo(inner) if inner else single
    unit = single.eps + (info.eps / 2 if inner else 0)
    return roundings * (magnitude * unit + info.tiny * info.eps)


def _hold(call: Call, value: Any, magnitude: Any, roundings: Any) -> Examined:
    actual, bound = stored(call.result), _bound(call, magnitude, roundings)
    info = torch.finfo(inner_type(call, known=False) or accumulator(call.narrowest))
    examined = judge(actual, value, bound)
    if not examined.finding or value.shape != actual.shape:
        return examined
    # An average is a sum before it is divided.
    overflows = magnitude * (roundings if "avg" in call.name else 1) > info.max
    bound = np.where(np.isfinite(value), np.where(overflows, np.inf, bound), 0)
    return causes.judge_with_gain(call, actual, value, forgiving(numbers(actual), value, bound))


def _by_the_op(call: Call, roundings: Any = None) -> Examined | None:
    if not call.result.is_floating_point() or call.result.dtype != call.operands[0].dtype:
        return None
    plain = {"alpha": 1} if "alpha" in call.arguments else {}
    alpha = call.get("alpha", 1)
    runs = [
        rerun.evaluate(call),
        rerun.evaluate(call, torch.abs, **{name: abs(alpha) for name in plain}),
        rerun.evaluate(call, lambda each: (each != 0).double(), **plain),
    ]
    if any(run is None for run in runs):
        return None
    value, magnitude, count = (values(run[0]) for run in runs if run)
    if roundings is None:
        roundings = np.maximum(count - 1, 0) + 2 * (alpha != 1)
    examined = _hold(call, value, np.abs(magnitude), roundings)
    examined.oracle = "float64"
    return examined


def _windows(size: int, count: int, backward: bool) -> Any:
    """Along one axis of an adaptive pool, how many terms each element of the result has."""
    at, places = np.arange(count), np.arange(size)
    starts, ends = at * size // count, -(-(at + 1) * size // count)
    if not backward:
        return ends - starts
    return np.searchsorted(starts, places, "right") - np.searchsorted(ends, places, "right")


def _average(call: Call) -> Examined | None:
    rank = 3 if "3d" in call.name else 2
    backward = call.name.endswith("backward")
    if "kernel_size" in call.arguments:
        window = (list(call["kernel_size"]) * rank)[:rank]
        stride = (list(call["stride"] or window) * rank)[:rank]
        counts = [-(-w // s) for w, s in zip(window, stride, strict=True)] if backward else window
        return _by_the_op(call, math.prod(counts))
    pooled = call["grad_output"] if backward else call.result
    sizes = zip(call["self"].shape[-rank:], pooled.shape[-rank:], strict=True)
    terms = functools.reduce(np.multiply.outer, (_windows(*each, backward) for each in sizes))
    # The kernels divide by one side of the window after the other.
    return _by_the_op(call, terms + rank - 1 - (terms == 1))


def _scatter_reduce(call: Call) -> Examined | None:
    if call["reduce"] in ("amax", "amin"):
        return rerun.exactly(call)
    return _by_the_op(call) if call["reduce"] == "sum" else None


def _gathered(terms: Any, places: Any, shape: Any) -> tuple[Any, Any, Any]:
    """Adds each term at its place: the sums, those of the magnitudes, and the additions."""
    value, magnitude, count = (
        np.bincount(places.ravel(), each.ravel(), math.prod(shape)).reshape(shape)
        for each in (terms, np.abs(terms), terms != 0)
    )
    return value, magnitude, np.maximum(count - 1, 0)


def _embedding_backward(call: Call) -> Examined | None:
    if call["scale_grad_by_freq"] or not call["grad_output"].numel():
        return None
    rows = values(call["indices"]).ravel().astype(np.int64)
    counted = rows != call["padding_idx"]
    terms = wide(call["grad_output"]).reshape(len(rows), -1)[counted]
    actual, columns = stored(call.result), np.arange(terms.shape[1])
    # The table may be large, and a batch reads few of its rows.
    read, among = np.unique(rows[counted], return_inverse=True)
    if read.size and actual.shape == (call["num_weights"], columns.size):
        places = among[:, None] * columns.size + columns
        value, *rest = _gathered(terms, places, (read.size, columns.size))
        examined = judge(actual[read], value, _bound(call, *rest))
        if not examined.finding and np.count_nonzero(actual) == np.count_nonzero(actual[read]):
            return examined
    places = rows[counted, None] * columns.size + columns
    return _hold(call, *_gathered(terms, places, (call["num_weights"], columns.size)))


def _max_pool_backward(call: Call) -> Examined | None:
    indices, plane = values(call["indices"]), call["self"].shape[-2:]
    if not indices.size or indices.min() < 0:
        return None

    def formula(grad: Near, indices: Near) -> Near:
        planes = grad.value.shape[:-2]
        starts = np.arange(math.prod(planes)).reshape(*planes, 1, 1) * math.prod(plane)
        places = indices.value.astype(np.int64) + starts
        value, magnitude, additions = _gathered(grad.value, places, (*planes, *plane))
        bound = _bound(call, magnitude, additions)
        if grad.arithmetic.careful:
            bound = np.where(magnitude > torch.finfo(call.narrowest).max, np.inf, bound)
        return Near(value, bound, grad.arithmetic)

    operands = [stored(call["grad_output"]), indices]
    return hold(call, formula, operands, [stored(call.result)], range(indices.ndim - 2))


def _writes(call: Call) -> Any:
    """How often each element of the result is written."""
    counts = torch.zeros(call["self"].shape, dtype=torch.int64, device=call["self"].device)
    if "indices" in call.arguments:
        return _aten.index_put(counts, call["indices"], counts.new_ones(()), True)
    index = call["index"]
    if call.name == "scatter":
        return counts.scatter_add(call["dim"], index, counts.new_ones(index.shape))
    if call.name == "put":
        return counts.put(index, counts.new_ones(index.shape), True)
    return counts.index_add(call["dim"], index, counts.new_ones(call["source"].shape))


def _put(call: Call) -> Examined | None:
    if call.get("accumulate") or call.get("reduce"):
        return _by_the_op(call) if call.get("accumulate") else None
    examined = rerun.exactly(call)
    if not examined or not examined.finding or not (expected := rerun.evaluate(call)):
        return examined
    # Of several writes to one place, any may be the last.
    value = values(expected[0])
    value = rounded(value, call.narrowest) if call.result.is_floating_point() else value
    return judge(call.result, value, np.where(values(_writes(call)) > 1, np.inf, 0), "exact")


_PUTS = "index_put _index_put_impl _unsafe_index_put put scatter index_copy".split()
ORACLES: dict[str, Oracle] = {
    **dict.fromkeys(_SUMS, _by_the_op),
    **dict.fromkeys(_AVERAGES, _average),
    **dict.fromkeys(_PUTS, _put),
    **dict.fromkeys(("scatter_reduce", "index_reduce"), _scatter_reduce),
    "embedding_dense_backward": _embedding_backward,
    "max_pool2d_with_indices_backward": _max_pool_backward,
}
