"""Formulas for ops that treat each element alone. Their parameters are those of the schema."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from qparity._aten.oracles import causes
from qparity._aten.oracles.arrays import rounded, stored, wide
from qparity._aten.oracles.call import Call
from qparity._aten.oracles.formula import Formula, Reading, accumulator, hold
from qparity._aten.oracles.inner_rounding import inner_type
from qparity._aten.oracles.judging import Oracle
from qparity._aten.oracles.near import Arithmetic, Near
from qparity._trace import Examined

_ROOT_HALF = math.sqrt(0.5)
_ROOT_TWO_OVER_PI = math.sqrt(2 / math.pi)
_GELU_CUBE = 0.044715


def lerp(start: Near, end: Near, weight: Near) -> Near:
    step = end - start
    # From the nearer end, so that both ends are exact.
    near_start = np.abs(weight.value) < 0.5
    if np.all(near_start):
        return start + weight * step
    return (start + weight * step).where(near_start, end - step * (1 - weight))


_POWERS: dict[float, Callable[[Near], Near]] = {
    2: Near.square,
    3: lambda x: x.square().stored() * x,
    -2: lambda x: 1 / x.square().stored(),
    0.5: Near.sqrt,
    -0.5: lambda x: 1 / x.sqrt().stored(),
}


def _pow(base: Near, exponent: Near) -> Near:
    if exponent.value.ndim == 0 and float(exponent.value) in _POWERS:
        return _POWERS[float(exponent.value)](base)
    return base.apply(lambda x: np.power(x, exponent.value))


def _erf(x: Near) -> Near:
    # The vector code's is a polynomial whose error is absolute.
    return x.erf().widened(4 * torch.finfo(x.arithmetic.dtype).eps)


def _gelu_tanh(x: Near) -> Near:
    return (_ROOT_TWO_OVER_PI * (x + _GELU_CUBE * (x.square() * x))).tanh()


def _gelu(x: Near, approximate: str) -> Near:
    return x * (1 + (_gelu_tanh(x) if approximate == "tanh" else _erf(x * _ROOT_HALF))) * 0.5


def _gelu_backward(grad: Near, x: Near, approximate: str) -> Near:
    if approximate != "tanh":
        below = 0.5 * (1 + _erf(x * _ROOT_HALF))
        return grad * (below + x * (x * x * -0.5).exp() * (_ROOT_TWO_OVER_PI / 2))
    tanh = _gelu_tanh(x)
    slope = _ROOT_TWO_OVER_PI * (1 + 3 * _GELU_CUBE * x.square())
    return grad * (0.5 * (1 + tanh) + 0.5 * x * (1 - tanh * tanh) * slope)


def _silu_backward(grad: Near, x: Near) -> Near:
    sigmoid = x.sigmoid()
    return grad * sigmoid * (1 + x * (1 - sigmoid))


def _masked(grad: Near, x: Near, stopped: Any) -> Near:
    # At a NaN, the vector loop and its tail decide differently.
    return grad.where(~stopped, 0).widened(np.where(np.isnan(x.value), np.inf, 0))


def _hardtanh_backward(grad: Near, x: Near, low: Near, high: Near) -> Near:
    return _masked(grad, x, (x.value <= low.value) | (x.value >= high.value))


def _shrink_backward(grad: Near, x: Near, limit: Near) -> Near:
    return _masked(grad, x, np.abs(x.value) <= limit.value)


def _function(function: Callable[[Any], Any]) -> Formula:
    return lambda x: x.apply(function)


ARITHMETIC: dict[str, Formula] = {
    "add": lambda a, b, alpha: a + (alpha * b).stored(),
    "sub": lambda a, b, alpha: a - (alpha * b).stored(),
    "rsub": lambda a, b, alpha: b - (alpha * a).stored(),
    "mul": lambda a, b: a * b,
    "div": lambda a, b, rounding_mode=None: a / b,
    "reciprocal": lambda x: 1 / x,
    "addcmul": lambda x, a, b, value: x + value * a * b,
    "addcdiv": lambda x, a, b, value: x + value * a / b,
    "lerp": lerp,
    "pow": _pow,
    "sqrt": Near.sqrt,
    "rsqrt": _POWERS[-0.5],
    "exp": Near.exp,
    "log": Near.log,
    "tanh": Near.tanh,
    "sigmoid": Near.sigmoid,
    "silu": lambda x: x * x.sigmoid(),
    "erf": _erf,
    "gelu": _gelu,
    "leaky_relu": lambda x, slope: x.where(x.value > 0, x * slope),
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "sigmoid_backward": lambda grad, y: (grad * (1 - y).stored()).stored() * y,
    "hardtanh_backward": _hardtanh_backward,
    "hardshrink_backward": _shrink_backward,
    "softshrink_backward": _shrink_backward,
    "silu_backward": _silu_backward,
    "gelu_backward": _gelu_backward,
    "leaky_relu_backward": lambda grad, x, slope, _: grad.where(x.value > 0, grad * slope),
    "fake_quantize_per_tensor_affine_cachemask_backward": lambda grad, mask: grad * mask,
    "fake_quantize_per_channel_affine_cachemask_backward": lambda grad, mask: grad * mask,
    "native_dropout_backward": lambda grad, mask, scale: grad * mask * scale,
    **{name: _function(getattr(np, name)) for name in "sin cos log2 log10 log1p expm1".split()},
}


def _clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


# These take and give plain arrays.
SELECTIONS: dict[str, Callable[..., Any]] = {
    "neg": np.negative,
    "abs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.rint,
    "relu": lambda x: np.maximum(x, 0),
    "maximum": np.maximum,
    "minimum": np.minimum,
    "clamp": _clamp,
    "clamp_min": np.maximum,
    "clamp_max": np.minimum,
    "hardtanh": _clamp,
    "where": lambda condition, a, b: np.where(condition != 0, a, b),
    "masked_fill": lambda x, mask, value: np.where(mask != 0, value, x),
    "threshold": lambda x, threshold, value: np.where(x <= threshold, value, x),
    "threshold_backward": lambda grad, x, threshold: np.where(x <= threshold, 0, grad),
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _on_arrays(function: Callable[..., Any]) -> Formula:
    return lambda *operands: function(*(each and each.value for each in operands))


def _common_type(tensors: Sequence[Any], result: Any) -> Any:
    """The type that the op computes in. Tensors without dimensions yield to those with some."""
    floats = [each for each in tensors if each.is_floating_point()]
    deciding = [each.dtype for each in [each for each in floats if each.dim()] or floats]
    return functools.reduce(torch.promote_types, deciding) if deciding else result.dtype


def _readings(operands: Sequence[Any], common: Any) -> list[Reading]:
    """A kernel rounds a number, or a tensor of a wider type, to the type that it accumulates in or
    to that of its tensors, and does not treat all of them alike."""
    choices: list[list[Any]] = []
    for operand in operands:
        types = [accumulator(common), common, torch.float64]
        if isinstance(operand, (int, float)):
            distinct = {float(rounded(float(operand), each)): each for each in reversed(types)}
            choices.append([each for each in dict.fromkeys(types) if each in distinct.values()])
        elif isinstance(operand, torch.Tensor) and operand.dtype not in (common, torch.bool):
            choices.append(list(dict.fromkeys(types[:2])))
        else:
            choices.append([None])
    return list(itertools.product(*choices))


def hold_pointwise(call: Call, formula: Formula, operands: list[Any]) -> Examined | None:
    result = call.result
    common = _common_type([each for each in operands if isinstance(each, torch.Tensor)], result)
    if not common.is_floating_point or any(isinstance(each, complex) for each in operands):
        return None
    if result.is_floating_point() and torch.promote_types(result.dtype, common) != common:
        # An out= tensor of another type: the result is rounded twice.
        return None
    arrays = [stored(each) if isinstance(each, torch.Tensor) else each for each in operands]
    actual = stored(result)
    axes = sorted(range(actual.ndim), key=lambda axis: -actual.strides[axis])
    arithmetic = Arithmetic(accumulator(common), inner_type(call))
    return hold(call, formula, arrays, [actual], axes, arithmetic, _readings(operands, common))


def _whole_quotient(call: Call) -> Examined | None:
    if not call.result.is_floating_point():
        return None
    whole = np.trunc if call.get("rounding_mode") == "trunc" else np.floor

    def formula(a: Near, b: Near) -> Near:
        # The kernel works in the tensors' own type, and may subtract the remainder first.
        quotient = a.value / b.value
        reach = np.abs(quotient) * (2 * torch.finfo(call.narrowest).eps)
        error = whole(quotient + reach) - whole(quotient - reach)
        size = np.abs(quotient)
        limits = torch.finfo(call.narrowest)
        sure = (size < limits.max / 2) & np.isfinite(b.value) & (np.abs(a.value) < limits.max / 2)
        error = np.where(size < limits.tiny, a.value != 0, error)
        return Near(whole(quotient), np.where(sure, error, np.inf), a.arithmetic)

    return hold_pointwise(call, formula, [call["self"], call["other"]])


def _arithmetic(call: Call) -> Examined | None:
    if call.get("rounding_mode"):
        return _whole_quotient(call)
    if not call.result.is_floating_point():
        return None
    formula = ARITHMETIC[call.name]
    if call.name in ("add", "sub", "mul") and call.in_half and call.get("alpha", 1) == 1:
        if all(getattr(call[name], "dtype", None) == call.narrowest for name in ("self", "other")):
            formula = functools.partial(_exact_in_float32, formula)
    return hold_pointwise(call, formula, list(call.arguments.values()))


def _exact_in_float32(formula: Formula, *operands: Near) -> Near:
    """One operation on two half numbers is mostly exact, and often lands on a tie."""
    near: Near = formula(*operands)
    fits = near.value == near.value.astype(np.float32)
    fits &= np.abs(near.value) > 2.0**-100
    return Near(near.value, np.where(fits, 0, near.bound), near.arithmetic)


def _selection(call: Call) -> Examined | None:
    if "decimals" in call.arguments:
        return None
    formula = _on_arrays(SELECTIONS[call.name])
    examined = hold_pointwise(call, formula, list(call.arguments.values()))
    if examined:
        examined.oracle = "exact"
    if examined and examined.finding and call.name == "round":
        x = wide(call["self"])
        others = ((cause, words, rounding(x)) for cause, words, rounding in causes.ROUNDINGS)
        causes.explain(examined, call.result, 0.0, others)
    return examined


def _nan_to_num(call: Call) -> Examined | None:
    if not call["self"].is_floating_point():
        return None
    largest = torch.finfo(call["self"].dtype).max
    numbers = [call.get("nan", 0.0), call.get("posinf", largest), call.get("neginf", -largest)]

    def select(x: Any, nan: Any, high: Any, low: Any) -> Any:
        return np.where(np.isnan(x), nan, np.where(np.isinf(x), np.where(x > 0, high, low), x))

    return hold_pointwise(call, _on_arrays(select), [call["self"], *numbers])


def dropout_given_its_mask(call: Call) -> Examined | None:
    if call["train"] is False or call["p"] >= 1:
        return None
    operands = [call["input"], call.results[1], 1 / (1 - call["p"])]
    return hold_pointwise(call, ARITHMETIC["native_dropout_backward"], operands)


ORACLES: dict[str, Oracle] = {
    **dict.fromkeys(ARITHMETIC, _arithmetic),
    **dict.fromkeys(SELECTIONS, _selection),
    "floor_divide": _whole_quotient,
    "nan_to_num": _nan_to_num,
}
