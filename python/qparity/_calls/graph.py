"""Both sides' calls as one graph, in which equal calls on equal values are one node.

At a pair, the reference goes on from the candidate's value. So what is left unshared is the few
stretches in which the programs differ, and a pair whose two values are one needs no arithmetic.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

from qparity._arrays import Array
from qparity._calls import arrays
from qparity._calls.pairs import Pair
from qparity._keys import LOSS
from qparity._native import Phase
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import OPTIMIZER, Call, Origin, Ref, Run, Version
from qparity._types import Device, DType, wide_type

_serial = itertools.count()


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """A call. Without one it is the real content of `version`, or with an operand that operand, or
    with a `patch` the reference's version with the candidate's part of the pair written over it."""

    role: int
    call: Call | None = None
    operands: dict[Version, Value] = dataclasses.field(default_factory=dict)
    version: Version | None = None
    patch: Pair | None = None
    shared: bool = False
    # Operands come before their users.
    order: int = dataclasses.field(default_factory=lambda: next(_serial))


Value = tuple[Node, int]


def ancestors(values: Iterable[Value], stop: Callable[[Node], bool]) -> list[Node]:
    """In order, and without the nodes at which the walk stops."""
    found: set[Node] = set()
    waiting = [node for node, _ in values]
    while waiting:
        if (node := waiting.pop()) not in found and not stop(node):
            found.add(node)
            waiting += [each for each, _ in node.operands.values()]
    return sorted(found, key=lambda node: node.order)


def stretch(value: Value) -> list[Node]:
    """What leads to a value, back to where the sides are known to be equal."""
    return ancestors([value], lambda node: node.shared)


def calls_in(nodes: Iterable[Node]) -> list[Call]:
    return [node.call for node in nodes if node.call is not None]


def _only_copies(call: Call) -> bool:
    return call.name == "aten.clone" or call.dialect.is_move(call)


def maker_of(ref: Ref | None) -> Call | None:
    """The call that computed it, and not one that only moved it."""
    call = None if ref is None else ref.version.call
    while call is not None and _only_copies(call) and call.reads[0].call is not None:
        call = call.reads[0].call
    return call


def real_stretch(role: int, ref: Ref, anchors: dict[Version, float]) -> Value:
    """One side's own calls, from the nearest versions whose real content is known. `anchors` says
    from when on: a call that read a version before it was adopted got another content."""

    def is_known(version: Version, reader: Call) -> bool:
        return version.call is None or anchors.get(version, math.inf) < reader.time

    leaves: dict[Version, Value] = {}
    made: dict[Version, Value] = {}
    calls: dict[int, Call] = {}
    waiting = [ref.version.call]
    while waiting:
        if (call := waiting.pop()) is not None and call.time not in calls:
            calls[call.time] = call
            waiting += [each.call for each in call.reads if not is_known(each, call)]
    for _, call in sorted(calls.items()):
        for version in call.reads:
            if is_known(version, call) and version not in leaves:
                leaves[version] = Node(role, version=version), 0
        operands = {each: (leaves if is_known(each, call) else made)[each] for each in call.reads}
        node = Node(role, call, operands)
        made |= {version: (node, index) for index, version in enumerate(call.outputs)}
    return made.get(ref.version) or (Node(role, version=ref.version), 0)


class Graph:
    def __init__(self, runs: list[Run], pairs: list[Pair]) -> None:
        # What each side made of each pair's tensor.
        self.roots: dict[Pair, list[Value]] = {}
        self._nodes: dict[Any, Node] = {}
        self._leaves: dict[Any, list[tuple[Node, Callable[[], Array]]]] = {}
        # A version's value from each moment on: as it was made, and then as a pair has left it.
        self._values: dict[Version, list[tuple[float, Value]]] = {}
        # The same for a weight, of which a rank's passes may have used a copy in another type.
        self._copies: dict[Version, list[tuple[float, Value]]] = {}
        self._pairs: dict[Version, list[Pair]] = {}
        self._borders: dict[Pair, Value] = {}
        self._signatures: dict[Node, int] = {}
        self._limits: dict[Node, frozenset[float]] = {}
        # What other ranks made cannot be replayed, so each stretch starts from the real values.
        self._from_real = runs[LEADER].is_part
        fitting = [pair for pair in pairs if pair.fits]
        for pair in fitting:
            self.roots[pair] = []
            for role in (FOLLOWER, LEADER):
                self._pairs.setdefault(pair.ref(role).version, []).append(pair)
        _mark_quantizing_casts(runs)
        for role in (LEADER, FOLLOWER):
            for call in runs[role].calls:
                if call.outputs:
                    self._add(role, call)
            for pair in fitting:
                self._read(role, pair.ref(role).version)

    def is_identical(self, pair: Pair) -> bool:
        own, theirs = self.roots[pair]
        return own == theirs and _same_place(pair)

    def signature(self, pair: Pair) -> int:
        """The same for a pair to which the same calls lead in another step."""
        known = self._signatures
        for node in ancestors(self.roots[pair], lambda node: node.shared or node in known):
            operands = [known.get(each, 0) for each, _ in node.operands.values()]
            if node.call is not None:
                known[node] = hash((_key(node.call, lambda version: 0), *operands))
            else:
                # A tensor that only one side has may hold anything, but for random numbers.
                drawn = node.version and node.version.origin == Origin.DRAWN
                known[node] = hash((*operands,)) if operands or drawn else node.order
        return hash((pair.key, *(known.get(node, 0) for node, _ in self.roots[pair])))

    def limits(self, value: Value) -> frozenset[float]:
        """The numbers other than 0 that a stretch clamps to or compares with."""
        known = self._limits
        for node in ancestors([value], lambda node: node.shared or node in known):
            call = node.call
            own = call.numbers() if call and call.dialect.has_limits(call) else ()
            inherited = (known.get(each, ()) for each, _ in node.operands.values())
            known[node] = frozenset(filter(None, own)).union(*inherited)
        return known.get(value[0], frozenset())

    def before(self, role: int, version: Version) -> Value:
        """What the calls make of the version that this one stands for."""
        assert version.previous is not None
        self._read(role, version.previous)
        return self._values[version.previous][-1][1]

    def made(self, version: Version) -> Value | None:
        """Its value before any pair. None if nothing reads it."""
        return self._values[version][0][1] if version in self._values else None

    def unshared(self) -> list[Node]:
        roots = [value for values in self.roots.values() for value in values]
        return ancestors(roots, lambda node: node.shared)

    def _read(self, role: int, version: Version, reader: Call | None = None) -> Value:
        if version not in self._values:
            self._define(role, version, self._leaf(role, version))
        values, maker = self._values[version], version.call
        # A layer's backward pass has to fit its own forward pass, not the other side's.
        if reader is None or (
            maker is not None
            and (maker.place.phase, reader.place.phase) == (Phase.FORWARD, Phase.BACKWARD)
            and maker.place.layer == reader.place.layer
        ):
            return values[0][1]
        if version in self._copies and reader.place.layer not in (OPTIMIZER, LOSS):
            values = sorted(values + self._copies[version], key=lambda each: each[0])
        return next(value for time, value in reversed(values) if time < reader.time)

    def _add(self, role: int, call: Call) -> None:
        operands = {version: self._read(role, version, call) for version in call.reads}
        if call.dialect.is_move(call):
            self._define(role, call.outputs[0], operands[call.reads[0]])
            return
        key = _key(call, operands.get)
        if (node := self._nodes.get(key)) is None:
            node = self._nodes[key] = Node(role, call, operands)
        node.shared |= node.role != role
        for index, version in enumerate(call.outputs):
            self._define(role, version, (node, index))

    def _leaf(self, role: int, version: Version) -> Value:
        node = Node(role, version=version)
        pairs = self._pairs.get(version, ())
        if any(p.point.given and (self._from_real or p.ref(role).covers()) for p in pairs):
            return node, 0
        # A side cannot start afresh alone, from a rounded value that the other does not have.
        restarted = version.previous is not None and version.origin == Origin.GIVEN
        if restarted and not any(pair.point.given for pair in pairs):
            return self.before(role, version)
        assert version.held is not None
        held = version.held
        flat = held.flat if version.size else held.array_of(held.flat).reshape(-1)
        sample = arrays.widened(held.array_of(flat[:: len(flat) // 7 + 1]))
        alike = self._leaves.setdefault((sample.dtype, len(flat), sample.tobytes()), [])
        for other, content in alike:
            if _same_once_widened(content(), held.array_of(flat)):
                other.shared |= other.role != role
                return other, 0
        alike.append((node, lambda: held.array_of(flat)))
        return node, 0

    def _define(self, role: int, version: Version, made: Value) -> None:
        values = self._values[version] = [(-math.inf, made)]
        done: set[Any] = set()
        pairs = sorted(self._pairs.get(version, ()), key=lambda each: each.time(role))
        if self._from_real:
            # A parameter's gradient is dated back, and was taken after the borders that it crossed.
            pairs.sort(key=lambda each: each.is_a_parameters_gradient())
        for pair in pairs:
            ref, value = pair.ref(role), values[-1][1]
            again = (ref.geometry, ref.dtype) in done
            self.roots[pair].insert(0, value if again else made)
            if role == LEADER:
                if not done:
                    # Indices go on as they really were, since the shapes of later calls fit those.
                    real = self._from_real or not version.dtype.is_float
                    operands = {} if real else {version: made}
                    value = Node(role, operands=operands, version=version, shared=True), 0
                self._borders[pair] = value
            elif _same_place(pair) and (ref.covers() or self.is_identical(pair)):
                value = self._borders[pair]
            elif value != self._borders[pair]:
                operands = {pair.ref(LEADER).version: self._borders[pair]}
                if not ref.covers():
                    real = self._from_real and not done
                    operands[version] = (Node(role, version=version), 0) if real else value
                shared = ref.covers() or self._from_real
                value = Node(role, operands=operands, patch=pair, shared=shared), 0
            if self._from_real and role == FOLLOWER and pair.point.at_border and not version.call:
                self._copies.setdefault(version, []).append((pair.time(role), value))
                continue
            done.add((ref.geometry, ref.dtype))
            values.append((pair.time(role), value))


def _mark_quantizing_casts(runs: list[Run]) -> None:
    for run in (each for each in runs if each.calls):
        run.calls[0].dialect.mark_quantizing_casts(run.calls)
    # A decomposition casts up and down around each op. So where the other side works in a type,
    # only that side can say which casts to it are meant.
    for run, other in (runs, runs[::-1]):
        for call in run.calls if other.flat else ():
            call.faces_a_graph = True
        if run.flat and not other.flat and any(call.quantizes for call in run.calls):
            made = [(call, version) for call in other.calls for version in call.outputs]
            meant = {(v.dtype, v.size) for call, v in made if call.quantizes}
            working = {v.dtype for _, v in made} - {dtype for dtype, _ in meant}
            lines = {_line_of(call) for call, _ in made if call.quantizes}
            for call in (each for each in run.calls if each.quantizes):
                result = call.outputs[0]
                here = (result.dtype, result.size) in meant and _line_of(call) in (*lines, None)
                call.quantizes = here or (result.dtype not in working and not meant)


def _line_of(call: Call) -> Any:
    return call.place.line and (call.place.line.code.co_filename, call.place.line.number)


def _same_once_widened(a: Array, b: Array) -> bool:
    return arrays.same_bits(*((a, b) if a.dtype == b.dtype else map(arrays.widened, (a, b))))


def _same_place(pair: Pair) -> bool:
    own, theirs = pair.ref(FOLLOWER), pair.ref(LEADER)
    return (
        not pair.transposed
        and pair.factor == 1
        and (own.geometry, own.version.size) == (theirs.geometry, theirs.version.size)
        and _kind(own) == _kind(theirs)
    )


def _kind(ref: Ref) -> Any:
    """Types differ in rounding alone, unless their bits are looked at."""
    if ref.dtype != ref.version.dtype or ref.dtype.itemsize == 1:
        return ref.dtype, ref.version.dtype
    return wide_type(ref.dtype)


def _key(call: Call, value_of: Callable[[Version], Any]) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, Ref):
            return value_of(value.version), value.geometry, _kind(value)
        if isinstance(value, DType):
            return value if call.quantizes or value.itemsize == 1 else wide_type(value)
        if isinstance(value, Device):
            return None
        return value if value.__hash__ is not None else id(value)

    args, kwargs = call.mapped(plain)
    results = [(index, ref.geometry, ref.version.size, _kind(ref)) for index, ref in call.made]
    # An op that writes may give another result where two of its operands are one.
    versions = [each.version for each in call.leaves() if isinstance(each, Ref) and call.written]
    aliases = tuple(map(versions.index, versions)) if len(set(versions)) < len(versions) else ()
    return call.op, args, tuple(kwargs.items()), aliases, *results
