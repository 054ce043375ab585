"""A step's points as arrays: for the dumps, the referee, the probes and the hypotheses."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import numpy as np

from qparity._arrays import FLOAT32_EPSILON, Array
from qparity._calls import arrays
from qparity._calls.pairs import Pair
from qparity._frameworks.side import Side
from qparity._keys import ROOT, replayed_key
from qparity._module_trace import Trace
from qparity._names import Names
from qparity._native import Entry, Phase
from qparity._pairing import FOLLOWER, LEADER
from qparity._quantizers.audit import SideRun
from qparity._row import ABSENT, Row
from qparity._trace import Point, Run
from qparity._types import DType, epsilon_of


class _Arrays(MutableMapping[str, Array]):
    """Each is made when it is asked for. Most never are."""

    def __init__(self) -> None:
        self.makers: dict[str, Callable[[], Array]] = {}

    def __getitem__(self, key: str) -> Array:
        return self.makers[key]()

    def __setitem__(self, key: str, array: Array) -> None:
        self.makers[key] = lambda: array

    def __delitem__(self, key: str) -> None:
        del self.makers[key]

    def __contains__(self, key: object) -> bool:
        return key in self.makers

    def __iter__(self) -> Iterator[str]:
        return iter(self.makers)

    def __len__(self) -> int:
        return len(self.makers)


def _own(point: Point, transposed: bool) -> Array:
    value = point.value()
    return arrays.plain(value.T if transposed and value.ndim == 2 else value)


def _adopted(point: Point) -> Array:
    assert point.ref is not None and point.ref.version.held is not None
    return arrays.plain(point.ref.version.held.read(point.ref))


def trace_of(role: int, run: Run, names: Names, turned: set[str]) -> tuple[Trace, _Arrays]:
    """With the state at the start. `turned` has the keys whose tensors are to be transposed."""
    values, adopted, start = _Arrays(), _Arrays(), _Arrays()
    trace = Trace(values, adopted, calls=run.counts, transposed_calls=run.transposed_calls)
    trace.arguments, trace.stock_calls = run.arguments, run.stock_calls
    trace.unframed, trace.stand_ins = set(run.recomputed), run.stand_ins
    for key, point in names.by_key(role, run).items():
        if point.ref is None or (point.given and point.phase != Phase.START):
            continue
        array = functools.partial(_own, point, key in turned)
        if point.phase == Phase.START:
            start.makers[key.removesuffix("@before")] = array
            continue
        key = key.removesuffix("@after")
        values.makers[key] = array
        if point.phase != Phase.END:
            trace.entries[key] = names.entry(key, point)
        if point.at_border and point.own is not None:
            adopted.makers[key] = functools.partial(_adopted, point)
        if epsilon_of(point.ref.dtype) > FLOAT32_EPSILON:
            trace.coarse.add(key)
        if point.required and point.at_border and point.owner == ROOT:
            trace.outputs.append(key)
    return trace, start


def side_runs(sides: list[Side], runs: list[Run], names: Names, pairs: list[Pair]) -> list[SideRun]:
    turned = {each.key for each in pairs if each.transposed}
    turned |= {key + "@after" for key in turned}
    found = []
    for role in (FOLLOWER, LEADER):
        trace, start = trace_of(role, runs[role], names, turned if role == LEADER else set())
        found.append(SideRun(sides[role], role, names.pairing, start, trace))
    return found


def row_of(pair: Pair, bound: Any = None) -> Row:
    if pair.fits:
        values = [pair.value(FOLLOWER)] * 2 if pair.same else list(pair.values())
        types = list[DType | None](pair.dtypes())
    else:
        values = [each.value() if each and each.ref else ABSENT for each in pair.points]
        types = [each.dtype() if each and each.ref else None for each in pair.points]
    own, theirs = (each if each is ABSENT else arrays.plain(each) for each in values)
    row = Row(pair.entry, (own, own if pair.same else theirs))
    row.narrow_types = tuple(
        each.name if each and each.is_floating_point and each.itemsize < 4 else None
        for each in types
    )
    if bound is not None:
        row.bound = arrays.plain(np.asarray(bound))
    return row


def replayed(pair: Pair, own: Any, theirs: Any, bound: Any) -> Row:
    """What the float64 replay made of a pair, under a key beside its own."""
    entry = Entry(replayed_key(pair.entry.key), pair.entry.layer, pair.entry.phase)
    return Row(entry, (arrays.plain(own), arrays.plain(theirs)), arrays.plain(np.asarray(bound)))


def inputs_of(layer: str, trace: Trace) -> list[Row]:
    """What the layer was handed, under its own name, for whoever looks at the dump."""
    return [
        Row(Entry(key, layer, entry.phase), (used, used))
        for key, entry in trace.entries.items()
        if key.rpartition("/")[0] == layer and entry.key != key
        if (used := trace.used(key)) is not None
    ]


def glimpse(pair: Pair) -> Row:
    """Enough of a tensor to tell whether it holds any number."""
    if math.prod(pair.point.shape()) > 2:
        first = arrays.plain(_first_element(pair.point)).reshape(-1)[:1]
        if np.isfinite(first).all():
            return Row(pair.entry, (np.repeat(first, 2),) * 2)
    return Row(pair.entry, (arrays.plain(pair.point.value()),) * 2)


def _first_element(point: Point) -> Array:
    """Without the rest, which may have to be converted or to come from a device."""
    assert point.ref is not None and point.ref.geometry is not None
    geometry = point.ref.geometry._replace(shape=(), stride=())
    own = None if point.own is None else point.own[(slice(1),) * point.own.ndim]
    ref = dataclasses.replace(point.ref, geometry=geometry)
    return dataclasses.replace(point, ref=ref, own=own).value()
