"""What a checkup needs of a framework, beyond a Side."""

from __future__ import annotations

import abc
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from qparity._arrays import Array
from qparity._calls.stepper import Stepper
from qparity._frameworks.side import Side
from qparity._trace import Run


class Framework(abc.ABC):
    """`Any` stands for its tensors, modules and optimizers."""

    module_type: type
    # The attributes that every module has, and that hold no state of the user's.
    plumbing: frozenset[str]
    generator_types: tuple[type, ...] = ()
    # A parameter's attributes that only the user sets.
    parameter_flags: tuple[str, ...] = ()
    # What the framework's own way to eval mode and back would change, though set_mode does not.
    lost_with_the_mode = ""

    @abc.abstractmethod
    def runs_its_modules(self, side: Side) -> bool: ...

    @abc.abstractmethod
    def copy_of_batch(self, side: Side, batch: Any) -> Any:
        """With NumPy's arrays still as arrays."""

    def arrays(self, side: Side, tensor: Any) -> list[tuple[str, Array]]:
        """Its values, or by a suffix those of each tensor that it wraps."""
        return [("", side.to_array(tensor))]

    @abc.abstractmethod
    def tapped(
        self, module: Any, enter: Callable[..., Any], leave: Callable[..., None]
    ) -> contextlib.AbstractContextManager[None]:
        """Around each call: enter(module, args, kwargs), which may give other arguments and
        keywords, and leave(module, args, output)."""

    @abc.abstractmethod
    def gradient(self, parameter: Any) -> Any: ...

    @abc.abstractmethod
    def clear_gradient(self, parameter: Any) -> None: ...

    def update(self, side: Side, optimizer: Any, passes: Callable[[], Any]) -> None:
        passes()
        optimizer.step()

    def set_mode(self, side: Side, training: bool) -> None:
        (side.model.train if training else side.model.eval)()

    @abc.abstractmethod
    def at_dropouts(self, wipes: Callable[[], bool]) -> contextlib.AbstractContextManager[Any]:
        """Each dropout that is on asks whether it is to drop everything."""

    @abc.abstractmethod
    def through_a_file(self, state: Any) -> Any: ...

    @abc.abstractmethod
    def load(self, target: Any, state: Any) -> None: ...

    @abc.abstractmethod
    def makes_a_graph(self) -> bool:
        """False under no_grad."""

    @abc.abstractmethod
    def alias(self, tensor: Any) -> Any:
        """A tensor with the same values, whose gradient is that of its own uses."""

    @abc.abstractmethod
    def stepper(self, side: Side, loss: Any, optimizer: Any, step: Any) -> Stepper: ...

    @abc.abstractmethod
    def complete(self, run: Run) -> None:
        """Gives a run that has met no other all its calls."""

    @abc.abstractmethod
    def checkpoint(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls it, and all of it again in the backward pass."""

    @abc.abstractmethod
    def without_checkpoints(
        self, met: Callable[[], object]
    ) -> contextlib.AbstractContextManager[Any]:
        """Within it a checkpoint is a plain call, of which `met` is told."""

    def around_backward(
        self, side: Side, around: Callable[..., Any]
    ) -> contextlib.AbstractContextManager[Any]:
        """around(backward, args, kwargs) runs in the place of each backward pass."""
        return around_method(side, "backward", around)

    @abc.abstractmethod
    def compiled(self, model: Any) -> Any: ...


@contextlib.contextmanager
def around_method(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """around(method, args, kwargs) runs in its place, for this object alone."""
    attributes, own = vars(owner), getattr(owner, name)
    earlier = {each: attributes[each] for each in attributes.keys() & {name}}

    @functools.wraps(own)
    def method(*args: Any, **kwargs: Any) -> Any:
        return around(own, args, kwargs)

    attributes[name] = method
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(earlier)


class Naming:
    """Paddle numbers its tensors' names through the process, and keys an optimizer's state by
    them. So each model counts on its own, as in a new process."""

    def __init__(self) -> None:
        self._paddle = sys.modules.get("paddle")
        self._generator = self._paddle and self._paddle.base.unique_name.UniqueNameGenerator()
        self.counts = self._generator.ids if self._generator else {}

    def applied(self) -> contextlib.AbstractContextManager[Any]:
        if self._paddle is None:
            return contextlib.nullcontext()
        guard: contextlib.AbstractContextManager[Any] = self._paddle.utils.unique_name.guard(
            self._generator
        )
        return guard
