"""What lockstep needs of a model, whatever its framework."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from qparity._arrays import FLOAT32_EPSILON, Array, same
from qparity._keys import ROOT, escaped, map_outputs, name_of, state_key


@dataclasses.dataclass
class Stock:
    """A framework's own quantizer, in the referee's terms."""

    kind: str
    settings: dict[str, bool | int | float | str]
    # The referee's name for each buffer and parameter, and its dotted name within the module.
    state: dict[str, str]
    # False for a subclass and the like, which may mean to follow another formula.
    unmodified: bool = True
    # False if the framework's release has another gradient rule than the referee.
    same_gradient: bool = True


@dataclasses.dataclass
class Saved:
    """How to put an object back as it is, and the objects in it, which are put back before it."""

    restore: Callable[[], object] = lambda: None
    parts: list[Any] = dataclasses.field(default_factory=list)
    # Is called before anything is put back.
    before: Callable[[], object] | None = None


class Visitor(Protocol):
    """Is told of each call of a module, around the user's hooks. It gives what to go on with."""

    def enter(self, path: str, module: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def leave(self, path: str, module: Any, output: Any) -> Any: ...

    def unwind(self) -> None:
        """In place of `leave`, if the module has raised."""


class Side(abc.ABC):
    """One model. `Any` stands for the framework's tensors and modules."""

    framework: str
    # Runs its Python line by line, so that it can adopt the other side's values.
    eager = True
    # Whether the values at its modules' borders can be seen.
    tappable = True
    # Whether a module that changes its input in place still does so under a tap.
    keeps_aliases = False
    # Whether the user's forward hooks can be counted; a recorded graph has them baked in.
    shows_hooks = True
    # False if its state has no names but those that the framework made up.
    has_names = True
    # False if its modules only hold state, and cannot be called on their own.
    runs_modules = True

    def __init__(self, model: Any, name: str) -> None:
        # What the user calls, and the module inside any wrapper.
        self.model = model
        self.root = model
        self.name = name
        # Things that the verdict should mention.
        self.notes: list[str] = []
        # The model that it is checked against, if that is in this process.
        self.other: Side | None = None

    def release(self) -> str:
        return f"{self.framework} {sys.modules[self.framework].__version__}"

    # The model

    @abc.abstractmethod
    def named_modules(self) -> Iterator[tuple[str, Any]]: ...

    def modules(self) -> dict[str, Any]:
        return {escaped(self.plain_path(at)) or ROOT: module for at, module in self.named_modules()}

    def tensors(self) -> dict[str, Any]:
        """Parameters and buffers, by key."""
        named = [*self.root.named_parameters(), *self.root.named_buffers()]
        return {state_key(escaped(self.plain_path(name))): tensor for name, tensor in named}

    def plain_path(self, dotted: str) -> str:
        """Without the names that wrappers add."""
        return dotted

    def state(self, like: dict[str, Array] | None = None) -> dict[str, Array]:
        """Arrays that are the same as in `like` are shared with it."""
        known = like or {}
        return {key: self.keep(each, known.get(key)) for key, each in self.tensors().items()}

    def origins(self) -> dict[str, tuple[str, int]]:
        """By key, where the framework notes it: what made a tensor, and its serial number."""
        return {}

    def is_statistic(self, key: str, tensor: Any) -> bool:
        """Whether a forward pass may move it. A scale can look trainable: Paddle's quantizers lose
        their stop_gradient at their first update."""
        small = len(tensor.shape) <= 1 and name_of(key) not in ("weight", "bias")
        return small or not self.needs_gradient(tensor)

    def hidden_attributes(self, module: Any) -> dict[str, Any]:
        """Attributes that a forward pass may rebind, and that vars(module) does not show."""
        return {}

    @abc.abstractmethod
    def save(self, value: Any) -> Saved | None:
        """Of one of the framework's objects, all but its Python attributes. None for any other."""

    def stock(self, module: Any) -> Stock | None:
        return None

    def stock_state(self, module: Any, stock: Stock, suffix: str) -> dict[str, Array]:
        return {
            name + suffix: self.to_array(tensor)
            for name, dotted in stock.state.items()
            if self.is_tensor(tensor := operator.attrgetter(dotted)(module))
        }

    @abc.abstractmethod
    def forward_hooks(self, module: Any) -> tuple[list[Any], list[Any]]:
        """The user's, that run before the module and after it."""

    def drop_forward_hooks(self) -> None:
        """Those of forward_hooks, from every module."""
        raise NotImplementedError

    @abc.abstractmethod
    def dropout_rate(self, module: Any) -> float:
        """0 for anything but an elementwise dropout that is training."""

    # Running it

    def prepare(self, before_step: Callable[[Any, int], object], step: int) -> None:
        before_step(self.model, step)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.model(*args, **kwargs)

    @abc.abstractmethod
    def visiting(
        self, modules: dict[str, Any], visitor: Visitor
    ) -> contextlib.AbstractContextManager[None]: ...

    def on_made_up_values(self) -> contextlib.AbstractContextManager[Any]:
        """Around a call on values that a module may refuse, which must then do no lasting harm."""
        return contextlib.nullcontext()

    def builds_graph(self) -> bool:
        """Whether a checkpoint that computes this again will send no gradient through it."""
        return False

    def in_backward(self) -> bool:
        return False

    def why_unseen(self) -> str:
        """Why its calls cannot be judged. Empty if they can."""
        return ""

    @abc.abstractmethod
    def running(self, gradients: bool) -> contextlib.AbstractContextManager[Any]:
        """Surrounds a forward and a backward pass."""

    def autocast_epsilon(self) -> float:
        """Of the type that products are cast to at this moment, and 0 if they are not."""
        return 0.0

    def product_errors(self) -> dict[str, float]:
        """For "convolution" and "matmul", the kernels' error if it exceeds their type's."""
        return {}

    def in_float32(self, module: Any) -> contextlib.AbstractContextManager[Any]:
        """Widens the state of a module in a half type."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def backward(self, outputs: list[Any], gradients: list[Any] | None = None) -> None: ...

    @abc.abstractmethod
    def random_state(self) -> Any: ...

    @abc.abstractmethod
    def set_random_state(self, state: Any) -> None: ...

    @abc.abstractmethod
    def device(self) -> str: ...

    def new_optimizer(self, make: Callable[[list[Any]], Any] | None) -> Any:
        """None for a model without parameters, which no optimizer takes."""
        parameters = list(self.root.parameters())
        return make(parameters) if make and parameters else None

    def slots(self, optimizer: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        """What the optimizer keeps for these tensors, by keys such as `fc/weight.exp_avg`."""
        return {}

    def optimizer_settings(self, optimizer: Any) -> dict[str, Any]:
        """What a scheduler may move, by names that are for the user."""
        return {}

    def update_settings(self, optimizer: Any) -> list[tuple[dict[str, Any], list[Any]]]:
        """The numbers in an update's formula, each time with the parameters that they hold for."""
        return []

    def plain_slots(self, optimizer: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        """The numbers that the optimizer keeps beside its tensors, by the same kind of key."""
        return {}

    def add_slot(
        self, optimizer: Any, parameter: Any, name: str, value: Any, dtype: str | None = None
    ) -> None:
        """For an optimizer that has not stepped yet. `value` is a number, or an array."""
        raise NotImplementedError

    def frozen_state(self) -> dict[str, Array]:
        """What converted modules hold outside their parameters and buffers."""
        return {}

    # Tensors

    @abc.abstractmethod
    def is_tensor(self, value: Any) -> bool: ...

    @abc.abstractmethod
    def epsilon(self, tensor: Any) -> float:
        """Of its type, and 0 for integers and flags."""

    def narrow_type(self, tensor: Any) -> str | None:
        """The name of its type, if to_array widens that to float32."""
        narrow = self.epsilon(tensor) > FLOAT32_EPSILON
        return str(tensor.dtype).rpartition(".")[2].lower() if narrow else None

    def memory(self, tensor: Any) -> int:
        """The same for tensors that are known to share their values."""
        return id(tensor)

    def level(self, tensor: Any) -> float:
        """The distance between the levels of a true integer tensor, and 0 for any other."""
        return 0.0

    @abc.abstractmethod
    def needs_gradient(self, tensor: Any) -> bool: ...

    @abc.abstractmethod
    def to_array(self, tensor: Any) -> Array:
        """A copy that loses nothing."""

    def peek(self, tensor: Any) -> Array:
        """As to_array, but it may be the tensor's own memory, read-only and good for a moment."""
        return self.to_array(tensor)

    def to_bits(self, tensor: Any) -> Array:
        """As to_array, but bfloat16 may come as its bits in int16, which only a dump takes."""
        return self.to_array(tensor)

    def keep(self, tensor: Any, *known: Array | None) -> Array:
        """As to_array, but one of `known` if that is the same, which saves time and memory."""
        seen = self.peek(tensor)
        for each in known:
            if each is not None and each.dtype == seen.dtype and same(each, seen):
                return each
        return seen if seen.flags.writeable else seen.copy()

    @abc.abstractmethod
    def from_array(self, array: Array, like: Any = None) -> Any:
        """A copy on the model's device; with the type and layout of `like`, if that is given."""

    @abc.abstractmethod
    def assign(self, tensor: Any, array: Array) -> None:
        """In place, and unseen by autograd."""

    def version(self, tensor: Any) -> int:
        """Rises when the tensor is changed in place."""
        return 0

    def write_back(self, original: Any, changed: Any) -> None:
        raise NotImplementedError

    def take(self, batch: Any, source: Side, cast: bool) -> Any:
        """A private copy of some of a batch. `cast` gives floats the type of the parameters."""
        own = self.tensors().values() if cast else ()
        like = next((each for each in own if self.epsilon(each) > 0), None)

        def convert(_: str, value: Any) -> Any:
            if isinstance(value, np.ndarray):
                value = self.from_array(value)
            elif not self.is_tensor(value):
                if not source.is_tensor(value):
                    return value
                value = self.from_array(source.to_array(value))
            return self.cast(value, like) if like is not None and self.epsilon(value) else value

        return map_outputs(convert, self.copy_of_inputs(batch))

    @abc.abstractmethod
    def copy_of_inputs(self, batch: Any) -> Any:
        """With copies of its containers, and of the tensors that are this framework's."""

    @abc.abstractmethod
    def cast(self, tensor: Any, like: Any) -> Any: ...
