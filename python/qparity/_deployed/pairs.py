"""A trained value beside a deployed one."""

from __future__ import annotations

import dataclasses

import numpy as np

from qparity._arrays import FLOAT32_EPSILON, Array
from qparity._deployed.bounds import Bound, bound_of, is_zero
from qparity._deployed.graph import Value
from qparity._deployed.pool import Reading, finite, sample, usual_size

# A comparison counts if it would show this relative error in this share of the elements.
_TELLING_ERROR, _TELLING_SHARE = 0.01, 0.4
# Ties count as rounded by another rule if there are so many, and they move this share of a tensor.
_FEWEST_TIES, _SHARE_OF_TIES = 32, 0.01


@dataclasses.dataclass
class Gap:
    size: int = 0
    # Sums of squares: of the trained values, and of the differences.
    signal: float = 0.0
    noise: float = 0.0
    # How many elements are on another level, and how many are beyond their bound.
    off: int = 0
    beyond: int = 0


def gap_between(own: Array, theirs: Array, bound: Bound, step: Array | None) -> Gap:
    wide = np.result_type(own.dtype, theirs.dtype, np.float32)
    distance = np.asarray(np.subtract(theirs, own, dtype=wide))
    signal, noise = power(own), power(distance)
    if not np.isfinite(signal + noise):
        equal = (own == theirs) | (np.isnan(own) & np.isnan(theirs))
        distance = np.where(equal, 0, np.where(np.isfinite(distance), distance, np.inf))
        # Not even an infinite bound lets a number stand for a NaN.
        bound = np.minimum(np.nan_to_num(bound), np.finfo(np.float32).max)
        signal, noise = power(finite(own).astype(np.float64)), power(distance.astype(np.float64))
    np.abs(distance, out=distance)
    off = 0 if step is None else np.count_nonzero(distance > (step / 2).astype(wide))
    return Gap(
        own.size, signal, noise, int(off), own.size - int(np.count_nonzero(distance <= bound))
    )


def power(array: Array) -> float:
    flat = array.ravel(order="K").astype(np.result_type(array.dtype, np.float32), copy=False)
    return float(flat @ flat)


def allowed(value: Value) -> Bound:
    """Two readings of one tensor may differ by the rounding of level times scale."""
    bound = bound_of(value)
    if not is_zero(bound) or not value.eps:
        return bound
    return np.asarray(2 * value.eps * np.abs(value.array))


def smallest_error(value: Value, bound: Bound) -> float:
    """The relative error that would show in a fair share of its elements. A rounded bias, which
    is known to be all that it hides, does not count."""
    own, errors = finite(sample(value.array, value.shape, 256)), sample(bound, value.shape, 256)
    # Neither a mask's huge numbers nor a ReLU's zeros say how tight the rest is.
    usual = np.abs(own) <= 1024 * usual_size(own)
    own, errors = own[usual], np.nan_to_num(errors[usual], nan=np.inf)
    errors = np.sort(errors[(own != 0) | (errors > np.abs(own).max() * 1e-5)])
    if not errors.size:
        return 0.0
    error = max(errors[int(_TELLING_SHARE * len(errors))] - 2 * value.slack, 0.0)
    return float(error and error / np.sqrt(own @ own / len(own)))


def telling_error(value: Value) -> float:
    return max(_TELLING_ERROR, 6 * value.eps)


def is_telling(value: Value, error: float) -> bool:
    return error <= telling_error(value)


def lopsided(position: Array, levels: Array, off: int) -> str:
    """The way that `levels` take every exact tie, if that moves many. Both are in levels."""
    if off < max(_FEWEST_TIES, _SHARE_OF_TIES * levels.size):
        return ""
    moves = levels - position
    tied = np.abs(np.abs(moves) - 0.5) <= 2.0**-12 + 4 * FLOAT32_EPSILON * np.abs(position)
    up, positive = moves[tied] > 0, position[tied] > 0
    ways = {"up": up, "down": ~up, "away from zero": up == positive, "towards zero": up != positive}
    return next((way for way, fits in ways.items() if len(up) >= off and fits.mean() > 0.98), "")


@dataclasses.dataclass(eq=False)
class Pair:
    own: Value
    reading: Reading
    bound: Bound
    gap: Gap
    # As smallest_error gives it.
    error: float = 0.0
    # Whether the deployed side rounded what the trained side has in float.
    requantized: bool = False
    # Whether the trained side had gone on from an equal value, of which this one was made.
    second: bool = False
    # As lopsided gives it.
    ties: str = ""
    # The trained side's content, where that is no longer its value's.
    former: Array | None = None

    @property
    def mine(self) -> Array:
        """From before it went on from the other's."""
        return self.own.array if self.former is None else self.former

    @property
    def theirs(self) -> Value:
        return self.reading.value

    @property
    def other(self) -> Array:
        return self.aligned(self.theirs.array)

    @property
    def passed(self) -> bool:
        return not (self.gap.beyond or self.ties)

    def aligned(self, array: Array) -> Array:
        return self.reading.of(array, self.own.shape)


def equal(own: Value, reading: Reading) -> Pair:
    return Pair(own, reading, 0.0, Gap(own.size, power(finite(own.array))))


def compare(own: Value, reading: Reading, bound: Bound, former: Array | None = None) -> Pair:
    mine = own.array if former is None else former
    other = reading.of(reading.value.array, own.shape)
    step = None if own.grid is None else own.grid.step()
    pair = Pair(own, reading, bound, gap_between(mine, other, bound, step), former=former)
    if pair.gap.noise:
        pair.error = smallest_error(own, bound)
    if own.grid is not None and pair.gap.off >= _SHARE_OF_TIES * own.size and not pair.gap.beyond:
        if step is not None and (source := own.grid.unrounded()) is not None:
            pair.ties = lopsided(source / step, other / step, pair.gap.off)
    return pair
