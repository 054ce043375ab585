"""Leaves models as they were found, whatever was done to them in between."""

from __future__ import annotations

import argparse
import array
import contextlib
import copy
import dataclasses
import functools
import operator
import random
import sys
import types
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from qparity import _interrupts
from qparity._frameworks.side import Saved, Side

_ATOMS = (bool, int, float, complex, str, bytes, type(None), np.generic)
_CODE = (type, types.ModuleType, types.FunctionType)
_RECORDS = (types.SimpleNamespace, argparse.Namespace, ChainMap, UserDict, UserList)


@contextlib.contextmanager
def restoring(sides: list[Side]) -> Iterator[None]:
    """At its end, all that the models hold is the same object as before, with the same bits."""
    pending = save(sides, [side.model for side in sides])
    try:
        yield
    finally:
        errors: list[BaseException] = []
        # Neither Ctrl-C nor an error may leave a model half restored.
        with _interrupts.deferred():
            while pending:
                try:
                    pending[-1]()
                except KeyboardInterrupt as interrupt:
                    # The step is taken again, which does no harm.
                    errors.append(interrupt)
                    continue
                except Exception as error:
                    errors.append(error)
                pending.pop()
        if errors:
            raise errors[0]


def save(
    sides: list[Side], values: Iterable[Any], skip: Callable[[Any], bool] = lambda _: False
) -> list[Callable[[], object]]:
    """Gives the steps that put back all that `values` hold, to be taken from the last to the
    first."""
    packages = {_package(each) for side in sides for each in side.modules().values()}
    steps, firsts = [], []
    seen: dict[int, Any] = {}
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        if isinstance(value, _ATOMS + _CODE) or id(value) in seen or skip(value):
            continue
        # Held, so that no other object gets its id.
        seen[id(value)] = value
        owner = next((side for side in sides if side.model is value), sides[0])
        hidden = owner.save(value) or sides[-1].save(value)
        own = hidden is not None or _is_the_models_own(value, packages)
        attributes = _save_attributes(value) if own else None
        for each in filter(None, (hidden, attributes, _save_contents(value))):
            steps.append(each.restore)
            firsts += [each.before] if each.before else []
            waiting += each.parts
    return steps + firsts


def _package(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _is_the_models_own(value: Any, packages: set[str]) -> bool:
    """A logger or a writer of some library is not: it may have threads and files to keep up with.
    `packages` are those that define the models' modules."""
    if isinstance(value, _RECORDS) or dataclasses.is_dataclass(value):
        return True
    package = _package(value)
    if package in sys.stdlib_module_names or package in ("torch", "paddle", "numpy"):
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in packages or not ("/site-packages/" in file or "/dist-packages/" in file)


def _save_attributes(value: Any) -> Saved:
    kind, absent = type(value), object()
    slots = [
        each
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for each in vars(base).values()
        if isinstance(each, types.MemberDescriptorType)
    ]
    held = [getattr(value, each.__name__, absent) for each in slots]

    def restore() -> None:
        if type(value) is not kind:
            object.__setattr__(value, "__class__", kind)
        for slot, each in zip(slots, held, strict=True):
            if each is not absent:
                slot.__set__(value, each)
            elif hasattr(value, slot.__name__):
                slot.__delete__(value)

    return Saved(restore, [*held, getattr(value, "__dict__", None)])


def _save_contents(value: Any) -> Saved | None:
    if isinstance(value, (tuple, frozenset)):
        return Saved(parts=list(value))
    # A hook may be a method of the object that holds its state.
    if isinstance(value, types.MethodType):
        return Saved(parts=[value.__self__])
    if isinstance(value, functools.partial):
        return Saved(parts=[value.func, value.args, value.keywords])
    if isinstance(value, (bytearray, array.array)):
        return Saved(functools.partial(value.__setitem__, slice(None), value[:]))
    if isinstance(value, (dict, list, set, deque)):
        items = _items(value)
        return Saved(functools.partial(_refill, value, items), items)
    if isinstance(value, np.ndarray) and value.flags.writeable and not isinstance(value, np.memmap):
        objects = list(value.flat) if value.dtype == object else []
        return Saved(functools.partial(np.copyto, value, value.copy()), objects)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Saved(functools.partial(value.setstate, value.getstate()))
    if isinstance(value, np.random.RandomState):
        return Saved(functools.partial(value.set_state, value.get_state(legacy=False)))
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Saved(functools.partial(setattr, bits, "state", copy.deepcopy(bits.state)))
    return None


def _items(container: Any) -> list[Any]:
    """A dict's keys and values take turns."""
    if isinstance(container, dict):
        return [each for pair in container.items() for each in pair]
    return list(container)


def _refill(container: Any, items: list[Any]) -> None:
    now = _items(container)
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, each in zip(items[::2], items[1::2], strict=True):
            container[key] = each
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
