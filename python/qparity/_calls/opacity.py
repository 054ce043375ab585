"""Where a float64 replay cannot stand for a stretch: its numbers came from outside the calls."""

from __future__ import annotations

from typing import Any

import numpy as np

from qparity._calls import replay
from qparity._calls.graph import Graph, Node, calls_in, stretch
from qparity._calls.masks import drop_rate
from qparity._calls.pairs import Pair
from qparity._names import Names
from qparity._trace import Leak, Origin, Run, Version, is_short


def why_opaque(graph: Graph, pair: Pair, runs: list[Run], names: Names) -> str:
    """Empty if it is not."""
    # Python got the same numbers on both sides where both have the point.
    keys = [names.by_key(role, run) for role, run in enumerate(runs)]
    adopted = {id(each[key]) for key in keys[0].keys() & keys[1].keys() for each in keys}
    stretches = [stretch(root) for root in graph.roots[pair]]
    calls = [calls_in(nodes) for nodes in stretches]
    leaks = [
        [
            leak
            for leak in run.leaks
            if id(leak.point) not in adopted
            if any(leak.may_reach(call.place.layer, call.time) for call in own)
        ]
        for run, own in zip(runs, calls, strict=True)
    ]
    # Where one side has fixed numbers in the same ops, the other's cannot have to do with its data.
    same_ops = [call.op for call in calls[0]] == [call.op for call in calls[1]]
    if _at_other_rates(stretches):
        return ""
    for role, nodes in enumerate(stretches):
        if outside := [each for each in _leaves(nodes, Origin.OUTSIDE) if not each.is_exact()]:
            if any(each.joint for each in outside):
                return "the ranks make a tensor together"
            return runs[role].unseen or (
                "a tensor comes from outside the framework's calls, as from NumPy or an extension"
            )
        for call in calls[role]:
            if call.opaque and all(call.op != each.op for each in calls[1 - role]):
                return f"{call.name} cannot be run in float64"
        if leaks[role] and (leaks[1 - role] or not same_ops):
            theirs = {number for call in calls[1 - role] for number in call.numbers()}
            if any(_takes_a_result(node, leaks[role], theirs) for node in nodes):
                return "Python computes a number from a tensor's values, as with item()"
    if not all(_still_holds(graph, role, nodes) for role, nodes in enumerate(stretches)):
        return "a mask decides a shape, and falls otherwise in float64"
    return ""


def _leaves(nodes: list[Node], origin: Origin) -> list[Version]:
    return [node.version for node in nodes if node.version and node.version.origin == origin]


def _takes_a_result(node: Node, leaks: list[Leak], theirs: set[float]) -> bool:
    call = node.call
    if call is None or not any(each.may_reach(call.place.layer, call.time) for each in leaks):
        return False
    return not all(map(is_short, set(call.numbers()) - theirs))


def _still_holds(graph: Graph, role: int, nodes: list[Node]) -> bool:
    frozen = _leaves(nodes, Origin.FROZEN)
    values = replay.replay([[graph.before(role, each)] for each in frozen], replay.in_float64)
    return all(
        flat is not None and each.held and np.array_equal(flat, each.held.row())
        for each, (flat,) in zip(frozen, values, strict=True)
    )


def _draws(stretches: list[list[Node]]) -> list[set[tuple[Any, ...]]]:
    return [{n.version.draw for n in nodes if n.version and n.version.draw} for nodes in stretches]


def _at_other_rates(stretches: list[list[Node]]) -> bool:
    own, theirs = _draws(stretches)
    return own != theirs and {draw[0] for draw in own} == {draw[0] for draw in theirs}


def may_be_chance(graph: Graph, pair: Pair) -> bool:
    """For two frameworks: whether random numbers take part, but for a dropout against none."""
    stretches = [stretch(root) for root in graph.roots[pair]]
    return any(
        any(node.version for node in other) or None in map(drop_rate, draws)
        for draws, other in zip(_draws(stretches), stretches[::-1], strict=True)
        if draws
    )


def has_lone_draws(graph: Graph, pair: Pair) -> bool:
    return any(_draws([stretch(root) for root in graph.roots[pair]]))


def draws_differently(graph: Graph, pair: Pair) -> bool:
    """Whether both sides draw random numbers of their own, and not merely at another rate."""
    stretches = [stretch(root) for root in graph.roots[pair]]
    return all(_draws(stretches)) and not _at_other_rates(stretches)
