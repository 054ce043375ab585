import re
import subprocess

import h5py
import pytest
import tomllib

SMALL = "fixtures/faults/scenarios/small.toml"
HOOKS = "fixtures/faults/scenarios/hooks.toml"
FAULTS = [
    "is-test-ignored",
    "wrong-grad-functor",
    "fixed-moving-rate",
    "start-values",
    "half-away-rounding",
    "infinity-cast",
    "attributes-reset",
    "dropout-in-eval",
    "momentum-lost",
    "state-update-removed",
    "stateful-calls-merged",
    "shared-qmax-128",
]


def finding(verdict):
    return {key: verdict["first"][key] for key in ("layer", "tensor", "side", "cause")}


def take_out_the_fault(path):
    lines = path.read_text().splitlines(keepends=True)
    kept = [line for line in lines if not line.startswith("fault = ")]
    assert len(kept) == len(lines) - 1
    path.write_text("".join(kept))


def reduced(qparity, scenario, *flags):
    """Reduces a run, checks what holds for every reduction, and returns the scenario as a dict."""
    wanted = finding(qparity.json("run", scenario, *flags, "--out", "run", code=1))
    assert finding(qparity.json("reduce", "run", "-o", "case.toml", code=0)) == wanted
    assert finding(qparity.json("run", "case.toml", code=1)) == wanted
    return tomllib.loads((qparity.folder / "case.toml").read_text())


@pytest.fixture(scope="module")
def catalogue(shared_qparity):
    return {fault["name"]: fault for fault in shared_qparity.json("faults")}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_reduces_to_two_layers_and_two_steps(qparity, root, catalogue, fault):
    case = reduced(qparity, root / catalogue[fault]["scenario"], "--fault", fault)
    assert len(case["model"]["layers"]) <= 2
    assert case["schedule"]["steps"] <= 2
    path = qparity.folder / "case.toml"
    assert path.stat().st_size < 2000
    take_out_the_fault(path)
    qparity("run", "case.toml", code=0)


@pytest.mark.parametrize(
    ("fault", "hooks", "fused"),
    [
        ("hook-lost", 1, False),
        ("watching-hook-lost", 1, False),
        ("hook-moved", 1, False),
        ("truncation,layer=conv.weight_quant", 0, False),
        ("attributes-reset,layer=conv.fold", 0, True),
    ],
)
def test_hooks_and_fusion_stay_only_where_the_finding_needs_them(
    qparity, root, fault, hooks, fused
):
    case = reduced(qparity, root / HOOKS, "--fault", fault)
    assert len(case["model"]["layers"]) <= 2
    assert (len(case.get("hook", [])), "fuse" in case["model"]) == (hooks, fused)
    take_out_the_fault(qparity.folder / "case.toml")
    qparity("run", "case.toml", code=0)


def with_stages(qparity, root, *stages):
    """The scenario with hooks, not yet fused. Only its last stage has a step 6."""
    text = (root / HOOKS).read_text().replace("fuse = true\n", "")
    if "prepare" not in stages:
        text = re.sub(r"\[\[quantize]]\n(.+\n)+", "", text)
    for number, stage in enumerate(stages, 1):
        kind, _, more = stage.partition("\n")
        steps = 8 if number == len(stages) else 4
        text += f'[[stage]]\nkind = "{kind}"\nsteps = {steps}\n{more}\n'
    (qparity.folder / "stages.toml").write_text(text)
    return "stages.toml"


@pytest.mark.parametrize(
    ("stages", "fault"),
    [
        (['train\noptimizer = { kind = "adam" }'], "adam-eps"),
        (["fuse"], "hook-lost"),
        (['fuse\nfor = "inference"'], "bias-dropped,layer=conv"),
        (["fuse", "prepare"], "is-test-ignored"),
        (["fuse", "prepare", "train"], "attributes-reset,layer=conv.fold"),
        (["fuse", "prepare", "train", "convert"], "bias-dropped,layer=conv"),
        (["fuse", "calibrate"], "truncation"),
        (["fuse", "dynamic"], "weight-left-in-float"),
    ],
)
def test_a_stage_reduces_to_a_scenario_without_stages(qparity, root, stages, fault):
    scenario = with_stages(qparity, root, "train", *stages)
    case = reduced(qparity, scenario, "--fault", f"{fault},step=6")
    assert len(list((qparity.folder / "run").glob("?-*"))) == 1 + len(stages)
    assert "stage" not in case
    assert len(case["model"]["layers"]) <= 3
    take_out_the_fault(qparity.folder / "case.toml")
    qparity("run", "case.toml", code=0)


def test_an_agreeing_stage_has_nothing_to_reduce(qparity, root):
    qparity("run", with_stages(qparity, root, "train", "fuse"), "--out", "run", code=0)
    said = " ".join(qparity("reduce", "run/2-fuse", code=2).stderr.split())
    assert "the sides agree, so there is nothing to reduce" in said


def test_the_written_test_fails_until_the_fault_is_fixed(qparity, root):
    """The build compiles a copy of what reduce writes."""
    reduced(qparity, root / "fixtures/scenarios/lenet.toml", "--fault", "is-test-ignored")
    written = (qparity.folder / "case_test.cc").read_text()
    assert written == (root / "tests/reduce/case_test.cc").read_text()

    def run_it():
        program = qparity.binary.parent / "tests" / "reduced_case"
        return subprocess.run([program], cwd=qparity.folder, capture_output=True, text=True)

    failed = run_it()
    assert failed.returncode == 1
    assert "layer fc1.input_quant" in failed.stdout
    take_out_the_fault(qparity.folder / "case.toml")
    assert "[  PASSED  ] 1 test" in run_it().stdout


def test_a_late_fault_keeps_its_side_and_layer(qparity, root):
    fault = "fixed-moving-rate,side=eager,layer=fc3.input_quant,step=21"
    case = reduced(qparity, root / SMALL, "--fault", fault)
    assert case["fault"] == "fixed-moving-rate,side=eager,layer=fc3.input_quant"
    assert [layer["name"] for layer in case["model"]["layers"]] == ["fc3"]
    assert case["schedule"]["steps"] == 1


def test_only_the_faulty_pass_stays_on(qparity, root):
    qparity("run", root / SMALL, "--fault", "state-update-removed", "--out", "run", code=1)
    result = qparity.json("reduce", "run", code=0)
    assert result["after"]["passes"] == 1 < result["before"]["passes"]
    assert (qparity.folder / result["scenario"]).exists()


def test_a_finding_that_nobody_planted_keeps_the_rule_behind_it(qparity, scenarios):
    case = reduced(qparity, scenarios / "lenet_reordered.toml", "--tolerance", "fc1/*=1e-9")
    assert "fault" not in case
    assert case["tolerance"] == [{"match": "fc1/*", "rtol": 1e-9, "atol": 0}]
    assert len(case["model"]["layers"]) <= 2


def test_it_needs_neither_the_scenario_nor_its_data(qparity):
    (qparity.folder / "book.txt").write_text("the quick brown fox jumps over the lazy dog " * 9)
    (qparity.folder / "mine.toml").write_text(r"""
        [model]
        layers = [
          { op = "embedding", count = 256, size = 4 },
          { op = "flatten" },
          { name = "ü \"fc\" # \\", op = "linear", out_features = 256 },
        ]
        [[quantize]]
        ops = ["linear"]
        input = { kind = "paddle.moving_average_abs_max", rate = 0.5 }
        [data]
        kind = "text"
        files = ["book.txt"]
    """)
    run = qparity.json("run", "mine.toml", "--fault", "fixed-moving-rate,step=5", code=1)
    (qparity.folder / "book.txt").unlink()
    (qparity.folder / "mine.toml").unlink()
    qparity("reduce", "runs/mine", "-o", "new/case.toml", code=0)
    assert finding(qparity.json("run", "new/case.toml", code=1)) == finding(run)
    assert "\\\n" not in (qparity.folder / "new/case_test.cc").read_text()


def test_an_agreeing_run_has_nothing_to_reduce(qparity, root):
    qparity("run", root / SMALL, "--steps", 2, "--out", "run", code=0)
    assert "nothing to reduce" in qparity("reduce", "run", "-o", "case.toml", code=2).stderr
    assert not (qparity.folder / "case.toml").exists()


def test_dumps_with_no_scenario_are_exit_3(qparity):
    for name, value in (("a.h5", 1.0), ("b.h5", 2.0)):
        with h5py.File(qparity.folder / name, "w") as file:
            file["fc/weight"] = value
    assert "qparity run" in qparity.json("reduce", ".", code=3)["error"]


@pytest.mark.parametrize("name", ["case.toml", "case_test.cc"])
def test_it_replaces_its_own_files_and_no_other(qparity, root, name):
    qparity("run", root / SMALL, "--fault", "fixed-moving-rate", "--out", "run", code=1)
    for _ in range(2):
        qparity("reduce", "run", "-o", "case.toml", code=0)
    (qparity.folder / name).write_text("mine")
    assert name in qparity("reduce", "run", "-o", "case.toml", code=2).stderr
    assert (qparity.folder / name).read_text() == "mine"


def test_the_flag_replaces_a_scenarios_own_fault(qparity, root):
    (qparity.folder / "s.toml").write_text(f'extends = "{root / SMALL}"\nfault = "truncation"\n')
    assert qparity.json("run", "s.toml", code=1)["first"]["layer"] == "fc1.weight_quant"
    assert qparity.json("run", "s.toml", "--fault", "slope-reset")["first"]["layer"] != (
        "fc1.weight_quant"
    )
