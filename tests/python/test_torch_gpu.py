"""The CPU against a CUDA device, and CUDA eager against inductor's Triton kernels."""

import copy

import pytest
import torch
from faults import ANY_QUANTIZER, AT, HOME_MADE, STOCK, override
from models import (
    EVAL_STEP,
    WIDE,
    HomeMade,
    Net,
    Traceable,
    batches,
    check,
    found,
    fused,
    reorder_sums,
    stock,
    train,
    twins,
    wide,
)
from torch import nn
from torch.ao import quantization as ao

import qparity

pytestmark = pytest.mark.gpu


def allow_tf32(convolutions, matmuls):
    torch.backends.cudnn.allow_tf32 = convolutions
    torch.backends.cuda.matmul.allow_tf32 = matmuls


@pytest.fixture(autouse=True)
def defaults():
    assert torch.cuda.is_available()
    torch.compiler.reset()
    yield
    allow_tf32(True, False)


def steady(quantizer=HomeMade):
    """Without dropout, whose masks differ between devices and between types."""
    model = wide(quantizer)
    model[10].p = 0.0
    return model


def per_channel(kind):
    def make():
        observer = ao.MovingAveragePerChannelMinMaxObserver
        return stock(8, kind, observer=observer, qscheme=torch.per_channel_symmetric)

    return make


QUANTIZERS = {
    "home-made": HomeMade,
    "4 bits": lambda: HomeMade(4),
    "stock": stock,
    "fused": fused,
    "affine": lambda: stock(qscheme=torch.per_tensor_affine),
    "fused affine": ao.FusedMovingAvgObsFakeQuantize,
    "per channel": per_channel(ao.FakeQuantize),
    "fused per channel": per_channel(ao.FusedMovingAvgObsFakeQuantize),
}


@pytest.mark.parametrize("tf32", [(False, False), (True, False), (True, True)], ids=str)
@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_the_cpu_against_the_gpu(quantizer, tf32):
    allow_tf32(*tf32)
    reference, candidate = twins(steady, QUANTIZERS[quantizer])
    check(reference, candidate.cuda(), WIDE).assert_agree()


def test_the_gpu_as_the_reference():
    reference, candidate = twins(steady)
    check(reference.cuda(), candidate, WIDE, optimizer=torch.optim.Adam).assert_agree()


@pytest.mark.parametrize(("tf32", "error"), [(False, 1.0005), (True, 1.02)])
def test_the_smallest_errors_found_in_a_convolution(tf32, error):
    allow_tf32(tf32, False)
    reference, candidate = twins(wide)
    candidate[4].register_forward_hook(lambda module, args, output: output * error)
    assert found(check(reference, candidate.cuda(), WIDE))[:2] == (0, "4")


def test_tf32_in_convolutions_hides_nothing_in_a_linear_layer():
    reference, candidate = twins(wide)
    candidate[8].register_forward_hook(lambda module, args, output: output * 1.0005)
    assert found(check(reference, candidate.cuda(), WIDE))[:2] == (0, "8")


class Sequence(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.quant = HomeMade()
        self.layer = {
            "LSTM": lambda: nn.LSTM(64, 64, batch_first=True),
            "GRU": lambda: nn.GRU(64, 64, batch_first=True),
            "attention": lambda: nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True),
        }[kind]()

    def forward(self, x):
        y = self.layer(self.quant(x))
        return (y[0] if isinstance(y, tuple) else y).mean(1)


@pytest.mark.parametrize("matmuls", [False, True])
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "attention"])
def test_fused_kernels(kind, matmuls):
    allow_tf32(True, matmuls)
    reference, candidate = twins(Sequence, kind)
    check(reference, candidate.cuda(), batches(shape=(16, 12, 64))).assert_agree()


@pytest.mark.parametrize("dropout", [nn.Dropout, nn.Dropout2d])
def test_dropout_on_two_devices_is_inconclusive(dropout):
    reference, candidate = twins(
        lambda: nn.Sequential(nn.Conv2d(1, 10, 8), dropout(), nn.Flatten())
    )
    assert "random numbers" in check(reference, candidate.cuda()).reason


def cases():
    for name, (plant, *expected) in ANY_QUANTIZER.items():
        for quantizer in (HomeMade, stock):
            yield pytest.param(quantizer, plant, expected, id=f"{name}-{quantizer.__name__}")
    for name, (methods, step, cause) in HOME_MADE.items():

        def plant(model, methods=methods):
            override(model.get_submodule(AT), **methods)

        # A GPU's cast saturates, so there the order of cast and clamp is no fault.
        if name != "infinity":
            yield pytest.param(HomeMade, plant, [step, AT, cause], id=f"{name}-HomeMade")
    for name, (plant, step, cause) in STOCK.items():
        if name != "infinity":
            yield pytest.param(stock, plant, [step, AT, cause], id=f"{name}-stock")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("quantizer", "plant", "expected"), list(cases()))
def test_a_fault_on_the_gpu(quantizer, plant, expected, device):
    reference, candidate = twins(Net, quantizer)
    plant(candidate.cuda())
    step, layer, cause = found(check(reference.to(device), candidate))
    assert [step, layer.removesuffix(".activation_post_process"), cause] == expected


def test_a_cast_before_the_clamp_shows_on_the_cpu_only():
    reference, candidate = twins()
    for model in (reference, candidate):
        override(model.get_submodule(AT), **HOME_MADE["infinity"][0])
    assert found(check(reference, candidate.cuda())) == (0, AT, "infinity-not-clamped")


@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_twins_on_the_gpu(quantizer):
    reference, candidate = twins(wide, QUANTIZERS[quantizer])
    result = check(reference.cuda(), reorder_sums(candidate).cuda(), WIDE)
    result.assert_agree()
    assert ("8 audited" in str(result)) == (quantizer in ("stock", "affine", "per channel"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_half_type_against_float32(dtype, device):
    reference, candidate = twins(steady, lambda: HomeMade(4))
    check(reference.to(device), candidate.to("cuda", dtype), WIDE).assert_agree()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("quantizer", [HomeMade, stock])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_autocast(dtype, quantizer, device):
    reference, candidate = twins(steady, quantizer)
    with torch.autocast("cuda", dtype):
        check(reference.to(device), reorder_sums(candidate).cuda(), WIDE).assert_agree()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "fault", ["wrong grad functor", "weight quantizer skipped", "dropout frozen"]
)
def test_a_fault_under_autocast(dtype, fault):
    plant, *expected = ANY_QUANTIZER[fault]
    reference, candidate = twins(Net, lambda: HomeMade(4))
    plant(candidate)
    with torch.autocast("cuda", dtype):
        assert list(found(check(reference.cuda(), candidate.cuda()))) == expected


@pytest.mark.parametrize(
    ("quantizer", "device", "mode", "dtype"),
    [
        (Traceable, "cuda", None, None),
        (Traceable, "cpu", None, None),
        (HomeMade, "cuda", None, None),
        (stock, "cuda", None, None),
        (Traceable, "cuda", "reduce-overhead", None),
        (Traceable, "cuda", None, torch.bfloat16),
        (Traceable, "cuda", None, torch.float16),
    ],
)
def test_against_triton(quantizer, device, mode, dtype):
    reference, candidate = twins(steady, quantizer)
    compiled = torch.compile(candidate.cuda(), mode=mode)
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        check(reference.to(device), compiled, WIDE).assert_agree()


def test_a_fault_in_triton_kernels():
    reference, candidate = twins(wide, Traceable)
    candidate[4].input_quant.rate = 0.99
    result = check(reference.cuda(), torch.compile(candidate.cuda()), WIDE)
    assert found(result) == (0, "4.input_quant", "moving-rate")


def test_recording_does_not_change_a_run_on_the_gpu(tmp_path):
    plain, recorded = (each.cuda() for each in twins())
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        train(plain)
        train(recorded, tmp_path / "a.h5")
    torch.testing.assert_close(recorded.state_dict(), plain.state_dict(), rtol=0, atol=0)
    last = qparity.open(tmp_path / "a.h5")["fc1/weight@after"][-1]
    assert torch.equal(torch.from_numpy(last), plain.fc1.weight.cpu())


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")], ids=str)
def test_a_follower_on_another_device(tmp_path, monkeypatch, devices, large):
    if large:
        monkeypatch.setattr("qparity._recording.steps.MOST_BORDER_BYTES", 1000)
    first, second = (m.to(at) for m, at in zip(twins(wide), devices, strict=True))
    faulty = copy.deepcopy(second)
    faulty[4].input_quant.train = lambda mode=True: None
    train(first, tmp_path / "a.h5", data=WIDE)
    train(second, tmp_path / "b.h5", data=WIDE, follow=tmp_path / "a.h5").assert_agree()
    result = train(faulty, tmp_path / "c.h5", data=WIDE, follow=tmp_path / "a.h5")
    assert found(result)[:2] == (EVAL_STEP, "4.input_quant")


def test_a_follower_in_float32_of_a_run_under_autocast(tmp_path):
    first, second = twins(wide, lambda: HomeMade(4))
    train(first.cuda(), tmp_path / "a.h5", data=WIDE, autocast=True)
    train(second, tmp_path / "b.h5", data=WIDE, follow=tmp_path / "a.h5").assert_agree()
