"""The debugger of the command, opened from Python."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from qparity import _native
from qparity._arrays import Array
from qparity._calls.difference import SIDES


@dataclasses.dataclass
class Evidence:
    """What a check leaves with its result."""

    verdict: str = ""
    run_id: str = ""
    what_if: Callable[[int, Sequence[_native.CallChange]], Any] | None = None
    # Without dumps: the number of the step that diverged, whether it trained, and its tensors.
    step: tuple[int, bool, list[list[tuple[str, Array, str]]]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A framework's ops do not pickle, so a copy has no what-ifs."""
        return Evidence, (self.verdict, self.run_id, None, self.step)


def debug(
    folder: Path | None, evidence: Evidence, commands: Iterable[str] | None, layer: str | None
) -> None:
    with contextlib.ExitStack() as stack:
        name = str(folder or "this check")
        if folder is None:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="qparity-")))
            _write(folder, evidence)
        elif (
            evidence.run_id and _native.Reader(folder / "reference.h5").run_id() != evidence.run_id
        ):
            raise _native.Error(f"a later check has replaced the dumps in {folder}")
        debugger = _native.Debugger(folder, name, layer, evidence.what_if or _refuse)
        _show(debugger)
        for line in _typed() if commands is None else commands:
            debugger.execute(line, commands is None and sys.stdin.isatty())
            _show(debugger)
            if debugger.ended():
                return


def _refuse(*_: object) -> tuple[None, bool, str]:
    return None, False, "what-ifs work on the calls of a check's own first finding"


def _write(folder: Path, evidence: Evidence) -> None:
    if evidence.step is None:
        raise _native.Error('nothing is stored to step through; give check out= and capture="all"')
    (step, training, tensors), run_id = evidence.step, _native.new_run_id()
    verdict = _native.read_verdict(evidence.verdict)
    for side, own in zip(SIDES, tensors, strict=True):
        writer = _native.Writer(folder / f"{side}.h5", side, run_id, _native.Rules(), {})
        writer.append(step, training, own)
        writer.keep(verdict)
        writer.keep_audit(_native.Verdict(), "")
        writer.close()


def _show(debugger: _native.Debugger) -> None:
    out, errors = debugger.printed()
    print(out, end="", flush=True)
    print(errors, end="", file=sys.stderr, flush=True)


def _typed() -> Iterator[str]:
    while True:
        try:
            yield input("(qparity) " if sys.stdin.isatty() else "")
        except EOFError:
            return
