"""qparity.checkup on Paddle."""

import numpy as np
import paddle_models
import pytest
from paddle_models import Quantizer, nn, paddle, through

import qparity

F = nn.functional
BATCHES = paddle_models.batches(2, (8, 16))


def net(kind=Quantizer):
    layers = {"fc1": nn.Linear(16, 32), "early": Quantizer(), "fc2": nn.Linear(32, 32)}
    layers |= {"mid": kind(), "drop": nn.Dropout(0.1), "fc3": nn.Linear(32, 10)}
    return nn.Sequential(*layers.items())


def checkup(make, *checks, batches=BATCHES, **options):
    paddle.seed(0)
    defaults = {
        "loss": F.cross_entropy,
        "optimizer": lambda params: paddle.optimizer.Adam(0.01, parameters=params),
        "checks": checks or None,
    }
    return qparity.checkup(make, batches, **defaults | options)


def found(make, check, **options):
    first = (report := checkup(make, check, **options)).results[check].first
    assert first is not None, report
    return first.tensor, first.cause


def imperative():
    model = nn.Sequential(nn.Conv2D(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(72, 10))
    aware = paddle.quantization.ImperativeQuantAware(weight_quantize_type="channel_wise_abs_max")
    return aware.quantize(model)


@pytest.mark.parametrize(
    "make",
    [paddle_models.stock, imperative, pytest.param(paddle_models.Residual, marks=pytest.mark.slow)],
)
def test_sound_models_pass(make):
    checkup(make, batches=paddle_models.batches(2)).assert_agree()


def test_the_generator_ends_as_it_began():
    paddle.seed(0)
    expected = paddle.rand([4]).numpy()
    checkup(net, "repeat")
    np.testing.assert_array_equal(paddle.rand([4]).numpy(), expected)


class Unsaved(Quantizer):
    def __init__(self):
        super().__init__()
        self.register_buffer("peak", paddle.full([1], 0.5), persistable=False)


class WarmingUp(Quantizer):
    steps = 0

    def forward(self, x):
        self.steps += self.training
        return super().forward(x) * (1 + (self.steps > 1000))


class Resized(Quantizer):
    def update(self, x, rate):
        self.peak = rate * self.peak + (1 - rate) * x.detach().abs().max(0)


class Unguarded(Quantizer):
    def observe(self, x):
        self.update(x, 0.9)


class Starting(Quantizer):
    started = False

    def observe(self, x):
        if not self.started:
            self.update(x, 0.0)
            self.started = True


class Noisy(Quantizer):
    def rounded(self, position):
        return (position + np.random.default_rng().random()).floor()


class NoEstimator(Quantizer):
    def quantized(self, x):
        return self.clipped(self.rounded(x / self.peak * self.top)) * self.peak / self.top


class OnlyItsScale(Quantizer):
    def quantized(self, x):
        return x.sign() * x.abs().mean()


class Off(Quantizer):
    def quantized(self, x):
        return (super().quantized(x), x)[1]


class Bypassing(nn.Layer):
    def __init__(self):
        super().__init__()
        self.inner = paddle_models.Quantized(nn.Linear(32, 32), 8)

    def forward(self, x):
        return F.linear(x, self.inner.weight)


def layer(finish):
    class Layer(nn.Linear):
        def forward(self, x):
            return F.linear(x, finish(self.weight, (self.weight * 99).round() / 99))

    return lambda: Layer(32, 32)


@pytest.mark.parametrize(
    ("kind", "check", "tensor", "cause"),
    [
        (Noisy, "repeat", "mid/output", "not-repeatable"),
        (Unsaved, "resume", "mid/peak", "not-in-checkpoint"),
        (WarmingUp, "resume", "mid/steps", "not-in-checkpoint"),
        (Resized, "resume", "mid/peak", "not-in-checkpoint"),
        (Unguarded, "eval", "mid/peak", "observer-updated-in-eval"),
        (Starting, "eval", "mid/started", "observer-updated-in-eval"),
        (NoEstimator, "quantizers", "mid/input.grad", "gradient-dropped"),
        (OnlyItsScale, "quantizers", "mid/input.grad", "gradient-dropped"),
        (Off, "quantizers", "mid/output", "left-in-float"),
        (Bypassing, "quantizers", "mid.inner.input_quant/output", "quantizer-not-called"),
        (layer(lambda w, rounded: rounded), "quantizers", "mid/input.grad", "gradient-dropped"),
        (layer(lambda w, rounded: w), "quantizers", "mid/output", "left-in-float"),
    ],
)
def test_a_fault_is_found(kind, check, tensor, cause):
    assert found(lambda: net(kind), check) == (tensor, cause)


def test_rounding_in_a_layers_own_code_counts():
    report = checkup(lambda: net(layer(through)), "quantizers")
    assert report and "2 quantizers" in str(report), report


def test_a_residual_path_does_not_hide_a_detach():
    class Block(nn.Linear):
        def forward(self, x):
            return x + super().forward(self.finish(x, (x * 99).round() / 99))

    def block(finish):
        kind = type("Other", (Block,), {"finish": staticmethod(finish)})
        return lambda: net(lambda: kind(32, 32))

    checkup(block(through), "quantizers").assert_agree()
    assert found(block(lambda _, y: y.detach()), "quantizers")[1] == "gradient-dropped"


def test_dropout_that_stays_on_in_eval_mode_is_found():
    stuck = type("Stuck", (nn.Layer,), {"forward": lambda _, x: F.dropout(x, 0.1)})
    assert found(lambda: net(stuck), "eval") == ("mid/output", "mode-frozen")
    checkup(net, "eval").assert_agree()


def test_an_optimizer_that_forgets_is_found():
    class Forgetful(paddle.optimizer.Momentum):
        def set_state_dict(self, state):
            pass

    given = found(net, "resume", optimizer=lambda params: Forgetful(0.1, parameters=params))
    assert given[0].startswith("(optimizer)/") and given[1] == "optimizer-state-lost"


class Dynamic(Quantizer):
    def observe(self, x):
        paddle.assign(x.detach().abs().max().reshape([1]), self.peak)


def test_a_stock_observer_runs_twice_under_recompute():
    from paddle.distributed.fleet.utils import recompute

    def make():
        paddle.seed(0)
        return paddle_models.with_stock_quantizers(nn.Sequential(nn.Linear(16, 10)))

    assert found(make, "recompute")[1] == "observer-updated-twice"
    checkup(lambda: nn.Sequential(nn.Linear(16, 10), Dynamic()), "recompute").assert_agree()

    x, (plain, lean) = paddle.to_tensor(BATCHES[0][0], stop_gradient=False), (make(), make())
    plain(x).sum().backward()
    recompute(lean, x, use_reentrant=False).sum().backward()
    assert plain[0].activation_quanter._state != lean[0].activation_quanter._state


@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_takes_a_models_own_blocks(reentrant):
    from paddle.distributed.fleet.utils import recompute

    class Lean(nn.Layer):
        def __init__(self, kind):
            super().__init__()
            self.fc, self.block = nn.Linear(16, 16), nn.Sequential(kind(), nn.Linear(16, 10))

        def forward(self, x):
            return recompute(self.block, self.fc(x), use_reentrant=reentrant)

    assert found(lambda: Lean(Quantizer), "recompute") == ("block.0/peak", "observer-updated-twice")
    checkup(lambda: Lean(Dynamic), "recompute", "quantizers").assert_agree()


def test_compile_holds_the_static_graph_to_dygraph():
    paddle_models.start_afresh()
    checkup(lambda: nn.Sequential(nn.Linear(16, 10), Quantizer()), "compile").assert_agree()
