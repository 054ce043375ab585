"""PyTorch, for a checkup."""

from __future__ import annotations

import contextlib
import copy
import importlib
import io
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.utils.checkpoint as checkpoints
from torch.utils._python_dispatch import TorchDispatchMode

from qparity._arrays import Array
from qparity._aten import batches, tensors
from qparity._aten.ops import facts_of
from qparity._aten.stepper import TorchStepper, needs_closure
from qparity._calls.stepper import Stepper
from qparity._checkup.framework import Framework, around_method
from qparity._checkup.randomness import Randomness
from qparity._frameworks.side import Side
from qparity._frameworks.torch_compiled import ExportedSide
from qparity._trace import Run


class Torch(Framework):
    module_type = torch.nn.Module
    plumbing = frozenset(vars(torch.nn.Module())) - {"training"}
    generator_types = (torch.Generator,)
    parameter_flags = ("requires_grad",)

    def __init__(self) -> None:
        # By an exported model's code in either mode, its graph for each.
        self._graphs: dict[str, dict[bool, Any]] = {}

    def runs_its_modules(self, side: Side) -> bool:
        return side.eager or isinstance(side, ExportedSide)

    def copy_of_batch(self, side: Side, batch: Any) -> Any:
        return batches.copied(batch, side.device(), None, set(), arrays=False)

    def arrays(self, side: Side, tensor: Any) -> list[tuple[str, Array]]:
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or tensor.is_meta:
            return []
        return [
            (suffix, side.to_array(part if tensors.is_dense(part) else tensors.densified(part)))
            for suffix, part in tensors.parts(tensor)
        ]

    @contextlib.contextmanager
    def tapped(
        self, module: Any, enter: Callable[..., Any], leave: Callable[..., None]
    ) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            if not isinstance(module, torch.jit.ScriptModule):
                first = module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                hooks.enter_context(first)
                hooks.enter_context(module.register_forward_hook(leave))
            yield

    def gradient(self, parameter: Any) -> Any:
        return parameter.grad

    def clear_gradient(self, parameter: Any) -> None:
        parameter.grad = None

    def update(self, side: Side, optimizer: Any, passes: Callable[[], Any]) -> None:
        if needs_closure(optimizer):
            optimizer.step(passes)
            return
        passes()
        with torch.autocast(torch.device(side.device()).type, enabled=False):
            optimizer.step()

    def set_mode(self, side: Side, training: bool) -> None:
        if not isinstance(side, ExportedSide):
            super().set_mode(side, training)
            return
        # Its own train() refuses, does nothing, or rewrites the graph anew each time.
        self._set_graph(side.model, training)
        torch.nn.Module.train(side.model, training)

    def _set_graph(self, model: Any, training: bool) -> None:
        """An exported model has its mode in its graph. Rewriting that is slow, and is done once."""
        if (graphs := self._graphs.get(model.code)) is None:
            newer = "torchao.quantization.pt2e"
            package = sys.modules.get(newer) or importlib.import_module("torch.ao.quantization")
            graphs = self._graphs[model.code] = {True: copy.deepcopy(model.graph)}
            model.graph, randomness = copy.deepcopy(model.graph), Randomness()
            package.move_exported_model_to_eval(model)
            graphs[False] = copy.deepcopy(model.graph)
            package.move_exported_model_to_train(model)
            randomness.restore()
            self.lost_with_the_mode = _changed_argument(graphs[True], model.graph)
        model.graph = copy.deepcopy(graphs[training])
        self._graphs[model.code] = graphs

    def at_dropouts(self, wipes: Callable[[], bool]) -> contextlib.AbstractContextManager[Any]:
        mode: contextlib.AbstractContextManager[Any] = _Dropouts(wipes)
        return mode

    def through_a_file(self, state: Any) -> Any:
        file = io.BytesIO()
        torch.save(state, file)
        file.seek(0)
        return torch.load(file, weights_only=False)

    def load(self, target: Any, state: Any) -> None:
        target.load_state_dict(state)

    def makes_a_graph(self) -> bool:
        return bool(torch.is_grad_enabled())

    def alias(self, tensor: Any) -> Any:
        return tensor.view_as(tensor)

    def stepper(self, side: Side, loss: Any, optimizer: Any, step: Any) -> Stepper:
        return TorchStepper(side, loss, optimizer, step)

    def complete(self, run: Run) -> None:
        """It has them."""

    def checkpoint(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        def call(*args: Any) -> Any:
            return function(*args, **kwargs)

        with checkpoints.set_checkpoint_early_stop(False):
            return checkpoints.checkpoint(call, *args, use_reentrant=False)

    @contextlib.contextmanager
    def without_checkpoints(self, met: Callable[[], object]) -> Iterator[None]:
        """Users import `checkpoint` by name, so what its two forms rest on is replaced."""

        def reentrant(function: Any, _: Any, *args: Any) -> Any:
            met()
            return function(*args)

        def dropping_nothing(*_: Any, **__: Any) -> contextlib.AbstractContextManager[None]:
            met()
            return contextlib.nullcontext()

        with (
            mock.patch.object(checkpoints.CheckpointFunction, "apply", reentrant),
            mock.patch.object(checkpoints, "_checkpoint_hook", dropping_nothing),
        ):
            yield

    def around_backward(
        self, side: Side, around: Callable[..., Any]
    ) -> contextlib.AbstractContextManager[Any]:
        return around_method(torch.autograd, "backward", around)

    def compiled(self, model: Any) -> Any:
        return torch.compile(model)


class _Dropouts(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, wipes: Callable[[], bool]) -> None:
        super().__init__()
        self._wipes = wipes

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if _drops(op, args, kwargs or {}) and self._wipes():
            (result[0] if isinstance(result, tuple) else result).zero_()
        return result


def _drops(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """With a tensor of probabilities it is sampling."""
    named = facts_of(op).named(args, kwargs)
    masks = "bernoulli" in op.__name__ or "dropout" in op.__name__
    rate = named.get("p" if masks else "dropout_p")
    return isinstance(rate, float) and 0 < rate < 1 and named.get("train") is not False


def _changed_argument(before: Any, after: Any) -> str:
    def settings(graph: Any) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {}
        for node in graph.nodes:
            numbers = [each for each in node.args if isinstance(each, float)]
            found.setdefault(str(node.target), []).extend(numbers)
        return found

    now = settings(after)
    for op, numbers in settings(before).items():
        for old, new in zip(numbers, now.get(op, ()), strict=False):
            if old != new:
                return f"move_exported_model_to_eval and _to_train leave {op} with {new}, not {old}"
    return ""
