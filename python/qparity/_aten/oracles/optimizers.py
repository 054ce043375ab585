"""The fused optimizers, each a pointwise formula over one parameter and its slots at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from qparity._aten.oracles.arrays import stored, wide
from qparity._aten.oracles.call import Call
from qparity._aten.oracles.formula import hold
from qparity._aten.oracles.judging import Oracle, all_of
from qparity._aten.oracles.near import Near
from qparity._aten.oracles.pointwise import lerp
from qparity._trace import Examined

# From the call, the step's number, the parameter, its gradient and its slots, to the new parameter
# and slots.
Update = Callable[..., list[Any]]


def _number(value: Any) -> float:
    return float(value if isinstance(value, (int, float)) else wide(value).item())


def _decayed(call: Call, parameter: Near, grad: Near) -> Near:
    return grad + parameter * call["weight_decay"] if call["weight_decay"] else grad


def _complement(call: Call, like: Near, beta: float, power: float = 1) -> Near:
    """1 - beta^power. CUDA's kernels round beta to float32 first, and the difference keeps that."""
    exact = like.like(1 - beta**power)
    return exact.widened(2.0**-22 * (power * beta**power + 1)) if call.on_cuda else exact


def _adam(
    call: Call, step: float, parameter: Near, grad: Near, mean: Near, square: Near, top: Near | None
) -> list[Any]:
    rate, beta1, beta2 = _number(call["lr"]), call["beta1"], call["beta2"]
    if call.name == "_fused_adamw":
        parameter = parameter * (1 - rate * call["weight_decay"])
    else:
        grad = _decayed(call, parameter, grad)
    if call.on_cuda:
        mean = beta1 * mean + _complement(call, grad, beta1) * grad
    else:
        mean = lerp(mean, grad, grad.like(1 - beta1))
    square = square * beta2 + _complement(call, grad, beta2) * grad * grad
    if top:
        # Its vector loop keeps a NaN, and the loop's tail does not.
        top = top.maximum(square).widened(np.where(np.isnan(top.value + square.value), np.inf, 0))
    size = (top or square).sqrt() / _complement(call, grad, beta2, step).sqrt() + call["eps"]
    return [
        parameter - rate / _complement(call, grad, beta1, step) * mean / size,
        mean,
        square,
        top,
    ]


def _sgd(call: Call, step: float, parameter: Near, grad: Near, velocity: Near | None) -> list[Any]:
    grad = _decayed(call, parameter, grad)
    if velocity and call["momentum"]:
        carried = velocity * call["momentum"] + grad * (1 - call["dampening"])
        velocity = grad if call["is_first_step"] else carried
        grad = grad + velocity * call["momentum"] if call["nesterov"] else velocity
    return [parameter - grad * _number(call["lr"]), velocity]


def _adagrad(call: Call, step: float, parameter: Near, grad: Near, total: Near) -> list[Any]:
    grad = _decayed(call, parameter, grad)
    total = total + grad.square()
    rate = _number(call["lr"]) / (1 + (step - 1) * call["lr_decay"])
    return [parameter - rate * grad / (total.sqrt() + call["eps"]), total]


def _parameters(call: Call, update: Update, slots: tuple[str, ...]) -> Iterator[Examined]:
    skipped = call["found_inf"] is not None and _number(call["found_inf"]) == 1
    scale = None if call["grad_scale"] is None else _number(call["grad_scale"])

    def formula(step: Near, grad: Near, *state: Any) -> list[Any]:
        if skipped:
            return [grad, *state]
        grad = grad if scale is None else grad / scale
        signed = -grad if call["maximize"] else grad
        return [grad, *update(call, float(step.value), state[0], signed, *state[1:])]

    names = ["grads", "self", *slots]
    unused = "" if call.get("amsgrad", True) else "max_exp_avg_sqs"
    for index, parameter in enumerate(call["self"]):
        old, new = (
            [stored(lists[n][index]) if lists[n] and n != unused else None for n in names]
            for lists in (call.arguments, call.after)
        )
        step = _number(call["state_steps"][index]) if "state_steps" in call.arguments else 0
        yield hold(call, formula, [step, *old], new, range(parameter.dim()))


def _fused(update: Update, *slots: str) -> Oracle:
    return lambda call: all_of(_parameters(call, update, slots)) if "self" in call.after else None


_MOMENTS = ("exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs")
ORACLES: dict[str, Oracle] = {
    "_fused_adam": _fused(_adam, *_MOMENTS),
    "_fused_adamw": _fused(_adam, *_MOMENTS),
    "_fused_sgd": _fused(_sgd, "momentum_buffer_list"),
    "_fused_adagrad": _fused(_adagrad, "state_sums"),
}
