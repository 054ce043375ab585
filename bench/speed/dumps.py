"""Times the writing and the diffing of dumps beside their peers, and prints Markdown tables.

It needs h5py, h5diff and GNU time, and 3 GB of disk; with --huge, 22 GB. Everything runs on one
thread, into and out of the page cache. Peers take turns, and each one's best time counts: the
system's cost of a fresh page varies severalfold, and would hide the rest.
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import h5py
import numpy as np
from timing import BUILD, ROOT, Cost, cost_of, print_table

MIXED = "60 tensors, 0.6 MB a step"


@dataclass
class Writing(Cost):
    # Parts of `seconds`.
    appending: float = 0
    closing: float = 0


C = TypeVar("C", bound=Cost)


def best(repeats: int, *jobs: Callable[[], C]) -> list[C]:
    rounds = [[job() for job in jobs] for _ in range(repeats)]
    return [min(costs, key=lambda cost: cost.seconds) for costs in zip(*rounds, strict=True)]


def table(header: str, rows: Sequence[str]) -> None:
    print_table(header.split(" | "), ([row] for row in rows))


@dataclass
class Bench:
    build: Path
    folder: Path
    repeats: int

    def run(self, *words: object) -> Cost:
        return cost_of(*words, cwd=self.folder)

    def write(
        self, kind: str, workload: str, steps: int, name: str = "a.h5", run: str = ""
    ) -> Writing:
        (self.folder / name).unlink(missing_ok=True)
        cost = self.run(self.build / "bench/dump_speed", kind, workload, steps, name, run)
        creating, appending, closing = map(float, cost.printed.split())
        return Writing(creating + appending + closing, cost.mib, "", appending, closing)

    def diff(self, a: str = "a.h5", b: str = "b.h5") -> Cost:
        """Fails unless they agree."""
        return self.run(self.build / "qparity", "diff", a, b)

    def megabytes(self, name: str = "a.h5") -> float:
        return (self.folder / name).stat().st_size / 1e6

    def writing_row(self, title: str, workload: str, steps: int) -> str:
        raw, dump = best(
            self.repeats,
            lambda: self.write("raw", workload, steps),
            lambda: self.write("dump", workload, steps),
        )
        return (
            f"{title}, {steps:,} steps | {self.megabytes():,.0f} | {raw.seconds:.2f} | "
            f"{dump.seconds:.2f} | {dump.seconds / raw.seconds:.2f} | "
            f"{1e6 * dump.appending / steps:.0f} | {dump.closing:.3f}"
        )

    def writing(self) -> None:
        table(
            "Writing | MB | `write()` s | Dump s | Dump / `write()` | `Append` µs | `Close` s",
            [self.writing_row(MIXED, "mixed", 2000), self.writing_row("LeNet", "lenet", 2000)],
        )

    def diffing_row(self, title: str, a: str, b: str) -> str:
        peer, ours = best(
            self.repeats,
            lambda: self.run("h5diff", "flat_a.h5", "flat_b.h5"),
            lambda: self.diff(a, b),
        )
        return (
            f"{title} | {self.megabytes(a):.0f} | {peer.seconds:.2f} | {ours.seconds:.2f} | "
            f"{peer.seconds / ours.seconds:.1f} | {peer.mib:.0f} | {ours.mib:.0f}"
        )

    def diffing(self) -> None:
        # h5diff is at its best on one contiguous dataset, with equal values and no tolerance.
        values = np.random.default_rng(0).standard_normal(125_000_000, dtype="f4")
        for name in ("flat_a.h5", "flat_b.h5"):
            with h5py.File(self.folder / name, "w") as file:
                file["values"] = values
        rows = []
        for title, run in (("one run", "run"), ("separate runs", "")):
            for name in ("a.h5", "b.h5"):
                self.write("dump", "mixed", 838, name, run)
            rows.append(self.diffing_row(f"{MIXED}, {title}", "a.h5", "b.h5"))
        lenet = ROOT / "fixtures/scenarios/lenet.toml"
        self.run(self.build / "qparity", "run", lenet, "--steps", 2090, "--out", "o")
        rows.append(self.diffing_row("`qparity run` on LeNet", "o/eager.h5", "o/static.h5"))
        table(
            "Diffing | MB each | h5diff s | `diff` s | h5diff / `diff` | h5diff MiB | `diff` MiB",
            rows,
        )

    def steps_row(self, title: str, workload: str, steps: int) -> str:
        (dump,) = best(3, lambda: self.write("dump", workload, steps, run="run"))
        (diff,) = best(3, lambda: self.diff(b="a.h5"))
        return (
            f"{title} | {steps:,} | {dump.appending:.2f} | {dump.closing:.2f} | {dump.mib:.0f} | "
            f"{diff.seconds:.2f} | {diff.mib:.0f}"
        )

    def steps(self) -> None:
        workloads = (("LeNet", "lenet"), ("LeNet, with bounds that come and go", "bounds"))
        table(
            "Scale | Steps | `Append` s | `Close` s | Writer MiB | `diff` s | `diff` MiB",
            [self.steps_row(*each, steps) for each in workloads for steps in (1000, 10_000)],
        )

    def huge(self) -> None:
        steps = 17_500
        raw = self.write("raw", "mixed", steps)
        with (self.folder / "a.h5").open("rb") as bare:
            # The step's last tensor has 44 elements, and every step has the same values.
            bare.seek(-44 * 4, 2)
            last = np.frombuffer(bare.read(), "f4")
        dump = self.write("dump", "mixed", steps, run="run")
        self.write("dump", "mixed", steps, "b.h5", "run")
        start = time.perf_counter()
        with h5py.File(self.folder / "a.h5") as file:
            history = file["layer19/tensor2"][:]
        opening = time.perf_counter() - start
        np.testing.assert_array_equal(history, np.tile(last, (steps, 1)))
        diff = self.diff()
        table(
            "GB | `write()` s | Dump s | Writer MiB | A history in h5py s | `diff` s | `diff` MiB",
            [
                f"{self.megabytes() / 1000:.1f} | {raw.seconds:.1f} | {dump.seconds:.1f} | "
                f"{dump.mib:.0f} | {opening:.2f} | {diff.seconds:.1f} | {diff.mib:.0f}"
            ],
        )


def main() -> None:
    parts = {"write": Bench.writing, "diff": Bench.diffing, "steps": Bench.steps}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="all by default; none with --huge")
    parser.add_argument("--huge", action="store_true", help="two dumps of over 10 GB")
    parser.add_argument("--build", type=Path, default=BUILD)
    parser.add_argument("--folder", type=Path, help="where the files go for the while")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    if missing := [tool for tool in ("time", "h5diff") if shutil.which(tool) is None]:
        parser.error(f"install {' and '.join(missing)}")
    chosen = [parts[name] for name in arguments.parts or ([] if arguments.huge else parts)]
    for part in chosen + ([Bench.huge] if arguments.huge else []):
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            part(Bench(arguments.build.resolve(), Path(folder).resolve(), arguments.repeats))


if __name__ == "__main__":
    main()
