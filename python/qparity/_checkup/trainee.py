"""A model and its optimizer, which train freely, as in the user's own loop."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from qparity._arrays import Array
from qparity._batch import split_batch
from qparity._checkup.framework import Framework, Naming
from qparity._frameworks.side import Side
from qparity._keys import escaped, state_key

# A call of the model: its arguments and its keywords.
Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def digest(array: Array) -> tuple[Any, ...]:
    data = pickle.dumps(array.tolist()) if array.dtype == object else array.tobytes()
    return array.shape, array.dtype.name, zlib.crc32(data)


@dataclasses.dataclass
class Recipe:
    """How the user trains."""

    batches: list[Any]
    loss: Callable[[Any, Any], Any] | None
    optimizer: Callable[[list[Any]], Any] | None
    step: Callable[[Any, Any, Any], Any] | None
    before_step: Callable[[Any, int], object] | None
    # The user's generators that no model holds. They count as the process's own.
    generators: list[Any] = dataclasses.field(default_factory=list)

    def batch(self, number: int) -> Any:
        return self.batches[number % len(self.batches)]


class Trainee:
    def __init__(self, side: Side, framework: Framework, naming: Naming, recipe: Recipe) -> None:
        self.side, self.framework, self.naming, self.recipe = side, framework, naming, recipe
        self.optimizer: Any = None
        # How much later than it is before_step is told that it is.
        self.leap = 0

    def make_optimizer(self) -> None:
        with self.naming.applied():
            self.optimizer = self.side.new_optimizer(self.recipe.optimizer)

    def parameters(self) -> dict[str, Any]:
        named = self.side.root.named_parameters()
        return {state_key(escaped(name)): each for name, each in named}

    def saved_tensors(self) -> dict[str, Any]:
        """Those of state_dict(), by key."""
        state = self.side.root.state_dict().items()
        return {state_key(escaped(at)): each for at, each in state if self.side.is_tensor(each)}

    def bits(self, tensor: Any) -> tuple[Any, ...]:
        """Equal for equal tensors."""
        return tuple(digest(each) for _, each in self.framework.arrays(self.side, tensor))

    def prepare(self, number: int) -> None:
        """A schedule may be a list, so a step beyond the batches counts as the last."""
        if self.recipe.before_step is not None:
            told = number + self.leap if self.leap else min(number, len(self.recipe.batches) - 1)
            self.side.prepare(self.recipe.before_step, told)

    def step(self, number: int, after_backward: Callable[[], object] = lambda: None) -> Any:
        """Gives the loss."""
        side, recipe = self.side, self.recipe
        with self.naming.applied():
            self.prepare(number)
            batch = self.framework.copy_of_batch(side, recipe.batch(number))
            if recipe.step is not None:
                with side.running(True):
                    return recipe.step(side.model, self.optimizer, batch)
            return self._usual_step(batch, after_backward)

    def _usual_step(self, batch: Any, after_backward: Callable[[], object]) -> Any:
        side, loss = self.side, self.recipe.loss
        parts = split_batch(batch, side.root.forward)
        args, kwargs, target = side.take((parts.args, parts.kwargs, parts.target), side, False)
        training = side.root.training and loss is not None
        losses = [None]

        def passes() -> Any:
            self._clear_gradients()
            output = side.call(args, kwargs)
            if loss is None:
                return None
            losses.append(value := loss(output, target))
            if not side.is_tensor(value):
                raise TypeError(f"the loss is a {type(value).__name__}; it must be a tensor")
            if training and side.needs_gradient(value):
                side.backward([value])
                after_backward()
            return value

        with side.running(training):
            if training and self.optimizer is not None:
                self.framework.update(side, self.optimizer, passes)
            else:
                passes()
        self._clear_gradients()
        return losses[-1]

    def _clear_gradients(self) -> None:
        for parameter in self.side.root.parameters():
            self.framework.clear_gradient(parameter)

    def call(self, inputs: Inputs) -> None:
        self.side.call(*self.side.take(inputs, self.side, False))

    @contextlib.contextmanager
    def evaluating(self, number: int, gradients: bool = False) -> Iterator[None]:
        with self.naming.applied(), self._in_eval_mode(number), self.side.running(gradients):
            yield

    @contextlib.contextmanager
    def _in_eval_mode(self, number: int) -> Iterator[None]:
        """before_step sees the mode, so that it can freeze observers, and may have set another."""
        side = self.side
        training = side.root.training
        modes = [(module, module.training) for module in side.modules().values()]
        self.framework.set_mode(side, False)
        if self.recipe.before_step is not None:
            self.prepare(number)
            self.framework.set_mode(side, False)
        yield
        self.framework.set_mode(side, training)
        for module, mode in modes:
            module.training = mode
