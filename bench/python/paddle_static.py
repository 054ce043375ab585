"""Paddle's dygraph against its static graph, in both modes of to_static.

`clean` trains LeNet and a small ResNet on Fashion-MNIST, `zoo` takes paddle.vision.models through
three steps, and `cost` times a checked step beside the two plain ones.
"""

import argparse
import copy
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import fashion_mnist
import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache
from paddle.quantization import QAT, QuantConfig
from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver

import qparity

# With the side of an image, and the model's own arguments.
ZOO: dict[str, tuple[int, dict[str, Any]]] = {
    "resnet18": (32, {}),
    "resnext50_32x4d": (64, {}),
    "mobilenet_v1": (32, {"scale": 0.25}),
    "mobilenet_v2": (32, {"scale": 0.35}),
    "mobilenet_v3_small": (32, {}),
    "shufflenet_v2_x0_25": (32, {}),
    "squeezenet1_1": (64, {}),
    "densenet121": (32, {}),
    "googlenet": (224, {}),
    "inception_v3": (107, {}),
}


class Quantizer(nn.Layer):  # type: ignore[misc]
    def __init__(self, bits: int) -> None:
        super().__init__()
        self.top = 2 ** (bits - 1) - 1
        self.register_buffer("peak", paddle.ones([1]))

    def forward(self, x: Any) -> Any:
        if self.training:
            paddle.assign(0.9 * self.peak + 0.1 * x.detach().abs().max(), self.peak)
        step = self.peak / self.top
        return x + ((x / step).round().clip(-self.top, self.top) * step - x).detach()


class Conv(nn.Layer):  # type: ignore[misc]
    def __init__(self, given: int, made: int, stride: int, bits: int) -> None:
        super().__init__()
        self.input_quant, self.weight_quant = Quantizer(bits), Quantizer(bits)
        self.weight = nn.Conv2D(given, made, 3).weight
        self.bn, self.stride = nn.BatchNorm2D(made), stride

    def forward(self, x: Any) -> Any:
        x, weight = self.input_quant(x), self.weight_quant(self.weight)
        return self.bn(F.conv2d(x, weight, stride=self.stride, padding=1))


class Block(nn.Layer):  # type: ignore[misc]
    def __init__(self, width: int, bits: int) -> None:
        super().__init__()
        self.first, self.second = Conv(width, width, 1, bits), Conv(width, width, 1, bits)

    def forward(self, x: Any) -> Any:
        return F.relu(x + self.second(F.relu(self.first(x))))


def resnet(bits: int) -> Any:
    stages = [Conv(1, 8, 2, bits), Block(8, bits), Conv(8, 16, 2, bits), Block(16, bits)]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(16, 10))


def with_qat(model: Any, bits: int = 8) -> Any:
    quanter = FakeQuanterWithAbsMaxObserver(moving_rate=0.9, bit_length=bits)
    config = QuantConfig(activation=None, weight=None)
    config.add_type_config([nn.Linear, nn.Conv2D], activation=quanter, weight=quanter)
    return QAT(config).quantize(model)


def lenet(bits: int) -> Any:
    return with_qat(paddle.vision.models.LeNet(), bits)


def loss(output: Any, target: Any) -> Any:
    outputs = output if isinstance(output, (list, tuple)) else [output]
    return sum(F.cross_entropy(each, target) for each in outputs)


def optimizer(parameters: list[Any]) -> Any:
    return paddle.optimizer.Momentum(0.01, parameters=parameters)


def pairs(make: Callable[[], Any]) -> Iterator[tuple[bool, Any, Any]]:
    for full_graph in (True, False):
        # The default translator gives up on code that it has seen in too many models.
        OpcodeExecutorCache().clear()
        paddle.seed(0)
        model = make()
        yield full_graph, model, paddle.jit.to_static(copy.deepcopy(model), full_graph=full_graph)


def report(name: str, make: Callable[[], Any], batches: list[Any]) -> None:
    for full_graph, model, static in pairs(make):
        result = qparity.check(model, static, batches, loss=loss, optimizer=optimizer)
        opaque = " ".join(
            str(result).partition("\n  opaque")[2].partition("\n  covered")[0].split()
        )
        print(f"{name}, {full_graph=}: {result.verdict}, {result.steps} steps", opaque)
        if not result:
            print(result)


def clean() -> None:
    for make in (lenet, resnet):
        for bits in (8, 4):
            batches = fashion_mnist.batches("train", 200)
            report(f"{make.__name__}, {bits} bits", functools.partial(make, bits), batches)


def zoo(*names: str) -> None:
    random = np.random.default_rng(0)
    for name in names or ZOO:
        side, arguments = ZOO[name]
        model = with_qat(getattr(paddle.vision.models, name)(num_classes=10, **arguments))
        # The executor runs parallel branches in any order, and so would give them other masks.
        for layer in model.sublayers() if name == "googlenet" else ():
            if isinstance(layer, nn.Dropout):
                layer.p = 0.0
        images = random.standard_normal((3, 2, 3, side, side), np.float32)
        batches = [(each, random.integers(10, size=2)) for each in images]
        report(name, functools.partial(copy.deepcopy, model), batches)


def timed(batches: list[Any], times: list[float]) -> Iterator[Any]:
    for batch in batches:
        start = time.process_time()
        yield batch
        times.append(time.process_time() - start)


def plain_step(model: Any, batches: list[Any]) -> float:
    times: list[float] = []
    stepping = optimizer(model.parameters())
    for x, target in timed(batches, times):
        loss(model(paddle.to_tensor(x)), paddle.to_tensor(target)).backward()
        stepping.step()
        stepping.clear_grad()
    return statistics.median(times)


def cost() -> None:
    batches = fashion_mnist.batches("train", 49, 64)
    for make in (lenet, resnet):
        for full_graph, model, static in pairs(functools.partial(make, 8)):
            times: list[float] = []
            qparity.check(
                model, static, timed(batches, times), loss=loss, optimizer=optimizer
            ).assert_agree()
            plain = plain_step(model, batches) + plain_step(static, batches)
            steady, examined = statistics.median(times), statistics.median(times[16::16])
            print(
                f"{make.__name__}, {full_graph=}: plain {plain * 1e3:.0f} ms, "
                f"steady {steady / plain:.1f}x, examined {examined / plain:.0f}x, "
                f"mean {statistics.mean(times[1:]) / plain:.1f}x"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["clean", "zoo", "cost"])
    parser.add_argument("models", nargs="*", help="of the zoo; all if none is given")
    given = parser.parse_args()
    zoo(*given.models) if given.part == "zoo" else {"clean": clean, "cost": cost}[given.part]()
