"""Measures our engines for docs/measurements.md. Exits with 1 on a miss or a false alarm."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peers import PEERS, read_pairs

ROOT = Path(__file__).resolve().parents[2]
MODES = ("lockstep", "free")
FAULT_STEPS = 16
CLEAN_STEPS = 100
# The runs of each shipped scenario, and of each harmless variant by its scenario's folder.
SHIPPED_RUNS = {"recurrent": 5, "lenet": 2, "lenet_reordered": 3}
VARIANT_RUNS = {"fixtures/faults/scenarios": 16, "fixtures/scenarios": 1}

Json = dict[str, Any]


@dataclass
class Case:
    scenario: str
    # A row of `qparity faults`, or nothing.
    row: Json
    seed: int
    steps: int
    # By mode: qparity's verdict, and the tools that raised an alarm.
    verdicts: dict[str, Json] = field(default_factory=dict)
    alarms: dict[str, set[str]] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.scenario} --fault {self.row.get('name')} --seed {self.seed}"

    @property
    def first(self) -> Json:
        return self.verdicts["lockstep"]["first"] or {}

    def has_right(self, *fields: str) -> bool:
        return all(self.first.get(name) == self.row[name] for name in fields)


class Bench:
    def __init__(self, binary: Path) -> None:
        self.binary = binary

    def qparity(self, *words: object) -> Any:
        done = subprocess.run(
            [self.binary, *map(str, words), "--json"],
            cwd=ROOT,
            env={**os.environ, "OMP_WAIT_POLICY": "passive"},
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode not in (0, 1, 3):
            raise RuntimeError(f"qparity {words} failed: {done.stderr}")
        return json.loads(done.stdout)

    def run(self, case: Case) -> Case:
        words = ["run", case.scenario, "--seed", case.seed, "--steps", case.steps, "--keep-going"]
        if case.row:
            words += ["--fault", case.row["name"]]
        for mode in MODES:
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                verdict = self.qparity(*words, "--mode", mode, "--out", folder)
                pairs = read_pairs(folder)
                case.verdicts[mode] = verdict
                case.alarms[mode] = {tool for tool, peer in PEERS.items() if peer(pairs, folder)}
                if verdict["verdict"] == "diverge":
                    case.alarms[mode].add("qparity")
                if mode == "lockstep" and case.row.get("side") == "both" and case.row["cause"]:
                    dumps = (folder / "eager.h5", folder / "static.h5")
                    case.verdicts["diff"] = self.qparity("diff", *dumps)
                    case.verdicts["audit"] = self.qparity("audit", dumps[1])
        print(case, case.verdicts["lockstep"]["verdict"], file=sys.stderr)
        return case

    def faulty_cases(self, seeds: range) -> Iterator[Case]:
        for row in self.qparity("faults"):
            for seed in seeds:
                yield Case(row["scenario"], row, seed, FAULT_STEPS)

    def clean_cases(self, first_seed: int, most_runs: int) -> Iterator[Case]:
        plans: list[tuple[str, Json, int]] = [
            (str(path.relative_to(ROOT)), {}, SHIPPED_RUNS.get(path.stem, 1))
            for path in sorted(ROOT.glob("fixtures/**/scenarios/*.toml"))
            # A scenario with stages has no single pair of dumps.
            if "[[stage]]" not in path.read_text()
        ]
        for row in self.qparity("faults", "--harmless"):
            plans.append((row["scenario"], row, VARIANT_RUNS[str(Path(row["scenario"]).parent)]))
        for scenario, row, runs in plans:
            for seed in range(first_seed, first_seed + min(runs, most_runs)):
                yield Case(scenario, row, seed, CLEAN_STEPS)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, cells)), "|")
    print()


def share(hits: Sequence[bool]) -> str:
    return f"{sum(hits):,} of {len(hits):,}"


def print_faults(cases: list[Case]) -> None:
    causes = [case.first.get("cause") for case in cases]
    wrong = [case.first.get("cause") not in (None, case.row["cause"]) for case in cases]
    in_passes = [case for case in cases if case.row["pass"]]
    shared = [case.verdicts for case in cases if "audit" in case.verdicts]
    audited = [
        (v["diff"]["verdict"], v["audit"]["verdict"]) == ("diverge", "diverge") for v in shared
    ]
    names = {case.row["name"] for case in cases}
    print_table(
        [f"{len(names)} faults on {len(cases) // len(names)} seeds", "Runs"],
        [
            [
                "Found at its own step and layer",
                share([c.has_right("step", "layer") for c in cases]),
            ],
            ["Right side", share([case.has_right("side") for case in cases])],
            ["Right cause", share([case.has_right("cause") for case in cases])],
            ["Cause unknown", causes.count(None)],
            ["Wrong cause", sum(wrong)],
            ["Compiler faults: right pass", share([case.has_right("pass") for case in in_passes])],
            ["Faults in both engines: `diff` and `audit` diverge too", share(audited)],
        ],
    )


def print_clean(cases: list[Case]) -> None:
    totals: dict[str, Counter[str]] = {}
    for case in cases:
        verdict = case.verdicts["lockstep"]
        for name in (Path(case.scenario).name, "all"):
            totals.setdefault(name, Counter()).update(
                runs=1,
                steps=verdict["steps"],
                near_ties=verdict["near_ties"],
                alarms=verdict["verdict"] == "diverge",
                inconclusive=verdict["verdict"] == "inconclusive",
            )
    totals["all"] = totals.pop("all")
    columns = ("runs", "steps", "near_ties", "alarms", "inconclusive")
    print_table(
        ["Scenario", "Runs", "Steps", "Near-ties excused", "False alarms", "Inconclusive"],
        [[name, *(f"{total[column]:,}" for column in columns)] for name, total in totals.items()],
    )


def print_tools(faulty: list[Case], clean: list[Case]) -> None:
    print_table(
        ["Tool"] + [f"{mode}: {what}" for mode in MODES for what in ("faults", "false alarms")],
        [
            [tool]
            + [
                share([tool in case.alarms[mode] for case in cases])
                for mode in MODES
                for cases in (faulty, clean)
            ]
            for tool in ("qparity", *PEERS)
        ],
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--qparity", type=Path, default=ROOT / "build" / "qparity")
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--quick", action="store_true", help="run each case on one seed only")
    arguments = parser.parse_args()
    bench = Bench(arguments.qparity.resolve())
    seed = arguments.first_seed
    seeds = range(seed, seed + (1 if arguments.quick else 5))
    most_runs = 1 if arguments.quick else sys.maxsize

    faulty = [bench.run(case) for case in bench.faulty_cases(seeds)]
    clean = [bench.run(case) for case in bench.clean_cases(seed, most_runs)]
    print_faults(faulty)
    print_clean(clean)
    print_tools(faulty, clean)

    for case in faulty:
        if not case.has_right("step", "layer", "side", "cause"):
            print(f"Not as listed: {case}: {case.first}")
    alarmed = [case for case in clean if any("qparity" in each for each in case.alarms.values())]
    for case in alarmed:
        print(f"False alarm: {case}")
    missed = any(
        not case.has_right("step", "layer", "side")
        or case.first["cause"] not in (None, case.row["cause"])
        for case in faulty
    )
    return 1 if missed or alarmed else 0


if __name__ == "__main__":
    sys.exit(main())
