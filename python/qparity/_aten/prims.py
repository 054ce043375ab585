"""The primitives that decompositions leave in a graph, as the ATen ops that they stand for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def _iota(length: int, *, start: int, step: int, dtype: Any, device: Any, **_: Any) -> Any:
    return torch.arange(start, start + length * step, step, dtype=dtype, device=device)


IN_ATEN: dict[str, Callable[..., Any]] = {
    "prims.convert_element_type": lambda x, dtype: torch.ops.aten._to_copy(x, dtype=dtype),
    "prims.iota": _iota,
    "prims.rev": torch.flip,
}
