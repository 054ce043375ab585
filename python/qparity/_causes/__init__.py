"""Why two modules differ, where the referee has no formula to ask. The ids are docs/causes.md's.

Each hypothesis is tested against the recorded numbers, and the modules' attributes come last.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable

import numpy as np

from qparity import _native
from qparity._causes import gradients, modules, state
from qparity._causes.case import Case, Cause
from qparity._keys import parent_of
from qparity._native import Phase
from qparity._quantizers.audit import consult
from qparity._row import ABSENT


def _referee(case: Case) -> Cause | None:
    if case.phase in (Phase.START, Phase.END) or not case.is_own:
        return None
    found = consult(case.side_runs, case.layer) or consult(case.side_runs, parent_of(case.layer))
    if found is None:
        return None
    return Cause(found.cause, found.explanation, case.names.index(found.side))


_HYPOTHESES = (
    state.start,
    state.trained_statistic,
    modules.hooks,
    modules.bypassed,
    modules.merged_calls,
    state.mode,
    _referee,
    state.widened_range,
    state.norm_momentum,
    state.recomputed,
    state.moving_rate,
    state.stale_scale,
    gradients.gradient,
    modules.attributes,
    modules.kept_outside_the_checkpoint,
    state.scale_formula,
)


def explain(
    case: Case,
    finding: _native.Finding,
    hypotheses: Iterable[Callable[[Case], Cause | None]] = _HYPOTHESES,
) -> None:
    """Sets the finding's side, cause and explanation."""
    finding.explanation = "no hypothesis explains the numbers"
    finding.side_reason = "the numbers do not say which side follows the intended formula"
    if (side := case.lone(lambda value: value is ABSENT)) is not None:
        finding.explanation = f"{case.names[side]} returns nothing under this name"
        return
    for hypothesis in hypotheses:
        cause = None
        # A hypothesis does not hold for tensors whose shapes do not fit it.
        with np.errstate(all="ignore"), contextlib.suppress(ValueError):
            cause = hypothesis(case)
        if cause is None:
            continue
        if cause.side is not None and not finding.side:
            finding.side = case.names[cause.side]
            finding.side_reason = (
                f"the float64 referee agrees with {case.names[1 - cause.side]}"
                if hypothesis is _referee
                else "the cause is its own"
            )
        finding.cause, finding.explanation = cause.id, cause.explanation
        if cause.id:
            return
