"""The faults of other_tools.py before msprobe (PyPI's mindstudio-probe), which patches PyTorch.

Each run dumps its modules' tensors, and `msprobe compare` holds each step to the clean run's.
"""

import contextlib
import csv
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from faulty_net import DATA, FAULTS, Net, set_mode
from msprobe import msprobe
from msprobe.pytorch import PrecisionDebugger


def apart(work: Callable[..., None], *arguments: Any) -> None:
    """A process can have just one debugger, and msprobe prints a lot."""

    def quietly() -> None:
        with open(os.devnull, "w") as nowhere:
            with contextlib.redirect_stdout(nowhere), contextlib.redirect_stderr(nowhere):
                work(*arguments)

    process = multiprocessing.get_context("fork").Process(target=quietly)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"{work.__name__} failed")


def dump(fault: str, folder: Path) -> None:
    debugger = PrecisionDebugger(task="tensor", dump_path=str(folder), level="L0")
    model = Net(fault)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, (x, target) in enumerate(DATA):
        set_mode(model, step)
        debugger.start(model=model)
        loss = torch.nn.functional.cross_entropy(model(x), target)
        if model.training:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        debugger.stop()
        debugger.step()


def compare(target: Path, golden: Path, out: Path) -> None:
    sys.argv = ["msprobe", "compare", "-tp", str(target), "-gp", str(golden), "-o", str(out)]
    msprobe.main()


def first_alarm(folder: Path, golden: Path) -> str:
    for step in range(len(DATA)):
        out = folder / f"result{step}"
        dumps = (next((each / f"step{step}").rglob("dump.json")) for each in (folder, golden))
        apart(compare, *dumps, out)
        with next(out.glob("*.csv")).open(encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        assert rows
        if alarm := next((row for row in rows if row["Result"] != "pass"), None):
            return f"{alarm['Result']} at step {step}, {alarm['NPU Name']}"
    return "passes"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        apart(dump, "none", home / "golden")
        for index, fault in enumerate(FAULTS):
            apart(dump, fault, home / str(index))
            print(f"| {fault} | {first_alarm(home / str(index), home / 'golden')} |", flush=True)
