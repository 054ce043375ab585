"""A near-tie may fall either way, but not nearly every one against eager's own choice."""

from __future__ import annotations

from typing import Any

from qparity import _native
from qparity._aten import evaluate, tensors
from qparity._calls import arrays, budget
from qparity._compiled.execution import Stored
from qparity._trace import Call, Version


def beyond_budget(
    region: list[Call], rows: dict[Version, Any], stored: Stored
) -> _native.Finding | None:
    """Eager's half types round after each op, so their choices say nothing of a kernel's."""
    versions = [*rows, *(version for call in region for version in call.outputs)]
    if any(each.dtype.is_floating_point and each.dtype.itemsize < 4 for each in versions):
        return None
    rows = dict(rows)
    for call in region:
        operands = {version: rows[version] for version in call.reads}
        results = evaluate.in_own_types(call, operands, evaluate.plainly)
        rows |= zip(call.outputs, results, strict=True)
    eager = tensors.to_array(tensors.view(rows[stored.ref.version], stored.ref))
    with arrays.quietly():
        return budget.exceeded(tensors.to_array(stored.value), eager, "eager's kernels")
