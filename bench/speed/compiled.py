"""What checking a compiled model costs, as a Markdown table.

Each case compiles twice from empty caches, in processes of their own: alone, and in a check. In
the check's process, plain and checked steps then take turns.
"""

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from calls import Case

from qparity._aten import oracles
from qparity._calls.lockstep import CallLockstep

STEPS = 8


def now() -> float:
    """With the C++ compiler's time."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def alone(case: Case) -> dict[str, float]:
    trainer = case.plain_steps(torch.compile(case.model(False)))
    start = now()
    next(trainer)
    return {"compile": now() - start}


def checked(case: Case) -> dict[str, float]:
    models = [case.model(False), torch.compile(case.model(False))]
    plain_models = case.model(False), torch.compile(copy.deepcopy(models[0]))
    trainers = [case.plain_steps(each) for each in plain_models]
    plain, steps = list[float](), list[float]()
    # Eager calls are examined as they return, and the rest once both sides have run.
    examining = {"examine": 0.0, "_judge": 0.0}

    def timing(owner: Any, name: str) -> Any:
        original = getattr(owner, name)

        def timed(*args: Any) -> Any:
            start, before = now(), examining["examine"]
            result = original(*args)
            if not steps:
                examining[name] += now() - start - (examining["examine"] - before)
            return result

        return mock.patch.object(owner, name, timed)

    def race() -> Iterator[Any]:
        for batch in case.batches:
            start = now()
            yield batch
            steps.append(now() - start)
            for trainer in trainers:
                next(trainer)
            plain.append(now() - start - steps[-1])

    with timing(CallLockstep, "_judge"), timing(oracles, "examine"):
        case.check(models, race())
    usual = statistics.median(plain[1:])
    return {
        "first": steps[0] - sum(examining.values()),
        "examination": sum(examining.values()) / usual,
        "median": statistics.median(steps[1:]) / usual,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["resnet18", "llama"])
    parser.add_argument("--part", choices=["alone", "checked"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.part:
        measure = alone if options.part == "alone" else checked
        print(json.dumps(measure(Case(options.cases[0], STEPS))))
        return
    print("| Model | First step, to compiling | Its examination | Later steps |")
    print("|---|---|---|---|")
    for name in options.cases:
        figures: dict[str, float] = {}
        for part in ("alone", "checked"):
            with tempfile.TemporaryDirectory() as cache:
                words = [sys.executable, __file__, name, "--part", part]
                environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
                figures |= json.loads(subprocess.check_output(words, env=environment))
        ratios = figures["first"] / figures["compile"], figures["examination"], figures["median"]
        print(f"| {name} | " + " | ".join(f"{each:.2g}" for each in ratios) + " |", flush=True)


if __name__ == "__main__":
    main()
