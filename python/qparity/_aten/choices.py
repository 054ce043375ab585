"""Has ops that choose do so alike on both sides of a float64 replay.

Quantized data is full of exact ties, which two orders of arithmetic miss by 1e-16 in different
directions. So an operand that close to a tie is put on it first, and the op's own rule decides.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from qparity._arrays import TILT
from qparity._aten.levels import fake_quantize, observe_and_quantize, on_grid
from qparity._aten.ops import facts_of
from qparity._aten.tensors import is_dense, is_float, largest

ROUNDINGS = ("round", "floor", "ceil", "trunc")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# Ops that compare `self` with these arguments or numbers.
_EDGES: dict[str, tuple[str | float, ...]] = {
    **dict.fromkeys(_COMPARISONS, ("other",)),
    **dict.fromkeys(("sign", "sgn", "leaky_relu_backward", "_prelu_kernel_backward"), (0,)),
    **dict.fromkeys(("hardswish_backward", "hardsigmoid_backward"), (-3, 3)),
    "threshold_backward": ("threshold",),
    "hardtanh_backward": ("min_val", "max_val"),
}
_POOLED_AXES = {
    "max_pool2d_with_indices": 2,
    "max_pool3d_with_indices": 3,
    "adaptive_max_pool2d": 2,
    "adaptive_max_pool3d": 3,
}
_SELECTIONS = ("max", "min", "argmax", "argmin", "topk", "sort")
_OBSERVED = ("running_min", "running_max", "scale", "zero_point")
_FAKE_QUANTIZERS = (
    "fake_quantize_per_tensor_affine_cachemask",
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
    "fake_quantize_per_channel_affine_cachemask",
)


def has_limits(name: str) -> bool:
    short = name.removeprefix("aten.").removesuffix("_")
    return short in _EDGES or short.startswith(("clamp", "hardtanh", "threshold"))


def _on_edge(x: Any, edge: Any) -> Any:
    edge = edge.to(x.dtype) if torch.is_tensor(edge) else edge
    if torch.broadcast_shapes(x.shape, getattr(edge, "shape", ())) != x.shape:
        x = x + torch.zeros_like(edge)
    near = (x - edge).abs_() < 2.0**-40 * abs(edge) + 2.0**-44 * largest(x)
    return torch.where(near, edge, x)


def _tilted(x: Any, axes: list[int], sign: int) -> Any:
    """The first of equal values wins."""
    shape = [x.shape[axis] if axis in axes else 1 for axis in range(x.ndim)]
    top = sign * TILT * largest(x)
    ramp = torch.linspace(0, top, math.prod(shape), dtype=torch.float64, device=x.device)
    return x - ramp.view(shape)


def _select(name: str, named: dict[str, Any], again: Any) -> Any:
    x = named["self"]
    if name in _POOLED_AXES:
        first = x.ndim - _POOLED_AXES[name]
        indices = again(_tilted(x, list(range(first, x.ndim)), 1))[1]
        return x.flatten(first).gather(-1, indices.flatten(first)).view_as(indices), indices
    axis = named["dim"]
    ascending = "min" in name or not named.get("largest", named.get("descending", True))
    axes = list(range(x.ndim)) if axis is None else [axis % x.ndim]
    chosen = again(_tilted(x, axes, -1 if ascending else 1))
    if name.startswith("arg"):
        return chosen
    indices = chosen[1] if chosen[1].ndim == x.ndim else chosen[1].unsqueeze(axis)
    return x.gather(axis, indices).view_as(chosen[1]), chosen[1]


def steadily(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Makes a call whose operands are float64 already."""
    facts = facts_of(op)
    name, named = facts.short.removesuffix("_"), facts.named(args, kwargs)
    if name == "copy" and not is_float(args[0].dtype) and args[0].dtype != torch.bool:
        return op(args[0], on_grid(args[1]) if args[1].is_floating_point() else args[1])
    x: Any = named.get("self")
    if not torch.is_tensor(x) or not is_dense(x) or not x.is_floating_point() or not x.numel():
        return op(*args, **kwargs)

    def again(operand: Any) -> Any:
        if "self" in facts.writes:
            operand = x.copy_(operand)
        at = facts.arguments.index("self")
        return op(*args[:at], operand, *args[at + 1 :], **kwargs)

    to_integers = name == "_to_copy" and named["dtype"] not in (None, torch.bool)
    if name in (*ROUNDINGS, "frac") or (to_integers and not is_float(named["dtype"])):
        return again(on_grid(x))
    if name in _EDGES:
        moved = x
        for edge in _EDGES[name]:
            moved = _on_edge(moved, named[edge] if isinstance(edge, str) else edge)
        return again(moved)
    if name == "_fused_moving_avg_obs_fq_helper":
        return observe_and_quantize(op, x, named)
    if name == "_fused_moving_avg_obs_fq_helper_functional":
        state = {key: named[key].clone() for key in _OBSERVED}
        in_place = torch.ops.aten._fused_moving_avg_obs_fq_helper.default
        return *observe_and_quantize(in_place, x, named | state), *state.values()
    if not facts.writes:
        if name in _FAKE_QUANTIZERS:
            return fake_quantize(x, named)
        if name == "floor_divide" or (name == "div" and named.get("rounding_mode")):
            return getattr(on_grid(x / args[1]), named.get("rounding_mode", "floor"))()
        if name in _POOLED_AXES or (name in _SELECTIONS and "dim" in named and x.ndim):
            return _select(name, named, again)
    return op(*args, **kwargs)
