"""What PyTorch's and Paddle's models have in common here."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from qparity._arrays import Array, same
from qparity._batch import Batch
from qparity._deployed.graph import Trace, Value, value_of
from qparity._deployed.runner import Refusal, Runner
from qparity._deployed.tracer import Listener, Tracer
from qparity._frameworks.side import Side
from qparity._keys import layer_of, map_outputs
from qparity._outputs import leaves

# A larger tensor is no observer's or counter's state, and is not copied for each batch.
_LARGEST_STATE = 1 << 16


def is_foreign(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] in ("torch", "paddle") and hasattr(
        value, "numpy"
    )


def as_array(tensor: Any) -> Array:
    """Of a batch's tensor, whatever its framework."""
    return np.asarray(tensor.detach().cpu().numpy()) if is_foreign(tensor) else np.asarray(tensor)


def named_inputs(batch: Batch, names: list[str], taker: str) -> dict[str, Array]:
    """For a runtime whose inputs have these names. `taker` is what to call it."""
    if not batch.args and batch.kwargs.keys() >= set(names):
        given = [batch.kwargs[name] for name in names]
    else:
        given = [each for _, each in leaves([batch.args, batch.kwargs], is_foreign)]
    if len(given) != len(names):
        # Exporters turn plain numbers into constants.
        given = [each for each in given if is_foreign(each) or each.ndim]
    if len(given) != len(names):
        raise Refusal(
            f"{taker} takes the inputs {', '.join(names)}, and a batch has {len(given)}; "
            "give them in that order, or as a dict with those names"
        )
    return dict(zip(names, map(as_array, given), strict=True))


class ModuleRunner(Runner):
    follows = True

    def __init__(self, side: Side) -> None:
        self.side, self.name, self.device = side, side.name, side.device()
        self.framework = side.release()
        self._state: list[tuple[str, Any, Array]] = []
        self._moved: dict[str, Array] = {}
        self._read: set[int] = set()

    def signature(self) -> Callable[..., Any]:
        forward: Callable[..., Any] = self.side.root.forward
        return forward

    def prepare(self, before_step: Callable[[Any, int], object] | None, step: int) -> list[str]:
        side, notes = self.side, []
        # A part that stays in training mode under a model in eval mode does so in production too.
        if not step and getattr(side.root, "training", False):
            side.prepare(lambda model, _: model.eval(), step)
            if not side.notes:
                notes.append(f"the {self.name} was checked in eval mode, as a deployed model runs")
        if before_step is not None:
            side.prepare(before_step, step)
        if not step or before_step is not None or self._moved:
            self._state = [
                (key, each, side.to_array(each)) for key, each in self._small_state().items()
            ]
        return notes

    def _small_state(self) -> dict[str, Any]:
        trained = {id(each) for each in self.side.root.parameters() if len(each.shape) > 1}
        return {
            key: each
            for key, each in self.side.tensors().items()
            if id(each) not in trained and np.prod(each.shape) <= _LARGEST_STATE
        }

    def unread(self) -> set[str]:
        side = self.side
        weights = ((key, each) for key, each in side.tensors().items() if len(each.shape) > 1)
        plain = (
            (key, each)
            for key, each in weights
            if type(each).__module__.startswith(("torch.", "paddle.")) and key.endswith("weight")
        )
        return {layer_of(key) for key, each in plain if side.memory(each) not in self._read}

    def moved_state(self) -> dict[str, Array]:
        return self._moved

    def _inputs(self, batch: Batch) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def own(_: str, value: Any) -> Any:
            return (
                as_array(value) if is_foreign(value) and not self.side.is_tensor(value) else value
            )

        args, kwargs = self.side.take(
            map_outputs(own, (batch.args, batch.kwargs)), self.side, False
        )
        return args, kwargs

    def _arrays(self, output: Any) -> dict[str, Array]:
        side = self.side
        found = leaves(output, side.is_tensor)
        return {name: side.to_array(each) if side.is_tensor(each) else each for name, each in found}

    def _running(self) -> contextlib.AbstractContextManager[Any]:
        return self.side.running(False)

    def run(self, batch: Batch) -> dict[str, Array]:
        args, kwargs = self._inputs(batch)
        with self._running():
            return self._arrays(self.side.call(args, kwargs))

    def trace(self, batch: Batch, listener: Listener | None, whole: bool) -> Trace:
        side, tracer = self.side, Tracer(listener, whole)
        args, kwargs = self._inputs(batch)
        with self._running():
            output, value_of_tensor = self._watch(tracer, args, kwargs)
        real, trace = self._arrays(output), tracer.trace
        for name, each in leaves(output, side.is_tensor):
            value = None
            with tracer.guard("an output"):
                value = value_of_tensor(each) if side.is_tensor(each) and not trace.unfit else None
            # Something that no op shows may have written to it.
            if value is None or value.load is None or not same(value.array, real[name]):
                value = value_of(real[name], side.epsilon(each) if side.is_tensor(each) else None)
            trace.outputs[name] = value
        if trace.ops and any(each.eps for each in trace.outputs.values()):
            if all(each.constant for each in trace.outputs.values()):
                tracer.refuse(
                    "computes its outputs where no op shows it, as in NumPy or an extension"
                )
        self._read |= tracer.read
        if whole or self._moved:
            self._put_back()
        return trace

    def _put_back(self) -> None:
        """Only `run` moves the state on."""
        self._moved = {}
        for key, tensor, before in self._state:
            if not same(self.side.peek(tensor), before):
                self._moved[key] = before
                self.side.assign(tensor, before)

    @abc.abstractmethod
    def _watch(
        self, tracer: Tracer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Callable[[Any], Value | None]]:
        """Calls the model. Gives its output, and what finds a tensor's value in the trace."""
