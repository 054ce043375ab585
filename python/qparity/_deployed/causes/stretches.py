"""Hypotheses about all that leads to a value: each makes the trained side's ops again, with one
thing changed."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Set
from typing import NamedTuple

import numpy as np

from qparity._arrays import Array
from qparity._deployed import bounds
from qparity._deployed.causes.folding import Readers, stages_after
from qparity._deployed.causes.levels import Cause
from qparity._deployed.causes.weights import WeightPair
from qparity._deployed.graph import Kind, Op, Value, ancestors
from qparity._deployed.grids import along
from qparity._deployed.pairs import Pair, allowed, gap_between, is_telling, smallest_error
from qparity._deployed.weights import Weight

_MOST_OPS = 48
_WITHOUT_ADAPTER = Cause("adapter-merged", "it has the base weight alone, without the adapter")


class Guess(NamedTuple):
    cause: Cause | None
    # The trained side's op that it is about.
    op: Op
    # If the deployed side's weights make all the difference.
    weights: WeightPair | None = None


def _fixed(like: Value, array: Array, bound: bounds.Bound) -> Value:
    return Value(like.shape, like.eps, lambda: array, constant=like.constant, bound=bound)


def _run(op: Op, inputs: list[Value]) -> list[Value]:
    again = dataclasses.replace(op, inputs=inputs)
    arrays = op.apply([each.array for each in inputs])
    again.outputs = [
        _fixed(like, each, 0.0) for like, each in zip(op.outputs, arrays, strict=False)
    ]
    for each in again.outputs:
        each.bound = None
    bounds.settle(again)
    return again.outputs


class Stretch:
    def __init__(
        self, pair: Pair, ops: list[Op], readers: Readers, weights: dict[Op, WeightPair]
    ) -> None:
        self._pair, self._ops, self._readers = pair, ops, readers
        # A product may have been paired, and its bias not.
        self._weights = [
            each
            for op, each in weights.items()
            if op in ops or any(s.value.op in ops for s in each.stages[0])
        ]

    def guesses(self) -> list[Guess]:
        """What together makes all the difference. Empty if that is not known."""
        usable = all(op.can_apply() or op.kind == Kind.INPUT for op in self._ops)
        if not (usable and 0 < len(self._ops) <= _MOST_OPS):
            return []
        bounds.bound_of(self._pair.own)
        single = ([each] for each in itertools.chain(self._unquantized(), self._adapted()))
        dropped = ([each] for each in self._dropped())
        return next(itertools.chain(single, self._other_layer(), dropped), [])

    def _gives(self, changed: dict[Value, Value], unrounded: Set[Value] = frozenset()) -> bool:
        """Whether the deployed value comes out: with some values in the place of others, and
        without the quantizers that end in `unrounded`."""
        values = dict(changed)
        for op in self._ops:
            if (y := op.outputs[0]) in unrounded and y.grid is not None:
                x = values.get(y.grid.origin, y.grid.origin)
                floats = np.broadcast_to(y.grid.carried(x.array), y.shape).astype(np.float32)
                error = y.grid.carried(np.asarray(bounds.bound_of(x)), is_error=True)
                values[y] = _fixed(y, floats, error + 8 * y.eps * np.abs(floats))
            elif y not in changed and any(each in values for each in op.inputs):
                inputs = [values.get(each, each) for each in op.inputs]
                values.update(zip(op.outputs, _run(op, inputs), strict=False))
        if (end := values.get(self._pair.own)) is None:
            return False
        bound = allowed(end)
        fits = not gap_between(end.array, self._pair.other, bound, None).beyond
        return fits and is_telling(end, smallest_error(end, bound))

    def _unquantized(self) -> Iterator[Guess]:
        ends = {
            value.grid.rounding: value
            for value in (op.outputs[0] for op in self._ops)
            if value.grid and value.grid.origin and value.grid.fresh and value.grid.is_scaled
            if value.grid.rounding in self._ops and value.op and value.op.kind != Kind.VIEW
            if value.op.kind != Kind.CLAMP or value.unfinished
        }
        cause = Cause("left-in-float", "it leaves values in float that training quantized here")
        choices = [[each] for each in ends] + [[*ends]] * (len(ends) > 1)
        for chosen in choices:
            if self._gives({}, {ends[each] for each in chosen}):
                yield Guess(cause, chosen[0])

    def _with(
        self, pair: WeightPair, end: Value, matrix: Array, shift: Array
    ) -> dict[Value, Value]:
        """For `end`: the trained side's product, with another weight and bias."""
        own = pair.match.own
        assert own.op.product is not None
        weight = np.empty(own.value.size, np.float32)
        weight[own.places()] = matrix
        changed = _fixed(own.value, weight.reshape(own.value.shape), 0.0)
        biases = [_fixed(each, np.zeros_like(each.array), 0.0) for each in own.op.inputs[2:]]
        bounds.bound_of(own.op.inputs[0])
        y = _run(own.op, [own.op.inputs[0], changed, *biases])[0]
        shift = along(shift, own.op.product.axis, len(y.shape)).astype(np.float32)
        bound = np.broadcast_to(bounds.bound_of(y) + 8 * y.eps * np.abs(shift), y.shape)
        result = _fixed(end, (y.array + shift).reshape(end.shape), bound.reshape(end.shape))
        result.slack = y.slack
        return {end: result}

    def _other_layer(self) -> Iterator[list[Guess]]:
        """The deployed weight and bias, in the place of the trained ones and their gains."""
        for pair in self._weights:
            weight = pair.match.own
            of_weights = [Guess(None, weight.op, pair)] if pair.gap.beyond else []
            if not weight.in_product:
                other = _fixed(weight.value, pair.other.reshape(weight.value.shape), 0.0)
                if of_weights and self._gives({weight.value: other}):
                    yield of_weights
                continue
            own = [each for each in pair.stages[0] if each.value.op in self._ops]
            for mine, theirs in itertools.product(own[::-1], pair.stages[1][::-1]):
                if not of_weights and not np.allclose(mine.gain / theirs.gain, pair.gain, 1e-5, 0):
                    continue
                matrix = pair.match.theirs.matrix() * theirs.gain[:, None]
                if of_weights and self._gives(self._with(pair, mine.value, matrix, mine.shift)):
                    yield of_weights
                elif self._gives(self._with(pair, mine.value, matrix, theirs.shift)):
                    cause = other_bias(mine.shift, theirs.shift, pair.norm)
                    yield [*of_weights, Guess(cause, weight.op)]

    def _adapted(self) -> Iterator[Guess]:
        """A low-rank branch beside a weight, which the deployed side has merged into that."""
        products = [op for op in self._ops if op.weight is not None]
        for pair, down, up in itertools.product(self._weights, products, products):
            base = pair.match.own
            if (
                len({base.op, down, up}) < 3
                or up.inputs[0].base is not down.outputs[0]
                or not base.in_product
            ):
                continue
            factors = [Weight(op, op.inputs[1]) for op in (up, down)]
            a, b = (each.matrix().astype(np.float64) for each in factors)
            if (len(a), b.shape[1]) != pair.mine.shape or a.shape[1] != len(b):
                continue
            update = stages_after(factors[0], self._readers)[-1].gain[:, None] * a @ b
            if cause := _merged(pair, update):
                yield Guess(cause, base.op, pair if pair.gap.beyond else None)

    def _dropped(self) -> Iterator[Guess]:
        for op in (each for each in self._ops if each.kind not in (Kind.VIEW, Kind.COPY)):
            data, y = [each for each in op.inputs if not each.constant], op.outputs[0]
            for x in data if len(data) == 1 or op.kind == Kind.ADD else ():
                if x.shape == y.shape and self._gives({y: _fixed(x, x.array, bounds.bound_of(x))}):
                    yield Guess(_without(op, x), op)


def _without(op: Op, kept: Value) -> Cause:
    if op.kind != Kind.ADD:
        return Cause("op-dropped", f"it leaves out training's {op.name}")
    lost = op.inputs[op.inputs[0] is kept]
    if (product := kept.base.op) is not None and product.weight is not None:
        if lost.constant:
            return Cause("bias-dropped", "it leaves out the bias")
        x = product.inputs[0].base
        branch = [each for each in ancestors([lost], lambda v: v.constant or v is x) if each.weight]
        if len(branch) == 2 and branch[0].outputs[0].size < min(x.size, lost.size):
            return _WITHOUT_ADAPTER
    return Cause("op-dropped", f"it leaves out one of the terms of training's {op.name}")


def other_bias(own: Array, theirs: Array, norm: Op | None) -> Cause:
    gaps = np.abs(theirs - own)
    rows = np.flatnonzero(gaps > 0.02 * gaps.max())
    if not theirs.any():
        return Cause("bias-dropped", "it leaves out the bias")
    row = int(gaps.argmax())
    more = f", and {len(rows) - 1} more differ" if len(rows) > 1 else ""
    said = f"channel {row}'s bias is {theirs[row]:.6g}, not {own[row]:.6g}{more}"
    if norm is None:
        return Cause("bias-changed", said)
    name = f"the batch norm {norm.module}" if norm.module else "the batch norm"
    if len(rows) > len(gaps) / 2:
        return Cause("norm-folded", f"it folds {name} with other statistics or parameters: {said}")
    return Cause("bias-changed", f"with {name} folded in, {said}")


def _merged(pair: WeightPair, update: Array) -> Cause | None:
    case = pair.case()
    if not pair.gap.beyond:
        return _WITHOUT_ADAPTER
    bases = [each for each in (pair.mine, case.source) if each is not None]
    if case.theirs.step is not None:
        if any(case.is_nearest(each + update) for each in bases):
            lost = np.linalg.norm(pair.mine + update - pair.other) / np.linalg.norm(update)
            said = f"which moves the result by {lost:.2g} times the adapter's own size"
            return Cause(
                "adapter-merged", f"it rounds the sum of the weight and its adapter, {said}"
            )
        return None
    for base in bases:
        factor = float(np.sum((pair.other - base) * update) / np.sum(update * update))
        fits = (
            np.abs(base + factor * update - pair.other)
            <= 8 * pair.eps * (np.abs(base) + np.abs(update).max())
        ).all()
        if fits and base is not pair.mine:
            return Cause(
                "adapter-merged",
                "it adds the adapter to the float weight, not to the quantized one",
            )
        if fits and abs(factor - 1) > 1e-4:
            return Cause("adapter-merged", f"it adds {factor:.4g} times the adapter's update")
    return None
