"""Whether two weights are the same once all that was folded is allowed for, and if not, why."""

from __future__ import annotations

import dataclasses
import functools
import itertools

import numpy as np

from qparity._arrays import FLOAT32_EPSILON, Array, same
from qparity._deployed.causes import levels
from qparity._deployed.causes.folding import Readers, Stage, stages_after
from qparity._deployed.causes.levels import Case, Cause, Quantized
from qparity._deployed.graph import Op
from qparity._deployed.pairs import Gap, gap_between, power
from qparity._deployed.pool import finite
from qparity._deployed.weights import Match, Weight

# No fold has a gain so near to 1 in every channel, so this much is a fault of the scales.
_NEARLY = 0.02


class WeightPair:
    """In the trained side's units, with a row for each output channel."""

    def __init__(self, match: Match, own_readers: Readers, their_readers: Readers) -> None:
        self.match = match
        self.mine = match.own.matrix()
        self.stages = (
            stages_after(match.own, own_readers),
            stages_after(match.theirs, their_readers),
        )
        self.eps = max(match.own.value.eps, match.theirs.value.eps, FLOAT32_EPSILON)
        theirs = match.theirs.matrix()
        self.equal = same(self.mine, theirs)
        self.own_stage, self.their_stage = self.stages[0][0], self.stages[1][0]
        self.gain: Array = np.ones(1)
        self.other = theirs
        if not self.equal:
            self._fold(theirs)

    def _fold(self, theirs: Array) -> None:
        """Takes the stages under which most channels are nearest."""
        sizes = [
            np.einsum("ij,ij->i", each, each, dtype=np.float64) for each in (self.mine, theirs)
        ]
        signs = np.where(np.einsum("ij,ij->i", self.mine, theirs) < 0, -1, 1)
        ratios = signs * np.sqrt(sizes[1] / sizes[0])

        def misfit(stages: tuple[Stage, Stage]) -> float:
            gaps = np.abs(ratios * stages[1].gain / stages[0].gain - 1)
            return round(float(np.median(np.nan_to_num(gaps, nan=0.0))), 6)

        self.own_stage, self.their_stage = min(itertools.product(*self.stages), key=misfit)
        self.gain = self.own_stage.gain / self.their_stage.gain
        self.ratios = np.nan_to_num(ratios / self.gain, nan=1.0)
        if (self.gain != 1).any():
            self.eps *= 2
            gain = self.gain[:, None]
            # A channel whose gain is 0 is lost on both sides.
            self.other = np.where((gain == 0) & (theirs == 0), self.mine, theirs / gain)
            self.other = self.other.astype(np.float32)

    @property
    def bound(self) -> Array:
        bound = np.asarray(4 * self.eps * np.abs(self.mine), np.float32)
        own, theirs = self.match.own, self.match.theirs
        # A half type's rounding would hide a scale that is a percent off.
        if self.eps > 2 * FLOAT32_EPSILON and own.quantized and theirs.quantized and not self.equal:
            steps = theirs.steps() / np.abs(self.gain[:, None])
            bound[levels.scales_differ(own.steps(), steps, self.eps)] = 0
            bound = np.minimum(bound, own.steps() / 2)
        return bound

    @functools.cached_property
    def gap(self) -> Gap:
        if self.equal:
            return Gap(self.mine.size, power(finite(self.mine)), off=self.match.adopted)
        gap = gap_between(self.mine, self.other, self.bound, None)
        return dataclasses.replace(
            gap, off=self.match.adopted + (self.match.off if gap.beyond else 0)
        )

    @property
    def is_a_finding(self) -> bool:
        """Whatever the outputs say. Floats may have been rewritten in ways unknown here."""
        match = self.match
        if not (match.alike and self.gap.beyond and match.own.quantized and match.theirs.quantized):
            return False
        gaps = np.abs(self.ratios - 1)
        return bool(match.off or (gaps < _NEARLY).all() or np.median(gaps) <= 4 * self.eps)

    def other_bias(self, shows: bool) -> tuple[Array, Array] | None:
        """Each side's, if the weights are equal and the biases are not. One that differs in most
        channels may just have been moved, unless it `shows` in the results."""
        own, theirs, product = self.stages[0][-1], self.stages[1][-1], self.match.own.op.product
        if (
            self.gap.beyond
            or product is None
            or not np.allclose(own.gain / theirs.gain, self.gain, 1e-5, 0)
        ):
            return None
        slack = 0 if product.slack is None else 1.01 * product.slack * np.abs(own.gain)
        size = np.abs(own.shift).max() + (
            own.norm.affine.terms.max()
            if own.norm and own.norm.affine and own.norm.affine.terms is not None
            else 0
        )
        differ = np.abs(own.shift - theirs.shift) > slack + 16 * self.eps * size
        return (own.shift, theirs.shift) if 0 < differ.mean() <= (1 if shows else 0.5) else None

    @property
    def norm(self) -> Op | None:
        """The trained side's batch norm that the deployed side has no more."""
        return None if self.stages[1][-1].norm else self.stages[0][-1].norm

    def _side(self, weight: Weight, values: Array, gain: Array) -> Quantized:
        if not weight.quantized or weight.value.grid is None:
            return Quantized(values)
        steps = weight.steps()
        low, high = (weight.matrix(end) / gain for end in weight.value.grid.ends())
        low, high = np.minimum(low, high), np.maximum(low, high)
        # A tie just beyond the last level may have been adopted.
        return Quantized(
            values, steps / np.abs(gain), np.minimum(low, values), np.maximum(high, values), steps
        )

    def case(self) -> Case:
        own = self._side(self.match.own, self.mine, np.ones(1))
        theirs = self._side(self.match.theirs, self.other, self.gain[:, None])
        if theirs.layout is not None and (theirs.layout == 1).all():
            # Bare integers get their scales after the product.
            theirs.layout = np.abs(self.their_stage.gain[:, None])
        if theirs.step is not None and np.isinf(theirs.high).all() and own.step is not None:
            if np.allclose(own.step, theirs.step, rtol=4 * self.eps, atol=0):
                theirs.layout = own.step
        return Case(own, theirs, self.match.own.unrounded(), 0.0, self.eps, are_weights=True)

    def explain(self) -> Cause | None:
        if ties := self.match.ties:
            return Cause(
                "tie-rounding", f"it rounds the weights' exact ties {ties}, unlike training"
            )
        if self.match.coarse and not levels.other_scale(self.case()):
            said = f"{self.match.off / self.mine.size:.2%} of the weights' levels"
            return Cause(
                "low-precision", f"it takes the other way at a half type's near-ties: {said} differ"
            )
        case = self.case()
        if self.mine.shape[0] == self.mine.shape[1] and np.allclose(self.mine.T, self.other):
            return Cause("wrong-operand", "it has the weight transposed")
        if (norm := self.norm) is not None and (cause := self._folded(case, norm)):
            return cause
        if cause := levels.explain(case):
            return cause
        if (found := self._factors(case)) is None:
            return None
        rows = np.flatnonzero(found != 1)
        where = f"in channel {rows[0]}" + (f" and {len(rows) - 1} more" if len(rows) > 1 else "")
        return Cause(
            "operand-scaled", f"its weights are {found[rows[0]]:.6g} times training's {where}"
        )

    def _factors(self, case: Case) -> Array | None:
        if case.theirs.step is not None and case.own.step is not None:
            ends = {"low": case.own.low, "high": case.own.high}
            case = dataclasses.replace(case, theirs=dataclasses.replace(case.theirs, **ends))
        found = levels.factors(case, self.mine if case.source is None else case.source, axis=1)
        # Some factor explains any one level.
        enough = found is not None and self.gap.beyond >= 3 * np.count_nonzero(found != 1)
        return found if enough else None

    def _folded(self, case: Case, norm: Op) -> Cause | None:
        name = f"the batch norm {norm.module}" if norm.module else "the batch norm"
        gains = self.stages[0][-1].gain
        own, theirs = case.own, case.theirs
        if own.step is not None and theirs.step is not None:
            if self.match.off and np.ptp(gains) > 1e-3 and levels.other_scale(case):
                if any(x is not None and case.is_nearest(x) for x in (own.values, case.source)):
                    text = f"it folds {name} into the weights, and rounds them anew"
                    return Cause("norm-folded", text)
            rescaled = np.abs(self.ratios - 1) > 4 * self.eps
            if not self.match.off and rescaled.mean() > 0.5 and np.ptp(self.ratios) > 16 * self.eps:
                return self._with_other_statistics(name, self.ratios)
            if levels.other_scale(case) or levels.explain(case):
                return None
        if own.step is None and theirs.step is None and self._has_other_channels_gains(gains):
            return Cause("norm-folded", f"it folds {name} into the wrong channels of the weight")
        found = self._factors(case) if (own.step is None) == (theirs.step is None) else None
        return None if found is None else self._with_other_statistics(name, found)

    def _has_other_channels_gains(self, gains: Array) -> bool:
        used = self.mine != 0
        ratios = np.sort((self.match.theirs.matrix()[used] / self.mine[used]).astype(np.float64))
        known = np.sort(gains)
        nearest = np.searchsorted((known[1:] + known[:-1]) / 2, ratios)
        return bool(
            np.ptp(known) and np.allclose(ratios, known[nearest], rtol=8 * self.eps, atol=0)
        )

    @staticmethod
    def _with_other_statistics(name: str, ratios: Array) -> Cause:
        row = int(np.abs(ratios - 1).argmax())
        said = f"channel {row} is scaled by {ratios[row]:.6g} beside training's"
        return Cause("norm-folded", f"it folds {name} with another variance or eps: {said}")
