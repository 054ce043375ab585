"""Takes a Paddle model through its step, once, as the user would."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from qparity._batch import split_batch
from qparity._calls.stepper import Mode, Start, within_reach
from qparity._calls.tally import Tally
from qparity._frameworks.paddle_side import dygraph_only, nothing_made_static
from qparity._frameworks.side import Side
from qparity._interrupts import interruptible
from qparity._keys import LOSS
from qparity._names import Names
from qparity._paddle import across, meeting, tensors
from qparity._paddle.dialect import PADDLE
from qparity._paddle.spelling import PADDLE_SPELLING
from qparity._paddle.timeline import PaddleRun, Timeline
from qparity._paddle.watcher import Watcher, is_trained
from qparity._pairing import FOLLOWER
from qparity._reduce.script import Spelling
from qparity._trace import Dialect, Run
from qparity._types import DType


class PaddleStepper:
    step: Callable[[Any, Any, Any], Any] | None = None
    # Its calls are examined afterwards, which costs too much to be done in every step.
    small_step = 0

    def __init__(
        self,
        side: Side,
        loss: Callable[[Any, Any], Any] | None,
        optimizer: Callable[[list[Any]], Any] | None,
    ) -> None:
        self.side = side
        self.dialect: Dialect = PADDLE
        self.spelling: Spelling = PADDLE_SPELLING
        self.loss = loss
        self.optimizer = side.new_optimizer(optimizer)
        self._programs: dict[int, Any] = {}
        self._has_run_a_program = False
        self._updates = 0
        self._clear_gradients()

    def state(self) -> dict[str, Any]:
        return {key: each for key, each in self.side.tensors().items() if tensors.has_values(each)}

    def float_types(self) -> set[DType]:
        types = {tensors.dtype_of(each.dtype) for each in self.state().values()}
        return {each for each in types if each.is_floating_point}

    def is_parameter(self, tensor: Any) -> bool:
        return isinstance(tensor, paddle.base.framework.EagerParamBase)

    def save_gradients(self) -> Callable[[], None]:
        """There are none between two steps."""
        return self._clear_gradients

    def without_updates(self) -> PaddleStepper:
        return PaddleStepper(self.side, self.loss, None)

    @functools.cached_property
    def _constants(self) -> list[Any]:
        """Tensors from before the first step, as in a closure. No call has to account for them."""
        return within_reach(self, paddle.Tensor)

    def _clear_gradients(self) -> None:
        for tensor in filter(is_trained, self.side.root.parameters()):
            tensor.clear_gradient(False)

    @contextlib.contextmanager
    def run(
        self, names: Names, leader: Run | None, batch: Any, mode: Mode, tally: Tally
    ) -> Iterator[Run]:
        guide = self._guide(names, batch, mode)
        watcher = Watcher(self.side, names, leader, self.optimizer, self._programs)
        watcher.recorder.storages.constants = set(map(id, self._constants))
        watcher.recorder.storages.careful = mode.examined
        self._take_step(watcher, batch, mode)
        timeline = watcher.timeline
        with watcher.recorder.unseen("a call"):
            if isinstance(leader, PaddleRun):
                self._meet([timeline, leader.timeline], names, mode, tally)
            elif names.pairing.across:
                across.complete(timeline, guide, names, leader)
                across.date_slots(watcher.run, self._updates)
                self._updates += watcher.run.updates
                if mode.examined:
                    timeline.examine(tally)
        yield watcher.run

    def _guide(self, names: Names, batch: Any, mode: Mode) -> Timeline | None:
        """The passes in dygraph mode, where the other side cannot show a program's layers. A raw
        or loaded program has no such mode."""
        if self.side.eager or not (self.side.tappable and names.pairing.across):
            return None
        start, watcher = Start(self, True), Watcher(self.side, names, None, None, {})
        stepper = self.without_updates()
        stepper._has_run_a_program = True
        try:
            with dygraph_only():
                stepper._take_step(watcher, batch, mode)
        finally:
            start.restore()
        return watcher.timeline

    @interruptible
    def _meet(self, timelines: list[Timeline], names: Names, mode: Mode, tally: Tally) -> None:
        runs = [each.run for each in timelines]
        if runs[FOLLOWER].error is not None or any(each.failure for each in runs):
            return
        if not mode.examined and meeting.are_plainly_equal(timelines, names):
            for each in timelines:
                each.keep_points_alone()
            return
        meeting.complete(timelines, names)
        for each in timelines if mode.examined else ():
            each.examine(tally)

    @interruptible
    def _take_step(self, watcher: Watcher, batch: Any, mode: Mode) -> None:
        side = self.side
        parts = split_batch(batch, side.root.forward)
        given = side.take((parts.args, parts.kwargs, parts.target), side.other or side, mode.cast)
        args, kwargs, target = given
        training = mode.training and self.loss is not None
        self._clear_gradients()
        # to_static would cache a program without gradients, and use it for training too.
        as_it_is = not training and not (side.eager and (side.other or side).eager)
        running = contextlib.nullcontext() if as_it_is else side.running(training)
        with running, watcher.watching(given, args, kwargs):
            output = side.call(args, kwargs)
            if self.loss is not None:
                loss = self.loss(output, target)
                if not side.is_tensor(loss):
                    raise TypeError(f"the loss is a {type(loss).__name__}; it must be a tensor")
                watcher.take_results(LOSS, loss)
            if training:
                with watcher.backward(loss):
                    if not loss.stop_gradient:
                        side.backward([loss])
                if self.optimizer is not None:
                    watcher.update()
        run = watcher.run
        self._has_run_a_program |= run.compiled
        if not (side.eager or self._has_run_a_program or run.error):
            run.failure = run.failure or nothing_made_static(side.name)
        self._clear_gradients()
