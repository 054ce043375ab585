"""Which call makes two stretches differ, and what it does instead.

One thing in one side's calls is changed, and the stretch is replayed. A call is blamed, and a cause
named, if that gives the other side's numbers.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

from qparity._calls import arrays, replay
from qparity._calls.difference import SIDES, Blame
from qparity._calls.graph import Graph, Node, calls_in
from qparity._calls.masks import drop_rate
from qparity._calls.meaning import Gap
from qparity._calls.pairs import Pair
from qparity._calls.stretches import Stretches
from qparity._native import Phase
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import Call, Ref, Version

_MOST_TRIALS = 12


@dataclasses.dataclass
class _Trial:
    role: int
    changes: dict[Node, Call]
    blame: Blame


def _signature(call: Call) -> Any:
    """A program spells out the zeros that a call in Python leaves to their defaults."""
    return call.name.removesuffix("_"), tuple(filter(None, call.numbers()))


def _with_numbers(call: Call, numbers: Iterator[float]) -> Call:
    args, kwargs = call.mapped(lambda x: next(numbers) if isinstance(x, (int, float)) else x)
    return dataclasses.replace(call, args=args, kwargs=kwargs)


def _cause_of_constant(call: Call) -> str:
    return "optimizer-setting" if call.place.phase == Phase.OPTIMIZER else "attribute-changed"


class Blamer:
    def __init__(self, graph: Graph, pair: Pair, gap: Gap) -> None:
        self._pair, self._gap = pair, gap
        stretches = Stretches(graph, pair)
        self._roots, self._nodes, self._known = stretches.roots, stretches.nodes, stretches.known
        self._lone = [stretches.without_equal(role) for role in (FOLLOWER, LEADER)]
        self._suspects = [self._unlike(role) for role in (FOLLOWER, LEADER)]

    def blame(self) -> Blame:
        kinds = (
            self._all_constants(),
            self._one_constant(),
            self._constants_of_one_call(),
            self._roundings(),
            self._gradient_masks(),
            self._extra_calls(),
            self._rounder_constants(),
        )
        for trials in kinds:
            for trial in itertools.islice(trials, _MOST_TRIALS):
                if self._mends(trial):
                    return trial.blame
        return self._other_rate() or Blame([self._first(role) for role in (FOLLOWER, LEADER)])

    def _other_rate(self) -> Blame | None:
        """Masks that were drawn at other rates cannot be made alike, but say what they are."""
        found = [
            next(
                (
                    (rate, node.call)
                    for node in nodes
                    for leaf, _ in node.operands.values()
                    if not leaf.shared and leaf.version and (rate := drop_rate(leaf.version.draw))
                ),
                None,
            )
            for nodes in self._nodes
        ]
        own, theirs = found
        if own is None or theirs is None or math.isclose(own[0], theirs[0], rel_tol=1e-6):
            return None
        text = (
            f"{SIDES[LEADER]} drops with p {theirs[0]:.6g} where {SIDES[FOLLOWER]} has {own[0]:.6g}"
        )
        return Blame([own[1], theirs[1]], "attribute-changed", text)

    def _first(self, role: int) -> Call | None:
        # Against nothing at all, every call is a suspect.
        if not calls_in(self._nodes[1 - role]):
            return self._roots[role][0].call if self._nodes[role] else None
        calls = calls_in(self._suspects[role] or self._lone[role])
        # An optimizer begins by filling its slots.
        working = (each for each in calls if each.reads or each.place.phase != Phase.OPTIMIZER)
        return next(working, next(iter(calls), None))

    def _unlike(self, role: int) -> list[Node]:
        """Those of them that the other side makes less often, or with other constants."""
        counts: dict[Any, int] = {}
        for side, sign in ((role, 1), (1 - role, -1)):
            for call in calls_in(self._nodes[side]):
                counts[_signature(call)] = counts.get(_signature(call), 0) + sign
        return [
            node for node in self._lone[role] if node.call and counts[_signature(node.call)] > 0
        ]

    def _mends(self, trial: _Trial) -> bool:
        def compute(node: Node, operands: dict[Version, Any]) -> list[Any]:
            call = trial.changes.get(node, node.call)
            return replay.in_float64(dataclasses.replace(node, call=call), operands)

        ((flat,),) = replay.replay([[self._roots[trial.role]]], compute, self._known)
        if flat is None:
            return False
        value = self._pair.ref(trial.role).view(flat)
        other = self._gap.values[1 - trial.role]
        if trial.role == LEADER:
            value = self._pair.fit(value, other)
        return arrays.mismatch(value, other, self._gap.bound) is None

    # What to try

    def _all_constants(self) -> Iterator[_Trial]:
        """The same ops on both sides, some of them with other constants."""
        own, theirs = ([node for node in nodes if node.call] for nodes in self._nodes)
        changes: dict[Node, Call] = {}
        differing = []
        for a, b in zip(own, theirs, strict=True) if len(own) == len(theirs) else ():
            assert a.call is not None and b.call is not None
            numbers = a.call.numbers(), b.call.numbers()
            if a.call.op != b.call.op or len(numbers[0]) != len(numbers[1]):
                return
            if numbers[0] != numbers[1]:
                changes[b] = _with_numbers(b.call, iter(numbers[0]))
                differing += [
                    (a.call, b.call, x, y) for x, y in zip(*numbers, strict=True) if x != y
                ]
        if differing:
            blame = self._other_constant(*differing[0])
            blame.constants = [(x, y) for _, _, x, y in differing]
            yield _Trial(LEADER, changes, blame)

    def _one_constant(self) -> Iterator[_Trial]:
        numbers = [
            {number: call for call in calls_in(nodes)[::-1] for number in call.numbers()}
            for nodes in self._nodes
        ]
        swaps = [
            (x, y)
            for x, y in itertools.product(*numbers)
            if x * y > 0 and x != y and isinstance(x + y, float) and math.isfinite(x * y)
            if x not in numbers[LEADER] or y not in numbers[FOLLOWER]
            # A call that only makes a constant does not say what that is for.
            if numbers[LEADER][y].reads or not numbers[FOLLOWER][x].reads
            # A factor of 1 is as good as no call.
            if x != 1 or (call := numbers[LEADER][y]).dialect.factor(call) != y
        ]
        for x, y in sorted(swaps, key=lambda swap: abs(math.log(swap[0] / swap[1]))):
            blame = self._other_constant(numbers[FOLLOWER][x], numbers[LEADER][y], x, y)
            yield _Trial(LEADER, self._replacing(LEADER, y, x), blame)

    def _constants_of_one_call(self) -> Iterator[_Trial]:
        """Such as both ends of a clamp, in stretches that are written in other ways."""
        for a, b in itertools.product(*self._suspects):
            assert a.call is not None and b.call is not None
            numbers = a.call.numbers(), b.call.numbers()
            if a.call.op == b.call.op and len(numbers[0]) == len(numbers[1]):
                differing = [(x, y) for x, y in zip(*numbers, strict=True) if x != y]
                if len(differing) > 1:
                    blame = self._other_constant(a.call, b.call, *differing[0])
                    yield _Trial(LEADER, {b: _with_numbers(b.call, iter(numbers[0]))}, blame)

    def _rounder_constants(self) -> Iterator[_Trial]:
        """Where the other side has another formula, and so no constant to compare with."""
        for role in (LEADER, FOLLOWER):
            calls = calls_in(self._lone[role])
            for y, call in {n: each for each in calls[::-1] for n in each.numbers()}.items():
                rounder = {float(f"{y:.{digits}g}") for digits in (1, 2, 3)} - {y}
                for x in sorted(each for each in rounder if math.isclose(each, y, rel_tol=0.1)):
                    text = f"the sides agree if {SIDES[role]} has {x:g} in place of {y:.9g}"
                    blame = Blame.of(role, call)
                    blame.cause, blame.explanation = _cause_of_constant(call), text
                    yield _Trial(role, self._replacing(role, y, x), blame)

    def _replacing(self, role: int, old: float, new: float) -> dict[Node, Call]:
        return {
            node: _with_numbers(node.call, (new if n == old else n for n in node.call.numbers()))
            for node in self._nodes[role]
            if node.call is not None and old in node.call.numbers()
        }

    def _other_constant(self, own: Call, theirs: Call, x: float, y: float) -> Blame:
        argument = theirs.dialect.argument_name(theirs, y)
        text = f"{SIDES[LEADER]} has {argument + ' ' if argument else ''}{y:.9g} where "
        text += f"{SIDES[FOLLOWER]} has {x:.9g}"
        cause = _cause_of_constant(theirs)
        dialect = theirs.dialect
        if dialect.sets_levels(argument) or (dialect.clamps(theirs) and self._rounds(LEADER)):
            cause = "level-range"
        return Blame([own, theirs], cause, text, [(x, y)])

    def _rounds(self, role: int) -> bool:
        nodes = self._nodes[role]
        makers = [each for node in nodes for each, _ in node.operands.values()]
        return any(call.dialect.rounds(call) for call in calls_in(nodes + makers))

    def _roundings(self) -> Iterator[_Trial]:
        def roundings(role: int) -> list[Node]:
            nodes = self._suspects[role]
            return [n for n in nodes if n.call is not None and n.call.dialect.rounding_mode(n.call)]

        for a, b in itertools.product(roundings(FOLLOWER), roundings(LEADER)):
            assert a.call is not None and b.call is not None
            own, theirs = (each.dialect.rounding_mode(each) for each in (a.call, b.call))
            text = f"{SIDES[LEADER]} takes {theirs} where {SIDES[FOLLOWER]} takes {own}"
            changed = b.call.dialect.with_rounding(b.call, own)
            yield _Trial(LEADER, {b: changed}, Blame([a.call, b.call], "rounding-mode", text))

    def _gradient_masks(self) -> Iterator[_Trial]:
        """One side lets the gradient through where the other keeps it within a range."""
        for role, cause in ((LEADER, "gradient-clipped"), (FOLLOWER, "gradient-not-clipped")):
            changes: dict[Node, Call] = {
                node: node.call.dialect.passing(node.call, gradient)
                for node in self._lone[role]
                if node.call is not None and node.call.place.phase == Phase.BACKWARD
                if (gradient := node.call.dialect.masked_gradient(node.call))
            }
            if changes:
                text = (
                    f"{SIDES[role]} stops the gradient outside a range; {SIDES[1 - role]} does not"
                )
                blame = Blame.of(role, next(iter(changes)).call)
                blame.cause, blame.explanation = cause, text
                yield _Trial(role, changes, blame)

    def _extra_calls(self) -> Iterator[_Trial]:
        # In turns, so that a long list of one side's does not use up the trials.
        for nodes in itertools.zip_longest(*map(self._removable, (LEADER, FOLLOWER))):
            for node in filter(None, nodes):
                assert node.call is not None
                calls = [self._first(role) for role in (FOLLOWER, LEADER)]
                calls[node.role] = node.call
                calls[1 - node.role] = (
                    self._suspects[1 - node.role] and calls[1 - node.role] or None
                )
                blame = Blame(calls, *self._extra(node.role, node.call), extra=node.role)
                passing = node.call.dialect.passing(node.call, node.call.args[0])
                yield _Trial(node.role, {node: passing}, blame)

    def _removable(self, role: int) -> list[Node]:
        theirs = {number for call in calls_in(self._nodes[1 - role]) for number in call.numbers()}
        found = []
        for node in self._suspects[role]:
            call = node.call
            assert call is not None
            results = call.results()
            first = call.args[0] if call.args else None
            if (
                isinstance(first, Ref)
                and len(results) == 1
                and first.geometry
                and results[0].geometry
            ):
                if first.geometry.shape == results[0].geometry.shape:
                    found.append((theirs.issuperset(call.numbers()), node.order, node))
        return [node for _, _, node in sorted(found)]

    def _extra(self, role: int, call: Call) -> tuple[str, str]:
        """The cause and the words for a call without which the sides agree."""
        name, other = SIDES[role], SIDES[1 - role]
        if (factor := call.dialect.factor(call)) is not None:
            if call.place.phase == Phase.BACKWARD:
                return "gradient-scaled", f"{name}'s gradient is {factor:.9g} times {other}'s"
            cause = "optimizer-setting" if call.place.phase == Phase.OPTIMIZER else "operand-scaled"
            return cause, f"{name} multiplies by {factor:.9g}, and {other} does not"
        if call.dialect.clamps(call) and call.place.phase == Phase.BACKWARD:
            cause = "gradient-clipped" if role == LEADER else "gradient-not-clipped"
            return cause, f"{name} clamps the gradient, and {other} does not"
        if call.dialect.clamps(call) and role == FOLLOWER and self._rounds(role):
            return "clamp-missing", f"{name} clamps the levels, and {other} does not"
        if call.quantizes:
            dtype = call.outputs[0].dtype.name
            return "low-precision", f"{name} rounds to {dtype} and back, and {other} does not"
        return "", f"the sides agree without {name}'s {call.name}"
