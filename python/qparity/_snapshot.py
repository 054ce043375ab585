"""Takes a model back to an earlier moment, so that a step can be run more than once."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from qparity import _restore
from qparity._arrays import Array, same
from qparity._frameworks.side import Side

_SCALARS = (bool, int, float, str, type(None), np.generic)


class Snapshot:
    """Parameters and buffers, and the plain attributes in which home-made modules keep state."""

    def __init__(self, side: Side, modules: Iterable[Any], tensors: Iterable[Any]) -> None:
        """Of these modules, whose parameters and buffers are `tensors`."""
        self._side = side
        self._attributes: list[tuple[Any, dict[str, Any]]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: dict[int, tuple[Any, Array]] = {}
        self._hidden: list[tuple[Any, dict[str, Any]]] = []
        for tensor in tensors:
            self._keep_tensor(tensor)
        inner: list[Any] = []
        for module in modules:
            attributes = {name: each for name, each in vars(module).items() if self._is_data(each)}
            self._hidden.append((module, side.hidden_attributes(module)))
            self._attributes.append((module, attributes))
            for value in attributes.values():
                self._keep(value)
            for value in vars(module).values():
                inner += self._beyond_keep(value)
        self._steps = _restore.save([side], inner, self._is_boundary) if inner else []

    def _is_data(self, value: Any) -> bool:
        return not callable(value) or self._side.is_tensor(value)

    def _beyond_keep(self, value: Any) -> list[Any]:
        """The objects and nested containers in an attribute."""
        if isinstance(value, dict):
            value = list(value.values())
        parts = value if isinstance(value, (list, tuple, deque)) else [value]
        return [
            each
            for each in parts
            if not isinstance(each, _SCALARS) and not self._is_boundary(each)
            if each is not value or not isinstance(each, (set, np.ndarray))
        ]

    def _is_boundary(self, value: Any) -> bool:
        """Modules and tensors are kept in other ways."""
        if not self._side.is_tensor(value):
            return hasattr(type(value), "named_parameters")
        self._keep(value)
        return True

    def _keep(self, value: Any) -> None:
        if isinstance(value, (list, dict, set, deque, np.ndarray)):
            self._containers.append((value, value.copy()))
        if isinstance(value, dict):
            value = list(value.values())
        for tensor in value if isinstance(value, (list, tuple, deque)) else [value]:
            if self._side.is_tensor(tensor) and id(tensor) not in self._tensors:
                if self._side.memory(tensor) not in self._theirs:
                    self._keep_tensor(tensor)

    def _keep_tensor(self, tensor: Any) -> None:
        self._tensors[id(tensor)] = tensor, self._side.to_array(tensor)

    @functools.cached_property
    def _theirs(self) -> set[int]:
        """A model may refer to the other side's state, which has its own snapshots."""
        other = self._side.other
        return set() if other is None else {*map(other.memory, other.tensors().values())}

    def restore(self) -> None:
        for step in reversed(self._steps):
            step()
        for module, attributes in self._attributes:
            now = vars(module)
            for name in [name for name in now if name not in attributes]:
                if self._is_data(now[name]):
                    del now[name]
            now.update(attributes)
        for module, attributes in self._hidden:
            for name, value in attributes.items():
                setattr(module, name, value)
        for container, saved in self._containers:
            _refill(container, saved)
        for tensor, array in self._tensors.values():
            if not same(self._side.peek(tensor), array):
                self._side.assign(tensor, array)


def _refill(container: Any, saved: Any) -> None:
    def identities(items: Any) -> list[int]:
        return [id(each) for each in (items.values() if isinstance(items, dict) else items)]

    if isinstance(container, np.ndarray):
        if not same(container, saved):
            container[...] = saved
    elif identities(container) != identities(saved):
        container.clear()
        (container.update if isinstance(container, (dict, set)) else container.extend)(saved)
