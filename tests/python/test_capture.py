"""What the dumps hold of each step: computed scales, digests, and everything on request."""

import copy

import numpy as np
import paddle_models
import pytest
import torch
from models import batches, check, twins
from test_torchao import DATA, prepared
from torch import nn
from wrong_kernels import WrongKernel

import qparity


class Dynamic(nn.Module):
    def forward(self, x):
        scale = x.detach().abs().amax(-1, keepdim=True) / 7
        return x + ((x / scale).round() * scale - x).detach()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_scale_that_no_buffer_holds_has_a_history(compiled, tmp_path):
    torch._dynamo.reset()
    reference, candidate = twins(lambda: nn.Sequential(Dynamic(), nn.Linear(32, 10)))
    check(reference, torch.compile(candidate) if compiled else candidate, DATA, out=tmp_path)
    expected = [x.abs().amax(-1).numpy() / 7 for x, _ in DATA]
    for side in ("reference", "candidate"):
        np.testing.assert_allclose(qparity.open(tmp_path / f"{side}.h5")["0/scale"], expected, 1e-6)


@pytest.mark.parametrize(
    ("formula", "spacing"),
    [
        (lambda x, peak: (x / peak * 127).round() / 127 * peak, lambda peak: peak / 127),
        (lambda x, peak: (x * 7 / peak).round() * peak / 7, lambda peak: peak / 7),
        (lambda x, _: (x.clamp(0, 6) * 15 / 6).round() * 6 / 15, lambda _: 0.4),
        (lambda x, _: 2 * ((x.tanh() / 2 + 0.5) * 15).round() / 15 - 1, lambda _: 2 / 15),
        (lambda x, peak: (x / peak * 7).round().clamp(-7, 7), lambda peak: peak / 7),
    ],
)
def test_a_scale_that_is_applied_in_two_steps(formula, spacing, tmp_path):
    class Written(nn.Module):
        def forward(self, x):
            return formula(x, x.abs().max())

    qparity.check(nn.Sequential(Written()), nn.Sequential(Written()), DATA, out=tmp_path)
    expected = [spacing(x.abs().max().item()) for x, _ in DATA]
    np.testing.assert_allclose(qparity.open(tmp_path / "candidate.h5")["0/scale"], expected, 1e-6)


def test_in_paddle_too(tmp_path):
    paddle_models.start_afresh()
    model = paddle_models.Residual(4)
    data = paddle_models.batches(6)
    paddle_models.check(model, paddle_models.static(model), data, out=tmp_path).assert_agree()
    for side in ("reference", "candidate"):
        dump = qparity.open(tmp_path / f"{side}.h5")
        peaks = dump["fc.input_quant/peak"].ravel()
        assert len(peaks) == 6
        np.testing.assert_allclose(dump["fc.input_quant/scale"], peaks / 7, 1e-6)


def test_torchaos_scales_have_histories(tmp_path):
    reference, candidate = twins(prepared)
    groups = reference[0].weight.detach().reshape(32, 2, 16).abs().amax(-1)
    check(reference, candidate, DATA, out=tmp_path).assert_agree()
    dump = qparity.open(tmp_path / "candidate.h5")
    scales = [key for key in dump if "/scale" in key]
    assert len(scales) == 4 and all(dump.steps_of(key) == list(range(6)) for key in scales)
    tokens = [(x.amax(-1) - x.amin(-1)).numpy() / 255 for x, _ in DATA]
    np.testing.assert_allclose(dump["0.activation_fake_quantizer/scale"], tokens, 1e-6)
    first = dump["0.weight_fake_quantizer/scale"][0]
    np.testing.assert_allclose(first.reshape(32, 2), groups.numpy() / 7.5, 1e-6)


def large(seed=0):
    """Its first weight has 9 MiB."""
    return twins(lambda: nn.Sequential(nn.Linear(2304, 1024), nn.Linear(1024, 10)), seed=seed)


LARGE_DATA = batches(2, (2, 2304))


def test_the_largest_tensors_become_digests(tmp_path, command):
    reference, candidate = large()
    plain = copy.deepcopy(reference)
    check(reference, candidate, LARGE_DATA, out=tmp_path).assert_agree()
    assert sum(each.stat().st_size for each in tmp_path.iterdir()) < 2e6
    dump = qparity.open(tmp_path / "candidate.h5")
    assert dump["1/weight.grad"].shape == (2, 10, 1024)
    with pytest.raises(KeyError, match='capture="all"'):
        dump["0/weight.grad"]
    nn.functional.cross_entropy(plain(LARGE_DATA[0][0]), LARGE_DATA[0][1]).backward()
    x = plain[0].weight.grad.double()
    figures = [x.numel(), x.min(), x.max(), x.mean(), x.square().mean().sqrt(), 0]
    np.testing.assert_allclose(dump["0/weight.grad@stats"][0, :6], figures, 1e-5, 1e-12)
    assert command("diff", *sorted(tmp_path.glob("*.h5")))["verdict"] == "agree"


def test_digests_of_two_runs_that_differ_never_agree(tmp_path):
    """A column that the data leaves at zero changes only the tensor that is not stored."""
    data = [(torch.cat([x[:, :-1], 0 * x[:, :1]], 1), target) for x, target in LARGE_DATA]
    for name, change in (("a", 0), ("same", 0), ("b", 1)):
        models = large()
        for each in models:
            each[0].weight.data[5, -1] += change
        check(*models, data, out=tmp_path / name).assert_agree()
    dumps = {name: tmp_path / name / "candidate.h5" for name in ("a", "same", "b")}
    assert qparity.diff(dumps["a"], dumps["same"]).verdict == "agree"
    result = qparity.diff(dumps["a"], dumps["b"])
    assert result.verdict == "inconclusive" and "0/weight" in result.reason


def test_capture_all_stores_everything(tmp_path):
    check(*large(), LARGE_DATA, out=tmp_path, capture="all").assert_agree()
    dump = qparity.open(tmp_path / "candidate.h5")
    assert dump["0/weight.grad"].shape == (2, 1024, 2304)
    assert dump.steps_of("0/output") == [0, 1]
    assert dump.calls(1)["0"][0]["op"] == "aten.addmm"


def test_two_checks_of_which_one_stored_everything(tmp_path):
    for name, seed, capture in (("a", 0, "all"), ("b", 0, None), ("other", 1, None)):
        check(*twins(seed=seed), batches(2), out=tmp_path / name, capture=capture)
    a, b, other = (tmp_path / name / "candidate.h5" for name in ("a", "b", "other"))
    assert "give it to both" in qparity.diff(a, b).reason
    assert qparity.diff(other, a).verdict == "diverge"


def test_excusing_a_checks_finding_afterwards_is_no_agreement(tmp_path, command):
    reference, candidate = twins()
    candidate.fc2.input_quant.rate = 0.5
    check(reference, candidate, out=tmp_path)
    said = command("diff", *sorted(tmp_path.glob("*.h5")), "--accept", "*=known")
    assert said["verdict"] == "inconclusive" and "run it again" in said["reason"]


def test_an_exceptions_path_stays_out_of_the_files(tmp_path):
    class Reads(nn.Module):
        def forward(self, x):
            return (tmp_path / "private" / "scales").read_text()

    assert qparity.check(nn.Identity(), Reads(), DATA, out=tmp_path).verdict == "diverge"
    assert not any(b"/private/" in each.read_bytes() for each in tmp_path.iterdir())


def test_the_tensor_of_a_finding_is_stored_whole(tmp_path):
    reference, candidate = large()
    candidate[0].weight.register_hook(lambda gradient: gradient * 1.01)
    assert check(reference, candidate, LARGE_DATA, out=tmp_path).first.tensor == "0/weight.grad"
    assert qparity.open(tmp_path / "candidate.h5")["0/weight.grad"].shape == (1, 1024, 2304)


@pytest.mark.parametrize(
    ("options", "words"), [({"out": "x", "capture": 1}, '"all"'), ({}, "out=")]
)
def test_bad_settings(options, words):
    with pytest.raises(ValueError, match=words):
        check(*twins(), **{"capture": "all"} | options)


@pytest.mark.parametrize("wrong", [("candidate",), ("reference", "candidate")])
def test_an_audit_of_one_dump(wrong, tmp_path, command):
    models = dict(zip(("reference", "candidate"), twins(), strict=True))
    sound = [each for side, each in models.items() if side not in wrong]
    with WrongKernel("aten.addmm", 1e-4, [models[side] for side in wrong], sound, after=1):
        check(*models.values(), out=tmp_path)
    for side in models:
        (alone := tmp_path / side).mkdir()
        said = command("audit", (tmp_path / f"{side}.h5").rename(alone / "dump.h5"))
        if side in wrong:
            assert (said["first"]["step"], said["first"]["layer"]) == (1, "fc1")
        else:
            assert said["verdict"] == "agree" and said["compared"] > 100
