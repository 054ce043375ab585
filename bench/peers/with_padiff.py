"""PaDiff's auto_diff, called for each step, with the weights that the models have.

Its layer is the route that it prints, or else that of the first gradient or weight in its log.
Its hooks cannot enter a compiled, exported, static or converted model, so there its black list
leaves it the outputs, the gradients and the weights.
"""

import contextlib
import io
import re
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tool import SIDES, Answer, Build, CannotTake, apart, of_side

# isort: split
import paddle

TUTORIAL = {"atol": 1e-4, "compare_mode": "strict"}
SETTINGS: dict[str, dict[str, Any]] = {"PaDiff, default": {}, "PaDiff, 1e-4": TUTORIAL}

# It keeps its dumps and logs in the first folder of the path.
HOME = tempfile.TemporaryDirectory()
sys.path.insert(0, HOME.name)
import padiff  # noqa: E402


def seeded(model: Any, step: list[int]) -> Any:
    """PaDiff passes inputs by name, and leaves the seeds to the user."""
    base: Any = torch.nn.Module if isinstance(model, torch.nn.Module) else paddle.nn.Layer

    class Seeded(base):  # type: ignore[misc]
        def forward(self, x: Any) -> Any:
            torch.manual_seed(step[0])
            return self.model(x)

    wrapper = Seeded()
    wrapper.model = model
    return wrapper


def is_closed(model: Any) -> bool:
    kinds = torch._dynamo.OptimizedModule, torch.fx.GraphModule, paddle.jit.TranslatedLayer
    converted = any(".quantized." in type(each).__module__ for each in model.children())
    return converted or isinstance(model, kinds) or "StaticFunction" in type(model.forward).__name__


def given(model: Any, value: Any) -> Any:
    if isinstance(model, paddle.nn.Layer) and torch.is_tensor(value):
        return paddle.to_tensor(value.numpy())
    return value


def layer_in(report: str) -> str | None:
    found = re.search(r"Route: \w+\.model\.?([\w.]*)", report)
    found = found or re.search(r"base_model param path:\s+\w+\.model\.?([\w.]*)\.\w+", report)
    return found[1] if found else None


def run(build: Build, options: dict[str, Any]) -> Answer:
    arguments = build()
    if not all(isinstance(arguments[side], torch.nn.Module | paddle.nn.Layer) for side in SIDES):
        raise CannotTake("a side is neither a PyTorch module nor a Paddle layer")
    models, now = [arguments[side] for side in SIDES], [0]
    proxies = [padiff.create_model(seeded(arguments[side], now), side) for side in SIDES]
    if is_closed(models[1]):
        for proxy in proxies:
            proxy.update_black_list(proxy.model.model, "sublayers")
    losses, makers = (
        [of_side(arguments, n, side) for side in SIDES] for n in ("loss", "optimizer")
    )
    optimizers = [
        make(list(m.parameters())) for make, m in zip(makers, models, strict=True) if make
    ]
    torch._inductor.config.fallback_random = True
    for now[0], (x, target) in enumerate(arguments["batches"]):
        for model in models if arguments.get("before_step") else []:
            arguments["before_step"](model, now[0])
        loss_fns = [
            partial(lambda loss, target, y: loss(y, target), loss, given(model, target))
            for loss, model in zip(losses, models, strict=True)
        ]
        for proxy in proxies:
            proxy.clear_report()  # After a forward pass alone, it would compare that one again.
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            passed = padiff.auto_diff(
                *proxies,
                [{"x": given(model, x)} for model in models],
                loss_fns,
                optimizers or None,
                auto_init=False,
                diff_phase="both" if optimizers and models[0].training else "forward",
                **options,
            )
        if not passed:
            logs = [path.read_text() for path in Path(HOME.name).glob("padiff_log/*_diff*")]
            print(report := "\n".join([printed.getvalue(), *logs]))
            return Answer("diverge", layer_in(report), detail=f"step {now[0]}")
    return Answer("agree")


def compare(build: Build) -> dict[str, Answer]:
    # Each fork builds anew: one made after Paddle has started its threads would hang.
    return {name: apart(partial(run, build, options)) for name, options in SETTINGS.items()}
