"""Each process hashes a text otherwise, and so goes through a set of texts in another order."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any


def is_salted(value: Any) -> bool:
    if isinstance(value, (tuple, frozenset)):
        return any(map(is_salted, value))
    return isinstance(value, (str, bytes)) and bool(sys.flags.hash_randomization)


def _backwards(items: Iterable[Any]) -> Iterator[Any]:
    listed = list(items)
    return reversed(listed) if any(map(is_salted, listed)) else iter(listed)


class _AnySet(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, set) if cls is OtherOrder else super().__instancecheck__(value)


class OtherOrder(set[Any], metaclass=_AnySet):
    """It stands in for `set`."""

    def __iter__(self) -> Iterator[Any]:
        return _backwards(super().__iter__())


class _FrozenOtherOrder(frozenset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return _backwards(super().__iter__())


def in_other_order(items: set[Any] | frozenset[Any]) -> set[Any] | frozenset[Any]:
    if not any(map(is_salted, items)):
        return items
    return OtherOrder(items) if isinstance(items, set) else _FrozenOtherOrder(items)
