"""Which op of a wrong kernel is at fault. Its ops are compiled again, with each value stored."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any

import torch

from qparity._aten import tensors
from qparity._calls.tally import Tally
from qparity._compiled import inductor, interpreter
from qparity._compiled.execution import Execution, Stored
from qparity._compiled.kernels import Fault, KernelCheck
from qparity._compiled.wrapper import is_external
from qparity._trace import Call, Ref, Version

_log = logging.getLogger("qparity")
_RIGHT_GRAPH = "the kernel does not compute the graph that it was made from"
# Each avoids one kind of fault in the generated C++.
_SETTINGS = (("cpp.simdlen", 0), ("max_fusion_size", 1))


def blame(execution: Execution, fault: Fault) -> Call:
    """Sets the finding's pass, and gives the call to show, under its node's name."""
    nodes = dict(zip(execution.calls, execution.template.nodes, strict=True))
    call, finding = fault.call, fault.finding
    kernel = call.kernel
    if not is_external(kernel):
        finding.compiler_pass, finding.pass_reason = "lowering or code generation", _RIGHT_GRAPH
    try:
        if (alone := _fault_in(execution, fault, nodes, every_value=True)) is not None:
            call, fault.unfused = alone.call, alone.unfused
            finding.compiler_pass = f"lowering of {interpreter.name_of(nodes[call])}"
            finding.pass_reason = (
                "its graph is right, and the op is wrong when compiled unfused too"
            )
        elif not is_external(kernel):
            finding.compiler_pass = "code generation"
            finding.pass_reason = f"{_RIGHT_GRAPH}, though each op is right when compiled unfused"
            finding.pass_reason += _setting(execution, fault, nodes)
    except Exception:
        _log.debug("a kernel's ops could not be compiled again", exc_info=True)
    return dataclasses.replace(call, name=interpreter.name_of(nodes[call]), kernel=kernel)


def _setting(execution: Execution, fault: Fault, nodes: dict[Call, Any]) -> str:
    if _fault_in(execution, fault, nodes, every_value=False) is not None:
        for name, value in _SETTINGS:
            with torch._inductor.config.patch({name: value}):
                if _fault_in(execution, fault, nodes, every_value=False) is None:
                    return f"; it goes away with torch._inductor.config.{name} = {value}"
    return ""


def _fault_in(
    execution: Execution, fault: Fault, nodes: dict[Call, Any], every_value: bool
) -> Fault | None:
    values = execution.template.values
    graph, inputs = torch.fx.Graph(), []
    copies: dict[Any, Any] = {}
    made = {version for call in fault.region for version in call.outputs}

    def ref_of(node: Any) -> Ref | None:
        return execution.ref(values[node]) if isinstance(values.get(node), Ref) else None

    inside = {nodes[call] for call in fault.region}
    wanted = set(inside)
    for node in execution.program.graph.graph.nodes:
        if (ref := ref_of(node)) is not None and ref.version in made:
            wanted.add(node)

    def operand(node: Any) -> Any:
        if node not in copies:
            if (ref := ref_of(node)) is None:
                return values[node]
            # A _foreach_ op has more operands than the one that matters.
            ones = torch.ones(ref.version.size, dtype=tensors.torch_type(ref.version.dtype))
            row = fault.rows.get(ref.version, ones.to(ref.version.device))
            inputs.append(tensors.view(row.clone(), ref))
            with graph.inserting_before(next(iter(graph.nodes), None)):
                copies[node] = graph.placeholder(f"x{len(inputs)}")
        return copies[node]

    for node in (each for each in execution.program.graph.graph.nodes if each in wanted):
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), operand)
        copies[node] = graph.call_function(node.target, args, kwargs)
    firsts: dict[Version, Any] = {}
    for node in copies:
        if (ref := ref_of(node)) and ref.version in made and ref.covers():
            if every_value or ref.version in fault.call.outputs:
                firsts.setdefault(ref.version, node)
    graph.output(tuple(copies[node] for node in firsts.values()))
    inputs.reverse()
    results = inductor.lower(torch.fx.GraphModule(torch.nn.Module(), graph), inputs)(list(inputs))
    stored = {
        version: [Stored(execution.ref(values[node]), result, kernel="kernel")]
        for (version, node), result in zip(firsts.items(), results, strict=True)
    }
    region = {dataclasses.replace(call, kernel="kernel"): call for call in fault.region}
    found = next(KernelCheck(list(region), stored, Tally(), rows=fault.rows).faults(), None)
    return found and dataclasses.replace(found, call=region[found.call], unfused=stored)
