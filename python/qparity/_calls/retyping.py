"""The user may mean the sides to work in different types. A compiler must keep each side's."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator

from qparity import _native
from qparity._calls.difference import SIDES, Blame, Difference
from qparity._calls.graph import maker_of
from qparity._calls.pairs import Pair
from qparity._names import Names
from qparity._native import Entry, Phase
from qparity._trace import Call, Run
from qparity._types import DType

# Other ops are fused, and then work in float32 whatever their operands are.
_PRODUCTS = {f"aten.{each}" for each in ("mm", "addmm", "bmm", "baddbmm", "convolution")}


@dataclasses.dataclass
class Types:
    """Of one side in one step."""

    # By a pair's key.
    results: dict[str, DType]
    products: list[Call]

    @staticmethod
    def of(role: int, run: Run, pairs: list[Pair]) -> Types:
        made = (p for p in pairs if p.fits and not (p.point.given or p.replayed))
        products = [c for c in run.calls if c.name in _PRODUCTS and c.place.phase == Phase.FORWARD]
        return Types({pair.key: pair.ref(role).dtype for pair in made}, products)

    def _counts(self, half: bool) -> collections.Counter[int]:
        return collections.Counter(_size(c) for c in self.products if _is_half(c) == half)

    def changes(self, meant: Types) -> set[str | int]:
        """The keys of results in another type, and the sizes of products that went to a half."""
        more, fewer = self._counts(True) - meant._counts(True), meant._counts(False)
        sizes = more.keys() & (fewer - self._counts(False)).keys()
        return {*sizes, *(k for k, t in self.results.items() if meant.results.get(k, t) != t)}


def _size(call: Call) -> int:
    return call.outputs[0].size


def _is_half(call: Call) -> bool:
    return call.outputs[0].dtype.is_floating_point and call.outputs[0].dtype.itemsize == 2


def differences(
    role: int, own: Types, meant: Types, pairs: list[Pair], names: Names
) -> Iterator[Difference]:
    """`meant` are the same side's types without the compiler."""
    changes = own.changes(meant)

    def finding(dtype: DType, plain: DType) -> _native.Finding:
        found = _native.Finding(f"{SIDES[role]} gives {dtype.name}")
        found.side, found.side_reason = SIDES[role], f"without the compiler it gives {plain.name}"
        found.explanation = "the compiler has changed the type"
        return found

    for plain in (c for c in meant.products if _size(c) in changes and not _is_half(c)):
        halves = [c for c in own.products if _size(c) == _size(plain) and _is_half(c)]
        call = max(halves, key=lambda each: each.place.layer == plain.place.layer)
        found = finding(call.outputs[0].dtype, plain.outputs[0].dtype)
        found.cause, layer = "low-precision", names.layer(role, plain.place.layer)
        entry = Entry(f"{layer}/{call.dialect.short_name(call)}", layer, Phase.FORWARD)
        shown = dataclasses.replace(call, place=plain.place)
        yield Difference(entry, found, Blame.of(role, shown))
        changes.remove(_size(plain))
    for pair in (each for each in pairs if each.key in changes):
        found = finding(own.results[pair.key], meant.results[pair.key])
        yield Difference(pair.entry, found, Blame.of(role, maker_of(pair.ref(role))))
