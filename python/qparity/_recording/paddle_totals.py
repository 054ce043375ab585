"""Takes a Paddle model's gradients from its own tensors, so that its training keeps its bits.

Paddle has no hook on an edge of the graph. So an input's gradient is that of all its uses, and not
only the module's.
"""

from __future__ import annotations

import itertools
from typing import Any

from qparity._frameworks.side import Side
from qparity._native import Entry
from qparity._recording.gradients import Copies, Receiver


class Totals(Copies):
    def __init__(self, side: Side, receiver: Receiver) -> None:
        super().__init__(side, receiver)
        # By a tensor's id and version: the tensor, which so keeps its id, and its gradient's names.
        self._names: dict[tuple[int, int], tuple[Any, list[Entry]]] = {}

    def of_input(self, entry: Entry, tensor: Any) -> Any:
        # A leaf's hook would outlive the step, and no other gradient follows from its copy's.
        if tensor.stop_gradient or tensor.is_leaf:
            return super().of_input(entry, tensor)
        if (identity := (id(tensor), tensor.inplace_version)) not in self._names:
            entries: list[Entry] = []
            passes = itertools.count(1)

            def hook(gradient: Any) -> Any:
                number = next(passes)
                for each in reversed(entries):
                    gradient = self._receiver.gradient(each, number, gradient)
                return gradient

            self._names[identity] = tensor, entries
            tensor.register_hook(hook)
        self._names[identity][1].append(entry)
        return tensor

    def close(self) -> None:
        self._names.clear()
