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


class Reading(NamedTuple):
    """A value as it is, or with its channels moved from the last axis to the second."""

    value: Value
    turned: bool = False

    def of(self, array: Array, shape: tuple[int, ...]) -> Array:
        """Something that broadcasts to the value, as the trained side has it."""
        if array.size == 1 and self.value.size != 1:
            return array.reshape(())
        whole = (
            array if array.shape == self.value.shape else np.broadcast_to(array, self.value.shape)
        )
        return (np.moveaxis(whole, -1, 1) if self.turned else whole).reshape(shape)

    def sample(self, count: int = _SAMPLES) -> Array:
        array = np.moveaxis(self.value.array, -1, 1) if self.turned else self.value.array
        return finite(sample(array, array.shape, count))


def readings_of(value: Value) -> list[Reading]:
    shape = value.shape
    turns = len(shape) > 2 and 1 < shape[-1] < value.size // shape[0]
    return [Reading(value, turned) for turned in (False, True)[: 1 + turns]]


class Pool:
    def __init__(self, values: list[Value]) -> None:
        self._readings: dict[int, list[Reading]] = {}
        for value in values:
            if value.eps and value.size and value.load is not None:
                self._readings.setdefault(value.size, []).extend(readings_of(value))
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
