"""Takes a PyTorch model through its step, once, as the user would."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from qparity._aten import batches
from qparity._aten.dialect import ATEN
from qparity._aten.spelling import TORCH
from qparity._aten.state import plain_state
from qparity._aten.tensors import to_array, type_of
from qparity._aten.watcher import Watcher
from qparity._batch import split_batch
from qparity._calls.stepper import Mode, within_reach
from qparity._calls.tally import Tally
from qparity._frameworks.side import Side
from qparity._frameworks.torch_compiled import is_compiled
from qparity._interrupts import interruptible
from qparity._names import Names
from qparity._reduce.script import Spelling
from qparity._trace import Dialect, Run
from qparity._types import DType

# Among the addresses of generators.
_ON_THE_DEVICE = -1


class TorchStepper:
    small_step = 1 << 21

    def __init__(
        self,
        side: Side,
        loss: Callable[[Any, Any], Any] | None,
        optimizer: Callable[[list[Any]], Any] | None,
        step: Callable[[Any, Any, Any], Any] | None,
    ) -> None:
        self.side = side
        self.dialect: Dialect = ATEN
        self.spelling: Spelling = TORCH
        self.loss = loss
        self.step = step
        self.optimizer = side.new_optimizer(optimizer)
        # PyTorch's own, wherever the user keeps them.
        self._stepped: list[Any] = []
        # Those of the calls that have been examined.
        self._kinds: set[Any] = set()
        self.clear_gradients()

    def state(self) -> dict[str, Any]:
        return plain_state(self.side)

    def float_types(self) -> set[DType]:
        return {type_of(each.dtype) for each in self.state().values() if each.is_floating_point()}

    def is_parameter(self, tensor: Any) -> bool:
        return isinstance(tensor, torch.nn.Parameter)

    def save_gradients(self) -> Callable[[], None]:
        trained = [each for each in self.side.tensors().values() if each.requires_grad]
        gradients = [(t, None if t.grad is None else t.grad.clone()) for t in trained]

        def restore() -> None:
            for tensor, gradient in gradients:
                tensor.grad = None if gradient is None else gradient.clone()

        return restore

    def without_updates(self) -> TorchStepper:
        return TorchStepper(self.side, self.loss, None, None)

    @functools.cached_property
    def _constants(self) -> list[Any]:
        """Tensors from before the first step, as in a closure. No call has to account for them."""
        return within_reach(self, torch.Tensor)

    def clear_gradients(self) -> None:
        groups = getattr(self.optimizer, "param_groups", ())
        trained = [tensor for group in groups for tensor in group["params"]]
        for tensor in (*self.side.tensors().values(), *trained):
            if tensor.requires_grad and tensor.is_leaf:
                tensor.grad = None

    @contextlib.contextmanager
    def run(
        self, names: Names, leader: Run | None, batch: Any, mode: Mode, tally: Tally
    ) -> Iterator[Run]:
        known = None if mode.examined else self._kinds
        flat = not self.side.eager or is_compiled(self.step)
        watcher = Watcher(
            self.side, names, leader, self._stepped, tally, known, mode.lockstep, flat, mode.ranks
        )
        # While the candidate's watcher lives, the addresses that it knows stay its own.
        with contextlib.closing(watcher):
            self._take_step(watcher, batch, mode.training, mode.cast)
            if mode.entangled:
                watcher.state.keep()
            self._kinds |= watcher.recorder.kinds
            run = watcher.run
            used = [each for each, _ in run.generators.values()]
            for each in used + [torch.default_generator] * bool(run.draws):
                run.generator_ends[each._cdata] = to_array(each.get_state()).tobytes()
            if run.draws and self.side.device() != "cpu":
                # Each side's own device counts as one.
                run.generator_ends[_ON_THE_DEVICE] = to_array(self.side.random_state()[1]).tobytes()
            yield run

    @interruptible
    def _take_step(self, watcher: Watcher, batch: Any, training: bool, cast: bool) -> None:
        side = self.side
        state = plain_state(side).values()
        dtype = next((each.dtype for each in state if each.is_floating_point()), None)
        own = {side.memory(each) for each in state}
        if side.other is not None and side.other.framework != side.framework:
            batch = side.take(batch, side.other, False)
        batch = batches.copied(batch, side.device(), dtype if cast else None, own, not self.step)
        given = batches.tensors_of(batch)
        watcher.state.know(self._constants)
        if self.step is not None:
            watcher.state.name_inputs(tuple(given), {})
            with side.running(True), watcher.watching(given, self.optimizer, whole_step=True):
                watcher.take_loss(self.step(side.model, self.optimizer, batch))
            return
        parts = split_batch(batch, side.root.forward)
        training = training and self.loss is not None
        watcher.state.name_inputs(parts.args, parts.kwargs)
        numbers = itertools.count(1)

        def passes() -> Any:
            self.clear_gradients()
            output = watcher.call_model(parts.args, parts.kwargs)
            if self.loss is None:
                return None
            loss = self.loss(output, parts.target)
            if not side.is_tensor(loss):
                raise TypeError(f"the loss is a {type(loss).__name__}; it must be a tensor")
            watcher.take_loss(loss, next(numbers))
            if training and loss.requires_grad:
                side.backward([loss])
            elif training:
                watcher.take_gradients()
            return loss

        def closure() -> Any:
            with watcher.outside_the_optimizer():
                return passes()

        with side.running(training), watcher.watching(given, self.optimizer, whole_step=False):
            if not training or self.optimizer is None:
                passes()
            elif needs_closure(self.optimizer):
                watcher.update(self.optimizer, closure)
            else:
                passes()
                with torch.autocast(torch.device(side.device()).type, enabled=False):
                    watcher.update(self.optimizer)
        self.clear_gradients()


def needs_closure(optimizer: Any) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
