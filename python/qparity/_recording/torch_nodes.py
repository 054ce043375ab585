"""Takes a PyTorch model's gradients at the nodes of its own graph, which so keeps its bits."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch

from qparity._aten.places import next_node_number
from qparity._native import Entry
from qparity._recording.gradients import Receiver

_LEAF = torch._C._functions.AccumulateGrad


@dataclasses.dataclass
class _Open:
    first_node: int
    # By where their gradients go.
    inputs: dict[Any, Entry] = dataclasses.field(default_factory=dict)
    # The nodes of its outputs.
    made: list[Any] = dataclasses.field(default_factory=list)


class Nodes:
    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._open: list[_Open] = []
        # The outputs that each node made, the outermost module's first.
        self._outputs: dict[Any, list[tuple[int, Entry]]] = {}
        self._handles: list[Any] = []
        # By the key of its gradient: each view, and its version at the border.
        self._views: dict[str, tuple[Any, int]] = {}

    def enter(self) -> None:
        self._open.append(_Open(next_node_number()))

    def of_input(self, entry: Entry, tensor: Any) -> Any:
        if tensor.requires_grad:
            edge = id(tensor) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)
            self._open[-1].inputs[edge] = entry
            self._note_view(entry, tensor)
        return tensor

    def of_output(self, entry: Entry, tensor: Any, wanted: bool) -> Any:
        if wanted and not self._is_made_here(tensor.grad_fn):
            tensor = tensor.clone()
        if self._is_made_here(node := tensor.grad_fn):
            self._open[-1].made.append(node)
            if node not in self._outputs:
                outputs = self._outputs[node] = []
                self._handles.append(node.register_prehook(self._output_hook(outputs)))
            self._outputs[node].insert(0, (tensor.output_nr, entry))
            self._note_view(entry, tensor)
        return tensor

    def _note_view(self, entry: Entry, tensor: Any) -> None:
        if tensor._is_view():
            self._views[entry.key] = tensor, tensor._version

    def is_lost(self, key: str) -> bool:
        """After a change in place, a view's gradient goes past its node, straight to its base."""
        view, version = self._views.get(key, (None, 0))
        return view is not None and view._version != version

    def leave(self) -> None:
        """An input's gradient is taken wherever it leaves the module's nodes."""
        visit = self._open[-1]
        if visit.inputs and visit.made:
            self._watch_inputs(visit)
        self._open.pop()

    def _watch_inputs(self, visit: _Open) -> None:
        edges: dict[Any, list[tuple[Any, int]]] = collections.defaultdict(list)
        waiting = list(dict.fromkeys(visit.made))
        seen = {None, *waiting}
        while waiting:
            node = waiting.pop()
            for index, (target, number) in enumerate(node.next_functions):
                leaf = type(target) is _LEAF
                if (edge := id(target.variable) if leaf else (target, number)) in visit.inputs:
                    edges[edge].append((node, index))
                elif not leaf and target not in seen and target._sequence_nr() >= visit.first_node:
                    seen.add(target)
                    waiting.append(target)
        for edge, places in edges.items():
            take: Callable[[Entry, int, Any], Any] = self._receiver.gradient
            if len(places) > 1:
                take = functools.partial(self._receiver.share, count=len(places))
            for node, index in places:
                hook = self._input_hook(take, visit.inputs[edge], index)
                self._handles.append(node.register_hook(hook))

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._open, self._outputs, self._handles = [], {}, []

    def _is_made_here(self, node: Any) -> bool:
        return node is not None and node._sequence_nr() >= self._open[-1].first_node

    def _output_hook(self, outputs: list[tuple[int, Entry]]) -> Callable[[Any], Any]:
        passes = itertools.count(1)

        def hook(gradients: Any) -> Any:
            used, number = list(gradients), next(passes)
            for index, entry in outputs:
                if not self.is_lost(entry.key):
                    used[index] = self._receiver.gradient(entry, number, used[index])
            return _if_changed(used, gradients)

        return hook

    def _input_hook(
        self, take: Callable[[Entry, int, Any], Any], entry: Entry, index: int
    ) -> Callable[[Any, Any], Any]:
        passes = itertools.count(1)

        def hook(gradients: Any, _: Any) -> Any:
            used = list(gradients)
            used[index] = take(entry, next(passes), used[index])
            return _if_changed(used, gradients)

        return hook


def _if_changed(used: list[Any], gradients: Any) -> Any:
    """What a hook returns. Autograd checks that, and cannot for every kind of tensor."""
    return None if all(map(operator.is_, used, gradients)) else tuple(used)
