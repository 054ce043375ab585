"""PyTorch twins of bench/speed/lenet.toml and fixtures/scenarios/resnet20.toml."""

from collections.abc import Callable
from itertools import cycle

import torch
from torch import nn
from torch.ao import quantization as stock
from torch.nn import functional


def activation_quantizer() -> nn.Module:
    return stock.FusedMovingAvgObsFakeQuantize(quant_min=0, quant_max=255)


def weight_quantizer(per_channel: bool) -> nn.Module:
    return stock.FusedMovingAvgObsFakeQuantize(
        stock.MovingAveragePerChannelMinMaxObserver
        if per_channel
        else stock.MovingAverageMinMaxObserver,
        quant_min=-128,
        quant_max=127,
        dtype=torch.qint8,
        qscheme=torch.per_channel_symmetric if per_channel else torch.per_tensor_symmetric,
    )


class Quantized(nn.Module):  # type: ignore[misc]
    """A convolution or linear layer whose input and weight are fake-quantized."""

    def __init__(self, layer: nn.Module, per_channel: bool = False) -> None:
        super().__init__()
        self.layer = layer
        self.input_quant = activation_quantizer()
        self.weight_quant = weight_quantizer(per_channel)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        layer = self.layer
        x, weight = self.input_quant(x), self.weight_quant(layer.weight)
        if isinstance(layer, nn.Linear):
            return functional.linear(x, weight, layer.bias)
        return functional.conv2d(x, weight, layer.bias, layer.stride, layer.padding)


def lenet() -> nn.Module:
    return nn.Sequential(
        *(Quantized(nn.Conv2d(1, 6, 5, padding=2)), nn.ReLU(), nn.MaxPool2d(2)),
        *(Quantized(nn.Conv2d(6, 16, 5)), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(Quantized(nn.Linear(400, 120)), nn.ReLU()),
        *(Quantized(nn.Linear(120, 84)), nn.ReLU()),
        Quantized(nn.Linear(84, 10)),
    )


def conv_bn(before: int, after: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(Quantized(conv, per_channel=True), nn.BatchNorm2d(after))


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.first = conv_bn(before, after, stride=stride)
        self.second = conv_bn(after, after)
        self.shortcut = nn.Identity() if stride == 1 else conv_bn(before, after, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.second(torch.relu(self.first(x))) + self.shortcut(x))


def resnet20() -> nn.Module:
    widths = [16] * 4 + [32] * 3 + [64] * 3
    return nn.Sequential(
        *(conv_bn(1, 16, stride=2), nn.ReLU()),
        *map(Block, widths, widths[1:]),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        Quantized(nn.Linear(64, 10), per_channel=True),
    )


def training_step(model: nn.Module, batch_size: int) -> Callable[[], None]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)
    batches = cycle(
        [(torch.rand(batch_size, 1, 28, 28), torch.randint(10, (batch_size,))) for _ in range(10)]
    )

    def step() -> None:
        images, labels = next(batches)
        optimizer.zero_grad()
        functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step
