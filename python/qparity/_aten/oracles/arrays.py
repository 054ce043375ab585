"""Tensors as NumPy arrays. Formulas use NumPy, so that a wrong PyTorch kernel is not in them."""

from __future__ import annotations

import functools
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

HALVES = (torch.bfloat16, torch.float16)
# NumPy has no bfloat16, so its bits stand for it until `numbers` is asked.
BFLOAT16 = np.dtype(np.uint16)
_STORED = {
    torch.bfloat16: BFLOAT16,
    torch.float16: np.dtype(np.float16),
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
    torch.bool: np.dtype(np.bool_),
    torch.uint8: np.dtype(np.uint8),
    torch.int8: np.dtype(np.int8),
    torch.int16: np.dtype(np.int16),
    torch.int32: np.dtype(np.int32),
    torch.int64: np.dtype(np.int64),
}
_CONVERTED = ("complex", "float8", "uint16", "uint32", "uint64")


@functools.cache
def _is_number(dtype: Any) -> bool:
    return dtype in _STORED or any(part in str(dtype) for part in _CONVERTED)


def is_common(tensor: Any) -> bool:
    """Whether the formulas know its type."""
    return tensor.dtype in _STORED


def is_readable(tensor: Any) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and _is_number(tensor.dtype)
        and not tensor.is_nested
        and not any(getattr(tensor, "names", ()))
        # A tensor may lack its memory: autograd's zeros, or a parameter that has been sharded.
        and (tensor.data_ptr() != 0 or tensor.numel() == 0)
    )


def stored(tensor: Any) -> Any:
    """A read-only view. `Tensor.numpy` would forbid resizing the storage from then on."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.dtype not in _STORED:
        tensor = tensor.to(torch.float32 if tensor.is_floating_point() else torch.int64)
    if tensor.is_neg() or not tensor.is_cpu:
        tensor = tensor.resolve_neg().cpu()
    dtype = _STORED[tensor.dtype]
    if tensor.numel() == 0:
        return np.empty(tensor.shape, dtype)
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": dtype.str,
        "shape": tuple(tensor.shape),
        "strides": tuple(step * dtype.itemsize for step in tensor.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=tensor))


def shaped(tensor: Any, shape: Sequence[int]) -> Any:
    """`stored` in another shape, for a tensor that may be absent."""
    return None if tensor is None else stored(tensor).reshape(shape)


def numbers(array: Any) -> Any:
    """The values of a stored array, with half types as float32."""
    if array.dtype == BFLOAT16:
        return np.asarray(np.left_shift(array, np.uint32(16), dtype=np.uint32)).view(np.float32)
    return array.astype(np.float32) if array.dtype == np.float16 else array


def values(tensor: Any) -> Any:
    return numbers(stored(tensor))


def wide(tensor: Any) -> Any:
    return values(tensor).astype(np.float64, copy=False)


def rounded(array: Any, dtype: Any) -> Any:
    """As PyTorch casts: to a half type by way of float32. The result is float64."""
    if dtype == torch.float64:
        return np.asarray(array, np.float64)
    single = np.asarray(array).astype(np.float32)
    if dtype == torch.float16:
        single = single.astype(np.float16)
    elif dtype == torch.bfloat16:
        bits = single.view(np.uint32)
        bits = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) & np.uint32(0xFFFF0000)
        single = np.where(np.isnan(single), single, np.asarray(bits, np.uint32).view(np.float32))
    return single.astype(np.float64)


def as_tensor(array: Any, like: Any) -> Any:
    array = np.asarray(array)
    return torch.from_numpy(array if array.flags.writeable else array.copy()).to(like.device)
