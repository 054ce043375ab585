"""A model under activation checkpointing trains as it does without."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from qparity._causes.case import Cause
from qparity._checkup.framework import around_method
from qparity._checkup.moments import Moment
from qparity._checkup.outcome import Outcome
from qparity._checkup.slots import Slot
from qparity._checkup.subject import Subject
from qparity._checkup.trainee import Trainee
from qparity._checkup.trial import Trial

SIDES = "plain", "recomputed"
NOTHING_RAN_AGAIN = "no backward pass ran the model again; give a loss that needs a gradient"


class Recomputation:
    """A model that has checkpoints of its own is held to itself without them, since it may guard
    against their second run. Any other becomes one checkpointed block."""

    def __init__(self, subject: Subject) -> None:
        self._subject, self._framework = subject, subject.framework
        self.has_its_own = self._ran_again = False
        trainee = subject.trained()
        with self.plain(trainee):
            for number in range(len(subject.recipe.batches)):
                trainee.step(number)

    def ran_again(self) -> bool:
        return self._ran_again or self.has_its_own

    def plain(self, trainee: Trainee) -> contextlib.AbstractContextManager[None]:
        def forward(own: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
            with self._framework.without_checkpoints(lambda: setattr(self, "has_its_own", True)):
                return own(*args, **kwargs)

        return around_method(trainee.side.root, "forward", forward)

    def checkpointed(self, trainee: Trainee) -> contextlib.AbstractContextManager[None]:
        def forward(own: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
            runs = 0

            def block(*args: Any, **kwargs: Any) -> Any:
                nonlocal runs
                runs += 1
                self._ran_again |= runs > 1
                return own(*args, **kwargs)

            return self._framework.checkpoint(block, args, kwargs)

        if self.has_its_own:
            return contextlib.nullcontext()
        return around_method(trainee.side.root, "forward", forward)

    def hold_state(self, outcome: Outcome) -> None:
        """What the second run leaves behind, in whatever kind of state, and whenever it is read."""
        subject = self._subject
        for number in subject.stops():
            start = Moment(trainee := subject.trained(number))
            ends = []
            for way in (self.plain, self.checkpointed):
                with way(start.restore()):
                    trainee.step(number)
                ends.append(Moment(trainee))
            once, twice = ends
            trained = {k for k, p in trainee.parameters().items() if trainee.side.needs_gradient(p)}
            keys = [
                key
                for key in twice.differing(once)
                if key not in trained and (twice.slots | once.slots)[key].kind != "optimizer"
            ]
            if not keys:
                continue
            candidate = Moment(once.restore(twice.changes_for(once, keys)))
            trial = Trial(subject, outcome, _blame, Cause("", "no state explains the numbers"))
            if not trial.hold(once, candidate, number + 1):
                return


def _blame(name: str, _: Slot, __: str) -> Cause:
    return Cause("observer-updated-twice", f"{name} changes again when a checkpoint recomputes it")
