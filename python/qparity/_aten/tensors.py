"""Tensors as rows of storage, and as the judge takes them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from qparity._arrays import Array
from qparity._aten.widen import wide_type
from qparity._calls import arrays
from qparity._keys import escaped
from qparity._trace import Geometry, Held, Point, Ref, Version
from qparity._types import DType, declare, epsilon_of

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """For work of ours in the middle of the user's step."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        with torch._C._DisableAutocast(), torch.no_grad():
            yield


@dataclasses.dataclass(eq=False)
class Handle:
    """Among a call's arguments, for a ScriptObject such as packed weights, which refuses `==`."""

    target: Any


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
    # A rank's part of a tensor goes by the tensor's own name.
    unnamed = type(tensor).__name__ in ("DTensor", "AsyncCollectiveTensor")
    for name in flatten()[0] if flatten else list(vars(tensor)):
        if isinstance(inner := getattr(tensor, name), torch.Tensor):
            prefix = "" if unnamed else f".{name}"
            yield from ((prefix + suffix, each) for suffix, each in parts(inner))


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


@functools.cache
def type_of(dtype: Any) -> DType:
    numbers: tuple[float, ...] = ()
    # A type that packs several floats into a byte has none.
    with contextlib.suppress(NotImplementedError):
        if is_float(dtype):
            limits = torch.finfo(dtype)
            numbers = limits.eps, limits.tiny, limits.max
    name = str(dtype).removeprefix("torch.")
    return declare(DType(name, dtype.itemsize, dtype.is_floating_point, dtype.is_complex, *numbers))


def torch_type(dtype: DType) -> Any:
    return getattr(torch, dtype.name)


def geometry_of(tensor: Any) -> Geometry:
    return Geometry(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.is_conj())


def ref_to(tensor: Any, version: Version) -> Ref:
    return ref_in(version, type_of(tensor.dtype), geometry_of(tensor) if is_dense(tensor) else None)


def ref_in(version: Version, dtype: DType, geometry: Geometry | None) -> Ref:
    return Ref(version, dtype, geometry, None if dtype == version.dtype else _reinterpreted_row)


def row_of(tensor: Any, dtype: Any) -> Any:
    """All of a tensor's storage. Autograd does not notice what is written to it."""
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())


def reinterpreted(flat: Any, stored: DType, read: DType) -> Any:
    """`flat` stands for a storage of the type `stored`, and may have been widened."""
    if stored == read:
        return flat
    dtype, wanted = torch_type(stored), torch_type(read)
    if flat.dtype == dtype:
        return flat.view(wanted)
    if dtype.is_complex != wanted.is_complex and dtype.to_real() == wanted.to_real():
        return flat.view(wide_type(wanted))
    return flat.to(dtype).view(wanted).to(wide_type(wanted))


def _reinterpreted_row(row: Array, stored: DType, read: DType) -> Array:
    with unseen():
        return to_array(reinterpreted(from_row(row, "cpu"), stored, read))


def view(flat: Any, ref: Ref, dtype: DType | None = None) -> Any:
    """The tensor that `ref` makes of its version's content."""
    if ref.geometry is None:
        return flat
    flat = reinterpreted(flat, dtype or ref.version.dtype, ref.dtype)
    tensor = flat.as_strided(*ref.geometry[:3])
    return tensor.conj() if ref.geometry.conjugate else tensor


def real_value(point: Point) -> Any:
    """What the side itself computed."""
    if point.ref is not None and not isinstance(point.ref.version.held, HeldTensor):
        return torch.from_numpy(np.array(point.value())).to(torch_type(point.dtype()))
    if point.own is not None or point.ref is None:
        return point.own
    assert point.ref.version.held is not None
    return view(point.ref.version.held.flat, point.ref)


def fitted(theirs: Any, own: Any, transposed: bool, mixed: bool) -> Any:
    """One side's tensor in the other's shape, or None. Between `mixed` types, each type's lowest
    number stands for the same infinity."""
    if not arrays.fits(theirs.shape, own.shape, transposed):
        return None
    if transposed and theirs.ndim == 2:
        theirs = theirs.T
    if theirs.shape != own.shape:
        theirs = theirs.reshape(own.shape)
    if mixed and own.numel() and all(epsilon_of(type_of(each.dtype)) for each in (own, theirs)):
        if not (own.is_complex() or theirs.is_complex()) and own.min() <= arrays.LOWEST_HALF:
            theirs = theirs.to(own.device)
            return torch.where(_is_mask(own) & _is_mask(theirs), own, theirs)
    return theirs


def _is_mask(tensor: Any) -> Any:
    """Which elements stand for minus infinity."""
    wide = tensor.double()
    return ((wide <= -arrays.HUGE) | (wide == arrays.LOWEST_HALF)) & wide.isfinite()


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


def largest(tensor: Any) -> float:
    return arrays.largest(to_array(tensor))


def to_array(tensor: Any) -> Array:
    """It may be the tensor's own memory. A float that is narrower becomes float32."""
    if is_float(tensor.dtype) and tensor.dtype.to_real().itemsize < 4:
        tensor = tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
    # Not numpy(), after which a storage refuses to be resized.
    return np.from_dlpack(tensor.detach().cpu().resolve_conj().resolve_neg())


def to_row(flat: Any) -> Any:
    """As the judge takes it. What is no row of a storage stays a tensor."""
    return to_array(flat.contiguous()) if is_dense(flat) and flat.ndim == 1 else flat


def from_row(row: Any, device: str) -> Any:
    if not arrays.is_dense(row):
        return row
    # Older versions of DLPack give read-only arrays, at which PyTorch warns.
    return torch.from_numpy(row if row.flags.writeable else row.copy()).to(device)


class HeldTensor(Held):
    """It stays in its own type and on its device until the judge looks at it."""

    __slots__ = ()

    def row(self) -> Any:
        with unseen():
            return to_row(self.flat)

    def read(self, ref: Ref) -> Array:
        with unseen():
            return to_array(view(self.flat, ref))

    def array_of(self, content: Any) -> Array:
        if isinstance(content, np.ndarray):
            return content
        with unseen():
            return to_array(content if is_dense(content) else densified(content))
