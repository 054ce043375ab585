"""Dumps as NumPy arrays."""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from qparity import _native
from qparity._arrays import Array, numpy_type
from qparity._keys import COMPUTED, DIGEST, JSON, ROOT, unescaped
from qparity._result import Result

PathLike = str | os.PathLike[str]
_LISTED = "@before", "@after", COMPUTED, DIGEST
_CALLS = f"{ROOT}/calls{JSON}"


def read(reader: _native.Reader, step: int, key: str, dtype: str) -> Array:
    """Flat, and in the tensor's own type as far as NumPy has it."""
    if dtype.startswith(("int", "uint")):
        return reader.read_integers(step, key).astype(dtype, copy=False)
    values = reader.read_exact(step, key) if dtype == "float64" else reader.read(step, key)
    return values.astype(numpy_type(dtype), copy=False)


class _Step(Mapping[str, Array]):
    def __init__(self, reader: _native.Reader, step: int) -> None:
        self._reader = reader
        self._step = step
        # By the user's name for a tensor, its key in the file, its shape and its type.
        self.stored = {
            key if reader.plain() else unescaped(key.replace(COMPUTED, "")): (
                key,
                tuple(shape),
                dtype,
            )
            for key, shape, _, dtype in reader.list(step)
        }

    def __getitem__(self, key: str) -> Array:
        stored, shape, dtype = self.stored[key]
        return read(self._reader, self._step, stored, dtype).reshape(shape)

    def __contains__(self, key: object) -> bool:
        return key in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


def _value(step: _Step, found: dict[str, Any]) -> Any:
    if found.keys() != {"tensor"}:
        return found
    return found["tensor"] and step[found["tensor"]]


class Dump(Mapping[str, Array]):
    """A dump, finished or not. `dump[key]` is a tensor's history, with the step as first axis."""

    path: Path
    side: str
    steps: list[int]

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        if not self.path.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        reader = _native.Reader(self.path)
        self.side = reader.side()
        self._steps = {step: _Step(reader, step) for step in reader.steps()}
        self.steps = list(self._steps)
        self._keys = dict.fromkeys(
            key
            for step in self._steps.values()
            for key, (stored, _, _) in step.stored.items()
            if reader.plain() or "@" not in stored or stored.endswith(_LISTED)
        )

    def step(self, step: int) -> Mapping[str, Array]:
        """All that one step holds, by key."""
        if step not in self._steps:
            raise KeyError(f"{self.path} has no step {step}")
        return self._steps[step]

    def calls(self, step: int | None = None) -> dict[str, list[dict[str, Any]]]:
        """By layer, its calls in their order, with an array for each tensor that is stored and None
        for any other. Without `step`, those of the first step that has any."""
        held = self.steps_of(_CALLS)
        if step is not None and step not in held:
            raise KeyError(f"{self.path} holds no calls of step {step}")
        layers: dict[str, list[dict[str, Any]]] = {}
        if held:
            tensors = self._steps[held[0] if step is None else step]
            listed = json.loads(tensors[_CALLS].tobytes(), object_hook=partial(_value, tensors))
            for call in listed["calls"]:
                layers.setdefault(unescaped(call["layer"]), []).append(call)
        return layers

    def steps_of(self, key: str) -> list[int]:
        """The steps that hold a tensor: the rows of `dump[key]`."""
        return [number for number, step in self._steps.items() if key in step]

    def dtype(self, key: str) -> str:
        """A tensor's own type in the first step that holds it, such as "bfloat16"."""
        for step in self.steps_of(key):
            return self._steps[step].stored[key][2]
        raise KeyError(f"{self.path} has no tensor {key!r}; list(dump) gives its keys")

    def close(self) -> None:
        """Lets go of the file."""
        self._steps, self._keys = {}, {}

    def __getitem__(self, key: str) -> Array:
        rows = [self._steps[step][key] for step in self.steps_of(key)]
        if not rows and key + DIGEST in self:
            raise KeyError(f'{self.path} has only {key + DIGEST!r}; give check capture="all"')
        if not rows:
            raise KeyError(f"{self.path} has no tensor {key!r}; list(dump) gives its keys")
        if len({row.shape for row in rows}) > 1:
            raise ValueError(f"{key} changes its shape; read it with dump.step(n)[{key!r}]")
        return np.stack(rows)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __enter__(self) -> Dump:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<qparity.Dump {self.path}: {len(self.steps)} steps, {len(self)} tensors>"


def open(path: PathLike) -> Dump:
    """Opens a dump of qparity's, or plain HDF5 with one group for each step."""
    return Dump(path)


def diff(a: PathLike, b: PathLike) -> Result:
    """The verdict on two dumps, as `qparity diff` gives it."""
    return Result(_native.diff(a, b))
