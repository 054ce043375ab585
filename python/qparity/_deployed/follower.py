"""Has the trained side go on from each deployed value that is the same but for rounding."""

from __future__ import annotations

import numpy as np

from qparity._arrays import Array, same
from qparity._deployed import pairs
from qparity._deployed.graph import Kind, Op, Trace, Value, ancestors
from qparity._deployed.pairs import Pair
from qparity._deployed.pool import Pool, Reading, finite, sample
from qparity._deployed.quantizers import keeps_its_inputs_grid
from qparity._deployed.weights import Weights


class Follower:
    def __init__(
        self, theirs: Trace, pool: Pool, weights: Weights, forced: dict[int, Reading], whole: bool
    ) -> None:
        """`forced` has, by a result's number, a value to compare it with whatever comes of that.
        Without `whole` a pair keeps only its figures."""
        self._pool, self._forced, self._whole = pool, forced, whole
        self._theirs, self.weights = theirs, weights
        self.pairs: list[Pair] = []
        # By a trained value, the deployed ones that it stands for; and all of those.
        self.partners: dict[Value, list[Reading]] = {}
        self.explained: set[Value] = set()
        weights.begin(theirs if whole else None)

    def before(self, constant: Value) -> Array | None:
        return self.weights.patched(constant)

    def during(self, op: Op) -> None:
        self.weights.match(op, self._reads_the_same)

    def after(self, result: Value) -> Array | None:
        if not result.eps or not result.size or result.constant:
            return None
        found = self._search(result)
        forced = self._forced.get(result.number)
        if forced and forced.value.size == result.size and forced.value not in self.explained:
            self._note(result, forced)
            if found is None:
                found = pairs.compare(result, forced, pairs.allowed(result))
            else:
                bound = 2 * result.eps * np.abs(found.other)
                found = pairs.compare(result, forced, bound, found.other)
                found.second = True
        if found is None:
            return None
        self.pairs.append(found)
        result.bound, result.slack = 0.0, 0.0
        if found.gap.noise and self._whole:
            found.former = found.mine.copy()
        if not self._whole:
            found.bound = 0.0
            self._release(result)
        return found.other if found.gap.noise else None

    def stretch(self, value: Value) -> list[Op]:
        """The trained side's ops that lead to it, since the sides were last equal."""
        return ancestors([value], lambda each: each.constant or each in self.partners)

    def _release(self, result: Value) -> None:
        for op in self.stretch(result):
            if op.weight is not None and all(each.bound is not None for each in op.outputs):
                op.weight.hold(None)

    def _note(self, own: Value, reading: Reading) -> None:
        self.partners.setdefault(own, []).append(reading)
        self.explained.add(reading.value)

    def _reads_the_same(self, own: Op, theirs: Op) -> bool:
        x, other = (next(x for x in op.inputs if not x.constant).base for op in (own, theirs))
        if not x.eps and not other.eps and x.load and other.load:
            return x.size == other.size and same(x.array.ravel(), other.array.ravel())
        return any(each.value.base is other for each in self.partners.get(x, ()))

    def _search(self, value: Value) -> Pair | None:
        own = finite(sample(value.array, value.shape))
        best: Pair | None = None
        for reading, theirs in self._pool.near(own, value.size):
            if best is not None and _is_a_copy(reading, best):
                self._note(value, reading)
            elif (pair := self._try(value, own, reading, theirs)) is not None:
                self._note(value, reading)
                nearer = best is None or (pair.gap.noise < best.gap.noise and not best.requantized)
                best = pair if best is None or nearer or self._supersedes(pair, best) else best
        return best

    def _supersedes(self, rounded: Pair, exact: Pair) -> bool:
        """Whether the deployed side goes on from the rounded value alone."""
        grid = rounded.theirs.grid
        if not rounded.requantized or exact.requantized or grid is None:
            return False
        readers = (
            op for op in self._theirs.ops if any(x.base is exact.theirs.base for x in op.inputs)
        )
        others = [
            op
            for op in readers
            if op is not grid.rounding and op.kind not in (Kind.VIEW, Kind.COPY)
        ]
        return not others and all(
            x.base is not exact.theirs.base for x in self._theirs.outputs.values()
        )

    def _try(self, value: Value, own: Array, reading: Reading, theirs: Array) -> Pair | None:
        mine = value.array
        if np.array_equal(own, theirs) and same(mine, reading.of(reading.value.array, value.shape)):
            return pairs.equal(value, reading)
        bound = pairs.allowed(value)
        excess = (np.abs(theirs - own) - sample(bound, value.shape)).max()
        pair = pairs.compare(value, reading, bound) if not excess > 0 else None
        if (pair is None or pair.gap.beyond) and excess <= (half := self._half(value, reading)):
            if half:
                pair = pairs.compare(value, reading, bound + half)
                pair.requantized, pair.error = True, pairs.smallest_error(value, bound)
        return pair if pair and pair.passed and pairs.is_telling(value, pair.error) else None

    def _half(self, own: Value, reading: Reading) -> float:
        """Half a level, if the deployed kernel has to round where the trained side need not."""
        theirs = reading.value
        rounds = own.grid is not None and own.op is own.grid.rounding
        if theirs.grid is None or rounds or theirs in self.explained:
            return 0.0
        return (
            theirs.grid.step().item() * (0.5 + 2.0**-12) if keeps_its_inputs_grid(theirs) else 0.0
        )


def _is_a_copy(reading: Reading, pair: Pair) -> bool:
    return same(reading.of(reading.value.array, pair.own.shape), pair.other)
