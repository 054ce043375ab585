"""Follows a finding's worst element back to the call that is to blame."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qparity._arrays import Array
from qparity._calls import arrays, replay
from qparity._calls.difference import SIDES, Difference
from qparity._calls.graph import Node, Value
from qparity._evidence.parting import Parting, Rows
from qparity._evidence.stops import Stops
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import Call, Ref

_MOST_HOPS = 24
# The value of an operand, and whether the other side reads the same.
Operand = Callable[[Ref], tuple["Array | None", bool]]


@dataclasses.dataclass
class Trail:
    title: str
    lines: list[tuple[str, str]] = dataclasses.field(default_factory=list)


def blamed(found: Difference) -> tuple[int, Call | None]:
    """The side and the call that the verdict shows."""
    own, theirs = found.blame.calls
    if found.finding.side == SIDES[FOLLOWER] or theirs is None:
        return (FOLLOWER, own) if own else (LEADER, theirs)
    return LEADER, theirs


def trail_of(found: Difference, parting: Parting | None, stops: Stops) -> Trail:
    finding, (role, call) = found.finding, blamed(found)
    element = "" if finding.detail or finding.element == "[]" else finding.element
    trail = Trail(finding.tensor + element)
    if finding.detail:
        trail.lines.append(("found", finding.detail))
    elif found.wrong is not None:
        numbers = f"{SIDES[role]} {finding.values[0]:.8g}   float64 {finding.expected:.8g}"
        trail.lines.append(("values", numbers))
    else:
        sides = zip(SIDES, finding.values, strict=True)
        trail.lines.append(("values", "   ".join(f"{name} {x:.8g}" for name, x in sides)))
    if call is None or not call.name:
        trail.lines.append(("because", "no call is to blame"))
    elif found.wrong is not None:
        _within_a_call(trail, found, stops)
    elif parting is None or not _Walk(parting, stops, role, call, trail).follow(finding.index):
        trail.lines.append(("from", f"{stops.key_of(role, call)}   {_site(call)}".strip()))
        words = "that call is to blame"
        if finding.probe:
            words += "; the input is a probe's, and the step's own values do not show it"
        elif not finding.detail:
            words += "; the element was not followed to it"
        trail.lines.append(("because", words))
    return trail


def _site(call: Call) -> str:
    return f"{call.name}   {call.site().source}".strip()


def _within_a_call(trail: Trail, found: Difference, stops: Stops) -> None:
    (role, call), wrong = blamed(found), found.wrong
    assert call is not None and wrong is not None
    result = stops.result(role, wrong)
    shape = result.geometry.shape if result.geometry else ()
    place = (
        np.unravel_index(found.finding.index, shape)
        if found.finding.index < math.prod(shape)
        else None
    )
    if wrong.time != call.time:
        trail.lines.append(("stored", f"by its kernel as the result of {_site(wrong)}"))
        trail.lines.append(("from", f"{stops.key_of(role, call)}   {call.site().source}".strip()))
    trail.lines += _operands(call, lambda ref: (stops.sides[role].read(ref), False), shape, place)
    words = f"it starts here: from these operands, {SIDES[role]} does not get what float64 gives"
    trail.lines.append(("because", words))


def _operands(call: Call, operand: Operand, shape: Any, place: Any) -> list[tuple[str, str]]:
    lines = []
    named = call.dialect.named(call).items()
    for name, ref in sorted(named, key=lambda each: not isinstance(each[1], Ref)):
        value, shared = operand(ref) if isinstance(ref, Ref) else (None, False)
        if isinstance(ref, (int, float)) and not isinstance(ref, bool):
            lines.append(f"{name} = {ref:.9g}")
        elif value is not None:
            text = f"{name} {list(value.shape)}"
            if value.size == 1:
                text = f"{name} = {value.item():.8g}"
            elif value.shape == shape and place is not None:
                text = f"{name}{_element(place)} = {value[place].item():.8g}"
            words = ", equal on both sides" if ref.covers() else ", out of a tensor that both have"
            lines.append(text + words * shared)
    return [("reads" if not index else "", line) for index, line in enumerate(lines)]


def _element(place: Any) -> str:
    return str([int(each) for each in place]) if len(place) else ""


class _Walk:
    def __init__(self, parting: Parting, stops: Stops, role: int, call: Call, trail: Trail) -> None:
        self._parting, self._stops, self._role, self._lines = parting, stops, role, trail.lines
        self._rows = parting.rows
        nodes = parting.nodes[role]
        itself = (n for n in nodes if n.call and n.call.time == call.time)
        # A forward call may be blamed for its gradient.
        on_its_line = (
            n for n in nodes if n.call and n.call.site().source == call.site().source != ""
        )
        self._goal = next(itertools.chain(itself, on_its_line), None)
        # The calls through which its result reaches the pair.
        self._onward = {self._goal}
        for node in nodes:
            if any(operand in self._onward for operand, _ in node.operands.values()):
                self._onward.add(node)

    def follow(self, worst: int) -> bool:
        parting, value = self._parting, self._parting.roots[self._role]
        if value[0] not in self._onward:
            return False
        fixed = parting.fixed(self._role, parting.cut)
        places = _places(parting.pair.ref(self._role))
        own = parting.values(self._rows, self._rows)[FOLLOWER]
        if self._role == LEADER:
            places = arrays.fitted(places, own, parting.pair.transposed)
        index = int(places.flat[worst // (2 if own.dtype.kind == "c" else 1)])
        for hop in range(len(self._onward)):
            if value[0] is self._goal:
                break
            if hop < _MOST_HOPS:
                self._lines.append(("from", self._hop(value, index)))
                value, index = self._source(value, index, fixed)
            else:
                self._lines.append(("", "and further calls, through which it was not followed"))
                assert self._goal is not None
                value = self._goal, 0
                index = int(arrays.gap(self._rows[value].real, fixed[value].real).argmax())
        self._end(value, index)
        return True

    def _ref(self, value: Value) -> Ref:
        call = value[0].call
        assert call is not None
        return next(ref for ref in call.results() if ref.version is call.outputs[value[1]])

    def _place(self, value: Value, index: int) -> tuple[int, ...] | None:
        found = np.argwhere(_places(self._ref(value)) == index)
        return tuple(found[0]) if len(found) else None

    def _hop(self, value: Value, index: int) -> str:
        call, place, role = value[0].call, self._place(value, index), self._role
        assert call is not None
        numbers = {role: self._rows[value][index].item()}
        twin = self._stops.twin(role, call)
        for node in self._parting.nodes[1 - role] if twin and place is not None else ():
            if node.call is twin and value[1] < len(node.call.outputs):  # type: ignore[union-attr]
                own, theirs = self._ref(value), self._ref((node, value[1]))
                if own.geometry and theirs.geometry and own.geometry.shape == theirs.geometry.shape:
                    numbers[1 - role] = theirs.view(self._rows[node, value[1]])[place].item()
        sides = "   ".join(f"{SIDES[side]} {numbers[side]:.8g}" for side in sorted(numbers))
        name = self._stops.key_of(role, call) + _element(place or ())
        site = call.site().source if call.name in name else _site(call)
        return f"{name}   {sides}   {site}".strip()

    def _end(self, value: Value, index: int) -> None:
        node = value[0]
        assert node.call is not None
        own = set(self._parting.nodes[self._role])

        def operand(ref: Ref) -> tuple[Array | None, bool]:
            if (source := node.operands.get(ref.version)) is None:
                return None, False
            alone = source[0] in own or not (source[0].shared or source[0].call)
            return ref.view(self._rows[source]), not alone

        self._lines.append(("from", self._hop(value, index)))
        shape = self._ref(value).view(self._rows[value]).shape
        self._lines += _operands(node.call, operand, shape, self._place(value, index))
        words = f"it starts here: {SIDES[1 - self._role]} does not make this call on these operands"
        if any(each in own for each, _ in node.operands.values()):
            words = f"{SIDES[1 - self._role]} makes no such call, nor some of those before it"
        self._lines.append(("because", words))

    def _source(self, value: Value, index: int, fixed: Rows) -> tuple[Value, int]:
        """The operand's element that moves this one most."""
        node = value[0]
        sources = [each for each in node.operands.values() if each[0] in self._onward]
        for others in (fixed, {each: _moved(self._rows[each]) for each in sources}):
            found = [
                (*_deciding(node, value[1], index, each, self._rows, others[each]), each)
                for each in sources
            ]
            effect, at, source = max(found, key=lambda each: each[0])
            if effect > 0:
                return source, at
        return sources[0], min(index, len(self._rows[sources[0]]) - 1)


def _places(ref: Ref) -> Array:
    """Where each of its elements lies in its row."""
    return dataclasses.replace(ref, reinterpret=None).view(np.arange(ref.version.size))


def _moved(row: Array) -> Array:
    return row + np.abs(row) + 1 if arrays.is_float(row) else (row == 0).astype(row.dtype)


def _deciding(
    node: Node, output: int, index: int, source: Value, rows: Rows, other: Array
) -> tuple[float, int]:
    """The call gets half of the elements from `other`, and half of those, and so on. So this needs
    no rule for any op. Gives how far the one that is left moves the result, and which it is."""
    own = rows[source]

    def result_with(swapped: Array) -> complex:
        row = own.copy()
        row[swapped] = other[swapped]
        operands = {v: row if each == source else rows[each] for v, each in node.operands.items()}
        made = replay.in_float64(node, operands)[output]
        return math.nan if made is None else complex(made[index])

    def distance(a: complex, b: complex) -> float:
        return 0.0 if a == b or (a != a and b != b) else np.nan_to_num(abs(a - b), nan=math.inf)

    left = np.flatnonzero(own != other)
    without, done = complex(rows[node, output][index]), left[:0]
    if not left.size or not distance(without, with_all := result_with(left)):
        return 0.0, 0
    if index < len(own) and not distance(result_with(np.array([index])), with_all):
        return distance(without, with_all), index
    while len(left) > 1:
        first, second = np.array_split(left, 2)
        between = result_with(np.concatenate([done, first]))
        if distance(without, between) >= distance(between, with_all):
            left, with_all = first, between
        else:
            left, done, without = second, np.concatenate([done, first]), between
    return distance(without, with_all), int(left[0])
