"""Finds every place in which a model, its code or its optimizer may keep state."""

from __future__ import annotations

import ast
import contextlib
import copy
import dataclasses
import enum
import functools
import gc
import inspect
import itertools
import numbers
import operator
import pickle
import random
import types
import zlib
from collections import deque
from typing import Any, cast

import numpy as np

from qparity._checkup.randomness import GENERATORS
from qparity._checkup.salt import OtherOrder
from qparity._checkup.trainee import Trainee, digest
from qparity._keys import ROOT, escaped
from qparity._reach import FRAMEWORKS, globals_of, is_users, nested
from qparity._trace import OPTIMIZER

ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "nothing"})()
_SCALARS = (numbers.Number, str, bytes, type(None), np.generic, enum.Enum)
_SEQUENCES = (list, tuple, deque)
_TABLES = ("_parameters", "_buffers")
# A GraphModule's program.
_GRAPH = ("meta", "_graph", "_code", "_lineno_map", "_in_spec", "_out_spec")
# A larger dict of plain values, such as a vocabulary, is one value.
MOST_ITEMS = 256
CACHE = type(functools.cache(int))


def _is_boxed(value: Any) -> bool:
    """As in `calls = [0]`, which a closure can change."""
    return type(value) is list and len(value) == 1 and type(value[0]) in (int, float)


def _has_a_stand_in(value: Any) -> bool:
    """It holds no state, and `repeat` puts another in its place."""
    if type(value) is types.ModuleType:
        return value.__name__ == "datetime"
    if value is OtherOrder:
        return True
    code = issubclass(type(value), (types.FunctionType, types.BuiltinFunctionType, type))
    return code and value.__module__ in ("time", "datetime", "posix")


def renewed(value: Any) -> Any:
    """A copy of an itertools.count, which can be neither read nor set; anything else as it is."""
    if type(value) is not itertools.count:
        return value
    return itertools.count(*ast.literal_eval(f"[{repr(value)[len('count(') : -1]}]"))


@dataclasses.dataclass
class Alias:
    """The mark of an object that has been met already."""

    key: str


@dataclasses.dataclass
class Slot:
    """An item of a dict, or an attribute of anything else."""

    holder: Any
    name: Any
    # The key under which the holder is known.
    parent: str
    # "parameter", "buffer", "attribute", "optimizer", "class attribute", "global" or "closure".
    kind: str
    # Equal for equal values. What is in a dict or an object has slots of its own.
    mark: Any = None
    # Of a number or a tensor with one element, and the length of a list.
    number: float | None = None
    # Whether it is a list of one number, which is then that number.
    is_boxed: bool = False
    is_generator: bool = False
    # Of a larger tensor or array that is not trained, such as a histogram.
    total: float | None = None

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return self.holder.get(self.name, ABSENT)
        return getattr(self.holder, self.name, ABSENT)

    def put(self, value: Any) -> None:
        if self.get() is value:
            return
        keyed = isinstance(self.holder, dict)
        if value is ABSENT:
            (operator.delitem if keyed else delattr)(self.holder, self.name)
        elif not keyed and inspect.ismemberdescriptor(
            field := getattr(type(self.holder), self.name, None)
        ):
            # A frozen dataclass with slots refuses setattr.
            field.__set__(self.holder, value)
        else:
            (operator.setitem if keyed else setattr)(self.holder, self.name, value)


class Slots:
    """By keys that are the same for two models from one make_model: `fc.quant/history.0`."""

    def __init__(self, trainee: Trainee) -> None:
        self._side, self._framework, self._bits = trainee.side, trainee.framework, trainee.bits
        self.slots: dict[str, Slot] = {}
        self.holders: dict[str, Any] = {}
        # The whole numbers that the user's code, or a dict's keys, spell out.
        self.constants: set[int] = set()
        modules = self._side.modules()
        # The model's modules and tensors by name, and their names by address.
        self.parts = modules | self._side.tensors()
        self._names = {id(each): name for name, each in self.parts.items()}
        self._packages = {type(each).__module__.partition(".")[0] for each in modules.values()}
        self._seen: dict[int, Any] = {}
        # Those that have a cache.
        self._methods: list[Slot] = []
        # Containers and objects by the key under which each was first met, and the reverse.
        self.objects: dict[str, Any] = {}
        self._firsts: dict[int, str] = {}
        for path, module in modules.items():
            self._add_module(path, module)
        self._add(f"{OPTIMIZER}/", "", vars(trainee), "optimizer", "optimizer")
        for path, module in modules.items():
            self._add_code_of(path, module)

    def places(self) -> list[Slot]:
        return [*self.slots.values(), *self._methods]

    def _add_module(self, path: str, module: Any) -> None:
        for table, kind in zip(_TABLES, ("parameter", "buffer"), strict=True):
            holder = self.holders[f"{path}/{table}"] = getattr(module, table)
            # TorchScript's are no dicts.
            for name in holder if isinstance(holder, dict) else ():
                self._add(f"{path}/{escaped(name)}", f"{path}/{table}", holder, name, kind)
        for name, parameter in module._parameters.items():
            for flag in self._framework.parameter_flags:
                self._add(f"{path}/{escaped(name)}.{flag}", "", parameter, flag, "attribute")
        attributes = self.holders[f"{path}/"] = vars(module)
        graphed = "_graph" in attributes
        for name in attributes:
            if name not in self._framework.plumbing and not (graphed and name in _GRAPH):
                self._add(f"{path}/{escaped(name)}", f"{path}/", attributes, name, "attribute")

    def _add_code_of(self, path: str, module: Any) -> None:
        for kind in type(module).__mro__:
            self._add_class(f"{path}/", kind)
        for name, table in vars(module).items():
            if name.endswith("hooks") and name in self._framework.plumbing:
                for index, hook in enumerate(table.values() if isinstance(table, dict) else ()):
                    self._mark(f"{path}/{name}.{index}", hook, "attribute")

    def _add(self, key: str, parent: str, holder: Any, name: Any, kind: str) -> None:
        slot = Slot(holder, name, parent, kind)
        value = slot.get()
        if value is ABSENT or _has_a_stand_in(value):
            return
        while key in self.slots:
            key += "'"
        self.slots[key] = slot
        if kind in ("parameter", "buffer") and value is not None:
            slot.mark = self._bits(value)
        else:
            slot.mark = self._mark(key, value, kind)
        slot.number, slot.is_boxed = self._number(value), _is_boxed(value)
        if slot.number is None and kind not in ("parameter", "optimizer"):
            slot.total = self._total(value)
        slot.is_generator = issubclass(type(value), GENERATORS + self._framework.generator_types)

    def _number(self, value: Any) -> float | None:
        kind = type(value)
        if issubclass(kind, (list, deque)):
            return cast(float, value[0]) if _is_boxed(value) else len(value)
        if kind is itertools.count:
            return cast(float, next(renewed(value)))
        if self._side.is_tensor(value) and np.prod(value.shape) == 1:
            value = next((each for _, each in self._framework.arrays(self._side, value)), None)
        if issubclass(type(value), (np.ndarray, np.generic)) and value.size == 1:
            value = value.item()
        return cast(float, value) if type(value) in (int, float) else None

    def _total(self, value: Any) -> float | None:
        if self._side.is_tensor(value):
            value = dict(self._framework.arrays(self._side, value)).get("")
        if type(value) is not np.ndarray or value.dtype.kind not in "iuf":
            return None
        with np.errstate(all="ignore"):
            return float(value.sum(dtype=np.float64))

    def _mark(self, key: str, value: Any, kind: str) -> Any:
        own = type(value)
        if issubclass(own, _SCALARS):
            return repr(value.item() if issubclass(own, np.generic) else value)
        if own is itertools.count:
            return repr(value)
        if id(value) in self._names:
            return "the model's", self._names[id(value)]
        if self._side.is_tensor(value):
            return self._bits(value)
        if issubclass(own, np.ndarray):
            return digest(value)
        if issubclass(own, self._framework.generator_types):
            return self._bits(value.get_state())
        if issubclass(own, GENERATORS) and not issubclass(own, random.SystemRandom):
            return zlib.crc32(pickle.dumps(value))
        if issubclass(own, (set, frozenset)):
            return sorted(map(self._label, value))
        if issubclass(own, (types.FunctionType, type, types.ModuleType)):
            if self._is_new(value):
                self._add_code(key, value)
            return value.__name__
        # Whether two equal tuples are one object is chance, and none can hold itself.
        if not issubclass(own, tuple):
            if not self._is_new(value):
                return Alias(self._firsts[id(value)])
            self._firsts[id(value)], self.objects[key] = key, value
        if issubclass(own, _SEQUENCES):
            return [self._mark(_within(key, at), each, kind) for at, each in enumerate(value)]
        if issubclass(own, types.MethodType):
            return self._mark(key, (value.__self__, value.__func__), kind)
        if issubclass(own, functools.partial):
            return self._mark(key, (value.func, value.args, value.keywords), kind)
        if own is CACHE and is_users(str(value.__module__)):
            # Only one without a limit has a plain dict, which may be refilled.
            entries = entries_of(value) if value.cache_info().maxsize is None else None
            return self._mark(key, (value.__wrapped__, entries), kind)
        if issubclass(own, dict):
            return self._add_items(key, value, kind)
        if self.is_open(value):
            self._add_object(key, value, kind)
        return own.__name__

    def _is_new(self, value: Any) -> bool:
        new = id(value) not in self._seen
        # Held, so that no other object gets its address.
        self._seen[id(value)] = value
        return new

    def is_open(self, value: Any) -> bool:
        """A library's logger or writer is not: what it holds is no state of the model's."""
        kind = type(value)
        package = str(kind.__module__).partition(".")[0]
        if kind is types.SimpleNamespace or hasattr(kind, "state_dict"):
            return True
        return is_users(package) or (package in self._packages and package not in FRAMEWORKS)

    def _label(self, name: Any) -> str:
        known = self._names.get(id(name))
        if known is not None:
            return known.removeprefix(f"{ROOT}/").replace("/", ".")
        if type(name) is tuple and not all(issubclass(type(each), _SCALARS) for each in name):
            # As a cache's key, whose text would spell out a tensor or an address.
            return f"({', '.join(map(self._label, name))})"
        plain = issubclass(type(name), (*_SCALARS, tuple))
        return escaped(name if plain else type(name).__name__).replace("/", ".")

    def _add_items(self, key: str, items: dict[Any, Any], kind: str) -> Any:
        if len(items) > MOST_ITEMS and all(issubclass(type(x), _SCALARS) for x in items.values()):
            return zlib.crc32(repr(items).encode())
        self.holders[key] = items
        self.constants.update(each for each in items if type(each) is int)
        for name in list(items):
            self._add(_within(key, self._label(name)), key, items, name, kind)
        return "dict"

    def _add_object(self, key: str, value: Any, kind: str) -> None:
        self._add_items(key, getattr(value, "__dict__", {}), kind)
        for base in type(value).__mro__:
            self._add_class(_layer_prefix(key), base)
            for name, each in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(each, types.MemberDescriptorType):
                    self._add(_within(key, name), "", value, name, kind)

    def _add_code(self, key: str, code: Any) -> None:
        """A module's class is left to its own layer."""
        if isinstance(code, types.FunctionType):
            self._add_function(_layer_prefix(key), code)
        elif isinstance(code, type) and not issubclass(code, self._framework.module_type):
            self._add_class(_layer_prefix(key), code)

    def _add_class(self, prefix: str, kind: type) -> None:
        if not is_users(str(kind.__module__)) or f"class {id(kind)}" in self.holders:
            return
        self.holders[f"class {id(kind)}"] = kind
        for name, value in list(vars(kind).items()):
            key, value = f"{prefix}{kind.__name__}.{escaped(name)}", unwrapped(value)
            if isinstance(value, types.FunctionType):
                # What building a model has read, it has put into attributes.
                if name != "__init__" and self._is_new(value):
                    self._add_function(prefix, value)
            elif type(value) is CACHE:
                self._methods.append(Slot(kind, name, "", "class attribute"))
                self._mark(key, value, "class attribute")
            elif not (name.startswith(("__", "_abc_")) or hasattr(type(value), "__get__")):
                self._add(key, f"class {id(kind)}", kind, name, "class attribute")

    def _add_function(self, prefix: str, function: types.FunctionType) -> None:
        if wrapped := vars(function).get("__wrapped__"):
            self._mark(prefix, wrapped, "closure")
        if not is_users(str(function.__globals__.get("__name__"))):
            return
        codes = list(nested(function.__code__))
        self.constants.update(
            int(each)
            for code in codes
            for each in code.co_consts
            if type(each) is int or (type(each) is float and each.is_integer())
        )
        spaces = [function.__globals__]
        for space in spaces:
            # In another module of the user's, a global is an attribute.
            names = (globals_of(x) if space is spaces[0] else x.co_names for x in codes)
            for name in [each for each in itertools.chain(*names) if each in space]:
                value = space[name]
                if type(value) is types.ModuleType:
                    if is_users(value.__name__) and all(vars(value) is not s for s in spaces):
                        spaces.append(vars(value))
                elif (place := f"global {id(space)} {name}") not in self.holders:
                    self.holders[place] = None
                    self._add(prefix + name, place, space, name, "global")
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            # A variable may have no value yet.
            with contextlib.suppress(ValueError):
                if name != "__class__" and self._is_new(cell):
                    self._add(prefix + name, "", cell, "cell_contents", "closure")
        own = prefix + function.__name__
        self._mark(f"{own}.defaults", (function.__defaults__, function.__kwdefaults__), "closure")
        self._add_items(own, vars(function), "closure")

    def translated(self, value: Any, other: Slots) -> Any:
        """A copy of a value of this model's, which refers to the other model's parts."""
        made: dict[int, Any] = {}

        def copied(value: Any) -> Any:
            kind = type(value)
            if id(value) in self._names:
                return other.parts.get(self._names[id(value)], value)
            if id(value) in made:
                return made[id(value)]
            if self._side.is_tensor(value):
                return value.detach().clone()
            if issubclass(kind, (np.ndarray, *GENERATORS, *self._framework.generator_types)):
                return copy.deepcopy(value)
            if issubclass(kind, tuple):
                items = list(map(copied, value))
                return kind(*items) if hasattr(value, "_fields") else kind(items)
            if issubclass(kind, (dict, list, deque, set)):
                twin = made[id(value)] = copy.copy(value)
                twin.clear()
                if issubclass(kind, dict):
                    for name, each in value.items():
                        twin[copied(name)] = copied(each)
                else:
                    (twin.update if issubclass(kind, set) else twin.extend)(map(copied, value))
                return twin
            if not issubclass(kind, type) and self.is_open(value) and hasattr(value, "__dict__"):
                twin = made[id(value)] = copy.copy(value)
                vars(twin).update(copied(vars(value)))
                return twin
            return renewed(value)

        return copied(value)


def unwrapped(attribute: Any) -> Any:
    """Of a class."""
    if issubclass(type(attribute), property):
        return attribute.fget
    wraps = issubclass(type(attribute), (staticmethod, classmethod))
    return attribute.__func__ if wraps else attribute


def entries_of(cache: Any) -> dict[Any, Any]:
    """Its results come before that dict, and may be dicts too."""
    held = gc.get_referents(cache)
    return [each for each in held if type(each) is dict and each is not vars(cache)][-1]


def _within(key: str, part: object) -> str:
    return f"{key}{'' if key.endswith('/') else '.'}{part}"


def _layer_prefix(key: str) -> str:
    return key.rpartition("/")[0] + "/"
