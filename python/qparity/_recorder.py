"""qparity.Recorder"""

from __future__ import annotations

import contextlib
import errno
import json
import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from qparity import _native
from qparity._arrays import FLOAT32_EPSILON, Array, is_float, same
from qparity._check import make_rules
from qparity._dump import Dump, PathLike, read
from qparity._frameworks import side_for
from qparity._keys import ROOT, layer_of, name_of
from qparity._lockstep import journal
from qparity._lockstep.blanks import EMPTY, has_gradient, has_output
from qparity._lockstep.noise import Row, update_bound
from qparity._lockstep.replay import Replay, dropouts
from qparity._lockstep.trace import Trace
from qparity._native import Entry, Phase
from qparity._result import Result

# By default, a model whose borders take more than this in a step has them recorded just twice.
_MOST_BORDER_BYTES = 64 << 20
_NO_ROOM = [os.strerror(each) for each in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
_JUDGED_WHOLE = (
    "some steps were judged as a whole, with wider bounds, since the dump that was followed has no "
    "modules' borders for them; record it with layers=True to have them in every step"
)


def _is_border(key: str) -> bool:
    return bool(re.search(r"(^|\.)(input\d*|output)($|[.#])", name_of(key)))


def _start_rows(own: dict[str, Array], theirs: Mapping[str, Array]) -> list[Row]:
    keyed = {f"{key}@before": array for key, array in own.items()}
    return [
        Row(Entry(key, layer_of(key), Phase.START), (array, theirs.get(key, array)))
        for key, array in keyed.items()
    ]


def _rank() -> int | None:
    torch, paddle = sys.modules.get("torch.distributed"), sys.modules.get("paddle.distributed")
    for package in (torch if torch and torch.is_available() else None, paddle):
        if package and package.is_initialized() and package.get_world_size() > 1:
            return int(package.get_rank())
    return None


class Recorder:
    """Writes a dump from your own training loop.

        with qparity.Recorder("a.h5", model, optimizer) as recorder:
            for x, target in batches:
                with recorder.step():
                    ...  # forward, backward, optimizer

    Args:
        path: The dump. An earlier one is replaced once the first step has been written. Under
            torch.distributed, `a.h5` becomes `a.rank0.h5`, `a.rank1.h5`, ...
        model: An eager torch.nn.Module or paddle.nn.Layer.
        optimizer: If given, its state is recorded and followed too.
        follow: An earlier run's dump. This run then adopts its values, in lockstep, and stores how
            far each may differ. The two must see the same batches.
        layers: Whether to record each module's inputs, outputs and gradients, with which a
            follower judges each module on its own. By default they are recorded in the first
            training and the first eval step, and in every step if they take at most 64 MiB.
            Under torch.distributed, where they differ by rank, the default is False.
        tolerance, accept: As for check, but without causes.
    """

    path: Path
    result: Result | None
    """After a run that followed another has ended: the verdict on the two."""
    error: str | None
    """Why recording stopped, if the dump could not be written. Training goes on without it."""

    def __init__(
        self,
        path: PathLike,
        model: Any,
        optimizer: Any = None,
        *,
        follow: PathLike | None = None,
        layers: bool | None = None,
        tolerance: Mapping[str, tuple[float, float]] | None = None,
        accept: Mapping[str, str] | None = None,
    ) -> None:
        self._rank = _rank()
        self.path = self._for_rank(path)
        self.result = None
        self.error = None
        self._closed = False
        self._every_step = bool(layers)
        # By mode, once a step in that mode has shown it: whether the borders are too large.
        self._too_large: dict[bool, bool] = {}
        self._notes: dict[str, None] = {}
        self._doubts: list[str] = []
        self._had_output = self._had_gradient = False
        self._layers = (self._rank is None or follow is not None) if layers is None else layers
        self._side = side_for(model, self.path.stem)
        if self._layers and not self._side.eager:
            raise ValueError("a compiled model can only be recorded with layers=False")
        self._optimizer = optimizer
        self._rules = make_rules(tolerance, accept, causes=False)
        self._step = 0
        self._leader = None if follow is None else Dump(self._for_rank(follow))
        run_id = _native.new_run_id()
        if self._leader is not None:
            if self._leader.path.resolve() == self.path.resolve():
                raise ValueError(f"{self.path} is the dump to follow; write to another path")
            if not self._layers or f"{ROOT}/output" not in {
                key.partition(".")[0] for key in self._leader
            }:
                raise ValueError(
                    f"to follow {self._leader.path}, record both runs with layers=True"
                )
            self._reader = _native.Reader(self._leader.path)
            if self._reader.rounded() and any(".low_digits" in key for key in self._leader):
                raise ValueError(f"{self._leader.path} has rounded large integers; record it again")
            run_id = self._reader.run_id()
        self._run_id = run_id
        self._writer: _native.Writer | None = None
        _native.check_target(self.path)
        # An earlier recording stays until this one has a step, which is first written beside it.
        self._target = self.path.resolve()
        self._draft = self._target.with_name(f".qparity-{_native.new_run_id()}")
        if not self.path.exists():
            try:
                self._writer = journal.create(self.path, self._side, run_id, self._rules)
            except (_native.Error, OSError) as error:
                if not any(reason in str(error) for reason in _NO_ROOM):
                    raise
                self._stop(error)

    def _stop(self, error: Exception) -> None:
        self.error, self._writer = str(error).replace(str(self._draft), str(self.path)), None
        # Not a warning, which a filter may turn into an exception.
        logging.getLogger("qparity").error("qparity has stopped recording: %s", self.error)

    def _for_rank(self, path: PathLike) -> Path:
        path = Path(path)
        return path if self._rank is None else path.with_stem(f"{path.stem}.rank{self._rank}")

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Goes around one step: a forward pass and, in training, backward and the optimizer."""
        if self._closed:
            raise ValueError("the recorder is closed")
        if self.error is not None:
            yield
            return
        side = self._side
        leader = self._leaders_step()
        before = side.state() if self._step == 0 or leader.values else {}
        types = self._types("@before") if self._step == 0 else {}
        self._adopt(leader.values, "@before")
        self._epsilon = side.state_epsilon()
        rows, epsilon = [], self._epsilon
        if self._layers:
            mode = bool(side.root.training)
            replay = Replay(side, leader, self._taps_modules(leader, mode))
            with replay.recording():
                yield
            rows = replay.rows(self._rules, self._product_errors())
            self._notes |= dict.fromkeys(replay.notes)
            self._doubts = self._doubts or replay.doubts
            outputs = {*replay.trace.outputs}
            self._had_output = self._had_output or not outputs or has_output(rows, outputs)
            self._had_gradient = self._had_gradient or has_gradient(rows)
            self._too_large.setdefault(mode, self._border_bytes(rows) > _MOST_BORDER_BYTES)
            epsilon = max(epsilon, replay.trace.epsilon)
            types |= {e.key: replay.trace.types.get(key) for key, e in replay.trace.entries.items()}
        else:
            yield
        rows += self._end_rows(rows, before, leader.values)
        self._adopt(leader.values, "@after")
        start = _start_rows(before, leader.values) if self._step == 0 else []
        self._write(start + rows, types | self._types("@after"), epsilon)

    def _taps_modules(self, leader: Trace, mode: bool) -> bool:
        if not leader.values:
            return self._every_step or not self._too_large.get(mode)
        inner = self._side.modules().keys() - {ROOT} - dropouts(self._side)
        if not inner or any(layer_of(key) in inner for key in leader.values if _is_border(key)):
            return True
        self._notes[_JUDGED_WHOLE] = None
        return False

    def _border_bytes(self, rows: list[Row]) -> int:
        return sum(row.values[0].nbytes for row in rows if _is_border(row.entry.key))

    def _end_rows(
        self, passes: list[Row], before: dict[str, Array], theirs: Mapping[str, Array]
    ) -> list[Row]:
        side, rows = self._side, []
        bounds = {row.entry.key: row.bound for row in passes if row.bound is not None}
        for key, tensor in self._tensors().items():
            other = theirs.get(f"{key}@after")
            # A follower's tensors are overwritten before the step is written.
            own = side.keep(tensor, other) if theirs else side.peek(tensor)
            entry = Entry(f"{key}@after", layer_of(key), Phase.END)
            rows.append(row := Row(entry, (own, own if other is None else other)))
            if own.shape == row.values[1].shape and not same(*row.values):
                row.bound = update_bound(own, before.get(key), self._epsilon, False) + bounds.get(
                    key, 0
                )
        return rows

    def _write(self, rows: list[Row], types: dict[str, str | None], passes_epsilon: float) -> None:
        whole = any(row.allowed() is not None and not row.passes(self._rules) for row in rows)
        # What follows a half type has its errors, even in float32.
        borders = (row.entry.key for row in rows if _is_border(row.entry.key))
        coarser = dict.fromkeys(borders if passes_epsilon > FLOAT32_EPSILON else (), passes_epsilon)
        training = bool(self._side.root.training)
        try:
            stored = []
            for row in rows:
                key = row.entry.key
                stored.append(journal.stored(key, row.values[0], types.get(key)))
                stored += journal.stored_bound(row, whole)
            if self._writer is None:
                self._writer = self._replace_earlier(training, stored, coarser)
            else:
                self._writer.append(self._step, training, stored, coarser)
        except (_native.Error, OSError) as error:
            self._stop(error)
        else:
            self._step += 1

    def _replace_earlier(
        self, training: bool, first_step: list[journal.Stored], coarser: dict[str, float]
    ) -> _native.Writer:
        draft, target = self._draft, self._target
        try:
            writer = journal.create(draft, self._side, self._run_id, self._rules)
            writer.append(0, training, first_step, coarser)
            _native.check_target(target)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        return writer

    def _leaders_step(self) -> Trace:
        if self._leader is None:
            return Trace()
        if self._step not in self._leader.steps:
            raise ValueError(f"{self._leader.path} has no step {self._step} to follow; stop there")
        trace = Trace()
        for key, shape, epsilon, dtype in self._reader.list(self._step):
            # As Side.to_array has it.
            held = "float32" if dtype == "float16" else dtype
            trace.values[key] = read(self._reader, self._step, key, held).reshape(shape)
            trace.epsilon = max(trace.epsilon, epsilon)
        return trace

    def _product_errors(self) -> dict[str, dict[str, float]]:
        if self._leader is None:
            return {}
        theirs = json.loads(self._reader.properties().get("product_errors", "{}"))
        return {self._leader.side: theirs, self._side.name: self._side.product_errors()}

    def _tensors(self) -> dict[str, Any]:
        return self._side.tensors() | self._side.slots(self._optimizer)

    def _types(self, suffix: str) -> dict[str, str | None]:
        return {key + suffix: self._side.narrow_type(each) for key, each in self._tensors().items()}

    def _adopt(self, theirs: Mapping[str, Array], suffix: str) -> None:
        for key, tensor in self._tensors().items() if theirs else ():
            other = theirs.get(key + suffix)
            # A float, as in dump format 1, would spoil a large integer.
            if other is not None and (self._side.epsilon(tensor) or not is_float(other)):
                if other.squeeze().shape == tuple(n for n in tensor.shape if n != 1):
                    self._side.assign(tensor, other)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            if self._writer is not None:
                if reason := self._why_untested():
                    untested = _native.Verdict()
                    untested.steps, untested.reason = self._step, reason
                    untested.conclude()
                    self._writer.keep(untested)
                self._writer.close()
        except _native.Error as error:
            self._stop(error)
        if self._leader is not None:
            self._leader.close()
            del self._reader
            self.result = self._verdict(self._leader.path)

    def _why_untested(self) -> str:
        """What a follower knows, and its dump's numbers do not show."""
        if self._leader is None or self._step == 0:
            return ""
        if self._optimizer is not None and not self._had_gradient:
            return (
                "an optimizer was given, but no gradient was compared; call backward() inside "
                "recorder.step(), or leave out the optimizer"
            )
        return next(iter(self._doubts), "") if self._had_output else EMPTY

    def _verdict(self, followed: Path) -> Result:
        if self._step > 0:
            verdict = _native.diff(self.path, followed)
        else:
            verdict = _native.Verdict()
            verdict.reason = self.error or "no step was recorded"
        for note in self._notes:
            verdict.note(note)
        return Result(verdict)

    def __enter__(self) -> Recorder:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is not None and self._writer is not None:
            # The dump then counts as cut off, and cannot pass for a whole run.
            self._writer.abandon()
            self._closed = True
        self.close()
