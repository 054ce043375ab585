"""A meeting's tensors under their keys, for the rules and the dumps."""

from __future__ import annotations

import itertools

import numpy as np

from qparity._arrays import Array
from qparity._deployed.causes.weights import WeightPair
from qparity._deployed.difference import Difference
from qparity._deployed.layers import Keys
from qparity._deployed.meeting import Meeting
from qparity._deployed.pairs import Pair
from qparity._keys import ROOT, layer_of
from qparity._native import Entry, Phase
from qparity._row import Row


class Rows:
    """The trained side's value comes first, unless `turned`."""

    def __init__(self, meeting: Meeting, weights: list[WeightPair], turned: bool) -> None:
        self._keys, self._turned = Keys(meeting.own), turned
        self._outputs = set(meeting.outputs.values())
        self._names: dict[int, str] = {}
        self.tensors: list[Pair | WeightPair] = []
        keys = {name: self._keys.new(ROOT, name) for name in meeting.outputs}
        # Of a layer's run of pairs, the last; and each that the layer's product reads.
        read = {op.inputs[0].base for op in meeting.own.ops if op.weight}
        pairs = meeting.follower.pairs
        for pair, after in itertools.zip_longest(pairs, pairs[1:]):
            last = after is None or _layer(after) != _layer(pair)
            if last or not pair.passed or pair.own in read:
                self._add(pair, self._keys.of(pair.own))
        for name, pair in meeting.outputs.items():
            self._add(pair, keys[name])
        for each in weights:
            layer, name = (
                each.match.own.op.layer,
                "weight" if each.match.own.in_product else "constant",
            )
            self._add(each, self._keys.new(layer, name))
        self.tensors.sort(key=lambda each: (each in self._outputs, _time(each)))

    def _add(self, what: Pair | WeightPair, key: str) -> None:
        self._names[id(what)] = key
        self.tensors.append(what)

    def entry(self, what: Pair | WeightPair) -> Entry:
        key = self._names[id(what)]
        if isinstance(what, WeightPair):
            return Entry(key, what.match.own.op.layer, Phase.START)
        return Entry(key, ROOT if layer_of(key) == ROOT else _layer(what), Phase.FORWARD)

    def row(self, entry: Entry, own: Array, theirs: Array, bound: Array | float) -> Row:
        bounds = np.broadcast_to(np.nan_to_num(bound), own.shape) if np.any(bound) else None
        return Row(entry, (theirs, own) if self._turned else (own, theirs), bounds)

    def of(self, what: Pair | WeightPair) -> Row:
        # Ties that all go one way are no longer excused.
        bound = 0.0 if isinstance(what, Pair) and what.ties else what.bound
        return self.row(self.entry(what), what.mine, what.other, bound)

    def of_difference(self, found: Difference) -> Row:
        if found.setting is None:
            return self.of(found.what)
        name, *values = found.setting
        own, theirs = (np.array(each, np.float32) for each in np.broadcast_arrays(*values))
        return self.row(
            Entry(self._keys.new(found.layer, name), found.layer, Phase.START), own, theirs, 0.0
        )

    def stored(self, first: bool, everything: bool, diverges: bool) -> list[Row]:
        """A batch that agrees keeps its outputs and scales, and the first one the weights."""
        rows = []
        for each in self.tensors:
            if everything or each in self._outputs or (first and isinstance(each, WeightPair)):
                rows.append(self.of(each))
                # A rule has let it through, perhaps under the name of what it came from.
                if each.gap.beyond and not diverges:
                    rows[-1].bound = np.asarray(np.finfo(np.float32).max)
        return rows + self._scales()

    def _scales(self) -> list[Row]:
        """They have been compared with their tensors, so they differ by what they may."""
        found = []
        for pair in (each for each in self.tensors if isinstance(each, Pair) and each.passed):
            grids = [each.grid for each in (pair.own, pair.theirs)]
            steps = [each.step() for each in grids if each and each.is_scaled and each.fresh]
            if len(steps) == 2 and steps[0].size == 1 == steps[1].size:
                own, theirs = (np.asarray(each, np.float32).reshape(()) for each in steps)
                entry = self.entry(pair)
                entry = Entry(f"{entry.key}_scale", entry.layer, Phase.OBSERVE)
                found.append(self.row(entry, own, theirs, 2 * np.abs(own - theirs)))
        return found


def _layer(pair: Pair) -> str:
    return pair.own.op.layer if pair.own.op else ROOT


def _time(what: Pair | WeightPair) -> float:
    if isinstance(what, WeightPair):
        return what.match.own.op.order - 0.5
    return what.own.op.order if what.own.op else 0
