"""Each side's verdict on its own: did it compute its calls correctly?"""

from __future__ import annotations

from qparity import _native
from qparity._calls.difference import SIDES
from qparity._calls.findings import Findings
from qparity._calls.review import Review
from qparity._calls.tally import Tally


class Audit:
    def __init__(self, role: int, rules: _native.Rules) -> None:
        self._role, self._name = role, SIDES[role]
        self._findings, self._tally = Findings(rules, keep_going=False), Tally()
        self._examined_steps, self._unseen = 0, ""
        self._blamed = False

    def add(self, step: int, training: bool, examined: bool, review: Review) -> None:
        run = review.runs[self._role]
        self._examined_steps += examined
        self._unseen = self._unseen or run.unseen
        for call in run.calls:
            if call.examined is not None:
                self._tally.add(call, call.examined)
        findings = self._findings
        findings.verdict.steps = step
        findings.begin_step(training)
        # The check stops at its first finding, which need not be this side's.
        self._blamed |= any(each.finding.side in (self._name, "both") for each in review.found)
        if not self._blamed:
            self._blamed = any(map(findings.add, review.wrong_calls_left(self._role, findings)))

    def verdict(self, check: _native.Verdict) -> _native.Verdict:
        verdict, counts = self._findings.verdict, self._tally.by_oracle
        verdict.compared, verdict.steps = counts.total() - counts["none"], self._examined_steps
        verdict.worth = self._tally.worth(self._examined_steps)
        every = [check.first, *check.later, *self._findings.all] if check.first else []
        if own := [each for each in every if each.side in (self._name, "both")]:
            verdict.first = first = min(own, key=lambda each: each.step)
            verdict.steps = 1
            verdict.note(f"it was found by the check that wrote this dump, in step {first.step}")
            return verdict
        verdict.reason = check.reason or (
            self._unseen and f"{self._name} has calls that no oracle saw: {self._unseen}"
        )
        if not verdict.compared:
            verdict.reason = verdict.reason or f"no oracle knew any call of {self._name}'s"
        if self._examined_steps < check.steps:
            verdict.note(
                f"every call was examined in {self._examined_steps} of {check.steps} steps; "
                'capture="all" has them examined in each'
            )
        if check.first is not None:
            verdict.note(
                f"the check found that the sides differ at step {check.first.step}, in "
                f"{check.first.layer}, which an audit of this side does not show"
            )
        return verdict
