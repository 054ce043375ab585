"""Small Paddle models with QAT, and the faults that can be planted in their static graphs."""

import copy

import numpy as np
import torch  # noqa: F401  Before Paddle, whose OpenMP library may hang beside conda's.

# isort: split
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache
from paddle.quantization import QAT, QuantConfig
from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver

import qparity

EVAL_STEP = 2


def start_afresh():
    """From model to model, the default translator remembers which integers have changed, and
    which functions it has given up on."""
    paddle.framework.core.sot_set_with_graph(nn.Sequential.forward.__code__)
    OpcodeExecutorCache().clear()
    paddle.seed(0)


def through(x, y):
    """The value of y, with the gradient of x."""
    return x + (y - x).detach()


class Quantizer(nn.Layer):
    """Each part is a method, so that a subclass can get one of them wrong."""

    def __init__(self, bits=8):
        super().__init__()
        self.top = 2 ** (bits - 1) - 1
        self.register_buffer("peak", paddle.full([1], 0.5))

    def observe(self, x):
        if self.training:
            self.update(x, 0.9)

    def update(self, x, rate):
        paddle.assign(rate * self.peak + (1 - rate) * x.detach().abs().max(), self.peak)

    def rounded(self, position):
        return position.round()

    def clipped(self, level):
        return level.clip(-self.top, self.top)

    def quantized(self, x):
        step = self.peak / self.top
        return through(x, self.clipped(self.rounded(x / step)) * step)

    def forward(self, x):
        self.observe(x)
        return self.quantized(x)


class Quantized(nn.Layer):
    def __init__(self, inner, bits):
        super().__init__()
        self.input_quant, self.weight_quant = Quantizer(bits), Quantizer(bits)
        self.weight, self.bias = inner.weight, inner.bias

    def forward(self, x):
        x, weight = self.input_quant(x), self.weight_quant(self.weight)
        if len(weight.shape) == 4:
            return F.conv2d(x, weight, self.bias, padding=1)
        return F.linear(x, weight, self.bias)


class Residual(nn.Layer):
    def __init__(self, bits=8):
        super().__init__()
        self.stem = Quantized(nn.Conv2D(1, 4, 3), bits)
        self.conv = Quantized(nn.Conv2D(4, 4, 3, bias_attr=False), bits)
        self.bn, self.drop = nn.BatchNorm2D(4), nn.Dropout(0.2)
        self.fc = Quantized(nn.Linear(64, 10), bits)

    def forward(self, x):
        x = F.relu(self.stem(x))
        x = F.relu(x + self.bn(self.conv(x)))
        return self.fc(self.drop(F.max_pool2d(x, 2).flatten(1)))


def with_stock_quantizers(model, bits=8):
    quanter = FakeQuanterWithAbsMaxObserver(moving_rate=0.9, bit_length=bits)
    config = QuantConfig(activation=None, weight=None)
    config.add_type_config([nn.Linear, nn.Conv2D], activation=quanter, weight=quanter)
    return QAT(config).quantize(model)


def stock(bits=8):
    layers = nn.Conv2D(1, 2, 3), nn.BatchNorm2D(2), nn.ReLU(), nn.Flatten(), nn.Linear(72, 10)
    return with_stock_quantizers(nn.Sequential(*layers), bits)


def batches(count=4, shape=(8, 1, 8, 8)):
    random = np.random.default_rng(0)
    return [
        (random.standard_normal(shape, np.float32), random.integers(10, size=shape[0]))
        for _ in range(count)
    ]


def check(reference, candidate, data=None, **options):
    defaults = {
        "loss": F.cross_entropy,
        "optimizer": lambda params: paddle.optimizer.Momentum(0.01, parameters=params),
        "before_step": lambda model, step: model.eval() if step == EVAL_STEP else model.train(),
    }
    return qparity.check(reference, candidate, data or batches(), **defaults | options)


def static(model, full_graph=True):
    return paddle.jit.to_static(copy.deepcopy(model), full_graph=full_graph)


def found(result):
    assert result.verdict == "diverge", result
    return result.first.step, result.first.layer, result.first.cause


def program_of(make, shape=(1, 8, 8)):
    """With the seed that the layer had, and so with its weights."""
    paddle.seed(0)
    paddle.enable_static()
    try:
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            output = make()(paddle.static.data("x", [None, *shape]))
        paddle.static.Executor().run(startup)
    finally:
        paddle.disable_static()
    return main, output
