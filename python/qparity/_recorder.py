"""qparity.Recorder"""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from qparity import _journal as journal
from qparity import _native
from qparity._arrays import FLOAT32_EPSILON
from qparity._check import make_rules
from qparity._dump import PathLike
from qparity._errors import first_line
from qparity._frameworks import side_for
from qparity._recording.follower import Follower, FollowingStep
from qparity._recording.judge import is_border
from qparity._recording.leader import GENERATOR, GRADIENTS, Leader, LeaderStep
from qparity._recording.steps import NotCalled, PlainStep, Recorded
from qparity._result import Result

_log = logging.getLogger("qparity")
# By default, a model whose borders take more than this in a step has them recorded just twice.
_MOST_BORDER_BYTES = 64 << 20
_NO_ROOM = [os.strerror(each) for each in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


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
        tolerance, accept: As for check, but a pattern cannot name a cause.
    """

    path: Path
    result: Result | None
    """After a run that followed another has ended: the verdict on the two."""
    error: str | None
    """Why recording stopped, as on a full disk. Training goes on without it."""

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
        self._layers = (self._rank is None or follow is not None) if layers is None else layers
        self._side = side_for(model, self.path.stem)
        if self._layers and not self._side.eager:
            raise ValueError("a compiled model can only be recorded with layers=False")
        self._optimizer = optimizer
        self._rules = make_rules(tolerance, accept, causes=False)
        self._step = 0
        self._follower: Follower | None = None
        self._run_id, self._properties = _native.new_run_id(), GRADIENTS
        if follow is not None:
            leader = self._leader_at(self._for_rank(follow))
            # Only dumps of two sides keep a verdict, and both may be called run.h5.
            self._side.name += " (follower)" * (self._side.name == leader.side)
            rules = make_rules(tolerance, accept, causes=False)
            self._follower = Follower(self._side, optimizer, leader, rules)
            self._run_id = leader.run_id
            self._properties = {} if leader.sums_gradients else GRADIENTS
        self._writer: _native.Writer | None = None
        _native.check_target(self.path)
        # An earlier recording stays until this one has a step, which is first written beside it.
        self._target = self.path.resolve()
        self._draft = self._target.with_name(f".qparity-{_native.new_run_id()}")
        if not self.path.exists():
            try:
                self._writer = self._create(self.path)
            except (_native.Error, OSError) as error:
                if not any(reason in str(error) for reason in _NO_ROOM):
                    raise
                self._stop(error)

    def _leader_at(self, path: Path) -> Leader:
        if path.resolve() == self.path.resolve():
            raise ValueError(f"{self.path} is the dump to follow; write to another path")
        if not self._layers:
            raise ValueError(f"to follow {path}, record both runs with layers=True")
        return Leader(path)

    def _create(self, path: Path) -> _native.Writer:
        properties = journal.origin_of(self._side) | self._properties
        return journal.create(path, self._side.name, self._run_id, self._rules, properties)

    def _stop(self, error: Exception | str) -> None:
        self.error, self._writer = str(error).replace(str(self._draft), str(self.path)), None
        # Not a warning, which a filter may turn into an exception.
        _log.error("qparity has stopped recording: %s", self.error)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        """No failure of ours may end the user's training."""
        try:
            yield
        except NotCalled:
            raise
        except Exception as error:
            _log.debug("a step could not be recorded", exc_info=True)
            reason = first_line(error)
            self._stop(f"step {self._step} could not be recorded ({reason})")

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
        theirs = self._follower.leader.step(self._step) if self._follower else None
        training, step = bool(self._side.root.training), None
        with contextlib.ExitStack() as whole:
            with contextlib.ExitStack() as watching:
                with self._guard():
                    step = whole.enter_context(contextlib.closing(self._begin(theirs, training)))
                    watching.enter_context(step.watching())
                yield
            if step is not None and self.error is None:
                with self._guard():
                    self._write(step.finish(), training)

    def _begin(self, theirs: LeaderStep | None, training: bool) -> PlainStep | FollowingStep:
        if self._follower is not None and theirs is not None:
            return FollowingStep(self._follower, self._step, theirs)
        inner = self._every_step or not self._too_large.get(training)
        return PlainStep(self._side, self._optimizer, self._step, inner if self._layers else None)

    def _write(self, step: Recorded, began_training: bool) -> None:
        rows = step.rows
        borders = {row.entry.key: row.values[0].nbytes for row in rows if is_border(row.entry.key)}
        self._too_large.setdefault(began_training, sum(borders.values()) > _MOST_BORDER_BYTES)
        whole = any(row.allowed() is not None and not row.passes(self._rules) for row in rows)
        # What follows a half type has its errors, even in float32.
        coarser = dict.fromkeys(borders if step.epsilon > FLOAT32_EPSILON else (), step.epsilon)
        training = bool(self._side.root.training)
        try:
            stored = []
            for row in rows:
                stored.append(journal.stored(row.entry.key, row.values[0], row.narrow_types[0]))
                stored += journal.stored_bound(row, whole)
            if step.generator is not None:
                stored.append(journal.stored(GENERATOR, step.generator))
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
            writer = self._create(draft)
            writer.append(0, training, first_step, coarser)
            _native.check_target(target)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        return writer

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        follower, self._follower = self._follower, None
        try:
            if self._writer is not None:
                if follower is not None and self._step > 0:
                    self._writer.keep(follower.verdict(self._step))
                self._writer.close()
        except _native.Error as error:
            self._stop(error)
        if follower is not None:
            self.result = self._verdict(follower.leader.path)

    def _verdict(self, followed: Path) -> Result:
        verdict = _native.diff(followed, self.path) if self._step > 0 else _native.Verdict()
        if verdict.first is None and (self.error or self._step == 0):
            verdict.reason = self.error or "no step was recorded"
        # No rule that names a cause is to be suggested.
        return Result(verdict, by_layer=False)

    def __enter__(self) -> Recorder:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is not None and self._writer is not None:
            # The dump then counts as cut off, and cannot pass for a whole run.
            self._writer.abandon()
            self._closed = True
        self.close()
