"""Has a step go on from a dump's value at each border, in both passes.

Each stretch of code then has the inputs that it had in the leader, so a flip cannot spread, and a
difference can only have arisen in the stretch that it comes out of.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from qparity._arrays import Array, same, shaped_like
from qparity._frameworks.side import Side
from qparity._keys import layer_of, numbered
from qparity._native import Entry, Phase
from qparity._recording.front_end import FrontEnd
from qparity._recording.taps import Taken, Taps, entry_of
from qparity._trace import Version


class Following(Taps):
    def __init__(
        self,
        side: Side,
        tapped: Collection[str],
        summed: bool,
        theirs: dict[str, Array],
        calls: FrontEnd,
    ) -> None:
        super().__init__(side, tapped, summed)
        self._theirs, self._calls = theirs, calls
        # The versions that hold the leader's values, at which stretches begin.
        self.anchors: set[Version] = set()
        # Those that had the leader's bits as they were made.
        self.alike: set[Version] = set()
        # The input of the dropout that is at work.
        self._undropped: Any = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with super().watching(), self._calls.watching():
            yield

    def taken(self) -> list[Taken]:
        """A gradient that could not be taken is part of the next one, and is judged there. The
        leader's stands in for it, since two dumps must have the same keys."""
        lost = [
            Taken(Entry(key, layer_of(key), Phase.BACKWARD), value)
            for key, value in self._theirs.items()
            if key not in self._taken and self._gradients.is_lost(re.sub(r"#\d+$", "", key))
        ]
        return super().taken() + lost

    def take_state(self, entry: Entry, tensor: Any) -> Taken:
        return self._take(entry, tensor)

    def _enter(self, path: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._calls.enter(path)
        given = super()._enter(path, module, args, kwargs)
        if self._side.dropout_rate(module) and (inputs := self._open[-1].inputs):
            x = inputs[0][1]
            self._undropped = x.clone() if getattr(module, "inplace", False) else x
        return given

    def _leave(self, path: str, module: Any, output: Any) -> Any:
        if rate := self._side.dropout_rate(module):
            output = self._with_leaders_mask(output, rate)
        output = super()._leave(path, module, output)
        self._calls.leave()
        return output

    def _parameter_hook(self, key: str, parameter: Any) -> Callable[[Any], Any]:
        take = super()._parameter_hook(key, parameter)

        def hook(gradient: Any) -> Any:
            if gradient is None:
                return None
            with self._calls.in_hook_of(parameter, gradient):
                return take(gradient)

        return hook

    def _take(self, entry: Entry, tensor: Any, *known: Array | None) -> Taken:
        theirs = self._theirs.get(entry.key)
        with self._calls.unseen():
            taken = super()._take(entry, tensor, theirs)
        if (ref := self._calls.ref(tensor)) is not None:
            if self._other(entry) is not None:
                taken.ref = ref
            elif theirs is not None:
                self.alike.add(ref.version)
        return taken

    def _is_wanted(self, entry: Entry) -> bool:
        return entry.key in self._theirs

    def _fitting(self, entry: Entry) -> Array | None:
        """The leader's value, if it has one of the same shape."""
        taken, theirs = self._taken[entry.key], self._theirs.get(entry.key)
        if taken is None or theirs is None:
            return None
        theirs = shaped_like(theirs, taken.value)
        return theirs if theirs.shape == taken.value.shape else None

    def _other(self, entry: Entry) -> Array | None:
        """The same, if it differs."""
        taken, theirs = self._taken[entry.key], self._fitting(entry)
        return None if taken is None or theirs is None or same(theirs, taken.value) else theirs

    def _anchor(self, entry: Entry, tensor: Any) -> Any:
        ref = None if self._fitting(entry) is None else self._calls.ref(tensor)
        if ref is not None and ref.covers():
            self.anchors.add(ref.version)
        return tensor

    def _going_on(self, entry: Entry, original: Any, watched: Any) -> Any:
        if (theirs := self._other(entry)) is not None and not self._side.level(original):
            # In place it keeps its aliases. But another name's value, or the user's, has to stay.
            if watched is original and (self._summed or not self._is_new(entry, original)):
                watched = original.clone()
            self._calls.overwrite(watched, theirs)
        return self._anchor(entry, watched)

    def _is_new(self, entry: Entry, tensor: Any) -> bool:
        ref = taken.ref if (taken := self._taken[entry.key]) else None
        named = ref is None or ref.version in self.anchors or ref.version in self.alike
        return not named and self._calls.is_writable(tensor)

    def _gradient_going_on(
        self, entry: Entry, gradient: Any, whole: bool, first: bool = True
    ) -> Any:
        theirs = self._other(entry) if whole else self._fitting(entry)
        if theirs is not None:
            # The first share carries all of the leader's sum, since no share knows that it is last.
            value = theirs if first else np.zeros_like(theirs)
            if self._side.needs_gradient(gradient):
                self._calls.overwrite(gradient := gradient.clone(), value)
            else:
                with self._calls.unseen():
                    gradient = self._side.from_array(value, gradient)
        return self._anchor(entry, gradient)

    def _with_leaders_mask(self, own: Any, rate: float) -> Any:
        """For generators in other states, if the leader drops as many as it should."""
        visit, caller = self._open[-1], self._open[-2].path if len(self._open) > 1 else None
        name = numbered("input", visit.number)
        given = self._theirs.get(entry_of(visit.path, name, caller, Phase.FORWARD).key)
        made = self._theirs.get(f"{visit.path}/{numbered('output', visit.number)}")
        if given is None or made is None or not visit.inputs or rate >= 1:
            return own
        if not given.shape == made.shape == tuple(own.shape):
            return own
        telling, kept = given != 0, made != 0
        dropped, count = int((telling & ~kept).sum()), int(telling.sum())
        if abs(dropped - rate * count) > 6 * math.sqrt(count * rate * (1 - rate)) + 1:
            return own
        if (gradient := self._theirs.get(f"{visit.path}/{name}.grad")) is not None:
            kept |= gradient.reshape(kept.shape) != 0
        masked = self._calls.masked(self._undropped, np.where(kept, 1 / (1 - rate), 0))
        return own.copy_(masked) if own is visit.inputs[0][1] else masked
