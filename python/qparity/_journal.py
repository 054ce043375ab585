"""Writes the two dumps of a check."""

from __future__ import annotations

import json
import platform
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from qparity import _folder, _native
from qparity._arrays import Array, native, numpy_type, same
from qparity._frameworks.side import Side
from qparity._row import ABSENT, Row

Stored = tuple[str, Array, str]


def stored(key: str, array: Array, dtype: str | None = None) -> Stored:
    """`dtype` names the tensor's own type, if the array has another. Nothing is rounded to it: a
    value that it lacks is an error, here or in Writer.append."""
    array = native(array)
    if dtype is None or array.dtype.name == numpy_type(dtype):
        return key, array, dtype or array.dtype.name
    with np.errstate(over="ignore", invalid="ignore"):
        cast = array.astype(numpy_type(dtype))
        # Both ways, as a comparison of two types may round, and a cast of integers may wrap.
        if not (same(cast, array) and same(cast.astype(array.dtype), array)):
            raise _native.Error(f"{key}: {dtype} cannot hold its values; name the type that it has")
    return key, cast, dtype


def stored_bound(row: Row, whole: bool) -> list[Stored]:
    if (bound := row.allowed()) is None:
        return []
    return [stored(f"{row.entry.key}@bound", bound if whole else np.asarray(bound.max()))]


def create(
    path: Path, side: Side, run_id: str, rules: _native.Rules, **more: str
) -> _native.Writer:
    path.parent.mkdir(parents=True, exist_ok=True)
    framework = f"{side.framework} {sys.modules[side.framework].__version__}"
    where = f"Python {platform.python_version()}, {platform.platform()}, {side.device()}"
    properties = {"framework": framework, "machine": where, **more}
    if errors := side.product_errors():
        properties["product_errors"] = json.dumps(errors)
    return _native.Writer(path, side.name, run_id, rules, properties)


class Journal:
    """An earlier check's files stay until this one has a step or a verdict to replace them."""

    def __init__(self, folder: Path, sides: list[Side], rules: _native.Rules) -> None:
        self._folder = folder
        self._sides = sides
        self._rules = rules
        self._writers: list[_native.Writer] = []
        folder.mkdir(parents=True, exist_ok=True)

    def _opened(self) -> list[_native.Writer]:
        if not self._writers:
            _folder.require_replaceable(self._folder)
            _folder.remove_stale_files(self._folder)
            run_id = _native.new_run_id()
            for side in self._sides:
                path = self._folder / f"{side.name}.h5"
                self._writers.append(create(path, side, run_id, self._rules))
        return self._writers

    def append(self, step: int, training: bool, rows: Iterable[Row], whole: bool) -> None:
        """With `whole`, each element's bound is kept, and otherwise each tensor's largest."""
        tensors: list[list[Stored]] = [[], []]
        for row in {row.entry.key: row for row in rows}.values():
            for side, array in enumerate(row.values):
                if array is not ABSENT:
                    tensors[side].append(stored(row.entry.key, array, row.narrow_types[side]))
            tensors[0] += stored_bound(row, whole)
        for writer, own in zip(self._opened(), tensors, strict=True):
            writer.append(step, training, own)

    def close(self, verdict: _native.Verdict) -> None:
        for writer in self._opened():
            writer.keep(verdict)
            writer.close()

    def abandon(self) -> None:
        """Dumps that are still open then count as cut off."""
        for writer in self._writers:
            writer.abandon()
