"""Watches one side through one step, and takes its points: borders, gradients and state."""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Iterator
from typing import Any

from qparity._arrays import Array
from qparity._calls import arrays
from qparity._calls.masks import Masks
from qparity._frameworks.side import Side
from qparity._keys import LOSS, ROOT, escaped, map_inputs, numbered
from qparity._module_trace import StockCall
from qparity._names import Names
from qparity._native import Phase
from qparity._outputs import leaves
from qparity._paddle import across, lines, tensors
from qparity._paddle.launches import Launches
from qparity._paddle.patches import Listener, Wrapped
from qparity._paddle.py_layers import PyLayers
from qparity._paddle.recorder import Border, Recorder, Visit
from qparity._paddle.storages import memory_of
from qparity._paddle.timeline import PaddleRun, Timeline
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import OPTIMIZER, Origin, Place, Point, Ref, Run, Version
from qparity._types import dtype_named


def is_trained(tensor: Any) -> bool:
    """A quantizer's state loses its stop_gradient to the op that updates it."""
    return bool(tensor.is_leaf and not tensor.stop_gradient)


class Watcher:
    def __init__(
        self, side: Side, names: Names, leader: Run | None, optimizer: Any, programs: dict[int, Any]
    ) -> None:
        """`leader` is the candidate's run, if this is the reference."""
        self._side, self._names, self._optimizer = side, names, optimizer
        self.run = PaddleRun()
        recorder = self.recorder = Recorder(self.run)
        self._listener = Listener(
            recorder, PyLayers(recorder), Launches(recorder, programs), self._call_layer
        )
        self.recorder.masks = Masks(side, names, leader)
        self.timeline = self.run.timeline = Timeline(self.run, self.recorder, side)
        self._storages = self.recorder.storages
        self._theirs = names.by_key(LEADER, leader) if leader else {}
        self._paths = {id(module): path for path, module in side.modules().items()}
        state = self._tensors = side.tensors()
        self._turned = {id(t) for key, t in state.items() if names.pairing.is_transposed(key)}
        # The tensors whose gradients are compared, and the values that those are gradients of.
        self._trained: dict[str, tuple[Any, Ref]] = {}
        self._starts: dict[str, Ref] = {}
        self._given_memory: set[int] = set()
        self._points_of: dict[Version, list[Point]] = {}

    @contextlib.contextmanager
    def watching(self, batch: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[None]:
        """An exception of the user's code ends up in the run."""
        run, recorder = self.run, self.recorder
        with recorder.unseen("the state"):
            self._take_start(batch, args, kwargs)
        try:
            with recorder.patches.applied(self._listener):
                yield
            run.error = None
            with recorder.unseen("the state"):
                self._take_end()
        except Exception as error:
            self._note(error)
            # Paddle puts its own traceback first.
            said = re.findall(r"^\s*\w*Error: (.+)|^\s*(\(\w+\) .+)", str(error), re.MULTILINE)
            run.error_line = "".join(said[-1]) if said else ""
        finally:
            for each in (self._listener.launches, self._listener.py_layers, self._storages):
                each.close()

    def _note(self, error: Exception) -> None:
        """While `to_static` traces a model, only the traceback says which layer is at work."""
        run = self.run
        if error is run.error and run.error_place is not None:
            return
        place = Place(self.recorder.visit.path, self.recorder.phase, None)
        if place.phase == Phase.BACKWARD:
            place = place._replace(layer=ROOT)
        causes: list[BaseException | None] = [error]
        while causes[-1] is not None and len(causes) < 8:
            causes.append(causes[-1].__context__)
        for cause in filter(None, causes):
            for frame, number in traceback.walk_tb(cause.__traceback__):
                path = self._paths.get(id(frame.f_locals.get("self")))
                line = lines.line_at(frame.f_code.co_filename, number)
                place = Place(path or place.layer, place.phase, line or place.line)
        run.error, run.error_place, run.error_op = error, place, ""

    # Points

    def _take(self, point: Point, ref: Ref | None) -> Array | None:
        """Gives the candidate's value, if that is another."""
        point.ref = ref
        self.run.points.append(point)
        self.timeline.events.append(point)
        if ref is None:
            return None
        ref.version.observed = True
        self._points_of.setdefault(ref.version, []).append(point)
        theirs = self._theirs.get(self._names.key(FOLLOWER, point) or "") if self._theirs else None
        if theirs is None or theirs.ref is None or theirs.ref.dtype.is_float != ref.dtype.is_float:
            return None
        own, transposed = tensors.content(ref), self._names.is_transposed(point, self.run)
        if not arrays.fits(theirs.shape(), own.shape, transposed):
            return None
        value = arrays.fitted(theirs.value(), own, transposed)
        point.same = theirs.ref.dtype is ref.dtype and arrays.same_bits(own, value)
        return None if point.same else value

    def _take_border(self, path: str, name: str, tensor: Any, author: str | None) -> Point:
        """The reference goes on from the candidate's value, unless that would change its state."""
        ref = self._storages.checked(tensor)
        point = Point(path, name, True, Phase.FORWARD, None, 0, author)
        value = self._take(point, ref)
        if value is not None and tensor.is_dense() and memory_of(tensor) not in self._given_memory:
            if not tensors.overwrite(tensor, value):
                return point
            if ref.version.call is None:
                # The replay has nothing but its own content to know it by.
                self._storages.checked(tensor)
                return point
            for each in self._points_of[ref.version]:
                each.own = each.value()
            self.timeline.adopt(ref, tensors.to_array(tensor))
        return point

    def _state(self) -> Iterator[tuple[str, str, Any]]:
        """The key of a parameter or buffer, a suffix for an optimizer's slot, and the tensor."""
        state = self._tensors
        yield from ((key, "", each) for key, each in state.items() if tensors.has_values(each))
        for slot, by_name in getattr(self._optimizer, "_accumulators", {}).items():
            name = across.slot_name(self._optimizer, slot) if self._names.pairing.across else slot
            for key, tensor in state.items():
                if tensor.name in by_name:
                    yield key, f".{name}", by_name[tensor.name]

    def _given(self, tensor: Any) -> Ref:
        ref = self._storages.known(tensor) or tensors.copy_of(tensor, Origin.GIVEN)
        self._given_memory.add(memory_of(tensor))
        return self._storages.bind(tensor, ref)

    def _take_start(self, batch: Any, args: Any, kwargs: dict[str, Any]) -> None:
        for key, slot, tensor in self._state():
            ref = self._starts[key + slot] = self._given(tensor)
            self._take(Point(key, f"{slot}@before", False, Phase.START, None, 0, given=True), ref)
            if not slot and is_trained(tensor):
                self._trained[key] = tensor, ref
        given = [each for _, each in leaves(batch, tensors.is_tensor) if tensors.is_tensor(each)]
        for index, tensor in enumerate(filter(tensors.has_values, given)):
            point = Point("(batch)", f"/{index}", False, Phase.FORWARD, None, 0, given=True)
            self._take(point, self._given(tensor))

        def name_input(name: str, value: Any) -> None:
            if tensors.is_tensor(value) and tensors.has_values(value) and is_trained(value):
                self._trained[f"{ROOT}/{name}"] = value, self._given(value)

        map_inputs(name_input, args, kwargs)
        self.recorder.needed |= {ref.version for _, ref in self._trained.values()}

    def take_results(self, owner: str, value: Any) -> None:
        """Tensors, and numbers, arrays and texts too."""
        taken = {each.name: each for each in self.run.points if each.owner == owner}
        for name, each in list(leaves(value, tensors.is_tensor)):
            with self.recorder.unseen("an output"):
                if not tensors.is_tensor(each):
                    taken[name] = Point(owner, name, True, Phase.FORWARD, None, 0)
                    ref = tensors.leaf(each.copy(), dtype_named(each.dtype.name), Origin.OUTSIDE)
                    self._take(taken[name], ref)
                elif name not in taken:
                    taken[name] = self._take_border(owner, name, each, None)
                taken[name].required = True

    @contextlib.contextmanager
    def backward(self, loss: Any) -> Iterator[None]:
        recorder = self.recorder
        with recorder.unseen("the loss"):
            self.timeline.loss = self._storages.checked(loss) if not loss.stop_gradient else None
        self.timeline.events.append(Phase.BACKWARD)
        recorder.events, recorder.phase = None, Phase.BACKWARD
        yield
        recorder.events = self.timeline.events
        with recorder.unseen("a parameter's gradient"):
            self._take_gradients()

    def _take_gradients(self) -> None:
        """The optimizer starts afresh from them, and the reference's from the candidate's."""
        for key in [each for each in self._tensors if each not in self._trained]:
            self._take(Point(key, ".grad", False, Phase.BACKWARD, None, 0, required=True), None)
        for key, (tensor, value) in self._trained.items():
            gradient = tensor._grad_ivar()
            point = Point(key, ".grad", False, Phase.BACKWARD, None, 0, required=True)
            if gradient is None or not gradient._is_initialized():
                self._take(point, None)
                continue
            real = tensors.copy_of(gradient, Origin.OUTSIDE)
            self.timeline.real_gradients.append((value, real))
            if (theirs := self._take(point, real)) is not None:
                tensors.overwrite(gradient, theirs)
            if gradient.is_dense():
                array = tensors.content(real) if theirs is None else tensors.to_array(gradient)
                given = self._storages.rewrite(
                    gradient, tensors.leaf(array, real.dtype, Origin.GIVEN)
                )
                given.version.previous = real.version
                self._take(
                    Point(key, ".grad@given", False, Phase.BACKWARD, None, 0, given=True), given
                )

    def update(self) -> None:
        self.recorder.visit, self.recorder.phase = Visit(OPTIMIZER), Phase.OPTIMIZER
        self.run.updates += 1
        self._storages.updating = True
        self._optimizer.step()

    def _take_end(self) -> None:
        # A buffer may have been replaced.
        adopted, self._tensors = [], self._side.tensors()
        for key, slot, tensor in self._state():
            ref, point = (
                self._storages.checked(tensor),
                Point(key, f"{slot}@after", False, Phase.END, None, 0),
            )
            unread = not (ref.version.touched or self.timeline.executions)
            point.idle = ref is self._starts.get(key + slot) and unread
            value = self._take(point, ref)
            # State that nothing reads stays as it is, until something does.
            if value is not None:
                if not (point.idle and self._theirs[self._names.key(FOLLOWER, point) or ""].idle):
                    adopted.append((tensor, value))
        for tensor, value in adopted:
            if not tensors.overwrite(tensor, value):
                self._side.assign(tensor, value)

    # Borders

    def _call_layer(self, function: Wrapped, args: Any, kwargs: dict[str, Any]) -> Any:
        """The user's hooks count as part of their layer."""
        recorder, module = self.recorder, args[0]
        path = self._paths.get(id(module))
        if path is None or recorder.phase != Phase.FORWARD:
            self.run.recomputed.update([path] if path else [])
            return function(*args, **kwargs)
        number = self.run.counts[path] = self.run.counts.get(path, 0) + 1
        caller = recorder.visit
        visit = recorder.visit = Visit(path, number, caller)
        try:
            with recorder.unseen("an input"):
                self._enter(visit, module, args[1:], kwargs)
            output = function(*args, **kwargs)
            with recorder.unseen("an output"):
                self._leave(visit, module, output)
            if path == ROOT and number == 1:
                self.take_results(ROOT, output)
            return output
        except Exception as error:
            self._note(error)
            raise
        finally:
            recorder.visit = caller

    def _enter(self, visit: Visit, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        seen: set[int] = set()
        assert visit.caller is not None
        author = None if visit.caller.path == LOSS else visit.caller.path

        def take(name: str, value: Any) -> None:
            if tensors.is_tensor(value) and tensors.has_values(value) and id(value) not in seen:
                seen.add(id(value))
                if id(value) in self._turned:
                    self.run.transposed_calls.add(visit.path)
                if tensors.dtype_of(value.dtype).is_float:
                    name = numbered(name, visit.number)
                    visit.inputs[name] = self._take_border(visit.path, name, value, author).ref

        map_inputs(take, args, kwargs)
        self.timeline.events.append(Border(visit, leaving=False))
        if len(args) + len(kwargs) > 1:
            self.run.arguments[visit.path] = args, kwargs
        if (stock := self._side.stock(module)) is not None:
            state = self._side.stock_state(module, stock, "@before")
            self.run.stock_calls[visit.path, visit.number] = StockCall(
                stock, module.training, state
            )

    def _leave(self, visit: Visit, module: Any, output: Any) -> None:
        self.timeline.events.append(Border(visit, leaving=True))
        if (call := self.run.stock_calls.get((visit.path, visit.number))) is not None:
            call.state |= self._side.stock_state(module, call.stock, "")
        for name, value in _tensors_in(output, "output"):
            name = numbered(name, visit.number)
            visit.outputs[name] = self._take_border(visit.path, name, value, None).ref


def _tensors_in(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (tuple, list, dict)):
        for part, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_in(each, f"{name}.{escaped(part)}")
    elif tensors.is_tensor(value) and tensors.has_values(value):
        yield name, value
