"""Paddle's calls as lines of a script."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import paddle

from qparity._paddle import ops, tensors
from qparity._reduce.script import Unwritable
from qparity._trace import Call, Ref
from qparity._types import Device, DType

_GRADIENTS = [
    "def gradients(function, operands, given):",
    "    operands = [paddle.to_tensor(each.numpy(), stop_gradient=False) for each in operands]",
    "    return paddle.grad(function(*operands), operands, given)",
]


class PaddleSpelling:
    module = "paddle"
    seed = "paddle.seed"
    tensor = "paddle.to_tensor"

    def cast(self, expression: str, dtype: str, device: str = "cpu") -> str:
        return f'{expression}.astype("{dtype}")'

    def permuted(self, expression: str, axes: list[int]) -> str:
        return f"{expression}.transpose({axes})"

    def strided(self, row: str, ref: Ref) -> str:
        raise Unwritable("two views of one tensor")

    def literal(self, value: Any) -> str:
        if isinstance(value, DType):
            return f"paddle.{value.name}"
        if isinstance(value, Device):
            return "paddle.CPUPlace()"
        if isinstance(value, ops.Unset):
            return f'paddle.zeros([0], "{value.dtype.name}")'
        raise Unwritable(f"a {type(value).__name__} as an argument")

    def call(self, call: Call, text: Callable[[Any], str]) -> tuple[str, bool]:
        op = call.op
        if op.made_up and op.variant is not None:
            return self._gradient(call, text), True
        if op.made_up or op == ops.MOVE:
            return text(call.args[0]), False
        if op == ops.DROPOUT:
            x, mask, rate, mode = call.args
            kept = f"{text(x)} * {self.cast(text(mask), x.dtype.name)}"
            return kept + f" / (1 - {rate!r})" * (mode == "upscale_in_train" and rate < 1), False
        if isinstance(op.variant, str) and op.variant.startswith("__"):
            function = f"paddle.Tensor.{op.variant}"
        elif op.variant is None and hasattr(paddle._C_ops, op.name) and "argm" not in op.name:
            function = f"paddle._C_ops.{op.name}"
        else:
            raise Unwritable(f"the op {call.name}")
        arguments = [
            *map(text, call.args),
            *(f"{k}={text(v)}" for k, v in call.kwargs.items() if v is not None),
        ]
        results, _ = ops.apply(call, lambda ref: tensors.to_tensor(tensors.content(ref), ref.dtype))
        return f"{function}({', '.join(arguments)})", len(results) > 1

    def _gradient(self, call: Call, text: Callable[[Any], str]) -> str:
        """Dygraph mode has it only as the gradient of its forward op."""
        op, wanted, ends = call.op.variant
        forward = dataclasses.replace(call, op=op, args=call.args[len(ends) :])
        operands = [ops.refs_in(forward)[at] for at in wanted]
        if min(ends) < 0 or not all(any(x is ref for x in forward.args) for ref in operands):
            raise Unwritable(f"the op {call.name}")
        names = {id(ref): f"a{at}" for at, ref in enumerate(operands)}
        inner, several = self.call(forward, lambda value: names.get(id(value)) or text(value))
        inner = f"[{inner}[at] for at in {list(ends)}]" if several else inner
        given = text(call.args[: len(ends)])
        function = f"lambda {', '.join(names.values())}: {inner}"
        return f"gradients({function}, {text(tuple(operands))}, {given})"

    def changed(self, call: Call) -> list[tuple[Ref, Ref]]:
        return [(ops.refs_in(call)[-1 - at], ref) for at, ref in call.made if at < 0]

    def helpers(self, code: str) -> list[str]:
        return _GRADIENTS * ("gradients(" in code)


PADDLE_SPELLING = PaddleSpelling()
