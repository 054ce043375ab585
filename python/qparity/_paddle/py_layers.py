"""Records the gradients that the user's own code gives: a PyLayer's, and a tensor's hook's."""

from __future__ import annotations

import functools
from typing import Any

import paddle

from qparity._native import Phase
from qparity._paddle import dialect, ops, tensors
from qparity._paddle.gradients import Custom
from qparity._paddle.patches import Wrapped
from qparity._paddle.recorder import Recorder, Visit
from qparity._trace import Call, Origin, Ref


class PyLayers:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._storages = recorder, recorder.storages
        # By the id of its context, which is kept alive.
        self._customs: dict[int, tuple[Any, Custom]] = {}
        self._opening: Custom | None = None

    def close(self) -> None:
        self._customs.clear()

    def _renamed(self, tensor: Any, custom: Custom) -> None:
        """The tensor gets a version of its own, so that a gradient can be told to be its."""
        source = self._storages.checked(tensor)
        copy = tensors.leaf(tensors.content(source), source.dtype, None)
        self._recorder.note(dialect.move(source, copy, custom.place))
        custom.outputs.append(self._storages.bind(tensor, copy))
        if any(custom.inputs):
            self._recorder.needed.add(copy.version)

    def _inputs(self, values: Any) -> list[Ref | None]:
        found = [
            (t, self._storages.ref(t)) for t in filter(tensors.is_tensor, ops.flattened(values))
        ]
        return [ref if self._recorder.flows(tensor, ref) else None for tensor, ref in found]

    def forward(self, function: Wrapped, args: Any, kwargs: Any) -> Any:
        if (
            not self._recorder.is_on()
            or self._recorder.phase != Phase.FORWARD
            or not paddle.is_grad_enabled()
        ):
            return function(*args, **kwargs)
        custom = self._opening = Custom(self._recorder.place())
        with self._recorder.unseen("a PyLayer"):
            custom.inputs = self._inputs([*args[1:], *kwargs.values()])
        result = function(*args, **kwargs)
        with self._recorder.unseen("a PyLayer"):
            blind = self._storages.blind
            for tensor in filter(tensors.is_tensor, ops.flattened(result)):
                self._renamed(tensor, custom)
            self._storages.blind = blind
            self._recorder.tape.append(custom)
        return result

    def context(self, function: Wrapped, args: Any, kwargs: Any) -> Any:
        if self._opening is not None:
            self._customs[id(args[0])], self._opening = (args[0], self._opening), None
        return function(*args, **kwargs)

    def backward(self, function: Wrapped, args: Any, kwargs: Any) -> Any:
        if (known := self._customs.get(id(args[0]))) is None:
            return self._recorder.plainly("", function, args, kwargs)
        return self._giving_gradients(known[1], functools.partial(function, args[0]), *args[1:])

    def hook(self, function: Wrapped, args: Any, kwargs: Any) -> Any:
        tensor, hook = args[0], kwargs.get("hook") or args[1]
        if not self._recorder.is_on() or self._recorder.phase != Phase.FORWARD or tensor.is_leaf:
            return function(*args, **kwargs)
        custom = Custom(self._recorder.place())
        with self._recorder.unseen("a hook"):
            custom.inputs = self._inputs(tensor)
            self._renamed(tensor, custom)
            self._recorder.tape.append(custom)

        def hooked(gradient: Any) -> Any:
            result = self._giving_gradients(custom, hook, gradient)
            custom.returned = custom.given if result is None else custom.returned
            return result

        return function(tensor, hooked)

    def _giving_gradients(self, custom: Custom, function: Wrapped, *given: Any) -> Any:
        if self._recorder.phase != Phase.BACKWARD or custom.given:
            self._storages.blind = True
            return function(*given)
        outer = self._recorder.events, self._recorder.visit, self._recorder.line
        self._recorder.events, self._recorder.visit, self._recorder.line = (
            custom.calls,
            Visit(custom.place.layer),
            custom.place.line,
        )
        try:
            with self._recorder.unseen("a gradient"):
                custom.given = [
                    self._storages.rewrite(each, tensors.copy_of(each, Origin.OUTSIDE))
                    if tensors.is_tensor(each) and tensors.has_values(each)
                    else None
                    for each in given
                ]
            result = function(*given)
            with self._recorder.unseen("a gradient"):
                custom.returned = [
                    self._storages.checked(each) if tensors.is_tensor(each) else None
                    for each in ops.flattened(result)
                ]
            return result
        except Exception as error:
            if error is not self._recorder.run.error:
                (
                    self._recorder.run.error,
                    self._recorder.run.error_place,
                    self._recorder.run.error_op,
                ) = error, self._recorder.place(), ""
            raise
        finally:
            custom.calls = [each for each in custom.calls if isinstance(each, Call)]
            self._recorder.events, self._recorder.visit, self._recorder.line = outer
