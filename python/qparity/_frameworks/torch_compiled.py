"""PyTorch models that no longer run line by line: torch.compile, torch.export, TorchScript."""

from __future__ import annotations

import contextlib
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from qparity._frameworks.side import Listener, Side
from qparity._frameworks.torch_side import TorchSide
from qparity._keys import ROOT, escaped, map_inputs, map_outputs, numbered, unescaped


def torch_side(model: Any, name: str) -> Side:
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if isinstance(model, torch.jit.ScriptModule):
        return ScriptSide(model, name)
    if isinstance(model, torch.fx.GraphModule) and any(
        isinstance(node.target, torch._ops.OpOverload) for node in model.graph.nodes
    ):
        return ExportedSide(model, name)
    if "_orig_mod" in model._modules:
        return DynamoSide(model, name)
    if any(_is_compiled(module) for module in model.modules()):
        return PartlyCompiledSide(model, name)
    return TorchSide(model, name)


def _is_compiled(module: Any) -> bool:
    return (
        "_orig_mod" in module._modules
        or getattr(module, "_compiled_call_impl", None) is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
    )


# The tap that the op below reports to. A compiled graph can hold no Python object.
_listening: list[Listener] = []


def _tap(x: Any, path: str, name: str) -> Any:
    if _listening:
        _listening[-1].record_at(path, name, x)
    return x.clone()


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    _, ctx.path, ctx.name = inputs


def _tap_gradient(ctx: Any, gradient: Any) -> Any:
    return torch.ops.qparity.tap(gradient, ctx.path, ctx.name + ".grad"), None, None


# The program goes on from its result, so no compiler can delete it as it would a mere observer.
_op = torch.library.custom_op(
    "qparity::tap",
    _tap,
    mutates_args=(),
    schema="(Tensor x, str path, str name) -> Tensor",
    # It copies to the host, which a CUDA graph cannot hold.
    **({"tags": [torch.Tag.cudagraph_unsafe]} if hasattr(torch.Tag, "cudagraph_unsafe") else {}),
)
_op.register_fake(lambda x, path, name: x.clone())
_op.register_autograd(_tap_gradient, setup_context=_remember)


@contextlib.contextmanager
def listening(tap: Listener) -> Iterator[None]:
    _listening.append(tap)
    try:
        yield
    finally:
        _listening.pop()


def _runs_compiled_code(run: Callable[[], object]) -> bool:
    """Counters say what was compiled, not what runs; so watch for a frame that calls a graph."""
    seen = []

    def watch(frame: types.FrameType, event: str, _: Any) -> None:
        if event == "call":
            seen.append(frame.f_code)

    torch._dynamo.eval_frame.skip_code(watch.__code__)
    previous = sys.getprofile()
    sys.setprofile(watch)
    try:
        run()
    finally:
        sys.setprofile(previous)
    return any(name.startswith("__compiled_fn") for code in set(seen) for name in code.co_names)


class _Compiled(TorchSide):
    eager = False
    shares_generator = False

    @contextlib.contextmanager
    def running(self, gradients: bool) -> Iterator[None]:
        from torch._dynamo import config as dynamo
        from torch._inductor import config as inductor

        with (
            super().running(gradients),
            # Otherwise code compiled with our hooks would be taken for code without them.
            dynamo.patch(skip_nnmodule_hook_guards=False),
            # Dropout draws from eager's generator.
            inductor.patch(fallback_random=True),
        ):
            yield

    def why_not_compiled(self, run: Callable[[], object]) -> str | None:
        if _runs_compiled_code(run):
            return None
        return (
            f"torch.compile ran no compiled graph for the {self.name}, so eager would be compared "
            "with eager; TORCH_LOGS=graph_breaks,recompiles says why, and fullgraph=True makes it "
            "an error"
        )


class PartlyCompiledSide(_Compiled):
    """Compiled in place, or in parts. Its taps run with the compiler switched off."""

    def call_tapped(self, tap: Listener, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.notes.append(
            f"the {self.name}'s modules were tapped with the compiler off, and its compiled code "
            "was judged as a whole; torch.compile(model) allows taps inside compiled code"
        )
        with torch.compiler.set_stance("force_eager"):
            return super().call_tapped(tap, args, kwargs)


class _TracedHooks:
    """Hooks that the compiler can trace. Each becomes a call of our op."""

    def __init__(self, path: str, calls: dict[str, int]) -> None:
        self.path = path
        self.calls = calls

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.calls[self.path] += 1
        seen: list[tuple[Any, Any]] = []

        def visit(name: str, value: Any) -> Any:
            if not isinstance(value, torch.Tensor) or not value.is_floating_point():
                return value
            for original, tapped in seen:
                if original is value:
                    return tapped
            seen.append((value, self.visit(name, value)))
            return seen[-1][1]

        return map_inputs(visit, args, kwargs)

    def leave(self, module: Any, args: Any, output: Any) -> Any:
        return map_outputs(self.visit, output)

    def visit(self, name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return torch.ops.qparity.tap(value, self.path, numbered(name, self.calls[self.path]))


def _inline_only(function: Callable[..., Any]) -> None:
    """After a graph break a hook would be compiled on its own, anew for each module."""
    from torch._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


class DynamoSide(_Compiled):
    """torch.compile(model). A second compilation, with the user's options, has the taps."""

    keeps_aliases = False
    may_lose_taps = True
    _serial = itertools.count()

    def __init__(self, model: Any, name: str) -> None:
        super().__init__(model, name)
        self._calls: dict[str, int] = {}
        self._hooks: dict[str, _TracedHooks] = {}
        _inline_only(_TracedHooks.enter)
        _inline_only(_TracedHooks.leave)
        inner = model._orig_mod

        def tapped(*args: Any, **kwargs: Any) -> Any:
            return inner(*args, **kwargs)

        # Compiled code is cached by code object, of which each allows only a few versions.
        tapped.__code__ = tapped.__code__.replace(co_name=f"tapped_{next(self._serial)}")
        self._tapped = model.dynamo_ctx(tapped)

    def call_tapped(self, tap: Listener, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tap.keep_open(listening(tap))
        with contextlib.ExitStack() as stack:
            for path, module in self.modules().items():
                if path != ROOT and not self._is_inside_quantizer(path):
                    self._calls[path] = 0
                    hooks = self._hooks.setdefault(path, _TracedHooks(path, self._calls))
                    stack.enter_context(_hooked_for_compiler(module, hooks))
            output = self._tapped(*args, **kwargs)
        tap.count_calls({path: count for path, count in self._calls.items() if count})
        return output

    def _is_inside_quantizer(self, path: str) -> bool:
        # A stock observer breaks the graph, and nothing reads its output.
        return path.endswith(".activation_post_process") and hasattr(
            self.root.get_submodule(unescaped(path).rpartition(".")[0]), "fake_quant_enabled"
        )


@contextlib.contextmanager
def _hooked_for_compiler(module: Any, hooks: _TracedHooks) -> Iterator[None]:
    # Compiled code is guarded by the hooks' ids, and register_forward_hook never repeats one.
    hook_id = -1
    module._forward_pre_hooks[hook_id] = hooks.enter
    module._forward_pre_hooks.move_to_end(hook_id, last=False)
    module._forward_pre_hooks_with_kwargs[hook_id] = True
    module._forward_hooks[hook_id] = hooks.leave
    try:
        yield
    finally:
        del module._forward_pre_hooks[hook_id]
        del module._forward_pre_hooks_with_kwargs[hook_id]
        del module._forward_hooks[hook_id]


class ScriptSide(TorchSide):
    """TorchScript takes no hooks."""

    eager = False
    tappable = False
    shows_hooks = False


class ExportedSide(TorchSide):
    """A graph of ATen ops. A copy of it has a tap where a module's ops begin and end."""

    eager = False
    keeps_aliases = False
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

    def call_tapped(self, tap: Listener, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tap.keep_open(listening(tap))
        graph = torch.fx.Graph()
        copies: dict[Any, Any] = {}
        graph.output(graph.graph_copy(self.root.graph, copies))
        graph.set_codegen(self.root.graph._codegen)
        calls: dict[str, int] = {}
        spans = []
        for (path, _), nodes in self._spans().items():
            calls[path] = calls.get(path, 0) + 1
            spans.append((path, calls[path], [copies[node] for node in nodes]))
        # From the inside out, so that a module's taps go around those of its children.
        for path, call, nodes in sorted(spans, key=lambda span: -span[0].count(".")):
            added = _tap_span(graph, path, call, nodes)
            for outer, _, others in spans:
                if path.startswith(outer + ".") and nodes[0] in others:
                    others.extend(added)
        tap.count_calls(calls)
        # The copy shares the parameters and buffers.
        return torch.fx.GraphModule(self.root, graph)(*args, **kwargs)


def _tap_span(graph: Any, path: str, call: int, nodes: list[Any]) -> list[Any]:
    """Taps a call's input and output, where just one tensor comes in or goes out."""
    inside = set(nodes)
    sources = {each for node in nodes for each in node.all_input_nodes} - inside
    inputs = [each for each in sources if each.op != "get_attr"]
    outputs = [node for node in nodes if set(node.users) - inside]
    added = []
    for name, found in (("input", inputs), ("output", outputs)):
        value = found[0].meta.get("val") if len(found) == 1 else None
        if not isinstance(value, torch.Tensor):
            continue
        users = [each for each in found[0].users if (each in inside) == (name == "input")]
        first = min(users)
        with graph.inserting_before(first):
            arguments = (found[0], path, numbered(name, call))
            added.append(graph.call_function(torch.ops.qparity.tap.default, arguments))
        added[-1].meta["val"] = value
        for user in users:
            user.replace_input_with(found[0], added[-1])
    return added
