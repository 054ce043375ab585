"""All that a model returns, in whatever form it comes."""

from __future__ import annotations

import dataclasses
import numbers
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from qparity._arrays import Array
from qparity._keys import escaped

_NUMBERS = (numbers.Number, np.bool_)
# A longer list of numbers is one array.
_MOST_SINGLE_NUMBERS = 64


def leaves(output: Any, is_tensor: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    """Each tensor, and an array for each number or text, named as by map_outputs. None counts as
    left out, as it does in a model that drops its empty fields."""
    opened: set[int] = set()

    def walk(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if is_tensor(value):
            yield name, value
        elif (array := _as_array(value)) is not None:
            yield name, array
        elif id(value) not in opened:
            parts = _items(value)
            if parts is None:
                # Objects may refer to each other.
                opened.add(id(value))
                parts = _attributes(value)
            for part, each in parts:
                yield from walk(f"{name}.{escaped(part)}", each)

    return walk("output", output)


def _as_array(value: Any) -> Array | None:
    if isinstance(value, (str, bytes)):
        text = value if isinstance(value, bytes) else value.encode(errors="surrogatepass")
        return np.frombuffer(text, np.uint8)
    long = isinstance(value, (list, tuple)) and len(value) > _MOST_SINGLE_NUMBERS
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
    if isinstance(value, (tuple, list, deque)):
        return list(enumerate(value))
    if isinstance(value, (set, frozenset)):
        return list(enumerate(sorted(value, key=repr)))
    if isinstance(value, np.ndarray):
        return list(enumerate(value.ravel().tolist()))
    return None


def _attributes(value: Any) -> list[tuple[str, Any]]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(each.name, getattr(value, each.name)) for each in dataclasses.fields(value)]
    # Functions, modules, loggers and files are no results.
    standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    if callable(value) or (standard and not isinstance(value, types.SimpleNamespace)):
        return []
    return list(getattr(value, "__dict__", {}).items())
