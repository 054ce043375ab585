"""What the comparisons share: timing Python, our benchmarks and our command."""

import json
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
ROUNDS = 5


def seconds(work: Callable[[], object], budget: float = 0.4) -> float:
    """The median over ROUNDS of the mean time of a call, as `our_seconds` takes it."""
    for _ in range(3):
        work()
    means = []
    for _ in range(ROUNDS):
        start, calls = time.perf_counter(), 0
        while calls == 0 or time.perf_counter() - start < budget:
            work()
            calls += 1
        means.append((time.perf_counter() - start) / calls)
    return statistics.median(means)


def our_seconds(program: str, name: str) -> dict[str, float]:
    """One Google Benchmark's median `seconds`, and its counters."""
    printed = subprocess.run(
        [BUILD / "bench" / program, f"--benchmark_filter=/{name}(/|$)", "--benchmark_format=json"]
        + [f"--benchmark_repetitions={ROUNDS}", "--benchmark_min_time=0.3"],
        cwd=ROOT,
        capture_output=True,
        check=True,
    ).stdout
    (row,) = (r for r in json.loads(printed)["benchmarks"] if r.get("aggregate_name") == "median")
    return {**row, "seconds": row["real_time"] * 1e-9}


@dataclass
class Cost:
    seconds: float
    peak_mib: float


def command(*words: object, rounds: int = 1) -> Cost:
    """Runs `qparity`, which must exit with 0. GNU time gives its peak without this process's."""
    costs = []
    for _ in range(rounds):
        start = time.perf_counter()
        done = subprocess.run(
            ["time", "--format=%M", BUILD / "qparity", *map(str, words)],
            cwd=ROOT,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode != 0:
            raise SystemExit(done.stdout + done.stderr)
        costs.append(Cost(time.perf_counter() - start, int(done.stderr.split()[-1]) / 1024))
    return sorted(costs, key=lambda cost: cost.seconds)[rounds // 2]


def print_table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    header = list(header)
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print()
