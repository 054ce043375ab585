"""PaDiff's auto_diff, called for each step. It takes a Paddle layer and a PyTorch module.

Its layer is the one that its report marks, or else the first whose gradient or weight it lists.
"""

import contextlib
import io
import os
import re
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tool import Answer, Build, CannotTake, apart

# isort: split
import paddle

SETTINGS: dict[str, dict[str, Any]] = {
    "PaDiff, default": {},
    "PaDiff, 1e-4": {"atol": 1e-4, "rtol": 0, "compare_mode": "strict"},  # As in its README.
}


def layer_in(report: str) -> str | None:
    found = re.search(r"\(\w+\.?([\w.]*)\) +<---", report)
    found = found or re.search(r"torch path:\s+\w+\.?([\w.]*)\.\w+", report)
    return found[1] if found else None


def run(build: Build, options: dict[str, Any]) -> Answer:
    os.environ.update(PADIFF_CUDA_MEMORY="OFF", PADIFF_PATH_LOG="ON")  # No GPU; name the layers.
    sys.path.insert(0, home := tempfile.mkdtemp())  # It writes its logs there.
    import padiff  # Only now, since it wraps both frameworks' functions.

    arguments = build()
    layer, module = arguments["reference"], arguments["candidate"]
    pairs = zip(arguments["optimizer"], (layer, module), strict=True)
    optimizers = [make(list(model.parameters())) for make, model in pairs]
    # It would skip the quantizers, which have no parameters, unless they are paired for it.
    leaves = {name: each for name, each in module.named_modules() if not list(each.parameters())}
    paired = {leaves[name]: each for name, each in layer.named_sublayers() if name in leaves}
    for step, (x, target) in enumerate(arguments["batches"]):
        for model in (layer, module):
            arguments["before_step"](model, step)
        paddle_loss, torch_loss = arguments["loss"]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            passed = padiff.auto_diff(
                layer,
                module,
                ({"x": paddle.to_tensor(x.numpy())}, {"x": x}),
                auto_weights=False,
                options=options | {"diff_phase": "both" if layer.training else "forward"},
                layer_map=dict(paired),
                loss_fn=[
                    partial(paddle_loss, label=paddle.to_tensor(target.numpy())),
                    partial(torch_loss, target=target),
                ],
                optimizer=optimizers,
            )
        if not passed:
            logs = [path.read_text() for path in sorted(Path(home).rglob("*_diff.log"))]
            report = "\n".join([printed.getvalue(), *logs])
            print(report)
            return Answer("diverge", layer_in(report), detail=f"step {step}")
    return Answer("agree")


def compare(build: Build) -> dict[str, Answer]:
    arguments = build()
    in_paddle = isinstance(arguments["reference"], paddle.nn.Layer)
    if not in_paddle or not isinstance(arguments["candidate"], torch.nn.Module):
        raise CannotTake("it needs one side in Paddle and one in PyTorch")
    return {name: apart(partial(run, build, options)) for name, options in SETTINGS.items()}
