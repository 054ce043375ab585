"""Runs one module on its own, on values of our choosing."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from qparity._arrays import Array, is_whole
from qparity._keys import ROOT, is_within, layer_of, map_outputs, name_of
from qparity._pairing import LEADER
from qparity._quantizers.audit import SideRun
from qparity._snapshot import Snapshot

VALUES = 2048
_MOST_CHANNELS = 128


@dataclasses.dataclass
class Layout:
    """An input's shape. Every channel gets the same values, and the first is read."""

    shape: tuple[int, ...]
    channel_axis: int | None = None

    def lane(self) -> tuple[int, ...]:
        return tuple(1 if axis == self.channel_axis else n for axis, n in enumerate(self.shape))


def layouts(shape: tuple[int, ...]) -> list[Layout | None]:
    """None is one long row, which takes a single call. The others have the real input's shape."""
    axes = [axis for axis, n in enumerate(shape) if n > 1]
    fitted = [Layout(shape, axis) for axis in (None, *axes)]
    return [None, *(each for each in fitted if math.prod(each.lane()) >= 4)]


class Bench:
    """One side's module on its own. Each run leaves it as it was."""

    def __init__(
        self, side_run: SideRun, follower: SideRun, layer: str, data: Array, layout: Layout | None
    ) -> None:
        self.side = side_run.side
        self._module = side_run.module(layer)
        path = side_run.own_path(layer) or ROOT
        self._stand_in = side_run.trace.stand_ins.get(path)
        self._parts = [each for at, each in side_run.modules.items() if is_within(at, path)]
        self._state = {
            key: each for key, each in side_run.tensors.items() if is_within(layer_of(key), path)
        }
        self._transposed = side_run.role == LEADER and layer in side_run.pairing.transposed_calls
        finite = data[np.isfinite(data)]
        self._ends = np.array([finite.min(), finite.max()], np.float64)
        self._source = follower.side
        self._arguments: Any = (), {}
        self._keyword = name_of(follower.trace.input_key(layer)).partition(".")[2]
        if layout is None:
            self._ends = np.array([min(self._ends[0], 0), max(self._ends[1], 0)])
        else:
            args, kwargs = follower.trace.arguments.get(layer, self._arguments)
            self._arguments = args[1:], kwargs
        self._layout = layout or self._long_row(data.shape)
        self._snapshot = Snapshot(self.side, self._parts, self._state.values())

    def _long_row(self, real: tuple[int, ...]) -> Layout:
        shape = [1] * (max(len(real), 2) - 1)
        # A kernel may trust its input to have as many channels as its state.
        counts = {math.prod(each.shape) for each in self._state.values()} - {0, 1}
        if len(counts) > 1 or not counts <= set(real[:-1]) or sum(counts) > _MOST_CHANNELS:
            raise ValueError("the module's channels need an input of the real shape")
        axis = next((real.index(each) for each in counts), None)
        if axis is not None:
            shape[axis] = real[axis]
        return Layout((*shape, 2 * VALUES), axis)

    def ramp(self) -> Array:
        return np.linspace(self._ends[0], self._ends[1], VALUES)

    def run(self, values: Array, reach: float = 1, state: float = 1, frozen: bool = False) -> Array:
        """The data's extremes, times `reach`, stand between the values, so that the range is the
        same for any values and in any group of them. `state` multiplies the state."""
        row = np.empty((math.ceil(len(values) / 2), 4), np.float32)
        row[:, :2] = self._ends * reach
        row[:, 2:] = np.resize(values, (len(row), 2))
        lane = self._layout.lane()
        rows_in_a_call = math.prod(lane) // 4
        answers = []
        for start in range(0, len(row), rows_in_a_call):
            part = row[start : start + rows_in_a_call]
            x = np.broadcast_to(np.resize(part, lane), self._layout.shape)
            y = self._call(x, state, frozen)[tuple(map(slice, lane))]
            answers.append(y.flat[: part.size].reshape(-1, 4)[:, 2:].ravel())
        return np.concatenate(answers)[: len(values)]

    def _call(self, x: Array, state: float, frozen: bool) -> Array:
        turned = self._transposed and x.ndim == 2
        if self._stand_in is not None:
            y = self._stand_in(x.T if turned else x, state)
            return (y.T if turned else y).reshape(x.shape)
        with self.in_turn(state, frozen) as answer:
            return answer(x).reshape(x.shape)

    @contextlib.contextmanager
    def in_turn(self, state: float = 1, frozen: bool = False) -> Iterator[Callable[[Array], Array]]:
        """Gives a way to call it in which each call finds the state that the last one left."""
        side = self.side
        try:
            for key, tensor in self._state.items() if frozen or state != 1 else ():
                array = side.to_array(tensor)
                if frozen and name_of(key) == "observer_enabled":
                    side.assign(tensor, np.zeros_like(array))
                elif state != 1 and not is_whole(array):
                    side.assign(tensor, array.astype(np.float64) * state)
            for part in self._parts if frozen else []:
                part.training = False
            yield functools.partial(self._answer, state=state)
        finally:
            self._snapshot.restore()

    def _answer(self, x: Array, state: float) -> Array:
        side = self.side

        def scaled(_: str, value: Any) -> Any:
            """A scale may come as an argument."""
            if isinstance(value, float) or (side.is_tensor(value) and side.epsilon(value)):
                return value * state
            return value

        turned = self._transposed and x.ndim == 2
        with side.running(False), side.on_made_up_values():
            args, kwargs = map_outputs(scaled, side.take(self._arguments, self._source, False))
            given = side.from_array(np.ascontiguousarray(x.T if turned else x))
            if self._keyword:
                made = self._module(**{**kwargs, self._keyword: given})
            else:
                made = self._module(given, *args, **kwargs)
            # A scale may come with it.
            y = side.to_array(made[0] if isinstance(made, (tuple, list)) else made)
        return y.T if turned else y
