"""What a run that follows no other records in each step."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import pickle
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from qparity import _journal as journal
from qparity._arrays import FLOAT32_EPSILON, Array, same
from qparity._frameworks.side import Side
from qparity._keys import ROOT, layer_of
from qparity._native import Entry, Phase
from qparity._recording import settings
from qparity._recording.front_end import FrontEnd
from qparity._recording.leader import GENERATOR, SETTINGS, Layout
from qparity._recording.taps import Taken, Taps

# By default, a model whose borders take more than this in a step has them recorded just twice.
MOST_BORDER_BYTES = 64 << 20
_FLOAT32 = np.dtype(np.float32)


class NotCalled(ValueError):
    """The user's mistake, unlike any other error in the recording of a step."""

    def __init__(self) -> None:
        super().__init__("the model was not called in this step; call model(x), not forward(x)")


@dataclasses.dataclass
class Recorded:
    """As Writer.append takes it."""

    tensors: list[journal.Stored]
    coarser: dict[str, float]


def state_of(side: Side, optimizer: Any) -> dict[str, Any]:
    tensors = side.tensors()
    return tensors | side.slots(optimizer, tensors)


def dropouts(side: Side, modules: dict[str, Any]) -> set[str]:
    return {path for path, module in modules.items() if side.dropout_rate(module)}


def generator_digest(side: Side) -> Array:
    states = side.random_state()
    parts = (side.to_array(s).tobytes() if side.is_tensor(s) else pickle.dumps(s) for s in states)
    return np.array([zlib.crc32(each) for each in parts], np.int64)


def entry_at(key: str, phase: Phase) -> Entry:
    """Of state, at the start or the end of a step."""
    return Entry(key + ("@before" if phase == Phase.START else "@after"), layer_of(key), phase)


def frozen(side: Side, phase: Phase) -> list[Taken]:
    return [Taken(entry_at(key, phase), value) for key, value in side.frozen_state().items()]


def is_observed(side: Side, key: str, tensor: Any) -> bool:
    """Whether it is small, and a forward pass between two steps may move it."""
    return len(tensor.shape) <= 1 and side.is_statistic(key, tensor)


def holding_gradients(side: Side, state: dict[str, Any]) -> list[str]:
    """The keys of the parameters that have one already, as within an accumulation."""
    trained = {key: each for key, each in state.items() if side.needs_gradient(each)}
    return [key for key, each in trained.items() if each.is_leaf and each.grad is not None]


def finish(taps: Taps) -> list[Taken]:
    if taps.failure is not None:
        raise taps.failure
    if ROOT not in taps.counts:
        raise NotCalled
    return taps.taken()


def recorded(taken: list[Taken], epsilon: float, more: list[journal.Stored]) -> Recorded:
    """What follows a half type has its errors, even in float32."""
    coarse = taken if epsilon > FLOAT32_EPSILON else ()
    coarser = dict.fromkeys((each.entry.key for each in coarse if each.at_border), epsilon)
    return Recorded([*map(_stored, taken), *more], coarser)


def _stored(taken: Taken) -> journal.Stored:
    key, value = taken.entry.key, taken.value
    if taken.narrow_type == "bfloat16":
        return key, value, "bfloat16"
    # Most are, and finding a type's name takes longer than writing a small tensor.
    if value.dtype is _FLOAT32 and taken.narrow_type is None and value.flags.c_contiguous:
        return key, value, "float32"
    return journal.stored(key, value, taken.narrow_type)


@dataclasses.dataclass
class _First:
    """What the first step of a mode has shown."""

    too_large: bool
    statistics: list[str]
    epsilon: float


class Plain:
    """A run that follows no other. It decides how much each step holds."""

    def __init__(self, side: Side, optimizer: Any, layers: bool | None) -> None:
        self.side, self.optimizer, self.layers = side, optimizer, layers
        # By mode.
        self.first: dict[bool, _First] = {}
        self.attributes: dict[bool, settings.Attributes] = collections.defaultdict(
            lambda: settings.Attributes(side)
        )
        # The observed state as the last step left it, and the keys that have moved between steps.
        self.left: dict[str, Array] | None = None
        self.moved: set[str] = set()
        self.has_frozen_state = bool(side.frozen_state())


class PlainStep:
    def __init__(self, run: Plain) -> None:
        side, self._run = run.side, run
        self._training = bool(side.root.training)
        self._taps: Taps | None = None
        self._calls: FrontEnd | None = None
        self._more: list[journal.Stored] = []
        self._settings: dict[str, Any] = {}
        state = side.tensors()
        self._observed = [key for key, tensor in state.items() if is_observed(side, key, tensor)]
        starting: list[str] = []
        if run.layers is not False:
            left = run.left or {}
            known = (key for key in self._observed if key in left)
            starting = [key for key in known if not same(left[key], side.peek(state[key]))]
            self._prepare(state, not run.moved.issuperset(starting))
            run.moved.update(starting)
        if run.left is None or self._calls is not None:
            starting = list(state := state | side.slots(run.optimizer, state))
        self._start = [self._start_of(key, state[key]) for key in starting]
        if run.left is None and run.has_frozen_state:
            self._start += frozen(side, Phase.START)

    def _prepare(self, state: dict[str, Any], switched: bool) -> None:
        """`switched` says that a buffer is new to having been changed between two steps."""
        run, side = self._run, self._run.side
        modules, attributes = side.modules(), run.attributes[self._training]
        switched |= attributes.look(modules)
        first = run.first.get(self._training)
        inner = run.layers or first is None or not first.too_large
        if inner and (run.layers or switched or first is None) and side.framework == "torch":
            from qparity._recording.torch_calls import CallsToStore

            self._calls = CallsToStore(side)
        # Without the inner borders, dropout's are still needed for its masks.
        tapped = modules if inner else {ROOT} | dropouts(side, modules)
        self._taps = Taps(side, modules, state, tapped, Layout.CALLS, self._calls)
        if first is not None and not inner and len(tapped) == 1:
            self._taps.pass_over_modules(first.statistics, first.epsilon)
        self._more.append(journal.stored(GENERATOR, generator_digest(side)))
        self._settings = {
            "attributes": attributes.of_moved(),
            "other_mode": [at for at, each in modules.items() if each.training != self._training],
            "slots": side.plain_slots(run.optimizer, state),
            "optimizer": [settings.of_optimizer(side, run.optimizer)],
            "updates": [settings.of_updates(side, run.optimizer, state)],
        }
        if run.left is None and (held := holding_gradients(side, state)):
            self._settings["gradients"] = held

    def _start_of(self, key: str, tensor: Any) -> Taken:
        side = self._run.side
        taken = Taken(entry_at(key, Phase.START), side.to_bits(tensor), side.narrow_type(tensor))
        taken.ref = None if self._calls is None else self._calls.ref(tensor)
        return taken

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._taps.watching() if self._taps else contextlib.nullcontext():
            yield

    def finish(self) -> Recorded:
        run, side, taps, calls = self._run, self._run.side, self._taps, self._calls
        taken = self._start + (finish(taps) if taps else [])
        if taps is not None and self._training not in run.first:
            borders = (each.value for each in taken if each.at_border)
            size = sum(each.size * max(each.itemsize, 4) for each in borders)
            statistics = [each.entry.key for each in taken if each.entry.phase == Phase.OBSERVE]
            run.first[self._training] = _First(size > MOST_BORDER_BYTES, statistics, taps.epsilon)
        state = state_of(side, run.optimizer)
        for key, tensor in state.items():
            narrow_type = side.narrow_type(tensor)
            value = side.to_bits(tensor) if narrow_type else side.peek(tensor)
            taken.append(Taken(entry_at(key, Phase.END), value, narrow_type))
            if calls is not None:
                taken[-1].ref, taken[-1].time = calls.ref(tensor), calls.now()
        taken += frozen(side, Phase.END) if run.has_frozen_state else []
        run.left = {key: side.to_array(state[key]) for key in self._observed if key in state}
        if taps is None:
            return recorded(taken, 0, [])
        self._settings["optimizer"].append(settings.of_optimizer(side, run.optimizer))
        self._settings["updates"].append(settings.of_updates(side, run.optimizer, state))
        self._more.append(journal.stored_json(SETTINGS, self._settings))
        if calls is not None:
            from qparity._recording import program

            self._more += program.stored(calls.run, taken)
        return recorded(taken, taps.epsilon, self._more)

    def close(self) -> None:
        if self._calls is not None:
            self._calls.close()
