"""Which stage of the compiler changes what a captured graph means.

The graph is compiled with ever more of the stages, and each result is run in float64 on the inputs
that it was captured with. No kernel is generated, and nothing enters Dynamo's cache.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from qparity._aten import cuda, evaluate, tensors
from qparity._aten.ops import facts_of, tensors_in
from qparity._aten.places import in_backward
from qparity._aten.widen import wide_type, widened
from qparity._calls import arrays
from qparity._compiled import inductor, interpreter
from qparity._compiled.inductor import Capture

Backend = Callable[[Any, list[Any]], Any]
# Far above what constants that were rounded to float32 do, and below a fault of 1e-5.
_EQUAL = 2.0**-19
_PARTITIONER = (
    ("activation_memory_budget", 1.0),
    ("aggressive_recomputation", False),
    ("cse", False),
)


class Look(enum.Enum):
    """What is compared, in the order in which it is tried."""

    VALUES = enum.auto()
    # Which outputs and inputs share theirs.
    MEMORY = enum.auto()
    # A later batch may reach a limit that the first did not.
    LARGER_VALUES = enum.auto()


@dataclasses.dataclass
class Stage:
    name: str
    reason: str


class _InFloat64(TorchDispatchMode):  # type: ignore[misc]
    """Random numbers go by their shape, so that every stage gets the same. A backward pass gets
    others, unless it draws from the generator's earlier state or from an earlier seed."""

    supports_higher_order_operators = True

    def __init__(self, meant: tuple[Any, ...]) -> None:
        """A cast to one of the `meant` types still rounds."""
        super().__init__()
        self._meant = meant
        self._sources: set[Any] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(op, torch._ops.OpOverload):
            return op(*args, **(kwargs or {}))
        facts = facts_of(op)
        if facts.is_view:
            return op(*args, **(kwargs or {}))
        narrow = (kwargs or {}).get("dtype") if facts.short == "_to_copy" else None
        if narrow is not None and narrow.is_floating_point:
            if narrow.itemsize == 1 or narrow in self._meant:
                return args[0].float().to(narrow)
        args, kwargs = tuple(widened(args)), {k: widened(v) for k, v in (kwargs or {}).items()}
        cuda.refuse_like_a_cpu(op, args, kwargs)
        named = facts.named(args, kwargs)
        seeded = facts.name in interpreter.SEEDED
        if not seeded and not facts.draws(named):
            return evaluate.as_decomposed(op, args, kwargs)
        source = int(named["seed"]) if seeded else tensors.to_array(torch.get_rng_state()).tobytes()
        if not in_backward():
            self._sources.add(source)
        made = op(*args, **kwargs)
        like = made[0] if facts.short == "native_dropout" else made
        if not torch.is_tensor(like) or not like.is_floating_point():
            return made
        normal = "randn" in f"{facts.short}{named.get('mode')}" or "normal" in facts.short
        generator = torch.Generator().manual_seed(int(source in self._sources))
        draw = torch.randn if normal else torch.rand
        numbers = draw(like.shape, generator=generator, dtype=torch.float64).to(like.device)
        if facts.short == "native_dropout":
            return args[0] * (numbers > named["p"]) / (1 - named["p"]), numbers > named["p"]
        if facts.short.startswith("bernoulli"):
            return made.copy_(numbers > 1 - named.get("p", args[0]))
        return numbers if seeded else made.copy_(numbers)


class Stages:
    def __init__(self, capture: Capture, look: Look) -> None:
        self._capture, self._look = capture, look
        working = {each.dtype for each in tensors_in(capture.inputs)}
        mixed = capture.autocast or "autocast" in capture.graph.code
        self._meant = () if mixed else tuple({torch.float16, torch.bfloat16} - working)
        self._expected = self._results(lambda graph, _: graph)
        self._reaches_inductor = False
        # Those that change a graph, with the names of their rewrites.
        self._passes: dict[str, str] = {}

    def first_wrong(self) -> Stage | None:
        """None if the whole back end keeps the meaning."""
        from torch._dynamo.backends.common import aot_autograd
        from torch._functorch.partitioners import min_cut_rematerialization_partition
        from torch._inductor.decomposition import select_decomp_table

        def traced(**options: Any) -> Backend:
            backend: Backend = aot_autograd(
                fw_compiler=_boxed, keep_inference_input_mutations=True, **options
            )
            return backend

        if not self._differs(self._without(None)):
            return None
        if self._differs(traced()):
            reason = "the captured graph is right, and AOTAutograd's trace of it is not"
            return Stage("functionalization", reason)
        cutting = functools.partial(traced, partition_fn=min_cut_rematerialization_partition)
        table = dict(select_decomp_table()) if self._reaches_inductor else {}
        if self._reaches_inductor and self._differs(traced(decompositions=table)):
            return self._decomposition(table, lambda each: traced(decompositions=each))
        if self._differs(cutting(decompositions=table)):
            reason = "the joint graph is right, and its forward and backward parts are not"
            return Stage("partitioner", reason + self._setting("_functorch", _PARTITIONER))
        # An earlier pass may only prepare what a later one gets wrong.
        for name in sorted(reversed(self._passes), key=lambda each: "custom" not in each):
            if not self._differs(self._without(name)):
                options = [(name, None)] if "custom" in name else [("pattern_matcher", False)]
                setting = self._setting("_inductor", tuple(options))
                rewrites = self._passes[name] and f" ({self._passes[name]})"
                return Stage(name, f"the difference goes away without it{rewrites}{setting}")
        if self._reaches_inductor:
            setting = self._setting("_inductor", (("pattern_matcher", False), ("freezing", False)))
            return Stage("Inductor's passes", f"the graph that they are given is right{setting}")
        return Stage("back end", "the graph that it is given is right")

    def _decomposition(self, table: dict[Any, Any], backend: Callable[[Any], Backend]) -> Stage:
        used: dict[Any, None] = {}

        def noting(op: Any, *args: Any, **kwargs: Any) -> Any:
            used[op] = None
            return table[op](*args, **kwargs)

        self._results(backend({op: functools.partial(noting, op) for op in table}))
        ops = list(used)
        right, wrong = 0, len(ops)
        while wrong - right > 1:
            middle = (right + wrong) // 2
            if self._differs(backend({op: table[op] for op in ops[:middle]})):
                wrong = middle
            else:
                right = middle
        name = f"decomposition of {facts_of(ops[right]).name}" if ops else "decomposition"
        return Stage(name, "the traced graph is right until this op is decomposed")

    def _setting(self, package: str, options: tuple[tuple[str, Any], ...]) -> str:
        config = getattr(torch, package).config
        for name, value in options:
            own = self._own_options()
            with contextlib.ExitStack() as stack:
                if name in own:
                    stack.enter_context(mock.patch.dict(own, {name: value}))
                elif getattr(config, name, value) == value:
                    continue
                stack.enter_context(config.patch({name: value}))
                if not self._differs(self._without(None)):
                    return f"; torch.{package}.config.{name} = {value} avoids it"
        return ""

    def _own_options(self) -> dict[str, Any]:
        """Those given to torch.compile."""
        options = getattr(inductor.unwrapped(self._capture.backend), "config", None)
        return options if isinstance(options, dict) else {}

    def _without(self, skipped: str | None) -> Backend:
        """The user's own back end, up to the graph that Inductor would lower."""

        def run_pass(name: str, run: Callable[[], str | None]) -> None:
            if name != skipped and (rewrites := run()) is not None:
                self._passes[name] = rewrites or self._passes.get(name, "")

        def backend(graph: Any, inputs: list[Any]) -> Any:
            with inductor.passes_alone(run_pass, self._interpreted):
                return self._capture.backend(graph, inputs)

        return backend

    def _interpreted(self, graph: Any) -> Any:
        self._reaches_inductor = True
        return _boxed(graph, [])

    def _differs(self, backend: Backend) -> bool:
        results = self._results(backend)
        if len(results) != len(self._expected):
            return True
        with arrays.quietly():
            # A gradient may be 0 but for rounding errors.
            least = 2.0**-24 * max(map(arrays.largest, results), default=0)
            return any(
                (a.shape, a.dtype.kind) != (b.shape, b.dtype.kind)
                or arrays.mismatch(a, b, _EQUAL * arrays.size_of(a, least))
                for a, b in zip(self._expected, results, strict=True)
            )

    def _results(self, backend: Backend) -> list[Any]:
        """The outputs, the inputs afterwards and their gradients."""
        capture = self._capture
        with _apart(capture):
            graph = torch.fx.GraphModule(capture.graph, copy.deepcopy(capture.graph.graph))
            function = backend(graph, _copies(capture.inputs, lambda dtype: dtype)[1])
            if self._look == Look.MEMORY:
                inputs = _copies(capture.inputs, lambda dtype: dtype)[1]
                memory = [
                    x.untyped_storage()._cdata for x in tensors_in([inputs, function(*inputs)])
                ]
                return [np.array(list(map(memory.index, memory)))]
            given = capture.inputs
            if self._look == Look.LARGER_VALUES:
                given = [_larger(each) for each in given]
            leaves, inputs = _copies(given, wide_type)
            with _InFloat64(self._meant):
                outputs = tensors_in(function(*inputs))
                found = [*outputs, *tensors_in(inputs)]
                roots = [each for each in outputs if each.requires_grad]
                if roots and leaves:
                    weights = [_ramp(each) for each in roots]
                    gradients = torch.autograd.grad(roots, leaves, weights, materialize_grads=True)
                    found += gradients
        return [tensors.to_array(each) for each in found]


@contextlib.contextmanager
def _apart(capture: Capture) -> Iterator[None]:
    devices = {each.device for each in tensors_in(capture.inputs) if each.is_cuda}
    with _disable_current_modes(), torch.random.fork_rng(devices), inductor.uncounted():
        with torch.set_grad_enabled(capture.gradients):
            yield


def _ramp(like: Any) -> Any:
    """Ones would be blind behind a softmax or a norm."""
    steps = torch.arange(like.numel(), dtype=torch.float64, device=like.device)
    return (steps * 2.399).cos().view(like.shape)


def _larger(value: Any) -> Any:
    if not torch.is_tensor(value) or not value.is_floating_point():
        return value
    return (value.detach() * 4).requires_grad_(value.requires_grad)


def _copies(inputs: list[Any], cast: Callable[[Any], Any]) -> tuple[list[Any], list[Any]]:
    """Gives the leaves that need a gradient, and the inputs, which a graph may write to."""
    leaves, copies = [], []
    for each in inputs:
        if torch.is_tensor(each):
            needed = each.requires_grad
            each = each.detach().to(cast(each.dtype), copy=True)
            if needed and torch.is_grad_enabled():
                leaves.append(each.requires_grad_())
                each = each.clone()
        copies.append(each)
    return leaves, copies


def _boxed(graph: Any, _: list[Any]) -> Any:
    def run(inputs: list[Any]) -> Any:
        def call(node: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            own = interpreter.name_of(node).startswith("prims.inductor_")
            whole = isinstance(node.target, torch._ops.HigherOrderOperator)
            if whole or (own and "stride" not in node.name):
                return node.target(*args, **kwargs)
            return interpreter.apply(node.target, args, kwargs)

        return interpreter.run(graph, list(inputs), call)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
