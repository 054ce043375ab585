"""Runs one side's step, as often as lockstep asks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import random
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from qparity._arrays import Array
from qparity._frameworks.side import Side
from qparity._keys import ROOT, is_within, layer_of
from qparity._lockstep.snapshot import Snapshot
from qparity._lockstep.tap import Tap
from qparity._lockstep.trace import Trace
from qparity._shake import Shake


@dataclasses.dataclass
class Batch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any


def split_batch(batch: Any, forward: Callable[..., Any]) -> Batch:
    """A tuple or dict of inputs is spread over the arguments, unless forward takes it whole."""
    if isinstance(batch, (tuple, list)):
        if len(batch) not in (1, 2):
            raise ValueError(
                f"a batch has {len(batch)} parts; give (input, target), with several inputs as a "
                "tuple or a dict"
            )
        given, target = batch[0], batch[1] if len(batch) == 2 else None
    else:
        given, target = batch, None
    if isinstance(given, Mapping):
        spread, whole = Batch((), dict(given), target), Batch((dict(given),), {}, target)
    elif isinstance(given, (tuple, list)):
        spread, whole = Batch(tuple(given), {}, target), Batch((given,), {}, target)
    else:
        return Batch((given,), {}, target)
    try:
        inspect.signature(forward).bind(*spread.args, **spread.kwargs)
    except TypeError:
        return whole
    except ValueError:  # TorchScript has no signature to ask.
        pass
    return spread


def shake_state(side: Side, start: Snapshot, shake: Shake, paths: Collection[str] = ()) -> None:
    """Of the modules at `paths`, or of all."""
    elsewhere = {
        id(tensor)
        for key, tensor in (side.tensors() if paths else {}).items()
        if not any(is_within(layer_of(key), path) for path in paths)
    }
    for index, (tensor, array) in enumerate(start.tensors()):
        if id(tensor) in elsewhere:
            continue
        if side.epsilon(tensor) and (moved := shake(str(index), array)) is not array:
            # An expanded constant cannot be written to.
            with contextlib.suppress(RuntimeError):
                side.assign(tensor, moved)


class Player:
    def __init__(
        self,
        side: Side,
        loss: Callable[[Any, Any], Any] | None,
        optimizer: Callable[[list[Any]], Any] | None,
    ) -> None:
        self.side = side
        self._loss = loss
        self.optimizer = side.new_optimizer(optimizer)

    def begin(self, batch: Batch, source: Side, cast: bool, training: bool) -> None:
        """`source` is the side whose framework the batch may be of instead."""
        parts = batch.args, batch.kwargs, batch.target
        self._batch = functools.partial(self.side.take, parts, source, cast)
        self.training = training and self._loss is not None

    def mark_start(self, like: Snapshot | None = None) -> None:
        self.start = Snapshot(self.side, like=like)
        self.random = self.side.random_state()
        self._other_random = random.getstate(), np.random.get_state(legacy=False)

    def now(self) -> Snapshot:
        return Snapshot(self.side, like=self.start)

    def slots(self, like: dict[str, Array] | None = None) -> dict[str, Array]:
        known, slots = like or {}, self.side.slots(self.optimizer)
        return {key: self.side.keep(each, known.get(key)) for key, each in slots.items()}

    def rewind(self) -> None:
        self.start.restore()
        self.side.set_random_state(self.random)
        random.setstate(self._other_random[0])
        np.random.set_state(self._other_random[1])
        self.clear_gradients()

    def clear_gradients(self) -> None:
        for tensor in self.side.tensors().values():
            if self.side.needs_gradient(tensor):
                self.side.set_gradient(tensor, None)

    def run(self, tap: Tap, hooked: bool = True, shake: Shake | None = None) -> Trace:
        """A forward and a backward pass from the start of the step."""
        side = self.side
        self.rewind()
        args, kwargs, target = self._batch()
        with contextlib.ExitStack() as stack:
            stack.callback(tap.close)
            stack.enter_context(side.running(self.training))
            if shake is not None:
                shake_state(side, self.start, shake)
                stack.enter_context(side.shaking(shake))
            args, kwargs = tap.enter(ROOT, args, kwargs)
            output = side.call_tapped(tap, args, kwargs) if hooked else side.call(args, kwargs)
            output = tap.leave(ROOT, output)
            if self._loss is not None:
                loss = self._loss(output, target)
                if not side.is_tensor(loss):
                    raise TypeError(f"the loss is a {type(loss).__name__}; it must be a tensor")
                tap.loss(loss)
                if self.training and side.needs_gradient(loss):
                    tap.backward(loss)
            tap.record_statistics()
        return tap.finish()

    def run_forward(self) -> None:
        self.rewind()
        args, kwargs, _ = self._batch()
        with self.side.running(self.training):
            self.side.call(args, kwargs)
