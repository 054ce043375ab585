"""Writes the two dumps of a check."""

from __future__ import annotations

import contextlib
import json
import platform
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from qparity import _folder, _interrupts, _native, _progress
from qparity._arrays import Array, native, numpy_type, same
from qparity._debug import Evidence
from qparity._frameworks.side import Side
from qparity._keys import JSON, ROOT
from qparity._result import Result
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
        self.folder = folder
        # How many both dumps hold.
        self.steps = 0
        self._sides = sides
        self._rules = rules
        self._writers: list[_native.Writer] = []
        folder.mkdir(parents=True, exist_ok=True)

    def _opened(self) -> list[_native.Writer]:
        if not self._writers:
            _folder.require_replaceable(self.folder)
            _folder.remove_stale_files(self.folder)
            paths = [self.folder / f"{name}.h5" for name in self._sides]
            try:
                for path, (name, properties) in zip(paths, self._sides.items(), strict=True):
                    more = properties | self._more
                    self._writers.append(create(path, name, self.run_id, self._rules, more))
            except _native.Error:
                # On a full disk, an earlier AGREE must not stand in place of this verdict.
                for path in paths[len(self._writers) :]:
                    _native.check_target(path)
                    path.unlink(missing_ok=True)
                raise
        return self._writers

    def append(self, step: int, training: bool, tensors: list[list[Stored]]) -> None:
        _interrupts.catch_up()
        with _interrupts.deferred():
            for writer, own in zip(self._opened(), tensors, strict=True):
                writer.append(step, training, own)
            self.steps += 1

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


class Keeper(Protocol):
    journal: Journal | None
    evidence: Evidence

    def close(self, verdict: _native.Verdict, summary: list[tuple[str, str]]) -> None: ...


def conclude(
    keeper: Keeper, verdict: _native.Verdict, run: Callable[[], list[tuple[str, str]]]
) -> Result:
    """`run` takes the steps, which fill `verdict`, and gives the summary."""
    with _closing(keeper, verdict):
        summary = run()
        _interrupts.catch_up()
        return _close(keeper, verdict, summary)


def _close(keeper: Keeper, verdict: _native.Verdict, summary: list[tuple[str, str]]) -> Result:
    folder = None if keeper.journal is None else keeper.journal.folder
    _progress.stage("closing")
    with _interrupts.deferred():
        result = Result(verdict, folder, summary, evidence=keeper.evidence)
        keeper.close(verdict, summary)
        if folder is not None:
            _folder.write_verdict(folder, result)
    return result


@contextlib.contextmanager
def _closing(keeper: Keeper, verdict: _native.Verdict) -> Iterator[None]:
    """After Ctrl-C the dumps end with their last whole step."""
    journal = keeper.journal
    try:
        try:
            yield
        except Exception:
            _interrupts.catch_up()
            raise
    except KeyboardInterrupt:
        if journal is not None and not keeper.evidence.verdict and (journal.steps or verdict.first):
            _cut_short(verdict, journal.steps)
            _close(keeper, verdict, [])
        raise
    finally:
        if journal is not None:
            journal.abandon()


def _cut_short(verdict: _native.Verdict, steps: int) -> None:
    verdict.steps, verdict.reason = steps, f"the check was interrupted in step {steps}"
    if (first := verdict.first) is None:
        verdict.reason += ", with no difference found until then; run it to its end"
        return
    if (last := [first, *verdict.later][-1].step) >= steps:
        verdict.steps = last + 1
        verdict.reason += ", which the dumps do not hold; run it again to debug that step"
    verdict.steps_after = verdict.steps - first.step - 1
