"""The scales that no buffer holds, for their histories."""

from __future__ import annotations

import collections

import numpy as np

from qparity._arrays import Array
from qparity._evidence.quantizers import Quantizer, quantizers_in
from qparity._evidence.values import Values
from qparity._keys import COMPUTED, layer_of, numbered
from qparity._names import Names
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import Run


def computed_scales(runs: list[Run], names: Names, buffered: set[str]) -> list[dict[str, Array]]:
    """For each side, by key. The `buffered` layers have theirs in the dumps already."""
    scales: list[dict[str, Array]] = [{}, {}]
    guide: dict[str, Quantizer] | None = None
    for role in sorted((FOLLOWER, LEADER), key=lambda each: runs[each].compiled):
        run = runs[role]
        # Its calls would have to be made again, for nothing.
        if guide is not None and not run.has_calls and buffered >= set(map(layer_of, guide)):
            continue
        calls = run.forward_calls()
        found = by_key(quantizers_in(calls), role, names, guide if run.compiled else None)
        guide = found
        wanted = {key: each for key, each in found.items() if layer_of(key) not in buffered}
        refs = [ref for each in wanted.values() for ref in each.scale_refs()]
        rows = Values(run, calls).rows([each.version for each in refs]) if refs else iter(())
        for key, quantizer in wanted.items():
            own = zip(quantizer.scale_refs(), rows, strict=False)
            read = {ref: ref.view(np.array(row)) for ref, row in own if row is not None}
            if (scale := quantizer.scale(read.get)) is not None:
                scales[role][key + COMPUTED] = scale
    return scales


def by_key(
    found: list[Quantizer], role: int, names: Names, guide: dict[str, Quantizer] | None
) -> dict[str, Quantizer]:
    """A graph may not say in which layers its quantizers lie. They then go by the other side's."""
    counts: collections.Counter[str] = collections.Counter()
    keyed = {}
    for each in found:
        counts[layer := names.layer(role, each.rounding.place.layer)] += 1
        keyed[numbered(f"{layer}/scale", counts[layer])] = each
    if guide is None or keyed.keys() <= guide.keys():
        return keyed
    own, theirs = (sorted(each.items(), key=_size) for each in (keyed, guide))
    if list(map(_size, own)) != list(map(_size, theirs)):
        return keyed
    return {key: quantizer for (key, _), (_, quantizer) in zip(theirs, own, strict=True)}


def _size(item: tuple[str, Quantizer]) -> int:
    return item[1].rounding.outputs[0].size
