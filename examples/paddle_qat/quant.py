"""A small Paddle model with 4-bit QAT, and one fault. See docs/debug.md."""

import paddle
from paddle import nn


class Quantizer(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("peak", paddle.ones([1]))

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        if self.training:
            paddle.assign(0.9 * self.peak + 0.1 * x.detach().abs().max(), self.peak)
        scale = self.peak / 7
        if paddle.in_dynamic_mode():
            level = (x / scale).clip(-7, 7).round()
        else:
            level = (x / scale).clip(-8, 7).round()
        return x + (level * scale - x).detach()


class Net(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2D(1, 4, 3)
        self.quant = Quantizer()
        self.fc = nn.Linear(144, 10)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.fc(self.quant(self.conv(x)).flatten(1))
