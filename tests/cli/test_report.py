"""What the page holds. tests/browser checks what it does."""

import base64
import html
import json
import re

import h5py
import numpy as np
import pytest

SMALL = "fixtures/faults/scenarios/small.toml"
FUSED, EQUAL, WITHIN, UNJUDGED, FOLLOWS, ACCEPTED, OVER, MISMATCHED, WRONG = "abcdefghi"


class Page:
    def __init__(self, qparity, folder="run", *flags):
        qparity("report", folder, "-o", "page.html", *flags, code=0)
        self.text = (qparity.folder / "page.html").read_text()
        self.data = json.loads(re.search(r'application/json">(.*?)</script>', self.text)[1])
        self.headline = html.unescape(re.search("<h1>(.*)</h1>", self.text)[1])
        self.series = {each["key"]: each for each in self.data["series"]}

    def standings(self, key):
        """A letter for each column; a space where the tensor is not stored."""
        series = self.series[key]
        return (" " * series["first"] + series["standings"]).ljust(len(self.data["columns"]))

    def curve(self, key, side):
        return np.frombuffer(base64.b64decode(self.series[key]["summaries"][-side]), "<f4")


def write_plain(folder, steps_by_file):
    folder.mkdir()
    for name, steps in steps_by_file.items():
        with h5py.File(folder / name, "w") as file:
            for step, tensors in enumerate(steps):
                for key, values in tensors.items():
                    file[f"step_{step}/{key}"] = values


@pytest.fixture(scope="module")
def diverged(shared_qparity, root):
    fault = "fixed-moving-rate,step=9"
    shared_qparity("run", root / SMALL, "--fault", fault, "--out", "run", code=1)
    return Page(shared_qparity)


def test_the_verdict_is_that_of_diff(shared_qparity, diverged):
    printed = shared_qparity("diff", "run/eager.h5", "run/static.h5", code=1).stdout
    assert diverged.headline == printed.splitlines()[0]
    assert "[moving-rate]" in diverged.text


def test_the_page_names_no_other_resource(diverged):
    assert not re.search(r"\bsrc=|<link|@import|url\(|href=\"[^#]", diverged.text)


def test_what_was_not_stored_has_no_standing(diverged):
    assert diverged.standings("fc1.input_quant/state") == EQUAL * 9 + OVER
    assert diverged.standings("relu/output")[:9] == " " * 9
    assert [i for i, each in enumerate(diverged.standings("fc1/bias.grad")) if each == " "] == [
        3,
        7,
    ]


def test_the_curves_are_the_dumps(shared_qparity, diverged):
    for side, name in enumerate(("eager", "static")):
        with h5py.File(shared_qparity.folder / "run" / f"{name}.h5") as dump:
            for key in ("fc1.input_quant/scale", "loss/output"):
                assert diverged.curve(key, side).tolist() == dump[key][:].ravel().tolist()


def test_a_replayed_step_has_the_figures_of_a_run_that_stored_it(qparity, root):
    qparity("run", root / SMALL, "--steps", 6, "--out", "run", code=0)
    qparity("run", root / SMALL, "--steps", 6, "--out", "all", "--capture", "all", code=0)
    snapshot = Page(qparity).data["snapshots"][-1]
    assert (snapshot["step"], snapshot["source"][:8]) == (5, "replayed")
    with h5py.File(qparity.folder / "all" / "eager.h5") as dump:
        x, y, scale = (
            dump[key][5].astype(np.float64)
            for key in ("flatten/output", "fc1.input_quant/output", "fc1.input_quant/scale")
        )
    figures = next(q for q in snapshot["quantizers"] if q["layer"] == "fc1.input_quant")["sides"][0]
    assert float(figures["error"]) == pytest.approx(np.sqrt(np.mean((y - x) ** 2)))
    assert float(figures["saturation"]) == pytest.approx(np.mean(np.abs(x) > scale))
    assert float(figures["saturation"]) > 0
    tensor = next(each for each in snapshot["tensors"] if each["key"] == "flatten/output")
    assert tensor["sides"][0]["bins"] == np.histogram(x, 32)[0].tolist()


def test_without_the_data_it_shows_what_was_stored(qparity):
    np.save(qparity.folder / "x.npy", np.ones((4, 3)))
    (qparity.folder / "s.toml").write_text("""
        model.layers = [{ op = "linear", out_features = 2, quantize.input = "paddle.abs_max" }]
        data = { input = "x.npy", target = [0, 1, 0, 1] }
    """)
    qparity("run", "s.toml", "--steps", 3, "--out", "run", code=0)
    (qparity.folder / "x.npy").unlink()
    snapshot = Page(qparity).data["snapshots"][-1]
    assert "cannot be replayed" in snapshot["source"] and "x.npy" in snapshot["source"]
    assert snapshot["tensors"] and not snapshot["quantizers"]


@pytest.mark.parametrize(
    ("fault", "standing"),
    [("shared-is-test-ignored", WRONG), ("shared-tie-rounding", WRONG), ("infinity-cast", OVER)],
)
def test_findings_of_the_referee_and_of_probes_are_shown(qparity, root, fault, standing):
    row = next(each for each in qparity.json("faults") if each["name"] == fault)
    first = qparity.json("run", root / row["scenario"], "--fault", fault, "--out", "run")["first"]
    page = Page(qparity)
    assert page.headline.endswith(f"step {first['step']} ({first['mode']}), layer {row['layer']}")
    (key,) = (key for key, series in page.series.items() if series["finding"])
    assert key == first["tensor"] + "@probe" * first["probe"]
    assert page.standings(key)[-1] == standing


def test_drift_between_separate_runs_is_neither_agreement_nor_a_fault(qparity, scenarios):
    for name in ("lenet", "lenet_reordered"):
        qparity("run", scenarios / f"{name}.toml", "--steps", 2, "--out", name, code=0)
    (qparity.folder / "run").mkdir()
    for name in ("lenet", "lenet_reordered"):
        (qparity.folder / name / "static.h5").rename(qparity.folder / "run" / f"{name}.h5")
    page = Page(qparity)
    assert page.headline.startswith("INCONCLUSIVE")
    assert page.standings("fc1/weight.grad") == UNJUDGED * 2


def test_plain_files_of_any_name(qparity):
    one = np.float32(1)
    mine = [{"a/x": one, "b/x": one, "c/x": one, "d/x": one, "e/x": 1.0}]
    theirs = [{"a/x": one + np.float32(1e-6), "b/x": one * 2, "c/x": [one], "e/x": 1 + 1e-9}]
    write_plain(qparity.folder / "run", {"reference.h5": mine, "candidate.hdf5": theirs})
    page = Page(qparity)
    assert page.data["sides"] == ["reference", "candidate"] and page.data["graph"] is None
    found = "".join(page.standings(f"{layer}/x") for layer in "abcde")
    assert found == WITHIN + OVER + MISMATCHED + MISMATCHED + WITHIN
    level = base64.b64decode(page.series["a/x"]["ratios"])[0]
    assert 10 ** ((level - 160) / 20) == pytest.approx(2**-20 / (2**-17 + 1.3e-6), rel=0.06)
    assert Page(qparity, "run", "--accept", "b=known").standings("b/x") == ACCEPTED


def test_quantizers_are_found_by_name(qparity):
    step = {"fc/q.input": [3.0, 4.0], "fc.q/output": [3.0, 3.0], "fc.q/scale": 1.0}
    write_plain(qparity.folder / "run", {"a.h5": [step], "b.h5": [step]})
    (quantizer,) = Page(qparity).data["snapshots"][0]["quantizers"]
    assert quantizer["layer"] == "fc.q"
    assert float(quantizer["sides"][1]["error"]) == pytest.approx(0.5**0.5)
    assert quantizer["sides"][1]["saturation"] is None


def test_a_column_of_a_long_run_keeps_its_worst_step(qparity):
    steps = [{"a/x": 1.0}] * 2003
    other = [*steps[:1000], {"a/x": 2.0}, *steps[1001:]]
    write_plain(qparity.folder / "run", {"a.h5": steps, "b.h5": other})
    page = Page(qparity)
    assert page.data["columns"][500][:2] == [1000, 1001]
    assert page.standings("a/x") == EQUAL * 500 + OVER + EQUAL * 501


def test_a_folder_without_two_dumps_is_refused(qparity):
    assert "0 .h5 files" in qparity("report", ".", code=2).stderr
    assert "not a folder" in qparity("report", "absent", code=2).stderr


def test_it_replaces_a_report_and_no_other_file(shared_qparity, diverged):
    for _ in range(2):
        assert "run/report.html" in shared_qparity("report", "run", code=0).stdout
    dump = shared_qparity.folder / "run" / "eager.h5"
    before = dump.read_bytes()
    assert "did not write it" in shared_qparity("report", "run", "-o", dump, code=2).stderr
    assert dump.read_bytes() == before
    assert "cannot write" in shared_qparity("report", "run", "-o", dump / "x.html", code=2).stderr


def test_a_check_from_python_has_its_modules_in_running_order(qparity, root):
    page = Page(qparity, root / "fixtures/samples/check_v2")
    assert [path for path, _ in page.data["modules"]] == ["(model)", "conv", "down", "quant", "fc"]
    assert page.standings("down/avg_pool2d_backward") == OVER
    assert "quant/scale" in page.series and "would have shown" in page.text
