"""Ctrl-C, for work that must not stop halfway."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
# These set up or take down patches and modes, import, or have their exceptions dropped.
_DELICATE = {"__enter__", "__exit__", "enter_context", "_find_and_load", "__del__", "_dropped"}
# In seconds: between two tries of a Ctrl-C that has to wait, and how long it waits at the most.
_RETRY, _PATIENCE = 0.002, 5.0
_interruptible: set[CodeType] = set()


def _handler() -> Callable[..., Any] | None:
    """No other thread is ever interrupted, and only a handler of Python's raises."""
    handler = signal.getsignal(signal.SIGINT)
    in_main = threading.current_thread() is threading.main_thread()
    return handler if in_main and callable(handler) else None


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """A Ctrl-C takes effect at the end of the block."""
    if (handler := _handler()) is None:
        yield
        return
    caught = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


def interruptible(function: F) -> F:
    """Marks long work that is done while a context is being entered."""
    _interruptible.add(function.__code__)
    return function


class _Guard:
    def __init__(self, handler: Callable[..., Any], caller: FrameType) -> None:
        self._handler = handler
        self._outside = {frame for frame, _ in traceback.walk_stack(caller)}
        self._retries: list[threading.Timer] = []
        self._waiting_since: float | None = None
        self._ending = False
        self._raised: BaseException | None = None
        self._hook, sys.unraisablehook = sys.unraisablehook, self._dropped
        signal.signal(signal.SIGINT, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        since = self._waiting_since = self._waiting_since or now
        if self._ending:
            return
        if now - since < _PATIENCE and self._is_delicate():
            self._retry()
        else:
            self._deliver(frame)

    def _is_delicate(self) -> bool:
        for frame, _ in traceback.walk_stack(sys._getframe().f_back):
            if frame in self._outside or frame.f_code in _interruptible:
                return False
            if frame.f_code.co_name in _DELICATE:
                return True
        return False

    def _retry(self) -> None:
        retry = threading.Timer(_RETRY, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
        retry.start()
        self._retries.append(retry)

    def _dropped(self, unraisable: Any) -> None:
        """After a garbage collection, a weak reference's callback is often the first to run."""
        if self._raised is not None and unraisable.exc_value is self._raised:
            self._raised, self._waiting_since = None, time.monotonic()
            self._retry()
        else:
            self._hook(unraisable)

    def _deliver(self, frame: FrameType | None) -> None:
        self._waiting_since = None
        try:
            self._handler(signal.SIGINT, frame)
        except BaseException as error:
            self._raised = error
            raise

    def catch_up(self) -> None:
        if self._raised is not None:
            raise self._raised
        if self._waiting_since is not None:
            with deferred():
                self._stop_retrying()
            self._deliver(None)

    def _stop_retrying(self) -> None:
        while self._retries:
            retry = self._retries.pop()
            retry.cancel()
            retry.join()

    def end(self) -> None:
        self._ending = True
        self._outside.clear()
        self._stop_retrying()
        sys.unraisablehook = self._hook
        signal.signal(signal.SIGINT, self._handler)
        self.catch_up()


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """A Ctrl-C waits for a context to be entered or left, so that none stays half open. It ends
    the block even if some code catches it, or turns it into another error as frameworks do."""
    if (handler := _handler()) is None or isinstance(handler, _Guard):
        yield
        return
    # Above this frame is that of __enter__.
    guard = _Guard(handler, sys._getframe(2))
    try:
        yield
    finally:
        guard.end()


def catch_up() -> None:
    """Raises a Ctrl-C that is waiting or was caught, before anything is made of broken-off work."""
    if isinstance(guard := _handler(), _Guard):
        guard.catch_up()
