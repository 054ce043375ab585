"""Tensors keep their types in a dump, and every tool keeps their digits."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from models import batches, reorder_sums, train, twins

import qparity
from qparity import _native
from qparity._journal import stored

FLOAT8 = [f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
WORD = 2**62 + 1


def every_value(dtype):
    """Or the extremes, of a type that has too many."""
    if dtype in FLOAT8:
        return torch.arange(256).to(torch.uint8).view(getattr(torch, dtype)).float().numpy()
    if dtype == "bfloat16":
        return torch.arange(2**16).to(torch.int16).view(torch.bfloat16).float().numpy()
    if dtype == "float16":
        return np.arange(2**16, dtype=np.uint16).view(np.float16)
    if dtype == "bool":
        return np.array([True, False])
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        return np.array([limits.min, limits.min + 1, 1, limits.max - 1, limits.max], dtype)
    limits = np.finfo(dtype)
    return np.array([limits.min, limits.smallest_subnormal, 1 + limits.eps, np.inf, np.nan], dtype)


def write(path, *steps, run_id=None):
    writer = _native.Writer(path, path.stem, run_id or _native.new_run_id(), _native.Rules(), {})
    for number, tensors in enumerate(steps):
        writer.append(number, True, tensors)
    writer.close()
    return path


def pair(folder, a, b, bound=None, one_run=True):
    bounds = [] if bound is None else [stored("fc/x@bound", bound)]
    return (
        write(folder / "reference.h5", [stored("fc/x", a), *bounds], run_id="1"),
        write(folder / "candidate.h5", [stored("fc/x", b)], run_id="1" if one_run else "2"),
    )


def printed(*words, typed=""):
    words = [sys.executable, "-m", "qparity", *map(str, words)]
    return subprocess.run(words, input=typed, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    "dtype", ["float64", "float32", "float16", "bfloat16", *FLOAT8, *INTEGERS, "bool"]
)
def test_every_value_comes_back(tmp_path, dtype):
    values = every_value(dtype)
    path = write(tmp_path / "a.h5", [stored("fc/x", values, dtype)], [])
    dump = qparity.open(path)
    assert dump.dtype("fc/x") == dtype
    np.testing.assert_array_equal(dump.step(0)["fc/x"], values, strict=True)
    with pytest.importorskip("h5py").File(path) as f:
        np.testing.assert_array_equal(f["fc/x"][0], values, strict=True)
        assert np.isnan(f["fc/x"][1]).all() if "float" in dtype else not f["fc/x"][1].any()


@pytest.mark.parametrize("dtype", FLOAT8)
def test_a_float8_takes_no_other_value(tmp_path, dtype):
    own = every_value(dtype)
    others = np.concatenate([*map(every_value, FLOAT8), own[~np.isnan(own)] * np.float32(1.0625)])
    writer = _native.Writer(tmp_path / "a.h5", "a", "1", _native.Rules(), {})
    for value in np.setdiff1d(others[~np.isnan(others)], own):
        with pytest.raises(ValueError, match=f"fc/x: {dtype} has no value"):
            writer.append(0, True, [stored("fc/x", np.array(value), dtype)])
    writer.append(0, True, [stored("fc/x", own, dtype)])


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.float32(1.001), "bfloat16"),
        (np.float64(1 + 2**-40), "bfloat16"),
        (np.float32(1.0001), "float16"),
        (np.float32(1e5), "float16"),
        (np.int64(WORD), "float64"),
        (np.int64(-1), "uint64"),
        (np.float32(np.nan), "int8"),
        (np.int8(2), "bool"),
        (np.complex64(1), None),
    ],
)
def test_nothing_is_rounded_on_the_way_in(tmp_path, value, dtype):
    with pytest.raises(ValueError, match="fc/x: "):
        write(tmp_path / "a.h5", [stored("fc/x", np.array([value]), dtype)])


def test_the_view_of_a_tensor_that_changes_its_type(tmp_path):
    values = [np.array([1.5], "f2"), np.array([7], ">i4"), np.array([True]), np.array([0.1])]
    path = write(tmp_path / "a.h5", *([stored("x", each)] for each in values))
    with pytest.importorskip("h5py").File(path) as f:
        assert f["x"][:, 0].tolist() == [1.5, 7, 1, 0.1]


@pytest.mark.parametrize("one_run", [False, True])
@pytest.mark.parametrize("word", [np.int64(WORD), np.uint64(2**64 - 1), np.int32(2**30 + 1)])
def test_diff_sees_the_last_bit(tmp_path, word, one_run):
    a = np.array([3, word], word.dtype)
    assert qparity.diff(*pair(tmp_path, a, a, one_run=one_run)).verdict == "agree"
    result = qparity.diff(*pair(tmp_path, a, a - (a > 3), one_run=one_run))
    assert result.verdict == "diverge"
    assert str(word) in str(result)


@pytest.mark.parametrize("kind", [np.float32, np.float64])
@pytest.mark.parametrize(("apart", "verdict"), [(1e-13, "agree"), (1e-11, "diverge")])
def test_float64_is_held_to_its_stored_bound(tmp_path, kind, apart, verdict):
    a = np.array([1.0, 1e300])
    for bound in np.array(1e-12, kind), np.array([1e-12, 0], kind):
        assert qparity.diff(*pair(tmp_path, a, a + apart, bound)).verdict == verdict


def test_float64_beyond_float32_is_a_number(tmp_path):
    a = np.array([1e300, 1e200])
    assert qparity.diff(*pair(tmp_path, a, a)).verdict == "agree"
    assert qparity.diff(*pair(tmp_path, a, 2 * a)).verdict == "diverge"
    assert qparity.diff(*pair(tmp_path, 1 / a, 2 / a, one_run=False)).verdict == "diverge"


def test_the_tools_show_the_type_and_every_digit(tmp_path, command):
    first, _ = pair(tmp_path, np.array([3, WORD]), np.array([3, WORD - 1]))
    (tensor,) = command("inspect", first, "fc/x", "--values")["tensors"]
    assert (tensor["dtype"], tensor["history"][0]["values"]) == ("int64", [3, WORD])
    assert re.search(f"\\[2\\] int64.* {WORD}", printed("inspect", first, "fc/x", "--values"), re.S)
    debugger = printed("debug", tmp_path, typed="print fc/x\n")
    assert "fc/x [2] int64: DIVERGES" in debugger
    assert re.search(f"{WORD} +{WORD - 1} +1 +0 +<- diverges", debugger)
    printed("report", tmp_path, "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert '" int64"' in page and f'"{WORD}","{WORD - 1}"' in page


def test_the_judge_takes_arrays_of_any_type():
    def differ(a, b, bound=None):
        entry = _native.Entry("fc/x", "fc", _native.Phase.FORWARD)
        return bool(_native.Verdict().judge(_native.Rules(), 0, True, entry, a, b, bound))

    assert differ(np.array(WORD), np.array(WORD - 1))
    assert not differ(np.array(WORD), np.array(WORD - 1), np.array(1.0))
    assert differ(np.array(-1), np.array(2**64 - 1, np.uint64))
    assert differ(np.array(1.0), np.array(1 + 2**-52))
    assert not differ(np.array([1], "f2"), np.array([True]))


def with_buffer(models, *values):
    for model, value in zip(models, values, strict=True):
        model.register_buffer("extra", value)
    return models


def test_a_check_sees_the_last_bit_of_a_packed_word(tmp_path):
    models = with_buffer(twins(), torch.tensor([WORD]), torch.tensor([WORD - 1]))
    for model in models:
        model.register_forward_hook(lambda self, _, y: y * (self.extra > 0))
    assert qparity.check(*models, batches(1), out=tmp_path).first.tensor == "(model)/extra"
    assert qparity.open(tmp_path / "reference.h5")["(model)/extra@before"].tolist() == [[WORD]]


def test_float64_constants_may_differ_by_the_rounding_of_float32(tmp_path):
    models = with_buffer(twins(), torch.tensor(0.1).double(), torch.tensor(0.1, dtype=torch.double))
    qparity.check(*models, batches(2), out=tmp_path).assert_agree()
    qparity.diff(tmp_path / "reference.h5", tmp_path / "candidate.h5").assert_agree()
    train(models[0], tmp_path / "a.h5")
    train(models[1], tmp_path / "b.h5", follow=tmp_path / "a.h5").assert_agree()


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float16"])
def test_a_recorder_keeps_the_types_and_can_be_followed(tmp_path, dtype):
    kind = getattr(torch, dtype)
    first, second = (each.to(kind) for each in twins())
    with_buffer([first, second], torch.tensor([WORD]), torch.tensor([WORD]))
    data = [(x.to(kind), target) for x, target in batches(3)]
    train(first, tmp_path / "a.h5", data=data)
    dump = qparity.open(tmp_path / "a.h5")
    for key in ("weight@before", "weight@after", "weight.grad", "output", "input.grad"):
        assert dump.dtype(f"fc1/{key}") == dtype
    assert dump["fc1/weight@after"][-1].tolist() == first.fc1.weight.tolist()
    follow = {"data": data, "follow": tmp_path / "a.h5"}
    train(reorder_sums(second), tmp_path / "b.h5", **follow).assert_agree()
    assert second.extra.item() == WORD


def test_a_follower_sees_the_last_bit(tmp_path):
    first, second = with_buffer(twins(), torch.tensor([WORD]), torch.tensor([WORD - 1]))
    train(first, tmp_path / "a.h5")
    assert train(second, tmp_path / "b.h5", follow=tmp_path / "a.h5").verdict == "diverge"


def test_gradients_that_are_accumulated_in_bfloat16(tmp_path):
    model = twins()[0].bfloat16()
    with qparity.Recorder(tmp_path / "a.h5", model) as recorder, recorder.step():
        for x, _ in batches(2):
            model(x.bfloat16()).sum().backward()
    assert recorder.error is None


def test_what_follows_a_half_type_keeps_its_tolerance(tmp_path):
    class Widen(torch.nn.Module):
        def forward(self, x):
            return x.float()

    for name, value in ("a.h5", 1), ("b.h5", 1 + 2**-7):
        with qparity.Recorder(tmp_path / name, model := Widen()) as recorder, recorder.step():
            model(torch.tensor([value]).bfloat16())
    assert qparity.open(tmp_path / "a.h5").dtype("(model)/output") == "float32"
    qparity.diff(tmp_path / "a.h5", tmp_path / "b.h5").assert_agree()


def in_format_1(path, tensors, run_id):
    """Only a checkpoint is still written in it."""
    writer = _native.Writer(path, "old", run_id, _native.Rules(), {"checkpoint_version": "1"})
    writer.append(0, True, [stored(key, np.array(each, "f4")) for key, each in tensors.items()])
    writer.close()
    return path


@pytest.mark.parametrize("run_id", ["1", "2"])
@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [(0.1, 0.1, "agree"), (7, 7, "agree"), (WORD, WORD, "inconclusive"), (WORD, 7, "diverge")],
)
def test_a_dump_of_format_1_against_a_new_one(tmp_path, old, new, verdict, run_id):
    result = qparity.diff(
        in_format_1(tmp_path / "old.h5", {"fc/x": old}, run_id),
        write(tmp_path / "new.h5", [stored("fc/x", np.array(new))], run_id="1"),
    )
    assert result.verdict == verdict
    assert ("dump format 1" in json.dumps(result.to_dict())) == (verdict == "inconclusive")


def test_a_dump_with_the_low_digits_of_integers_is_not_followed(tmp_path):
    keys = {"(model)/output": 1e12, "(model)/output.low_digits": 5}
    old = in_format_1(tmp_path / "old.h5", keys, "1")
    with pytest.raises(ValueError, match="record it again"):
        qparity.Recorder(tmp_path / "new.h5", twins()[0], follow=old)
