"""Finds dropout that stays on in eval mode. Other sampling there, as in a VAE, is mostly meant."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from qparity import _native
from qparity._causes.case import Cause
from qparity._checkup.moments import Moment
from qparity._checkup.outcome import Outcome
from qparity._checkup.records import Record, Step, worded
from qparity._checkup.trainee import Inputs, Trainee
from qparity._keys import ROOT
from qparity._native import Entry, Phase
from qparity._recording.steps import generator_digest

_STAYS_ON = Cause(
    "mode-frozen",
    "its dropout stays on in eval mode; pass training=self.training, or a rate of 0, or make the "
    "dropout a child module in __init__",
)


def find(moment: Moment, number: int, calls: list[Inputs], outcome: Outcome) -> None:
    trainee = moment.restore()
    with trainee.evaluating(number):
        start = generator_digest(trainee.side)
        for inputs in calls:
            trainee.call(inputs)
        if (generator_digest(trainee.side) == start).all():
            return
    layers: dict[str, None] = {}

    def evaluated(wiped: str | None) -> Record:
        def wipes(layer: str) -> bool:
            layers[layer] = None
            return layer == wiped

        record = Record(moment.restore(), whole=False)
        with _at_dropouts(trainee, wipes):
            record.evaluate(number, calls)
        return record

    # By chance a mask may drop nothing, so to see whether it counts, it is made to drop all.
    plain = evaluated(None)
    for layer in list(layers):
        if plain.parting(evaluated(layer), outcome.rules, _native.Verdict()) is not None:
            entry = Entry(f"{layer}/output", layer, Phase.FORWARD)
            outcome.add(worded(entry, "it drops values at random", Step(number, False)), _STAYS_ON)


@contextlib.contextmanager
def _at_dropouts(trainee: Trainee, wipes: Callable[[str], bool]) -> Iterator[None]:
    running = [ROOT]

    def enter(path: str, *_: Any) -> None:
        running.append(path)

    def leave(*_: Any) -> None:
        running.pop()

    with contextlib.ExitStack() as stack:
        for path, module in trainee.side.modules().items():
            tap = trainee.framework.tapped(module, functools.partial(enter, path), leave)
            stack.enter_context(tap)
        stack.enter_context(trainee.framework.at_dropouts(lambda: wipes(running[-1])))
        yield
