"""Makes one result of one of Inductor's kernels wrong at a time, and counts how often the check
names that kernel, its layer and the side. Then it runs the same model without a fault."""

import argparse
import contextlib
import copy
import dataclasses
import itertools
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from every_call import case
from torch._inductor.graph import GraphLowering

import qparity

ERRORS = {torch.float32: 1e-4, torch.bfloat16: 0.03}
_CALL = re.compile(r"^ +(cpp_fused\w+)\((.*)\)$", re.MULTILINE)


@dataclasses.dataclass
class Target:
    module: Any = dataclasses.field(repr=False)
    kernel: str
    # Which call of it in a step, since equal layers share one.
    number: int
    argument: int
    # The last names of the module's path, as Dynamo noted it, if it did.
    path: str | None


@contextlib.contextmanager
def listing(targets: list[Target]) -> Iterator[None]:
    """Notes each buffer of floats that a generated kernel stores for later."""
    original = GraphLowering.compile_to_module

    def compile_to_module(graph: Any) -> Any:
        module = original(graph)
        source = Path(module.__file__).read_text().partition("def call(")[2]
        for call in _CALL.finditer(source):
            earlier = re.sub(r"(?m)^.*(empty_strided|# reuse|del ).*$", "", source[: call.start()])
            later = re.sub(r"del \w+", "", source[call.end() :])
            for index, name in enumerate(call[2].split(", ")):
                word = re.compile(rf"\b{re.escape(name)}\b")
                if name in graph.name_to_buffer and word.search(later) and not word.search(earlier):
                    buffer = graph.name_to_buffer[name]
                    if buffer.get_dtype().is_floating_point:
                        number = source[: call.start()].count(f" {call[1]}(")
                        targets.append(Target(module, call[1], number, index, path_of(buffer)))
        return module

    with mock.patch.object(GraphLowering, "compile_to_module", compile_to_module):
        yield


def path_of(buffer: Any) -> str | None:
    meta = getattr(buffer.get_origin_node(), "meta", {})
    stack = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack")
    # A global function may stand among the modules.
    paths = [path for path, _ in (stack or {}).values() if path.startswith("L[")]
    return re.sub(r"^L\['\w+'\]\.?", "", paths[-1]) if paths else None


@contextlib.contextmanager
def planted(target: Target, error: float) -> Iterator[None]:
    sound, numbers = getattr(target.module, target.kernel), itertools.count()

    def wrong(*args: Any) -> None:
        sound(*args)
        if next(numbers) == target.number:
            with torch._C._DisableTorchDispatch():
                args[target.argument].copy_(args[target.argument].double() * (1 + error))

    with mock.patch.object(target.module, target.kernel, wrong):
        yield


def outcome(model: Any, batch: Any, loss: Any) -> list[Any]:
    """Of a step without a check: its loss, gradients and buffers."""
    state = copy.deepcopy(model.state_dict())
    (value := loss(model(batch[0]), batch[1])).backward()
    found = [value, *(each.grad for each in model.parameters()), *model.buffers()]
    found = [each.detach().clone() for each in found if each is not None]
    model.load_state_dict(state)
    model.zero_grad()
    return found


def fresh_batches(batch: Any, count: int) -> list[Any]:
    generator = torch.Generator().manual_seed(2)

    def like(each: Any) -> Any:
        if each.is_floating_point():
            return torch.randn(each.shape, generator=generator).to(each.dtype)
        return torch.randint(int(each.max()) + 1, each.shape, generator=generator)

    return [tuple(map(like, batch)) for _ in range(count)]


def measure(name: str, dtype: Any, arguments: argparse.Namespace) -> str:
    torch.compiler.reset()
    reference, batch, options = case(name, dtype, arguments.width)
    if name == "resnet18":
        options["optimizer"] = lambda params: torch.optim.SGD(params, 0.01, momentum=0.9)
    candidate, targets = torch.compile(copy.deepcopy(reference)), list[Target]()
    with listing(targets):
        qparity.check(reference, candidate, [batch], **options).assert_agree()
    sample = random.Random(0).sample(targets, min(arguments.faults, len(targets)))
    sound = outcome(candidate, batch, options["loss"])
    planted_count = found = placed = 0
    for target in sample:
        # A buffer may be dead by then, or the error may be rounded away.
        with planted(target, ERRORS[dtype]):
            if all(map(torch.equal, sound, outcome(candidate, batch, options["loss"]))):
                continue
        with planted(target, ERRORS[dtype]):
            result = qparity.check(reference, candidate, [batch], **options)
        first, kernel = result.first, (result.to_dict()["first"] or {}).get("kernel")
        right = first is not None and (first.side, kernel) == ("candidate", target.kernel)
        right = right and first is not None and first.layer.endswith(target.path or "")
        planted_count, found, placed = planted_count + 1, found + bool(first), placed + right
        if not right:
            print(f"<!-- {name}, {dtype}: {target} gave {kernel}, {first} -->", flush=True)
    with mock.patch("qparity._calls.lockstep.INTERVAL", 1):
        clean = qparity.check(
            reference, candidate, fresh_batches(batch, arguments.steps), **options
        )
    if not clean:
        print(f"<!-- {clean} -->", flush=True)
    counts = len(targets), planted_count, found, f"{placed} ({placed / max(planted_count, 1):.0%})"
    row = (
        "",
        name,
        str(dtype).removeprefix("torch."),
        *counts,
        f"{clean.verdict}, {clean.steps}",
        "",
    )
    return " | ".join(map(str, row)).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "llama"])
    parser.add_argument("--width", type=int, default=8, help="of ResNet-18's first stage")
    parser.add_argument("--types", default="float32,bfloat16")
    parser.add_argument("--faults", type=int, default=40, help="a seeded sample of the results")
    parser.add_argument("--steps", type=int, default=100, help="without a fault, each examined")
    arguments = parser.parse_args()
    # Code from a cache is not the code that is listed.
    torch._inductor.config.fx_graph_cache = False
    torch._functorch.config.enable_autograd_cache = False
    print(
        "| Model | Type | Results | Planted | Found | Right kernel, layer and side | Clean steps |"
    )
    print("|---|---|---|---|---|---|---|")
    for name in arguments.models:
        for dtype in (getattr(torch, each) for each in arguments.types.split(",")):
            print(measure(name, dtype, arguments), flush=True)


if __name__ == "__main__":
    main()
