"""A finding names the op and the line, as tightly in a half type as in float32."""

import copy
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from faults import AT, override
from models import HomeMade, Net, batches, check, found, reorder_sums, twins
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from wrong_kernels import WrongKernel, line_of

import qparity
from qparity._aten.stepper import TorchStepper
from qparity._calls import lockstep

SIZES = {torch.float32: 1e-5, torch.bfloat16: 1e-3, torch.float16: 1e-3}
in_each_type = pytest.mark.parametrize(("dtype", "error"), SIZES.items(), ids=map(str, SIZES))


def flat(dtype=torch.float32, count=2):
    return [(x.to(dtype), target) for x, target in batches(count, shape=(32, 16))]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.head = nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 10)
        self.glue = torch.tanh

    def forward(self, x):
        h = self.fc(x)
        h = torch.sigmoid(h) * self.glue(h)
        return self.head(self.norm(h))


def blocks(own=torch.tanh, theirs=None, dtype=torch.float32):
    models = [each.to(dtype) for each in twins(Block)]
    models[0].glue, models[1].glue = own, theirs or own
    return models


def placed(result):
    assert result.verdict == "diverge", result
    return result.first.layer, result.first.op, result.first.source, result.first.side


@pytest.fixture
def large(monkeypatch):
    """Treats any model as one whose calls are not examined in every step."""
    monkeypatch.setattr(TorchStepper, "small_step", 0)


def llamas(dtype):
    def make(attention):
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
        config = LlamaConfig(vocab_size=96, num_hidden_layers=2, use_cache=False, **sizes)
        config._attn_implementation = attention
        torch.manual_seed(0)
        return LlamaForCausalLM(config).to(dtype)

    return make("eager"), make("sdpa")


def check_llamas(models):
    tokens = torch.randint(96, (3, 2, 16), generator=torch.Generator().manual_seed(1))

    def loss(output, target):
        return F.cross_entropy(output.logits.flatten(0, 1).float(), target.flatten())

    data = [(each, each.roll(-1, 1)) for each in tokens]
    return qparity.check(*models, data, loss=loss, optimizer=torch.optim.AdamW)


@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 1e-3), (torch.float32, 1e-5)])
def test_llama_with_two_attention_kernels(dtype, error):
    models = llamas(dtype)
    result = check_llamas(models)
    result.assert_agree()
    assert "model.layers.0.self_attn" in str(result) and "measured noise" not in str(result)
    models[1].model.layers[1].self_attn.scaling *= 1 + error
    result = check_llamas(models)
    assert result.first.step == 0
    assert placed(result) == (
        "model.layers.1.self_attn",
        "aten._scaled_dot_product_flash_attention_for_cpu",
        line_of(sdpa_attention_forward, "functional.scaled_dot_product_attention("),
        None,
    )
    assert result.first.cause == "attribute-changed"


@in_each_type
def test_another_function_beside_a_harmless_rewrite(dtype, error):
    def rewritten(factor):
        def glue(h):
            doubled = torch.sigmoid(2 * h)
            scaled = doubled * (2 * factor)
            return scaled - 1

        return glue

    check(*blocks(torch.tanh, rewritten(1), dtype), flat(dtype)).assert_agree()
    result = check(*blocks(torch.tanh, rewritten(1 + error), dtype), flat(dtype))
    assert placed(result) == ("", "aten.mul", line_of(rewritten, "2 * factor"), None)


@in_each_type
@pytest.mark.parametrize("wrong", ["reference", "candidate", "both"])
def test_a_wrong_kernel(dtype, error, wrong):
    models = dict(zip(("reference", "candidate"), blocks(dtype=dtype), strict=True))
    faulty = [model for name, model in models.items() if wrong in (name, "both")]
    with WrongKernel("aten.sigmoid", error, faulty, models.values()):
        result = check(*models.values(), flat(dtype))
    assert placed(result) == ("", "aten.sigmoid", line_of(Block.forward, "sigmoid"), wrong)


@pytest.mark.parametrize(
    ("op", "layer", "text"),
    [
        ("aten.tanh_backward", "", "sigmoid"),
        ("aten.native_layer_norm_backward", "norm", "self.norm"),
        ("aten.addcdiv_", "fc", None),
    ],
)
def test_a_wrong_kernel_after_the_forward_pass(op, layer, text):
    reference, candidate = blocks()
    with WrongKernel(op, 1e-4, [candidate], [reference]):
        result = check(reference, candidate, flat(), optimizer=torch.optim.Adam)
    assert placed(result) == (layer, op, text and line_of(Block.forward, text), "candidate")


@in_each_type
def test_a_custom_function_whose_backward_is_off(dtype, error):
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.save_for_backward(x)
            ctx.factor = factor
            return x.tanh()

        @staticmethod
        def backward(ctx, dy):
            dx = dy / ctx.saved_tensors[0].cosh() ** 2
            return dx * ctx.factor, None

    def run(factor):
        return check(*blocks(torch.tanh, lambda h: Tanh.apply(h, factor), dtype), flat(dtype))

    run(1).assert_agree()
    result = run(1 + error)
    assert placed(result) == ("", "aten.mul", line_of(Tanh.backward, "ctx.factor"), None)
    assert result.first.cause == "gradient-scaled"


def test_autocast_is_rounding_and_hides_nothing():
    class Mixed(Block):
        def forward(self, x):
            with torch.autocast("cpu"):
                return super().forward(x).float()

    def run(glue):
        models = blocks(torch.tanh, glue)
        models[1].__class__ = Mixed
        return check(*models, flat())

    run(torch.tanh).assert_agree()
    assert placed(run(lambda h: 1.0001 * h.tanh()))[:2] == ("", "aten.mul")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint(reentrant):
    def noisy(h):
        return F.dropout(h.tanh(), 0.3)

    def run(**options):
        def saving(h):
            return checkpoint(noisy, h, use_reentrant=reentrant, **options)

        return check(*blocks(noisy, saving), flat())

    run().assert_agree()
    assert not run(preserve_rng_state=False)


def test_writes_in_place_and_through_views():
    def plain(h):
        return torch.cat([2 * h[:, :8], h[:, 8:]], 1).relu()

    def writing(columns):
        def glue(h):
            own = h.clone()
            own.T[:columns].mul_(2)
            return own.relu_()

        return glue

    check(*blocks(plain, writing(8)), flat()).assert_agree()
    result = check(*blocks(plain, writing(7)), flat())
    assert placed(result)[:3] == ("", "aten.mul_", line_of(writing, "mul_"))


def test_another_formula_says_how_large_it_is():
    def tanh(h):
        return F.gelu(h, approximate="tanh")

    models = blocks(F.gelu, tanh, torch.bfloat16)
    result = check(*models, flat(torch.bfloat16))
    assert placed(result) == ("", "aten.gelu", line_of(tanh, "gelu"), None)
    assert "one rounding in the working type is up to 0.0039" in result.to_dict()["first"]["scale"]
    assert result.to_dict()["first"]["other_call"]["op"] == "aten.gelu"
    check(*models, flat(torch.bfloat16), accept={"(model)": "tanh for erf"}).assert_agree()


@pytest.mark.parametrize("constant", [0.7071067811865476, 0.70710678, np.float32(0.5**0.5).item()])
def test_a_constant_may_differ_by_the_rounding_of_float32(constant):
    def gelu(factor):
        return lambda h: h * (1 + torch.erf(h * factor)) / 2

    check(*blocks(F.gelu, gelu(constant)), flat()).assert_agree()
    assert found(check(*blocks(F.gelu, gelu(0.70711)), flat()))[:2] == (0, "")


@pytest.mark.parametrize("narrow", [torch.float16, torch.float8_e4m3fn])
def test_a_cast_down_and_back_is_a_quantizer(narrow):
    def rounding(h):
        return h.tanh().to(narrow).to(h.dtype)

    check(*blocks(rounding), flat()).assert_agree()
    result = check(*blocks(torch.tanh, rounding), flat())
    assert placed(result)[:3] == ("", "aten._to_copy", line_of(rounding, "narrow"))


def floors(self, x, scale):
    return self.position(x, scale).floor().clamp(-self.levels, self.levels)


def fewer_levels(self, x, scale):
    return self.position(x, scale).round().clamp(-100, 100)


def unclamped(self, x, scale):
    return self.position(x, scale).round()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("rounded", "op", "cause"),
    [
        (floors, "aten.floor", "rounding-mode"),
        (fewer_levels, "aten.clamp", "level-range"),
        (unclamped, "aten.clamp", "clamp-missing"),
    ],
)
def test_a_home_made_quantizer_gets_a_stock_ones_causes(rounded, op, cause, dtype):
    reference, candidate = (each.to(dtype) for each in twins())
    override(candidate.get_submodule(AT), rounded=rounded)
    result = check(reference, candidate, [(x.to(dtype), y) for x, y in batches(1)])
    assert (*found(result), result.first.op) == (0, AT, cause, op)


CLAMPS = {
    "where": lambda h: torch.where((high := torch.where(h > 1, 1.0, h)) < -1, -1.0, high),
    "clamp": lambda h: h.clamp(-1, 1),
    "hardtanh": F.hardtanh,
    "mask": lambda h: h.detach().clamp(-1, 1) + (h - h.detach()) * (h.abs() < 1).to(h.dtype),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("clamp", CLAMPS)
def test_a_clamp_that_stops_the_gradient_against_one_that_passes_it(clamp, dtype):
    def passing(h):
        return h + (h.clamp(-1, 1) - h).detach()

    result = check(*blocks(passing, CLAMPS[clamp], dtype), flat(dtype))
    assert found(result) == (0, "", "gradient-clipped")
    result = check(*blocks(CLAMPS[clamp], passing, dtype), flat(dtype))
    assert found(result) == (0, "", "gradient-not-clipped")


class Observer(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate
        self.register_buffer("top", torch.tensor(3.0))

    def forward(self, h):
        self.top.lerp_(h.detach().max(), self.rate)
        return h / self.top


def test_a_rate_too_slow_to_move_a_half_type():
    models = blocks(Observer(0.1).bfloat16(), Observer(1e-4).bfloat16(), torch.bfloat16)
    assert found(check(*models, flat(torch.bfloat16))) == (0, "glue", "moving-rate")


def test_a_constant_that_a_module_hands_out_before_any_call():
    class Constant(Observer):
        def forward(self):
            return self.top

    models = blocks()
    for model, bits in zip(models, (8, 7), strict=True):
        model.bits = Constant(0)
        model.bits.top.fill_(bits)
        model.register_forward_pre_hook(lambda self, inputs: self.bits() * inputs[0])
    assert found(check(*models, flat())) == (0, "bits", "start-values")


def test_ties_are_probed_in_a_half_type():
    def half_up(self, x, scale):
        return (self.position(x, scale) + 0.5).floor().clamp(-self.levels, self.levels)

    reference, candidate = (each.bfloat16() for each in twins())
    override(candidate.get_submodule(AT), rounded=half_up)
    result = check(reference, candidate, [(x.bfloat16(), y) for x, y in batches(1)])
    assert (*found(result), result.first.op) == (0, AT, "tie-rounding", "aten.floor")


def test_an_attribute_or_hook_that_changes_nothing_is_no_cause():
    reference, candidate = blocks(torch.tanh, lambda h: h.sin())
    reference.label, candidate.label = "old", "new"
    candidate.register_forward_hook(lambda *_: None)
    assert found(check(reference, candidate, flat())) == (0, "", None)


def test_exact_ties_in_max_pooling_fall_alike():
    """At 3 bits a convolution gives few values, which two orders of summation miss by 1e-16."""

    class Whole(Net):
        def forward(self, x):
            return F.max_pool2d(self.conv.forward(x).relu(), 2).flatten(1)[:, :10]

    reference, candidate = twins(Whole, lambda: HomeMade(3))
    for model in (reference, candidate):
        model.conv.bias.data.zero_()
    check(reference, reorder_sums(candidate), batches(6, shape=(64, 1, 8, 8))).assert_agree()


def by_tensor(h):
    return h / (h.detach().abs().max() / 3)


@pytest.mark.parametrize(
    "largest", [lambda h: h.abs().max().item(), lambda h: float(np.abs(h.numpy()).max())]
)
@pytest.mark.parametrize("on_both", [False, True])
def test_a_number_that_python_computes(largest, on_both):
    def by_number(factor):
        return lambda h: h / (largest(h.detach()) / factor)

    own = by_number(3) if on_both else by_tensor
    check(*blocks(own, by_number(3)), flat()).assert_agree()
    assert found(check(*blocks(own, by_number(3.003)), flat()))[:2] == (0, "")


@torch.library.custom_op("qparity_tests::tanh", mutates_args=())
def opaque_tanh(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x.tanh() * factor


def in_numpy(h, factor):
    return torch.from_numpy(np.tanh(h.numpy()) * np.float32(factor))


def behind_autograds_back(h, factor):
    y = h.tanh()
    y.numpy()[...] *= factor
    return y


@pytest.mark.parametrize("glue", [opaque_tanh, in_numpy, behind_autograds_back])
def test_what_no_call_shows(glue):
    def run(factor):
        return qparity.check(*blocks(torch.tanh, lambda h: glue(h, factor)), flat())

    result = run(1.0)
    result.assert_agree()
    assert ("measured noise" in str(result)) == (glue is opaque_tanh)
    assert found(run(1.0001))[:2] == (0, "")


def test_a_formula_that_loses_its_digits():
    result = check(*blocks(torch.tanh, lambda h: (h.tanh() + 1e5) - 1e5), flat())
    assert "loses its digits" in result.first.explanation


def test_an_overflow_on_one_side():
    models = blocks(torch.tanh, lambda h: h * 60000 * 8 / 8 / 60000, torch.float16)
    models[0].glue = torch.clone
    assert found(check(*models, flat(torch.float16)))[:2] == (0, "")


def test_the_dumps_hold_the_finding_and_each_tensors_own_type(tmp_path, command):
    def glue(h):
        return h.tanh() * 1.001

    result = check(*blocks(torch.tanh, glue, torch.bfloat16), flat(torch.bfloat16), out=tmp_path)
    first = command("diff", tmp_path / "reference.h5", tmp_path / "candidate.h5")["first"]
    assert (first["op"], first["source"]) == ("aten.mul", line_of(glue, "1.001"))
    assert first == json.loads((tmp_path / "verdict.json").read_text())["first"]
    assert first["code"] in str(result)
    assert qparity.open(tmp_path / "candidate.h5").dtype("fc/output") == "bfloat16"
    # bfloat16 rounds this fault away, so the dumps hold what the replay made of it too.
    own, theirs = (qparity.open(tmp_path / f"{each}.h5") for each in ("reference", "candidate"))
    key = first["tensor"]
    np.testing.assert_array_equal(own[key], theirs[key])
    np.testing.assert_allclose(theirs[key + ".float64"], own[key + ".float64"] * 1.001, 1e-12)
    debugger = [sys.executable, "-m", "qparity", "debug", tmp_path]
    said = subprocess.run(debugger, input="why\n", text=True, capture_output=True, check=True)
    assert "it starts here" in said.stdout


def test_diff_accepts_what_the_check_accepted(tmp_path):
    models = blocks(torch.tanh, lambda h: h.tanh() * 1.01)
    check(*models, flat(), out=tmp_path, accept={"*": "meant"}).assert_agree()
    qparity.diff(tmp_path / "reference.h5", tmp_path / "candidate.h5").assert_agree()


def test_agree_says_what_it_is_worth():
    models = blocks()
    for model in models:
        model.spare = nn.ReLU()
    result = check(*models, flat())
    worth = result.to_dict()["worth"]
    assert worth["examined_steps"] == 2 and worth["calls"]["formula"] > 0
    assert "spare (never called)" in str(result)
    # The figure holds for the call that it names.
    reference, candidate = blocks()
    with WrongKernel("aten.addmm", 2 * worth["smallest_error"], [candidate], [reference]):
        assert placed(check(reference, candidate, flat()))[:2] == ("fc", "aten.addmm")


def test_a_large_model_is_examined_at_an_interval(large):
    result = check(*blocks(), flat(count=lockstep.INTERVAL + 2), before_step=None)
    result.assert_agree()
    assert result.to_dict()["worth"]["examined_steps"] == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_calls_between_two_examined_steps(large, dtype):
    reference, candidate = blocks(torch.tanh, lambda h: 2 * torch.sigmoid(2 * h) - 1, dtype)

    def before_step(model, step):
        if model is candidate and step == 3:
            model.norm.eps *= 1.01

    check(reference, candidate, flat(dtype, 5), before_step=None).assert_agree()
    result = check(reference, candidate, flat(dtype, 5), before_step=before_step)
    assert found(result) == (3, "norm", "attribute-changed")


def test_data_that_tells_two_programs_apart_between_two_examined_steps(large):
    data = flat(count=5)
    data[3] = 30 * data[3][0], data[3][1]
    models = blocks(torch.relu, F.relu6)
    assert found(check(*models, data, before_step=None))[:2] == (3, "")


@pytest.mark.parametrize("harmless", [False, True])
def test_a_part_that_a_warm_up_switches_on_between_two_examined_steps(large, harmless):
    class Blend(nn.Module):
        def __init__(self, levels, rewritten):
            super().__init__()
            self.levels, self.rewritten = levels, rewritten
            self.register_buffer("share", torch.zeros((), dtype=torch.bfloat16))

        def forward(self, h):
            error = ((h * self.levels).round() / self.levels - h).detach()
            return (h / 3 * 3 if self.rewritten else h) + self.share * error

    def run(levels):
        models = blocks(Blend(64, False), Blend(levels, harmless), torch.bfloat16)
        data = flat(torch.bfloat16, 6)
        return check(
            *models, data, before_step=lambda model, step: model.glue.share.fill_(step > 2)
        )

    run(64).assert_agree()
    assert found(run(32))[:2] == (3, "glue")


def test_a_limit_that_only_a_later_step_reaches(large):
    data = flat(torch.bfloat16, 5)
    data[3] = 30 * data[3][0], data[3][1]
    models = blocks(lambda h: h.clamp(max=4), lambda h: h.clamp(max=4.03), torch.bfloat16)
    assert found(check(*models, data, before_step=None))[:2] == (3, "")


def test_a_kernel_that_goes_wrong_between_two_examined_steps(large):
    reference, candidate = blocks()
    with WrongKernel("aten.addmm", 1e-3, [candidate], [reference], after=3):
        result = check(reference, candidate, flat(count=6), before_step=None)
    assert (result.first.step, *placed(result)[::3]) == (3, "fc", "candidate")


def test_flips_between_two_examined_steps(large):
    reference, candidate = twins(Net, lambda: HomeMade(8))
    data = [(x.bfloat16(), target) for x, target in batches(8)]
    result = check(reference.bfloat16(), reorder_sums(candidate).bfloat16(), data)
    result.assert_agree()
    assert result.near_ties > 0


def test_the_candidate_runs_once_and_gets_the_bits_of_a_plain_run():
    reference, candidate = blocks(lambda h: 2 * torch.sigmoid(2 * h) - 1, torch.tanh)
    plain, seen = copy.deepcopy(candidate), []
    candidate.fc.weight.register_hook(lambda gradient: seen.append(gradient.clone()))
    check(reference, candidate, flat(), optimizer=None).assert_agree()
    for (x, target), gradient in zip(flat(), seen, strict=True):
        loss = F.cross_entropy(plain(x), target)
        assert torch.equal(torch.autograd.grad(loss, plain.fc.weight)[0], gradient)


def test_a_failure_of_ours_is_inconclusive(monkeypatch):
    def fail(op, args, kwargs, run):
        if op == torch.ops.aten.native_layer_norm.default:
            raise KeyError("no luck")
        return real(op, args, kwargs, run)

    real = qparity._aten.oracles.examine
    monkeypatch.setattr("qparity._aten.oracles.examine", fail)
    result = check(*blocks(), flat())
    assert result.verdict == "inconclusive"
    assert "aten.native_layer_norm in norm" in result.reason and "no luck" in result.reason


def test_an_unsupported_version(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.3.1+cu121")
    with pytest.raises(qparity.Error, match=r"PyTorch 2\.\d+ or later, and this is 2\.3\.1"):
        check(*blocks(), flat())
