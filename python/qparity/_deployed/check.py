"""Takes a trained model and its deployed form through the batches, and keeps the verdict."""

from __future__ import annotations

import dataclasses
import inspect
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from qparity import _folder, _native
from qparity._batch import Batch, split_batch
from qparity._calls.difference import SIDES
from qparity._deployed.causes.weights import WeightPair
from qparity._deployed.coverage import Coverage
from qparity._deployed.findings import Findings
from qparity._deployed.keeper import Keeper
from qparity._deployed.meeting import Meeting, meet
from qparity._deployed.review import Difference, Review
from qparity._deployed.rows import Rows
from qparity._deployed.runner import Refusal, Runner
from qparity._deployed.weights import Weights
from qparity._errors import first_line
from qparity._result import Result

_log = logging.getLogger("qparity")


def _in_order(batch: Batch, forward: Callable[..., Any]) -> Batch:
    """An exporter lists the inputs as `forward` does."""
    names = (
        [*inspect.signature(forward).parameters]
        if batch.kwargs and inspect.ismethod(forward)
        else []
    )
    return dataclasses.replace(
        batch, kwargs={n: batch.kwargs[n] for n in names if n in batch.kwargs} | batch.kwargs
    )


class _Check:
    def __init__(
        self,
        trained: Runner,
        deployed: Runner,
        rules: _native.Rules,
        before_step: Callable[[Any, int], object] | None,
        keeper: Keeper,
        keep_going: bool,
    ) -> None:
        self._trained, self._deployed, self._before_step = trained, deployed, before_step
        self._keeper, self._keep_going = keeper, keep_going
        self._findings = Findings(rules, trained, deployed, keep_going)
        self.verdict = self._findings.verdict
        self._weights = Weights()
        self._always_whole = bool(before_step or keeper.everything or rules.has_tolerances())
        self.coverage = Coverage()

    def run(self, batches: Iterable[Any]) -> None:
        verdict, forward = self.verdict, self._trained.signature()
        for given in batches:
            self._step(_in_order(split_batch(given, forward), forward))
            if verdict.reason or (verdict.first is not None and not self._keep_going):
                break
        if verdict.first is not None:
            verdict.steps_after = verdict.steps - verdict.first.step - 1
        verdict.reason = verdict.reason or self._findings.doubt or self.coverage.reason()
        self.coverage.fill(verdict)

    def _step(self, batch: Batch) -> None:
        verdict = self.verdict
        for runner in (self._trained, self._deployed):
            for note in runner.prepare(self._before_step, verdict.steps):
                verdict.note(note)
        if self._before_step is not None:
            self._weights.forget()
        whole = not verdict.steps or self._always_whole
        try:
            theirs = self._deployed.trace(batch, None, whole)
        except Refusal as refusal:
            raise _native.Error(str(refusal)) from refusal
        except Exception as error:
            # An error that both raise is the batch's.
            self._trained.run(batch)
            self._findings.add_error(error)
            self._keeper.keep(verdict.steps, list, self._findings.all)
            verdict.steps += 1
            self._keep_going = False
            return
        meeting = meet(self._trained, theirs, batch, self._weights, whole)
        if not whole and not meeting.is_clean():
            whole = True
            meeting = meet(
                self._trained, self._deployed.trace(batch, None, True), batch, self._weights, True
            )
        if meeting.own.unfit:
            verdict.reason = f"the {self._trained.name} {meeting.own.unfit}"
            return
        try:
            with np.errstate(all="ignore"):
                self._judge(meeting, batch, whole)
        except Exception as error:
            reason = first_line(error)
            verdict.reason = f"step {verdict.steps} could not be judged ({reason})"
            _log.debug("a step could not be judged", exc_info=True)
            return
        own, real = self._trained.run(batch), self._deployed.run(batch)
        with np.errstate(all="ignore"):
            self.coverage.add_outputs(
                [(own[a], real[b]) for a, b in meeting.names.items() if a in own and b in real]
            )
            if not meeting.stands_for(real):
                self._findings.cannot_see(meeting.theirs)
        verdict.steps += 1

    def _judge(self, meeting: Meeting, batch: Batch, whole: bool) -> None:
        differences: list[Difference] = []
        weights: list[WeightPair] = []
        if whole:
            review = Review(meeting, self._trained.moved_state())
            differences = review.differences()
            # Floats that differ may be a sound merge, and are judged by what they give.
            blamed = {each.what for each in differences}
            weights = [each for each in review.weights if each in blamed or not each.gap.beyond]
            if review.failure:
                self.verdict.note(review.failure)
            self.coverage.one_level_wider |= dict.fromkeys(review.one_level_wider)
        self.coverage.add(meeting, weights)
        rows = Rows(meeting, weights, turned=self._trained.name != SIDES[0])
        before = len(self._findings.all)
        stored = self._findings.judge(meeting, differences, rows, batch)
        self._keeper.keep(
            self.verdict.steps,
            lambda: (
                stored
                + rows.stored(
                    first=not self.verdict.steps,
                    everything=bool(differences) or self._keeper.everything,
                )
            ),
            self._findings.all[before:],
        )


def check_deployed(
    trained: Runner,
    deployed: Runner,
    batches: Iterable[Any],
    reason: str,
    rules: _native.Rules,
    before_step: Callable[[Any, int], object] | None,
    folder: Path | None,
    keep_going: bool,
    everything: bool,
) -> Result:
    """With a `reason` the verdict is inconclusive."""
    runners = sorted((trained, deployed), key=lambda each: SIDES.index(each.name))
    keeper = Keeper(folder, runners, rules, everything)
    try:
        check = _Check(trained, deployed, rules, before_step, keeper, keep_going)
        verdict = check.verdict
        verdict.reason = reason
        check.run(batches)
        lines = check.coverage.lines() if verdict.steps and verdict.first is None else []
        result = Result(verdict, folder, lines, evidence=keeper.evidence)
        keeper.close(verdict, lines)
    finally:
        keeper.abandon()
    if folder is not None:
        _folder.write_verdict(folder, result)
    return result
