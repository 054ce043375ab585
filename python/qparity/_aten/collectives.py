"""The calls of torch.distributed, whose schemas do not say what they write, or when."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from qparity._aten.ops import results_in, tensors_in
from qparity._trace import Joint, Origin, Version, coarsest_type, versions_behind
from qparity._types import epsilon_of

_PACKAGES = ("c10d", "_c10d_functional", "_dtensor")
# Waiting for one of the first three could hang a program that posts several at once.
_NOT_JOINT = ("send", "recv_", "recv_any_source_", "wait_tensor")
# They round nothing, unless their result has a narrower type.
_EXACT = {"abs", "neg", "max", "min", "amax", "amin", "aminmax", "maximum", "minimum", "detach"}
_EXACT |= {"clone", "copy", "_to_copy", "cat", "stack", "empty", "zeros", "_foreach_copy"}
_EXACT |= {"split_with_sizes_copy"}


def is_collective(op: Any) -> bool:
    """Whether all the ranks of a group make it together."""
    if op.namespace not in _PACKAGES or op._opname in _NOT_JOINT:
        return False
    return any(each.name in ("process_group", "group_name") for each in op._schema.arguments)


def python_kernel(op: Any) -> Any:
    """The key under which one of FSDP's ops is a few ATen calls, the same on every device."""
    names = "CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    keys = (getattr(torch._C.DispatchKey, name) for name in names)
    return next(filter(op.has_kernel_for_dispatch_key, keys), None)


def written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    in_place = op._opname.endswith("_") and "barrier" not in op._opname
    return tensors_in(args[0] if in_place else kwargs.get("out"))


def sent(op: Any, args: Any) -> list[Any]:
    """The output, where there is one, comes before the input."""
    return (tensors_in(args[1]) if op.namespace == "c10d" else []) or tensors_in(args[0])


def joint_of(op: Any, named: dict[str, Any], versions: list[Version], layer: str) -> Joint:
    reduction = named.get("reduce_op", "")
    if isinstance(reduction, torch.ScriptObject):
        reduction = torch.distributed.ReduceOp.RedOpType(reduction.op()).name.lower()
    kind = "sum" if reduction not in ("", "avg", "max", "min") else "other"
    kind = kind if reduction or "broadcast" in op._opname else "gather"
    behind = versions_behind(versions)
    joint = Joint(kind, len(members(named)), layer, coarsest_type(behind))
    points = {each for each in behind if each.observed}
    if reduction in ("", "max", "min") and all(map(_is_exact, behind - points)):
        earlier = (each.joint.exact_from or () for each in behind if each.joint)
        joint.exact_from = points.union(*earlier)
    return joint


def _is_exact(version: Version) -> bool:
    if (call := version.call) is None:
        return version.origin != Origin.OUTSIDE or version.is_exact()
    narrows = any(epsilon_of(each.dtype) < epsilon_of(version.dtype) for each in call.reads)
    name = call.name.removeprefix("aten.").removesuffix("_")
    return name in _EXACT and not narrows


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
