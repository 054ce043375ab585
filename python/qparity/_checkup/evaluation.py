"""Evaluating a model changes nothing that a later evaluation, step or checkpoint would show."""

from __future__ import annotations

import functools
from typing import Any

from qparity._causes.case import Cause
from qparity._checkup.moments import Moment
from qparity._checkup.outcome import Outcome
from qparity._checkup.records import Step, worded
from qparity._checkup.slots import Slot
from qparity._checkup.subject import Subject
from qparity._checkup.trainee import Inputs, Trainee
from qparity._checkup.trial import Trial
from qparity._errors import first_line
from qparity._keys import ROOT, layer_of, map_outputs, parent_of
from qparity._native import Entry, Phase
from qparity._pairing import class_name

SIDES = "not evaluated", "evaluated"
# A running maximum moves only for data beyond what it has seen.
_GAIN = 4
_NEVER_CALLED = (
    "the step never calls the model itself, so how to evaluate it is not known; call model(...) in "
    "the step, and not one of its methods"
)
_UNEXPLAINED = Cause("", "evaluation has changed something, which no attribute was seen to hold")
_FREEZING = (
    "; {kind} observes in eval mode by design. Freeze it while you evaluate: "
    "model.apply({package}.disable_observer), and enable_observer afterwards. Do so in your "
    "model's train(mode), or here with before_step=lambda model, step: model.apply("
    "enable_observer if model.training else disable_observer)"
)


def run(subject: Subject, outcome: Outcome) -> None:
    calls = [each for step in subject.calls for each in step]
    if not calls:
        outcome.doubt(_NEVER_CALLED)
        return
    for steps in subject.stops():
        trainee = subject.trained(steps)
        with trainee.naming.applied():
            trainee.prepare(steps)
        reference = Moment(trainee)
        for gradients in (False, True):
            candidate = _evaluated(reference, outcome, steps, calls, gradients)
            if gradients and not reference.differing(candidate):
                continue
            blame = functools.partial(_blame, trainee, gradients, outcome)
            if not Trial(subject, outcome, blame, _UNEXPLAINED).hold(reference, candidate, steps):
                return
    if lost := subject.framework.lost_with_the_mode:
        entry = Entry(f"{ROOT}/graph", ROOT, Phase.START)
        finding = worded(entry, "it is another after an evaluation", Step(subject.stops()[0]))
        outcome.add(finding, Cause("attribute-changed", f"{lost}; evaluate a copy of the model"))
    stops = " and ".join(str(each - 1) for each in subject.stops())
    outcome.summary = f"evaluated after step {stops}, with and without no_grad"


def _evaluated(
    reference: Moment, outcome: Outcome, number: int, calls: list[Inputs], gradients: bool
) -> Moment:
    side = reference.trainee.side

    def larger(_: str, value: Any) -> Any:
        return value * _GAIN if side.is_tensor(value) and side.epsilon(value) else value

    try:
        louder = map_outputs(larger, side.take(calls[0], side, False))
        reference.restore().evaluate(number, [*calls, louder], gradients)
    except Exception as error:
        reference.restore().evaluate(number, calls, gradients)
        gap = f"inputs {_GAIN} times as large ({first_line(error)})"
        outcome.gaps += [] if gap in outcome.gaps else [gap]
    return Moment(reference.trainee, reference.randomness)


def _blame(
    trainee: Trainee, gradients: bool, outcome: Outcome, name: str, slot: Slot, key: str
) -> Cause:
    said = f"evaluation{' without no_grad' * gradients} changes {name}"
    if slot.is_generator:
        return Cause("", f"{said}, a generator from which training draws too")
    modules, layer = trainee.side.modules(), layer_of(key)
    if any("BatchNorm" in each.__name__ for each in type(modules.get(layer)).__mro__):
        return Cause("mode-frozen", f"{said}, as in training mode")
    advice = "; change it only if self.training"
    for module in (modules.get(layer), modules.get(parent_of(layer))):
        if hasattr(module, "observer_enabled"):
            newer = any(each.__module__.startswith("torchao") for each in type(module).__mro__)
            package = "torchao.quantization.pt2e" if newer else "torch.ao.quantization"
            advice = _FREEZING.format(kind=class_name(module), package=package)
    given = any(each.explanation.endswith(advice) for each in outcome.findings)
    return Cause("observer-updated-in-eval", said if given else said + advice)
