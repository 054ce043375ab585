"""What a step has tested, and what it could not."""

from __future__ import annotations

from qparity._calls import arrays, rows
from qparity._calls.coverage import Seen, some
from qparity._calls.doubts import lone_state
from qparity._calls.findings import Findings
from qparity._calls.judge import Memory
from qparity._calls.review import Review
from qparity._calls.tally import Tally
from qparity._keys import layer_of
from qparity._native import Phase
from qparity._pairing import FOLLOWER
from qparity._quantizers.audit import SideRun
from qparity._trace import ELSEWHERE, Run


def take_stock(review: Review, runs: list[Run], findings: Findings, seen: Seen) -> None:
    verdict, run, own = findings.verdict, runs[FOLLOWER], review.side_runs[FOLLOWER]
    passes = [
        pair
        for pair in review.pairs
        if pair.entry.phase in (Phase.FORWARD, Phase.BACKWARD) and not pair.point.given
    ]
    if not any(pair.point.required for pair in passes) and not _has_trained(own, run):
        verdict.reason = "the models return nothing to compare; return tensors, or give a loss"
    passes = [pair for pair in passes if pair.fits]
    keys = {pair.key for pair in passes}
    outputs = [key for key in own.trace.outputs if key in keys or not any(r.flat for r in runs)]
    seen.blanks.see(verdict.steps, [rows.glimpse(pair) for pair in passes], outputs)
    seen.modules |= {layer_of(pair.key) for pair in passes} & run.counts.keys()
    # A graph has no borders, and stands for every module that the other side calls.
    seen.modules |= run.counts.keys() if any(each.flat for each in runs) else set()
    leaves = {path for path, module in own.modules.items() if not [*module.children()]}
    seen.never_called = (leaves if seen.never_called is None else seen.never_called) - {*run.counts}
    if not seen.gradients_compared:
        gradients = [pair for pair in passes if pair.entry.phase == Phase.BACKWARD]
        seen.gradients_compared = any(each.value(FOLLOWER).any() for each in gradients)
        # A step that updates by hand shows its gradients in the weights alone.
        seen.gradients_compared |= not gradients and _has_trained(own, run)
    copies = {point.ref.version: point for point in run.copies if point.ref is not None}
    for before, _ in (each for call in run.calls for each in call.written) if copies else ():
        if (point := copies.get(before.version)) is not None:
            key = f"{point.owner}/{point.name}"
            findings.cannot_test(key, f"the reference went on from a copy of {key}, and changed it")
    paired = {id(point) for pair in review.pairs for point in pair.points}
    outside = (point for each in runs for point in each.points if point.owner == ELSEWHERE)
    seen.lone_tensors_outside |= any(id(point) not in paired for point in outside)
    for side_run, each in zip(review.side_runs, runs, strict=True):
        _doubt_lone_state(side_run, each, findings)


def _doubt_lone_state(side_run: SideRun, run: Run, findings: Findings) -> None:
    if not (keys := side_run.pairing.unpaired[side_run.role]):
        return
    changed = _changed(run, set(keys))
    for key, reason in lone_state(side_run.side, keys, _has_backward(run), changed.__contains__):
        findings.cannot_test(key, reason)
    if astray := sorted(changed & _trained(side_run)) if run.updates else ():
        findings.verdict.reason = (
            f"the passes agreed, but {astray[0]} is trained and has no counterpart, so the models "
            "cannot start another step from one state; keep it alike in both models"
        )


def _trained(side_run: SideRun) -> set[str]:
    side = side_run.side
    return {key for key, each in side.tensors().items() if side.needs_gradient(each)}


def _has_backward(run: Run) -> bool:
    return any(call.place.phase == Phase.BACKWARD for call in run.calls)


def _has_trained(side_run: SideRun, run: Run) -> bool:
    return _has_backward(run) and bool(_changed(run, _trained(side_run)))


def _changed(run: Run, keys: set[str]) -> set[str]:
    """Those of these parameters and buffers that the step has moved."""
    points = {(each.owner, each.name): each for each in run.points if each.owner in keys}
    changed = set()
    for key in keys:
        if (key, "@before") in points and (key, "@after") in points:
            before, after = points[key, "@before"], points[key, "@after"]
            if before.dtype() != after.dtype() or not arrays.same_bits(
                before.value(), after.value()
            ):
                changed.add(key)
    return changed


def lines_on_meaning(memory: Memory) -> list[tuple[str, str]]:
    lines = []
    if replayed := sorted(memory.replayed - memory.opaque.keys()):
        lines.append(("meaning", f"the calls differ in {some(replayed)}, and agree in float64"))
    for why in dict.fromkeys(memory.opaque.values()):
        layers = some([layer for layer, each in memory.opaque.items() if each == why])
        lines.append(("opaque", f"{layers}: held only to measured noise, since {why}"))
    return lines or [("meaning", "the sides make the same calls, if perhaps in other types")]


def lines_on_compiling(tally: Tally) -> list[tuple[str, str]]:
    if not tally.compiled_ops:
        return []
    words = f"{tally.compiled_ops} forward ops ran in graphs, and {tally.eager_ops.total()} eagerly"
    layers = [layer for layer, _ in tally.eager_ops.most_common()]
    return [("compiled", words + (f": in {some(layers)}" if layers else ""))]
