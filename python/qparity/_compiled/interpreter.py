"""Runs a graph of Inductor's op by op, in ATen's terms."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from qparity._aten.ops import by_name, facts_of
from qparity._aten.oracles import foreach
from qparity._aten.prims import IN_ATEN
from qparity._compiled.program import Opaque

SEEDED = ("prims.inductor_random", "prims.inductor_randint")


def name_of(node: Any) -> str:
    """Such as "aten.tanh"."""
    if isinstance(node.target, torch._ops.OpOverload):
        return facts_of(node.target).name
    return str(getattr(node.target, "__name__", node.target))


def _restrided(x: Any, stride: Any) -> Any:
    return torch.empty_strided(x.shape, stride, dtype=x.dtype, device=x.device).copy_(x)


def _softmax_parts(x: Any, dim: int) -> Any:
    top = x.amax(dim, keepdim=True)
    return top, (x - top).exp().sum(dim, keepdim=True)


_PRIMS: dict[str, Callable[..., Any]] = IN_ATEN | {
    "prims.fma": lambda a, b, c: a * b + c,
    "prims.inductor_force_stride_order": _restrided,
    "prims.prepare_softmax_online": _softmax_parts,
    "aten.lift_fresh_copy": torch.clone,
    "aten.view": lambda x, to: x.view(to) if isinstance(to, torch.dtype) else x.reshape(to),
}


def apply(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if isinstance(op, torch._ops.HigherOrderOperator) or hasattr(op, "_inductor_lowering_function"):
        raise Opaque(f"{getattr(op, '__name__', op)} cannot be run op by op")
    if not isinstance(op, torch._ops.OpOverload):
        return op(*args, **kwargs)
    facts = facts_of(op)
    if facts.is_collective:
        raise Opaque(f"{facts.name} needs other processes")
    if facts.short.startswith("_assert") or facts.short.startswith("sym_constrain"):
        return None
    if facts.is_empty:
        made = op(*args, **kwargs)
        return made.fill_(math.nan if made.is_floating_point() else 0)
    if facts.short.startswith("_foreach_"):
        named = facts.named(args, kwargs)
        parts = foreach.parts(facts.short, {name: named[name] for name in facts.arguments})
        if parts is not None:
            results = [by_name(*each) for each in parts]
            if not facts.writes:
                return results
            for target, result in zip(args[0], results, strict=True):
                target.copy_(result)
            return args[0]
        if facts.writes:
            op(*args, **kwargs)
            return args[0]
    return _PRIMS.get(facts.name, getattr(op, "impl_aten", op))(*args, **kwargs)


def run(graph: Any, inputs: list[Any], call: Callable[[Any, Any, dict[str, Any]], Any]) -> Any:
    """`call` is given each node that calls something, with its arguments."""

    class Interpreter(torch.fx.Interpreter):  # type: ignore[misc]
        def run_node(self, node: Any) -> Any:
            if node.op != "call_function":
                return super().run_node(node)
            return call(node, *self.fetch_args_kwargs_from_env(node))

    interpreter = Interpreter(graph)
    interpreter.extra_traceback = False
    return interpreter.run(*inputs, enable_io_processing=False)
