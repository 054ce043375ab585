"""Evaluating a model changes nothing that a later evaluation, step or checkpoint would show."""

from __future__ import annotations

import collections
import contextlib
import functools
from typing import Any

import numpy as np

from qparity._causes.case import Cause
from qparity._checkup import dropouts
from qparity._checkup.moments import Moment
from qparity._checkup.outcome import Outcome
from qparity._checkup.records import Step, worded
from qparity._checkup.slots import Slot
from qparity._checkup.subject import Subject
from qparity._checkup.trainee import Inputs, Trainee
from qparity._checkup.trial import Trial
from qparity._errors import first_line
from qparity._frameworks.side import Side
from qparity._keys import ROOT, layer_of, parent_of
from qparity._native import Entry, Phase
from qparity._pairing import class_name

SIDES = "not evaluated", "evaluated"
# A running maximum moves only for data beyond what it has seen. Each layer gets such data of its
# own, since tokens or a norm would keep it from those behind them.
_GAIN = 64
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
    if not any(subject.calls):
        outcome.doubt(_NEVER_CALLED)
        return
    stops = subject.stops()
    # A calibration or a warm-up may be over after a step or two.
    early = [each for each in (1, 0) if each not in stops]
    for steps in stops + early:
        trainee = subject.trained(steps)
        with trainee.naming.applied():
            trainee.prepare(steps)
        reference = Moment(trainee)
        # The batch that training takes next comes last, or what it starts would look the same.
        after = steps % len(subject.calls) + 1
        calls = [each for step in subject.calls[after:] + subject.calls[:after] for each in step]
        for gradients in (False, True):
            try:
                candidate = _evaluated(reference, outcome, steps, calls, gradients)
            except Exception as error:
                if steps not in early:
                    raise
                early.remove(steps)
                outcome.gaps.append(f"an evaluation before step {steps} ({first_line(error)})")
                break
            if (gradients or steps in early) and not reference.differing(candidate):
                continue
            blame = functools.partial(_blame, trainee, gradients, outcome)
            trial = Trial(subject, outcome, blame, _UNEXPLAINED, saved_counters=True)
            if not trial.hold(reference, candidate, steps):
                return
        if steps == stops[-1]:
            dropouts.find(reference, steps, calls, outcome)
            if outcome.findings:
                return
    if lost := subject.framework.lost_with_the_mode:
        entry = Entry(f"{ROOT}/graph", ROOT, Phase.START)
        finding = worded(entry, "it is another after an evaluation", Step(subject.stops()[0]))
        outcome.add(finding, Cause("attribute-changed", f"{lost}; evaluate a copy of the model"))
    before = ", ".join(map(str, sorted(stops + early)))
    outcome.summary = f"evaluated after {before} steps, with and without no_grad"


def _evaluated(
    reference: Moment, outcome: Outcome, number: int, calls: list[Inputs], gradients: bool
) -> Moment:
    trainee = reference.restore()
    modules = trainee.side.modules()

    def call_larger(path: str, inputs: Inputs) -> None:
        module, (args, kwargs) = modules[path], _larger(trainee.side, inputs)
        try:
            with trainee.side.on_made_up_values():
                trainee.call((args, kwargs)) if path == ROOT else module(*args, **kwargs)
        except Exception as error:
            gap = f"inputs {_GAIN} times as large ({first_line(error)})"
            # One that only holds others may well need its caller.
            if path == ROOT or module._buffers or not list(module.children()):
                outcome.gaps += [] if gap in outcome.gaps else [gap]

    with trainee.evaluating(number, gradients):
        call_larger(ROOT, calls[0])
        for path, inputs in _handed(trainee, calls).items():
            call_larger(path, inputs)
        # What the model tidies up in each call, it does here too.
        trainee.call(calls[-1])
    return Moment(trainee, reference.randomness)


def _handed(trainee: Trainee, calls: list[Inputs]) -> dict[str, Inputs]:
    """Makes the calls. Gives what each layer was handed, unless that does not come from the data:
    no other data would make a weight larger."""
    side, framework = trainee.side, trainee.framework
    own = {id(each) for each in side.tensors().values()}
    handed: dict[str, Inputs] = {}
    marks: dict[str, set[Any]] = collections.defaultdict(set)

    def note(path: str, _: Any, args: Any, kwargs: dict[str, Any]) -> None:
        tensors = [each for each in (*args, *kwargs.values()) if side.is_tensor(each)]
        if not tensors or not all(id(each) in own for each in tensors):
            handed[path] = args, dict(kwargs)
            marks[path].add(tuple(part for each in tensors for part in trainee.bits(each)))

    with contextlib.ExitStack() as stack:
        for path, module in side.modules().items():
            tap = framework.tapped(module, functools.partial(note, path), lambda *_: None)
            stack.enter_context(tap)
        for inputs in calls:
            trainee.call(inputs)
    fixed = {path for path, seen in marks.items() if len(seen) == 1 and () not in seen}
    left_out = {ROOT, *(fixed if len(marks[ROOT]) > 1 else ())}
    return {path: each for path, each in handed.items() if path not in left_out}


def _larger(side: Side, value: Any) -> Any:
    """Containers are copied, since they may be the model's own."""
    if type(value) in (tuple, list):
        return type(value)(_larger(side, each) for each in value)
    if type(value) is dict:
        return {name: _larger(side, each) for name, each in value.items()}
    floats = value.dtype.kind == "f" if isinstance(value, np.ndarray) else False
    return value * _GAIN if floats or (side.is_tensor(value) and side.epsilon(value)) else value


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
