"""What the user's functions reach through their globals and closures."""

from __future__ import annotations

import contextlib
import functools
import gc
import random
import sys
import types
from collections.abc import Iterable
from typing import Any

from qparity._checkup.randomness import GENERATORS
from qparity._checkup.slots import CACHE, MOST_ITEMS, Slot
from qparity._reach import globals_of, is_users, nested


class Surroundings:
    def __init__(self, functions: Iterable[Any]) -> None:
        self.values: list[Any] = []
        # The globals and closure variables, and all names that the code uses.
        self.places: list[Slot] = []
        self.names: set[str] = set()
        # As by `type(x) is set`, which no stand-in for a set would pass.
        self.tests_for_a_set = False
        # The globals of the user's modules, by address.
        self.spaces: dict[int, dict[str, Any]] = {}
        self._variables: list[tuple[Slot, str]] = []
        seen, waiting = set(), list(functions)
        while waiting:
            if id(value := waiting.pop()) not in seen:
                seen.add(id(value))
                self.values.append(value)
                waiting += self._parts(value)

    def generators(self) -> list[Any]:
        torch = sys.modules.get("torch")
        kinds = (*GENERATORS, *([torch.Generator] if torch else []))
        found = (each for each in self.values if issubclass(type(each), kinds))
        return [each for each in found if not isinstance(each, random.SystemRandom)]

    def name_of(self, value: Any) -> str:
        """That of a variable which holds it, or else that of its type."""
        names = (name for place, name in self._variables if place.get() is value)
        return next(names, type(value).__name__)

    def _parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind is types.FunctionType:
            return [vars(value), *self._reached_by(value)]
        if issubclass(kind, (types.MethodType, staticmethod, classmethod)):
            return value.__func__, getattr(value, "__self__", None)
        if kind is CACHE:
            # Its results too, such as a teacher that is loaded once.
            return gc.get_referents(value) if is_users(str(value.__module__)) else ()
        if issubclass(kind, functools.partial):
            return value.func, value.args, value.keywords
        if issubclass(kind, (dict, list, tuple)) and len(value) <= MOST_ITEMS:
            return dict.values(value) if issubclass(kind, dict) else list(value)
        if issubclass(kind, type):
            own = is_users(str(value.__module__))
            return [*vars(value).values(), *value.__bases__] if own else ()
        if kind is types.SimpleNamespace or is_users(str(kind.__module__)):
            return [kind, *getattr(value, "__dict__", {}).values()]
        return ()

    def _reached_by(self, function: types.FunctionType) -> list[Any]:
        if not is_users(str(function.__globals__.get("__name__"))):
            return []
        codes = list(nested(function.__code__))
        names = {name for code in codes for name in code.co_names}
        self.names |= names
        self.tests_for_a_set |= any({"type", "set"} <= {*globals_of(each)} for each in codes)
        cells = zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)
        places = [(Slot(cell, "cell_contents", "", "closure"), name) for cell, name in cells]
        spaces = [function.__globals__]
        self.spaces[id(spaces[0])] = spaces[0]
        for space in spaces:
            for name in sorted(names & space.keys()):
                places.append((Slot(space, name, "", "global"), name))
                module = space[name]
                if type(module) is types.ModuleType and is_users(module.__name__):
                    spaces += [vars(module)] * all(vars(module) is not each for each in spaces)
        found = [function.__defaults__, function.__kwdefaults__]
        for place, name in places:
            # A variable may have no value yet.
            with contextlib.suppress(ValueError):
                found.append(place.get())
                self.places.append(place)
                self._variables.append((place, name))
        return found + [each for code in codes for each in code.co_consts]
