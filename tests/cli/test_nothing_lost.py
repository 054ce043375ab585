"""Runs that are killed, run out of disk or get in each other's way."""

import contextlib
import re
import resource
import subprocess
import time

import h5py
import numpy as np
import pytest

TINY = """
[model]
layers = [{ name = "fc", op = "linear", out_features = 10 }]
[[quantize]]
weight = "paddle.abs_max"
[data]
kind = "generated"
shape = [20]
examples = 64
[schedule]
steps = 5
batch_size = 4
eval_every = 6
"""
STAGES = '[[stage]]\nkind = "prepare"\n[[stage]]\nkind = "train"\n'
DUMPS = ("o/eager.h5", "o/static.h5")


@pytest.fixture(autouse=True)
def tiny(qparity):
    (qparity.folder / "s.toml").write_text(TINY)
    (qparity.folder / "staged.toml").write_text(TINY + STAGES)


@pytest.fixture
def journal(root):
    """The manual's reader."""
    manual = (root / "docs/formats.md").read_text()
    names = {"h5py": h5py, "np": np}
    exec(re.findall(r"```python\n(def journal.*?)```", manual, re.DOTALL)[0], names)
    return names["journal"]


def losses(qparity, dump):
    (tensor,) = qparity.json("inspect", dump, "loss/output", code=0)["tensors"]
    return [np.float32(each["value"]) for each in tensor["history"]]


@contextlib.contextmanager
def endless_run(qparity, scenario, dump):
    """Is under way once `dump` has some steps, and is killed at the end."""
    words = [qparity.binary, "run", scenario, "--steps", "100000000", "--out", "o"]
    with subprocess.Popen(words, cwd=qparity.folder, stdout=subprocess.DEVNULL) as run:
        try:
            deadline = time.monotonic() + 120
            while len(qparity.json("inspect", dump).get("steps", [])) < 3:
                assert time.monotonic() < deadline and run.poll() is None
            yield run
        finally:
            run.kill()


def test_a_killed_run_opens_in_h5py_too(qparity, journal):
    with endless_run(qparity, "s.toml", DUMPS[1]):
        pass
    for dump in DUMPS:
        read = [x for _, key, x in journal(qparity.folder / dump) if key == "loss/output"]
        assert read == losses(qparity, dump)
        h5py.File(qparity.folder / dump).close()
    qparity("diff", *DUMPS, code=3)


def test_a_full_disk_is_exit_2_and_keeps_the_steps(qparity):
    done = subprocess.run(
        [qparity.binary, "run", "s.toml", "--steps", "100000", "--out", "o"],
        cwd=qparity.folder,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 2
    said = re.search(r"(o/\w+\.h5).*too large.*keeps (\d+) steps", " ".join(done.stderr.split()))
    kept = losses(qparity, said[1])
    assert len(kept) == int(said[2]) > 10
    qparity("diff", *DUMPS, code=3)
    qparity("run", "s.toml", "--steps", len(kept), "--out", "whole", code=0)
    assert kept == losses(qparity, said[1].replace("o/", "whole/"))


@pytest.mark.parametrize(
    ("first", "dump"), [("s.toml", "o/static.h5"), ("staged.toml", "o/2-train/static.h5")]
)
def test_a_second_run_leaves_a_busy_folder_alone(qparity, first, dump):
    with endless_run(qparity, first, dump) as run:
        files = {path: path.stat().st_ino for path in (qparity.folder / "o").rglob("*")}
        for second in ("s.toml", "staged.toml"):
            assert "another run" in qparity.json("run", second, "--out", "o", code=2)["error"]
        assert files == {path: path.stat().st_ino for path in (qparity.folder / "o").rglob("*")}
        assert run.poll() is None


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("o/eager.h5", ["s.toml"]),
        ("o/static.h5", ["s.toml"]),
        ("o/static.h5", ["staged.toml"]),
        ("o/2-train/eager.h5", ["staged.toml"]),
        ("o/mine.h5", ["s.toml", "--checkpoint", "o/mine.h5"]),
    ],
)
def test_somebody_elses_hdf5_is_kept(qparity, name, words):
    path = qparity.folder / name
    path.parent.mkdir(parents=True)
    with h5py.File(path, "w") as file:
        file["w"] = 1.0
    before = path.read_bytes()
    assert name in qparity.json("run", *words, "--out", "o", code=2)["error"]
    assert path.read_bytes() == before


def test_another_tools_junit_report_is_kept(qparity):
    report = '<?xml version="1.0"?><testsuites><testsuite name="pytest"/></testsuites>'
    (qparity.folder / "theirs.xml").write_text(report)
    qparity("run", "s.toml", "--junit", "theirs.xml", code=2)
    assert (qparity.folder / "theirs.xml").read_text() == report
    for _ in range(2):
        qparity("run", "s.toml", "--junit", "ours.xml", code=0)


def test_dumps_do_not_pass_for_a_stage_that_failed_another_check(qparity):
    (qparity.folder / "staged.toml").write_text(TINY + STAGES + '[[stage]]\nkind = "convert"\n')
    run = qparity.json("run", "staged.toml", "--out", "o", code=3)
    assert [each["verdict"] for each in run["stages"][-1]["checks"]][::2] == [
        "agree",
        "inconclusive",
    ]
    for folder in ("o", "o/3-convert"):
        diff = qparity.json("diff", f"{folder}/eager.h5", f"{folder}/static.h5", code=3)
        assert "int8 and fake-quantized: no layer ran in integers" in diff["reason"]
        qparity("audit", f"{folder}/static.h5", code=3)
    qparity("diff", "o/2-train/eager.h5", "o/2-train/static.h5", code=0)


def test_an_export_stage_spares_the_model_that_its_scenario_reads(qparity):
    (qparity.folder / "o").mkdir()
    qparity("export", "s.toml", "-o", "o/model.onnx", code=0)
    before = (qparity.folder / "o/model.onnx").read_bytes()
    data = TINY[TINY.index("[data]") :]
    stages = STAGES + '[[stage]]\nkind = "export"\n'
    (qparity.folder / "again.toml").write_text(f'[model]\nonnx = "o/model.onnx"\n{data}{stages}')
    assert "again.toml reads" in qparity.json("run", "again.toml", "--out", "o", code=2)["error"]
    assert (qparity.folder / "o/model.onnx").read_bytes() == before
    check = qparity.json("run", "again.toml", code=0)["stages"][-1]["checks"][-1]
    assert (check["sides"], check["verdict"]) == (["model", "file"], "agree")
    assert check["compared"] > 0


def test_h5py_reads_the_views_of_a_long_run(qparity, journal):
    qparity("run", "s.toml", "--steps", 1100, "--out", "o", code=0)
    path = qparity.folder / DUMPS[1]
    wanted = np.full((1100, 10, 20), np.nan, "f4")
    for step, key, values in journal(path):
        if key == "fc/weight.grad":
            wanted[step] = values
    with h5py.File(path) as file:
        np.testing.assert_array_equal(file["fc/weight.grad"][:], wanted)
        np.testing.assert_array_equal(file["fc/weight.grad"][1020:1030, 1], wanted[1020:1030, 1])


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_journal_that_h5py_copied_still_opens(qparity, compression):
    qparity("run", "s.toml", "--out", "o", code=0)
    with (
        h5py.File(qparity.folder / DUMPS[1]) as dump,
        h5py.File(qparity.folder / "copy.h5", "w") as copy,
    ):
        copy.create_group("@journal").attrs.update(dump["@journal"].attrs)
        for stream in dump["@journal"].values():
            for part in stream.values():
                copy.create_dataset(part.name, data=part[:], compression=compression)
    assert qparity.json("diff", DUMPS[0], "copy.h5", code=0)["steps"] == 5
