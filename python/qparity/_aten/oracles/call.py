"""One call: its arguments as they were before it, and what it returned or wrote."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from qparity._aten.oracles.arrays import HALVES
from qparity._aten.widen import apart

_RUNNING = ("running_mean", "running_var")
_WRITE_UNDECLARED = {
    "batch_norm",
    "instance_norm",
    "_batch_norm_impl_index",
    "native_batch_norm",
    "cudnn_batch_norm",
    "miopen_batch_norm",
    "batch_norm_update_stats",
    "batch_norm_gather_stats",
    "batch_norm_gather_stats_with_counts",
}


@dataclasses.dataclass(frozen=True)
class Signature:
    # The same for an op, its in-place form and its out= form.
    name: str
    positional: tuple[str, ...]
    defaults: dict[str, Any]
    outs: tuple[str, ...]
    written: tuple[str, ...]


@functools.cache
def signature(op: Any) -> Signature:
    name = op.overloadpacket.__name__
    arguments = op._schema.arguments
    written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write and not a.is_out]
    return Signature(
        name if name.endswith("__") else name.removesuffix("_"),
        tuple(a.name for a in arguments if not a.kwarg_only),
        {a.name: a.default_value for a in arguments if not a.is_out},
        tuple(a.name for a in arguments if a.is_out),
        _RUNNING if name in _WRITE_UNDECLARED else tuple(written),
    )


def leaves(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return [leaf for each in value for leaf in leaves(each)]
    return [value]


def tensors_in(value: Any) -> list[Any]:
    return [each for each in leaves(value) if isinstance(each, torch.Tensor)]


def map_tensors(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [map_tensors(change, each) for each in value]
    return change(value) if isinstance(value, torch.Tensor) else value


@dataclasses.dataclass
class Call:
    op: Any
    name: str
    # In the schema's order, without out= tensors.
    arguments: dict[str, Any]
    # What was returned, flat, with None where the op gave none.
    results: list[Any] = dataclasses.field(default_factory=list)
    # The arguments that the op writes, as they are after it.
    after: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def get(self, name: str, default: Any = None) -> Any:
        value = self.arguments.get(name)
        return default if value is None else value

    @property
    def result(self) -> Any:
        return self.results[0]

    @functools.cached_property
    def operands(self) -> list[Any]:
        return tensors_in(list(self.arguments.values()))

    @functools.cached_property
    def tensors(self) -> list[Any]:
        return self.operands + tensors_in(self.results)

    @property
    def on_cuda(self) -> bool:
        return any(each.is_cuda for each in self.tensors)

    @functools.cached_property
    def narrowest(self) -> Any:
        """The coarsest floating-point type among its tensors; None if there is none."""
        found = {each.dtype.to_real() for each in self.tensors}
        floats = [each for each in found if each.is_floating_point]
        return max(floats, key=lambda each: torch.finfo(each).eps, default=None)

    @property
    def in_half(self) -> bool:
        return self.narrowest in HALVES


def before(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """The call as it is about to be made. It holds the caller's own tensors."""
    known = signature(op)
    arguments = known.defaults | dict(zip(known.positional, args, strict=False)) | kwargs
    for name in known.outs:
        arguments.pop(name, None)
    return Call(op, known.name, arguments, after={name: arguments[name] for name in known.written})


def kept(call: Call, outs: list[Any]) -> Call:
    """With copies of the operands that lie in memory which the op will write."""
    targets = tensors_in([*call.after.values(), outs])
    if not targets:
        return call
    storages = {each.untyped_storage().data_ptr() for each in targets}

    def keep(tensor: Any) -> Any:
        return tensor.clone() if tensor.untyped_storage().data_ptr() in storages else tensor

    # Of these only the shape and the type matter.
    unread = "self" if call.name in ("copy", "zero", "fill") else None
    with apart():
        arguments = {
            name: value if name == unread else map_tensors(keep, value)
            for name, value in call.arguments.items()
        }
    return Call(call.op, call.name, arguments, after=call.after)
