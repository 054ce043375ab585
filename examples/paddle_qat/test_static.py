"""The model must train alike in dygraph mode and under to_static."""

import copy
from typing import Any

import paddle
from quant import Net


def test_static(parity: Any) -> None:
    paddle.seed(0)
    model = Net()
    batches = [(paddle.randn([8, 1, 8, 8]), paddle.randint(0, 10, [8])) for _ in range(3)]
    parity(
        model,
        paddle.jit.to_static(copy.deepcopy(model), full_graph=True),
        batches,
        loss=paddle.nn.functional.cross_entropy,
        optimizer=lambda params: paddle.optimizer.SGD(0.01, parameters=params),
    )
