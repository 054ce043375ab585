"""Pairs the two sides' weights by their values, whatever their names, layouts and packing."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from qparity._arrays import FLOAT32_EPSILON, Array, same
from qparity._deployed.graph import Kind, Op, Trace, Value
from qparity._deployed.pairs import lopsided
from qparity._deployed.pool import finite, sample
from qparity._deployed.quantizers import mapping_of

# Of rows, as the mean cosine between them.
_ALIKE, _HALF_ALIKE = 0.7, 0.5
# Smaller tensors may look alike by chance.
_DISTINCTIVE = 64


class Weight(NamedTuple):
    """A constant, and the op that reads it together with data."""

    op: Op
    value: Value

    @property
    def in_product(self) -> bool:
        return self.op.weight is self.value

    @property
    def is_table(self) -> bool:
        """As an embedding's, of which a batch shows only some rows."""
        looked_up = self.op.kind == Kind.MOVE and self.op.inputs[0] is self.value
        return looked_up and len(self.value.shape) == 2 and self.value.eps > 0

    @property
    def quantized(self) -> bool:
        return self.value.grid is not None and self.value.grid.is_scaled

    def matrix(self, array: Array | None = None) -> Array:
        """Of itself, or of what broadcasts to it: a row for each output channel."""
        whole = self.value.array if array is None else np.broadcast_to(array, self.value.shape)
        product = self.op.product if self.in_product else None
        if product is not None:
            return product.matrix(whole)
        return whole if self.is_table else whole.reshape(1, -1)

    def steps(self) -> Array:
        assert self.value.grid is not None
        return self.matrix(self.value.grid.step().astype(np.float32))

    def unrounded(self) -> Array | None:
        source = self.value.grid.unrounded() if self.value.grid else None
        return None if source is None else self.matrix(source)

    def places(self) -> Array:
        """Each element's index in the constant."""
        return self.matrix(np.arange(self.value.size).reshape(self.value.shape))


def weights_of(op: Op) -> Iterator[Weight]:
    for value in op.inputs:
        weight = Weight(op, value)
        if (
            value.constant
            and value.load
            and (weight.in_product or weight.quantized or weight.is_table)
        ):
            yield weight


@dataclasses.dataclass(eq=False)
class Match:
    own: Weight
    theirs: Weight
    # False if only their place in the graph says that they belong together.
    alike: bool
    # Whether they read equal data.
    placed: bool
    # For two quantized weights: how many levels differ, and the way that lopsided ties go.
    off: int = 0
    ties: str = ""
    # Whether all of those are ties as a half type sees them.
    coarse: bool = False
    # How many were near-ties, where the trained side has taken the other's level.
    adopted: int = 0


@dataclasses.dataclass
class _Known:
    """What later batches need of a weight."""

    places: Array | None = None
    values: Array | None = None
    slack: Array | None = None


def _signature(weight: Weight) -> tuple[tuple[int, ...], Array]:
    matrix = weight.matrix()
    rows, columns = matrix.shape
    part = (
        matrix[:: rows // 32 + 1, :: columns // 256 + 1] if columns > 3 else matrix[None, :256, 0]
    )
    part = finite(part.astype(np.float64))
    return matrix.shape, np.nan_to_num(part / np.linalg.norm(part, axis=1, keepdims=True))


def _likeness(a: Array, b: Array) -> float:
    rows = max(np.count_nonzero(a.any(axis=1) | b.any(axis=1)), 1)
    return float(np.abs((a * b).sum(axis=1)).sum() / rows) if a.any() or b.any() else 1.0


class Weights:
    """It lasts for a whole check, so that only its first batch pays for the weights."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], _Known] = {}
        self._ops: set[tuple[str, str]] = set()
        self.begin(None)

    def begin(self, theirs: Trace | None) -> None:
        """For a pass of the trained side. Without the other's trace it goes by earlier passes."""
        self.matches: list[Match] = []
        self.unmatched: list[Weight] = []
        # Whether the pass has to be made again, with the other's trace.
        self.stale = False
        self._keys: dict[Value, tuple[object, ...]] = {}
        self._counts: collections.Counter[tuple[object, ...]] = collections.Counter()
        self._readers = theirs.readers if theirs else {}
        self._theirs: dict[int, list[Weight]] | None = None if theirs is None else {}
        self._signatures: dict[Weight, tuple[tuple[int, ...], Array]] = {}
        for weight in (each for op in (theirs.ops if theirs else ()) for each in weights_of(op)):
            assert self._theirs is not None
            self._theirs.setdefault(weight.value.size, []).append(weight)

    def inputs(self) -> set[tuple[object, object]]:
        """What paired weights are multiplied with: each side's value, and the op that rounds it."""
        found: set[tuple[object, object]] = set()
        for match in (each for each in self.matches if each.own.in_product):
            own, theirs = (each.op.inputs[0] for each in (match.own, match.theirs))
            found.add((own.base, theirs.base))
            if own.grid is not None and theirs.grid is not None:
                found.add((own.grid.rounding, theirs.grid.rounding))
        return found

    def forget(self) -> None:
        self._known.clear()

    def _key(self, constant: Value) -> tuple[object, ...]:
        """The same in every batch."""
        if constant not in self._keys:
            content = constant.shape, sample(constant.array, constant.shape, 16).tobytes()
            self._counts[content] += 1
            self._keys[constant] = *content, self._counts[content]
        return self._keys[constant]

    def patched(self, constant: Value) -> Array | None:
        """With the deployed side's level at each near-tie."""
        if constant.size < 2 or not constant.eps or constant in self._keys:
            return None
        known = self._known.get(self._key(constant))
        if known is None or known.places is None:
            return None
        array = constant.array.copy()
        array.flat[known.places] = known.values
        return array

    def match(self, op: Op, reads_the_same: Callable[[Op, Op], bool]) -> None:
        if self._theirs is not None:
            self._ops.add((op.module, op.name))
        # A branch that no earlier batch took has settings that nothing has compared.
        self.stale |= (op.module, op.name) not in self._ops and bool(op.name)
        # Without the other's trace no constant is known to be quantized.
        for own in (each for each in weights_of(op) if self._theirs is not None or each.in_product):
            key = self._key(own.value)
            if self._theirs is None:
                self.stale |= key not in self._known
            else:
                self._match(own, self._known.setdefault(key, _Known()), reads_the_same)
            if own.in_product and op.product is not None and key in self._known:
                op.product.slack = self._known[key].slack

    def _match(self, own: Weight, known: _Known, reads_the_same: Callable[[Op, Op], bool]) -> None:
        assert self._theirs is not None
        shape, signature = _signature(own)
        ranked = []
        for theirs in self._theirs.get(own.value.size, ()):
            if theirs not in self._signatures:
                self._signatures[theirs] = _signature(theirs)
            if self._signatures[theirs][0] != shape or theirs.in_product != own.in_product:
                continue
            likeness = _likeness(signature, self._signatures[theirs][1])
            placed, large = reads_the_same(own.op, theirs.op), own.value.size >= _DISTINCTIVE
            evident = (placed and large) or own.value.size >= 16 * _DISTINCTIVE
            alike = likeness > (_HALF_ALIKE if evident else _ALIKE) and (placed or large)
            if alike or placed:
                taken = any(each.theirs == theirs for each in self.matches)
                ranked.append(((alike, round(likeness, 5) * alike, placed, not taken), theirs))
        if not ranked:
            self.unmatched.append(own)
            return
        (alike, _, placed, _), theirs = max(ranked, key=lambda each: each[0])
        match = Match(own, theirs, alike, placed)
        self.matches.append(match)
        if alike and own.quantized and theirs.quantized:
            self._compare_levels(match, known)
        if own.in_product and own.quantized:
            known.slack = self._slack(match)

    def _compare_levels(self, match: Match, known: _Known) -> None:
        own, theirs = match.own, match.theirs
        match.adopted = 0 if known.places is None else len(known.places)
        if same(own.matrix(), theirs.matrix()):
            return
        steps = own.steps()
        mine, other = finite(own.matrix() / steps), finite(theirs.matrix() / theirs.steps())
        # A batch norm with a negative weight turns a row's levels around.
        other *= np.where(np.einsum("ij,ij->i", mine, other) < 0, -1, 1)[:, None].astype(np.int8)
        eps = max(own.value.eps, theirs.value.eps)
        moves = other - mine
        off = np.nonzero(np.abs(moves) > 0.25 + 2 * eps * np.abs(mine))
        match.off = len(off[0])
        if not match.off or (source := own.unrounded()) is None or known.places is not None:
            return
        position, middle = source[off] / steps[off], mine[off] + moves[off] / 2
        margin = np.minimum(8 * max(eps, FLOAT32_EPSILON) * (np.abs(middle) + 1), 1 / 16)
        tied = (np.abs(position - middle) <= margin) & (np.abs(np.abs(moves[off]) - 1) < 0.25)
        if eps > FLOAT32_EPSILON:
            # A half type has so many near-ties that they make another model.
            match.coarse = bool(tied.all())
        elif tied.any() and not (ties := lopsided(source / steps, other, int(tied.sum()))):
            at = off[0][tied], off[1][tied]
            known.places = own.places()[at]
            known.values = own.matrix()[at] + np.rint(moves[at]) * steps[at]
            self.stale = True
        elif tied.all():
            match.ties = ties

    def _slack(self, match: Match) -> Array | None:
        """Half of the unit in which an integer kernel holds its bias. PyTorch's exporter truncates
        a bias that it stores, which takes a whole one."""
        op = match.theirs.op
        assert op.product is not None
        following = self._readers.get(op.outputs[0], ())
        shifts = [
            *op.inputs[2:],
            *(x for each in following if mapping_of(each) for x in each.inputs),
        ]
        stored = any(each.constant and each.grid and each.grid.is_scaled for each in shifts)
        grid = op.inputs[0].grid or match.own.op.inputs[0].grid
        if (
            not (stored or op.product.in_integers)
            or grid is None
            or not grid.static
            or grid.step().size > 1
        ):
            return None
        return np.asarray(
            (1.0 if stored else 0.5) * grid.step().item() * match.own.steps().max(axis=1)
        )
