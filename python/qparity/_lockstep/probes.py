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

from qparity._arrays import FLOAT32_EPSILON, Array, is_whole, largest, same
from qparity._causes.modules import settings_of
from qparity._keys import ROOT, is_within, layer_of, name_of
from qparity._lockstep.audit import Witness
from qparity._lockstep.noise import Row
from qparity._lockstep.snapshot import Snapshot
from qparity._native import Entry, Phase

_VALUES = 2048
_MOST_CHANNELS = 128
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


class _Bench:
    """One side's module on its own. Each run leaves it as it was."""

    def __init__(self, witness: Witness, layer: str, data: Array) -> None:
        self.side = witness.side
        self.module = witness.module(layer)
        path = witness.own_path(layer) or ROOT
        self._parts = [each for at, each in witness.modules.items() if is_within(at, path)]
        self._state = {
            key: each for key, each in self.side.tensors().items() if is_within(layer_of(key), path)
        }
        self._snapshot = Snapshot(self.side, path)
        self._ends = np.array([min(data.min(), 0), max(data.max(), 0)], np.float64)
        self._shape = [1] * (max(data.ndim, 2) - 1)
        # A kernel may trust its input to have as many channels as its state.
        for channels in {math.prod(each.shape) for each in self._state.values()} - {0, 1}:
            self._shape[data.shape[:-1].index(channels)] = channels
            if channels > _MOST_CHANNELS:
                raise ValueError("too large to probe")

    def ramp(self) -> Array:
        return np.linspace(self._ends[0], self._ends[1], _VALUES)

    def run(self, values: Array, reach: float = 1, state: float = 1, frozen: bool = False) -> Array:
        """The data's extremes, times `reach`, stand between the values, so that the range is the
        same for any values and in any group of them. `state` multiplies the state."""
        row = np.empty((_VALUES // 2, 4), np.float32)
        row[:, :2] = self._ends * reach
        row[:, 2:] = np.resize(values, _VALUES).reshape(-1, 2)
        x = np.broadcast_to(row.ravel(), (*self._shape, row.size))
        try:
            for key, tensor in self._state.items():
                array = self.side.to_array(tensor)
                if frozen and name_of(key) == "observer_enabled":
                    self.side.assign(tensor, np.zeros_like(array))
                elif state != 1 and not is_whole(array):
                    self.side.assign(tensor, array.astype(np.float64) * state)
            for part in self._parts if frozen else []:
                part.training = False
            with self.side.running(False):
                y = self.side.to_array(self.module(self.side.from_array(x)))
        finally:
            self._snapshot.restore()
        return y.reshape(x.size // row.size, -1, 4)[0, :, 2:].ravel()[: len(values)]


def _spacing(outputs: Array) -> float | None:
    """Of evenly spaced levels."""
    levels = np.unique(outputs).astype(np.float64)
    if not 3 <= len(levels) <= _VALUES // 2 or not np.isfinite(levels).all():
        return None
    spacing = float((levels[-1] - levels[0]) / (len(levels) - 1))
    return spacing if np.allclose(np.diff(levels), spacing, rtol=1e-2, atol=0) else None


def _ties(outputs: Array) -> Array:
    levels = np.unique(outputs).astype(np.float64)
    return np.asarray((levels[1:] + levels[:-1]) / 2)[1:-1]


def _exact_grids(bench: _Bench, spacing: float) -> Iterator[tuple[float, float, float]]:
    """Searches for a `reach` and a `state` at which the spacing is a power of two. Only there is
    a tie exact in every way of writing x / scale."""
    for target in (2.0 ** math.ceil(math.log2(spacing)), 2.0 ** math.floor(math.log2(spacing))):
        for moves_state, low, high in ((False, 1.0, 4096.0), (True, 0.25, 4.0)):
            for _ in range(60):
                factor = math.sqrt(low * high)
                knobs = factor, factor if moves_state else 1.0
                outputs = bench.run(bench.ramp() * knobs[1], *knobs)
                found = _spacing(outputs) or math.inf
                if found == target and is_whole(outputs / target):
                    yield (*knobs, target)
                    return
                low, high = (factor, high) if found < target else (low, factor)


def _rows(layer: str, x: Array, outputs: list[Array], bound: float) -> list[Row]:
    def entry(name: str) -> Entry:
        return Entry(f"{layer}/probe.{name}", layer, Phase.FORWARD)

    return [
        Row(entry("input"), (x, x)),
        Row(entry("output"), (outputs[0], outputs[1]), np.asarray(bound)),
    ]


def _probe_ties(benches: list[_Bench], layer: str, spacing: float) -> Probe | None:
    ties = _ties(benches[0].run(benches[0].ramp()))
    if len(ties) == 0 or np.allclose(*(each.run(ties) for each in benches), atol=spacing / 4):
        return None
    for reach, state, exact in _exact_grids(benches[0], spacing):
        ties = _ties(benches[0].run(benches[0].ramp() * state, reach, state))
        outputs = [each.run(ties, reach, state) for each in benches]
        rules = [
            [name for name, rule in _TIE_RULES.items() if _follows(rule, ties / exact, y / exact)]
            for y in outputs
        ]
        # A side whose scale is a rounding error away leans one way at every tie.
        exact_on_both = all(is_whole(y / exact) for y in outputs)
        if exact_on_both and len(ties) >= 2 and all(rules) and not set(rules[0]) & set(rules[1]):
            said = [
                f"{each.side.name} rounds ties {rule[0]}"
                for each, rule in zip(benches, rules, strict=True)
            ]
            return Probe(
                _rows(layer, ties, outputs, exact / 4), "tie-rounding", ", and ".join(said)
            )
    return None


def _follows(rule: Callable[[Array], Array], positions: Array, levels: Array) -> bool:
    # A correct formula that multiplies by a reciprocal misses a few ties.
    return bool(np.mean(np.abs(rule(positions) - levels) < 0.25) >= 0.9)


def _probe_infinity(benches: list[_Bench], layer: str, spacing: float) -> Probe | None:
    x = np.array([np.inf, -np.inf, *benches[0].ramp()[2:]])
    outputs = [each.run(x, frozen=True) for each in benches]
    # A side that takes its range from the input has no finite answer, and need not have.
    if not np.isfinite(outputs).all() or not np.allclose(
        outputs[0][2:], outputs[1][2:], atol=2 * spacing
    ):
        return None
    rows = _rows(layer, x[:2], [each[:2] for each in outputs], 2 * spacing)
    return Probe(rows, "infinity-not-clamped", "the sides give an infinite input different levels")


class Prober:
    """Probes each quantizer once, and again whenever its settings change."""

    def __init__(self) -> None:
        self._settings: dict[str, Any] = {}
        self.probed: set[str] = set()

    def probes(self, witnesses: list[Witness]) -> Iterator[Probe]:
        trace = witnesses[0].trace
        for layer in trace.calls if trace.epsilon == FLOAT32_EPSILON else ():
            x, y = trace.used(f"{layer}/input"), trace.values.get(f"{layer}/output")
            if x is None or y is None or x.shape != y.shape or same(x, y) or not largest(x):
                continue
            settings = [settings_of(each.module(layer), "training") for each in witnesses]
            if self._settings.get(layer) == settings or not all(
                each.calls(layer) for each in witnesses
            ):
                continue
            self._settings[layer] = settings
            yield from self._probe(witnesses, layer, x)

    def _probe(self, witnesses: list[Witness], layer: str, data: Array) -> list[Probe]:
        # Most modules are no quantizers, and may refuse the built input in any way.
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            benches = [_Bench(witness, layer, data) for witness in witnesses]
            if spacing := _spacing(benches[0].run(benches[0].ramp())):
                found = [probe(benches, layer, spacing) for probe in (_probe_ties, _probe_infinity)]
                self.probed.add(layer)
                return [each for each in found if each is not None]
        return []
