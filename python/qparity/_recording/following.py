"""Has a step go on from a dump's value at each border, in both passes.

Each stretch of code then has the inputs that it had in the leader, so a flip cannot spread, and a
difference can only have arisen in the stretch that it comes out of.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from qparity._arrays import Array, same, shaped_like
from qparity._frameworks.side import Side
from qparity._keys import map_fields, map_inputs, numbered
from qparity._native import Entry
from qparity._recording.front_end import FrontEnd
from qparity._recording.leader import Layout
from qparity._recording.taps import Taken, Taps, Visit
from qparity._trace import Version


class Following(Taps):
    _calls: FrontEnd

    def __init__(
        self,
        side: Side,
        tapped: Collection[str],
        layout: Layout,
        theirs: dict[str, Array],
        calls: FrontEnd,
        reseeded: bool,
    ) -> None:
        """`reseeded` says that the leader's generator may have been in another state."""
        super().__init__(side, side.modules(), side.tensors(), tapped, layout, calls)
        self._theirs, self._reseeded = theirs, reseeded
        # The versions at which stretches begin, and from when on they hold the leader's values.
        self.anchors: dict[Version, float] = {}
        # Those that had the leader's bits as they were made.
        self.alike: set[Version] = set()
        # The leader's masks that dropouts have taken.
        self.masks: set[Version] = set()
        # By a module's own name for it, such as `fc/input`.
        self.borders: dict[str, Taken] = {}
        # By its path: the input of a dropout that is at work, as it came and as it was.
        self._dropping: dict[str, tuple[Any, Any]] = {}
        # The dropouts that do something else, as with a hook, and so keep their own output.
        self.altered: set[str] = set()

    def _enter(self, path: str, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = super()._enter(path, module, args, kwargs)
        if self._side.dropout_rate(module) and args and self._side.is_tensor(x := args[0]):
            self._dropping[path] = x, x.clone() if getattr(module, "inplace", False) else x
        return args, kwargs

    def _leave(self, path: str, module: Any, output: Any) -> Any:
        if (dropping := self._dropping.pop(path, None)) is not None:
            output = self._with_leaders_mask(output, self._side.dropout_rate(module), *dropping)
        return super()._leave(path, module, output)

    def unwind(self) -> None:
        self._dropping.clear()
        super().unwind()

    def _parameter_hook(self, key: str, parameter: Any) -> Callable[[Any], Any]:
        take = super()._parameter_hook(key, parameter)

        def hook(gradient: Any) -> Any:
            if gradient is None:
                return None
            with self._calls.in_hook_of(parameter, gradient):
                return take(gradient)

        return hook

    def take(self, entry: Entry, tensor: Any) -> Taken:
        taken = super().take(entry, tensor)
        if taken.ref is not None and self._fitting(taken) is not None:
            if self._other(taken) is None:
                self.alike.add(taken.ref.version)
        return taken

    def _copy_of(self, entry: Entry, tensor: Any) -> Array:
        shape, theirs = tuple(tensor.shape), self._theirs.get(entry.key)
        self._latest[shape] = self._side.keep(tensor, theirs, self._latest.get(shape))
        return self._latest[shape]

    def _is_wanted(self, entry: Entry) -> bool:
        return entry.key in self._theirs

    def _fitting(self, taken: Taken) -> Array | None:
        """The leader's value, if it has one of the same shape."""
        if (theirs := self._theirs.get(taken.entry.key)) is None:
            return None
        theirs = shaped_like(theirs, taken.value)
        return theirs if theirs.shape == taken.value.shape else None

    def _other(self, taken: Taken) -> Array | None:
        """The same, if it differs."""
        theirs = self._fitting(taken)
        return None if theirs is None or same(theirs, taken.value) else theirs

    def _anchor(self, tensor: Any, since: float = -math.inf) -> Any:
        if (ref := self._calls.ref(tensor)) is not None and (ref.covers() or since > -math.inf):
            self.anchors[ref.version] = max(since, self.anchors.get(ref.version, since))
        return tensor

    def _overwritten(self, tensor: Any, value: Array) -> Any:
        """For a tensor that nothing else may need as it is."""
        if self._calls.ref(tensor) is not None:
            self._calls.overwrite(tensor, value)
            return self._anchor(tensor, self._calls.now())
        with self._calls.unseen():
            if self._side.needs_gradient(tensor):
                self._side.assign(tensor, value)
                return tensor
            return self._side.from_array(value, tensor)

    def _adopted(self, tensor: Any, value: Array) -> Any:
        """In place it keeps its aliases. But another name's value, or the user's, has to stay."""
        ref = self._calls.ref(tensor)
        named = ref is None or ref.version in self.anchors or ref.version in self.alike
        own = not named and self._layout != Layout.SUMMED and self._calls.is_writable(tensor)
        return self._overwritten(tensor if own else tensor.clone(), value)

    def _going_on(self, path: str, name: str, taken: Taken, original: Any, watched: Any) -> Any:
        self.borders[f"{path}/{name}"] = taken
        if (theirs := self._other(taken)) is not None:
            return (self._adopted if watched is original else self._overwritten)(watched, theirs)
        return watched if self._fitting(taken) is None else self._anchor(watched)

    # A checkpoint's second pass has to go on from the same values as its first.

    def _inputs_again(self, visit: Visit, args: Any, kwargs: dict[str, Any]) -> Any:
        given: list[tuple[str, Any]] = []
        map_inputs(lambda name, value: given.append((name, value)), args, kwargs)
        for number in range(visit.number, 0, -1):
            if all(self._is_as_it_was(visit.path, numbered(n, number), x) for n, x in given):
                visit.number = number
                break
        used: dict[int, Any] = {}

        def again(name: str, value: Any) -> Any:
            if id(value) not in used:
                used[id(value)] = self._again(visit, name, value)
            return used[id(value)]

        return map_inputs(again, args, kwargs)

    def _output_again(self, visit: Visit, output: Any) -> Any:
        return map_fields(lambda name, value: self._again(visit, name, value), output)

    def _is_as_it_was(self, path: str, name: str, value: Any) -> bool:
        if (taken := self.borders.get(f"{path}/{name}")) is None:
            return True
        return self._holds(value, taken.value) or self._holds(value, self._fitting(taken))

    def _holds(self, tensor: Any, value: Array | None) -> bool:
        if value is None or not self._side.is_tensor(tensor):
            return False
        with self._calls.unseen():
            return same(self._side.peek(tensor), value)

    def _again(self, visit: Visit, name: str, tensor: Any) -> Any:
        taken = self.borders.get(f"{visit.path}/{numbered(name, visit.number)}")
        if taken is None or (theirs := self._fitting(taken)) is None:
            return tensor
        if self._holds(tensor, theirs):
            return self._anchor(tensor)
        return self._adopted(tensor, theirs) if self._holds(tensor, taken.value) else tensor

    # Gradients

    def _gradient_going_on(self, taken: Taken, gradient: Any) -> Any:
        if (theirs := self._other(taken)) is not None:
            return self._overwritten(gradient.clone(), theirs)
        return gradient if self._fitting(taken) is None else self._anchor(gradient)

    def _share_going_on(self, total: Taken, share: Any, earlier: Any, left: int) -> Any:
        if (theirs := self._fitting(total)) is None:
            return share
        if left < 0:
            # The first carries all of the leader's sum, since no share knows that it is last.
            return self._overwritten(share.clone(), theirs * (earlier is None))
        if left or self._other(total) is None:
            return self._anchor(share)
        if earlier is not None:
            with self._calls.unseen():
                theirs = theirs - self._side.to_array(earlier)
        return self._overwritten(share.clone(), theirs)

    def _with_leaders_mask(self, own: Any, rate: float, x: Any, undropped: Any) -> Any:
        """For generators in other states, if the leader drops as many as it should."""
        visit = self._open[-1]
        name = f"{visit.path}/{numbered('input', visit.number)}"
        given = self._fitting(taken) if (taken := self.borders.get(name)) else None
        made = self._theirs.get(f"{visit.path}/{numbered('output', visit.number)}")
        if given is None or made is None or rate >= 1:
            return own
        if not given.shape == made.shape == tuple(own.shape):
            return own
        telling, kept = given != 0, made != 0
        with self._calls.unseen():
            result, epsilon = self._side.to_array(own), self._side.epsilon(own)
            scaled = self._side.to_array(undropped) / (1 - rate)
        if not self._reseeded and np.array_equal(result != 0, kept):
            return own
        plain = np.where(result != 0, scaled, 0)
        if not np.allclose(result, plain, 4 * epsilon, 2.0**-24 * (epsilon > 1e-6), equal_nan=True):
            self.altered.add(visit.path)
            return own
        if not all(_drops_at(rate, telling, each) for each in (kept, result != 0)):
            return own
        if (gradient := self._theirs.get(f"{name}.grad")) is not None:
            kept |= gradient.reshape(kept.shape) != 0
        masked = self._calls.masked(undropped, np.where(kept, 1 / (1 - rate), 0))
        if (ref := self._calls.ref(masked)) is not None and ref.version.call is not None:
            self.masks.update(ref.version.call.reads[1:])
        return own.copy_(masked) if own is x else masked


def _drops_at(rate: float, telling: Array, kept: Array) -> bool:
    dropped, count = int((telling & ~kept).sum()), int(telling.sum())
    return abs(dropped - rate * count) <= 6 * math.sqrt(count * rate * (1 - rate)) + 1
