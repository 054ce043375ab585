"""How far a sound deployed model may be from a value, given equal values further up."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from qparity._arrays import FLOAT32_EPSILON, Array, largest
from qparity._deployed.graph import Kind, Op, Value, ancestors
from qparity._deployed.grids import along
from qparity._deployed.pool import finite, sample, usual_size

Bound: TypeAlias = "Array | float"
# How much larger than the worst case the trial errors are, for an op that has no rule.
_MARGIN = 8
_TRIALS = 2
# In levels. An integer kernel adds its zero points in float32 or in fixed point.
_REQUANTIZATION = 2.0**-14


def is_zero(bound: Bound | None) -> bool:
    return isinstance(bound, float) and bound == 0


def bound_of(value: Value) -> Bound:
    if value.bound is None:
        for op in ancestors([value], lambda each: each.bound is not None):
            settle(op)
    assert value.bound is not None
    return value.bound


def settle(op: Op) -> None:
    """Gives its results their bounds, from those of its operands."""
    errors = [0.0 if each.bound is None else each.bound for each in op.inputs]
    if op.can_apply():
        bounds = _RULES[op.kind](op, errors)
    else:
        bounds = [0.0 if all(map(is_zero, errors)) else math.inf]
    slack = max((each.slack for each in op.inputs), default=0.0)
    if op.product is not None and op.product.slack is not None:
        slack += float(op.product.slack.max())
    for index, value in enumerate(op.outputs):
        if value.bound is None:
            value.bound, value.slack = bounds[min(index, len(bounds) - 1)], slack


def _plus(bound: Bound, eps: float, size: Array) -> Bound:
    """bound + eps * |size|"""
    if not eps:
        return bound
    total = np.asarray(np.abs(size), np.result_type(size.dtype, np.float32))
    total *= eps
    if is_zero(bound):
        return total
    fits = np.broadcast_shapes(total.shape, np.shape(bound)) == total.shape
    return np.add(total, bound, out=total if fits else None)


def _times(bound: Bound, factor: Array) -> Bound:
    return bound if is_zero(bound) else bound * np.abs(factor).astype(np.float32, copy=False)


def _arrays(op: Op) -> list[Array]:
    return [each.array for each in op.inputs]


def _view(op: Op, errors: list[Bound]) -> list[Bound]:
    if np.ndim(errors[0]) == 0:
        return [errors[0]]
    return [*op.apply([np.broadcast_to(errors[0], op.inputs[0].shape)])]


def _copy(op: Op, errors: list[Bound]) -> list[Bound]:
    y = op.outputs[0]
    return [_plus(errors[0], y.eps / 2, y.array) if y.eps > op.inputs[0].eps > 0 else errors[0]]


def _sum(op: Op, errors: list[Bound]) -> list[Bound]:
    bound, eps = errors[0] + errors[1], op.outputs[0].eps
    for each in op.inputs:
        # An integer kernel adds levels, and takes the zero points off afterwards.
        if each.grid is not None and each.grid.static and each.grid.is_scaled:
            low, high = each.grid.ends()
            bound = bound + 4 * FLOAT32_EPSILON * largest(np.asarray(high - low))
        bound = _plus(bound, 2 * eps, each.array)
    return [bound]


def _multiply(op: Op, errors: list[Bound]) -> list[Bound]:
    (a, b), y = _arrays(op), op.outputs[0]
    bound = _times(errors[0], b)
    if not is_zero(errors[1]):
        bound = bound + errors[1] * (np.abs(a) + errors[0])
    return [_plus(bound, 2 * y.eps, y.array)]


def _divide(op: Op, errors: list[Bound]) -> list[Bound]:
    b, y = op.inputs[1].array, op.outputs[0]
    bound = errors[0] + _times(errors[1], y.array)
    return [_plus(_times(bound, 1 / np.maximum(np.abs(b) - errors[1], 0)), 2 * y.eps, y.array)]


def _error_of_the_scale(op: Op, errors: list[Bound]) -> float:
    """Relative, for a kernel whose scale is computed from the batch."""
    operands = zip(op.inputs[1:], errors[1:], strict=True)
    ratios = (e / np.abs(each.array) for each, e in operands if each.eps and not is_zero(e))
    return max((largest(np.asarray(each)) for each in ratios), default=0.0)


def _affine(op: Op, errors: list[Bound]) -> list[Bound]:
    assert op.affine is not None
    (gain, shift, terms), y = op.affine, op.outputs[0]
    bound = errors[0] if gain.size == 1 and abs(gain.item()) == 1 else _times(errors[0], gain)
    bound = _plus(bound, 4 * y.eps + _error_of_the_scale(op, errors), y.array)
    terms = np.abs(shift) if terms is None else terms
    return [bound + (4 * y.eps * terms).astype(np.float32) if terms.any() else bound]


def _quantize(op: Op, errors: list[Bound]) -> list[Bound]:
    """One level at a near-tie, and none elsewhere."""
    assert op.levels is not None
    levels, y = op.levels, op.outputs[0]
    scale = levels.scale.astype(np.float32)
    position, relative = levels.position(op.inputs[0].array), _error_of_the_scale(op, errors)
    # 2 levels in 2**23 are for the division, which the other side may do as a product.
    span = max(abs(levels.lowest), abs(levels.highest), levels.highest - levels.lowest)
    margin = 0.5 + _REQUANTIZATION + span * (FLOAT32_EPSILON + relative)
    flips = np.asarray(np.rint(position))
    np.abs(np.subtract(flips, position, out=flips), out=flips)
    flips += margin
    if not is_zero(errors[0]):
        flips += np.divide(errors[0], scale, out=position)
    np.floor(flips, out=flips)
    if levels.raw:
        return [flips]
    flips *= scale
    flips += scale * np.float32(span * (2 * FLOAT32_EPSILON + relative))
    return [_plus(flips, y.eps, y.array) if y.eps > FLOAT32_EPSILON else flips]


def _rounding_of_sums(terms: int, eps: float) -> float:
    """Relative to the sum of the terms' magnitudes. A half type sums in float32, but the other
    side may have rounded each term in another way."""
    wide = min(eps, FLOAT32_EPSILON)
    return (8 + math.sqrt(terms) / 4) * wide + (eps > wide) * 2 * eps / math.sqrt(max(terms, 1))


def _average(op: Op, errors: list[Bound]) -> list[Bound]:
    (x, *rest), y = _arrays(op), op.outputs[0]
    if not y.eps:
        return _move(op, errors)
    rounding = _rounding_of_sums(x.size // max(y.size, 1), y.eps)
    bound = op.apply([np.asarray(_plus(errors[0], rounding, x)), *rest])[0]
    return [_plus(np.abs(bound), y.eps, y.array)]


def _product(op: Op, errors: list[Bound]) -> list[Bound]:
    assert op.product is not None
    (x, weight, *bias), y = _arrays(op), op.outputs[0]
    if not y.eps and all(map(is_zero, errors)):
        return [0.0]
    terms = weight.size // max(y.shape[op.product.axis], 1) if weight.ndim > 1 else weight.size
    terms = terms if op.weight else x.shape[-1]
    rounding = _rounding_of_sums(terms, y.eps) + 2 * op.product.loss
    size = np.abs(weight, dtype=np.result_type(weight.dtype, np.float32))
    shifts = [np.asarray(_plus(e, 4 * y.eps, b)) for b, e in zip(bias, errors[2:], strict=True)]
    given = np.broadcast_to(_plus(errors[0], rounding, x), x.shape)
    bound = op.apply([given, size, *shifts])[0]
    if not is_zero(errors[1]):
        other = np.broadcast_to(errors[1], weight.shape).astype(size.dtype)
        bound += op.apply([np.abs(x) + given, other, *(0 * each for each in shifts)])[0]
    if op.product.slack is not None:
        bound += along(op.product.slack, op.product.axis, len(y.shape)).astype(bound.dtype)
    return [_plus(bound, y.eps, y.array) if y.eps > FLOAT32_EPSILON else bound]


def _shifted(x: Array, error: Bound, sign: int) -> Array:
    if x.dtype == np.bool_:
        return np.asarray(x ^ (np.asarray(error) > 0))
    if x.dtype.kind != "f":
        limits = np.iinfo(x.dtype)
        return np.asarray((x + sign * np.ceil(error)).clip(limits.min, limits.max), x.dtype)
    return np.asarray(x + error if sign > 0 else x - error, x.dtype)


def _distance(a: Array, b: Array) -> Array:
    gap = np.abs(np.subtract(a, b, dtype=np.result_type(a.dtype, b.dtype, np.float32)))
    # Equal infinities are no distance apart.
    return np.asarray(np.fmax(gap, 0))


def _swing(op: Op, errors: list[Bound], moved: list[int]) -> list[Bound]:
    """How far the results move when these operands go to either end of their bounds."""
    bounds: list[Bound] = [0.0] * len(op.outputs)
    for sign in (1, -1) if moved else ():
        arrays = _arrays(op)
        for index in moved:
            arrays[index] = _shifted(arrays[index], errors[index], sign)
        for at, (new, y) in enumerate(zip(op.apply(arrays), op.outputs, strict=False)):
            bounds[at] = np.maximum(bounds[at], _distance(new, y.array))
    return bounds


def _uncertain(errors: list[Bound]) -> list[int]:
    return [index for index, each in enumerate(errors) if not is_zero(each) and np.any(each)]


def _has_uncertain_indices(op: Op, errors: list[Bound]) -> bool:
    return any(index and not op.inputs[index].eps for index in _uncertain(errors))


def _move(op: Op, errors: list[Bound]) -> list[Bound]:
    if _has_uncertain_indices(op, errors):
        return [math.inf]
    bounds = _swing(op, errors, _uncertain(errors))
    if len(bounds) > 1 and not op.outputs[1].eps and not is_zero(bounds[0]):
        # A shift of all operands at once does not show which maximum is in doubt.
        bounds[1] = _measured(op, errors)[1]
    return bounds


def _select(op: Op, errors: list[Bound]) -> list[Bound]:
    return [sum((_swing(op, errors, [index])[0] for index in _uncertain(errors)), start=0.0)]


def _pointwise(op: Op, errors: list[Bound]) -> list[Bound]:
    y = op.outputs[0]
    # A fast sigmoid or erf is right to some roundings of 1, and not of its own small result.
    floor = 4 * min(y.eps, FLOAT32_EPSILON) * min(largest(y.array), 1.0) if y.eps else 0.0
    return [_plus(_select(op, errors)[0] + floor, 4 * y.eps, y.array)]


def _cancellation(op: Op, y: Value) -> Bound:
    """In roundings. A norm may take its variance as mean(x * x) - mean(x) ** 2, and on levels that
    count from the lowest."""
    x = op.inputs[0]
    if "norm" not in op.name.lower() or x.shape != y.shape or len(x.shape) < 2:
        return 0.0
    rows = x.array.reshape(*x.shape[:2], -1) if "layer" not in op.name.lower() else x.array
    lowest = float(x.grid.ends()[0].min()) if x.grid is not None and x.grid.static else 0.0
    centre = np.abs(rows.mean(-1)) + (abs(lowest) if math.isfinite(lowest) else 0.0)
    ratio = 2 * centre**2 / (rows.var(-1) + 1e-5)
    return np.asarray(ratio.reshape(ratio.shape + (1,) * (len(y.shape) - ratio.ndim)), np.float32)


def _measured(op: Op, errors: list[Bound]) -> list[Bound]:
    """By the op's relative answer to random errors, at its largest along the last axis."""
    if _has_uncertain_indices(op, errors):
        return [math.inf] * len(op.outputs)
    generator = np.random.default_rng(0)
    bounds: list[Bound] = [0.0] * len(op.outputs)
    exact = not any(each.eps for each in op.outputs) or op.kind == Kind.MOVE
    for _ in range(_TRIALS):
        arrays = _arrays(op)
        for index, (each, error) in enumerate(zip(op.inputs, errors, strict=True)):
            if each.eps and not each.constant:
                size = _plus(error, 0 if exact else 2 * min(each.eps, FLOAT32_EPSILON), each.array)
                signs = 2 * generator.integers(0, 2, each.shape, np.int8) - 1
                arrays[index] = np.asarray(each.array + _MARGIN * size * signs, each.array.dtype)
        for at, (new, y) in enumerate(zip(op.apply(arrays), op.outputs, strict=False)):
            gap = _distance(new, y.array)
            if y.eps and y.shape and y.size:
                size = np.abs(finite(y.array))
                size += np.minimum(size.mean(-1, keepdims=True), usual_size(sample(size, y.shape)))
                ratios = np.nan_to_num(gap / size, nan=0.0, posinf=0.0)
                ratio = np.maximum(ratios.max(-1, keepdims=True), ratios.mean())
                ratio += np.maximum(
                    (16 + _cancellation(op, y)) * min(y.eps, FLOAT32_EPSILON), y.eps
                )
                gap = np.maximum(gap, 2 * ratio * size)
            bounds[at] = np.maximum(bounds[at], gap if y.eps else np.where(gap > 0, np.inf, 0))
    return bounds


_RULES: dict[Kind, Callable[[Op, list[Bound]], list[Bound]]] = {
    Kind.VIEW: _view,
    Kind.COPY: _copy,
    Kind.CLAMP: _copy,
    Kind.MOVE: _move,
    Kind.AVERAGE: _average,
    Kind.PRODUCT: _product,
    Kind.ADD: _sum,
    Kind.SUB: _sum,
    Kind.MUL: _multiply,
    Kind.DIV: _divide,
    Kind.AFFINE: _affine,
    Kind.ROUND: _select,
    Kind.FLOOR: _select,
    Kind.QUANTIZE: _quantize,
    Kind.SELECT: _select,
    Kind.POINTWISE: _pointwise,
    Kind.OTHER: _measured,
}
