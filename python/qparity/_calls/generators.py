"""A generator of the user's may serve both sides, and then has to give each the same numbers."""

from __future__ import annotations

import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from qparity._calls.stepper import Stepper, within_reach
from qparity._reach import reachable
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


def _by_address(found: list[Any]) -> dict[int, Any]:
    return {id(each): each for each in found if not isinstance(each, random.SystemRandom)}


class Generators:
    def __init__(self, steppers: list[Stepper], before_step: Any) -> None:
        # The framework's show in the calls. Those of Python and NumPy have to be looked for.
        self._known: dict[int, Any] = {}
        self._starts: dict[int, Any] = {}
        self._ends: dict[int, Any] = {}
        own, theirs = (_by_address(within_reach(each, _UNSEEN)) for each in steppers)
        self._before = _by_address(reachable([before_step], _UNSEEN, through_code=True)).values()
        self._shared = [each for address, each in own.items() if address in theirs]
        self._shared_starts: list[Any] = []
        self._shared_ends: list[Any] = []

    def alike_for(self, steppers: list[Stepper]) -> Iterator[Stepper]:
        """Gives each side with before_step's generators as they were for the first."""
        states = list(map(_state, self._before))
        for stepper in steppers:
            for generator, state in zip(self._before, states, strict=True):
                _set_state(generator, state)
            yield stepper

    def states(self) -> list[bytes]:
        """Of Python's and NumPy's that both sides can get at."""
        found = random.getstate(), np.random.get_state(), *map(_state, self._shared)
        return list(map(pickle.dumps, found))

    def note_ends(self, run: Run, starts: list[bytes]) -> None:
        run.generator_ends |= {at: end for at, end in enumerate(self.states()) if end != starts[at]}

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
