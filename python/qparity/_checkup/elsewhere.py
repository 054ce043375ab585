"""What would be otherwise if the user's script were run again."""

from __future__ import annotations

import builtins
import contextlib
import contextvars
import datetime
import functools
import os
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from qparity._checkup.salt import OtherOrder, is_salted
from qparity._checkup.slots import Slot
from qparity._checkup.surroundings import Surroundings
from qparity._reach import is_users

# In seconds, for a step: enough for another seed, and too little for a timer that saves or deletes.
_LATER = 7.3
# While a model is built: more than a day, and no whole number of any unit.
_ANOTHER_DAY = 90_127.3
# By how much it is later: by 0 in other threads, and for whoever keeps a stand-in.
_lead = contextvars.ContextVar("lead", default=0.0)
_CLOCKS = "time", "monotonic", "perf_counter", "clock_gettime"
# These read the clock unless they are given a time.
_CALENDARS = "localtime", "gmtime", "ctime", "asctime", "strftime"


def _user_asks() -> bool:
    """An object's own hash has to stay, or it would be lost to every dict that it is in."""
    frame = sys._getframe(2)
    if not _lead.get() or frame.f_code.co_name == "__hash__":
        return False
    return is_users(str(frame.f_globals.get("__name__")))


def _shifted(real: Callable[..., Any], by: Callable[[], float]) -> Callable[..., Any]:
    @functools.wraps(real)
    def other(*args: Any) -> Any:
        return real(*args) + (by() if _user_asks() else 0)

    return other


def _lead_in_nanoseconds() -> int:
    return int(_lead.get() * 1e9) + 1


def _dated_later(real: Callable[..., Any]) -> Callable[..., Any]:
    clock, local, formats = time.time, time.localtime, int(real.__name__ == "strftime")

    @functools.wraps(real)
    def other(*args: Any) -> Any:
        if args[formats:] not in ((), (None,)) or not _user_asks():
            return real(*args)
        later = clock() + _lead.get()
        in_parts = real.__name__ in ("asctime", "strftime")
        return real(*args[:formats], local(later) if in_parts else later)

    return other


def _importing(module: types.ModuleType) -> Callable[..., Any]:
    """Gives it to an import within a function. One at the top of a file would keep it for good."""
    real = builtins.__import__

    def other(name: str, *args: Any, **kwargs: Any) -> Any:
        found = real(name, *args, **kwargs)
        in_a_function = len(args) > 1 and args[1] is None
        return module if found is datetime and in_a_function and _user_asks() else found

    return other


class _AnyDatetime(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, datetime.datetime)


class _Later(datetime.datetime, metaclass=_AnyDatetime):
    __module__ = "datetime"

    @classmethod
    def now(cls, tz: Any = None) -> Any:
        return datetime.datetime.now(tz) + datetime.timedelta(seconds=_lead.get())

    @classmethod
    def utcnow(cls) -> Any:
        return cls.now(datetime.timezone.utc).replace(tzinfo=None)


class Elsewhere:
    """To the user's own code, a text has another hash, a set of texts another order, it is later,
    and the pid is another."""

    def __init__(self, code: Surroundings, stack: contextlib.ExitStack) -> None:
        real_hash = builtins.hash

        def other_hash(value: Any, /) -> int:
            return real_hash((value, 1) if is_salted(value) and _user_asks() else value)

        self._others: dict[tuple[Any, str], Any] = {(builtins, "hash"): other_hash}
        for clock in _CLOCKS:
            for name, by in ((clock, _lead.get), (f"{clock}_ns", _lead_in_nanoseconds)):
                self._others[time, name] = _shifted(getattr(time, name), by)
        for name in _CALENDARS:
            self._others[time, name] = _dated_later(getattr(time, name))
        if "getpid" in code.names or any(each is os.getpid for each in code.values):
            # To a signal and to /proc, the id of a thread of ours still means this process.
            done = threading.Event()
            (thread := threading.Thread(target=done.wait, daemon=True)).start()
            stack.callback(thread.join)
            stack.callback(done.set)
            assert thread.native_id is not None
            apart = thread.native_id - os.getpid()
            self._others[os, "getpid"] = _shifted(os.getpid, lambda: apart)
        module = types.ModuleType("datetime")
        vars(module).update(vars(datetime), datetime=_Later)
        self._others[builtins, "__import__"] = _importing(module)
        # What the user has imported by name.
        by_id = {
            id(getattr(*at)): each for at, each in self._others.items() if at[0] is not builtins
        }
        by_id |= {id(datetime): module, id(datetime.datetime): _Later}
        self._places = [(at, by_id[id(at.get())]) for at in code.places if id(at.get()) in by_id]
        self.reorders_sets = not code.tests_for_a_set
        for space in code.spaces.values() if self.reorders_sets and "set" in code.names else ():
            if "set" not in space:
                self._places.append((Slot(space, "set", "", "global"), OtherOrder))

    @contextlib.contextmanager
    def applied(self, building: bool = False) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(_lead.reset, _lead.set(_ANOTHER_DAY if building else _LATER))
            for (owner, name), other in self._others.items():
                stack.enter_context(mock.patch.object(owner, name, other))
            for place, other in self._places:
                stack.callback(place.put, place.get())
                place.put(other)
            yield
