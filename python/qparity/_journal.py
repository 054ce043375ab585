"""Writes the two dumps of a check."""

from __future__ import annotations

import json
import platform
from pathlib import Path
from typing import Any

import numpy as np

from qparity import _folder, _native
from qparity._arrays import Array, native, numpy_type, same
from qparity._frameworks.side import Side
from qparity._keys import JSON, ROOT
from qparity._row import Row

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


def stored_json(name: str, value: Any) -> Stored:
    text = json.dumps(value, allow_nan=False, separators=(",", ":"))
    return stored(f"{ROOT}/{name}{JSON}", np.frombuffer(text.encode(), np.uint8))


def stored_bound(row: Row, whole: bool) -> list[Stored]:
    if (bound := row.allowed()) is None:
        return []
    return [stored(f"{row.entry.key}@bound", bound if whole else np.asarray(bound.max()))]


def origin(framework: str, device: str) -> dict[str, str]:
    """What a dump says of the side that it is of."""
    where = f"Python {platform.python_version()}, {platform.platform()}, {device}"
    return {"framework": framework, "machine": where}


def origin_of(side: Side) -> dict[str, str]:
    properties = origin(side.release(), side.device())
    if errors := side.product_errors():
        properties["product_errors"] = json.dumps(errors)
    return properties


def create(
    path: Path, name: str, run_id: str, rules: _native.Rules, properties: dict[str, str]
) -> _native.Writer:
    path.parent.mkdir(parents=True, exist_ok=True)
    return _native.Writer(path, name, run_id, rules, properties)


class Journal:
    """An earlier check's files stay until this one has a step or a verdict to replace them."""

    def __init__(
        self, folder: Path, sides: dict[str, dict[str, str]], rules: _native.Rules, everything: bool
    ) -> None:
        """`sides` has each one's origin, by its name."""
        self._more = {"captured_all": "yes"} if everything else {}
        self.run_id = _native.new_run_id()
        self._folder = folder
        self._sides = sides
        self._rules = rules
        self._writers: list[_native.Writer] = []
        folder.mkdir(parents=True, exist_ok=True)

    def _opened(self) -> list[_native.Writer]:
        if not self._writers:
            _folder.require_replaceable(self._folder)
            _folder.remove_stale_files(self._folder)
            for name, properties in self._sides.items():
                path, more = self._folder / f"{name}.h5", properties | self._more
                self._writers.append(create(path, name, self.run_id, self._rules, more))
        return self._writers

    def append(self, step: int, training: bool, tensors: list[list[Stored]]) -> None:
        for writer, own in zip(self._opened(), tensors, strict=True):
            writer.append(step, training, own)

    def close(
        self,
        verdict: _native.Verdict,
        audits: list[_native.Verdict],
        summary: list[tuple[str, str]],
    ) -> None:
        lines = "".join(f"{label}\t{' '.join(text.split())}\n" for label, text in summary)
        for writer, audit in zip(self._opened(), audits, strict=True):
            writer.keep(verdict)
            writer.keep_audit(audit, _native.without_local_paths(lines))
            writer.close()

    def abandon(self) -> None:
        """Dumps that are still open then count as cut off."""
        for writer in self._writers:
            writer.abandon()
