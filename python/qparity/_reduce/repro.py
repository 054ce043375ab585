"""Picks the kind of script for a finding, and gives what the dump keeps of it."""

from __future__ import annotations

import contextlib
import re
import sys
import warnings
from typing import Any

from qparity._calls.coverage import counted
from qparity._calls.difference import Difference
from qparity._calls.origin import CAPTURE, GUARDS
from qparity._calls.review import Review
from qparity._calls.stepper import Start
from qparity._evidence.listing import Listing
from qparity._evidence.parting import Parting
from qparity._evidence.trail import blamed
from qparity._reduce import programs
from qparity._reduce.script import Draft, Unwritable
from qparity._reduce.search import Search

_MOST_NUMBERS = 1 << 22
_UNTRACED = "which no trace of calls can replay"
_NO_TRACE = {
    GUARDS: f"the fault lies in when the model is compiled anew, {_UNTRACED}",
    CAPTURE: f"the fault lies in how Dynamo reads your Python, {_UNTRACED}",
}


def reduced(review: Review, listing: Listing | None, stale: bool) -> dict[str, Any]:
    found = review.found[0]
    if listing is None:
        return _none("the sides start from different values, and no call is to blame")
    if any(run.is_part for run in review.runs):
        return _none("the candidate ran on several ranks, and a script runs on one")
    if stale:
        return _none(f"the model has changed since to_static cached its program, {_UNTRACED}")
    if why := _NO_TRACE.get(found.finding.compiler_pass):
        return _none(why)
    role, _ = blamed(found)
    side = review.steppers[role].side
    search = Search(side.to_array)
    starts = [Start(each, False) for each in review.steppers]
    try:
        with warnings.catch_warnings(), contextlib.ExitStack() as stack:
            warnings.simplefilter("ignore")
            note = _search(search, review, listing, found, stack)
            best = search.shrink()
    except Unwritable as error:
        return _none(f"its calls have {error}, which a script cannot spell")
    finally:
        for each in starts:
            each.restore()
    if best is None:
        longer = "a few ops on small tensors" if search.best else "its calls on their own"
        return _none(f"the fault did not show in {longer}")
    best.draft.holds_data |= _spells_data(best.draft, review)
    module = best.draft.spelling.module
    finding = found.finding
    about = ", ".join(filter(None, [finding.call.op, finding.compiler_pass, finding.cause]))
    best.draft.remarks[:0] = [f"Seen with {module} {sys.modules[module].__version__}: {about}"]
    if note:
        # Without it the script would pass, as if the fault had gone.
        advice = f"Replace this line with code that sets up {note}."
        best.draft.settings = [*best.draft.settings, f"sys.exit(print({advice!r}) or 2)"]
        note = f"it was tried with {note}, and exits with 2 until you put that in"
    size = f"{counted(best.draft.ops(), 'op')} on {counted(best.numbers(), 'number')}"
    whose = "taken from the check" if best.holds_data() else "none of them yours"
    return {
        "script": best.text(),
        "holds_data": best.holds_data(),
        "size": f"{size}, {whose}",
        "note": note,
    }


def _spells_data(draft: Draft, review: Review) -> bool:
    """A graph has what item() gave as a constant, and only the calls say where that came from."""
    if not isinstance(draft.candidate, str):
        return False
    calls = ((call, run.leaks) for run in review.runs if run.leaks for call in run.calls)
    data = {abs(each) for call, leaks in calls for each in programs.data_in(call, leaks)}
    code = " ".join(each.partition("#")[0] for each in draft.reference.statements)
    return not data.isdisjoint(map(float, re.findall(r"\b\d+\.?\d*(?:e[-+]?\d+)?", code)))


def _none(why: str) -> dict[str, Any]:
    return {"script": "", "holds_data": False, "note": why}


def _search(
    search: Search, review: Review, listing: Listing, found: Difference, stack: contextlib.ExitStack
) -> str:
    """Gives what else of the user's the script may need."""
    role, _ = blamed(found)
    stepper = review.steppers[role]
    compilers = [each.compiler for each in (review.runs[role], review.runs[1 - role])]
    if found.finding.compiler_pass and (compiler := next(filter(None, compilers), None)):
        calls, real = [*filter(None, found.blame.calls)], listing.sides[role].value
        return stack.enter_context(
            compiler.reducing(found.finding, found.wrong, calls, real, search.shows)
        )
    if found.wrong is not None:
        search.shows(
            programs.against_float64(found.wrong, stepper.spelling, listing.sides[role].read)
        )
        return ""
    parting = listing.partings[0]
    if found.finding.probe:
        # The real values are equal, so the calls that differ are told by what they are.
        key = f"{found.finding.layer}/output"
        pair = next((each for each in review.pairs if each.key == key), None)
        parting = Parting.of(review.graph, pair, _MOST_NUMBERS, by_value=False) if pair else None
    if parting is not None:
        ends = parting.last if found.finding.probe else parting.cut
        leaks = [run.leaks for run in review.runs]
        draft = programs.two_programs(parting, ends, stepper, leaks)
        draft.infinite = found.finding.cause == "infinity-not-clamped"
        search.shows(draft)
    return ""
