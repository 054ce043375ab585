"""NaN equals NaN, so two sides that have blown up agree on everything and show nothing."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable

import numpy as np

from qparity._arrays import Array
from qparity._keys import LOSS_KEY
from qparity._native import Phase
from qparity._row import Row

_ADVICE = "look for NaN in the data, or lower the learning rate"
EMPTY = "all that the model returned was empty; give it batches with examples in them"


def _all_nan(array: Array) -> bool:
    return bool(array.size and np.isnan(array.flat[0]) and np.isnan(array).all())


def _none_finite(array: Array) -> bool:
    return bool(array.size and not np.isfinite(array.flat[0]) and not np.isfinite(array).any())


def has_output(rows: Iterable[Row], outputs: Collection[str]) -> bool:
    return any(row.entry.key in outputs and row.values[0].size for row in rows)


@dataclasses.dataclass
class _Streak:
    start: int
    length: int = 0


class Blanks:
    """Watches a run for steps and tensors that tested nothing. A mask of infinities, a NaN among
    numbers and an overflow that passes, as under loss scaling, are ordinary."""

    def __init__(self) -> None:
        self._first_step = ""
        self._all_empty = True
        self._had_numbers: set[str] = set()
        # The tensors that had no number when they were last seen.
        self._streaks: dict[str, _Streak] = {}

    def see(self, step: int, rows: list[Row], outputs: Collection[str]) -> None:
        """`outputs` are the keys of what the model returned."""
        # Without outputs, there was a loss to compare.
        self._all_empty &= bool(outputs) and not has_output(rows, outputs)
        returned = {}
        for row in rows:
            key, phase, value = row.entry.key, row.entry.phase, row.values[0]
            if key == LOSS_KEY and _all_nan(value):
                self._blank_step("the loss is NaN", step)
            if key in outputs and value.dtype.kind == "f" and value.size:
                returned[key] = value
            if phase == Phase.BACKWARD or key == LOSS_KEY:
                self._track(key, step, _none_finite(value))
            elif phase == Phase.FORWARD and value.size > 1:
                self._track(key, step, _all_nan(value))
        for key, value in returned.items():
            if value.size > 1 and _all_nan(value):
                self._blank_step(f"{key} is all NaN", step)
        if returned and all(map(_none_finite, returned.values())):
            self._blank_step("the model returns no finite number", step)

    def _blank_step(self, what: str, step: int) -> None:
        self._first_step = self._first_step or f"{what} in step {step}, which so tested nothing"

    def _track(self, key: str, step: int, blank: bool) -> None:
        if blank:
            self._streaks.setdefault(key, _Streak(step)).length += 1
        else:
            self._had_numbers.add(key)
            self._streaks.pop(key, None)

    def reason(self) -> str:
        """Why the run cannot pass, or nothing."""
        if self._first_step:
            return f"{self._first_step}; {_ADVICE}"
        for key, streak in self._streaks.items():
            if streak.length > 1 or key not in self._had_numbers:
                return (
                    f"{key} has no finite number from step {streak.start} on, and so was not "
                    f"tested; {_ADVICE}"
                )
        return EMPTY if self._all_empty else ""
