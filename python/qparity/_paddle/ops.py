"""Paddle's ops, in one form for dygraph mode and for programs, and how to make a call of one."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.base import core

from qparity._paddle import tensors
from qparity._trace import Call, Ref
from qparity._types import Device, DType, dtype_named

PREFIX = "pd_op."
_ARGUMENTS: dict[str, list[str]] = core.eager.ops.get_core_ops_args_info()
_TYPES: dict[str, list[str]] = core.eager.ops.get_core_ops_args_type_info()
# They change their running statistics, though their names do not say so.
_UNDECLARED_WRITES = ("batch_norm", "sync_batch_norm", "fused_batch_norm_act")
_DRAWS = ("uniform", "gaussian", "truncated_gaussian", "randint", "randperm", "bernoulli")
_DRAWS_AROUND = ("multinomial", "poisson", "exponential", "binomial", "standard_gamma", "dirichlet")
_DRAWS_INSIDE = ("rrelu", "gumbel_softmax", "fused_dropout_add")


@dataclasses.dataclass(frozen=True)
class Op:
    name: str
    function: Callable[..., Any] = dataclasses.field(compare=False)
    # What else tells it from others of its name.
    variant: Any = None
    # The names of its positional arguments, where they are known.
    arguments: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    # It stands for a gradient's kernel that ran unseen.
    made_up: bool = dataclasses.field(default=False, compare=False)

    @functools.cached_property
    def writes(self) -> bool:
        return self.name.endswith("_") or self.name in _UNDECLARED_WRITES

    @functools.cached_property
    def draws(self) -> bool:
        return self.name.startswith(_DRAWS + _DRAWS_AROUND + _DRAWS_INSIDE) and (
            not self.name.endswith("_grad")
        )


def op_named(name: str, function: Callable[..., Any] | None = None) -> Op:
    return Op(name, function or getattr(core.eager.ops, name), None, declared(name)[0])


def declared(name: str) -> tuple[tuple[str, ...], set[str]]:
    """The arguments' names, and those that are no tensors. For some ops Paddle lists the arguments
    of the sparse op of that name instead."""
    names = _ARGUMENTS.get(name, [])
    plain = {each for each, kind in zip(names, _TYPES.get(name, []), strict=True) if not kind}
    return tuple(names), plain


class Unset(NamedTuple):
    """A tensor with no values, such as one that an op is to fill."""

    dtype: DType


class Slice(NamedTuple):
    """Python's own cannot be hashed."""

    start: Any
    stop: Any
    step: Any


def as_float32(number: float) -> float:
    """What a kernel makes of a constant, in the digits that were typed if they are few."""
    with np.errstate(over="ignore"):
        single = np.float32(number)
    typed = float(f"{single:.4g}")
    return number if math.isinf(single) else typed if np.float32(typed) == single else float(single)


def plain(value: Any, ref_of: Callable[[Any], Any], single: bool) -> Any:
    """An argument as a Call holds it. With `single`, the kernel works in float32 or less."""
    kind = type(value)
    if kind in (int, bool, str, Ref) or value is None:
        return value
    if kind in (list, tuple):
        return tuple([plain(each, ref_of, single) for each in value])
    if tensors.is_tensor(value):
        return ref_of(value)
    if isinstance(value, (float, np.floating)):
        return as_float32(float(value)) if single else float(value)
    if isinstance(value, (np.integer, np.bool_)):
        return value.item()
    if isinstance(value, (core.DataType, core.VarDesc.VarType)):
        return None if value.name == "UNDEFINED" else tensors.dtype_of(value)
    if isinstance(value, (core.Place, core.CPUPlace)):
        return Device("cpu")
    if isinstance(value, (list, tuple)):
        return plain(list(value), ref_of, single)
    if kind is slice:
        return Slice(*(_index(each) for each in (value.start, value.stop, value.step)))
    return value


def _index(value: Any) -> Any:
    return int(tensors.to_array(value).item()) if tensors.is_tensor(value) else value


def flattened(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple):
        for each in value:
            yield from flattened(each)
    else:
        yield value


def refs_in(call: Call) -> list[Ref]:
    return [each for each in call.leaves() if isinstance(each, Ref)]


def named(call: Call) -> dict[str, Any]:
    """By position where a name is not known."""
    names = dict(enumerate(call.op.arguments))
    return {names.get(at, str(at)): each for at, each in enumerate(call.args)} | call.kwargs


def apply(
    call: Call, operand: Callable[[Ref], Any], cast: Callable[[DType], DType] = lambda each: each
) -> tuple[list[Any], list[Any]]:
    """Gives the results, and the operands as the op has left them."""
    operands: list[Any] = []

    def native(value: Any) -> Any:
        if type(value) is tuple:
            return [native(each) for each in value]
        if isinstance(value, Ref):
            operands.append(operand(value))
            return operands[-1]
        if isinstance(value, DType):
            return getattr(paddle, cast(value).name)
        if isinstance(value, Unset):
            return tensors.to_tensor(np.zeros(0), cast(value.dtype))
        if isinstance(value, Slice):
            return slice(*value)
        return tensors.CPU if isinstance(value, Device) else value

    args = native(call.args)
    kwargs = {name: native(each) for name, each in call.kwargs.items()}
    if isinstance(kwargs.get("dtype"), str):
        kwargs["dtype"] = native(dtype_named(kwargs["dtype"]))
    with paddle.no_grad():
        return list(flattened(call.op.function(*args, **kwargs))), operands


def outputs_of(call: Call, results: list[Any], operands: list[Any]) -> list[Any]:
    """In `call.made`, an operand that was changed has a position from -1 downwards."""
    return [results[at] if at >= 0 else operands[-1 - at] for at, _ in call.made]


def _masked(x: Any, mask: Any, rate: float, mode: str) -> Any:
    kept = x * mask.astype(x.dtype)
    return kept / (1 - rate) if mode == "upscale_in_train" and rate < 1 else kept


def _same(x: Any) -> Any:
    return x


# Dropout once its mask is drawn, and a value under another version.
DROPOUT = Op("dropout", _masked, "given its mask", ("x", "mask", "p", "mode"))
MOVE = Op("assign", _same, "move")
