"""Hypotheses about parameters, observers and other state."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from qparity._arrays import Array, is_float, largest, same
from qparity._causes.case import Case, Cause, close
from qparity._keys import is_within, layer_of, name_of
from qparity._native import Phase
from qparity._pairing import class_name
from qparity._quantizers.audit import SideRun


def start(case: Case) -> Cause | None:
    if case.phase != Phase.START:
        return None
    hidden = getattr(case.modules[0], "_non_persistent_buffers_set", ())
    if case.step == 0 and name_of(case.key) in hidden:
        said = f"{case.key} is a buffer that state_dict() leaves out, so a checkpoint loses it"
        return Cause("not-in-checkpoint", said)
    if case.step == 0:
        return Cause("start-values", "the models start from different state")
    return Cause("", "before_step left the models in different state")


def trained_statistic(case: Case) -> Cause | None:
    key = case.key.removesuffix(".grad")
    pairing = case.side_runs[0].pairing
    keys = [key, next((other for other, own in pairing.state.items() if own == key), "")]
    tensors = [each.side.tensors().get(own) for each, own in zip(case.side_runs, keys, strict=True)]
    if case.phase not in (Phase.BACKWARD, Phase.END) or any(each is None for each in tensors):
        return None
    trained = [each.side.needs_gradient(t) for each, t in zip(case.side_runs, tensors, strict=True)]
    if trained[0] == trained[1]:
        return None
    side = trained.index(True)
    if name_of(key) in ("weight", "bias"):
        return Cause("update-skipped", f"{case.names[1 - side]} does not train {key}")
    return Cause("statistics-trained", f"{case.names[side]} lets the optimizer move {key}", side)


def _has_moved(side_run: SideRun, layer: str) -> bool:
    after = side_run.trace.values
    return any(
        not same(before, after.get(key, before))
        for key, before in side_run.start.items()
        if layer_of(key) == layer
    )


def widened_range(case: Case) -> Cause | None:
    """In the range itself, or in the scale that a stock quantizer takes from it."""
    values = case.row.values
    observer = f"{case.layer}.activation_post_process"
    low, high = (case.trace.values.get(f"{observer}/{end}_val") for end in ("min", "max"))
    for side in (0, 1) if case.phase == Phase.OBSERVE else ():
        widened = [end(values[1 - side], 0) for end in (np.minimum, np.maximum)]
        if low is not None and high is not None and name_of(case.key) == "scale":
            stretch = (np.maximum(high, 0) - np.minimum(low, 0)) / (high - low)
            widened = [values[1 - side] * stretch]
        if any(close(values[side], each) and not close(values[1 - side], each) for each in widened):
            text = f"{case.names[side]} stretches the range to include 0"
            return Cause("range-includes-zero", text)
    return None


def mode(case: Case) -> Cause | None:
    # A layer that both sides keep frozen is in eval mode, whatever the step's.
    training = case.training and any(getattr(each, "training", True) for each in case.modules)
    x = case.trace.used(f"{case.layer}/input")
    # A slow rate may not move a half type.
    if any(isinstance(each, float) for each, _ in case.constants):
        return None
    if case.phase == Phase.OBSERVE:
        moved = [_has_moved(each, case.layer) for each in case.side_runs]
        still = moved.index(False) if moved[0] != moved[1] else None
    elif "Dropout" in class_name(case.modules[0]) and x is not None:
        still = case.lone(lambda value: same(value, x))
    else:
        return None
    if still is None:
        return None
    wrong = still if training else 1 - still
    name = case.names[wrong]
    if case.is_norm_or_dropout:
        mode = "evaluation" if training else "training"
        return Cause("mode-frozen", f"{name} stays in {mode} mode", wrong)
    if training:
        return Cause("observer-not-updated", f"{name} leaves its state as it found it", wrong)
    return Cause("observer-updated-in-eval", f"{name} updates its state during evaluation", wrong)


def norm_momentum(case: Case) -> Cause | None:
    momentum = getattr(case.modules[0], "momentum", None)
    if name_of(case.key) != "running_mean" or not isinstance(momentum, float):
        return None
    moves = [each.astype(np.float64) - case.before[case.key] for each in case.row.values]
    ratio = float(moves[1] @ moves[0] / max(moves[0] @ moves[0], 1e-300))
    if not np.allclose(moves[1], ratio * moves[0], atol=1e-2 * largest(moves[1] - moves[0])):
        return None
    if momentum == getattr(case.modules[1], "momentum", None):
        for side, twice in enumerate((1 / (2 - momentum), 2 - momentum)):
            if abs(ratio - twice) < 1e-4:
                return _updated_twice(case, side)
    text = f"{case.names[1]} behaves as if momentum were {ratio * momentum:.3g}, not {momentum:g}"
    return Cause("attribute-changed", text)


def moving_rate(case: Case) -> Cause | None:
    x = case.trace.used(f"{case.layer}/input")
    if case.phase != Phase.OBSERVE or x is None or case.side_runs[0].calls(case.layer) != 1:
        return None
    seen = [largest(x), float(x.max()), float(x.min())]
    for key, before in case.before.items():
        values = [each.trace.values.get(key) for each in case.side_runs]
        if (
            layer_of(key) != case.layer
            or before.size != 1
            or values[0] is None
            or values[1] is None
        ):
            continue
        old, new = float(before.item()), np.array([values[0].item(), values[1].item()])
        # new = rate * old + (1 - rate) * m, or Paddle's new = rate * old + m.
        fits = [(new - m) / (old - m) for m in seen if m != old]
        fits += [(new - m) / old for m in (1.0, seen[0]) if old != 0]
        for m, side in itertools.product((1.0, seen[0]), (0, 1)) if old != 0 else ():
            rate = (new[1 - side] - m) / old
            # It has to explain the gap: any rate fits a state that hardly moves.
            reach = min(1e-6 * abs(new[side]), 1e-2 * abs(new[0] - new[1]))
            if 0 < rate < 1 and abs(rate * new[1 - side] + m - new[side]) < reach:
                return _updated_twice(case, side)
        for rates in fits:
            plain = np.round(rates, 4)
            if np.abs(rates - plain).max() < 2e-6 and plain.min() > 0 and plain.max() < 1:
                for side in (0, 1):
                    if abs(plain[side] - plain[1 - side] ** 2) < 1e-6:
                        return _updated_twice(case, side)
                if plain[0] != plain[1]:
                    text = f"{case.names[1]} behaves as if rate were {plain[1]:g}, not {plain[0]:g}"
                    return Cause("moving-rate", text)
    return None


def _updated_twice(case: Case, side: int) -> Cause:
    return Cause("observer-updated-twice", f"{case.names[side]} updates its state twice", side)


def recomputed(case: Case) -> Cause | None:
    """A second update moves an average by the first one's step, times its own weight."""
    again = [case.layer in each.trace.unframed for each in case.side_runs]
    if case.phase != Phase.OBSERVE or again[0] == again[1] or case.key not in case.before:
        return None
    side = again.index(True)
    twice, once = (case.row.values[each].astype(np.float64) for each in (side, 1 - side))
    rates = [each for each in vars(case.modules[side]).values() if isinstance(each, float)]
    for rate in (weight for each in rates if 0 < each < 1 for weight in (each, 1 - each)):
        expected = once + rate * (once - case.before[case.key])
        if largest(expected - twice) <= min(1e-6 * largest(once), largest(once - twice) / 8):
            said = "updates its state again when a checkpoint recomputes the layer"
            return Cause("observer-updated-twice", f"{case.names[side]} {said}", side)
    return None


def scale_formula(case: Case) -> Cause | None:
    """The scale is all the state that differs, and nothing earlier explains it."""
    rest = [key for key in case.before if is_within(layer_of(key), case.layer) and key != case.key]
    if case.phase != Phase.OBSERVE or name_of(case.key).lstrip("_") != "scale":
        return None
    own, other = (each.trace.values for each in case.side_runs)
    if not all(key in own and key in other and close(own[key], other[key]) for key in rest):
        return None
    # With no other state, the scale may just as well be a moving average that has another rate.
    if not rest and not any(_has_fixed_ratio(case, end) for end in (np.max, np.min)):
        return None
    return Cause("scale-formula", "the sides see the same range, and take other scales from it")


def _has_fixed_ratio(case: Case, end: Callable[[Array], Any]) -> bool:
    """On both sides, the scale is an end of the input's range over a whole or half number."""
    x = case.trace.used(f"{case.layer}/input")
    if x is None or case.row.values[0].size != 1:
        return False
    halves = np.array([2 * abs(end(x) / each.item()) for each in case.row.values])
    return bool(halves.min() >= 1 and np.allclose(halves, np.rint(halves), rtol=1e-6, atol=0))


def stale_scale(case: Case) -> Cause | None:
    if case.phase != Phase.FORWARD or not case.is_own:
        return None
    levels = [np.unique(np.abs(each[each != 0])).astype(np.float64) for each in case.row.values]
    if not all(0 < len(each) <= 512 for each in levels):
        return None
    for key, before in case.before.items():
        after = case.trace.values.get(key)
        if not is_within(layer_of(key), case.layer) or after is None or after.size != 1:
            continue
        if before.size != 1 or not is_float(before) or not after.item() or close(before, after):
            continue
        ratio = before.item() / after.item()
        for side in (0, 1):
            spacing = np.diff(levels[1 - side], prepend=0).min() * ratio
            steps = levels[side] / spacing
            fresh = levels[side] / (spacing / ratio)
            # Any number is a whole multiple of a small enough spacing.
            if (
                steps.max() <= 1024
                and close(steps, np.rint(steps))
                and not close(fresh, np.rint(fresh))
            ):
                text = f"{case.names[side]} rounds with the scale from before the update"
                return Cause("stale-scale", text, side)
    return None
