"""Finds what the user's code keeps within its reach."""

from __future__ import annotations

import contextlib
import functools
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

_DEPTH = 5
_LIBRARIES = ("torch", "numpy", "logging", "qparity")
_OPAQUE = (bool, int, float, str, bytes, type(None), type, types.ModuleType)


def reachable(roots: Iterable[Any], kinds: Any, through_code: bool = False) -> list[Any]:
    """The instances of `kinds` in containers and attributes; and with `through_code` also in the
    closures of functions, and the globals that they name."""
    found, seen = [], set()
    level = list(roots)
    for _ in range(_DEPTH):
        deeper: list[Any] = []
        for value in level:
            if isinstance(value, _OPAQUE) or id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, kinds):
                found.append(value)
            elif isinstance(value, types.FunctionType):
                deeper += _used_by(value) if through_code else ()
            else:
                deeper += _parts(value)
        level = deeper
    return found


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, (list, tuple, deque)):
        return value
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    return getattr(value, "__dict__", {}).values()


def _used_by(function: types.FunctionType) -> list[Any]:
    if str(function.__module__).partition(".")[0] in _LIBRARIES:
        return []
    used = [function.__globals__.get(name) for name in function.__code__.co_names]
    for cell in function.__closure__ or ():
        # A variable that has no value yet.
        with contextlib.suppress(ValueError):
            used.append(cell.cell_contents)
    return [*used, *(function.__defaults__ or ())]
