"""The PyTorch front end: watches one side through one step, and says what it did."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.optim import optimizer as optimizers

from qparity._aten import tensors
from qparity._aten.borders import Borders
from qparity._aten.places import Places, in_backward
from qparity._aten.points import Points
from qparity._aten.recorder import Recorder, Tally
from qparity._aten.storages import Storages
from qparity._aten.tensors import unseen
from qparity._frameworks.side import Side
from qparity._keys import LOSS, ROOT, layer_of, map_inputs, numbered
from qparity._names import Names
from qparity._native import Phase
from qparity._trace import OPTIMIZER, Origin, Point, Run


def plain_state(side: Side) -> dict[str, Any]:
    """Parameters and buffers, with a subclass as the tensors that it wraps."""
    return {
        key + suffix: part
        for key, tensor in side.tensors().items()
        for suffix, part in tensors.parts(tensor)
    }


class Watcher:
    def __init__(
        self,
        side: Side,
        names: Names,
        leader: Run | None,
        stepped: list[Any],
        tally: Tally,
        known: set[Any] | None,
        lockstep: bool,
    ) -> None:
        """
        Args:
            leader: The candidate's run, if this is the reference.
            stepped: The side's optimizers, to which any that is seen to step is added.
            known: As for Recorder.
            lockstep: Whether the sides run one step function, so that their borders correspond.
        """
        self.run = Run()
        self._side = side
        self._stepped = stepped
        self._lockstep = lockstep
        self._tensors = side.tensors()
        self._inputs: dict[str, Any] = {}
        self._starts: dict[str, Point] = {}
        self._gradient_rounds = 0
        self._places = Places({id(each): layer_of(key) for key, each in self._tensors.items()})
        self._storages = Storages(self.run, leader)
        self._points = Points(self.run, self._storages, names, leader)
        self.recorder = Recorder(self.run, self._places, self._storages, self._points, tally, known)
        turned = {id(t) for key, t in self._tensors.items() if names.pairing.is_transposed(key)}
        self._borders = Borders(
            side, self.run, self._points, self._places, self._guard, turned, lockstep
        )

    @contextlib.contextmanager
    def _guard(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.recorder.fail(what, error)

    @contextlib.contextmanager
    def watching(self, batch: Any) -> Iterator[None]:
        """An exception of the user's code ends up in the run."""
        with self._guard("the state"), unseen():
            self._take_start(batch)
        try:
            with self._patched(), self.recorder:
                yield
                if not self._gradient_rounds and not self._has_trained():
                    self.take_gradients()
                with self._guard("the state"):
                    self._take_end()
            self.run.error = None
        except Exception as error:
            self._note(error)
        finally:
            self._borders.close()

    def _has_trained(self) -> bool:
        """A step that updates by hand leaves its gradients in any state."""
        with unseen():
            return any(
                tensor.requires_grad
                and start.ref is not None
                and start.ref.version is not self._storages.version_of(tensor)
                for key, tensor in self._tensors.items()
                if (start := self._starts.get(key)) is not None
            )

    def _note(self, error: Exception) -> None:
        run = self.run
        if error is not run.error or run.error_place is None:
            run.error, run.error_place, run.error_op = error, self._places.now(), ""
        if not run.error_op:
            run.error_place = self._places.of_error(error, run.error_place)

    def keep_state(self) -> None:
        """Before the state is changed by other means than calls."""
        with unseen():
            for tensor in [*plain_state(self._side).values(), *self._constants()]:
                self._storages.protect(tensor)

    # What the dispatcher does not see

    @contextlib.contextmanager
    def _patched(self) -> Iterator[None]:
        paths = {id(module): path for path, module in self._side.modules().items()}
        call, backward = torch.nn.Module._call_impl, torch.autograd.backward

        def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or (path := paths.get(id(module))) is None:
                return call(module, *args, **kwargs)
            return self._borders.call(path, module, call, args, kwargs)

        def run_backward(*args: Any, **kwargs: Any) -> None:
            backward(*args, **kwargs)
            if self._lockstep and not in_backward():
                self.take_gradients()

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(torch.nn.Module, "_call_impl", call_module))
            stack.enter_context(mock.patch.object(torch.autograd, "backward", run_backward))
            for name in ("numpy", "tolist"):
                stack.enter_context(mock.patch.object(torch.Tensor, name, self._leaking(name)))
            stack.callback(optimizers.register_optimizer_step_pre_hook(self._begin_update).remove)
            stack.callback(optimizers.register_optimizer_step_post_hook(self._end_update).remove)
            yield

    def _leaking(self, name: str) -> Any:
        method = getattr(torch.Tensor, name)

        def leak(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            # The recorder is off the stack while it, or anything of ours, is at work.
            if self._is_recording() and not tensors.is_wrapper(type(tensor)):
                place = self._places.now()
                with self._guard(f"{name}()"), unseen():
                    self._points.leaks(tensor, place)
                    if name == "numpy" and tensors.is_dense(tensor):
                        self._storages.expose(tensor)
            return method(tensor, *args, **kwargs)

        return leak

    def _is_recording(self) -> bool:
        modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
        hidden = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)
        return not hidden and any(mode is self.recorder for mode in modes)

    def _begin_update(self, optimizer: Any, *_: Any) -> None:
        if not any(each is optimizer for each in self._stepped):
            self._stepped.append(optimizer)
        # A fused optimizer is handed gradients that are still scaled.
        scaled = getattr(optimizer, "grad_scale", None) is not None
        if not (self._lockstep or self.run.updates or scaled or in_backward()):
            self.take_gradients()
        self._gradient_rounds = max(self._gradient_rounds, 1)
        self.run.updates += 1
        self._places.enter(OPTIMIZER)

    def _end_update(self, *_: Any) -> None:
        self._places.leave()

    def update(self, optimizer: Any) -> None:
        """It need not be one of PyTorch's, whose hooks tell us of them."""
        self._places.enter(OPTIMIZER)
        optimizer.step()
        self._places.leave()

    @contextlib.contextmanager
    def outside_the_optimizer(self) -> Iterator[None]:
        """For the closure that an optimizer calls."""
        self._places.enter(LOSS)
        try:
            yield
        finally:
            self._places.leave()

    # Points that are no borders

    def _state(self) -> Iterator[tuple[str, str, Any]]:
        """The key of a parameter or buffer, a suffix for an optimizer's slot, and the tensor."""
        for key, tensor in plain_state(self._side).items():
            yield key, "", tensor
        for optimizer in self._stepped:
            for key, tensor in self._tensors.items():
                for name, slot in optimizer.state.get(tensor, {}).items():
                    if isinstance(slot, torch.Tensor):
                        yield from ((key, f".{name}{at}", t) for at, t in tensors.parts(slot))

    def _constants(self) -> list[Any]:
        """The tensors that modules hold as plain attributes."""
        return [
            each
            for module in self._side.modules().values()
            for each in vars(module).values()
            if type(each) is torch.Tensor and tensors.is_dense(each)
        ]

    def _take_start(self, batch: Any) -> None:
        state = [each for each in self._state() if tensors.is_dense(each[2])]
        given = [part for each in batch for _, part in tensors.parts(each)]
        given = [each for each in given if tensors.is_dense(each)]
        for tensor in given + [tensor for _, _, tensor in state] + self._constants():
            if self._storages.version_of(tensor) is None:
                self._storages.restart(tensor, Origin.GIVEN)
        for key, slot, tensor in state:
            point = self._points.new(key, f"{slot}@before", Phase.START, given=True)
            self._points.take(point, tensor)
            self._starts[key + slot] = point
        for index, tensor in enumerate(given):
            self._points.take(
                self._points.new("(batch)", f"/{index}", Phase.FORWARD, given=True), tensor
            )
        for point in self.run.points:
            assert point.ref is not None
            point.ref.version.observed = True

    def name_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Of the model. Their gradients are then compared."""
        map_inputs(self._inputs.setdefault, args, kwargs)

    def take_loss(self, loss: Any, number: int = 1) -> None:
        for point in self._borders.take_results(LOSS, loss, number):
            self._date(point)

    def _date(self, point: Point) -> None:
        """Causes come before effects, so a point goes by when its value was made."""
        if point.ref is not None and point.ref.version.call is not None:
            point.time = point.ref.version.call.time + 0.5

    def take_gradients(self) -> None:
        self._gradient_rounds += 1
        suffix = numbered(".grad", self._gradient_rounds)
        inputs = {f"{ROOT}/{name}": each for name, each in self._inputs.items()}
        taken = []
        with self._guard("a parameter's gradient"):
            for key, tensor in (self._tensors | inputs).items():
                if not torch.is_tensor(tensor) or not tensor.is_leaf:
                    continue
                if tensor.grad is None:
                    self._points.new(key, suffix, Phase.BACKWARD, required=True)
                    continue
                for at, part in tensors.parts(tensor.grad):
                    dense = part if tensors.is_dense(part) else tensors.densified(part)
                    point = self._points.new(key, suffix + at, Phase.BACKWARD, required=not at)
                    with unseen():
                        value = self._points.take(point, dense)
                    self._date(point)
                    if dense is part:
                        taken.append((point, part, value))
            with unseen():
                self._points.restart(taken)

    def _take_end(self) -> None:
        self._tensors = self._side.tensors()
        taken = []
        for key, slot, tensor in self._state():
            dense = tensor if tensors.is_dense(tensor) else tensors.densified(tensor)
            point = self._points.new(key, f"{slot}@after", Phase.END)
            with unseen():
                value = self._points.take(point, dense)
            start, theirs = self._starts.get(key + slot), self._points.counterpart(point)
            assert point.ref is not None
            point.idle = (
                start is not None
                and start.ref is not None
                and start.ref.version is point.ref.version
                and not point.ref.version.touched
            )
            # State that nothing reads stays as it is, until something does.
            if value is not None and dense is tensor and theirs is not None:
                if not (point.idle and theirs.idle):
                    taken.append((point, tensor, value))
        with unseen():
            self._points.restart(taken)
