"""Names a cause only if applying it reproduces the kernel's numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from qparity._aten.oracles.arrays import numbers
from qparity._aten.oracles.call import Call
from qparity._aten.oracles.judging import judge
from qparity._trace import Examined

# An id of docs/causes.md, what the kernel does, and the value that this gives.
Hypothesis = tuple[str, str, Any]
# Some factor explains any single value.
_FEWEST_FOR_A_FIT = 8
# What a kernel may do in place of rounding to the nearest integer, with ties to even.
ROUNDINGS: list[tuple[str, str, Callable[[Any], Any]]] = [
    ("tie-rounding", "rounds ties away from zero", lambda x: np.trunc(x + np.copysign(0.5, x))),
    ("tie-rounding", "rounds ties up", lambda x: np.floor(x + 0.5)),
    ("tie-rounding", "rounds ties down", lambda x: np.ceil(x - 0.5)),
    ("tie-rounding", "rounds ties towards zero", lambda x: np.copysign(np.ceil(abs(x) - 0.5), x)),
    ("rounding-mode", "truncates", np.trunc),
    ("rounding-mode", "rounds down", np.floor),
    ("rounding-mode", "rounds up", np.ceil),
]


def explain(examined: Examined, result: Any, bound: Any, hypotheses: Iterable[Hypothesis]) -> bool:
    """Whether any fits. If two causes do, neither is named."""
    assert examined.finding
    fitting: dict[str, str] = {}
    for cause, words, value in hypotheses:
        if not judge(result, value, bound).finding:
            fitting.setdefault(cause, words)
    if fitting:
        examined.finding.cause = next(iter(fitting)) if len(fitting) == 1 else ""
        examined.finding.explanation = "the kernel " + ", or ".join(fitting.values())
    return bool(fitting)


def fitted_gain(result: Any, part: Any, rest: Any, bound: Any) -> float | None:
    """The roundest factor with which `part`, added to `rest`, gives the stored array `result`."""
    actual = numbers(result).astype(np.float64)
    usable = np.isfinite(actual) & np.isfinite(part + rest + bound) & (part != 0)
    if np.unique(part[usable]).size < _FEWEST_FOR_A_FIT:
        return None
    # The result's own rounding is between a quarter and a half of an epsilon.
    epsilon = 2.0**-7 if result.dtype.kind == "u" else np.finfo(result.dtype).eps
    spacing = np.ldexp(float(epsilon), np.frexp(actual)[1] - 1)
    centre = ((actual - rest) / part)[usable]
    reach = ((bound + spacing / 2) / np.abs(part))[usable]
    clear = actual[usable] != 0
    if not clear.any():
        return None
    estimate = ((centre - reach)[clear].max() + (centre + reach)[clear].min()) / 2
    for digits in range(7):
        gain = 1 + float(f"{estimate - 1:.{digits}e}")
        if gain != 1 and not judge(result, gain * part + rest, bound * max(1, abs(gain))).finding:
            return gain
    return None


def judge_with_gain(
    call: Call, result: Any, value: Any, bound: Any, oracle: str = "formula"
) -> Examined:
    """Judges a stored array, and tries the hypotheses that suit any op."""
    examined = judge(result, value, bound, oracle)
    if not examined.finding or np.shape(value) != result.shape or numbers(result).dtype.kind != "f":
        return examined
    gradient = "backward" in call.name
    if gradient and not numbers(result).any():
        examined.finding.cause = "gradient-dropped"
        examined.finding.explanation = "the kernel gives 0 everywhere"
    elif gain := fitted_gain(result, np.asarray(value), 0.0, bound):
        examined.finding.cause = "gradient-scaled" if gradient else ""
        examined.finding.explanation = f"the kernel gives {gain:.9g} times the right result"
    return examined
