"""Who brought a difference in meaning into a compiled side: its author, or a compiler's stage."""

from __future__ import annotations

from collections.abc import Callable

from qparity import _native
from qparity._calls.difference import SIDES, Difference
from qparity._native import Phase
from qparity._quantizers.audit import SideRun
from qparity._trace import Call, Origin, Run, Version

# Gives the findings of the same step with the compiler off, or None if it cannot be taken again.
Uncompiled = Callable[[], list[_native.Finding] | None]
GUARDS, CAPTURE = "Dynamo's guards", "Dynamo's capture"


def attribute(
    found: Difference, run: Run, side_run: SideRun, uncompiled: Uncompiled, changed: bool
) -> None:
    """`changed` says whether the other side has made other calls than in its last step."""
    finding, compiler, name = found.finding, run.compiler, SIDES[side_run.role]
    assert compiler is not None
    if finding.side and finding.side != name and not found.replayed and any(found.blame.calls):
        return
    plain = uncompiled() if run.flat and found.entry.phase != Phase.END else None
    twins = [each for each in plain or () if each.layer == finding.layer]
    twins += [each for each in plain or () if each.tensor == finding.tensor]
    if twins:
        if twins[0].cause or not finding.cause:
            finding.cause, finding.explanation = twins[0].cause, twins[0].explanation
            finding.side, finding.side_reason = twins[0].side, twins[0].side_reason
        if not finding.side:
            finding.side_reason = "the models differ without the compiler too"
        return
    calls = [each for each in found.blame.calls if each is not None]
    if not run.flat and not compiler.has_made(found.inputs):
        return
    staged = compiler.name_stage(finding, calls)
    if not staged and plain != []:
        return
    finding.side = name
    finding.side_reason = "the sides agree without the compiler"
    if plain != []:
        finding.side_reason = "the compiler has changed what its graph means"
    if _draws_again(found, run):
        finding.cause = "mask-redrawn"
        finding.explanation = f"{name}'s backward pass draws its random numbers anew"
    if staged or not found.replayed:
        return
    module = None if compiler.has_captured() else side_run.module(finding.layer)
    late = [] if module is None else compiler.late_hooks(module, found.entry.phase)
    if hooks := ", ".join(getattr(each, "__name__", type(each).__name__) for each in late):
        finding.cause = "hook-lost"
        finding.explanation = f"{name}'s compiled code never calls the hook {hooks}"
        finding.compiler_pass = GUARDS
        finding.pass_reason = "the code was compiled without the hook, and is still taken as valid"
        finding.pass_reason += compiler.guards_hooks(found.entry.phase)
    elif compiler.has_captured() and staged is not None and not _escapes_trials(found):
        finding.compiler_pass = CAPTURE
        finding.pass_reason = "the back end keeps the meaning of each graph that it was given"
    elif changed and not compiler.has_captured():
        finding.compiler_pass = GUARDS
        finding.pass_reason = "the model's calls have changed, and nothing was compiled anew"
    elif staged is None:
        finding.compiler_pass = "a stage before lowering"
        finding.pass_reason = (
            "the kernels compute their graph, and the stages could not be tried, as for a model "
            "that was compiled before the check; call torch.compiler.reset() first"
        )


def _escapes_trials(found: Difference) -> bool:
    """A trial of the stages gives all draws the same numbers, and may miss a meant cast."""
    drawn = any(isinstance(each, Version) and each.draw for each in found.inputs)
    return drawn or any(isinstance(each, Call) and each.quantizes for each in found.inputs)


def _draws_again(found: Difference, run: Run) -> bool:
    drawn = {
        v for v in found.inputs if isinstance(v, Version) and v.origin == Origin.DRAWN and v.draw
    }
    phases = [call.place.phase for call in run.calls if not drawn.isdisjoint(call.reads)]
    return set(phases) == {Phase.BACKWARD}
