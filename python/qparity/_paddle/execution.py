"""One run of a static program by Paddle's executor, and the calls that it stands for.

The program is left as it is. Its calls are made again afterwards, from the values that it was fed,
and what the executor really gave is tied to their results.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle

from qparity._arrays import Array
from qparity._native import Phase
from qparity._paddle import dialect, lines, ops, tensors
from qparity._paddle.gradients import Gradients, Share
from qparity._paddle.interpreter import Failed, Interpreter, Step, Unsupported, Variable
from qparity._paddle.programs import Program
from qparity._trace import Call, Origin, Place, Ref, Version

# The ops whose gradient is not named after them.
_GRADIENT_OPS = {"scale": "scale", "cast": "cast", "flip": "flip", "unbind": "stack"}
_GRADIENT_OPS |= dict.fromkeys(("split", "split_with_num"), "concat")


@contextlib.contextmanager
def _drawing_from(state: Any) -> Iterator[None]:
    now = paddle.get_rng_state()
    paddle.set_rng_state(state)
    try:
        yield
    finally:
        paddle.set_rng_state(now)


@dataclasses.dataclass(eq=False)
class Execution:
    program: Callable[[], Program]
    place: Place
    random_state: Any
    # Inputs and parameters, as it found them and as it left them.
    feeds: list[Ref | None]
    after: list[Ref | None] = dataclasses.field(default_factory=list)
    outputs: list[Ref | None] = dataclasses.field(default_factory=list)
    output_gradients: dict[int, Ref] = dataclasses.field(default_factory=dict)
    raised: bool = False

    def __post_init__(self) -> None:
        self.steps: list[Step] = []
        # The calls that hand a result to the executor's version of it.
        self.ties: list[Call] = []
        # The op that fails, if the executor raised an error.
        self.failing: Call | None = None
        # Why the calls do not stand for all that the executor did.
        self.doubt = ""
        # By the calls' version of it, each value that the executor gave.
        self.results: dict[Version, Ref] = {}
        self.astray: dict[Version, Call | None] = {}
        self._interpreter: Interpreter | None = None

    def forward(self, originals: dict[Version, Array]) -> list[Call]:
        """`originals` has what the executor gave, where the reference has adopted another value."""
        program = self.program()
        interpreter = Interpreter(dict(zip(program.feeds, self.feeds, strict=False)), self.place)
        variables = [interpreter.named[name] for name in program.feeds]
        try:
            with _drawing_from(self.random_state):
                interpreter.run(program.forward)
                results = [interpreter.ref(interpreter.named.get(n or "")) for n in program.outputs]
        except (Failed, Unsupported) as error:
            if not self.raised or isinstance(error, Unsupported):
                self.doubt = _why(error, interpreter)
                for feed in filter(None, self.feeds):
                    feed.version.touched = True
                return []
            self.failing = interpreter.steps[-1].call
        self.steps, interpreter.steps = interpreter.steps, []
        interpreter.forward = self.steps
        if not self.raised:
            self._interpreter = interpreter
            results += [each.value for each in variables]
            for result, real in zip(results, [*self.outputs, *self.after], strict=True):
                self._tie(result, real, originals)
        return [step.call for step in self.steps] + self.ties

    def detaches_in(self, module: Any, value: Ref) -> bool:
        """Whether a layer of this one's class stops the value's gradient."""
        for op in self._interpreter.detached.get(value.version, ()) if self._interpreter else ():
            named = re.search(r"(\w+?)(_\d+)?/$", op.attributes.get("struct_name", ""))
            if op.frames and any(lines.lies_in_forward(each, module) for each in op.frames):
                return True
            if not op.frames and named and named[1] == type(module).__name__:
                return True
        return False

    def draws(self) -> int:
        calls = (step.call for step in self.steps)
        return sum(call.op.draws or call.op == ops.DROPOUT for call in calls)

    def _tie(self, result: Ref | None, real: Ref | None, originals: dict[Version, Array]) -> None:
        if result is None or real is None or result is real:
            return
        self.results[result.version] = real
        given = real
        if real.version in originals:
            given = tensors.leaf(
                originals[real.version].reshape(tensors.shape_of(real)), real.dtype, None
            )
        if not tensors.is_near(result, given):
            self.doubt = "the executor's results are not what the program's ops give one by one"
            readers = (step.call for step in self.steps if result.version in step.call.reads)
            self.astray[real.version] = result.version.call or next(readers, None)
        elif real not in self.feeds:
            self.ties.append(dialect.move(result, real, self.place))

    def backward(self, gradients: Gradients) -> None:
        for index, real in self.output_gradients.items():
            if (output := self.outputs[index]) is not None:
                gradients.tie(output, real)
        if (interpreter := self._interpreter) is None or not self.output_gradients:
            return
        program, labels = self.program(), _Labels(self.steps, gradients)
        for index, name in enumerate(program.output_gradients):
            if name is not None and (output := self.outputs[index]) is not None:
                zeros = np.zeros_like(tensors.content(output))
                given = self.output_gradients.get(index)
                given = given or tensors.leaf(zeros, output.dtype, Origin.GIVEN)
                interpreter.named[name] = Variable(given)
                labels.add(
                    given, interpreter.ref(interpreter.named[program.outputs[index] or ""]), None
                )
        interpreter.place = self.place._replace(phase=Phase.BACKWARD)
        try:
            interpreter.run(program.backward)
            results = [
                interpreter.ref(interpreter.named.get(n or "")) for n in program.feed_gradients
            ]
        except (Failed, Unsupported) as error:
            self.doubt = _why(error, interpreter)
            gradients.blind = gradients.astray = True
            return
        labels.follow(interpreter.steps)
        for feed, result in zip(self.feeds, results, strict=False):
            if feed is not None and result is not None:
                gradients.add(feed, result, None)


def _why(error: Exception, interpreter: Interpreter) -> str:
    name = str(error) if isinstance(error, Unsupported) else interpreter.steps[-1].call.name
    return f"the program's {name} cannot be run on its own"


class _Labels:
    """Whose gradient each value of a backward program is. The program does not say."""

    def __init__(self, forward: list[Step], gradients: Gradients) -> None:
        self._steps = {step.call: step for step in forward}
        self._waiting = [step for step in forward if not step.inner]
        self._gradients = gradients
        self._labels: dict[Version, tuple[Ref, Share | None]] = {}

    def add(self, gradient: Ref, value: Ref, reader: Call | None) -> None:
        shares = self._gradients.shares[value.version]
        shares.append(Share(reader, gradient))
        self._labels[gradient.version] = value, shares[-1]
        self._gradients.totals[value.version] = gradient

    def follow(self, steps: list[Step]) -> None:
        unplaced: list[Call] = []
        for step in steps:
            unplaced.append(self._gradients.keep(step.call, None))
            if not step.inner and (forward := self._label(step)) is not None:
                self._gradients.forward_of |= dict.fromkeys(unplaced, forward)
                unplaced = []

    def _label(self, step: Step) -> Call | None:
        """Gives the forward call that the step belongs to."""
        operands = ops.flattened(list(step.operands.values()))
        given = [self._labels[r.version] for r in operands if r and r.version in self._labels]
        if not given:
            return None
        value, share = given[0]
        if (forward := self._forward_of(step, value)) is not None:
            in_order = itertools.chain(forward.operands.values(), itertools.repeat([]))
            for (name, results), otherwise in zip(step.results.items(), in_order, strict=False):
                values = forward.operands.get(name.removesuffix("_grad"), otherwise)
                for result, each in zip(results, values, strict=False):
                    if result and each and result.version.call is step.call:
                        self.add(result, each, forward.call)
            return forward.call
        # It sums a value's gradients, or changes one on its way.
        summing = len(given) > 1
        for _, result in step.call.made:
            self._labels[result.version] = value, None if summing else share
            self._gradients.totals[value.version] = result
            if share is not None and not summing:
                share.gradient = result
        reader = share.reader if share is not None else None
        return reader or value.version.call

    def _forward_of(self, step: Step, value: Ref) -> Step | None:
        def fits(forward: Step) -> bool:
            if ops.MOVE in (step.call.op, forward.call.op):
                return bool(step.call.op == forward.call.op)
            name = forward.call.op.name.removesuffix("_")
            return step.call.op.name in (f"{name}_grad", _GRADIENT_OPS.get(name))

        maker = value.version.call
        found = self._steps.get(maker) if maker is not None else None
        if found is None or not fits(found):
            # An op in between has a gradient that goes by another name.
            lost = step.call.op.name.endswith("_grad")
            found = next((each for each in reversed(self._waiting) if lost and fits(each)), None)
        self._waiting = [each for each in self._waiting if each is not found]
        return found
