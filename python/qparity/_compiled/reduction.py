"""Finds the few ops that a compiler gets wrong, for a script that compiles them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._ops import OpOverload

from qparity._aten import tensors
from qparity._compiled import inductor, sources
from qparity._compiled.execution import Execution
from qparity._compiled.inductor import Capture
from qparity._compiled.kernels import Fault
from qparity._compiled.slices import Slices, values_of
from qparity._keys import ROOT, is_within
from qparity._reduce.script import Draft, Unwritable
from qparity._trace import Call, Ref

_CONFIGS = "_inductor", "_functorch"
# They say how and where code is built, and not what it computes.
_IDLE = re.compile(
    "cache|debug|trace\\.|compile_threads|worker|log|profil|cxx|verbose|_dir|path|test_configs"
)
_SETTING = re.compile(r"torch\._\w+\.config\.[\w.]+ = (True|False|None|[-\d.e]+|'[\w.-]*')")
_PASSES = "post_grad_custom_pre_pass", "post_grad_custom_post_pass", "pre_grad_custom_pass"
_PASSES += "joint_custom_pre_pass", "joint_custom_post_pass"  # type: ignore[assignment]


def _is_pytorchs(function: Any) -> bool:
    return str(getattr(function, "__module__", None) or "torch").startswith(("torch", "functools"))


class Reduction:
    def __init__(self, captures: list[Capture], shows: Callable[[Draft], bool]) -> None:
        self._captures, self._shows = captures, shows
        backend = inductor.unwrapped(captures[-1].backend) if captures else None
        name = getattr(backend, "compiler_name", "inductor")
        if name not in ("inductor", "aot_eager", "aot_eager_decomp_partition", "eager"):
            raise Unwritable("a back end of your own")
        self._compiler = (
            "torch.compile(reference, dynamic=False"
            + f", backend={name!r}" * (name != "inductor")
            + ")"
        )
        self._options = (
            options if isinstance(options := getattr(backend, "config", None), dict) else {}
        )
        changed = ((each, inductor.changed_settings(each).items()) for each in _CONFIGS)
        lines = [
            f"torch.{each}.config.{key} = {x!r}" for each, found in changed for key, x in found
        ]
        lines += [f"torch._inductor.config.{key} = {x!r}" for key, x in self._options.items()]
        self._settings = [
            x for x in lines if _SETTING.fullmatch(x) and not _IDLE.search(x.partition(" = ")[0])
        ]

    @contextlib.contextmanager
    def trials(self) -> Iterator[None]:
        """A script's settings end with its trial."""
        config = torch._inductor.config
        kept = {
            name: getattr(config, name, None)
            for name in ("fallback_random", *self._options)
            if "." not in name
        }
        with inductor.uncounted(), config.patch(kept | self._options), torch.enable_grad():
            yield

    def note(self) -> str:
        """What of the user's own is at work in the trials."""
        config = torch._inductor.config
        own = [
            f"your {name}"
            for name in _PASSES
            if self._options.get(name) or getattr(config, name, None)
        ]
        for kind, table in (
            ("lowering", torch._inductor.lowering.lowerings),
            ("decomposition", torch._inductor.decomposition.decompositions),
        ):
            foreign = (op for op, each in table.items() if not _is_pytorchs(each))
            own += [f"your {kind} of {op}" for op in foreign if isinstance(op, OpOverload)][:2]
        return " and ".join(own)

    def of_kernel(
        self, execution: Execution, fault: Fault, blamed: Call, real: Callable[[Ref], Any]
    ) -> bool:
        """From the graph that was lowered."""
        template = execution.template
        nodes = {
            call.time: node for call, node in zip(execution.calls, template.nodes, strict=True)
        }

        def value_of(node: Any) -> Any:
            if not isinstance(value := template.values.get(node, ()), Ref):
                return value
            ref = execution.ref(value)
            if (array := real(ref)) is None:
                raise Unwritable("an operand that cannot be had")
            return torch.tensor(array).to(ref.version.device, tensors.torch_type(ref.dtype))

        graph = execution.program.graph.graph
        slices = Slices(graph.nodes, value_of, self._compiler, self._settings, backward=False)
        made = {version for call in fault.region for version in call.outputs}
        region = [nodes[call.time] for call in fault.region]
        region += [
            n
            for n, v in template.values.items()
            if isinstance(v, Ref) and execution.ref(v).version in made
        ]
        return slices.search(
            [slices.around([nodes[blamed.time]]), slices.around(region)], self._shows
        )

    def of_capture(
        self, calls: list[Call], layer: str, modules: Mapping[str, Any], backward: bool
    ) -> bool:
        """From the user's own ops, the latest graph first."""
        lines = {
            (c.place.line.code.co_filename, c.place.line.number) for c in calls if c.place.line
        }
        for capture in reversed(self._captures):
            nodes = list(capture.graph.graph.nodes)
            layers = {node: sources.layer_of(node, ROOT, modules) or ROOT for node in nodes}
            inside = [node for node in nodes if is_within(layers[node], layer)]
            on_lines = [
                n
                for n in nodes
                if (x := sources.line_of(n)) and (x.code.co_filename, x.number) in lines
            ]
            seeds = [each for each in on_lines if each in inside]
            if not (inside := inside or on_lines):
                continue
            values: dict[Any, Any] = {}
            slices = Slices(nodes, values.__getitem__, self._compiler, self._settings, backward)
            choices = [slices.around(each) for each in (seeds, inside)]
            choices += [slices.around(seeds or inside, steps) for steps in (1, 2, 4)]
            choices = sorted((each for each in choices if 0 < len(each) <= 64), key=len)
            wanted = {x for each in choices for node in each for x in (node, *node.all_input_nodes)}
            with torch.set_grad_enabled(capture.gradients):
                values |= values_of(capture.graph, capture.inputs, wanted)
            if slices.search(choices, self._shows):
                return True
        return False
