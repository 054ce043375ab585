"""The last oracle: the op itself in float64."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from qparity._aten import cuda, widen
from qparity._aten.oracles import causes
from qparity._aten.oracles.arrays import as_tensor, rounded, stored, values
from qparity._aten.oracles.call import Call, leaves, map_tensors, signature
from qparity._aten.oracles.formula import accumulator
from qparity._aten.oracles.inner_rounding import ROUNDED_FACTORS, inner_type
from qparity._aten.oracles.judging import all_of, any_of, forgiving, judge
from qparity._aten.oracles.precision import loss_inside
from qparity._aten.widen import wide_type
from qparity._trace import Examined

_AS_A_WHOLE, _AT_RANDOM = 4, 4
# In epsilons of the accumulator: the sensitivity's factor, and the share of each value and of the
# largest one that is allowed besides.
_SENSITIVITY, _OWN, _LARGEST = 16, 8, 8


def outputs(call: Call) -> list[Any]:
    """What the call returned, and then the operands that it wrote without returning them."""
    written = leaves(list(call.after.values()))
    return call.results + [w for w in written if not any(w is each for each in call.results)]


def evaluate(
    call: Call, change: Callable[[Any], Any] | None = None, **replaced: Any
) -> list[Any] | None:
    """The op's `outputs` from float64 copies of its operands, each put through `change` if it is
    not an integer. None if the op cannot be run so."""

    def copy(tensor: Any) -> Any:
        tensor = tensor.to(wide_type(tensor.dtype), copy=True)
        return change(tensor) if change and tensor.dtype.to_real().is_floating_point else tensor

    known = signature(call.op)
    arguments = {}
    for name, value in call.arguments.items():
        value = replaced[name] if name in replaced else map_tensors(copy, value)
        arguments[name] = wide_type(value) if isinstance(value, torch.dtype) else value
    if len(known.outs) not in (0, len(call.results)):
        return None
    for name, out in zip(known.outs, call.results, strict=False):
        if out is None:
            return None
        arguments[name] = torch.empty_like(out, dtype=wide_type(out.dtype))
    after = {name: arguments[name] for name in known.written}
    positional = [arguments.pop(name) for name in known.positional]
    try:
        cuda.refuse_like_a_cpu(call.op, positional, arguments)
        returned = widen.call(call.op, positional, arguments)
    except (RuntimeError, TypeError, ValueError, IndexError):
        # There is no float64 kernel, or a changed operand has left the op's domain.
        return None
    return outputs(Call(call.op, call.name, {}, leaves(returned), after))


def _pairs(call: Call, expected: list[Any]) -> list[int]:
    return [
        index
        for index, pair in enumerate(zip(outputs(call), expected, strict=False))
        if all(isinstance(each, torch.Tensor) for each in pair)
    ]


def wrong_shape(call: Call) -> Examined | None:
    """A finding, if the op itself gives a result of another shape."""
    expected, actual = evaluate(call) or [], outputs(call)
    for index in _pairs(call, expected):
        if actual[index].shape != expected[index].shape:
            return judge(actual[index], values(expected[index]), 0.0, "float64")
    return None


def exactly(call: Call) -> Examined | None:
    """For ops that only move or select values, and for integers."""
    expected = evaluate(call)
    if expected is None:
        return None
    actual = outputs(call)
    return all_of(judge_moved(actual[i], values(expected[i])) for i in _pairs(call, expected))


def judge_moved(result: Any, value: Any) -> Examined:
    examined = judge(result, value, 0.0, "exact")
    if examined.finding and result.dtype.to_real().is_floating_point:
        # A float64 or an integer reaches a narrower type by way of float32.
        return any_of([examined, judge(result, rounded(value, torch.float32), 0.0, "exact")])
    return examined


def _shaken(call: Call, size: float, index: int) -> list[Any] | None:
    """Every operand is moved by up to `size` of itself: first each as a whole, up or down by the
    bits of `index`, and then each element at random."""
    random, turn = np.random.default_rng(index), itertools.count()

    def factors(shape: Any) -> Any:
        if index >= _AS_A_WHOLE:
            return 1 + size * random.uniform(-1, 1, shape)
        return 1 - size if index >> next(turn) % 2 & 1 else 1 + size

    def change(tensor: Any) -> Any:
        return tensor.mul_(as_tensor(factors(tuple(tensor.shape)), tensor))

    scalars: dict[str, Any] = {}
    if torch.Tag.pointwise in call.op.tags:
        floats = {name: value for name, value in call.arguments.items() if type(value) is float}
        scalars = {name: value * float(factors(())) for name, value in floats.items()}
        for name, value in call.arguments.items():
            # Integers become floating-point numbers on the way in.
            whole = isinstance(value, torch.Tensor) and not value.dtype.to_real().is_floating_point
            if whole and len(call.operands) == 1:
                scalars[name] = change(value.double())
    if "grid" in call.arguments:
        # A coordinate is rounded after 1 has been added to it.
        scalars["grid"] = change(call["grid"].double() + 2) - 2
    return evaluate(call, change, **scalars)


def _rounded_scalars(call: Call) -> dict[str, float]:
    floats = {name: value for name, value in call.arguments.items() if type(value) is float}
    narrow = {name: float(rounded(value, call.narrowest)) for name, value in floats.items()}
    return {name: value for name, value in narrow.items() if value != floats[name]}


def by_sensitivity(call: Call, only: tuple[int, ...] | None = None) -> Examined | None:
    """A sound kernel gives nearly the right result for nearly the right operands."""
    if call.narrowest.itemsize < 2:
        return None
    first = _by_sensitivity(call, only)
    if first and first.finding and call.in_half and (scalars := _rounded_scalars(call)):
        other = Call(call.op, call.name, call.arguments | scalars, call.results, call.after)
        return any_of([_by_sensitivity(other, only) or first, first])
    return first


def _unit(call: Call) -> float:
    if inner := inner_type(call, known=False):
        # Rounding to a half type costs half an epsilon, and a kernel does it a few times at most.
        return float(torch.finfo(inner).eps / 4)
    return max(float(torch.finfo(accumulator(call.narrowest)).eps), loss_inside(call) / 4)


def _by_sensitivity(call: Call, only: tuple[int, ...] | None) -> Examined | None:
    expected = evaluate(call)
    if expected is None:
        return None
    unit = _unit(call)
    size = 4 * unit
    shaken = [_shaken(call, size, index) for index in range(_AS_A_WHOLE + _AT_RANDOM)]
    runs = [each for each in shaken if each is not None]
    actual = outputs(call)
    indices = [index for index in _pairs(call, expected) if only is None or index in only]
    if len(runs) < _AT_RANDOM or not indices:
        return None
    if any(run[i].shape != actual[i].shape for run in (expected, *runs) for i in indices):
        # The shapes of other ops may depend on the type, or on a near-tie.
        return wrong_shape(call) if torch.Tag.pointwise in call.op.tags else None
    parts = []
    for index in indices:
        value = values(expected[index])
        others = np.stack([values(run[index]) for run in runs])
        if value.dtype.kind != "f":
            bound = np.where((others != value).any(0), np.inf, 0)
        else:
            same = (others == value) | (np.isnan(others) & np.isnan(value))
            moved = np.where(same, 0, np.abs(others - value)).max(0)
            given = values(actual[index])
            bound = _bound(call, given, value, moved * (_SENSITIVITY * unit / size), unit)
            bound = forgiving(given, value, bound)
        parts.append(causes.judge_with_gain(call, stored(actual[index]), value, bound, "float64"))
    return all_of(parts)


def _bound(call: Call, actual: Any, value: Any, sensitivity: Any, unit: float) -> Any:
    size = np.where(np.isfinite(value), np.abs(value), 0)
    single = torch.finfo(accumulator(call.narrowest))
    # An op that gives few values from many may sum them one by one.
    terms = max((each.numel() for each in call.operands), default=0) / max(value.size, 1)
    inner = inner_type(call, known=False)
    bound = sensitivity + size * (_OWN * unit + terms * single.eps / 4) + single.tiny
    if inner:
        bound = bound + size.max(initial=0) * max(terms - 1, 0) * unit
    elif call.in_half and call.name in ROUNDED_FACTORS:
        half = torch.finfo(call.narrowest)
        bound = bound + (size + half.tiny) * (ROUNDED_FACTORS[call.name] * half.eps / 2)
    # Its formula may cancel where the function itself is harmless.
    bound = bound + _LARGEST * unit * size.max(initial=0)
    largest = max((_largest(each) for each in call.operands), default=0)
    if "upsample" in call.name or "grid_sampler" in call.name:
        # The weights are differences of coordinates, which are rounded.
        extent = max(max(each.shape[2:], default=1) for each in call.tensors)
        bound = bound + 2 * extent * single.eps * largest * max(terms, 1)
    if max(largest, size.max(initial=0)) > math.sqrt(
        torch.finfo(
            call.narrowest if inner or call.name in ROUNDED_FACTORS else accumulator(call.narrowest)
        ).max
    ):
        # A square or the like on the way overflows, which ends in an infinity, NaN or 0.
        return np.where(np.isfinite(actual) & (actual != 0), bound, np.inf)
    return bound


def _largest(tensor: Any) -> float:
    size = np.abs(values(tensor).astype(np.float64))
    return float(size.max(initial=0, where=np.isfinite(size)))
