"""Files that h5py wrote, read through `qparity inspect`."""

import shlex
import subprocess
import sys

import h5py
import numpy as np
import pytest


@pytest.fixture
def file(tmp_path):
    with h5py.File(tmp_path / "plain.h5", "w") as f:
        yield f


@pytest.fixture
def read(qparity, file):
    """Closes the file and gives {key: {step: values}}."""

    def read():
        file.close()
        found = qparity.json("inspect", "plain.h5", "*", "--values", code=0)
        assert found["plain"]
        return {
            tensor["name"]: {at["step"]: at["values"] for at in tensor["history"]}
            for tensor in found["tensors"]
        }

    return read


@pytest.fixture
def refusal(qparity, file):
    def refusal():
        file.close()
        error = qparity("inspect", "plain.h5", "*", code=2).stderr
        assert "plain.h5" in error and "HDF5-DIAG" not in error
        return " ".join(error.split())

    return refusal


@pytest.mark.parametrize(
    "name",
    [
        *("step_{}", "{}", "iter{:04}", "Step {}", "global_step={}", "it_{}", "step.{}"),
        *("checkpoint-{}", "steps/{}", "epochs/{}", "epoch_0/step_{}", "epoch_{0}/step_{0}"),
    ],
)
def test_step_groups_are_in_numeric_order(file, read, name):
    for step in (10, 2):
        file[name.format(step) + "/a/b/w"] = [step, 0.5]
    assert list(read()["a/b/w"].items()) == [(2, [2, 0.5]), (10, [10, 0.5])]


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("step_{}", "step"),
        ("fc/weight/{}", "fc/weight"),
        ("loss/step_{}", "loss"),
        ("train/step_{}/w", "train/w"),
        ("run/steps/{}/w", "run/steps/w"),
    ],
)
def test_a_step_may_lie_anywhere_in_a_path(file, read, name, key):
    for step in (10, 2):
        file[name.format(step)] = float(step)
    assert read() == {key: {2: [2], 10: [10]}}


@pytest.mark.parametrize("name", ["step_{}", "{}", "step{}", "step={}", "step-{}", "steps/{}"])
def test_a_step_may_come_before_the_first(file, read, name):
    for step in (1, 0, -1):
        file[name.format(step) + "/w"] = float(step)
    assert list(read()["w"].items()) == [(-1, [-1]), (0, [0]), (1, [1])]


@pytest.mark.parametrize("steps", [(0, 1, 2), (0, 10, 20), (100,)])
def test_bare_numbers_whose_groups_are_alike_are_steps(file, read, steps):
    file.update({f"{step}/weight": step for step in steps})
    assert read() == {"weight": {step: [step] for step in steps}}


def test_steps_that_start_again_in_each_epoch_stay_in_the_names(file, read):
    file.update({f"epoch_{e}/step_{s}/w": 10.0 * e + s for e in (0, 1) for s in (0, 1)})
    assert read() == {"step_0/w": {0: [0], 1: [10]}, "step_1/w": {0: [1], 1: [11]}}


@pytest.mark.parametrize(
    "state",
    [
        {"0/weight": [1], "0/bias": [2], "2/weight": [3]},
        {"0/weight": [1], "2/weight": [2, 3]},
        {"0/weight": [1], "2/weight": [2]},
        {"0/weight": [1], "head/weight": [2]},
        {"encoder/0/weight": [1], "encoder/1/weight": [2]},
        {"hidden_states/0": [1], "hidden_states/1": [2]},
        {"dense/0": [1, 2], "dense/1": [3], "norm/0": [4], "norm/1": [5]},
    ],
)
def test_numbered_layers_and_lists_are_not_steps(file, read, state):
    file.update(state)
    assert read() == {key: {0: values} for key, values in state.items()}


def test_layers_with_numbers_are_not_steps(file, read):
    file["conv1/w"], file["conv2/w"], file["7"] = 1.0, 2.0, 3.0
    assert read() == {"conv1/w": {0: [1]}, "conv2/w": {0: [2]}, "7": {0: [3]}}


@pytest.mark.parametrize(
    "dtype", ["<f2", ">f2", "<f4", ">f4", "<f8", ">f8", "g", "i1", ">i2", "<i8", ">u8", "?"]
)
def test_every_number_type(file, read, dtype):
    values = np.array([[0, 1.1, 6e-8], [100.7, 3, 2]]).astype(dtype)
    file.create_dataset("w", data=values, compression="gzip", shuffle=True, chunks=(1, 2))
    assert read() == {"w": {0: values.astype("f8").ravel().tolist()}}


def test_extremes_are_kept(file, read):
    file["wide"] = [1e300, np.nan, -np.inf]
    file["count"] = [2**53 - 1, 2**60]
    file["none"] = h5py.Empty("f4")
    file["empty"] = np.zeros((0, 3))
    assert read() == {
        "wide": {0: [1e300, "nan", "-inf"]},
        "count": {0: [2**53 - 1, 2**60]},
        "none": {0: []},
        "empty": {0: []},
    }


def test_nothing_is_left_out_in_silence(qparity, file, read):
    file["step_3/w"], file["step_4/w"], file["w"], file["config/lr"] = 1.0, 2.0, 3.0, 4.0
    file["step_4/alias"] = h5py.SoftLink("/w")
    file["step_4/text"] = "é"
    file["step_4/fixed"] = np.array([b"ab", b"c"])
    file["step_4"].attrs.update(loss=0.5, author="me")
    file["step_4/w"].attrs["range"] = [-8, 7]
    file.attrs["seed"] = 6
    file["step_4/z"] = np.array([1 + 2j, 3 - 4j], "c8")
    assert read() == {
        "w": {3: [1], 4: [2]},
        "/w": {4: [3]},
        "/config/lr": {4: [4]},
        ":loss": {4: [0.5]},
        "w:range": {4: [-8, 7]},
        "/:seed": {4: [6]},
        "z": {4: [1, 2, 3, -4]},
        "alias": {4: [3]},
        "text": {4: list("é\0".encode())},
        "fixed": {4: list(b"ab\0c\0")},
    }
    beside, texts, parts, attributes = qparity.json("inspect", "plain.h5")["notes"]
    assert "after the last" in beside and "bytes" in texts and "last axis" in parts
    assert "/step_4:author" in attributes


@pytest.mark.parametrize("dtype", ["u2", "i2", ">u2", "V2"])
def test_bits_are_read_as_bfloat16_on_request(qparity, file, dtype):
    bits = np.array([0x3F80, 0xC020, 0x3E00], "u2")
    file["w"] = bits.view(dtype) if dtype == "V2" else bits.astype(dtype)
    file.close()
    found = qparity.json("inspect", "plain.h5", "w", "--values", "--bfloat16", "w", code=0)
    assert found["tensors"][0]["history"][0]["values"] == [1, -2.5, 0.125]


def test_a_rounded_integer_is_noted(qparity, file):
    file["seed"] = 2**53 + 1
    file.close()
    (note,) = qparity.json("inspect", "plain.h5", "seed", code=0)["notes"]
    assert "seed" in note and "rounded" in note


def write_half(file):
    file.create_dataset("w", (4,), "f4", chunks=(2,), compression="gzip")[:2] = 1


def claim_much(file):
    """One small chunk, in a dataset that says that it has 8 GiB."""
    dataset = file.create_dataset("w", (2**30,), "f8", chunks=(2**28,), compression="gzip")
    dataset.id.write_direct_chunk((0,), b"x")


def link_cycle(file):
    inner = file.create_group("a/b")
    inner["up"] = file["a"]


def link_explosion(file):
    group = file.create_group("a")
    for _ in range(40):
        group["twin"] = group.create_group("g")
        group = group["g"]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda f: f.update(w=np.zeros(1, "f4,f4")), "w: it holds records"),
        (lambda f: f.update(w=np.void(b"x")), "w: its type"),
        (lambda f: f.update(w=np.void(b"xy")), "--bfloat16"),
        (lambda f: f.update(w=np.zeros((1,) * 9)), "w: it has 9 axes"),
        (lambda f: f.update(w=h5py.SoftLink("/gone")), "w: cannot open"),
        (lambda f: f.update({"step_1/w": 1, "01/w": 1}), "both step 1"),
        (lambda f: f.create_dataset("w", (4,), "f4"), "never written"),
        (lambda f: f.create_dataset("w", (2**40, 2**10), "f4", chunks=(1, 1)), "limit"),
        (write_half, "never written"),
        (claim_much, "limit of 4 GiB"),
        (link_cycle, "cycle"),
        (link_explosion, "limit of 100000"),
    ],
)
def test_what_cannot_be_read_is_named(file, refusal, write, message):
    write(file)
    assert message in refusal()


@pytest.mark.parametrize("way", ["link", "soft link", "storage", "virtual"])
def test_other_files_are_never_read(tmp_path, file, refusal, way):
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["w"] = [1.0]
    if way == "storage":
        file.create_dataset("w", (1,), "f8", external=[("other.h5", 0, 8)])
    elif way == "virtual":
        layout = h5py.VirtualLayout((1,), "f8")
        layout[:] = h5py.VirtualSource("other.h5", "w", (1,))
        file.create_virtual_dataset("w", layout)
    else:
        file["z/out"] = h5py.ExternalLink("other.h5", "/")
        if way == "soft link":
            file["a"] = h5py.SoftLink("/z/out/w")
    assert "store the data itself" in refusal()


def test_the_latest_format_is_read_or_named(qparity, tmp_path):
    with h5py.File(tmp_path / "new.h5", "w", libver="latest") as f:
        f.create_dataset("w", data=[1.5], compression="gzip")
    found = qparity.json("inspect", "new.h5", "w")
    if "error" in found:
        assert "newer HDF5 format" in found["error"] and "python -c" in found["error"]
    else:
        assert found["tensors"][0]["history"][0]["value"] == 1.5


def test_a_missing_filter_names_a_command_that_converts_the_file(qparity, tmp_path, file, read):
    file.create_dataset("step_3/w", data=np.ones(99, "f2"), compression="lzf").attrs["scale"] = 0.5
    file["step_3/tied"], file["step_3/text"] = file["step_3/w"], "a"
    file.close()
    no_plugins = {"HDF5_PLUGIN_PRELOAD": "::"}
    error = qparity.json("inspect", "plain.h5", "w", env=no_plugins, code=2)["error"]
    assert '"lzf"' in error
    (tmp_path / "plain.h5").rename(tmp_path / "OLD.h5")
    words = shlex.split(error[error.index("python -c") :])
    subprocess.run([sys.executable, *words[1:]], cwd=tmp_path, check=True)
    qparity("inspect", "NEW.h5", "*", env=no_plugins, code=0)
    (tmp_path / "NEW.h5").rename(tmp_path / "plain.h5")
    assert read() == {
        **{key: {3: [1] * 99} for key in ("w", "tied")},
        **{key: {3: [0.5]} for key in ("w:scale", "tied:scale")},
        "text": {3: list(b"a\0")},
    }


def test_a_newer_layout_names_that_command_too(tmp_path, file, refusal):
    file["w"] = np.ones(77)
    where = file["w"].id.get_offset().to_bytes(8, "little") + (77 * 8).to_bytes(8, "little")
    file.close()
    path = tmp_path / "plain.h5"
    # The layout message: its version, its class (contiguous), then the address and the size.
    path.write_bytes(path.read_bytes().replace(b"\x03\x01" + where, b"\x63\x01" + where))
    error = refusal()
    assert "newer HDF5 format" in error and "python -c" in error


def test_a_cut_file_is_refused(qparity, tmp_path, file):
    file["w"] = np.ones(5000)
    file.close()
    path = tmp_path / "plain.h5"
    path.write_bytes(path.read_bytes()[:-100])
    assert "cut short" in qparity.json("inspect", "plain.h5", code=2)["error"]


def test_a_shape_beyond_the_stored_values_is_damage(qparity, tmp_path, file):
    file["w"], file["z"] = np.ones(77), np.ones(500)
    file.close()
    path = tmp_path / "plain.h5"
    sizes = [size.to_bytes(8, "little") * 2 for size in (77, 99)]
    path.write_bytes(path.read_bytes().replace(*sizes))
    assert "w: it is damaged" in qparity.json("inspect", "plain.h5", "w", code=2)["error"]


def test_many_tiny_chunks_are_within_the_limits(file, read):
    file.create_dataset("w", data=np.arange(20_000), chunks=(1,))
    assert read() == {"w": {0: list(range(20_000))}}
