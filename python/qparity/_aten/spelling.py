"""ATen's calls as lines of a script."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from qparity._reduce.script import Unwritable
from qparity._trace import Call, Ref
from qparity._types import Device, DType

# Every installation has their ops.
NAMESPACES = "aten", "prims"


class TorchSpelling:
    module = "torch"
    seed = "torch.manual_seed"
    tensor = "torch.tensor"

    def cast(self, expression: str, dtype: str, device: str = "cpu") -> str:
        return f"{expression}.to({f'{device!r}, ' * (device != 'cpu')}torch.{dtype})"

    def permuted(self, expression: str, axes: list[int]) -> str:
        return f"{expression}.permute({axes})"

    def strided(self, row: str, ref: Ref) -> str:
        assert ref.geometry is not None
        shape, stride, offset, _ = ref.geometry
        return f"{row}.as_strided({list(shape)}, {list(stride)}, {offset})"

    def literal(self, value: Any) -> str:
        if isinstance(value, DType):
            return f"torch.{value.name}"
        if isinstance(value, (Device, torch.device)):
            return f"torch.device({str(value)!r})"
        if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
            return str(value)
        raise Unwritable(f"a {type(value).__name__} as an argument")

    def call(self, call: Call, text: Callable[[Any], str]) -> tuple[str, bool]:
        if call.op.namespace not in NAMESPACES:
            raise Unwritable(f"the op {call.name} of a library")
        arguments = [*map(text, call.args), *(f"{k}={text(v)}" for k, v in call.kwargs.items())]
        returns = call.op._schema.returns
        several = len(returns) > 1 or any(isinstance(each.type, torch.ListType) for each in returns)
        return f"torch.ops.{call.op}({', '.join(arguments)})", several

    def changed(self, call: Call) -> list[tuple[Ref, Ref]]:
        return call.written

    def helpers(self, code: str) -> list[str]:
        return []


TORCH = TorchSpelling()
