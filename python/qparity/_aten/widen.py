"""Runs an ATen op in float64. `model.double()` cannot: models cast inside, and assert on types."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

# In place of PyTorch's default type, which all threads share.
_is_wide = contextvars.ContextVar("is_wide", default=False)


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """Surrounds arithmetic of ours, which no mode, autocast or autograd of the user's may see."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """Within it, `call` works as if the default type were float64."""
    token = _is_wide.set(True)
    try:
        with apart():
            yield
    finally:
        _is_wide.reset(token)


def call(
    op: Any, args: Any, kwargs: dict[str, Any], apply: Callable[..., Any] | None = None
) -> Any:
    """The default type decides where an op makes floats out of none: of integers, or of nothing."""
    result = op(*args, **kwargs) if apply is None else apply(op, args, kwargs)
    if not _is_wide.get() or not _has_floats(result):
        return result
    schema = op._schema.arguments
    named = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    outs = {each.name for each in schema if each.is_out}
    if named.get("dtype") or any(_has_floats(v) for k, v in named.items() if k not in outs):
        return result
    if any(each.name == "dtype" and each.kwarg_only for each in schema):
        return op(*args, **kwargs | {"dtype": wide_type(result.dtype)})
    return op(*map(_as_floats, args), **kwargs)


def _has_floats(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_has_floats, value))
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _as_floats(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return list(map(_as_floats, value))
    return value.double() if torch.is_tensor(value) and not value.is_quantized else value


def wide_type(dtype: Any) -> Any:
    if dtype.is_floating_point:
        return torch.float64
    return torch.complex128 if dtype.is_complex else dtype


def widened(value: Any) -> Any:
    """An argument of a call. A tensor that is wide already is not copied."""
    if isinstance(value, torch.Tensor):
        return value.to(wide_type(value.dtype))
    if isinstance(value, torch.dtype):
        return wide_type(value)
    if isinstance(value, (list, tuple)):
        return [widened(each) for each in value]
    return value
