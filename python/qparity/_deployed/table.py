"""The figures of a check, summed over its batches."""

from __future__ import annotations

import math

import numpy as np

from qparity import _native
from qparity._arrays import Array, is_float, largest
from qparity._deployed.pairs import Gap, gap_between


def _decibels(gap: Gap) -> float:
    if not gap.noise:
        return math.inf
    ratio = gap.signal / gap.noise
    return 10 * math.log10(ratio) if ratio > 0 else -math.inf


def _add(total: Gap, gap: Gap) -> None:
    total.size, total.off = total.size + gap.size, total.off + gap.off
    total.signal, total.noise = total.signal + gap.signal, total.noise + gap.noise


class Table:
    def __init__(self) -> None:
        # By layer and tensor: its figures, and whether it is quantized.
        self._layers: dict[str, dict[object, tuple[Gap, bool]]] = {}
        self._outputs = Gap()
        self._largest, self._same_class, self._predictions = 0.0, 0, 0

    def name(self, layer: str) -> None:
        """The rows are in the order in which their layers were first named."""
        self._layers.setdefault(layer, {})

    def add(self, layer: str, tensor: object, gap: Gap, quantized: bool) -> None:
        _add(self._layers.setdefault(layer, {}).setdefault(tensor, (Gap(), quantized))[0], gap)

    def add_outputs(self, outputs: list[tuple[Array, Array]]) -> None:
        """Of the two models, each run on its own."""
        floats = [(a, b) for a, b in outputs if a.shape == b.shape and a.size and is_float(a)]
        for a, b in floats:
            _add(self._outputs, gap_between(a, b, 0.0, None))
            self._largest = max(self._largest, largest(np.asarray(a - b)))
        for a, b in floats[:1]:
            axis = 1 if a.ndim > 3 else -1
            if a.ndim > 1 and a.shape[axis] > 1:
                same = a.argmax(axis) == b.argmax(axis)
                self._same_class += int(same.sum())
                self._predictions += same.size

    def fill(self, verdict: _native.Verdict) -> None:
        verdict.layers = [
            _native.LayerGap(
                layer,
                max(
                    (gap.off / gap.size for gap, quantized in tensors.values() if quantized),
                    default=0.0,
                ),
                any(quantized for _, quantized in tensors.values()),
                min(_decibels(gap) for gap, _ in tensors.values()),
            )
            for layer, tensors in self._layers.items()
            if tensors
        ]
        if self._outputs.size:
            figures = self._largest, _decibels(self._outputs), self._same_class, self._predictions
            verdict.outputs = _native.OutputGap(*figures)
