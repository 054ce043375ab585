"""Tensors outside the models that both sides use, such as a teacher's.

The candidate runs first, so the reference finds what it has left there. Putting that back is not
safe, since Python's own state may go with it. So a check that depends on it cannot pass.
"""

from __future__ import annotations

from qparity._calls.pairs import Pair
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import ELSEWHERE, Call, Run, Version

ADVICE = (
    "a tensor outside the models that both sides use, and that a step changes; freeze it, or give "
    "each side its own, by `optimizer=` or a pair of steps or losses"
)


def left_by_the_candidate(runs: list[Run]) -> set[Version]:
    """What the reference found, and would not have found on its own."""
    own, theirs = runs[FOLLOWER].outside, runs[LEADER].outside
    return {
        each.found
        for address, each in own.items()
        if (theirs[address].moved if address in theirs else address in runs[LEADER].written)
    }


def entangled_call(runs: list[Run], pairs: list[Pair], first_step: bool) -> tuple[int, Call] | None:
    """A side and its call that reads such a tensor, on the way to something that is compared. The
    candidate may fill one in the first step, as a cache is."""
    own, theirs = runs[FOLLOWER].outside, runs[LEADER].outside
    changing = {
        each[address].found
        for address in own.keys() & theirs.keys()
        if own[address].moved or (theirs[address].moved and not first_step)
        for each in (own, theirs)
    }
    for role in (FOLLOWER, LEADER) if changing else ():
        refs = (pair.refs[role] for pair in pairs if pair.point.owner != ELSEWHERE)
        needed = {ref.version for ref in refs if ref is not None}
        for call in reversed(runs[role].calls):
            if not needed.isdisjoint(call.outputs):
                reads = set(call.reads) - call.dialect.idle_reads(call)
                if not changing.isdisjoint(reads):
                    return role, call
                needed |= reads | {each.previous for each in reads if each.previous}
    return None
