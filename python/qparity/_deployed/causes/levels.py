"""Hypotheses about one quantizer, for weights and activations alike."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from qparity._arrays import FLOAT32_EPSILON, Array

# By mode: how far below and above a positive value its level may be, in levels.
_MODES = {"down": (-1.0, 0.0), "up": (0.0, 1.0)}


class Cause(NamedTuple):
    id: str
    text: str


@dataclasses.dataclass
class Quantized:
    """One side's tensor. Without a step it is in float."""

    values: Array
    step: Array | None = None
    # Infinite where they are not known.
    low: Array = dataclasses.field(default_factory=lambda: np.asarray(-math.inf))
    high: Array = dataclasses.field(default_factory=lambda: np.asarray(math.inf))
    # As `step`, where that has been rescaled.
    layout: Array | None = None


@dataclasses.dataclass
class Case:
    own: Quantized
    theirs: Quantized
    # What the trained side rounded, and how far a sound deployed side may be from that.
    source: Array | None
    error: Array | float
    eps: float
    # "its weights", for which arrays have a row for each output channel, or "these values".
    are_weights: bool
    # False if the scales follow the batch, and so differ whenever the input does.
    static: bool = True

    def __post_init__(self) -> None:
        self.what = "its weights" if self.are_weights else "these values"

    def slack(self, x: Array) -> Array:
        return np.asarray(self.error + 8 * self.eps * np.abs(x))

    def rounds(self, x: Array, grid: Quantized, below: Array | float, above: Array | float) -> bool:
        """Whether the deployed values are `x`, clamped to a grid and moved by so many levels."""
        assert grid.step is not None
        moves = self.theirs.values - x.clip(grid.low, grid.high)
        slack = self.slack(self.theirs.values) + grid.step * 2.0**-11
        return bool(
            ((moves >= below * grid.step - slack) & (moves <= above * grid.step + slack)).all()
        )

    def is_nearest(self, x: Array) -> bool:
        """Whether the deployed values are the nearest to `x` on their own grid."""
        known = np.isfinite(self.theirs.high).all()
        return self.rounds(x, self.theirs if known else _as_far_as_seen(self.theirs), -0.5, 0.5)


def scales_differ(a: Array, b: Array, eps: float) -> Array:
    """By more than a few roundings in float32, or than one to a half type."""
    return np.asarray(np.abs(a - b) > min(4 * eps, 0.5 * eps + 8 * FLOAT32_EPSILON) * np.abs(a))


def _number(array: Array) -> str:
    return f"{float(np.ravel(array)[0]):.7g}"


def _run_length(step: Array, axis: int) -> int:
    """How many neighbours along an axis share a scale."""
    others = tuple(each for each in range(step.ndim) if each != axis)
    changes = np.flatnonzero(np.diff(step, axis=axis).any(axis=others)) + 1
    return int(np.gcd.reduce([step.shape[axis], *changes]))


def _granularity(side: Quantized, are_weights: bool) -> tuple[str, int]:
    """In words, and the size of its groups if it has any."""
    step = np.broadcast_to(side.step if side.layout is None else side.layout, side.values.shape)
    runs = {axis: _run_length(step, axis) for axis in range(step.ndim)}
    varying = {axis: run for axis, run in runs.items() if run < step.shape[axis]}
    if not varying:
        return "one scale for the whole tensor", 0
    if are_weights and list(varying) == [0]:
        return "a scale for each output channel", 0
    if are_weights and list(varying) == [1]:
        return "a scale for each input channel", 0
    if (group := max(varying.values())) > 1:
        return f"a scale for each group of {group}", group
    return f"scales along axis {' and '.join(map(str, varying))}", 0


def _is_of_two_widths(ratio: float) -> bool:
    """Whether the scales of one range, in two numbers of bits, stand in this ratio."""
    tops = [2**bits - 1 for bits in range(1, 17)]
    return any(math.isclose(ratio, a / b, rel_tol=1e-6) for a in tops for b in tops if a != b)


def other_scale(case: Case) -> Cause | None:
    own, theirs = case.own, case.theirs
    assert own.step is not None and theirs.step is not None
    a, b = np.broadcast_arrays(own.step, theirs.step)
    if not (differing := scales_differ(a, b, case.eps) & (a > 0)).any():
        return None
    (mine, group), (other, their_group) = (
        _granularity(each, case.are_weights) for each in (own, theirs)
    )
    if mine != other and differing.mean() > 0.25:
        text = f"it has {other}, and training had {mine}"
        return Cause("group-size", text) if group and their_group else Cause("scale-axis", text)
    ratios = (b / a)[differing]
    if differing.all() and np.ptp(ratios) <= 1e-6 * ratios.max():
        counts = [np.rint((each.high - each.low) / each.step).max() + 1 for each in (own, theirs)]
        spans = counts[1] * ratios[0] / counts[0]
        if (
            np.isfinite(counts).all()
            and abs(spans - 1) < 0.2
            and abs(math.log2(counts[0] / counts[1])) > 0.5
        ):
            return Cause(
                "level-range", f"it has {counts[1]:.0f} levels, and training had {counts[0]:.0f}"
            )
        if not np.isfinite(counts).all() and _is_of_two_widths(float(ratios[0])):
            tops = [np.abs(each.values / each.step).max() for each in (own, theirs)]
            text = f"it has other bits: levels up to {tops[1]:.0f}, for training's {tops[0]:.0f}"
            return Cause("level-range", text)
    where = ""
    if case.are_weights and not differing.all():
        rows = np.flatnonzero(np.broadcast_to(differing, own.values.shape).any(axis=1))
        where = f" in channel {rows[0]}" + (f" and {len(rows) - 1} more" if len(rows) > 1 else "")
    scales = f"{_number(b[differing])}{where}, {float(ratios[0]):.7g} times training's"
    return Cause("scale-formula", f"its scale for {case.what} is {scales} {_number(a[differing])}")


def clipping(own: Iterable[float], theirs: Iterable[float]) -> str:
    spans = [f"{low:.6g} to {high:.6g}" for low, high in (own, theirs)]
    return f"it clips at {spans[1]}, and training at {spans[0]}"


def other_range(own: Quantized, theirs: Quantized, are_weights: bool = False) -> Cause | None:
    """For two sides with one scale."""
    assert own.step is not None
    moves = [
        np.nan_to_num((b - a) / own.step, nan=0.0, posinf=1e9, neginf=-1e9)
        for a, b in ((own.low, theirs.low), (own.high, theirs.high))
    ]
    low, high = (float(each.ravel()[np.abs(each).argmax()]) for each in moves)
    if max(abs(low), abs(high)) < 0.25:
        return None
    said = clipping(*((float(each.low.min()), float(each.high.max())) for each in (own, theirs)))
    if abs(low - high) < 0.25:
        return Cause("zero-point", f"its zero point is {-low:+.3g} from training's, so {said}")
    counts = [np.rint((each.high - each.low) / own.step).max() + 1 for each in (own, theirs)]
    if np.isfinite(counts).all():
        said = f"it has {counts[1]:.0f} levels and training had {counts[0]:.0f}: {said}"
        if counts[1] == 2 * counts[0] == 256 and not are_weights:
            said += "; reduce_range narrows the range in training only"
    return Cause("level-range", said)


def _as_far_as_seen(side: Quantized) -> Quantized:
    """Stored integers do not say where they were clipped."""
    assert side.step is not None
    levels = np.nan_to_num(side.values / side.step)
    return dataclasses.replace(side, low=levels.min() * side.step, high=levels.max() * side.step)


def _is_on(values: Array, like: Quantized, eps: float) -> bool:
    assert like.step is not None
    levels = (values - like.values) / like.step
    return bool(
        (np.abs(levels - np.rint(levels)) <= 2.0**-8 + 4 * eps * np.abs(values / like.step)).all()
    )


def _shifted_zero(case: Case, step: Array) -> Cause | None:
    """The levels are right, and are read with another zero point."""
    moves = (case.theirs.values - case.own.values) / step
    whole = np.rint(np.median(moves))
    if case.are_weights:
        group = _run_length(np.broadcast_to(step, moves.shape), 1)
        groups = moves.reshape(len(moves), -1, group if group >= 4 else moves.shape[1])
        whole = np.rint(np.median(groups, axis=2)).repeat(groups.shape[2], axis=1)
    low, high = (end + whole * step for end in (case.own.low, case.own.high))
    x = case.own.values if case.source is None else case.source
    shifted = dataclasses.replace(case.own, low=low, high=high)
    if not whole.any() or not case.rounds(x + whole * step, shifted, -0.5, 0.5):
        return None
    first = np.flatnonzero(whole)[0]
    where = "" if whole.all() else f" in channel {first // whole.shape[1]}"
    said = f"with a zero point that is {-whole.flat[first]:+.0f} off{where}"
    return Cause("zero-point", f"it reads {case.what} {said}")


def _other_rounding(case: Case, x: Array, grid: Quantized) -> Cause | None:
    positive = x > 0
    modes = {**_MODES, "towards zero": (-1.0 * positive, 1.0 * ~positive)}
    for name, (below, above) in modes.items():
        if case.rounds(x, grid, below, above):
            text = f"it rounds {case.what} {name}, and training rounded to the nearest level"
            return Cause("rounding-mode", text)
    return None


def explain(case: Case) -> Cause | None:
    own, theirs, x = case.own, case.theirs, case.source
    if own.step is None:
        if theirs.step is not None and case.is_nearest(own.values):
            return Cause(
                "extra-quantizer", f"it quantizes {case.what}, which training left in float"
            )
        return None
    if theirs.step is None:
        for floats in () if x is None else (x, x.clip(own.low, own.high)):
            if (np.abs(theirs.values - floats) <= case.slack(floats)).all():
                return Cause(
                    "left-in-float", f"it leaves {case.what} in float, which training quantized"
                )
        if not _is_on(theirs.values, own, case.eps):
            return None
        theirs = Quantized(theirs.values, own.step)
        case = dataclasses.replace(case, theirs=theirs)
    assert theirs.step is not None
    scale = other_scale(case)
    if scale is not None and x is not None:
        # The levels are right, and are multiplied by another scale.
        kept = dataclasses.replace(case, theirs=Quantized(theirs.values / theirs.step * own.step))
        return (
            scale
            if case.is_nearest(x) or (case.static and kept.rounds(x, own, -0.5, 0.5))
            else None
        )
    if scale is not None:
        levels = [each.values / each.step for each in (own, theirs)]
        return scale if (np.abs(levels[0] - levels[1]) < 0.25).all() else None
    return _with_the_same_scale(case, own.values if x is None else x)


def _with_the_same_scale(case: Case, x: Array) -> Cause | None:
    own, theirs = case.own, case.theirs
    assert own.step is not None
    if case.rounds(x, own, -0.5, 0.5):
        return None
    if case.rounds(x, theirs, -0.5, 0.5) and np.isfinite(theirs.high).all():
        return other_range(own, theirs, case.are_weights)
    if shifted := _shifted_zero(case, own.step):
        return shifted
    seen = _as_far_as_seen(theirs)
    if case.rounds(x, seen, -0.5, 0.5):
        a, b = ((each.values / own.step) for each in (own, theirs))
        spans = [f"{each.min():.0f} to {each.max():.0f}" for each in (a, b)]
        return Cause(
            "level-range", f"its levels go from {spans[1]}, and training's from {spans[0]}"
        )
    return None if case.source is None else _other_rounding(case, x, own)


def factors(case: Case, x: Array, axis: int | None) -> Array | None:
    """Those by which `x` must be multiplied to give the deployed values: one, or one for each row.
    Each is 1 if that will do."""
    theirs = case.theirs
    half = case.slack(theirs.values) + (0 if theirs.step is None else theirs.step * 0.5005)
    low, high = theirs.values - half, theirs.values + half
    low, high = np.where(low < theirs.low, -np.inf, low), np.where(high > theirs.high, np.inf, high)
    if ((x == 0) & ((low > 0) | (high < 0))).any():
        return None
    ends = np.sort(np.stack([low / x, high / x]), axis=0)
    least = np.where(x == 0, -np.inf, ends[0]).max(axis=axis)
    most = np.where(x == 0, np.inf, ends[1]).min(axis=axis)
    if not np.all(least <= most):
        return None
    found = np.where((least <= 1) & (most >= 1), 1.0, (least + most) / 2)
    return (
        found if np.isfinite(found).all() and (np.abs(found - 1) > FLOAT32_EPSILON).any() else None
    )
