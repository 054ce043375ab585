"""A PyTorch model, watched from underneath."""

from __future__ import annotations

import contextlib
import functools
import linecache
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from qparity._aten import batches, ops
from qparity._aten.ops import Facts, tensors_in
from qparity._aten.places import is_users
from qparity._aten.tensors import is_wrapper
from qparity._compiled import sources
from qparity._deployed import layers
from qparity._deployed.graph import Value
from qparity._deployed.runners import torch_integers
from qparity._deployed.runners.forms import Form
from qparity._deployed.runners.modules import ModuleRunner
from qparity._deployed.runners.torch_ops import Call, describe, to_tensor
from qparity._deployed.runners.torch_storages import Storages, new_value
from qparity._deployed.tracer import Tracer
from qparity._frameworks.side import Side
from qparity._frameworks.torch_compiled import DynamoSide
from qparity._keys import ROOT
from qparity._trace import Line

_STORED_LEVELS = (torch.int8, torch.uint8, torch.int16, torch.int32)
_TRAINING = (
    "{}, as in training; call eval() on it, or move_exported_model_to_eval() if it was exported"
)


def _has_integer_kernels(module: Any) -> bool:
    home, name = type(module).__module__, type(module).__name__
    inside = home.startswith("torch.ao.nn") and ".quantized" in home and "reference" not in home
    return inside and not name.endswith("FloatFunctional")


def _is_stored(weight: Any) -> bool:
    packed = type(weight).__module__.startswith("torchao") and is_wrapper(type(weight))
    return packed or weight.dtype in _STORED_LEVELS


def form_of(side: Side) -> Form:
    modules = side.modules().values()
    graphs = (each.graph.nodes for each in modules if isinstance(each, torch.fx.GraphModule))
    code = " ".join(str(n.target) for nodes in graphs for n in nodes if n.op == "call_function")
    if isinstance(side.root, torch.jit.ScriptModule) and hasattr(side.root, "forward"):
        code = str(side.root.inlined_graph)
    kernels = ("quantized::", "aten::quantize_per", "method quantize_per")
    if any(map(_has_integer_kernels, modules)) or any(each in code for each in kernels):
        return Form.INTEGER_KERNELS
    stored = any(_is_stored(each) for each in side.tensors().values() if each.ndim > 1)
    return Form.CONVERTED if stored or "quantized_decomposed" in code else Form.TRAINED


class _Places:
    """By the stack, since a hook could keep a model off its fused path."""

    def __init__(self, side: Side) -> None:
        self._modules = side.modules()
        self._paths = {id(module): path for path, module in self._modules.items()}
        self._nodes: dict[tuple[Any, int], tuple[str, Line | None]] = {}

    def now(self) -> tuple[str, Line | None]:
        """The module, which is empty for a node that does not say, and the user's line."""
        frame: types.FrameType | None = sys._getframe(3)
        module: str | None = None
        line: Line | None = None
        while frame is not None and (module is None or line is None):
            code = frame.f_code
            users = is_users(code.co_filename, str(frame.f_globals.get("__name__")), code.co_name)
            # The watcher is on the stack twice for an op that it has decomposed.
            if users is None and code.co_name != "__torch_dispatch__":
                break
            if users and line is None:
                line = Line(code, frame.f_lineno)
            if code.co_name == "_wrapped_call_impl" and module is None:
                module = self._paths.get(id(frame.f_locals.get("self")))
            elif code.co_filename.startswith("<eval_with_key>") and code.co_name == "forward":
                layer, own = self._of_node(frame)
                module, line = layer if module is None else module, line or own
            frame = frame.f_back
        return ROOT if module is None else module, line

    def _of_node(self, frame: types.FrameType) -> tuple[str, Line | None]:
        key = frame.f_code, frame.f_lineno
        if key not in self._nodes:
            owner = frame.f_locals["self"]
            text = linecache.getline(frame.f_code.co_filename, frame.f_lineno, frame.f_globals)
            name = text.partition("=")[0].partition(":")[0].strip()
            node = next((each for each in owner.graph.nodes if each.name == name), None)
            outer = self._paths.get(id(owner), ROOT)
            self._nodes[key] = (
                ("", None) if node is None else (_layer_of(node, outer), sources.line_of(node))
            )
        return self._nodes[key]


def _layer_of(node: Any, outer: str) -> str:
    path, kind = next(reversed(node.meta.get("nn_module_stack", {}).values()), (None, ""))
    if path is None and not isinstance(node.target, torch._ops.OpOverload):
        return outer
    if path is None or "WrapperModule" in str(kind) or "quantize_per" in str(node.target):
        return ""
    path = path.removeprefix("L['self']").removeprefix(".")
    return ".".join(filter(None, ["" if outer == ROOT else outer, path])) or ROOT


def _has_an_integer_kernel(op: Any, args: Any) -> bool:
    quantized = any(each.is_quantized for each in tensors_in(args))
    return quantized and bool(op.has_kernel_for_dispatch_key(torch._C.DispatchKey.QuantizedCPU))


class _Watcher(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, tracer: Tracer, places: _Places) -> None:
        super().__init__()
        self._tracer, self._places = tracer, places
        self.storages = Storages(tracer, functools.partial(torch_integers.constant, tracer, ""))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tracer = kwargs or {}, self._tracer
        if not isinstance(op, torch._ops.OpOverload):
            tracer.refuse(f"runs {op}, which cannot be looked into")
        if op is torch.ops.aten.equal.default and not all(map(torch.is_tensor, args)):
            # TorchScript compares its constants, some of which reach a mode as plain numbers.
            return bool(args[0] == args[1])
        if tracer.trace.unfit:
            return op(*args, **kwargs)
        if any(map(is_wrapper, types)):
            return NotImplemented
        facts = ops.facts_of(op)
        if facts.is_composite and not _has_an_integer_kernel(op, args):
            with self:
                return ops.decompose(op, args, kwargs)
        if facts.is_view and facts.short not in ("resize_", "resize_as_", "set_"):
            return op(*args, **kwargs)
        finish = None
        with tracer.guard(facts.name):
            args, finish = self._begin(op, facts, args, kwargs)
        result = op(*args, **kwargs)
        if finish is not None:
            with tracer.guard(facts.name):
                finish(result)
        return result

    def _begin(
        self, op: Any, facts: Facts, args: Any, kwargs: Any
    ) -> tuple[Any, Callable[[Any], None] | None]:
        tracer, storages, named = self._tracer, self.storages, facts.named(args, kwargs)
        read = [
            each
            for name, given in named.items()
            if name not in facts.ignores
            for each in tensors_in(given)
        ]
        written = [each for name in facts.written(named) for each in tensors_in(named[name])]
        if facts.may_draw and facts.draws(named):
            tracer.refuse(_TRAINING.format("draws random numbers"))
        if (
            "batch_norm" in facts.short
            and named.get("training")
            and named.get("running_mean") is not None
        ):
            tracer.refuse(_TRAINING.format("normalizes by each batch's own statistics"))
        is_data = any(map(storages.is_data, [*read, *written]))
        if facts.is_view or not (is_data or tracer.whole):
            for each in written:
                storages.protect(each)
                storages.forget(each)
            return args, None
        if is_data:
            tracer.module, tracer.line = self._places.now()
            tracer.layer = layers.serving(tracer.module)
        values = {id(each): storages.value(each) for each in read}
        if is_data and tracer.listener is not None:
            args = tuple(self._patched(each, values) for each in args)
            named = facts.named(args, kwargs)
        observing = "_fq_" in facts.short
        wholes = [None if observing else storages.whole_of(each) for each in written]
        for each in written:
            storages.protect(each)

        def finish(result: Any) -> None:
            made = [
                each
                for each in tensors_in(result)
                if not storages.knows(each) or any(each is t for t in written)
            ]
            for each in written:
                storages.forget(each)
            if made := made or written:
                self._add(Call(op, facts, named, values, made[0]), made)
            for tensor, whole in zip(written, wholes, strict=True):
                if whole is not None:
                    storages.write_part(*whole, tensor, storages.value(tensor))

        return args, finish

    def _patched(self, tensor: Any, values: dict[int, Value]) -> Any:
        value, listener = values.get(id(tensor)), self._tracer.listener
        if value is None or not value.constant or listener is None or tensor.is_quantized:
            return tensor
        if (array := listener.before(value)) is None:
            return tensor
        value.hold(array)
        patched = to_tensor(array).to(tensor.device, tensor.dtype)
        # In its place in the order.
        items = [(id(patched) if each is value else key, each) for key, each in values.items()]
        values.clear()
        values.update(items)
        return patched

    def _add(self, call: Call, made: list[Any]) -> None:
        tracer, outputs = self._tracer, list(map(new_value, made))
        if call.op.namespace == "quantized" or made[0].is_quantized:
            torch_integers.add(tracer, call, outputs)
        else:
            tracer.add(describe(call), *outputs)
        for tensor, value in zip(made, outputs, strict=True):
            self.take(tensor, value)

    def take(self, tensor: Any, value: Value) -> None:
        self.storages.bind(tensor, value)
        listener = self._tracer.listener
        if listener is not None and (array := listener.after(value)) is not None:
            floats = to_tensor(array)
            # A quantized tensor takes floats only in its own layout.
            tensor.copy_(tensor.dequantize().copy_(floats) if tensor.is_quantized else floats)
            value.reload()


class TorchRunner(ModuleRunner):
    def __init__(self, side: Side) -> None:
        super().__init__(side)
        self._places = _Places(side)
        self._is_as_trained = form_of(side) == Form.TRAINED

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Without gradients, attention's fused path would skip the fake quantizers."""
        attention = torch.backends.mha
        before = attention.get_fastpath_enabled()
        attention.set_fastpath_enabled(before and not self._is_as_trained)
        try:
            with super()._running():
                yield
        finally:
            attention.set_fastpath_enabled(before)

    def _watch(
        self, tracer: Tracer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Callable[[Any], Value | None]]:
        side, watcher = self.side, _Watcher(tracer, self._places)
        with tracer.guard("an input"):
            for tensor in batches.tensors_of((args, kwargs)):
                if not watcher.storages.knows(tensor):
                    # Inputs may be views of one storage.
                    whole = (watcher.storages.whole_of(tensor) or [tensor])[0]
                    watcher.take(whole, tracer.given(new_value(whole)))
        eager = side.uncompiled() if isinstance(side, DynamoSide) else contextlib.nullcontext()
        with eager, watcher:
            return side.call(args, kwargs), watcher.storages.value
