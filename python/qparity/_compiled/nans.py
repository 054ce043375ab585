"""A span says nothing of a NaN, nor of what ops make of one. Sample runs of those ops do."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from qparity._aten import evaluate, tensors
from qparity._compiled.execution import Stored
from qparity._compiled.spans import HALVES, Span, hull
from qparity._trace import Call, Version

_PAIRS = 3


@dataclasses.dataclass
class Samples:
    span: Span
    # The elements that are NaN in every sample.
    nan: Any


def sampled(
    region: list[Call], rows: dict[Version, Any], stored: Stored, span: Span
) -> Samples | None:
    """The span, with what the samples agree on. None if the ops meet no NaN."""
    if (unknown := span.unknown()) is None:
        return None
    plain, met = _run(region, rows, stored, 0, 0)
    if not met:
        return None
    shaken = (_run(region, rows, stored, seed, s)[0] for seed in range(_PAIRS) for s in (1, -1))
    values = [Span.of(each).low for each in (plain, *shaken)]
    found = hull(values)
    nan = torch.stack(values).isnan().all(0) & unknown
    if plain.is_floating_point():
        found = found.plus_or_minus(8 * found.radius()).off_by(_shake(plain.dtype))
    else:
        found = found.unknown_at(found.low != found.high)
    low, high = (
        torch.where(unknown, found.low, span.low),
        torch.where(unknown, found.high, span.high),
    )
    return Samples(Span(low, high), nan)


def _shake(dtype: Any) -> float:
    return float(torch.finfo(dtype).eps) * (4 if dtype in HALVES else 64)


def _run(
    region: list[Call], rows: dict[Version, Any], stored: Stored, seed: int, sign: int
) -> tuple[Any, bool]:
    generator, rows = torch.Generator().manual_seed(seed), dict(rows)

    def shaken(row: Any) -> Any:
        if not sign or not row.is_floating_point() or row.dtype.itemsize == 1:
            return row
        noise = torch.rand(row.shape, generator=generator, dtype=torch.float64).to(row.device)
        return (row * (1 + (2 * noise - 1) * (sign * _shake(row.dtype)))).to(row.dtype)

    for call in region:
        operands = {version: shaken(rows[version]) for version in call.reads}
        results = evaluate.in_own_types(call, operands, evaluate.plainly)
        rows |= zip(call.outputs, results, strict=True)
    met = any(each.is_floating_point() and bool(each.isnan().any()) for each in rows.values())
    return tensors.view(rows[stored.ref.version], stored.ref), met
