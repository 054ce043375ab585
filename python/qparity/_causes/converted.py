"""Hypotheses about a model that was converted to integers."""

from __future__ import annotations

import numpy as np

from qparity._calls.integers import ONE_LEVEL
from qparity._causes.case import Case, Cause
from qparity._native import Phase


def _converted_side(case: Case) -> int | None:
    trains = [each.side.trains() for each in case.side_runs]
    return trains.index(False) if trains[0] != trains[1] else None


def grid(case: Case) -> Cause | None:
    side = _converted_side(case)
    if side is None or case.phase != Phase.START:
        return None
    run = case.side_runs[side]
    keys = {own: other for other, own in run.pairing.state.items()} if side else {}
    if keys.get(case.key, case.key) not in run.side.frozen_state():
        return None
    text = f"{case.names[side]} was converted with another grid than training used"
    return Cause("scale-formula", text, side)


def reduced_range(case: Case) -> Cause | None:
    """Clipping the integers where a quantizer clipped in training gives that side's values."""
    side = _converted_side(case)
    level = None if side is None else case.side_runs[side].trace.levels.get(case.key)
    if side is None or level is None:
        return None
    trained = case.side_runs[1 - side]
    integers, floats = case.row.values[side], case.row.values[1 - side]
    for path, module in trained.modules.items():
        ceiling = trained.side.reduced_ceiling(module)
        if ceiling is None or abs(floats.max() - ceiling) > level / 1024:
            continue
        if np.abs(np.minimum(integers, ceiling) - floats).max() <= ONE_LEVEL * level:
            text = (
                f"{case.names[1 - side]} trains {path} with reduce_range, and so clips at "
                f"{ceiling:.6g}; {case.names[side]}'s integer kernel keeps all 8 bits, and goes up "
                f"to {integers.max():.6g}"
            )
            return Cause("level-range", text, side)
    return None
