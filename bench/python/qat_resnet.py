"""A home-made quantizer, and a ResNet-18 to put it in. The names are timm's."""

from collections import OrderedDict
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


class Quantizer(nn.Module):  # type: ignore[misc]
    """Paddle's moving average of the largest magnitude."""

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.levels = 2 ** (bits - 1) - 1
        for name in ("state", "accum", "scale"):
            self.register_buffer(name, torch.ones(()))

    def position(self, x: Any) -> Any:
        return x / self.scale * self.levels

    def forward(self, x: Any) -> Any:
        if self.training:
            self.state.mul_(0.9).add_(1)
            self.accum.mul_(0.9).add_(x.detach().abs().max())
            self.scale.copy_(self.accum / self.state)
        level = self.position(x.detach()).round().clamp(-self.levels, self.levels)
        return x + (level * self.scale / self.levels - x.detach())


class Quantized(nn.Module):  # type: ignore[misc]
    def __init__(self, layer: Any, bits: int) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.window = (layer.stride, layer.padding) if isinstance(layer, nn.Conv2d) else None
        self.input_quant, self.weight_quant = Quantizer(bits), Quantizer(bits)

    def forward(self, x: Any) -> Any:
        operands = self.input_quant(x), self.weight_quant(self.weight), self.bias
        return F.conv2d(*operands, *self.window) if self.window else F.linear(*operands)


def prepared(model: Any, bits: int) -> Any:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, (nn.Conv2d, nn.Linear)):
            model.set_submodule(name, Quantized(layer, bits))
    return model


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, wide_in: int, wide: int) -> None:
        super().__init__()
        stride = wide // wide_in
        self.conv1, self.bn1 = (
            nn.Conv2d(wide_in, wide, 3, stride, 1, bias=False),
            nn.BatchNorm2d(wide),
        )
        self.conv2, self.bn2 = nn.Conv2d(wide, wide, 3, 1, 1, bias=False), nn.BatchNorm2d(wide)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend(
                [nn.Conv2d(wide_in, wide, 1, 2, bias=False), nn.BatchNorm2d(wide)]
            )

    def forward(self, x: Any) -> Any:
        y = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        return F.relu(y + self.downsample(x))


def resnet18(width: int = 64) -> Any:
    layers = OrderedDict(conv1=nn.Conv2d(3, width, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(width))
    layers.update(act1=nn.ReLU(inplace=True), maxpool=nn.MaxPool2d(3, 2, 1))
    for index, wide in enumerate((width, 2 * width, 4 * width, 8 * width), 1):
        first = Block(max(wide // 2, width), wide)
        layers[f"layer{index}"] = nn.Sequential(first, Block(wide, wide))
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(8 * width, 1000))
    return nn.Sequential(layers)
