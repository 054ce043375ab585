"""A follower's tensors beside the leader's, as the judge takes them."""

from __future__ import annotations

import math
import re

import numpy as np

from qparity._arrays import Array, same, shaped_like
from qparity._calls.pairs import Pair
from qparity._keys import ROOT, layer_of, name_of
from qparity._native import Entry, Phase
from qparity._recording.leader import LeaderStep
from qparity._recording.taps import Taken, is_border
from qparity._trace import Geometry, Held, Origin, Point, Ref, Version
from qparity._types import dtype_named


def entry_for(key: str) -> Entry:
    """As a comparison of dumps has it."""
    name, _, moment = key.partition("@")
    phase = Phase.BACKWARD if re.search(r"\.grad(#\d+)?$", name) else Phase.FORWARD
    moments = {"before": Phase.START, "after": Phase.END}
    return Entry(key, layer_of(name), moments.get(moment, phase))


def lone_keys(taken: list[Taken], theirs: LeaderStep) -> tuple[set[str], set[str]]:
    """Of the tensors that only one side has: those that are a difference, and those that are not.
    Modules may hand each other other things, and one that only hands a tensor on has no gradient of
    its own. One that cuts them off shows in a parameter's, or in that of the model's input."""
    lone = {each.entry.key for each in taken} ^ theirs.values.keys()
    gradients = {key for key in lone if entry_for(key).phase == Phase.BACKWARD}
    required = {
        key
        for key in lone
        if not is_border(key)
        or key.startswith(f"{ROOT}/{'input' if key in gradients else 'output'}")
    }
    if required & gradients:
        required |= gradients
    return required, lone - required


def _leaf(array: Array, type_name: str | None) -> Ref:
    """float8 rounds on purpose, and is held in float32."""
    dtype = dtype_named(type_name if type_name in ("bfloat16", "float16") else array.dtype.name)
    shape = array.shape
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    held = Held(np.ascontiguousarray(array).reshape(-1))
    version = Version(dtype, array.size, None, Origin.OUTSIDE, held)
    return Ref(version, dtype, Geometry(shape, strides, 0))


def _point(entry: Entry, ref: Ref, time: float) -> Point:
    return Point(entry.layer, name_of(entry.key), True, entry.phase, ref, time)


def _as_numbers(array: Array, like: Ref | None) -> Array:
    paired = like is not None and like.dtype.is_complex and array.shape[-1:] == (2,)
    return array[..., 0] + 1j * array[..., 1] if paired else array


def pair_of(taken: Taken, theirs: LeaderStep, point: tuple[Ref, float] | None) -> Pair:
    """`point` is the leader's tensor among its calls."""
    entry, other = taken.entry, None
    own = _point(entry, taken.ref or _leaf(taken.value, taken.narrow_type), taken.time)
    # The tensor itself may hold the leader's value by now.
    own.own = _as_numbers(taken.value, taken.ref)
    if (value := theirs.values.get(entry.key)) is not None:
        value = shaped_like(value, taken.value)
        leaf = _as_numbers(value, taken.ref), theirs.types[entry.key]
        other = _point(entry, *(point or (_leaf(*leaf), -math.inf)))
        other.same = same(value, taken.value)
    return Pair(entry.key, entry, (other, own))


def starting_alike(entry: Entry, theirs: Ref, own: Ref) -> Pair:
    """Of state, which the follower has taken from the leader."""
    points = [_point(entry, ref, -math.inf) for ref in (theirs, own)]
    for point in points:
        point.given = point.same = True
    return Pair(entry.key, entry, (points[0], points[1]))


def missing(key: str, theirs: LeaderStep) -> Pair:
    entry = entry_for(key)
    point = _point(entry, _leaf(theirs.values[key], theirs.types[key]), -math.inf)
    return Pair(key, entry, (point, None))
