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
        [
            BUILD / "bench" / program,
            f"--benchmark_filter=/{name}(/|$)",
            f"--benchmark_repetitions={ROUNDS}",
            "--benchmark_min_time=0.3",
            "--benchmark_format=json",
        ],
        cwd=ROOT,
        capture_output=True,
        check=True,
    ).stdout
    (row,) = (r for r in json.loads(printed)["benchmarks"] if r.get("aggregate_name") == "median")
    return {**row, "seconds": row["real_time"] * 1e-9}


@dataclass
class Cost:
    seconds: float
    mib: float
    printed: str = ""


def cost_of(*words: object, cwd: Path = ROOT) -> Cost:
    """Runs a program, which must exit with 0. GNU time gives its peak without this process's."""
    line = ["time", "--format=%M", *map(str, words)]
    start = time.perf_counter()
    done = subprocess.run(line, cwd=cwd, capture_output=True, text=True, check=False)
    elapsed = time.perf_counter() - start
    if done.returncode != 0:
        raise SystemExit(f"{' '.join(line)} failed:\n{done.stdout}{done.stderr}")
    return Cost(elapsed, int(done.stderr.split()[-1]) / 1024, done.stdout)


def command(*words: object, rounds: int = 1) -> Cost:
    """The median cost of `qparity` with these arguments."""
    costs = [cost_of(BUILD / "qparity", *words) for _ in range(rounds)]
    return sorted(costs, key=lambda cost: cost.seconds)[rounds // 2]


def print_table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    header = list(header)
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print()
