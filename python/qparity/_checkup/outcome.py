"""The verdict of one check as it grows, and its files."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from qparity import _folder, _native
from qparity._causes.case import Cause
from qparity._checkup.records import Record
from qparity._frameworks.side import Side
from qparity._journal import Journal, origin_of, stored
from qparity._native import Entry
from qparity._result import Result

# Of a step that agrees, the dumps hold the tensors with at most so many elements.
_SMALL = 4096


class Outcome:
    def __init__(self, rules: _native.Rules, sides: tuple[str, str]) -> None:
        self.rules = rules
        self.verdict = _native.Verdict()
        self.verdict.sides = sides
        self.verdict.list_rules(rules)
        self.findings: list[_native.Finding] = []
        # What the check has covered, in a few words.
        self.summary = ""
        self.gaps: list[str] = []
        self._records: tuple[Side, list[Record]] | None = None
        self._parted: int | None = None

    def accepts(self, finding: _native.Finding, cause: Cause) -> bool:
        finding.cause, finding.explanation = cause.id, cause.explanation
        entry = Entry(finding.tensor, finding.layer, finding.phase)
        return self.verdict.accept(self.rules, entry, finding)

    def add(self, finding: _native.Finding, cause: Cause) -> None:
        if not self.accepts(finding, cause):
            self.findings.append(finding)

    def doubt(self, reason: str) -> None:
        self.verdict.reason = self.verdict.reason or reason

    def keep(self, side: Side, records: list[Record], parted: int | None = None) -> None:
        """The two runs for the dumps, and the step in which they part."""
        self._records, self._parted = (side, records), parted

    def result(self, folder: Path | None) -> Result:
        verdict, lines = self.verdict, []
        if self.findings:
            verdict.first, verdict.later = self.findings[0], self.findings[1:]
            verdict.steps = self.findings[0].step + 1
        elif not verdict.reason:
            lines = [("covered", self.summary)] if self.summary else []
            lines += [("gaps", "not tested: " + ", ".join(self.gaps))] if self.gaps else []
        result = Result(verdict, folder if self._records else None, lines)
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            self._write_dumps(folder, lines)
            _folder.write_verdict(folder, result)
        return result

    def _write_dumps(self, folder: Path, lines: list[tuple[str, str]]) -> None:
        if self._records is None:
            _folder.remove_dumps(folder)
            return
        side, records = self._records
        origins = dict.fromkeys(("reference", "candidate"), origin_of(side))
        journal = Journal(folder, origins, self.rules, everything=False)
        try:
            for steps in zip(*(each.steps for each in records), strict=False):
                most = _SMALL if steps[0].number != self._parted else np.inf
                tensors = [
                    [
                        stored(key, value.content)
                        for key, value in step.values.items()
                        if isinstance(value.content, np.ndarray) and value.content.size <= most
                    ]
                    for step in steps
                ]
                journal.append(steps[0].number, steps[0].training, tensors)
            audit = _native.Verdict()
            audit.reason = "a checkup's free runs hold no call to its oracle"
            audit.conclude()
            journal.close(self.verdict, [audit, audit], lines)
        finally:
            journal.abandon()
