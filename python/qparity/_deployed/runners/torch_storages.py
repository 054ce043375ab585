"""The value that each of PyTorch's tensors has at the moment, through views and writes in place."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from qparity._arrays import FLOAT32_EPSILON, Array
from qparity._aten import tensors
from qparity._deployed.graph import Kind, Op, Value
from qparity._deployed.tracer import Tracer

# A larger constant is not remembered for its own sake, so that its memory can be used again.
_SMALL = 1 << 16


class _Geometry(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: Any

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda axis: -self.stride[axis])

    def span(self) -> int:
        steps = zip(self.shape, self.stride, strict=True)
        return self.size and 1 + sum((count - 1) * step for count, step in steps)

    def is_in_order(self) -> bool:
        steps = [step for count, step in zip(self.shape, self.stride, strict=True) if count > 1]
        return self.span() == self.size and steps == sorted(steps, reverse=True)


def _geometry(tensor: Any) -> _Geometry:
    return _Geometry(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype)


def to_array(tensor: Any) -> Array:
    """Its own memory, if NumPy has its type."""
    with tensors.unseen():
        return tensors.to_array(tensor.dequantize() if tensor.is_quantized else tensor)


def epsilon_of(tensor: Any) -> float:
    # A cast to float8 is a quantizer, and what it gives is exact.
    if tensor.is_quantized or (tensor.is_floating_point() and tensor.itemsize == 1):
        return FLOAT32_EPSILON
    return float(torch.finfo(tensor.dtype).eps) if tensor.is_floating_point() else 0.0


def new_value(tensor: Any) -> Value:
    if tensor.is_complex():
        raise TypeError("complex numbers have no rules here")
    # The tensor's own shape may change in place.
    alias = tensor.detach()
    return Value(tuple(tensor.shape), epsilon_of(tensor), lambda: to_array(alias))


def _viewer(base: _Geometry, part: _Geometry) -> Callable[[Array], Array]:
    if base.is_in_order() and part.is_in_order() and base.size == part.size:
        return lambda array: array.reshape(part.shape)
    axes = [*zip(base.shape, base.stride, strict=True)]
    wanted = [*zip(part.shape, part.stride, strict=True)]
    if sorted(axes) == sorted(wanted) and len(set(axes)) == len(axes):
        order = list(map(axes.index, wanted))
        return lambda array: array.transpose(order)

    def view(array: Array) -> Array:
        flat = np.ascontiguousarray(array.transpose(base.order())).reshape(-1)
        strides = [step * flat.itemsize for step in part.stride]
        return np.lib.stride_tricks.as_strided(
            flat[part.offset - base.offset :], part.shape, strides
        )

    return view


@dataclasses.dataclass
class _Storage:
    # Keeps its address from being used again, and not its memory.
    weak: Any
    # What covers all that is known of it, if anything does.
    base: _Geometry | None = None
    values: dict[_Geometry, Value] = dataclasses.field(default_factory=dict)


class Storages:
    def __init__(self, tracer: Tracer, leaf: Callable[[Any], Value]) -> None:
        """`leaf` gives the value of a tensor that no op has made."""
        self._tracer, self._leaf = tracer, leaf
        self._known: dict[int, _Storage] = {}
        # By its id, a constant of which views were read. It is kept so that the id stays its own.
        self._wholes: dict[int, tuple[Any, Value]] = {}

    def _of(self, tensor: Any) -> _Storage | None:
        found = self._known.get(tensor.untyped_storage()._cdata)
        if found is not None and found.base is not None and found.values[found.base].load is None:
            return None
        return found

    def is_data(self, tensor: Any) -> bool:
        found = self._of(tensor)
        return (
            found is not None and found.base is not None and not found.values[found.base].constant
        )

    def knows(self, tensor: Any) -> bool:
        return self._of(tensor) is not None

    def bind(self, tensor: Any, value: Value) -> None:
        geometry, storage = _geometry(tensor), tensor.untyped_storage()
        self._known[storage._cdata] = _Storage(StorageWeakRef(storage), geometry, {geometry: value})

    def value(self, tensor: Any) -> Value:
        geometry, found = _geometry(tensor), self._of(tensor)
        if found is not None and (known := found.values.get(geometry)) is not None and known.load:
            return known
        if found is None or found.base is None:
            value = self._leaf(tensor)
            base = tensor._base if self._tracer.whole and not tensor.is_quantized else None
            if base is not None and base.dtype == tensor.dtype:
                value.part_of = self._whole_constant(base)
            self._tracer.read.add(tensor.untyped_storage()._cdata)
            if found is None and (value.size <= _SMALL or self._tracer.whole):
                storage = tensor.untyped_storage()
                found = self._known[storage._cdata] = _Storage(StorageWeakRef(storage))
        elif geometry.dtype != found.base.dtype or found.base.span() != found.base.size:
            op = Op("aten.view", Kind.OTHER, [found.values[found.base]])
            value = self._tracer.add(op, new_value(tensor))
        else:
            view = _viewer(found.base, geometry)
            value = self._tracer.view(found.values[found.base], geometry.shape, view)
        if found is not None:
            found.values[geometry] = value
        return value

    def _whole_constant(self, base: Any) -> Value:
        if id(base) not in self._wholes:
            self._wholes[id(base)] = base, self._leaf(base)
        return self._wholes[id(base)][1]

    def protect(self, tensor: Any) -> None:
        """Before it is written to."""
        found = self._of(tensor)
        for geometry, value in found.values.items() if found else ():
            if found and found.base in (None, geometry) and value.load is not None:
                value.hold(value.array.copy(order="K"))
            elif value.load is not None:
                value.reload()

    def forget(self, tensor: Any) -> None:
        self._known.pop(tensor.untyped_storage()._cdata, None)

    def whole_of(self, tensor: Any) -> tuple[Any, Value] | None:
        """Before a write to a part of a storage: a tensor of all of it, and its present value."""
        found, geometry = self._of(tensor), _geometry(tensor)
        count = tensor.untyped_storage().nbytes() // tensor.itemsize
        base = found.base if found and found.base else _Geometry((count,), (1,), 0, tensor.dtype)
        if geometry.size >= base.size:
            return None
        whole = tensor.detach().as_strided(base.shape, base.stride, base.offset)
        if found is None or found.base is None:
            self.protect(tensor)
            self.bind(whole, self._leaf(whole))
        return whole, self.value(whole)

    def write_part(self, whole: Any, before: Value, tensor: Any, part: Value) -> None:
        base, geometry = _geometry(whole), _geometry(tensor)
        if part.load is not None:
            part.hold(part.array.copy())

        def again(arrays: list[Array]) -> list[Array]:
            result = np.array(arrays[0].transpose(base.order()), order="C")
            strides = [step * result.itemsize for step in geometry.stride]
            flat = result.reshape(-1)[geometry.offset - base.offset :]
            np.lib.stride_tricks.as_strided(flat, geometry.shape, strides)[...] = arrays[1]
            return [result.transpose(np.argsort(base.order()))]

        value = new_value(whole)
        value.hidden = True
        self.bind(whole, self._tracer.add(Op("", Kind.MOVE, [before, part], again), value))
