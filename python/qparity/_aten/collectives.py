"""The calls of torch.distributed, whose schemas do not say what they write, or when."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from qparity._aten.ops import results_in, tensors_in

_PACKAGES = ("c10d", "_c10d_functional", "_dtensor")
# Waiting for one of the first three could hang a program that posts several at once.
_NOT_JOINT = ("send", "recv_", "recv_any_source_", "wait_tensor")


def is_collective(op: Any) -> bool:
    """Whether all the ranks of a group make it together."""
    if op.namespace not in _PACKAGES or op._opname in _NOT_JOINT:
        return False
    return any(each.name in ("process_group", "group_name") for each in op._schema.arguments)


def written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    in_place = op._opname.endswith("_") and "barrier" not in op._opname
    return tensors_in(args[0] if in_place else kwargs.get("out"))


def wait(op: Any, result: Any) -> None:
    """Until its results are there. The program's own wait then returns at once, or raises."""
    for each in results_in(result):
        if isinstance(each, torch.ScriptObject):
            with contextlib.suppress(RuntimeError):
                torch.distributed.Work.unbox(each).wait()
        elif isinstance(each, torch.Tensor) and op.namespace != "c10d":
            torch.ops._c10d_functional.wait_tensor(each)


def members(named: dict[str, Any]) -> tuple[int, ...]:
    """The ranks of the group among a collective's arguments."""
    group = named.get("process_group", named.get("group_name"))
    if isinstance(group, str):
        group = torch.distributed.distributed_c10d._resolve_process_group(group)
    elif isinstance(group, torch.ScriptObject):
        group = torch.distributed.ProcessGroup.unbox(group)
    return tuple(torch.distributed.get_process_group_ranks(group))
