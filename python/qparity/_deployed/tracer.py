"""Builds a trace from what a front end sees."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from qparity._arrays import FLOAT32_EPSILON, Array
from qparity._deployed import quantizers
from qparity._deployed.graph import Affine, Kind, Op, Trace, Value, value_of
from qparity._deployed.grids import Grid, along
from qparity._errors import first_line
from qparity._trace import Line

_LARGE = 1 << 16


class Listener(Protocol):
    """Has the traced side go on from the other's values. Each may give an array to go on from."""

    def before(self, constant: Value) -> Array | None:
        """An op is about to read it together with data."""

    def during(self, op: Op) -> None: ...

    def after(self, result: Value) -> Array | None: ...


class Tracer:
    def __init__(self, listener: Listener | None, whole: bool) -> None:
        """Only with `whole` does the trace say how its constants were made."""
        self.trace = Trace()
        self.listener, self.whole = listener, whole
        # The memory of each constant that it has read, as its Side gives that.
        self.read: set[int] = set()
        # Of the ops that are added next.
        self.module = self.layer = ""
        self.line: Line | None = None

    @contextlib.contextmanager
    def guard(self, what: str) -> Iterator[None]:
        """Keeps an error of ours from the user's code."""
        try:
            with np.errstate(all="ignore"):
                yield
        except Exception as error:
            logging.getLogger("qparity").debug("an op could not be traced", exc_info=True)
            reason = first_line(error)
            self.refuse(f"has an op that could not be traced, {what} in {self.module} ({reason})")

    def refuse(self, why: str) -> None:
        self.trace.unfit = self.trace.unfit or why

    def given(self, value: Value) -> Value:
        self.module = self.layer = ""
        return self.add(Op("", Kind.INPUT, []), value)

    def add(self, op: Op, *outputs: Value) -> Value:
        """Gives the first."""
        if self.listener is None and op.weight is not None:
            self._read_in_real_units(op)
        op.outputs, op.module, op.layer, op.line = list(outputs), self.module, self.layer, self.line
        constant = op.kind != Kind.INPUT and all(each.constant for each in op.inputs)
        for value in outputs:
            value.op, value.constant = op, constant
            # The side that is only watched is taken as it is.
            value.bound = 0.0 if constant or not (self.listener or value.hidden) else None
        outputs[0].grid = quantizers.grid_of(op)
        if constant:
            return outputs[0]
        self.trace.ops.append(op)
        for value in (each for each in outputs if not each.hidden):
            self.show(value)
        if self.listener is not None:
            self.listener.during(op)
        for each in op.inputs:
            if each.constant and each.op is not None:
                _drop_copies(each)
        if op.product and op.weight and not (self.listener or self.whole):
            op.inputs[1] = Value(op.weight.shape, op.weight.eps, None, constant=True, bound=0.0)
        return outputs[0]

    def _read_in_real_units(self, op: Op) -> None:
        """A home-made kernel multiplies levels, and scales the sums. It is put as the same product
        of the values that the levels stand for, which are those that the trained side has."""
        x, weight = op.inputs[:2]
        if (unit := quantizers.unit_of(x)) is None or op.product is None or len(op.inputs) > 2:
            return
        scaling = Op(op.name, Kind.AFFINE, [x], affine=Affine(np.asarray(unit), np.zeros(())))
        op.inputs[0] = self.stage(scaling, x.shape)
        self.show(op.inputs[0])
        op.inputs[1] = self.stage(
            Op("", Kind.AFFINE, [weight], affine=Affine(np.asarray(1 / unit), np.zeros(()))),
            weight.shape,
        )
        op.product.in_integers, op.again = True, None

    def show(self, value: Value) -> None:
        value.hidden, value.number = False, len(self.trace.results)
        self.trace.results.append(value)

    def stage(self, op: Op, shape: tuple[int, ...], eps: float = FLOAT32_EPSILON) -> Value:
        """A result that the side does not show, and that is worked out if it is needed."""

        def load() -> Array:
            return op.apply([each.array for each in op.inputs])[0]

        return self.add(op, Value(shape, eps, load if op.can_apply() else None, hidden=True))

    def view(self, x: Value, shape: tuple[int, ...], view: Callable[[Array], Array]) -> Value:
        return self.stage(Op("", Kind.VIEW, [x], lambda arrays: [view(arrays[0])]), shape, x.eps)

    def stored(self, name: str, levels: Array, scale: Array, zero: Array) -> Value:
        """A constant that is kept as integers."""
        leaf = value_of(levels, 0.0)
        leaf.grid = Grid()

        def load() -> Array:
            return np.asarray((levels - zero.astype(np.float32)) * scale.astype(np.float32))

        op = Op(name, Kind.AFFINE, [leaf], affine=dequantizing(scale, zero))
        return self.add(op, Value(levels.shape, FLOAT32_EPSILON, load))


def dequantizing(scale: Array, zero: Array) -> Affine:
    return Affine(scale, -zero * scale)


def normalizing(
    mean: Array,
    variance: Array,
    weight: Array | None,
    bias: Array | None,
    eps: float,
    axis: int,
    ndim: int,
) -> Affine:
    gain = (1 if weight is None else weight) / np.sqrt(variance.astype(np.float64) + eps)
    shift = np.zeros_like(gain) if bias is None else bias
    parts = gain, shift - mean * gain, np.abs(shift) + np.abs(mean * gain)
    return Affine(*(along(each, axis, ndim) for each in parts))


def _drop_copies(weight: Value) -> None:
    """Its quantizer may have made a dozen, none of which is needed again."""
    copies, value = [], weight
    while value.grid is not None and (op := value.op) is not None and value.load is not None:
        copies.append(value)
        if op is value.grid.rounding:
            break
        value = mapping[0] if (mapping := quantizers.mapping_of(op)) else op.inputs[0]
    if len(copies) > 1 and weight.size >= _LARGE:
        weight.hold(weight.array)
        for each in copies[1:]:
            each.hold(None)
