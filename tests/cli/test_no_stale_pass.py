"""What a red run leaves behind does not read as a pass."""

import xml.etree.ElementTree as ET

import pytest

STAGES = '[[stage]]\nkind = "prepare"\n[[stage]]\nkind = "train"\n'


@pytest.mark.parametrize("stages", ["", STAGES], ids=["plain", "staged"])
def test_the_dumps_keep_a_baselines_finding(qparity, linear, stages):
    scenario = qparity.folder / linear()
    scenario.write_text(scenario.read_text() + stages)
    run = ("run", scenario, "--steps", 5)
    qparity(*run, "--out", "old", code=0)
    first = qparity.json(*run, "--seed", 5, "--baseline", "old", "--out", "new", code=1)["first"]
    assert qparity.json("diff", "new/eager.h5", "new/static.h5", code=1)["first"] == first
    qparity("diff", "new/eager.h5", "new/static.h5", "--accept", f"{first['tensor']}=x", code=3)
    qparity("report", "new")
    assert "<h1>DIVERGE" in (qparity.folder / "new/report.html").read_text()
    qparity(*run, "--seed", 5, "--baseline", "new", "--out", "newer", code=0)


@pytest.mark.parametrize(
    "words",
    [
        ("diff", "a.h5", "--junit", "j.xml"),
        ("run", "s.toml", "--steps", "many", "--junit=j.xml"),
        ("rnu", "--junit", "j.xml"),
    ],
)
def test_bad_usage_replaces_an_earlier_pass(qparity, linear, words):
    qparity("run", linear(), "--steps", 2, "--junit", "j.xml", code=0)
    qparity(*words, code=2)
    assert ET.parse(qparity.folder / "j.xml").find("testsuite").get("errors") == "1"


def test_audit_finds_an_op_that_neither_side_ran(qparity, linear):
    fault = "quantizer-missing,side=both,layer=fc.input_quant"
    qparity("run", linear(), "--fault", fault, "--out", "o", code=1)
    for side in ("eager", "static"):
        first = qparity.json("audit", f"o/{side}.h5", code=1)["first"]
        assert (first["step"], first["layer"], first["side"]) == (0, "fc.input_quant", side)
