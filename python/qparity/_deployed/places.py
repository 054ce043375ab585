"""The deployed values that must have an equal on the trained side, and have none."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Set

from qparity._deployed.follower import Follower
from qparity._deployed.graph import Kind, Op, Trace, Value
from qparity._deployed.quantizers import keeps_its_inputs_grid, mapping_of
from qparity._deployed.weights import Match

# A comparison vouches for what leads up to it only if it would show this relative error.
_TIGHT = 1e-3
_BY_THEMSELVES = (Kind.OTHER, Kind.POINTWISE, Kind.AVERAGE)


@dataclasses.dataclass
class Place:
    # One of them should have an equal.
    values: list[Value]
    # Where the graph says which trained values that can be.
    among: list[Value] | None = None
    # Whether it counts only if a trained value is near.
    if_near: bool = False


def _normalizes(op: Op, equal: Set[Value]) -> bool:
    """Whether a factor could cancel in it, as in a tensor over its own largest value."""
    if any(each.constant or each.base in equal for each in op.inputs):
        return False
    return op.kind == Kind.DIV or (op.kind == Kind.MUL and len({x.size for x in op.inputs}) > 1)


def accounted_for(
    trace: Trace, equal: Set[Value], differing: Set[Value] = frozenset()
) -> set[Value]:
    """The equal values, and all that lead to one. A maximum or an index says little of a tensor."""
    found = set(equal)
    for op in reversed(trace.ops):
        for result in (each for each in op.outputs if each in found and each not in differing):
            whole = op.kind in (Kind.PRODUCT, Kind.AVERAGE)
            if (result.eps or result.grid) and not _normalizes(op, equal):
                found.update(each for each in op.inputs if whole or each.size <= 16 * result.size)
    return found - differing


def unexplained_quantizers(trace: Trace, explained: set[Value]) -> dict[Op, list[Value]]:
    """By the op that rounds, its results, if the trained side has none of them."""
    feeding = {op.inputs[0].grid.rounding for op in trace.ops if op.weight and op.inputs[0].grid}
    members: dict[Op, list[Value]] = {}
    for value in trace.results:
        if (
            (op := value.grid and value.grid.rounding)
            and (op.levels or op in feeding)
            and value.size
        ):
            members.setdefault(op, []).append(value)
    return {op: values for op, values in members.items() if explained.isdisjoint(values)}


def unpaired_quantizer(trace: Trace, explained: set[Value]) -> Op | None:
    """One that stays unexplained though it changes its input."""
    found = unexplained_quantizers(trace, explained).items()
    return next(
        (op for op, values in found if op.levels and not keeps_its_inputs_grid(values[0])), None
    )


def _with_what_follows(value: Value, readers: dict[Value, list[Op]]) -> list[Value]:
    """As far as a kernel may have fused it: up to the next product, or to a branch."""
    values = [value]
    while len(ops := readers.get(values[-1], [])) == 1 and not ops[0].product:
        if ops[0].outputs[0].size != value.size:
            break
        values.append(ops[0].outputs[0])
    return values


def _own_to_the_product(values: list[Value]) -> list[Value]:
    """Its first visible result, and the scalings and shifts of that."""
    kept: list[Value] = []
    for value in values:
        assert value.op is not None
        follows = mapping_of(value.op) or value.op.kind in (Kind.VIEW, Kind.COPY)
        if kept and not follows:
            break
        kept += [] if value.hidden else [value]
    return kept


def _reads(op: Op, choices: list[list[Value]]) -> bool:
    """Whether its data are, in their order, one of each."""
    data = [each.base for each in op.inputs if not each.constant]
    return len(data) == len(choices) and all(
        any(x is each.base for each in among) for x, among in zip(data, choices, strict=True)
    )


class Places:
    def __init__(self, own: Trace, theirs: Trace, follower: Follower) -> None:
        self._theirs, self._follower, self._explained = theirs, follower, follower.explained
        self._readers = own.readers, theirs.readers
        loose = (each for each in follower.pairs if each.error > _TIGHT)
        doubtful = {each.value for pair in loose for each in follower.partners[pair.own]}
        self._sound = accounted_for(theirs, self._explained - doubtful)

    def all(self) -> dict[Value, Place]:
        """By the first of its values. Where several begin there, the one that says most."""
        places = [
            Place(each) for each in unexplained_quantizers(self._theirs, self._explained).values()
        ]
        for place in places:
            rounding = place.values[0].grid and place.values[0].grid.rounding
            place.if_near = place.values[0] in self._sound and not (rounding and rounding.levels)
        listed = {each.base for place in places for each in place.values}
        inputs = (op.inputs[0].base for op in self._theirs.ops if op.weight)
        lone = (x for x in inputs if x not in self._sound and x not in self._explained)
        places += [Place([x]) for x in lone if x not in listed and not x.hidden]
        places += filter(None, map(self._of_a_product, self._follower.weights.matches))
        places += self._twins()
        for place in places:
            place.values = [each for each in place.values if each.eps and each.load and each.size]
        return {place.values[0]: place for place in reversed(places) if place.values}

    def lone_products(self) -> int:
        """How many have no equal."""
        products = (op.outputs[0] for op in self._theirs.ops if op.weight)
        rows = (
            _own_to_the_product(_with_what_follows(each, self._readers[1])) for each in products
        )
        return sum(self._explained.isdisjoint(each) for each in rows)

    def _of_a_product(self, match: Match) -> Place | None:
        """Whatever follows it may hide its error: a ReLU, a mask, an argmax, or a wider bound."""
        if not (match.own.in_product and (match.alike or match.placed)):
            return None
        own, theirs = map(
            _with_what_follows, (match.own.op.outputs[0], match.theirs.op.outputs[0]), self._readers
        )
        values = _own_to_the_product(theirs)
        if not self._explained.isdisjoint(values) or any(
            each.grid and each.grid.rounding for each in values
        ):
            return None
        among = [each for each in own if not each.hidden and each.eps]
        # A kernel may have taken in what the trained side does after a branch, or a transposition.
        fused = bool(values) and (
            values[0].op is not match.theirs.op or values[0].shape[-1] not in own[0].shape
        )
        return Place(values, among, if_near=fused and values[0] in self._sound)

    def _twins(self) -> Iterator[Place]:
        """Ops of one kind that read equal values, and whose results are not accounted for."""
        equals: dict[Value, list[Value]] = {}
        for own, readings in self._follower.partners.items():
            for each in readings:
                equals.setdefault(each.value, []).append(own)
        for op in self._theirs.ops:
            data, y = [each.base for each in op.inputs if not each.constant], op.outputs[0]
            # In a half type the bounds of a few ops in a row would hide a wrong one.
            half = y.eps > _TIGHT / 2
            if y in self._explained or (y in self._sound and not half):
                continue
            if y.hidden or not data or op.product:
                continue
            if not all(each in equals for each in data):
                continue
            readers = (each for x in equals[data[0]] for each in self._readers_through_views(x))
            among = [
                each.outputs[0]
                for each in readers
                if each.kind == op.kind and each.outputs[0].shape == y.shape
                if op.kind in _BY_THEMSELVES
                or (half and each.name == op.name and _reads(each, [equals[x] for x in data]))
            ]
            if among and self._follower.partners.keys().isdisjoint(among):
                yield Place(
                    [y], among, if_near=all(each.op and each.op.name != op.name for each in among)
                )

    def _readers_through_views(self, value: Value) -> Iterator[Op]:
        for op in self._readers[0].get(value, ()):
            if op.kind in (Kind.VIEW, Kind.COPY):
                yield from self._readers_through_views(op.outputs[0])
            else:
                yield op
