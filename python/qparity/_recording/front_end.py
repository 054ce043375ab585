"""What a recorder needs of a front end, which records its calls from underneath the taps."""

from __future__ import annotations

import contextlib
from typing import Any, Protocol

from qparity._arrays import Array
from qparity._calls.tally import Tally
from qparity._frameworks.side import Side
from qparity._trace import Ref, Run


class FrontEnd(Protocol):
    """Serves one step."""

    run: Run

    def watching(self) -> contextlib.AbstractContextManager[None]: ...

    def unseen(self) -> contextlib.AbstractContextManager[None]:
        """For work of ours."""

    def enter(self, path: str) -> None: ...

    def leave(self) -> None: ...

    def in_hook_of(self, parameter: Any, gradient: Any) -> contextlib.AbstractContextManager[None]:
        """While the parameter's gradient is on its way there."""

    def ref(self, tensor: Any) -> Ref | None:
        """With its content held. None for a tensor that is not dense, or no plain one."""

    def is_writable(self, tensor: Any) -> bool:
        """Whether a call has made it in this step, with a place in memory for each element."""

    def overwrite(self, tensor: Any, array: Array) -> None:
        """Unseen by autograd."""

    def masked(self, tensor: Any, factors: Array) -> Any: ...

    def now(self) -> float:
        """Calls with a later time read what `overwrite` has just left."""

    def complete(self) -> None:
        """After the step, before its calls are looked at."""

    def close(self) -> None: ...


def front_end(side: Side, optimizer: Any, tally: Tally, known: set[Any] | None) -> FrontEnd:
    """Every call is examined, or with `known` only those of a kind that is not in it yet."""
    if side.framework == "paddle":
        from qparity._paddle.follower import PaddleCalls

        return PaddleCalls(side, optimizer, tally, known is None)
    from qparity._recording.torch_calls import TorchCalls

    return TorchCalls(side, tally, known)
