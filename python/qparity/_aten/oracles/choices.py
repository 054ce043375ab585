"""Ops that pick elements by their values. Of equal values, any one's index is right."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from qparity import _native
from qparity._aten.oracles import pointwise, reductions, rerun
from qparity._aten.oracles.arrays import values
from qparity._aten.oracles.call import Call
from qparity._aten.oracles.judging import Oracle, all_of, judge
from qparity._trace import Examined


def _pointed_at(x: Any, indices: Any, axis: int, value: Any) -> Examined:
    """Whether `x` has `value` at `indices`."""
    if np.any((indices < 0) | (indices >= x.shape[axis])):
        return Examined("exact", _native.Finding("an index is out of range"))
    return judge(np.take_along_axis(x, indices, axis), value, 0.0, "exact")


def _along_an_axis(call: Call) -> Examined | None:
    expected = rerun.evaluate(call)
    if expected is None or not call["self"].numel() or call.get("stable"):
        return rerun.exactly(call)
    if expected[-1].shape != call.results[-1].shape:
        return rerun.exactly(call)
    x = np.atleast_1d(values(call["self"]))
    x = x if call.get("dim") is not None else x.reshape(-1)
    axis = call.get("dim", 0) % x.ndim
    shape = [-1 if each == axis else size for each, size in enumerate(x.shape)]
    chosen, right = (values(each[-1]).reshape(shape) for each in (call.results, expected))
    value = np.take_along_axis(x, right, axis)

    def parts() -> Iterator[Examined]:
        if call.name in ("sort", "topk") and np.any(np.diff(np.sort(chosen, axis), axis=axis) == 0):
            yield Examined("exact", _native.Finding("an index is given twice"))
        if call.name in ("cummax", "cummin") and np.any(chosen > np.indices(x.shape)[axis]):
            yield Examined("exact", _native.Finding("an index points ahead"))
        given = values(call.result).reshape(shape) if len(call.results) > 1 else value
        yield _pointed_at(x, chosen, axis, given)
        if call.get("sorted", True):
            yield judge(given, value, 0.0, "exact")
        else:
            yield judge(np.sort(given, axis), np.sort(value, axis), 0.0, "exact")

    return all_of(parts())


def _in_window(call: Call, indices: Any, rank: int) -> bool:
    def setting(name: str) -> list[int]:
        return (list(call[name] or call["kernel_size"]) * rank)[:rank]

    sizes = call["self"].shape[-rank:]
    for axis, place in enumerate(np.unravel_index(indices, sizes)):
        count = indices.shape[axis - rank]
        at = np.arange(count).reshape(-1, *[1] * (rank - 1 - axis))
        if "kernel_size" in call.arguments:
            step = setting("dilation")[axis]
            start = at * setting("stride")[axis] - setting("padding")[axis]
            end = start + setting("kernel_size")[axis] * step
        else:
            step, start, end = 1, at * sizes[axis] // count, -(-(at + 1) * sizes[axis] // count)
        if np.any((place < start) | (place >= end) | ((place - start) % step != 0)):
            return False
    return True


def _max_pool(call: Call) -> Examined | None:
    expected = rerun.evaluate(call)
    if expected is None or not call.result.numel():
        return None
    maxima = judge(call.result, values(expected[0]), 0.0, "exact")
    if maxima.finding:
        return maxima
    rank = 3 if "3d" in call.name else 2
    x, chosen, given = values(call["self"]), values(call.results[1]), values(call.result)
    same = np.array_equal(chosen, values(expected[1]))
    if same and not np.isfinite(given).all():
        # A window that lies wholly in the padding has no element to point at.
        return maxima
    planes = (*x.shape[:-rank], -1)
    pointed = _pointed_at(x.reshape(planes), chosen.reshape(planes), -1, given.reshape(planes))
    if not same and not pointed.finding and not _in_window(call, chosen, rank):
        return Examined("exact", _native.Finding("an index lies outside its window"))
    return pointed if pointed.finding else maxima


def _fractional_max_pool(call: Call) -> Examined | None:
    """A half type places the windows too coarsely to be redone, which leaves the indices free."""
    if not call.in_half or not call.result.numel():
        return None
    x, chosen, given = values(call["self"]), values(call.results[1]), values(call.result)
    planes = (*x.shape[: -3 if "3d" in call.name else -2], -1)
    return _pointed_at(x.reshape(planes), chosen.reshape(planes), -1, given.reshape(planes))


def _extreme(call: Call) -> Examined | None:
    """`max` and `min` name three ops each."""
    if "other" in call.arguments:
        other = Call(call.op, call.name + "imum", call.arguments, call.results)
        return pointwise.ORACLES[other.name](other)
    return (
        _along_an_axis(call)
        if "dim" in call.arguments
        else reductions.ORACLES["a" + call.name](call)
    )


def _median(call: Call) -> Examined | None:
    return _along_an_axis(call) if "dim" in call.arguments else rerun.exactly(call)


_POOLS = "max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d"
ORACLES: dict[str, Oracle] = {
    **dict.fromkeys("argmax argmin sort topk kthvalue mode cummax cummin".split(), _along_an_axis),
    **dict.fromkeys(("max", "min"), _extreme),
    **dict.fromkeys(("median", "nanmedian"), _median),
    **dict.fromkeys(_POOLS.split(), _max_pool),
    **dict.fromkeys(("fractional_max_pool2d", "fractional_max_pool3d"), _fractional_max_pool),
}
