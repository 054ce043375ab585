"""What a span leaves open, sample runs of a kernel's ops may settle.

A span says nothing of a NaN, and lets every near-tie fall either way. But some ties are none, such
as x + (round(x) - x) against the top level: they fall one way whatever the last digits of x.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from qparity import _native
from qparity._aten import evaluate, tensors
from qparity._aten.ops import facts_of
from qparity._aten.oracles.judging import judge
from qparity._calls import arrays, budget
from qparity._compiled import pointwise
from qparity._compiled.execution import Stored
from qparity._compiled.spans import Span, hull
from qparity._trace import Call, Version

# In epsilons of float32, each with both signs. A half type gets the square root.
_SHAKES = (16, 16, 64, 64, 256, 256)
# Below this share of the largest element, a difference comes from no choice.
_FLOOR = 2.0**-14


class Samples:
    def __init__(self, region: list[Call], rows: dict[Version, Any], stored: Stored) -> None:
        self._region, self._rows, self._stored = region, rows, stored
        versions = [*rows, *(version for call in region for version in call.outputs)]
        self._half = any(v.dtype.is_floating_point and v.dtype.itemsize < 4 for v in versions)
        self._plain, self._meets_nan = self._run(0, 0)

    def finding(self, span: Span) -> _native.Finding | None:
        """For a tensor that lies in its span."""
        value = self._stored.value
        if self._meets_nan:
            return self._against_all(span.unknown() if self._half else None)
        # Eager's half types round after each op, so their choices say nothing of a kernel's.
        if self._half or not span.tied or not self._differs(value, Span.of(self._plain)).any():
            return None
        # A GPU fuses products into sums, which does move such ties.
        if value.is_cpu and (finding := self._against_all(None)) is not None:
            return finding
        with arrays.quietly():
            own, plain = tensors.to_array(value), tensors.to_array(self._plain)
            return budget.exceeded(own, plain, "eager's kernels")

    def unknown(self, span: Span) -> Any:
        """The elements that nothing bounds, and that are not what eager's kernels give either."""
        if self._meets_nan or (unknown := span.unknown()) is None:
            return None
        return unknown & self._differs(self._stored.value, Span.of(self._plain))

    def _differs(self, value: Any, span: Span) -> Any:
        if value.is_floating_point():
            share = 4 * torch.finfo(value.dtype).eps if self._half else _FLOOR
            span = span.plus_or_minus(8 * span.radius() + share * tensors.largest(self._plain))
        return (value < span.low) | (value > span.high) | (value.isnan() & span.middle().isfinite())

    def _against_all(self, where: Any) -> _native.Finding | None:
        value = self._stored.value
        values = [Span.of(self._plain).low]
        for seed, size in enumerate(_SHAKES):
            values += [Span.of(self._run(seed, sign * size)[0]).low for sign in (1, -1)]
        span = hull(values)
        if not value.is_floating_point():
            span = span.unknown_at(span.low != span.high)
        # Whether it is NaN or an infinity depends on the order of the operations.
        wrong = self._differs(value, span) | (torch.stack(values).isnan().all(0) & value.isfinite())
        if where is not None:
            wrong &= where
        expected = torch.where(wrong, values[0], Span.of(value).low)
        return judge(value, tensors.to_array(expected)).finding if wrong.any() else None

    def _run(self, seed: int, size: int) -> tuple[Any, bool]:
        generator = torch.Generator().manual_seed(seed)

        def shaken(row: Any, from_one: bool = False) -> Any:
            if not size or not row.is_floating_point() or row.dtype.itemsize == 1:
                return row
            # Arithmetic on levels is exact.
            if row.equal(row.round()) and not self._half:
                return row
            share = size if row.dtype.itemsize > 2 else math.copysign(abs(size) ** 0.5, size)
            noise = torch.rand(row.shape, generator=generator, dtype=torch.float64).to(row.device)
            noise = (2 * noise - 1) * (share * torch.finfo(row.dtype).eps)
            return (row * (1 + noise) + noise / 8 * from_one).to(row.dtype)

        rows = {version: shaken(row) for version, row in self._rows.items()}
        for call in self._region:
            name = facts_of(call.op).short.removesuffix("_")
            operands = {version: rows[version] for version in call.reads}
            results = evaluate.in_own_types(call, operands, evaluate.plainly)
            if self._half or name not in pointwise.ALWAYS_ALIKE:
                results = [shaken(each, name in pointwise.FROM_ONE) for each in results]
            rows |= zip(call.outputs, results, strict=True)
        nan = not size and any(x.is_floating_point() and x.isnan().any() for x in rows.values())
        return tensors.view(rows[self._stored.ref.version], self._stored.ref), nan
