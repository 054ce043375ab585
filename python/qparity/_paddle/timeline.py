"""Makes a Run of what was recorded, once it is known how much of it will be looked at."""

from __future__ import annotations

import collections
import dataclasses
import functools
from typing import Any

import numpy as np

from qparity._arrays import Array
from qparity._calls.tally import Tally
from qparity._frameworks.side import Side
from qparity._keys import LOSS, ROOT
from qparity._native import Phase
from qparity._paddle import ops, oracle, tensors
from qparity._paddle.execution import Execution
from qparity._paddle.gradients import Gradients
from qparity._paddle.interpreter import Step
from qparity._paddle.recorder import Border, Recorder, Visit
from qparity._trace import Call, Held, Leak, Origin, Place, Point, Ref, Run, Version

_ORDER_OF_DRAWS = (
    "Paddle's executor gave other values than its program's ops do in their order, as when "
    "parallel branches draw random numbers; switch dropout off in before_step"
)
# Working out a call's own bound takes some forty float64 copies of its operands.
_MOST_MEASURED = 1 << 20
_BETWEEN_PROGRAMS = "to_static ran them in dygraph mode; full_graph=True would show their calls"


@dataclasses.dataclass
class PaddleRun(Run):
    adopts: bool = False
    timeline: Any = None

    def forward_calls(self) -> list[Call]:
        if self.has_calls:
            return super().forward_calls()
        self.timeline.open_programs()
        return [each for each in self.timeline.forward_calls() if each.outputs]

    def release(self) -> None:
        super().release()
        calls = (each for each in self.timeline.events if isinstance(each, Call))
        versions = [version for call in calls for version in (*call.reads, *call.outputs)]
        for version in versions + [each.ref.version for each in self.points if each.ref]:
            version.held = None
        self.timeline = None


class Timeline:
    def __init__(self, run: Run, recorder: Recorder, side: Side) -> None:
        self.run, self.side = run, side
        # Calls, programs, points, leaks and borders in their order, and where the backward pass is.
        self.events: list[Any] = recorder.events or []
        recorder.events = self.events
        self.where: dict[Any, Visit] = recorder.visits
        self.loss: Ref | None = None
        self.real_gradients: list[tuple[Ref, Ref]] = []
        # The calls of static programs, and the visits that are known only from the other side.
        self.steps: dict[Call, Step] = {}
        self.inferred: list[Visit] = []
        self._recorder = recorder
        self._originals: dict[Version, Array] = {}

    @functools.cached_property
    def executions(self) -> list[Execution]:
        return [each for each in self.events if isinstance(each, Execution)]

    @functools.cached_property
    def visits(self) -> list[Visit]:
        return [each.visit for each in self.events if isinstance(each, Border) and not each.leaving]

    @functools.cached_property
    def gradients(self) -> Gradients:
        blind = self._recorder.storages.blind or any(each.doubt for each in self.executions)
        return Gradients(Place(LOSS, Phase.BACKWARD, None), blind)

    def shows_all_calls(self) -> bool:
        closed = any(each.doubt and not each.astray for each in self.executions)
        return not (closed or self._recorder.storages.blind)

    def forward_calls(self) -> list[Call]:
        calls = (each for each in self.events if isinstance(each, Call))
        return [each for each in calls if each.place.phase == Phase.FORWARD]

    def adopt(self, ref: Ref, array: Array) -> None:
        assert ref.version.held is not None
        self._originals.setdefault(ref.version, ref.version.held.flat)
        ref.version.held = Held(array.reshape(-1))

    def is_near(self, own: Ref, other: Timeline, theirs: Ref) -> bool:
        """By what each side computed, and not by what it has adopted since."""
        originals = collections.ChainMap(self._originals, other._originals)

        def computed(ref: Ref) -> Array:
            array = tensors.content(ref)
            return originals.get(ref.version, array).reshape(array.shape)

        return tensors.is_near(own, theirs, computed)

    def keep_points_alone(self) -> None:
        """For a step in which the sides are plainly equal."""
        self._number()
        self.run.calls, self.run.leaks, self.run.has_calls = [], [], False
        for point in self.run.points:
            if point.ref is not None:
                point.ref.version.call, point.ref.version.origin = None, Origin.GIVEN

    def open_programs(self) -> None:
        events: list[Any] = []
        for event in self.executions and self.events:
            events += event.forward(self._originals) if isinstance(event, Execution) else [event]
        self.events = events or self.events
        for execution in self.executions:
            self.steps |= {step.call: step for step in execution.steps}
            self.where |= {step.call: self.where[execution] for step in execution.steps}

    def complete(self) -> None:
        """Once the calls of its programs have their layers."""
        for execution in self.executions:
            for tie in execution.ties:
                tie.place = maker.place if (maker := tie.reads[0].call) else tie.place
            if (call := execution.failing) is not None:
                self.run.error_place, self.run.error_op = call.place, call.name
            if execution.astray and execution.draws() > 1:
                self.run.failure = _ORDER_OF_DRAWS
        if self.loss is not None and self.run.error is None:
            self._go_backward(self.loss)
        self._number()
        self.run.astray = {
            key: call for each in self.executions for key, call in each.astray.items()
        }
        self.run.loose = self.gradients.loose
        for point in self.run.points:
            if point.phase == Phase.BACKWARD and not point.given:
                point.date()
        doubts = (each.doubt for each in self.executions if each.doubt)
        gaps = _BETWEEN_PROGRAMS if self._recorder.has_gaps and self.gradients.blind else ""
        self.run.unseen = self.run.unseen or next(doubts, gaps)
        # Where the calls went astray, those of dygraph mode may have given wrong gradients.
        if not self.gradients.astray or self.executions:
            self.run.points[:0] = self._gradient_points()

    def _go_backward(self, loss: Ref) -> None:
        gradients = self.gradients
        ones = np.ones_like(tensors.content(loss))
        gradients.add(loss, tensors.leaf(ones, loss.dtype, Origin.GIVEN), None)
        for entry in reversed(self._recorder.tape):
            entry.backward(gradients)
        for value, real in self.real_gradients:
            gradients.tie(value, real)
        for call in gradients.calls:
            if (forward := gradients.forward_of.get(call)) is not None:
                line = call.place.line or forward.place.line
                call.place = Place(forward.place.layer, Phase.BACKWARD, line)
        at = next(at for at, each in enumerate(self.events) if each is Phase.BACKWARD)
        self.events[at : at + 1] = gradients.calls

    def _number(self) -> None:
        calls = self.run.calls
        for event in self.events:
            if isinstance(event, Call) and event.outputs:
                event.time = len(calls)
                calls.append(event)
            elif isinstance(event, Point):
                event.time = len(calls) - 0.5
            elif isinstance(event, Leak):
                event.time = len(calls)
            elif isinstance(event, Border) and event.leaving:
                self.run.exits[event.visit.path] = len(calls) - 0.75

    def shares_within(self, visit: Visit, value: Ref) -> tuple[list[Ref], bool]:
        """What a visit's calls give to the value's gradient, and whether no others give to it."""
        shares = self.gradients.shares.get(value.version, [])
        own = [
            s for s in shares if s.reader in self.where and self.where[s.reader].is_within(visit)
        ]
        return [each.gradient for each in own], len(own) == len(shares)

    def _gradient_points(self) -> list[Point]:
        """Of two that are one tensor, the inner layer's input comes first."""
        visits = sorted(self.visits + self.inferred, key=lambda each: each.depth)
        points = []
        for visit in (each for each in reversed(visits) if each.path != ROOT):
            for name, value in visit.inputs.items():
                shares, alone = self.shares_within(visit, value)
                total = self.gradients.totals.get(value.version) if shares and alone else None
                points.append(gradient_point(visit, name, shares[0] if len(shares) == 1 else total))
        for visit in visits:
            for name, value in visit.outputs.items():
                if value not in visit.inputs.values():
                    points.append(
                        gradient_point(visit, name, self.gradients.totals.get(value.version))
                    )
        return [each for each in points if each.ref is not None]

    def examine(self, tally: Tally) -> None:
        """Each call that Paddle was seen to make, or that a program has."""
        for call in self.run.calls:
            # A kernel may leave a result that nothing reads as it found its memory.
            used = [(at, r) for at, r in call.made if r.version.touched or r.version.observed]
            if call.op == ops.MOVE or call.op.made_up or not used:
                continue
            part = dataclasses.replace(call, made=used, outputs=[ref.version for _, ref in used])
            rows = {each: each.held.flat for each in call.reads if each.held}
            actual = [self._originals.get(v, v.held.flat) for v in part.outputs if v.held]
            kind = call.op, *(version.size for version in call.reads)
            small = all(version.size <= _MOST_MEASURED for version in call.reads)
            examined = oracle.examine(part, rows, actual, small and kind not in tally.measured)
            tally.measured.add(kind)
            tally.add(call, examined)
            if examined.finding is not None:
                self.run.wrong.append((call, examined.finding))


def gradient_point(visit: Visit, name: str, ref: Ref | None) -> Point:
    handed = name.startswith("output") and visit.caller is not None
    author = visit.caller.path if handed and visit.caller else None
    return Point(visit.path, f"{name}.grad", True, Phase.BACKWARD, ref, float("inf"), author).date()
