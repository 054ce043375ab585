"""All that is asked of one step once both sides have run it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np

from qparity import _native
from qparity._aten import choices, tensors
from qparity._aten.widen import in_float64
from qparity._calls import rows
from qparity._calls.blame import Blame
from qparity._calls.findings import Findings
from qparity._calls.judge import Difference, Memory, StepJudge
from qparity._calls.names import Names
from qparity._calls.pairs import Pair, pairs_of
from qparity._calls.stepper import Stepper
from qparity._calls.trace import Call, Run
from qparity._causes import explain
from qparity._causes.case import Case
from qparity._keys import LOSS_KEY, ROOT, is_within, layer_of
from qparity._lockstep.audit import SideRun, audit
from qparity._lockstep.coverage import Seen
from qparity._lockstep.doubts import lone_state
from qparity._lockstep.noise import ABSENT, Row
from qparity._lockstep.pairing import FOLLOWER, LEADER
from qparity._lockstep.probes import Prober
from qparity._native import Entry, Phase

_ROLES = FOLLOWER, LEADER


class Review:
    def __init__(
        self,
        steppers: list[Stepper],
        runs: list[Run],
        names: Names,
        memory: Memory,
        training: bool,
        examined: bool,
        lockstep: bool,
        vanishes: Callable[[str, Callable[[], object]], bool],
    ) -> None:
        """`vanishes` says whether the difference at a key goes away after a change to the models."""
        self._steppers, self._runs, self._names, self._memory = steppers, runs, names, memory
        self._sides = [each.side for each in steppers]
        self._training, self._examined, self._lockstep = training, examined, lockstep
        self._vanishes = vanishes
        self._probe_rows: list[Row] = []
        # Where the work has got to.
        self.layer = ROOT

    @functools.cached_property
    def _judge(self) -> StepJudge:
        runs, names = self._runs, self._names
        # What is learnt only now may have had the reference adopt the wrong values in this step.
        revised = False
        while self._lockstep and names.pairing.revise(
            [rows.trace_of(role, runs[role], names, set())[0] for role in _ROLES]
        ):
            revised = True
        trained = {
            names.pairing.state.get(key, key) if role == LEADER else key
            for role, side in enumerate(self._sides)
            for key, tensor in side.tensors().items()
            if tensor.requires_grad
        }
        statistics = {
            key
            for key, tensor in self._sides[FOLLOWER].tensors().items()
            if key not in trained
            and not isinstance(tensor, _parameter())
            or key not in trained
            and tensor.ndim <= 1
        }
        self._pairs = pairs_of(runs, names, statistics)
        lockstep = self._lockstep and not revised
        return StepJudge(runs, self._pairs, names, self._memory, self._examined, lockstep)

    @functools.cached_property
    def _side_runs(self) -> list[SideRun]:
        side_runs = rows.side_runs(self._sides, self._runs, self._names, self._pairs)
        # The user's own step may change a quantizer's state between its calls.
        for side_run in side_runs if self._steppers[FOLLOWER].step else ():
            side_run.trace.unframed.update(side_run.trace.calls)
        return side_runs

    def _differences(self, findings: Findings) -> Iterator[Difference]:
        """The user's modules may run between two of them, and so not in our float64."""
        with in_float64():
            found = self._judge.differences(findings.tolerance, findings.cannot_compare)
        while True:
            with in_float64():
                difference = next(found, None)
            if difference is None:
                return
            yield difference

    def differs_at(self, key: str) -> bool:
        found = self._differences(Findings(_native.Rules(), True))
        return any(each.pair is not None and each.pair.key == key for each in found)

    def settle(self, findings: Findings, seen: Seen) -> None:
        try:
            for found in self._all_differences(findings, seen):
                self.layer = found.entry.layer
                if not findings.follows(found):
                    if found.pair is not None:
                        self._explain(found, found.pair, findings.verdict.steps)
                    findings.add(found)
                if findings.settled:
                    return
        finally:
            findings.verdict.compared += self._judge.compared
            findings.verdict.near_ties += self._judge.near_ties
        if self._runs[LEADER].error is None:
            self._take_stock(findings, seen)

    def _all_differences(self, findings: Findings, seen: Seen) -> Iterator[Difference]:
        yield from self._differences(findings)
        if self._runs[LEADER].error is not None:
            findings.verdict.compared += 1
            yield self._raised()
            return
        if not self._lockstep:
            return
        for finding in audit(self._side_runs, seen.audited, findings.cannot_test, self._examined):
            findings.verdict.compared += 1
            entry = Entry(finding.tensor, finding.layer, Phase.FORWARD)
            yield Difference(entry, finding, None, self._last_calls(finding.layer, lambda _: True))
        yield from self._probed(seen.prober, findings.cannot_test)

    def _raised(self) -> Difference:
        run = self._runs[LEADER]
        assert run.error_place is not None
        layer = self._names.layer(LEADER, run.error_place.layer)
        message = str(run.error).strip().partition("\n")[0]
        finding = _native.Finding(f"candidate raised {type(run.error).__name__}: {message}")
        finding.layer, finding.tensor = layer, f"{layer}/error"
        finding.phase = run.error_place.phase
        finding.side, finding.side_reason = "candidate", "the reference took the same step"
        finding.explanation = finding.detail
        call = Call(None, run.error_op, (), {}, run.error_place, len(run.calls), [])
        return Difference(
            Entry(finding.tensor, layer, finding.phase), finding, None, Blame([None, call])
        )

    def _last_calls(self, layer: str, wanted: Callable[[str], bool]) -> Blame:
        def last(role: int) -> Call | None:
            calls = [
                call
                for call in self._runs[role].calls
                if call.place.phase == Phase.FORWARD
                if is_within(self._names.layer(role, call.place.layer), layer)
            ]
            return next((call for call in calls[::-1] if wanted(call.name)), None)

        return Blame([last(role) for role in _ROLES])

    def _probed(
        self, prober: Prober, doubt: Callable[[str, str], None], only: str | None = None
    ) -> Iterator[Difference]:
        random = [side.random_state() for side in self._sides]
        probes = list(prober.probes(self._side_runs, doubt, only))
        for side, state in zip(self._sides, random, strict=True):
            side.set_random_state(state)
        for probe in probes:
            self._probe_rows += probe.rows
            row = probe.rows[-1]
            if (finding := row.judge(_native.Verdict(), self._tolerances)) is not None:
                finding.probe = True
                finding.cause, finding.explanation = probe.cause, probe.explanation
                yield Difference(
                    row.entry, finding, None, self._last_calls(row.entry.layer, choices.is_rounding)
                )

    _tolerances = _native.Rules()

    def _explain(self, found: Difference, pair: Pair, step: int) -> None:
        finding, blame = found.finding, found.blame
        row = rows.row_of(pair)
        if not pair.point.at_border and None in pair.refs:
            present = next(each for each in row.values if each is not ABSENT)
            zeros = np.zeros_like(present)
            row = Row(
                row.entry, (zeros, present) if pair.refs[FOLLOWER] is None else (present, zeros)
            )
        key = pair.key.partition("@")[0]
        case = Case(key, row, self._side_runs, step, self._training)
        case.constants = blame.constants
        case.vanishes = functools.partial(self._vanishes, pair.key)
        side, reason = finding.side, finding.side_reason
        explain(case, finding)
        if side:
            finding.side, finding.side_reason = side, reason
        if not finding.cause and (blame.cause or blame.explanation):
            finding.cause, finding.explanation = blame.cause, blame.explanation
        if not pair.point.at_border and None in pair.refs and not finding.cause:
            name = self._sides[pair.refs.index(None)].name
            finding.explanation = (
                f"{name} has no gradient where the other has zeros, and weight decay and momentum "
                "move only a parameter that has one"
            )
        if not finding.cause and pair.fits and pair.entry.phase == Phase.FORWARD and self._lockstep:
            self._explain_by_ties(found, pair)

    def _explain_by_ties(self, found: Difference, pair: Pair) -> None:
        """Real data may hold an exact tie, such as a symmetric range's end."""
        if 8 * found.finding.differing > pair.value(FOLLOWER).numel():
            return
        for probe in self._probed(Prober(), lambda *_: None, pair.entry.layer):
            if probe.finding.cause == "tie-rounding":
                found.finding.cause = probe.finding.cause
                found.finding.explanation = probe.finding.explanation

    def _take_stock(self, findings: Findings, seen: Seen) -> None:
        """Of what the step has tested, and what it could not."""
        verdict, pairing = findings.verdict, self._names.pairing
        judged = [pair for pair in self._pairs if pair.fits and not pair.point.given]
        outputs = self._side_runs[FOLLOWER].trace.outputs
        passes = [pair for pair in judged if pair.entry.phase in (Phase.FORWARD, Phase.BACKWARD)]
        if not any(
            pair.point.required or pair.entry.phase == Phase.BACKWARD for pair in self._pairs
        ):
            if not self._has_trained():
                verdict.reason = (
                    "the models return nothing to compare; return tensors, or give a loss"
                )
        seen.blanks.see(verdict.steps, [rows.glimpse(pair) for pair in passes], outputs)
        seen.modules |= {layer_of(pair.key) for pair in passes} & set(self._runs[FOLLOWER].counts)
        uncalled = {
            path
            for path, module in self._side_runs[FOLLOWER].modules.items()
            if path not in self._runs[FOLLOWER].counts and not [*module.children()]
        }
        seen.never_called = uncalled if seen.never_called is None else seen.never_called & uncalled
        seen.gradients_compared = (
            seen.gradients_compared
            or any(
                pair.entry.phase == Phase.BACKWARD
                and bool(tensors.numbers(pair.value(FOLLOWER)).any())
                for pair in passes
            )
            or (not self._lockstep and self._has_trained())
        )
        for role, stepper in enumerate(self._steppers):
            run, keys = self._runs[role], pairing.unpaired[role]
            changed = _changed(run, set(keys))
            trains = (
                any(call.place.phase == Phase.BACKWARD for call in run.calls) if keys else False
            )
            for key, reason in lone_state(stepper.side, keys, trains, changed.__contains__):
                findings.cannot_test(key, reason)
            astray = [
                key
                for key in changed
                if getattr(stepper.side.tensors().get(key), "requires_grad", False)
            ]
            if astray and run.updates:
                verdict.reason = (
                    f"the passes agreed, but {astray[0]} is trained and has no counterpart, so the "
                    "models cannot start another step from one state; keep it alike in both models"
                )

    def _has_trained(self) -> bool:
        run = self._runs[FOLLOWER]
        trained = {
            key for key, each in self._sides[FOLLOWER].tensors().items() if each.requires_grad
        }
        return any(call.place.phase == Phase.BACKWARD for call in run.calls) and bool(
            _changed(run, trained)
        )

    def rows(self, found: list[_native.Finding], step: int) -> list[Row]:
        """All of a step with a finding. Of any other its buffers, gradients and loss."""

        def is_kept(pair: Pair) -> bool:
            phase, point = pair.entry.phase, pair.point
            if point.given:
                return phase == Phase.START and (step == 0 or bool(found))
            if found:
                # A step that starts from different state shows nothing else.
                return found[0].phase != Phase.START
            gradient = phase == Phase.BACKWARD and not point.at_border
            return phase == Phase.OBSERVE or gradient or pair.key == LOSS_KEY

        kept = [
            rows.row_of(pair, self._judge.bounds.get(pair)) for pair in self._pairs if is_kept(pair)
        ]
        if not found or found[0].phase == Phase.START:
            return kept
        return (
            kept
            + self._probe_rows
            + rows.inputs_of(found[0].layer, self._side_runs[FOLLOWER].trace)
        )


def _parameter():
    import torch

    return torch.nn.Parameter


def _changed(run: Run, keys: set[str]) -> list[str]:
    """Those of these parameters and buffers that the step has moved."""
    points = {(each.owner, each.name): each for each in run.points if each.owner in keys}
    changed = []
    for key in sorted(keys):
        ends = [points.get((key, name)) for name in ("@before", "@after")]
        before, after = (each and tensors.real_value(each) for each in ends)
        if before is not None and after is not None:
            if before.shape != after.shape or not tensors.same_bits(before, after):
                changed.append(key)
    return changed
