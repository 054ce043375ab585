"""Records the calls of a step in dygraph mode."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from qparity._calls.masks import Masks
from qparity._errors import first_line
from qparity._keys import LOSS
from qparity._native import Phase
from qparity._paddle import dialect, lines, operators, ops, tensors
from qparity._paddle.execution import Execution
from qparity._paddle.gradients import Applied, Entry
from qparity._paddle.patches import Patches, Wrapped
from qparity._paddle.storages import Storages, memory_of
from qparity._trace import ITEM, Call, Leak, Line, Origin, Place, Point, Ref, Run, Version


@dataclasses.dataclass(eq=False)
class Visit:
    """One call of a layer. The outermost stands for the step's own code."""

    path: str
    number: int = 1
    caller: Visit | None = None
    inputs: dict[str, Any] = dataclasses.field(default_factory=dict)
    outputs: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def depth(self) -> int:
        return 0 if self.caller is None else self.caller.depth + 1

    def is_within(self, outer: Visit) -> bool:
        return self is outer or (self.caller is not None and self.caller.is_within(outer))


@dataclasses.dataclass
class Border:
    """A visit begins or ends."""

    visit: Visit
    leaving: bool


class Recorder:
    def __init__(self, run: Run) -> None:
        # While it is set, Paddle's functions are ours to use.
        self.busy = False
        self.patches = Patches()
        self.storages = Storages()
        # What happens, in its order. None while a backward pass does what nobody asked to see.
        self.events: list[Any] | None = []
        self.tape: list[Entry] = []
        # The values from which a gradient flows on to something that is compared.
        self.needed: set[Version] = set()
        self.visit = Visit(LOSS)
        # The visit in which each call was made, or each program run.
        self.visits: dict[Any, Visit] = {}
        self.phase = Phase.FORWARD
        # In its default mode, to_static may leave some code to dygraph mode, unseen.
        self.has_gaps = False
        self.masks: Masks | None = None
        self.run = run
        # For the calls that have no line of their own.
        self.line: Line | None = None
        # What is to run in place of a dropout that takes the other side's mask.
        self._instead: Wrapped | None = None

    def place(self) -> Place:
        line = lines.users_line(sys._getframe(1)) or self.line
        return Place(self.visit.path, self.phase, line)

    @contextlib.contextmanager
    def unseen(self, what: str) -> Iterator[None]:
        """For work of ours. After an error in it the step runs on, to no verdict."""
        was, self.busy = self.busy, True
        try:
            yield
        except Exception as error:
            reason = first_line(error)
            self.run.failure = self.run.failure or (
                f"{what} in {self.visit.path} could not be recorded ({reason})"
            )
        finally:
            self.busy = was

    def is_on(self) -> bool:
        return self.events is not None and not self.run.failure and paddle.in_dynamic_mode()

    def note(self, event: Call | Execution) -> None:
        if self.events is not None:
            self.events.append(event)
            self.visits[event] = self.visit

    def flows(self, tensor: Any, ref: Any) -> bool:
        return isinstance(ref, Ref) and not tensor.stop_gradient and ref.version in self.needed

    def plainly(self, name: str, function: Wrapped, args: Any, kwargs: Any) -> Any:
        self.busy = True
        try:
            return function(*args, **kwargs)
        except Exception as error:
            self.run.error, self.run.error_place, self.run.error_op = error, self.place(), name
            raise
        finally:
            self.busy = False

    def op(self, form: operators.Form, function: Wrapped, args: Any, kwargs: Any) -> Any:
        if not self.is_on():
            return function(*args, **kwargs)
        finish, name, self._instead = None, "", None
        with self.unseen("an op"):
            op, own = form(args)
            name = ops.PREFIX + op.name
            if op is operators.STORE:
                finish = self._storing(*own)
            elif op is ops.MOVE and own and not kwargs:
                finish = self._moving(own[0])
            else:
                finish = self._calling(op, own, kwargs)
        result = self.plainly(name, self._instead or function, args, kwargs)
        if finish is not None and result is not NotImplemented:
            with self.unseen(name):
                finish(result)
        return result

    def _storing(self, target: Any, source: Any) -> Callable[[Any], None]:
        memory = memory_of(target) if tensors.has_values(target) else None
        moving = self._moving(source)

        def finish(_: Any) -> None:
            if memory is not None:
                self.storages.forget(memory)
            moving(target)

        return finish

    def _moving(self, source: Any) -> Callable[[Any], None]:
        ref = self.storages.ref(source) if tensors.is_tensor(source) else None

        def finish(result: Any) -> None:
            if isinstance(ref, Ref) and tensors.has_values(result):
                if (tensors.shape_of(ref), source.dtype) == (tuple(result.shape), result.dtype):
                    self.storages.bind(result, ref)

        return finish

    def _calling(self, op: ops.Op, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        given = list(filter(tensors.is_tensor, ops.flattened([*args, *kwargs.values()])))
        if not all(each.is_dense() for each in given):
            self.storages.blind |= not all(each.stop_gradient for each in given)
            return None
        operands: list[Any] = []

        def ref_of(tensor: Any) -> Any:
            if isinstance(ref := self.storages.ref(tensor), Ref):
                operands.append(tensor)
            return ref

        types = [each.dtype for each in given] or [
            each for each in args if type(each) is paddle.dtype
        ]
        single = paddle.float64 not in types
        named = {name: ops.plain(each, ref_of, single) for name, each in kwargs.items()}
        by_name, operands = operands, []
        call = dialect.new_call(op, ops.plain(args, ref_of, single), named, self.place())
        operands += by_name
        flowing = paddle.is_grad_enabled() and self.phase == Phase.FORWARD
        pairs = enumerate(zip(operands, ops.refs_in(call), strict=True)) if flowing else ()
        wanted = tuple(at for at, each in pairs if self.flows(*each))
        mask = dialect.coming_mask(call)
        if mask is not None and self.masks is not None:
            self._instead = dialect.with_their_mask(call, mask, self.masks)
        memories = [memory_of(each) for each in operands] if op.writes else []

        def finish(result: Any) -> None:
            results = [args[0]] if op.name == "set_value_" else list(ops.flattened(result))
            made, values, changed = dialect.take_results(call, results, operands, mask)
            for at in changed:
                self.storages.forget(memories[at])
            pairs = [(operands[at], ref) for at, ref in changed.items()]
            pairs += [(each, ref) for each, ref in zip(results, values, strict=False) if ref]
            for tensor, ref in pairs:
                self.storages.bind(tensor, ref)
            self.note(made)
            flows = {ref.version for tensor, ref in pairs if not tensor.stop_gradient}
            if wanted and flows and made.outputs:
                self.needed |= flows
                self.tape.append(Applied(made, wanted[:1] if "fake_" in op.name else wanted))
            self.storages.blind |= bool(wanted and flows and not made.outputs)

        return finish

    def constant(self, function: Wrapped, args: Any, kwargs: Any) -> Any:
        if not self.is_on():
            return function(*args, **kwargs)
        result = self.plainly("", function, args, kwargs)
        with self.unseen("to_tensor"):
            leaks = self.run.leaks
            computed = any(each.may_reach(self.visit.path, 0) for each in leaks)
            computed |= any(map(tensors.is_tensor, ops.flattened([*args, *kwargs.values()])))
            if tensors.has_values(result) and self.storages.known(result) is None:
                origin = Origin.OUTSIDE if computed else Origin.GIVEN
                self.storages.bind(result, tensors.copy_of(result, origin))
        return result

    def leak(self, function: Wrapped, args: Any, kwargs: Any) -> Any:
        if self.events is not None and self.is_on() and self.phase != Phase.OPTIMIZER:
            with self.unseen("numpy()"):
                ref = self.storages.ref(args[0])
                if isinstance(ref, Ref):
                    ref.version.touched = True
                # A flag or a count is the same in a replay.
                if isinstance(ref, Ref) and (ref.dtype.eps or ref.version.size > 1):
                    point = Point(self.visit.path, ITEM, True, self.phase, ref, 0)
                    self.run.leaks.append(Leak(self.place(), 0, point))
                    self.events.append(self.run.leaks[-1])
                elif isinstance(ref, Ref):
                    self.run.flags.append(ref.version)
        return function(*args, **kwargs)
