"""Constants of which a batch reads only a part, as of a table of positions."""

from __future__ import annotations

import collections
import dataclasses
import re
import zlib

import numpy as np

from qparity._arrays import FLOAT32_EPSILON
from qparity._deployed.graph import Kind, Op, Trace, Value, ancestors
from qparity._deployed.pool import finite, sample, usual_size

_PICKING = re.compile("slice|split|gather|index|embedding", re.IGNORECASE)


@dataclasses.dataclass
class _Slice:
    part: Value
    whole: Value
    layer: str


@dataclasses.dataclass
class Rests:
    """The trained side's layers, by what is known of the parts that were not read."""

    differing: list[str] = dataclasses.field(default_factory=list)
    unpaired: list[str] = dataclasses.field(default_factory=list)


def compare_rests(own: Trace, theirs: Trace) -> Rests:
    """Two constants belong together if they have one shape, and equal parts were read."""
    rests, mine, others = Rests(), _slices(own), _slices(theirs)
    # Several parts may make the whole, as of a joined weight for queries, keys and values.
    read = collections.Counter[Value]()
    # Many layers may look up the same rows.
    distinct = {(x.whole, zlib.crc32(x.part.array.tobytes())): x for x in mine}
    for each in distinct.values():
        read[each.whole] += each.part.size
    for each in (each for each in mine if read[each.whole] < each.whole.size):
        alike = (x for x in others if x.whole.shape == each.whole.shape)
        twins = [x.whole for x in alike if _are_equal(x.part, each.part)]
        if twins and not any(_are_equal(twin, each.whole) for twin in twins):
            rests.differing.append(each.layer)
        # An exporter folds masks and indices as a matter of course.
        elif not twins and each.whole.eps:
            rests.unpaired.append(each.layer)
    return rests


def _slices(trace: Trace) -> list[_Slice]:
    found: dict[Value, _Slice] = {}
    for op in trace.ops:
        constants = [each for each in op.inputs if each.constant]
        makers = ancestors(constants, lambda _: False)
        for part in (*constants, *(x for maker in makers for x in maker.inputs)):
            whole = part.part_of
            if part.op is not None and _picks(part.op):
                whole = part.op.inputs[0]
            if whole and whole.load and part.load and 0 < part.size < whole.size:
                found.setdefault(part, _Slice(part, whole, op.layer))
    return list(found.values())


def _picks(op: Op) -> bool:
    """As opposed to a maximum, which reads it all."""
    return op.kind == Kind.VIEW or (op.kind == Kind.MOVE and bool(_PICKING.search(op.name)))


def _are_equal(a: Value, b: Value) -> bool:
    """But for one rounding to a half type, or a few in float32."""
    if a.size != b.size:
        return False
    own, theirs = a.array.ravel(), b.array.ravel()
    if not (a.eps and b.eps):
        return bool(np.array_equal(own, theirs))
    bound = max(a.eps, b.eps, 16 * FLOAT32_EPSILON) * usual_size(
        finite(sample(own, own.shape, 256))
    )
    return bool(np.allclose(own, theirs, max(a.eps, b.eps), bound, equal_nan=True))
