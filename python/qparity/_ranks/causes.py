"""The causes that only several ranks have. Each is tried on the reference's calls, in float64."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from qparity._calls import arrays, replay
from qparity._calls.pairs import Anchors, Pair
from qparity._calls.rounding import Rounding
from qparity._causes.case import Cause
from qparity._native import Phase
from qparity._pairing import FOLLOWER, LEADER
from qparity._ranks.shards import Shards
from qparity._trace import RANDOM, Version


class Causes:
    def __init__(self, pair: Pair, anchors: Anchors, shards: Shards, noise: replay.Noise) -> None:
        self._pair, self._anchors, self._shards = pair, anchors, shards
        self._real = Rounding(pair, anchors, noise)

    def first(self, layer: str) -> Cause | None:
        pair = self._pair
        if pair.entry.phase == Phase.BACKWARD:
            if (term := self._shards.terms.get(pair.key)) is not None:
                return self._scaled_share(term.value())
            if pair.is_a_parameters_gradient() and self.is_own_share(pair.value(LEADER)):
                said = "candidate has only this rank's share of the gradient"
                return Cause("gradient-not-reduced", said, LEADER)
            return None
        for key, rank in self._shards.other_draws.items():
            if key.startswith(f"{RANDOM}/{layer}/"):
                said = f"this rank draws other random numbers than rank {rank}"
                said += ", for a tensor that both hold; seed them alike"
                return Cause("not-synchronized", said, LEADER)
        if pair.entry.phase in (Phase.OBSERVE, Phase.FORWARD):
            if self._explains(self._with_own_part_alone(), pair.values()[LEADER]):
                said = "candidate gives what the reference would from this rank's part of the input"
                return Cause("not-synchronized", f"{said} alone", LEADER)
        return None

    def is_own_share(self, value: Any) -> bool:
        """Whether the reference's backward pass makes that of this rank's gradients alone."""
        return self._explains(self._with_own_gradients(), value)

    def _scaled_share(self, value: Any) -> Cause | None:
        if (share := self._with_own_gradients()) is None or value.size < 4:
            return None
        exact = share.exact(FOLLOWER)
        factor = float(f"{np.vdot(exact, value) / np.vdot(exact, exact):.6g}")
        if self._explains(share, value) or not self._explains(share, value / factor):
            return None
        said = f"this rank's share of the gradient is {factor:g} times what the reference makes it"
        return Cause("gradient-scaled", said)

    def _explains(self, changed: Rounding | None, value: Any) -> bool:
        value = value.reshape(self._pair.value(FOLLOWER).shape)
        if changed is None or changed.holds(value) is not None:
            return False
        return self._real.holds(value) is not None

    def _sources(self) -> Iterator[tuple[Version, Pair, Any]]:
        """The tensors that the reference's stretch starts from and this rank has only a part of,
        each with a copy of its row."""
        shards = self._shards
        for version in (node.version for node in self._real.nodes[FOLLOWER] if node.version):
            pairs = [p for p in self._anchors.pairs.get(version, ()) if p.key in shards.wholes]
            # A weight that FSDP has gathered is whole, though its shard is a pair too.
            borders = [each for each in pairs if each.point.at_border]
            for pair in (borders or pairs)[:1]:
                whole, held = shards.wholes[pair.key], version.held
                if pair.ref(FOLLOWER).geometry != whole.geometry or pair.key in shards.terms:
                    assert held is not None
                    row = arrays.widened(held.row()).copy()
                    if not arrays.repeats_elements(whole.view(row)):
                        yield version, pair, row

    def _changed(self, rows: dict[Version, Any]) -> Rounding | None:
        return (
            self._real.from_rows(rows) if rows and self._real.exact(FOLLOWER) is not None else None
        )

    def _with_own_part_alone(self) -> Rounding | None:
        """It is repeated in place of the other ranks'."""
        rows = {}
        for version, source, row in self._sources():
            whole = self._shards.wholes[source.key].view(row)
            window = self._shards.fits[source.key].window
            # FSDP gathers its shards before they are used.
            if source.point.at_border or self._shards.layout.averaged == 1:
                if any(each.start == each.stop for each in window):
                    return None
                lines = (
                    each.start + (np.arange(n) - each.start) % (each.stop - each.start)
                    for each, n in zip(window, whole.shape, strict=True)
                )
                whole[...], rows[version] = whole[np.ix_(*lines)], row
        return self._changed(rows)

    def _with_own_gradients(self) -> Rounding | None:
        """The other ranks' are 0."""
        rows, terms = {}, self._shards.terms
        for version, source, row in self._sources():
            if source.entry.phase == Phase.BACKWARD:
                own = terms[source.key].value() if source.key in terms else source.value(LEADER)
                self._shards.wholes[source.key].view(row)[...] = 0
                part = source.ref(FOLLOWER).view(row)
                part[...], rows[version] = own.reshape(part.shape), row
        return self._changed(rows)
