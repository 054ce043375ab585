"""Finds the pass of a runtime that brings a difference in."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from qparity._deployed.runner import Passes, Runner


def passes_to_blame(passes: Passes, shows: Callable[[Runner], bool]) -> Sequence[str]:
    """The fewest without which it goes away. Empty if none of the known ones are enough."""
    needed: list[str] = []
    names = list(passes.names)
    if shows(passes.without(names)):
        return []
    # Each round finds the last pass of the shortest row that is enough.
    while names and (not needed or shows(passes.without(needed))):
        too_few, enough = 0, len(names)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            if shows(passes.without([*needed, *names[:middle]])):
                too_few = middle
            else:
                enough = middle
        needed.append(names[enough - 1])
        names = names[: enough - 1]
    return needed
