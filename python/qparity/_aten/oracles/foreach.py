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
    results = call.after.get("self", call.results)
    if (found := parts(call.name, call.arguments)) is None or any(r is None for r in results):
        return None
    calls = [before(op, (), arguments) for op, arguments in found]
    for part, result in zip(calls, results, strict=True):
        part.results = [result]
    return calls


def parts(name: str, arguments: dict[str, Any]) -> list[tuple[Any, dict[str, Any]]] | None:
    """For each element of the lists: an op that changes nothing in place, and its arguments."""
    name, arguments = name.removeprefix(_PREFIX).removesuffix("_"), dict(arguments)
    if isinstance(arguments.get("scalars"), torch.Tensor):
        arguments["scalars"] = values(arguments["scalars"]).tolist()
    if name == "norm":
        arguments.pop("dtype", None)
    found = []
    for index in range(max(len(v) for v in arguments.values() if isinstance(v, (list, tuple)))):
        operands = [v[index] if isinstance(v, (list, tuple)) else v for v in arguments.values()]
        by_number = not isinstance(operands[-1], torch.Tensor)
        op = _overload((_RENAMED | (_BY_A_NUMBER if by_number else {})).get(name, name), operands)
        if op is None:
            return None
        names = [each.name for each in op._schema.arguments]
        found.append((op, dict(zip(names, operands, strict=False))))
    return found
