"""The smallest relative error that a check finds, by place and type, as a Markdown table.

Each cell has a difference in meaning, and then a wrong kernel. The sides also differ in a harmless
way, and must agree without the error.
"""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from planter import Planter, Target
from torch import nn

import qparity

ERRORS = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6, 3e-7)
TYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "autocast": torch.float32,
}
KERNELS = {
    "pointwise": "aten.gelu",
    "product": "aten.addmm",
    "norm": "aten.native_layer_norm",
    "gradient": "aten.gelu_backward",
    "optimizer": "aten.add_",
}


class Scaled(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, factor: float) -> Any:
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient * ctx.factor, None


class Net(nn.Module):  # type: ignore[misc]
    def __init__(self, autocast: bool) -> None:
        super().__init__()
        self.fc, self.norm, self.head = nn.Linear(128, 128), nn.LayerNorm(128), nn.Linear(128, 10)
        self.autocast = autocast
        # A factor for each place, on the side that is rewritten.
        self.factors: dict[str, float] | None = None

    def forward(self, x: Any) -> Any:
        with torch.autocast("cpu", enabled=self.autocast):
            if (factors := self.factors) is None:
                return self.head(F.gelu(self.norm(self.fc(x))))
            h = torch.addmm(self.fc.bias, x, self.fc.weight.T, alpha=factors["product"])
            h = F.layer_norm(h, (128,), self.norm.weight, self.norm.bias) * factors["norm"]
            h = F.gelu(Scaled.apply(h, factors["gradient"])) * factors["pointwise"]
            return self.head(h)


def is_found(kind: str, place: str, kernel: bool, error: float) -> bool:
    torch.manual_seed(0)
    reference = Net(kind == "autocast").to(TYPES[kind])
    candidate = copy.deepcopy(reference)
    candidate.factors = dict.fromkeys(KERNELS, 1.0) | {place: 1.0 if kernel else 1 + error}
    batch = torch.randn(64, 128).to(TYPES[kind]), torch.randint(10, (64,))
    rates = 0.1, 0.1 * candidate.factors["optimizer"]
    own, theirs = (functools.partial(torch.optim.SGD, lr=each) for each in rates)
    planted: Any = contextlib.nullcontext()
    if kernel:
        planted = Planter(candidate, reference, Target(KERNELS[place]), error)
    with planted:
        result = qparity.check(
            reference, candidate, [batch], loss=F.cross_entropy, optimizer=(own, theirs)
        )
    assert result.verdict != "inconclusive", result
    return result.first is not None and (not kernel or result.first.op == KERNELS[place])


def smallest(found: Callable[[float], bool]) -> str:
    """Of the errors that are found, with every larger one."""
    assert not found(0.0)
    last = "none"
    for error in ERRORS:
        if not found(error):
            break
        last = f"{error:.0e}".replace("e-0", "e-")
    return last


def main() -> None:
    print("| | " + " | ".join(TYPES) + " |\n|---|" + "---|" * len(TYPES))
    for place in KERNELS:
        cells = [
            ", ".join(
                smallest(functools.partial(is_found, kind, place, each)) for each in (False, True)
            )
            for kind in TYPES
        ]
        print(f"| {place} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
