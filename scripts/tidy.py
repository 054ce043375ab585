"""Runs clang-tidy on C++ sources, a folder at a time.

Most of clang-tidy's time goes to the headers that a folder's files share, so they are checked as
one unit. A unit that does not compile, as when two files use one private name, is halved.

Usage: python3 scripts/tidy.py BUILD_FOLDER SOURCE...
"""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

GCC_ONLY = r" -(fvect-cost-model=\S+|fno-reorder-blocks-and-partition)"


def write_database(build: Path) -> tuple[Path, set[Path]]:
    """The build's compile commands without the options that only GCC has, and their sources."""
    text = re.sub(GCC_ONLY, "", (build / "compile_commands.json").read_text())
    folder = build / "lint"
    folder.mkdir(exist_ok=True)
    (folder / "compile_commands.json").write_text(text)
    return folder, {Path(command["file"]).resolve() for command in json.loads(text)}


def must_stand_alone(source: Path) -> bool:
    """Programs, and Highway's sources, which include themselves once for each target."""
    return (
        re.search(r"^int main\(|HWY_TARGET_INCLUDE|BENCHMARK_MAIN", source.read_text(), re.M)
        is not None
    )


def complaints(database: Path, unit: list[Path]) -> str:
    """What clang-tidy objects to; empty if it passes."""
    command = ["clang-tidy", f"-p={database}", "--quiet", str(unit[0])]
    command += ["--extra-arg=-Wno-unknown-warning-option"]
    command += [f"--extra-arg=-include{source}" for source in unit[1:]]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == 0:
        return ""
    if len(unit) > 1 and "[clang-diagnostic-error]" in done.stdout:
        half = len(unit) // 2
        return complaints(database, unit[:half]) + complaints(database, unit[half:])
    return done.stdout or f"{unit[0]}: clang-tidy failed\n{done.stderr}"


def main() -> int:
    database, built = write_database(Path(sys.argv[1]))
    units: dict[Path, list[Path]] = defaultdict(list)
    failed = False
    for source in (Path(name).resolve() for name in sys.argv[2:]):
        if source in built:
            units[source if must_stand_alone(source) else source.parent].append(source)
        else:
            print(f"{source}: no target compiles it, so it cannot be checked; add it to one")
            failed = True
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for text in pool.map(lambda unit: complaints(database, unit), units.values()):
            print(text, end="", flush=True)
            failed |= bool(text)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
