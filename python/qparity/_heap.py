"""Gives the memory that a large step has freed back to the system.

A step's records are small and live long. They come to lie between its tensors, and the holes that
those leave are a little too small for the next aligned tensor of the same size. Unless they are
given back, they add half to a check's memory.
"""

from __future__ import annotations

import ctypes

# In numbers made. So seldom, the pages that have to be fetched again cost nothing beside the work.
_INTERVAL = 1 << 28
_made = 0


def made(numbers: int) -> None:
    global _made
    _made += numbers
    if _made >= _INTERVAL:
        _made = 0
        ctypes.CDLL(None).malloc_trim(0)
