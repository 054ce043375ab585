"""Other programs read a dump by name. tests/dump/example_run.cc says what the sample holds."""

import re
import shutil
import subprocess

import h5py
import numpy as np
import pytest

STEPS = [0, 1, 2, 3, 4, 6, 7, 8]
# In the sample of version 2, each type has 1 and this.
LARGEST = {
    **{f"float{bits}": float(np.finfo(f"float{bits}").max) for bits in (16, 32, 64)},
    **{f"int{bits}": 2 ** (bits - 1) - 1 for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": 2**bits - 1 for bits in (8, 16, 32, 64)},
    "bool": True,
    "bfloat16": 255 * 2.0**120,
    "float8_e4m3fn": 448,
    "float8_e4m3fnuz": 240,
    "float8_e5m2": 57344,
    "float8_e5m2fnuz": 57344,
    "float8_e8m0fnu": 2.0**127,
}


@pytest.fixture
def dump(root, tmp_path):
    return shutil.copy(root / "fixtures/samples/dump_v1.h5", tmp_path / "renamed.h5")


def test_h5py_reads_a_history(dump):
    with h5py.File(dump) as f:
        assert f["@steps"][:].tolist() == STEPS
        assert f["@modes"].asstr()[:].tolist() == ["train", "train", "train", "eval"] * 2
        assert f["fc1.input_quant/scale"][:].tolist() == [1000 * step + 0.5 for step in STEPS]
        assert f["fc1.input_quant/scale"].is_virtual
        gradient = f["fc1/weight.grad"]
        np.testing.assert_array_equal(gradient[5], 6000.75 + np.arange(300))
        assert np.isnan(gradient[3]).all()
        np.testing.assert_array_equal(f["data/x"][2, :, 0], [2000.25, 2003.25, np.nan, np.nan])


def test_h5dump_reads_a_history(dump, tmp_path):
    out = tmp_path / "scale.bin"
    subprocess.run(
        ["h5dump", "-d", "/fc1.input_quant/scale", "-b", "LE", "-o", out, dump],
        check=True,
        capture_output=True,
    )
    assert np.fromfile(out, "<f4").tolist() == [1000 * step + 0.5 for step in STEPS]


@pytest.fixture
def journal(root):
    """The manual's reader."""
    manual = (root / "docs/formats.md").read_text()
    (code,) = re.findall(r"```python\n(def journal.*?)```", manual, re.DOTALL)
    names = {"h5py": h5py, "np": np}
    exec(code, names)
    return lambda dump: {(step, key): values for step, key, values in names["journal"](dump)}


def test_the_sample_of_version_2_has_every_type(qparity, root, journal):
    sample = root / "fixtures/samples/dump_v2.h5"
    listed = qparity.json("inspect", sample, "*", "--values", code=0)["tensors"]
    assert {tensor["dtype"] for tensor in listed} == LARGEST.keys()
    found = journal(sample)
    with h5py.File(sample) as f:
        assert f["@journal"].attrs["qparity_format"] == 2
        for tensor in listed:
            key, top = tensor["name"], LARGEST[tensor["dtype"]]
            assert key == f"types/{tensor['dtype']}"
            steps = [[1, top], [top, 1]]
            assert [sample["values"] for sample in tensor["history"]] == steps
            assert f[key][:].tolist() == steps
            assert [found[step, key].tolist() for step in (0, 1)] == steps
    subprocess.run(["h5dump", "-g", "/types", sample], check=True, capture_output=True)


def test_a_packed_dump_keeps_its_types(qparity, root, tmp_path):
    sample = root / "fixtures/samples/dump_v2.h5"
    subprocess.run(["h5repack", "-f", "GZIP=1", sample, tmp_path / "packed.h5"], check=True)
    assert qparity.json("diff", sample, "packed.h5", code=0)["compared"] == 2 * len(LARGEST)


def test_the_manuals_reader_agrees_with_the_views(journal, dump):
    found = journal(dump)
    with h5py.File(dump) as f:
        for row, step in enumerate(STEPS):
            assert found[step, "fc1.input_quant/scale"] == f["fc1.input_quant/scale"][row]
        np.testing.assert_array_equal(found[6, "fc1/weight@before"], f["fc1/weight@before"][5])


def test_the_manuals_commands_pack_and_unpack_a_dump(qparity, root, tmp_path):
    qparity("init", "small.toml", code=0)
    qparity("run", "small.toml", "--steps", 3, "--out", "runs/lenet", code=0)
    manual = (root / "docs/formats.md").read_text()
    pack, unpack = map(str.split, re.findall(r"`(h5repack [^`]*) IN OUT`", manual))
    commands = [*pack, "runs/lenet/eager.h5", "packed.h5"], [*unpack, "packed.h5", "unpacked.h5"]
    for words in commands:
        subprocess.run(words, cwd=tmp_path, check=True)
        qparity("diff", words[-1], "runs/lenet/static.h5", code=0)
    subprocess.run([*words[:-2], "runs/lenet/eager.h5", "again.h5"], cwd=tmp_path, check=True)
    with h5py.File(tmp_path / words[-1]) as f:
        assert f["@journal/values/0"].compression is None
