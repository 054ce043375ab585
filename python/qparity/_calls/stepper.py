"""Takes one side through its step, once, as the user would."""

from __future__ import annotations

import functools
import inspect
import itertools
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from qparity._aten import batches
from qparity._aten.state import plain_state
from qparity._aten.watcher import Watcher
from qparity._frameworks.side import Side
from qparity._lockstep.player import split_batch
from qparity._lockstep.snapshot import Snapshot
from qparity._reach import reachable, roots_of


class Start:
    """What a side has to find as its step begins, though the other side has run since."""

    def __init__(self, side: Side, entangled: bool) -> None:
        """Only sides that share modules or tensors can change each other's state."""
        self._side = side
        self.entangled = entangled
        self._random = side.random_state(), random.getstate(), np.random.get_state(legacy=False)
        self._snapshot = Snapshot(side) if entangled else None
        trained = [each for each in side.tensors().values() if entangled and each.requires_grad]
        self._gradients = [(t, None if t.grad is None else t.grad.clone()) for t in trained]

    def restore(self) -> None:
        self._side.set_random_state(self._random[0])
        random.setstate(self._random[1])
        np.random.set_state(self._random[2])
        if self._snapshot is not None:
            self._snapshot.restore()
        for tensor, gradient in self._gradients:
            tensor.grad = None if gradient is None else gradient.clone()


class Stepper:
    def __init__(
        self,
        side: Side,
        loss: Callable[[Any, Any], Any] | None,
        optimizer: Callable[[list[Any]], Any] | None,
        step: Callable[[Any, Any, Any], Any] | None,
    ) -> None:
        self.side = side
        self.loss = loss
        self.step = step
        parameters = list(side.root.parameters())
        self.optimizer = optimizer(parameters) if optimizer and parameters else None
        # PyTorch's own, wherever the user keeps them.
        self.stepped: list[Any] = []
        self.clear_gradients()

    def within_reach(self, kinds: Any) -> list[Any]:
        """The objects of these kinds that the side's code can get at."""
        roots = [self.step, self.loss, *roots_of(self.side.modules().values())]
        return reachable(roots, kinds, through_code=True)

    @functools.cached_property
    def _constants(self) -> list[Any]:
        """Tensors from before the first step, as in a closure. No call has to account for them."""
        return self.within_reach(torch.Tensor)

    def clear_gradients(self) -> None:
        groups = getattr(self.optimizer, "param_groups", ())
        trained = [tensor for group in groups for tensor in group["params"]]
        for tensor in (*self.side.tensors().values(), *trained):
            if tensor.requires_grad and tensor.is_leaf:
                tensor.grad = None

    def run(self, watcher: Watcher, batch: Any, training: bool, cast: bool) -> None:
        """`cast` gives the batch's floats the type of the parameters."""
        side = self.side
        state = plain_state(side).values()
        dtype = next((each.dtype for each in state if each.is_floating_point()), None)
        own = {side.memory(each) for each in state}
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
            output = side.call(parts.args, parts.kwargs)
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
            elif _needs_closure(self.optimizer):
                self.optimizer.step(closure)
            else:
                passes()
                with torch.autocast(torch.device(side.device()).type, enabled=False):
                    watcher.update(self.optimizer)
        self.clear_gradients()


def _needs_closure(optimizer: Any) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
