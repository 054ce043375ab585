"""Where a recorder gets between the user's code and Paddle. All of this is private to Paddle.

While `to_static` is at work the dygraph patches are off, since its translator would trace them.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import linecache
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import paddle
from paddle.autograd.py_layer import PyLayer, PyLayerBackward
from paddle.base import core
from paddle.jit.dy2static.program_translator import StaticFunction

from qparity._frameworks.paddle_program import ProgramLayer
from qparity._paddle import operators
from qparity._paddle.ops import op_named

_NO_OPS = ("get_core_ops", "run_program", "_", "legacy")
_ABSENT = object()
_RELEASE = int(paddle.version.major), int(paddle.version.minor)
# Paddle 2 has another kind of program, which stays closed to us.
SHOWS_PROGRAMS = _RELEASE[0] != 2
Wrapped = Callable[..., Any]


class Listener(NamedTuple):
    """Its methods are given a function of Paddle's with the arguments, and make that call."""

    recorder: Any
    py_layers: Any
    launches: Any
    layer: Wrapped


_thread = threading.local()


def listener() -> Any:
    """This thread's, unless it is busy."""
    found = getattr(_thread, "listener", None)
    return None if found is None or found.recorder.busy else found


@functools.cache
def _reporting(method: str, function: Wrapped, *more: Any) -> Wrapped:
    handler = operator.attrgetter(method)

    def report(*args: Any, **kwargs: Any) -> Any:
        if (target := listener()) is None:
            return function(*args, **kwargs)
        return handler(target)(*more, function, args, kwargs)

    return report


@functools.cache
def _op(name: str, function: Wrapped) -> Wrapped:
    return _reporting("recorder.op", function, operators.as_it_is(op_named(name, function)))


class _Namespace:
    """A module of Paddle's, and the names in it under which ops can be called."""

    def __init__(self, space: dict[str, Any], ops: dict[str, str]) -> None:
        """`ops` has each op's own name, which is empty for to_tensor."""
        self._space, self._ops = space, ops
        self._own: dict[str, Any] = {}
        self._new: dict[str, Any] = {}

    def switch(self, on: bool) -> None:
        # The user may have patched one too.
        if on and not self._space.items() >= (self._own or {"": None}).items():
            self._own = {name: self._space[name] for name in self._ops}
            self._new = {
                name: _op(self._ops[name], own)
                if self._ops[name]
                else _reporting("recorder.constant", own)
                for name, own in self._own.items()
            }
        self._space.update(self._new if on else self._own)


@functools.cache
def _namespaces() -> list[_Namespace]:
    ops = {name: name for name in paddle._C_ops.__all__ if not name.startswith(_NO_OPS)}
    found = [_Namespace(vars(paddle._C_ops), ops)]
    names = {id(getattr(paddle._C_ops, name)): name for name in ops} | {id(paddle.to_tensor): ""}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "paddle" and "libpaddle" not in name and "_ops" not in name:
            if own := {
                key: names[id(each)] for key, each in vars(module).items() if id(each) in names
            }:
                found.append(_Namespace(vars(module), own))
    return found


def _apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    return vars(core.eager.PyLayer)["apply"].__get__(None, kind)(*args, **kwargs)


def _methods() -> Iterator[tuple[Any, str, Any]]:
    tensor = paddle.Tensor
    for name, form in operators.FORMS.items():
        yield tensor, name, _reporting("recorder.op", getattr(tensor, name), form)
    for kind, name, method in (
        (tensor, "numpy", "recorder.leak"),
        (tensor, "_getitem_from_offset", "recorder.leak"),
        (tensor, "register_hook", "py_layers.hook"),
        (PyLayerBackward, "__init__", "py_layers.context"),
        (PyLayerBackward, "backward", "py_layers.backward"),
        (paddle.nn.Layer, "__call__", "layer"),
        (ProgramLayer, "run", "launches.raw_program"),
    ):
        yield kind, name, _reporting(method, getattr(kind, name))
    yield PyLayer, "apply", classmethod(_reporting("py_layers.forward", _apply))


def _runners() -> list[tuple[Any, str, str]]:
    """Every program that to_static or jit.load runs goes through one of these."""
    package = paddle.jit.dy2static
    if not SHOWS_PROGRAMS:
        kind = package.partial_program.PartialProgramLayer
        return [(kind, name, "launches.closed_program") for name in ("__call__", "sot_call")]
    kind = importlib.import_module(f"{package.__name__}.pir_partial_program").PartialProgramLayer
    return [(kind, name, "launches.program") for name in ("__call__", "sot_call")]


class Patches:
    def __init__(self) -> None:
        self._methods = [
            (kind, name, vars(kind).get(name, _ABSENT), new) for kind, name, new in _methods()
        ]
        self._on = False

    def _switch(self, on: bool) -> None:
        if on == self._on:
            return
        for each in _namespaces():
            each.switch(on)
        for kind, name, own, new in self._methods:
            if on or own is not _ABSENT:
                setattr(kind, name, new if on else own)
            elif name in vars(kind):
                delattr(kind, name)
        self._on = on

    @contextlib.contextmanager
    def _switched(self, on: bool) -> Iterator[None]:
        was = self._on
        try:
            self._switch(on)
            yield
        finally:
            self._on = on
            self._switch(was)

    @contextlib.contextmanager
    def applied(self, target: Listener) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, _thread, "listener", getattr(_thread, "listener", None))
            _thread.listener = target
            for kind, name, method in [
                (StaticFunction, "__call__", "launches.translate"),
                *_runners(),
            ]:
                new = _reporting(method, getattr(kind, name))
                stack.enter_context(mock.patch.object(kind, name, new))
            stack.enter_context(self._switched(True))
            yield

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        noting = _keeping_lines() if _RELEASE >= (3, 1) else contextlib.nullcontext()
        with self._switched(False), noting:
            yield


@contextlib.contextmanager
def _keeping_lines() -> Iterator[None]:
    """The default translator notes the user's line on an op only when it logs."""
    from paddle.jit.sot.opcode_translator.executor.opcode_executor import OpcodeExecutorBase
    from paddle.jit.sot.symbolic.interpreter import Interpreter
    from paddle.jit.sot.symbolic.statement_ir import Statement

    def noted(statement: Any, *args: Any, **kwargs: Any) -> None:
        begin(statement, *args, **kwargs)
        statement.qparity_stack = []
        for each in OpcodeExecutorBase.call_stack:
            code, number = each.vframe.code, each._current_line
            # Paddle insists on two entries for each frame.
            statement.qparity_stack += [
                f'  File "{code.co_filename}", line {number}, in {code.co_name}',
                f"    {linecache.getline(code.co_filename, number).strip()}",
            ]

    def marking(method: Wrapped) -> Wrapped:
        def interpret(interpreter: Any, statement: Any, inputs: Any) -> Any:
            block = paddle.static.default_main_program().global_block()
            last = block.ops[-1:]
            result = method(interpreter, statement, inputs)
            for op in reversed(block.ops):
                if op in last:
                    break
                own = op.callstack if op.has_attr("op_callstack") else []
                starts = [at for at, each in enumerate(own) if __file__ in each]
                inner = own[starts[-1] + 2 :] if starts else []
                op.callstack = getattr(statement, "qparity_stack", []) + inner
            return result

        return interpret

    begin = Statement.__init__
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Statement, "__init__", noted))
        for name in ("api", "method", "layer"):
            new = marking(getattr(Interpreter, name))
            stack.enter_context(mock.patch.object(Interpreter, name, new))
        yield
