"""Which part of a DTensor a rank holds."""

from __future__ import annotations

import sys
from typing import Any

import torch

from qparity._aten.tensors import unseen
from qparity._trace import Placement


def is_dtensor(tensor: Any) -> bool:
    package = sys.modules.get("torch.distributed.tensor")
    return package is not None and isinstance(tensor, package.DTensor)


def is_pretended() -> bool:
    """A DTensor works out a result's shape by calls on tensors that have no values."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def placement_of(tensor: Any) -> Placement | None:
    if not is_dtensor(tensor):
        return None
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, placements = tensor.device_mesh, tensor.placements
    with unseen():
        _, offset = compute_local_shape_and_global_offset(tensor.shape, mesh, placements)
        place = zip(placements, mesh.get_coordinate(), strict=True)
        terms = mesh.mesh[tuple(slice(None) if each.is_partial() else at for each, at in place)]
        ranks = tuple(terms.flatten().tolist())
    reduction = next((each.reduce_op for each in placements if each.is_partial()), "")
    return Placement(tuple(tensor.shape), tuple(map(int, offset)), reduction, ranks)
