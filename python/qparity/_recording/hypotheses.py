"""Which of the follower's calls makes a difference, where the dump has values and no calls.

One thing in the stretch is changed, and it is replayed. A cause is named if that gives the leader's
numbers.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from qparity._calls import arrays, replay
from qparity._calls.difference import SIDES, Blame
from qparity._calls.graph import Node
from qparity._native import Phase
from qparity._recording.bounds import DUMP, LIVE, Stretch
from qparity._trace import Call, Ref, Version

_MOST_CALLS = 64
_MOST_CONSTANTS = 8
# Some constant fits any single number.
_FEWEST_VALUES = 4

Changes = Mapping[Call, Call]


def blame(stretch: Stretch, bound: Any) -> Blame:
    calls = stretch.calls[LIVE]
    own = [each for each in calls if each.place.phase == calls[-1].place.phase]
    if 0 < len(calls) <= _MOST_CALLS and stretch.exact(LIVE) is not None:
        # Almost any change may fix a difference that is barely beyond its bound.
        if arrays.mismatch(stretch.exact(LIVE), stretch.pair.values()[DUMP], 4 * bound):
            if (found := next(_Trials(stretch, bound).causes(), None)) is not None:
                return found
    # The copies that the taps make have no line.
    placed = [each for each in own if each.place.line and not each.dialect.is_move(each)]
    return Blame.of(LIVE, next(reversed(placed or own), None))


def _found(call: Call, cause: str, explanation: str) -> Blame:
    return dataclasses.replace(Blame.of(LIVE, call), cause=cause, explanation=explanation)


class _Trials:
    def __init__(self, stretch: Stretch, bound: Any) -> None:
        self._stretch, self._bound = stretch, bound
        self._own, self._other = SIDES[LIVE], SIDES[DUMP]
        self._calls = stretch.calls[LIVE]
        self._theirs = stretch.pair.values()[DUMP]

    def causes(self) -> Iterator[Blame]:
        if len(np.unique(self._theirs.flat[:4096])) >= _FEWEST_VALUES:
            yield from self._roundings()
            yield from self._extra_calls()
            yield from self._constants()
            yield from self._scaled_gradient()

    def _value(self, changes: Changes) -> Any:
        def compute(node: Node, operands: dict[Version, Any]) -> list[Any]:
            call = node.call and changes.get(node.call, node.call)
            return replay.in_float64(dataclasses.replace(node, call=call), operands)

        ((flat,),) = replay.replay([[self._stretch.roots[LIVE]]], compute)
        return None if flat is None else self._stretch.pair.ref(LIVE).view(flat)

    def _fits(self, value: Any) -> bool:
        return value is not None and arrays.mismatch(value, self._theirs, self._bound) is None

    def _mends(self, changes: Changes) -> bool:
        return self._fits(self._value(changes))

    def _roundings(self) -> Iterator[Blame]:
        for call in self._calls:
            own = call.dialect.rounding_mode(call)
            for mode in ("round", "floor", "ceil", "trunc") if own else ():
                if mode != own and self._mends({call: call.dialect.with_rounding(call, mode)}):
                    text = f"{self._own} takes {own} where {self._other} takes {mode}"
                    yield _found(call, "rounding-mode", text)

    def _extra_calls(self) -> Iterator[Blame]:
        for call in self._calls:
            dialect, backward = call.dialect, call.place.phase == Phase.BACKWARD
            first = call.args[0] if call.args and isinstance(call.args[0], Ref) else None
            factor = dialect.factor(call)
            if backward and (gradient := dialect.masked_gradient(call)) is not None:
                first, cause, does = gradient, "gradient-clipped", "stops the gradient out of range"
            elif backward and dialect.clamps(call):
                cause, does = "gradient-clipped", "clamps the gradient"
            elif factor is not None:
                causes = {Phase.BACKWARD: "gradient-scaled", Phase.OPTIMIZER: "optimizer-setting"}
                cause = causes.get(call.place.phase, "operand-scaled")
                does = f"multiplies by {factor:.9g}"
            else:
                continue
            if first is not None and self._mends({call: dialect.passing(call, first)}):
                yield _found(call, cause, f"{self._own} {does}, and {self._other} does not")

    def _constants(self) -> Iterator[Blame]:
        users = {
            number: call
            for call in self._calls
            for number in call.numbers()
            if isinstance(number, float) and number and math.isfinite(number)
        }
        found = []
        for old, call in list(users.items())[-_MOST_CONSTANTS:]:
            if (new := self._fitted(old)) is not None:
                argument = call.dialect.argument_name(call, old)
                text = f"{self._own} has {argument + ' ' if argument else ''}{old:.9g}, and gives "
                text += f"{self._other}'s numbers with {new:.9g}"
                optimizing = call.place.phase == Phase.OPTIMIZER
                cause = "optimizer-setting" if optimizing else "attribute-changed"
                found.append(_found(call, cause, text))
        # Of two that would both do, either may be the wrong one.
        if len(found) == 1:
            yield found[0]

    def _replacing(self, old: float, new: float) -> Changes:
        def change(value: Any) -> Any:
            return new if isinstance(value, float) and value == old else value

        changes = {}
        for call in (each for each in self._calls if old in each.numbers()):
            args, kwargs = call.mapped(change)
            changes[call] = dataclasses.replace(call, args=args, kwargs=kwargs)
        return changes

    def _fitted(self, old: float) -> float | None:
        """By least squares, and then with as few digits as will do."""
        number, step = old, abs(old) * 2.0**-6
        for _ in range(6):
            here, there = (self._value(self._replacing(old, number + d)) for d in (0, step))
            if here is None or there is None:
                return None
            slope = (arrays.numbers(there) - arrays.numbers(here)) / step
            factor = _factor(slope, arrays.numbers(self._theirs) - arrays.numbers(here))
            if not math.isfinite(factor):
                return None
            number += factor
            step = abs(number or old) * 2.0**-16
        near = _shortened(number) if self._mends(self._replacing(old, number)) else []
        return next((each for each in near if self._mends(self._replacing(old, each))), None)

    def _scaled_gradient(self) -> Iterator[Blame]:
        pair = self._stretch.pair
        if pair.entry.phase != Phase.BACKWARD:
            return
        own = pair.value(LIVE)
        factor = _factor(arrays.numbers(self._theirs), arrays.numbers(own))
        for each in _shortened(factor) if math.isfinite(factor) and factor else ():
            if self._fits(own / each):
                text = f"{self._own}'s gradient is {each:.9g} times {self._other}'s"
                yield _found(self._calls[-1], "gradient-scaled", text)


def _factor(of: Any, target: Any) -> float:
    """The multiple of one array that is nearest to the other."""
    return float(np.float64((of * target).sum()) / np.square(of).sum())


def _shortened(number: float) -> list[float]:
    return [float(f"{number:.{digits}g}") for digits in range(1, 10)]
