"""Runs the timings of docs/measurements.md, each in a process of its own, and prints tables."""

import argparse
import subprocess
import sys
from pathlib import Path

from timing import BUILD, ROOT

PARTS = [
    "quantizers",
    "low_bit",
    "training",
    "dumps",
    "python_package",
    "calls",
    "compiled",
    "scale",
]
PROGRAMS = ["qparity", "quantizer_bench", "training_bench", "dump_speed"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; all by default")
    parts = parser.parse_args().parts or PARTS
    if not set(parts) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    configure = ["cmake", "-S", str(ROOT), "-B", str(BUILD), "-DQPARITY_BUILD_BENCHMARKS=ON"]
    for command in (configure, [str(ROOT / "scripts/build"), *PROGRAMS]):
        subprocess.run(command, stdout=sys.stderr, check=True)
    for part in parts:
        print(f"## {part}\n", flush=True)
        subprocess.run([sys.executable, Path(__file__).with_name(f"{part}.py")], check=True)


if __name__ == "__main__":
    main()
