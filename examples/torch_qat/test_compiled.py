"""The model must train alike in eager mode and compiled."""

import copy
from typing import Any

import torch
from model import Net


def test_compiled(parity: Any) -> None:
    torch.manual_seed(0)
    model = Net()
    batches = [(torch.randn(8, 1, 8, 8), torch.randint(10, [8])) for _ in range(3)]
    parity(
        model,
        torch.compile(copy.deepcopy(model)),
        batches,
        loss=torch.nn.functional.cross_entropy,
        optimizer=lambda params: torch.optim.SGD(params, lr=0.01),
    )
