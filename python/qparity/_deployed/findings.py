"""Turns differences into findings, unless a rule of the user's lets them through."""

from __future__ import annotations

import logging
from collections.abc import Callable

from qparity import _native
from qparity._batch import Batch
from qparity._calls.difference import SIDES
from qparity._deployed import layers, pairs
from qparity._deployed.culprit import passes_to_blame
from qparity._deployed.graph import Trace
from qparity._deployed.meeting import Meeting, meet
from qparity._deployed.pairs import Pair
from qparity._deployed.review import Difference, Review
from qparity._deployed.rows import Rows
from qparity._deployed.runner import Runner
from qparity._deployed.weights import Weights
from qparity._errors import first_line
from qparity._keys import ROOT
from qparity._native import Entry, Phase
from qparity._row import Row
from qparity._trace import site_of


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
        differing = {id(each.what) for each in differences}
        for what in rows.tensors:
            entry = rows.entry(what)
            tightened = isinstance(what, Pair) and what.passed and self._tolerances.covers(entry)
            if tightened and (finding := self._judged(rows.of(what))) is not None:
                finding.explanation = (
                    "it is within what rounding explains, but not within your tolerance"
                )
                self._add(entry, finding)
            self.verdict.compared += not tightened and id(what) not in differing
        for each in differences:
            row = rows.of_difference(each)
            if self._wants(each) and (finding := self._judged(row)) is not None:
                self._describe(finding, each)
                entry = Entry(row.entry.key, each.layer, row.entry.phase)
                if self._add(
                    entry,
                    finding,
                    lambda f=finding, d=each: self._look_into_the_runtime(f, d, batch),
                ):
                    more += [row] if each.setting else []
        self._add_lone_outputs(meeting)
        self._doubt_loose_bounds(meeting)
        return more

    def _wants(self, found: Difference) -> bool:
        return not self.all or (
            self._keep_going and all(each.layer != found.layer for each in self.all)
        )

    def _judged(self, row: Row) -> _native.Finding | None:
        return row.judge(self.verdict, self._tolerances, self.verdict.steps, False)

    def _add(
        self, entry: Entry, finding: _native.Finding, go_deeper: Callable[[], None] | None = None
    ) -> bool:
        finding.layer, finding.tensor, finding.phase = entry.layer, entry.key, entry.phase
        finding.place(self.verdict.steps, False)
        if self.verdict.accept(self._rules, entry, finding):
            return False
        if self.all and (
            not self._keep_going or any(each.tensor == entry.key for each in self.all)
        ):
            return False
        if go_deeper is not None:
            go_deeper()
            if self.verdict.accept(self._rules, entry, finding):
                return False
        self.all.append(finding)
        self.verdict.first, self.verdict.later = self.all[0], self.all[1:]
        return True

    def _describe(self, finding: _native.Finding, found: Difference) -> None:
        wrong = self._trained if found.trained_sides else self._deployed
        op = found.op if found.trained_sides else found.their_op or found.op
        finding.call = site_of(op.name if op else "", found.op.line if found.op else None)
        finding.side, finding.side_reason = wrong.name, f"it was made from the {self._trained.name}"
        if found.wrong_kernel:
            finding.side_reason = "its kernel does not give what its own operands do"
        elif found.trained_sides:
            finding.side_reason = "the cause is its own"
        finding.cause, finding.explanation = "", "no hypothesis explains the numbers"
        if (cause := found.cause) is not None:
            subject, _, rest = cause.text.partition(" ")
            named = {"it": wrong.name, "its": f"{wrong.name}'s"}.get(subject, subject)
            finding.cause, finding.explanation = cause.id, f"{named} {rest}"

    def _look_into_the_runtime(
        self, finding: _native.Finding, found: Difference, batch: Batch
    ) -> None:
        def same_place(runner: Runner) -> Difference | None:
            meeting = meet(self._trained, runner.trace(batch, None, True), batch, Weights(), True)
            differences = Review(meeting, self._trained.moved_state()).differences()
            return next((each for each in differences if each.layer in near), None)

        near = {found.layer, *found.near}
        try:
            if (passes := self._deployed.passes(self._trained, batch)) is None:
                return
            if (plain := same_place(passes.unoptimized())) is not None:
                # The model as it was written shows more than its fused form.
                if (
                    plain.layer == found.layer
                    and plain.cause
                    and (not found.cause or plain.cause.id == found.cause.id)
                ):
                    self._describe(finding, plain)
                if not found.wrong_kernel:
                    return
            names = passes_to_blame(passes, lambda each: _is_like(same_place(each), found))
            finding.compiler_pass = ", ".join(names) or "graph optimization"
            finding.pass_reason = f"the difference goes away with {passes.setting(names)}"
            setting, exact = (
                self._deployed.without_saturation()
                if finding.cause == "int8-saturation"
                else ("", None)
            )
            if exact is not None and not _is_like(same_place(exact), found):
                finding.pass_reason += f", or with {setting}"
        except Exception as error:
            logging.getLogger("qparity").debug("the passes could not be searched", exc_info=True)
            reason = first_line(error)
            self.verdict.note(f"the runtime's passes could not be searched ({reason})")

    def _add_detail(self, name: str, detail: str) -> None:
        finding = _native.Finding(detail)
        finding.side = self._deployed.name
        finding.side_reason = f"it was made from the {self._trained.name}"
        self._add(Entry(f"{ROOT}/{name}", ROOT, Phase.FORWARD), finding)

    def add_error(self, error: Exception) -> None:
        said = first_line(error)
        self._add_detail("output", f"{self._deployed.name} raises {said}")
        self.doubt = f"the {self._deployed.name} raised an error, after which no step can follow"

    def _add_lone_outputs(self, meeting: Meeting) -> None:
        own, theirs = self._trained.name, self._deployed.name
        for name, value in meeting.own.outputs.items():
            if name not in meeting.names:
                self._add_detail(name, f"only {own} has this output")
            elif name not in meeting.outputs:
                other = meeting.theirs.outputs[meeting.names[name]]
                self._add_detail(
                    name, f"{own} has shape {[*value.shape]}, and {theirs} {[*other.shape]}"
                )
        for name in meeting.theirs.outputs:
            if name not in meeting.names.values():
                self._add_detail(name, f"only {theirs} has this output")

    def _doubt_loose_bounds(self, meeting: Meeting) -> None:
        for pair in (*meeting.follower.pairs, *meeting.outputs.values()):
            if pair.passed and not pairs.is_telling(pair.own, pair.error) and not self.doubt:
                ops = meeting.follower.stretch(pair.own)
                layer = layers.main_op([op for op in ops if op.weight] or ops).layer
                finding = _native.Finding("it could not be paired")
                finding.place(self.verdict.steps, False)
                finding.layer, finding.tensor = layer, f"{layer}/output"
                if not self.verdict.accept(
                    self._rules, Entry(finding.tensor, layer, Phase.FORWARD), finding
                ):
                    why = meeting.theirs.unfit or "shows no value that is equal to that layer's"
                    self.doubt = (
                        f"{layer} could not be paired, and an error of {pairs.TELLING_ERROR:.0%} could hide "
                        f"behind it: the {self._deployed.name} {why}"
                    )

    def cannot_see(self, trace: Trace) -> None:
        why = trace.unfit or (
            "gives other outputs when it runs as in production than when it is watched; if it is "
            "compiled, check it uncompiled first, and then the compiled model against that"
        )
        self.doubt = self.doubt or f"the {self._deployed.name} {why}"


def _is_like(found: Difference | None, first: Difference) -> bool:
    """A wrong kernel is gone once its layer has none, whatever else differs there."""
    return found is not None and (found.wrong_kernel or not first.wrong_kernel)
