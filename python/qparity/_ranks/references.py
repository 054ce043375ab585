"""The ranks' references stand for one process only if they compute the same, and on their own."""

from __future__ import annotations

import math
import zlib
from typing import Any

import torch

from qparity import _native
from qparity._aten import tensors
from qparity._calls import arrays
from qparity._keys import LOSS
from qparity._names import Names
from qparity._pairing import FOLLOWER
from qparity._ranks.meetings import Meetings
from qparity._trace import ELSEWHERE, ITEM, RANDOM, Call, Point, Run, Version
from qparity._types import epsilon_of

_EXTREMES = ("max", "min", "amax", "amin", "aminmax", "mean", "maximum", "minimum")
_JOINS = ("cat", "stack", "clone", "copy", "_to_copy")


def _is_common(point: Point) -> bool:
    """The others are a rank's own, or are taken from it."""
    own = point.owner in (RANDOM, ELSEWHERE) or point.name.startswith(ITEM)
    return point.ref is not None and not own and not point.name.endswith("@given")


def apart(meetings: Meetings, run: Run, names: Names) -> dict[str, _native.Finding]:
    """By key, where this rank's reference differs from rank 0's. What depends on the rank in both
    models, such as a learning rate or a calibration, shows nowhere else."""
    points = {key: p for key, p in names.by_key(FOLLOWER, run).items() if _is_common(p)}
    with tensors.unseen():
        own = {key: _digest(tensors.real_value(each)) for key, each in points.items()}
    first, *others = meetings.finish("the references", own)
    found = {}
    for key in (k for k, d in first.items() if any(each.get(k, d) != d for each in others)):
        value = points[key].value() if key in points else None
        theirs = meetings.finish(key, None if meetings.rank else value)[0]
        if value is not None and (finding := _mismatch(theirs, value, points[key])) is not None:
            found[key] = finding
    return found


def _digest(tensor: Any) -> int:
    flat = tensor.resolve_conj().resolve_neg().reshape(-1).contiguous()
    # A single element may have any stride.
    flat = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
    return zlib.crc32(tensors.to_array(flat).data, zlib.crc32(repr(tensor.shape).encode()))


def _mismatch(first: Any, own: Any, point: Point) -> _native.Finding | None:
    """A kernel need not be deterministic. In a half type that moves a few elements by one step."""
    if first.shape != own.shape:
        return _native.Finding(f"rank 0 {list(first.shape)}   this rank {list(own.shape)}")
    with arrays.quietly():
        epsilon = epsilon_of(point.dtype())
        size = arrays.size_of(first) if epsilon else 0
        finding = arrays.mismatch(first, own, arrays.last_digits(min(epsilon, 2.0**-23)) * size)
        if finding is not None and 64 * finding.differing < first.size:
            finding = arrays.mismatch(first, own, arrays.last_digits(epsilon) * size)
    if finding is None:
        return None
    a, b = finding.values
    return _native.Finding(f"rank 0 {a:.9g}   this rank {b:.9g}")


def why_not_alone(run: Run) -> str:
    """Each rank's reference has seen all examples, so a sum over the ranks counts them again. Their
    largest value or their mean does no harm."""
    needed = {each.ref.version for each in run.points if each.ref and each.owner != ELSEWHERE}
    # What a step returns may have been summed up for a log.
    logged = {each.ref.version for each in run.points if each.ref and each.owner == LOSS}
    needed -= logged
    readers: dict[Version, list[Call]] = {}
    for call in reversed(run.calls):
        if not needed.isdisjoint(call.outputs):
            needed.update(call.reads)
            for version in call.reads:
                readers.setdefault(version, []).append(call)
    for version in needed:
        if version.joint is not None and not _is_harmless(version, readers):
            return (
                f"the reference {version.joint.kind}s over the ranks in {version.joint.layer}, and "
                "so is not what one process computes; give it code without that collective, as by "
                "a pair of losses or steps"
            )
    return ""


def _is_harmless(version: Version, readers: dict[Version, list[Call]]) -> bool:
    joint = version.joint
    assert joint is not None

    def undoes(call: Call) -> bool:
        name = call.dialect.short_name(call).removesuffix("_")
        if name in _JOINS:
            later = [each for made in call.outputs for each in readers.get(made, ())]
            return bool(later) and all(map(undoes, later))
        if joint.kind == "gather":
            return name in _EXTREMES
        return math.isclose(call.dialect.factor(call) or 0, 1 / joint.ranks)

    if joint.kind not in ("sum", "gather") or joint.ranks == 1:
        return True
    return version in readers and all(map(undoes, readers[version]))
