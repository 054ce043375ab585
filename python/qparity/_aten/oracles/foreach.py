"""Takes a _foreach_ call apart into the calls that it stands for."""

from __future__ import annotations

from typing import Any

import torch

from qparity._aten.oracles.arrays import values
from qparity._aten.oracles.call import Call, before

_PREFIX = "_foreach_"
_RENAMED = {"norm": "linalg_vector_norm"}
_BY_A_NUMBER = {"maximum": "clamp_min", "minimum": "clamp_max"}


def _overload(name: str, operands: list[Any]) -> Any:
    """The one that takes tensors where `operands` has them."""
    packet = getattr(torch.ops.aten, name, None)
    for overload in packet.overloads() if packet else []:
        op = getattr(packet, overload)
        arguments = op._schema.arguments
        takes = [str(each.type) == "Tensor" for each in arguments]
        given = [isinstance(each, torch.Tensor) for each in operands]
        complete = all(each.has_default_value() for each in arguments[len(operands) :])
        if complete and takes[: len(given)] == given and not any(a.is_out for a in arguments):
            return op
    return None


def split(call: Call) -> list[Call] | None:
    """None if it is no such call, or if its parts have no op of their own."""
    if not call.name.startswith(_PREFIX):
        return None
    name, arguments = call.name.removeprefix(_PREFIX), dict(call.arguments)
    results = call.after.get("self", call.results)
    if isinstance(arguments.get("scalars"), torch.Tensor):
        arguments["scalars"] = values(arguments["scalars"]).tolist()
    if name == "norm":
        arguments.pop("dtype", None)
    parts = []
    for index, result in enumerate(results):
        operands = [v[index] if isinstance(v, (list, tuple)) else v for v in arguments.values()]
        by_number = not isinstance(operands[-1], torch.Tensor)
        op = _overload((_RENAMED | (_BY_A_NUMBER if by_number else {})).get(name, name), operands)
        if op is None or result is None:
            return None
        names = [each.name for each in op._schema.arguments]
        part = before(op, (), dict(zip(names, operands, strict=False)))
        part.results = [result]
        parts.append(part)
    return parts
