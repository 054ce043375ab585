"""Faults that only a static graph has: each is found at its step, in its layer, with its cause."""

import copy

import pytest
from paddle_models import (
    EVAL_STEP,
    Quantizer,
    Residual,
    batches,
    check,
    found,
    paddle,
    start_afresh,
    static,
    stock,
    through,
)

MODES = pytest.mark.parametrize("full_graph", [True, False], ids=["full", "default"])
BITS = pytest.mark.parametrize("bits", [8, 4])


class ShortGradient(Quantizer):
    def forward(self, x):
        return super().forward(through(x * 0.99, x))


class ShortGradientAfter(Quantizer):
    def forward(self, x):
        y = super().forward(x)
        return through(y * 0.99, y)


class ClippedGradient(Quantizer):
    def forward(self, x):
        return super().forward(through(x.clip(-0.4, 0.4), x))


class NoGradient(Quantizer):
    def forward(self, x):
        return super().forward(x.detach())


class NoGradientAfter(Quantizer):
    def forward(self, x):
        return super().forward(x).detach()


class NotStraightThrough(Quantizer):
    def quantized(self, x):
        step = self.peak / self.top
        return self.clipped(self.rounded(x / step)) * step


class TiesAway(Quantizer):
    def rounded(self, position):
        return position.sign() * (position.abs() + 0.5).floor()


class Floors(Quantizer):
    def rounded(self, position):
        return position.floor()


class Truncates(Quantizer):
    def rounded(self, position):
        return position.trunc()


class OtherRate(Quantizer):
    def observe(self, x):
        self.update(x, 0.91)


class ObservesInEval(Quantizer):
    def observe(self, x):
        self.update(x, 0.9)


class NeverObserves(Quantizer):
    def observe(self, x):
        pass


class ObservesTwice(Quantizer):
    def observe(self, x):
        seen = 0.1 * x.detach().abs().max()
        paddle.assign(0.9 * (0.9 * self.peak + seen) + seen, self.peak)


class StaleScale(Quantizer):
    def forward(self, x):
        y = self.quantized(x)
        self.observe(y * 0 + x)
        return y


class OneLevelLess(Quantizer):
    def clipped(self, level):
        return level.clip(1 - self.top, self.top - 1)


class NoClamp(Quantizer):
    def clipped(self, level):
        return level


class LeftInFloat(Quantizer):
    def quantized(self, x):
        return x


class ScaledOutput(Quantizer):
    def forward(self, x):
        return super().forward(x) * 1.001


class HalfPrecision(Quantizer):
    def forward(self, x):
        return super().forward(x).astype("float16").astype("float32")


HOME_MADE = {
    ShortGradient: "gradient-scaled",
    ShortGradientAfter: "gradient-scaled",
    ClippedGradient: "gradient-clipped",
    NoGradient: "gradient-dropped",
    NoGradientAfter: "gradient-dropped",
    NotStraightThrough: "gradient-dropped",
    TiesAway: "tie-rounding",
    Floors: "rounding-mode",
    Truncates: "rounding-mode",
    OtherRate: "moving-rate",
    ObservesInEval: "observer-updated-in-eval",
    NeverObserves: "observer-not-updated",
    ObservesTwice: "observer-updated-twice",
    StaleScale: "stale-scale",
    OneLevelLess: "level-range",
    NoClamp: "clamp-missing",
    LeftInFloat: "left-in-float",
    ScaledOutput: "operand-scaled",
    HalfPrecision: "low-precision",
}


@pytest.fixture(autouse=True)
def afresh():
    start_afresh()


@pytest.mark.parametrize(
    ("bits", "full_graph"),
    [
        (4, True),
        (8, False),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [(8, True), (4, False)]),
    ],
)
@pytest.mark.parametrize("kind", HOME_MADE, ids=lambda kind: kind.__name__)
def test_in_a_home_made_quantizer(kind, bits, full_graph):
    reference = Residual(bits)
    candidate = copy.deepcopy(reference)
    candidate.conv.input_quant = kind(bits)
    result = check(reference, static(candidate, full_graph))
    step = EVAL_STEP if kind is ObservesInEval else 0
    assert found(result) == (step, "conv.input_quant", HOME_MADE[kind]), result
    assert result.first.side == "candidate"


@pytest.mark.parametrize("where", ["stem.weight_quant", "fc.weight_quant", "fc.input_quant"])
@pytest.mark.parametrize("kind", [ShortGradient, Floors, ScaledOutput, NoGradientAfter])
def test_in_other_places(kind, where):
    reference = Residual(4)
    candidate = copy.deepcopy(reference)
    layer, name = where.split(".")
    setattr(getattr(candidate, layer), name, kind(4))
    assert found(check(reference, static(candidate))) == (0, where, HOME_MADE[kind])


def test_a_fault_that_begins_in_a_step_that_is_not_examined():
    class Late(Quantizer):
        def __init__(self, bits):
            super().__init__(bits)
            self.register_buffer("calls", paddle.zeros([1]))

        def forward(self, x):
            paddle.assign(self.calls + 1, self.calls)
            if not paddle.in_dynamic_mode():
                x = through(x * (1 - 1e-4 * (self.calls > 5).astype("float32")), x)
            return super().forward(x)

    model = Residual(4)
    model.conv.input_quant = Late(4)
    result = check(model, static(model), batches(8), before_step=None)
    assert found(result) == (5, "conv.input_quant", "gradient-scaled")


def test_a_fault_that_the_next_quantizer_rounds_away():
    class Gain(paddle.nn.Layer):
        def forward(self, x):
            return x if paddle.in_dynamic_mode() else x * 1.00002

    model = paddle.nn.Sequential(paddle.nn.Linear(8, 8), Gain(), Quantizer(4))
    model.eval()
    result = check(model, static(model), loss=None, optimizer=None, before_step=None)
    assert found(result) == (0, "1", "operand-scaled")


@pytest.mark.parametrize("kind", [Quantizer, NotStraightThrough, OneLevelLess, ShortGradient])
def test_with_bits_that_the_translator_has_made_an_input(kind):
    static(Residual(8), False)(paddle.ones([8, 1, 8, 8]))
    reference = Residual(4)
    candidate = copy.deepcopy(reference)
    candidate.conv.input_quant = kind(4)
    result = check(reference, static(candidate, False), before_step=None)
    if kind is Quantizer:
        result.assert_agree()
    else:
        assert found(result) == (0, "conv.input_quant", HOME_MADE[kind]), result


def plant_in_op(monkeypatch, model, **settings):
    """In the last layer's quantizer of activations, while a program is being built."""
    name = "fake_quantize_dequantize_moving_average_abs_max"
    own, layer = getattr(paddle._C_ops, name), model[4].activation_quanter

    def op(x, scale, accum, state, *rest):
        given = dict(zip(("moving_rate", "bit_length", "is_test", "round_type"), rest, strict=True))
        if not paddle.in_dynamic_mode() and x.shape == [8, 72]:
            given |= settings
            if accum is None:
                accum, state = layer._accum, layer._state
        return own(x, scale, accum, state, *given.values())

    monkeypatch.setattr(paddle._C_ops, name, op)


@MODES
@BITS
@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("moving_rate", 0.91, "moving-rate"),
        ("bit_length", 6, "level-range"),
        ("round_type", 0, "tie-rounding"),
    ],
)
def test_in_an_attribute_of_a_stock_op(name, value, cause, bits, full_graph, monkeypatch):
    reference = stock(bits)
    candidate = static(reference, full_graph)
    plant_in_op(monkeypatch, candidate, **{name: value})
    result = check(reference, candidate, before_step=None)
    assert found(result) == (0, "4.activation_quanter", cause), result
    assert result.first.side == "candidate"
    assert f"{name} is " in result.first.explanation
    assert result.first.op == "pd_op.fake_quantize_dequantize_moving_average_abs_max"


@MODES
@BITS
def test_the_twins_agree(bits, full_graph):
    reference = Residual(bits)
    check(reference, static(reference, full_graph)).assert_agree()
    reference = stock(bits)
    check(reference, static(reference, full_graph), before_step=None).assert_agree()
