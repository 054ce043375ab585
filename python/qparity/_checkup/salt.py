"""Each process hashes a text otherwise, and so goes through a set of texts in another order."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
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

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, set) if cls is OtherOrder else super().__subclasscheck__(kind)


class OtherOrder(set[Any], metaclass=_AnySet):
    """It stands in for `set`."""

    def __iter__(self) -> Iterator[Any]:
        return _backwards(super().__iter__())

    def __reduce__(self) -> Any:
        """A file that the model saves must load without us."""
        return set, (list(self),)


class _FrozenOtherOrder(frozenset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return _backwards(super().__iter__())

    def __reduce__(self) -> Any:
        return frozenset, (list(self),)


def _keeping_the_order(method: Callable[..., Any]) -> Callable[..., Any]:
    def other(*args: Any) -> Any:
        result = method(*args)
        return result if result is NotImplemented else in_other_order(result)

    return other


# Python's own give a plain set.
for _kind in (OtherOrder, _FrozenOtherOrder):
    for _name in (
        *(f"__{side}{each}__" for side in ("", "r") for each in ("or", "and", "sub", "xor")),
        *("union", "intersection", "difference", "symmetric_difference", "copy"),
    ):
        setattr(_kind, _name, _keeping_the_order(getattr(_kind, _name)))


def in_other_order(items: set[Any] | frozenset[Any]) -> set[Any] | frozenset[Any]:
    if not any(map(is_salted, items)):
        return items
    return OtherOrder(items) if isinstance(items, set) else _FrozenOtherOrder(items)
