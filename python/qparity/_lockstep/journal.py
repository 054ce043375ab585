"""Writes the two dumps of a check."""

from __future__ import annotations

import json
import platform
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from qparity import _native
from qparity._arrays import FLOAT32_EPSILON, Array, floats, is_float
from qparity._frameworks.side import Side
from qparity._lockstep.noise import Row

Stored = tuple[str, Array, float]


def stored(key: str, array: Array, epsilon: float = FLOAT32_EPSILON) -> Stored:
    return key, floats(array), epsilon if is_float(array) else 0.0


def stored_bound(row: Row, whole: bool) -> list[Stored]:
    if row.bound is None:
        return []
    return [stored(f"{row.entry.key}@bound", row.bound if whole else np.asarray(row.bound.max()))]


def create(path: Path, side: Side, run_id: str, rules: _native.Rules) -> _native.Writer:
    path.parent.mkdir(parents=True, exist_ok=True)
    framework = f"{side.framework} {sys.modules[side.framework].__version__}"
    where = f"Python {platform.python_version()}, {platform.platform()}, {side.device()}"
    properties = {"framework": framework, "machine": where}
    if errors := side.product_errors():
        properties["product_errors"] = json.dumps(errors)
    return _native.Writer(path, side.name, run_id, rules, properties)


class Journal:
    def __init__(self, folder: Path, sides: list[Side], rules: _native.Rules) -> None:
        run_id = _native.new_run_id()
        self._writers = [create(folder / f"{side.name}.h5", side, run_id, rules) for side in sides]

    def append(self, step: int, training: bool, rows: Iterable[Row], whole: bool) -> None:
        """With `whole`, each element's bound is kept, and otherwise each tensor's largest."""
        tensors: list[list[Stored]] = [[], []]
        for row in {row.entry.key: row for row in rows}.values():
            for side, array in enumerate(row.values):
                tensors[side].append(stored(row.entry.key, array))
            tensors[0] += stored_bound(row, whole)
        for writer, own in zip(self._writers, tensors, strict=True):
            writer.append(step, training, own)

    def close(self, finished: bool) -> None:
        for writer in self._writers:
            writer.close() if finished else writer.abandon()
