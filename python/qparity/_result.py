"""What a comparison gives back."""

from __future__ import annotations

import dataclasses
import html
import json
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from qparity import _debug, _native
from qparity._keys import ROOT, escaped, unescaped


@dataclasses.dataclass(frozen=True)
class Finding:
    """A difference that nothing excuses."""

    step: int
    layer: str
    """As in named_modules(), so the model itself is ""."""
    tensor: str
    side: str | None
    """The wrong side's name, "both", or None if that is unknown."""
    cause: str | None
    """A stable id, or None if no hypothesis explains the numbers."""
    explanation: str | None
    op: str | None = None
    """Such as "aten.floor": the wrong side's call, or else the candidate's."""
    source: str | None = None
    """Such as "model.py:41": your own line that made the call."""
    compiler_pass: str | None = None
    """The compiler's stage or pass that brings the fault in, such as "partitioner"."""
    rank: int | None = None
    """For a candidate in several processes: the one that shows it."""


@dataclasses.dataclass(frozen=True)
class Layer:
    """How a layer of a deployed model stands to the trained one, on equal inputs. Each figure is
    that of the layer's worst tensor."""

    layer: str
    levels_off: float
    """The share of levels that differ, from 0 to 1. It is 0 if the layer is not `quantized`."""
    sqnr_db: float
    """The trained values' power over that of the difference; infinite if there is none."""
    quantized: bool


def _layer_name(stored: str) -> str:
    return "" if stored == ROOT else unescaped(stored)


def _layer(fields: dict[str, Any]) -> Layer:
    figures = float(fields["levels_off"]), float(fields["sqnr_db"]), fields["quantized"]
    return Layer(_layer_name(fields["layer"]), *figures)


def _finding(fields: dict[str, Any]) -> Finding:
    fields = {"rank": None, **fields, "compiler_pass": fields["pass"]}
    values = {field.name: fields[field.name] for field in dataclasses.fields(Finding)}
    values["layer"] = _layer_name(fields["layer"])
    return Finding(**{**values, "tensor": unescaped(fields["tensor"])})


class Result:
    """A verdict. Printing it gives the text that the command prints."""

    verdict: Literal["agree", "diverge", "inconclusive"]
    first: Finding | None
    findings: list[Finding]
    """The first, and with keep_going each later one that does not follow from an earlier."""
    layers: list[Layer]
    """For a deployed model, in running order. Otherwise it is empty."""
    steps: int
    """With the diverging step."""
    compared: int
    """How many tensors."""
    near_ties: int
    """Values that the sides rounded to different levels, each within rounding error of a tie."""
    reason: str | None
    """Why the verdict is inconclusive."""
    notes: list[str]
    out: Path | None
    """The folder that holds the dumps."""

    def __init__(
        self,
        verdict: _native.Verdict,
        out: Path | None = None,
        lines: Sequence[tuple[str, str]] = (),
        by_layer: bool = True,
        evidence: _debug.Evidence | None = None,
    ) -> None:
        """`by_layer` says whether to suggest a rule that accepts the finding's layer and cause."""
        verdict.conclude()
        self._json = verdict.json()
        fields = self.to_dict()
        self.verdict = fields["verdict"]
        self.steps = fields["steps"]
        self.compared = fields["compared"]
        self.near_ties = fields["near_ties"]
        self.reason = fields["reason"]
        self.notes = fields["notes"]
        self.out = out
        self._evidence, self._start = evidence or _debug.Evidence(), Path.cwd() if out else Path()
        self.findings = [_finding(each) for each in fields["findings"]]
        self.first = next(iter(self.findings), None)
        self.layers = [_layer(each) for each in fields.get("layers", ())]
        command = ""
        if first := fields["first"]:
            layer = first["layer"]
            if out is not None:
                step = str(first["step"])
                out = out.with_name(f"rank{first['rank']}") if "rank" in first else out
                folder = f"./{out}" if str(out).startswith("-") else str(out)
                command = shlex.join(["qparity", "debug", folder, "--layer", layer, "--step", step])
        text = verdict.text(list(lines), command).rstrip()
        rule = ""
        # Values are adopted at a module's borders, so its state would carry over into its output.
        if first and by_layer and first["phase"] != "observe":
            accept = {f"{first['layer']}[{first['cause']}]": "REASON"}
            rule = f"\n  if meant accept={json.dumps(accept, ensure_ascii=False)}"
        # The command's way to say it is a flag.
        self._text = re.sub(r"\n  if meant --accept\s.*", lambda _: rule, text)

    def assert_agree(self) -> None:
        """Raises AssertionError, with the verdict as its message, unless the sides agree."""
        __tracebackhide__ = True
        if self.verdict != "agree":
            raise AssertionError(self._text)

    def debug(self, commands: Iterable[str] | str | None = None, layer: str | None = None) -> None:
        """Opens `qparity debug` on this check, where `set` and `take` can make its calls again.

        Args:
            commands: Lines to run, in place of those that you type.
            layer: As --layer.
        """
        lines = commands.splitlines() if isinstance(commands, str) else commands
        folder = self.out and (self.out if self._start == Path.cwd() else self._start / self.out)
        _debug.debug(folder, self._evidence, lines, layer and escaped(layer))

    def to_dict(self) -> dict[str, Any]:
        """The verdict as the command's --json prints it."""
        return dict(json.loads(self._json))

    def __bool__(self) -> bool:
        """True only if the sides agree, so that `assert result` cannot pass by mistake."""
        return self.verdict == "agree"

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        headline, _, body = self._text.partition("\n\n")
        colour = {"agree": "#1a7f37", "diverge": "#cf222e", "inconclusive": "#9a6700"}[self.verdict]
        return (
            f'<div style="border-left:4px solid {colour};padding:2px 12px">'
            f"<strong>{html.escape(headline)}</strong>"
            f'<pre style="margin:6px 0;white-space:pre-wrap">{html.escape(body)}</pre></div>'
        )
