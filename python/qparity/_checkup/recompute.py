"""A model under activation checkpointing trains as it does without."""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from qparity._causes.case import Cause
from qparity._checkup.framework import around_method
from qparity._checkup.moments import Moment
from qparity._checkup.outcome import Outcome
from qparity._checkup.records import Step, worded
from qparity._checkup.slots import Slot, Slots
from qparity._checkup.subject import Subject
from qparity._checkup.trainee import Trainee
from qparity._checkup.trial import Trial
from qparity._errors import first_line
from qparity._keys import layer_of, map_inputs, map_outputs
from qparity._native import Entry, Phase
from qparity._outputs import leaves

SIDES = "plain", "recomputed"
NOTHING_RAN_AGAIN = "no backward pass ran the model again; give a loss that needs a gradient"
_HOME_MADE = (
    "{layer} runs again in the backward pass, under a checkpoint that cannot be switched off; its "
    "state and output hold, but there is no plain gradient to compare with"
)
_ANOTHER_PATH = "its first run changes its state, and the second then saves other tensors"
_DRAWN_AGAIN = Cause(
    "mask-redrawn",
    "the second run draws from Python's or NumPy's generator, which a checkpoint does not put back",
)
_OTHERWISE = Cause("", "it is the first layer whose second run gives another result than its first")


class Recomputation:
    """A model that has checkpoints of its own is held to itself without them, since it may guard
    against their second run. Any other becomes one checkpointed block."""

    def __init__(self, subject: Subject) -> None:
        self._subject, self._framework = subject, subject.framework
        self.has_its_own = self._ran_again = False
        trainee = subject.trained()
        # The first layer that runs again though all known checkpoints are off, and in which step.
        self.home_made: tuple[str, int] | None = None
        for number in range(len(subject.recipe.batches)):
            with self._switched_off(), _SecondRuns(trainee).watched() as runs:
                trainee.step(number)
            if runs.layers and not self.home_made:
                self.home_made = runs.layers[0], number

    def ran_again(self) -> bool:
        return self._ran_again or self.has_its_own

    def _switched_off(self) -> contextlib.AbstractContextManager[Any]:
        return self._framework.without_checkpoints(lambda: setattr(self, "has_its_own", True))

    @contextlib.contextmanager
    def plain(self, trainee: Trainee) -> Iterator[None]:
        """For a lockstep, in which the other side runs in between. A checkpoint may be a hook."""
        with contextlib.ExitStack() as call:

            def enter(*_: Any) -> None:
                call.enter_context(self._switched_off())

            with self._framework.tapped(trainee.side.root, enter, lambda *_: call.close()):
                yield

    def step_for(self, plain: Trainee) -> Callable[..., Any] | None:
        """The user's step, whose own checkpoints are off for this model."""
        if (own := self._subject.recipe.step) is None:
            return None

        def step(model: Any, optimizer: Any, batch: Any) -> Any:
            with self._switched_off() if model is plain.side.model else contextlib.nullcontext():
                return own(model, optimizer, batch)

        return step

    def checkpointed(self, trainee: Trainee) -> contextlib.AbstractContextManager[None]:
        if self.has_its_own:
            return contextlib.nullcontext()
        return self._as_a_block(trainee, trainee.side.root)

    def _as_a_block(
        self, trainee: Trainee, module: Any, forced: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        """With `forced` it runs again even if its own backward pass needs nothing."""
        side = trainee.side

        def saving(_: str, value: Any) -> Any:
            needed = side.is_tensor(value) and side.needs_gradient(value)
            return value * (value.detach() * 0 + 1) if needed else value

        def copied(_: str, value: Any) -> Any:
            return value.clone() if side.is_tensor(value) else value

        def forward(own: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
            runs = 0

            def block(*kept: Any, **named: Any) -> Any:
                nonlocal runs
                runs += 1
                self._ran_again |= runs > 1
                # The model may write into its input, which the second run needs as it was.
                kept, named = (args, kwargs) if runs == 1 else map_inputs(copied, kept, named)
                output = own(*kept, **named)
                return map_outputs(saving, output) if forced else output

            return self._framework.checkpoint(block, *map_inputs(copied, args, kwargs))

        return around_method(module, "forward", forward)

    def explain(self, outcome: Outcome, parted: int | None) -> None:
        """`parted` is the step in which the lockstep has found a difference."""
        subject = self._subject
        if parted is not None and self._find_refusal(outcome, parted):
            return
        for number in sorted({*subject.stops(), parted or 0}):
            if number == subject.most_steps:
                continue
            start = Moment(trainee := subject.trained(number))
            with self._switched_off():
                trainee.step(number)
            once = Moment(trainee)
            with self.checkpointed(start.restore()):
                trainee.step(number)
            twice = Moment(trainee)
            if keys := _untrained(twice, once):
                candidate = Moment(once.restore(twice.changes_for(once, keys)))
                if not self._trial(outcome).hold(once, candidate, number + 1):
                    return
        if parted is not None:
            trainee = subject.trained(parted)
            with self.checkpointed(trainee), _SecondRuns(trainee).watched() as runs:
                trainee.step(parted)
            runs.report(outcome, parted)

    def _trial(self, outcome: Outcome) -> Trial:
        return Trial(self._subject, outcome, _blame, Cause("", "no state explains the numbers"))

    def _find_refusal(self, outcome: Outcome, number: int) -> bool:
        """Whether the step raises under a checkpoint. A layer that does so alone is named."""
        start = Moment(trainee := self._subject.trained(number))

        def error_of(way: contextlib.AbstractContextManager[None]) -> Exception | None:
            try:
                with way:
                    trainee.step(number)
            except Exception as error:
                return error
            return None

        if error_of(self.checkpointed(trainee)) is None:
            return False
        with self._switched_off():
            start.restore().step(number)
        modules = trainee.side.modules()
        for key in _untrained(Moment(trainee), start):
            layer = layer_of(key)
            if layer in modules and (
                error := error_of(
                    self._as_a_block(start.restore(), modules.pop(layer), forced=True)
                )
            ):
                entry = Entry(f"{layer}/output", layer, Phase.FORWARD)
                said = f"under a checkpoint it raises {first_line(error)}"
                outcome.add(worded(entry, said, Step(number)), Cause("", _ANOTHER_PATH))
                break
        return True

    def hold_home_made(self, outcome: Outcome) -> None:
        """It cannot be switched off, so what its second runs change is taken back."""
        assert self.home_made is not None
        layer, first = self.home_made
        for number in sorted({first, *self._subject.stops()} - {self._subject.most_steps or -1}):
            trainee = self._subject.trained(number)
            with _SecondRuns(trainee, states=True).watched() as runs:
                trainee.step(number)
            if runs.before is not None and runs.changed:
                twice = Moment(trainee)
                changes = runs.before.changes_for(twice, runs.changed)
                once = Moment(twice.restore(changes))
                if not self._trial(outcome).hold(once, twice, number + 1):
                    return
            runs.report(outcome, number)
            if outcome.findings:
                return
        outcome.doubt(_HOME_MADE.format(layer=layer))


class _SecondRuns:
    """The calls of layers within a backward pass."""

    def __init__(self, trainee: Trainee, states: bool = False) -> None:
        """With `states`, it notes what they change."""
        self._trainee, self._states = trainee, states
        self.layers: list[str] = []
        self.before: Moment | None = None
        self.changed: list[str] = []
        self._backward = self._depth = 0
        self._slots: dict[str, Slot] = {}
        self._outputs: set[tuple[Any, ...]] = set()
        # Those whose output is new, and whether Python's or NumPy's generator has moved.
        self._otherwise: list[str] = []
        self._drew = False

    @contextlib.contextmanager
    def watched(self) -> Iterator[_SecondRuns]:
        side, framework = self._trainee.side, self._trainee.framework
        with contextlib.ExitStack() as stack:
            stack.enter_context(framework.around_backward(side, self._around_backward))
            for path, module in side.modules().items():
                # Through a bound method, a Moment would take this object back with the model.
                hooks = lambda *_: self._enter(), lambda *call, at=path: self._leave(at, call[2])
                stack.enter_context(framework.tapped(module, *hooks))
            yield self

    def _around_backward(self, own: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        state = pickle.dumps((random.getstate(), np.random.get_state()))
        self._backward += 1
        try:
            return own(*args, **kwargs)
        finally:
            self._backward -= 1
            self._drew |= state != pickle.dumps((random.getstate(), np.random.get_state()))

    def _enter(self) -> None:
        # A layer that a hook calls on a gradient makes no graph.
        if not self._backward or not (self._depth or self._trainee.framework.makes_a_graph()):
            return
        self._depth += 1
        if self._states and self._depth == 1:
            self.before = self.before or Moment(self._trainee)
            self._slots = Slots(self._trainee).slots

    def _leave(self, path: str, output: Any) -> None:
        side = self._trainee.side
        tensors = (each for _, each in leaves(output, side.is_tensor) if side.is_tensor(each))
        mark = path, *map(self._trainee.bits, tensors)
        if not self._depth:
            self._outputs.add(mark)
            return
        self._depth -= 1
        if any(each[0] == path for each in self._outputs):
            self.layers.append(path)
            self._otherwise += [path] * (mark not in self._outputs)
        if self._states and not self._depth:
            for key, slot in Slots(self._trainee).slots.items():
                if key in self._slots and slot.mark != self._slots[key].mark:
                    self.changed += [key] * (key not in self.changed)

    def report(self, outcome: Outcome, number: int) -> None:
        for layer in self._otherwise[:1]:
            entry = Entry(f"{layer}/output", layer, Phase.FORWARD)
            finding = worded(entry, "it is another when it is recomputed", Step(number))
            outcome.add(finding, _DRAWN_AGAIN if self._drew else _OTHERWISE)


def _untrained(now: Moment, other: Moment) -> list[str]:
    """The keys that differ, but for what the optimizer sets."""
    side, slots = now.trainee.side, now.slots | other.slots
    trained = {key for key, each in now.trainee.parameters().items() if side.needs_gradient(each)}
    return [k for k in now.differing(other) if k not in trained and slots[k].kind != "optimizer"]


def _blame(name: str, slot: Slot, _: str) -> Cause:
    if slot.is_generator:
        return Cause("mask-redrawn", f"{name} is a generator, which a checkpoint does not put back")
    return Cause("observer-updated-twice", f"{name} changes again when a checkpoint recomputes it")
