"""What a check of a deployed model keeps of each batch: in its dumps, and for Result.debug."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from qparity import _native, _progress
from qparity._debug import Evidence
from qparity._deployed.runner import Runner
from qparity._journal import Journal, origin
from qparity._row import Row
from qparity._thinning import AGREEING, DIVERGING, IN_MEMORY, thinned


class Keeper:
    def __init__(
        self, folder: Path | None, runners: list[Runner], rules: _native.Rules, everything: bool
    ) -> None:
        """`runners` are the reference and the candidate."""
        self.everything = everything
        self.evidence = Evidence()
        headers = {each.name: origin(each.framework, each.device) for each in runners}
        self.journal = None if folder is None else Journal(folder, headers, rules, everything)

    def keep(self, step: int, rows: Callable[[], list[Row]], found: list[_native.Finding]) -> None:
        journal = self.journal
        if journal is None and (not found or self.evidence.step):
            return
        _progress.stage("storing")
        budget = IN_MEMORY if journal is None else DIVERGING if found else AGREEING
        wanted = [name for each in found for name in (each.layer, each.tensor)]
        tensors = thinned(
            rows(),
            [[], []],
            bool(found),
            None if self.everything else budget,
            wanted,
            bool(journal),
        )
        if journal is None:
            copies = [[(key, array.copy(), dtype) for key, array, dtype in own] for own in tensors]
            self.evidence.step = step, False, copies
        else:
            journal.append(step, False, tensors)

    def close(self, verdict: _native.Verdict, summary: list[tuple[str, str]]) -> None:
        self.evidence.verdict = verdict.stored()
        if self.journal is not None:
            audit = _native.Verdict()
            audit.reason = (
                "a deployed model is held to the trained one, and neither is judged alone"
            )
            self.journal.close(verdict, [audit, audit], summary)
            self.evidence.run_id = self.journal.run_id
