"""What a CI job uses: many scenarios, reports, baselines and known differences."""

import xml.etree.ElementTree as ET

import pytest

FAULT = ["--steps", 14, "--fault", "is-test-ignored"]


@pytest.fixture
def starter(qparity):
    qparity("init", "good.toml", code=0)
    return (qparity.folder / "good.toml").read_text()


def test_many_scenarios_give_what_each_gives_alone(qparity, starter):
    (qparity.folder / "sub").mkdir()
    (qparity.folder / "sub/good.toml").write_text(starter)
    alone = qparity.json("run", "good.toml", "--steps", 8, code=0)
    both = qparity.json("run", "good.toml", "sub/good.toml", "--steps", 8, "--out", "o", code=0)
    assert [each["out"] for each in both] == ["o/good", "o/good-2"]
    assert [each["loss"] for each in both] == [alone["loss"]] * 2
    qparity("diff", "o/good/static.h5", "o/good-2/static.h5", "--rtol", 0, code=0)


def test_a_broken_scenario_fails_the_job_but_not_the_others(qparity, starter):
    (qparity.folder / "a<&b.toml").write_text("[modle]\n")
    done = qparity("run", "a<&b.toml", "good.toml", "--steps", 3, "--junit", "r/j.xml", code=2)
    assert "2 scenarios: 1 agree, 1 could not run" in done.stdout
    suite = ET.parse(qparity.folder / "r/j.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["2", "0", "1"]
    assert "a<&b.toml:1" in suite.find("testcase[@name='a<&b']/error").text


def test_a_divergence_reaches_junit_and_github(qparity, scenarios):
    words = ["run", scenarios / "lenet.toml", *FAULT, "--junit", "j.xml"]
    done = qparity(*words, env={"GITHUB_ACTIONS": "true"}, code=1)
    headline = "DIVERGE at step 12 (eval), layer fc1.input_quant"
    assert ET.parse(qparity.folder / "j.xml").find(".//failure").get("message") == headline
    (annotation,) = [line for line in done.stderr.splitlines() if line.startswith("::error file=")]
    assert f"::{headline}%0A" in annotation
    assert "::error" not in qparity(*words, env={"GITHUB_ACTIONS": ""}, code=1).stderr


@pytest.mark.parametrize(
    "words", [("audit", "missing.h5"), ("run", "good.toml", "--tolerance", "no number")]
)
def test_a_check_that_cannot_run_replaces_an_earlier_pass(qparity, starter, words):
    qparity("run", "good.toml", "--steps", 2, "--junit", "j.xml", code=0)
    qparity(*words, "--junit", "j.xml", code=2)
    assert words[-1] in ET.parse(qparity.folder / "j.xml").find(".//error").text


def test_junit_overwrites_no_other_file(qparity, starter):
    qparity("run", "good.toml", "--junit", "good.toml", code=2)
    assert (qparity.folder / "good.toml").read_text() == starter


def test_a_baseline_catches_what_changed_in_both_engines(qparity, starter):
    run = ["run", "good.toml", "--steps", 5]
    qparity(*run, "--out", "saved", code=0)
    assert "baseline" in qparity.json(*run, "--baseline", "saved", code=0)["notes"][-1]
    changed = qparity.json(*run, "--baseline", "saved/static.h5", "--bits", 5, code=1)
    assert changed["first"]["cause"] == "settings-differ"
    assert "overwrite" in qparity(*run, "--baseline", "saved", "--out", "saved", code=2).stderr


def test_a_scenario_accepts_a_known_difference_and_diff_follows(qparity, scenarios):
    def scenario(match):
        accept = f'[[accept]]\nmatch = "{match}"\nreason = "known"\n'
        (qparity.folder / "s.toml").write_text(f'extends = "{scenarios}/lenet.toml"\n{accept}')
        return "s.toml"

    qparity("run", scenario("fc2.input_quant"), *FAULT, code=1)
    run = qparity.json("run", scenario("fc1.input_quant"), *FAULT, code=0)
    assert "accepted a difference in fc1.input_quant: known" in run["notes"]
    qparity("diff", "runs/s/eager.h5", "runs/s/static.h5", code=0)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('[[accept]]\nmatch = "x"', "has no reason"),
        ('[[tolerance]]\nmatch = "x"\nrtol = -1', "rtol must be"),
    ],
)
def test_a_bad_rule_names_its_line(qparity, starter, table, message):
    (qparity.folder / "s.toml").write_text(f"{starter}\n{table}\n")
    error = qparity("run", "s.toml", code=2).stderr
    assert "s.toml:" in error
    assert message in error


def test_a_baseline_does_not_choose_the_kernels(qparity, scenarios):
    lenet = scenarios / "lenet.toml"
    kernels = '[eager]\nkernels = "onednn"\n[static]\nkernels = "onednn"\n'
    (qparity.folder / "old.toml").write_text(f'extends = "{lenet}"\n{kernels}')
    qparity("run", "old.toml", "--steps", 2, "--out", "old", code=0)
    qparity("run", "old.toml", "--steps", 2, "--baseline", "old", code=0)
    verdict = qparity.json("run", lenet, "--steps", 2, "--baseline", "old", code=3)
    assert "--capture all" in verdict["reason"]
