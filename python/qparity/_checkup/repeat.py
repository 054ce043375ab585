"""The same steps twice give the same results."""

from __future__ import annotations

import contextlib
from typing import Any

from qparity import _native
from qparity._calls.coverage import counted
from qparity._causes.case import Cause
from qparity._checkup.moments import Moment
from qparity._checkup.outcome import Outcome
from qparity._checkup.randomness import has_no_seed
from qparity._checkup.records import Record
from qparity._checkup.salt import in_other_order
from qparity._checkup.slots import Slot, Slots
from qparity._checkup.subject import Subject
from qparity._checkup.trainee import Trainee
from qparity._checkup.trial import Trial

SIDES = "first run", "second run"
_UNSTEADY = (
    "the same state and seeds give another result: look for a generator that is made without a "
    "seed, the clock, or a kernel that is not deterministic"
)
_NO_SEED = (
    "the generator {name} was made without a seed, as it seems, so another process would train "
    "otherwise; give it one of at most 64 bits"
)
_UNEXPLAINED = (
    "a second model with the same state and seeds gives another result: look for hash(), id(), "
    "the order of a set, or the clock"
)


def _blame(name: str, slot: Slot, _: str) -> Cause:
    if slot.is_generator:
        how = "is a generator that does not start from the same seed for each model"
    else:
        how = "starts otherwise for a second model, so it is shared or comes from chance"
    return Cause("not-repeatable", f"{name} {how}")


def run(subject: Subject, outcome: Outcome) -> None:
    count = max(len(subject.recipe.batches), 2)
    outcome.summary = f"two models from the same seeds, {counted(count, 'step')} each"
    first = Moment(subject.trained())
    # The second model finds the process as the first one's training has left it.
    for number in range(count):
        first.trainee.step(number)
    with subject.elsewhere.applied(building=True):
        second = _built(subject)
    if subject.elsewhere.reorders_sets:
        _reorder_sets(second)
    else:
        outcome.gaps.append("another order of sets, since your code asks for their type()")
    causes = Cause("not-repeatable", _UNEXPLAINED), Cause("not-repeatable", _UNSTEADY)
    Trial(subject, outcome, _blame, *causes, subject.elsewhere.applied).hold(
        first, Moment(second), 0
    )
    if any(each.explanation == _UNSTEADY for each in outcome.findings):
        _try_new_models(subject, outcome, count)
    for name, generator in [] if outcome.findings else subject.generators:
        if has_no_seed(generator):
            outcome.doubt(_NO_SEED.format(name=name))
        outcome.gaps.append(f"that the generator {name} has a seed")


def _reorder_sets(trainee: Trainee) -> None:
    """The first model's Moment takes back those that the two share."""
    others: dict[int, tuple[Any, Any]] = {}
    for slot in Slots(trainee).slots.values():
        if type(held := slot.get()) in (set, frozenset):
            slot.put(others.setdefault(id(held), (held, in_other_order(held)))[1])


def _built(subject: Subject) -> Trainee:
    trainee = subject.another()
    trainee.make_optimizer()
    return trainee


def _try_new_models(subject: Subject, outcome: Outcome, count: int) -> None:
    """One that cannot be taken back, as with an iterator, may be repeatable all the same."""
    subject.restore()
    records = []
    for around in (contextlib.nullcontext, subject.elsewhere.applied):
        with around(True):
            records.append(Record(trainee := _built(subject), outcome.rules.has_tolerances()))
        with around(False):
            for number in range(count):
                records[-1].train(number)
    if records[0].parting(records[1], outcome.rules, _native.Verdict()) is None:
        outcome.findings.clear()
        outcome.verdict.steps = count
        outcome.keep(trainee.side, records)
