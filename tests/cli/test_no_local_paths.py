"""Dumps and reports travel, so they do not tell where they were made. Replays still work."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

STAGES = '[[stage]]\nkind = "prepare"\n[[stage]]\nkind = "train"\n'


def save_data(folder):
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "x.npy", np.random.default_rng(0).normal(size=(16, 4)))
    np.savez(folder / "labels.npz", y=np.arange(16) % 3, other=np.zeros(2))
    return f'input = "{folder}/x.npy"\ntarget = "{folder}/labels.npz:y"'


def assert_tells_nothing(paths, *places):
    assert paths
    for path in paths:
        for place in places:
            assert str(place.relative_to("/")).encode() not in path.read_bytes(), path


@pytest.mark.parametrize("stages", ["", STAGES])
@pytest.mark.parametrize("cwd", ["my project", "elsewhere"])
def test_a_project_can_move(qparity, linear, tmp_path, stages, cwd):
    project, cwd = tmp_path / "my project", tmp_path / cwd
    linear("my project/base/base.toml", stages, data=save_data(project / "data"))
    (project / "s.toml").write_text(f'extends = "{project}/base/base.toml"')
    cwd.mkdir(exist_ok=True)
    out = project / "runs/o"
    words = (
        "--fault",
        "weight-error-1e-4,side=static,step=2",
        "--out",
        out,
        "--junit",
        out / "run.xml",
    )
    qparity("run", project / "s.toml", *words, cwd=cwd, code=1)
    qparity("report", out, cwd=cwd, code=0)
    for other, code in (("static.h5", 1), ("missing.h5", 2)):
        qparity(
            "diff",
            out / "eager.h5",
            out / other,
            "--junit",
            out / f"{code}.xml",
            cwd=cwd,
            code=code,
        )
    assert_tells_nothing([path for path in out.rglob("*") if path.is_file()], tmp_path)

    moved = project.rename(tmp_path / "moved")
    assert qparity.json("audit", moved / "runs/o/eager.h5", cwd="/", code=0)["steps"] == 3
    shutil.rmtree(moved / "data")
    qparity("report", moved / "runs/o", cwd="/", code=0)
    assert_tells_nothing([moved / "runs/o/report.html"], tmp_path)


@pytest.mark.parametrize("stages", ["", STAGES])
def test_data_far_from_the_run_is_found_by_a_list_that_stays_behind(
    qparity, linear, tmp_path, stages
):
    with tempfile.TemporaryDirectory() as name:
        far = Path(name)
        qparity("run", linear(more=stages, data=save_data(far)), "--out", "o", code=0)
        assert_tells_nothing(list((tmp_path / "o").rglob("*.h5")), far, tmp_path)
        qparity("audit", "o/static.h5", code=0)
        (tmp_path / "o/.qparity-paths").unlink()
        assert "x.npy" in qparity.json("audit", "o/static.h5", code=3)["reason"]
        qparity("audit", tmp_path / "o/static.h5", cwd=far, code=0)


def test_the_system_s_data_is_found_from_the_dumps_alone(qparity, scenarios, root, tmp_path):
    qparity("run", scenarios / "lenet.toml", "--steps", 2, "--out", "o", code=0)
    dump = shutil.copy(tmp_path / "o/static.h5", tmp_path)
    assert_tells_nothing([Path(dump)], root, tmp_path)
    assert b'"/usr' not in Path(dump).read_bytes()
    qparity("audit", dump, code=0)
