"""The same faults before qparity, PaDiff and PyTorch's Numeric Suite. Needs torch, paddle, padiff.

Each gets a small quantized network and a PyTorch copy with a fault in its quantizer, for
10 steps. PaDiff only takes Paddle as the reference, and runs at its default tolerance and at 1e-4.
"""

import contextlib
import io
import os
import tempfile
from typing import Any

import torch  # First, as conda's needs a newer C++ library than Paddle would load.
import torch.ao.ns._numeric_suite as numeric_suite
import torch.nn.functional as F
from faulty_net import DATA, FAULTS, Net, Quantizer, set_mode

# isort: split
import paddle
import padiff

import qparity


class PaddleQuantizer(paddle.nn.Layer):  # type: ignore[misc]
    scale: Any

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("scale", paddle.ones([1]))

    def forward(self, x: Any) -> Any:
        value = x.detach()
        if self.training:
            self.scale = 0.9 * self.scale + 0.1 * value.abs().max()
        u = value / self.scale * 127
        level = u.sign() * (u.abs() + 0.5).floor()
        return level.clip(-127, 127) * self.scale / 127 + (x - value)


class PaddleNet(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.fc1 = paddle.nn.Linear(64, 256)
        self.quant = PaddleQuantizer()
        self.fc2 = paddle.nn.Linear(256, 10)
        for name, value in Net("none").named_parameters():
            self.state_dict()[name].set_value(value.detach().t().contiguous().numpy())

    def forward(self, x: Any) -> Any:
        return self.fc2(self.quant(self.fc1(x)))


def with_qparity(fault: str) -> str:
    result = qparity.check(
        PaddleNet(),
        Net(fault),
        DATA,
        loss=(paddle.nn.functional.cross_entropy, F.cross_entropy),
        optimizer=(lambda p: paddle.optimizer.SGD(0.01, p), lambda p: torch.optim.SGD(p, 0.01)),
        before_step=set_mode,
    )
    first = result.first
    return f"step {first.step}, {first.layer}, {first.cause}" if first else result.verdict


def with_padiff(fault: str, **options: float) -> str:
    layer, module = PaddleNet(), Net(fault)
    optimizers = [
        paddle.optimizer.SGD(0.01, layer.parameters()),
        torch.optim.SGD(module.parameters(), 0.01),
    ]
    for step, (x, target) in enumerate(DATA):
        set_mode(layer, step)
        set_mode(module, step)
        label = paddle.to_tensor(target.numpy())
        losses = [
            lambda y, label=label: paddle.nn.functional.cross_entropy(y, label),
            lambda y, target=target: F.cross_entropy(y, target),
        ]
        inputs = {"x": paddle.to_tensor(x.numpy())}, {"x": x.clone()}
        with contextlib.redirect_stdout(io.StringIO()):
            if not padiff.auto_diff(
                layer, module, inputs, False, dict(options), None, losses, optimizers
            ):
                return f"fails at step {step}"
    return "passes"


def with_numeric_suite(fault: str) -> str:
    """It gives no verdict, and runs forward passes only. This is its lowest signal to noise."""
    models, lowest = [Net("none"), Net(fault)], float("inf")
    numeric_suite.prepare_model_outputs(*models, allow_list={torch.nn.Linear, Quantizer})
    for step, (x, _) in enumerate(DATA):
        for model in models:
            set_mode(model, step)
            model(x)
    for pair in numeric_suite.get_matching_activations(*models).values():
        for a, b in zip(pair["float"], pair["quantized"], strict=True):
            lowest = min(lowest, 20 * torch.log10(a.norm() / (a - b).norm()).item())
    return f"{lowest:.0f} dB"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # PaDiff writes its logs here.
        for fault in FAULTS:
            cells = [with_qparity(fault), with_padiff(fault)]
            cells += [with_padiff(fault, atol=1e-4, rtol=1e-4), with_numeric_suite(fault)]
            print("|", " | ".join([fault, *cells]), "|", flush=True)
