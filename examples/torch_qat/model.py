"""A small PyTorch model with QAT, which Inductor 2.10 gets wrong. See docs/debug.md."""

import torch
import torch.nn.functional as F
from torch import nn


class Quantizer(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scale = x.detach().abs().max() / 127
        level = (x / scale).round().clamp(-127, 127)
        return x + (level * scale - x).detach()


class Down(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.avg_pool2d(x, 3, 2, ceil_mode=True)


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc = nn.Linear(36, 10)
        self.conv = nn.Conv2d(1, 4, 3)
        self.down = Down()
        self.quant = Quantizer()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.fc(self.quant(self.down(self.conv(x))).flatten(1))
