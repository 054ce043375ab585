"""One forward pass as plain data: values, and ops sorted by how they treat an error."""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from qparity._arrays import Array
from qparity._deployed.grids import Grid, Levels
from qparity._trace import Line

_serial = itertools.count()
Again = Callable[[list[Array]], list[Array]]


class Kind(enum.Enum):
    # A tensor of the batch.
    INPUT = enum.auto()
    # The same elements in another arrangement, and in the same one.
    VIEW = enum.auto()
    COPY = enum.auto()
    # Each result is one of the operands' elements: a slice, a gather, a max pool.
    MOVE = enum.auto()
    # A sum with weights that are not negative.
    AVERAGE = enum.auto()
    PRODUCT = enum.auto()
    ADD = enum.auto()
    SUB = enum.auto()
    MUL = enum.auto()
    DIV = enum.auto()
    AFFINE = enum.auto()
    CLAMP = enum.auto()
    # To the nearest integer, and to one on either side.
    ROUND = enum.auto()
    FLOOR = enum.auto()
    QUANTIZE = enum.auto()
    # Element by element: without a rounding error, and with one.
    SELECT = enum.auto()
    POINTWISE = enum.auto()
    OTHER = enum.auto()


ARITHMETIC = {Kind.ADD: np.add, Kind.SUB: np.subtract, Kind.MUL: np.multiply, Kind.DIV: np.divide}


class Affine(NamedTuple):
    gain: Array
    shift: Array
    # For a batch norm: the size of the terms that make up its shift.
    terms: Array | None = None


class Window(NamedTuple):
    strides: tuple[int, ...]
    # Before and after each axis.
    pads: tuple[tuple[int, int], ...]
    dilations: tuple[int, ...]
    groups: int


@dataclasses.dataclass
class Product:
    """Its op's inputs are the data, the weight and perhaps the bias."""

    # Gives the weight with a row for each output channel.
    matrix: Callable[[Array], Array]
    # The result's, along which those channels lie.
    axis: int
    in_integers: bool = False
    window: Window | None = None
    # The relative error that a setting such as TF32 allows its operands.
    loss: float = 0.0
    # Whether an activation may have been fused into it, unseen.
    opaque: bool = False
    # How far the other side's rounded bias may move each channel.
    slack: Array | None = None


def by_rows(weight: Array) -> Array:
    return weight.reshape(len(weight), -1)


def by_columns(weight: Array) -> Array:
    return np.moveaxis(weight, -1, 0).reshape(weight.shape[-1], -1)


def of_transposed_convolution(channels: int) -> Callable[[Array], Array]:
    def matrix(weight: Array) -> Array:
        grouped = weight.reshape(channels // weight.shape[1], -1, *weight.shape[1:])
        return grouped.swapaxes(1, 2).reshape(channels, -1)

    return matrix


@dataclasses.dataclass(eq=False, slots=True)
class Op:
    # Empty for one that only stands for a tensor's layout.
    name: str
    kind: Kind
    inputs: list[Value]
    # Makes it again on other arrays, in float32 or wider. The kinds with a formula need none.
    again: Again | None = None
    affine: Affine | None = None
    limits: tuple[float, float] = (-math.inf, math.inf)
    levels: Levels | None = None
    product: Product | None = None
    outputs: list[Value] = dataclasses.field(default_factory=list)
    # The module that ran it, and the user's layer that it serves. Empty if that is not known.
    module: str = ""
    layer: str = ""
    line: Line | None = None
    order: int = dataclasses.field(default_factory=lambda: next(_serial))

    @property
    def weight(self) -> Value | None:
        """If it is a product of data with a constant."""
        weighted = self.product and self.inputs[1].constant and self.inputs[1].size
        return self.inputs[1] if weighted and not self.inputs[0].constant else None

    def can_apply(self) -> bool:
        known = self.again or self.affine or self.levels or self.kind in (Kind.CLAMP, Kind.COPY)
        return bool(known or self.kind in ARITHMETIC) and all(each.load for each in self.inputs)

    def apply(self, arrays: list[Array]) -> list[Array]:
        x = arrays[0]
        if self.kind in ARITHMETIC:
            return [ARITHMETIC[self.kind](x, arrays[1])]
        if self.affine is not None:
            wide = np.result_type(x.dtype, np.float32) if x.dtype.kind == "f" else np.float32
            return [np.asarray(x * self.affine.gain + self.affine.shift, wide)]
        if self.levels is not None:
            return [self.levels.quantize(x)]
        if self.kind in (Kind.CLAMP, Kind.COPY):
            return [x.clip(*self.limits)]
        assert self.again is not None
        return self.again(arrays)


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """A tensor at one moment. Floats that are narrower than float32 are held in that."""

    shape: tuple[int, ...]
    # Of the type that it was computed in, and 0 for integers.
    eps: float
    # None if nothing shows its content.
    load: Callable[[], Array] | None
    op: Op | None = None
    # Whether it is the same for every batch.
    constant: bool = False
    # It is no result of the side's own: a view, or a stage inside a fused kernel.
    hidden: bool = False
    grid: Grid | None = None
    # Whether its quantizer goes on to scale, shift or clamp it.
    unfinished: bool = False
    # How far a sound other side may be from it, once that is known; and the part of this which
    # comes from a rounded bias.
    bound: Array | float | None = None
    slack: float = 0.0
    # For a constant that is read through a view which no op shows: all of it.
    part_of: Value | None = None
    # Its number among the results of its pass.
    number: int = -1
    _array: Array | None = None

    @property
    def array(self) -> Array:
        if self._array is None:
            assert self.load is not None
            self._array = self.load()
        return self._array

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def base(self) -> Value:
        """The value of which it is only a view or a copy."""
        value = self
        while value.op is not None and value.op.kind in (Kind.VIEW, Kind.COPY):
            value = value.op.inputs[0]
        return value

    def reload(self) -> None:
        self._array = None

    def hold(self, array: Array | None) -> None:
        """From now on it has this content, whatever becomes of its tensor."""
        self.load, self._array = None if array is None else lambda: array, array


def value_of(array: Array, eps: float | None = None, constant: bool = True) -> Value:
    if eps is None:
        eps = float(np.finfo(array.dtype).eps) if array.dtype.kind == "f" else 0.0
    wide = array.astype(np.float32) if array.dtype == np.float16 else array
    return Value(array.shape, eps, lambda: wide, constant=constant, bound=0.0)


@dataclasses.dataclass
class Trace:
    # Those that depend on the batch, in their order.
    ops: list[Op] = dataclasses.field(default_factory=list)
    results: list[Value] = dataclasses.field(default_factory=list)
    outputs: dict[str, Value] = dataclasses.field(default_factory=dict)
    # Why it is no sound record of an inference.
    unfit: str = ""

    def prune(self) -> None:
        """Drops what leads to no output: it must not stand in for what does."""
        used = set(ancestors(self.outputs.values(), lambda each: each.constant))
        self.ops = [op for op in self.ops if op in used]
        self.results = [each for each in self.results if each.op in used]

    @functools.cached_property
    def readers(self) -> dict[Value, list[Op]]:
        """Once it is complete, and pruned if it is to be."""
        found: dict[Value, list[Op]] = {}
        for op in self.ops:
            for value in dict.fromkeys(op.inputs):
                found.setdefault(value, []).append(op)
        return found


def ancestors(values: Iterable[Value], stop: Callable[[Value], bool]) -> list[Op]:
    """The ops that lead to the values, in their order, back to where `stop` holds."""
    found: set[Op] = set()
    waiting = [each.op for each in values]
    while waiting:
        if (op := waiting.pop()) is not None and op not in found:
            found.add(op)
            waiting += [each.op for each in op.inputs if not stop(each)]
    return sorted(found, key=lambda op: op.order)
