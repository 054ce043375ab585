"""What `cmake --install` gives, used from outside the checkout."""

import json
import re
import shutil
import subprocess

import pytest


def run(*words, cwd=None, code=0):
    done = subprocess.run(words, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def prefix(build, tmp_path_factory):
    """Moved after installing, so nothing in it may know where it is."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", build, "--prefix", "first", cwd=folder)
    return (folder / "first").rename(folder / "my prefix")


@pytest.fixture
def configure(build, prefix):
    cache = (build / "CMakeCache.txt").read_text()
    compiler = re.search(r"^CMAKE_CXX_COMPILER:\w+=(.*)", cache, re.MULTILINE)[1]
    flags = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_CXX_COMPILER={compiler}"]
    return lambda folder, code=0: run("cmake", "-B", "build", *flags, cwd=folder, code=code)


def headers(prefix):
    folder = prefix / "include/qparity"
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*.h")}


def test_the_command_runs_a_shipped_scenario(prefix, tmp_path):
    lenet = prefix / "share/qparity/fixtures/scenarios/lenet_reordered.toml"
    said = run(prefix / "bin/qparity", "run", lenet, "--steps", "2", "--json", cwd=tmp_path)
    assert json.loads(said)["verdict"] == "agree"


def test_the_scenario_of_each_fault_is_shipped(prefix):
    for kind in ([], ["--harmless"]):
        for fault in json.loads(run(prefix / "bin/qparity", "faults", "--json", *kind)):
            assert (prefix / "share/qparity" / fault["scenario"]).is_file()


def test_the_example_project_builds_and_passes(prefix, configure, tmp_path):
    project = shutil.copytree(prefix / "share/doc/qparity/examples/project", tmp_path / "project")
    configure(project)
    run("cmake", "--build", "build", cwd=project)
    said = run("ctest", "--test-dir", "build", "--verbose", cwd=project)
    assert "[  PASSED  ] 3 tests" in said
    assert "0 tests failed out of 2" in said or "100% tests passed out of 2" in said


def test_the_headers_serve_the_examples_and_each_other(prefix, configure, tmp_path):
    examples = sorted((prefix / "share/doc/qparity/examples").glob("*.cc"))
    wanted = {
        name for path in examples for name in re.findall(r'#include "(.*)"', path.read_text())
    }
    assert len(wanted) > 5
    lines = [f'#include "{name}"' for name in sorted(wanted | set(headers(prefix)))]
    (tmp_path / "all.cc").write_text("\n".join([*lines, "int main() {}"]))
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.22)
        project(all CXX)
        find_package(qparity REQUIRED)
        find_package(GTest REQUIRED)
        add_executable(all_headers all.cc)
        target_link_libraries(all_headers qparity::qparity GTest::gmock)
    """)
    configure(tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)


def test_the_manual_lists_the_headers_that_are_marked_public(prefix, root):
    page = (root / "docs/architecture.md").read_text()
    section = page.partition("## Public interface")[2].partition("\n## ")[0]
    patterns = re.findall(r"`([\w/{},*]+\.h)`", section)
    listed = set(run("bash", "-c", f"ls {' '.join(patterns)}", cwd=root).split())
    installed = headers(prefix)
    assert listed == {name for name, text in installed.items() if "// Public API" in text}
    assert "compare/debug/session.h" not in installed


def test_a_later_version_is_not_found(configure, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.22)
        project(later CXX)
        find_package(qparity 99 REQUIRED)
    """)
    assert re.search(r"qparity-config.cmake,\s+version: \d", configure(tmp_path, code=1))
