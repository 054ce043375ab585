"""Paddle 2.6, whose programs stay closed. scripts/test-peers makes an environment with it."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.quantization import ImperativeQuantAware

import qparity


class Gate(nn.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        y = x if paddle.in_dynamic_mode() else x * self.factor
        return y + (x - y).detach()


def make(factor):
    paddle.seed(0)
    model = nn.Sequential(nn.Conv2D(1, 2, 3), Gate(factor), nn.Flatten(), nn.Linear(72, 10))
    ImperativeQuantAware(weight_bits=4, activation_bits=4).quantize(model)
    return model


@pytest.mark.parametrize("factor", [1.0, 0.9999])
def test_whole_steps_of_a_static_graph(factor):
    random = np.random.default_rng(0)
    shape = (8, 1, 8, 8)
    result = qparity.check(
        make(factor),
        paddle.jit.to_static(make(factor), full_graph=True),
        [
            (random.standard_normal(shape, np.float32), random.integers(10, size=8))
            for _ in range(4)
        ],
        loss=nn.functional.cross_entropy,
        optimizer=lambda params: paddle.optimizer.Momentum(0.01, parameters=params),
        before_step=lambda model, step: model.eval() if step == 2 else model.train(),
    )
    assert "only outputs, gradients and state were compared" in result.notes[0]
    if factor == 1:
        result.assert_agree()
    else:
        assert (result.first.step, result.first.side) == (0, "candidate")


def test_a_checkup_passes_stock_quantizers_and_finds_a_model_with_none():
    random = np.random.default_rng(0)
    batches = [(random.standard_normal((8, 1, 8, 8), np.float32), random.integers(10, size=8))] * 2
    options = {
        "loss": nn.functional.cross_entropy,
        "optimizer": lambda params: paddle.optimizer.Adam(parameters=params),
    }
    qparity.checkup(lambda: make(1), batches, **options).assert_agree()
    plain = qparity.checkup(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), batches, **options
    )
    assert plain.results["quantizers"].first.cause == "left-in-float"
