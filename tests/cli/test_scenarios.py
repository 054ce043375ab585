import gzip
import re

import h5py
import numpy as np
import pytest

ARRAYS = """
[model]
layers = [{ op = "flatten" }, { name = "fc", op = "linear", out_features = 3 }]
[weights]
"fc/weight" = "wéight file.npy"
"fc/bias" = 0
[data]
input = "x.npy"
target = "y.npy"
divide = 4
[schedule]
steps = 1
"""


def test_the_starter_runs_and_agrees(qparity):
    assert "qparity run 'my first.toml'" in qparity("init", "my first.toml", code=0).stdout
    assert qparity.json("run", "my first.toml", code=0)["verdict"] == "agree"


def test_the_starters_commented_tables_work(qparity):
    qparity("init", code=0)
    path = qparity.folder / "scenario.toml"
    path.write_text(re.sub(r"(?m)^# (?=\[|layers =|weight =|kernels =)", "", path.read_text()))
    qparity("run", path, "--steps", 3, code=0)


def test_init_never_overwrites(qparity):
    (qparity.folder / "mine.toml").write_text("mine")
    (qparity.folder / "link.toml").symlink_to("elsewhere")
    for name in ("mine.toml", "link.toml"):
        assert "exists already" in qparity("init", name, code=2).stderr
    assert (qparity.folder / "mine.toml").read_text() == "mine"
    assert not (qparity.folder / "elsewhere").exists()
    assert "cannot write absent/a.toml" in qparity("init", "absent/a.toml", code=2).stderr


def test_the_manuals_scenarios_run(qparity, root):
    manual = (root / "docs" / "scenarios.md").read_text()
    examples = re.findall(r"```toml file=\S+\n(\[model\].*?)```", manual, re.DOTALL)
    assert examples
    for number, text in enumerate(examples):
        (qparity.folder / f"{number}.toml").write_text(text)
        qparity("run", f"{number}.toml", "--steps", 3, code=0)


@pytest.mark.parametrize(
    ("dtype", "order", "packed"),
    [("<f4", "C", False), (">f8", "F", False), ("<f2", "F", True), (">i2", "C", True)],
)
def test_arrays_as_numpy_saves_them_give_numpys_loss(qparity, dtype, order, packed):
    random = np.random.default_rng(0)
    x, y = random.integers(-9, 9, (5, 2, 4)), random.integers(0, 3, 5)
    weight = random.integers(-2, 3, (3, 8))
    folder = qparity.folder / "a folder"
    folder.mkdir()
    arrays = {"x": x.astype(dtype), "y": y.astype(dtype)}
    arrays["wéight file"] = weight.astype(dtype.replace("i", "f"))
    for name, array in arrays.items():
        with (gzip.open if packed else open)(folder / f"{name}.npy", "wb") as file:
            np.save(file, np.asarray(array, order=order))
    (folder / "s.toml").write_text(ARRAYS, encoding="utf-8")
    qparity("run", "a folder/s.toml", "--out", "out", code=0)

    scores = x.reshape(5, 8) / 4 @ weight.T
    loss = np.mean(np.log(np.exp(scores).sum(axis=1)) - scores[range(5), y])
    with h5py.File(qparity.folder / "out" / "eager.h5") as dump:
        assert dump["loss/output"][0] == pytest.approx(loss, rel=1e-6)


def test_the_sample_of_format_1_keeps_its_meaning(qparity, root):
    qparity("run", root / "fixtures/samples/scenario_v1.toml", "--out", "out", code=0)

    x = (np.array([[1, 3], [5, -1], [9, 7]]) - 1) / 4
    weight = np.round(np.array([[0.875, -0.3], [0.1, 0.52]]) / 0.125) * 0.125
    hidden = x
    for _ in range(2):
        hidden = np.maximum(hidden @ weight.T + 0.25, 0)
    output = (hidden + x) * 0.5 @ np.array([[1, 2], [3, -4]]).T
    loss = np.mean((output - [[0, 1], [1, 0], [1, 1]]) ** 2)
    with h5py.File(qparity.folder / "out" / "eager.h5") as dump:
        assert dump["loss/output"][0] == pytest.approx(loss, rel=1e-6)


def test_a_newer_format_is_refused_by_name(qparity):
    (qparity.folder / "s.toml").write_text("format = 2\n[novelty]\n")
    error = qparity("run", "s.toml", code=2).stderr
    assert "s.toml:1: this is scenario format 2, and this qparity reads up to 1" in error
