"""How much the ordinary integer quantizers lose at the ends of their grids."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from qparity._evidence.quantizers import quantizers_in
from qparity._evidence.values import Values
from qparity._trace import Call, Ref, Run


def integer_shares(run: Run, known: set[Call]) -> Iterator[tuple[str, int, int, int]]:
    """Each one's layer, and its values: all, those that overflow and those that become 0. Those
    that round in one of the `known` calls are left out."""
    calls = run.forward_calls()
    found = [each for each in quantizers_in(calls) if each.rounding not in known]
    values = Values(run, calls if found else [])
    for quantizer in found:
        grid = quantizer.grid
        if grid.output is None or not math.isfinite(grid.highest - grid.lowest):
            continue
        parts = grid.input, grid.output, grid.zero, quantizer.unclipped(), *quantizer.scale_refs()
        refs = [each for each in parts if isinstance(each, Ref)]
        rows = zip(refs, values.rows([each.version for each in refs]), strict=True)
        read = {ref: ref.view(row) for ref, row in rows if row is not None}.get
        x, y, position = read(grid.input), read(grid.output), quantizer.position(read)
        if x is not None and y is not None and position is not None and x.size == y.size:
            flushed = np.count_nonzero((x.ravel() != 0) & (y.ravel() == 0))
            yield quantizer.rounding.place.layer, x.size, quantizer.beyond(position), int(flushed)
