"""Did a kernel compute its call correctly? It is held to the call in float64."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from qparity import _native
from qparity._arrays import FLOAT32_EPSILON, Array, is_whole, largest
from qparity._paddle import evaluate, ops
from qparity._paddle.quantizers import FORMULAS
from qparity._trace import Call, Examined, Unreplayable, Version

# Operands are moved by this many rounding errors, and a result may be off by that many times as
# much as it then moves.
_SHAKE, _MARGIN = 4, 8
_AT_RANDOM = 3


def _wide(row: Array) -> Array:
    return row.astype(np.float64) if row.dtype.kind == "f" else row


def _shaken(rows: dict[Version, Any], epsilon: float) -> Iterator[dict[Version, Any]]:
    """The first operand up and down as a whole, which crosses a near-tie; then all at random."""
    random, first = np.random.default_rng(0), next(iter(rows), None)

    def moved(factor: Callable[[Version, Array], Any]) -> dict[Version, Any]:
        return {
            version: row if is_whole(row) else row * (1 + _SHAKE * epsilon * factor(version, row))
            for version, row in rows.items()
        }

    yield moved(lambda version, _: float(version is first))
    yield moved(lambda version, _: -float(version is first))
    for _ in range(_AT_RANDOM):
        yield moved(lambda _, row: random.uniform(-1, 1, row.shape))


def _judged(
    versions: list[Version], actual: list[Array], expected: list[Array], bounds: list[Any]
) -> tuple[_native.Finding | None, float]:
    worst = 0.0
    for version, own, value, bound in zip(versions, actual, expected, bounds, strict=True):
        dtype = version.dtype
        kind = _native.FloatType(dtype.eps, dtype.tiny, dtype.max)
        if not dtype.eps:
            own, value, kind = own.astype(np.int64), value.astype(np.int64), _native.FloatType()
        # NaN against an infinity depends on the order of the operations.
        bound = np.where(np.isfinite(own) | np.isfinite(value), np.nan_to_num(bound), np.inf)
        finding, smallest = _native.judge_call(own, value, bound.astype(np.float64), kind)
        if finding is not None:
            return finding, math.inf
        worst = max(worst, smallest if math.isfinite(smallest) else 0)
    return None, worst or math.inf


def examine(
    call: Call, rows: Mapping[Version, Any], actual: list[Array], measuring: bool = False
) -> Examined:
    """`rows` and `actual` are the call's real operands and results. Nearly all calls pass a bound
    that is tighter than their own and far cheaper, so theirs is known only when `measuring`."""
    versions = [*call.reads, *call.outputs]
    if any(each.dtype.is_complex for each in versions):
        return Examined("none")
    wide = {version: _wide(rows[version]) for version in call.reads}
    call = dataclasses.replace(call, opaque=False, quantizes=False)
    try:
        expected = evaluate.in_float64(call, wide)
    except Unreplayable:
        return Examined("none")
    if call.opaque:
        return Examined("none")
    epsilon = max(FLOAT32_EPSILON, *(each.dtype.eps for each in versions))
    with np.errstate(all="ignore"):
        bounds = [16 * epsilon * largest(each) * (each.dtype.kind == "f") for each in expected]
        finding, smallest = _judged(call.outputs, actual, expected, bounds)[0], math.inf
        if finding is not None or measuring:
            bounds = _by_sensitivity(call, wide, expected, epsilon)
            finding, smallest = _judged(call.outputs, actual, expected, bounds)
    return Examined("formula" if call.op.name in FORMULAS else "float64", finding, smallest)


def _by_sensitivity(
    call: Call, rows: dict[Version, Any], expected: list[Array], epsilon: float
) -> list[Any]:
    """A sound kernel gives nearly the right result for nearly the right operands. It may also add
    its terms one by one, and the errors of equal terms do not cancel."""
    spreads = [np.zeros(each.shape) for each in expected]
    runs = (evaluate.in_float64(call, shaken) for shaken in _shaken(rows, epsilon))
    if call.op.name in FORMULAS:
        # Its scale moves with its operand, which so crosses no tie.
        nudges = (1 + sign * 2 * _SHAKE * epsilon for sign in (1, -1))
        runs = (evaluate.by_formula(call, lambda r: r.view(rows[r.version]), n) for n in nudges)
    for others in runs:
        for spread, value, other in zip(spreads, expected, others, strict=True):
            np.fmax(spread, np.abs(np.ravel(other).astype(np.float64) - value), out=spread)
    sizes = [each.size for each in (*call.reads, *call.outputs) if each.size]
    terms = 1 if call.op.name in FORMULAS else max(sizes, default=1) / min(sizes, default=1)
    # A norm's kernel scales before it subtracts the mean, and a variance may be next to nothing.
    named = ops.named(call)
    floor = named.get("epsilon") if "norm" in call.name else None
    cancelling = largest(next(iter(rows.values()))) / math.sqrt(floor) / 4 if floor else 0
    # And its gradient is a difference of terms of this size.
    factors = (named.get(name) for name in ("out_grad", "saved_variance") if floor)
    sizes_of_factors = [largest(rows[each.version]) for each in factors if each is not None]
    least = math.prod(sizes_of_factors) if sizes_of_factors else 0
    bounds = []
    for value, spread in zip(expected, spreads, strict=True):
        if value.dtype.kind != "f":
            bounds.append(np.where(spread > 0, np.inf, 0))
            continue
        usual = np.quantile(spread, 0.75) if spread.size else 0
        summing = FLOAT32_EPSILON * max(math.sqrt(terms), terms / 16) * largest(value)
        noise = _MARGIN * np.maximum(spread, usual * (1 + math.sqrt(terms) / 16))
        bounds.append(
            noise + summing + 16 * (1 + cancelling) * epsilon * max(largest(value), least)
        )
    return bounds
