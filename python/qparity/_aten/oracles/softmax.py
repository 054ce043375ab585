"""Softmax and its logarithm, their gradients, and the losses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from qparity._aten.oracles.arrays import shaped, stored, values, wide
from qparity._aten.oracles.call import Call
from qparity._aten.oracles.formula import hold
from qparity._aten.oracles.judging import Oracle, all_of
from qparity._aten.oracles.near import Near
from qparity._aten.oracles.pointwise import hold_pointwise
from qparity._trace import Examined

Axes = tuple[int, ...]
_NONE, _MEAN = 0, 1


def peak(x: Near, axes: Axes) -> Near:
    return x.like(x.value.max(axes, keepdims=True))


def shares(weights: Near, axes: Axes) -> tuple[Near, Near]:
    """Each weight over their sum, and the sum. An error in a weight is also in the sum, so it
    cancels as far as that weight makes up the sum."""
    total = weights.sum(axes)
    exact = weights.like(weights.value)
    share = exact / exact.sum(axes)
    errors = np.broadcast_to(weights.bound, weights.value.shape)
    spread = errors.sum(axes, keepdims=True)
    moved = errors * (1 - 2 * share.value) + share.value * spread
    return share.widened(np.abs(moved) / np.maximum(total.value - spread, 0)), total


def _softmax(x: Near, axes: Axes) -> Near:
    weights = (x - peak(x, axes)).exp()
    if x.arithmetic.stores and axes[0] != x.value.ndim - 1:
        # Along another axis than the last, the CPU's kernel may store the weights.
        return weights.stored() / weights.sum(axes)
    return shares(weights, axes)[0]


def _safe_softmax(x: Near, axes: Axes) -> Near:
    return _softmax(x, axes).where(peak(x, axes).value != -np.inf, 0)


def _log_softmax(x: Near, axes: Axes) -> Near:
    shifted = x - peak(x, axes)
    return shifted - shifted.exp().sum(axes).stored().log().stored()


def _along(call: Call, formula: Callable[..., Near]) -> Examined | None:
    if (
        not call.result.numel()
        or call.get("dtype", call.operands[0].dtype) != call.operands[0].dtype
    ):
        return None
    *operands, result = (np.atleast_1d(stored(each)) for each in call.tensors)
    axis = call["dim"] % result.ndim
    free = [each for each in range(result.ndim) if each != axis]
    return hold(call, lambda *near: formula(*near, (axis,)), operands, [result], free)


def _picked(call: Call) -> tuple[Any, Any]:
    """For each target, its class and its weight, with an axis of 1 where the classes are."""
    target = values(call["target"]).astype(np.int64)
    target = np.expand_dims(target, 1) if call["self"].dim() > 1 else target.reshape(1)
    counted = target != call["ignore_index"]
    target = np.where(counted, target, 0)
    weights = 1.0 if call["weight"] is None else wide(call["weight"]).reshape(-1)[target]
    return target, np.where(counted, weights, 0)


def _nll_loss(call: Call) -> Examined | None:
    if not call["self"].numel():
        return None
    target, weights = _picked(call)
    axis = min(1, target.ndim - 1)
    ignored = values(call["target"]).reshape(target.shape) == call["ignore_index"]
    picked = np.where(ignored, 0, np.take_along_axis(values(call["self"]), target, axis))
    loss, total_weight = call.results
    if call["reduction"] == _NONE:
        return hold(call, lambda x, w: -x * w, [picked, weights], [shaped(loss, picked.shape)], [])

    def summed(terms: Near) -> Near:
        # The CPU's kernel adds in the half type, 16 terms to a partial sum and 16 of those to the
        # next. On average a term takes part in half the roundings of each level.
        count = terms.value.size
        roundings = min(count, 8 * np.ceil(np.log2(count + 1) / 4)) + 1
        return terms.sum_in(call.narrowest, (0,), roundings)

    def formula(x: Near, w: Near) -> tuple[Near, Near]:
        total = w.like([w.value.sum()]) if call["weight"] is None else summed(w)
        summed_loss = summed(-x * w)
        if call["reduction"] == _MEAN:
            summed_loss = summed_loss / total.rounded_to(call.narrowest)
        return summed_loss, total

    operands = [picked.reshape(-1), weights.reshape(-1)]
    return hold(call, formula, operands, [shaped(loss, [1]), shaped(total_weight, [1])], [])


def _nll_loss_backward(call: Call) -> Examined | None:
    if not call["self"].numel():
        return None
    target, weights = _picked(call)
    axis, actual = min(1, target.ndim - 1), stored(call.result)
    grad = values(call["grad_output"])
    grad = grad.reshape(target.shape if grad.size == target.size else ())
    total = wide(call["total_weight"]).reshape(()) if call["reduction"] == _MEAN else 1.0

    def formula(grad: Near, w: Near, total: Near) -> Near:
        return (-(grad / total).stored() * w).where(w.value != 0, 0)

    picked = np.take_along_axis(actual, target, axis)
    rest = actual.copy()
    np.put_along_axis(rest, target, 0, axis)
    at_targets = hold(call, formula, [grad, weights, total], [picked], [])
    elsewhere = hold(call, lambda: np.zeros(()), [], [rest], range(rest.ndim))
    return all_of([at_targets, elsewhere])


def _mse_loss(call: Call) -> Examined | None:
    if not call["self"].numel() or not call["target"].numel():
        return None

    def formula(x: Near, target: Near) -> Near:
        squares = (x - target).stored().square()
        if call["reduction"] == _NONE:
            return squares
        total = squares.stored().sum(tuple(range(squares.value.ndim)))
        total = total.rounded_to(call.narrowest) if call["reduction"] == _MEAN else total
        return total / squares.value.size if call["reduction"] == _MEAN else total

    operands = [stored(call["self"]), stored(call["target"])]
    rank = max(each.ndim for each in operands)
    result = stored(call.result) if call["reduction"] == _NONE else shaped(call.result, [1] * rank)
    return hold(call, formula, operands, [result], [])


def _mse_loss_backward(call: Call) -> Examined | None:
    count = call["self"].numel() if call["reduction"] == _MEAN else 1
    if not call.result.numel() or call["self"].shape != call["target"].shape:
        return None

    def formula(grad: Near, x: Near, target: Near, factor: Near) -> Near:
        return (factor * (x - target).stored()).stored() * grad

    return hold_pointwise(call, formula, [*call.operands, 2 / count])


ORACLES: dict[str, Oracle] = {
    "_softmax": lambda call: _along(call, _softmax),
    "_safe_softmax": lambda call: _along(call, _safe_softmax),
    "_log_softmax": lambda call: _along(call, _log_softmax),
    "_softmax_backward_data": lambda call: _along(
        call, lambda grad, y, axes: y * (grad - (grad * y).sum(axes))
    ),
    "_log_softmax_backward_data": lambda call: _along(
        call, lambda grad, y, axes: grad - y.exp() * grad.sum(axes)
    ),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _nll_loss),
    **dict.fromkeys(("nll_loss_backward", "nll_loss2d_backward"), _nll_loss_backward),
    "mse_loss": _mse_loss,
    "mse_loss_backward": _mse_loss_backward,
}
