"""Finds code that uses a tensor while an asynchronous collective is still at work on it.

The recorder waits for each collective at once, so such a race would not show in any value.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from qparity._aten import collectives
from qparity._aten.ops import facts_of, results_in, tensors_in
from qparity._aten.placements import is_pretended
from qparity._aten.tensors import is_dense, is_wrapper
from qparity._trace import Run

# After any of these the program may know that the collective is done.
_WAITS = ("wait", "is_completed", "get_future")


def watched(step: Callable[[], Run]) -> Run:
    """Takes the step, whose run fails if it has a race."""
    with contextlib.ExitStack() as stack:
        races = stack.enter_context(_Races())
        for name in _WAITS:
            stack.enter_context(mock.patch.object(dist.Work, name, races.noting(name)))
        run = step()
    run.failure = run.failure or races.found
    return run


@dataclasses.dataclass
class _Pending:
    work: Any
    name: str
    sent: list[Any]
    written: list[Any]


class _Races(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.found = ""
        self._pending: list[_Pending] = []

    def noting(self, name: str) -> Callable[..., Any]:
        method = getattr(dist.Work, name)

        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            # The recorder's own wait is hidden from modes.
            if not torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python):
                # On a GPU, collectives end in their order.
                others = (each for each in self._pending if each.work is not work)
                self._pending = [each for each in others if all(t.is_cpu for t in each.sent)]
            return method(work, *args, **kwargs)

        return wait

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, torch._ops.OpOverload) or is_pretended():
            return op(*args, **kwargs)
        if any(map(is_wrapper, types)):
            return NotImplemented
        result = op(*args, **kwargs)
        if collectives.is_collective(op):
            self._begin(op, args, kwargs, result)
        elif self._pending and not facts_of(op).is_view:
            self._use(op, args, kwargs)
        return result

    def _begin(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if "barrier" in op._opname:
            self._pending.clear()
        elif op.namespace == "c10d":
            name = facts_of(op).name
            sent, written = collectives.sent(op, args), collectives.written(op, args, kwargs)
            for tensors, writes in ((sent, False), (written, True)):
                # On a GPU, collectives run in their order.
                self._touch(name, [each for each in tensors if each.is_cpu], writes)
            if _was_asked_not_to_wait():
                work = dist.Work.unbox(results_in(result)[-1])
                self._pending.append(_Pending(work, name, sent, written))

    def _use(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        facts = facts_of(op)
        for name, value in facts.named(args, kwargs).items():
            writes = name in facts.writes
            if writes or name not in facts.ignores:
                self._touch(facts.name, tensors_in(value), writes)

    def _touch(self, name: str, tensors: Iterable[Any], writes: bool) -> None:
        for tensor in tensors:
            for each in self._pending:
                if any(_overlap(tensor, busy) for busy in each.written + each.sent * writes):
                    self.found = self.found or (
                        f"{name} uses a tensor on which an asynchronous {each.name} is still at "
                        "work, so its result is down to timing; call wait() first"
                    )


def _was_asked_not_to_wait() -> bool:
    """By a caller in Python. DDP's reducer waits in C++, where that cannot be seen."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch.distributed.distributed_c10d":
            return bool(frame.f_locals.get("async_op"))
        frame = frame.f_back
    return False


def _overlap(a: Any, b: Any) -> bool:
    """Tensors with gaps may lie within each other, and count only if they begin at one place."""
    if not all(is_dense(each) and each.numel() for each in (a, b)):
        return False
    ends = (each.data_ptr() + (each.nbytes if each.is_contiguous() else 1) for each in (a, b))
    return bool(max(a.data_ptr(), b.data_ptr()) < min(ends))
