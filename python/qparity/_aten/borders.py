"""Takes the tensors at the modules' borders, and their gradients, without a node of its own in
the graph or a hook on a module: either would change what some programs run."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import torch

from qparity._aten import tensors
from qparity._aten.placements import placement_of
from qparity._aten.places import Places, in_backward, next_node_number
from qparity._aten.points import Points
from qparity._aten.tensors import unseen
from qparity._frameworks.side import Side
from qparity._keys import ROOT, map_fields, map_inputs, numbered
from qparity._module_trace import StockCall
from qparity._native import Phase
from qparity._outputs import leaves
from qparity._trace import Point, Run

# Is given what went wrong, and keeps it from the user's code.
Guard = Callable[[str], contextlib.AbstractContextManager[None]]


@dataclasses.dataclass
class _Visit:
    path: str
    number: int
    caller: str
    first_node: int
    # The names of the inputs, by where their gradients go.
    inputs: dict[Any, str] = dataclasses.field(default_factory=dict)


def _edge_of(tensor: Any) -> Any:
    return id(tensor) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def _if_changed(used: list[Any], gradients: Any) -> Any:
    """What a hook returns. Autograd checks that, and cannot for every kind of tensor."""
    return None if all(map(operator.is_, used, gradients)) else tuple(used)


class Borders:
    def __init__(
        self,
        side: Side,
        run: Run,
        points: Points,
        places: Places,
        guard: Guard,
        transposed: set[int],
        compared: bool,
    ) -> None:
        """`transposed` has the ids of the weights that the other side has the other way round.
        Unless the borders are `compared`, only the model's own is taken."""
        self._side = side
        self._run = run
        self._points = points
        self._places = places
        self._guard = guard
        self._transposed = transposed
        self._compared = compared
        self._handles: list[Any] = []
        # The outputs that each node made, the outermost module's first.
        self._outputs: dict[Any, list[tuple[int, str, str, str]]] = {}

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._outputs = [], {}

    def call(self, path: str, module: Any, inner: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """`inner` calls the module, with the user's hooks, which so count as part of it."""
        caller = self._places.layer
        self._places.enter(path)
        try:
            # A checkpoint's second pass is part of the backward pass.
            if in_backward():
                self._run.recomputed.add(path)
                return inner(module, *args, **kwargs)
            number = self._run.counts[path] = self._run.counts.get(path, 0) + 1
            visit = _Visit(path, number, caller, next_node_number())
            with self._guard("an input"):
                args, kwargs = self._enter(visit, module, args, kwargs)
            output = inner(module, *args, **kwargs)
            self._run.exits[path] = len(self._run.calls) - 0.75
            with self._guard("an output"):
                output = self._leave(visit, module, output)
            if path == ROOT and self._compared:
                self.take_results(ROOT, output, number)
            return output
        except Exception as error:
            if error is not self._run.error:
                self._run.error, self._run.error_op = error, ""
                self._run.error_place = self._places.now()
            raise
        finally:
            self._places.leave()

    def _enter(self, visit: _Visit, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._compared:
            if visit.path == ROOT:
                self._take_all(visit, "input", {**dict(enumerate(args)), **kwargs})
            return args, kwargs
        seen: dict[int, Any] = {}

        def take(name: str, value: Any) -> Any:
            if not torch.is_tensor(value) or not (
                tensors.is_float(value.dtype) or value.is_quantized
            ):
                return value
            if id(value) not in seen:
                if id(value) in self._transposed:
                    self._run.transposed_calls.add(visit.path)
                name = numbered(name, visit.number)
                author = None if visit.path == ROOT else visit.caller
                used = seen[id(value)] = self._take(visit.path, name, value, Phase.FORWARD, author)
                if used.requires_grad:
                    visit.inputs[_edge_of(used)] = name
            return seen[id(value)]

        args, kwargs = map_inputs(take, args, kwargs)
        visit.first_node = next_node_number()
        if len(args) + len(kwargs) > 1:
            self._run.arguments[visit.path] = args, kwargs
        with unseen():
            if (stock := self._side.stock(module)) is not None:
                state = self._side.stock_state(module, stock, "@before")
                call = StockCall(stock, module.training, state)
                self._run.stock_calls[visit.path, visit.number] = call
        return args, kwargs

    def _leave(self, visit: _Visit, module: Any, output: Any) -> Any:
        if not self._compared:
            if visit.path == ROOT:
                self._take_all(visit, "output", output)
            return output
        if (call := self._run.stock_calls.get((visit.path, visit.number))) is not None:
            with unseen():
                call.state |= self._side.stock_state(module, call.stock, "")
        made, replaced = [], {}
        for name, tensor in tensors.by_name(output):
            shown = numbered(name, visit.number)
            used = self._take(visit.path, shown, tensor, Phase.FORWARD, None)
            if used is not tensor:
                replaced[name] = used
            if used.grad_fn is not None and used.grad_fn._sequence_nr() >= visit.first_node:
                made.append(used.grad_fn)
                self._watch_output(visit, shown, used)
        if visit.inputs and visit.path != ROOT:
            self._watch_inputs(visit, made)
        return map_fields(replaced.get, output) if replaced else output

    def _take_all(self, visit: _Visit, name: str, value: Any) -> None:
        for each, tensor in tensors.by_name(value, name) if visit.number == 1 else ():
            self._take(ROOT, each, tensor, Phase.FORWARD, None)

    def _take(self, path: str, name: str, tensor: Any, phase: Phase, author: str | None) -> Any:
        """Gives the tensor to go on with."""
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return tensor
        for suffix, part in tensors.parts(tensor):
            dense = part if tensors.is_dense(part) else tensors.densified(part)
            point = self._points.new(path, name + suffix, phase, at_border=True, author=author)
            point.placement = placement_of(tensor)
            returned = path == ROOT and phase == Phase.FORWARD and name.startswith("output")
            point.required = returned and self._compared
            with unseen():
                value = (self._points.adopt if self._compared else self._points.take)(point, dense)
            if value is not None and dense is tensor and self._compared:
                tensor = tensor.clone()
                with unseen():
                    self._points.adopt(point, tensor)
                if phase == Phase.FORWARD:
                    self._run.copies.append(point)
        return tensor

    def take_results(self, owner: str, value: Any, number: int = 1) -> list[Point]:
        """All that has no point yet: numbers, arrays, texts, and tensors inside other objects."""
        taken = {each.name for each in self._run.points if each.owner == owner}
        before = len(self._run.points)
        for name, each in list(leaves(value, torch.is_tensor)):
            name = numbered(name, number)
            if any(known == name or known.startswith(name + "._") for known in taken):
                continue
            with self._guard("an output"):
                if isinstance(each, torch.Tensor):
                    self._take(owner, name, each, Phase.FORWARD, None)
                else:
                    self._take_array(owner, name, each)
        for point in self._run.points[before:]:
            point.required = True
        return self._run.points[before:]

    def _take_array(self, owner: str, name: str, array: Any) -> None:
        point = self._points.new(owner, name, Phase.FORWARD, at_border=True)
        with unseen():
            tensor = torch.tensor(array, device="cpu")
            self._points.take(point, tensor)
            assert point.ref is not None
            ref = self._points.items.get(float(array)) if array.shape == () else None
            if ref is not None:
                point.ref, point.own, point.own_type = ref, tensor, tensors.type_of(tensor.dtype)

    def _watch_output(self, visit: _Visit, name: str, tensor: Any) -> None:
        node = tensor.grad_fn
        if node not in self._outputs:
            self._outputs[node] = []
            self._handles.append(node.register_prehook(self._output_hook(self._outputs[node])))
        self._outputs[node].insert(0, (tensor.output_nr, visit.path, name, visit.caller))

    def _output_hook(self, outputs: list[tuple[int, str, str, str]]) -> Callable[[Any], Any]:
        passes = 0

        def hook(gradients: Any) -> Any:
            nonlocal passes
            passes += 1
            used = list(gradients)
            for index, path, name, caller in outputs:
                name = numbered(f"{name}.grad", passes)
                used[index] = self._take_gradient(path, name, used[index], caller)
            return _if_changed(used, gradients)

        return hook

    def _watch_inputs(self, visit: _Visit, made: list[Any]) -> None:
        """An input's gradient is the module's share alone, so it is taken where it leaves the
        module's last node. If there are several, their sum is compared further on."""
        edges: dict[str, list[tuple[Any, int]]] = {}
        waiting, seen = list(set(made)), set(made)
        while waiting:
            node = waiting.pop()
            for index, (target, number) in enumerate(node.next_functions):
                if target is None:
                    continue
                leaf = hasattr(target, "variable")
                name = visit.inputs.get(id(target.variable) if leaf else (target, number))
                if name is not None:
                    edges.setdefault(name, []).append((node, index))
                elif not leaf and target not in seen and target._sequence_nr() >= visit.first_node:
                    seen.add(target)
                    waiting.append(target)
        for name, ((node, index), *more) in edges.items():
            if not more:
                self._handles.append(node.register_hook(self._input_hook(visit.path, name, index)))

    def _input_hook(self, path: str, name: str, index: int) -> Callable[[Any, Any], Any]:
        passes = 0

        def hook(gradients: Any, _: Any) -> Any:
            nonlocal passes
            passes += 1
            used = list(gradients)
            shown = numbered(f"{name}.grad", passes)
            used[index] = self._take_gradient(path, shown, used[index], None)
            return _if_changed(used, gradients)

        return hook

    def _take_gradient(self, path: str, name: str, gradient: Any, author: str | None) -> Any:
        if gradient is not None:
            with self._guard("a gradient"):
                return self._take(path, name, gradient, Phase.BACKWARD, author)
        return gradient
