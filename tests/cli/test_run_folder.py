"""What a run does to the files that earlier runs have left."""

import shutil

import h5py
import pytest

STAGES = '[[stage]]\nkind = "prepare"\n[[stage]]\nkind = "train"\n'


def files(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }


def steps(qparity, dump):
    (tensor,) = qparity.json("inspect", dump, "loss/output", code=0)["tensors"]
    return [each["step"] for each in tensor["history"]]


def next_step(qparity, checkpoint):
    with h5py.File(qparity.folder / checkpoint) as file:
        commits = [row for part in file["@journal/commits"].values() for row in part[:]]
    return next(row["step"] for row in commits if row["kind"] == 1)


@pytest.mark.parametrize(
    ("stages", "mine"), [("", "static.h5"), (STAGES, "static.h5"), (STAGES, "2-train/static.h5")]
)
def test_a_refused_run_has_replaced_nothing(qparity, linear, stages, mine):
    qparity("run", linear(more=stages), "--out", "o", code=0)
    (qparity.folder / "o" / mine).write_text("mine")
    before = files(qparity.folder / "o")
    assert mine in qparity.json("run", "s.toml", "--out", "o", code=2)["error"]
    assert files(qparity.folder / "o") == before


def test_another_scenario_of_the_same_name_does_not_replace_a_run(qparity, linear):
    qparity("run", linear(), "--fault", "is-test-ignored", code=1)
    before = files(qparity.folder / "runs")
    other = linear("other/s.toml", outputs=9)
    assert "another scenario" in qparity.json("run", other, code=2)["error"]
    assert files(qparity.folder / "runs") == before
    qparity("run", qparity.folder / linear(outputs=5), code=0)
    qparity("run", other, "--out", "runs/s", code=0)


def test_a_new_run_removes_our_stale_files_and_no_others(qparity, linear):
    qparity("run", linear(more=STAGES), "--out", "o", code=0)
    qparity("run", linear("t.toml"), "--out", "o/3-mine", code=0)
    for folder in ("o", "o/2-train"):
        qparity("report", folder, code=0)
    (qparity.folder / "o/1-prepare/report.html").write_text("mine")
    qparity("run", linear(), "--out", "o", code=0)
    assert set(files(qparity.folder / "o")) == {
        *("eager.h5", "static.h5", "3-mine/eager.h5", "3-mine/static.h5", "1-prepare/report.html")
    }
    assert not (qparity.folder / "o/2-train").exists()


def test_a_folder_with_two_runs_is_refused(qparity, linear):
    qparity("run", linear(), "--out", "o", code=0)
    qparity("run", "s.toml", "--fault", "is-test-ignored", "--out", "red", code=1)
    shutil.copy(qparity.folder / "red/eager.h5", qparity.folder / "o/reference.h5")
    qparity("report", "o", code=0)
    shutil.copy(qparity.folder / "red/static.h5", qparity.folder / "o/candidate.h5")
    for command in ("report", "debug", "reduce"):
        assert "holds two runs" in qparity(command, "o", code=2).stderr


@pytest.mark.parametrize(("stages", "folder"), [("", "o"), (STAGES, "o/2-train")])
def test_a_resumed_run_keeps_the_dumps_of_the_earlier_steps(qparity, linear, stages, folder):
    run = ("run", linear(more=stages), "--out", "o", "--checkpoint", "c.h5")
    qparity(*run, "--steps", 8, code=0)
    for count in (10, 13):
        qparity(*run, "--steps", count, "--resume", "c.h5", code=0)
    assert steps(qparity, f"{folder}/steps-0-7/eager.h5") == list(range(8))
    assert steps(qparity, f"{folder}/steps-8-9/static.h5") == [8, 9]
    assert steps(qparity, f"{folder}/static.h5") == [10, 11, 12]
    assert qparity.json("audit", f"{folder}/steps-0-7/static.h5", code=0)["steps"] == 8
    assert (qparity.folder / "o/1-prepare/eager.h5").exists() == bool(stages)

    before = files(qparity.folder / "o")
    qparity(*run, "--steps", 13, "--resume", "c.h5", code=2)
    assert files(qparity.folder / "o") == before


@pytest.mark.parametrize("stages", ["", STAGES])
def test_a_checkpoint_is_replaced_only_by_the_same_run_further_on(qparity, linear, stages):
    save = ("--out", "o", "--checkpoint", "c.h5")
    qparity("run", linear(more=stages), *save, "--steps", 9, code=0)
    before = (qparity.folder / "c.h5").read_bytes()
    for words, why in [
        (["s.toml", "--steps", 8], "further on"),
        (["s.toml", "--steps", 12, "--seed", 3], "seed"),
        ([linear("wide.toml", stages, outputs=9), "--steps", 12], "differs at layer fc"),
        ([linear("other.toml", "" if stages else STAGES), "--steps", 12], "stage"),
    ]:
        assert why in qparity.json("run", *words, *save, code=2)["error"]
    assert (qparity.folder / "c.h5").read_bytes() == before
    qparity("run", "s.toml", *save, "--steps", 12, code=0)
    assert next_step(qparity, "c.h5") == 12


def test_a_dump_never_replaces_a_checkpoint(qparity, linear):
    qparity("run", linear(), "--checkpoint", "o/static.h5", code=0)
    before = files(qparity.folder / "o")
    assert "checkpoint" in qparity.json("run", "s.toml", "--out", "o", code=2)["error"]
    assert files(qparity.folder / "o") == before


@pytest.mark.parametrize("stages", ["", '[[stage]]\nkind = "train"\n[[stage]]\nkind = "prepare"\n'])
@pytest.mark.parametrize("flags", [("--steps", 3), ("--steps", 6, "--keep-going")])
def test_steps_that_diverged_leave_no_checkpoint(qparity, linear, stages, flags):
    fault = ("--fault", "weight-error-1e-4,step=2")
    qparity("run", linear(more=stages), *fault, *flags, "--checkpoint", "c.h5", code=1)
    assert not (qparity.folder / "c.h5").exists()


def test_a_checkpoint_is_not_resumed_once_a_fault_is_traced_to_before_it(qparity, linear):
    run = ("run", linear(), "--steps", 510)
    fault = ("--fault", "weight-error-1e-4,side=both,step=490")
    assert qparity.json(*run, *fault, "--checkpoint", "c.h5", code=1)["first"]["step"] == 490
    assert next_step(qparity, "c.h5") == 500
    assert "DIVERGE at step 490" in qparity.json(*run, "--resume", "c.h5", code=2)["error"]
    assert set(files(qparity.folder / "runs/s")) == {"eager.h5", "static.h5"}
    qparity("run", "s.toml", "--checkpoint", "c.h5", code=0)


@pytest.mark.parametrize("baseline", ["o", "o/2-train", "o/1-prepare/eager.h5", "link"])
@pytest.mark.parametrize("stages", ["", STAGES])
def test_a_run_does_not_overwrite_its_baseline(qparity, linear, baseline, stages):
    qparity("run", linear(more=STAGES), "--out", "o", code=0)
    (qparity.folder / "link").symlink_to("o/2-train")
    before = files(qparity.folder / "o")
    words = ("run", linear(more=stages), "--seed", 5, "--out", "o", "--baseline", baseline)
    assert "overwrite its own baseline" in qparity.json(*words, code=2)["error"]
    assert files(qparity.folder / "o") == before
