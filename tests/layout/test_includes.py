"""The folders may include each other in one direction only, or parity would prove nothing."""

import ast
import graphlib
import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
STORAGE, ORACLES, JUDGE, TOOLS = (
    f"compare/{layer}" for layer in ("storage", "oracles", "judge", "tools")
)
BELOW_SCENARIO = ("engine", "eager", "static", STORAGE, ORACLES, JUDGE)
MAY_USE = {
    "engine": (),
    "eager": ("engine",),
    "static": ("engine",),
    STORAGE: ("engine",),
    ORACLES: ("engine", STORAGE),
    JUDGE: ("engine", STORAGE, ORACLES),
    TOOLS: ("engine", STORAGE, ORACLES, JUDGE),
    "scenario": BELOW_SCENARIO,
    "fixtures": (*BELOW_SCENARIO, "scenario"),
    "harness": (*BELOW_SCENARIO, TOOLS, "scenario", "fixtures"),
    "cli": (*BELOW_SCENARIO, TOOLS, "scenario", "fixtures", "harness"),
    "python": ("engine", STORAGE, ORACLES, JUDGE, TOOLS),
}
# A public header counts as a part of the folder that it is the front of.
PUBLIC = {
    "core.h": "engine/core",
    "kernels.h": "engine/kernels",
    "quantizer.h": "engine/quant",
    "ops.h": "engine/ops",
    "model.h": "engine/model",
    "rewrite.h": "engine/rewrite",
    "onnx.h": "engine/onnx",
    "eager.h": "eager",
    "static.h": "static",
    "compare.h": JUDGE,
    "scenario.h": "scenario",
    "qparity.h": "include",
    "gtest.h": "include",
}
OURS = {folder.split("/")[0] for folder in MAY_USE} | {"include", "tests", "bench", "examples"}


def sources(root, folder):
    return [path for path in (root / folder).rglob("*") if path.suffix in (".h", ".cc")]


def includes(root, source):
    """The project's own headers that a file names, as paths from the root."""
    for name in re.findall(r'^\s*#\s*include\s*["<]([^">]+)', source.read_text(), re.MULTILINE):
        beside = source.parent / name
        path = Path(os.path.relpath(beside, root) if beside.is_file() else name)
        if path.parts[0] == "qparity":
            yield "include" / path
        elif path.suffix and path.parts[0] in OURS:
            yield path


def reached(root, source):
    """The same, with what those headers include in turn."""
    seen, waiting = set(), [source]
    while waiting:
        for header in set(includes(root, waiting.pop())) - seen:
            seen.add(header)
            if (root / header).is_file():
                waiting.append(root / header)
    return seen


def violations(root, folder):
    def allowed(header):
        home = Path(PUBLIC[header.name]) if header.parts[0] == "include" else header
        if folder.startswith("compare") and home.is_relative_to("engine/kernels"):
            return False  # The referee must not share arithmetic with what it judges.
        return any(home.is_relative_to(each) for each in (folder, *MAY_USE[folder]))

    return sorted(
        f"{source.relative_to(root)} reaches {header}"
        for source in sources(root, folder)
        for header in reached(root, source)
        if not allowed(header)
    )


def circle(graph):
    try:
        graphlib.TopologicalSorter({key: uses - {key} for key, uses in graph.items()}).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def folder_graph(root):
    graph = {}
    for source in (each for folder in (*MAY_USE, "include") for each in sources(root, folder)):
        uses = graph.setdefault(source.relative_to(root).parent, set())
        uses.update(header.parent for header in includes(root, source))
    return graph


def module_graph(package):
    """With the imports inside functions, and those for type checkers."""
    modules = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for pattern in ("*.py", "*.pyi")
        for path in package.rglob(pattern)
    }

    def imported(name, path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (each.name for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{name} must name its imports in full"
                for each in node.names:
                    inner = f"{node.module}.{each.name}"
                    yield inner if inner in modules else node.module

    return {name: set(imported(name, path)) for name, path in modules.items()}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize("folder", MAY_USE)
def test_folder_includes_only_what_it_may(folder):
    assert sources(ROOT, folder)
    assert violations(ROOT, folder) == []


def test_compare_has_nothing_outside_its_layers():
    assert {f"compare/{each.name}" for each in (ROOT / "compare").iterdir()} <= set(MAY_USE)


def test_public_headers_include_nothing_internal():
    headers = sources(ROOT, "include")
    assert {header.name for header in headers} == set(PUBLIC)
    assert {each.parts[0] for header in headers for each in includes(ROOT, header)} == {"include"}


def test_no_folders_include_each_other():
    graph = folder_graph(ROOT)
    assert Path("compare/judge/verdict") in graph[Path("compare/judge/diagnosis")]
    assert circle(graph) == []


def test_no_modules_import_each_other():
    graph = module_graph(ROOT / "python/qparity")
    assert "qparity._check" in graph["qparity"]
    assert circle(graph) == []


def test_the_judge_of_calls_imports_no_framework():
    graph = module_graph(ROOT / "python/qparity")
    seen, waiting = set(), [name for name in graph if name.startswith("qparity._calls.")]
    while waiting:
        seen.add(name := waiting.pop())
        waiting += graph.get(name, set()) - seen
    assert "numpy" in seen
    assert not [name for name in seen if name.startswith(("torch", "paddle", "qparity._aten"))]


def test_the_picture_shows_the_folders():
    picture = (ROOT / "docs/architecture.md").read_text().split("```")[1]
    shown = set(re.findall(r"([\w/]+)/(?!\w)", picture))
    assert shown == {*MAY_USE, "include/qparity"}


@pytest.mark.parametrize(
    ("source", "header"),
    [
        ("eager/a.cc", "static/b.h"),
        ("eager/a.cc", "qparity/static.h"),
        ("static/a.cc", "../eager/b.h"),
        ("engine/a.cc", "compare/storage/b.h"),
        ("compare/storage/a.cc", "qparity/compare.h"),
        ("compare/judge/a.cc", "compare/tools/b.h"),
        ("compare/oracles/a.cc", "qparity/kernels.h"),
        ("compare/oracles/a.cc", "engine/uses_kernels.h"),
    ],
)
def test_a_wrong_include_is_caught(tmp_path, source, header):
    files = {
        "eager/b.h": "",
        "engine/uses_kernels.h": '#include "engine/kernels/b.h"',
        source: f'#include "{header}"',
    }
    write(tmp_path, files)
    assert len(violations(tmp_path, str(Path(source).parent))) == 1


def test_a_circle_is_caught(tmp_path):
    files = {
        "engine/a/x.cc": '#include "engine/b/x.h"',
        "engine/b/y.cc": '#include "engine/c/y.h"',
        "engine/c/z.cc": '#include "engine/a/z.h"',
        "p/a.py": "from p import b",
        "p/b.py": "if TYPE_CHECKING:\n    from p.a import X",
    }
    write(tmp_path, files)
    assert len(set(circle(folder_graph(tmp_path)))) == 3
    assert set(circle(module_graph(tmp_path / "p"))) == {"p.a", "p.b"}
