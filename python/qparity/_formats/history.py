"""Measures how long a module's scale remembers an input."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from qparity._arrays import Array

# Transformer Engine keeps 1,024 maxima by default.
LONGEST = 1100


@dataclasses.dataclass(frozen=True)
class History:
    # How many maxima a scale is taken from. It is None if no input was seen to be forgotten.
    length: int | None
    # Whether the present input's is left out.
    delayed: bool

    def __str__(self) -> str:
        if self.length == 0:
            return "takes its scale from the present input alone"
        count = f"{self.length} maxima" if self.length else "more maxima than were tried"
        return f"takes its scale from {count}, " + (
            "those of the inputs before" if self.delayed else "the present input's among them"
        )


def _alike(a: Array, b: Array) -> bool:
    return bool(np.array_equal(a, b, equal_nan=True))


def history_of(answer: Callable[[Array], Array], x: Array, most: int) -> History | None:
    """`answer` calls the module, and `x` is larger than all that it has seen. None unless its
    outputs are those of a largest value in a window. It waits for `most` calls."""
    answer(x)
    usual = answer(x)
    if not _alike(usual, answer(x)):
        return None
    # Under its scale all of x becomes 0, since a power of two would leave larger codes as they are.
    spike = x * np.float32(2.0**40)
    delayed = not _alike(answer(spike), answer(spike))
    if _alike(after := answer(x), usual):
        return None if delayed else History(0, False)
    # Until the spike has left the window.
    for count in range(1, most + 1):
        if not _alike(now := answer(x), after):
            return History(count + (not delayed), delayed) if _alike(now, usual) else None
    return History(None, delayed)
