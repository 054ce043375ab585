"""PyTorch's fake quantizers in float64, for a replay. Their kernels round to float32 inside."""

from __future__ import annotations

import math
from typing import Any

import torch

from qparity._aten.ops import facts_of

# Absolute, so that adding a half or a zero point before rounding changes nothing.
_GRID = 2.0**30


def on_grid(x: Any) -> Any:
    """Puts a value that misses a tie by 1e-16 on it."""
    return torch.where(x.abs() < 2.0**20, (x * _GRID).round_() / _GRID, x)


def fake_quantize(x: Any, named: dict[str, Any]) -> tuple[Any, Any]:
    scale, zero = named["scale"], named["zero_point"]
    if not named.get("fake_quant_enabled", 1):
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if torch.is_tensor(scale):
        shape = [-1 if axis == named.get("axis", -1) else 1 for axis in range(x.ndim)]
        scale, zero = scale.view(shape), zero.view(shape)
    if torch.is_tensor(zero) and zero.is_floating_point():
        level = on_grid(x / scale + zero).round_()
    else:
        level = on_grid(x / scale).round_() + zero
    clamped = level.clamp(named["quant_min"], named["quant_max"])
    return (clamped - zero) * scale, clamped == level


def _observe(x: Any, named: dict[str, Any], axis: int | None) -> None:
    rows = x.reshape(1, -1) if axis is None else x.movedim(axis, 0).reshape(x.shape[axis], -1)
    for name, seen in zip(("running_min", "running_max"), rows.aminmax(dim=1), strict=True):
        if (old := named[name]).numel() != len(seen):
            old.resize_(len(seen)).fill_(math.inf)
        seen = seen.view_as(old)
        old.copy_(torch.where(old.isinf(), seen, old + named["averaging_const"] * (seen - old)))
    for name, start in (("scale", 1), ("zero_point", 0)):
        if named[name].numel() != len(rows):
            named[name].resize_(len(rows)).fill_(start)


def observe_and_quantize(op: Any, x: Any, named: dict[str, Any]) -> tuple[Any, Any]:
    """The fused kernel observes only float32, and works out its scale and its levels in it."""
    axis = named["ch_axis"] if named["per_row_fake_quant"] else None
    if named["observer_on"]:
        _observe(x, named, axis)
    if not named["fake_quant_on"]:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    scale, stored = named["scale"], named["scale"].clone()
    # For the zero point, and the rules for a tiny range.
    given = named | {"observer_on": named["observer_on"] * 0}
    given |= {name: named[name].float() for name in ("self", "running_min", "running_max", "scale")}
    op(*(given[name] for name in facts_of(op).arguments))
    scale.copy_(given["scale"])
    low, high = named["running_min"].clamp(max=0), named["running_max"].clamp(min=0)
    steps = named["quant_max"] - named["quant_min"]
    half = steps // 2
    centred = torch.maximum(-low / (half + 1), high / half) * (2 * half + 1) / steps
    # With the observer off, the scale is meant to stay as it is.
    for exact in [(high - low) / steps, centred] + [stored] * (not named["observer_on"]):
        if exact.numel() == scale.numel():
            exact = exact.view_as(scale)
            scale.copy_(torch.where((exact - scale).abs() < 2.0**-21 * scale, exact, scale))
    return fake_quantize(x, named | {"axis": -1 if axis is None else axis})
