"""Paddle, for a checkup."""

from __future__ import annotations

import contextlib
import copy
import importlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import paddle

from qparity._calls.stepper import Stepper
from qparity._checkup.framework import Framework, around_method
from qparity._frameworks.side import Side
from qparity._keys import map_outputs
from qparity._paddle.stepper import PaddleStepper
from qparity._paddle.timeline import PaddleRun
from qparity._paddle.watcher import is_trained
from qparity._trace import Run

_RECOMPUTE = "paddle.distributed.fleet.recompute.recompute"


class Paddle(Framework):
    module_type = paddle.nn.Layer

    def __init__(self) -> None:
        with paddle.utils.unique_name.guard():
            self.plumbing = frozenset(vars(paddle.nn.Layer())) - {"training"}

    def runs_its_modules(self, side: Side) -> bool:
        return side.eager

    def copy_of_batch(self, side: Side, batch: Any) -> Any:
        def copied(_: str, value: Any) -> Any:
            return copy.copy(value) if isinstance(value, np.ndarray) else value

        return map_outputs(copied, side.copy_of_inputs(batch))

    def tapped(
        self, module: Any, enter: Callable[..., Any], leave: Callable[..., None]
    ) -> contextlib.AbstractContextManager[None]:
        """Paddle 2's hooks get no keywords."""

        def forward(own: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
            args, kwargs = enter(module, args, kwargs) or (args, kwargs)
            leave(module, args, output := own(*args, **kwargs))
            return output

        return around_method(module, "forward", forward)

    def gradient(self, parameter: Any) -> Any:
        return parameter.grad if is_trained(parameter) else None

    def clear_gradient(self, parameter: Any) -> None:
        if is_trained(parameter):
            parameter.clear_gradient(False)

    def at_dropouts(self, wipes: Callable[[], bool]) -> contextlib.AbstractContextManager[Any]:
        real = paddle._C_ops.dropout

        def dropout(x: Any, seed: Any, rate: Any, is_test: bool, *settings: Any) -> Any:
            result = real(x, seed, rate, is_test, *settings)
            return result * 0 if not is_test and 0 < float(rate) < 1 and wipes() else result

        return mock.patch.object(paddle._C_ops, "dropout", dropout)

    def through_a_file(self, state: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            paddle.save(state, f"{folder}/state")
            return paddle.load(f"{folder}/state")

    def load(self, target: Any, state: Any) -> None:
        target.set_state_dict(state)

    def makes_a_graph(self) -> bool:
        return bool(paddle.is_grad_enabled())

    def alias(self, tensor: Any) -> Any:
        return paddle.assign(tensor)

    def stepper(self, side: Side, loss: Any, optimizer: Any, step: Any) -> Stepper:
        return PaddleStepper(side, loss, optimizer)

    def complete(self, run: Run) -> None:
        assert isinstance(run, PaddleRun)
        run.timeline.complete()

    def checkpoint(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        # Paddle warns of inputs that need no gradient, which only its other form minds.
        recompute = importlib.import_module(_RECOMPUTE)
        with mock.patch.object(recompute, "check_recompute_necessary"):
            return recompute.recompute(lambda: function(*args, **kwargs), use_reentrant=False)

    @contextlib.contextmanager
    def without_checkpoints(self, met: Callable[[], object]) -> Iterator[None]:
        """Users import `recompute` by name, so it is its two private halves that are replaced."""
        recompute = importlib.import_module(_RECOMPUTE)

        def skipping(settings: int) -> Callable[..., Any]:
            def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
                met()
                return function(*args[settings:], **kwargs)

            return call

        with (
            mock.patch.object(recompute, "RecomputeFunction", mock.Mock(apply=skipping(4))),
            mock.patch.object(recompute, "_recompute_without_reentrant", skipping(3)),
        ):
            yield

    def compiled(self, model: Any) -> Any:
        return paddle.jit.to_static(model)
