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
from qparity._aten.places import Places, PlacesByStack, in_backward
from qparity._aten.points import Points
from qparity._aten.recorder import Recorder
from qparity._aten.state import StatePoints
from qparity._aten.storages import Storages
from qparity._aten.tensors import unseen
from qparity._calls.masks import Masks
from qparity._calls.stepper import Ranks
from qparity._calls.tally import Tally
from qparity._compiled.watch import CompilerWatch
from qparity._frameworks.side import Side
from qparity._keys import LOSS, ROOT, layer_of
from qparity._names import Names
from qparity._reach import reachable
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
        flat: bool = False,
        ranks: Ranks | None = None,
    ) -> None:
        """
        Args:
            leader: The candidate's run, if this is the reference.
            stepped: The side's optimizers, to which any that is seen to step is added.
            known: As for Recorder.
            lockstep: Whether the sides run one step function, so that their borders correspond.
            flat: Whether it runs graphs in place of its modules, whose calls are left alone.
            ranks: For both sides, if the candidate is spread over several.
        """
        self.run = Run(flat=flat, compiled=flat, adopts=not flat)
        self._side = side
        self._stepped = stepped
        self._lockstep, self._ranks = lockstep, ranks
        # Whether the gradients are taken after each backward pass, or before the update.
        self._by_pass = lockstep
        state = side.tensors()
        layers = {id(each): layer_of(key) for key, each in state.items()}
        self._places = PlacesByStack(layers, side.modules()) if flat else Places(layers)
        self._storages = Storages(self.run, leader)
        masks = Masks(side, names, leader)
        self._points = Points(self.run, self._storages, names, leader, masks, ranks)
        self.state = StatePoints(side, stepped, self.run, self._storages, self._points)
        self.recorder = Recorder(
            self.run, self._places, self._storages, self._points, tally, known, self._points.draws
        )
        self._guard = self.recorder.guard
        self._compiler = CompilerWatch(
            side, self.run, self._places, self._storages, self.recorder, tally, known is None
        )
        if flat and side.runs_modules and side.shows_hooks:
            self.run.compiler = self._compiler
        turned = {id(t) for key, t in state.items() if names.pairing.is_transposed(key)}
        self._borders = Borders(
            side, self.run, self._points, self._places, self._guard, turned, lockstep
        )

    @contextlib.contextmanager
    def watching(self, batch: list[Any], optimizer: Any, whole_step: bool) -> Iterator[None]:
        """An exception of the user's code ends up in the run. In a `whole_step` of the user's,
        gradients may change after the backward pass."""
        # Until the update, a rank may hold only its own share of them.
        self._by_pass = self._lockstep and not (whole_step and self._ranks)
        try:
            with contextlib.ExitStack() as stack:
                self._storages.all_exposed = bool(stack.enter_context(self._compiler.hooks).failure)
                with self._guard("the state"):
                    self.state.take_start(batch, optimizer)
                    if self.run.flat and not self._compiler.is_inductor():
                        self.state.expose()
                stack.enter_context(self._patched(whole_step))
                stack.enter_context(self.recorder)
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
            if self._compiler.graphs:
                self.run.compiler = self._compiler
            if self.run.flat and self._compiler.hooks.failure:
                self.run.unseen = self._compiler.hooks.failure

    def call_model(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.run.flat:
            return self._side.call(args, kwargs)

        def call(_: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._side.call(args, kwargs)

        return self._borders.call(ROOT, self._side.root, call, args, kwargs)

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
    def _patched(self, whole_step: bool) -> Iterator[None]:
        paths = {id(module): path for path, module in self._side.modules().items()}
        call, backward = torch.nn.Module._call_impl, torch.autograd.backward

        def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return call(module, *args, **kwargs)
            if (path := paths.get(id(module))) is None:
                if self.recorder.is_recording():
                    with self._guard("a module outside the model"):
                        self.state.take_constants(module)
                return call(module, *args, **kwargs)
            return self._borders.call(path, module, call, args, kwargs)

        def run_backward(*args: Any, **kwargs: Any) -> None:
            backward(*args, **kwargs)
            if self._by_pass and not in_backward():
                self.take_gradients()

        def resize(storage: Any, size: int, inner: Any = torch.UntypedStorage.resize_) -> Any:
            with unseen():
                self._storages.before_resize(storage)
            return inner(storage, size)

        # After a graph break, Dynamo would compile any function of ours that it meets.
        ours = torch.compiler.disable
        with contextlib.ExitStack() as stack:
            if not self.run.flat:
                stack.enter_context(mock.patch.object(torch.nn.Module, "_call_impl", call_module))
                stack.enter_context(mock.patch.object(torch.UntypedStorage, "resize_", resize))
            stack.enter_context(mock.patch.object(torch.autograd, "backward", ours(run_backward)))
            for name in ("numpy", "tolist"):
                stack.enter_context(
                    mock.patch.object(torch.Tensor, name, ours(self._leaking(name)))
                )
            if whole_step:
                before = optimizers.register_optimizer_step_pre_hook(ours(self._begin_update))
                after = optimizers.register_optimizer_step_post_hook(ours(self._end_update))
                stack.callback(before.remove)
                stack.callback(after.remove)
            yield

    def _leaking(self, name: str) -> Any:
        method = getattr(torch.Tensor, name)

        def leak(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            if self.recorder.is_recording() and not tensors.is_wrapper(type(tensor)):
                place = self._places.now()
                with self._guard(f"{name}()"), unseen():
                    self._points.leaks(tensor, place)
                    if name == "numpy" and tensors.is_dense(tensor):
                        self._storages.expose(tensor)
            return method(tensor, *args, **kwargs)

        return leak

    def _begin_update(self, optimizer: Any, *_: Any) -> None:
        if not any(each is optimizer for each in self._stepped):
            self._stepped.append(optimizer)
        # A fused optimizer is handed gradients that are still scaled.
        scaled = getattr(optimizer, "grad_scale", None) is not None
        if not (self._by_pass or self.run.updates or scaled or in_backward()):
            self.take_gradients()
        self.state.take_settings(optimizer)
        self.run.updates += 1
        self._places.enter(OPTIMIZER)

    def _end_update(self, *_: Any) -> None:
        self._places.leave()

    def update(self, optimizer: Any, *closure: Any) -> None:
        """Without hooks, which a compiled optimizer would trace. It may wrap PyTorch's own."""
        inner = reachable([optimizer], torch.optim.Optimizer)
        for each in inner:
            self._begin_update(each)
            self._end_update()
        self._places.enter(OPTIMIZER)
        optimizer.step(*closure)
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
