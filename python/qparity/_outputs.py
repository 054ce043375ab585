"""All that a model returns, in whatever form it comes."""

from __future__ import annotations

import dataclasses
import numbers
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from qparity._arrays import Array
from qparity._keys import escaped

_NUMBERS = (numbers.Number, np.bool_)


def leaves(
    value: Any, is_tensor: Callable[[Any], bool], name: str = "output", within: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Each tensor, and an array for each number or text, named as by map_outputs. None counts as
    left out, as it does in a model that drops its empty fields."""
    if is_tensor(value):
        yield name, value
    elif (array := _as_array(value)) is not None:
        yield name, array
    elif id(value) not in within:
        for part, each in _parts(value):
            yield from leaves(each, is_tensor, f"{name}.{escaped(part)}", (*within, id(value)))


def _as_array(value: Any) -> Array | None:
    if isinstance(value, (str, bytes)):
        text = value if isinstance(value, bytes) else value.encode(errors="surrogatepass")
        return np.frombuffer(text, np.uint8)
    listed = isinstance(value, list) and value and all(isinstance(x, _NUMBERS) for x in value)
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


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, (tuple, list, deque)):
        return list(enumerate(value))
    if isinstance(value, (set, frozenset)):
        return list(enumerate(sorted(value, key=repr)))
    if isinstance(value, np.ndarray):
        return list(enumerate(value.ravel().tolist()))
    if callable(value):
        return []
    if dataclasses.is_dataclass(value):
        return [(each.name, getattr(value, each.name)) for each in dataclasses.fields(value)]
    return list(getattr(value, "__dict__", {}).items())
