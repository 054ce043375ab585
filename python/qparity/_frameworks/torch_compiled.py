"""PyTorch models that no longer run line by line: torch.compile, torch.export, TorchScript."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from qparity._frameworks.side import Side
from qparity._frameworks.torch_side import TorchSide


def torch_side(model: Any, name: str) -> Side:
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if any(map(_runs_compiled, model.modules())):
        return DynamoSide(model, name)
    if isinstance(model, torch.jit.ScriptModule):
        return GraphSide(model, name)
    if isinstance(model, torch.fx.GraphModule) and any(
        isinstance(node.target, torch._ops.OpOverload) for node in model.graph.nodes
    ):
        return ExportedSide(model, name)
    return TorchSide(model, name)


def is_compiled(function: Any) -> bool:
    # torch.compiler.disable leaves the first mark too.
    disabled = getattr(function, "_torchdynamo_disable", False)
    return hasattr(function, "_torchdynamo_orig_callable") and not disabled


def _runs_compiled(module: Any) -> bool:
    in_place = getattr(module, "_compiled_call_impl", None) is not None
    return (
        "_orig_mod" in module._modules or in_place or is_compiled(getattr(module, "forward", None))
    )


class DynamoSide(TorchSide):
    """torch.compile, of the whole model or of parts."""

    eager = False

    @contextlib.contextmanager
    def uncompiled(self) -> Iterator[None]:
        with torch.compiler.set_stance("force_eager"), mock.patch.object(self, "eager", True):
            yield


class GraphSide(TorchSide):
    """A recorded graph has its hooks baked in, and its modules only hold state."""

    eager = False
    tappable = False
    shows_hooks = False
    runs_modules = False


class ExportedSide(GraphSide):
    def prepare(self, before_step: Callable[[Any, int], object], step: int) -> None:
        def keep_mode(mode: bool = True) -> Any:
            self.notes.append(f"the {self.name} keeps the mode that it was exported in")
            return self.model

        # An exported module refuses train() and eval(), unless the user has given it its own.
        refusing = {
            name: method
            for name in ("train", "eval")
            if (method := vars(self.model).get(name)) is not None
            and "NotImplementedError" in getattr(method, "__func__", method).__code__.co_names
        }
        vars(self.model).update(dict.fromkeys(refusing, keep_mode))
        try:
            before_step(self.model, step)
        finally:
            vars(self.model).update(refusing)
