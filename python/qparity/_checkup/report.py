"""What a checkup gives back."""

from __future__ import annotations

import html
from typing import Any, Literal

from qparity._result import Result

_ROW = 100


class Report:
    """A result for each check. Printing it gives a row for each, and then what was found."""

    results: dict[str, Result]
    """By the check's name, in the order asked for."""
    verdict: Literal["agree", "diverge", "inconclusive"]
    """It diverges if any check does, and agrees only if all do."""

    def __init__(self, done: dict[str, tuple[Result, str]]) -> None:
        """`done` has each result with what it has covered."""
        self.results = {name: result for name, (result, _) in done.items()}
        self._summaries = {name: summary for name, (_, summary) in done.items()}
        verdicts = {each.verdict for each in self.results.values()}
        self.verdict = "agree" if verdicts == {"agree"} else "inconclusive"
        if "diverge" in verdicts:
            self.verdict = "diverge"

    def assert_agree(self) -> None:
        """Raises AssertionError, with the report as its message, unless every check agrees."""
        __tracebackhide__ = True
        if not self:
            raise AssertionError(repr(self))

    def to_dict(self) -> dict[str, Any]:
        results = {name: each.to_dict() for name, each in self.results.items()}
        return {"verdict": self.verdict, "results": results}

    def __bool__(self) -> bool:
        """True only if every check agrees, so that `assert report` cannot pass by mistake."""
        return self.verdict == "agree"

    def _row(self, name: str) -> str:
        result, words = self.results[name], self._summaries[name]
        if (first := result.first) is not None:
            more = len(result.findings) - 1
            words = first.tensor + f" [{first.cause}]" * bool(first.cause)
            words += f", and {more} more" * bool(more)
        row = f"  {name:<10}  {result.verdict.upper():<12}  {result.reason or words}"
        return row if len(row) <= _ROW or result.first else row[: _ROW - 3] + "..."

    def __repr__(self) -> str:
        agreed = sum(map(bool, self.results.values()))
        headline = f"{self.verdict.upper()}: {agreed} of {len(self.results)} checks agree"
        found = [f"{name}: {each!r}" for name, each in self.results.items() if not each]
        return "\n\n".join([headline, "\n".join(map(self._row, self.results)), *found])

    def _repr_html_(self) -> str:
        return f'<pre style="white-space:pre-wrap">{html.escape(repr(self))}</pre>'
