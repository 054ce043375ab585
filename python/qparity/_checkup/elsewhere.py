"""What would be otherwise if the user's script were run again."""

from __future__ import annotations

import builtins
import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

from qparity._checkup.slots import is_users

# In seconds: more than a day, and no whole number of any unit.
_LATER = 90_127.3


def _is_salted(value: Any) -> bool:
    if isinstance(value, (tuple, frozenset)):
        return any(map(_is_salted, value))
    return isinstance(value, (str, bytes)) and bool(sys.flags.hash_randomization)


def _user_asks() -> bool:
    """An object's own hash has to stay, or it would be lost to every dict that it is in."""
    frame = sys._getframe(2)
    return frame.f_code.co_name != "__hash__" and is_users(str(frame.f_globals.get("__name__")))


@contextlib.contextmanager
def as_in_another_process() -> Iterator[None]:
    """To the user's own code, a text has another hash and time.time() is later."""
    real_hash, real_time = builtins.hash, time.time

    def other_hash(value: Any, /) -> int:
        return real_hash((value, 1) if _is_salted(value) and _user_asks() else value)

    def other_time() -> float:
        return real_time() + (_LATER if _user_asks() else 0)

    with mock.patch("builtins.hash", other_hash), mock.patch("time.time", other_time):
        yield
