"""Takes the tensors of one step of the user's loop: borders, gradients and statistics."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from qparity._arrays import FLOAT32_EPSILON, Array, same
from qparity._frameworks.side import Side
from qparity._keys import LOSS, ROOT, layer_of, map_fields, map_inputs, name_of, numbered, unescaped
from qparity._native import Entry, Phase
from qparity._outputs import leaves
from qparity._recording.front_end import FrontEnd
from qparity._recording.gradients import BorderGradients, Copies
from qparity._recording.leader import Layout
from qparity._recording.paddle_totals import Totals
from qparity._trace import Ref

# From this many elements on, it pays to keep one array for a tensor that has several names.
_LARGE = 1 << 16


@functools.lru_cache(maxsize=1 << 16)
def is_border(key: str) -> bool:
    return bool(re.search(r"(^|\.)(input\d*|output)($|[.#])", name_of(key)))


@dataclasses.dataclass(slots=True)
class Taken:
    entry: Entry
    # As Side.to_bits gives it, or in a follower as to_array.
    value: Array
    # As Side.narrow_type and Side.level give them.
    narrow_type: str | None = None
    level: float = 0.0
    # If the step's calls are recorded: the tensor among them, and when it was taken.
    ref: Ref | None = None
    time: float = -math.inf

    @property
    def at_border(self) -> bool:
        return is_border(self.entry.key)


@dataclasses.dataclass(slots=True)
class Visit:
    """One call of a module."""

    path: str
    number: int
    # Whether it is a checkpoint's, which only makes again what the backward pass needs.
    repeats: bool = False
    # Each input as it came, as the module got it, and the version of that.
    inputs: list[tuple[Any, Any, int]] = dataclasses.field(default_factory=list)


def entry_of(path: str, name: str, author: str | None, phase: Phase) -> Entry:
    """What a module is handed is its caller's work: `fc/input` is named `(model)/fc.input`."""
    if author is None or author == path:
        return Entry(f"{path}/{name}", path, phase)
    return Entry(f"{author}/{path.removeprefix(author + '.')}.{name}", author, phase)


class Taps:
    """It changes nothing. A subclass may have the step go on from other values."""

    def __init__(
        self,
        side: Side,
        modules: dict[str, Any],
        state: dict[str, Any],
        tapped: Collection[str],
        layout: Layout,
        calls: FrontEnd | None,
    ) -> None:
        """`modules` and `state` are the side's, and `tapped` has those whose borders are taken."""
        self._side, self._modules, self._state = side, modules, state
        self._visited = modules
        self._tapped, self._layout, self._calls = tapped, layout, calls
        self._gradients = self._border_gradients()
        # By key, causes before effects. None keeps a statistic's place until the model returns.
        self._taken: dict[str, Taken | None] = {}
        self.counts: dict[str, int] = {}
        self._open: list[Visit] = []
        # The modules that were called so that gradients can flow through them.
        self._in_graph: set[str] = set()
        # By the key of a gradient: the sum of its shares so far, and their number.
        self._sums: dict[str, tuple[Any, int]] = {}
        # By shape. What one module gives is mostly what the next one takes.
        self._latest: dict[tuple[int, ...], Array] = {}
        self._statistics = [key for key, t in state.items() if side.is_statistic(key, t)]
        # The innermost first: an observer before its quantizer.
        self._unplaced = sorted(self._statistics, key=lambda key: -layer_of(key).count("."))
        # The keys of all that the model returned.
        self.outputs: list[str] = []
        # Of the coarsest type seen.
        self.epsilon = max([FLOAT32_EPSILON, *map(side.epsilon, state.values())])
        # What went wrong in a hook of ours, after which the step runs on without them.
        self.failure: Exception | None = None

    def _border_gradients(self) -> BorderGradients:
        if self._layout == Layout.SUMMED:
            return Copies(self._side, self)
        if self._side.framework == "paddle":
            return Totals(self._side, self)
        from qparity._recording.torch_nodes import Nodes

        return Nodes(self)

    def taken(self) -> list[Taken]:
        return [each for each in self._taken.values() if each is not None]

    def pass_over_modules(self, order: list[str], epsilon: float) -> None:
        """For a step without inner borders. An earlier one has shown the statistics' order, and the
        type that the modules work in."""
        self._visited, self.epsilon = {ROOT: self._modules[ROOT]}, max(self.epsilon, epsilon)
        places = {key: place for place, key in enumerate(order)}
        self._unplaced.sort(key=lambda key: places.get(key, len(places)))

    def find(self, key: str) -> Taken | None:
        return self._taken.get(key)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        side = self._side
        with contextlib.ExitStack() as stack:
            stack.callback(self._gradients.close)
            stack.enter_context(side.visiting(self._visited, self))
            for key, tensor in self._state.items():
                if side.needs_gradient(tensor):
                    stack.callback(tensor.register_hook(self._parameter_hook(key, tensor)).remove)
            if self._calls is not None:
                stack.enter_context(self._calls.watching())
            yield

    def _guarded(self, otherwise: Any, work: Callable[..., Any], *args: Any) -> Any:
        if self.failure is None:
            try:
                return work(*args)
            except Exception as error:
                self.failure = error
        return otherwise

    # The forward pass

    def enter(self, path: str, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._guarded((args, kwargs), self._enter, path, module, args, kwargs)

    def leave(self, path: str, module: Any, output: Any) -> Any:
        return self._guarded(output, self._leave, path, module, output)

    def unwind(self) -> None:
        """A checkpoint raises to end its second pass as soon as it has what it needs."""
        self._guarded(None, self._close_visit)

    def _repeats(self, path: str) -> bool:
        if self._open:
            return self._open[-1].repeats
        return self._layout == Layout.CALLS and path in self._in_graph and self._side.in_backward()

    def _enter(self, path: str, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        side, caller = self._side, self._open[-1].path if self._open else None
        if self._calls is not None:
            self._calls.enter(path)
        if self._repeats(path):
            self._open.append(visit := Visit(path, self.counts.get(path, 0), True))
            return self._inputs_again(visit, args, kwargs)
        number = self.counts[path] = self.counts.get(path, 0) + 1
        if number == 1:
            self.epsilon = max(self.epsilon, side.autocast_epsilon())
            if side.builds_graph():
                self._in_graph.add(path)
        self._open.append(visit := Visit(path, number))
        if path not in self._tapped:
            return args, kwargs
        self._gradients.enter()

        def cross(name: str, value: Any) -> Any:
            if not side.is_tensor(value):
                return value
            if not (side.epsilon(value) or side.level(value)):
                if path == ROOT and self._layout == Layout.CALLS:
                    self.take(entry_of(path, numbered(name, number), None, Phase.FORWARD), value)
                return value
            for original, used, _ in visit.inputs:
                if original is value:
                    return used
            name = numbered(name, number)
            taken = self.take(entry_of(path, name, caller, Phase.FORWARD), value)
            gradient = Entry(f"{path}/{name}.grad", path, Phase.BACKWARD)
            watched = self._gradients.of_input(gradient, value)
            used = self._going_on(path, name, taken, value, watched)
            visit.inputs.append((value, used, side.version(used)))
            return used

        return map_inputs(cross, args, kwargs)

    def _leave(self, path: str, module: Any, output: Any) -> Any:
        side, visit = self._side, self._open[-1]
        if visit.repeats:
            output = self._output_again(visit, output)
            self._close_visit()
            return output
        for original, used, version in visit.inputs if side.keeps_aliases else ():
            if used is not original and side.version(used) != version:
                side.write_back(original, used)
        if self._unplaced or path == ROOT:
            self._take_statistics(path)

        def cross(name: str, value: Any) -> Any:
            if not side.is_tensor(value):
                return value
            name = numbered(name, visit.number)
            taken = self.take(Entry(f"{path}/{name}", path, Phase.FORWARD), value)
            caller = self._open[-2].path if len(self._open) > 1 else LOSS
            gradient = entry_of(path, f"{name}.grad", caller, Phase.BACKWARD)
            watched = self._gradients.of_output(gradient, value, self._is_wanted(gradient))
            return self._going_on(path, name, taken, value, watched)

        if path in self._tapped:
            output = map_fields(cross, output)
        self._close_visit()
        if path == ROOT:
            self._take_results(output, visit.number)
        return output

    def _close_visit(self) -> None:
        visit = self._open.pop()
        if not visit.repeats and visit.path in self._tapped:
            self._gradients.leave()
        if self._calls is not None:
            self._calls.leave()

    def _take_statistics(self, path: str) -> None:
        """Each goes before its module's output, with the value that the model leaves it with."""
        prefixes = ("",) if path == ROOT else (f"{path}.", f"{path}/")
        if placed := [key for key in self._unplaced if key.startswith(prefixes)]:
            self._taken |= dict.fromkeys(placed)
            self._unplaced = [key for key in self._unplaced if key not in self._taken]
        for key in self._statistics if path == ROOT else ():
            # The module may have put another tensor in its place.
            now = getattr(self._modules.get(layer_of(key)), unescaped(name_of(key)), None)
            tensor = now if self._side.is_tensor(now) else self._state[key]
            self.take(Entry(key, layer_of(key), Phase.OBSERVE), tensor)

    def _take_results(self, output: Any, number: int) -> None:
        """With those that cannot be adopted: numbers, arrays, and tensors inside other objects."""
        for name, value in leaves(output, self._side.is_tensor):
            entry = entry_of(ROOT, numbered(name, number), None, Phase.FORWARD)
            self.outputs.append(entry.key)
            if entry.key in self._taken:
                continue
            if self._side.is_tensor(value):
                self.take(entry, value)
            else:
                self._taken[entry.key] = Taken(entry, value)

    # The backward pass

    def gradient(self, entry: Entry, number: int, gradient: Any) -> Any:
        if gradient is None:
            return None
        return self._guarded(gradient, self._take_gradient, self._in_pass(entry, number), gradient)

    def share(self, entry: Entry, number: int, gradient: Any, count: int = 0) -> Any:
        named = self._in_pass(entry, number)
        return self._guarded(gradient, self._take_share, named, gradient, count)

    def _take_gradient(self, entry: Entry, gradient: Any) -> Any:
        return self._gradient_going_on(self.take(entry, gradient), gradient)

    def _take_share(self, entry: Entry, gradient: Any, count: int) -> Any:
        earlier, seen = self._sums.pop(entry.key, (None, 0))
        total = earlier
        if gradient is not None:
            total = gradient.clone() if earlier is None else earlier + gradient
        if seen + 1 != count:
            self._sums[entry.key] = total, seen + 1
        if gradient is None:
            return None
        self._taken.pop(entry.key, None)
        return self._share_going_on(self.take(entry, total), gradient, earlier, count - seen - 1)

    def _in_pass(self, entry: Entry, number: int) -> Entry:
        if number == 1 or self._layout == Layout.SUMMED:
            return entry
        return Entry(numbered(entry.key, number), entry.layer, entry.phase)

    def _parameter_hook(self, key: str, parameter: Any) -> Callable[[Any], Any]:
        entry, passes = Entry(f"{key}.grad", layer_of(key), Phase.BACKWARD), itertools.count(1)
        take = self.share if self._layout == Layout.SUMMED else self.gradient
        return lambda each: take(entry, next(passes), each)

    def take(self, entry: Entry, tensor: Any) -> Taken:
        side, calls = self._side, self._calls
        if calls is None:
            taken = Taken(entry, self._copy_of(entry, tensor))
        else:
            with calls.unseen():
                taken = Taken(entry, self._copy_of(entry, tensor), level=side.level(tensor))
            taken.ref, taken.time = calls.ref(tensor), calls.now()
        if (epsilon := side.epsilon(tensor)) > FLOAT32_EPSILON:
            self.epsilon, taken.narrow_type = max(self.epsilon, epsilon), side.narrow_type(tensor)
        self._taken[entry.key] = taken
        return taken

    # What a follower does otherwise

    def _copy_of(self, entry: Entry, tensor: Any) -> Array:
        value = self._side.to_bits(tensor)
        if value.size >= _LARGE:
            latest = self._latest.get(value.shape)
            if latest is not None and latest.dtype == value.dtype:
                if latest.flat[-1] == value.flat[-1] and same(latest, value):
                    return latest
            self._latest[value.shape] = value
        return value

    def _is_wanted(self, entry: Entry) -> bool:
        return False

    def _going_on(self, path: str, name: str, taken: Taken, original: Any, watched: Any) -> Any:
        """`watched` is the original, or a copy that has been made for its gradient's sake."""
        return watched

    def _inputs_again(self, visit: Visit, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs

    def _output_again(self, visit: Visit, output: Any) -> Any:
        return output

    def _gradient_going_on(self, taken: Taken, gradient: Any) -> Any:
        return gradient

    def _share_going_on(self, total: Taken, share: Any, earlier: Any, left: int) -> Any:
        """`earlier` is the sum before it. How many are `left` is negative if that is unknown."""
        return share
