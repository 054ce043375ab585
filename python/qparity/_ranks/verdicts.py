"""One verdict of those of all the ranks."""

from __future__ import annotations

import dataclasses

from qparity import _native
from qparity._calls.coverage import some


@dataclasses.dataclass
class Told:
    stored: str
    near_ties: int
    # Of each finding: its step, and its place in that.
    moments: list[tuple[int, float]]


def told(verdict: _native.Verdict, moments: list[tuple[int, float]]) -> Told:
    return Told(verdict.stored(), verdict.near_ties, moments)


def _place(finding: _native.Finding) -> tuple[str, str]:
    return finding.layer, finding.tensor


def joined(ranks: list[Told], keep_going: bool) -> _native.Verdict:
    """A fault soon reaches every rank, so the earliest finding counts, and then the lowest rank."""
    verdicts = [_native.read_verdict(each.stored) for each in ranks]
    timed = [
        (moment, rank, finding)
        for rank, (each, verdict) in enumerate(zip(ranks, verdicts, strict=True))
        for moment, finding in zip(each.moments, [verdict.first, *verdict.later], strict=False)
        if finding is not None
    ]
    timed.sort(key=lambda each: each[:2])
    places: dict[tuple[str, str], _native.Finding] = {}
    for _, _, finding in timed if keep_going else timed[:1]:
        places.setdefault(_place(finding), finding)
    whole = _native.read_verdict(ranks[timed[0][1] if timed else 0].stored)
    findings = list(places.values())
    whole.first, whole.later = next(iter(findings), None), findings[1:]
    whole.compared = sum(each.compared for each in verdicts)
    whole.near_ties = sum(each.near_ties for each in ranks)
    reasons = [each.reason for each in verdicts]
    rank = next((rank for rank, each in enumerate(reasons) if each), 0)
    reason = reasons[0] if len(set(reasons)) == 1 else f"on rank {rank}, {reasons[rank]}"
    whole.reason = "" if findings else reason
    if alike := [str(r) for _, r, each in timed if _place(each) == _place(timed[0][2])][1:]:
        others = f"rank {alike[0]} has" if len(alike) == 1 else f"ranks {some(alike)} have"
        whole.note(f"{others} a difference in the same tensor")
    for note in (note for each in verdicts for note in each.notes):
        whole.note(note)
    return whole
