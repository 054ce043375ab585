"""The private interfaces of Dynamo and Inductor that a check relies on.

No hook changes what is compiled or run. If one cannot be set, or gives something unexpected, the
compiled graph is opaque.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import importlib
import operator
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from qparity._aten.tensors import unseen
from qparity._compiled import printed
from qparity._compiled.program import Opaque, Program
from qparity._compiled.wrapper import Wrapper
from qparity._errors import first_line

# Is given a compiled graph, its inputs, and what runs it on them.
Execute = Callable[[Any, list[Any], Callable[[list[Any]], Any]], Any]
# By the id of a compiled graph, for as long as that lives: its program, or why it has none.
_programs: dict[int, Program | str] = {}
_MOST_COPIED = 1 << 16


@dataclasses.dataclass
class Capture:
    """A graph as Dynamo handed it to the back end."""

    graph: Any
    inputs: list[Any]
    backend: Any
    gradients: bool
    autocast: bool
    # Hooks are numbered as they are added, and it knows none from this number on.
    first_unknown_hook: int


def _module(name: str) -> Any:
    return importlib.import_module(f"torch.{name}")


def _remember(compiled: Any, program: Program | str) -> None:
    if id(compiled) not in _programs:
        weakref.finalize(compiled, _programs.pop, id(compiled), None)
    _programs[id(compiled)] = program


def failure(error: Exception) -> str:
    reason = first_line(error)
    return f"PyTorch's private interfaces failed ({reason})"


def program_of(compiled: Any) -> Program:
    """Raises Opaque."""
    try:
        if id(compiled) not in _programs:
            graph = printed.graph_of(compiled.inductor_post_grad_graph_str, compiled.constants)
            _remember(compiled, Program(graph))
        program = _programs[id(compiled)]
        if isinstance(program, Program) and program.nodes and program.wrapper is None:
            if (function := _generated_function(compiled)) is None:
                program.nodes, program.reads = {}, {}
            else:
                program.wrapper = Wrapper(function, compiled.source_code)
    except Exception as error:
        _remember(compiled, program := str(error) if isinstance(error, Opaque) else failure(error))
    if isinstance(program, str):
        raise Opaque(program)
    return program


def is_cuda_graph(compiled: Any) -> bool:
    return bool(getattr(compiled, "fx_kwargs", {}).get("cudagraphs"))


def _generated_function(compiled: Any) -> Any:
    """None where no Python calls the kernels: under a CUDA graph, and with a C++ wrapper."""
    if is_cuda_graph(compiled) or compiled.fx_kwargs.get("cpp_wrapper"):
        return None
    outer = compiled.current_callable
    # It may be wrapped, to align its inputs.
    for each in (outer, *(cell.cell_contents for cell in outer.__closure__ or ())):
        function = getattr(each, "__func__", each)
        if isinstance(function, types.FunctionType) and function.__name__ == "call":
            return function
    return None


def unwrapped(backend: Any) -> Any:
    for name in ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable"):
        backend = getattr(backend, name, backend)
    return backend


def is_backend(backend: Any) -> bool:
    return getattr(unwrapped(backend), "compiler_name", "") == "inductor"


def changed_settings(package: str) -> dict[str, Any]:
    config = _module(f"{package}.config")
    defaults = {name: each.default for name, each in config._config.items() if not each.alias}
    now = {name: getattr(config, name) for name in defaults}
    return {name: each for name, each in now.items() if each != defaults[name]}


def written_inputs(compiled: Any) -> set[int] | None:
    found = getattr(compiled, "mutated_input_idxs", None)
    return None if found is None else set(found)


def _lowered(lowering: Any) -> Program:
    program = Program(lowering.module)
    for buffer in lowering.buffers:
        name, node = buffer.get_name(), buffer.get_origin_node()
        program.reads[name] = set(buffer.get_read_names())
        aliases = buffer.get_mutation_names() or name in lowering.mutated_buffers
        if node is not None and node.graph is lowering.module.graph and not aliases:
            program.nodes[name] = node
    return program


def _identity(compiled: Any) -> tuple[str, ...]:
    texts = compiled.inductor_post_grad_graph_str, compiled.source_code
    return tuple(re.sub(r"\s*# .*", "", each) for each in texts)


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Around a compilation of ours, which neither uses the caches nor shows in the counters."""
    counters = _module("_dynamo.utils").counters
    before = copy.deepcopy(counters)
    functorch = _module("_functorch.config")
    settings = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
    settings["force_non_lazy_backward_lowering"] = True
    try:
        with (
            _module("_inductor.config").patch(fx_graph_cache=False, fx_graph_remote_cache=False),
            functorch.patch({k: v for k, v in settings.items() if hasattr(functorch, k)}),
        ):
            yield
    finally:
        counters.clear()
        counters.update(before)


class Hooks:
    def __init__(self, execute: Execute, captures: list[Capture]) -> None:
        self._execute, self._captures = execute, captures
        self._stack = contextlib.ExitStack()
        self._sees_inductor = False
        # The compiled graphs that the present compilation has made or taken from a cache.
        self._loaded: list[Any] = []
        self._depth = 0
        # Why compiled code may run unseen.
        self.failure = ""

    def __enter__(self) -> Hooks:
        self._wrap("_dynamo.output_graph", "OutputGraph", "call_user_compiler", self._capture)
        # Importing Inductor takes seconds, which a check of eager models is spared.
        if "torch._inductor.compile_fx" in sys.modules:
            self._watch_inductor()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _wrap(self, module: str, kind: str, name: str, hook: Callable[..., Any]) -> bool:
        try:
            owner = getattr(_module(module), kind) if kind else _module(module)
            original = getattr(owner, name)
        except (ImportError, AttributeError):
            return False

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        self._stack.enter_context(mock.patch.object(owner, name, wrapped))
        return True

    def _watch_inductor(self) -> None:
        if self._sees_inductor:
            return
        self._sees_inductor = True
        code = "_inductor.output_code", "CompiledFxGraph"
        if not self._wrap(*code, "__call__", self._call):
            self.failure = "PyTorch's private interfaces failed (compiled graphs run unseen)"
        self._wrap(*code, "__init__", self._made)
        self._wrap(*code, "post_compile", self._ready)
        self._wrap("_inductor.compile_fx", "", "_compile_fx_inner", self._past_the_cache)
        self._wrap("_dynamo.backends.common", "AotAutograd", "__call__", self._past_the_cache)

    def _capture(self, original: Any, output: Any, graph: Any, inputs: Any, **kwargs: Any) -> Any:
        self._watch_inductor()
        # Without it a finding only lacks its pass.
        with contextlib.suppress(Exception):
            copied, held = _without_state(graph)
            kept = [_example(each) for each in (*inputs, *held)]
            modes = torch.is_grad_enabled(), torch._C._is_any_autocast_enabled()
            hook = torch.utils.hooks.RemovableHandle.next_id
            self._captures.append(Capture(copied, kept, output.compiler_fn, *modes, hook))
        return original(output, graph, inputs, **kwargs)

    def _call(self, original: Any, compiled: Any, inputs: list[Any]) -> Any:
        return self._execute(compiled, inputs, lambda given: original(compiled, given))

    def _made(self, original: Any, compiled: Any, *args: Any, **kwargs: Any) -> None:
        original(compiled, *args, **kwargs)
        try:
            given = (*args, *kwargs.values())
            kind = _module("_inductor.graph").GraphLowering
            _remember(compiled, _lowered(next(each for each in given if isinstance(each, kind))))
        except Exception as error:
            _remember(compiled, failure(error))

    def _ready(self, original: Any, compiled: Any, *args: Any, **kwargs: Any) -> Any:
        self._loaded.append(compiled)
        return original(compiled, *args, **kwargs)

    def _past_the_cache(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Code from a cache is what runs. It comes without its lowering, so the graph is compiled
        once more, and that lowering is taken if it has given the same code."""
        start = len(self._loaded)
        result = original(*args, **kwargs)
        cached = [each for each in self._loaded[start:] if id(each) not in _programs]
        if cached and not self._depth:
            start, self._depth = len(self._loaded), 1
            # Without it the printed graph is used.
            with contextlib.suppress(Exception), uncounted(), _own_output_strides():
                original(*args, **kwargs)
            fresh = {_identity(each): _programs.get(id(each)) for each in self._loaded[start:]}
            for each in cached:
                if (program := fresh.get(_identity(each))) is not None:
                    _remember(each, program)
            del self._loaded[start:]
            self._depth = 0
        return result


def _own_output_strides() -> contextlib.AbstractContextManager[Any]:
    """Inductor tells its caller the outputs' strides, and only once."""
    context = _module("_guards").TracingContext.try_get()
    if context is None or context.output_strides is None:
        return contextlib.nullcontext()
    return mock.patch.object(context, "output_strides", [])


def _without_state(module: Any) -> tuple[Any, list[Any]]:
    """A copy that takes the tensors which it held, such as an optimizer's, as its last inputs."""
    graph = copy.deepcopy(module.graph)
    held: dict[str, tuple[Any, Any]] = {}
    first = next(each for each in graph.nodes if each.op != "placeholder")
    with graph.inserting_before(first):
        for node in graph.find_nodes(op="get_attr"):
            if torch.is_tensor(tensor := operator.attrgetter(node.target)(module)):
                if node.target not in held:
                    held[node.target] = graph.placeholder(f"held_{len(held)}"), tensor
                node.replace_all_uses_with(held[node.target][0])
    for node in graph.find_nodes(op="get_attr"):
        if node.target in held:
            graph.erase_node(node)
    return torch.fx.GraphModule(module, graph), [tensor for _, tensor in held.values()]


def _example(value: Any) -> Any:
    if isinstance(value, torch.SymInt):
        return value.node.hint
    if isinstance(value, torch.Tensor):
        with unseen():
            # The step goes on to change its state.
            kept = value.detach().clone() if value.numel() <= _MOST_COPIED else value.detach()
        return kept.requires_grad_(value.requires_grad)
    return value


def lower(graph: Any, inputs: list[Any]) -> Callable[[list[Any]], Any]:
    """Generates code for an fx.GraphModule as it is, with none of the passes."""
    state = _module("_inductor.virtualized").V
    shapes = _module("fx.experimental.symbolic_shapes").ShapeEnv()
    fake = _module("_subclasses").FakeTensorMode(allow_non_fake_inputs=True, shape_env=shapes)
    propagation = _module("fx.passes.fake_tensor_prop").FakeTensorProp(graph, fake)
    fakes = [fake.from_tensor(each, static_shapes=True) for each in inputs]
    with uncounted(), torch.no_grad(), contextlib.ExitStack() as stack:
        stack.enter_context(_module("_guards").tracing(None))
        stack.enter_context(state.set_fake_mode(fake))
        propagation.propagate_dont_convert_inputs(*fakes)
        stack.enter_context(_module("_inductor.debug").DebugContext())
        lowering = _module("_inductor.graph").GraphLowering(graph, fakes, shape_env=shapes)
        stack.enter_context(state.set_graph_handler(lowering))
        if hasattr(state, "set_extern_kernel_nodes"):
            stack.enter_context(state.set_extern_kernel_nodes([]))
        lowering.run(*fakes)
        call: Callable[[list[Any]], Any] = lowering.compile_to_module().call
    return call


class _Lowering(Exception):
    """Stops a compilation at the graph that would be lowered."""


@contextlib.contextmanager
def passes_alone(
    run_pass: Callable[[str, Callable[[], str | None]], None], compiled: Callable[[Any], Any]
) -> Iterator[None]:
    """`run_pass` gets each pass's name, and what runs it. That gives the names of its rewrites, or
    None if it left the graph as it was. `compiled` makes a function of the graph that is left."""
    compile_fx = _module("_inductor.compile_fx")
    observer = _module("fx.passes.graph_transform_observer").GraphTransformObserver
    inner, graphs = compile_fx._compile_fx_inner, []

    def stop(lowering: Any, *_: Any) -> None:
        graphs.append(lowering.module)
        raise _Lowering

    def compile_inner(*args: Any, **kwargs: Any) -> Any:
        try:
            inner(*args, **kwargs)
        except Exception:
            if not graphs:
                raise
        # A graph without calls is not lowered.
        return compiled(graphs.pop() if graphs else args[0])

    def choosing(original: Any) -> Any:
        def apply(self: Any, function: Any) -> Any:
            results = []

            def run() -> str | None:
                counts = _module("_dynamo.utils").counters["inductor"]
                before, counted = str(self.gm.graph), counts.copy()
                results.append(original(self, function))
                names = (each for each in counts - counted if "pattern_matcher" not in each)
                return None if before == str(self.gm.graph) else ", ".join(names)

            stage = (self.subsystem or "").removesuffix("_passes")
            plain = not stage or stage.partition("_")[0] in self.passname
            run_pass(self.passname if plain else f"{stage} {self.passname}", run)
            return results[0] if results else None

        return apply

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(compile_fx, "_compile_fx_inner", compile_inner))
        stack.enter_context(
            mock.patch.object(_module("_inductor.graph").GraphLowering, "run", stop)
        )
        for name in ("apply_gm_pass", "apply_graph_pass"):
            stack.enter_context(
                mock.patch.object(observer, name, choosing(getattr(observer, name)))
            )
        yield
