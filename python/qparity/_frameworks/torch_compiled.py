"""PyTorch models that no longer run line by line: torch.compile, torch.export, TorchScript."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from qparity._frameworks.side import Side
from qparity._frameworks.torch_side import TorchSide
from qparity._keys import escaped


def torch_side(model: Any, name: str) -> Side:
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if isinstance(model, torch.jit.ScriptModule):
        return ScriptSide(model, name)
    if isinstance(model, torch.fx.GraphModule) and any(
        isinstance(node.target, torch._ops.OpOverload) for node in model.graph.nodes
    ):
        return ExportedSide(model, name)
    if any(_is_compiled(module) for module in model.modules()):
        return _Compiled(model, name)
    return TorchSide(model, name)


def _is_compiled(module: Any) -> bool:
    return (
        "_orig_mod" in module._modules
        or getattr(module, "_compiled_call_impl", None) is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
    )


class _Compiled(TorchSide):
    eager = False


class ScriptSide(TorchSide):
    """TorchScript takes no hooks."""

    eager = False
    tappable = False
    shows_hooks = False


class ExportedSide(TorchSide):
    """A graph of ATen ops. A copy of it has a tap where a module's ops begin and end."""

    eager = False
    shows_hooks = False
    runs_modules = False

    def __init__(self, model: Any, name: str) -> None:
        super().__init__(model, name)
        # A rewrite, such as preparing for QAT, moves ops across the modules' old borders.
        self.tappable = all(
            node.op == "call_function" and node.meta.get("nn_module_stack")
            for node in self.root.graph.nodes
            if node.op.startswith("call") and node.users
        )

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

    def modules(self) -> dict[str, Any]:
        """With the modules that have no state, of which only ops are left."""
        return {path: torch.nn.Module() for path, _ in self._spans()} | super().modules()

    def _spans(self) -> dict[tuple[str, str], list[Any]]:
        """The nodes of each call of each module."""
        spans: dict[tuple[str, str], list[Any]] = {}
        for node in self.root.graph.nodes:
            if node.op == "call_function":
                for call, (path, _) in node.meta.get("nn_module_stack", {}).items():
                    if path:
                        spans.setdefault((escaped(path), call), []).append(node)
        return spans
