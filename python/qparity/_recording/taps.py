"""Takes the tensors of one step of the user's loop: borders, gradients and statistics."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

from qparity._arrays import FLOAT32_EPSILON, Array
from qparity._frameworks.side import Side
from qparity._keys import LOSS, ROOT, layer_of, map_fields, map_inputs, numbered
from qparity._native import Entry, Phase
from qparity._outputs import leaves
from qparity._recording.gradients import BorderGradients, Copies
from qparity._recording.paddle_totals import Totals
from qparity._trace import Ref

T = TypeVar("T")


@dataclasses.dataclass
class Taken:
    entry: Entry
    value: Array
    # As Side.narrow_type and Side.level give them.
    narrow_type: str | None = None
    level: float = 0.0
    # In a follower, if the leader has another value: the tensor among the step's calls.
    ref: Ref | None = None


@dataclasses.dataclass
class Visit:
    """One call of a module."""

    path: str
    number: int
    # Each input as it came, as the module got it, and the version of that.
    inputs: list[tuple[Any, Any, int]] = dataclasses.field(default_factory=list)


def entry_of(path: str, name: str, author: str | None, phase: Phase) -> Entry:
    """What a module is handed is its caller's work: `fc/input` is named `(model)/fc.input`."""
    if author is None or author == path:
        return Entry(f"{path}/{name}", path, phase)
    return Entry(f"{author}/{path.removeprefix(author + '.')}.{name}", author, phase)


class Taps:
    """It changes nothing. A subclass may have the step go on from other values."""

    def __init__(self, side: Side, tapped: Collection[str], summed: bool = False) -> None:
        """`tapped` has the modules whose borders are taken. `summed` is Leader.sums_gradients."""
        self._side, self._tapped, self._summed = side, tapped, summed
        self._gradients = self._border_gradients()
        # By key, causes before effects. None keeps a statistic's place until the model returns.
        self._taken: dict[str, Taken | None] = {}
        self._counts: dict[str, int] = {}
        self._open: list[Visit] = []
        self._sums: dict[str, Any] = {}
        # By shape. What one module gives is mostly what the next one takes.
        self._latest: dict[tuple[int, ...], Array] = {}
        self._statistics = [key for key, t in side.tensors().items() if side.is_statistic(key, t)]
        # The innermost first: an observer before its quantizer.
        self._unplaced = sorted(self._statistics, key=lambda key: -layer_of(key).count("."))
        # The keys of all that the model returned.
        self.outputs: list[str] = []
        # Of the coarsest type seen.
        self.epsilon = FLOAT32_EPSILON
        # What went wrong in a hook of ours, after which the step runs on without them.
        self.failure: Exception | None = None

    def _border_gradients(self) -> BorderGradients:
        if self._summed:
            return Copies(self._side, self)
        if self._side.framework == "paddle":
            return Totals(self._side, self)
        from qparity._recording.torch_nodes import Nodes

        return Nodes(self)

    def taken(self) -> list[Taken]:
        return [each for each in self._taken.values() if each is not None]

    def saw_the_model(self) -> bool:
        return ROOT in self._counts

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Our hooks go around the user's, which so count as part of their module."""
        side = self._side
        with contextlib.ExitStack() as stack:
            stack.callback(self._gradients.close)
            for path, module in side.modules().items():
                for handle in side.hook(module, *self._module_hooks(path)):
                    stack.callback(handle.remove)
            for key, tensor in side.tensors().items():
                if side.needs_gradient(tensor):
                    stack.callback(tensor.register_hook(self._parameter_hook(key, tensor)).remove)
            yield

    def _guarded(self, work: Callable[[], T], otherwise: T) -> T:
        if self.failure is None:
            try:
                return work()
            except Exception as error:
                self.failure = error
        return otherwise

    def _module_hooks(self, path: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
        def enter(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return self._guarded(lambda: self._enter(path, module, args, kwargs), (args, kwargs))

        def leave(module: Any, args: Any, output: Any) -> Any:
            return self._guarded(lambda: self._leave(path, module, output), output)

        return enter, leave

    # The forward pass

    def _enter(self, path: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        side, caller = self._side, self._open[-1].path if self._open else None
        self._counts[path] = self._counts.get(path, 0) + 1
        self._open.append(visit := Visit(path, self._counts[path]))
        self._gradients.enter()
        self.epsilon = max(self.epsilon, side.autocast_epsilon())

        def cross(name: str, value: Any) -> Any:
            if not side.is_tensor(value) or not (side.epsilon(value) or side.level(value)):
                return value
            for original, used, _ in visit.inputs:
                if original is value:
                    return used
            name = numbered(name, visit.number)
            self._take(entry := entry_of(path, name, caller, Phase.FORWARD), value)
            gradient = entry_of(path, f"{name}.grad", None, Phase.BACKWARD)
            used = self._going_on(entry, value, self._gradients.of_input(gradient, value))
            visit.inputs.append((value, used, side.version(used)))
            return used

        return map_inputs(cross, args, kwargs) if path in self._tapped else (args, kwargs)

    def _leave(self, path: str, module: Any, output: Any) -> Any:
        side, visit = self._side, self._open.pop()
        caller = self._open[-1].path if self._open else LOSS
        for original, used, version in visit.inputs if side.keeps_aliases else ():
            if used is not original and side.version(used) != version:
                side.write_back(original, used)
        self._take_statistics(path)

        def cross(name: str, value: Any) -> Any:
            if not side.is_tensor(value):
                return value
            name = numbered(name, visit.number)
            self._take(entry := entry_of(path, name, None, Phase.FORWARD), value)
            gradient = entry_of(path, f"{name}.grad", caller, Phase.BACKWARD)
            watched = self._gradients.of_output(gradient, value, self._is_wanted(gradient))
            return self._going_on(entry, value, watched)

        if path in self._tapped:
            output = map_fields(cross, output)
        self._gradients.leave()
        if path == ROOT:
            self._take_results(output, visit.number)
        return output

    def _take_statistics(self, path: str) -> None:
        """Each goes before its module's output, with the value that the model leaves it with."""
        prefixes = ("",) if path == ROOT else (f"{path}.", f"{path}/")
        for key in [key for key in self._unplaced if key.startswith(prefixes)]:
            self._unplaced.remove(key)
            self._taken[key] = None
        tensors = self._side.tensors() if path == ROOT else {}
        for key in filter(tensors.__contains__, self._statistics):
            self._take(Entry(key, layer_of(key), Phase.OBSERVE), tensors[key])

    def _take_results(self, output: Any, number: int) -> None:
        """With those that cannot be adopted: numbers, arrays, and tensors inside other objects."""
        for name, value in leaves(output, self._side.is_tensor):
            entry = entry_of(ROOT, numbered(name, number), None, Phase.FORWARD)
            self.outputs.append(entry.key)
            if entry.key in self._taken:
                continue
            if self._side.is_tensor(value):
                self._take(entry, value)
            else:
                self._taken[entry.key] = Taken(entry, value)

    # The backward pass

    def gradient(self, entry: Entry, number: int, gradient: Any) -> Any:
        def take() -> Any:
            self._take(named := self._in_pass(entry, number), gradient)
            return self._gradient_going_on(named, gradient, True)

        return gradient if gradient is None else self._guarded(take, gradient)

    def share(self, entry: Entry, number: int, gradient: Any) -> Any:
        def take() -> Any:
            named = self._in_pass(entry, number)
            earlier = self._sums.get(named.key)
            self._sums[named.key] = gradient.clone() if earlier is None else earlier + gradient
            self._taken.pop(named.key, None)
            self._take(named, self._sums[named.key])
            return self._gradient_going_on(named, gradient, False, earlier is None)

        return gradient if gradient is None else self._guarded(take, gradient)

    def _in_pass(self, entry: Entry, number: int) -> Entry:
        if number == 1 or self._summed:
            return entry
        return Entry(numbered(entry.key, number), entry.layer, entry.phase)

    def _parameter_hook(self, key: str, parameter: Any) -> Callable[[Any], Any]:
        entry, passes = Entry(f"{key}.grad", layer_of(key), Phase.BACKWARD), itertools.count(1)
        take = self.share if self._summed else self.gradient
        return lambda each: take(entry, next(passes), each)

    # What a follower does otherwise

    def _take(self, entry: Entry, tensor: Any, *known: Array | None) -> Taken:
        side, shape = self._side, tuple(tensor.shape)
        value = self._latest[shape] = side.keep(tensor, *known, self._latest.get(shape))
        self.epsilon = max(self.epsilon, side.epsilon(tensor))
        taken = Taken(entry, value, side.narrow_type(tensor), side.level(tensor))
        self._taken[entry.key] = taken
        return taken

    def _is_wanted(self, entry: Entry) -> bool:
        return False

    def _going_on(self, entry: Entry, original: Any, watched: Any) -> Any:
        """`watched` is the original, or a copy that has been made for its gradient's sake."""
        return watched

    def _gradient_going_on(
        self, entry: Entry, gradient: Any, whole: bool, first: bool = True
    ) -> Any:
        return gradient
