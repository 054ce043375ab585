"""Nearest-neighbour resizing with its positions on the grid, as those of its decomposition are.

The kernel computes them in float32, where one that should be whole may fall just short.
"""

from __future__ import annotations

import re
from typing import Any

import torch

from qparity._aten.levels import on_grid
from qparity._aten.ops import facts_of

_NAME = re.compile(r"_?upsample_nearest(_exact)?[123]d(_backward)?")


def resized(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """None for any other op."""
    facts = facts_of(op)
    if (match := _NAME.fullmatch(facts.short)) is None or op._overloadname != "default":
        return None
    exact, backward = match.groups()
    x, named = args[0], facts.named(args, kwargs)
    sizes = named["input_size"] if backward else x.shape
    scales = [named[each] for each in facts.arguments if each.startswith("scales")]
    for axis, (count, scale) in enumerate(zip(named["output_size"], scales, strict=True), 2):
        size = sizes[axis]
        step = 1 / scale if scale and (exact or count not in (size, 2 * size)) else size / count
        places = torch.arange(count, dtype=torch.float64, device=x.device) + (0.5 if exact else 0)
        index = on_grid(places * step).long().clamp_(max=size - 1)
        if backward:
            x = x.new_zeros(*x.shape[:axis], size, *x.shape[axis + 1 :]).index_add_(axis, index, x)
        else:
            x = x.index_select(axis, index)
    return x
