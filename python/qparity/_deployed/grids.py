"""The levels that a quantized tensor lies on."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qparity._arrays import Array


class Levels(NamedTuple):
    """A quantizer's settings. The arrays broadcast to its input."""

    scale: Array
    zero: Array
    lowest: float
    highest: float
    # Whether it gives the integers, and not what they stand for.
    raw: bool = False

    def position(self, x: Array) -> Array:
        """In levels from the zero point's whole part, and within the range."""
        whole = np.floor(self.zero)
        position = np.asarray(x / self.scale.astype(np.result_type(x.dtype, np.float32)))
        if (whole != self.zero).any():
            position += self.zero - whole
        ends = (np.asarray(end - whole, position.dtype) for end in (self.lowest, self.highest))
        return np.asarray(np.clip(position, *ends, out=position))

    def quantize(self, x: Array) -> Array:
        level = np.rint(self.position(x)) + np.floor(self.zero)
        return np.asarray(level if self.raw else (level - self.zero) * self.scale, np.float32)


def along(array: Any, axis: int, ndim: int) -> Array:
    """A scale or the like, shaped to broadcast along an axis."""
    values = np.asarray(array, np.float64)
    if values.size == 1:
        return values.reshape(())
    return values.reshape([-1 if each == axis % ndim else 1 for each in range(ndim)])


def compact(array: Array) -> Array:
    """Without the copies that broadcasting made."""
    return array[(..., *(slice(None) if step else slice(1) for step in array.strides))]


class Rearranged(NamedTuple):
    shape: tuple[int, ...]
    view: Callable[[Array], Array]

    def of(self, array: Array) -> Array:
        if array.size == 1:
            return array.reshape(())
        return compact(self.view(np.broadcast_to(array, self.shape)))


class Mapped(NamedTuple):
    # Gives the gain and the shift.
    affine: Callable[[], tuple[Array, Array]]


class Clamped(NamedTuple):
    low: float
    high: float


@dataclasses.dataclass(frozen=True)
class Grid:
    """Whole numbers, and what has been done to them since. Its arrays may be as large as the
    tensor, so they are worked out when they are asked for."""

    # The op that rounded, and the value that it read. None for integers that were stored.
    rounding: Any = None
    origin: Any = None
    # What turned that value into levels, if it was not in levels already.
    levels: Levels | None = None
    stages: tuple[Rearranged | Mapped | Clamped, ...] = ()
    # Whether it is the same for every batch.
    static: bool = True
    # False once elements have been picked from it, as by a max pool.
    fresh: bool = True

    def then(self, stage: Rearranged | Mapped | Clamped, static: bool = True) -> Grid:
        stages, static = (*self.stages, stage), self.static and static
        return Grid(self.rounding, self.origin, self.levels, stages, static, self.fresh)

    @property
    def is_scaled(self) -> bool:
        return any(isinstance(each, Mapped) for each in self.stages)

    def step(self) -> Array:
        """The distance between two levels."""
        step = np.ones((), np.float32)
        for stage in self.stages:
            if isinstance(stage, Mapped):
                step = np.asarray(step * np.abs(stage.affine()[0]))
            elif isinstance(stage, Rearranged):
                step = stage.of(step)
        return step

    def ends(self) -> tuple[Array, Array]:
        """The lowest value and the highest."""
        low, high = np.asarray(-math.inf), np.asarray(math.inf)
        for stage in self.stages:
            if isinstance(stage, Mapped):
                gain, shift = stage.affine()
                a, b = low * gain + shift, high * gain + shift
                low, high = np.minimum(a, b), np.maximum(a, b)
            elif isinstance(stage, Rearranged):
                low, high = stage.of(np.asarray(low)), stage.of(np.asarray(high))
            else:
                low, high = np.clip(low, *stage), np.clip(high, *stage)
        return np.asarray(low), np.asarray(high)

    def carried(self, x: Array, is_error: bool = False) -> Array:
        """What would have become of `x`, in the origin's place, with no rounding or clamping."""
        if self.levels is not None:
            x = x / self.levels.scale + (0 if is_error else self.levels.zero)
        for stage in self.stages:
            if isinstance(stage, Mapped):
                gain, shift = stage.affine()
                x = x * np.abs(gain) if is_error else x * gain + shift
            elif isinstance(stage, Rearranged):
                x = stage.of(np.asarray(x))
        return np.asarray(x)

    def unrounded(self) -> Array | None:
        known = self.fresh and self.origin is not None and self.origin.load is not None
        return self.carried(self.origin.array) if known else None
