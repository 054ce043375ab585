"""The check "quantizers", on home-made ones in PyTorch."""

from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from checkup_models import Net, Sound, result, rows, through
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

IN_FLOAT, DROPPED, NOT_CALLED = "left-in-float", "gradient-dropped", "quantizer-not-called"


def found(make, **options):
    given = result(make, "quantizers", **{"batches": rows(1)} | options)
    assert given.verdict != "inconclusive", given
    return [(each.layer, each.cause) for each in given.findings]


def levels(x, scale):
    return (x / scale).round().clamp(-127, 127)


def own_scale(x):
    return x.abs().amax(-1, keepdim=True) / 7 + 1e-9


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return x.round()

    @staticmethod
    def backward(ctx, dy):
        return None if ctx.gain is None else dy * ctx.gain, None


def nearest(x):
    book = torch.linspace(-1, 1, 16) ** 3
    return book[(x[..., None] - book).abs().argmin(-1)]


# Each is a quantizer's formula, from its input and a scale.
SOUND = {
    "straight through": lambda x, s: through(x, levels(x, s) * s),
    "levels straight through": lambda x, s: through(x / s, (x / s).round()).clamp(-20, 20) * s,
    "function": lambda x, s: Round.apply(x / s, 1) * s,
    "own scale": lambda x, _: Round.apply(x / own_scale(x), 1) * own_scale(x),
    "other order": lambda x, s: (levels(x, s) * s).detach() + (x - x.detach()),
    "stock op": lambda x, _: torch.fake_quantize_per_tensor_affine(x, 0.01, 0, -128, 127),
    "cast": lambda x, s: through(x, (x / s).clamp(-127, 127).to(torch.int8).float() * s),
    "stochastic": lambda x, s: through(x, (x / s + torch.rand_like(x)).floor() * s),
    "16 bits": lambda x, s: through(x, (x / s * 256).round() * s / 256),
}
FAULTY = {
    "no estimator": (lambda x, s: levels(x, s) * s, DROPPED),
    "only the scale's gradient": (lambda x, _: levels(x, own_scale(x)) * own_scale(x), DROPPED),
    "levels detached": (lambda x, _: levels(x, own_scale(x)).detach() * own_scale(x), DROPPED),
    "detached": (lambda x, s: through(x, levels(x, s) * s).detach(), DROPPED),
    "detach forgotten": (lambda x, s: x + (levels(x, s) * s - x), DROPPED),
    "cast": (lambda x, s: (x / s).clamp(-127, 127).to(torch.int8).float() * s, DROPPED),
    "function gives 0": (lambda x, s: Round.apply(x / s, 0) * s, DROPPED),
    "function gives None": (lambda x, s: Round.apply(x / s, None) * s, DROPPED),
    "result dropped": (lambda x, s: (levels(x, s) * s, x)[1], IN_FLOAT),
    "tiny scale": (lambda x, s: through(x, (x / s * 1e7).round() * s / 1e7), IN_FLOAT),
}


def module_of(formula):
    kind = type("Other", (Sound,), {"rounded": lambda self, x: formula(x, self.scale())})
    return lambda: Net(kind)


def layer_of(formula, operand):
    class Layer(nn.Linear):
        def forward(self, x):
            if operand == "weight":
                return F.linear(x, formula(self.weight, 0.002), self.bias)
            return F.linear(formula(x, 0.01), self.weight, self.bias)

    return lambda: Net(lambda: Layer(32, 32))


def forms(formula):
    return module_of(formula), layer_of(formula, "weight"), layer_of(formula, "input")


@pytest.mark.parametrize("formula", SOUND.values(), ids=SOUND)
def test_a_sound_formula_passes_in_a_module_and_in_a_layers_own_code(formula):
    for make in forms(formula):
        given = result(make, "quantizers", batches=rows(1))
        assert given and "4 quantizers" in str(given), given


@pytest.mark.parametrize(("formula", "cause"), FAULTY.values(), ids=FAULTY)
def test_a_faulty_one_is_found_there_and_nowhere_else(formula, cause):
    assert [found(make) for make in forms(formula)] == [[("mid", cause)]] * 3


@pytest.mark.parametrize("formula", [nearest, torch.sign, lambda x: (x > 0).float()])
def test_a_module_is_known_by_its_values_alone(formula):
    assert "4 quantizers" in str(
        result(module_of(lambda x, _: through(x, formula(x))), "quantizers")
    )
    assert found(module_of(lambda x, _: formula(x))) == [("mid", DROPPED)]


def test_binary_weights_in_a_layers_own_code():
    sound = layer_of(lambda w, _: through(w, w.sign()), "weight")
    assert "4 quantizers" in str(result(sound, "quantizers"))
    assert found(layer_of(lambda w, _: w.sign(), "weight")) == [("mid", DROPPED)]


def test_a_finding_has_the_line_that_rounds():
    first = result(module_of(FAULTY["no estimator"][0]), "quantizers").first
    assert (first.op, first.source.partition(":")[0]) == (
        "aten.round",
        "test_checkup_quantizers.py",
    )


def used(middle, make=Sound):
    return lambda: type("Using", (Net,), {"middle": middle})(make)


def in_a_checkpoint(reentrant):
    return lambda self, x: checkpoint(lambda x: self.mid(x).tanh(), x, use_reentrant=reentrant)


def without_a_graph(self, x):
    with torch.no_grad():
        return self.mid(x)


@pytest.mark.parametrize(
    ("middle", "cause"),
    [
        (lambda self, x: x, NOT_CALLED),
        (lambda self, x: x if self.training else self.mid(x), NOT_CALLED),
        (lambda self, x: (self.mid(x), x)[1], IN_FLOAT),
        (lambda self, x: self.mid(x).detach(), DROPPED),
        (lambda self, x: self.mid(x.detach()), DROPPED),
        (without_a_graph, DROPPED),
        (lambda self, x: through(x, without_a_graph(self, x)), None),
        (lambda self, x: self.mid(self.early(x)), None),
        (lambda self, x: x + torch.zeros(32) * self.mid(x), None),
        (lambda self, x: x + 0 * self.mid(x), IN_FLOAT),
        (lambda self, x: self.mid.forward(x), None),
        (lambda self, x: self.mid.rounded(x), None),
        (lambda self, x: (self.mid.observe(x), x)[1], IN_FLOAT),
        (in_a_checkpoint(True), None),
        (in_a_checkpoint(False), None),
    ],
)
def test_what_its_caller_makes_of_it(middle, cause):
    assert found(used(middle)) == [("mid", cause)] * bool(cause)


def test_a_residual_path_does_not_hide_a_dropped_gradient():
    class Block(nn.Linear):
        def forward(self, x):
            return x + super().forward(levels(x, 0.01) * 0.01)

    assert found(lambda: Net(lambda: Block(32, 32))) == [("mid", DROPPED)]
    faulty = type(module_of(FAULTY["no estimator"][0])().mid)
    for gain in (1, torch.zeros(32)):
        middle = lambda self, x, gain=gain: x + gain * self.mid(x)  # noqa: E731
        assert found(used(middle, faulty)) == [("mid", DROPPED)]


class Block(nn.Module):
    def __init__(self, way, finish):
        super().__init__()
        self.way, self.finish, self.norm = way, finish, nn.LayerNorm(32)
        self.fc, self.other, self.conv = nn.Linear(32, 32), nn.Linear(32, 32), nn.Conv1d(4, 4, 1)

    def rounded(self, x):
        return self.finish(x, levels(x, 0.01) * 0.01)

    def forward(self, x):
        return self.way(self, x)


BESIDE = {
    "residual": lambda s, x: x + F.linear(s.rounded(x), s.fc.weight),
    "child": lambda s, x: x + s.fc(s.rounded(x)).tanh(),
    "adapter": lambda s, x: s.fc(s.rounded(x)) + s.other(x),
    "convolution": lambda s, x: x + s.conv(s.rounded(x).view(-1, 4, 8)).flatten(1),
    "quantized weight": lambda s, x: (
        x + F.linear(s.rounded(x), SOUND["function"](s.fc.weight, 0.002))
    ),
    "after a norm": lambda s, x: (y := s.norm(x)) + s.fc(s.rounded(y)),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("way", BESIDE.values(), ids=BESIDE)
def test_nor_does_it_hide_a_detach_in_a_layers_own_code(way, autocast):
    def making(finish):
        return lambda: Net(lambda: Block(way, finish))

    with torch.autocast("cpu", torch.bfloat16, autocast):
        assert found(making(through)) == []
        assert found(making(lambda _, y: y.detach())) == [("mid", DROPPED)]
        assert found(making(lambda x, y: through(x, y).detach())) == [("mid", DROPPED)]


class WholeLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, backward):
        ctx.weight, ctx.way = weight, backward
        return levels(x, 0.01) * 0.01 @ weight.T

    @staticmethod
    def backward(ctx, dy):
        return ctx.way(dy, ctx.weight.detach()), None, None


def in_numpy(dy, weight):
    return torch.from_numpy(dy.numpy() @ weight.numpy())


@pytest.mark.parametrize(
    "way",
    [
        lambda s, x: x + through(s.fc(x), s.fc(s.rounded(x).detach())),
        lambda s, x: x + WholeLayer.apply(x, s.fc.weight, torch.mm),
        lambda s, x: x + WholeLayer.apply(x, s.fc.weight, in_numpy),
        lambda s, x: (y := s.rounded(x)) + s.fc(y.detach()),
        lambda s, x: x + checkpoint(lambda x: s.fc(s.rounded(x)), x, use_reentrant=True),
        lambda s, x: x + checkpoint(lambda x: s.fc(s.rounded(x)), x, use_reentrant=False),
    ],
)
def test_a_residual_block_may_pass_its_gradient_in_any_way(way):
    assert found(lambda: Net(lambda: Block(way, through))) == []


@pytest.mark.parametrize(
    ("on", "sound"), [({2, 3}, True), ({3}, True), (set(), False), ({0, 1}, False)]
)
def test_a_warm_up_has_to_end_within_the_batches(on, sound):
    class Switched(Sound):
        def forward(self, x):
            return super().forward(x) if self.on else x

    def switch(model, step):
        model.mid.on, model.last.on = step in on, True

    def make():
        model = Net(Switched)
        model.last = Switched()
        return model

    assert found(make, before_step=switch, batches=rows(4)) == (
        [] if sound else [("mid", IN_FLOAT)]
    )


def test_one_that_never_rounds_is_known_by_its_code():
    class Step(nn.Module):
        def forward(self, x):
            return x if self.training else through(x, levels(x, 0.1) * 0.1)

    assert found(lambda: Net(Step)) == [("mid", IN_FLOAT)]
    assert found(used(lambda self, x: x, Step)) == [("mid", NOT_CALLED)]


def test_a_layer_is_held_to_the_others_of_its_class():
    class Layer(nn.Linear):
        def forward(self, x):
            weight = SOUND["function"](self.weight, 0.002) if self.on else self.weight
            return F.linear(SOUND["function"](x, 0.01), weight)

    def make():
        model = nn.Sequential(Layer(16, 32), Layer(32, 4))
        model[0].on, model[1].on = True, False
        return model

    assert found(make) == [("1", IN_FLOAT)]


def test_one_that_only_clips_is_known_by_its_name():
    kind = type("FakeQuant", (Sound,), {"rounded": lambda self, x: x.clamp(-0.2, 0.2)})
    assert found(lambda: Net(kind)) == [("mid", IN_FLOAT)]


@pytest.mark.parametrize("gain", [1e-7, 1e4])
def test_a_scale_that_wipes_the_input_out_is_found(gain):
    make = module_of(lambda x, s: through(x, levels(x, s * gain) * s * gain))
    assert found(make)[0][0] == "mid"


class QLinear(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.levels = Sound()

    def forward(self, x):
        return F.linear(x, self.levels(self.weight), self.bias)


def test_attention_goes_past_its_output_layer():
    def attention():
        layer = nn.MultiheadAttention(32, 2)
        layer.out_proj = QLinear(32, 32)
        return layer

    given = result(used(lambda self, x: self.mid(x, x, x)[0], attention), "quantizers")
    assert (given.first.layer, given.first.cause) == ("mid.out_proj.levels", NOT_CALLED)
    assert "mid.out_proj.weight is used" in given.first.explanation


def test_an_expert_with_no_tokens_is_no_finding_and_no_pass():
    def experts():
        return nn.ModuleList(QLinear(32, 32) for _ in range(3))

    make = used(lambda self, x: torch.cat([self.mid[0](x), self.mid[1](x[:0])]), experts)
    given = result(make, "quantizers")
    assert given.verdict == "inconclusive" and "no batch reaches mid.2" in given.reason
    assert result(make, "quantizers", accept={"mid.*": "few tokens"})


def test_frozen_and_parametrized_weights_pass():
    def make():
        model = Net(lambda: QLinear(32, 32).requires_grad_(False))
        parametrize.register_parametrization(model.fc2, "weight", Sound())
        return model

    given = result(make, "quantizers")
    assert given and "5 quantizers" in str(given)


@pytest.mark.parametrize("formula", ["straight through", "no estimator", "result dropped"])
def test_the_same_under_autocast(formula):
    own, cause = FAULTY.get(formula) or (SOUND[formula], None)
    with torch.autocast("cpu", torch.bfloat16):
        assert found(module_of(own)) == [("mid", cause)] * bool(cause)


def test_a_model_with_no_quantizer_never_agrees():
    class Buckets(nn.Linear):
        def forward(self, x):
            return super().forward(x + x.floor())

    assert found(lambda: nn.Linear(16, 4)) == [("", IN_FLOAT)]
    assert result(lambda: Buckets(16, 4), "quantizers").verdict == "inconclusive"
    assert result(Net, "quantizers", loss=None, optimizer=None).verdict == "inconclusive"


# Each is from its input, and from the function that is given its levels to pass a gradient or not.
BY_A_STATISTIC = {
    "mean": lambda x, f: f(x / x.abs().mean(), lambda y: y.round().clamp(-1, 1)) * x.abs().mean(),
    "rows' deviation": lambda x, f: f(x / x.std(1)[:, None], torch.round) * x.std(1)[:, None],
    "sign": lambda x, f: f(x, torch.sign) * x.abs().mean(),
    "centred sign": lambda x, f: f(x - x.mean(), torch.sign) * x.abs().mean(),
    "comparison": lambda x, f: f(x, lambda y: torch.where(y > 0, 1.0, -1.0)) * x.abs().mean(),
}
UNSCALED = {
    "clipped sign": lambda w: w.clamp(-1, 1).sign() * 0.1,
    "float8": lambda w: w.detach().to(torch.float8_e4m3fn).float(),
    "codebook": nearest,
    "ternary": lambda w: ((w > 0.05).float() - (w < -0.05).float()) * 0.1,
}


def weighing(formula):
    """With a module for the weight, and with the formula in the layer's own code."""

    class Held(nn.Module):
        def forward(self, x):
            return formula(x)

    def with_a_module():
        layer = QLinear(32, 32)
        layer.levels = Held()
        return layer

    return lambda: Net(with_a_module), layer_of(lambda w, _: formula(w), "weight")


def has_four(make):
    given = result(make, "quantizers", batches=rows(1))
    return given and "4 quantizers" in str(given)


@pytest.mark.parametrize("formula", BY_A_STATISTIC.values(), ids=BY_A_STATISTIC)
def test_a_scales_gradient_does_not_stand_in_for_the_estimator(formula):
    assert all(map(has_four, weighing(lambda w: formula(w, lambda x, f: through(x, f(x))))))
    faulty = weighing(lambda w: formula(w, lambda x, f: f(x).detach()))
    assert [found(make) for make in faulty] == [[("mid.levels", DROPPED)], [("mid", DROPPED)]]


@pytest.mark.parametrize("formula", BY_A_STATISTIC.values(), ids=BY_A_STATISTIC)
def test_nor_does_it_for_an_activation(formula):
    assert has_four(module_of(lambda x, _: formula(x, lambda x, f: through(x, f(x)))))
    assert found(module_of(lambda x, _: formula(x, lambda x, f: f(x)))) == [("mid", DROPPED)]


def test_nor_for_an_activation_in_a_layers_own_code():
    def layer(finish):
        return layer_of(lambda x, _: BY_A_STATISTIC["mean"](x, finish), "input")

    assert has_four(layer(lambda x, f: through(x, f(x))))
    assert found(layer(lambda x, f: f(x).detach())) == [("mid", DROPPED)]


def test_pooling_after_a_quantizer_is_no_scale():
    class Pooling(nn.Linear):
        def forward(self, x):
            x = SOUND["straight through"](x, 0.01).relu()
            return super().forward(x.mean(1, keepdim=True).expand(-1, 32))

    assert has_four(lambda: Net(lambda: Pooling(32, 32)))


@pytest.mark.parametrize("formula", UNSCALED.values(), ids=UNSCALED)
def test_a_weight_that_is_made_discrete_in_any_way_counts(formula):
    assert has_four(layer_of(lambda w, _: through(w, formula(w)), "weight"))
    assert found(layer_of(lambda w, _: formula(w), "weight")) == [("mid", DROPPED)]


def test_pruning_is_no_quantizer():
    make = layer_of(lambda w, _: w * (w.abs() > 0.1), "weight")
    assert "3 quantizers" in str(result(make, "quantizers", batches=rows(1)))


@pytest.mark.parametrize(
    "mix",
    [
        lambda x, y: y.detach() + (x - y.detach()),
        lambda x, y: torch.lerp(x, y, 0.0),
        lambda x, y: torch.where(torch.tensor(False), y, x),
    ],
)
def test_a_result_that_cancels_is_not_used(mix):
    inline = layer_of(lambda w, s: mix(w, SOUND["straight through"](w, s)), "weight")
    for make in (inline, used(lambda self, x: mix(x, self.mid(x)))):
        assert found(make) == [("mid", IN_FLOAT)]


def test_a_result_that_only_a_metric_takes_is_not_used():
    class Measured(Net):
        def forward(self, x):
            x = self.early(self.fc1(self.first(x)))
            return self.last(self.fc3(x)), (self.mid(x) - x).square().mean()

    assert found(Measured, loss=lambda out, y: F.cross_entropy(out[0], y)) == [("mid", IN_FLOAT)]


def test_rounding_only_a_zero_point_is_not_enough():
    def formula(w):
        low, high = w.detach().aminmax(dim=1, keepdim=True)
        scale = (high - low) / 15
        zero = (-low / scale).round()
        return ((w / scale + zero).clamp(0, 15) - zero) * scale

    class FakeQuant(nn.Module):
        def forward(self, x):
            return formula(x)

    class QuantLinear(nn.Linear):
        def forward(self, x):
            return F.linear(x, formula(self.weight))

    assert found(lambda: Net(FakeQuant)) == [("mid", IN_FLOAT)]
    assert not result(lambda: Net(lambda: QuantLinear(32, 32)), "quantizers", batches=rows(1))


def test_a_mask_that_is_the_wrong_way_round():
    def formula(w, keep):
        passed = w * ((w.abs() < 0.12) == keep)
        return through(passed, (w / 0.02).round().clamp(-6, 6) * 0.02)

    assert has_four(layer_of(lambda w, _: formula(w, True), "weight"))
    assert found(layer_of(lambda w, _: formula(w, False), "weight")) == [("mid", DROPPED)]


def test_a_tied_weights_other_use_proves_nothing():
    def tied(formula):
        return used(lambda self, x: F.linear(x, formula(self.fc2.weight, 0.002)), nn.Identity)

    assert has_four(tied(SOUND["straight through"])) and has_four(tied(SOUND["function"]))
    given = result(tied(lambda w, s: levels(w.detach(), s) * s), "quantizers", batches=rows(1))
    assert given.verdict == "inconclusive" and "fc2/weight is tied" in given.reason


def test_what_holds_only_in_the_first_step_does_not_pass():
    def count(model, step):
        model.mid.step = step

    class Once(QLinear):
        def forward(self, x):
            return F.linear(x, self.weight if self.step else self.levels(self.weight))

    class Tiring(Sound):
        def rounded(self, x):
            return FAULTY["no estimator"][0](x, 0.01) if self.step else super().rounded(x)

    class Inline(nn.Linear):
        def forward(self, x):
            weight = SOUND["straight through"](self.weight, 0.002)
            return F.linear(x, weight.detach() if self.step else weight)

    for make, expected in (
        (lambda: Once(32, 32), ("mid.levels", NOT_CALLED)),
        (Tiring, ("mid", DROPPED)),
        (lambda: Inline(32, 32), ("mid", DROPPED)),
    ):
        assert found(lambda make=make: Net(make), before_step=count, batches=rows(2)) == [expected]


def test_a_child_quantizer_does_not_cover_for_the_weight():
    class Layer(QLinear):
        def forward(self, x):
            weight = SOUND["function"](self.weight, 0.002) if self.on else self.weight
            return F.linear(self.levels(x), weight)

    def make():
        model = nn.Sequential(Layer(16, 32), Layer(32, 4))
        model[0].on, model[1].on = True, False
        return model

    assert found(make) == [("1", IN_FLOAT)]


def test_a_stock_observer_that_never_ran_is_the_cause():
    def blind(scale, kind=torch.ao.quantization.FakeQuantize):
        quantizer = kind()
        quantizer.disable_observer()
        quantizer.scale.fill_(scale)
        return quantizer

    fused = torch.ao.quantization.FusedMovingAvgObsFakeQuantize
    for make in (lambda: Net(lambda: blind(1)), lambda: Net(lambda: blind(0.01, fused))):
        first = result(make, "quantizers", batches=rows(1)).first
        assert first.layer == "mid" and "observer has never run" in first.explanation
    assert has_four(lambda: Net(lambda: blind(0.01)))


def test_what_only_looks_unrounded_passes():
    class Norm(nn.Module):
        def forward(self, x):
            return x * x.square().mean(-1, keepdim=True).rsqrt()

    def with_a_norm():
        return nn.Sequential(OrderedDict(pre_quant_norm=Norm(), levels=Sound()))

    class FakeQuant(nn.Module):
        def forward(self, x):
            return SOUND["own scale"](x, None)

    def noise(x, scale):
        return through(x, torch.where(torch.rand_like(x) < 0.15, levels(x, scale) * scale, x))

    assert has_four(lambda: Net(with_a_norm)) and has_four(module_of(noise))
    assert has_four(used(lambda self, x: x + self.mid(self.fc2.bias[:1]), FakeQuant))
