"""Takes a trained model and its deployed form through the batches, and keeps the verdict."""

from __future__ import annotations

import dataclasses
import inspect
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from qparity import _interrupts, _native, _progress
from qparity._batch import Batch, split_batch
from qparity._calls.difference import SIDES
from qparity._deployed.causes.weights import WeightPair
from qparity._deployed.coverage import Coverage
from qparity._deployed.difference import Difference
from qparity._deployed.findings import Findings
from qparity._deployed.keeper import Keeper
from qparity._deployed.meeting import Meeting, meet
from qparity._deployed.review import Review
from qparity._deployed.rows import Rows
from qparity._deployed.runner import Refusal, Runner
from qparity._deployed.slices import compare_rests
from qparity._deployed.weights import Weights
from qparity._errors import first_line
from qparity._journal import conclude
from qparity._result import Result


@dataclasses.dataclass
class Options:
    """As `check` has them."""

    rules: _native.Rules
    before_step: Callable[[Any, int], object] | None
    folder: Path | None
    keep_going: bool
    everything: bool


def check_deployed(
    trained: Runner, deployed: Runner, batches: Iterable[Any], options: Options, reason: str
) -> Result:
    """With a `reason` no batch is run, and the verdict is inconclusive."""
    runners = sorted((trained, deployed), key=lambda each: SIDES.index(each.name))
    keeper = Keeper(options.folder, runners, options.rules, options.everything)
    check = _Check(trained, deployed, options, keeper)
    verdict = check.verdict
    verdict.reason = reason

    def run() -> list[tuple[str, str]]:
        check.run(() if reason else batches)
        return check.coverage.lines() if verdict.steps and verdict.first is None else []

    return conclude(keeper, verdict, run)


def _in_order(batch: Batch, forward: Callable[..., Any]) -> Batch:
    """An exporter lists the inputs as `forward` does."""
    if not batch.kwargs or not inspect.ismethod(forward):
        return batch
    names = (each for each in inspect.signature(forward).parameters if each in batch.kwargs)
    return dataclasses.replace(batch, kwargs=dict.fromkeys(names) | batch.kwargs)


class _Check:
    def __init__(self, trained: Runner, deployed: Runner, options: Options, keeper: Keeper) -> None:
        self._trained, self._deployed = trained, deployed
        self._options, self._keeper = options, keeper
        self._findings = Findings(options.rules, trained, deployed, options.keep_going)
        self.verdict = self._findings.verdict
        self._weights = Weights()
        self._lone_products = 0
        self.coverage = Coverage()

    def run(self, batches: Iterable[Any]) -> None:
        verdict, forward = self.verdict, self._trained.signature()
        for given in _progress.counted(batches):
            goes_on = self._step(_in_order(split_batch(given, forward), forward))
            if not goes_on or (verdict.first is not None and not self._options.keep_going):
                break
        if verdict.first is not None:
            verdict.steps_after = verdict.steps - verdict.first.step - 1
        verdict.reason = verdict.reason or self._findings.doubt or self.coverage.reason()
        self.coverage.fill(verdict)

    def _step(self, batch: Batch) -> bool:
        """False if no other can follow."""
        verdict, options, trained = self.verdict, self._options, self._trained
        for runner in (trained, self._deployed):
            for note in runner.prepare(options.before_step, verdict.steps):
                verdict.note(note)
        if options.before_step is not None:
            self._weights.forget()
        whole = not verdict.steps or options.before_step is not None
        whole |= options.everything or options.rules.has_tolerances()
        _progress.stage(f"running the {self._deployed.name}")
        try:
            theirs = self._deployed.trace(batch, None, whole)
        except Refusal as refusal:
            raise _native.Error(str(refusal)) from refusal
        except Exception as error:
            # An error that both raise is the batch's.
            trained.run(batch)
            self._findings.add_error(error)
            self._keeper.keep(verdict.steps, list, self._findings.all)
            verdict.steps += 1
            return False
        _progress.stage(f"running the {trained.name}")
        meeting = meet(trained, theirs, batch, self._weights, whole)
        if not whole and not meeting.is_clean(self._lone_products):
            whole, theirs = True, self._deployed.trace(batch, None, True)
            meeting = meet(trained, theirs, batch, self._weights, True)
        for runner, trace in ((trained, meeting.own), (self._deployed, theirs)):
            if trace.unfit:
                verdict.reason = f"the {runner.name} {trace.unfit}"
                return False
        _interrupts.catch_up()
        _progress.stage("judging")
        try:
            with np.errstate(all="ignore"):
                self._judge(meeting, batch, whole)
        except Exception as error:
            verdict.reason = f"step {verdict.steps} could not be judged ({first_line(error)})"
            logging.getLogger("qparity").debug("a step could not be judged", exc_info=True)
            return False
        self._run_alone(meeting, batch)
        verdict.steps += 1
        return True

    def _run_alone(self, meeting: Meeting, batch: Batch) -> None:
        """Watching may change a model, so the deployed one must give the same outputs unwatched."""
        _progress.stage("running each side alone")
        own, real = self._trained.run(batch), self._deployed.run(batch)
        names = [(a, b) for a, b in meeting.names.items() if a in own and b in real]
        with np.errstate(all="ignore"):
            self.coverage.add_outputs([(own[a], real[b]) for a, b in names])
            if not meeting.stands_for(real):
                self._findings.cannot_see()

    def _judge(self, meeting: Meeting, batch: Batch, whole: bool) -> None:
        differences: list[Difference] = []
        weights: list[WeightPair] = []
        if whole:
            self._lone_products = meeting.places.lone_products()
            self.coverage.note_unread(self._trained.unread())
            review = Review(meeting, self._trained.moved_state())
            differences = review.differences()
            # Floats that differ may be a sound merge, and are judged by what they give.
            blamed = {each.what for each in differences}
            weights = [each for each in review.weights if each in blamed or not each.gap.beyond]
            self.coverage.note_rewritten([each for each in review.weights if each not in weights])
            if review.failure:
                self.verdict.note(review.failure)
            self.coverage.one_level_wider |= dict.fromkeys(review.unreached.one_level_wider)
            rests = compare_rests(meeting.own, meeting.theirs)
            self.coverage.read_in_part |= dict.fromkeys(rests.unpaired)
            self._findings.doubt_unread(rests.differing)
        self.coverage.add(meeting, weights)
        rows = Rows(meeting, weights, turned=self._trained.name != SIDES[0])
        step, known = self.verdict.steps, len(self._findings.all)
        settings = self._findings.judge(meeting, differences, rows, batch)
        found = self._findings.all[known:]
        everything = bool(found) or self._options.everything
        self._keeper.keep(
            step, lambda: settings + rows.stored(not step, everything, bool(found)), found
        )
