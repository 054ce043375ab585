"""msprobe dumps each side in a process of its own, and `msprobe compare` reads each step's dumps.

Its first row that does not pass counts. Its dumps do not support torch.compile, so a compiled
candidate goes to its PrecisionChecker, which compiles the model's modules one by one.
"""

import contextlib
import csv
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from msprobe import msprobe
from msprobe.pytorch import PrecisionDebugger
from msprobe.pytorch.compile_accuracy_checker.precision_checker import PrecisionChecker
from tool import SIDES, Answer, Arguments, Build, CannotTake, Side, apart, of_side, steps

Row = dict[str, str]


def by_result(row: Row) -> bool:
    return row["Result"] in ("warning", "error")


def by_distance(row: Row) -> bool:
    """Its Result flags only gross errors. These are the thresholds that its manual advises."""
    with contextlib.suppress(ValueError):
        if float(row["Cosine"]) < 0.99 or float(row["MaxAbsErr"]) > 0.001:
            return True
    return by_result(row)


# By what is dumped: first its default, the statistics of each call, and then the modules' tensors.
DUMPS: dict[tuple[str, str], dict[str, Callable[[Row], bool]]] = {
    ("statistics", "L1"): {"msprobe, default": by_result},
    ("tensor", "L0"): {"msprobe, tensors": by_result, "msprobe, tensors, 1e-3": by_distance},
}
COMPILED = "msprobe's `PrecisionChecker`"


def dump(build: Build, side: Side, task: str, level: str, folder: Path) -> None:
    arguments = build()
    debugger = PrecisionDebugger(task=task, level=level, dump_path=str(folder / side))

    @contextlib.contextmanager
    def recorded() -> Iterator[None]:
        debugger.start(model=arguments[side])
        yield
        debugger.stop()

    for _ in steps(arguments, side, recorded):
        debugger.step()


def rows_of(folder: Path, step: int) -> list[Row]:
    target, golden = (
        str(next((folder / side / f"step{step}").rglob("dump.json")))
        for side in ("candidate", "reference")
    )
    out = folder / f"result{step}"
    sys.argv = ["msprobe", "compare", "-tp", target, "-gp", golden, "-o", str(out)]
    msprobe.main()
    with next(out.glob("*.csv")).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def layer_of(name: str) -> str | None:
    """As in Module.fc1.input_quant.HomeMade.forward.0.output.0."""
    found = re.match(r"Module\.(.*?)\.?\w+\.(forward|backward|parameters_grad)\.", name)
    return found[1] if found else None


def by_dumps(build: Build, count: int, task: str, level: str) -> dict[str, Answer]:
    folder, rules = Path(tempfile.mkdtemp()), DUMPS[task, level]
    for side in SIDES:
        apart(partial(dump, build, side, task, level, folder))
    alarms: dict[str, Answer] = {}
    for step in range(count):
        rows = rows_of(folder, step)
        assert rows
        for name, rule in rules.items():
            if row := next(filter(rule, rows), None):
                where = row["NPU Name"]
                detail = f"step {step}, {where}, {row['Err_message']}"
                alarms.setdefault(name, Answer("diverge", layer_of(where), detail=detail))
        if len(alarms) == len(rules):
            break
    return {name: alarms.get(name, Answer("agree")) for name in rules}


def by_checker(arguments: Arguments) -> Answer:
    """It takes one step of one model and compiles anew, so it gets the first step in each mode."""
    model, modes = arguments["reference"], set()
    torch._inductor.config.fallback_random = True
    for number, batch in enumerate(arguments["batches"]):
        if before_step := arguments.get("before_step"):
            before_step(model, number)
        if model.training not in modes:
            modes.add(model.training)
            answer = check_step(model, of_side(arguments, "loss", "reference"), *batch)
            if answer.verdict == "diverge":
                return answer
    return Answer("agree")


def check_step(model: Any, criterion: Any, x: Any, target: Any) -> Answer:
    trains = model.training

    def step(side: Any) -> Any:
        loss = criterion(side.train(trains)(x), target)
        loss.backward()
        return loss.detach()

    # In a single pass, its default, the two sides of a dropout would draw different masks.
    checker = PrecisionChecker(backend="inductor", single_pass=False)
    for name, child in model.named_children():
        checker.wrap(child, name)
    result = checker.compare(step, model)
    if result.all_pass:
        return Answer("agree")
    # Its report is alphabetical. In its favour, this reads it in the order of each pass.
    order = [name for name, _ in model.named_modules()]
    diffs = sorted(result.diffs, key=lambda diff: order.index(diff.name))
    for part, modules in (("fwd_output", diffs), ("grad_input", diffs[::-1])):
        for diff in modules:
            if not all(each.allclose for each in getattr(diff, part) or []):
                return Answer("diverge", diff.name, detail=part)
    return Answer("diverge")


def compare(build: Build) -> dict[str, Answer]:
    arguments = build()
    if not all(isinstance(arguments[side], torch.nn.Module) for side in SIDES):
        raise CannotTake("a side is not in PyTorch")
    if isinstance(arguments["candidate"], torch._dynamo.OptimizedModule):
        return {COMPILED: by_checker(arguments)}
    answers: dict[str, Answer] = {}
    for (task, level), rules in DUMPS.items():
        try:
            answers |= apart(partial(by_dumps, build, len(arguments["batches"]), task, level))
        except CannotTake as error:
            answers |= dict.fromkeys(rules, Answer("cannot take", detail=str(error)))
    return answers
