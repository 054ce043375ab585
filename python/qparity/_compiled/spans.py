"""The interval that each element of a tensor may lie in, if a sound kernel computes it.

A fused kernel keeps its intermediate values to itself. So each of its ops gets a lowest and a
highest value in float64, which allow for every rounding that the kernel may make or leave out.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch

from qparity._aten import cuda
from qparity._aten.ops import by_name
from qparity._aten.widen import wide_type

HALVES = (torch.float16, torch.bfloat16)
_FLOAT32_MAX = torch.finfo(torch.float32).max


@dataclasses.dataclass(slots=True)
class Span:
    """Floats are float64, with NaN where nothing is known. Other types are their own, with their
    whole range there. `low` is `high` if every element is known exactly."""

    low: Any
    high: Any
    # Whether it comes from a mask with a near-tie, or from another choice with many.
    tied: bool = False

    @staticmethod
    def of(value: Any) -> Span:
        wide = value.to(wide_type(value.dtype))
        return Span(wide, wide)

    @property
    def exact(self) -> bool:
        return self.low is self.high

    def mapped(self, change: Callable[[Any], Any]) -> Span:
        low = change(self.low)
        return Span(low, low if self.exact else change(self.high), self.tied)

    def middle(self) -> Any:
        if self.exact or not self.low.is_floating_point():
            return self.low
        return (self.low + self.high).mul_(0.5)

    def radius(self) -> Any:
        return torch.where(self.low == self.high, 0, (self.high - self.low).mul_(0.5))

    def magnitude(self) -> Any:
        return self.low.abs() if self.exact else torch.maximum(self.low.abs(), self.high.abs())

    def unknown(self) -> Any:
        """Which elements are; None if none is."""
        if self.low.is_floating_point():
            if not self.low.isnan().any() and (self.exact or not self.high.isnan().any()):
                return None
            return self.low.isnan() | self.high.isnan()
        if self.exact or self.low.dtype == torch.bool or self.low.is_complex():
            return None
        limits = torch.iinfo(self.low.dtype)
        found = (self.low == limits.min) & (self.high == limits.max)
        return found if found.any() else None

    def unknown_at(self, mask: Any) -> Span:
        if mask is None or not mask.any():
            return self
        ends: tuple[Any, Any] = math.nan, math.nan
        if self.low.dtype == torch.bool:
            ends = False, True
        elif not self.low.is_floating_point():
            ends = torch.iinfo(self.low.dtype).min, torch.iinfo(self.low.dtype).max
        mask = mask.expand(self.low.shape)
        return Span(self.low.masked_fill(mask, ends[0]), self.high.masked_fill(mask, ends[1]))

    def plus_or_minus(self, error: Any) -> Span:
        if torch.is_tensor(error):
            # An infinity is exact.
            error = error.clamp(max=1e300)
        return Span(self.low - error, self.high + error, self.tied)

    def off_by(self, share: float) -> Span:
        return self.plus_or_minus(self.magnitude().mul_(share))

    def rounded(self, dtype: Any) -> Span:
        return self.mapped(lambda each: each.float().to(dtype).double())

    def maybe_rounded(self, dtype: Any) -> Span:
        """Rounding is monotonic, so this adds what it really does and not what it could."""
        if not self.low.is_floating_point():
            return Span(self.low.double(), self.high.double(), self.tied).maybe_rounded(dtype)
        low = self.low.to(dtype).double()
        high = low if self.exact else self.high.to(dtype).double()
        return Span(torch.minimum(low, self.low), torch.maximum(high, self.high), self.tied)

    def maybe_overflowed(self) -> Span:
        if not self.low.numel() or max(-self.low.min(), self.high.max()) <= _FLOAT32_MAX:
            return self
        low = self.low.masked_fill(self.low < -_FLOAT32_MAX, -math.inf)
        return Span(low, self.high.masked_fill(self.high > _FLOAT32_MAX, math.inf), self.tied)


def parts(value: Any) -> Any:
    """A complex number has a span for each."""
    return torch.view_as_real(value.resolve_conj()) if value.is_complex() else value


def hull(values: list[Any]) -> Span:
    low = high = values[0]
    for each in values[1:]:
        low, high = torch.minimum(low, each), torch.maximum(high, each)
    return Span(low, high)


def epsilon_in(dtype: Any) -> float:
    """Of the type that a kernel works in. Our own float64 is no better than the kernel's."""
    return 2.0**-49 if dtype == torch.float64 else 2.0**-23


@dataclasses.dataclass
class Operation:
    """A call that writes to none of its operands, with a Span for each tensor."""

    op: Any
    name: str
    arguments: dict[str, Any]
    # The types that its tensors really have: by argument, and those of its results.
    types: dict[str, Any]
    results: list[Any]
    # Whether to allow for the drift of long sums too: slow, and seldom needed.
    careful: bool = False

    def spans(self) -> list[Span]:
        """Of its tensors. A number that may be rounded has one too."""
        leaves = (x for v in self.arguments.values() for x in (v if isinstance(v, list) else [v]))
        return [each for each in leaves if isinstance(each, Span) and torch.is_tensor(each.low)]

    def at(self, pick: Callable[[Span], Any], /, **given: Any) -> Any:
        """The op's result for one tensor out of each span."""

        def value(each: Any) -> Any:
            if isinstance(each, list):
                return list(map(value, each))
            return pick(each) if isinstance(each, Span) else each

        named = {k: given[k] if k in given else value(v) for k, v in self.arguments.items()}
        cuda.refuse_like_a_cpu(self.op, (), named)
        return by_name(self.op, named)

    def rising(self) -> Span:
        """For an op whose result never falls where an operand rises."""
        low = self.at(lambda span: span.low)
        exact = all(each.exact for each in self.spans())
        exact &= all(each.exact for each in self.arguments.values() if isinstance(each, Span))
        return Span(low, low if exact else self.at(lambda span: span.high))
