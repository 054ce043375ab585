"""PyTorch against Paddle: other names, transposed weights, other generators."""

import itertools

import numpy as np
import pytest
import torch  # Before Paddle, whose OpenMP library would otherwise mix with conda's, and may hang.
from models import HomeMade, QLinear, batches, found

# isort: split
import paddle
from paddle.nn.quant.quant_layers import FakeQuantMovingAverageAbsMax

import qparity


class LikePaddle(HomeMade):
    def __init__(self):
        super().__init__()
        self.scale.fill_(0.001)

    def rounded(self, x, scale):
        position = self.position(x.clamp(-scale, scale), scale).double()
        return (position.sign() * (position.abs() + 0.5).floor()).float()


class PaddleQLinear(paddle.nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.input_quant = FakeQuantMovingAverageAbsMax()
        self.weight_quant = FakeQuantMovingAverageAbsMax()

    def forward(self, x):
        return self.input_quant(x) @ self.weight_quant(self.weight) + self.bias


def pair(quantizer=LikePaddle):
    torch.manual_seed(0)
    nn = torch.nn
    ours = nn.Sequential(
        QLinear(quantizer, 10, 12), nn.LayerNorm(12), nn.Dropout(0.3), QLinear(quantizer, 12, 12)
    )
    nn = paddle.nn
    theirs = nn.Sequential(
        PaddleQLinear(10, 12), nn.LayerNorm(12), nn.Dropout(0.3), PaddleQLinear(12, 12)
    )
    for index in (0, 3):
        theirs[index].weight.set_value(np.ascontiguousarray(ours[index].weight.detach().numpy().T))
        theirs[index].bias.set_value(ours[index].bias.detach().numpy())
    return ours, theirs


def check(ours, theirs, **options):
    return qparity.check(
        ours,
        theirs,
        batches(shape=(32, 10)),
        loss=(torch.nn.functional.cross_entropy, paddle.nn.functional.cross_entropy),
        optimizer=(
            lambda params: torch.optim.Adam(params, 1e-3),
            lambda params: paddle.optimizer.Adam(1e-3, parameters=params),
        ),
        before_step=lambda model, step: model.eval() if step == 3 else model.train(),
        **options,
    )


def test_the_same_model_agrees():
    result = check(*pair())
    result.assert_agree()
    assert not result.notes


def test_dropout_is_followed_in_the_run_without_taps_too():
    class Unsteady(paddle.nn.Layer):
        """Differs in the last bit from one run to the next, as a GPU's atomic sums do."""

        runs = itertools.count()

        def forward(self, x):
            return x * (1 + 2**-23 * (next(self.runs) % 2))

    ours, theirs = pair()
    ours.append(torch.nn.Identity())
    theirs.add_sublayer("4", Unsteady())
    result = check(ours, theirs)
    result.assert_agree()
    assert "also judged untapped" in result.notes[0]


@pytest.mark.parametrize(
    ("layer", "name", "value", "expected"),
    [
        (
            lambda model: model[3].weight_quant,
            "_moving_rate",
            0.99,
            ("3.weight_quant", "moving-rate"),
        ),
        (lambda model: model[2], "p", 0.6, ("2", "attribute-changed")),
    ],
)
def test_another_setting_is_found(layer, name, value, expected):
    ours, theirs = pair()
    setattr(layer(theirs), name, value)
    assert found(check(ours, theirs)) == (0, *expected)


def test_each_frameworks_own_rounding_of_ties_is_found():
    class HalfToEven(LikePaddle):
        rounded = HomeMade.rounded

    assert found(check(*pair(HalfToEven))) == (0, "0.input_quant", "tie-rounding")
