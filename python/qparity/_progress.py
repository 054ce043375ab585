"""A line on standard error that says how far long work has come.

`shown` goes around the work. The other functions cost next to nothing, and do nothing outside it.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, TextIO, TypeVar

T = TypeVar("T")
# In seconds: before the first line, and between two on a screen and in a log.
DELAY, REDRAWN, LOGGED = 5.0, 0.2, 10.0


@dataclasses.dataclass
class _Work:
    label: str
    inner: _Work | None = None
    count: str = ""
    stage: str = ""
    place: str = ""

    def words(self) -> list[str]:
        own = [self.label, self.count, f"{self.stage} {self.place}".strip()]
        inner = self.inner
        return [*filter(None, own), *(inner.words()[1:] if inner else ())]


_current: contextvars.ContextVar[_Work | None] = contextvars.ContextVar("work", default=None)


@contextlib.contextmanager
def shown(label: str) -> Iterator[None]:
    """Work within other work goes on its line, without a label of its own."""
    work, outer = _Work(label), _current.get()
    with contextlib.ExitStack() as stack:
        stack.callback(_current.reset, _current.set(work))
        if outer is not None:
            outer.inner = work
            stack.callback(setattr, outer, "inner", None)
        elif _is_wanted():
            ended = threading.Event()
            # A thread, as one op of the user's may take minutes.
            thread = threading.Thread(
                target=_draw, args=(work, sys.stderr, ended), name="qparity-progress", daemon=True
            )
            thread.start()
            stack.callback(thread.join)
            stack.callback(ended.set)
        yield


def counted(items: Iterable[T], unit: str = "step") -> Iterator[T]:
    """Gives the items, and shows which one is being worked on."""
    work, total = _current.get() or _Work(""), ""
    # A loader of a stream has a __len__ that raises, and each library another error.
    with contextlib.suppress(Exception):
        total = f" of {len(items)}"  # type: ignore[arg-type]
    work.stage, work.place = "loading", ""
    for number, item in enumerate(items, 1):
        work.count, work.stage, work.place = f"{unit} {number}{total}", "", ""
        yield item
        work.stage, work.place = "loading", ""


def stage(name: str) -> None:
    if (work := _current.get()) is not None:
        work.stage, work.place = name, ""


def at(place: str) -> None:
    """The layer that the stage has come to."""
    if (work := _current.get()) is not None:
        work.place = place


def _is_wanted() -> bool:
    ranks: Any = sys.modules.get("torch.distributed")
    if ranks and ranks.is_available() and ranks.is_initialized() and ranks.get_rank():
        return False
    return sys.stderr is not None and os.environ.get("QPARITY_PROGRESS") != "0"


def _screen_width(stream: TextIO) -> int:
    """0 for a log, in which no line can be drawn again."""
    if type(stream).__module__.startswith("ipykernel"):
        return 120
    if not (hasattr(stream, "isatty") and stream.isatty()) or os.environ.get("TERM") == "dumb":
        return 0
    # A line that reaches the last column wraps.
    return (os.get_terminal_size(stream.fileno()).columns or 80) - 1


def _duration(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def _draw(work: _Work, stream: TextIO, ended: threading.Event) -> None:
    start, pause, drawn = time.monotonic(), DELAY, 0
    # The work goes on if nobody reads the stream any more.
    with contextlib.suppress(OSError, ValueError):
        while not ended.wait(pause):
            label, *words = work.words()
            line = "  ".join([f"qparity {label}", _duration(time.monotonic() - start), *words])
            if width := _screen_width(stream):
                stream.write("\r" + line.ljust(drawn)[:width])
                drawn = min(len(line), width)
            else:
                stream.write(line + "\n")
            stream.flush()
            pause = REDRAWN if width else LOGGED
        if drawn:
            stream.write(f"\r{' ' * drawn}\r")
            stream.flush()
