"""What the low-bit formats add to the review of one step."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from qparity import _native
from qparity._arrays import Array
from qparity._calls import arrays
from qparity._calls.difference import SIDES, Blame, Difference
from qparity._calls.findings import Findings
from qparity._formats.finder import Finder
from qparity._formats.integers import integer_shares
from qparity._formats.site import is_open
from qparity._formats.subject import Subject
from qparity._formats.survey import Fault, Reading, Survey, apart
from qparity._keys import is_within, numbered
from qparity._names import Names
from qparity._native import Entry, Phase
from qparity._pairing import FOLLOWER, LEADER
from qparity._quantizers.audit import SideRun
from qparity._row import Row
from qparity._trace import Call, Run

_ROLES = FOLLOWER, LEADER
_OTHER_NOISE = "both round stochastically to one grid, but make other use of the random numbers"


class Step(Protocol):
    @property
    def side_runs(self) -> list[SideRun]: ...


@dataclasses.dataclass
class Twins:
    """A quantizer on each side, with the same input. One side may lack it."""

    subjects: list[Subject | None]
    readings: list[Reading | None]

    @property
    def role(self) -> int:
        """That of a side whose format is known."""
        return FOLLOWER if self.readings[FOLLOWER] else LEADER

    @property
    def known(self) -> tuple[Subject, Reading]:
        subject, reading = self.subjects[self.role], self.readings[self.role]
        assert subject is not None and reading is not None
        return subject, reading

    @property
    def common(self) -> Reading:
        """The known format, with inputs no larger than both were seen to take."""
        reading = self.known[1]
        large = all(each and each.gain == reading.gain for each in self.readings)
        return reading if large or not reading.gain else dataclasses.replace(reading, gain=1.0)

    def both(self) -> list[Subject]:
        return [each for each in self.subjects if each is not None] if all(self.subjects) else []

    def are_stochastic(self) -> bool:
        return all(each and each.format["rounding"] == "stochastic" for each in self.readings)

    def blame(self) -> Blame:
        return Blame([each.site.choice() if each else None for each in self.subjects])


def _are_twins(own: Subject, theirs: Subject) -> bool:
    a, b = own.site.x.ravel(), theirs.site.x.ravel()
    related = is_within(own.layer, theirs.layer) or is_within(theirs.layer, own.layer)
    if not related or a.size != b.size:
        return False
    return bool(
        np.abs(a - b).max() <= 4 * max(own.site.epsilon, theirs.site.epsilon) * np.abs(a).max()
    )


def _output_of(subject: Subject) -> Entry:
    return Entry(f"{subject.layer}/output", subject.layer, Phase.FORWARD)


class StepFormats:
    def __init__(
        self, survey: Survey, runs: list[Run], names: Names, step: Step, rows: list[Row]
    ) -> None:
        """`rows` gets what the probes that make a finding were fed, and their answers."""
        self._survey, self._runs, self._names, self._step = survey, runs, names, step
        self._rows = rows
        self._explained: set[tuple[str, str]] = set()
        self._keys: collections.Counter[str] = collections.Counter()

    def twins(self, wanted: Callable[[str], bool] = lambda layer: True) -> Iterator[Twins]:
        """In the layers that are wanted, where a side follows a low-bit format."""
        return (each for each in self._coarse(wanted) if any(each.readings))

    def _coarse(self, wanted: Callable[[str], bool] = lambda layer: True) -> Iterator[Twins]:
        own, theirs = (self._subjects(role, wanted) for role in _ROLES)
        waiting: list[Subject] = []
        for subject in own:
            twin = next((each for each in waiting if _are_twins(subject, each)), None)
            # The sides' orders seldom differ by more than a layer's few quantizers.
            while twin is None and len(waiting) < 16 and (other := next(theirs, None)):
                waiting.append(other)
                twin = other if _are_twins(subject, other) else None
            if twin is not None:
                waiting.remove(twin)
            elif len(waiting) == 16:
                yield self._read([None, waiting.pop(0)])
            yield self._read([subject, twin])
        for subject in (*waiting, *theirs):
            yield self._read([None, subject])

    def _subjects(self, role: int, wanted: Callable[[str], bool]) -> Iterator[Subject]:
        run = self._runs[role]
        if not is_open(run):
            return
        for site in Finder(run).sites(lambda path: wanted(self._names.layer(role, path))):
            side_runs, layer = self._step.side_runs, self._names.layer(role, site.layer)
            yield Subject(site, side_runs[role], side_runs[FOLLOWER], layer)

    def _read(self, subjects: list[Subject | None]) -> Twins:
        return Twins(subjects, [self._survey.reading(each) if each else None for each in subjects])

    def insides(self, twins: Twins) -> list[dict[str, Array]]:
        """For each side whose format is known, by name: what lies between input and output."""
        found: list[dict[str, Array]] = [{}, {}]
        for role, subject, reading in zip(_ROLES, twins.subjects, twins.readings, strict=True):
            if subject is not None and reading is not None:
                x, y = (each.reshape(reading.shape) for each in (subject.site.x, subject.site.y))
                amax = self._survey.tally(subject, reading).amax
                scale, scaled, code, due = _native.inside_format(reading.format, x, amax)
                # At a near-tie, or by chance, it may have taken the neighbouring code.
                other = apart(y, due, subject.site.epsilon).reshape(y.shape)
                code = np.where(other, code + (y - due) / scale, code)
                found[role] = {
                    "block_scale": scale,
                    "scaled": scaled,
                    "code": code,
                    "dequantized": y,
                }
        return found

    def explain(self, found: Difference) -> None:
        """Names the convention that makes a difference, if there is one."""
        finding, layer = found.finding, found.entry.layer
        layers = {layer} | {
            self._names.layer(FOLLOWER, each.place.layer)
            for each in found.inputs
            if isinstance(each, Call)
        }
        for twins in self.twins(lambda at: at in layers or is_within(layer, at)):
            if not (subjects := twins.both()):
                continue
            own, theirs = (each.site for each in subjects)
            in_state = found.entry.phase in (Phase.START, Phase.OBSERVE)
            leads = is_within(layer, subjects[0].layer) or not found.inputs.isdisjoint(own.calls)
            differs = apart(own.y, theirs.y, max(own.epsilon, theirs.epsilon)).any()
            if not leads or not (differs or in_state or found.replayed):
                continue
            fault = self._survey.contrast(subjects, twins.common)
            if fault is None and differs and (own_fault := self._own_fault(twins)):
                fault = own_fault if len(own_fault.wrong) == 1 else None
            elif fault is None and differs and twins.are_stochastic():
                fault = Fault("", _OTHER_NOISE)
            if fault is None or (in_state and not differs and fault.shown is not None):
                continue
            # The ordinary hypotheses know the integer grids of a tensor or a channel as well.
            format = twins.known[1].format
            if finding.cause and (
                not fault.cause or "int4" in format["element"] and format["per"] != "block"
            ):
                continue
            self._explained.add((subjects[0].layer, own.name))
            if not finding.cause and not any(
                each and each.place.line for each in found.blame.calls
            ):
                found.blame = twins.blame()
            if not fault.cause and found.blame.explanation:
                return
            self._describe(finding, fault, own.name)
            return

    def _describe(self, finding: _native.Finding, fault: Fault, name: str) -> None:
        finding.cause = fault.cause
        finding.explanation = f"in quantizing its {name}, " * bool(name) + fault.explanation
        if fault.wrong:
            finding.side = SIDES[fault.wrong[0]] if len(fault.wrong) == 1 else "both"
            finding.side_reason = "no format allows that"

    def differences(self, findings: Findings, probed: set[str]) -> Iterator[Difference]:
        """Those that real data has not shown as such. Counts the values too."""
        counts: collections.Counter[str] = collections.Counter()
        known: set[Call] = set()
        for twins in self._coarse():
            if not any(twins.readings):
                if (subjects := twins.both()) and not self._is_excused(subjects[0], findings):
                    if (fault := self._survey.at_extremes(subjects)) is not None:
                        yield self._difference(twins, fault)
                continue
            known.update(call for each in twins.subjects if each for call in each.site.calls)
            subject, reading = twins.known
            name, layer = subject.site.name, subject.layer
            counts[label := f"{layer}/{name}" if name else layer] += 1
            # A module that is called again is still one quantizer.
            label = numbered(label, counts[label]) if name else label
            tally, text = self._survey.tally(subject, reading), _native.format_text(reading.format)
            findings.verdict.count(label, text, tally.elements, tally.overflowed, tally.flushed)
            probed.update([label] if subject.can_be_asked else [])
            if (fault := self._own_fault(twins)) is None and (subjects := twins.both()):
                if (layer, name) not in self._explained:
                    fault = self._beyond_rules(subjects, twins.common, findings)
            if fault is not None:
                yield self._difference(twins, fault)
        for role in [each for each in _ROLES if is_open(self._runs[each])][:1]:
            for path, *figures in integer_shares(self._runs[role], known):
                findings.verdict.count(self._names.layer(role, path), "", *figures)

    def _is_excused(self, subject: Subject, findings: Findings) -> bool:
        """A rule for the layer's output holds for its answers to probes too."""
        output = _output_of(subject)
        return findings.tolerance(output) is None and findings.rules.covers(output)

    def _beyond_rules(
        self, subjects: list[Subject], reading: Reading, findings: Findings
    ) -> Fault | None:
        if self._is_excused(subjects[0], findings):
            return None
        tolerance = findings.tolerance(_output_of(subjects[0]))
        fault = self._survey.contrast(subjects, reading)
        if fault is None or fault.shown is None or tolerance is None:
            return fault
        _, own, theirs = fault.shown
        # The built inputs may be far larger than those that an absolute tolerance is meant for.
        gain = np.abs(fault.shown[0]).max() / (np.abs(subjects[0].site.x).max() or 1)
        return None if np.allclose(own, theirs, tolerance[0], tolerance[1] * gain, True) else fault

    def _own_fault(self, twins: Twins) -> Fault | None:
        faults = {
            role: fault
            for role, (subject, reading) in enumerate(
                zip(twins.subjects, twins.readings, strict=True)
            )
            if subject
            and reading
            and (fault := next(self._survey.faults_of(subject, reading), None))
        }
        if not faults:
            return None
        cause, words = next(iter(faults.values()))
        wrong = [role for role, each in faults.items() if each[0] == cause]
        return Fault(cause, f"{SIDES[wrong[0]] if len(wrong) == 1 else 'each side'} {words}", wrong)

    def _difference(self, twins: Twins, fault: Fault) -> Difference:
        subject = twins.known[0] if any(twins.readings) else twins.both()[FOLLOWER]
        self._keys[layer := subject.layer] += 1

        def entry(name: str) -> Entry:
            return Entry(
                numbered(f"{layer}/format.{name}", self._keys[layer]), layer, Phase.FORWARD
            )

        finding = None
        if fault.shown is not None:
            x, own, theirs = fault.shown
            bound: Array = np.where(apart(own, theirs, subject.site.epsilon), 0, np.inf)
            self._rows += [Row(entry("input"), (x, x)), Row(entry("output"), (own, theirs))]
            if finding := arrays.mismatch(own, theirs, bound.reshape(own.shape)):
                finding.probe = x is not subject.site.x
        if finding is None:
            finding = _native.Finding(f"the format is {_native.format_text(twins.known[1].format)}")
        finding.side_reason = "each side computes its own calls correctly, but they differ"
        self._describe(finding, fault, subject.site.name)
        return Difference(entry("output"), finding, twins.blame())
