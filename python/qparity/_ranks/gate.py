"""Lets the user's collectives through only once every rank of their group has come to them."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from qparity._aten import collectives
from qparity._aten.ops import facts_of, tensors_in
from qparity._aten.placements import is_pretended
from qparity._aten.tensors import is_wrapper
from qparity._ranks.meetings import Meetings

# Their ranks need not bring tensors of one size.
_UNEVEN = ("scatter_", "gather_", "reduce_scatter_", "allgather_")


class Gate(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, meetings: Meetings) -> None:
        super().__init__()
        self._meetings = meetings

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, torch._ops.OpOverload) or is_pretended():
            return op(*args, **kwargs)
        if any(map(is_wrapper, types)):
            return NotImplemented
        if collectives.is_collective(op):
            group = collectives.members(facts_of(op).named(args, kwargs))
            self._meetings.enter(_described(op, args), group)
        return op(*args, **kwargs)


def _described(op: Any, args: Any) -> str:
    """gloo ends the process if the sizes differ."""
    name = op._opname
    if name in _UNEVEN or "all_to_all" in name or "alltoall" in name:
        return str(facts_of(op).name)
    sizes = (f"{each.numel()} {each.dtype}".replace("torch.", "") for each in tensors_in(args[0]))
    return f"{facts_of(op).name} of {', '.join(sizes)}"
