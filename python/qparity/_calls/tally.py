"""What the oracles made of all the calls in a check."""

from __future__ import annotations

import collections
import dataclasses
import math
import statistics

from qparity import _native
from qparity._trace import Call, Examined


@dataclasses.dataclass
class Tally:
    """Of the calls that were examined in a check."""

    by_oracle: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    without_oracle: set[str] = dataclasses.field(default_factory=set)
    # The largest of the smallest errors that would have shown, with its layer and op.
    hardest: tuple[float, str, str] = (0.0, "", "")
    # How many calls had each smallest error, to two digits.
    errors: collections.Counter[float] = dataclasses.field(default_factory=collections.Counter)
    # The kinds of call that have one of those, for a front end that measures each kind once.
    measured: set[object] = dataclasses.field(default_factory=set)
    # A compiled side's ops in the models' passes: those in graphs, and the others by layer.
    compiled_ops: int = 0
    eager_ops: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def add(self, call: Call, examined: Examined) -> None:
        call.examined = examined
        self.by_oracle[examined.oracle] += 1
        if examined.oracle == "none":
            self.without_oracle.add(call.name)
        elif examined.smallest_error < math.inf:
            self.errors[float(f"{examined.smallest_error:.2g}")] += 1
            if self.hardest[0] < examined.smallest_error:
                self.hardest = examined.smallest_error, call.place.layer, call.name

    def worth(self, steps: int) -> _native.Worth:
        usual = statistics.median_high(self.errors.elements()) if self.errors else 0.0
        ops = self.compiled_ops, self.eager_ops.total()
        return _native.Worth(steps, self.by_oracle, self.without_oracle, usual, *self.hardest, *ops)
