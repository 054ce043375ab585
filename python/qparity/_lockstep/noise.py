"""Tolerances for code that the referee has no formula for, measured by perturbation.

The follower's step is run again with every border value and all state moved by a few rounding
errors. How far that moves each element is how far a correct implementation may move it: a value
next to a tie changes its level in these runs too, and so is excused, and no other is.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from qparity import _native
from qparity._arrays import (
    FLOAT32_EPSILON,
    TF32_EPSILON,
    Array,
    floats,
    gap,
    is_float,
    largest,
    native,
    same,
    shaped_like,
)
from qparity._frameworks.side import Side
from qparity._keys import LOSS, ROOT, name_of
from qparity._lockstep.trace import Trace
from qparity._native import Entry, Phase
from qparity._shake import Shake

# Each pair has a noise and its opposite, so one of them crosses any tie that is near enough.
# Sampling stops as soon as every difference is explained.
_PAIRS = 8
_QUARTILE_SAMPLE = 50_000
_SMALLEST_FLOAT32 = 2.0**-149

# In a row, for the side that has no such tensor.
ABSENT: Array = np.zeros(0, np.float32)

# Gives the follower's values under a shake, for those of the keys that it can.
Rerun = Callable[[Shake, list[str]], Mapping[str, Array]]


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


def shake_size(epsilon: float) -> float:
    """Half types round each result, but add up in float32; so they need fewer of their errors."""
    return 16 * epsilon if epsilon <= FLOAT32_EPSILON else 2 * epsilon


def magnitude(value: Any, epsilon: float) -> Any:
    """What a rounding error is relative to. Small numbers in float16 are evenly spaced."""
    return np.maximum(np.abs(value), 2.0**-14 if epsilon == 2.0**-10 else 0)


def update_bound(value: Array, before: Array | None, epsilon: float, alike: bool) -> Array:
    """For an optimizer's step from equal inputs. Adam's bias correction loses most of its digits in
    float32, and unless the sides are `alike`, one of them may compute it there."""
    if not is_float(value):
        return np.zeros(())
    change = value if before is None or before.shape != value.shape else gap(value, before)
    share = max(16 * epsilon, 0 if alike else 2.0**-11)
    return np.asarray(2 * epsilon * magnitude(value, epsilon) + share * largest(change))


def _upper_quartile(array: Array) -> float:
    flat = array.reshape(-1)
    if flat.size > _QUARTILE_SAMPLE:
        flat = flat[np.random.default_rng(0).integers(flat.size, size=_QUARTILE_SAMPLE)]
    return float(np.quantile(flat, 0.75))


def rows_of(own: Trace, other: Trace) -> dict[str, Row]:
    """All that both runs reported. A parameter without a gradient has a gradient of 0."""
    rows = {}
    for key, entry in own.entries.items():
        a, b = own.values.get(key), other.values.get(key, other.values.get(entry.key))
        if a is not None and b is None and key.removesuffix(".grad") in own.gradients:
            b = np.zeros_like(a)
        if a is not None and b is not None:
            rows[key] = Row(entry, (a, b))
    return rows


class Noise:
    """Gives bounds to the rows of one run of both sides."""

    def __init__(
        self,
        follower: Side,
        own: Trace,
        other: Trace,
        rules: _native.Rules,
        whole_model: bool,
        product_errors: dict[str, dict[str, float]],
    ) -> None:
        """`product_errors` goes by the sides' names."""
        self._own = own
        self._other = other
        self._rules = rules
        self._whole_model = whole_model
        self._product_errors = product_errors
        self._coarsest = {
            kind: max(each.get(kind, 0) for each in product_errors.values())
            for errors in product_errors.values()
            for kind in errors
        }
        self._epsilon = max(own.epsilon, other.epsilon)
        if TF32_EPSILON in self._coarsest.values() and not follower.shakes_products:
            self._epsilon = max(self._epsilon, TF32_EPSILON)
        self.near_ties = 0
        self.notes: list[str] = []
        # By key: why a difference that the noise covers has not been shown to be noise.
        self.doubts: dict[str, str] = {}
        # A GPU's kernels may vary, and in the whole model that spreads.
        self._must_repeat = not whole_model or "cpu" in follower.device()

    def bound(self, rows: dict[str, Row], *reruns: Rerun) -> None:
        """What the noise of one of `reruns` does not explain is left to the next."""
        floors = {}
        for key, row in rows.items():
            if row.values[0].shape == row.values[1].shape and not same(*row.values):
                row.bound = floors[key] = np.asarray(self._floor(key, row))
        noisy = {key: rows[key] for key in floors if not rows[key].passes(self._rules)}
        for rerun in reruns:
            failing = {key: row for key, row in noisy.items() if not row.passes(self._rules)}
            self._sample(dict(failing), floors, rerun)
        if failing and self._must_repeat:
            self._require_repeat(failing, floors, reruns[-1])
        for key, row in noisy.items():
            if row.entry.phase == Phase.FORWARD and row.passes(self._rules):
                self.near_ties += int((gap(*row.values) > 16 * floors[key]).sum())
        if noisy:
            self._note_tf32()

    def _sample(self, failing: dict[str, Row], floors: dict[str, Array], rerun: Rerun) -> None:
        spreads = {key: np.zeros(row.values[0].shape, np.float32) for key, row in failing.items()}
        for seed, sign in itertools.product(range(_PAIRS), (1, -1)):
            # A quantizer in a half type rounds five times on its way to a level.
            hard = self._epsilon > FLOAT32_EPSILON and seed >= _PAIRS // 2
            size = shake_size(self._epsilon) * (2 if hard else 1)
            shake = Shake(sign * size, seed, self._coarsest, full=hard)
            if not failing or not (sample := rerun(shake, list(failing))):
                return
            for key in failing.keys() & sample.keys():
                row = failing[key]
                if sample[key].shape == row.values[0].shape:
                    np.maximum(spreads[key], gap(row.values[0], sample[key]), out=spreads[key])
                    row.bound = floors[key] + self._allowance(row, spreads[key])
                if row.passes(self._rules):
                    del failing[key]

    def _require_repeat(self, rows: dict[str, Row], floors: dict[str, Array], rerun: Rerun) -> None:
        """What changes from run to run by itself would pass for noise, and excuse any fault."""
        values = {key: row.values[0] for key, row in rows.items() if row.passes(self._rules)}
        # Twice, since a run that is ready for noise may use other kernels than the first.
        for _ in range(2):
            again = rerun(Shake(0, 0), list(values)) if values else {}
            values = {
                key: again[key]
                for key, each in values.items()
                if key in again and again[key].shape == each.shape
                if (gap(again[key], each) > floors[key]).any()
            }
        for key in values:
            self.doubts[key] = (
                f"{key} differs, and changes by itself when the step is run again; keep state in "
                "the model, and draw random numbers from the framework's generator"
            )

    def _note_tf32(self) -> None:
        sides = [
            name for name, each in self._product_errors.items() if TF32_EPSILON in each.values()
        ]
        kinds = [f"{kind}s" for kind, error in self._coarsest.items() if error == TF32_EPSILON]
        if sides:
            self.notes.append(
                f"{' and '.join(sides)} may compute {' and '.join(kinds)} in TF32, with 3 digits, "
                "and the bounds allow for that; switch TF32 off in torch.backends for a "
                "tighter check"
            )

    def _floor(self, key: str, row: Row) -> float:
        """What another order of summation may do, which grows with the root of the sum's length."""
        own = row.values[0]
        if not is_float(own):
            return 0.0
        sizes, layer = self._own.sizes, row.entry.layer
        size = sizes.get(layer, 0)
        if self._whole_model or layer in (ROOT, LOSS) or not size:
            size = max(sizes.values(), default=0)
        if row.entry.phase == Phase.OBSERVE and "running_" not in name_of(key):
            size = 0
        terms = size / max(own.shape[0], 1) if own.ndim else size
        relative = shake_size(self._epsilon) + FLOAT32_EPSILON * math.sqrt(terms)
        # An integer kernel rounds in another way, which moves a value by one level at most.
        level = max(self._own.levels.get(key, 0), self._other.levels.get(key, 0))
        return relative * float(magnitude(largest(own), self._epsilon)) + level

    def _allowance(self, row: Row, spread: Array) -> Array:
        if not is_float(row.values[0]) or spread.size == 0:
            return spread
        margin = 4 if self._epsilon <= FLOAT32_EPSILON else 2
        if not self._whole_model:
            # Where flips reach most elements, which of them a few samples spare is chance.
            return np.asarray(margin * np.maximum(spread, _upper_quartile(spread)))
        # One flip sets off others in later layers, anywhere in the same example.
        if row.entry.phase == Phase.FORWARD and spread.ndim > 1:
            by_example = spread.max(axis=tuple(range(1, spread.ndim)), keepdims=True)
            by_example = np.maximum(by_example, np.quantile(by_example, 0.75))
            return np.asarray(margin * np.broadcast_to(by_example, spread.shape))
        return np.asarray(margin * spread.max())
