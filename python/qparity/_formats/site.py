"""One call of a coarse quantizer, as the calls that make it up, which can be made again."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from typing import Any

import numpy as np

from qparity._arrays import FLOAT32_EPSILON, Array
from qparity._evidence.values import made_again
from qparity._trace import Call, Origin, Ref, Run, Version, versions_behind
from qparity._types import epsilon_of

# A constant of up to this many numbers, such as a table of codes, is a part of the formula.
_SMALL = 512


@dataclasses.dataclass(eq=False)
class Site:
    """One call of a quantizer. Arrays are in float32, and in the shape of its input."""

    layer: str
    # Empty if the layer is a module that does nothing else.
    name: str
    x: Array
    y: Array
    input: Ref
    output: Ref
    # How to turn the output so that it lines up with the input.
    transposed: bool
    # Where a product takes the codes: the scalings before them, which `y` has undone.
    scalings: list[Call]
    # Those from the input to the output, and the rows of all else that they read.
    calls: list[Call]
    rows: dict[Version, Any]
    # Whether Python saw numbers on the way, so that other inputs might lead to other calls.
    leaks: bool
    # The flags that Python read of it, and the further calls that lead to those.
    flags: list[Version] = dataclasses.field(default_factory=list)
    tests: list[Call] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def epsilon(self) -> float:
        made = [self.input, self.output, *(each for call in self.calls for each in call.results())]
        # A scale's type is a convention, and no working type.
        large = (each.dtype for each in made if each.version.size >= self.x.size)
        return max([FLOAT32_EPSILON, *map(epsilon_of, large)])

    @property
    def draws(self) -> bool:
        """Whether each element may have a random number of its own."""
        others = [each for each in self.rows if each is not self.input.version]
        drawn = (each for each in versions_behind(others) if each.origin == Origin.DRAWN)
        return any(each.size >= self.x.size for each in drawn)

    @functools.cached_property
    def formula(self) -> int:
        """The same for sites that make the same calls."""
        calls = self.calls + self.tests
        versions = [*self.rows, *(each for call in calls for each in call.outputs)]
        numbers = {version: at for at, version in enumerate(versions)}

        def plain(leaf: Any) -> Any:
            if isinstance(leaf, Ref):
                return numbers.get(leaf.version), leaf.dtype.name, leaf.geometry
            return repr(leaf)

        return hash((self.x.shape, *((c.op, *map(plain, c.leaves())) for c in calls)))

    @functools.cached_property
    def constants(self) -> tuple[bytes, ...]:
        small = (
            r for v, r in self.rows.items() if v.size <= _SMALL and v is not self.input.version
        )
        return tuple(each.tobytes() for each in small if each is not None)

    def choice(self) -> Call | None:
        """The call that rounds, as far as that can be told."""
        choosing = [each for each in self.calls if chooses(each, self.x.size)]
        rounding = list(filter(rounds, choosing))
        return next(iter(rounding[-1:] or choosing[:1]), None)

    def answer(self, x: Array) -> Array | None:
        """What the same calls make of another input, from the same state. None if they fail, or if
        Python might have made others."""
        row = np.array(self.rows[self.input.version])
        self.input.view(row)[...] = x
        y, flags = self._outcome(self.rows | {self.input.version: row})
        return y if all(map(np.array_equal, flags, self._real_flags)) else None

    def with_scalings(
        self, given: Ref, calls: list[Call], rows: dict[Version, Any], scalings: list[Call]
    ) -> Site | None:
        """Begun at an earlier tensor, from which those lead to its input."""
        x = np.array(given.view(rows[given.version]), np.float32, order="C")
        site = dataclasses.replace(
            self, x=x, input=given, calls=calls, rows=rows, scalings=scalings
        )
        y = site._outcome(rows)[0] if np.isfinite(x).all() else None
        return None if y is None else dataclasses.replace(site, y=y)

    @functools.cached_property
    def _real_flags(self) -> list[Any]:
        return self._outcome(self.rows)[1] if self.flags else []

    def _outcome(self, rows: dict[Version, Any]) -> tuple[Array | None, list[Any]]:
        """With its flags."""
        calls = sorted(self.calls + self.tests, key=lambda each: each.time)
        factors = [factor_of(each) for each in self.scalings]
        wanted = [self.output.version, *(each.version for each in factors if each), *self.flags]
        row, *others = replayed(calls, rows, wanted)
        if any(each is None for each in (row, *others)):
            return None, []
        y = lined_up(self.output.view(row), self.x.shape, self.transposed)
        for call, factor in zip(self.scalings, factors, strict=True):
            assert factor is not None and (geometry := call.results()[0].geometry) is not None
            by, y = factor.view(others.pop(0)), y.reshape(geometry.shape)
            y = y * by if call.dialect.arithmetic(call) == "div" else y / by
        return np.array(y, np.float32, order="C").reshape(self.x.shape), others


def replayed(calls: list[Call], rows: dict[Version, Any], wanted: list[Version]) -> list[Any]:
    rows = dict(rows)
    uses = collections.Counter([*wanted, *(each for call in calls for each in set(call.reads))])
    for call in calls:
        made = made_again(call, {each: rows[each] for each in call.reads})
        rows.update(zip(call.outputs, made, strict=True))
        for each in set(call.reads):
            uses[each] -= 1
            if not uses[each]:
                del rows[each]
    return [rows[each] for each in wanted]


def lined_up(y: Array, shape: tuple[int, ...], transposed: bool) -> Array:
    turned = y.swapaxes(-1, -2) if transposed else y
    return np.array(turned, np.float32, order="C").reshape(shape)


def elements_of(ref: Ref) -> int:
    return math.prod(ref.geometry.shape) if ref.geometry else 0


def casts_to_float8(call: Call) -> bool:
    return any(each.dtype.name.startswith("float8") for each in call.outputs[:1])


def rounds(call: Call) -> bool:
    return call.dialect.rounds(call) or casts_to_float8(call)


def chooses(call: Call, size: int) -> bool:
    """Whether it may put that many elements on levels."""
    made = [each.dtype for each in call.outputs if 2 * each.size >= size]
    narrow = any(each.itemsize == 1 or not each.is_float for each in made)
    custom = not call.name.startswith(("aten.", "pd_op."))
    levels = call.quantizes or call.dialect.rounds(call) or "sign" in call.name
    return bool(made) and (narrow or custom or levels)


def factor_of(call: Call) -> Ref | None:
    """The smaller tensor that it multiplies or divides by."""
    if (arithmetic := call.dialect.arithmetic(call)) not in ("mul", "div"):
        return None
    operands = call.args[arithmetic == "div" : 2]
    size = call.outputs[0].size
    return next(
        (each for each in operands if isinstance(each, Ref) and elements_of(each) < size), None
    )


def is_open(run: Run) -> bool:
    """Whether its calls are the user's own, on whole tensors."""
    return run.has_calls and not (run.compiled or run.flat or run.is_part)
