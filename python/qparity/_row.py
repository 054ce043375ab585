"""One tensor on both sides, as the verdict and the dumps take it."""

from __future__ import annotations

import dataclasses
import operator

import numpy as np

from qparity import _native
from qparity._arrays import (
    FLOAT32_EPSILON,
    Array,
    floats,
    is_float,
    native,
    same,
    shaped_like,
)
from qparity._native import Entry

_SMALLEST_FLOAT32 = 2.0**-149

# In a row, for the side that has no such tensor.
ABSENT: Array = np.zeros(0, np.float32)


@dataclasses.dataclass
class Row:
    """One tensor on both sides."""

    entry: Entry
    values: tuple[Array, Array]
    bound: Array | None = None
    # Each side's type, where NumPy lacks it.
    narrow_types: tuple[str | None, ...] = (None, None)

    def __post_init__(self) -> None:
        if self.values[1] is not ABSENT:
            self.values = self.values[0], shaped_like(self.values[1], self.values[0])
        self._passed: tuple[object, ...] = ()

    def judge(
        self, verdict: _native.Verdict, rules: _native.Rules, step: int = 0, training: bool = True
    ) -> _native.Finding | None:
        if self._has_passed() and not rules.covers(self.entry):
            verdict.compared += 1
            return None
        first, second = (None if each is ABSENT else native(each) for each in self.values)
        finding = verdict.judge(rules, step, training, self.entry, first, second, self.allowed())
        self._passed = () if finding or rules.covers(self.entry) else (self.values, self.bound)
        return finding

    def allowed(self) -> Array | None:
        """The bound. Noise is measured in float32, so float64 may differ by its rounding too."""
        a, b = self.values
        wide = any(is_float(each) and each.itemsize > 4 for each in self.values)
        if not wide or a.shape != b.shape or same(a, b):
            return None if self.bound is None else floats(self.bound)
        size = np.nan_to_num(np.maximum(np.abs(a), np.abs(b)), posinf=0)
        rounding = np.maximum(FLOAT32_EPSILON * size, _SMALLEST_FLOAT32)
        return native(rounding if self.bound is None else rounding + self.bound)

    def _has_passed(self) -> bool:
        """One array on both sides needs no judge, nor does a row need one twice."""
        now = self.values, self.bound
        unchanged = bool(self._passed) and all(map(operator.is_, self._passed, now))
        return unchanged or self.values[0] is self.values[1]

    def passes(self, rules: _native.Rules) -> bool:
        return self.judge(_native.Verdict(), rules) is None
