"""What the batches of a check have covered, and how far apart each layer was."""

from __future__ import annotations

import collections

import numpy as np

from qparity import _native
from qparity._arrays import Array, is_float
from qparity._calls.coverage import counted, some
from qparity._deployed import layers
from qparity._deployed.causes.weights import WeightPair
from qparity._deployed.graph import Kind, Value
from qparity._deployed.meeting import Meeting
from qparity._deployed.pairs import Pair
from qparity._deployed.table import Table


def _is_quantized(value: Value) -> bool:
    return value.grid is not None and value.grid.rounding is not None


class Coverage:
    def __init__(self) -> None:
        self.one_level_wider: dict[str, None] = {}
        self.read_in_part: dict[str, None] = {}
        self._table = Table()
        self._near_ties = 0
        self._has_weights = False
        self._weights = self._quantizers = 0
        self._unpaired: dict[str, None] = {}
        self._unread: list[str] = []
        self._has_had_data = collections.defaultdict[str, bool](bool)
        self._requantized: dict[str, None] = {}
        self._worst = 0.0, ""
        self._has_numbers, self._has_only_nan = False, False

    def add(self, meeting: Meeting, weights: list[WeightPair]) -> None:
        follower = meeting.follower
        for op in meeting.own.ops:
            self._table.name(op.layer)
        rounded_too = {
            each.value
            for own, readings in follower.partners.items()
            if own.grid and own.op is own.grid.rounding
            for each in readings
        }
        outputs = [
            each for each in meeting.outputs.values() if each.own.base not in follower.partners
        ]
        for pair in (*follower.pairs, *outputs):
            if not (pair.requantized and pair.theirs in rounded_too):
                self._add_pair(meeting, pair)
        roundings = {
            each.grid.rounding for each in follower.partners if each.grid and not each.unfinished
        }
        self._quantizers = max(self._quantizers, len(roundings - {None}))
        if weights and not self._has_weights:
            self._has_weights, self._weights = True, len(weights)
            for each in weights:
                match = each.match
                self._table.add(
                    match.own.op.layer, match.own.op.order, each.gap, match.own.quantized
                )
                self._near_ties += match.adopted
        lone = (each for each in follower.weights.unmatched if each.value.size >= 64)
        self._unpaired |= dict.fromkeys(each.op.layer for each in lone)
        for op in (each for each in meeting.own.ops if each.weight):
            self._has_had_data[op.layer] |= op.outputs[0].size > 0

    def note_rewritten(self, weights: list[WeightPair]) -> None:
        self._unpaired |= dict.fromkeys(each.match.own.op.layer for each in weights)

    def _add_pair(self, meeting: Meeting, pair: Pair) -> None:
        ops = meeting.follower.stretch(pair.own)
        if not ops or not pair.gap.size:
            return
        last, layer = ops[-1], layers.main_op(ops).layer
        for each in {op.layer for op in ops if op.kind != Kind.VIEW}:
            self._table.add(each, (last.module, last.name), pair.gap, _is_quantized(pair.own))
        if pair.passed:
            self._near_ties += 0 if pair.requantized else pair.gap.off
            self._worst = max(self._worst, (pair.error, layer))
        if pair.requantized:
            self._requantized[last.layer] = None

    def note_unread(self, layers: set[str]) -> None:
        self._unread = sorted(layers)

    def add_outputs(self, outputs: list[tuple[Array, Array]]) -> None:
        self._table.add_outputs(outputs)
        self._has_numbers |= any(own.size for own, _ in outputs)
        self._has_only_nan |= any(
            own.size and is_float(own) and np.isnan(own).all() for own, _ in outputs
        )

    def reason(self) -> str:
        if self._has_only_nan:
            return "an output is all NaN on both sides, so it shows nothing; fix the batches"
        return (
            ""
            if self._has_numbers
            else "no output had a number to compare; give at least one batch"
        )

    def fill(self, verdict: _native.Verdict) -> None:
        self._table.fill(verdict)
        verdict.near_ties = self._near_ties

    def lines(self) -> list[tuple[str, str]]:
        """For a verdict with no finding."""
        covered = [
            counted(self._weights, "weight") + " and",
            counted(self._quantizers, "quantizer") + " of activations paired;",
            counted(self._near_ties, "near-tie") + " excused",
        ]
        lines = [("covered", " ".join(covered))]
        if (error := self._worst[0]) > 0:
            said = f"a relative error of {error:.2g} would have shown in the least telling layer"
            lines.append(("finest", f"{said}, {self._worst[1]}"))
        if self._requantized:
            said = f"the integer kernels of {some([*self._requantized])} round"
            lines.append(("rounding", f"{said} what training left in float, to the nearest level"))
        if self.one_level_wider:
            said = f"the range in {some([*self.one_level_wider])} ends one level from training's"
            lines.append(
                ("gaps", f"{said}; no batch reached that level, and one that does diverges")
            )
        if self.read_in_part:
            said = f"a constant in {some([*self.read_in_part])} was read only in part"
            lines.append(("gaps", f"{said}, and the rest has no equal to be compared with"))
        if self._unread:
            lines.append(("gaps", f"not tested: {some(self._unread)} (never called)"))
        if idle := [layer for layer, busy in self._has_had_data.items() if not busy]:
            lines.append(("gaps", f"not tested: {some(idle)} (only empty inputs)"))
        if unpaired := [each for each in self._unpaired if each not in idle]:
            said = f"the weights of {some(unpaired)} have no equal in the deployed model"
            lines.append(("gaps", f"{said}, and were judged by what they gave"))
        return lines
