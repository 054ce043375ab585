"""The `parity` fixture: qparity.check, which fails the test unless the sides agree."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

import qparity
from qparity._folder import remove_check
from qparity._ranks import world

_IGNORE = "# qparity's dumps hold weights, batches and source code.\n*\n"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("qparity").addoption(
        "--parity-out",
        default="runs/pytest",
        metavar="DIR",
        help="where the dumps of failed parity checks are kept (default: %(default)s)",
    )


def _hide_from_git(folder: Path) -> None:
    """In the test's own folder, since the one around it may hold the user's files."""
    folder.mkdir(parents=True, exist_ok=True)
    if not os.path.lexists(ignore := folder / ".gitignore"):
        ignore.write_text(_IGNORE)


def _tidy(folder: Path) -> None:
    """Leaves no trace if there is no dump to hide."""
    ignore = folder / ".gitignore"
    if not any(folder.rglob("*.h5")) and ignore.is_file() and ignore.read_text() == _IGNORE:
        ignore.unlink()
        remove_check(folder)


def _parity(request: pytest.FixtureRequest) -> Callable[..., qparity.Result]:
    """Calls qparity.check, and fails with its verdict unless the sides agree."""
    # Named after the test alone, so that parallel workers never meet and a rerun finds its place.
    digest = hashlib.sha256(request.node.nodeid.encode()).hexdigest()[:8]
    name = re.sub(r"[^\w.-]+", "-", request.node.name)[:80].strip("-")
    start = request.config.invocation_params.dir
    home = Path(start, request.config.getoption("--parity-out"))
    calls = 0

    def check(*args: Any, **options: Any) -> qparity.Result:
        __tracebackhide__ = True
        nonlocal calls
        calls += 1
        folder = home / f"{name}-{digest}{'' if calls == 1 else f'-{calls}'}"
        ours = options.get("out") is None
        # Each rank looks after its own, since another may still be writing.
        own = folder if (rank := world.own_rank()) is None else folder / f"rank{rank}"
        if ours:
            _hide_from_git(own)
        try:
            result = qparity.check(*args, **{**options, "out": folder if ours else options["out"]})
            if ours and result.verdict == "agree" and result.out is not None:
                remove_check(result.out)
                result.out = None
        finally:
            if ours:
                _tidy(own)
        if result.verdict != "agree":
            # The message goes into JUnit files, which leave this machine.
            kept = os.path.join(".", os.path.relpath(str(result.out), start))
            text = str(result)
            if os.path.isabs(str(result.out)):
                text = text.replace(str(result.out), kept)
            pytest.fail(f"{text}\n\nThe dumps are in {kept}", pytrace=False)
        return result

    return check


parity = pytest.fixture(name="parity")(_parity)
