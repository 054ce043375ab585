"""The smallest wrong pass and wrong lowering that are found in a QAT model of three blocks."""

import copy
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import qparity

sys.path.insert(0, str(Path(__file__).parents[2] / "tests/python"))
import compiler_faults as faults  # noqa: E402

ERRORS = (3e-2, 1e-2, 3e-3, 1e-3, 1e-4, 1e-5, 3e-6, 1e-6, 3e-7)
FAULTS = {
    "pass": lambda error: faults.wrong_pass(faults.scaled_tanh(error)),
    "lowering": faults.wrong_lowering,
}


def check(dtype: Any) -> qparity.Result:
    torch.compiler.reset()
    torch.manual_seed(0)
    model, batch = faults.Blocks().to(dtype), (torch.randn(8, 16).to(dtype), torch.arange(8))
    return qparity.check(model, torch.compile(copy.deepcopy(model)), [batch], loss=F.cross_entropy)


def smallest(fault: Any, dtype: Any) -> str:
    """By bisection, so it takes a larger error to be found too."""
    found, missed = -1, len(ERRORS)
    while missed - found > 1:
        middle = (found + missed) // 2
        with fault(ERRORS[middle]):
            first = check(dtype).first
        placed = first is not None and (first.layer, first.side) == ("blocks.1.act", "candidate")
        found, missed = (middle, missed) if placed else (found, middle)
    return f"{ERRORS[found]:g}" if found >= 0 else "none"


if __name__ == "__main__":
    print("| Type | Clean | A wrong pass | A wrong lowering |\n|---|---|---|---|")
    for name in ("float32", "bfloat16"):
        dtype = getattr(torch, name)
        cells = [check(dtype).verdict, *(smallest(each, dtype) for each in FAULTS.values())]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
