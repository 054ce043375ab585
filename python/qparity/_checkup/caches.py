"""An lru_cache with a limit cannot be refilled, so for a checkup one that can stands in for it."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Iterable
from typing import Any

from qparity._checkup.slots import CACHE, Slot, entries_of, unwrapped
from qparity._reach import is_users


class StandIns:
    def __init__(self) -> None:
        # By the address of a cache that all models share: it, and its stand-in.
        self._shared: dict[int, tuple[Any, Any]] = {}

    def put(self, places: Iterable[Slot], stack: contextlib.ExitStack | None = None) -> None:
        """With `stack`, the user's own caches come back as it ends."""
        made = dict(self._shared) if stack is None else self._shared
        for place in places:
            held = (
                vars(place.holder).get(place.name)
                if isinstance(place.holder, type)
                else place.get()
            )
            cache = unwrapped(held)
            if type(cache) is not CACHE or not is_users(str(cache.__module__)):
                continue
            if not cache.cache_info().maxsize:
                continue
            if id(cache) not in made:
                made[id(cache)] = cache, _refillable(cache)
            if stack is not None:
                stack.callback(place.put, held)
            other = made[id(cache)][1]
            if isinstance(held, property):
                place.put(held.getter(other))
            else:
                wrap: Any = type(held)
                place.put(other if held is cache else wrap(other))


def _refillable(cache: Any) -> Any:
    """With the same entries and limit. The oldest goes first, and not the least recently used."""
    settings = cache.cache_parameters()

    @functools.wraps(cache.__wrapped__)
    def missed(*args: Any, **kwargs: Any) -> Any:
        result = cache.__wrapped__(*args, **kwargs)
        while len(entries) >= settings["maxsize"]:
            del entries[next(iter(entries))]
        return result

    other = functools.lru_cache(None, settings["typed"])(missed)
    entries, links = entries_of(other), entries_of(cache)
    # The collector is shown each link of the cache's list as its key, its result and its type.
    kinds, parts = set(map(type, links.values())), gc.get_referents(cache)
    ends = [at for at, each in enumerate(parts) if type(each) is type and each in kinds]
    entries.update((parts[at - 2], parts[at - 1]) for at in ends[: len(links)])
    if entries.keys() != links.keys():
        raise RuntimeError(f"the cache of {cache.__name__} cannot be read; call its cache_clear()")
    return other
