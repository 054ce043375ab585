"""A compiled graph draws other numbers than eager code, so the reference takes on the graph's."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from qparity._aten import tensors
from qparity._aten.ops import facts_of
from qparity._native import Phase
from qparity._trace import Call, Origin, Ref, Run, Version

_UNIFORM = ("aten.rand", "aten.rand_like", "aten.uniform_", "aten.uniform")
_NORMAL = ("aten.randn", "aten.randn_like", "aten.normal_", "aten.normal_functional")
_INTEGERS = ("aten.randint", "aten.randint_like", "aten.random_")
_MASK = ("aten.bernoulli_", "aten.bernoulli")


def _bernoulli(p: Any, **_: Any) -> Any:
    return (torch.rand(p.shape, dtype=torch.float32, device=p.device) < p).to(p.dtype)


def _exponential(x: Any, *args: Any, **kwargs: Any) -> Any:
    return x.copy_(torch._refs.exponential(x, *args, **kwargs))


_OF_UNIFORM: dict[str, Callable[..., Any]] = {
    "aten.bernoulli": _bernoulli,
    "aten.exponential_": _exponential,
}


class Draws:
    """They are paired by their order, among those of one kind and shape. One that a backward pass
    makes is never taken, and so shows as a difference."""

    def __init__(self, leader: Run | None) -> None:
        # Each with the first call that reads it.
        self._waiting: dict[Version, tuple[Ref, Call]] = {}
        # A checkpoint draws the same numbers again.
        self._given: dict[Any, Any] = {}
        # How the numbers that have been taken begin.
        self._beginnings: set[bytes] = set()
        # The names of the candidate's ops, those that draw among them.
        self._theirs: set[str] = set()
        for call in leader.calls if leader else ():
            drawn = [each for each in call.reads if each.origin == Origin.DRAWN and each.draw]
            self._theirs.update([call.name, *(each.draw[0] for each in drawn)])
            for ref in call.leaves() if drawn and call.place.phase != Phase.BACKWARD else ():
                if isinstance(ref, Ref) and ref.version in drawn:
                    self._waiting.setdefault(ref.version, (ref, call))

    def taken(self, own: Ref, theirs: Ref | None) -> None:
        if theirs is not None and theirs.version in self._waiting:
            del self._waiting[theirs.version]
            own.version.draw = theirs.version.draw = ()

    def from_uniform(self, op: Any, tensor: Any) -> Callable[..., Any] | None:
        """For an op that the candidate's graph has made of uniform numbers: a formula in those."""
        name = facts_of(op).name
        if name not in _OF_UNIFORM or op._overloadname != "default":
            return None
        if not self._theirs.isdisjoint((name, name.removesuffix("_"))):
            return None
        waiting = (each for each in self._waiting if each.draw and each.draw[0] in _UNIFORM)
        if tensor.numel() not in {each.size for each in waiting}:
            return None
        return _OF_UNIFORM[name]

    def in_place_of(self, own: Ref, identity: Any) -> Any:
        """None if the candidate has no such numbers."""
        if identity in self._given:
            own.version.draw, value = self._given[identity]
            return value
        assert own.geometry is not None
        for ref, reader in list(self._waiting.values()):
            assert ref.geometry is not None and ref.version.held is not None
            if [n for n in ref.geometry.shape if n != 1] != [
                n for n in own.geometry.shape if n != 1
            ]:
                continue
            theirs = tensors.view(ref.version.held.flat, ref).reshape(own.geometry.shape)
            if (
                value := _converted(own.version.draw, ref.version.draw, theirs, reader)
            ) is not None:
                del self._waiting[ref.version]
                if self._repeats(ref.version):
                    ref.version.draw = ()
                    return None
                # Numbers in other units were rounded once more, and keep their slack in a replay.
                if value is theirs or value.dtype == torch.bool:
                    own.version.draw = ref.version.draw = ()
                self._given[identity] = own.version.draw, value
                return value
        return None

    def _repeats(self, version: Version) -> bool:
        """Two draws from one seed are not the two independent ones that the reference makes."""
        assert version.held is not None
        count = 8 if version.dtype.itemsize < 4 else 2
        if version.draw[0] not in _UNIFORM + _NORMAL or version.size < count:
            return False
        beginning = tensors.to_array(version.held.flat[:count]).tobytes()
        repeats = beginning in self._beginnings
        self._beginnings.add(beginning)
        return repeats


def _converted(own: tuple[Any, ...], other: tuple[Any, ...], theirs: Any, reader: Call) -> Any:
    if own[0] in _MASK:
        kept = own[1] if len(own) > 1 else 0.5
        if other[0] in _UNIFORM:
            below = reader.name in ("aten.lt", "aten.le")
            mask = theirs.double() < kept if below else theirs.double() > 1 - kept
        elif other[0] in _MASK and math.isclose(other[1] if len(other) > 1 else 0.5, kept):
            mask = theirs != 0
        else:
            return None
        # A half type's uniform numbers are coarse.
        slack = 6 * math.sqrt(mask.numel() * kept * (1 - kept)) + 1 + mask.numel() / 256
        return mask if abs(int(mask.sum()) - kept * mask.numel()) <= slack else None
    for kinds in (_UNIFORM, _NORMAL, _INTEGERS):
        if own[0] in kinds and other[0] in kinds:
            if not own[0].endswith("_") or kinds is _INTEGERS or own[1:] in ((), (0, 1), other[1:]):
                return theirs
            start, end = (*own[1:], 1.0)[:2]
            return start + theirs.double() * (end - start if kinds is _UNIFORM else end)
    return None
