"""What `cmake --install` gives, used from outside the checkout."""

import json
import re
import shlex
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
    return {str(path.relative_to(prefix / "include")) for path in prefix.glob("include/**/*.h")}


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


def test_a_project_with_folders_like_ours_builds_an_example(prefix, configure, tmp_path):
    (tmp_path / "engine/core").mkdir(parents=True)
    (tmp_path / "engine/core/tensor.h").write_text("namespace mine { struct Tensor {}; }\n")
    example = (prefix / "share/doc/qparity/examples/own_engine.cc").read_text()
    lines = [f"#include <{name}>" for name in sorted(headers(prefix))]
    lines += ['#include "engine/core/tensor.h"', "mine::Tensor mine_too;", example]
    (tmp_path / "own.cc").write_text("\n".join(lines))
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.22)
        project(own CXX)
        find_package(qparity REQUIRED)
        find_package(GTest REQUIRED)
        include_directories(.)
        add_executable(own own.cc)
        target_link_libraries(own qparity::qparity GTest::gmock)
    """)
    configure(tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    assert run(tmp_path / "build/own").startswith("AGREE")


def test_as_a_subdirectory_neither_project_sees_the_others_folders(root, configure, tmp_path):
    (tmp_path / "own.cc").touch()
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        project(own CXX)
        set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
        include_directories(.)
        add_subdirectory("{root}" qparity)
        add_executable(own own.cc)
        target_link_libraries(own qparity::qparity)
    """)
    configure(tmp_path)
    commands = json.loads((tmp_path / "build/compile_commands.json").read_text())
    assert len(commands) > 1
    for each in commands:
        searched = [word[2:] for word in shlex.split(each["command"]) if word.startswith("-I")]
        if each["file"].endswith("own.cc"):
            assert [folder for folder in searched if str(root) in folder] == [f"{root}/include"]
        else:
            assert set(searched[:2]) == {str(root), f"{root}/include"}


def test_the_manual_lists_the_headers_that_are_installed(prefix, root):
    page = (root / "docs/cpp.md").read_text()
    assert set(re.findall(r"`<(qparity/\w+\.h)>`", page)) == headers(prefix)


def test_a_later_version_is_not_found(configure, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.22)
        project(later CXX)
        find_package(qparity 99 REQUIRED)
    """)
    assert re.search(r"qparity-config.cmake,\s+version: \d", configure(tmp_path, code=1))
