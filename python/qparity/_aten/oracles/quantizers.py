"""PyTorch's fake-quantize kernels. Within rounding of a tie either level is right."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from qparity._aten.oracles import causes
from qparity._aten.oracles.arrays import numbers, shaped, stored, values, wide
from qparity._aten.oracles.call import Call
from qparity._aten.oracles.formula import blocks, hold, least, part_of
from qparity._aten.oracles.judging import NOTHING_TO_SCALE, Oracle, all_of, judge
from qparity._aten.oracles.near import Arithmetic, Near
from qparity._trace import Examined

# They work in float32, even on float64.
_EPSILON = 2.0**-23
_SINGLE = Arithmetic(torch.float32)


@dataclasses.dataclass(frozen=True)
class Grid:
    # Both broadcast against the input.
    scale: Any
    zero: Any
    low: float
    high: float

    def levels(self, x: Any, rounding: Callable[[Any], Any] = np.rint) -> Any:
        """Before they are clipped."""
        whole = np.floor(self.zero)
        return rounding(x / self.scale + (self.zero - whole)) + whole

    def candidates(self, x: Any) -> tuple[Any, Any]:
        """The lowest and the highest level that a sound kernel may give."""
        steps = x / self.scale
        reach = 2 * _EPSILON * (np.where(np.isinf(steps), 0, np.abs(steps)) + np.abs(self.zero))
        # With a power of two nothing is rounded, so a tie is a true one and goes to the even level.
        # Kernels differ in whether they add the zero point first, which matters if that is odd.
        tie = (np.frexp(self.scale)[0] == 0.5) & (self.zero % 2 == 0) & (steps % 1 == 0.5)
        reach = np.where(tie, 0, reach)
        return np.rint(steps + self.zero - reach), np.rint(steps + self.zero + reach)

    def value(self, levels: Any) -> Any:
        return (np.clip(levels, self.low, self.high) - self.zero) * self.scale

    def holds(self, levels: Any) -> Any:
        return (levels >= self.low) & (levels <= self.high)

    def bound(self, value: Any) -> Any:
        return (
            2 * _EPSILON * (np.abs(value) + np.abs(self.zero * self.scale) * (self.zero % 1 != 0))
        )


def _per_channel(call: Call, axis: int | None) -> list[int]:
    rank = call["self"].dim()
    return [-1 if axis is not None and each == axis % rank else 1 for each in range(rank)]


def _grid(call: Call, scale: Any, zero: Any, axis: int | None) -> Grid:
    shape = _per_channel(call, axis)
    scale, zero = (wide(v) if isinstance(v, torch.Tensor) else np.float64(v) for v in (scale, zero))
    if axis is None:
        scale, zero = scale.ravel()[:1], zero.ravel()[:1]
    if "learnable" in call.name:
        zero = np.clip(np.rint(zero), call["quant_min"], call["quant_max"])
    scale = scale.astype(np.float32).astype(np.float64)
    return Grid(scale.reshape(shape), zero.reshape(shape), call["quant_min"], call["quant_max"])


def _judge_levels(grid: Grid, x: Any, output: Any, mask: Any) -> Examined:
    x = numbers(x).astype(np.float64)
    levels = grid.levels(x)
    value = grid.value(levels)
    examined = judge(output, value, grid.bound(value))
    if not examined.finding and (mask is None or np.array_equal(mask, grid.holds(levels))):
        return examined
    actual, expected, inside = numbers(output), value, grid.holds(levels)
    ties = np.zeros(x.shape, bool)
    for other in grid.candidates(x):
        closer = np.abs(actual - grid.value(other)) < np.abs(actual - expected)
        expected = np.where(closer, grid.value(other), expected)
        ties |= closer
        if mask is not None:
            ties |= (inside != mask) & (grid.holds(other) == mask)
            inside = np.where(grid.holds(other) == mask, mask, inside)
    # No level stands for NaN, and the kernels differ in what they give.
    bound = np.where(np.isnan(levels), np.inf, grid.bound(expected))
    parts = [judge(output, expected, bound)]
    if parts[0].finding:
        causes.explain(parts[0], output, bound, _hypotheses(grid, x, expected))
    if mask is not None and (masked := judge(mask, inside, np.isnan(levels))).finding:
        parts.append(masked)
    return dataclasses.replace(all_of(parts), near_ties=int(ties.sum()))


def _hypotheses(grid: Grid, x: Any, expected: Any) -> Iterator[causes.Hypothesis]:
    tied = (x / grid.scale) % 1 == 0.5
    for cause, words, rounding in causes.ROUNDINGS:
        value = grid.value(grid.levels(x, rounding))
        yield cause, words, np.where(tied, value, expected) if cause == "tie-rounding" else value
    levels = grid.levels(x)
    unclipped = np.where(grid.holds(levels), expected, (levels - grid.zero) * grid.scale)
    yield "clamp-missing", "does not clip", unclipped
    wrapped = np.where(levels >= 2.0**63, grid.value(-np.inf), expected)
    yield "infinity-not-clamped", "casts to an integer before it clips", wrapped
    yield "left-in-float", "does not round", x


def _hold_levels(call: Call, grid: Grid) -> Examined:
    x, output = stored(call["self"]), stored(call.result)
    mask = stored(call.results[1]) if len(call.results) > 1 else None
    if output.shape != x.shape:
        return judge(output, x)
    whole = Examined("formula", None, NOTHING_TO_SCALE)
    for block in blocks(x.shape, range(x.ndim)):
        scale, zero, *arrays = (part_of(a, block) for a in (grid.scale, grid.zero, x, output, mask))
        part = _judge_levels(dataclasses.replace(grid, scale=scale, zero=zero), *arrays)
        if part.finding:
            return _judge_levels(grid, x, output, mask)
        whole.smallest_error = least(whole.smallest_error, part.smallest_error)
        whole.near_ties += part.near_ties
    return whole


def _passed_through(call: Call) -> Examined:
    output, mask = call.results
    return all_of([judge(output, values(call["self"])), judge(mask, np.ones(mask.shape))])


def _fake_quantize(call: Call) -> Examined | None:
    if "fake_quant_enabled" in call.arguments and not values(call["fake_quant_enabled"]).any():
        return _passed_through(call)
    return _hold_levels(call, _grid(call, call["scale"], call["zero_point"], call.get("axis")))


def _learnable_backward(call: Call) -> Examined | None:
    if not call["self"].numel():
        return None
    axis, factor = call.get("axis"), call["grad_factor"]
    grid = _grid(call, call["scale"], call["zero_point"], axis)
    if axis is None:
        # Per tensor, the backward pass rounds the zero point in its own way.
        zero = np.trunc(np.clip(wide(call["zero_point"]).ravel()[:1] + 0.5, grid.low, grid.high))
        grid = dataclasses.replace(grid, zero=zero.reshape(grid.zero.shape))
    shape = _per_channel(call, axis)
    axes = tuple(each for each, size in enumerate(shape) if size == 1)

    def at(levels: Any, grad: Near, x: Near) -> list[Near]:
        inside = grid.holds(levels)
        steps = x.like(np.clip(levels, grid.low, grid.high) - grid.zero)
        to_scale = ((steps * grid.scale - x) / grid.scale).where(inside, steps) * grad * factor
        return [grad * inside, to_scale, (-grad * grid.scale * factor).where(~inside, 0)]

    def formula(grad: Near, x: Near) -> list[Near]:
        lower, upper = (at(levels, grad, x) for levels in grid.candidates(x.value))
        either = [a.widened(np.abs(a.value - b.value)) for a, b in zip(lower, upper, strict=True)]
        return [either[0], *(each.rounded_to(call.narrowest).sum(axes) for each in either[1:])]

    results = [stored(call.result), *(shaped(each, shape) for each in call.results[1:])]
    return hold(call, formula, [stored(call["grad"]), stored(call["self"])], results, [], _SINGLE)


def _observed_range(call: Call, rows: Any) -> Iterator[Examined]:
    def formula(old: Near, seen: Near) -> Near:
        return (old + (seen - old) * float(call["averaging_const"])).where(
            np.isfinite(old.value), seen
        )

    observing = values(call["observer_on"]).any()
    for name, pick in (("running_min", np.min), ("running_max", np.max)):
        old, new = values(call[name]).ravel(), stored(call.after[name]).ravel()
        if observing:
            # The first call sizes the buffers.
            old = old if old.size == new.size else np.full(new.shape, np.inf)
            yield hold(call, formula, [old, pick(rows, 1)], [new], [], _SINGLE)
        elif old.size == new.size:
            yield judge(new, old)


def _chosen_grid(call: Call) -> Iterator[Examined]:
    """FBGEMM's rule, from the range as the kernel stored it."""
    low, high = (wide(call.after[name]).ravel() for name in ("running_min", "running_max"))
    first, last = call["quant_min"], call["quant_max"]
    centred = (low < 0) & (high > 0) & call["symmetric_quant"]
    half = (last - first) // 2
    step = np.maximum(-low / (half + 1), high / half)
    low = np.where(centred, -step * (half + 1), np.minimum(low, 0))
    high = np.where(centred, step * half, np.maximum(high, 0))
    span = (high - low) / (last - first)
    scale = np.where(np.isinf(1 / span.astype(np.float32)), 0.1, span)
    zero = np.where(centred, (first + last) / 2, first - low / scale)
    reach = 0.5 + 8 * _EPSILON * (abs(first) + abs(last))
    unknown = np.where(np.isfinite(span), 0, np.inf)
    # CUDA's kernel has no least scale.
    floored = np.maximum(scale, 6.1e-5)
    slack = (floored - scale) * call.on_cuda
    yield judge(
        stored(call.after["scale"]).ravel(), floored, 8 * _EPSILON * floored + slack + unknown
    )
    chosen = wide(call.after["zero_point"]).ravel()
    checked = judge(chosen, np.clip(zero, first, last), reach + unknown)
    if checked.finding:
        yield checked


def _observe_and_quantize(call: Call) -> Examined | None:
    x = values(call["self"])
    axis = call["ch_axis"] if call["per_row_fake_quant"] else None
    if not x.size:
        return None
    rows = x.reshape(1, -1) if axis is None else np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1)
    if any(math.prod(each.shape) != len(rows) for each in call.after.values()):
        return None

    def parts() -> Iterator[Examined]:
        yield from _observed_range(call, rows)
        if not values(call["fake_quant_on"]).any():
            yield _passed_through(call)
            return
        yield from _chosen_grid(call)
        yield _hold_levels(call, _grid(call, call.after["scale"], call.after["zero_point"], axis))

    return all_of(parts())


ORACLES: dict[str, Oracle] = {
    "fake_quantize_per_tensor_affine": _fake_quantize,
    "fake_quantize_per_channel_affine": _fake_quantize,
    "fake_quantize_per_tensor_affine_cachemask": _fake_quantize,
    "fake_quantize_per_channel_affine_cachemask": _fake_quantize,
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": _fake_quantize,
    "_fake_quantize_learnable_per_tensor_affine": _fake_quantize,
    "_fake_quantize_learnable_per_channel_affine": _fake_quantize,
    "_fake_quantize_learnable_per_tensor_affine_backward": _learnable_backward,
    "_fake_quantize_learnable_per_channel_affine_backward": _learnable_backward,
    "_fused_moving_avg_obs_fq_helper": _observe_and_quantize,
}
