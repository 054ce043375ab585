"""Finds the pass of a runtime that brings a difference in."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from qparity._batch import Batch
from qparity._deployed.difference import Difference
from qparity._deployed.meeting import meet
from qparity._deployed.review import Review
from qparity._deployed.runner import Passes, Runner
from qparity._deployed.weights import Weights


@dataclasses.dataclass
class Culprit:
    # The difference, as the form of the model shows it that says most.
    difference: Difference
    # Empty if the model has the difference as it was written.
    passes: str = ""
    fix: str = ""


class Search:
    def __init__(self, trained: Runner, deployed: Runner, batch: Batch, found: Difference) -> None:
        self._trained, self._deployed, self._batch, self._found = trained, deployed, batch, found

    def culprit(self) -> Culprit:
        found = self._found
        if (passes := self._deployed.passes(self._trained, self._batch)) is None:
            return Culprit(found)
        if (plain := self._in_its_place(passes.unoptimized())) and not found.wrong_kernel:
            cause = plain.cause if plain.layer == found.layer else None
            fits = cause is not None and (found.cause or cause).id == cause.id
            return Culprit(plain if fits else found)
        if plain is not None and plain.wrong_kernel:
            return Culprit(found)
        names = self._fewest(passes)
        fix = passes.setting(names)
        milder = next(
            (said for said, each in self._deployed.settings() if not self._shows(each)), ""
        )
        fix += milder and f", or with {milder}"
        return Culprit(found, ", ".join(names) or "graph optimization", fix)

    def _in_its_place(self, runner: Runner) -> Difference | None:
        trained, batch = self._trained, self._batch
        meeting = meet(trained, runner.trace(batch, None, True), batch, Weights(), True)
        near = {self._found.layer, *self._found.near}
        differences = Review(meeting, trained.moved_state()).differences()
        return next((each for each in differences if each.layer in near), None)

    def _shows(self, runner: Runner) -> bool:
        """A wrong kernel is gone once its layer has none, whatever else differs there."""
        found = self._in_its_place(runner)
        return found is not None and (found.wrong_kernel or not self._found.wrong_kernel)

    def _fewest(self, passes: Passes) -> Sequence[str]:
        """Without which it goes away. Empty if the known ones are not enough."""
        needed: list[str] = []
        names = list(passes.names)
        if self._shows(passes.without(names)):
            return []
        # Each round finds the last pass of the shortest row that is enough.
        while names and (not needed or self._shows(passes.without(needed))):
            too_few, enough = 0, len(names)
            while enough - too_few > 1:
                middle = (too_few + enough) // 2
                if self._shows(passes.without([*needed, *names[:middle]])):
                    too_few = middle
                else:
                    enough = middle
            needed.append(names[enough - 1])
            names = names[: enough - 1]
        return needed
