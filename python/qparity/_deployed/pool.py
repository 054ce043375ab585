"""The deployed side's results, to be looked up by their values."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from qparity._arrays import Array
from qparity._deployed.graph import Value

_SAMPLES = 64


@functools.lru_cache(maxsize=1024)
def _places(shape: tuple[int, ...], count: int) -> tuple[Array, ...]:
    size = int(np.prod(shape))
    flat = np.arange(size) if size <= count else np.random.default_rng(0).integers(size, size=count)
    return tuple(np.unravel_index(flat, shape or (1,)))


def sample(array: Array | float, shape: tuple[int, ...], count: int = _SAMPLES) -> Array:
    """The same elements of any shape with as many."""
    whole = array if np.shape(array) == shape and shape else np.broadcast_to(array, shape or (1,))
    return np.asarray(whole, order="K")[_places(shape, count)].astype(np.float64)


def finite(array: Array) -> Array:
    return array if np.isfinite(array).all() else np.nan_to_num(array, posinf=0, neginf=0)


def usual_size(values: Array) -> float:
    """A magnitude that few of them exceed, unless they are a mask's huge numbers."""
    sizes = np.sort(np.abs(values[values != 0]))
    return 256 * float(sizes[len(sizes) // 50]) if sizes.size else 0.0


class Reading(NamedTuple):
    """A value as it is, or with its axes in another order."""

    value: Value
    order: tuple[int, ...] | None = None

    def of(self, array: Array, shape: tuple[int, ...]) -> Array:
        """Something that broadcasts to the value, as the trained side has it."""
        own = self.value.shape
        if array.size == 1 and self.value.size != 1:
            return array.reshape(())
        whole = array if array.shape == own else np.broadcast_to(array, own)
        return (whole.transpose(self.order) if self.order else whole).reshape(shape)

    def sample(self, count: int = _SAMPLES) -> Array:
        array = self.value.array.transpose(self.order) if self.order else self.value.array
        return finite(sample(array, array.shape, count))


def _readings_of(value: Value) -> list[Reading]:
    """Runtimes like to keep their channels last."""
    last = len(value.shape) - 1
    turns = last > 1 and 1 < value.shape[-1] < value.size // value.shape[0]
    return [Reading(value), Reading(value, (0, last, *range(1, last)))][: 1 + turns]


class Pool:
    def __init__(self, values: list[Value]) -> None:
        self._readings: dict[int, list[Reading]] = {}
        for value in values:
            if value.eps and value.size and value.load is not None:
                self._readings.setdefault(value.size, []).extend(_readings_of(value))
        self._samples: dict[int, Array] = {}

    def near(self, own: Array, size: int) -> list[tuple[Reading, Array]]:
        """Those that look like the sample `own`, with their samples, the nearest first."""
        if (readings := self._readings.get(size)) is None:
            return []
        if (samples := self._samples.get(size)) is None:
            samples = self._samples[size] = np.stack([each.sample() for each in readings])
        gaps = np.square(samples - own).sum(axis=1)
        close = np.flatnonzero(gaps <= 0.25 * (own @ own))
        return [(readings[at], samples[at]) for at in close[np.argsort(gaps[close], kind="stable")]]
