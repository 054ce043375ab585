"""Runs both sides plainly, to tell without any tool whether a fault shows on its batches.

Its detail is the sum of the relative distances of all outputs, gradients and stored tensors.
"""

from typing import Any

import numpy as np
import torch
from tool import Answer, Arguments, Build, Side, steps


def tensors(arguments: Arguments, side: Side) -> dict[tuple[int, str], Any]:
    model, found = arguments[side], {}
    for step, (output, loss) in enumerate(steps(arguments, side)):
        named = {"output": output}
        if loss is not None:
            named |= {f"{name}.grad": each.grad for name, each in model.named_parameters()}
            named |= model.state_dict()
        for name, value in named.items():
            if value is not None:
                value = value.detach().double() if torch.is_tensor(value) else value
                found[step, name.removeprefix("_orig_mod.")] = value.numpy().astype(np.float64)
    return found


def distance(one: Any, other: Any) -> float:
    if np.array_equal(one, other, equal_nan=True):
        return 0
    ratio = np.linalg.norm(one - other) / max(np.linalg.norm(one), np.linalg.norm(other))
    return float(np.nan_to_num(ratio, nan=1))


def compare(build: Build) -> dict[str, Answer]:
    one, other = tensors(build(), "reference"), tensors(build(), "candidate")
    total = sum(distance(one[key], other[key]) for key in one if key in other)
    return {"no tool": Answer("diverge" if total else "agree", detail=str(total))}
