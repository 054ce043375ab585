"""Every row of the catalogue, through the command."""

import json
import os
import re
import subprocess
import xml.etree.ElementTree as ET
from pathlib import Path

import h5py
import pytest

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("QPARITY", ROOT / "build" / "qparity")).resolve()
SMALL = ROOT / "fixtures" / "faults" / "scenarios" / "small.toml"


def listed(*flags):
    rows = json.loads(subprocess.check_output([BINARY, "faults", "--json", *flags]))
    return [pytest.param(row, id=row["name"]) for row in rows]


def place(first, *more):
    return {field: first[field] for field in ("step", "layer", "side", "cause", *more)}


@pytest.mark.parametrize("row", listed())
def test_every_command_finds_a_fault_in_its_place(qparity, row):
    words = ("--fault", row["name"], "--out", "o", "--junit", "j.xml")
    run = qparity.json("run", ROOT / row["scenario"], *words, code=1)
    first = run["first"]
    assert place(first, "pass") == place(row, "pass")
    assert qparity.json("diff", "o/eager.h5", "o/static.h5", code=1)["first"] == first
    if row["side"] == "both":
        audit = qparity.json("audit", "o/static.h5", code=1)
        assert place(audit["first"]) == place(row) | {"side": "static"}

    headline = f"DIVERGE at step {row['step']} ({first['mode']}), layer {row['layer']}"
    failure = ET.parse(qparity.folder / "j.xml").find(".//failure")
    assert failure.get("message") == headline
    assert qparity("report", "o", code=0).stdout.startswith(headline + "\n")
    page = (qparity.folder / "o/report.html").read_text()
    assert headline in page
    debugger = qparity("debug", "o", code=0).stdout
    assert re.search(
        rf"^step {row['step']} \(.*\n  {re.escape(first['tensor'])}.*DIVERGES", debugger, re.M
    )
    for text in (failure.text, page, debugger):
        assert f"[{row['cause']}]" in text
        assert re.search(rf"wrong\W+(dt><dd>)?{row['side']}:", text)


@pytest.mark.parametrize("fault", ["weight-error-1e-4", "scale-read-early", "old-scale,side=both"])
def test_the_tensors_show_a_fault_without_the_stored_verdict(qparity, fault):
    """As they must in the dumps of a run that was killed before it could close them."""
    run = qparity.json("run", SMALL, "--fault", fault, "--out", "o", code=1)
    for side in ("eager", "static"):
        with h5py.File(qparity.folder / f"o/{side}.h5") as dump:
            with h5py.File(qparity.folder / f"{side}.h5", "w") as copy:
                copy.create_group("@journal").attrs.update(dump["@journal"].attrs)
                for name, stream in dump["@journal"].items():
                    for part in stream.values():
                        copy[part.name] = part[:-1] if name == "commits" else part[:]
    assert "verdict" not in qparity.json("inspect", "static.h5", code=0)["properties"]
    diff = qparity.json("diff", "eager.h5", "static.h5", code=1)
    assert place(diff["first"], "tensor") == place(run["first"], "tensor")


def test_a_finding_names_the_op_of_its_node(qparity):
    run = qparity.json("run", SMALL, "--fault", "old-scale", "--out", "o", code=1)
    assert (run["first"]["op"], run["first"]["source"]) == ("quantize", None)
    assert run["findings"] == [run["first"]]
    assert qparity.json("diff", "o/eager.h5", "o/static.h5", code=1)["first"]["op"] == "quantize"


@pytest.mark.parametrize("row", listed("--harmless"))
def test_a_harmless_variant_agrees(qparity, row):
    words = ("run", ROOT / row["scenario"], "--fault", row["name"], "--steps", 14)
    run = qparity.json(*words, env={"OMP_WAIT_POLICY": "passive"}, code=0)
    assert run["steps"] == 14


def test_the_catalogue_is_wide_and_its_names_are_unique():
    faults, harmless = listed(), listed("--harmless")
    assert len(faults) >= 40
    assert len(harmless) >= 12
    assert len({row.id for row in faults + harmless}) == len(faults) + len(harmless)


def test_is_test_ignored_reads_as_a_person_needs_it(qparity, scenarios):
    text = qparity("run", scenarios / "lenet.toml", "--fault", "is-test-ignored", code=1).stdout
    assert text.startswith("DIVERGE at step 12 (eval), layer fc1.input_quant")
    states = re.search(r"state +eager (\S+) +static (\S+) +must be equal", text).groups()
    # After n updates at rate 0.9, the state is the sum of 0.9^k for k from 0 to n.
    assert list(map(float, states)) == pytest.approx([10 * (1 - 0.9**n) for n in (13, 14)])
    assert "the observer updated during evaluation; is_test does not reach this op" in text


@pytest.mark.parametrize("side", ["eager", "static", "both"])
@pytest.mark.parametrize(
    ("name", "layer", "step", "cause"),
    [
        ("is-test-ignored", "fc3.input_quant", 11, "observer-updated-in-eval"),
        ("tie-rounding", "conv.weight_quant", 9, "tie-rounding"),
        ("old-scale", "fc2.input_quant", 9, "stale-scale"),
        ("weight-error-1e-4", "kept", 9, "operand-scaled"),
        ("nesterov", "bn", 9, "optimizer-formula"),
    ],
)
def test_a_fault_can_be_placed(qparity, name, layer, step, cause, side):
    run = qparity.json("run", SMALL, "--fault", f"{name},side={side},layer={layer},step=9", code=1)
    assert place(run["first"]) == {"step": step, "layer": layer, "side": side, "cause": cause}


def test_a_placed_fault_is_replayed_from_a_checkpoint(qparity):
    fault = "nesterov,side=both,step=54"
    qparity("run", SMALL, "--fault", fault, "--steps", 60, "--audit-every", 0, "--out", "o", code=0)
    assert qparity.json("audit", "o/eager.h5", code=1)["first"]["step"] == 54


def test_a_fault_finds_a_layer_in_any_model(qparity):
    qparity("init", code=0)
    run = qparity.json("run", "scenario.toml", "--fault", "weight-left-in-float", code=1)
    assert run["first"]["layer"].endswith(".weight_quant")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("is-test-ignore", 'did you mean "is-test-ignored"'),
        ("nonsense", "`qparity faults` lists them"),
        ("old-scale,side=left", 'cannot use "side=left"'),
        ("old-scale,step=-1", 'cannot use "step=-1"'),
        ("old-scale,step=40", "the run ends before step 40"),
        ("old-scale,layer=fc9.input_quant", 'no layer "fc9.input_quant"'),
        ("old-scale,layer=relu", "would change nothing in layer relu"),
        ("is-test-ignored,layer=fc1.weight_quant", "would change nothing"),
        ("start-values,step=5", "would change nothing"),
        ("adam-eps", "would change nothing in this model"),
        ("scale-read-early,side=eager", "only the static engine has a compiler"),
    ],
)
def test_a_placement_that_cannot_fire_is_refused(qparity, fault, message):
    assert message in qparity("run", SMALL, "--fault", fault, code=2).stderr
