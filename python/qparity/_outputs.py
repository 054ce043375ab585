"""All that a model returns, in whatever form it comes."""

from __future__ import annotations

import argparse
import array as arrays
import dataclasses
import numbers
import sys
import types
from collections import UserString
from collections.abc import Callable, ItemsView, Iterator, Mapping, Sequence, Set, ValuesView
from typing import Any

import numpy as np

from qparity._arrays import Array
from qparity._keys import escaped

_NUMBERS = (numbers.Number, np.bool_)
# A longer list of numbers is one array.
_MOST_SINGLE_NUMBERS = 64
# Reading one would leave nothing for the loss.
_LAZY = (types.GeneratorType, map, filter, zip)
_RECORDS = (types.SimpleNamespace, argparse.Namespace, UserString)


def leaves(output: Any, is_tensor: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    """Each tensor, and an array for each number or text, named as by map_outputs. None counts as
    left out, as it does in a model that drops its empty fields."""
    opened: set[int] = set()

    def walk(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if is_tensor(value):
            yield name, value
        elif (array := _as_array(value)) is not None:
            yield name, array
        elif isinstance(value, _LAZY):
            raise TypeError(f"the model's {name} is an iterator; return a list or a tuple")
        elif id(value) not in opened:
            parts = _items(value)
            if parts is None:
                # Objects may refer to each other.
                opened.add(id(value))
                parts = _attributes(value)
            elif isinstance(value, dict) and getattr(value, "__dict__", value) is not value:
                parts += [
                    (part, each)
                    for part, each in vars(value).items()
                    if part not in value and not part.startswith("_") and each is not value
                ]
            for part, each in parts:
                yield from walk(f"{name}.{escaped(part)}", each)

    names: set[str] = set()
    for name, value in walk("output", output):
        if name in names:
            raise ValueError(f"two of the model's outputs are named {name}; rename one")
        names.add(name)
        yield name, value


def _as_array(value: Any) -> Array | None:
    if isinstance(value, (str, bytes)):
        text = value if isinstance(value, bytes) else value.encode(errors="surrogatepass")
        return np.frombuffer(text, np.uint8)
    if isinstance(value, (bytearray, memoryview, arrays.array)):
        value = np.array(value)
    if isinstance(value, np.ma.MaskedArray) and value.dtype.kind in "biuf":
        return np.stack([value.filled(0), np.ma.getmaskarray(value)], axis=-1)
    long = isinstance(value, (list, tuple, range)) and len(value) > _MOST_SINGLE_NUMBERS
    listed = long and all(isinstance(each, _NUMBERS) for each in value)
    if not listed and not isinstance(value, (*_NUMBERS, np.ndarray)):
        return None
    array = np.array(value)
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], axis=-1)
    if array.dtype.kind in "biuf":
        return array
    # Fractions, integers beyond 64 bits and bfloat16 are numbers of no kind that NumPy knows.
    numeric = not isinstance(value, np.ndarray) or np.can_cast(array.dtype, np.float64)
    return array.astype(np.float64) if numeric else None


def _items(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, (Sequence, ValuesView, ItemsView)) and not isinstance(value, UserString):
        return list(enumerate(value))
    if isinstance(value, Set):
        return list(enumerate(sorted(value, key=repr)))
    if isinstance(value, np.ndarray):
        return list(enumerate(value.ravel().tolist()))
    return None


def _attributes(value: Any) -> list[tuple[str, Any]]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(each.name, getattr(value, each.name)) for each in dataclasses.fields(value)]
    # Functions, modules, loggers and files are no results.
    standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    code = isinstance(value, type) or hasattr(value, "named_parameters")
    if code or (standard and not isinstance(value, _RECORDS)):
        return []
    slots = [
        name
        for base in type(value).__mro__
        if "__slots__" in vars(base)
        for name, each in vars(base).items()
        if isinstance(each, types.MemberDescriptorType)
    ]
    held = {name: getattr(value, name, None) for name in slots}
    return list({**held, **getattr(value, "__dict__", {})}.items())
