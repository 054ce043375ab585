"""How many near-ties may fall another way. Rounding errors reach few, and in both directions."""

from __future__ import annotations

import numpy as np

from qparity import _native
from qparity._arrays import Array
from qparity._calls import arrays

_LEAST = 8
# With fewer, one value that many elements share could lean them all one way.
_LEAST_DISTINCT = 4


def exceeded(own: Array, other: Array, whose: str) -> _native.Finding | None:
    """For two tensors in float32 or integers, whose differences each lie at a near-tie."""
    bound = 2.0**-14 * arrays.largest(other) if arrays.is_float(other) else 0.0
    off = arrays.gap(own, other) > bound
    if (count := int(off.sum())) < _LEAST:
        return None
    a, b = arrays.numbers(own)[off], arrays.numbers(other)[off]
    leaning = max(abs(np.sign(a - b).mean()), abs(np.sign(abs(a) - abs(b)).mean()))
    one_way = leaning > 0.95 and count >= 2 * _LEAST and len(np.unique(b)) >= _LEAST_DISTINCT
    if 2 * count <= off.size and not (one_way and 64 * count > off.size):
        return None
    if (finding := arrays.mismatch(own, other, bound)) is not None:
        finding.cause = "tie-rounding"
        finding.explanation = (
            f"{count} of {off.size} elements lie at near-ties, and fall another way than with "
            f"{whose}{', all in one direction' if one_way else ''}"
        )
    return finding
