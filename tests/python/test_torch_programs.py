"""Programs that are unusual, each beside the fault that their oddity must not hide."""

import copy
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from glued import DATA, Glued, both_ways, glued, in_bfloat16
from models import batches, check, found, twins
from torch import nn
from torch.ao import quantization as ao
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import MixtralConfig, MixtralForCausalLM
from wrong_kernels import WrongKernel

import qparity


def test_one_float8_tensor_widens_nothing():
    def prepare(model):
        model.register_buffer("table", torch.ones(10).to(torch.float8_e5m2))

    both_ways(lambda self, h: h + self.table.float(), prepare=prepare)


@pytest.mark.parametrize("precision", ["medium", "high"])
def test_products_of_lower_precision(precision):
    class Halved(nn.Linear):
        def forward(self, x):
            return x[:, :64] @ self.weight[:, :64].T + x[:, 64:] @ self.weight[:, 64:].T + self.bias

    reference, candidate = twins(lambda: nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 10)))
    candidate[0].__class__ = Halved
    data = batches(2, shape=(64, 128))
    torch.set_float32_matmul_precision(precision)
    try:
        check(reference, candidate, data).assert_agree()
        candidate[0].register_forward_hook(lambda module, args, y: y * 1.00001)
        assert found(check(reference, candidate, data))[:2] == (0, "0")
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_hook_that_changes_a_gradient_a_little_after_accumulation():
    def shrink(parameter):
        parameter.grad.mul_(0.999)

    reference, candidate = (each.bfloat16() for each in twins(Glued))
    candidate.fc.bias.register_post_accumulate_grad_hook(shrink)
    first = check(reference, candidate, [(x.bfloat16(), y) for x, y in DATA]).first
    assert (first.tensor, first.op, first.cause) == ("fc/bias.grad", "aten.mul_", "gradient-scaled")


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("place", ["start", "update", "output"])
def test_packed_words_are_compared_to_the_last_bit(place, dtype):
    class Packed(nn.Module):
        def forward(self, x):
            self.words += self.step
            return x, self.words ^ self.flip

    def run(difference):
        models = Packed(), Packed()
        for model, extra in zip(models, (0, difference), strict=True):
            word = torch.iinfo(dtype).max - 64 + extra * (place == "start")
            model.register_buffer("words", torch.full((4,), word, dtype=dtype))
            model.step, model.flip = 2 + extra * (place == "update"), extra * (place == "output")
        return qparity.check(*models, DATA)

    run(0).assert_agree()
    assert run(1).first.tensor == ("(model)/output.1" if place == "output" else "(model)/words")


@pytest.mark.parametrize("alias", [lambda x: (x, x), lambda x: (x[:, :6], x[:, 4:])])
def test_inputs_that_alias_each_other(alias):
    class Careful(nn.Module):
        def forward(self, a, b):
            return 2 * a + b

    class InPlace(nn.Module):
        def forward(self, a, b):
            return a.mul_(2) + b

    x = DATA[0][0].clone()
    apart = [(tuple(each.clone() for each in alias(x)),)]
    qparity.check(Careful(), InPlace(), apart, accept={"(batch)": "in place"}).assert_agree()
    assert qparity.check(Careful(), InPlace(), [(alias(x),)]).verdict == "diverge"
    assert torch.equal(x, DATA[0][0])


@pytest.mark.parametrize("copies", [True, False])
def test_state_that_comes_to_alias_other_state(copies):
    def remembering(keep):
        def glue(self, h):
            self.now.add_(1)
            change = self.now - self.last
            self.last = keep(self.now)
            return h * change

        return glue

    models = glued(remembering(torch.clone), remembering(torch.clone if copies else torch.detach))
    for model in models:
        model.register_buffer("now", torch.zeros(()))
        model.register_buffer("last", torch.zeros(()))
    result = check(*models, DATA)
    assert result if copies else result.first.step == 1


def test_a_workspace_that_both_sides_write_to():
    workspace = torch.empty(8, 10)

    def run(factor):
        def into_workspace(self, h):
            workspace.copy_(h).numpy()[...] *= self.factor
            return workspace

        models = glued(into_workspace)
        models[0].factor, models[1].factor = 1, factor
        return qparity.check(*models, DATA)

    run(1).assert_agree()
    assert found(run(1.001))[:2] == (0, "")


def test_a_buffer_that_differs_matters_once_it_is_read():
    models = glued(lambda self, h: h if self.training else h + self.offset)
    for value, model in enumerate(models):
        model.register_buffer("offset", torch.full((10,), float(value)))
    check(*models, DATA, before_step=None).assert_agree()
    assert found(check(*models, DATA * 2))[:2] == (3, "")


def test_torchaos_tensor_subclass():
    def run(error):
        models = glued(lambda self, h: h, lambda self, h: h * (1 + error))
        for model in models:
            quantize_(model, Int8WeightOnlyConfig())
        return qparity.check(*models, DATA)

    run(0).assert_agree()
    assert found(run(1e-5))[:2] == (0, "")


def test_the_values_inside_a_tensor_subclass():
    reference, candidate = twins(Glued)
    candidate.head.weight.data[0, 0] *= -1
    for model in (reference, candidate):
        quantize_(model, Int8WeightOnlyConfig())
    assert found(qparity.check(reference, candidate, DATA)) == (0, "head", "start-values")


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors(layout):
    def glue(self, h):
        rows = torch.nested.as_nested_tensor([h[:3], h[3:]], layout=layout)
        return torch.cat(F.gelu(self.fc(rows)).unbind())

    both_ways(glue)


@pytest.mark.parametrize("training", [False, True])
def test_a_transformer_encoder_with_a_padding_mask(training):
    def make():
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
        return nn.TransformerEncoder(layer, 2).train(training)

    reference, candidate = twins(make)
    padding = torch.arange(5) >= torch.tensor([[5], [3], [2]])
    data = [({"src": torch.randn(3, 5, 8), "src_key_padding_mask": padding},)]
    qparity.check(reference, candidate, data).assert_agree()
    candidate.layers[1].norm2.eps *= 1.1
    assert found(qparity.check(reference, candidate, data))[1].startswith("layers.1")


@pytest.mark.parametrize(
    "glue",
    [
        lambda self, h: h + h[h > 0].sum() + h.nonzero().shape[0],
        lambda self, h: torch.fft.irfft(torch.fft.rfft(h).conj() * 1j, 10),
        lambda self, h: h + (h.detach().view(torch.int32) & -(2**16)).view(torch.float32),
        lambda self, h: torch.vmap(torch.tanh)(h),
        lambda self, h: torch.func.grad(lambda x: x.sin().sum())(h),
        lambda self, h: h.scatter(1, h.topk(3).indices, 0.0),
        lambda self, h: h.expand(2, 8, 10).sum(0),
    ],
)
def test_other_kinds_of_call(glue):
    both_ways(glue)


def test_a_recurrent_layer():
    reference, candidate = twins(nn.LSTM, 10, 10)
    options = {"loss": lambda y, target: F.cross_entropy(y[0], target)}
    check(reference, copy.deepcopy(candidate).double(), DATA, **options).assert_agree()
    candidate.weight_hh_l0.register_hook(lambda gradient: gradient * 1.001)
    assert check(reference, candidate, DATA, **options).first.tensor == "(model)/weight_hh_l0.grad"


class Residual(nn.Sequential):
    def forward(self, x):
        h = self[0](x)
        return self[2](self[1](h) + h)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_module_that_overwrites_what_a_residual_still_needs(dtype):
    def run(inplace):
        models = twins(Residual, nn.Linear(10, 10), nn.ReLU(inplace=True), nn.Linear(10, 10))
        models[1][1].inplace = inplace
        return check(models[0], models[1].to(dtype), DATA)

    run(True).assert_agree()
    assert found(run(False))[:2] == (0, "")


@pytest.mark.parametrize(
    "constant",
    [
        lambda h, value: h.new_tensor(value),
        lambda h, value: torch.from_numpy(np.full(10, value, np.float32)).to(h.dtype),
    ],
)
def test_a_constant_tensor_that_is_one_rounding_off(constant):
    def scaling(value):
        return lambda self, h: h * constant(h, value)

    in_bfloat16(scaling(0.7), scaling(0.7)).assert_agree()
    assert found(in_bfloat16(scaling(0.7), scaling(0.704)))[:2] == (0, "")


def test_a_number_and_the_tensor_that_rounds_it():
    def by_tensor(value):
        return lambda self, h: h * h.new_tensor(value)

    assert "measured noise" in str(in_bfloat16(lambda self, h: h * 0.7, by_tensor(0.7)))
    assert found(in_bfloat16(lambda self, h: h * 0.7, by_tensor(0.72)))[:2] == (0, "")


def test_the_weights_of_a_loss():
    weights = [torch.linspace(1, 2, 10).bfloat16() for _ in range(2)]
    weights[1][DATA[0][1][0]] *= 1.02
    losses = tuple(map(nn.CrossEntropyLoss, weights))
    assert found(in_bfloat16(Glued.glue, Glued.glue, loss=losses))[:2] == (0, "(loss)")


@pytest.mark.parametrize(
    "rounding",
    [
        lambda self, h: h.bfloat16().T.contiguous().T.float(),
        lambda self, h: torch.empty_like(h, dtype=torch.bfloat16).copy_(h).float(),
        lambda self, h: h.half().clamp(-99, 99).float(),
    ],
)
def test_other_ways_down_and_back(rounding):
    assert found(check(*glued(Glued.glue, rounding), DATA))[:2] == (0, "")


def test_a_mask_that_picks_examples_hides_nothing():
    def ignoring(y, target):
        return F.cross_entropy(y, target, ignore_index=3)

    def picking(factor):
        return lambda y, target: factor * F.cross_entropy(y[target != 3], target[target != 3])

    in_bfloat16(Glued.glue, Glued.glue, loss=(ignoring, picking(1))).assert_agree()
    assert not in_bfloat16(Glued.glue, Glued.glue, loss=(ignoring, picking(1.001)))


def test_a_near_tie_in_a_mask_that_decides_a_shape():
    def halving(limit):
        def glue(self, h):
            h = 3 * h
            h[h > limit] = h[h > limit] / 2
            return h

        return glue

    def run(limit):
        reference, candidate = glued(halving(0.3), halving(limit))
        return check(reference, candidate.bfloat16(), batches(3, shape=(512, 10)))

    run(0.3).assert_agree()
    assert found(run(0.31))[:2] == (0, "")


def test_a_number_that_is_only_logged_hides_nothing():
    def logging(factor):
        return lambda self, h: (h.abs().max().item(), h * (factor * 3**-0.5))[1]

    in_bfloat16(lambda self, h: h * 3**-0.5, logging(1)).assert_agree()
    assert found(in_bfloat16(lambda self, h: h * 3**-0.5, logging(1.001)))[:2] == (0, "")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_types_lowest_number_is_the_same_mask(dtype):
    def masking(self, h):
        mask = torch.eye(8, 10, dtype=h.dtype) * torch.finfo(h.dtype).min
        return (h + self.same(mask)).softmax(1)

    reference, candidate = glued(masking)
    reference.same, candidate.same = nn.Identity(), nn.Identity()
    check(reference, candidate.to(dtype), DATA).assert_agree()


def test_a_row_that_is_masked_throughout():
    hidden = torch.zeros(8, 10).index_fill(0, torch.tensor([0]), 1) > 0

    def adding(self, h):
        return (h + hidden * torch.finfo(h.dtype).min).softmax(1)

    def zeroing(self, h):
        return h.softmax(1).masked_fill(hidden, 0)

    assert found(check(*glued(adding, zeroing), DATA))[:2] == (0, "")


def test_modules_that_turn_out_not_to_correspond():
    def in_halves(self, h):
        h = torch.cat([self.act(h[:4]), self.act(h[4:])]) + self.act(2 * h)
        return h / h.abs().max().item()

    def at_once(self, h):
        h = self.act(2 * h) + self.act(h)
        return h / h.abs().max().item()

    models = glued(at_once, in_halves)
    for model in models:
        model.act = nn.Tanh()
    check(*models, DATA).assert_agree()


def test_a_batch_that_is_an_object():
    def step(model, optimizer, batch):
        return model(batch.x.mul_(2)).sum()

    batch = types.SimpleNamespace(x=DATA[0][0].clone())
    qparity.check(*twins(Glued), [batch], step=step).assert_agree()
    assert torch.equal(batch.x, DATA[0][0])


class Router(nn.Module):
    """It returns a tensor that it has already gone on from."""

    factor = 1.0

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(10, 10))

    def forward(self, x):
        logits = x @ self.weight
        return logits, logits.float().softmax(-1) * self.factor


def test_an_output_that_another_output_was_made_from():
    def run(factor):
        models = glued(lambda self, h: self.router(h)[1].to(h.dtype))
        models[0].router = Router()
        models[1].router = copy.deepcopy(models[0].router)
        models[1].router.factor = factor
        return check(models[0], models[1].bfloat16(), DATA, optimizer=None)

    run(1).assert_agree()
    assert found(run(1 + 1e-5))[:2] == (0, "router")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_experts_in_a_loop_against_one_grouped_product(dtype):
    def mixtral(experts):
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_local_experts": 4}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
        config = MixtralConfig(vocab_size=16, num_hidden_layers=1, **sizes, **heads)
        config.use_cache, config._experts_implementation = False, experts
        torch.manual_seed(0)
        return MixtralForCausalLM(config).to(dtype)

    def run(models):
        tokens = torch.randint(16, (2, 8), generator=torch.Generator().manual_seed(0))
        return qparity.check(*models, [(tokens, None)], loss=lambda y, _: y.logits.square().sum())

    models = mixtral("eager"), mixtral("grouped_mm")
    result = run(models)
    result.assert_agree()
    assert "measured noise" not in str(result) and "no oracle" not in str(result)
    with WrongKernel("aten._grouped_mm", 1e-3, models[1:], models[:1]):
        first = run(models).first
    assert (first.op, first.side) == ("aten._grouped_mm", "candidate")


class Positions(nn.Module):
    factor = 1.0

    def __init__(self):
        super().__init__()
        self.register_buffer("rates", torch.rand(10))
        self.norm = nn.LayerNorm(10)

    def forward(self, h):
        return (self.rates.float() * 7).cos() * self.factor


class WideResidual(Positions):
    def forward(self, h):
        return self.norm(h.to(self.rates.dtype)) + h * self.factor


@pytest.mark.parametrize("part", [Positions, WideResidual])
def test_float32_code_that_reads_what_only_one_side_has_rounded(part):
    def run(factor):
        models = glued(lambda self, h: h + self.part(h.float().tanh()).to(h.dtype))
        models[0].part = part()
        models[1].part = copy.deepcopy(models[0].part)
        models[1].part.factor = factor
        return check(models[0], models[1].bfloat16(), DATA, optimizer=None)

    run(1).assert_agree()
    assert found(run(1 + 1e-5))[:2] == (0, "part")


def test_integers_that_python_takes_from_a_tensor():
    def glue(most):
        def mixed(self, h):
            bits = torch.where(torch.arange(10) < most, 8, 2).tolist()
            return torch.stack([h[:, i] / each for i, each in enumerate(bits)], 1)

        return mixed

    check(*glued(glue(4)), DATA).assert_agree()
    assert found(check(*glued(glue(4), glue(5)), DATA))[:2] == (0, "")


def test_rounding_by_a_magic_number():
    def magic(self, h):
        return h + ((h * 8 + 12582912.0 - 12582912.0) / 8 - h).detach()

    check(
        *glued(lambda self, h: h + ((h * 8).round() / 8 - h).detach(), magic), DATA
    ).assert_agree()
    assert found(check(*glued(Glued.glue, magic), DATA))[:2] == (0, "")


@pytest.mark.parametrize("per_channel", [False, True])
def test_the_fused_quantizer_against_the_plain_one_while_and_after_it_observes(per_channel):
    def run(rate):
        models = glued(lambda self, h: self.quant(h))
        observer = ao.MovingAveragePerChannelMinMaxObserver if per_channel else None
        options = {"observer": observer or ao.MovingAverageMinMaxObserver}
        models[0].quant = ao.FakeQuantize(**options)
        models[1].quant = ao.FusedMovingAvgObsFakeQuantize(**options, averaging_constant=rate)

        def freeze(model, step):
            model.quant.enable_observer(step < 2)

        return check(*models, DATA, before_step=freeze)

    assert "measured noise" not in str(result := run(0.01)) and result, result
    assert found(run(0.0101))[0] == 1


def test_a_slow_average_is_not_updated_twice():
    class Average(nn.Module):
        def __init__(self, rate):
            super().__init__()
            self.rate = rate
            self.register_buffer("top", torch.ones(()))

        def forward(self, h):
            self.top.mul_(self.rate).add_(h.detach().abs().max() * (1 - self.rate))
            return h

    models = glued(lambda self, h: self.average(h))
    models[0].average, models[1].average = Average(0.99999), Average(0.999999)
    assert found(check(*models, DATA)) == (0, "average", "moving-rate")


def test_a_tensor_in_a_closure():
    def scaled(scale):
        return lambda self, h: (h.float() * scale).to(h.dtype)

    scale = torch.linspace(0.5, 1.5, 10)
    in_bfloat16(scaled(scale), scaled(scale.clone())).assert_agree()
    assert found(in_bfloat16(scaled(scale), scaled(scale * 1.001)))[:2] == (0, "")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("low", [-1e4, -1e9, None])
def test_a_finite_mask_at_a_border_hides_nothing(low, dtype):
    hidden = torch.ones(8, 10).triu(1).bool()

    def run(factor):
        def scores(self, h):
            return self.softmax(h * 0.25 + hidden * h.new_tensor(low or torch.finfo(dtype).min))

        def rewritten(self, h):
            mask = hidden * h.new_tensor(low or torch.finfo(dtype).min)
            return self.softmax(mask + h / 3 * (0.75 * factor))

        models = glued(scores, rewritten)
        for model in models:
            model.to(dtype).softmax = nn.Softmax(-1)
        return check(*models, [(x.to(dtype), y) for x, y in DATA], loss=None, optimizer=None)

    run(1).assert_agree()
    assert found(run(1.00001 if dtype == torch.float32 else 1.001))[:2] == (0, "")


def test_probes_leave_a_closure_as_it_was():
    def quantizer():
        top, calls = torch.ones(()), 0

        class Quantizer(nn.Module):
            def forward(self, h):
                nonlocal calls
                calls += 1
                level = (h / top * 7).round().clamp(-7, 7) * top / 7
                top.lerp_(h.detach().abs().max(), 0.1)
                return h + (level - h).detach()

        return Quantizer(), lambda: calls

    models = glued(lambda self, h: self.quant(h))
    (models[0].quant, count), (models[1].quant, _) = quantizer(), quantizer()
    result = check(*models, DATA)
    assert result and "1 quantizer probed" in str(result), result
    assert count() == len(DATA)
