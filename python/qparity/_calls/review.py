"""All that is asked of one step once both sides have run it."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from qparity import _native
from qparity._calls import arrays, origin, retyping, rows, sharing
from qparity._calls.coverage import Seen
from qparity._calls.difference import SIDES, Blame, Difference
from qparity._calls.findings import Findings
from qparity._calls.flat import FlatJudge
from qparity._calls.graph import Graph
from qparity._calls.judge import Memory, StepJudge
from qparity._calls.pairs import Pair, pairs_of
from qparity._calls.remarks import add_remarks
from qparity._calls.stepper import Mode, Stepper
from qparity._causes import explain
from qparity._causes.case import Case
from qparity._formats.step import StepFormats
from qparity._keys import LOSS_KEY, ROOT, is_within
from qparity._names import Names
from qparity._native import Entry, Phase
from qparity._pairing import FOLLOWER, LEADER
from qparity._quantizers.audit import Doubt, SideRun, audit
from qparity._quantizers.probes import Prober
from qparity._row import ABSENT, Row
from qparity._trace import Call, Run

_ROLES = FOLLOWER, LEADER
# Whether the difference at a key goes away after a change to the models.
Vanishes = Callable[[str, Callable[[], object]], bool]


class Retakes(Protocol):
    """Takes the step again, to test what is suspected of a difference."""

    def vanishes(self, key: str, change: Callable[[], object]) -> bool: ...

    def uncompiled(self) -> list[_native.Finding] | None: ...

    def has_changed(self, role: int) -> bool: ...

    def uncompiled_types(self, role: int) -> retyping.Types | None: ...


@contextlib.contextmanager
def uncompiled(runs: list[Run]) -> Iterator[None]:
    """Other inputs would have a compiled side compile anew."""
    with contextlib.ExitStack() as stack:
        for compiler in filter(None, (run.compiler for run in runs)):
            stack.enter_context(compiler.switched_off())
        yield


def _quietly(found: Iterator[Difference]) -> Iterator[Difference]:
    """The user's modules may run between two of them, and keep NumPy's warnings."""
    while True:
        with arrays.quietly():
            difference = next(found, None)
        if difference is None:
            return
        yield difference


class Review:
    def __init__(
        self, steppers: list[Stepper], runs: list[Run], names: Names, memory: Memory, mode: Mode
    ) -> None:
        self.steppers = steppers
        self._sides = [each.side for each in steppers]
        self.runs, self.names, self._mode = runs, names, mode
        self._memory = memory
        # What this step has added to the findings.
        self.found: list[Difference] = []
        self._probe_rows: list[Row] = []
        self.formats = StepFormats(
            memory.survey, runs, names, weakref.proxy(self), self._probe_rows
        )
        self._replay_rows: dict[Pair, list[Row]] = {}
        with arrays.quietly():
            # A program's layers are taken from the other side, and cannot fail to correspond.
            revisable = mode.lockstep and not any(run.compiled for run in runs)
            while revisable and names.pairing.revise(
                [rows.trace_of(role, runs[role], names, set())[0] for role in _ROLES]
            ):
                mode.misled = True
            self._judge = self._judge_for(memory)
        self._side_runs: tuple[list[Pair], list[SideRun]] | None = None

    def _judge_for(self, memory: Memory) -> StepJudge:
        runs, names, mode = self.runs, self.names, self._mode
        flat = any(run.flat for run in runs)
        # In a step of the user's, nothing shows where a compiled model is called.
        alike = mode.lockstep and not (flat and self.steppers[FOLLOWER].step)
        find = functools.partial(pairs_of, runs, names, self._statistics(), alike)
        if flat:
            self._lend_calls()
            return FlatJudge(runs, find, names, memory, mode)
        pairs = find()
        sure = [p for p in pairs if not any(each and each.doubtful for each in p.points)]
        if len(sure) < len(pairs):
            trial = StepJudge(runs, sure, names, Memory(memory.noise), mode)
            if next(trial.differences(Findings(_native.Rules(), True)), None) is None:
                pairs = sure
        return StepJudge(runs, pairs, names, memory, mode)

    def _lend_calls(self) -> None:
        """A graph stands for the other side's calls of modules, though not for their state."""
        for role in (each for each in _ROLES if self.runs[each].flat):
            run, paths = self.runs[role], self.names.pairing.path_on
            for path, count in self.runs[1 - role].counts.items():
                run.counts.setdefault(paths(role, path), count)
            run.recomputed.update(run.counts)

    @property
    def pairs(self) -> list[Pair]:
        return self._judge.pairs

    @property
    def graph(self) -> Graph:
        return self._judge.graph

    @property
    def probed(self) -> list[Entry]:
        return [each.entry for each in self._probe_rows]

    def wrong_calls_left(self, role: int, findings: Findings) -> Iterator[Difference]:
        return self._judge.wrong_calls_left(role, findings)

    @property
    def side_runs(self) -> list[SideRun]:
        if self._side_runs is None or self._side_runs[0] is not self.pairs:
            found = rows.side_runs(self._sides, self.runs, self.names, self.pairs)
            # The user's own step may change a quantizer's state between its calls.
            for side_run in found if self.steppers[FOLLOWER].step else ():
                side_run.trace.unframed.update(side_run.trace.calls)
            self._side_runs = self.pairs, found
        return self._side_runs[1]

    def _statistics(self) -> set[str]:
        """The keys of the state that is neither trained nor a frozen weight."""
        stepper, (own, theirs) = self.steppers[FOLLOWER], self._sides
        twins = self.names.pairing.state
        trained = {
            twins.get(key) for key, t in theirs.tensors().items() if theirs.needs_gradient(t)
        }
        return {
            key
            for key, tensor in own.tensors().items()
            if not own.needs_gradient(tensor) and key not in trained
            if tensor.ndim <= 1 or not stepper.is_parameter(tensor)
        }

    def _differences(self, findings: Findings) -> Iterator[Difference]:
        return _quietly(self._judge.differences(findings))

    def differs_at(self, key: str) -> bool:
        found = self._differences(Findings(_native.Rules(), True))
        return any(each.pair is not None and each.pair.key == key for each in found)

    def settle(self, findings: Findings, seen: Seen, retakes: Retakes) -> None:
        left = sharing.left_by_the_candidate(self.runs)
        if entangled := sharing.entangled_call(self.runs, self.pairs, not findings.verdict.steps):
            layer = self.names.layer(entangled[0], entangled[1].place.layer)
            site = entangled[1].site()
            reason = f"{site.op} at {site.source or layer} reads {sharing.ADVICE}"
            findings.cannot_test(f"{layer}/shared", reason)
        for found in self._all_differences(findings, seen, retakes):
            if not left.isdisjoint(found.inputs):
                findings.cannot_compare(
                    found.entry, f"{found.entry.key} depends on {sharing.ADVICE}"
                )
            elif not findings.follows(found):
                if found.pair is not None:
                    self._explain(found, found.pair, findings, retakes.vanishes)
                    with arrays.quietly():
                        self.formats.explain(found)
                    self._attribute(found, retakes)
                add_remarks(found, self.runs, self.names)
                if findings.add(found):
                    self.found.append(found)
                    if found.pair and found.replayed:
                        self._replay_rows[found.pair] = [rows.replayed(found.pair, *found.replayed)]
            if findings.settled:
                break
        findings.verdict.compared += self._judge.compared
        findings.verdict.near_ties += self._judge.near_ties

    def _attribute(self, found: Difference, retakes: Retakes) -> None:
        compiled = [role for role in _ROLES if self.runs[role].compiler]
        if len(compiled) == 1 and found.entry.phase != Phase.START:
            (role,) = compiled
            uncompiled, changed = retakes.uncompiled, retakes.has_changed(1 - role)
            origin.attribute(found, self.runs[role], self.side_runs[role], uncompiled, changed)

    def _all_differences(
        self, findings: Findings, seen: Seen, retakes: Retakes
    ) -> Iterator[Difference]:
        yield from self._differences(findings)
        if self.runs[LEADER].error is not None:
            findings.verdict.compared += 1
            yield self._raised()
            return
        yield from self._other_types(retakes)
        yield from self._other_random_state()
        if self._mode.lockstep:
            doubt = findings.cannot_test
            for finding in audit(self.side_runs, seen.audited, doubt, self._mode.examined):
                findings.verdict.compared += 1
                entry = Entry(finding.tensor, finding.layer, finding.phase)
                yield Difference(entry, finding, self._last_calls(finding.layer, lambda _: True))
            yield from self._probed(seen.prober, findings, doubt)
        if self._memory.survey.is_due(self.runs) or self._mode.surveyed:
            yield from _quietly(self.formats.differences(findings, seen.prober.probed))

    def _raised(self) -> Difference:
        run = self.runs[LEADER]
        assert run.error_place is not None
        layer = self.names.layer(LEADER, run.error_place.layer)
        message = run.error_line or str(run.error).strip().partition("\n")[0]
        message = _native.without_local_paths(message)
        finding = _native.Finding(f"candidate raised {type(run.error).__name__}: {message}")
        finding.side, finding.side_reason = SIDES[LEADER], "the reference took the same step"
        dialect = self.steppers[LEADER].dialect
        call = Call(dialect, None, run.error_op, (), {}, run.error_place, len(run.calls), [])
        entry = Entry(f"{layer}/error", layer, run.error_place.phase)
        return Difference(entry, finding, Blame.of(LEADER, call))

    def types(self, role: int) -> retyping.Types:
        return retyping.Types.of(role, self.runs[role], self.pairs)

    def _other_types(self, retakes: Retakes) -> Iterator[Difference]:
        for role, run in enumerate(self.runs):
            if not run.flat or run.compiler is None:
                continue
            own = self.types(role)
            if new := own.changes(self.types(1 - role)) - self._memory.retyped:
                self._memory.retyped |= new
                meant = retakes.uncompiled_types(role) or own
                for found in retyping.differences(role, own, meant, self.pairs, self.names):
                    run.compiler.name_stage(found.finding, [])
                    yield found

    def _other_random_state(self) -> Iterator[Difference]:
        """Each step starts both sides from one state, and so would hide a side that resets it."""
        own, theirs = self.runs
        # A compiler draws seeds in place of numbers, and drops a draw that nothing uses.
        if own.compiler or theirs.compiler:
            return
        ends = own.generator_ends
        if all(ends.get(key, end) == end for key, end in theirs.generator_ends.items()):
            return
        # Sides that draw in different ways are no more comparable in the next step than in this.
        if own.draws.keys() - theirs.draws.keys() and theirs.draws.keys() - own.draws.keys():
            return
        calls = [next(reversed(run.draws.values()), None) for run in self.runs]
        last = calls[LEADER]
        layer = self.names.layer(LEADER, last.place.layer) if last else ROOT
        finding = _native.Finding("the sides leave a generator in different states")
        finding.side_reason = "each side computes its own calls correctly, but they differ"
        finding.explanation = (
            "one of them draws more, or seeds or restores it, as fork_rng does; so their next "
            "steps would draw different numbers"
        )
        yield Difference(
            Entry(f"{layer}/random_state", layer, Phase.FORWARD), finding, Blame(calls)
        )

    def _last_calls(self, layer: str, wanted: Callable[[Call], bool]) -> Blame:
        def last(role: int) -> Call | None:
            for call in reversed(self.runs[role].calls):
                if call.place.phase == Phase.FORWARD and wanted(call):
                    if is_within(self.names.layer(role, call.place.layer), layer):
                        return call
            return None

        return Blame([last(role) for role in _ROLES])

    def _probed(
        self, prober: Prober, findings: Findings, doubt: Doubt, only: str | None = None
    ) -> Iterator[Difference]:
        random = [side.random_state() for side in self._sides]
        with uncompiled(self.runs):
            probes = list(prober.probes(self.side_runs, doubt, only))
        for side, state in zip(self._sides, random, strict=True):
            side.set_random_state(state)
        for probe in probes:
            self._probe_rows += probe.rows
            row = probe.rows[-1]
            finding = row.judge(findings.verdict, findings.rules.tolerances_alone())
            if finding is not None:
                finding.probe = True
                finding.cause, finding.explanation = probe.cause, probe.explanation
                blame = self._last_calls(row.entry.layer, lambda call: call.dialect.rounds(call))
                yield Difference(row.entry, finding, blame)

    def _explain(
        self, found: Difference, pair: Pair, findings: Findings, vanishes: Vanishes
    ) -> None:
        finding, blame = found.finding, found.blame
        with arrays.quietly():
            row = rows.row_of(pair)
        # Where nothing is adopted, the real gradients carry every flip before them.
        adopts = all(run.adopts for run in self.runs)
        flat = any(run.flat for run in self.runs)
        if found.replayed and (flat or pair.entry.phase == Phase.BACKWARD) and not adopts:
            row = Row(row.entry, rows.replayed(pair, *found.replayed).values)
        no_gradient = not pair.point.at_border and None in pair.refs
        if no_gradient:
            present = next(each for each in row.values if each is not ABSENT)
            own, theirs = (
                np.zeros_like(present) if each is ABSENT else each for each in row.values
            )
            row = Row(row.entry, (own, theirs))
        if flat and pair.entry.phase != Phase.OBSERVE:
            row = Row(found.entry, row.values)
        key, step = pair.key.partition("@")[0], findings.verdict.steps
        case = Case(key, row, self.side_runs, step, self._mode.training, blame.constants)
        case.vanishes = functools.partial(vanishes, pair.key)
        side, reason = finding.side, finding.side_reason
        # State that differs only because of an earlier layer would fit a hypothesis of its own.
        follows = flat and found.entry.layer != pair.entry.layer and row.entry is pair.entry
        if follows or (
            flat and blame.extra is not None and blame.cause and row.entry is not pair.entry
        ):
            finding.explanation = "no hypothesis explains the numbers"
        else:
            explain(case, finding)
        if side:
            finding.side, finding.side_reason = side, reason
        elif not finding.side:
            finding.side_reason = "each side computes its own calls correctly, but they differ"
        if finding.cause:
            return
        if blame.explanation:
            finding.cause, finding.explanation = blame.cause, blame.explanation
        if no_gradient:
            finding.explanation = (
                f"{SIDES[pair.refs.index(None)]} has no gradient where the other has zeros, and "
                "weight decay and momentum move only a parameter that has one"
            )
        # Real data may hold an exact tie, such as the end of a symmetric range.
        few = pair.fits and 8 * finding.differing <= pair.value(FOLLOWER).size
        if few and not finding.cause and pair.entry.phase == Phase.FORWARD and self._mode.lockstep:
            for probe in self._probed(Prober(), findings, lambda *_: None, pair.entry.layer):
                if probe.finding.cause == "tie-rounding":
                    finding.cause, finding.explanation = "tie-rounding", probe.finding.explanation

    def rows(self, step: int, everything: bool) -> Iterator[Row]:
        """For the dumps: all of a step with a finding, and of any other its buffers, gradients and
        loss. A step that starts from different state shows nothing else.

        One at a time, as a row of a half type is a copy."""
        found = [each.finding for each in self.found]
        whole = found[0].phase != Phase.START if found else everything

        def is_kept(pair: Pair) -> bool:
            phase, point = pair.entry.phase, pair.point
            if point.given:
                return phase == Phase.START and (step == 0 or bool(found) or everything)
            gradient = phase == Phase.BACKWARD and not point.at_border
            return (
                whole or not found and (phase == Phase.OBSERVE or gradient or pair.key == LOSS_KEY)
            )

        for pair in filter(is_kept, self.pairs):
            yield from self._replay_rows.get(pair, [])
            with arrays.quietly():
                row = rows.row_of(pair, self._judge.bound(pair))
            yield row
        if whole and found:
            yield from self._probe_rows
            yield from rows.inputs_of(found[0].layer, self.side_runs[FOLLOWER].trace)
