"""Tensors as rows of storage, and as the judge takes them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from qparity import _native
from qparity._arrays import FLOAT32_EPSILON, Array
from qparity._aten.widen import wide_type
from qparity._keys import escaped
from qparity._trace import Geometry, Point, Ref

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Larger numbers stand for infinity in masks, and say nothing of a tensor's size.
_HUGE = 1e30
_LOWEST_HALF = -65504.0
# BERT's is -10000.
_HIGHEST_MASK = -9000
_SAMPLE = 1 << 15


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """For work of ours in the middle of the user's step."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        with torch._C._DisableAutocast(), torch.no_grad():
            yield


def is_wrapper(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_dense(tensor: Any) -> bool:
    return bool(
        tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        and not tensor._is_zerotensor()
    )


def parts(tensor: Any) -> Iterator[tuple[str, Any]]:
    """The plain tensors that a subclass wraps, each with a suffix for its name."""
    if not is_wrapper(type(tensor)):
        yield "", tensor
        return
    flatten = getattr(tensor, "__tensor_flatten__", None)
    for name in flatten()[0] if flatten else list(vars(tensor)):
        if isinstance(inner := getattr(tensor, name), torch.Tensor):
            yield from ((f".{name}{suffix}", each) for suffix, each in parts(inner))


def by_name(value: Any, name: str = "output") -> Iterator[tuple[str, Any]]:
    """The tensors that map_fields reaches, which rebuilds what it walks."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, (tuple, list, dict)):
        for part, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from by_name(each, f"{name}.{escaped(part)}")
    elif name == "output" and dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from by_name(getattr(value, field.name), f"{name}.{field.name}")


def densified(tensor: Any) -> Any:
    with torch.no_grad():
        if tensor.is_nested:
            return tensor.to_padded_tensor(0)
        return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def geometry_of(tensor: Any) -> Geometry:
    return Geometry(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.is_conj())


def row_of(tensor: Any, dtype: Any) -> Any:
    """All of a tensor's storage. Autograd does not notice what is written to it."""
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())


def reinterpreted(flat: Any, dtype: Any, wanted: Any) -> Any:
    """`flat` stands for a storage of `dtype`, and may have been widened."""
    if dtype == wanted:
        return flat
    if flat.dtype == dtype:
        return flat.view(wanted)
    if dtype.is_complex != wanted.is_complex and dtype.to_real() == wanted.to_real():
        return flat.view(wide_type(wanted))
    return flat.to(dtype).view(wanted).to(wide_type(wanted))


def view(flat: Any, ref: Ref, dtype: Any = None) -> Any:
    """The tensor that `ref` makes of its version's content."""
    if ref.geometry is None:
        return flat
    flat = reinterpreted(flat, dtype or ref.version.dtype, ref.dtype)
    tensor = flat.as_strided(*ref.geometry[:3])
    return tensor.conj() if ref.geometry.conjugate else tensor


def real_value(point: Point) -> Any:
    """What the side itself computed."""
    if point.own is not None or point.ref is None:
        return point.own
    assert point.ref.version.held is not None
    return view(point.ref.version.held.flat, point.ref)


def fitted(theirs: Any, own: Any, transposed: bool, mixed: bool) -> Any:
    """One side's tensor in the other's shape, or None. Axes of length 1 are a matter of taste.
    Between `mixed` types, each type's lowest number stands for the same infinity."""
    if transposed and theirs.ndim == 2:
        theirs = theirs.T
    if theirs.shape != own.shape:
        if [n for n in theirs.shape if n != 1] != [n for n in own.shape if n != 1]:
            return None
        theirs = theirs.reshape(own.shape)
    if mixed and own.numel() and min(epsilon_of(own.dtype), epsilon_of(theirs.dtype)):
        if not (own.is_complex() or theirs.is_complex()) and own.min() <= _LOWEST_HALF:
            return torch.where(is_mask(own) & is_mask(theirs), own, theirs.to(own.device))
    return theirs


def is_mask(tensor: Any) -> Any:
    """Which elements stand for minus infinity."""
    wide = tensor.double()
    return ((wide <= -_HUGE) | (wide == _LOWEST_HALF)) & wide.isfinite()


def repeats_elements(tensor: Any) -> bool:
    return any(step == 0 and n > 1 for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def same_bits(a: Any, b: Any) -> bool:
    if a.dtype != b.dtype:
        return False
    if a.is_complex():
        a, b = (torch.view_as_real(each.resolve_conj()) for each in (a, b))
    word = _WORDS[a.element_size()]
    a, b = a.view(word), b.to(a.device).view(word)
    if a.is_contiguous() and b.is_contiguous() and not a.nbytes % 8:
        # The comparison goes element by element, so the fewer the better.
        if not a.storage_offset() and not b.storage_offset():
            a, b = (each.as_strided((each.numel(),), (1,)).view(torch.int64) for each in (a, b))
    return bool(torch.equal(a, b))


def is_float(dtype: Any) -> bool:
    return bool(dtype.is_floating_point or dtype.is_complex)


def epsilon_of(dtype: Any) -> float:
    """Of a type that arithmetic works in. Integers and float8 round on purpose, and have none."""
    if not is_float(dtype) or dtype.itemsize == 1:
        return 0.0
    return max(float(torch.finfo(dtype).eps), FLOAT32_EPSILON)


def numbers(tensor: Any) -> Any:
    """In float64, with a complex number as its two parts."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.to(torch.float64)


def _unmasked(tensor: Any) -> Any:
    """The elements that are no mask such as -1e9, far below all the others. None for all."""
    if not tensor.numel() or not (low := float(tensor.min())) < _HIGHEST_MASK:
        return None
    kept = tensor > _HIGHEST_MASK
    return kept if kept.any() and 64 * float(tensor[kept].abs().max()) < -low else None


def largest(tensor: Any) -> float:
    """The largest magnitude, but for what stands for infinity."""
    if not tensor.numel():
        return 0.0
    low, high = map(float, torch.aminmax(tensor))
    if low < _HIGHEST_MASK and (kept := _unmasked(tensor)) is not None:
        return largest(tensor[kept])
    if (top := max(-low, high)) < _HUGE:
        return top
    sizes = tensor.abs()
    return float(torch.where(sizes < _HUGE, sizes, 0).max())


def size_of(tensor: Any, least: float = 0.0) -> Any:
    """What its rounding errors are relative to: its largest magnitude, and at a mask that mask."""
    wide = numbers(tensor)
    size = max(largest(wide), least)
    if _unmasked(wide) is None:
        return size
    return wide.abs().nan_to_num_(0, 0).clamp_(min=size)


def upper_quartile(sizes: Any, of: Any) -> float:
    """Among the elements at which the tensor `of` holds no mask."""
    flat = sizes.reshape(-1) if (kept := _unmasked(numbers(of))) is None else sizes[kept]
    # An odd stride, which fits no usual axis.
    sample = flat[:: (flat.numel() // _SAMPLE) | 1]
    return float(sample.nan_to_num(0, 0).quantile(0.75)) if sample.numel() else 0.0


def is_whole(tensor: Any) -> bool:
    head = tensor.reshape(-1)[:64]
    return bool(torch.equal(head, head.floor()) and torch.equal(tensor, tensor.floor()))


def gap(a: Any, b: Any) -> Any:
    """|a - b|, and 0 where that is not finite."""
    return (numbers(a) - numbers(b)).abs_().nan_to_num_(0, 0)


def is_nearer(a: Any, b: Any, share: float) -> bool:
    """A quick screen: whether no gap exceeds that share of a's largest element. Tensors that are
    not finite fail it, and so do those of two types."""
    if a.dtype != b.dtype or a.dtype not in (torch.float32, torch.float64) or not a.numel():
        return False
    low, high = torch.aminmax(a - b.to(a.device))
    return bool(torch.maximum(-low, high) <= share * largest(a))


def to_array(tensor: Any) -> Array:
    """It may be the tensor's own memory. Types that NumPy lacks become float32."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.is_floating_point() and tensor.itemsize < 4:
        tensor = tensor.float()
    # Not numpy(), after which a storage refuses to be resized.
    return np.from_dlpack(tensor.detach().cpu().contiguous())


def narrow_type(tensor: Any) -> str | None:
    """The name of a type that to_array does not keep."""
    narrow = tensor.is_floating_point() and tensor.itemsize < 4
    return str(tensor.dtype).removeprefix("torch.") if narrow else None


def mismatch(a: Any, b: Any, bound: Any) -> _native.Finding | None:
    """The judge's word on two tensors of one shape. `bound` is a number or a tensor."""
    if is_float(a.dtype) or is_float(b.dtype):
        a, b = numbers(a), numbers(b)
    else:
        a, b = a.to(torch.int64), b.to(torch.int64)
    bound = torch.as_tensor(bound, dtype=torch.float64).nan_to_num(0, 0)
    return _native.judge_call(to_array(a), to_array(b), to_array(bound), _native.FloatType())[0]
