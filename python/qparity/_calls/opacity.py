"""Where a float64 replay cannot stand for a stretch: its numbers came from outside the calls."""

from __future__ import annotations

from qparity._calls.graph import Node, calls_in
from qparity._calls.meaning import is_short
from qparity._keys import LOSS, ROOT, is_within, parent_of
from qparity._trace import Leak, Origin, Run


def why_opaque(stretches: list[list[Node]], runs: list[Run], adopted: set[int]) -> str:
    """Empty if it is not. `adopted` has the ids of the points whose numbers both sides got."""
    calls = [calls_in(nodes) for nodes in stretches]
    for role, nodes in enumerate(stretches):
        if any(node.version and node.version.origin == Origin.OUTSIDE for node in nodes):
            return "a tensor comes from outside PyTorch's calls, as from NumPy or an extension"
        others = calls[1 - role]
        for call in calls[role]:
            if call.opaque and all(call.op != each.op for each in others):
                return f"{call.name} cannot be run in float64"
        leaks = [each for each in runs[role].leaks if id(each.point) not in adopted]
        theirs = {number for call in others for number in call.numbers()} if leaks else set()
        for node in nodes if leaks else ():
            if node.call is None or not any(_may_reach(each, node) for each in leaks):
                continue
            constant = any(each.version and not each.shared for each, _ in node.operands.values())
            if constant or not all(map(is_short, set(node.call.numbers()) - theirs)):
                return "Python computes a number from a tensor's values, as with item()"
    return ""


def _may_reach(leak: Leak, node: Node) -> bool:
    assert node.call is not None
    source, user = leak.place.layer, node.call.place.layer
    if leak.time > node.call.time or source == user:
        return leak.time <= node.call.time
    if LOSS in (source, user):
        return False
    siblings = parent_of(source) == parent_of(user) != ROOT
    return siblings or is_within(user, source) or is_within(source, user)


def draws_differently(stretches: list[list[Node]]) -> bool:
    """Whether both sides draw random numbers, and not merely at another rate."""
    own, theirs = (
        {
            each.version.draw
            for each in nodes
            if each.version and each.version.origin == Origin.DRAWN
        }
        for nodes in stretches
    )
    same_ops = {draw[0] for draw in own} == {draw[0] for draw in theirs}
    return bool(own and theirs) and (own == theirs or not same_ops)
