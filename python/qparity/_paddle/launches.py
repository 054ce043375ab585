"""Records each run of a static program, with what went into it and what came out."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from qparity._native import Phase
from qparity._paddle import programs, tensors
from qparity._paddle.execution import Execution
from qparity._paddle.patches import Wrapped
from qparity._paddle.recorder import Recorder
from qparity._trace import Origin, Ref
from qparity._types import dtype_named


class Launches:
    def __init__(self, recorder: Recorder, cache: dict[int, Any]) -> None:
        """`cache` keeps the programs from step to step."""
        self._recorder, self._storages, self._cache = recorder, recorder.storages, cache
        self._undo: list[Callable[[], object]] = []

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()

    def translate(self, function: Wrapped, args: Any, kwargs: Any) -> Any:
        if not paddle.jit.dy2static.program_translator.ProgramTranslator().enable_to_static:
            return function(*args, **kwargs)
        self._recorder.has_gaps |= type(args[0]).__name__ == "SymbolicStaticFunction"
        with self._recorder.patches.lifted():
            return function(*args, **kwargs)

    def closed_program(self, function: Wrapped, args: Any, kwargs: Any) -> Any:
        self._recorder.run.compiled = self._storages.blind = True
        self._recorder.run.unseen = (
            f"the programs of Paddle {paddle.__version__} cannot be looked into"
        )
        self._recorder.run.note = (
            f"{self._recorder.run.unseen}, so only outputs, gradients and state were compared"
        )
        return function(*args, **kwargs)

    def program(self, function: Wrapped, args: Any, kwargs: Any) -> Any:
        layer, inputs = args
        read = functools.partial(programs.translated, layer.program)
        program = self._cache.setdefault(id(layer.program), functools.cache(read))
        outputs: list[Any] = []

        def nesting(nest: Wrapped, flat: list[Any]) -> Any:
            outputs.extend(flat)
            return nest(flat)

        def run() -> tuple[Any, list[Any]]:
            with contextlib.ExitStack() as stack:
                for name in ("restore", "quick_restore"):
                    spy = functools.partial(nesting, getattr(layer._outputs, name))
                    setattr(layer._outputs, name, spy)
                    stack.callback(delattr, layer._outputs, name)
                return function(*args, **kwargs), outputs

        given = [
            each
            for each in paddle.utils.flatten(inputs)
            if isinstance(each, (paddle.Tensor, np.ndarray))
        ]
        return self._execute(program, [*given, *layer._params], run)

    def raw_program(self, function: Wrapped, args: Any, kwargs: Any) -> Any:
        layer, given, variant = args
        feeds = given | layer.variables()
        read = functools.partial(programs.raw, variant, list(feeds))
        program = self._cache.setdefault(id(variant), functools.cache(read))
        return self._execute(program, list(feeds.values()), lambda: (function(*args),) * 2)

    def _execute(self, program: Callable[[], programs.Program], feeds: list[Any], run: Any) -> Any:
        """`run` gives the result, and the program's outputs as a flat list."""
        self._recorder.run.compiled = True
        self._recorder.run.programs += (id(program),)
        if not self._recorder.is_on() or self._recorder.phase != Phase.FORWARD:
            return run()[0]
        execution = Execution(program, self._recorder.place(), paddle.get_rng_state(), [])
        with self._recorder.unseen("a static program"):
            execution.feeds = list(map(self._fed, feeds))
            self._recorder.note(execution)
        execution.raised = True
        self._recorder.busy = True
        try:
            result, outputs = run()
        finally:
            self._recorder.busy = False
        execution.raised = False
        with self._recorder.unseen("a static program"):
            execution.after = list(map(self._left, feeds, execution.feeds))
            for index, tensor in enumerate(outputs):
                execution.outputs.append(self._output(execution, index, tensor))
            self._recorder.tape.append(execution)
        return result

    def _fed(self, tensor: Any) -> Ref | None:
        if isinstance(tensor, np.ndarray):
            return tensors.leaf(tensor.copy(), dtype_named(tensor.dtype.name), Origin.OUTSIDE)
        empty = tensor.is_dense() and not tensors.has_values(tensor)
        return None if empty else self._storages.checked(tensor)

    def _left(self, tensor: Any, before: Ref | None) -> Ref | None:
        """State gets a new version even with its old bits: an average may have come to rest."""
        now = self._fed(tensor)
        if now is None or now is not before or not tensor.is_dense():
            return now
        if not (tensor.stop_gradient or (tensor.persistable and not tensor.is_leaf)):
            return now
        again = tensors.leaf(tensors.content(now), now.dtype, Origin.OUTSIDE)
        return self._storages.bind(tensor, again)

    def _output(self, execution: Execution, index: int, tensor: Any) -> Ref | None:
        if not tensors.has_values(tensor):
            return None
        ref = self._storages.bind(tensor, tensors.copy_of(tensor, Origin.OUTSIDE))

        def take(gradient: Any) -> None:
            with self._recorder.unseen("a gradient"):
                if gradient is not None and gradient._is_initialized():
                    execution.output_gradients[index] = tensors.copy_of(gradient, Origin.OUTSIDE)

        if not tensor.stop_gradient:
            self._recorder.needed.add(ref.version)
            self._undo.append(
                functools.partial(tensor._remove_grad_hook, tensor._register_grad_hook(take))
            )
        return ref
