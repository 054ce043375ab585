"""A Paddle layer in dygraph mode, watched through the patches on its ops."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import paddle

from qparity._arrays import Array
from qparity._deployed import layers
from qparity._deployed.graph import Again, Value
from qparity._deployed.runners.modules import ModuleRunner
from qparity._deployed.runners.paddle_ops import LINEAR, describe, new_value
from qparity._deployed.tracer import Tracer
from qparity._frameworks.paddle_side import dygraph_only
from qparity._frameworks.side import Side
from qparity._keys import ROOT
from qparity._outputs import leaves
from qparity._paddle import lines, operators, ops, patches, tensors


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    return (
        [_mapped(change, each) for each in value] if type(value) in (list, tuple) else change(value)
    )


def _as_tensor(array: Array) -> Any:
    return paddle.base.core.eager.Tensor(value=np.asarray(array, order="C"), place=tensors.CPU)


def _replay(function: patches.Wrapped, args: list[Any], kwargs: dict[str, Any]) -> Again:
    def again(arrays: list[Array]) -> list[Array]:
        given = iter(arrays)
        filled = _mapped(
            lambda each: _as_tensor(next(given)) if isinstance(each, Value) else each, args
        )
        results = ops.flattened(function(*filled, **kwargs))
        return [
            tensors.to_array(each)
            for each in results
            if tensors.is_tensor(each) and tensors.has_values(each)
        ]

    return again


def _unseen(function: patches.Wrapped, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


class _Recorder:
    """As the patches expect one."""

    constant = leak = staticmethod(_unseen)

    def __init__(self, tracer: Tracer, side: Side) -> None:
        self.busy = False
        self._tracer, self._open = tracer, [ROOT]
        self._paths = {id(module): path for path, module in side.modules().items()}
        # Each tensor is kept, so that no other gets its memory.
        self._known: dict[tuple[Any, ...], tuple[Any, Value]] = {}

    @staticmethod
    def _key(tensor: Any) -> tuple[Any, ...]:
        return tensor.data_ptr(), tuple(tensor.shape), tuple(tensor.strides), tensor.dtype

    def bind(self, tensor: Any, value: Value) -> Value:
        self._known[self._key(tensor)] = tensor, value
        return value

    def value(self, tensor: Any) -> Any:
        if not tensors.is_tensor(tensor) or not tensors.has_values(tensor):
            return tensor
        self._tracer.read.add(id(tensor))
        value = self._known.get(self._key(tensor), (None, None))[1]
        return value if value and value.load else self.bind(tensor, new_value(tensor, True))

    def layer(self, function: patches.Wrapped, args: Any, kwargs: Any) -> Any:
        self._open.append(self._paths.get(id(args[0]), self._open[-1]))
        try:
            return function(*args, **kwargs)
        finally:
            self._open.pop()

    def op(self, form: operators.Form, function: patches.Wrapped, args: Any, kwargs: Any) -> Any:
        tracer, self.busy = self._tracer, True
        try:
            op, own = form(args)
            given: list[Any] | None = None
            with tracer.guard(op.name) if not tracer.trace.unfit else contextlib.nullcontext():
                given = None if tracer.trace.unfit else self._begin(op, own)
                args = self._patched(args, given or [])
            result = function(*args, **kwargs)
            if given is not None and result is not NotImplemented:
                with tracer.guard(op.name):
                    return self._finish(op, own, given, kwargs, result)
            return result
        finally:
            self.busy = False

    def _begin(self, op: ops.Op, own: Any) -> list[Any]:
        given: list[Any] = _mapped(self.value, own)
        if op.writes and op.name != "batch_norm":
            # It may write to any of them, and so to whatever shares their memory.
            for tensor, value in [*self._known.values()]:
                if value.load is not None and any(
                    map(tensor._is_shared_buffer_with, filter(tensors.is_tensor, own))
                ):
                    value.hold(value.array)
                    if tensor._is_shared_buffer_with(own[0]) and "fake_" not in op.name:
                        del self._known[self._key(tensor)]
        return given

    def _patched(self, args: Any, given: list[Any]) -> Any:
        listener = self._tracer.listener
        values = [each for each in given if isinstance(each, Value)]
        if listener is None or all(each.constant for each in values):
            return args

        def patched(tensor: Any) -> Any:
            value = self.value(tensor)
            if not isinstance(value, Value) or value not in values or not value.constant:
                return tensor
            if (array := listener.before(value)) is None:
                return tensor
            value.hold(array)
            return _as_tensor(array).astype(tensor.dtype)

        return tuple(map(patched, args))

    def _finish(self, op: ops.Op, own: Any, given: list[Any], kwargs: Any, result: Any) -> Any:
        tracer, stores = self._tracer, op is operators.STORE or op.name == "set_value_"
        made = [own[0]] if stores else [*ops.flattened(result)]
        made = [each for each in made if tensors.is_tensor(each) and tensors.has_values(each)]
        if not made or op.name.startswith(("shape", "numel")) or op.name.endswith("_like"):
            return result
        values = list(map(new_value, made))
        tracer.module, tracer.line = self._open[-1], lines.users_line(sys._getframe(3))
        converted = tracer.module.endswith(("._quanter", "._dequanter"))
        tracer.layer = (
            tracer.module if converted else layers.serving(tracer.module) or tracer.module
        )
        name, given = (
            ("assign", given[-1:]) if op in (operators.STORE, ops.MOVE) else (op.name, given)
        )
        described = describe(tracer, name, given, values, _replay(op.function, given, kwargs))
        # Such an op's other results are its state.
        count = 1 if described.levels or described.affine else len(made)
        tracer.add(described, *values[:count])
        for tensor, value in zip(made[:count], values, strict=False):
            array = tracer.listener.after(value) if tracer.listener and not value.hidden else None
            if array is not None:
                value.hold(np.array(array))
                if tensor is result and not op.writes:
                    result = tensor = _as_tensor(value.array).astype(tensor.dtype)
                elif not tensors.overwrite(tensor, array):
                    raise ValueError("its result is a view that cannot take another value")
            self.bind(tensor, value)
        return result


def _legacy(name: str) -> patches.Wrapped:
    """Gives the old op's arguments the order of the new one's."""
    function = getattr(paddle._legacy_C_ops, name)

    def form(args: tuple[Any, ...]) -> tuple[ops.Op, tuple[Any, ...]]:
        named = dict(zip(args[3::2], args[4::2], strict=True))
        top = 2 ** (named.get("bit_length", 8) - 1) - 1
        settings = (
            named.get("quant_axis", 0),
            None,
            named.get("qmin", -top - 1),
            named.get("qmax", top),
        )
        return ops.Op(name, function), (*args[:3], None, None, *settings)

    def report(*args: Any) -> Any:
        listener = patches.listener()
        return (
            function(*args) if listener is None else listener.recorder.op(form, function, args, {})
        )

    return report


class DygraphRunner(ModuleRunner):
    def _watch(
        self, tracer: Tracer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Callable[[Any], Value | None]]:
        recorder = _Recorder(tracer, self.side)
        for _, each in leaves([args, kwargs], tensors.is_tensor):
            if tensors.is_tensor(each):
                value = recorder.bind(each, tracer.given(new_value(each)))
                if tracer.listener and (array := tracer.listener.after(value)) is not None:
                    value.hold(np.array(array))
                    tensors.overwrite(each, array)
        names = "hook context backward forward translate program raw_program closed_program".split()
        others = types.SimpleNamespace(**dict.fromkeys(names, _unseen))
        with contextlib.ExitStack() as stack:
            stack.enter_context(dygraph_only())
            for name in LINEAR:
                stack.enter_context(mock.patch.object(paddle._legacy_C_ops, name, _legacy(name)))
            listener = patches.Listener(recorder, others, others, recorder.layer)
            stack.enter_context(patches.Patches().applied(listener))
            return self.side.call(args, kwargs), recorder.value
