"""Takes a model's counters to the values at which, much later, something may switch."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from qparity._checkup.moments import Change, Moment
from qparity._keys import is_within, layer_of
from qparity._trace import OPTIMIZER

_FAR = 10**6
_LARGEST = 10**13
_MOST_TARGETS = 24


class Counters:
    """The numbers that steps have moved, and the lists that they have made longer."""

    def __init__(self, earlier: Moment, now: Moment, differing: list[str]) -> None:
        """A number that is not whole, or the optimizer's, counts only if the runs differ in it."""
        self._now = now
        # By key: whether it rises.
        self._rising: dict[str, bool] = {}
        optimizers = any(layer_of(key) == OPTIMIZER for key in differing)
        for key, slot in now.slots.items():
            before, number = getattr(earlier.slots.get(key), "number", None), slot.number
            if before is not None and earlier.slots[key].is_boxed and not slot.is_boxed:
                before = 1
            if before is None or number is None or not np.isfinite(number) or number == before:
                continue
            whole = float(number).is_integer() and (optimizers or slot.kind != "optimizer")
            if whole or key in differing:
                self._rising[key] = number > before

    def targets(self) -> list[int]:
        """Those that the counters' layers and code spell out, the nearest layers' first, and one
        beyond them all."""
        if not self._rising:
            return []
        slots = self._now.slots
        layers = {layer_of(key) for key in self._rising}
        least = min(slots[key].number or 0 for key in self._rising)

        def numbers(keys: list[str]) -> list[int]:
            found = (slots[key].number for key in keys if key not in self._rising)
            return [int(each) for each in found if each and np.isfinite(each) and each % 1 == 0]

        own = [key for key in slots if layer_of(key) in layers]
        outer = {
            each for each in {*map(layer_of, slots)} if any(is_within(x, each) for x in layers)
        }
        around = [key for key in slots if layer_of(key) in outer - layers]
        spelt = [*numbers(own), *sorted(self._now.found.constants, reverse=True), *numbers(around)]
        ahead = [each for each in dict.fromkeys(spelt) if least < each < _LARGEST][:_MOST_TARGETS]
        return [*sorted(ahead), 10 * max([_FAR // 10, *ahead])]

    def shown(self, target: int) -> str:
        rising = set(self._rising.values())
        return " or down to ".join([str(target - 1)] * (True in rising) + ["1"] * (False in rising))

    def changes(self, moment: Moment, target: int, moved: Callable[[str], bool]) -> list[Change]:
        """That leave the counters a step short of the target, or else of 0."""
        side = moment.restore().side
        changes = []
        for key, rising in self._rising.items():
            slot = moment.slots.get(key)
            if not moved(key) or slot is None or slot.number is None:
                continue
            number = target - 1 if rising else 1
            if number <= slot.number if rising else number >= slot.number:
                continue
            value: Any = slot.get()
            if slot.is_boxed:
                value = [value[0] * 0 + number]
            elif isinstance(value, (list, deque)):
                room = min(number, getattr(value, "maxlen", None) or _FAR // 100)
                value = type(value)(itertools.islice(itertools.cycle(value), room))
            elif isinstance(value, itertools.count):
                value = itertools.count(number)
            elif side.is_tensor(value):
                value = side.from_array(np.full(value.shape, number), value)
            else:
                value = value * 0 + number
            changes.append(Change(key, slot, value))
        return changes
