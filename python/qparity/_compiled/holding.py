"""Holds a tensor to its span."""

from __future__ import annotations

from typing import Any

import torch

from qparity import _native
from qparity._aten import tensors
from qparity._aten.oracles.judging import judge
from qparity._compiled.spans import Span, parts
from qparity._trace import Examined

_TINY = torch.finfo(torch.float32).tiny
_SAMPLE = 4096
_FEW = 64


def outside(value: Any, span: Span) -> Examined:
    """With the smallest error that would have shown."""
    if value.shape != span.low.shape:
        return judge(value, tensors.to_array(span.low), 0.0, "kernel")
    if value.is_complex():
        return outside(parts(value), span.mapped(parts))
    wide, low, high = (each.double() for each in (value, span.low, span.high))
    if value.is_floating_point():
        wrong = (wide < low - _TINY) | (wide > high + _TINY)
        wrong |= wide.isnan() & (low + high).isfinite()
    else:
        wrong = (value < span.low) | (value > span.high)
    if not (found := bool(wrong.any())):
        step = (value.numel() // _SAMPLE) | 1
        value, wide, low, high = (each.reshape(-1)[::step] for each in (value, wide, low, high))
        wrong = torch.zeros_like(value, dtype=torch.bool)
    bounded = (high - low).isfinite()
    edge = torch.where(wide < low, low, high)
    middle = torch.where(bounded, (low + high) / 2, torch.where(wrong, edge, wide))
    radius = torch.where(bounded, (high - low) / 2, ~wrong * torch.full_like(low, 1e300))
    if found:
        # The judge would let a value pass that is a rounding of one in the span.
        value, middle = wide, torch.where(wrong, middle, wide)
    elif not value.is_floating_point():
        return Examined("kernel")
    examined = judge(value, tensors.to_array(middle), tensors.to_array(radius), "kernel")
    if not found:
        examined.finding = None
    elif examined.finding is None:
        examined.finding = _native.Finding("an element is not what the graph's ops give")
    return examined


def is_unchecked(value: Any, unknown: Any) -> bool:
    if not value.is_floating_point():
        # Ties among indices are common, and their values are held to their own spans.
        return unknown.numel() > _FEW and bool(unknown.all())
    return 2 * int((unknown & ~value.isnan()).sum()) > int(unknown.numel())
