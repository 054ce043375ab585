"""qparity.Recorder"""

from __future__ import annotations

import contextlib
import errno
import itertools
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from qparity import _journal as journal
from qparity import _native
from qparity._check import make_rules
from qparity._dump import PathLike
from qparity._errors import first_line
from qparity._frameworks import side_for
from qparity._recording.follower import Follower, FollowingStep
from qparity._recording.leader import Layout, Leader
from qparity._recording.steps import NotCalled, Plain, PlainStep, Recorded
from qparity._result import Result

_log = logging.getLogger("qparity")
_NO_ROOM = [os.strerror(each) for each in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


def _rank() -> int | None:
    torch, paddle = sys.modules.get("torch.distributed"), sys.modules.get("paddle.distributed")
    for package in (torch if torch and torch.is_available() else None, paddle):
        if package and package.is_initialized() and package.get_world_size() > 1:
            return int(package.get_rank())
    return None


def _steps_in(path: Path) -> list[int]:
    try:
        return list(_native.Reader(path).steps())
    except _native.Error as error:
        _log.warning("the earlier recording cannot be read, and is replaced: %s", error)
        return []


class Recorder:
    """Writes a dump from your own training loop.

        with qparity.Recorder("a.h5", model, optimizer) as recorder:
            for x, target in batches:
                with recorder.step():
                    ...  # forward, backward, optimizer

    Args:
        path: The dump. An earlier one is replaced once the first step has been written; one that
            begins before `start` is kept, as `a.steps-0-899.h5`. Under torch.distributed, `a.h5`
            becomes `a.rank0.h5`, `a.rank1.h5`, ...
        model: An eager torch.nn.Module or paddle.nn.Layer.
        optimizer: If given, its state is recorded and followed too.
        follow: An earlier run's dump. This run then adopts its values, in lockstep, and stores how
            far each may differ. The two must see the same batches.
        start: The number of the first step, as in a resumed run. A follower can start at any step
            that the dump has, and by default starts at its first.
        restore: Whether a follower with a `start` takes its parameters, buffers and optimizer state
            from the dump. If not, it must have them, as from a checkpoint.
        layers: Whether to record each module's inputs, outputs and gradients, with which a
            follower judges each module on its own. With "auto" they are recorded in the first
            training and the first eval step, and in every step if they take at most 64 MiB. True
            also records every step's calls. The default is "auto", but False under
            torch.distributed, where they differ by rank.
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
        start: int | None = None,
        restore: bool = True,
        layers: bool | Literal["auto"] | None = None,
        tolerance: Mapping[str, tuple[float, float]] | None = None,
        accept: Mapping[str, str] | None = None,
    ) -> None:
        if start is not None and (type(start) is not int or start < 0):
            raise ValueError(f"start is {start!r}; give a step's number, from 0 on")
        self._rank = _rank()
        self.path = self._for_rank(path)
        self.result = None
        self.error = None
        self._closed = False
        # Whether an exception has ended the latest step.
        self._interrupted = False
        if layers == "auto":
            layers = None
        elif layers is not None:
            layers = bool(layers)
        elif self._rank is not None and follow is None:
            layers = False
        self._side = side_for(model, self.path.stem)
        if layers is not False and not self._side.eager:
            raise ValueError("a compiled model can only be recorded with layers=False")
        self._rules = make_rules(tolerance, accept, causes=False)
        self._run: Plain | Follower
        if follow is None:
            self._run, self._first = Plain(self._side, optimizer, layers), start or 0
            self._run_id, self._properties = _native.new_run_id(), Layout.CALLS.value
        else:
            leader = self._leader_at(self._for_rank(follow), layers)
            self._first = min(leader.steps) if start is None else start
            leader.require(self._first)
            # Only dumps of two sides keep a verdict, and both may be called run.h5.
            self._side.name += " (follower)" * (self._side.name == leader.side)
            rules, restores = make_rules(tolerance, accept, causes=False), start is not None
            self._run = Follower(self._side, optimizer, leader, rules, restores and restore)
            late = {"begins_late": "yes"} if self._first > min(leader.steps) else {}
            self._run_id, self._properties = leader.run_id, leader.layout.value | late
        self._step = self._first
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

    def _leader_at(self, path: Path, layers: bool | None) -> Leader:
        if path.resolve() == self.path.resolve():
            raise ValueError(f"{self.path} is the dump to follow; write to another path")
        if layers is False:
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
        if isinstance(self._run, Follower):
            self._run.leader.require(self._step)
        step, self._interrupted = None, True
        with contextlib.ExitStack() as whole:
            with contextlib.ExitStack() as watching:
                with self._guard():
                    step = whole.enter_context(contextlib.closing(self._begin()))
                    watching.enter_context(step.watching())
                yield
            if step is not None and self.error is None:
                with self._guard():
                    self._write(step.finish())
        self._interrupted = False

    def _begin(self) -> PlainStep | FollowingStep:
        if isinstance(self._run, Follower):
            return FollowingStep(self._run, self._step)
        return PlainStep(self._run)

    def _write(self, step: Recorded) -> None:
        training = bool(self._side.root.training)
        try:
            if self._writer is None:
                self._writer = self._replace_earlier(training, step)
            else:
                self._writer.append(self._step, training, step.tensors, step.coarser)
        except (_native.Error, OSError) as error:
            self._stop(error)
        else:
            self._step += 1

    def _replace_earlier(self, training: bool, first: Recorded) -> _native.Writer:
        draft, target = self._draft, self._target
        try:
            writer = self._create(draft)
            writer.append(self._step, training, first.tensors, first.coarser)
            _native.check_target(target)
            self._keep_earlier_steps()
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        return writer

    def _keep_earlier_steps(self) -> None:
        """A resumed run does not record them again."""
        target = self._target
        steps = _steps_in(target) if self._first else []
        if not steps or min(steps) >= self._first:
            return
        # The rank stays last, so that the ranks can follow these dumps too.
        stem = target.stem.removesuffix(f".rank{self._rank}") + f".steps-{min(steps)}-{max(steps)}"
        stems = itertools.chain([stem], (f"{stem}.{number}" for number in itertools.count(2)))
        paths = (self._for_rank(target.with_name(each + target.suffix)) for each in stems)
        kept = target.rename(next(each for each in paths if not os.path.lexists(each)))
        _log.warning("qparity has moved the earlier recording to %s", kept)

    def close(self) -> None:
        """After a step that an exception has ended, the dump counts as cut off."""
        if self._closed:
            return
        self._closed = True
        steps, run = range(self._first, self._step), self._run
        # It holds a copy of the state, and the leader's file.
        del self._run
        own = run.verdict(steps) if isinstance(run, Follower) else None
        try:
            if self._writer is not None and self._interrupted:
                self._writer.abandon()
            elif self._writer is not None:
                if own is not None and steps:
                    self._writer.keep(own)
                self._writer.close()
        except _native.Error as error:
            self._stop(error)
        if isinstance(run, Follower) and own is not None:
            self.result = self._result(run.leader.path, own)

    def _result(self, followed: Path, own: _native.Verdict) -> Result:
        recorded = self._step > self._first
        verdict = _native.diff(followed, self.path) if recorded else _native.Verdict()
        # A dump that was cut off has no verdict, without which its numbers may not show a finding.
        if own.first is not None and (self.error or self._interrupted):
            verdict = own
        elif verdict.first is None and (self.error or not recorded):
            verdict.reason = self.error or "no step was recorded"
        # No rule that names a cause is to be suggested.
        return Result(verdict, by_layer=False)

    def __enter__(self) -> Recorder:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._interrupted |= error is not None
        self.close()
