"""Runs an ATen op in float64. `model.double()` cannot: models cast inside, and assert on types."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes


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
    default = torch.get_default_dtype()
    with apart():
        torch.set_default_dtype(torch.float64)
        try:
            yield
        finally:
            torch.set_default_dtype(default)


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
