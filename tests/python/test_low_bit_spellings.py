"""Other ways to write a low-bit quantizer, which must neither hide a difference nor make one."""

import collections

import low_bit_models as made
import pytest
import torch
import torch.nn.functional as F
from low_bit_models import Inline, WithModules, batches, net, to_float4, to_float8
from test_low_bit import LAYERS, assert_named, between, check, formats, place_of
from torch import nn

HISTORIES = {}


def by_exponents(v, rounding="even"):
    """E4M3 with no cast."""
    step = torch.exp2(torch.floor(torch.log2(v.abs().clamp(min=2**-6))) - 3)
    return (made.ROUNDINGS[rounding](v / step) * step).clamp(-448, 448)


def bare_cast(v):
    return to_float8(v, clamp=False)


def per_tensor(cast, scale_of=lambda amax: amax.clamp(min=1e-12) / 448):
    return lambda x: cast(x / (scale := scale_of(x.abs().max()))) * scale


def away(cast):
    return lambda v: cast(v, rounding="away")


@LAYERS
def test_a_clamp_before_a_cast_with_no_scale_belongs_to_it(layer):
    assert len(formats(between(layer, to_float8, by_exponents))) == 1
    assert_named(between(layer, to_float8, bare_cast), "overflow-rule", "NaN", place_of(layer))


def test_scales_that_are_applied_after_the_product():
    def model(cast, least=1e-12):
        class Scaled(nn.Linear):
            def forward(self, x):
                a, b = (
                    each.detach().abs().max().clamp(min=least) / 448 for each in (x, self.weight)
                )
                codes = (made.straight_through(cast, each) for each in (x / a, self.weight / b))
                return F.linear(*codes) * (a * b) + self.bias

        torch.manual_seed(0)
        return nn.Sequential(Scaled(16, 4))

    # Nothing overflows under a tensor's own maximum.
    assert formats(check(model(to_float8), model(bare_cast))).keys() == {"0/input", "0/weight"}
    assert_named(check(model(to_float8), model(away(by_exponents))), "tie-rounding", "away", "0")
    assert_named(check(model(to_float8), model(to_float8, 0)), "zero-block", "NaN", "0")


@pytest.mark.parametrize("epsilon", [1e-8, 1e-5])
def test_an_epsilon_in_the_scale_hides_no_tie_rule(epsilon):
    def padded(cast):
        return per_tensor(cast, lambda amax: amax / 448 + epsilon)

    alike = between(Inline, padded(to_float8), padded(by_exponents))
    assert formats(alike) == {"2/weight": "e4m3 for the whole tensor, scale float32"}
    result = between(Inline, padded(to_float8), padded(away(by_exponents)))
    assert_named(result, "tie-rounding", "away", "2")


def test_blocks_that_run_across_rows():
    result = between(Inline, made.mx(4, size=128), made.mx(4, size=128, rounding="away"))
    assert_named(result, "tie-rounding", "away", "2")


def test_rounding_by_adding_a_large_number():
    def by_addition(v):
        shift = torch.exp2(torch.floor(torch.log2(v.abs().clamp(min=2**-6)))) * (1.5 * 2**20)
        return ((v + shift) - shift).clamp(-448, 448)

    between(WithModules, made.mx(), made.mx(cast=by_addition)).assert_agree()
    result = between(WithModules, made.mx(cast=away(by_exponents)), made.mx(cast=by_addition))
    assert_named(result, "tie-rounding", "candidate rounds ties to even", "2.quant")


def test_a_branch_at_zeros_against_no_guard():
    unguarded = per_tensor(to_float8, lambda amax: amax / 448)
    result = between(Inline, lambda x: unguarded(x) if x.any() else x, unguarded)
    assert_named(result, "zero-block", "candidate turns", "2")


@LAYERS
def test_noise_that_is_half_a_step_off(layer):
    shared = made.mx(4, rounding="half a step up")
    assert_named(between(layer, shared, shared), "rounding-bias", "leans up", place_of(layer))


def test_a_tolerance_holds_for_probes_and_does_not_switch_them_off():
    sound, faulty = made.FAULTS["float4-ties-away"][:2]
    assert between(Inline, sound, faulty, tolerance={"*": (1e-5, 1e-6)}).verdict == "diverge"
    between(Inline, sound, faulty, tolerance={"*": (1.0, 0.0)}).assert_agree()


def test_an_accepted_convention_hides_no_tie_rule():
    def rows(cast, least):
        return made.in_blocks(
            lambda b: cast(b / (s := b.abs().amax(1, True).clamp(min=least) / 6)) * s, 32
        )

    accept = {"*[zero-block]": "never zeros"}
    between(Inline, rows(to_float4, 1e-12), rows(to_float4, 0), accept=accept).assert_agree()
    result = between(Inline, rows(to_float4, 1e-12), rows(away(to_float4), 0), accept=accept)
    assert_named(result, "other-format", "ties away", "2")


class ScaleInABuffer(nn.Module):
    """As Transformer Engine has it: the scale starts at 1, and is set after its use."""

    def __init__(self, length=16, cast=to_float8, margin=0, power_of_two=False):
        super().__init__()
        self.register_buffer("gain", torch.ones(()))
        self.recipe = {"cast": cast, "margin": margin, "power_of_two": power_of_two}
        HISTORIES[id(self)] = collections.deque(maxlen=length)

    def forward(self, x):
        gain = self.gain.clone()
        y = made.straight_through(lambda v: self.recipe["cast"](v * gain) / gain, x)
        if self.training:
            HISTORIES[id(self)].append(x.detach().abs().max())
            new = 448 / torch.stack([*HISTORIES[id(self)]]).max() / 2 ** self.recipe["margin"]
            self.gain.copy_(new.log2().floor().exp2() if self.recipe["power_of_two"] else new)
        return y


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("first", ["train", "eval"])
def test_a_history_outside_the_module(power_of_two, first):
    quantizers = (ScaleInABuffer(length, power_of_two=power_of_two) for length in (16, 32))
    modes = lambda model, step: model.train(step > 0 or first == "train")  # noqa: E731
    result = between(WithModules, *quantizers, before_step=modes)
    assert result.first.cause == "amax-history" and "from 32 maxima" in result.first.explanation


def test_the_probes_leave_no_spike_in_a_global():
    own, other = ScaleInABuffer(), ScaleInABuffer(cast=by_exponents)
    result = check(net(WithModules, own), net(WithModules, other), data=batches(3))
    assert len(formats(result)) == 1
    assert [len(HISTORIES[id(each)]) for each in (own, other)] == [3, 3]


def test_a_margin_hides_no_missing_clamp():
    result = between(
        WithModules, ScaleInABuffer(margin=3), ScaleInABuffer(cast=bare_cast, margin=3)
    )
    assert result.first.cause == "overflow-rule"


PEAK, TOP = 0.0, torch.zeros(())


class Book:
    shared = 0.0

    def __init__(self):
        self.own = 0.0


BOOK = Book()


def note(peak):
    global PEAK
    PEAK = max(PEAK, peak)
    Book.shared, BOOK.own = max(Book.shared, peak), max(BOOK.own, peak)
    TOP.clamp_(min=peak)


@pytest.mark.parametrize("quantize", [per_tensor(to_float8), made.int4(size=64)])
def test_nor_in_any_other_place_outside_the_module(quantize):
    class Noting(made.Quantizer):
        def forward(self, x):
            note(peak := x.detach().abs().max().item())
            self.others[0].peak.clamp_(min=peak)
            return super().forward(x)

    models = [net(WithModules, Noting(quantize)) for _ in range(2)]
    for model in models:
        model[0].register_buffer("peak", torch.zeros(()))
        model[2].quant.others = [model[0]]
    check(*models).assert_agree()
    assert 0 < PEAK == Book.shared == BOOK.own == TOP.item() < 4


def by_thresholds(five_goes_down):
    def cast(v):
        size = v.abs()
        passed = [size > 0.25, size >= 0.75, size > 1.25, size >= 1.75, size > 2.5, size >= 3.5]
        passed.append(size > 5 if five_goes_down else size >= 5)
        return v.sign() * torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[sum(passed)]

    return cast


@LAYERS
def test_one_threshold_on_the_wrong_side_of_its_tie(layer):
    between(layer, made.mx(4), made.mx(4, cast=by_thresholds(True))).assert_agree()
    result = between(layer, made.mx(4), made.mx(4, cast=by_thresholds(False)))
    assert_named(result, "tie-rounding", "5 times the scale", place_of(layer))


class Adapted(Inline):
    def forward(self, x):
        weight = made.straight_through(self.quantize, self.weight)
        return F.linear(x, weight + self.bias[:, None] @ self.bias[None])


class Residual(Inline):
    def forward(self, x):
        return x + made.straight_through(self.quantize, F.linear(x, self.weight))


class Experts(Inline):
    def forward(self, x):
        first, second = made.straight_through(self.quantize, self.weight).view(2, 32, 64)
        return torch.cat([F.linear(x, first), F.linear(x, second)], 1)


@pytest.mark.parametrize("layer", [Adapted, Residual, Experts])
def test_a_result_that_no_product_takes_as_it_is(layer):
    assert len(formats(between(layer, made.mx(), made.mx(cast=by_exponents)))) == 1
    result = between(layer, made.mx(4), made.mx(4, rounding="away"))
    assert_named(result, "tie-rounding", "away", "2")


def test_a_limit_that_a_schedule_changes():
    def model(late):
        limits = [448]
        quantize = lambda x: bare_cast((x * 8).clamp(-limits[0], limits[0])) / 8  # noqa: E731
        built = net(WithModules, quantize)
        built.tighten = lambda: limits.insert(0, late)
        return built

    schedule = lambda model, step: step == 2 and model.tighten()  # noqa: E731
    assert check(model(448), model(240), data=batches(3), before_step=schedule).first.step == 2


@LAYERS
def test_a_blow_up_under_a_scale_of_no_known_format(layer):
    def for_each_channel(cast):
        scale = torch.linspace(0.02, 0.05, 64)
        return lambda x: cast(x / scale) * scale

    def by_mean(least):
        return lambda x: to_float8(x / (s := x.abs().mean().clamp(min=least) / 8)) * s

    between(layer, for_each_channel(to_float8), for_each_channel(by_exponents)).assert_agree()
    pair = for_each_channel(to_float8), for_each_channel(bare_cast)
    assert_named(between(layer, *pair), "overflow-rule", "candidate turns", place_of(layer))
    between(layer, *pair, accept={"*[overflow-rule]": "known"}).assert_agree()
    narrower = for_each_channel(lambda v: to_float8(v.clamp(-240, 240)))
    assert_named(between(layer, pair[0], narrower), "level-range", "outlier", place_of(layer))
    result = between(layer, by_mean(1e-12), by_mean(0))
    assert_named(result, "zero-block", "candidate turns", place_of(layer))
