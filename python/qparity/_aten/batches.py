"""A batch for each side, so that neither sees what the other wrote into it."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np
import torch

from qparity._aten import tensors
from qparity._aten.ops import tensors_in


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        items = [mapped(change, each) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        for key, each in value.items():
            mapping[key] = mapped(change, each)
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, mapped(change, getattr(value, field.name)))
        return record
    held = {} if callable(value) or torch.is_tensor(value) else getattr(value, "__dict__", {})
    if names := [name for name, each in held.items() if tensors_in(each)]:
        record = copy.copy(value)
        vars(record).update({name: mapped(change, held[name]) for name in names})
        return record
    return change(value)


def tensors_of(batch: Any) -> list[Any]:
    found: dict[int, Any] = {}
    mapped(lambda each: found.setdefault(id(each), each), batch)
    return [each for each in found.values() if isinstance(each, torch.Tensor)]


def _span(tensor: Any) -> tuple[int, int]:
    """In bytes, from a start that suits any type."""
    start = tensor.storage_offset()
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    end = start + 1 + sum((n - 1) * step for n, step in steps)
    return start * tensor.itemsize // 64 * 64, end * tensor.itemsize


def copied(batch: Any, device: Any, dtype: Any, keep: set[int], arrays: bool) -> Any:
    """Tensors that share memory go on sharing it, since a program may count on that or fail by it.

    Args:
        dtype: For the floats, if they are to change their type.
        keep: The addresses of storages that are not to be copied.
        arrays: Whether NumPy's become tensors.
    """

    def address(tensor: Any) -> int | None:
        plain = not tensors.is_wrapper(type(tensor)) and tensors.is_dense(tensor)
        plain = plain and tensor.numel() and not (tensor.is_conj() or tensor.is_neg())
        return tensor.untyped_storage()._cdata if plain else None

    groups: dict[int | None, list[Any]] = {}
    for tensor in tensors_of(batch):
        groups.setdefault(address(tensor), []).append(tensor)
    copies: dict[int, Any] = {}
    for at, group in groups.items():
        if at in keep:
            copies |= {id(each): each for each in group}
        elif at is not None and len(group) > 1:
            copies |= dict(zip(map(id, group), _together(group, device), strict=True))

    def convert(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if not arrays:
                return value.copy()
            return convert(made.setdefault(id(value), torch.from_numpy(np.array(value))))
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in converted:
            own = copies.get(id(value))
            if own is None:
                own = value.detach().to(device, copy=True)
            if dtype is not None and own.is_floating_point():
                own = own.to(dtype)
            converted[id(value)] = own.requires_grad_(value.requires_grad) if own.is_leaf else own
        return converted[id(value)]

    made: dict[int, Any] = {}
    converted: dict[int, Any] = {}
    with torch.no_grad():
        return mapped(convert, batch)


def _together(group: list[Any], device: Any) -> list[Any]:
    """Copies only the part of the storage that they span: it may hold a whole data set."""
    starts, ends = zip(*map(_span, group), strict=True)
    start = min(starts)
    part = tensors.row_of(group[0], torch.uint8)[start : max(ends)].to(device, copy=True)
    return [
        torch.empty(0, dtype=each.dtype, device=device).set_(
            part.untyped_storage(),
            each.storage_offset() - start // each.itemsize,
            each.shape,
            each.stride(),
        )
        for each in group
    ]
