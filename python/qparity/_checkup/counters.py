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
_MOST_PRODUCTS = 8


class Counters:
    """The numbers that steps have moved, and the lists that they have made longer."""

    def __init__(self, earlier: Moment, now: Moment, differing: list[str]) -> None:
        """A number that is not whole, or the optimizer's, counts only if the runs differ in it."""
        self._now = now
        # By key: whether it rises.
        self._rising: dict[str, bool] = {}
        # Those that fall as a temperature does, and not as a countdown.
        self._fading: set[str] = set()
        optimizers = any(layer_of(key) == OPTIMIZER for key in differing)
        for key, slot in now.slots.items():
            before, number = getattr(earlier.slots.get(key), "number", None), slot.number
            total = getattr(earlier.slots.get(key), "total", None)
            if key in differing and total is not None and total < (slot.total or 0) < np.inf:
                self._rising[key] = True
            if before is not None and earlier.slots[key].is_boxed and not slot.is_boxed:
                before = 1
            if before is None or number is None or not np.isfinite(number) or number == before:
                continue
            whole = float(number).is_integer() and (optimizers or slot.kind != "optimizer")
            if whole or key in differing:
                self._rising[key] = number > before
                if number < before and (not whole or number < 0):
                    self._fading.add(key)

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
        # As in `steps_per_epoch * epochs`.
        factors = [each for each in dict.fromkeys(numbers(own)) if each > 1]
        pairs = itertools.chain(
            itertools.combinations(factors, 2),
            itertools.product(factors, sorted(self._now.found.constants, reverse=True)),
        )
        products = [a * b for a, b in pairs if least < a * b < _LARGEST and a * b not in ahead]
        ahead += list(dict.fromkeys(products))[:_MOST_PRODUCTS]
        return [*sorted(ahead), 10 * max([_FAR // 10, *ahead])]

    def shown(self, target: int) -> str:
        rising = set(self._rising.values())
        low = "about 0" if self._fading else "1"
        return " or down to ".join([str(target - 1)] * (True in rising) + [low] * (False in rising))

    def changes(self, moment: Moment, target: int, moved: Callable[[str], bool]) -> list[Change]:
        """That leave the counters a step short of the target, or else of 0."""
        side = moment.restore().side
        changes = []
        for key, rising in self._rising.items():
            slot = moment.slots.get(key)
            if not moved(key) or slot is None:
                continue
            if slot.number is None:
                if slot.total is not None and 0 < slot.total < target:
                    changes.append(Change(key, slot, slot.get() * int(target // slot.total + 1)))
                continue
            number: Any = target - 1 if rising else 1
            if key in self._fading:
                number = 1 / target if slot.number > 0 else 1 - target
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
