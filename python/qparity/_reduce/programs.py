"""Drafts from recorded calls: two sides that make different ones, or one that is wrong."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from qparity._arrays import Array, same
from qparity._calls.graph import Node, Value
from qparity._calls.masks import drop_rate
from qparity._calls.stepper import Stepper
from qparity._evidence.parting import End, Parting
from qparity._pairing import FOLLOWER, LEADER
from qparity._reduce.cones import Cones
from qparity._reduce.script import Body, Draft, Input, Spelling, Unwritable, comment, number, plain
from qparity._trace import Call, Leak, Origin, Ref, Version, is_short
from qparity._types import dtype_named

_MOST_PERMUTED = 5


def _view_of(spelling: Spelling, name: str, own: Array, wanted: Array) -> str | None:
    """An expression that makes `wanted` of `own`, which hold the same numbers."""

    def is_wanted(a: Array) -> bool:
        return bool(a.shape == wanted.shape and np.allclose(a, wanted, 1e-6, 0, True))

    shape = plain(wanted.shape, repr)
    if is_wanted(own):
        return name
    if own.size == wanted.size and is_wanted(own.reshape(wanted.shape)):
        return f"{name}.reshape({shape})"
    alike = sorted(own.shape) == sorted(wanted.shape) and own.ndim <= _MOST_PERMUTED
    for axes in itertools.permutations(range(own.ndim)) if alike else ():
        if is_wanted(own.transpose(axes)):
            return spelling.permuted(name, list(axes))
    fits = own.ndim <= wanted.ndim and all(
        a in (1, b) for a, b in zip(own.shape[::-1], wanted.shape[::-1], strict=False)
    )
    return (
        f"{name}.expand({shape})"
        if fits and is_wanted(np.broadcast_to(own, wanted.shape))
        else None
    )


class _Inputs:
    """Those of both sides. Equal values are one input."""

    def __init__(self, spelling: Spelling) -> None:
        self._spelling = spelling
        self.all: list[Input] = []
        self.readers: dict[Input, set[int]] = {}

    def name(self, role: int, ref: Ref, real: Array, shared: bool) -> str:
        spelling, version = self._spelling, ref.version
        if not shared and (rate := drop_rate(version.draw)) is not None:
            # The masks come from the same numbers, so they are equal if the rates are.
            numbers = np.random.RandomState(0).rand(*real.shape)
            given = Input(
                np.asarray(numbers),
                dtype_named("float32"),
                version.device,
                made=spelling.module + ".rand({shape})",
            )
            return spelling.cast(
                f"({self._add(given, {FOLLOWER, LEADER})} >= {rate:.6g})", ref.dtype.name
            )
        first = float(str(np.float32(real.flat[0].real))) if real.size else 0.0
        if not (shared or version.observed) and version.origin == Origin.GIVEN:
            if real.dtype.kind == "f" and is_short(first) and (real == real.flat[0]).all():
                constant = f"{spelling.module}.full({plain(real.shape, repr)}, {number(first)})"
                return spelling.cast(constant, ref.dtype.name, version.device)
        for at, each in enumerate(self.all):
            kinds = each.real.dtype.kind + real.dtype.kind
            if (kinds[0] == kinds[1] or (kinds == "fi" and real.size > 1)) and not each.made:
                if text := _view_of(spelling, f"x{at}", each.real, real):
                    self.readers[each].update((FOLLOWER, LEADER) if shared else (role,))
                    return text if each.dtype is ref.dtype else spelling.cast(text, ref.dtype.name)
        return self._add(
            Input(np.array(real), ref.dtype, version.device),
            {FOLLOWER, LEADER} if shared else {role},
        )

    def _add(self, given: Input, readers: set[int]) -> str:
        alike = (e for e in self.all if given.made and e.made and e.real.shape == given.real.shape)
        if (known := next(alike, given)) is given:
            self.all.append(given)
            self.readers[given] = readers
        return f"x{self.all.index(known)}"


class _Writer:
    def __init__(self, spelling: Spelling, given: Callable[[Ref], str]) -> None:
        self._spelling, self._given = spelling, given
        self.statements: list[str] = []
        self._made: dict[Any, tuple[str, Ref]] = {}
        self._count = itertools.count()

    def operand(self, identity: Any, ref: Ref) -> str:
        if ref.geometry is None or ref.reinterpret:
            raise Unwritable("a sparse tensor, or a view in another type")
        if identity not in self._made:
            return self._given(ref)
        name, own = self._made[identity]
        places = np.arange(ref.version.size, dtype=np.float64)
        if text := _view_of(self._spelling, name, own.view(places), ref.view(places)):
            return text if own.dtype is ref.dtype else self._spelling.cast(text, ref.dtype.name)
        raise Unwritable("a slice of a result")

    def add(
        self, call: Call, read: Callable[[Version], Any], made: Callable[[Version], Any]
    ) -> None:
        """`read` and `made` give what tells the value of an operand and of a result."""
        spelling, copies = self._spelling, {}
        for before, after in spelling.changed(call):
            copies[id(before)] = name = f"y{next(self._count)}"
            self.statements.append(f"{name} = {self.operand(read(before.version), before)}.clone()")
            self._made[made(after.version)] = name, after

        def other(value: Any) -> str:
            if isinstance(value, Ref):
                return copies.get(id(value)) or self.operand(read(value.version), value)
            return spelling.literal(value)

        text, several = spelling.call(call, lambda value: plain(value, other))
        results = [(at, ref) for at, ref in call.made if at >= 0]
        name = f"y{next(self._count)}"
        source = call.site().source
        self.statements.append(
            f"{name} = " * bool(results) + text + f"  # {comment(source)}" * bool(source)
        )
        for at, ref in results:
            self._made[made(ref.version)] = name + f"[{at}]" * several, ref


def two_programs(
    parting: Parting, ends: tuple[End, End], stepper: Stepper, leaks: list[list[Leak]]
) -> Draft:
    """`leaks` are each side's."""
    cones = Cones(parting, ends)
    draft, tangled = _two_programs(cones, ends, stepper, [])
    if tangled:
        draft, _ = _two_programs(cones, ends, stepper, tangled)
    calls = ((node.call, leaks[role]) for role in (FOLLOWER, LEADER) for node in cones.nodes(role))
    draft.holds_data = any(call and data_in(call, own) for call, own in calls)
    return draft


def data_in(call: Call, leaks: list[Leak]) -> list[float]:
    """Those of its numbers that may have come out of a tensor."""
    typed = {0.0, 1.0, *map(float, re.findall(r"\b\d+\.?\d*(?:e-?\d+)?", call.code()))}
    numbers = [float(each) for each in call.numbers() if abs(each) not in typed]
    near = any(each.may_reach(call.place.layer, call.time) for each in leaks)
    return [each for each in numbers if leaks and (near or not is_short(each))]


def _two_programs(
    cones: Cones, ends: tuple[End, End], stepper: Stepper, whole: list[Array]
) -> tuple[Draft, list[Array]]:
    """The `whole` rows are inputs as they are. Also gives the rows that should be: those of which
    the sides read different views, as two inputs would get unrelated values."""
    spelling = stepper.spelling
    inputs, bodies = _Inputs(spelling), []
    views: list[tuple[Array, tuple[set[str], set[str]]]] = []
    for role, end in enumerate(ends):
        values: dict[Version, Value] = {end.ref.version: end.value}

        def given(ref: Ref, role: int = role, values: dict[Version, Value] = values) -> str:
            # An operand that is only overwritten has no value.
            value = values.get(ref.version)
            if value is None:
                return inputs.name(role, ref, ref.view(np.zeros(ref.version.size)), True)
            row = cones.row(value)
            if any(same(row, each) for each in whole):
                return spelling.strided(inputs.name(role, ref, row, True), ref)
            name = inputs.name(role, ref, ref.view(row), _both_have(value[0]))
            if (names := next((own for each, own in views if same(row, each)), None)) is None:
                views.append((row, names := (set(), set())))
            names[role].update(re.findall(r"\bx\d+", name))
            return name

        writer = _Writer(spelling, given)
        for node in cones.nodes(role):
            assert node.call is not None
            if node.call.dialect is not stepper.dialect:
                raise Unwritable("ops of two frameworks")
            values |= node.operands
            outputs = {version: (node, at) for at, version in enumerate(node.call.outputs)}
            writer.add(node.call, node.operands.get, outputs.get)
        bodies.append(Body(writer.statements, [writer.operand(end.value, end.ref)]))
    for each, readers in inputs.readers.items():
        each.fixed = len(readers) == 1
    remark = "The sides make different calls. Fix one below as you would fix the model."
    draft = Draft(spelling, inputs.all, bodies[FOLLOWER], bodies[LEADER], [remark])
    return draft, [row for row, (own, theirs) in views if own != theirs and len(own | theirs) > 1]


def _both_have(node: Node) -> bool:
    """A call that is not among the parting's has an equal on the other side."""
    return node.shared or node.call is not None or node.patch is not None


def against_float64(call: Call, spelling: Spelling, real: Callable[[Ref], Array | None]) -> Draft:
    inputs, bodies = _Inputs(spelling), []
    for wide in (True, False):

        def given(ref: Ref, wide: bool = wide) -> str:
            if (value := real(ref)) is None:
                raise Unwritable("an operand that is not stored")
            name = inputs.name(FOLLOWER, ref, value, True)
            return spelling.cast(name, "float64") if wide and ref.dtype.is_floating_point else name

        writer = _Writer(spelling, given)
        writer.add(call, lambda version: version, lambda version: version)
        results = [writer.operand(ref.version, ref) for ref in call.results()]
        bodies.append(Body(writer.statements, results))
    remark = "The reference is the same op in float64."
    return Draft(spelling, inputs.all, bodies[FOLLOWER], bodies[LEADER], [remark], exact=False)
