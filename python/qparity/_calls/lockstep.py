"""Takes two eager models through the same steps, and judges each step by its calls."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from qparity import _interrupts, _native, _progress
from qparity._calls import arrays, worth
from qparity._calls.coverage import Seen
from qparity._calls.doubts import no_gradients, shared_modules
from qparity._calls.findings import Findings
from qparity._calls.generators import Generators
from qparity._calls.judge import Memory
from qparity._calls.retyping import Types
from qparity._calls.review import Review, uncompiled
from qparity._calls.stepper import Mode, Start, Stepper
from qparity._calls.tally import Tally
from qparity._errors import first_line
from qparity._evidence.keeper import Keeper
from qparity._names import Names
from qparity._native import Phase
from qparity._pairing import FOLLOWER, LEADER, Pairing
from qparity._restore import restoring
from qparity._trace import Call, Run

_log = logging.getLogger("qparity")
# Takes a side through its step, from its role, the candidate's run if that is there, and a batch.
RunSide = Callable[[int, Run | None, Any], Run]
# Every call is examined in one step of this many.
INTERVAL = 16
NOT_COMPILED = (
    "torch.compile ran no compiled graph in training or in evaluation, so eager was compared with "
    "eager; TORCH_LOGS=graph_breaks,recompiles says why, and fullgraph=True makes it an error"
)


class CallLockstep:
    def __init__(
        self,
        steppers: list[Stepper],
        rules: _native.Rules,
        before_step: Callable[[Any, int], object] | None = None,
        keeper: Keeper | None = None,
        keep_going: bool = False,
    ) -> None:
        self._steppers = steppers
        self._sides = [each.side for each in steppers]
        self._before_step = before_step
        self._keeper = keeper
        self._lockstep = steppers[FOLLOWER].step == steppers[LEADER].step
        self._findings = Findings(rules, keep_going)
        self.verdict = self._findings.verdict
        self.seen = Seen()
        self._memory = Memory()
        self._tally = Tally()
        self._generators = Generators(steppers, before_step)
        self._examined_steps = 0
        self._work = 0
        self._names: Names | None = None
        # Each side's calls in the step before, if one side is compiled.
        self._last_calls: list[list[Call]] = []
        # By mode: whether a compiled side has run any graph.
        self._has_compiled: dict[bool, bool] = {}

    @property
    def pairing(self) -> Pairing:
        return self._known_names().pairing

    def _known_names(self) -> Names:
        assert self._names is not None
        return self._names

    def run(self, batches: Iterable[Any], must_train: bool) -> None:
        """Leaves the verdict with a finding, with a reason to be inconclusive, or with neither."""
        verdict, seen = self.verdict, self.seen
        shared = shared_modules(self._sides)
        finished = all(map(self._step, self._each_of(batches)))
        verdict.worth = self._tally.worth(self._examined_steps)
        if verdict.first is not None:
            verdict.steps_after = verdict.steps - verdict.first.step - 1
        if finished and verdict.steps:
            untrained = ""
            if must_train and not seen.gradients_compared:
                untrained = no_gradients(seen.steps_by_mode[True])
            doubt = self._findings.doubt or self._memory.postponed
            doubt = doubt or ("" if all(self._has_compiled.values()) else NOT_COMPILED)
            verdict.reason = shared or seen.blanks.reason() or doubt or untrained

    def lines(self) -> list[tuple[str, str]]:
        return worth.lines_on_compiling(self._tally) + worth.lines_on_meaning(self._memory)

    def _each_of(self, batches: Iterable[Any]) -> Iterator[Any]:
        return _progress.counted(batches)

    def _step(self, batch: Any) -> bool:
        """False once the verdict is settled."""
        verdict = self.verdict
        starts = self._prepare()
        training = bool(self._sides[FOLLOWER].root.training)
        examined = (
            verdict.steps % INTERVAL == 0
            or not self.seen.steps_by_mode[training]
            or self._work < max(each.small_step for each in self._steppers)
            or self._memory.wary
            or (self._keeper is not None and self._keeper.everything)
        )
        mode = Mode(training, examined, self._lockstep)
        # A delayed scale has no history until the second step.
        mode.surveyed = verdict.steps % INTERVAL == 0 or self.seen.steps_by_mode[training] < 2
        compiled, eager = self._tally.compiled_ops, self._tally.eager_ops.total()
        runs = self._run_both(starts, batch, mode)
        if any(run.flat and run.compiler for run in runs):
            ran = self._tally.compiled_ops > compiled or any(run.unseen for run in runs)
            # A back end's own kernels make no call at all.
            ran |= self._tally.eager_ops.total() == eager
            ran |= any(run.compiler and run.compiler.has_captured() for run in runs)
            self._has_compiled[training] = self._has_compiled.get(training) or ran
        try:
            return self._judge(runs, batch, mode)
        finally:
            self._last_calls = [run.calls for run in runs] if self._has_compiled else []
            for run in runs:
                run.release()

    def _judge(self, runs: list[Run], batch: Any, mode: Mode) -> bool:
        verdict, findings, training = self.verdict, self._findings, mode.training
        _interrupts.catch_up()
        _progress.stage("judging")
        if (raised := runs[FOLLOWER].error) is not None:
            raise raised
        if reason := runs[LEADER].failure or runs[FOLLOWER].failure:
            verdict.reason = reason
            return False
        for note in filter(
            None, [*(run.note for run in runs), *(n for s in self._sides for n in s.notes)]
        ):
            verdict.note(note)
        self._examined_steps += mode.examined
        self._work = max(run.work for run in runs)
        findings.begin_step(training)
        try:
            review = self._review(runs, mode)
            review.settle(findings, self.seen, _Retakes(self, runs, batch))
            if not findings.settled and runs[LEADER].error is None:
                with arrays.quietly():
                    worth.take_stock(review, runs, findings, self.seen)
        except Exception as error:
            verdict.reason = f"step {verdict.steps} could not be judged ({first_line(error)})"
            _log.debug("a step could not be judged", exc_info=True)
            return False
        if self._keeper is not None:
            self._keeper.keep(verdict, mode, review)
        verdict.steps += 1
        self.seen.steps_by_mode[training] += 1
        if runs[LEADER].error is not None and not findings.all:
            verdict.reason = "the candidate raised an error, after which no step can follow"
        return not (findings.settled or verdict.reason or runs[LEADER].error)

    def _review(self, runs: list[Run], mode: Mode) -> Review:
        return Review(self._steppers, runs, self._known_names(), self._memory, mode)

    def _prepare(self) -> list[Start]:
        """Calls before_step for each side, from one state of every generator."""
        own, theirs = (
            {*map(id, side.modules().values()), *map(side.memory, stepper.state().values())}
            for side, stepper in zip(self._sides, self._steppers, strict=True)
        )
        entangled = not own.isdisjoint(theirs)
        origin = Start(self._steppers[FOLLOWER], entangled and self._before_step is not None)
        starts = []
        for stepper in self._generators.alike_for(self._steppers):
            origin.restore()
            if self._before_step is not None:
                stepper.side.prepare(self._before_step, self.verdict.steps)
            starts.append(Start(stepper, entangled))
        return starts

    def _present_names(self) -> Names:
        states = [each.state() for each in self._steppers]
        if self._names is None or self.pairing.keys != [set(state) for state in states]:
            arrays = [
                {key: side.peek(tensor) for key, tensor in state.items()}
                for side, state in zip(self._sides, states, strict=True)
            ]
            self._names = Names(Pairing(self._sides, arrays))
        return self._names

    def _run_both(self, starts: list[Start], batch: Any, mode: Mode) -> list[Run]:
        names = self._present_names()
        own, theirs = (each.float_types() for each in self._steppers)
        mode.cast = len(own) == len(theirs) == 1 and own != theirs
        mode.entangled = starts[LEADER].entangled

        def run(role: int, leader: Run | None, given: Any) -> Run:
            _progress.stage(f"running the {self._sides[role].name}")
            starts[role].restore()
            running = self._steppers[role].run(names, leader, given, mode, self._tally)
            return self._take(lambda: stack.enter_context(running))

        self._generators.begin_step()
        with contextlib.ExitStack() as stack:
            runs = self._in_turn(run, batch, mode)
        self._generators.end_step(runs[FOLLOWER])
        return runs

    def _in_turn(self, run: RunSide, batch: Any, mode: Mode) -> list[Run]:
        first = run(LEADER, None, batch)
        self._generators.rewind(first)
        return [run(FOLLOWER, first, batch), first]

    def _take(self, step: Callable[[], Run]) -> Run:
        """Surrounds one side's step."""
        before = self._generators.states()
        run = step()
        self._generators.note_ends(run, before)
        return run

    @contextlib.contextmanager
    def _again(
        self, runs: list[Run], batch: Any, change: Callable[[], object] | None
    ) -> Iterator[Review | None]:
        """The passes once more, with no compiler and after a change to the models. None if they
        fail, or if the step is the user's, which cannot be taken again."""
        if self._steppers[FOLLOWER].step is not None:
            yield None
            return
        start = Start(self._steppers[FOLLOWER], False)
        try:
            with restoring(self._sides), uncompiled(runs):
                if change is not None:
                    change()
                steppers = [each.without_updates() for each in self._steppers]
                again = type(self)(steppers, _native.Rules())
                training = bool(self._sides[FOLLOWER].root.training)
                mode = Mode(training, examined=False, lockstep=True)
                runs = again._run_both(again._prepare(), batch, mode)
                failed = any(run.error or run.failure for run in runs)
                names = again._known_names()
                _progress.stage("judging")
                yield None if failed else Review(steppers, runs, names, Memory(), mode)
        finally:
            start.restore()


class _Retakes:
    def __init__(self, lockstep: CallLockstep, runs: list[Run], batch: Any) -> None:
        self._lockstep, self._runs, self._batch = lockstep, runs, batch

    def vanishes(self, key: str, change: Callable[[], object]) -> bool:
        return self._differs(key, None) and not self._differs(key, change)

    def _differs(self, key: str, change: Callable[[], object] | None) -> bool:
        """From the present state."""
        with self._lockstep._again(self._runs, self._batch, change) as review:
            return change is not None if review is None else review.differs_at(key)

    def uncompiled(self) -> list[_native.Finding] | None:
        return self._uncompiled

    @functools.cached_property
    def _uncompiled(self) -> list[_native.Finding] | None:
        with self._lockstep._again(self._runs, self._batch, self._rewind) as review:
            if review is None:
                return None
            findings = Findings(_native.Rules(), keep_going=True)
            review.settle(findings, Seen(), self)
            return findings.all

    def uncompiled_types(self, role: int) -> Types | None:
        with self._lockstep._again(self._runs, self._batch, self._rewind) as review:
            return None if review is None else review.types(role)

    def _rewind(self) -> None:
        for side, run in zip(self._lockstep._sides, self._runs, strict=True):
            state = side.tensors()
            for point in run.points:
                if point.name == "@before" and point.owner in state:
                    side.assign(state[point.owner], point.value())

    def has_changed(self, role: int) -> bool:
        def passes(calls: list[Call]) -> list[Any]:
            forward = (each for each in calls if each.place.phase == Phase.FORWARD)
            return [(c.name, c.numbers()) for c in forward if not c.dialect.is_move(c)]

        last = self._lockstep._last_calls
        return bool(last) and passes(last[role]) != passes(self._runs[role].calls)
