"""The eager side takes on a kernel's random numbers, so only their statistics can check them."""

from __future__ import annotations

import math
from typing import Any

# The mean and the variance, and that of the squared deviation.
_MOMENTS = {"aten.rand": (1 / 2, 1 / 12, 1 / 180), "aten.randn": (0.0, 1.0, 2.0)}
_LEAST, _MOST = 64, 1 << 16
_DEVIATIONS = 10


def flaw_in(kind: str, row: Any) -> str:
    """Empty if they may well be what that op draws."""
    if kind not in _MOMENTS or row.numel() < _LEAST:
        return ""
    sample = row[:_MOST].double()
    (mean, variance, spread), count = _MOMENTS[kind], sample.numel()
    if row.dtype.itemsize >= 4 and 4 * (distinct := sample.unique().numel()) < 3 * count:
        return f"only {distinct} of {count} random numbers are distinct"
    for name, found, meant, scatter in (
        ("mean", sample.mean(), mean, variance),
        ("variance", (sample - mean).square().mean(), variance, spread),
    ):
        if not abs(found - meant) <= _DEVIATIONS * math.sqrt(scatter / count):
            return f"{count} random numbers have a {name} of {found:.3g}, not {meant:.3g}"
    return ""
