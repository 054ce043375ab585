"""Puts each case before qparity or one of its peers, and stores the answers for table.py.

In the environment of scripts/test-peers, with requirements.txt on top:

    for tool in no_tool qparity dynamo msprobe padiff qdq_debugger; do
      OMP_NUM_THREADS=1 python bench/peers/run.py $tool runs/peers
    done
    python bench/peers/table.py runs/peers
"""

import argparse
import dataclasses
import importlib
import json
import os
import re
import tempfile
from functools import partial
from pathlib import Path

import cases
from tool import CannotTake, apart


def main() -> None:
    tools = sorted(each.stem.removeprefix("with_") for each in Path(__file__).parent.glob("with_*"))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tool", choices=tools)
    parser.add_argument("out", type=Path, help="the folder for the answers and the tool's log")
    parser.add_argument(
        "--cases", type=Path, metavar="DIR", help="take the modules under DIR for the planted cases"
    )
    parser.add_argument("--only", default="", metavar="REGEX", help="of `GROUP: NAME`")
    options = parser.parse_args()

    chosen = cases.from_folder(options.cases) if options.cases else cases.planted()
    chosen = [each for each in chosen if re.search(options.only, f"{each.group}: {each.name}")]
    if not chosen:
        parser.error("there is no such case")
    compare = importlib.import_module(f"with_{options.tool}").compare

    options.out.mkdir(parents=True, exist_ok=True)
    with (
        open(options.out / f"{options.tool}.jsonl", "a", buffering=1) as records,
        open(options.out / f"{options.tool}.log", "a") as log,
        open(os.dup(1), "w", buffering=1) as progress,
        tempfile.TemporaryDirectory() as scratch,
    ):
        tempfile.tempdir = scratch
        for stream in (1, 2):  # The tools print a lot, also from C++.
            os.dup2(log.fileno(), stream)
        for case in chosen:
            print(f"== {case.group}: {case.name}", flush=True)
            try:
                answers, refusal = apart(partial(compare, case.build)), ""
            except CannotTake as error:
                answers, refusal = {}, str(error)
            record = {name: value for name, value in vars(case).items() if name != "build"}
            record["answers"] = {name: dataclasses.asdict(each) for name, each in answers.items()}
            print(json.dumps(record | {"refusal": refusal}), file=records)
            verdicts = ", ".join(each.verdict for each in answers.values())
            print(f"{case.group}: {case.name}: {verdicts or refusal}", file=progress)


if __name__ == "__main__":
    main()
