"""Takes a PyTorch model through a step in which one of the sides runs in integers."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

from qparity._aten.stepper import TorchStepper
from qparity._calls.stepper import Mode
from qparity._calls.tally import Tally
from qparity._names import Names
from qparity._trace import Run


class ForwardStepper(TorchStepper):
    def without_updates(self) -> ForwardStepper:
        return ForwardStepper(self.side, self.loss, None, None)

    def run(  # type: ignore[override]
        self, names: Names, leader: Run | None, batch: Any, mode: Mode, tally: Tally
    ) -> contextlib.AbstractContextManager[Run]:
        # Integers have no gradients, and the type of their scales says nothing about the batch's.
        mode = dataclasses.replace(mode, training=False, cast=False)
        return super().run(names, leader, batch, mode, tally)
