"""What the commands write beside dumps: whole or not at all, well-formed, and over no input."""

import os
import re
import resource
import subprocess
from xml.etree import ElementTree

import h5py
import pytest

DATA = '[data]\nkind = "generated"\nshape = [4]\nclasses = 3\n[schedule]\nsteps = 3\n'
SMALL = f"""{DATA}[model]
layers = [{{ name = "fc", op = "linear", out_features = 3 }}]
[[quantize]]
weight = "paddle.abs_max"
"""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def diverged(shared_qparity):
    (shared_qparity.folder / "s.toml").write_text(SMALL)
    shared_qparity("run", "s.toml", "--fault", "truncation", "--out", "red", code=1)
    return shared_qparity


def limited(qparity, words, size, script=""):
    """Runs where no file may grow beyond `size` bytes."""
    done = subprocess.run(
        [qparity.binary, *words.split()],
        cwd=qparity.folder,
        input=script,
        capture_output=True,
        text=True,
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
    )
    assert done.returncode == 2, done.stderr
    assert "File too large" in " ".join(done.stderr.split())


@pytest.mark.parametrize("size", [0, 100])
@pytest.mark.parametrize(
    "words",
    [
        "report red",
        "export s.toml -o m.onnx",
        "reduce red",
        "diff red/eager.h5 red/static.h5 --junit j.xml",
        "debug red",
    ],
)
def test_a_write_that_fails_keeps_the_earlier_file_and_leaves_no_draft(diverged, words, size):
    script = "save fc/weight w\n"
    assert diverged(*words.split(), input=script).returncode in (0, 1)
    before = contents(diverged.folder)
    limited(diverged, words, size, script)
    assert contents(diverged.folder) == before


def test_init_leaves_no_part_of_a_file(qparity):
    limited(qparity, "init", 100)
    assert contents(qparity.folder) == {}


def test_save_writes_all_its_files_or_none(diverged):
    # The referee's float64 is the only one of the three that does not fit.
    diverged("debug", "red", input="save static fc/weight one.npy\n", code=0)
    before = contents(diverged.folder)
    limited(
        diverged, "debug red", len(before[diverged.folder / "one.npy"]), "save fc/weight.grad all\n"
    )
    assert contents(diverged.folder) == before


def test_an_output_is_written_through_a_link_or_into_a_pipe(diverged):
    kept = diverged.folder / "kept.xml"
    kept.touch(0o600)
    (diverged.folder / "link.xml").symlink_to("kept.xml")
    words = ["diff", "red/eager.h5", "red/static.h5", "--junit"]
    diverged(*words, "link.xml", code=1)
    assert ElementTree.parse(kept).find(".//failure") is not None
    assert kept.stat().st_mode & 0o777 == 0o600
    kept.unlink()
    diverged(*words, "link.xml", code=1)
    assert kept.is_file()
    (diverged.folder / "loop.xml").symlink_to("loop.xml")
    assert "cannot write loop.xml" in diverged(*words, "loop.xml", code=2).stderr
    assert "<failure" in diverged(*words, "/dev/stderr", code=1).stderr


@pytest.mark.parametrize(
    ("reads", "writes"),
    [
        ('[model]\nonnx = "m.onnx"\n' + DATA, "m.onnx"),
        ('[model]\nonnx = "m.onnx"\n' + DATA, "sub/../hard.onnx"),
        ('[model]\nonnx = "m.onnx"\n' + DATA, "soft.onnx"),
        ('[model]\nonnx = "soft.onnx"\n' + DATA, "m.onnx"),
        ('extends = "sub/base.toml"', "m.onnx"),
        ('extends = "empty"\n' + SMALL, "empty"),
        (
            '[model]\nlayers = [{ op = "linear", out_features = 256 }]\n'
            '[data]\nkind = "text"\nfiles = ["s.toml", "empty"]',
            "empty",
        ),
    ],
    ids=["model", "hard link", "link", "link's target", "base's model", "base", "data"],
)
def test_export_writes_over_no_file_that_its_scenario_reads(qparity, reads, writes):
    folder = qparity.folder
    (folder / "s.toml").write_text(SMALL)
    qparity("export", "s.toml", "-o", "m.onnx", code=0)
    (folder / "soft.onnx").symlink_to("m.onnx")
    os.link(folder / "m.onnx", folder / "hard.onnx")
    (folder / "empty").touch()
    (folder / "sub").mkdir()
    (folder / "sub" / "base.toml").write_text('[model]\nonnx = "../m.onnx"\n' + DATA)
    (folder / "again.toml").write_text(reads)
    before = contents(folder)
    assert "again.toml reads" in qparity("export", "again.toml", "-o", writes, code=2).stderr
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("café".encode("latin-1"), r"caf\xe9"),
        ("a\ufffe\uffff".encode(), r"a\xef\xbf\xbe\xef\xbf\xbf"),
        (
            b"a\xed\xa0\x80\xc0\xaf\xf4\x90\x80\x80\xe2",
            r"a\xed\xa0\x80\xc0\xaf\xf4\x90\x80\x80\xe2",
        ),
        (b"a\x01\x1b\r", r"a\x01\x1b\x0d"),
        ('é层\ufffd😀<&"]]>'.encode(), 'é层\ufffd😀<&"]]>'),
    ],
    ids=["latin-1", "no characters", "not UTF-8", "controls", "text"],
)
def test_junit_and_annotations_are_text_whatever_the_names(qparity, name, shown):
    paths = [name + b".a.h5", name + b".b.h5"]
    for value, path in enumerate(paths):
        with h5py.File(qparity.folder / os.fsdecode(path), "w") as file:
            file[name + b"/weight"] = [float(value)]
    done = subprocess.run(
        [qparity.binary, "diff", *paths, "--junit", "j.xml"],
        cwd=qparity.folder,
        env={**os.environ, "GITHUB_ACTIONS": "true"},
        capture_output=True,
        check=False,
    )
    assert done.returncode == 1
    case = ElementTree.parse(qparity.folder / "j.xml").find(".//testcase")
    assert case.get("file").startswith(shown)
    assert shown in case.find("failure").get("message")
    assert shown in case.find("failure").text
    (annotation,) = done.stderr.decode().splitlines()
    assert annotation.startswith(f"::error file={shown}")


def test_the_example_workflow_uploads_reports_and_no_dump(qparity, root):
    workflow = (root / "examples" / "github-actions.yml").read_text()
    (qparity.folder / "scenarios").mkdir()
    (qparity.folder / "scenarios" / "a red.toml").write_text('fault = "truncation"\n' + SMALL)
    (qparity.folder / "scenarios" / "staged.toml").write_text(SMALL + '[[stage]]\nkind = "prepare"')
    env = {**os.environ, "PATH": f"{qparity.binary.parent}:{os.environ['PATH']}"}
    codes = [
        subprocess.run(["sh", "-ec", line], cwd=qparity.folder, env=env, check=False).returncode
        for line in re.findall(r"run: (.*qparity (?:run|report).*)", workflow.replace("200", "2"))
    ]
    assert codes == [1, 0]
    patterns = workflow.split("upload-artifact")[1].split("path: |")[1].split()
    uploaded = {path for pattern in patterns for path in qparity.folder.glob(pattern)}
    assert {path.name for path in uploaded} == {"parity.xml", "report.html"}
    assert {str(path.relative_to(qparity.folder)) for path in uploaded} >= {
        "parity.xml",
        "runs/a red/report.html",
        "runs/staged/1-prepare/report.html",
    }
