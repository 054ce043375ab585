"""Scripts that compile a few nodes of a graph, and hold them to eager."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.fx.node import _get_qualified_name

from qparity._aten import tensors
from qparity._aten.spelling import NAMESPACES, TORCH
from qparity._compiled import sources
from qparity._reduce.script import Body, Draft, Input, Unwritable, comment, plain, size

_MOST_NODES = 24
_SHAPING = ("view", "reshape", "expand", "unflatten")
_DRAWING = re.compile("dropout|rand|bernoulli|normal|uniform|scaled_dot")
_ROUNDING = re.compile("round|floor|ceil|trunc|quant|_fq_|sign|where")


class Slices:
    def __init__(
        self,
        nodes: Iterable[Any],
        value_of: Callable[[Any], Any],
        compiler: str,
        settings: list[str],
        backward: bool,
    ) -> None:
        """`nodes` are in their graph's order. `compiler` is the expression for the candidate."""
        self._value_of, self._compiler = value_of, compiler
        self._settings, self._backward = settings, backward
        self.nodes = [each for each in nodes if _is_spelled(each)]

    def around(self, seeds: Iterable[Any], steps: int = 0) -> list[Any]:
        """With their neighbours up to so many steps away."""
        found = set(seeds)
        for _ in range(steps):
            inside = found.intersection(self.nodes)
            found |= {other for each in inside for other in (*each.all_input_nodes, *each.users)}
        return [each for each in self.nodes if each in found]

    def search(self, choices: Iterable[list[Any]], shows: Callable[[Draft], bool]) -> bool:
        """Takes the first choice that shows the fault, and cuts off what it can of its ends."""

        def holds(nodes: list[Any]) -> bool:
            key = tuple(nodes)
            if key not in tried and 0 < len(nodes) <= _MOST_NODES:
                try:
                    tried[key] = shows(self._draft(nodes))
                except Unwritable:
                    tried[key] = False
            return tried.get(key, False)

        tried: dict[tuple[Any, ...], bool] = {}
        if (nodes := next(filter(holds, choices), None)) is None:
            return False
        for from_the_end in (False, True):
            count = len(nodes) // 2
            while count:
                shorter = nodes[:-count] if from_the_end else nodes[count:]
                nodes = shorter if holds(shorter) else nodes
                count = min(count // 2, len(nodes) - 1)
        return True

    def _draft(self, nodes: list[Any]) -> Draft:
        names = {node: f"y{at}" for at, node in enumerate(nodes)}
        draft = Draft(TORCH, [], Body([], []), self._compiler, [], self._backward, self._settings)

        def operand(value: Any) -> str:
            if isinstance(value, torch.fx.Node):
                return names.get(value) or names.setdefault(value, outside(self._value_of(value)))
            if isinstance(value, slice):
                ends = (plain(each, operand) for each in (value.start, value.stop, value.step))
                return f"slice({', '.join(ends)})"
            return TORCH.literal(value)

        def outside(value: Any) -> str:
            if not torch.is_tensor(value):
                draft.holds_data |= isinstance(value, float) and float(f"{value:.6g}") != value
                other = outside if isinstance(value, (list, tuple)) else TORCH.literal
                return size(value) if type(value) is int else plain(value, other)
            if not tensors.is_dense(value) or tensors.is_wrapper(type(value)):
                raise Unwritable("a tensor that is sparse, or of a subclass")
            real = np.array(tensors.to_array(value))
            gradient = self._backward and value.requires_grad
            draft.inputs.append(
                Input(real, tensors.type_of(value.dtype), str(value.device), gradient)
            )
            return f"x{len(draft.inputs) - 1}"

        for node in nodes:
            last = set(nodes).isdisjoint(node.users)
            text, line = _statement(node, operand, last), sources.line_of(node)
            file = line and comment(line.code.co_filename.rpartition("/")[2])
            source = line and f"  # {file}:{line.number}"
            draft.reference.statements.append(f"{names[node]} = {text}{source or ''}")
            draft.draws |= (
                bool(_DRAWING.search(text)) and "False" not in text.partition(",")[2][:16]
            )
            draft.rounds |= bool(_ROUNDING.search(text))
            if last:
                value = self._value_of(node)
                if torch.is_tensor(value) or isinstance(value, (list, tuple)):
                    draft.reference.results.append("*" * (not torch.is_tensor(value)) + names[node])
        if draft.draws:
            draft.settings = [*draft.settings, "torch._inductor.config.fallback_random = True"]
        imports = {each.partition(".config.")[0] + ".config" for each in draft.settings}
        draft.settings = [*(f"import {each}" for each in sorted(imports)), *draft.settings]
        return draft


def _function_name(target: Any) -> str:
    """Empty for one that is not PyTorch's or Python's own."""
    if isinstance(target, torch._ops.OpOverload):
        known = target.namespace in NAMESPACES and "inductor" not in str(target)
        return f"torch.ops.{target}" if known else ""
    name = getattr(target, "__name__", "")
    for prefix, module in (
        ("operator", operator),
        ("torch", torch),
        ("torch.nn.functional", torch.nn.functional),
    ):
        if name and getattr(module, name, None) is target:
            return f"{prefix}.{name}"
    if isinstance(target, torch._ops.HigherOrderOperator) or not name:
        return ""
    qualified = str(_get_qualified_name(target))
    return (
        qualified
        if re.fullmatch(r"torch(\.(?!_?(dynamo|amp|autograd|C\._set))\w+)+", qualified)
        else ""
    )


def _is_spelled(node: Any) -> bool:
    if node.op == "call_method":
        return bool(node.target.isidentifier())
    return node.op == "call_function" and bool(_function_name(node.target))


def _statement(node: Any, operand: Callable[[Any], str], last: bool) -> str:
    given = node.args
    if last and "_foreach_" in str(node.target):
        given = [each[:1] if isinstance(each, (list, tuple)) else each for each in given]
    shaping = node.op == "call_method" and node.target in _SHAPING
    args = [size(each) if shaping and type(each) is int else plain(each, operand) for each in given]
    if node.target in (operator.getitem, operator.setitem) and isinstance(node.args[1], tuple):
        args[1] = f"tuple({args[1]})"
    args += [
        f"{name}={plain(each, operand)}"
        for name, each in node.kwargs.items()
        if name != "_stacklevel"
    ]
    if node.op == "call_method":
        return f"{args[0]}.{node.target}({', '.join(args[1:])})"
    return f"{_function_name(node.target)}({', '.join(args)})"


def values_of(graph: Any, inputs: list[Any], wanted: set[Any]) -> Mapping[Any, Any]:
    """What these nodes give in an eager run, before any later node writes to it."""
    values = {}

    def copy(value: Any) -> Any:
        if not torch.is_tensor(value):
            return [copy(each) for each in value] if type(value) in (list, tuple) else value
        return value.detach().clone().requires_grad_(value.requires_grad)

    class Interpreter(torch.fx.Interpreter):  # type: ignore[misc]
        def run_node(self, node: Any) -> Any:
            result = super().run_node(node)
            if node in wanted:
                values[node] = copy(result)
            return result

    given = [each.clone() if torch.is_tensor(each) else each for each in inputs]
    Interpreter(graph).run(*given, enable_io_processing=False)
    return values
