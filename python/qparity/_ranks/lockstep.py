"""Takes each rank's part of the candidate through its own batches, and a plain reference on every
rank through all of them together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from qparity._calls.lockstep import CallLockstep, RunSide
from qparity._calls.review import Review
from qparity._calls.stepper import Mode, Start, Stepper
from qparity._keys import ROOT, numbered
from qparity._native import Phase
from qparity._pairing import FOLLOWER, LEADER
from qparity._ranks import batches, races, references, verdicts, wrappers
from qparity._ranks.gate import Gate
from qparity._ranks.meetings import Abandoned, Lost, Meetings, OutOfStep
from qparity._ranks.review import RankReview
from qparity._ranks.shards import Shards, parts_of
from qparity._ranks.windows import Layout
from qparity._trace import Run

_END = object()


class _Stop(Exception):
    """Every rank raises it at once, with the reason why the check cannot go on."""


class RankLockstep(CallLockstep):
    def __init__(
        self, meetings: Meetings, peers: set[int], steppers: list[Stepper], *options: Any
    ) -> None:
        super().__init__(steppers, *options)
        self._meetings, self._peers = meetings, peers
        # Of each finding: its step, and its place in that.
        self._moments: list[tuple[int, float]] = []
        self.is_amid_a_step = False

    def run(self, batches: Iterable[Any], must_train: bool) -> None:
        try:
            try:
                super().run(batches, must_train)
            except _Stop as stop:
                self.verdict.reason = str(stop)
            told = self._meetings.finish("the verdict", verdicts.told(self.verdict, self._moments))
            self._join_memories()
            self.verdict.assign(verdicts.joined(told, self._findings.keep_going))
        except Lost as lost:
            self.verdict.reason = str(lost)
            self.verdict.first, self.verdict.later = None, []
        finally:
            if self.is_amid_a_step:
                wrappers.abandon_step(self._sides[LEADER].model)
            wrappers.reshard(self._sides[LEADER].model)

    def _join_memories(self) -> None:
        """So that the verdict has the same words on every rank."""
        memory = self._memory
        told = self._meetings.finish("the summary", (memory.replayed, memory.opaque))
        memory.replayed = set().union(*(replayed for replayed, _ in told))
        memory.opaque = {layer: why for _, opaque in told for layer, why in opaque.items()}

    def lines(self) -> list[tuple[str, str]]:
        said = f"{self._meetings.size}, each compared with its part of the reference"
        return [("ranks", said), *super().lines()]

    def _each_of(self, batches: Iterable[Any]) -> Iterator[Any]:
        waiting = super()._each_of(batches)
        while True:
            # One rank may load a batch and send it to the others.
            with Gate(self._meetings):
                batch = next(waiting, _END)
            ended = self._meetings.finish("a batch", batch is _END)
            if all(ended):
                return
            if any(ended):
                raise _Stop(
                    f"rank {ended.index(True)} has no batch for step {self.verdict.steps}, and "
                    f"rank {ended.index(False)} has; give each rank as many"
                )
            yield batch

    def _step(self, batch: Any) -> bool:
        goes_on = super()._step(batch)
        # Where a rank stops the others, the verdict has its reason.
        return all(self._meetings.finish("a step", goes_on))

    def _prepare(self) -> list[Start]:
        with Gate(self._meetings):
            return super()._prepare()

    def _take(self, step: Callable[[], Run]) -> Run:
        with Gate(self._meetings):
            return races.watched(step)

    def _in_turn(self, run: RunSide, batch: Any, mode: Mode) -> list[Run]:
        meetings, names = self._meetings, self._known_names()
        shards = mode.ranks = Shards(meetings)
        # Two step functions may differ in little more than no_sync().
        mode.lockstep = True
        leaves = batches.leaves_of(batch)
        self.is_amid_a_step = True
        first = run(LEADER, None, batch)
        first.is_part = True
        self._generators.rewind(first)
        word = leaves, self._peers, _pieces(first), parts_of(first, names), bool(first.error)
        told = meetings.finish("the candidate", word, _has_raised(first))
        given, peers, pieces, parts, raised = map(list, zip(*told, strict=True))
        self.is_amid_a_step = any(raised)
        layout = _layout(given, peers)
        given, pieces = ([each[at] for at in layout.firsts()] for each in (given, pieces))
        if any(raised):
            first.error = first.error or Abandoned()
        sizes = list(map(batches.examples_in, given))
        shards.begin(names.by_key(LEADER, first), parts, layout, sizes)
        try:
            whole = batches.joined(batch, given, pieces)
        except batches.Unjoinable as error:
            raise _Stop(str(error)) from error
        second = run(FOLLOWER, first, whole)
        meetings.finish("the reference", raised=_has_raised(second))
        shards.apart = references.apart(meetings, second, names)
        shards.narrow([second, first], names)
        if isinstance(second.error, (Abandoned, OutOfStep)):
            second.error, second.failure = None, f"the reference cannot go on: {second.error}"
        if not (first.error or second.error):
            second.failure = second.failure or _why_cut_otherwise(second, first, shards)
            second.failure = second.failure or references.why_not_alone(second)
        return [second, first]

    def _review(self, runs: list[Run], mode: Mode) -> Review:
        assert isinstance(mode.ranks, Shards)
        names = self._known_names()
        return RankReview(
            self._moments, mode.ranks, self._steppers, runs, names, self._memory, mode
        )


def _has_raised(run: Run) -> bool:
    return run.error is not None and not isinstance(run.error, (Abandoned, OutOfStep))


def _pieces(run: Run) -> list[int]:
    """The examples in each call of the model."""
    sizes = []
    for number in range(1, run.counts.get(ROOT, 0) + 1):
        suffix = numbered("", number)
        shapes = (
            each.shape()
            for each in run.points
            if each.owner == ROOT and each.at_border and each.phase == Phase.FORWARD and each.ref
            if "".join(each.name.partition("#")[1:]) == suffix
        )
        sizes.append(next((shape[0] for shape in shapes if shape), 0))
    return sizes


def _layout(given: list[list[Any]], peers: list[set[int]]) -> Layout:
    """Under tensor parallelism, the ranks that bring the same batch work on it together."""
    firsts = [
        next(other for other in sorted(peers[rank]) if batches.are_equal(given[other], own))
        for rank, own in enumerate(given)
    ]
    numbers = [sorted(set(firsts)).index(each) for each in firsts]
    places = [numbers[:rank].count(each) for rank, each in enumerate(numbers)]
    return Layout(numbers, places, len({min(each) for each in peers}))


def _why_cut_otherwise(reference: Run, candidate: Run, shards: Shards) -> str:
    calls = [each.counts.get(ROOT, 0) for each in (reference, candidate)]
    outputs = (p for p in reference.points if p.owner == ROOT and p.at_border and p.required)
    if calls[0] == calls[1] and (
        calls[0] <= 1 or all(f"{ROOT}/{each.name}" in shards.fits for each in outputs)
    ):
        return ""
    return (
        "the reference's step cuts the ranks' examples into other micro-batches than they do; make "
        "each batch a list of its micro-batches, and call the model once for each"
    )
