"""Keeps the verdict of a check: what was found, what a rule accepts, and what stays in doubt."""

from __future__ import annotations

from typing import Any

from qparity import _interrupts, _native
from qparity._calls.difference import SIDES, Difference
from qparity._keys import layer_of
from qparity._native import Entry, Phase
from qparity._pairing import FOLLOWER, LEADER


class Findings:
    def __init__(self, rules: _native.Rules, keep_going: bool) -> None:
        self.verdict = _native.Verdict()
        self.verdict.sides = SIDES
        self.verdict.list_rules(rules)
        self.rules = rules
        self.keep_going = keep_going
        self.all: list[_native.Finding] = []
        # Why the check cannot pass, though it may go on to a finding.
        self.doubt = ""
        # The places in the code that have been blamed, and what is known to be off in this step.
        self._places: set[Any] = set()
        self._off: set[Any] = set()
        self._training = True

    @property
    def settled(self) -> bool:
        return bool(self.all) and not self.keep_going

    def begin_step(self, training: bool) -> None:
        self._training, self._off = training, set()

    def tolerance(self, entry: Entry) -> tuple[float, float] | None:
        return self.rules.use_tolerance(entry, self.verdict)

    def cannot_compare(self, entry: Entry, reason: str) -> None:
        """Unless the user accepts any difference there."""
        finding = _native.Finding(reason)
        finding.place(self.verdict.steps, self._training)
        finding.layer, finding.tensor = entry.layer, entry.key
        if not self.verdict.accept(self.rules, entry, finding):
            self.doubt = self.doubt or reason

    def cannot_test(self, key: str, reason: str) -> None:
        self.cannot_compare(Entry(key, layer_of(key), Phase.FORWARD), reason)

    def follows(self, found: Difference) -> bool:
        """Whether it comes from a fault that has been found already."""
        causes, places = _causes_of(found), _places_of(found)
        known = self._off & (found.inputs | causes) or self._places & places
        if known:
            self._off |= causes
        return bool(known)

    def add(self, found: Difference) -> bool:
        """False if a rule accepts it."""
        _interrupts.catch_up()
        finding = found.finding
        finding.place(self.verdict.steps, self._training)
        own, theirs = found.blame.calls
        if finding.side == SIDES[FOLLOWER] or theirs is None:
            own, theirs = None, own or theirs
        if theirs is not None:
            finding.call = theirs.site()
        if own is not None and not finding.side:
            finding.other_call = own.site()
        if self.verdict.accept(self.rules, found.entry, finding):
            self.verdict.compared -= 1
            return False
        self.all.append(finding)
        self.verdict.first, self.verdict.later = self.all[0], self.all[1:]
        self._off |= _causes_of(found)
        self._places |= _places_of(found)
        return True


def _causes_of(found: Difference) -> set[Any]:
    """What other differences of the same step may come from."""
    pair = found.pair
    causes: set[Any] = set(filter(None, found.blame.calls))
    if pair is not None and not pair.point.at_border:
        causes |= {pair.point.owner, *(ref.version for ref in pair.refs if ref is not None)}
        # One cut leaves every parameter before it without a gradient.
        if None in pair.refs:
            causes.add(pair.refs[LEADER] is None)
    return causes


def _places_of(found: Difference) -> set[Any]:
    """A call of the backward pass has the place of its forward call."""
    places: set[Any] = {found.entry.key}
    places |= {(found.entry.layer, *constants) for constants in found.blame.constants}
    for role, call in enumerate(found.blame.calls):
        if call is not None:
            places.add((role, call.place.layer, call.place.line))
    return places
