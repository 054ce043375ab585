"""What a step depends on, and no parameter, buffer or slot holds: a learning rate, a counter."""

from __future__ import annotations

import collections
import math
import zlib
from typing import Any

from qparity._frameworks.side import Side

_PLAIN = frozenset({bool, int, float, str})
# Most of a module's attributes, which are so passed over quickly.
_CONTAINERS = frozenset({dict, collections.OrderedDict, set, type(None)})
# Of a tensor in a plain attribute. A larger one is more likely a cache than a statistic.
_MOST_ELEMENTS = 64


def _as_json(side: Side, value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return [_as_json(side, each) for each in value]
    if side.is_tensor(value):
        array = side.to_array(value)
        if array.size != 1:
            return f"a tensor with the checksum {zlib.crc32(array.tobytes()):08x}"
        value = array.item()
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else repr(value)
    return value if type(value) in _PLAIN else None


def of_optimizer(side: Side, optimizer: Any) -> dict[str, Any]:
    return {name: _as_json(side, x) for name, x in side.optimizer_settings(optimizer).items()}


def of_updates(side: Side, optimizer: Any, state: dict[str, Any]) -> list[Any]:
    """For each group of parameters: the numbers that update it, and its keys."""
    keys = {id(tensor): key for key, tensor in state.items()}
    return [
        [
            {name: _as_json(side, value) for name, value in numbers.items()},
            [keys[id(each)] for each in parameters if id(each) in keys],
        ]
        for numbers, parameters in side.update_settings(optimizer)
    ]


def other_updates(theirs: list[Any], own: list[Any]) -> dict[str, tuple[str, Any, Any]]:
    """By a parameter's key: a setting in which two runs differ, and its value in each."""
    known = {key: numbers for numbers, keys in theirs for key in keys}
    return {
        key: (name, known[key][name], value)
        for numbers, keys in own
        for key in keys
        for name, value in numbers.items()
        if name in known.get(key, ()) and _differ(known[key][name], value)
    }


def _differ(a: Any, b: Any) -> bool:
    """One run may keep a learning rate in float32."""
    if isinstance(a, list) and isinstance(b, list):
        return any(map(_differ, a, b))
    numbers = all(isinstance(each, (int, float)) for each in (a, b))
    return numbers and not math.isclose(a, b, rel_tol=2.0**-22)


class Attributes:
    """Watches the modules' plain attributes from one step of a mode to the next."""

    def __init__(self, side: Side) -> None:
        self._side = side
        self._first: dict[str, Any] | None = None
        self.now: dict[str, Any] = {}
        # The names of those that have not stayed as the first step found them.
        self.moved: set[str] = set()
        self._steps = 0

    def look(self, modules: dict[str, Any]) -> bool:
        """Whether one has changed that no step changes by itself, as the first has shown."""
        side = self._side
        self.now = {
            f"{path}.{name}": value
            for path, module in modules.items()
            for name, value in vars(module).items()
            if type(value) in _PLAIN
            or (type(value) not in _CONTAINERS and self._is_small_tensor(value))
        }
        for name, value in self.now.items():
            if type(value) not in (bool, int, str):
                self.now[name] = _as_json(side, value)
        self._first, self._steps = self._first or self.now, self._steps + 1
        new = {name for name, _ in self.now.items() - self._first.items()} - self.moved
        self.moved |= new
        return bool(new) and self._steps > 2

    def _is_small_tensor(self, value: Any) -> bool:
        return self._side.is_tensor(value) and math.prod(value.shape) <= _MOST_ELEMENTS

    def of_moved(self) -> dict[str, Any]:
        return {name: self.now.get(name) for name in sorted(self.moved)}
