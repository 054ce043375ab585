"""The calls of a backward pass. Dygraph mode runs them in C++, so each is made again afterwards
from its forward call, and the gradients that Paddle really gave are tied to the results."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from typing import Any, Protocol

import paddle

from qparity._keys import numbered
from qparity._native import Phase
from qparity._paddle import dialect, ops, tensors
from qparity._paddle.evaluate import REFUSALS
from qparity._paddle.ops import Op, op_named
from qparity._paddle.quantizers import FORMULAS
from qparity._trace import Call, Place, Ref, Version

_ADD = op_named("add_n")


@dataclasses.dataclass
class Share:
    """What one call that reads a value gives to its gradient."""

    reader: Call | None
    gradient: Ref


class Entry(Protocol):
    """Of the tape: something through which gradients flow."""

    def backward(self, gradients: Gradients) -> None: ...


def backward_place(call: Call | None, otherwise: Place) -> Place:
    return (otherwise if call is None else call.place)._replace(phase=Phase.BACKWARD)


class Gradients:
    def __init__(self, outermost: Place, blind: bool) -> None:
        """With `blind`, some of the forward pass was not seen."""
        self.calls: list[Call] = []
        # A call of the backward pass has the place of this one, once that is known.
        self.forward_of: dict[Call, Call] = {}
        self.shares: dict[Version, list[Share]] = defaultdict(list)
        self.totals: dict[Version, Ref] = {}
        self.outermost, self.blind = outermost, blind
        # Whether the calls have failed to give a gradient that Paddle gave.
        self.astray = False
        self.loose: set[Version] = set()
        self._parts: dict[Version, list[Ref]] = defaultdict(list)

    def keep(self, call: Call, forward: Call | None) -> Call:
        self.calls.append(call)
        if forward is not None:
            self.forward_of[call] = forward
        return call

    def add(self, value: Ref, gradient: Ref, reader: Call | None) -> None:
        self._parts[value.version].append(gradient)
        if reader is not None:
            self.shares[value.version].append(Share(reader, gradient))

    def total(self, value: Ref) -> Ref | None:
        """Once every call that reads the value has had its turn."""
        parts = self._parts.pop(value.version, [])
        if len(parts) > 1:
            place = backward_place(value.version.call, self.outermost)
            call, (total,), _ = dialect.run(dialect.new_call(_ADD, (tuple(parts),), {}, place))
            self.keep(call, value.version.call)
            parts = [total] if total else []
        if parts:
            self.totals[value.version] = parts[0]
        return self.totals.get(value.version)

    def tie(self, value: Ref, real: Ref) -> None:
        """`real` is the value's gradient as Paddle gave it."""
        total = self.total(value)
        self.totals[value.version] = real
        if real.version.call is not None or real is total:
            return
        fits = total is not None and total.version.size == real.version.size
        near = total is not None and tensors.is_near(total, real)
        if total is None or not fits or (self.blind and not near):
            self.astray |= bool(tensors.content(real).any()) or total is not None
            return
        self.loose.update(() if near else [real.version])
        maker = total.version.call
        self.keep(dialect.move(total, real, backward_place(maker, self.outermost)), maker)


def _gradients_of(
    forward: Call, wanted: tuple[int, ...], ends: tuple[int, ...], *args: Any, **kwargs: Any
) -> Any:
    """`args` are the gradients of the results at `ends`, and then the call's own arguments."""
    given, own = args[: len(ends)], args[len(ends) :]
    operands = list(filter(tensors.is_tensor, ops.flattened([*own, *kwargs.values()])))
    operands = [each for each in operands if each.shape != [0] or each._is_initialized()]
    with paddle.enable_grad():
        for at in wanted:
            operands[at].stop_gradient = False
        # A leaf may not be changed in place.
        used = {id(each): each.clone() if forward.op.writes else each for each in operands}

        def swapped(value: Any) -> Any:
            return list(map(swapped, value)) if type(value) is list else used.get(id(value), value)

        named = {name: swapped(each) for name, each in kwargs.items()}
        results = list(ops.flattened(forward.op.function(*swapped(list(own)), **named)))
        made = [results[at] if at >= 0 else used[id(operands[-1 - at])] for at in ends]
        inputs = [operands[at] for at in wanted]
        return paddle.grad(made, inputs, list(given), allow_unused=True)


def _passed_on(gradient: Any, *_: Any) -> Any:
    return gradient


def backward_call(call: Call, wanted: tuple[int, ...], totals: dict[int, Ref]) -> Call:
    """Gives the gradients of the operands at `wanted`, from those of some results."""
    place = backward_place(call, call.place)
    name, first = f"{call.op.name.removesuffix('_')}_grad", next(iter(totals.values()))
    if call.op.name == "scale" and not isinstance(call.args[1], Ref):
        return dialect.new_call(call.op, (first, call.args[1], 0.0, True), {}, place)
    if name in FORMULAS and 0 in totals:
        settings = tuple(each for each in call.args if isinstance(each, (int, float)))
        return dialect.new_call(
            Op(name, _passed_on, made_up=True), (totals[0], *settings), {}, place
        )
    function = functools.partial(_gradients_of, call, wanted, tuple(totals))
    names = (*(numbered("out_grad", at + 1) for at in range(len(totals))), *call.op.arguments)
    op = Op(name, function, (call.op, wanted, tuple(totals)), names, made_up=True)
    return dialect.new_call(op, (*totals.values(), *call.args), call.kwargs, place)


@dataclasses.dataclass
class Applied:
    """A call of dygraph mode, and the positions of its operands that need a gradient."""

    call: Call
    wanted: tuple[int, ...]

    def backward(self, gradients: Gradients) -> None:
        call = self.call
        totals = {at: total for at, ref in call.made if (total := gradients.total(ref))}
        if not totals:
            return
        try:
            made, results, _ = dialect.run(backward_call(call, self.wanted, totals))
        except REFUSALS:
            gradients.blind = gradients.astray = True
            return
        gradients.keep(made, call)
        operands = ops.refs_in(call)
        for at, result in zip(self.wanted, results, strict=False):
            if result is not None:
                gradients.add(operands[at], result, call)


@dataclasses.dataclass
class Custom:
    """A PyLayer, or a hook on a tensor: the user's own code gives the gradients."""

    place: Place
    # None for one that needs no gradient.
    inputs: list[Ref | None] = dataclasses.field(default_factory=list)
    outputs: list[Ref] = dataclasses.field(default_factory=list)
    # What that code was given, did and returned.
    given: list[Ref | None] = dataclasses.field(default_factory=list)
    calls: list[Call] = dataclasses.field(default_factory=list)
    returned: list[Ref | None] = dataclasses.field(default_factory=list)

    def backward(self, gradients: Gradients) -> None:
        for output, given in zip(self.outputs, self.given, strict=False):
            if given is not None:
                gradients.tie(output, given)
        gradients.calls += self.calls
        for value, gradient in zip(self.inputs, self.returned, strict=False):
            if value is not None and gradient is not None:
                gradients.add(value, gradient, self.outputs[0].version.call)
