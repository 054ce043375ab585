"""The generators that no model holds: the process's own, and those of the user's functions."""

from __future__ import annotations

import functools
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from qparity._calls.generators import _set_state, _state

# Beside a framework's own.
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
# NumPy takes 128 bits from the system, and nobody types a seed of this size.
_LEAST_ENTROPY = 2**96


class Randomness:
    """The state of the process's own generators, and of some of the user's."""

    def __init__(self, users: Iterable[Any] = ()) -> None:
        self._states = [(put, get()) for get, put in self._generators()]
        self._users = [(each, _saved(each)) for each in users]

    def keep_only(self, users: list[Any]) -> None:
        self._users = [pair for pair in self._users if any(pair[0] is each for each in users)]

    @staticmethod
    def _generators() -> Iterator[tuple[Callable[[], Any], Callable[[Any], object]]]:
        yield random.getstate, random.setstate
        yield np.random.get_state, np.random.set_state
        if torch := sys.modules.get("torch"):
            yield torch.get_rng_state, torch.set_rng_state
            if torch.cuda.is_initialized():
                yield torch.cuda.get_rng_state_all, torch.cuda.set_rng_state_all
        if paddle := sys.modules.get("paddle"):
            yield paddle.get_rng_state, paddle.set_rng_state

    def restore(self) -> None:
        for put, state in self._states:
            put(state)
        for _, put_back in self._users:
            put_back()


def _saved(generator: Any) -> Callable[[], object]:
    if isinstance(generator, GENERATORS):
        return functools.partial(_set_state, generator, _state(generator))
    return functools.partial(generator.set_state, generator.get_state())


def mark_of(generator: Any) -> bytes:
    """Equal for equal states."""
    if isinstance(generator, GENERATORS):
        return pickle.dumps(_state(generator))
    return bytes(generator.get_state().numpy())


def has_no_seed(generator: Any) -> bool:
    """Only NumPy's remember where their seed came from."""
    bits = getattr(generator, "_bit_generator", None)
    entropy = getattr(getattr(bits, "_seed_seq", None), "entropy", None)
    return type(entropy) is int and entropy >= _LEAST_ENTROPY
