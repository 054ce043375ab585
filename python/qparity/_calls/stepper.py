"""What the lockstep needs of a front end."""

from __future__ import annotations

import contextlib
import dataclasses
import random
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from qparity._calls.tally import Tally
from qparity._frameworks.side import Side
from qparity._names import Names
from qparity._reach import reachable, roots_of
from qparity._reduce.script import Spelling
from qparity._snapshot import Snapshot
from qparity._trace import Dialect, Point, Run
from qparity._types import DType


class Ranks(Protocol):
    """For a candidate that is spread over several processes."""

    def whole(self, key: str, point: Point, tensor: Any) -> Any:
        """What the ranks hold together of the reference's tensor, or None. Sets `point.same`, if
        this rank's part is."""


@dataclasses.dataclass
class Mode:
    """How a step is run."""

    training: bool
    # Whether every call is held to its oracle as it returns, and not only those of a new kind.
    examined: bool
    # Whether the reference adopts the candidate's values at the modules' borders.
    lockstep: bool
    # Whether the low-bit formats are looked at, even if the calls are as before.
    surveyed: bool = False
    # Whether the batch's floats get the type of the parameters.
    cast: bool = False
    # Whether the sides share modules or tensors, which are then put back between their runs.
    entangled: bool = False
    # Whether it has turned out since that some of those borders do not correspond.
    misled: bool = False
    ranks: Ranks | None = None


class Stepper(Protocol):
    """Takes one side through its step, once, as the user would."""

    side: Side
    dialect: Dialect
    spelling: Spelling
    loss: Callable[[Any, Any], Any] | None
    step: Callable[[Any, Any, Any], Any] | None
    # Every call is examined in every step that makes fewer numbers.
    small_step: int

    def state(self) -> dict[str, Any]:
        """Parameters and buffers as plain tensors, by the keys that their points have."""

    def float_types(self) -> set[DType]:
        """Of that state."""

    def is_parameter(self, tensor: Any) -> bool:
        """Trained or frozen, as opposed to a buffer."""

    def save_gradients(self) -> Callable[[], None]:
        """Gives what puts them back, any number of times."""

    def without_updates(self) -> Stepper:
        """A new one for the same side and loss, with no optimizer and no step."""

    def run(
        self, names: Names, leader: Run | None, batch: Any, mode: Mode, tally: Tally
    ) -> contextlib.AbstractContextManager[Run]:
        """Takes the step as it is entered, and is left once both sides have run. `leader` is the
        candidate's run, if this is the reference. The user's exceptions end up in the run."""


def within_reach(stepper: Stepper, kinds: Any) -> list[Any]:
    """The objects of these kinds that the side's code can get at."""
    roots = [stepper.step, stepper.loss, *roots_of(stepper.side.modules().values())]
    return reachable(roots, kinds, through_code=True)


class Start:
    """What a side has to find as its step begins, though the other side has run since."""

    def __init__(self, stepper: Stepper, entangled: bool) -> None:
        """Only sides that share modules or tensors can change each other's state."""
        side = self._side = stepper.side
        self.entangled = entangled
        self._random = side.random_state(), random.getstate(), np.random.get_state(legacy=False)
        self._restores = []
        if entangled:
            snapshot = Snapshot(side, side.modules().values(), side.tensors().values())
            self._restores = [snapshot.restore, stepper.save_gradients()]

    def restore(self) -> None:
        self._side.set_random_state(self._random[0])
        random.setstate(self._random[1])
        np.random.set_state(self._random[2])
        for restore in self._restores:
            restore()
