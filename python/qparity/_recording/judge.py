"""Holds one step of a follower to the leader's, with the judge of calls.

Where the dump has the step's calls, all of that judge's questions are asked. Otherwise the leader's
tensors are held to the noise of the follower's calls, which in a half type would hide a fault. So
such a difference passes only if a step with calls has shown that stretch to be the same function.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from qparity import _native
from qparity._arrays import Array
from qparity._calls import arrays, budget
from qparity._calls.difference import SIDES, Blame, Difference
from qparity._calls.graph import stretch as nodes_of
from qparity._calls.judge import Memory, Rules, StepJudge
from qparity._calls.meaning import Gap
from qparity._calls.pairs import Pair
from qparity._calls.stepper import Mode
from qparity._keys import is_within, name_of, parent_of
from qparity._names import Names
from qparity._native import Phase
from qparity._recording import hypotheses
from qparity._recording.bounds import DUMP, LAST_DIGITS, LIVE, Starts, Stretch, whole_bounds
from qparity._recording.unseen_ties import UnseenTies
from qparity._trace import Call, Run, Version


@dataclasses.dataclass
class _Shown:
    """Of a stretch that is the same function on both sides."""

    # The largest that the real values have had, and whether the calls are the same too.
    distance: float
    identical: bool


@dataclasses.dataclass
class Case:
    """What all the steps of a follower are judged by, and what they have shown."""

    # The leader's name and the follower's.
    sides: tuple[str, str]
    names: Names
    # Whether the oracles' bounds are known to hold for the device's kernels.
    trusts_oracles: bool
    # Whether an input's gradient is that of all its uses.
    has_totals: bool
    # What would give a step that has borders its calls too.
    advice: str
    memory: Memory = dataclasses.field(default_factory=Memory)
    # By Stretch.signature.
    shown: dict[Hashable, _Shown] = dataclasses.field(default_factory=dict)
    # Whether the same calls have given other bits, as on another machine.
    kernels_differ: bool = False


@dataclasses.dataclass
class Step:
    number: int
    training: bool
    # The leader's and the follower's.
    runs: list[Run]
    starts: Starts
    # The leader's masks, as Following has them.
    masks: set[Version]
    # The modules that take those.
    dropouts: set[str]
    # By key: the state at its start, and the distance between the levels of an integer tensor.
    before: Mapping[str, Array]
    levels: Mapping[str, float]
    # Whether the leader has no inner borders, and whether only one side has some of them.
    thin: bool
    unpaired: bool
    # Whether the leader's generator was in another state.
    reseeded: bool
    # Whether the follower's calls have met their oracles.
    examined: bool
    # As settings.other_updates gives them.
    other_updates: Mapping[str, tuple[str, Any, Any]]
    unseen_ties: UnseenTies


class FollowerJudge(StepJudge):
    def __init__(self, case: Case, step: Step, pairs: list[Pair]) -> None:
        self._case, self._step = case, step
        self._has_calls = step.runs[DUMP].has_calls
        self._stretch: Stretch | None = None
        self._thin_bounds: dict[Pair, Any] | None = None
        step.runs[LIVE].adopts = True
        if not case.trusts_oracles:
            step.runs[LIVE].wrong.clear()
        mode = Mode(step.training, examined=True, lockstep=True)
        super().__init__(step.runs, pairs, case.names, case.memory, mode)

    def _real(self, pair: Pair) -> Stretch:
        if self._stretch is None or self._stretch.pair is not pair:
            self._stretch = Stretch(pair, self._step.starts, self._memory.noise)
        return self._stretch

    def _judge(self, pair: Pair, gap: Gap | None, rules: Rules) -> Difference | None:
        if gap is not None and self._reads(pair, self._step.masks.__contains__):
            gap = None
        if (gap or not pair.same) and self._may_be_chance(pair):
            rules.cannot_compare(
                pair.entry,
                f"{pair.key} differs, but it depends on random numbers, and the two runs began "
                f"step {self._step.number} with their generators in different states; seed both "
                "alike",
            )
            return None
        if not (pair.same or gap) and (way := self._way_for(pair)) is not None:
            found = way(pair, rules)
        elif (found := super()._judge(pair, gap, rules)) is None:
            self._doubt_if_loose(pair, gap, rules)
        elif self._step.unseen_ties.may_explain(self._real(pair)):
            rules.cannot_compare(
                pair.entry,
                f"in step {self._step.number}, {pair.key} differs in few elements, and no call "
                "shows whether they lie at ties, since NumPy or an extension takes part; write "
                "that part with tensor ops",
            )
            found = None
        if found is not None and self._case.trusts_oracles and not self._step.examined:
            self._wrong.examine_again(pair, (LIVE,))
            return next(self._wrong.up_to(pair), found)
        return found

    def _reads(self, pair: Pair, test: Callable[[Version], object]) -> bool:
        """Whether some operand that only the follower has passes the test."""
        if self._has_calls:
            nodes = nodes_of(self._graph.roots[pair][LIVE])
        else:
            nodes = self._real(pair).nodes[LIVE]
        return any(node.version is not None and test(node.version) for node in nodes)

    def _may_be_chance(self, pair: Pair) -> bool:
        if not self._step.reseeded or pair.entry.layer in self._step.dropouts:
            return False
        return self._reads(pair, lambda version: version.draw)

    def _way_for(self, pair: Pair) -> Callable[[Pair, Rules], Difference | None] | None:
        """Of judging a pair for which the noise of its stretch is no measure."""
        if self._step.levels.get(pair.key):
            return self._in_levels
        if self._step.thin and self._real(pair).is_long():
            return self._without_borders
        updated = pair.entry.phase == Phase.END and self._real(pair).is_plain_update()
        return self._updated if updated and not self._has_calls else None

    def _updated(self, pair: Pair, rules: Rules) -> Difference | None:
        key = pair.key.removesuffix("@after")
        # A small weight decay moves a weight by less than the bound allows in one step.
        if (setting := self._step.other_updates.get(key)) and (found := self._beyond(pair, 0.0)):
            name, theirs, own = setting
            found.blame.cause = "optimizer-setting"
            found.blame.explanation = f"{SIDES[LIVE]} has {name} {own} here, where "
            found.blame.explanation += f"{SIDES[DUMP]} has {theirs}"
            return found
        found = self._beyond(pair, self._real(pair).update_bound(self._step.before.get(key)))
        if found is None and pair.ref(LIVE).dtype.itemsize < 4:
            self._doubt_if_loose(pair, None, rules)
        return found

    def _beyond(self, pair: Pair, bound: Any) -> Difference | None:
        self._bounds[pair] = bound
        finding = arrays.mismatch(*pair.values(), bound)
        return None if finding is None else self._other_values(pair, finding, None)

    def _in_levels(self, pair: Pair, rules: Rules) -> Difference | None:
        """No call shows what an integer kernel has rounded, and so no tie can be told."""
        if (found := self._beyond(pair, 1.5 * self._step.levels[pair.key])) is not None:
            return found
        if (finding := budget.exceeded(*pair.values(), "")) is not None:
            finding.cause, self._bounds[pair] = "", 0.0
            text = "they are a level apart too often, or too much to one side, for ties"
            return self._blamed(pair, finding, Blame(explanation=text))
        rules.cannot_compare(
            pair.entry,
            f"in step {self._step.number}, {pair.key} is a level apart in some elements, and no "
            "dump shows whether they lie at ties; hold each converted model to the trained one "
            "with qparity.check",
        )
        return None

    def _without_borders(self, pair: Pair, rules: Rules) -> Difference | None:
        if self._is_last_digits(pair):
            return None
        if self._thin_bounds is None:
            starts, noise = self._step.starts, self._memory.noise
            later = self.pairs[self.pairs.index(pair) :]
            every = (Stretch(each, starts, noise) for each in later if each.fits and not each.same)
            long = [each for each in every if each.is_long()]
            bounds = whole_bounds(long, self._runs[LIVE].calls, starts.since, noise)
            self._thin_bounds = dict(zip((each.pair for each in long), bounds, strict=True))
        if (found := self._beyond(pair, self._thin_bounds[pair])) is None:
            rules.cannot_compare(
                pair.entry,
                f"in step {self._step.number}, {pair.key} differs by more than its last digits, "
                f"and {self._case.sides[DUMP]} holds no modules' outputs there that could tell "
                f"rounding from a fault; record it with layers=True",
            )
        return found

    def _is_last_digits(self, pair: Pair) -> bool:
        """In float32, whatever type the stretch works in."""
        stretch, value = self._real(pair), pair.value(LIVE)
        if not arrays.is_float(value):
            return False
        bound = np.minimum(stretch.floor(value), LAST_DIGITS * arrays.size_of(value))
        if arrays.mismatch(*pair.values(), bound) is not None:
            return False
        self._bounds[pair] = bound
        return True

    def _real_mismatch(
        self, pair: Pair, sizes: tuple[int, ...], roles: tuple[int, ...]
    ) -> _native.Finding | None:
        roles = (DUMP, LIVE) if self._has_calls else (LIVE,)
        return super()._real_mismatch(pair, self._real(pair).sizes, roles)

    # Where noise has excused a difference in which a fault could hide

    def _doubt_if_loose(self, pair: Pair, gap: Gap | None, rules: Rules) -> None:
        case, step = self._case, self._step
        if self._has_calls and gap is None:
            self._learn(pair)
            return
        if pair.same or not (self._real(pair).coarse or step.unpaired):
            return
        if self._is_last_digits(pair):
            return
        stretch, advice = self._real(pair), case.advice
        shown = case.shown.get(stretch.signature())
        if gap is not None:
            why = f"its calls cannot be replayed, since {self._why_opaque(pair, gap)}"
            advice = "record both runs in float32"
        elif shown is None:
            why = f"{case.sides[DUMP]} has no calls of a step like this one"
        elif shown.identical and not case.kernels_differ:
            why = (
                f"the same calls gave the same bits in the steps whose calls {case.sides[DUMP]} has"
            )
        elif (distance := stretch.distance()) > 2 * shown.distance and (
            # Where the bits were equal, only a few elements can round otherwise.
            distance > stretch.usual_distance() / (1 if shown.distance or stretch.is_small() else 4)
        ):
            why = f"it is further off than in the steps whose calls {case.sides[DUMP]} has"
        else:
            return
        rules.cannot_compare(
            pair.entry,
            f"in step {step.number}, {pair.key} differs as rounding may, but so may a fault of "
            f"1%, and {why}; {advice}",
        )

    def _learn(self, pair: Pair) -> None:
        identical = self._graph.is_identical(pair)
        # Any backward pass makes 0 of 0, as that of a fresh adapter does.
        if not identical and (self._has_other_limits(pair) or not pair.value(LIVE).any()):
            return
        stretch = self._real(pair)
        identical &= stretch.is_in_one_type()
        distance = 0.0 if pair.same else stretch.distance()
        shown = self._case.shown.setdefault(stretch.signature(), _Shown(distance, identical))
        shown.distance = max(shown.distance, distance)
        shown.identical &= identical
        self._case.kernels_differ |= identical and not pair.same and stretch.coarse

    # Findings

    def _other_values(self, pair: Pair, finding: _native.Finding, gap: Gap | None) -> Difference:
        if self._has_calls:
            return super()._other_values(pair, finding, gap)
        stretch = self._real(pair)
        blame = hypotheses.blame(stretch, self._bounds[pair])
        finding.side_reason = f"the dump of {self._case.sides[DUMP]} has no calls of this step"
        found = Difference(pair.entry, finding, blame, pair)
        gradient = pair.entry.phase == Phase.BACKWARD and name_of(pair.key).startswith("input")
        if gradient and self._case.has_totals and not self._step.thin:
            call = blame.calls[LIVE]
            calls = [call] if call and blame.cause else stretch.calls[LIVE]
            finding.layer = _around(calls) or finding.layer
        return found


def _around(calls: list[Call]) -> str:
    """The innermost layer that has all the backward calls but for sums and copies."""
    layers = [
        call.place.layer
        for call in calls
        if call.place.phase == Phase.BACKWARD
        if not (call.dialect.adds(call) or call.dialect.is_move(call))
    ]
    path = next(iter(layers), "")
    while not all(is_within(layer, path) for layer in layers):
        path = parent_of(path)
    return path
