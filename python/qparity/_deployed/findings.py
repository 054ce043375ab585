"""Turns differences into findings, unless a rule of the user's lets them through."""

from __future__ import annotations

import logging

from qparity import _interrupts, _native
from qparity._batch import Batch
from qparity._calls.difference import SIDES
from qparity._deployed import layers, pairs
from qparity._deployed.culprit import Search
from qparity._deployed.difference import Difference
from qparity._deployed.meeting import Meeting
from qparity._deployed.pairs import Pair
from qparity._deployed.places import unpaired_quantizer
from qparity._deployed.rows import Rows
from qparity._deployed.runner import Runner
from qparity._errors import first_line
from qparity._keys import ROOT
from qparity._native import Entry, Phase
from qparity._row import Row
from qparity._trace import site_of

_UNWATCHABLE = (
    "gives other outputs when it runs as in production than when it is watched; if it keeps a "
    "state between calls, hold that in a buffer and update it in place; if it is compiled, check "
    "it uncompiled first, and then the compiled model against that"
)
_UNREACHED = (
    "no batch has reached that limit, and the ops before it do not say whether one can; give it "
    "the same range, add a batch that reaches it, or name it in `accept`"
)


class Findings:
    def __init__(
        self, rules: _native.Rules, trained: Runner, deployed: Runner, keep_going: bool
    ) -> None:
        self.verdict = _native.Verdict()
        self.verdict.sides = SIDES
        self.verdict.list_rules(rules)
        self._rules, self._tolerances = rules, rules.tolerances_alone()
        self._trained, self._deployed, self._keep_going = trained, deployed, keep_going
        self.all: list[_native.Finding] = []
        # Why the check cannot pass, though it may go on to a finding.
        self.doubt = ""

    def judge(
        self, meeting: Meeting, differences: list[Difference], rows: Rows, batch: Batch
    ) -> list[Row]:
        """Gives the rows of the findings that `rows` does not list."""
        more = []
        for each in (each for each in differences if self._wants(each.layer)):
            row = rows.of_difference(each)
            if (finding := self._judged(row)) is None:
                continue
            entry = Entry(row.entry.key, each.layer, row.entry.phase)
            self._describe(finding, each)
            if self._is_accepted(entry, finding):
                continue
            if each.doubtful:
                self.doubt = self.doubt or f"in {each.layer}, {finding.explanation}; {_UNREACHED}"
            else:
                self._look_into_the_runtime(finding, each, batch)
                self._add(entry, finding)
                more += [row] if each.setting else []
        differing = {each.what for each in differences}
        for what in (each for each in rows.tensors if each not in differing):
            entry = rows.entry(what)
            if not (isinstance(what, Pair) and what.passed and self._tolerances.covers(entry)):
                self.verdict.compared += 1
            elif self._wants(entry.layer) and (finding := self._judged(rows.of(what))):
                finding.explanation = "rounding explains it, but your tolerance does not"
                self._add(entry, finding)
        self._add_lone_outputs(meeting)
        self._doubt_loose_bounds(meeting)
        return more

    def _wants(self, layer: str) -> bool:
        """One finding for each layer is enough."""
        return not self.all or (self._keep_going and all(each.layer != layer for each in self.all))

    def _judged(self, row: Row) -> _native.Finding | None:
        return row.judge(self.verdict, self._tolerances, self.verdict.steps, False)

    def _is_accepted(self, entry: Entry, finding: _native.Finding) -> bool:
        finding.layer, finding.tensor, finding.phase = entry.layer, entry.key, entry.phase
        finding.place(self.verdict.steps, False)
        return self.verdict.accept(self._rules, entry, finding)

    def _add(self, entry: Entry, finding: _native.Finding) -> None:
        _interrupts.catch_up()
        if not self._is_accepted(entry, finding) and self._wants(entry.layer):
            self.all.append(finding)
            self.verdict.first, self.verdict.later = self.all[0], self.all[1:]

    def _blame_the_deployed(self, finding: _native.Finding) -> None:
        finding.side = self._deployed.name
        finding.side_reason = f"it was made from the {self._trained.name}"

    def _describe(self, finding: _native.Finding, found: Difference) -> None:
        self._blame_the_deployed(finding)
        op = found.their_op or found.op
        if found.trained_sides:
            op, finding.side = found.op, self._trained.name
            finding.side_reason = "the cause is its own"
        elif found.wrong_kernel:
            finding.side_reason = "its kernel does not give what its own operands do"
        finding.call = site_of(op.name if op else "", found.op.line if found.op else None)
        finding.cause, finding.explanation = "", "no hypothesis explains the numbers"
        if (cause := found.cause) is not None:
            subject, _, rest = cause.text.partition(" ")
            named = {"it": finding.side, "its": f"{finding.side}'s"}.get(subject, subject)
            finding.cause, finding.explanation = cause.id, f"{named} {rest}"

    def _look_into_the_runtime(
        self, finding: _native.Finding, found: Difference, batch: Batch
    ) -> None:
        try:
            culprit = Search(self._trained, self._deployed, batch, found).culprit()
        except Exception as error:
            logging.getLogger("qparity").debug("the passes could not be searched", exc_info=True)
            self.verdict.note(f"the runtime's passes could not be searched ({first_line(error)})")
            return
        self._describe(finding, culprit.difference)
        finding.compiler_pass = culprit.passes
        finding.pass_reason = culprit.fix and f"the difference goes away with {culprit.fix}"

    def _add_detail(self, name: str, detail: str) -> None:
        finding = _native.Finding(detail)
        self._blame_the_deployed(finding)
        self._add(Entry(f"{ROOT}/{name}", ROOT, Phase.FORWARD), finding)

    def add_error(self, error: Exception) -> None:
        self._add_detail("output", f"{self._deployed.name} raises {first_line(error)}")
        self.doubt = f"the {self._deployed.name} raised an error, after which no step can follow"

    def _add_lone_outputs(self, meeting: Meeting) -> None:
        own, theirs = self._trained.name, self._deployed.name
        for name, value in meeting.own.outputs.items():
            if name not in meeting.names:
                self._add_detail(name, f"only {own} has this output")
            elif name not in meeting.outputs:
                other = [*meeting.theirs.outputs[meeting.names[name]].shape]
                self._add_detail(name, f"{own} has shape {[*value.shape]}, and {theirs} {other}")
        for name in meeting.theirs.outputs:
            if name not in meeting.names.values():
                self._add_detail(name, f"only {theirs} has this output")

    def _doubt_loose_bounds(self, meeting: Meeting) -> None:
        follower, name = meeting.follower, self._deployed.name
        for pair in (*follower.pairs, *meeting.outputs.values()):
            if pair.passed and not pairs.is_telling(pair.own, pair.error):
                ops = follower.stretch(pair.own)
                layer = layers.main_op([op for op in ops if op.weight] or ops).layer
                hidden = f"an error of {pairs.telling_error(pair.own):.0%} could hide behind it"
                said = f"the {name} shows no value that is equal to that layer's"
                self._doubt(layer, f"{layer} could not be paired, and {hidden}: {said}")
        if (op := unpaired_quantizer(meeting.theirs, follower.explained)) is not None:
            said = f"gives values that the {self._trained.name} has nowhere"
            self._doubt(
                op.layer or ROOT, f"the {name}'s {op.name} {said}, so it could not be paired"
            )

    def doubt_unread(self, differing: list[str]) -> None:
        for layer in differing:
            said = f"a constant in {layer} differs in a part that no batch has read"
            self._doubt(layer, f"{said}; add a batch that reads all of it, such as the longest")

    def _doubt(self, layer: str, why: str) -> None:
        entry = Entry(f"{layer}/output", layer, Phase.FORWARD)
        if not (self.doubt or self.all or self._is_accepted(entry, _native.Finding(why))):
            self.doubt = why

    def cannot_see(self) -> None:
        self.doubt = self.doubt or f"the {self._deployed.name} {_UNWATCHABLE}"
