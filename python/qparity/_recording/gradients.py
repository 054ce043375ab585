"""Where the gradients at a module's border are taken."""

from __future__ import annotations

import itertools
from typing import Any, Protocol

from qparity._frameworks.side import Side
from qparity._native import Entry


class Receiver(Protocol):
    """Each method gives the gradient to go on with. `number` counts the backward passes."""

    def gradient(self, entry: Entry, number: int, gradient: Any) -> Any: ...

    def share(self, entry: Entry, number: int, gradient: Any, count: int) -> Any:
        """One of `count` whose sum is the entry's gradient."""


class BorderGradients(Protocol):
    """`entry` names the gradient, and the tensor that is returned is the one to go on with."""

    def enter(self) -> None: ...

    def of_input(self, entry: Entry, tensor: Any) -> Any:
        """The module's own share of it."""

    def of_output(self, entry: Entry, tensor: Any, wanted: bool) -> Any:
        """Unless it is `wanted`, that of a tensor that is only handed on may be left out."""

    def leave(self) -> None: ...

    def is_lost(self, key: str) -> bool:
        """Whether there may have been such a gradient, which could not be taken."""

    def close(self) -> None: ...


class Copies:
    """Puts a copy into the graph at each border, whose gradient has no other uses in it. Where a
    tensor has three or more uses, that changes the order in which their gradients are summed."""

    def __init__(self, side: Side, receiver: Receiver) -> None:
        self._side, self._receiver = side, receiver

    def enter(self) -> None:
        pass

    def of_input(self, entry: Entry, tensor: Any) -> Any:
        if not self._side.needs_gradient(tensor):
            return tensor
        copy, passes = tensor.clone(), itertools.count(1)
        if self._side.needs_gradient(copy):
            copy.register_hook(lambda each: self._receiver.gradient(entry, next(passes), each))
        return copy

    def of_output(self, entry: Entry, tensor: Any, wanted: bool) -> Any:
        return self.of_input(entry, tensor)

    def leave(self) -> None:
        pass

    def is_lost(self, key: str) -> bool:
        return False

    def close(self) -> None:
        pass
