"""How the ranks of a check keep in step, so that none waits for one that will never come.

Before a rank does anything with others, it says so in a round that all take part in, over a group
of our own. Every rank draws the same conclusion from a round, and the user's groups are never left
with half a collective in them.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from qparity import _interrupts
from qparity._aten.tensors import unseen
from qparity._errors import first_line


class Lost(RuntimeError):
    """A rank has left the check, and no further round can be held."""


class Abandoned(RuntimeError):
    """Another rank's step has raised an error."""


class OutOfStep(RuntimeError):
    """Ranks wait for each other in different collectives."""


@dataclasses.dataclass
class _Word:
    # What the rank is about to do, or the stage that it has finished.
    what: str
    # The ranks that it is to do that with. None once it has finished the stage.
    group: tuple[int, ...] | None = None
    content: Any = None
    raised: bool = False
    leaves: bool = False


class Meetings:
    def __init__(self) -> None:
        self.rank, self.size = int(dist.get_rank()), int(dist.get_world_size())
        self._group = dist.new_group(backend="gloo")
        self._lost = ""

    def _round(self, word: _Word) -> list[_Word]:
        words: list[Any] = [None] * self.size
        if not self._lost:
            with _interrupts.deferred(), unseen():
                # The error is not kept, since its traceback would keep our connections open.
                with contextlib.suppress(RuntimeError):
                    dist.all_gather_object(words, word, self._group)
                if None in words:
                    self._lose("a rank's process has ended, or does not answer")
                elif left := [rank for rank, each in enumerate(words) if each.leaves]:
                    self._lose(f"rank {left[0]} has left the check with {words[left[0]].what}")
        if self._lost:
            raise Lost(self._lost)
        return words

    def _lose(self, why: str) -> None:
        """Closing our connections tells the ranks that still wait for this one."""
        self._lost = why
        dist.destroy_process_group(self._group)
        del self._group

    def enter(self, what: str, group: tuple[int, ...], content: Any = None) -> list[Any]:
        """Returns once all of the group are about to do the same, with what each has brought."""
        while True:
            words = self._round(_Word(what, group, content))
            if raised := [rank for rank, each in enumerate(words) if each.raised]:
                raise Abandoned(f"rank {raised[0]} has raised an error")
            if _can_go_on(words[self.rank], words):
                return [words[rank].content for rank in group]
            if not any(_can_go_on(each, words) for each in words):
                rank = next(r for r in group if (words[r].what, words[r].group) != (what, group))
                does = f"is in {words[rank].what}" if words[rank].group else "has ended its step"
                raise OutOfStep(f"rank {self.rank} would wait in {what}, while rank {rank} {does}")

    def finish(self, stage: str, content: Any = None, raised: bool = False) -> list[Any]:
        """Returns once all have finished the stage, with what each has brought."""
        while any(each.group for each in self._round(_Word(stage, raised=raised))):
            pass
        return [each.content for each in self._round(_Word(stage, content=content))]

    def leave(self, error: BaseException | None) -> None:
        with contextlib.suppress(Lost):
            if error is None:
                self.finish("the check")
                self._lose("the check has ended")
            else:
                self._round(_Word(first_line(error).removesuffix(": "), leaves=True))


def _can_go_on(word: _Word, words: list[_Word]) -> bool:
    others = (words[rank] for rank in word.group or ())
    return bool(word.group) and all((o.what, o.group) == (word.what, word.group) for o in others)


@contextlib.contextmanager
def meeting() -> Iterator[Meetings]:
    meetings = Meetings()
    try:
        yield meetings
    except BaseException as error:
        meetings.leave(error)
        raise
    meetings.leave(None)
