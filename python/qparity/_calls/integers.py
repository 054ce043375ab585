"""How far a tensor of true integers may be from the floats that stand for it in training."""

from __future__ import annotations

from qparity._calls.pairs import Pair
from qparity._trace import Call

# Each side multiplies a level of up to 255 by its scale in float32.
ONE_LEVEL = 1 + 2.0**-12


def one_level(pair: Pair) -> tuple[float, float] | None:
    """(rtol, atol). An integer kernel rounds in another way, which moves a value by one level at
    most. Two such kernels have no excuse."""
    levels = [each.level for each in pair.points if each is not None and each.level]
    if not levels:
        return None
    return 0.0, ONE_LEVEL * levels[0] if len(levels) == 1 else 0.0


def kernels(pair: Pair) -> list[Call | None]:
    """The calls that made its tensors. That which turned integers into floats is the recorder's."""
    calls = [None if ref is None else ref.version.call for ref in pair.refs]
    return [
        call.reads[0].call if call and point and point.level else call
        for call, point in zip(calls, pair.points, strict=True)
    ]
