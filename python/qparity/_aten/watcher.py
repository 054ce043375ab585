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
from qparity._aten.recorder import Recorder
from qparity._aten.state import StatePoints
from qparity._aten.storages import Storages
from qparity._aten.tensors import unseen
from qparity._calls.masks import Masks
from qparity._calls.tally import Tally
from qparity._frameworks.side import Side
from qparity._keys import LOSS, layer_of
from qparity._names import Names
from qparity._trace import OPTIMIZER, Run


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
        state = side.tensors()
        self._places = Places({id(each): layer_of(key) for key, each in state.items()})
        self._storages = Storages(self.run, leader)
        self._points = Points(self.run, self._storages, names, leader, Masks(side, names, leader))
        self.state = StatePoints(side, stepped, self.run, self._storages, self._points)
        self.recorder = Recorder(self.run, self._places, self._storages, self._points, tally, known)
        turned = {id(t) for key, t in state.items() if names.pairing.is_transposed(key)}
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
    def watching(self, batch: list[Any], optimizer: Any, whole_step: bool) -> Iterator[None]:
        """An exception of the user's code ends up in the run. In a `whole_step` of the user's,
        gradients may change after the backward pass."""
        with self._guard("the state"):
            self.state.take_start(batch, optimizer)
        try:
            with self._patched(), self.recorder:
                yield
                # A step that updates leaves its gradients in any state.
                if whole_step and not self.run.updates and not self.state.has_trained():
                    self.take_gradients()
                with self._guard("the state"):
                    self.state.take_end()
            self.run.error = None
        except Exception as error:
            self._note(error)
        finally:
            self._borders.close()

    def close(self) -> None:
        self._storages.close()

    def _note(self, error: Exception) -> None:
        run = self.run
        if error is not run.error or run.error_place is None:
            run.error, run.error_place, run.error_op = error, self._places.now(), ""
        if not run.error_op:
            run.error_place = self._places.of_error(error, run.error_place)

    # What the dispatcher does not see

    @contextlib.contextmanager
    def _patched(self) -> Iterator[None]:
        paths = {id(module): path for path, module in self._side.modules().items()}
        call, backward = torch.nn.Module._call_impl, torch.autograd.backward

        def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return call(module, *args, **kwargs)
            if (path := paths.get(id(module))) is None:
                if self._is_recording():
                    with self._guard("a module outside the model"):
                        self.state.take_constants(module)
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
        self.state.take_settings(optimizer)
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

    def take_loss(self, loss: Any, number: int = 1) -> None:
        for point in self._borders.take_results(LOSS, loss, number):
            point.date()

    def take_gradients(self) -> None:
        with self._guard("a parameter's gradient"):
            self.state.take_gradients()
