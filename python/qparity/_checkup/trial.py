"""Lets two states that should be as good as each other run on, and names the state that is not.

Nothing is adopted, and the runs must agree to the bit. State is to blame only if the runs part
without it, and agree with it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from qparity import _native
from qparity._causes.case import Cause
from qparity._checkup.counters import Counters
from qparity._checkup.files import Writes, open_files, without_writes
from qparity._checkup.moments import Change, Moment
from qparity._checkup.outcome import Outcome
from qparity._checkup.outlets import open_outlet
from qparity._checkup.records import Parting, Record, Step, worded
from qparity._checkup.slots import ABSENT, Slot
from qparity._checkup.subject import Subject
from qparity._keys import LOSS, ROOT, layer_of, name_of, unescaped
from qparity._native import Entry, Phase
from qparity._trace import OPTIMIZER

_MOST_BLAMED = 6
_UNSTEADY = (
    "two runs from the same state differ in {key}: the step is not repeatable, or it keeps state "
    "that cannot be put back, as in an iterator or in a variable of your step"
)
_WRITES = (
    "{when} the step needs what a trial must not do ({what}); switch off the model's saving for "
    "the checkup"
)
_OUTLET = (
    "{key} differs, and no later step can be tried, since it might write through {outlet}; leave "
    "that out for the checkup"
)
_NO_ROOM = "training raises if it goes on after the only batch; give more batches"


@dataclasses.dataclass
class Course:
    """Some steps, and then an evaluation."""

    start: int
    steps: int
    # As a Trainee's.
    leap: int = 0

    @property
    def end(self) -> int:
        return self.start + self.steps


@dataclasses.dataclass
class Trial:
    subject: Subject
    outcome: Outcome
    # Is given the slot's name in words, the slot, and its key.
    blame: Callable[[str, Slot, str], Cause]
    # For a difference that no slot explains, and for one between two runs from the same state.
    unexplained: Cause
    unsteady: Cause | None = None
    around_candidate: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    # Whether a counter in state_dict() has to agree even if nothing reads it.
    saved_counters: bool = False

    def hold(self, reference: Moment, candidate: Moment, start: int) -> bool:
        """Whether they go on alike from `start`: in training, in evaluation, and much later."""
        course = self._course(start, max(len(self.subject.recipe.batches) - start, 2))
        if self.subject.most_steps == 1:
            self.outcome.doubt(_NO_ROOM)
        accepted = [
            key
            for key in reference.differing(candidate)
            if self.outcome.accepts(*self._finding(key, reference, candidate, Step(start), ""))
        ]
        if accepted:
            fixed = candidate.restore(reference.changes_for(candidate, accepted))
            candidate = Moment(fixed, candidate.randomness)
        ends: list[Moment] = []
        if not self._agree(reference, candidate, course, "", ends):
            return False
        self.outcome.verdict.steps = max(self.outcome.verdict.steps, course.end)
        # The next step may overwrite what an evaluation would have read. Before the first, a model
        # need not be fit for one.
        if (
            start
            and reference.differing(candidate)
            and not self._agree(reference, candidate, Course(start, 0))
        ):
            return False
        span = reference, ends[0]
        if (later := self._course(course.end, 2)).steps == 2:
            return self._agree_later(ends[0], ends[1], later, span)
        return self._agree_later(reference, candidate, self._course(start, 2), span)

    def _course(self, start: int, steps: int) -> Course:
        most = self.subject.most_steps
        return Course(start, steps if most is None else max(min(steps, most - start), 0))

    def _agree_later(
        self, reference: Moment, candidate: Moment, course: Course, span: tuple[Moment, Moment]
    ) -> bool:
        """`span` shows which numbers move."""
        differing = reference.differing(candidate)
        if not differing or not course.steps:
            return True
        counters = Counters(*span, differing)
        leaps: list[tuple[str, Course, int | None]] = [
            (f"with the counters moved on to {counters.shown(each)},", course, each)
            for each in counters.targets()
        ]
        for each in self.subject.events:
            told = dataclasses.replace(course, leap=each - 1 - course.start or 1)
            leaps.append((f"with before_step at step {each},", told, None))
        if not leaps:
            return True
        if outlet := open_outlet(reference.restore()) or open_outlet(candidate.restore()):
            self.outcome.doubt(_OUTLET.format(key=differing[0], outlet=outlet))
            return True
        findings, files = self.outcome.findings, open_files()
        for when, later, target in leaps:
            own, theirs = [], []
            if target is not None:
                own = counters.changes(reference, target, lambda _: True)
                theirs = counters.changes(candidate, target, lambda key: key not in differing)
            count = len(findings)
            with without_writes(files) as writes:
                agree = self._agree_moved(reference, candidate, later, when, (own, theirs), writes)
            if writes.refused:
                del findings[count:]
                self.outcome.doubt(_WRITES.format(when=when, what=writes.refused))
            elif not agree:
                return False
        return True

    def _agree_moved(
        self,
        reference: Moment,
        candidate: Moment,
        course: Course,
        when: str,
        changes: tuple[list[Change], list[Change]],
        writes: Writes,
    ) -> bool:
        own, theirs = changes
        expected = self._play(reference, course, own)
        # Not every number that moves is a counter, so training may never reach such a state.
        if expected.error is not None and not writes.dropped:
            differing = reference.differing(candidate)
            own, theirs = [each for each in own if each.key in differing], []
            expected = self._play(reference, course, own)
        found = expected
        if expected.error is None:
            with self.around_candidate():
                found = self._play(candidate, course, theirs)
        if found.error is not None and writes.dropped:
            writes.refused = writes.refused or f"writing of {writes.dropped[-1]}"
        if writes.refused or expected.error is not None:
            return True
        if expected.parting(found, self.outcome.rules, _native.Verdict()) is None:
            return True
        later = Moment(reference.restore(own)), Moment(candidate.restore(theirs))
        return self._agree(*later, course, when, shown=(reference, candidate))

    def _play(
        self,
        moment: Moment,
        course: Course,
        changes: Sequence[Change] = (),
        ends: list[Moment] | None = None,
    ) -> Record:
        trainee = moment.restore(changes)
        record = Record(trainee, self.outcome.rules.has_tolerances(), self.saved_counters)
        calls, trainee.leap = self.subject.calls, course.leap
        try:
            for number in range(course.start, course.end):
                record.train(number)
            if inputs := calls[course.end % len(calls)]:
                record.evaluate(course.end, inputs)
        except Exception as error:
            record.error = error
        trainee.leap = 0
        if ends is not None and record.error is None:
            ends.append(Moment(trainee, ends[0].randomness if ends else None))
        return record

    def _agree(
        self,
        reference: Moment,
        candidate: Moment,
        course: Course,
        when: str = "",
        ends: list[Moment] | None = None,
        shown: tuple[Moment, Moment] | None = None,
    ) -> bool:
        """`when` describes moments that we have made up, from those that are `shown`."""
        outcome, rules = self.outcome, self.outcome.rules
        expected = self._play(reference, course, (), ends)
        if expected.error is not None:
            raise expected.error

        def play(changes: Sequence[Change], ends: list[Moment] | None = None) -> Record:
            with self.around_candidate():
                return self._play(candidate, course, changes, ends)

        def parts(record: Record) -> Parting | None:
            return expected.parting(record, rules, _native.Verdict())

        found = play((), ends)
        compared = outcome.verdict.compared
        parting = expected.parting(found, rules, outcome.verdict)
        outcome.verdict.compared = compared + expected.count()
        if parting is not None or ends is not None:
            parted = None if parting is None else parting.step.number
            outcome.keep(reference.trainee.side, [expected, found], parted)
        if parting is None:
            return True
        if (unsteady := parts(self._play(reference, course))) is not None:
            if self.unsteady is None:
                outcome.doubt(_UNSTEADY.format(key=unsteady.finding.tensor))
            else:
                self._add_unexplained(parting, self.unsteady)
            return False

        keys = reference.differing(candidate)
        keys.sort(key=lambda each: self.subject.position(layer_of(each)))
        changes = reference.changes_for(candidate, keys)
        if not keys or parts(play(changes)) is not None:
            self._add_unexplained(parting, self.unexplained)
            return False

        def without(left: list[str]) -> Parting | None:
            return parts(play([each for each in changes if each.key not in left]))

        for count, (key, seen) in enumerate(_needed(keys, parting, without), 1):
            effect = seen.finding.detail if seen.raised else f"{seen.finding.tensor} differs"
            if not seen.step.training:
                effect += " in evaluation"
            elif not when:
                effect += f" in step {seen.step.number}"
            pair = shown or (reference, candidate)
            outcome.add(*self._finding(key, *pair, Step(course.start), f"{when or 'so'} {effect}"))
            if count == _MOST_BLAMED:
                outcome.verdict.note(f"the search stopped at {count} findings")
                break
        return False

    def _add_unexplained(self, parting: Parting, cause: Cause) -> None:
        self.outcome.add(parting.finding, cause)
        # Only a rule for its cause can have let it through.
        if not self.outcome.findings:
            self.outcome.doubt(
                f"the runs part at {parting.finding.tensor}, and nothing after that can be compared"
            )

    def _finding(
        self, key: str, reference: Moment, candidate: Moment, step: Step, effect: str
    ) -> tuple[_native.Finding, Cause]:
        slot = reference.slots.get(key) or candidate.slots[key]
        layer, name = layer_of(key), unescaped(name_of(key))
        if layer == OPTIMIZER:
            words = f"the optimizer's {name}"
        elif slot.kind in ("parameter", "buffer", "attribute"):
            words = (
                f"the {slot.kind} {'' if layer in (ROOT, LOSS) else unescaped(layer) + '.'}{name}"
            )
        else:
            words = f"the {slot.kind}{' variable' * (slot.kind != 'class attribute')} {name}"
        cause = self.blame(words, slot, key)
        sides = zip(self.outcome.verdict.sides, (reference, candidate), strict=True)
        values = (
            "   ".join(f"{side} {_shown(each, key)}" for side, each in sides) if effect else "-"
        )
        finding = worded(Entry(key, layer, Phase.START), values, step)
        finding.scale = effect
        return finding, cause


def _needed(
    keys: list[str], parting: Parting, without: Callable[[list[str]], Parting | None]
) -> Iterator[tuple[str, Parting]]:
    """Those of the keys without which the runs part, given that they do without all of them."""
    if len(keys) == 1:
        yield keys[0], parting
        return
    found = False
    for half in (keys[: len(keys) // 2], keys[len(keys) // 2 :]):
        if (shown := without(half)) is not None:
            found = True
            yield from _needed(half, shown, without)
    if not found:
        # Either half is enough, so the first is searched with the second left out.
        rest = keys[len(keys) // 2 :]
        yield from _needed(keys[: len(keys) // 2], parting, lambda left: without(left + rest))


def _shown(moment: Moment, key: str) -> str:
    trainee, slot = moment.restore(), moment.slots.get(key)
    value = ABSENT if slot is None else slot.get()
    if slot is not None and slot.is_generator:
        return "has a generator"
    if slot is not None and slot.number is not None and not hasattr(value, "append"):
        return f"{slot.number:.9g}"
    if trainee.side.is_tensor(value):
        first = [
            x for _, each in trainee.framework.arrays(trainee.side, value) for x in each.flat[:3]
        ]
        return f"[{', '.join(f'{x:.7g}' for x in first[:3])}{', ...' * (len(first) > 2)}]"
    if isinstance(value, (dict, list)):
        return f"has {len(value)} items"
    return reprlib.repr(value)
