"""The folder that a check writes to, which may also hold files that are not ours."""

from __future__ import annotations

import json
from pathlib import Path

from qparity import _native
from qparity._result import Result

_DUMPS = ("reference.h5", "candidate.h5")
_VERDICT, _REPORT = "verdict.json", "report.html"


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


def _is_our_verdict(path: Path) -> bool:
    # By its start, as a kill may have cut ours short.
    start = _start_of(path) if path.is_file() else b"?"
    return not start or (start.startswith(b'{"verdict": ') and b'"compared": ' in start)


def require_replaceable(folder: Path) -> None:
    """Raises, and changes nothing, unless every file of a check can be written."""
    for name in _DUMPS:
        _native.check_target(folder / name)
    path = folder / _VERDICT
    if path.exists() and not _is_our_verdict(path):
        raise _native.Error(f"{path} exists, and qparity did not write it; choose another `out`")


def remove_stale_files(folder: Path) -> None:
    """Ours that speak of the dumps which are about to be replaced."""
    verdict, report = folder / _VERDICT, folder / _REPORT
    if _is_our_verdict(verdict):
        verdict.unlink()
    if report.is_file() and _native.REPORT_MARK.encode() in _start_of(report):
        report.unlink()


def write_verdict(folder: Path, result: Result) -> None:
    _native.write_file(folder / _VERDICT, json.dumps(result.to_dict()) + "\n")


def remove_dumps(folder: Path) -> None:
    """And what speaks of them. They have to be replaceable."""
    remove_stale_files(folder)
    for name in _DUMPS:
        (folder / name).unlink(missing_ok=True)


def remove_check(folder: Path) -> None:
    """What a check has just written, and the folder if that was all."""
    remove_dumps(folder)
    if not folder.is_symlink() and not any(folder.iterdir()):
        folder.rmdir()
