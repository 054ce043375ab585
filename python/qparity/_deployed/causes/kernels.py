"""Whether a deployed kernel computes its own op, and what it does if not."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from qparity._arrays import FLOAT32_EPSILON, Array
from qparity._deployed import referee
from qparity._deployed.bounds import bound_of
from qparity._deployed.causes.levels import Cause
from qparity._deployed.graph import Kind, Op, ancestors
from qparity._deployed.grids import Grid
from qparity._deployed.weights import Weight

_TRIED = 128
SATURATION = Cause(
    "int8-saturation",
    "its int8 kernel adds two products in 16 bits, as on x86 without VNNI, and saturates",
)


def first_wrong(ops: list[Op]) -> tuple[Op | None, bool]:
    """The first of them that is, and whether saturation explains it."""
    for op in ops:
        if (wrong := _wrong_elements(op)) is not None and wrong.any():
            return op, _saturates(op, wrong)
    return None, False


def _wrong_elements(op: Op) -> Array | None:
    """Where its result is not what its formula gives on its own operands. None if it has none."""
    x, y = op.inputs[0] if op.inputs else None, op.outputs[0]
    if x is None or y.hidden or not op.can_apply() or not (op.levels or op.affine):
        return None
    expected = op.apply([each.array for each in op.inputs])[0]
    slack = 8 * max(y.eps, FLOAT32_EPSILON) * np.abs(expected).max(initial=0)
    if (levels := op.levels) is not None:
        unit = 1.0 if levels.raw else levels.scale
        expected = levels.position(x.array) + (np.floor(levels.zero) if levels.raw else 0)
        slack += unit * (0.5 + 2.0**-11 + (bound_of(x) + _bias_unit(op) / 2) / levels.scale)
        expected = (expected - (0 if levels.raw else levels.zero % 1)) * unit
    return np.asarray(np.abs(y.array - expected) > slack)


def _integer_product(op: Op) -> Op | None:
    inner = ancestors([op.outputs[0]], lambda each: each.constant or not each.hidden)
    found = next((each for each in inner if each.product and each.product.in_integers), None)
    return found if found and found.weight and found.weight.grid and found.inputs[0].grid else None


def _bias_unit(op: Op) -> float:
    if (product := _integer_product(op)) is None:
        return 0.0
    x, weight = (each.grid for each in product.inputs[:2])
    assert x is not None and weight is not None
    return float(x.step().max() * weight.step().max())


def _orders(kernel: tuple[int, ...], channels: int) -> Iterator[Array]:
    """In which a kernel may take a convolution's terms. -1 stands for a padding of zeros."""
    terms = np.arange(channels * int(np.prod(kernel))).reshape(channels, -1)
    yield terms.T.ravel()
    yield terms.ravel()
    if channels % 2:
        yield np.pad(terms.T, [(0, 0), (0, 1)], constant_values=-1).ravel()


def _saturates(op: Op, wrong: Array) -> bool:
    """Without VNNI, x86 adds two products of a uint8 and an int8 in 16 bits."""
    if (product := _integer_product(op)) is None or op.levels is None or product.product is None:
        return False
    x, weight, y = product.inputs[0], Weight(product, product.inputs[1]), op.outputs[0]
    assert x.grid is not None
    if x.grid.step().size > 1 or product.outputs[0].shape != y.shape:
        return False
    step, zero = x.grid.step().item(), np.rint(-x.grid.ends()[0] / x.grid.step()).item()
    places = [np.flatnonzero(each)[:: each.sum() // _TRIED + 1] for each in (wrong, ~wrong)]
    at = np.unravel_index(np.concatenate(places), y.shape)
    channel, levels = (
        at[product.product.axis],
        np.rint(x.array / step) + _unsigned_zero(x.grid, zero),
    )
    kernels = np.rint(weight.matrix() / weight.steps())[channel]
    if (window := product.product.window) is None:
        rows, orders = levels[at[:-1]], [np.arange(kernels.shape[1])]
    else:
        _, depth, *kernel = weight.value.shape
        view = referee.patches(levels, tuple(kernel), window, _unsigned_zero(x.grid, zero))
        first = channel // (y.shape[1] // window.groups) * depth
        index = at[0][:, None], first[:, None] + np.arange(depth), *(a[:, None] for a in at[2:])
        rows, orders = view[index].reshape(len(channel), -1), [*_orders(tuple(kernel), depth)]
    terms = np.pad(rows * kernels, [(0, 0), (0, 1)])
    exact, inner = product.outputs[0].array[at], op.inputs[0].op
    limits = inner.limits if inner is not None and inner.kind == Kind.CLAMP else (None, np.inf)
    slack = 0.51 + _bias_unit(op) / op.levels.scale.item()
    for order in orders:
        pairs = (
            terms[:, [*order, *itertools.repeat(-1, len(order) % 2)]]
            .reshape(len(terms), -1, 2)
            .sum(2)
        )
        lost = (pairs.clip(-(2**15), 2**15 - 1) - pairs).sum(axis=1)
        sums = (exact + lost * step * weight.steps()[channel, 0]).clip(*limits)
        if (np.abs(op.levels.position(sums) - y.array[at] / op.levels.scale) <= slack).all():
            return True
    return False


def _unsigned_zero(grid: Grid, from_the_ends: float) -> float:
    """The zero point as a uint8."""
    if (levels := grid.levels) is None:
        return from_the_ends
    return float(levels.zero.item() + 128 * (levels.lowest < 0))
