"""What an op's schema and tags say of it, and what they leave out."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch

from qparity._aten import widen

_EMPTY = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty"}
_EMPTY |= {"new_empty_strided"}
_OVERWRITING = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}
# They replace some elements of their first operand, which may so be an empty tensor.
_FILLING = {"index_put", "_index_put_impl", "index_copy", "scatter"}
# They take only the shape and the type of their first operand.
_SHAPED_LIKE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_UNDECLARED_WRITES = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
# The shapes of later calls depend on these ops' first operands, or on their masks.
_COUNTING = {"nonzero", "_unique2", "unique_dim", "unique_consecutive", "bincount"}
_COUNTING |= {"repeat_interleave"}
_MASKED = {"index", "masked_select", "masked_scatter", "masked_scatter_"}
_MASKED |= {"index_put", "index_put_", "_index_put_impl_"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@dataclasses.dataclass(frozen=True)
class Facts:
    # "aten.floor", and "floor" if it is ATen's.
    name: str
    short: str
    arguments: tuple[str, ...]
    defaults: dict[str, Any]
    is_view: bool
    # It reaches us whole only in inference mode.
    is_composite: bool
    is_empty: bool
    fills: bool
    may_draw: bool
    # A second run would wait for other processes.
    is_collective: bool
    # The arguments that it changes, and those whose values it does not look at.
    writes: tuple[str, ...]
    ignores: tuple[str, ...]

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**self.defaults, **dict(zip(self.arguments, args, strict=False)), **kwargs}

    def written(self, named: dict[str, Any]) -> tuple[str, ...]:
        if self.short in _UNDECLARED_WRITES and named["training"]:
            return (*self.writes, "running_mean", "running_var")
        return self.writes

    def counted(self, named: dict[str, Any]) -> list[Any]:
        """The operands whose values decide a shape."""
        if self.short in _COUNTING:
            return tensors_in(named[self.arguments[0]])
        if self.short not in _MASKED or getattr(named.get("values"), "ndim", 1) == 0:
            return []
        masks = tensors_in(named.get("indices") or named.get("mask"))
        return [each for each in masks if each.dtype == torch.bool]

    def draws(self, named: dict[str, Any]) -> bool:
        switches = ("dropout_p", "dropout", "train", "training")
        return self.may_draw and all(named.get(each) != 0 for each in switches)


@functools.cache
def facts_of(op: Any) -> Facts:
    schema = op._schema
    name = schema.name.replace("::", ".")
    short = name.removeprefix("aten.")
    names = tuple(each.name for each in schema.arguments)
    writes = tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write)
    may_draw = torch.Tag.nondeterministic_seeded in op.tags
    ignores = tuple(each.name for each in schema.arguments if each.is_out)
    drawn_into = may_draw and (short.endswith("_like") or writes == names[:1])
    if short in _OVERWRITING | _SHAPED_LIKE | _EMPTY or (drawn_into and "rrelu" not in short):
        ignores += names[:1]
    return Facts(
        name=name,
        short=short,
        arguments=names,
        defaults={a.name: a.default_value for a in schema.arguments if a.has_default_value()},
        is_view=op.is_view or torch.Tag.inplace_view in op.tags or short == "_unsafe_view",
        is_composite=torch._C._dispatch_has_kernel(op.name())
        and op.has_kernel_for_dispatch_key(_COMPOSITE)
        and not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU),
        is_empty=short in _EMPTY,
        fills=short.removesuffix("_") in _FILLING,
        may_draw=may_draw,
        is_collective="c10d" in name or name == "_dtensor.shard_dim_alltoall",
        writes=writes,
        ignores=ignores,
    )


def by_name(op: Any, arguments: dict[str, Any]) -> Any:
    """Calls it. Python would take the keyword `self` for its own."""
    named = facts_of(op).defaults | arguments
    args = [named.pop(each.name) for each in op._schema.arguments if not each.kwarg_only]
    return widen.call(op, args, named)


def decompose(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """By the kernel that would have run, which `op.decompose` need not pick."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, (list, tuple)):
        return [tensor for each in value for tensor in tensors_in(each)]
    return []


def results_in(value: Any) -> list[Any]:
    """With the results that are None, so that each keeps its position."""
    if isinstance(value, (list, tuple)):
        return [result for each in value for result in results_in(each)]
    return [value]
