"""torch._dynamo.utils.same with a float64 reference, as Dynamo's same_two_models calls it.

It is asked after every step, about the output, the loss, the gradients, the parameters and the
buffers; without a loss, about the output. It names no layer.
"""

from typing import Any

import torch
from tool import SIDES, Answer, Arguments, Build, CannotTake, Side, steps
from torch._dynamo.testing import collect_results
from torch._dynamo.utils import same
from torch.utils._pytree import tree_map_only

# The first is that of same_two_models, and the second the default of same.
SETTINGS = {"Dynamo's `same`, 1e-3": 1e-3, "Dynamo's `same`, 1e-4": 1e-4}


def results(arguments: Arguments, side: Side) -> list[Any]:
    each_step = (
        output if loss is None else collect_results(arguments[side], output, loss, [])
        for output, loss in steps(arguments, side)
    )
    return [tree_map_only(torch.Tensor, lambda x: x.detach().clone(), each) for each in each_step]


def in_float64(arguments: Arguments) -> list[Any] | None:
    arguments["reference"].double()
    batches = [
        (x.double() if x.is_floating_point() else x, target) for x, target in arguments["batches"]
    ]
    try:
        return results(arguments | {"batches": batches}, "reference")
    except Exception:
        return None  # Dynamo then goes on with the tolerance alone.


def judge(reference: list[Any], candidate: list[Any], exact: list[Any], tol: float) -> Answer:
    for step, sides in enumerate(zip(reference, candidate, exact, strict=True)):
        try:
            if not same(*sides, tol=tol, equal_nan=True):
                return Answer("diverge", detail=f"step {step}")
        except AssertionError as error:
            return Answer("diverge", detail=f"step {step}: {error!s:.40}")
    return Answer("agree")


def compare(build: Build) -> dict[str, Answer]:
    arguments = build()
    if not all(isinstance(arguments[side], torch.nn.Module) for side in SIDES):
        raise CannotTake("a side is not in PyTorch")
    reference, candidate = results(arguments, "reference"), results(build(), "candidate")
    exact = in_float64(build())
    answers = {
        name: judge(reference, candidate, exact or reference, tol) for name, tol in SETTINGS.items()
    }
    for answer in answers.values():
        answer.detail += "" if exact else " (it does not run in float64)"
    return answers
