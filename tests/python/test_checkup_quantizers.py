"""The check "quantizers", on home-made ones in PyTorch."""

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
