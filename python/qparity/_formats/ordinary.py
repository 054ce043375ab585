"""Tells integer quantizers with a scale of their own choosing, which follow no low-bit format."""

from __future__ import annotations

import numpy as np

from qparity._arrays import Array
from qparity._formats.site import Site
from qparity._formats.subject import Subject

# From the lowest level to the highest. E4M3 has as many even steps around 0.
_MOST_STEPS = 32
_FLOAT4_CODES = {0, 1, 2, 3, 4, 6, 8, 12}
_CHANNELS = 8
# A power of two, which changes no code if the scale comes from the input.
_GAIN = np.float32(16)


def _is_even(y: Array) -> bool:
    levels = np.unique(y).astype(np.float64)
    gaps = np.diff(levels)
    # A straight-through sum leaves a rounding error on a level.
    step = gaps[gaps > 1e-5 * np.ptp(levels)].min(initial=np.inf)
    codes = (levels - levels[0]) / step
    if not (codes[-1] <= _MOST_STEPS and np.allclose(codes, np.rint(codes), atol=0.1)):
        return False
    sizes = set(np.rint(np.abs(levels) / step).tolist())
    return not (sizes <= _FLOAT4_CODES and {4, 6} <= sizes)


def has_even_levels(site: Site) -> bool:
    """Whether it rounded its real input to a few even levels, by tensor or by channel."""
    x, y = site.x, site.y.reshape(site.x.shape)
    if not np.isfinite(y).all():
        return False
    layouts = [(x.reshape(1, -1), y.reshape(1, -1))]
    layouts += [(np.moveaxis(x, axis, 0), np.moveaxis(y, axis, 0)) for axis in range(x.ndim)]
    for given, made in layouts:
        # A few values lie on any grid.
        if len(np.unique(given[0])) > 2 * len(np.unique(made[0])):
            # Under one scale for all, a float's small channels are even too.
            largest = np.abs(made).reshape(len(made), -1).max(1).argsort()[-_CHANNELS:]
            if all(map(_is_even, made[largest])):
                return True
    return False


def is_ordinary(subject: Subject) -> bool:
    site = subject.site
    if not (subject.can_be_asked and has_even_levels(site)):
        return False
    larger = subject.ask(site.x * _GAIN)
    if larger is None or not site.y.any():
        return False
    y = site.y.ravel()
    return bool(np.isclose(larger.ravel(), y * _GAIN, rtol=0.01, atol=0)[y != 0].mean() < 0.5)
