"""Finds quantizers by what their ops do, whether they are one kernel or written out."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from qparity._arrays import Array, is_whole, largest
from qparity._deployed.graph import ARITHMETIC, Kind, Op, Value
from qparity._deployed.grids import Clamped, Grid, Mapped, Rearranged

Range = tuple[float, float]
_ANY: Range = -math.inf, math.inf
_DEEPEST = 32
_ONE, _ZERO = np.ones((), np.float32), np.zeros((), np.float32)


def mapping_of(op: Op) -> tuple[Value, Callable[[], tuple[Array, Array]]] | None:
    """If it only scales or shifts one operand: that operand, and what gives gain and shift."""
    if (affine := op.affine) is not None:
        return op.inputs[0], lambda: (affine.gain, affine.shift)
    if op.kind not in ARITHMETIC:
        return None
    kind, (x, other) = op.kind, op.inputs
    turned = (other.size, not other.constant) > (x.size, not x.constant)
    x, other = (other, x) if turned else (x, other)
    if x.shape != op.outputs[0].shape or (turned and kind == Kind.DIV):
        return None
    if other.size == x.size and not (other.constant and _may_be_repeated(kind, x, other)):
        return None

    def parts() -> tuple[Array, Array]:
        y = other.array.astype(np.float64 if other.size < 4096 else np.float32, copy=False)
        if kind in (Kind.MUL, Kind.DIV):
            return y if kind == Kind.MUL else 1 / y, _ZERO
        return (-_ONE, y) if turned and kind == Kind.SUB else (_ONE, y if kind == Kind.ADD else -y)

    return x, parts


def _may_be_repeated(kind: Kind, x: Value, other: Value) -> bool:
    """Some libraries repeat a group's scale and zero point for each of its weights."""
    if not x.constant or kind in (Kind.MUL, Kind.DIV):
        return True
    return other.load is not None and is_whole(other.array)


def grid_of(op: Op) -> Grid | None:
    """Of its first result."""
    x = op.inputs[0] if op.inputs else None
    if x is None:
        return None
    if (levels := op.levels) is not None:
        static = all(each.constant for each in op.inputs[1:])
        grid = Grid(op, x, levels, (Clamped(levels.lowest, levels.highest),), static)
        back = Mapped(lambda: (levels.scale, -levels.zero * levels.scale))
        return grid if levels.raw else grid.then(back)
    if op.kind in (Kind.ROUND, Kind.FLOOR):
        grid = Grid(op, x if op.kind == Kind.ROUND else None)
        clamped = x.base.op is not None and x.base.op.kind == Kind.CLAMP and reach(x)
        return grid.then(Clamped(*np.rint(clamped))) if clamped else grid
    if (rounded := _straight_through(op)) is not None:
        _continue(rounded)
        return rounded.grid
    if (mapping := mapping_of(op)) is not None:
        x = mapping[0]
        if (found := x.grid or _stored(x)) is None:
            return None
        _continue(x)
        return found.then(Mapped(mapping[1]), all(each is x or each.constant for each in op.inputs))
    if (found := x.grid or (None if x.eps else _stored(x))) is None:
        return None
    if op.kind == Kind.CLAMP:
        _continue(x)
        return found.then(Clamped(*op.limits))
    if op.kind == Kind.VIEW and (again := op.again) is not None:
        return found.then(Rearranged(x.shape, lambda array: again([array])[0]))
    if op.kind == Kind.MOVE and not any(each.eps for each in op.inputs[1:]):
        return _picked_from(found)
    return found if op.kind == Kind.COPY else None


def _stored(value: Value) -> Grid | None:
    """Paddle keeps a converted weight's levels as floats."""
    if value.op is not None or not value.constant or value.size < 2 or value.load is None:
        return None
    whole = not value.eps or (is_whole(value.array) and 2 <= largest(value.array) <= 2**16)
    return Grid() if whole else None


def _picked_from(grid: Grid) -> Grid | None:
    if not grid.static or grid.step().size > 1 or any(end.size > 1 for end in grid.ends()):
        return None
    stages = tuple(each for each in grid.stages if not isinstance(each, Rearranged))
    return dataclasses.replace(grid, stages=stages, fresh=False)


def _continue(value: Value) -> None:
    value.unfinished = True
    while value.op is not None and value.op.kind in (Kind.VIEW, Kind.COPY):
        value = value.op.inputs[0]
        value.unfinished = True


def _straight_through(op: Op) -> Value | None:
    """The q of x + (q - x), of x - (x - q), and of q + (x - x)."""
    if op.kind not in (Kind.ADD, Kind.SUB):
        return None
    for x, rest in (op.inputs, op.inputs[::-1])[: 2 if op.kind == Kind.ADD else 1]:
        if (inner := rest.base.op) is None or inner.kind != Kind.SUB:
            continue
        q, same = inner.inputs[:: 1 if op.kind == Kind.ADD else -1]
        found = x if q.base is same.base else q if same.base is x.base else None
        if found is not None and found.grid is not None and found.shape == op.outputs[0].shape:
            return found
    return None


def reach(value: Value, depth: int = 0, guess: bool = False) -> Range | None:
    """What it can be on any input, or None if an op on the way is not understood. With `guess`,
    such an op is taken to give any number, unless a runtime may have put a limit into it."""
    op = value.op
    if value.constant:
        known = value.load is not None and value.size
        return (float(value.array.min()), float(value.array.max())) if known else None
    if op is None or op.kind in (Kind.INPUT, Kind.PRODUCT):
        return None if op and op.product and op.product.opaque else _ANY
    if depth > _DEEPEST or not op.inputs:
        return None
    if (grid := value.grid) is not None and grid.static and grid.is_scaled:
        ends = np.array([grid.ends()[0].min(), grid.ends()[1].max()])
        if (within := within_reach(ends, grid, depth + 1, guess)) is None:
            return (float(ends[0]), float(ends[1])) if np.isfinite(ends).all() else None
        return float(within[0]), float(within[1])
    mapping = mapping_of(op)
    alone = op.kind == Kind.MOVE and not any(each.eps for each in op.inputs[1:])
    if not (mapping or alone or op.kind in (Kind.ADD, Kind.VIEW, Kind.COPY, Kind.CLAMP)):
        return _ANY if guess and op.kind not in (Kind.AVERAGE, Kind.MOVE) else None
    if (inner := reach(mapping[0] if mapping else op.inputs[0], depth + 1, guess)) is None:
        return None
    if mapping is not None:
        gain, shift = mapping[1]()
        ends = np.stack([np.nan_to_num(each * gain + shift, nan=0.0) for each in inner])
        known = all(each is mapping[0] or each.constant for each in op.inputs)
        return (float(ends.min()), float(ends.max())) if known else None
    if op.kind == Kind.ADD:
        other = reach(op.inputs[1], depth + 1, guess)
        return other and (inner[0] + other[0], inner[1] + other[1])
    low, high = np.clip(inner, *op.limits)
    return float(low), float(high)


def unit_of(levels: Value) -> float | None:
    """What one of them stands for, if they are a quantizer's and have not been scaled back."""
    grid = levels.grid
    if grid is None or grid.origin is None or not grid.static or (grid.step() != 1).any():
        return None
    if grid.levels is not None:
        return grid.levels.scale.item() if grid.levels.raw and grid.levels.scale.size == 1 else None
    op = grid.origin.base.op
    while op is not None and op.kind == Kind.CLAMP:
        op = op.inputs[0].base.op
    if (
        op is None
        or sum(not each.constant for each in op.inputs) > 1
        or not (mapping := mapping_of(op))
    ):
        return None
    gain = mapping[1]()[0]
    return 1 / gain.item() if gain.size == 1 and gain.item() not in (0, 1) else None


def within_reach(ends: Array, grid: Grid, depth: int = 0, guess: bool = False) -> Array | None:
    """A quantizer's ends, as far as any input can take it."""
    if grid.origin is None or (inner := reach(grid.origin, depth, guess)) is None:
        return None
    a, b = (np.nan_to_num(grid.carried(np.asarray(each)), nan=0.0) for each in inner)
    return np.asarray(ends.clip(np.minimum(a, b).min(), np.maximum(a, b).max()))


def keeps_its_inputs_grid(value: Value) -> bool:
    """As an integer kernel does that has no scale of its own, such as an average pool."""
    grid = value.grid
    if grid is None or grid.levels is None or not (grid.fresh and grid.is_scaled):
        return False
    x = grid.origin
    while (op := x.op) is not None and (x.grid is None or x.unfinished):
        data = [each for each in op.inputs if not each.constant]
        if len(data) != 1 or op.kind in (Kind.PRODUCT, Kind.QUANTIZE):
            break
        x = data[0]
    return (
        x.grid is not None and grid.step().size == 1 and bool((x.grid.step() == grid.step()).all())
    )
