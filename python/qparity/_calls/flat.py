"""Judges a step in which one side ran graphs, and had no borders at which to adopt a value.

Rounding flips then spread through the real values, so those are held to each other only loosely.
Each side's are held to its own calls, and the calls of the two to each other in float64. Only once
that shows a difference are the borders looked for, to place it.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from qparity import _native
from qparity._calls import arrays, opacity, replay
from qparity._calls.difference import SIDES, Blame, Difference
from qparity._calls.graph import calls_in, maker_of, stretch
from qparity._calls.judge import Memory, Rules, StepJudge
from qparity._calls.matching import Matching, move_behind, role_without_borders
from qparity._calls.meaning import Gap, views
from qparity._calls.pairs import Pair
from qparity._calls.spread import Spread
from qparity._calls.stepper import Mode
from qparity._calls.strays import Strays
from qparity._keys import LOSS, ROOT
from qparity._names import Names
from qparity._native import Entry, Phase
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import OPTIMIZER, Call, Origin, Run
from qparity._types import epsilon_of

_ROLES = FOLLOWER, LEADER
# A step is examined once the sides are this many times as far apart as in any examined step.
_DRIFT = 4


class _Matched(Exception):
    """The run has new points, so the pairs have to be gone through again."""


class FlatJudge(StepJudge):
    def __init__(
        self,
        runs: list[Run],
        pairs: Callable[[], list[Pair]],
        names: Names,
        memory: Memory,
        mode: Mode,
    ) -> None:
        super().__init__(runs, pairs(), names, memory, mode)
        self._find_pairs = pairs
        self._role = role_without_borders(runs)
        # By a pair's key: the layer in which its sides part.
        self._layers: dict[str, str] = {}
        self._eager = FOLLOWER if self._role != FOLLOWER else LEADER
        self._spread: Spread | None = None
        self._strays: Strays | None = None
        # Of the pairs that this step examines.
        self._drifts: dict[Pair, float] = {}
        self._placed = False
        self._limits_differ: bool | None = None

    def differences(self, rules: Rules) -> Iterator[Difference]:
        while True:
            try:
                yield from super().differences(rules)
                return
            except _Matched:
                self._take_pairs(self._find_pairs())
                self._spread = self._strays = None

    def bound(self, pair: Pair) -> Any:
        if pair.fits and not pair.same and not pair.point.given and pair not in self._bounds:
            return arrays.largest(arrays.gap(*pair.values()))
        return self._bounds.get(pair)

    # Which steps are examined

    def _suspects(self, pairs: list[Pair]) -> set[Pair]:
        known = self._memory.drift
        passes = [each for each in pairs if not self._is_update(each)]
        drifts = {pair: _drift(pair) for pair in passes if not pair.replayed}
        usual = statistics.median(known.values()) if known else 0.0

        def is_suspect(pair: Pair) -> bool:
            least = arrays.last_digits(max(map(epsilon_of, pair.dtypes())))
            return drifts[pair] > max(_DRIFT * max(known.get(pair.key, 0), usual), least)

        updates = super()._suspects([each for each in pairs if self._is_update(each)])
        suspects = set(drifts) if self._mode.examined or any(map(is_suspect, drifts)) else set()
        self._drifts = drifts if suspects else {}
        for pair in suspects:
            known[pair.key] = max(known.get(pair.key, 0), drifts[pair])
        return updates | suspects

    def _examine_again(self, pair: Pair) -> None:
        if self._is_update(pair):
            super()._examine_again(pair)

    def _distance(self, pair: Pair) -> float:
        return super()._distance(pair) if self._is_update(pair) else 0.0

    def _is_wary(self, suspects: set[Pair]) -> bool:
        return any(map(self._is_update, suspects))

    def _has_other_limits(self, pair: Pair) -> bool:
        """A decomposition compares with numbers that the whole op has as arguments."""
        if self._limits_differ is None:
            numbers = [{abs(x) for call in run.calls for x in call.numbers()} for run in self._runs]
            self._limits_differ = any(
                abs(number) not in numbers[1 - role]
                for role in _ROLES
                for call in self._runs[role].calls
                if call.dialect.has_limits(call)
                if all(each.dtype.is_float and each.origin != Origin.DRAWN for each in call.reads)
                for number in call.numbers()
                if number
            )
        return self._limits_differ

    def _is_update(self, pair: Pair) -> bool:
        """An optimizer starts from equal values."""
        if pair.entry.phase != Phase.END:
            return False
        makers = [ref.version.call for ref in pair.refs if ref is not None]
        return all(call is None or call.place.layer in (OPTIMIZER, LOSS) for call in makers)

    # Pairs

    def _judge(self, pair: Pair, gap: Gap | None, rules: Rules) -> Difference | None:
        if self._is_update(pair):
            return super()._judge(pair, gap, rules)
        if self._is_judged(pair):
            return None
        if gap is None:
            if pair.same or pair.replayed or any(run.wrong for run in self._runs):
                return None
            return self._stray(pair)
        if opacity.draws_differently(self._graph, pair) and gap.finding is not None:
            self._by_chance(pair, rules)
            return None
        if not (why := opacity.why_opaque(self._graph, pair, self._runs, self._names)):
            # A kernel may hold a constant in float32 where its decomposition has it whole.
            if gap.is_slight():
                return self._stray(pair)
            self._match(pair)
            if gap.finding is not None:
                found = self._other_meaning(pair, gap)
                self._move_borders(found.blame)
                return found
            why = "a call cannot be made again, or only one side has a constant that was rounded"
        if opacity.has_lone_draws(self._graph, pair):
            self._by_chance(pair, rules)
            return None
        self._memory.opaque.setdefault(pair.entry.layer, why)
        return self._by_noise(pair, why, rules)

    def _stray(self, pair: Pair) -> Difference | None:
        if self._strays is None:
            self._strays = Strays(self._graph, self._runs, self._eager, self._drifts, self._memory)
        if (finding := self._strays.finding(pair)) is None:
            return None
        blame = self._strays.blame(pair)
        for role, call in enumerate(blame.calls):
            if call is not None:
                blame.calls[role] = call = self._placed_call(role, call)
                self._layers[pair.key] = self._names.layer(role, call.place.layer)
                finding.side = SIDES[role]
                finding.side_reason = "its value is not what its own calls give in float64"
        return self._blamed(pair, finding, blame)

    def _values_to_tolerate(self, pair: Pair) -> tuple[Any, Any]:
        if not pair.replayed:
            return pair.values()
        return views(pair, next(replay.replay([self._graph.roots[pair]], replay.in_float64)))

    def _starts_equal(self, pair: Pair) -> bool:
        return self._is_update(pair) and super()._starts_equal(pair)

    def _match(self, pair: Pair) -> None:
        if self._role is None:
            return
        matching = Matching(self._graph, self._runs, self._names, self._role, [pair])
        matching.place_calls()
        match = matching.borders(pair, {p for each in self.pairs for p in each.points if p})
        if match.layer is not None:
            self._layers[pair.key] = match.layer
        run = self._runs[self._role]
        known = self._names.by_key(self._role, run)
        new = [p for p in match.points if self._names.key(self._role, p) not in (*known, None)]
        if new:
            run.points += new
            raise _Matched

    def _move_borders(self, blame: Blame) -> None:
        role = self._role
        if role is not None and blame.extra == role and (call := blame.calls[role]) is not None:
            if moved := move_behind(call, self._graph, self._runs[role]):
                self._done -= {self._names.key(role, point) for point in moved}
                raise _Matched

    def _by_noise(self, pair: Pair, why: str, rules: Rules) -> Difference | None:
        if pair.same:
            return None
        if self._spread is None:
            pairs = [
                p for p in self._graph.roots if not (p.same or p.point.given or self._is_update(p))
            ]
            self._spread = Spread(self._graph, pairs, self._eager, self._memory.noise)
        values, bound = pair.values(), self._spread.bound(pair)
        self._bounds[pair] = bound
        if bound is not None and not pair.replayed:
            if (finding := arrays.mismatch(*values, bound)) is not None:
                return self._blamed(pair, finding, Blame())
            if arrays.shows_a_percent(values[FOLLOWER], bound):
                return None
            # All of it is noise, as the gradient of a bias before a batch norm is.
            if pair.entry.phase == Phase.BACKWARD and self._spread.is_negligible(pair):
                return None
        self._could_hide(pair, why, rules)
        return None

    # Findings

    def _wrong_call(self, role: int, call: Call) -> Call:
        return self._placed_call(role, super()._wrong_call(role, call))

    def _placed_call(self, role: int, call: Call) -> Call:
        if not call.placed and role == self._role:
            if not self._placed:
                pairs = [each for each in self._graph.roots if not each.point.given]
                Matching(self._graph, self._runs, self._names, role, pairs).place_calls()
                self._placed = True
            call.place = self._runs[role].calls[call.time].place
        return call

    def _first_with_own_draw(self, pair: Pair, role: int) -> Call | None:
        """Of the calls that read random numbers which the other side lacks."""
        calls = calls_in(stretch(self._graph.roots[pair][role]))
        return next((call for call in calls if any(each.draw for each in call.reads)), None)

    def _blamed(self, pair: Pair, finding: _native.Finding, blame: Blame) -> Difference:
        if self._is_update(pair):
            return super()._blamed(pair, finding, blame)
        layer = self._layers.get(pair.key, pair.entry.layer)
        role = LEADER if self._role is None else self._role
        if pair.fits and (drawn := self._first_with_own_draw(pair, role)) and not blame.cause:
            blame.calls[role], blame.extra = drawn, role
        call, other = blame.calls[role], blame.calls[1 - role]
        known = call is not None and _is_placed(call)
        if call is not None and known and (blame.extra == role or self._role is None):
            layer = self._names.layer(role, call.place.layer)
        elif other is not None and pair.key not in self._layers and _is_of_no_border(pair):
            layer = self._names.layer(1 - role, other.place.layer)
        if call is not None and not known:
            call.place = call.place._replace(layer=self._names.pairing.path_on(role, layer))
        if not any(blame.calls):
            blame.calls = list(map(maker_of, pair.refs))
        nodes = [n for root in self._graph.roots.get(pair, ()) for n in stretch(root)]
        inputs = {*calls_in(nodes), *(node.version for node in nodes if node.version)}
        entry = Entry(pair.entry.key, layer, pair.entry.phase)
        return Difference(entry, finding, blame, pair, inputs)


def _is_placed(call: Call) -> bool:
    """A backward call without a twin has only taken the layer of a neighbour."""
    inner = call.place.layer not in (ROOT, LOSS)
    return inner or (call.placed and call.place.phase != Phase.BACKWARD)


def _is_of_no_border(pair: Pair) -> bool:
    return pair.entry.phase == Phase.BACKWARD and not pair.point.at_border


def _drift(pair: Pair) -> float:
    """Between the real values, relative to their norm."""
    if pair.same:
        return 0.0
    own, theirs = (arrays.plain(each).ravel() for each in pair.values())
    if own.dtype.kind != "f":
        own, theirs = own.astype(np.float64), theirs.astype(np.float64)
    apart = own - theirs
    drift = float(np.sqrt(np.dot(apart, apart) / np.dot(own, own)))
    return drift if np.isfinite(drift) else float(not np.array_equal(own, theirs, equal_nan=True))
