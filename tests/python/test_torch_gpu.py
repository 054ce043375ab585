"""The CPU against a CUDA device, and CUDA eager against inductor's Triton kernels."""

import copy

import pytest
import torch
import torch.nn.functional as F
from faults import ANY_QUANTIZER, AT, HOME_MADE, STOCK, override
from models import (
    EVAL_STEP,
    WIDE,
    HomeMade,
    Lambda,
    Net,
    Traceable,
    batches,
    check,
    found,
    fused,
    reorder_sums,
    sgd,
    stock,
    train,
    twins,
    wide,
)
from torch import nn
from torch.ao import quantization as ao
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from wrong_kernels import WrongKernel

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
    train(first.cuda(), tmp_path / "a.h5", data=WIDE, autocast=True, layers=True)
    train(second, tmp_path / "b.h5", data=WIDE, follow=tmp_path / "a.h5").assert_agree()


class Attention(nn.Module):
    """By one of PyTorch's kernels, with a causal mask or a learned bias."""

    def __init__(self, causal):
        super().__init__()
        self.project = nn.Linear(64, 192)
        self.bias = None if causal else nn.Parameter(torch.randn(1, 2, 24, 24))
        self.backend, self.scale = SDPBackend.MATH, 32**-0.5

    def forward(self, x):
        heads = self.project(x).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        with sdpa_kernel(self.backend):
            y = F.scaled_dot_product_attention(
                *heads, self.bias, is_causal=self.bias is None, scale=self.scale
            )
        return y.mean((1, 2))


@pytest.mark.parametrize(
    ("kernel", "dtype", "causal"),
    [
        ("EFFICIENT", torch.float32, True),
        ("EFFICIENT", torch.float32, False),
        ("EFFICIENT", torch.bfloat16, False),
        ("FLASH", torch.bfloat16, True),
        ("FLASH", torch.float16, True),
        ("CUDNN", torch.bfloat16, True),
    ],
    ids=str,
)
def test_fused_attention(kernel, dtype, causal):
    reference, candidate = (each.to("cuda", dtype) for each in twins(Attention, causal))
    candidate.backend = getattr(SDPBackend, f"{kernel}_ATTENTION")
    data = [(x.to(dtype), y) for x, y in batches(shape=(4, 24, 64))]
    result = check(reference, candidate, data)
    result.assert_agree()
    assert "_scaled_dot" not in str(result).partition("meaning")[2]
    candidate.scale *= 1.0001
    assert found(check(reference, candidate, data))[0] == 0


@pytest.mark.parametrize(
    ("op", "error"),
    [
        ("aten.addmm", 1e-4),
        ("aten.convolution", 3e-3),
        ("aten.cudnn_batch_norm", 1e-4),
        ("aten.cudnn_batch_norm_backward", 1e-4),
    ],
)
def test_a_wrong_kernel_on_the_gpu(op, error):
    allow_tf32(False, False)
    reference, candidate = (each.cuda() for each in twins(steady))
    with WrongKernel(op, error, [candidate], [reference]):
        first = check(reference, candidate, WIDE).first
    assert (first.step, first.op, first.side) == (0, op, "candidate")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_channels_last(dtype):
    reference, candidate = (each.cuda() for each in twins(steady))
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        check(reference, candidate.to(memory_format=torch.channels_last), WIDE).assert_agree()


@pytest.mark.parametrize("option", ["foreach", "fused", "capturable"])
def test_the_gpus_optimizers(option):
    def optimizer(params):
        params = list(params)
        return torch.optim.AdamW(params, **{option: params[0].is_cuda})

    reference, candidate = twins(steady)
    check(reference, candidate.cuda(), WIDE, optimizer=optimizer).assert_agree()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_in_the_gpus_backward_thread(reentrant):
    def run(self, x):
        return checkpoint(nn.Sequential.forward, self, x, use_reentrant=reentrant)

    def make():
        block = nn.Sequential(nn.Linear(16, 16), nn.Dropout(), nn.GELU(), nn.LayerNorm(16))
        return nn.Sequential(nn.Linear(16, 16), block, nn.Linear(16, 10)).cuda()

    reference, candidate = twins(make)
    override(candidate[1], forward=run)
    check(reference, candidate, batches(shape=(8, 16))).assert_agree()
    with WrongKernel("aten.gelu_backward", 1e-3, [candidate], [reference]):
        assert found(check(reference, candidate, batches(shape=(8, 16))))[:2] == (0, "1.2")


def test_a_side_that_restores_the_gpus_generator():
    def stuck(x):
        with torch.random.fork_rng([x.device]):
            return F.dropout(x)

    reference, candidate = twins(lambda: nn.Sequential(nn.Linear(16, 10), Lambda(F.dropout)).cuda())
    candidate[1].function = stuck
    assert check(reference, candidate, batches(shape=(8, 16))).first.tensor.endswith("random_state")


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_compiled_model_trains_on_as_if_unchecked(mode):
    reference, candidate = (each.cuda() for each in twins(wide, Traceable))
    plain, state = copy.deepcopy(candidate), copy.deepcopy(candidate.state_dict())
    compiled = torch.compile(candidate, mode=mode)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        result = check(reference, compiled, WIDE)
        torch.testing.assert_close(candidate.state_dict(), state, rtol=0, atol=0)
        train(compiled, data=WIDE)
        torch.compiler.reset()
        train(torch.compile(plain, mode=mode), data=WIDE)
    torch.testing.assert_close(candidate.state_dict(), plain.state_dict(), rtol=0, atol=0)
    result.assert_agree()


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_wrong_triton_kernel(mode, monkeypatch):
    from torch._inductor import config, lowering
    from torch._inductor.virtualized import ops

    def tanh(x):
        return ops.mul(ops.tanh(x), ops.constant(1.001, torch.float32))

    monkeypatch.setitem(
        lowering.lowerings, torch.ops.aten.tanh.default, lowering.make_pointwise(tanh)
    )
    reference, candidate = twins(
        lambda: nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 10)).cuda()
    )
    with config.patch(force_disable_caches=True):
        result = check(reference, torch.compile(candidate, mode=mode), batches(shape=(8, 16)))
    assert found(result)[:2] == (0, "1")
    assert (result.first.side, result.first.compiler_pass) == ("candidate", "lowering of aten.tanh")


def test_a_checkup_on_the_gpu():
    def checkup(quantizer):
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            return qparity.checkup(
                lambda: Net(quantizer).cuda(), batches(4), loss=F.cross_entropy, optimizer=sgd
            )

    checkup(HomeMade).assert_agree()
    # PyTorch's observers also move in eval mode.
    verdicts = {name: each.verdict for name, each in checkup(stock).results.items()}
    assert verdicts == dict.fromkeys(verdicts, "agree") | {"eval": "diverge"}


class Table(HomeMade):
    """Looks its levels up, and so would index out of range if it were fed an infinity."""

    def forward(self, x):
        levels = torch.linspace(-8, 8, 33, device=x.device)
        return x + (levels[(2 * x).round().long() + 16] - x).detach()


def test_values_of_ours_fail_no_assertion_on_the_device():
    def loss(output, target):
        return F.binary_cross_entropy(output.sigmoid(), F.one_hot(target, 10).float())

    def make():
        return nn.Sequential(Table(), nn.Linear(16, 10)).cuda()

    data = batches(shape=(8, 16))
    assert check(*twins(make), data, loss=loss).verdict != "diverge"
    qparity.checkup(make, data, loss=loss, optimizer=sgd, checks=["eval"])
    assert torch.ones(2, device="cuda").sum().item() == 2
