"""Records the calls of a Recorder that follows a dump, around a step that the user drives."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import paddle

from qparity._arrays import Array
from qparity._calls.tally import Tally
from qparity._frameworks.side import Side
from qparity._keys import LOSS
from qparity._native import Phase
from qparity._paddle import ops, tensors
from qparity._paddle.gradients import Custom, Entry, Gradients
from qparity._paddle.launches import Launches
from qparity._paddle.patches import Listener
from qparity._paddle.py_layers import PyLayers
from qparity._paddle.recorder import Recorder, Visit
from qparity._paddle.timeline import PaddleRun, Timeline
from qparity._trace import OPTIMIZER, Origin, Place, Ref, Run


@dataclasses.dataclass
class _Adopted:
    """Of the tape: the gradient of the leader's value goes to the one that it replaced."""

    own: Ref
    adopted: Ref

    def backward(self, gradients: Gradients) -> None:
        if (total := gradients.total(self.adopted)) is not None:
            gradients.add(self.own, total, None)


@dataclasses.dataclass(eq=False)
class _Pass:
    """A backward pass. It runs in C++, so its calls are made afterwards."""

    # Each tensor that it starts from, and its gradient.
    starts: list[tuple[Ref, Ref]]
    tape: list[Entry] = dataclasses.field(default_factory=list)
    # Each parameter, and the gradient that Paddle gave it.
    parameters: list[tuple[Ref, Ref]] = dataclasses.field(default_factory=list)
    # What our hooks did with those.
    events: list[Any] = dataclasses.field(default_factory=list)

    def all_events(self) -> list[Any]:
        # Calls that give only part of a gradient still show some of its noise.
        gradients = Gradients(Place(LOSS, Phase.BACKWARD, None), blind=False)
        for value, gradient in self.starts:
            gradients.add(value, gradient, None)
        for entry in reversed(self.tape):
            entry.backward(gradients)
        for value, real in self.parameters:
            gradients.tie(value, real)
        return gradients.calls + self.events


class PaddleCalls:
    def __init__(self, side: Side, optimizer: Any, tally: Tally, examined: bool) -> None:
        run = PaddleRun()
        self.run: Run = run
        self._side, self._optimizer, self._tally, self._examined = side, optimizer, tally, examined
        recorder = self._recorder = Recorder(self.run)
        self._storages = recorder.storages
        self._storages.careful = examined
        self._timeline = run.timeline = Timeline(run, recorder, side)
        self._listener = Listener(
            recorder,
            PyLayers(recorder),
            Launches(recorder, {}),
            lambda function, args, kwargs: function(*args, **kwargs),
        )
        self._pass: _Pass | None = None
        # By their ids, as the passes have read them.
        self._parameters: dict[int, Ref | None] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._take_parameters()
        with contextlib.ExitStack() as stack:
            for owner in (paddle.Tensor, paddle.autograd):
                backward = self._watched_backward(owner.backward)
                stack.enter_context(mock.patch.object(owner, "backward", backward))
            if hasattr(self._optimizer, "step"):
                step = self._watched_update(self._optimizer.step)
                stack.enter_context(mock.patch.object(self._optimizer, "step", step))
            stack.enter_context(self._recorder.patches.applied(self._listener))
            yield

    def _take_parameters(self) -> None:
        trained = filter(self._side.needs_gradient, self._side.tensors().values())
        self._parameters = {id(each): self.ref(each) for each in trained}

    def _watched_backward(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        recorder = self._recorder

        def run(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            if self._pass is not None:
                return backward(outputs, *args, **kwargs)
            given = args[0] if args else kwargs.get("grad_tensor", kwargs.get("grad_tensors"))
            own = self._pass = _Pass([])
            with recorder.unseen("the loss"):
                own.starts = list(self._starts(outputs, given))
            self._timeline.events.append(own)
            outer, recorder.events, recorder.phase = recorder.phase, None, Phase.BACKWARD
            try:
                return backward(outputs, *args, **kwargs)
            finally:
                recorder.events, recorder.phase, self._pass = self._timeline.events, outer, None
                own.tape = [e for e in recorder.tape if not isinstance(e, Custom) or e.given]
                # The user's own code gives its gradients once.
                recorder.tape = [
                    e for e in recorder.tape if not (isinstance(e, Custom) and e.given)
                ]

        return run

    def _starts(self, outputs: Any, given: Any) -> Iterator[tuple[Ref, Ref]]:
        gradients = list(ops.flattened([given]))
        for index, output in enumerate(ops.flattened([outputs])):
            value = self._storages.checked(output)
            if index < len(gradients) and gradients[index] is not None:
                yield value, self._storages.checked(gradients[index])
            else:
                ones = np.ones_like(tensors.content(value))
                yield value, tensors.leaf(ones, value.dtype, Origin.GIVEN)

    def _watched_update(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def update(*args: Any, **kwargs: Any) -> Any:
            self.enter(OPTIMIZER)
            self._recorder.phase = Phase.OPTIMIZER
            try:
                return step(*args, **kwargs)
            finally:
                self._recorder.phase = Phase.FORWARD
                self.leave()
                self._take_parameters()

        return update

    @contextlib.contextmanager
    def unseen(self) -> Iterator[None]:
        was, self._recorder.busy = self._recorder.busy, True
        try:
            yield
        finally:
            self._recorder.busy = was

    def enter(self, path: str) -> None:
        self._recorder.visit = Visit(path, caller=self._recorder.visit)

    def leave(self) -> None:
        assert self._recorder.visit.caller is not None
        self._recorder.visit = self._recorder.visit.caller

    @contextlib.contextmanager
    def in_hook_of(self, parameter: Any, gradient: Any) -> Iterator[None]:
        recorder, value = self._recorder, self._parameters.get(id(parameter))
        if self._pass is None or value is None or not tensors.has_values(gradient):
            yield
            return
        with recorder.unseen("a parameter's gradient"):
            real = self._storages.rewrite(gradient, tensors.copy_of(gradient, Origin.OUTSIDE))
            self._pass.parameters.append((value, real))
        outer, recorder.events = recorder.events, self._pass.events
        try:
            yield
        finally:
            recorder.events = outer

    def ref(self, tensor: Any) -> Ref | None:
        if not tensors.has_values(tensor):
            return None
        with self.unseen():
            ref = self._storages.checked(tensor)
        ref.version.observed = True
        if not tensor.stop_gradient:
            self._recorder.needed.add(ref.version)
        return ref

    def is_writable(self, tensor: Any) -> bool:
        ref = self.ref(tensor)
        made = ref is not None and ref.version.call is not None and not tensor.persistable
        return made and tensor.is_contiguous() and tensor.place.is_cpu_place()

    def overwrite(self, tensor: Any, array: Array) -> None:
        with self.unseen():
            own = self._storages.checked(tensor)
            if own.dtype.is_complex or not tensors.overwrite(tensor, array):
                self._side.assign(tensor, array)
            adopted = self._storages.rewrite(tensor, tensors.copy_of(tensor, Origin.GIVEN))
        self._recorder.tape.append(_Adopted(own, adopted))

    def masked(self, tensor: Any, factors: Array) -> Any:
        with self.unseen():
            mask = self._side.from_array(factors, tensor)
        return tensor * mask

    def now(self) -> float:
        return -math.inf

    def complete(self) -> None:
        timeline = self._timeline
        timeline.events = [
            each
            for event in timeline.events
            for each in (event.all_events() if isinstance(event, _Pass) else [event])
        ]
        timeline.complete()
        if self._examined:
            timeline.examine(self._tally)

    def close(self) -> None:
        for each in (self._listener.launches, self._listener.py_layers, self._storages):
            each.close()
        self.run.release()
