"""Paddle's fake quantizers in float64, for which it has no kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from qparity._arrays import Array

# Absolute, so that adding a half before rounding changes nothing.
_GRID = 2.0**30
_TIES_TO_EVEN = 0


def on_grid(x: Array) -> Array:
    """Puts a value that misses a tie by 1e-16 on it."""
    return np.where(np.abs(x) < 2.0**20, np.rint(x * _GRID) / _GRID, x)


def _quantized(x: Array, scale: Array, bits: int, round_type: int, nudge: float) -> Array:
    top = 2 ** (bits - 1) - 1
    inverse = nudge / np.where(scale <= 1e-30, scale + 1e-6, scale)
    if round_type == _TIES_TO_EVEN:
        level = np.rint(on_grid(top * inverse * x)).clip(-top - 1, top)
    else:
        position = on_grid(top * inverse * np.clip(x, -scale, scale))
        level = np.trunc(position + np.copysign(0.5, position))
    return np.asarray(level * scale / top)


def _abs_max(x: Array, bits: int, round_type: int, *, nudge: float) -> list[Any]:
    scale = np.abs(x).max()
    return [_quantized(x, scale, bits, round_type, nudge), scale]


def _channel_wise(x: Array, bits: int, round_type: int, axis: int, *, nudge: float) -> list[Any]:
    scale = np.abs(x).max(tuple(each for each in range(x.ndim) if each != axis), keepdims=True)
    return [_quantized(x, scale, bits, round_type, nudge), scale]


def _moving_average(
    x: Array,
    scale: Array,
    accum: Any,
    state: Any,
    rate: float,
    bits: int,
    is_test: bool,
    round_type: int,
    *,
    nudge: float,
) -> list[Any]:
    if not is_test:
        state, accum = rate * state + 1, rate * accum + np.abs(x).max()
        scale = accum / state
    return [_quantized(x, scale.reshape(()), bits, round_type, nudge), scale, state, accum]


def _straight_through(gradient: Array, *_: Any, nudge: float) -> list[Any]:
    return [gradient]


# Each takes its op's arguments, and `nudge`, a factor for the values as they are rounded.
_FORWARD: dict[str, Callable[..., list[Any]]] = {
    "fake_quantize_dequantize_abs_max": _abs_max,
    "fake_channel_wise_quantize_dequantize_abs_max": _channel_wise,
    "fake_quantize_dequantize_moving_average_abs_max": _moving_average,
}
FORMULAS = _FORWARD | {f"{name}_grad": _straight_through for name in _FORWARD}
