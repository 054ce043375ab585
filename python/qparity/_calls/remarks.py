"""What can be added to a finding once its cause has been looked for."""

from __future__ import annotations

from qparity._calls.coverage import some
from qparity._calls.difference import SIDES, Blame, Difference
from qparity._keys import LOSS
from qparity._names import Names
from qparity._native import Entry, Phase
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import Call, Run

_ROLES = FOLLOWER, LEADER


def add_remarks(found: Difference, runs: list[Run], names: Names) -> None:
    finding = found.finding
    remarks = [each.remark for each in (found.pair.points if found.pair else ()) if each]
    remarks += _other_settings(found, runs, names)
    remarks += _blame_the_executor(found, runs, names) or _other_places(found, runs)
    finding.explanation = "; ".join(filter(None, [finding.explanation, *remarks]))
    # Where the compiler can be switched off, that has shown whose difference it is.
    compiled = [role for role in _ROLES if runs[role].compiled and not runs[role].compiler]
    in_the_model = found.entry.layer != LOSS and found.entry.phase not in (Phase.START, Phase.END)
    if not finding.side and len(compiled) == 1 and in_the_model and not names.pairing.across:
        finding.side = SIDES[compiled[0]]
        finding.side_reason = "a static program has to do what the dygraph does"
        if runs[compiled[0]].flat:
            finding.side_reason = "a recorded graph has to do what the eager model does"


def _blame_the_executor(found: Difference, runs: list[Run], names: Names) -> list[str]:
    """If the stretch holds a result that a program's own calls do not give."""
    layers = {call.place.layer for call in runs[FOLLOWER].calls if call in found.inputs}
    for role in _ROLES:
        for version, call in runs[role].astray.items():
            layer = names.layer(role, call.place.layer) if call else None
            if version in found.inputs or (layer in layers and not found.blame.calls[role]):
                found.finding.side, found.finding.cause = SIDES[role], ""
                found.finding.side_reason = "its value is not what its own calls give"
                found.finding.explanation = ""
                if layer is not None and found.entry.phase == Phase.FORWARD:
                    found.entry = Entry(found.entry.key, layer, found.entry.phase)
                    found.finding.layer = layer
                found.blame = Blame.of(role, call) if call else found.blame
                return [
                    "the executor gives another value than the program's ops do one by one; it may "
                    "have run an op in place, or reused memory that was still needed"
                ]
    return []


def _other_places(found: Difference, runs: list[Run]) -> list[str]:
    """Of a stretch in which the candidate's calls are unseen."""
    if found.pair and any(
        r and r.version in run.loose for r, run in zip(found.pair.refs, runs, strict=True)
    ):
        return ["it may lie earlier in the pass, since the ops give another gradient one by one"]
    if not runs[LEADER].unseen or found.blame.calls[LEADER] or found.finding.cause:
        return []
    calls = (call for call in runs[FOLLOWER].calls if call in found.inputs)
    layers = list({c.place.layer: None for c in calls if c.place.phase == found.entry.phase})
    where = f"in any of {some(layers)}" if len(layers) > 1 else "earlier in the pass"
    return [f"it may lie {where}, since {runs[LEADER].unseen}"]


def _other_settings(found: Difference, runs: list[Run], names: Names) -> list[str]:
    """Of the blamed op, where both sides have it as often in that layer."""
    role = LEADER if found.blame.calls[LEADER] else FOLLOWER
    if (call := found.blame.calls[role]) is None or call.op is None:
        return []

    def kind(role: int, call: Call) -> tuple[object, ...]:
        name = call.name.removesuffix("_")
        return name, call.place.phase, names.layer(role, call.place.layer)

    alike = [
        [c for c in runs[r].calls if kind(r, c) == kind(role, call) and c.dialect.settings(c)]
        for r in _ROLES
    ]
    earlier = sum(each.time <= call.time for each in alike[role])
    if len(alike[FOLLOWER]) != len(alike[LEADER]) or not earlier:
        return []
    twins = [each[earlier - 1] for each in alike]
    own, theirs = (each.dialect.settings(each) for each in twins)
    return [
        f"{name} is {own[name]} in {SIDES[FOLLOWER]} and {theirs[name]} in {SIDES[LEADER]}"
        for name in own
        if theirs.get(name, own[name]) != own[name]
    ]
