"""A small PyTorch network whose one quantizer can have a fault, and data for it."""

from typing import Any

import torch

STEPS, EVAL_STEP = 10, 3
FAULTS = ["none", "reciprocal", "rate", "start", "old scale", "in eval", "gradient", "ties"]


class Quantizer(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, fault: str) -> None:
        super().__init__()
        self.faults = {fault}
        self.register_buffer("scale", torch.full([1], 0.5 if fault == "start" else 1.0))

    def forward(self, x: Any) -> Any:
        old, value = self.scale.clone(), x.detach()
        if self.training or "in eval" in self.faults:
            rate = 0.99 if "rate" in self.faults else 0.9
            self.scale.copy_(rate * old + (1 - rate) * value.abs().max())
        scale = old if "old scale" in self.faults else self.scale.clone()
        u = (value * (1 / scale) if "reciprocal" in self.faults else value / scale) * 127
        level = u.round() if "ties" in self.faults else u.sign() * (u.abs() + 0.5).floor()
        through = (x - value) * (0.5 if "gradient" in self.faults else 1)
        return level.clamp(-127, 127) * scale / 127 + through


class Net(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, fault: str) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.fc1 = torch.nn.Linear(64, 256)
        self.quant = Quantizer(fault)
        self.fc2 = torch.nn.Linear(256, 10)

    def forward(self, x: Any) -> Any:
        return self.fc2(self.quant(self.fc1(x)))


random = torch.Generator().manual_seed(1)
DATA = [
    (torch.randn(256, 64, generator=random), torch.randint(10, [256], generator=random))
    for _ in range(STEPS)
]


def set_mode(model: Any, step: int) -> None:
    model.eval() if step == EVAL_STEP else model.train()
