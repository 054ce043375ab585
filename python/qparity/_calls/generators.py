"""A generator of the user's may serve both sides, and then has to give each the same numbers."""

from __future__ import annotations

import pickle
import random
from typing import Any

import numpy as np

from qparity._calls.stepper import Stepper
from qparity._trace import Run

_UNSEEN = random.Random, np.random.RandomState, np.random.Generator


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _unseen_by_calls(stepper: Stepper) -> dict[int, Any]:
    found = stepper.within_reach(_UNSEEN)
    return {id(each): each for each in found if not isinstance(each, random.SystemRandom)}


class Generators:
    def __init__(self, steppers: list[Stepper]) -> None:
        # PyTorch's show in the calls. Those of Python and NumPy have to be looked for.
        self._known: dict[int, Any] = {}
        self._starts: dict[int, Any] = {}
        self._ends: dict[int, Any] = {}
        own, theirs = map(_unseen_by_calls, steppers)
        self._shared = [each for address, each in own.items() if address in theirs]
        self._shared_starts: list[Any] = []
        self._shared_ends: list[Any] = []

    def begin_step(self) -> None:
        self._starts = {address: each.get_state() for address, each in self._known.items()}
        self._shared_starts = list(map(_state, self._shared))

    def rewind(self, first: Run) -> None:
        self._known = {address: each for address, (each, _) in first.generators.items()}
        self._ends = {address: each.get_state() for address, each in self._known.items()}
        for address, (generator, state) in first.generators.items():
            generator.set_state(self._starts.get(address, state))
        self._shared_ends = list(map(_state, self._shared))
        for generator, state in zip(self._shared, self._shared_starts, strict=True):
            _set_state(generator, state)

    def end_step(self, second: Run) -> None:
        """One that only the first side has used goes on from where that left it."""
        for address in self._known.keys() - second.generators.keys():
            self._known[address].set_state(self._ends[address])
        for each, start, end in zip(
            self._shared, self._shared_starts, self._shared_ends, strict=True
        ):
            if pickle.dumps(_state(each)) == pickle.dumps(start):
                _set_state(each, end)
