"""Takes a static program op by op, with Paddle's own kernels, and puts down a call for each."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from qparity._paddle import dialect, lines, ops, tensors
from qparity._paddle.evaluate import REFUSALS
from qparity._paddle.gradients import backward_call
from qparity._paddle.lines import Frame
from qparity._paddle.programs import FEED, FETCH, Block, Instruction, kernel_of
from qparity._trace import Call, Origin, Place, Ref, Version
from qparity._types import dtype_named

_IGNORED = ("pd_op.fetch", "pd_op.print", "pd_op.assert")


def _extreme(name: str, x: Any, axis: int, keepdim: bool, flatten: bool, dtype: Any) -> Any:
    return getattr(paddle, name)(x, None if flatten else axis, keepdim, dtype)


# Their bindings take other arguments than the ops, and abort the process on a wrong one.
_BINDINGS = {name: functools.partial(_extreme, name) for name in ("argmax", "argmin")}


class Unsupported(Exception):
    """Dygraph mode has no kernel for an op."""


class Failed(Exception):
    """An op refuses its operands."""


@dataclasses.dataclass(eq=False)
class Variable:
    """Ops that work in place give the variable that they were given."""

    # A Ref; or None if it was never computed; or for a constant that no op has needed as a
    # tensor so far, the instruction that makes it.
    value: Any
    # The step that has computed it, if its kernel does not hand it out.
    withheld_by: Step | None = None


@dataclasses.dataclass
class Step:
    """A call, and what the program says of it."""

    call: Call
    frames: list[Frame]
    # By name, each a list of values.
    operands: dict[str, list[Ref | None]] = dataclasses.field(default_factory=dict)
    results: dict[str, list[Ref | None]] = dataclasses.field(default_factory=dict)
    # Inside a PyLayer's backward pass.
    inner: bool = False
    # Its results have stop_gradient set.
    stopped: bool = False

    def __post_init__(self) -> None:
        self.call.in_graph = True


def _refs(value: Any) -> list[Ref | None]:
    return [each if isinstance(each, Ref) else None for each in ops.flattened(value)]


class Interpreter:
    def __init__(self, feeds: dict[str, Ref | None], place: Place) -> None:
        self.named: dict[str, Any] = {name: Variable(ref) for name, ref in feeds.items()}
        self.steps: list[Step] = []
        # Those of the forward program, while the backward program runs.
        self.forward: list[Step] = []
        # The ops that stop a value's gradient, which make no call.
        self.detached: dict[Version, list[Instruction]] = {}
        self.place = place
        self._values: dict[int | None, Any] = {None: None}
        self._inner = False
        # The default translator turns a Python integer that it has seen change into an input.
        self._numbers = {
            ref.version
            for ref in filter(None, feeds.values())
            if ref.version.origin == Origin.OUTSIDE and not (tensors.shape_of(ref) or ref.dtype.eps)
        }
        self._special: dict[str, Callable[[Instruction, list[Any]], list[Any]]] = {
            FEED: lambda op, _: [self.named.get(op.attributes["parameter_name"], Variable(None))],
            "pd_op.data": lambda op, _: [self.named[op.attributes["name"]]],
            "pd_op.feed": lambda op, _: [self.named[op.attributes["name"]]],
            FETCH: self._fetch,
            "builtin.combine": lambda _, given: [given],
            "builtin.split": lambda _, given: given[0],
            "builtin.slice": lambda op, given: [given[0][op.attributes["index"]]],
            "pd_op.full": lambda op, _: [Variable(op)],
            "pd_op.full_int_array": lambda op, _: [Variable(op)],
            "pd_op.assign": lambda _, given: [Variable(given[0].value)],
            "pd_op.share_data_": self._detach,
            "pd_op.assign_out_": self._store,
            "pd_op.shape": self._shape,
            "pd_op.shape64": self._shape,
            "pd_op.if": lambda op, given: self.run(op.blocks[not self._holds(given[0])]),
            "pd_op.while": self._loop,
            "pd_op.pylayer": self._custom,
            "cf.stack_create": lambda *_: [[]] * 3,
            "cf.tuple_push": self._push,
            "cf.tuple_pop": lambda _, given: given[0].pop(),
            "cf.has_elements": lambda _, given: [bool(given[0])],
            **dict.fromkeys(_IGNORED, lambda _, given: given),
        }

    def run(self, block: Block, arguments: list[Any] | None = None) -> list[Any]:
        """Gives what the block yields."""
        self._values.update(zip(block.arguments, arguments or (), strict=False))
        for op in block.instructions:
            given = [self._values.get(each) for each in op.operands]
            if op.name == "cf.yield":
                return given
            results = self._special.get(op.name, self._kernel)(op, given)
            self._values.update(zip(op.results, results, strict=False))
            self._values[None] = None
        return []

    def ref(self, variable: Any) -> Any:
        if isinstance(variable, list):
            return tuple(map(self.ref, variable))
        if variable is not None and isinstance(op := variable.value, Instruction):
            if op.name == "pd_op.full":
                variable.value = self._kernel(op, [])[0].value
            else:
                array = np.array(op.attributes["value"], np.int64)
                variable.value = tensors.leaf(array, dtype_named("int64"), Origin.GIVEN)
        return None if variable is None else variable.value

    def _setting(self, variable: Any) -> Any:
        """Of an operand that stands for an attribute. Shapes and axes are taken as they are."""
        if isinstance(variable, list):
            return tuple(ops.flattened([self._setting(each) for each in variable]))
        if variable is not None and isinstance(op := variable.value, Instruction):
            number = op.attributes["value"]
            if op.name != "pd_op.full" or tensors.dtype_of(op.attributes["dtype"]).eps:
                return number
            return int(number)
        ref = self.ref(variable)
        if ref is not None and ref.version in self._numbers:
            return tensors.content(ref).item()
        return ref if ref is None or ref.dtype.eps else tensors.content(ref).tolist()

    def _place_of(self, op: Instruction) -> Place:
        return self.place._replace(line=lines.line_among(op.frames))

    def _fail(self, op: Instruction, call: Call | None, why: str) -> Failed:
        stand_in = ops.Op(op.name.removeprefix(ops.PREFIX), print)
        call = call or dialect.new_call(stand_in, (), {}, self._place_of(op))
        self.steps.append(Step(call, op.frames))
        return Failed(why)

    def _kernel(self, op: Instruction, given: list[Any]) -> list[Any]:
        if not op.order:
            raise Unsupported(op.name)
        variables = dict(zip(op.inputs, given, strict=True))
        short = op.name.removeprefix(ops.PREFIX)
        withheld = (each.withheld_by for each in ops.flattened(given) if isinstance(each, Variable))
        if short.endswith("_grad") and (
            (forward := next(filter(None, withheld), None)) or op.lengths or not kernel_of(short)
        ):
            return self._from_forward(op, variables, forward or self._forward_of(op, variables))
        named = {
            name: self._setting(each) if name in op.settings else self.ref(each)
            for name, each in variables.items()
        }
        types = [each.dtype for each in _refs(list(named.values())) if each and each.dtype.eps]
        if "dtype" in op.attributes and not types:
            types = [ops.plain(op.attributes["dtype"], repr, False)]
        single = dtype_named("float64") not in types
        args = tuple(ops.plain((op.attributes | named)[name], repr, single) for name in op.order)
        kernel = ops.op_named(kernel_of(short), _BINDINGS.get(short))
        call = dialect.new_call(
            dataclasses.replace(kernel, arguments=op.order), args, {}, self._place_of(op)
        )
        before = ops.refs_in(call)
        try:
            call, values, changed = dialect.run(call)
        except REFUSALS as error:
            raise self._fail(op, call, str(error)) from error
        results = self._results(op, values, given, {before[at]: new for at, new in changed.items()})
        step = Step(call, op.frames, {name: _refs(each) for name, each in named.items()})
        made = dict(zip(op.outputs, results, strict=False))
        step.results = {name: _refs(self.ref(each)) for name, each in made.items()}
        step.inner = self._inner
        kept = {*changed.values(), *ops.flattened(list(step.results.values()))}
        call.made = [(at, ref) for at, ref in call.made if ref in kept]
        call.outputs = [ref.version for _, ref in call.made]
        if call.reads and self._numbers.issuperset(call.reads):
            for version in call.outputs:
                version.call, version.origin = None, Origin.GIVEN
            self._numbers.update(call.outputs)
            return results
        self.steps.append(step)
        flags = op.attributes.get("stop_gradient", ())
        step.stopped = bool(flags) and all(flags)
        for variable in filter(None, list(ops.flattened(results))[len(values) :]):
            variable.withheld_by = step
        return results

    def _forward_of(self, op: Instruction, variables: dict[str, Any]) -> Step:
        """The one that has this gradient op's settings, and the values that it reads."""
        read = {
            name: _refs(self.ref(each))
            for name, each in variables.items()
            if name not in op.settings and not name.endswith("_grad")
        }
        shapes = [
            tensors.shape_of(each) for each in _refs(self.ref(variables.get("out_grad"))) if each
        ]
        for step in reversed(self.forward):
            own = step.operands | step.results
            if f"{step.call.name.removesuffix('_')}_grad" != op.name:
                continue
            settings = {
                name: each for name, each in ops.named(step.call).items() if name in op.attributes
            }
            if (
                all(own.get(name) == each for name, each in read.items())
                and all(
                    each == ops.plain(op.attributes[n], repr, isinstance(each, float))
                    for n, each in settings.items()
                )
                and (read or shapes == [tensors.shape_of(ref) for _, ref in step.call.made])
            ):
                return step
        raise Unsupported(op.name)

    def _from_forward(self, op: Instruction, variables: dict[str, Any], forward: Step) -> list[Any]:
        """For a gradient op that dygraph mode cannot run, or whose operand it withholds."""
        ends = {
            at: gradient
            for at, made in forward.call.made
            for name, results in forward.results.items()
            if made in results and (gradient := self.ref(variables.get(f"{name}_grad")))
        }
        # Among the call's operands, in their order.
        names = [
            name
            for name in forward.call.op.arguments
            for each in forward.operands.get(name, ())
            if each
        ]
        made = (name for name, result in zip(op.outputs, op.results, strict=True) if result)
        wanted = [at for name in made for at, each in enumerate(names) if f"{each}_grad" == name]
        if not ends or not wanted:
            raise Unsupported(op.name)
        call, values, _ = dialect.run(backward_call(forward.call, tuple(wanted), ends))
        results = {
            name: [
                each for at, each in zip(wanted, values, strict=True) if f"{names[at]}_grad" == name
            ]
            for name in op.outputs
        }
        self.steps.append(Step(call, op.frames, {"out_grad": [*ends.values()]}, results))
        return [
            [*map(Variable, refs)] if index in op.lengths else Variable(next(iter(refs), None))
            for index, refs in enumerate(results.values())
        ]

    def _results(
        self, op: Instruction, values: list[Ref | None], given: list[Any], changed: dict[Ref, Ref]
    ) -> list[Any]:
        written: dict[Ref | None, Variable] = {}
        for variable in filter(None, ops.flattened(given)):
            if isinstance(variable.value, Ref) and variable.value in changed:
                variable.value = changed.pop(variable.value)
                written[variable.value] = variable
        waiting = (written.get(each) or Variable(each) for each in values)
        results: list[Any] = []
        for index, result in enumerate(op.results):
            made = [next(waiting, Variable(None)) for _ in range(op.lengths.get(index, 1))]
            results.append(None if result is None else made if index in op.lengths else made[0])
        return results

    def _fetch(self, op: Instruction, given: list[Any]) -> list[Any]:
        self.named[op.attributes["output_name"]] = given[0]
        return []

    def _detach(self, op: Instruction, given: list[Any]) -> list[Any]:
        if isinstance(given[0].value, Ref):
            self.detached.setdefault(given[0].value.version, []).append(op)
        return given

    def _store(self, op: Instruction, given: list[Any]) -> list[Any]:
        if self.ref(given[0]) is None:
            raise self._fail(op, None, "it reads a result that no op has computed")
        given[1].value = given[0].value
        return [given[1]]

    def _shape(self, op: Instruction, given: list[Any]) -> list[Any]:
        dtype = dtype_named("int64" if op.name.endswith("64") else "int32")
        shape = np.array(tensors.shape_of(self.ref(given[0])), dtype.name)
        return [Variable(tensors.leaf(shape, dtype, Origin.GIVEN))]

    def _holds(self, condition: Any) -> bool:
        return (
            condition
            if isinstance(condition, bool)
            else bool(tensors.content(self.ref(condition)).all())
        )

    def _push(self, _: Instruction, given: list[Any]) -> list[Any]:
        given[0].append(
            [
                dataclasses.replace(each) if isinstance(each, Variable) else each
                for each in given[1:]
            ]
        )
        return []

    def _loop(self, op: Instruction, given: list[Any]) -> list[Any]:
        while self._holds(given[0]):
            given = self.run(op.blocks[0], given[1:])
        return given[1:]

    def _custom(self, op: Instruction, given: list[Any]) -> list[Any]:
        """Its results get a version of their own, so that a gradient can be told to be theirs."""
        inputs = [each if isinstance(each, Variable) else None for each in given]
        operands = {"x": _refs([self.ref(each) for each in inputs])}
        outer, self._inner = self._inner, True
        results = [self.ref(each) for each in self.run(op.blocks[0])]
        self._inner = outer
        copies = [
            each and tensors.leaf(tensors.content(each), each.dtype, None) for each in results
        ]
        for result, copy in zip(results, copies, strict=True):
            if copy is not None:
                call = dialect.move(result, copy, self._place_of(op))
                self.steps.append(Step(call, op.frames, operands, {"x_grad": copies}))
        return list(map(Variable, copies))
