"""What is asked of one rank's part of a step."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator
from typing import Any

from qparity import _native
from qparity._calls import arrays
from qparity._calls.coverage import Seen
from qparity._calls.difference import SIDES, Blame, Difference
from qparity._calls.findings import Findings
from qparity._calls.graph import maker_of
from qparity._calls.judge import Memory, StepJudge
from qparity._calls.meaning import Gap
from qparity._calls.pairs import Anchors, Pair, pairs_of
from qparity._calls.review import Retakes, Review, Vanishes
from qparity._keys import LOSS
from qparity._native import Phase
from qparity._pairing import FOLLOWER, LEADER
from qparity._ranks.causes import Causes
from qparity._ranks.meetings import Abandoned
from qparity._ranks.shards import Shards

_UNEQUAL = (
    "where the ranks have unequal numbers of examples or tokens, divide each one's sum by the mean "
    "count over the ranks"
)


class RankJudge(StepJudge):
    def _why_opaque(self, pair: Pair, gap: Gap) -> str:
        slight = "one side may have gone on from a value before it was rounded" * gap.is_slight()
        return super()._why_opaque(pair, gap) or slight

    def _blamed(self, pair: Pair, finding: _native.Finding, blame: Blame) -> Difference:
        found = super()._blamed(pair, finding, blame)
        # Its last calls are those of DDP or FSDP, in whatever layer was then at work.
        # And DDP copies the buffers before the model is called.
        if pair.is_a_parameters_gradient() or found.entry.layer == LOSS != pair.entry.layer:
            return Difference(pair.entry, finding, Blame(), pair, found.inputs)
        return found


class RankReview(Review):
    """No module is run again here: its collectives would wait for ranks that have no reason to."""

    def __init__(self, moments: list[tuple[int, float]], shards: Shards, *options: Any) -> None:
        """`moments` gains each finding's step, and its place in that."""
        self._moments, self._shards = moments, shards
        # The findings that come from another rank's term of a sum.
        self._innocent: set[Pair] = set()
        # By the id of a finding that both sides share: its moment.
        self._shared: dict[int, float] = {}
        super().__init__(*options)

    def _judge_for(self, memory: Memory) -> StepJudge:
        pairs = pairs_of(self.runs, self.names, self._statistics(), True)
        return RankJudge(self.runs, _furthest_first(pairs), self.names, memory, self._mode)

    def settle(self, findings: Findings, seen: Seen, retakes: Retakes) -> None:
        super().settle(findings, seen, retakes)
        self._moments += [(findings.verdict.steps, self._moment(each)) for each in self.found]

    def _all_differences(
        self, findings: Findings, seen: Seen, retakes: Retakes
    ) -> Iterator[Difference]:
        own = itertools.chain(self._differences(findings), self._own_error(findings))
        for found in heapq.merge(own, self._apart(), key=self._moment):
            found.finding.rank = self._shards.rank
            yield found

    def _apart(self) -> Iterator[Difference]:
        for pair in self.pairs:
            key = pair.key + "@after" * (pair.entry.phase == Phase.OBSERVE)
            if (finding := self._shards.apart.get(key)) is not None:
                self._shared[id(finding)] = pair.moment
                finding.cause = "not-synchronized"
                finding.side_reason = "the reference differs between the ranks as well"
                finding.explanation = (
                    "the ranks do not train one model: its start values, or the step or a setting, "
                    "depend on the rank"
                )
                blame = Blame.of(FOLLOWER, maker_of(pair.refs[FOLLOWER]))
                inputs = {pair.point.owner} if not pair.point.at_border else set()
                yield Difference(pair.entry, finding, blame, inputs=inputs)

    def _own_error(self, findings: Findings) -> Iterator[Difference]:
        if (error := self.runs[LEADER].error) is not None and not isinstance(error, Abandoned):
            findings.verdict.compared += 1
            yield self._raised()

    def _probed(self, *_: Any) -> Iterator[Difference]:
        return iter(())

    def _moment(self, found: Difference) -> float:
        """By the reference's calls, which all ranks have alike."""
        if found.pair is not None:
            return found.pair.moment + 0.01 * (found.pair in self._innocent)
        if id(found.finding) in self._shared:
            return self._shared[id(found.finding)] + 0.02
        made = math.inf if found.wrong is None else found.wrong.time
        role = FOLLOWER if found.finding.side == SIDES[FOLLOWER] else LEADER
        later = (p.moment for p in self.pairs if (point := p.points[role]) and point.time > made)
        return min(later, default=math.inf) - 0.01

    def _explain(
        self, found: Difference, pair: Pair, findings: Findings, vanishes: Vanishes
    ) -> None:
        finding, shards, cause = found.finding, self._shards, None
        if (term := shards.terms.get(pair.key)) is not None:
            found.blame = Blame.of(LEADER, maker_of(term.ref))
        if pair.fits:
            causes = Causes(pair, Anchors(self.pairs), shards, self._memory.noise)
            with arrays.quietly():
                if term is not None and causes.is_own_share(term.value()):
                    self._innocent.add(pair)
                cause = causes.first(found.entry.layer)
        if cause is None:
            super()._explain(found, pair, findings, lambda *_: False)
        else:
            finding.cause, finding.explanation = cause.id, cause.explanation
            if cause.side is not None:
                finding.side, finding.side_reason = SIDES[cause.side], "the cause is its own"
        of_the_loss = term is not None and not term.shape()
        of_the_loss |= finding.cause == "gradient-scaled" and found.entry.layer == LOSS
        if of_the_loss and shards.layout.batches > 1:
            known = finding.explanation if finding.cause else "no hypothesis explains the numbers"
            finding.explanation = f"{known}; {_UNEQUAL}"


def _furthest_first(pairs: list[Pair]) -> list[Pair]:
    """Clipping spreads a fault in one gradient over all, and leaves them in no telling order."""
    passes = [p.moment for p in pairs if p.point.at_border and p.entry.phase == Phase.BACKWARD]
    last = max(passes, default=math.inf)
    places = [at for at, p in enumerate(pairs) if p.is_a_parameters_gradient() and p.moment > last]
    if len(places) < 2 or not _is_mixed([pairs[at] for at in places]):
        return pairs
    late = [pairs[at] for at in places]
    start = late[0].moment
    for pair in late:
        gap = arrays.largest(arrays.gap(*pair.values())) if pair.fits else math.inf
        size = arrays.largest(pair.value(FOLLOWER)) if pair.fits else 1
        pair.moment = start + (size / (size + gap) if size else 1) / 10
    ordered = list(pairs)
    for at, pair in zip(places, sorted(late, key=lambda each: each.moment), strict=True):
        ordered[at] = pair
    return ordered


def _is_mixed(pairs: list[Pair]) -> bool:
    """Whether the step has changed the gradients since the backward pass."""
    makers = (maker_of(each.refs[FOLLOWER]) for each in pairs)
    return any(call is not None and call.place.phase == Phase.FORWARD for call in makers)
