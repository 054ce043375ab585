"""Finds what the user's code keeps within its reach."""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

FRAMEWORKS = ("torch", "paddle", "numpy", "qparity")
_DEPTH = 7
_LIBRARIES = ("torch", "numpy", "logging", "qparity")
_OPAQUE = (bool, int, float, str, bytes, type(None), types.ModuleType)


@functools.cache
def is_users(module: str) -> bool:
    """Whether the Python module of this name is no installed library's."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names or package in FRAMEWORKS:
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return not ("/site-packages/" in file or "/dist-packages/" in file)


@functools.lru_cache(maxsize=4096)
def globals_of(code: types.CodeType) -> list[str]:
    return [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from nested(each)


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
            elif isinstance(value, (type, types.FunctionType)):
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
    if isinstance(value, (staticmethod, classmethod)):
        return [value.__func__]
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    return getattr(value, "__dict__", {}).values()


def _is_the_users(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] not in _LIBRARIES


def _used_by(code: type | types.FunctionType) -> list[Any]:
    if not _is_the_users(code):
        return []
    if isinstance(code, type):
        return list(vars(code).values())
    used = [code.__globals__.get(name) for name in code.__code__.co_names]
    return [*used, *(value for _, value in _cells(code)), *(code.__defaults__ or ())]


def _cells(function: types.FunctionType) -> Iterator[tuple[types.CellType, Any]]:
    for cell in function.__closure__ or ():
        # A variable that has no value yet.
        with contextlib.suppress(ValueError):
            yield cell, cell.cell_contents


def roots_of(modules: Iterable[Any]) -> list[Any]:
    """Their attributes and their methods."""
    modules = list(modules)
    kinds = {kind for module in modules for kind in type(module).__mro__ if _is_the_users(kind)}
    return [each for owner in (*modules, *kinds) for each in vars(owner).values()]


def _functions_of(modules: Iterable[Any]) -> list[types.FunctionType]:
    """The user's own methods and hooks."""
    hooks = (each.values() if isinstance(each, dict) else [each] for each in roots_of(modules))
    functions = (
        each.__func__ if isinstance(each, types.MethodType) else each
        for group in hooks
        for each in group
    )
    return [f for f in functions if isinstance(f, types.FunctionType) and _is_the_users(f)]


def closures_of(modules: Iterable[Any]) -> list[tuple[types.CellType, Any]]:
    """The variables of the functions around their methods and hooks, each with its value."""
    return [each for function in _functions_of(modules) for each in _cells(function)]


def containers_used_by(modules: list[Any]) -> list[Any]:
    """Those that their classes hold, and that their code names."""
    roots = [*_functions_of(modules), *{type(each) for each in modules}]
    return reachable(roots, (list, dict, set, deque), through_code=True)
