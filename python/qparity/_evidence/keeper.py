"""Decides what a check keeps of each step: in its dumps, and for Result.debug."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from qparity import _native, _progress
from qparity._calls import arrays
from qparity._calls.review import Review
from qparity._calls.stepper import Mode
from qparity._debug import Evidence
from qparity._errors import first_line
from qparity._evidence.audits import Audit
from qparity._evidence.listing import Listing
from qparity._evidence.scales import computed_scales
from qparity._evidence.what_if import WhatIf
from qparity._frameworks.side import Side
from qparity._journal import Journal, Stored, origin_of, stored, stored_json
from qparity._keys import ROOT, ancestors_of, layer_of, name_of
from qparity._native import Phase
from qparity._pairing import FOLLOWER, LEADER
from qparity._reduce.repro import reduced
from qparity._reduce.staleness import Staleness
from qparity._thinning import AGREEING, DIVERGING, IN_MEMORY, thinned

_log = logging.getLogger("qparity")
# In bytes for each side, for the values of a step's calls.
_CALLS = 64 << 20


class Keeper:
    def __init__(
        self, folder: Path | None, sides: list[Side], rules: _native.Rules, everything: bool
    ) -> None:
        self.everything = everything
        self.evidence = Evidence()
        self._sides = sides
        origins = {side.name: origin_of(side) for side in sides}
        self.journal = None if folder is None else Journal(folder, origins, rules, everything)
        self._audits = [Audit(role, rules) for role in (FOLLOWER, LEADER)]
        self._modules: dict[str, None] = {}
        self._has_finding = False
        self._staleness = Staleness()

    def keep(self, verdict: _native.Verdict, mode: Mode, review: Review) -> None:
        step, found, journal = verdict.steps, review.found, self.journal
        first = bool(found) and not self._has_finding
        self._has_finding |= first
        if journal is None and not first:
            return
        _progress.stage("storing")
        scales: list[list[Stored]] = [[], []]
        listed: list[list[Stored]] = [[], []]
        if journal is not None:
            stale = self._staleness.see(review)
            with arrays.quietly():
                for audit in self._audits:
                    audit.add(step, mode.training, mode.examined, review)
        with _trying(verdict, "the calls"), arrays.quietly():
            listing = None
            if found[0].entry.phase != Phase.START if found else self.everything:
                listing = Listing(review, IN_MEMORY if journal is None else _CALLS)
                listed = listing.stored()
                if first:
                    self.evidence.what_if = WhatIf(step, review, listing)
            if first and journal is not None:
                with _trying(verdict, "a script for `reduce`"):
                    _progress.at("a script for `reduce`")
                    listed[FOLLOWER].append(stored_json("repro", reduced(review, listing, stale)))
        _progress.stage("storing")
        if journal is not None:
            listed[FOLLOWER] += self._order_of_modules(review)
        with _trying(verdict, "the computed scales"), arrays.quietly():
            scales = _scales(review)
        budget = IN_MEMORY if journal is None else DIVERGING if found else AGREEING
        layers = [each.finding.layer for each in found] + [each.entry.key for each in found]
        tensors = thinned(
            review.rows(step, self.everything),
            scales,
            bool(found),
            None if self.everything else budget,
            layers,
            journal is not None,
        )
        tensors = [own + more for own, more in zip(tensors, listed, strict=True)]
        if journal is None:
            copies = [[(key, array.copy(), dtype) for key, array, dtype in own] for own in tensors]
            self.evidence.step = step, mode.training, copies
        else:
            journal.append(step, mode.training, tensors)

    def close(self, verdict: _native.Verdict, summary: list[tuple[str, str]]) -> None:
        self.evidence.verdict = verdict.stored()
        if self.journal is not None:
            self.journal.close(verdict, [each.verdict(verdict) for each in self._audits], summary)
            self.evidence.run_id = self.journal.run_id

    def _order_of_modules(self, review: Review) -> list[Stored]:
        """Whenever one has run that had not before. Those that never run come last."""
        role = min((FOLLOWER, LEADER), key=lambda each: review.runs[each].compiled)
        run, count = review.runs[role], len(self._modules)
        ran = [*run.counts] if not run.flat else [each.place.layer for each in run.calls]
        known = self._sides[FOLLOWER].modules()
        for path in (review.names.layer(role, each) for each in dict.fromkeys(ran)):
            self._modules |= dict.fromkeys(
                each for each in reversed(ancestors_of(path)) if each in known
            )
        if count and count == len(self._modules):
            return []
        self._modules.setdefault(ROOT)
        kinds = [
            (path, type(known[path]).__name__)
            for path in {**self._modules, **known}
            if path in known
        ]
        return [stored_json("modules", kinds)]


def _scales(review: Review) -> list[list[Stored]]:
    state = (each.entry.key for each in review.pairs if each.entry.phase == Phase.OBSERVE)
    buffered = {layer_of(key) for key in state if name_of(key).strip("_") == "scale"}
    found = computed_scales(review.runs, review.names, buffered)
    return [[stored(key, array) for key, array in own.items()] for own in found]


@contextlib.contextmanager
def _trying(verdict: _native.Verdict, what: str) -> Iterator[None]:
    """The verdict is settled, and must not be lost for want of what explains it."""
    try:
        yield
    except Exception as error:
        _log.debug("%s could not be stored", what, exc_info=True)
        reason = first_line(error)
        verdict.note(f"{what} could not be stored ({reason})")
