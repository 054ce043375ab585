"""The same binary on CPUs without AVX2, which QEMU stands in for."""

import json
import platform
import subprocess

import pytest

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the binary is not x86-64")


def qparity(build, folder, cpu, *words):
    command = ["qemu-x86_64", "-cpu", cpu, build / "qparity", *words, "--json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return json.loads(done.stdout)


# Nehalem has SSE4.2 and no AVX; qemu64 stops at SSE3.
@pytest.mark.parametrize("cpu", ["Nehalem", "qemu64"])
def test_a_clean_run_agrees_and_a_fault_is_found(build, root, tmp_path, cpu):
    run = ("run", root / "examples/project/model.toml", "--steps", "6")
    assert qparity(build, tmp_path, cpu, *run, "--capture", "all")["verdict"] == "agree"
    # This CPU's referee checks every tensor that the old one computed.
    audit = [build / "qparity", "audit", tmp_path / "runs/model/static.h5"]
    subprocess.run(audit, capture_output=True, check=True)
    found = qparity(build, tmp_path, cpu, *run, "--fault", "is-test-ignored")["first"]
    assert (found["step"], found["cause"]) == (5, "observer-updated-in-eval")
