"""Tells a static program that is out of date from one that was always wrong."""

from __future__ import annotations

import collections
from typing import Any

from qparity._calls.review import Review


class Staleness:
    def __init__(self) -> None:
        # By the programs that one side ran: what the other did beside them the first time.
        self._first: dict[tuple[int, ...], dict[str, list[Any]]] = {}

    def see(self, review: Review) -> bool:
        """Whether the layer of the step's finding has changed, and its program has not."""
        static, eager = sorted(review.runs, key=lambda run: not run.programs)
        programs = static.programs
        if not programs or eager.programs or eager.leaks:
            return False
        if programs in self._first and not review.found:
            return False
        calls = collections.defaultdict(list)
        for call in eager.forward_calls():
            calls[call.place.layer].append((call.name, call.numbers()))
        first = self._first.setdefault(programs, calls)
        role = int(eager is review.runs[1])
        layers = (
            review.names.pairing.path_on(role, each.finding.layer) for each in review.found[:1]
        )
        return any(first.get(each) != calls.get(each) for each in layers)
