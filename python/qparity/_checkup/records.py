"""What a model gave as it ran freely, and where two such runs part."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from qparity import _native
from qparity._arrays import Array, is_whole, native, same
from qparity._checkup.trainee import Inputs, Trainee, digest
from qparity._errors import first_line
from qparity._keys import LOSS, ROOT, layer_of, numbered
from qparity._native import Entry, Phase
from qparity._outputs import leaves

# In bytes. Beyond it a run keeps digests, which are compared exactly.
_BUDGET = 256 << 20


@dataclasses.dataclass
class Value:
    phase: Phase
    content: Array | tuple[Any, ...]
    # What a module inside the model gives only places a difference, as its caller may drop it.
    counts: bool


@dataclasses.dataclass
class Step:
    number: int
    training: bool = True
    values: dict[str, Value] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Parting:
    step: Step
    finding: _native.Finding
    raised: bool = False


class Record:
    def __init__(self, trainee: Trainee, whole: bool, counters: bool = False) -> None:
        """With `whole` there is no budget. With `counters` those in state_dict() are results."""
        self._trainee, self._counters = trainee, counters
        self._room = np.inf if whole else _BUDGET
        self.steps: list[Step] = []
        self.error: Exception | None = None

    def train(self, number: int) -> None:
        trainee = self._trainee

        def take_gradients() -> None:
            for key, parameter in trainee.parameters().items():
                self._take(f"{key}.grad", Phase.BACKWARD, trainee.framework.gradient(parameter))

        with self._tapping(Step(number)):
            loss = trainee.step(number, take_gradients)
        self.steps[-1].training = bool(trainee.side.root.training)
        for name, value in leaves(loss, trainee.side.is_tensor):
            self._take(f"{LOSS}/{name}", Phase.FORWARD, value)
        for key, tensor in trainee.saved_tensors().items():
            self._take(f"{key}@after", Phase.END, tensor)

    def evaluate(self, number: int, calls: list[Inputs]) -> None:
        with self._tapping(Step(number, training=False)), self._trainee.evaluating(number):
            for inputs in calls:
                self._trainee.call(inputs)

    @contextlib.contextmanager
    def _tapping(self, step: Step) -> Iterator[None]:
        self.steps.append(step)
        side = self._trainee.side
        counts: collections.Counter[str] = collections.Counter()

        def leaving(path: str) -> Callable[..., None]:
            def leave(_: Any, __: Any, output: Any) -> None:
                counts[path] += 1
                parts = output if isinstance(output, (tuple, list)) else [output]
                first = [("output", each) for each in parts[:1] if side.is_tensor(each)]
                for name, value in leaves(output, side.is_tensor) if path == ROOT else first:
                    key = f"{path}/{numbered(name, counts[path])}"
                    self._take(key, Phase.FORWARD, value, counts=path == ROOT)

            return leave

        with contextlib.ExitStack() as stack:
            for path, module in side.modules().items():
                tap = self._trainee.framework.tapped(module, lambda *_: None, leaving(path))
                stack.enter_context(tap)
            yield

    def _take(self, key: str, phase: Phase, value: Any, counts: bool = True) -> None:
        if value is None:
            return
        side, framework = self._trainee.side, self._trainee.framework
        for suffix, array in (
            framework.arrays(side, value) if side.is_tensor(value) else [("", value)]
        ):
            self._room -= array.nbytes
            content = array if self._room >= 0 or array.size == 1 else digest(array)
            name, at, moment = key.partition("@")
            self.steps[-1].values[name + suffix + at + moment] = Value(phase, content, counts)

    def count(self) -> int:
        return sum(value.counts for step in self.steps for value in step.values.values())

    def parting(
        self, other: Record, rules: _native.Rules, verdict: _native.Verdict
    ) -> Parting | None:
        """The first difference in the first step that has one that counts."""
        for own, theirs in zip(self.steps, other.steps, strict=False):
            failed = other.error is not None and theirs is other.steps[-1]
            first = None
            for key in theirs.values if failed else own.values | theirs.values:
                a, b = own.values.get(key), theirs.values.get(key)
                value = a or b
                assert value is not None
                if first is not None and not value.counts:
                    continue
                if not self._counters and _is_counter(a) and _is_counter(b):
                    continue
                finding = _judged(Entry(key, layer_of(key), value.phase), a, b, rules, verdict, own)
                first = first or finding
                if finding is not None and value.counts:
                    return Parting(own, first or finding)
            if failed and other.error is not None:
                entry = Entry(f"{ROOT}/output", ROOT, Phase.FORWARD)
                said = f"the model raises {first_line(other.error)}"
                return Parting(own, worded(entry, said, own), raised=True)
        return None


def worded(entry: Entry, detail: str, step: Step) -> _native.Finding:
    finding = _native.Finding(detail)
    finding.place(step.number, step.training)
    finding.layer, finding.tensor, finding.phase = entry.layer, entry.key, entry.phase
    return finding


def _is_counter(value: Value | None) -> bool:
    """Whether anything reads it is asked apart."""
    if value is None or value.phase != Phase.END or not isinstance(value.content, np.ndarray):
        return False
    return value.content.size == 1 and is_whole(value.content)


def _judged(
    entry: Entry,
    own: Value | None,
    theirs: Value | None,
    rules: _native.Rules,
    verdict: _native.Verdict,
    step: Step,
) -> _native.Finding | None:
    a, b = (None if each is None else each.content for each in (own, theirs))
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        if same(a, b):
            return None
        return verdict.judge(rules, step.number, step.training, entry, native(a), native(b), None)
    marks = [digest(each) if isinstance(each, np.ndarray) else each for each in (a, b)]
    if marks[0] == marks[1]:
        return None
    finding = worded(entry, "only one run has it" if None in marks else "its digests differ", step)
    return None if verdict.accept(rules, entry, finding) else finding
