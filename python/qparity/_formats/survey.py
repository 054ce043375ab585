"""Names the format of each coarse quantizer, and the convention in which two of them differ."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from qparity import _native
from qparity._arrays import Array
from qparity._formats.history import History
from qparity._formats.ordinary import has_even_levels, is_ordinary
from qparity._formats.site import casts_to_float8, is_open, rounds
from qparity._formats.subject import (
    Calls,
    Format,
    Subject,
    as_held,
    calls_of,
    telling_inputs,
    uneven,
)
from qparity._trace import Run

# It lifts any scale so far that an epsilon which is added to it is rounded away.
_LARGE = 2.0**24
_LEAST_TIES = 6
# A prime, so that they come to lie in every row and column.
_BETWEEN_OUTLIERS = 131
_MOST_IN_FLOAT16 = 2.0**15
# A limit that comes from the data is another in every step.
_MOST_SETTINGS = 4


@dataclasses.dataclass
class Reading:
    format: Format
    # In which its blocks are seen.
    shape: tuple[int, ...]
    # What built inputs are multiplied by. None if the format explains no such inputs.
    gain: float | None = 1.0
    # False if it holds only for large inputs, as where an epsilon is added to the scale.
    fits_data: bool = True


@dataclasses.dataclass
class Fault:
    cause: str
    explanation: str
    # The sides that are wrong by any convention.
    wrong: list[int] = dataclasses.field(default_factory=list)
    # An input, and each side's answers to it.
    shown: tuple[Array, Array, Array] | None = None


def apart(own: Array, theirs: Array, epsilon: float) -> Array:
    """The elements that differ by more than the rounding of a result."""
    near = np.isclose(own.ravel(), theirs.ravel(), rtol=8 * epsilon, atol=0, equal_nan=True)
    return np.asarray(~near)


def _at_one_tie(subjects: list[Subject], calls: list[Calls], reading: Reading) -> Fault | None:
    """As in a table of thresholds with one `<` for `<=`. Under a scale that is a power of two, no
    spelling moves a tie."""
    format = reading.format
    if format["history"] or format["zero_point"] != "none" or any(s.draws for s in subjects):
        return None
    if all(np.array_equal(a, b, equal_nan=True) for (_, a), (_, b) in zip(*calls, strict=True)):
        return None
    seen, parted = collections.Counter[float](), collections.Counter[float]()
    shown: dict[float, tuple[Array, Array, Array]] = {}
    for (x, own), (_, theirs) in zip(*calls, strict=True):
        scale, scaled, *_ = map(
            np.ravel, _native.inside_format(format, x.reshape(reading.shape), 0)
        )
        a, b = own.ravel(), theirs.ravel()
        exact = np.frexp(scale)[0] == 0.5
        ties = scaled[exact & (a != b) & (a + b == 2 * x.ravel())].tolist()
        parted.update(ties)
        seen.update(scaled[exact].tolist())
        shown |= dict.fromkeys(ties, (x.reshape(own.shape), own, theirs.reshape(own.shape)))
    for tie, count in parted.most_common():
        if count == seen[tie] >= _LEAST_TIES:
            text = f"the sides round the tie at {tie:g} times the scale to different codes"
            return Fault("tie-rounding", text, shown=shown[tie])
    return None


def _clip_apart(outliers: Array, own: Array, theirs: Array) -> bool:
    """Whether one cuts every outlier, and the other puts each elsewhere. A tie moves only some."""
    x, a, b = (np.abs(each.flat[::_BETWEEN_OUTLIERS]) for each in (outliers, own, theirs))
    lower, higher = np.minimum(a, b), np.maximum(a, b)
    return bool(((lower < x / 2) & (higher > lower * (1 + 1 / 16))).all())


class Survey:
    """It remembers what it has found out, for the sites that make the same calls."""

    def __init__(self) -> None:
        self._readings: dict[Any, Reading | None] = {}
        self._histories: dict[Any, History | None] = {}
        self._harmless: set[Any] = set()
        self._likely: list[Format] = []
        # By the ops of a forward pass, the limits and types that they were seen with.
        self._passes: dict[int, set[int]] = {}

    def is_due(self, runs: list[Run]) -> bool:
        """Whether their forward passes make calls as none has before."""
        calls = [call for run in filter(is_open, runs) for call in run.forward_calls()]
        known = self._passes.setdefault(hash(tuple(each.op for each in calls)), set())
        limits = (repr(each.dialect.limits(each)) for each in calls if each.dialect.clamps(each))
        settings = hash((*limits, *(each.dtype.name for call in calls for each in call.outputs)))
        is_new = settings not in known and len(known) < _MOST_SETTINGS
        known.update([settings] * is_new)
        return is_new

    def reading(self, subject: Subject) -> Reading | None:
        """None if its outputs follow no low-bit format."""
        site = subject.site
        key = subject.layer if site.leaks else None, site.formula
        if key in self._readings:
            known = self._readings[key]
            if known is None or not (known.fits_data and self.tally(subject, known).misfits):
                return known
        # The search for a format takes a second if there is none.
        elif is_ordinary(subject):
            return None
        found = self._read(subject)
        # Zeros say little, and the next input may say more.
        if found is not None or (site.x.any() and key not in self._readings):
            self._readings[key] = found
        return found

    def tally(self, subject: Subject, reading: Reading) -> _native.FormatTally:
        return subject.answers(subject.real, reading.shape).tally(reading.format)

    def _read(self, subject: Subject) -> Reading | None:
        readings = self._guesses(subject)
        if (first := next(readings, None)) is None:
            return None
        # Under a scale that is free, a float's lowest codes are a few integers too.
        may_be_integers = bool(first.format["history"]) and has_even_levels(subject.site)
        if may_be_integers and not subject.can_be_asked:
            return None
        for guess in itertools.chain([first], readings):
            if (found := self._confirmed(subject, guess)) is not None:
                if found.format not in self._likely:
                    self._likely.insert(0, found.format)
                return found
        # Its real outputs may have fitted by chance, if they were few or all zeros.
        plenty = first.fits_data and np.count_nonzero(subject.site.x) >= 128
        return dataclasses.replace(first, gain=None) if plenty and not may_be_integers else None

    def _guesses(self, subject: Subject) -> Iterator[Reading]:
        """The likeliest first."""
        has_room = subject.site.epsilon != float(np.finfo(np.float16).eps)
        last = []
        for shape in subject.shapes:
            format = subject.answers(subject.real, shape).format(self._likely)
            if format is not None and not format["history"]:
                wide = (
                    format["scale"] in ("float32", "bfloat16") or format["tensor_scale"] != "none"
                )
                yield from [Reading(format, shape, _LARGE)] * (wide and has_room)
                yield Reading(format, shape)
                continue
            last += [Reading(format, shape)] if format else []
            if has_room and subject.can_be_asked and not (format and self._remembers(subject)):
                x = as_held(uneven(shape) * np.float32(_LARGE), subject.site.epsilon)
                (calls,) = calls_of([subject], [x], None)
                large = subject.answers(calls, shape).format(self._likely) if calls else None
                if large is not None and not large["history"]:
                    yield Reading(large, shape, _LARGE, fits_data=False)
            if format is not None:
                break
        yield from last

    def _confirmed(self, subject: Subject, reading: Reading) -> Reading | None:
        """Real data leaves much open, and inputs built for a wrong guess still narrow it."""
        calls = subject.real if reading.fits_data else []
        for _ in range(2):
            calls = calls + calls_of([subject], *self._inputs([subject], reading))[0]
            answers = subject.answers(calls or subject.real, reading.shape)
            if (better := answers.format([reading.format])) is None:
                return None
            settled, reading = better == reading.format, dataclasses.replace(reading, format=better)
            if settled:
                break
        return dataclasses.replace(reading, format=answers.with_tie_rule(reading.format))

    def _history(self, subject: Subject) -> History | None:
        if subject.identity not in self._histories:
            self._histories[subject.identity] = subject.history()
        return self._histories[subject.identity]

    def _inputs(
        self, subjects: list[Subject], reading: Reading
    ) -> tuple[list[Array], Array | None]:
        """With what a module is to see before each, if that sets its scale."""
        format, shape = reading.format, reading.shape
        epsilon = max(each.site.epsilon for each in subjects)
        if reading.gain is None or not all(each.can_be_asked for each in subjects):
            return [], None
        if format["per"] == "tensor" and all(map(self._remembers, subjects)):
            # It makes the scale a power of two, under which ties are exact.
            primer = _native.telling_input(format | {"history": 0}, shape, 0, 0)
            primer *= 2.0 ** math.ceil(math.log2(1 + float(np.abs(subjects[0].site.x).max())))
            return telling_inputs(format, shape, float(np.abs(primer).max()), epsilon, 1)[
                :2
            ], primer
        amax = self.tally(subjects[0], reading).amax if format["history"] else 0
        return telling_inputs(format, shape, amax, epsilon, 1 if amax else reading.gain), None

    def _remembers(self, subject: Subject) -> bool:
        history = self._history(subject) if subject.is_module else None
        return history is not None and history.length != 0

    def faults_of(self, subject: Subject, reading: Reading) -> Iterator[tuple[str, str]]:
        """Causes and their words, for what is wrong by any convention."""
        if self.tally(subject, reading).lost_zeros and reading.format["zeros"] == "nan":
            yield "zero-block", "turns a block of zeros into NaN"
        if reading.format["rounding"] == "stochastic" and subject.draws:
            answers = subject.answers(subject.real + subject.more_draws(), reading.shape)
            if (bias := answers.bias(reading.format)) is not None:
                yield "rounding-bias", bias

    def contrast(self, subjects: list[Subject], reading: Reading) -> Fault | None:
        """`reading` is of either one. The real inputs must be alike."""
        if (fault := self._other_history(subjects, reading)) is not None:
            return fault
        own, theirs = (each.site for each in subjects)
        marks = [(each.formula, each.constants) for each in (own, theirs)]
        key = subjects[0].layer if own.leaks or theirs.leaks else None, *marks
        real_alike = not apart(own.y, theirs.y, max(own.epsilon, theirs.epsilon)).any()
        if real_alike and (key in self._harmless or (key[0] is None and marks[0] == marks[1])):
            return None
        asked = calls_of(subjects, *self._inputs(subjects, reading))
        if reading.fits_data or not asked[0]:
            asked = [each.real + calls for each, calls in zip(subjects, asked, strict=True)]
        fault = self._contrast(subjects, asked, reading)
        if fault is None and reading.gain is None:
            fault = self.at_extremes(subjects)
        if fault is None:
            self._harmless.add(key)
        return fault

    def at_extremes(self, subjects: list[Subject]) -> Fault | None:
        """For two that follow no known format, as with a scale that is learnt for each channel:
        what they make of zeros and of outliers."""
        own, theirs = sites = [each.site for each in subjects]
        key = "extremes", *((each.formula, each.constants) for each in sites)
        if key[1] == key[2] or key in self._harmless or any(each.leaks for each in sites):
            return None
        if not all(any(map(rounds, each.calls)) and np.isfinite(each.y).all() for each in sites):
            return None
        outliers = own.x.copy()
        outliers.flat[::_BETWEEN_OUTLIERS] = min(1024 * np.abs(own.x).max(), _MOST_IN_FLOAT16)
        trials = [("zero-block", "zeros", np.zeros_like(own.x))]
        if any(map(casts_to_float8, own.calls + theirs.calls)):
            outliers = as_held(outliers, max(own.epsilon, theirs.epsilon))
            trials.append(("overflow-rule", "what overflows", outliers))
        for cause, words, x in trials:
            a, b = (each.answer(x.reshape(each.x.shape)) for each in sites)
            if a is None or b is None:
                continue
            shown = x, a, b.reshape(a.shape)
            if np.isfinite(a).all() != np.isfinite(b).all():
                bad, good = subjects[::-1] if np.isfinite(a).all() else subjects
                text = f"{bad.name} turns {words} into NaN or infinity, and {good.name} does not"
                return Fault(cause, text, shown=shown)
            if cause == "overflow-rule" and _clip_apart(*shown):
                text = "the sides clip an outlier at different values"
                return Fault("level-range", text, shown=shown)
        self._harmless.add(key)
        return None

    def _contrast(
        self, subjects: list[Subject], calls: list[Calls], reading: Reading
    ) -> Fault | None:
        own, theirs = (s.answers(c, reading.shape) for s, c in zip(subjects, calls, strict=True))
        found = own.contrast(theirs, [each.name for each in subjects], [reading.format])
        if found is None:
            return _at_one_tie(subjects, calls, reading)
        epsilon = max(each.site.epsilon for each in subjects)
        triples = [(x, a, b) for (x, a), (_, b) in zip(*calls, strict=True)]
        x, a, b = max(triples, key=lambda each: int(apart(each[1], each[2], epsilon).sum()))
        shown = x if x.shape == a.shape else x.reshape(a.shape), a, b.reshape(a.shape)
        wrong = [] if found.wrong is None else [found.wrong]
        return Fault(found.cause, found.explanation, wrong, shown)

    def _other_history(self, subjects: list[Subject], reading: Reading) -> Fault | None:
        if reading.format["per"] != "tensor" or "int4" in reading.format["element"]:
            return None
        own, theirs = map(self._history, subjects)
        if own is None or theirs is None or own == theirs:
            return None
        late = own.delayed != theirs.delayed and own.length == theirs.length
        text = f"{subjects[1].name} {theirs}, and {subjects[0].name} {own}"
        return Fault("stale-scale" if late else "amax-history", text)
