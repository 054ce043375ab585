"""A model and an optimizer that are saved, and loaded into new ones, go on as if they were not."""

from __future__ import annotations

from typing import Any

from qparity._causes.case import Cause
from qparity._checkup.moments import Moment
from qparity._checkup.outcome import Outcome
from qparity._checkup.records import Step, worded
from qparity._checkup.slots import Slot
from qparity._checkup.subject import Subject
from qparity._checkup.trainee import Trainee
from qparity._checkup.trial import Trial
from qparity._errors import first_line
from qparity._keys import ROOT, escaped, layer_of, state_key
from qparity._native import Entry, Phase
from qparity._trace import OPTIMIZER

SIDES = "trained on", "resumed"
_UNEXPLAINED = Cause("", "the checkpoint has lost something, which no attribute was seen to hold")


def run(subject: Subject, outcome: Outcome) -> None:
    stops = subject.stops()
    if not all(_resumes(subject, outcome, each) for each in stops):
        return
    what = "model" if subject.recipe.optimizer is None else "model and optimizer"
    outcome.summary = (
        f"{what} saved and loaded after step {' and '.join(str(n - 1) for n in stops)}"
    )
    if subject.recipe.optimizer is None:
        outcome.gaps.append("the optimizer")
    for name, _ in subject.generators:
        outcome.gaps.append(f"that your checkpoint holds the generator {name}")


def _resumes(subject: Subject, outcome: Outcome, steps: int) -> bool:
    framework = subject.framework
    original = subject.trained(steps)
    with original.naming.applied():
        states = [each.state_dict() for each in (original.side.root, *_savable(original.optimizer))]
    saved = set(original.saved_tensors())
    reference = Moment(original)
    model_state, *others = map(framework.through_a_file, states)

    # A new process has its own globals and random start values. Its generators are then set.
    subject.restore()
    reference.randomness.restore()
    resumed = subject.build(None)
    step = Step(steps)
    try:
        with resumed.naming.applied():
            framework.load(resumed.side.root, model_state)
    except Exception as error:
        key = _refused(model_state, resumed, str(error))
        said = (
            f"a new model refuses the checkpoint's {key}; make it in __init__, in its final shape"
        )
        finding = worded(Entry(key, layer_of(key), Phase.START), _words(error), step)
        outcome.add(finding, Cause("not-in-checkpoint", said))
    # Loading may replace a parameter, so the optimizer comes after it.
    resumed.make_optimizer()
    try:
        with resumed.naming.applied():
            for part, state in zip(_savable(resumed.optimizer), others, strict=True):
                framework.load(part, state)
    except Exception as error:
        finding = worded(Entry(f"{OPTIMIZER}/state", OPTIMIZER, Phase.START), _words(error), step)
        outcome.add(
            finding, Cause("optimizer-state-lost", "a new optimizer refuses the checkpoint")
        )
    if outcome.findings:
        return False

    def blame(name: str, slot: Slot, key: str) -> Cause:
        if slot.kind == "optimizer":
            return Cause("optimizer-state-lost", f"{name} does not come back from the checkpoint")
        if key in saved:
            return Cause("not-in-checkpoint", f"{name} is saved, but loading does not put it back")
        return Cause("not-in-checkpoint", f"{name} is not in state_dict(), and does not come back")

    trial = Trial(subject, outcome, blame, _UNEXPLAINED)
    return trial.hold(reference, Moment(resumed, reference.randomness), steps)


def _savable(made: Any, depth: int = 3) -> list[Any]:
    """What `optimizer=` made may hold a scheduler and a scaler too."""
    if hasattr(made, "state_dict"):
        return [made]
    if isinstance(made, dict):
        made = list(made.values())
    parts = made if isinstance(made, (list, tuple)) else getattr(made, "__dict__", {}).values()
    return [each for part in parts if depth for each in _savable(part, depth - 1)]


def _refused(state: dict[str, Any], resumed: Trainee, message: str) -> str:
    own = resumed.side.root.state_dict()
    for name in {**state, **own}:
        shapes = [tuple(getattr(each.get(name), "shape", ())) for each in (state, own)]
        if name in message and (name not in state or name not in own or shapes[0] != shapes[1]):
            return state_key(escaped(name))
    return f"{ROOT}/state"


def _words(error: Exception) -> str:
    """PyTorch says what is wrong in its second line."""
    return " ".join([first_line(error), *map(str.strip, str(error).splitlines()[1:2])])
