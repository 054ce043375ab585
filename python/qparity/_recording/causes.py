"""Asks the hypotheses that need nothing of the leader's modules, and names the sides."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping

from qparity import _native
from qparity._arrays import Array, shaped_like
from qparity._calls.difference import SIDES, Difference
from qparity._causes import explain, gradients, state
from qparity._causes.case import Case
from qparity._frameworks.side import Side
from qparity._module_trace import Trace
from qparity._pairing import Pairing
from qparity._quantizers.audit import SideRun
from qparity._recording.bounds import DUMP, LIVE
from qparity._recording.following import Following
from qparity._recording.leader import SETTINGS, LeaderStep
from qparity._recording.taps import Taken
from qparity._row import Row

_HYPOTHESES = (
    state.mode,
    state.widened_range,
    state.norm_momentum,
    state.moving_rate,
    state.stale_scale,
    gradients.gradient,
    state.scale_formula,
)


def side_runs(
    side: Side,
    pairing: Pairing,
    taps: Following,
    taken: list[Taken],
    step: LeaderStep,
    before: Mapping[str, Array],
) -> list[SideRun]:
    """The follower's modules stand for the leader's too, in the modes that those had."""
    theirs, apart = step.values, step.texts.get(SETTINGS, {}).get("other_mode", ())
    # State goes by its value after the forward pass, if it has one there.
    named = {each.entry.key.partition("@")[0]: each for each in taken if "@after" in each.entry.key}
    named |= {each.entry.key: each for each in taken if "@" not in each.entry.key} | taps.borders
    shared = {key: each for key, each in named.items() if each.entry.key in theirs}
    leaders = {key: shaped_like(theirs[t.entry.key], t.value) for key, t in shared.items()}
    entries = {key: each.entry for key, each in shared.items()}
    start = {key: before[key] for key in side.tensors() if key in before}
    found = []
    for role, values in ((DUMP, leaders), (LIVE, {key: t.value for key, t in shared.items()})):
        stand_in = copy.copy(side)
        stand_in.name = SIDES[role]
        trace = Trace(values, leaders, entries, taps.counts)
        found.append(SideRun(stand_in, role, pairing, start, trace))
    for path, module in found[LIVE].modules.items():
        if module.training != (training := side.root.training != (path in apart)):
            twin = found[DUMP].modules[path] = object.__new__(type(module))
            vars(twin).update(vars(module), training=training)
    return found


def add_cause(found: Difference, runs: list[SideRun], step: int, training: bool) -> None:
    finding, blame, pair = found.finding, found.blame, found.pair
    if pair is None:
        return
    side, reason = finding.side, finding.side_reason
    finding.explanation = "no hypothesis explains the numbers"
    key = pair.key.partition("@")[0]
    own, other = (each.trace.values.get(key) for each in runs)
    if pair.fits and not pair.same and own is not None and other is not None:
        case = Case(key, Row(pair.entry, (own, other)), runs, step, training, blame.constants)
        explain(case, finding, _HYPOTHESES)
    if side or not finding.side:
        finding.side = side
        finding.side_reason = (
            reason or "each side computes its own calls correctly, but they differ"
        )
    if not finding.cause and blame.explanation:
        finding.cause, finding.explanation = blame.cause, blame.explanation


def name_sides(finding: _native.Finding, names: tuple[str, str]) -> None:
    """In place of the judge's words for them."""

    def renamed(text: str) -> str:
        words = rf"(?<![\w./])({'|'.join(SIDES)})(?![\w./])"
        return re.sub(words, lambda match: names[SIDES.index(match[0])], text)

    finding.side, finding.detail = renamed(finding.side), renamed(finding.detail)
    finding.explanation = renamed(finding.explanation)
