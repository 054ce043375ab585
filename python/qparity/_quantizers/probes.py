"""Feeds both sides' quantizers what real data seldom holds: exact ties and infinities.

A quantizer is any module that answers a ramp with evenly spaced levels.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from qparity._arrays import Array, is_whole, largest, same
from qparity._causes.modules import settings_of
from qparity._keys import is_within, layer_of, name_of
from qparity._native import Entry, Phase
from qparity._outside import restoring_outside
from qparity._pairing import class_name
from qparity._quantizers.audit import Doubt, SideRun
from qparity._quantizers.bench import VALUES, Bench, layouts
from qparity._row import Row

_LEAST_TIES = 120
_TIE_RULES: dict[str, Callable[[Array], Array]] = {
    "to even": np.rint,
    "away from zero": lambda u: np.trunc(u + np.copysign(0.5, u)),
    "up": np.ceil,
    "down": np.floor,
    "towards zero": np.trunc,
    "to odd": lambda u: 2 * u - np.rint(u),
}


@dataclasses.dataclass
class Probe:
    """The built input and both sides' answers, and what a difference between them means."""

    rows: list[Row]
    cause: str
    explanation: str


def _levels(outputs: Array) -> Array:
    """`x + (level - x).detach()` gives a level with a rounding error where it clips."""
    values = np.unique(outputs).astype(np.float64)
    return np.asarray(values[~(np.diff(values, prepend=-np.inf) < 1e-5 * largest(values))])


def _spacing(outputs: Array) -> float | None:
    """Of evenly spaced levels."""
    levels = _levels(outputs)
    if not 3 <= len(levels) <= VALUES // 2 or not np.isfinite(levels).all():
        return None
    spacing = float((levels[-1] - levels[0]) / (len(levels) - 1))
    return spacing if np.allclose(np.diff(levels), spacing, rtol=1e-2, atol=0) else None


def _ties(outputs: Array) -> Array:
    levels = _levels(outputs)
    return np.asarray((levels[1:] + levels[:-1]) / 2)[1:-1]


def _knobs_for(bench: Bench, spacing: float, state: float | None) -> tuple[float, float] | None:
    """A `reach` and a `state` that give just this spacing. Without a state, the two are one."""
    low, high = (1.0, 4096.0) if state else (0.25, 4.0)
    for _ in range(40):
        factor = math.sqrt(low * high)
        outputs = bench.run(bench.ramp() * factor, factor, state or factor)
        found = _spacing(outputs) or math.inf
        if found == spacing and is_whole(outputs / spacing):
            return factor, state or factor
        low, high = (factor, high) if found < spacing else (low, factor)
    return None


def _exact_grids(
    benches: list[Bench], spacing: float
) -> Iterator[tuple[list[tuple[float, float]], float]]:
    """Each side's knobs for a spacing that is a power of two. Only there is a tie exact in every
    way of writing x / scale."""
    above = 2.0 ** math.ceil(math.log2(spacing))
    searches = [(target, state) for target in (above, above / 2) for state in (1.0, None)]
    # Rounding inside a quantizer may skip a spacing, unless its state is a little different.
    searches += [(2 * above, 1 + attempt / 100) for attempt in range(1, 9)]
    for target, state in searches:
        if own := _knobs_for(benches[0], target, state):
            if theirs := _knobs_for(benches[1], target, state):
                yield [own, theirs], target


def _rows(layer: str, x: Array, outputs: list[Array], bound: float) -> list[Row]:
    def entry(name: str) -> Entry:
        return Entry(f"{layer}/probe.{name}", layer, Phase.FORWARD)

    return [
        Row(entry("input"), (x, x)),
        Row(entry("output"), (outputs[0], outputs[1]), np.asarray(bound)),
    ]


def _may_differ_at_ties(benches: list[Bench], spacing: float) -> bool:
    """A quick screen. On an arbitrary grid few ties are exact, so few levels need more grids."""
    tried, factor = 0, 1.0
    while tried < _LEAST_TIES:
        ties = _ties(benches[0].run(benches[0].ramp() * factor, factor, factor))
        if len(ties) == 0:
            return False
        outputs = (each.run(ties, factor, factor) for each in benches)
        if not np.allclose(*outputs, atol=spacing / 4):
            return True
        tried, factor = tried + max(len(ties), 8), factor * 1.037
    return False


def _probe_ties(benches: list[Bench], layer: str, spacing: float) -> Probe | None:
    if not _may_differ_at_ties(benches, spacing):
        return None
    for knobs, exact in _exact_grids(benches, spacing):
        ties = _ties(benches[0].run(benches[0].ramp() * knobs[0][0], *knobs[0]))
        # On a coarse grid the ramp may reach too few levels.
        if len(ties) < 2:
            continue
        outputs = [each.run(ties, *own) for each, own in zip(benches, knobs, strict=True)]
        rules = [
            [name for name, rule in _TIE_RULES.items() if _follows(rule, ties / exact, y / exact)]
            for y in outputs
        ]
        # A side whose scale is a rounding error away leans one way at every tie.
        exact_on_both = all(is_whole(y / exact) for y in outputs)
        if exact_on_both and all(rules) and not set(rules[0]) & set(rules[1]):
            said = [
                f"{each.side.name} rounds ties {rule[0]}"
                for each, rule in zip(benches, rules, strict=True)
            ]
            return Probe(
                _rows(layer, ties, outputs, exact / 4), "tie-rounding", ", and ".join(said)
            )
        break
    return None


def _follows(rule: Callable[[Array], Array], positions: Array, levels: Array) -> bool:
    # A correct formula that multiplies by a reciprocal misses a few ties.
    return bool(np.mean(np.abs(rule(positions) - levels) < 0.25) >= 0.9)


def _probe_infinity(benches: list[Bench], layer: str, spacing: float) -> Probe | None:
    x = np.array([np.inf, -np.inf, *benches[0].ramp()[2:]])
    outputs, refusals = [], []
    for each in benches:
        try:
            outputs.append(each.run(x, frozen=True))
        except Exception as error:
            refusals.append(error)
    # The same kind of refusal on both sides is an answer, on which they agree.
    if refusals and (outputs or len({*map(type, refusals)}) > 1):
        raise refusals[0]
    # A side that takes its range from the input has no finite answer, and need not have.
    if not outputs or not np.isfinite(outputs).all():
        return None
    if not np.allclose(outputs[0][2:], outputs[1][2:], atol=2 * spacing):
        return None
    rows = _rows(layer, x[:2], [each[:2] for each in outputs], 2 * spacing)
    return Probe(rows, "infinity-not-clamped", "the sides give an infinite input different levels")


def _may_quantize(x: Array, y: Array) -> bool:
    """By what a module made of its real input: it merged values, and kept their order within the
    tensor, a channel or a group."""
    distinct = [len(np.unique(each.flat[:4096])) for each in (x, y)]
    # Among few values, none need meet.
    if distinct[0] >= 256 and distinct[1] > 0.99 * distinct[0]:
        return False
    lanes = [(x.flat[:16], y.flat[:16]), (x[(0,) * (x.ndim - 1)], y[(0,) * (x.ndim - 1)])]
    lanes += [(x.take(0, axis), y.take(0, axis)) for axis in range(x.ndim) if x.ndim > 1]
    for given, made in lanes:
        ordered = made.ravel()[np.argsort(given, axis=None)]
        if ordered.size >= 4 and (ordered[1:] >= ordered[:-1]).all() and ordered[0] < ordered[-1]:
            return True
    return False


def _can_run_alone(side_run: SideRun, layer: str) -> bool:
    runs = side_run.side.runs_modules and side_run.module(layer) is not None
    runs = bool(side_run.trace.stand_ins.get(side_run.own_path(layer) or "", runs))
    return bool(side_run.calls(layer)) and runs


class Prober:
    """Probes each quantizer once, and again whenever its settings change."""

    def __init__(self) -> None:
        self._settings: dict[str, Any] = {}
        self.probed: set[str] = set()

    def probes(
        self, side_runs: list[SideRun], doubt: Doubt, only: str | None = None
    ) -> Iterator[Probe]:
        trace = side_runs[0].trace
        failed: list[str] = []
        # In the order of their outputs, so that a quantizer comes before what wraps it.
        for key in [key for key in trace.entries if name_of(key) in ("output", "output.0")]:
            layer = layer_of(key)
            # Each mode has a program of its own.
            ignored = () if any(each.trace.stand_ins for each in side_runs) else ("training",)
            settings = [settings_of(each.module(layer), *ignored) for each in side_runs]
            if only not in (None, layer) or self._settings.get(layer) == settings:
                continue
            x, y = trace.used(trace.input_key(layer)), trace.values.get(key)
            if x is None or y is None or x.shape != y.shape or same(x, y) or not largest(x):
                continue
            if not all(_can_run_alone(each, layer) for each in side_runs):
                continue
            # Paddle's kernels trust their indices, so another shape may end the process.
            if any(each.side.framework == "paddle" for each in side_runs):
                named = "quant" in (layer + class_name(side_runs[0].module(layer))).lower()
                if not (named or _may_quantize(x, y)):
                    continue
            half = any(each.has_half_state(layer) for each in side_runs)
            if half and not all(each.side.framework == "torch" for each in side_runs):
                continue
            self._settings[layer] = settings
            with np.errstate(all="ignore"), contextlib.ExitStack() as stack:
                for each in side_runs:
                    inner = (m for path, m in each.modules.items() if is_within(path, layer))
                    stack.enter_context(restoring_outside(each.side, inner))
                # A half type has too few digits for a ramp.
                for each in side_runs if half else ():
                    stack.enter_context(each.side.in_float32(each.module(layer)))
                found, failure = self._probe(side_runs, layer, x, y)
            # It may well refuse the other type.
            failure = None if half else failure
            yield from found
            if failure is not None and not any(is_within(each, layer) for each in failed):
                failed.append(layer)
                doubt(
                    f"{layer}/probe.output",
                    f"{layer} seems to be a quantizer, but raised {type(failure).__name__} when it "
                    "was fed ties and infinities; let it take any values on its own, or name "
                    f"{layer}/probe.output in `accept`",
                )

    def _probe(
        self, side_runs: list[SideRun], layer: str, x: Array, y: Array
    ) -> tuple[list[Probe], Exception | None]:
        """Gives the probes, and the error that kept a quantizer from one of them."""
        found: list[Probe] = []
        failure, has_levels = None, False
        for layout in layouts(x.shape):
            try:
                benches = [Bench(each, side_runs[0], layer, x, layout) for each in side_runs]
                if spacing := _spacing(benches[0].run(benches[0].ramp())):
                    has_levels = True
                    for probe in (_probe_ties, _probe_infinity):
                        found += filter(None, [probe(benches, layer, spacing)])
                    self.probed.add(layer)
                    return found, None
                if layout is None:
                    break
                # It took the input. Levels that are uneven, or differ by group, have no probe.
                failure = failure if has_levels else None
            except Exception as error:
                # Most modules refuse an input of another shape, so that alone says nothing.
                if not has_levels and not _may_quantize(x, y):
                    break
                failure = error
        return found, failure
