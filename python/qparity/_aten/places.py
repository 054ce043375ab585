"""The layer, the phase and the user's line that a call belongs to."""

from __future__ import annotations

import bisect
import functools
import os
import sys
import sysconfig
import threading
import traceback
import types
from typing import Any

import torch

from qparity._keys import LOSS
from qparity._native import Phase
from qparity._trace import OPTIMIZER, Line, Place

_QPARITY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_WATCHING = tuple(_QPARITY + each + os.sep for each in ("_aten", "_compiled"))
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD = sysconfig.get_paths()["stdlib"] + os.sep
_FRAMEWORKS = ("torch", "torchao", "brevitas")


@functools.cache
def is_users(file: str, module: str, function: str) -> bool | None:
    """None for a frame beyond which the stack says nothing of the call."""
    if function == "_engine_run_backward":
        return None
    if file.startswith(_QPARITY):
        return False if file.startswith(_WATCHING) else None
    standard = file.startswith(("<frozen", _STANDARD)) and "-packages" not in file
    # Code that PyTorch generates has no module.
    standard |= file.startswith(("<eval_with_key>", _TORCH))
    return not standard and module.partition(".")[0] not in _FRAMEWORKS


def users_line(frame: types.FrameType | None) -> Line | None:
    while frame is not None:
        code = frame.f_code
        users = is_users(code.co_filename, str(frame.f_globals.get("__name__")), code.co_name)
        if users is None:
            break
        if users:
            return Line(code, frame.f_lineno)
        frame = frame.f_back
    return None


def in_backward() -> bool:
    return torch._C._current_autograd_node() is not None


def next_node_number() -> int:
    return int(torch.autograd._get_sequence_nr())


class _Nodes:
    """Those that one thread makes. Each thread has a count of its own."""

    def __init__(self) -> None:
        # The last node that had been made at each of these places.
        self._numbers = [next_node_number() - 1]
        self._places = [Place(LOSS, Phase.FORWARD, None)]
        self._task = torch._C._current_graph_task_id()

    def note(self, place: Place) -> None:
        if (number := next_node_number() - 1) > self._numbers[-1]:
            self._numbers.append(number)
            self._places.append(place)

    def has(self, number: int) -> bool:
        """A backward pass does not run the nodes that are made in it."""
        later = torch._C._current_graph_task_id() > self._task
        return later and self._numbers[0] < number <= self._numbers[-1]

    def place_of(self, number: int) -> Place:
        return self._places[min(bisect.bisect_left(self._numbers, number), len(self._places) - 1)]


class Places:
    """Autograd numbers its nodes as it makes them, which leads a backward call to its forward."""

    def __init__(self, layers_of_parameters: dict[int, str]) -> None:
        self._parameters = layers_of_parameters
        # Each open layer, and the node under which it was entered to be recomputed.
        self._open: list[tuple[str, Any]] = [(LOSS, None)]
        # A GPU's backward pass runs in another thread, where a checkpoint makes nodes too.
        self._own = _Nodes()
        self._by_thread = {threading.get_ident(): self._own}

    @property
    def layer(self) -> str:
        return self._open[-1][0]

    def in_graph(self) -> bool:
        return False

    def enter(self, layer: str) -> None:
        self._note(Place(self.layer, Phase.FORWARD, None))
        self._open.append((layer, torch._C._current_autograd_node()))

    def leave(self) -> None:
        self._note(Place(self.layer, Phase.FORWARD, None))
        self._open.pop()

    def now(self) -> Place:
        line = users_line(sys._getframe(1))
        layer, entered_under = self.layer, self._open[-1][1]
        node = torch._C._current_autograd_node()
        if node is None:
            place = Place(layer, Phase.OPTIMIZER if layer == OPTIMIZER else Phase.FORWARD, line)
        elif node is entered_under:
            place = Place(layer, Phase.BACKWARD, line)
        else:
            place = self.of_node(node, layer)
            place = place._replace(line=line or place.line)
        self._note(place)
        return place

    def of_node(self, node: Any, otherwise: str) -> Place:
        if hasattr(node, "variable"):
            return Place(self._parameters.get(id(node.variable), otherwise), Phase.BACKWARD, None)
        number, nodes = node._sequence_nr(), self._by_thread.get(threading.get_ident(), self._own)
        nodes = nodes if nodes.has(number) else self._own
        return nodes.place_of(number)._replace(phase=Phase.BACKWARD)

    def of_error(self, error: Exception, place: Place) -> Place:
        """`place` is where it was first seen, which for the backward pass is too far out."""
        for frame, number in traceback.walk_tb(error.__traceback__):
            node = frame.f_locals.get("self") if frame.f_code.co_name == "apply" else None
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                place = self.of_node(node, place.layer)
            elif (line := users_line(frame)) is not None and line.code is frame.f_code:
                place = place._replace(line=line._replace(number=number))
        return place

    def _note(self, place: Place) -> None:
        if (thread := threading.get_ident()) not in self._by_thread:
            self._by_thread[thread] = _Nodes()
        self._by_thread[thread].note(place)


class PlacesByStack(Places):
    """For a side whose modules' calls must not be wrapped, since a compiler would trace that."""

    def __init__(self, layers_of_parameters: dict[int, str], modules: dict[str, Any]) -> None:
        super().__init__(layers_of_parameters)
        self._paths = {id(module): path for path, module in modules.items()}

    @property
    def layer(self) -> str:
        frame = sys._getframe(1) if self._open[-1][0] != OPTIMIZER else None
        while frame is not None:
            if frame.f_code.co_name == "_wrapped_call_impl":
                if (path := self._paths.get(id(frame.f_locals.get("self")))) is not None:
                    return path
            frame = frame.f_back
        return self._open[-1][0]

    def in_graph(self) -> bool:
        """Whether the present call comes from a graph that Dynamo has captured."""
        frame: types.FrameType | None = sys._getframe(1)
        while frame is not None and (caller := frame.f_back) is not None:
            for name in _graphs_of(caller.f_code) if frame.f_code.co_name == "_fn" else ():
                graph = getattr(caller.f_globals.get(name), "_torchdynamo_orig_callable", None)
                if graph is frame.f_locals.get("fn"):
                    return True
            frame = caller
        return False


def _graphs_of(code: types.CodeType) -> list[str]:
    return [name for name in code.co_names if name.startswith("__compiled_fn")]
