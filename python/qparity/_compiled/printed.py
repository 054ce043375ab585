"""The graph of code that was compiled before the check, from the text that Inductor has kept."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Mapping
from typing import Any

import torch

from qparity._compiled.program import Opaque

_SOURCE = re.compile(r"# (?:Backward of forward node: )?File: (.+):(\d+) in (\S+), code")
_NAMES = {"torch": torch, "device": torch.device, "inf": math.inf, "nan": math.nan, "math": math}


def graph_of(text: str, constants: Mapping[str, Any] | None) -> Any:
    # The class may be called <lambda>.
    text = re.sub(r"class \S+\(torch", "class Graph(torch", text)
    functions = [each for each in ast.walk(ast.parse(text)) if isinstance(each, ast.FunctionDef)]
    if len(functions) != 1:
        raise Opaque("it has graphs within it, as for torch.cond")
    graph, root = torch.fx.Graph(), torch.nn.Module()
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    values: dict[str, Any] = {
        each.arg: tracer.proxy(graph.placeholder(each.arg)) for each in functions[0].args.args[1:]
    }
    lines, stack, read = text.splitlines(), "", 0

    def evaluate(tree: ast.expr) -> Any:
        # The text is PyTorch's, and stands beside generated code that has been run already.
        return eval(compile(ast.Expression(tree), "<graph>", "eval"), dict(_NAMES), values)

    def make(tree: ast.expr) -> Any:
        if isinstance(tree, ast.Attribute) and ast.unparse(tree.value) == "self":
            if tree.attr not in (constants or {}):
                raise Opaque("it was compiled before the check, and has not kept a constant")
            root.register_buffer(tree.attr, (constants or {})[tree.attr])
            return tracer.proxy(graph.get_attr(tree.attr))
        if not isinstance(tree, ast.Call):
            return evaluate(tree)
        kwargs = {each.arg: evaluate(each.value) for each in tree.keywords}
        args = tuple(map(evaluate, tree.args))
        return tracer.create_proxy("call_function", evaluate(tree.func), args, kwargs)

    for statement in functions[0].body:
        for comment in lines[read : statement.lineno - 1]:
            if found := _SOURCE.search(comment):
                stack = 'File "{}", line {}, in {}'.format(*found.groups())
        read = statement.lineno
        if isinstance(statement, ast.Return) and statement.value is not None:
            graph.output(tracer.create_arg(evaluate(statement.value)))
        elif isinstance(statement, (ast.Assign, ast.AnnAssign)) and statement.value is not None:
            if not isinstance(statement.value, ast.Constant):
                target = getattr(statement, "target", None) or statement.targets[0]  # type: ignore[union-attr]
                value = values[ast.unparse(target)] = make(statement.value)
                if isinstance(value, torch.fx.Proxy):
                    value.node.meta["stack_trace"] = stack
    return torch.fx.GraphModule(root, graph)
