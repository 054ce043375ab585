"""Dumps from the user's own loop, in Paddle."""

import contextlib

import numpy as np
import pytest
from paddle_models import F, batches, found, nn, paddle

import qparity


class Round(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x, owner):
        ctx.owner, scale = owner, x.abs().max()
        level = x * (1 / scale) * 127 if owner.reordered else x / scale * 127
        return owner.rounding(level) * scale / 127

    @staticmethod
    def backward(ctx, dy):
        return dy if ctx.owner.factor == 1 else dy * ctx.owner.factor


class Quantizer(nn.Layer):
    reordered, factor = False, 1

    def rounding(self, x):
        return paddle.round(x)

    def forward(self, x):
        return Round.apply(x, self)


class Linear(nn.Linear):
    reordered = False

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.input_quant, self.weight_quant = Quantizer(), Quantizer()

    def forward(self, x):
        x, weight = self.input_quant(x), self.weight_quant(self.weight)
        if self.reordered:
            return x[:, 8:] @ weight[8:] + x[:, :8] @ weight[:8] + self.bias
        return F.linear(x, weight, self.bias)


class Gated(nn.Layer):
    def __init__(self):
        super().__init__()
        self.a, self.b = Linear(16, 16), Linear(16, 16)

    def forward(self, x):
        return self.a(x) * F.sigmoid(self.b(x)) + x.tanh()


class Net(nn.Layer):
    """The gradient of the stem's bias is all rounding error, and `x` has many uses."""

    def __init__(self, reordered=False):
        super().__init__()
        paddle.seed(0)
        self.stem, self.bn, self.gated = Linear(64, 16), nn.BatchNorm1D(16), Gated()
        self.drop, self.head = nn.Dropout(0.25), Linear(16, 10)
        for layer in self.sublayers():
            layer.reordered = reordered

    def forward(self, x):
        x = self.bn(self.stem(x.flatten(1)))
        return self.head(self.drop(self.gated(x) + x.sin() + x))


def loop(model, path=None, parts=1, seed=5, **options):
    paddle.seed(seed)
    own = paddle.optimizer.AdamW(1e-3, parameters=model.parameters())
    with qparity.Recorder(path, model, own, **options) if path else contextlib.nullcontext() as rec:
        for batch in batches(3)[options.get("start") :]:
            with rec.step() if rec else contextlib.nullcontext():
                for x, y in zip(*(paddle.to_tensor(t).chunk(parts) for t in batch), strict=True):
                    F.cross_entropy(model(x), y).backward()
                own.step()
                own.clear_grad()
    return rec and rec.result


def assert_same_state(first, second):
    for a, b in zip(first.parameters(), second.parameters(), strict=True):
        np.testing.assert_array_equal(a.numpy(), b.numpy())


def test_recording_does_not_change_the_run(tmp_path):
    plain, recorded = Net(), Net()
    loop(plain)
    loop(recorded, tmp_path / "a.h5")
    assert_same_state(plain, recorded)


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("large", [False, True])
def test_a_follower_with_other_sums_and_other_dropout(tmp_path, monkeypatch, parts, large):
    if large:
        monkeypatch.setattr("qparity._recording.steps.MOST_BORDER_BYTES", 1000)
    first, second = Net(), Net(reordered=True)
    loop(first, tmp_path / "a.h5", parts)
    result = loop(second, tmp_path / "b.h5", parts, seed=6, follow=tmp_path / "a.h5")
    assert "layers=True" in result.reason if large else result
    assert_same_state(first, second)


def test_a_follower_that_begins_late(tmp_path):
    first, second = Net(), Net(reordered=True)
    loop(first, tmp_path / "a.h5")
    loop(second, tmp_path / "b.h5", start=2, follow=tmp_path / "a.h5").assert_agree()
    assert_same_state(first, second)


@pytest.mark.parametrize(
    ("layer", "change", "cause"),
    [
        ("gated.a.input_quant", {"rounding": lambda x: paddle.floor(x)}, "rounding-mode"),
        ("gated.a.input_quant", {"factor": 0.5}, "gradient-scaled"),
        ("gated.b.weight_quant", {"factor": 1.001}, "gradient-scaled"),
        ("bn", {"_epsilon": 0.01}, "attribute-changed"),
    ],
)
def test_a_difference_has_the_followers_line_and_cause(tmp_path, layer, change, cause):
    second = Net(reordered=True)
    vars(dict(second.named_sublayers())[layer]).update(change)
    loop(Net(), tmp_path / "a.h5")
    result = loop(second, tmp_path / "b.h5", follow=tmp_path / "a.h5")
    assert found(result) == (0, layer, cause)
    assert result.first.source.startswith("test_paddle_recorder.py:")
    assert qparity.diff(tmp_path / "a.h5", tmp_path / "b.h5").to_dict() == result.to_dict()


@pytest.mark.parametrize(("path", "layer"), [("head", "head.input_quant"), ("gated.a", "")])
def test_a_gradient_is_placed_in_the_layer_that_has_all_uses_of_its_tensor(tmp_path, path, layer):
    first = Net()
    dict(first.named_sublayers())[path].input_quant.factor = 0.5
    loop(first, tmp_path / "a.h5")
    assert found(loop(Net(), tmp_path / "b.h5", follow=tmp_path / "a.h5"))[:2] == (0, layer)
