"""Hypotheses about a backward pass."""

from __future__ import annotations

import numpy as np

from qparity._arrays import largest
from qparity._causes.case import Case, Cause, close
from qparity._native import Phase


def gradient(case: Case) -> Cause | None:
    if case.phase != Phase.BACKWARD:
        return None
    names, values = case.names, case.row.values
    if (side := case.lone(lambda value: not value.any())) is not None:
        return Cause("gradient-dropped", f"{names[side]} gives a gradient of 0", side)
    if values[0].shape != values[1].shape:
        return None
    if not case.is_own and (cause := _missing_part(case)):
        return cause
    x = case.trace.used(case.key.removesuffix(".grad")) if case.is_own else None
    for side in (0, 1):
        masked = (values[side] == 0) & (values[1 - side] != 0)
        if (
            x is not None
            and masked.any()
            and close(values[side][~masked], values[1 - side][~masked])
        ):
            kept = x[values[side] != 0]
            if ((x[masked] > kept.max()) | (x[masked] < kept.min())).all():
                text = (
                    f"{names[side]} stops the gradient outside a range; {names[1 - side]} does not"
                )
                return Cause(
                    "gradient-clipped" if names[side] != "reference" else "gradient-not-clipped",
                    text,
                )
    # A value at the end of the range is a near-tie, which either side may mask.
    both = (values[0] != 0) == (values[1] != 0)
    own, other = (each[both] if both.mean() > 0.99 else each for each in values)
    wide = own.astype(np.float64)
    factor = float(np.vdot(wide, other) / np.vdot(wide, wide))
    # The factor has to explain more than the noise around it.
    rtol, share = (min(each, abs(factor - 1) / 4) for each in (1e-3, 1e-5))
    if factor != 1 and np.allclose(other, factor * own, rtol=rtol, atol=share * largest(other)):
        return Cause("gradient-scaled", f"{names[1]}'s gradient is {factor:.6g} times {names[0]}'s")
    return None


def _missing_part(case: Case) -> Cause | None:
    """Of a value with several uses: the difference is just what one of them gives."""
    difference = case.row.values[0] - case.row.values[1]
    for key in case.trace.entries:
        part = case.trace.used(key)
        if key == case.key or not key.endswith(".grad") or part is None:
            continue
        for side, sign in ((1, 1), (0, -1)):
            if part.shape == difference.shape and part.any():
                if np.allclose(sign * difference, part, rtol=1e-3, atol=1e-4 * largest(part)):
                    text = f"{case.names[side]}'s sum of gradients lacks {key}"
                    return Cause("gradient-part-dropped", text, side)
    return None
