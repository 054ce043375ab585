"""qparity.RecorderCallback. This module imports transformers, so only its user loads it."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal
from unittest import mock

from transformers import Trainer, TrainerCallback

from qparity._dump import PathLike
from qparity._recorder import Recorder
from qparity._recording.leader import NoSuchStep
from qparity._result import Result

# The Trainer tells no callback of an exception, so we go around the methods that a step runs in.
_METHODS = ("_run_epoch", "training_step")


class _Unfinished(Exception):
    """Ends a step that the Trainer has left between two micro-batches."""


def _running_trainer() -> Any:
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    if frame is None:
        raise ValueError("a RecorderCallback needs a Trainer; in your own loop, use a Recorder")
    return frame.f_locals["self"]


class RecorderCallback(TrainerCallback):  # type: ignore[misc]
    """Records a Hugging Face Trainer's run, with a step for each of its updates.

        callback = qparity.RecorderCallback("new.h5", follow="old.h5")
        Trainer(..., callbacks=[callback]).train()
        callback.result.assert_agree()

    The arguments are a Recorder's. A resumed run starts at its checkpoint's step, and if it follows
    another, its checkpoint must hold that run's state.
    """

    path: Path
    result: Result | None
    """After a run that followed another has ended, in whatever way: the verdict on the two."""
    error: str | None
    """Why recording stopped. Training goes on without it."""

    def __init__(
        self,
        path: PathLike,
        *,
        follow: PathLike | None = None,
        layers: bool | Literal["auto"] = "auto",
        tolerance: Mapping[str, tuple[float, float]] | None = None,
        accept: Mapping[str, str] | None = None,
    ) -> None:
        self.path, self.result, self.error = Path(path), None, None
        rules = {"tolerance": tolerance, "accept": accept}
        self._options: dict[str, Any] = {"follow": follow, "layers": layers, **rules}
        self._recorder: Recorder | None = None
        self._run, self._step = contextlib.ExitStack(), contextlib.ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._end(_Unfinished())
        self.result = self.error = None
        trainer = _running_trainer()
        options = {**self._options, "start": state.global_step, "restore": False}
        recorder = Recorder(self.path, trainer.model_wrapped, given["optimizer"], **options)
        self._recorder = self._run.enter_context(recorder)
        for name in filter(functools.partial(hasattr, trainer), _METHODS):
            guarded = self._ending_on_error(getattr(trainer, name))
            self._run.enter_context(mock.patch.object(trainer, name, guarded))

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._drop_step()
        if self._recorder is None:
            return
        # As the Trainer is about to. An evaluation leaves the model in eval mode.
        given["model"].train()
        try:
            self._step.enter_context(self._recorder.step())
        except NoSuchStep as error:
            self._recorder._stop(error)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._step.close()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._drop_step()

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._end(None)

    def _ending_on_error(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return method(*args, **kwargs)
            except BaseException:
                self._end(_Unfinished())
                raise

        return call

    def _drop_step(self) -> None:
        self._step.__exit__(_Unfinished, _Unfinished(), None)

    def _end(self, error: _Unfinished | None) -> None:
        self._drop_step()
        self._run.__exit__(None if error is None else _Unfinished, error, None)
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            self.result, self.error = recorder.result, recorder.error
