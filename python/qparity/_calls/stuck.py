"""A running statistic whose updates are lost in a half type.

Each step starts both sides from one state, so such a loss looks like one rounding and never adds
up. In training it does: in bfloat16 an average at a rate of 0.01 ignores a change of 20%.
"""

from __future__ import annotations

import numpy as np

from qparity._calls import arrays
from qparity._calls.difference import SIDES
from qparity._calls.pairs import Pair
from qparity._calls.rounding import Rounding
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import Point, Run
from qparity._types import epsilon_of

# The share of itself by which an average may lag. At batch norm's rate of 0.1 it is 4% in bfloat16.
_LAG = 1 / 16


def why_stuck(pair: Pair, runs: list[Run], real: Rounding) -> str:
    """For a buffer after a step. Empty if each side's follows its data, or if neither's can."""
    for role in (FOLLOWER, LEADER):
        end = pair.points[role]
        if end is None or not 0 < epsilon_of(pair.ref(1 - role).dtype) < real.epsilon:
            continue
        starts = (p for p in runs[role].points if (p.owner, p.name) == (end.owner, "@before"))
        if (start := next(starts, None)) is not None and _lags(start, end, role, real):
            return (
                f"the {SIDES[role]}'s {pair.key} stands still, since its updates are too small for "
                f"a half type, and the {SIDES[1 - role]}'s moves; keep and update it in float32"
            )
    return ""


def _lags(start: Point, end: Point, role: int, real: Rounding) -> bool:
    ref = start.ref
    if ref is None or ref.version.held is None or start.shape() != end.shape():
        return False
    before = arrays.widened(start.value())
    still = (before == end.value()) & np.isfinite(before)
    carried = any(node.version is ref.version for node in real.nodes[role])
    if before.dtype.kind != "f" or not carried or 2 * still.sum() <= still.size:
        return False
    # Two exact updates on the same data give the average's rate, and where it is heading.
    if (once := real.exact(role)) is None:
        return False
    row = arrays.widened(ref.version.held.row()).copy()
    ref.view(row)[...] = once = np.reshape(once, before.shape)
    twice = np.reshape(real.from_rows({ref.version: row}).exact(role), before.shape)
    first, second = (once - before)[still], (twice - once)[still]
    if not first.any():
        return False
    rate = abs(1 - first @ second / (first @ first))
    rounding = arrays.last_digits(real.epsilon) * arrays.largest(before)
    return bool(rate * _LAG < real.epsilon / 2 and arrays.largest(first) > rate * rounding)
