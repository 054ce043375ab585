"""Correct pairs of PyTorch models, which must agree."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
from models import (
    WIDE,
    HomeMade,
    Last,
    Net,
    QConv,
    QLinear,
    batches,
    check,
    fused,
    reorder_sums,
    sgd,
    stock,
    twins,
    wide,
)
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization.quantize_fx import prepare_qat_fx
from torch.utils.checkpoint import checkpoint

FORWARD_ONLY = {"optimizer": None, "before_step": None}


@pytest.mark.parametrize("quantizer", [HomeMade, stock, fused])
@pytest.mark.parametrize("bits", [8, 4])
def test_another_order_of_sums_and_a_reciprocal(quantizer, bits):
    reference, candidate = twins(Net, lambda: quantizer(bits))
    result = check(reference, reorder_sums(candidate), batches(12))
    result.assert_agree()
    assert result.steps == 12
    assert ("6 audited" in str(result)) == (quantizer is not HomeMade)
    assert "6 quantizers probed" in str(result)


def test_a_rounding_flip_is_counted_and_excused():
    reference, candidate = twins(lambda: nn.Sequential(HomeMade(), nn.Linear(254, 10)))
    scale = torch.tensor(0.7371)
    for model in (reference, candidate):
        model[0].scale.copy_(scale)
    ties = ((torch.arange(-127, 127) + 0.5) * scale / 127)[None]
    candidate = reorder_sums(candidate).eval()
    flips = int(((reference[0].eval()(ties) - candidate[0](ties)).abs() > 1e-3).sum())
    result = check(reference.eval(), candidate, [(ties, torch.tensor([1]))], **FORWARD_ONLY)
    result.assert_agree()
    assert result.near_ties == flips > 0


class Monolith(nn.Module):
    """Rounds, convolves and pools with no module in between, where we could adopt a value."""

    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.randn(6, 1, 3, 3))
        self.second = nn.Parameter(torch.randn(10, 6, 3, 3))
        self.unfolded = False

    def conv(self, x, weight):
        x, weight = self.quantize(x), self.quantize(weight)
        if not self.unfolded:
            return F.conv2d(x, weight)
        y = weight.flatten(1).flip(1) @ F.unfold(x, 3).flip(1)
        return y.unflatten(-1, (x.shape[-1] - 2, -1))

    def quantize(self, x):
        scale = x.detach().abs().max() / 7
        return x + ((x / scale).round() * scale - x).detach()

    def forward(self, x):
        return self.conv(F.max_pool2d(F.relu(self.conv(x, self.first)), 2), self.second).flatten(1)


def test_choices_inside_one_module():
    reference, candidate = twins(Monolith)
    candidate.unfolded = True
    check(reference, candidate, batches(20)).assert_agree()


def test_a_side_in_float64_is_not_wrong():
    reference, candidate = twins()
    check(reference, candidate.double()).assert_agree()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types(dtype):
    reference, candidate = twins(Net, lambda: HomeMade(4))
    data = [(x.to(dtype), target) for x, target in batches()]
    check(reference.to(dtype), reorder_sums(candidate).to(dtype), data).assert_agree()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_type_against_float32(dtype):
    reference, candidate = twins(wide, lambda: HomeMade(4))
    check(reference, candidate.to(dtype), WIDE).assert_agree()


def test_small_weights_in_float16():
    reference, candidate = twins(lambda: nn.Sequential(nn.Linear(10, 10)))
    for model in (reference, candidate):
        model[0].weight.data[0] *= 1e-5
    check(reference, candidate.half(), batches(shape=(8, 10))).assert_agree()


def test_autocast_behind_borders_in_float32():
    class Mixed(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu"):
                return super().forward(x)

    reference, candidate = twins(lambda: nn.Sequential(QLinear(HomeMade, 10, 10)))
    check(reference, Mixed(*reorder_sums(candidate)), batches(shape=(8, 10))).assert_agree()


def test_autocast_around_the_check():
    """Autocast's cache of weights must not outlive a run, or they would never seem to change."""
    reference, candidate = twins(
        lambda: nn.Sequential(nn.Linear(10, 10), QLinear(HomeMade, 10, 10))
    )
    plain, data = copy.deepcopy(reference), batches(shape=(8, 10))
    last = Last(data, reference.state_dict)
    with torch.autocast("cpu"):
        check(reference, candidate, last, before_step=None).assert_agree()
    optimizer = sgd(plain.parameters())
    for x, target in data:
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            loss = F.cross_entropy(plain(x), target)
        loss.backward()
        optimizer.step()
    torch.testing.assert_close(last.seen, plain.state_dict(), rtol=0, atol=0)


def test_tf32_that_no_setting_declares_is_found():
    """The candidate cuts its operands to TF32 by hand, as a GPU would. In calls, that shows."""

    def cut(x):
        return x + ((x.detach().view(torch.int32) & -(2**13)).view(torch.float32) - x.detach())

    class Coarse(QConv):
        def forward(self, x):
            x, weight = self.input_quant(x), self.weight_quant(self.weight)
            return F.conv2d(cut(x), cut(weight), self.bias, padding=self.padding)

    reference, candidate = twins()
    candidate.conv.__class__ = Coarse
    assert check(reference, candidate).first.layer == "conv"


def test_sparse_gradients():
    reference, candidate = twins(
        lambda: nn.Sequential(nn.Embedding(10, 10, sparse=True), QLinear(HomeMade, 10, 10))
    )
    data = [(target.flip(0), target) for _, target in batches()]
    check(reference, candidate.double(), data, optimizer=torch.optim.SGD).assert_agree()


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def test_activation_checkpointing():
    reference, candidate = twins(
        lambda: Checkpointed(QLinear(HomeMade, 10, 10), nn.Tanh(), nn.Linear(10, 10))
    )
    check(reference, reorder_sums(candidate), batches(shape=(8, 10))).assert_agree()


class Recurrent(nn.Module):
    def __init__(self, quantizer):
        super().__init__()
        self.cell = QLinear(quantizer, 10, 10)

    def forward(self, x):
        for _ in range(3):
            x = x + self.cell(x).tanh()
        return x


@pytest.mark.parametrize("quantizer", [HomeMade, stock])
def test_one_quantizer_called_several_times(quantizer):
    reference, candidate = twins(Recurrent, quantizer)
    check(reference, reorder_sums(candidate), batches(shape=(8, 10))).assert_agree()


class Transposed(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.kernel = nn.Parameter(linear.weight.detach().T.clone())
        self.offset = nn.Parameter(linear.bias.detach().clone())

    def forward(self, x):
        return x @ self.kernel + self.offset


def test_parameters_under_other_names_and_layouts():
    reference, _ = twins(lambda: nn.Sequential(nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 10)))
    candidate = nn.Sequential()
    for name, module in zip("abc", reference, strict=True):
        candidate.add_module(name, Transposed(module) if name != "b" else nn.ReLU())
    data = Last(batches(shape=(8, 10)), lambda: (reference[0].weight, candidate.a.kernel))
    check(reference, candidate, data).assert_agree()
    assert torch.equal(data.seen[0], data.seen[1].T)
    assert not torch.equal(data.seen[0], reference[0].weight)


class TwoWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = QLinear(HomeMade, 10, 10)

    def forward(self, x, shift):
        y = self.fc(x + shift)
        return {"logits": y, "more": (y.mean(), y.argmax(1))}


@pytest.mark.parametrize("pack", [lambda x: (x, x / 2), lambda x: {"shift": x / 2, "x": x}])
def test_tuples_and_dicts(pack):
    reference, candidate = twins(TwoWays)
    data = [(pack(x), target) for x, target in batches(shape=(8, 10))]

    def loss(output, target):
        return F.cross_entropy(output["logits"], target) + output["more"][0]

    check(reference, reorder_sums(candidate), data, loss=loss).assert_agree()


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant = ao.QuantStub()
        self.conv = nn.Conv2d(1, 4, 3)
        self.bn = nn.BatchNorm2d(4, eps=1e-3, momentum=0.03)
        self.relu = nn.ReLU(inplace=True)
        self.fc = nn.Linear(144, 10)
        self.dequant = ao.DeQuantStub()

    def forward(self, x):
        x = self.relu(self.bn(self.conv(self.quant(x))))
        return self.dequant(self.fc(x.flatten(1)))


def test_before_against_after_fusion_for_training():
    reference, candidate = twins(Blocks)
    candidate = ao.fuse_modules_qat(candidate, [["conv", "bn", "relu"]])
    result = check(reference, candidate)
    result.assert_agree()
    assert not result.notes


def test_before_against_after_fx_preparation_with_quantization_off():
    reference, candidate = twins(Blocks)
    candidate = prepare_qat_fx(candidate, ao.get_default_qat_qconfig_mapping(), batches()[0][:1])
    check(reference, candidate.apply(ao.disable_fake_quant)).assert_agree()


def test_before_against_after_folding():
    reference, _ = twins(Blocks)
    reference(batches()[0][0])
    candidate = ao.fuse_modules(reference.eval(), [["conv", "bn", "relu"]])
    check(reference, candidate, **FORWARD_ONLY).assert_agree()


class Counting(nn.Module):
    """Keeps its state in plain attributes."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.seen = []

    def forward(self, x):
        self.calls += 1
        self.seen.append(float(x.detach().abs().max()))
        return x / max(self.seen) * self.calls


def test_repeated_runs_leave_plain_attributes_as_one_run_would():
    reference, candidate = twins(lambda: nn.Sequential(QLinear(HomeMade, 10, 10), Counting()))
    counters = reference[1], candidate[1]
    data = Last(batches(shape=(8, 10)), lambda: [(each.calls, len(each.seen)) for each in counters])
    check(reference, reorder_sums(candidate), data).assert_agree()
    assert data.seen == [(6, 6)] * 2


def test_a_transformer_layer_with_adam():
    def make():
        return nn.Sequential(nn.TransformerEncoderLayer(10, 2, 16, batch_first=True), nn.Flatten())

    reference, candidate = twins(make)
    data = batches(shape=(4, 3, 10))
    check(reference, candidate.double(), data, optimizer=torch.optim.Adam).assert_agree()


@pytest.mark.parametrize("quantizer", [stock, fused])
def test_a_layer_that_is_used_twice(quantizer):
    models = twins(lambda: nn.Sequential(*[QLinear(quantizer, 10, 10)] * 2))
    result = check(models[0], reorder_sums(models[1]), batches(shape=(8, 10)))
    assert result and "2 audited" in str(result)


def test_models_that_refer_to_each_others_state():
    models = twins()
    states = [model.state_dict() for model in models]
    for model in models:
        model.trainer = types.SimpleNamespace(models=models, states=states)
    check(models[0], reorder_sums(models[1])).assert_agree()


def test_four_bits_whose_exact_grid_has_few_levels_are_probed_and_are_no_float():
    reference, candidate = twins(Net, lambda: HomeMade(4), seed=7)
    result = check(reference, reorder_sums(candidate), batches(5, (8, 1, 8, 8), 7))
    result.assert_agree()
    assert "6 quantizers probed" in str(result) and "e4m3" not in str(result)
