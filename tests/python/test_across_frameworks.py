"""PyTorch against Paddle: other names, transposed weights, other generators."""

import itertools
import re

import numpy as np
import pytest
import torch  # Before Paddle, whose OpenMP library would otherwise mix with conda's, and may hang.
from models import HomeMade, QLinear, batches, found

# isort: split
import paddle
from paddle.nn.quant.quant_layers import FakeQuantMovingAverageAbsMax
from paddle.quantization.quanters.abs_max import FakeQuanterWithAbsMaxObserverLayer
from paddle_models import program_of

import qparity
from qparity._frameworks.paddle_side import PaddleSide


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


ADAM = (
    lambda params: torch.optim.Adam(params, 1e-3),
    lambda params: paddle.optimizer.Adam(1e-3, parameters=params),
)
MOMENTUM = (
    lambda params: torch.optim.SGD(params, 0.03, 0.9),
    lambda params: paddle.optimizer.Momentum(0.03, 0.9, parameters=params),
)
ORDERS = pytest.mark.parametrize("order", [1, -1], ids=["torch-paddle", "paddle-torch"])
GRAPHS = pytest.mark.parametrize("static", [False, True], ids=["dygraph", "static"])


def check(ours, theirs, order=1, static=False, optimizer=ADAM, data=None, **options):
    theirs = paddle.jit.to_static(theirs, full_graph=True) if static else theirs
    return qparity.check(
        *(ours, theirs)[::order],
        data or batches(shape=(32, 10)),
        loss=(torch.nn.functional.cross_entropy, paddle.nn.functional.cross_entropy)[::order],
        optimizer=optimizer[::order],
        before_step=lambda model, step: model.eval() if step == 3 else model.train(),
        **options,
    )


def test_the_same_model_agrees():
    result = check(*pair())
    result.assert_agree()
    assert not result.notes


def test_dropout_is_followed_beside_a_layer_that_varies():
    class Unsteady(paddle.nn.Layer):
        """Differs in the last bit from one run to the next, as a GPU's atomic sums do."""

        runs = itertools.count()

        def forward(self, x):
            return x * (1 + 2**-23 * (next(self.runs) % 2))

    ours, theirs = pair()
    ours.append(torch.nn.Identity())
    theirs.add_sublayer("4", Unsteady())
    check(ours, theirs).assert_agree()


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


class TorchCall(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class PaddleCall(paddle.nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def check_convolutions(ours=torch.relu, theirs=paddle.nn.functional.relu, eps=1e-5, **options):
    """The last pool divides by 9, and Paddle's backward kernel has a ninth in float32."""
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), TorchCall(ours), nn.MaxPool2d(2)
    ours = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 4))
    nn = paddle.nn
    layers = nn.Conv2D(2, 4, 3, bias_attr=False), nn.BatchNorm2D(4, epsilon=eps), PaddleCall(theirs)
    theirs = nn.Sequential(
        *layers, nn.MaxPool2D(2), nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(4, 4)
    )
    for name, weight in ours.state_dict().items():
        if name.endswith(("weight", "bias")):
            theirs.state_dict()[name].set_value(
                (weight.T if weight.ndim == 2 else weight).contiguous().numpy()
            )
    draw = np.random.RandomState(0)
    data = [(draw.randn(4, 2, 8, 8).astype("float32"), np.arange(4)) for _ in range(4)]
    data[1] = tuple(map(paddle.to_tensor, data[1]))
    options.setdefault("accept", {"1/*var*": "Paddle's running variance is biased"})
    return check(ours, theirs, data=data, **options)


@ORDERS
@GRAPHS
@pytest.mark.parametrize("optimizer", [MOMENTUM, ADAM], ids=["momentum", "adam"])
def test_convolutions_agree(order, static, optimizer):
    check_convolutions(order=order, static=static, optimizer=optimizer).assert_agree()


@ORDERS
@GRAPHS
def test_a_small_factor_is_found_with_its_op_and_line(order, static):
    def scaled(x):
        return paddle.nn.functional.relu(x) * 1.0001

    result = check_convolutions(theirs=scaled, order=order, static=static)
    assert found(result) == (0, "2", "operand-scaled")
    line = f"test_across_frameworks.py:{scaled.__code__.co_firstlineno + 1}"
    assert re.search(rf"pd_op\.scale +{line}", str(result))


@ORDERS
def test_differences_of_meaning_are_found(order):
    variance = check_convolutions(order=order, accept=None)
    assert found(variance)[:2] == (0, "1") and re.search("1/(running_var|_variance)", str(variance))
    assert found(check_convolutions(order=order, eps=1e-6)) == (0, "1", "attribute-changed")
    faster = ADAM[0], lambda params: paddle.optimizer.Adam(1.01e-3, parameters=params)
    assert found(check_convolutions(order=order, optimizer=faster)) == (0, "0", "optimizer-setting")


@ORDERS
def test_other_random_numbers_are_inconclusive(order):
    noisy = lambda x: x + torch.randn_like(x), lambda x: x + paddle.randn(x.shape)
    text = str(check_convolutions(*noisy, order=order))
    assert text.startswith("INCONCLUSIVE") and "random numbers" in text


@ORDERS
@GRAPHS
def test_the_reference_takes_the_candidates_dropout_mask(order, static):
    def at(rate):
        layers = torch.nn.Dropout(0.3), paddle.nn.Dropout(rate)
        return check_convolutions(*layers, order=order, static=static, optimizer=MOMENTUM)

    at(0.3).assert_agree()
    assert found(at(0.6)) == (0, "2.function", "attribute-changed")


@ORDERS
def test_a_quantized_transposed_weight_in_a_static_graph(order):
    ours, theirs = (model[0] for model in pair())
    # Unlike the other, this quantizer can be made static, though only for training.
    theirs.input_quant = FakeQuanterWithAbsMaxObserverLayer(None)
    theirs.weight_quant = FakeQuanterWithAbsMaxObserverLayer(None)
    check(ours, theirs, order, static=True, data=batches(shape=(32, 10))[:2]).assert_agree()


@pytest.mark.parametrize("only_on_one_side", [None, "clipping", "amsgrad"])
def test_small_updates(only_on_one_side):
    torch.manual_seed(0)
    ours, theirs = torch.nn.Linear(10, 10), paddle.nn.Linear(10, 10)
    theirs.weight.set_value(np.ascontiguousarray(ours.weight.detach().numpy().T))
    theirs.bias.set_value(ours.bias.detach().numpy())
    amsgrad = only_on_one_side == "amsgrad"
    clip = paddle.nn.ClipGradByGlobalNorm(0.1) if only_on_one_side == "clipping" else None
    result = qparity.check(
        ours,
        theirs,
        batches(12, shape=(32, 10)),
        loss=(torch.nn.functional.cross_entropy, paddle.nn.functional.cross_entropy),
        optimizer=(
            lambda params: torch.optim.Adam(params, 2e-5, (0.9, 0.95), amsgrad=amsgrad),
            lambda params: paddle.optimizer.Adam(
                2e-5, 0.9, 0.95, parameters=params, grad_clip=clip
            ),
        ),
    )
    assert result.verdict == ("diverge" if only_on_one_side else "agree"), result


def with_a_program(form, folder, factor=1.0, rate=0.0):
    """Its biases are all 0 and its norms all alike, so their values do not say which is which."""

    def make():
        nn = paddle.nn
        layers = nn.Linear(10, 12), nn.LayerNorm(12), nn.Linear(12, 12), nn.LayerNorm(12)
        scaled = PaddleCall(lambda x: paddle.nn.functional.relu(x) * factor)
        return nn.Sequential(*layers, scaled, nn.Dropout(rate), nn.Linear(12, 12))

    paddle.seed(0)
    theirs, nn = make(), torch.nn
    layers = nn.Linear(10, 12), nn.LayerNorm(12), nn.Linear(12, 12), nn.LayerNorm(12)
    ours = nn.Sequential(*layers, nn.ReLU(), nn.Dropout(rate), nn.Linear(12, 12))
    ours.load_state_dict({k: torch.tensor(v.numpy().T) for k, v in theirs.state_dict().items()})
    if form == "raw":
        return ours, program_of(make, [10])
    paddle.jit.save(theirs, str(folder / "m"), [paddle.static.InputSpec([None, 10])])
    return ours, paddle.jit.load(str(folder / "m"))


@ORDERS
@pytest.mark.parametrize("form", ["raw", "loaded"])
def test_a_program_without_layers(form, order, tmp_path):
    result = check(*with_a_program(form, tmp_path), order, optimizer=MOMENTUM)
    result.assert_agree()
    assert not result.notes
    result = check(*with_a_program(form, tmp_path, 1.00001), order, optimizer=MOMENTUM)
    assert found(result) == (0, "", "operand-scaled")


@ORDERS
def test_dropout_in_a_raw_program_is_inconclusive(order, tmp_path):
    result = check(*with_a_program("raw", tmp_path, rate=0.3), order, optimizer=MOMENTUM)
    assert "random numbers" in result.reason


def test_paddle_on_a_gpu_is_inconclusive(monkeypatch):
    monkeypatch.setattr(PaddleSide, "device", lambda side: "Place(gpu:0)")
    assert "the candidate is on Place(gpu:0)" in check(*pair()).reason


@ORDERS
@GRAPHS
@pytest.mark.parametrize("way", ["plain", "mask", "channels last"])
def test_a_maximum_among_near_ties_agrees_and_a_small_factor_shows(order, static, way):
    """The values of each window are equal in float32, and not quite in float64."""
    F = paddle.nn.functional
    rest = np.arange(16, dtype="float32").reshape(4, 4) * 2.0**-40

    def pooled(x):
        if way == "channels last":
            x = F.max_pool2d(x.transpose([0, 2, 3, 1]), 2, data_format="NHWC")
            return x.transpose([0, 3, 1, 2])
        return F.max_pool2d(x, 2, return_mask=True)[0] if way == "mask" else F.max_pool2d(x, 2)

    def checked(factor):
        ours = torch.nn.Sequential(
            torch.nn.Conv2d(1, 1, 1),
            TorchCall(lambda x: torch.max_pool2d(x + torch.tensor(rest), 2).flatten(1)),
        )
        theirs = paddle.nn.Sequential(
            paddle.nn.Conv2D(1, 1, 1),
            PaddleCall(lambda x: pooled(x + paddle.assign(rest)).flatten(1) * factor),
        )
        for name, value in (("weight", 1.0), ("bias", 0.0)):
            getattr(ours[0], name).data.fill_(value)
            getattr(theirs[0], name).set_value(getattr(ours[0], name).detach().numpy())
        x = np.random.RandomState(0).uniform(1, 2, (16, 1, 2, 2)).astype("float32")
        data = [(x.repeat(2, 2).repeat(2, 3), np.arange(16) % 4)]
        return check(ours, theirs, order, static, MOMENTUM, data)

    checked(1.0).assert_agree()
    assert found(checked(1.0001)) == (0, "1", "operand-scaled")
