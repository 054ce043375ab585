"""torchao's quantizers and rewrites, as released."""

import copy

import torch
from models import batches, check, found, twins
from torch import nn
from torchao.quantization.pt2e import disable_fake_quant
from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
from torchao.quantization.qat import Int8DynActInt4WeightQATQuantizer

from qparity._frameworks import torch_stock

DATA = batches(shape=(8, 32))


def prepared():
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 10))
    return Int8DynActInt4WeightQATQuantizer(groupsize=16).prepare(model)


def test_its_quantizers_are_audited():
    result = check(*twins(prepared), DATA)
    result.assert_agree()
    assert "4 audited" in str(result)


def test_a_release_whose_clamp_stops_the_gradient_at_its_ends(monkeypatch):
    """As PyTorch 2.16's does. Both sides share it, and no formula of torchao's forbids it."""
    clamp = torch.clamp

    def strict(x, low, high):
        y = clamp(x, low, high)
        return torch.where((x > low) & (x < high), y, y.detach())

    monkeypatch.setattr(
        torch,
        "clamp",
        lambda x, *ends, **named: strict(x, *ends) if len(ends) == 2 else clamp(x, *ends, **named),
    )
    monkeypatch.setattr(
        torch_stock, "_clamp_passes_its_ends", torch_stock._clamp_passes_its_ends.__wrapped__
    )
    result = check(*twins(prepared), DATA)
    result.assert_agree()
    assert "4 audited" in str(result)


def test_a_weight_left_in_float():
    reference, candidate = twins(prepared)
    candidate[2].weight_fake_quantizer.enabled = False
    assert found(check(reference, candidate, DATA)) == (
        0,
        "2.weight_fake_quantizer",
        "left-in-float",
    )


def across_prepare_qat(**attributes):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 10, 7), nn.BatchNorm2d(10, **attributes), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )
    quantizer = x86.X86InductorQuantizer()
    quantizer.set_global(x86.get_default_x86_inductor_quantization_config(is_qat=True))
    graph = torch.export.export(copy.deepcopy(model), (batches()[0][0],)).module()
    rewritten = prepare_qat_pt2e(graph, quantizer)
    rewritten.apply(disable_fake_quant)
    return check(model, rewritten, before_step=None)


def test_an_unmodified_release_resets_batch_norms_attributes():
    assert found(across_prepare_qat(eps=1e-3, momentum=0.03)) == (0, "1", "attribute-changed")


def test_the_same_rewrite_agrees_with_the_default_attributes():
    across_prepare_qat().assert_agree()
