"""Keeps made-up values out of the state that a module's code has outside the module."""

from __future__ import annotations

import contextlib
import functools
import math
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from qparity._frameworks.side import Side
from qparity._reach import closures_of, containers_used_by, globals_of, is_users, nested
from qparity._restore import save

# A larger tensor is a weight or data, which would be copied for every probe.
_MOST_ELEMENTS = 1 << 20
# A longer container is not searched for code and modules.
_MOST_ITEMS = 256
_ABSENT = object()


def _is_module(value: Any) -> bool:
    return hasattr(type(value), "named_parameters")


@contextlib.contextmanager
def restoring_outside(side: Side, modules: Iterable[Any]) -> Iterator[None]:
    """For globals, closures, class attributes, and other modules that these refer to."""

    def skip(value: Any) -> bool:
        is_array = side.is_tensor(value) or isinstance(value, np.ndarray)
        return _is_module(value) or (is_array and math.prod(value.shape) > _MOST_ELEMENTS)

    cells = closures_of(modules := list(modules))
    values = [value for _, value in cells] + containers_used_by(modules)
    outside = _Outside(modules)
    steps = outside.steps + save([side], values, _is_module) + save([side], outside.values, skip)
    try:
        yield
    finally:
        for cell, value in cells:
            cell.cell_contents = value
        for step in reversed(steps):
            step()


class _Outside:
    def __init__(self, modules: list[Any]) -> None:
        # What the variables hold, and the steps that give it to them again.
        self.values: list[Any] = []
        self.steps: list[Callable[[], object]] = []
        self._own = set(map(id, modules))
        seen, waiting = {}, list(modules)
        while waiting:
            if id(value := waiting.pop()) not in seen:
                seen[id(value)] = value
                waiting += self._parts(value)

    def _parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind is types.FunctionType:
            return self._of_function(value) if is_users(str(value.__module__)) else ()
        if issubclass(kind, type):
            return self._of_class(value) if is_users(str(value.__module__)) else ()
        if issubclass(kind, (types.MethodType, staticmethod, classmethod)):
            return value.__func__, getattr(value, "__self__", None)
        if kind is functools.partial:
            return value.func, value.args, value.keywords
        if issubclass(kind, (dict, list, tuple, deque)) and len(value) <= _MOST_ITEMS:
            return list(value.values() if issubclass(kind, dict) else value)
        if _is_module(value) and id(value) not in self._own:
            # Such as a shared observer. Its children might be the whole model.
            self.values.append(vars(value))
            return [kind]
        if _is_module(value) or is_users(str(kind.__module__)):
            return [kind, *getattr(value, "__dict__", {}).values()]
        return ()

    def _of_class(self, kind: type) -> list[Any]:
        held = dict(vars(kind))

        def restore() -> None:
            for name in vars(kind).keys() - held.keys():
                delattr(kind, name)
            for name, each in held.items():
                if vars(kind).get(name, _ABSENT) is not each:
                    setattr(kind, name, each)

        self.steps.append(restore)
        self.values += (each for name, each in held.items() if not name.startswith("__"))
        return [*kind.__bases__, *(each for name, each in held.items() if name != "__init__")]

    def _of_function(self, function: types.FunctionType) -> list[Any]:
        codes, own = list(nested(function.__code__)), function.__globals__
        variables = [(own, name) for name in {name for each in codes for name in globals_of(each)}]
        for space, name in list(variables):
            # In another file of the user's, a global is an attribute.
            if type(file := space.get(name)) is types.ModuleType and is_users(file.__name__):
                names = {each for code in codes for each in code.co_names}
                variables += [(vars(file), each) for each in names & vars(file).keys()]
        found = [*(function.__defaults__ or ()), vars(function)]
        for space, name in variables:
            if name in space:
                found.append(space[name])
                self.steps.append(functools.partial(space.__setitem__, name, space[name]))
        for cell in function.__closure__ or ():
            # A variable may have no value yet.
            with contextlib.suppress(ValueError):
                found.append(cell.cell_contents)
                self.steps.append(functools.partial(setattr, cell, "cell_contents", found[-1]))
        self.values += found
        return found
