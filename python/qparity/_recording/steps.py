"""What a run that follows no other records in each step."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from qparity._arrays import Array
from qparity._frameworks.side import Side
from qparity._keys import ROOT, layer_of
from qparity._native import Entry, Phase
from qparity._recording.taps import Taken, Taps
from qparity._row import Row


class NotCalled(ValueError):
    """The user's mistake, unlike any other error in the recording of a step."""

    def __init__(self) -> None:
        super().__init__("the model was not called in this step; call model(x), not forward(x)")


@dataclasses.dataclass
class Recorded:
    rows: list[Row]
    # Of the coarsest type in the passes and the state.
    epsilon: float
    generator: Array | None = None


def state_of(side: Side, optimizer: Any) -> dict[str, Any]:
    return side.tensors() | side.slots(optimizer)


def dropouts(side: Side) -> set[str]:
    return {path for path, module in side.modules().items() if side.dropout_rate(module)}


def tapped(side: Side, inner: bool) -> set[str]:
    """Without the `inner` borders, dropout's are still needed for its masks."""
    return set(side.modules()) if inner else {ROOT} | dropouts(side)


def generator_digest(side: Side) -> Array:
    states = side.random_state()
    parts = (side.to_array(s).tobytes() if side.is_tensor(s) else pickle.dumps(s) for s in states)
    return np.array([zlib.crc32(each) for each in parts], np.int64)


def start_of(side: Side) -> list[Taken]:
    return [
        Taken(
            Entry(f"{key}@before", layer_of(key), Phase.START),
            side.to_array(t),
            side.narrow_type(t),
        )
        for key, t in side.tensors().items()
    ]


def finish(taps: Taps) -> list[Taken]:
    if taps.failure is not None:
        raise taps.failure
    if not taps.saw_the_model():
        raise NotCalled
    return taps.taken()


def _row(taken: Taken) -> Row:
    return Row(taken.entry, (taken.value, taken.value), narrow_types=(taken.narrow_type, None))


class PlainStep:
    def __init__(self, side: Side, optimizer: Any, number: int, inner: bool | None) -> None:
        """`inner` is None if no borders are taken at all."""
        self._side, self._optimizer = side, optimizer
        self._start = start_of(side) if number == 0 else []
        self._taps = None if inner is None else Taps(side, tapped(side, inner))
        self._generator = None if inner is None else generator_digest(side)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._taps.watching() if self._taps else contextlib.nullcontext():
            yield

    def finish(self) -> Recorded:
        side, taps = self._side, self._taps
        taken = self._start + (finish(taps) if taps else [])
        for key, tensor in state_of(side, self._optimizer).items():
            entry = Entry(f"{key}@after", layer_of(key), Phase.END)
            taken.append(Taken(entry, side.peek(tensor), side.narrow_type(tensor)))
        epsilon = max(side.state_epsilon(), taps.epsilon if taps else 0)
        return Recorded(list(map(_row, taken)), epsilon, self._generator)

    def close(self) -> None:
        pass
