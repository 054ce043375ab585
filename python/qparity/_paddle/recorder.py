"""Records the calls of a step in dygraph mode, and each run of a static program."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle

from qparity._calls.masks import Masks
from qparity._keys import LOSS
from qparity._native import Phase
from qparity._paddle import dialect, lines, operators, ops, programs, tensors
from qparity._paddle.execution import Execution
from qparity._paddle.gradients import Applied, Custom, Entry
from qparity._paddle.patches import Patches, Wrapped
from qparity._paddle.storages import Storages, memory_of
from qparity._trace import ITEM, Call, Leak, Line, Origin, Place, Point, Ref, Run, Version
from qparity._types import dtype_named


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
    def __init__(self, run: Run, layer: Callable[..., Any], cache: dict[int, Any]) -> None:
        """`layer` stands in for the call of a layer. `cache` keeps programs from step to step."""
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
        self.layer = layer
        self.masks: Masks | None = None
        self._run, self._cache = run, cache
        self._line: Line | None = None
        self._customs: dict[int, tuple[Any, Custom]] = {}
        self._opening: Custom | None = None
        # What runs in place of the op at hand.
        self._instead: Wrapped | None = None
        self._undo: list[Callable[[], object]] = []

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._customs.clear()
        self.storages.close()

    def place(self) -> Place:
        line = lines.users_line(sys._getframe(1)) or self._line
        return Place(self.visit.path, self.phase, line)

    @contextlib.contextmanager
    def unseen(self, what: str) -> Iterator[None]:
        """For work of ours. After an error in it the step runs on, to no verdict."""
        was, self.busy = self.busy, True
        try:
            yield
        except Exception as error:
            reason = f"{type(error).__name__}: {error}".partition("\n")[0]
            self._run.failure = self._run.failure or (
                f"{what} in {self.visit.path} could not be recorded ({reason})"
            )
        finally:
            self.busy = was

    def _is_on(self) -> bool:
        return self.events is not None and not self._run.failure and paddle.in_dynamic_mode()

    def _note(self, event: Call | Execution) -> None:
        if self.events is not None:
            self.events.append(event)
            self.visits[event] = self.visit

    def _flows(self, tensor: Any, ref: Any) -> bool:
        return isinstance(ref, Ref) and not tensor.stop_gradient and ref.version in self.needed

    def _plainly(self, name: str, function: Wrapped, args: Any, kwargs: Any) -> Any:
        self.busy = True
        try:
            return function(*args, **kwargs)
        except Exception as error:
            self._run.error, self._run.error_place, self._run.error_op = error, self.place(), name
            raise
        finally:
            self.busy = False

    # Ops

    def op(self, form: operators.Form, function: Wrapped, args: Any, kwargs: Any) -> Any:
        if not self._is_on():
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
        result = self._plainly(name, self._instead or function, args, kwargs)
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
        wanted = tuple(at for at, each in pairs if self._flows(*each))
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
            self._note(made)
            flows = {ref.version for tensor, ref in pairs if not tensor.stop_gradient}
            if wanted and flows and made.outputs:
                self.needed |= flows
                self.tape.append(Applied(made, wanted[:1] if "fake_" in op.name else wanted))
            self.storages.blind |= bool(wanted and flows and not made.outputs)

        return finish

    def constant(self, function: Wrapped, args: Any, kwargs: Any) -> Any:
        if not self._is_on():
            return function(*args, **kwargs)
        result = self._plainly("", function, args, kwargs)
        with self.unseen("to_tensor"):
            leaks = self._run.leaks
            computed = any(each.may_reach(self.visit.path, 0) for each in leaks)
            computed |= any(map(tensors.is_tensor, ops.flattened([*args, *kwargs.values()])))
            if tensors.has_values(result) and self.storages.known(result) is None:
                origin = Origin.OUTSIDE if computed else Origin.GIVEN
                self.storages.bind(result, tensors.copy_of(result, origin))
        return result

    def leak(self, function: Wrapped, args: Any, kwargs: Any) -> Any:
        if self.events is not None and self._is_on() and self.phase != Phase.OPTIMIZER:
            with self.unseen("numpy()"):
                ref = self.storages.ref(args[0])
                if isinstance(ref, Ref):
                    ref.version.touched = True
                # A flag or a count is the same in a replay.
                if isinstance(ref, Ref) and (ref.dtype.eps or ref.version.size > 1):
                    point = Point(self.visit.path, ITEM, True, self.phase, ref, 0)
                    self._run.leaks.append(Leak(self.place(), 0, point))
                    self.events.append(self._run.leaks[-1])
        return function(*args, **kwargs)

    # Gradients that the user's code gives

    def _renamed(self, tensor: Any, custom: Custom) -> None:
        """The tensor gets a version of its own, so that a gradient can be told to be its."""
        source = self.storages.checked(tensor)
        copy = tensors.leaf(tensors.content(source), source.dtype, None)
        self._note(dialect.move(source, copy, custom.place))
        custom.outputs.append(self.storages.bind(tensor, copy))
        if any(custom.inputs):
            self.needed.add(copy.version)

    def _inputs(self, values: Any) -> list[Ref | None]:
        found = [
            (t, self.storages.ref(t)) for t in filter(tensors.is_tensor, ops.flattened(values))
        ]
        return [ref if self._flows(tensor, ref) else None for tensor, ref in found]

    def custom_forward(self, function: Wrapped, args: Any, kwargs: Any) -> Any:
        if not self._is_on() or self.phase != Phase.FORWARD or not paddle.is_grad_enabled():
            return function(*args, **kwargs)
        custom = self._opening = Custom(self.place())
        with self.unseen("a PyLayer"):
            custom.inputs = self._inputs([*args[1:], *kwargs.values()])
        result = function(*args, **kwargs)
        with self.unseen("a PyLayer"):
            blind = self.storages.blind
            for tensor in filter(tensors.is_tensor, ops.flattened(result)):
                self._renamed(tensor, custom)
            self.storages.blind = blind
            self.tape.append(custom)
        return result

    def custom_context(self, function: Wrapped, args: Any, kwargs: Any) -> Any:
        if self._opening is not None:
            self._customs[id(args[0])], self._opening = (args[0], self._opening), None
        return function(*args, **kwargs)

    def custom_backward(self, function: Wrapped, args: Any, kwargs: Any) -> Any:
        if (known := self._customs.get(id(args[0]))) is None:
            return self._plainly("", function, args, kwargs)
        return self._giving_gradients(known[1], functools.partial(function, args[0]), *args[1:])

    def hook(self, function: Wrapped, args: Any, kwargs: Any) -> Any:
        tensor, hook = args[0], kwargs.get("hook") or args[1]
        if not self._is_on() or self.phase != Phase.FORWARD or tensor.is_leaf:
            return function(*args, **kwargs)
        custom = Custom(self.place())
        with self.unseen("a hook"):
            custom.inputs = self._inputs(tensor)
            self._renamed(tensor, custom)
            self.tape.append(custom)

        def hooked(gradient: Any) -> Any:
            result = self._giving_gradients(custom, hook, gradient)
            custom.returned = custom.given if result is None else custom.returned
            return result

        return function(tensor, hooked)

    def _giving_gradients(self, custom: Custom, function: Wrapped, *given: Any) -> Any:
        if self.phase != Phase.BACKWARD or custom.given:
            self.storages.blind = True
            return function(*given)
        outer = self.events, self.visit, self._line
        self.events, self.visit, self._line = (
            custom.calls,
            Visit(custom.place.layer),
            custom.place.line,
        )
        try:
            with self.unseen("a gradient"):
                custom.given = [
                    self.storages.rewrite(each, tensors.copy_of(each, Origin.OUTSIDE))
                    if tensors.is_tensor(each) and tensors.has_values(each)
                    else None
                    for each in given
                ]
            result = function(*given)
            with self.unseen("a gradient"):
                custom.returned = [
                    self.storages.checked(each) if tensors.is_tensor(each) else None
                    for each in ops.flattened(result)
                ]
            return result
        except Exception as error:
            if error is not self._run.error:
                self._run.error, self._run.error_place, self._run.error_op = error, self.place(), ""
            raise
        finally:
            custom.calls = [each for each in custom.calls if isinstance(each, Call)]
            self.events, self.visit, self._line = outer

    # Static programs

    def translate(self, function: Wrapped, args: Any, kwargs: Any) -> Any:
        if not paddle.jit.dy2static.program_translator.ProgramTranslator().enable_to_static:
            return function(*args, **kwargs)
        self.has_gaps |= type(args[0]).__name__ == "SymbolicStaticFunction"
        with self.patches.lifted():
            return function(*args, **kwargs)

    def closed_program(self, function: Wrapped, args: Any, kwargs: Any) -> Any:
        self._run.compiled = self.storages.blind = True
        self._run.unseen = f"the programs of Paddle {paddle.__version__} cannot be looked into"
        self._run.note = f"{self._run.unseen}, so only outputs, gradients and state were compared"
        return function(*args, **kwargs)

    def program(self, function: Wrapped, args: Any, kwargs: Any) -> Any:
        layer, inputs = args
        read = functools.partial(programs.translated, layer.program)
        program = self._cache.setdefault(id(layer.program), functools.cache(read))
        outputs: list[Any] = []

        def nesting(nest: Wrapped, flat: list[Any]) -> Any:
            outputs.extend(flat)
            return nest(flat)

        def run() -> tuple[Any, list[Any]]:
            with contextlib.ExitStack() as stack:
                for name in ("restore", "quick_restore"):
                    spy = functools.partial(nesting, getattr(layer._outputs, name))
                    setattr(layer._outputs, name, spy)
                    stack.callback(delattr, layer._outputs, name)
                return function(*args, **kwargs), outputs

        given = [
            each
            for each in paddle.utils.flatten(inputs)
            if isinstance(each, (paddle.Tensor, np.ndarray))
        ]
        return self._execute(program, [*given, *layer._params], run)

    def raw_program(self, function: Wrapped, args: Any, kwargs: Any) -> Any:
        layer, given, variant = args
        feeds = given | layer.variables()
        read = functools.partial(programs.raw, variant, list(feeds))
        program = self._cache.setdefault(id(variant), functools.cache(read))
        return self._execute(program, list(feeds.values()), lambda: (function(*args),) * 2)

    def _execute(self, program: Callable[[], programs.Program], feeds: list[Any], run: Any) -> Any:
        """`run` gives the result, and the program's outputs as a flat list."""
        self._run.compiled = True
        if not self._is_on() or self.phase != Phase.FORWARD:
            return run()[0]
        execution = Execution(program, self.place(), paddle.get_rng_state(), [])
        with self.unseen("a static program"):
            execution.feeds = list(map(self._fed, feeds))
            self._note(execution)
        execution.raised = True
        self.busy = True
        try:
            result, outputs = run()
        finally:
            self.busy = False
        execution.raised = False
        with self.unseen("a static program"):
            execution.after = list(map(self._fed, feeds))
            for index, tensor in enumerate(outputs):
                execution.outputs.append(self._output(execution, index, tensor))
            self.tape.append(execution)
        return result

    def _fed(self, tensor: Any) -> Ref | None:
        if isinstance(tensor, np.ndarray):
            return tensors.leaf(tensor.copy(), dtype_named(tensor.dtype.name), Origin.OUTSIDE)
        empty = tensor.is_dense() and not tensors.has_values(tensor)
        return None if empty else self.storages.checked(tensor)

    def _output(self, execution: Execution, index: int, tensor: Any) -> Ref | None:
        if not tensors.has_values(tensor):
            return None
        ref = self.storages.bind(tensor, tensors.copy_of(tensor, Origin.OUTSIDE))

        def take(gradient: Any) -> None:
            with self.unseen("a gradient"):
                if gradient is not None and gradient._is_initialized():
                    execution.output_gradients[index] = tensors.copy_of(gradient, Origin.OUTSIDE)

        if not tensor.stop_gradient:
            self.needed.add(ref.version)
            self._undo.append(
                functools.partial(tensor._remove_grad_hook, tensor._register_grad_hook(take))
            )
        return ref
