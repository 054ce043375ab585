"""Judges one step of a follower against the leader's values."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Mapping

import numpy as np

from qparity import _native
from qparity._arrays import Array, same
from qparity._calls import arrays, replay
from qparity._calls.pairs import Pair
from qparity._calls.wrong_calls import WrongCalls
from qparity._keys import ROOT, is_within, layer_of, name_of, parent_of
from qparity._names import Names
from qparity._native import Entry, Phase
from qparity._pairing import FOLLOWER
from qparity._recording import hypotheses
from qparity._recording.bounds import Starts, Stretch, whole_bounds
from qparity._recording.leader import LeaderStep
from qparity._recording.taps import Taken
from qparity._row import ABSENT, Row
from qparity._trace import Call, Geometry, Held, Origin, Point, Ref, Run, Version
from qparity._types import DType, dtype_named


def is_border(key: str) -> bool:
    return bool(re.search(r"(^|\.)(input\d*|output)($|[.#])", name_of(key)))


@dataclasses.dataclass
class Case:
    """What all the steps of a follower are judged by, and what they have shown."""

    # The follower's name and the leader's.
    sides: tuple[str, str]
    names: Names
    rules: _native.Rules
    # The larger of the two sides', as Side.product_errors gives them.
    product_errors: dict[str, float]
    # Whether the oracles' bounds are known to hold for the device's kernels.
    trusts_oracles: bool
    # Whether an input's gradient is that of all its uses.
    has_totals: bool
    noise: replay.Noise = dataclasses.field(default_factory=replay.Noise)
    first: _native.Finding | None = None
    # It counts what was compared.
    counter: _native.Verdict = dataclasses.field(default_factory=_native.Verdict)
    # Why the run cannot pass, though it may go on to a finding.
    doubt: str = ""
    # The layers with differences that the noise of a coarse type has excused.
    coarse: set[str] = dataclasses.field(default_factory=set)


@dataclasses.dataclass
class Step:
    number: int
    training: bool
    taken: list[Taken]
    theirs: LeaderStep
    run: Run
    # Of the coarsest type that it was seen to work in.
    epsilon: float
    # As Following has them.
    anchors: set[Version]
    alike: set[Version]
    # The state at its start, by the keys that it has at its end.
    before: Mapping[str, Array]
    # Whether the leader has no inner borders, and whether its generator was in another state.
    whole: bool
    reseeded: bool
    # The modules that take the leader's masks.
    dropouts: set[str]
    examined: bool


def _leaf(array: Array, dtype: DType) -> Ref:
    shape = array.shape
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    held = Held(np.ascontiguousarray(array).reshape(-1))
    version = Version(dtype, array.size, None, Origin.OUTSIDE, held)
    return Ref(version, dtype, Geometry(shape, strides, 0))


def _type_of(array: Array, name: str | None) -> DType:
    """float8 rounds on purpose, and is held in float32."""
    return dtype_named(name if name in ("bfloat16", "float16") else array.dtype.name)


class StepJudge:
    def __init__(self, case: Case, step: Step) -> None:
        self._case, self._step = case, step
        values = step.theirs.values
        self._rows = [
            Row(
                each.entry,
                (each.value, values.get(each.entry.key, ABSENT)),
                None,
                (each.narrow_type,),
            )
            for each in step.taken
        ]
        self._pairs = {
            taken.entry.key: self._pair(taken, row)
            for taken, row in zip(step.taken, self._rows, strict=True)
            if row.values[1] is not ABSENT and row.values[0].shape == row.values[1].shape
            if taken.entry.phase != Phase.START and not same(*row.values)
        }
        epsilon = 0 if self._has_the_leaders_types() else max(step.epsilon, step.theirs.epsilon)
        self._starts = Starts(step.anchors, epsilon, case.product_errors)

    def _has_the_leaders_types(self) -> bool:
        """If it has at the borders, it is taken to have them in between."""
        step, theirs = self._step, self._step.theirs
        return step.epsilon == theirs.epsilon and all(
            theirs.types[key] == (each.narrow_type or each.value.dtype.name)
            for each in step.taken
            if (key := each.entry.key) in theirs.types
        )

    def needs_calls(self) -> bool:
        return bool(self._pairs) or self._step.examined

    def rows(self) -> list[Row]:
        """With their bounds, for the dump. A finding goes to the case."""
        with arrays.quietly():
            self._bound()
            rows = self._comparable()
            if self._case.first is None:
                self._case.first = self._first_finding(rows)
        return [row for row in rows if row.values[0] is not ABSENT]

    def _pair(self, taken: Taken, row: Row) -> Pair:
        entry, (own, theirs) = taken.entry, row.values
        ref = taken.ref or _leaf(own, _type_of(own, taken.narrow_type))
        if ref.dtype.is_complex:
            theirs = theirs[..., 0] + 1j * theirs[..., 1]
        refs = ref, _leaf(theirs, _type_of(theirs, self._step.theirs.types[entry.key]))
        points = [Point(entry.layer, name_of(entry.key), True, entry.phase, r, 0) for r in refs]
        return Pair(entry.key, entry, (points[0], points[1]))

    def _stretch(self, pair: Pair) -> Stretch:
        return Stretch(pair, self._starts, self._case.noise)

    # Bounds

    def _bound(self) -> None:
        case, step = self._case, self._step
        levels = {each.entry.key: each.level for each in step.taken}
        rows = {row.entry.key: row for row in self._rows}
        together: list[tuple[Row, Stretch]] = []
        repeated: list[tuple[Row, Row]] = []
        for key, pair in self._pairs.items():
            row, stretch = rows[key], self._stretch(pair)
            updated = pair.entry.phase == Phase.END and stretch.is_plain_update()
            earlier = rows.get(key.removesuffix("@after"), row)
            if earlier is not row and all(map(same, earlier.values, row.values)):
                repeated.append((row, earlier))
                continue
            if updated:
                bound = stretch.update_bound(step.before.get(key))
            else:
                # An integer kernel rounds in another way, which moves a value by one level at most.
                bound = stretch.floor(pair.value(FOLLOWER)) + levels[key]
            row.bound = np.asarray(bound)
            if stretch.coarse and not updated:
                case.coarse.add(pair.entry.layer)
            if updated or row.passes(case.rules):
                continue
            if self._may_be_chance(stretch):
                case.doubt = case.doubt or (
                    f"{key} differs, but it depends on random numbers, and the two runs began step "
                    f"{step.number} with their generators in different states; seed both alike"
                )
                row.bound = np.asarray(2 * arrays.largest(arrays.gap(*row.values)))
            elif step.whole:
                together.append((row, stretch))
            else:
                row.bound = np.asarray(stretch.own_bound())
        if together:
            stretches = [stretch for _, stretch in together]
            bounds = whole_bounds(stretches, step.run.calls, step.anchors, case.noise)
            for (row, _), bound in zip(together, bounds, strict=True):
                row.bound = np.asarray(bound)
                self._doubt_if_blind(row)
        for row, earlier in repeated:
            row.bound = earlier.bound

    def _may_be_chance(self, stretch: Stretch) -> bool:
        if not self._step.reseeded or stretch.pair.entry.layer in self._step.dropouts:
            return False
        return any(node.version and node.version.draw for node in stretch.nodes[FOLLOWER])

    def _doubt_if_blind(self, row: Row) -> None:
        assert row.bound is not None
        entry = row.entry
        returned = entry.phase == Phase.FORWARD and entry.key.startswith(f"{ROOT}/output")
        if returned and np.median(row.bound) >= arrays.largest(row.values[0]):
            self._case.doubt = self._case.doubt or (
                f"in step {self._step.number}, rounding could move {entry.key} by as much as its "
                f"size, since {self._case.sides[1]} has no modules' borders there; record it with "
                "layers=True"
            )

    # Findings

    def _comparable(self) -> list[Row]:
        """A module that only hands a tensor on has no gradients of its own in a dump. One that
        cuts them off shows in a parameter's, or in that of the model's input."""

        def is_spare(row: Row) -> bool:
            entry = row.entry
            inner = is_border(entry.key) and not entry.key.startswith(f"{ROOT}/input")
            return entry.phase == Phase.BACKWARD and inner

        lone = [row for row in self._rows if row.values[1] is ABSENT]
        spare = {id(row) for row in lone} if all(map(is_spare, lone)) else set()
        own = {row.entry.key for row in self._rows}
        missing = [
            Row(_entry_for(key), (ABSENT, value))
            for key, value in self._step.theirs.values.items()
            if key not in own
        ]
        rows = [row for row in self._rows if id(row) not in spare]
        # What lacks a gradient has none after it either, and is not updated.
        end = next((at for at, row in enumerate(rows) if row.entry.phase == Phase.END), len(rows))
        return rows[:end] + missing + rows[end:]

    def _first_finding(self, rows: list[Row]) -> _native.Finding | None:
        case, step = self._case, self._step
        runs, pairs = [step.run, Run()], list(self._pairs.values())
        wrong = WrongCalls(runs, pairs, case.names, self._stretch, lambda role, call: call)
        for row in rows:
            finding = row.judge(case.counter, case.rules, step.number, step.training)
            if finding is None:
                continue
            if (pair := self._pairs.get(row.entry.key)) is None:
                return finding
            if case.trusts_oracles and not step.examined:
                wrong.examine_again(pair)
            return self._wrong_call(wrong, pair) or self._explained(finding, pair, row)
        return self._wrong_call(wrong, None)

    def _wrong_call(self, wrong: WrongCalls, pair: Pair | None) -> _native.Finding | None:
        case = self._case
        for found in wrong.up_to(pair) if case.trusts_oracles else ():
            finding, call = found.finding, found.blame.calls[FOLLOWER]
            assert call is not None
            if not case.rules.covers(found.entry):
                finding.place(self._step.number, self._step.training)
                finding.call, finding.side = call.site(), case.sides[FOLLOWER]
                if not self._step.alike.isdisjoint(call.outputs):
                    finding.side = "both"
                    finding.side_reason = "they agree, but not with the call's result in float64"
                return finding
        return None

    def _explained(self, finding: _native.Finding, pair: Pair, row: Row) -> _native.Finding:
        stretch = self._stretch(pair)
        blame = hypotheses.blame(stretch, row.allowed(), self._case.sides)
        if (call := blame.calls[FOLLOWER]) is not None:
            finding.call = call.site()
        finding.cause, finding.explanation = blame.cause, blame.explanation
        gradient = pair.entry.phase == Phase.BACKWARD and name_of(pair.key).startswith("input")
        if gradient and self._case.has_totals and not self._step.whole:
            calls = [call] if call and blame.cause else stretch.calls[FOLLOWER]
            finding.layer = _around(calls) or finding.layer
        finding.side_reason = f"the dump of {self._case.sides[1]} holds its values, and no calls"
        return finding


def _around(calls: list[Call]) -> str:
    """The innermost layer that has all the backward calls but for sums and copies."""
    layers = [
        call.place.layer
        for call in calls
        if call.place.phase == Phase.BACKWARD
        if not (call.dialect.adds(call) or call.dialect.is_move(call))
    ]
    path = next(iter(layers), "")
    while not all(is_within(layer, path) for layer in layers):
        path = parent_of(path)
    return path


def _entry_for(key: str) -> Entry:
    """As a comparison of dumps has it."""
    name, _, moment = key.partition("@")
    phase = Phase.BACKWARD if re.search(r"\.grad(#\d+)?$", name) else Phase.FORWARD
    moments = {"before": Phase.START, "after": Phase.END}
    return Entry(key, layer_of(name), moments.get(moment, phase))
