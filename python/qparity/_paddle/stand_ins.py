"""One layer of a static program on its own, so that a probe can feed it other values."""

from __future__ import annotations

import dataclasses

import numpy as np

from qparity._arrays import Array, is_whole
from qparity._frameworks.side import Side
from qparity._paddle import evaluate, tensors
from qparity._trace import Call, Ref, Version


@dataclasses.dataclass
class StandIn:
    given: Ref
    made: Ref
    side: Side
    # The side's own key for each version that its state had at the start of the step.
    state: dict[Version, str]

    def _calls(self) -> list[Call]:
        found: set[Call] = set()
        waiting = [self.made.version]
        while waiting:
            version = waiting.pop()
            if version is not self.given.version and version.call and version.call not in found:
                found.add(version.call)
                waiting += version.call.reads
        return sorted(found, key=lambda each: each.time)

    def __call__(self, x: Array, factor: float) -> Array:
        """From the state that the side has now, times `factor`."""
        values, state = {self.given.version: x}, self.side.tensors()

        def array_of(ref: Ref) -> Array:
            if ref.version in self.state and ref.version not in values:
                array = tensors.to_array(state[self.state[ref.version]])
                return array if is_whole(array) else array.astype(np.float64) * factor
            return values[ref.version] if ref.version in values else tensors.content(ref)

        for call in self._calls():
            values.update(zip(call.outputs, evaluate.in_own_types(call, array_of), strict=True))
        return array_of(self.made)
