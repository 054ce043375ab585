"""Goes through one step's pairs, and gives each difference that nothing excuses."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from qparity import _native
from qparity._arrays import FLOAT32_EPSILON
from qparity._aten import choices, tensors
from qparity._aten.ops import facts_of
from qparity._calls import opacity, rounding
from qparity._calls.blame import Blame, Blamer
from qparity._calls.graph import Graph, calls_in, stretch
from qparity._calls.meaning import Gap, Meaning
from qparity._calls.names import Names
from qparity._calls.pairs import Pair
from qparity._calls.replay import Noise
from qparity._calls.rounding import Rounding
from qparity._calls.trace import OPTIMIZER, Call, Run
from qparity._keys import LOSS
from qparity._lockstep.pairing import FOLLOWER, LEADER
from qparity._native import Entry, Phase

_ROLES = FOLLOWER, LEADER
_SIDES = ["reference", "candidate"]


@dataclasses.dataclass
class Memory:
    """What the steps so far have shown."""

    noise: Noise = dataclasses.field(default_factory=Noise)
    # The signatures of the stretches that were shown to be the same function.
    equal: set[int] = dataclasses.field(default_factory=set)
    # The keys of the pairs whose bits have differed.
    differing: set[str] = dataclasses.field(default_factory=set)
    # The layers whose stretches differ in their calls, and why those that are opaque are so.
    replayed: set[str] = dataclasses.field(default_factory=set)
    opaque: dict[str, str] = dataclasses.field(default_factory=dict)
    # Whether the last step left something open that examining the next may settle.
    wary: bool = False


@dataclasses.dataclass
class Difference:
    entry: Entry
    finding: _native.Finding
    pair: Pair | None = None
    blame: Blame = dataclasses.field(default_factory=lambda: Blame([None, None]))
    # The calls and versions that lead to it.
    inputs: set[Any] = dataclasses.field(default_factory=set)


class StepJudge:
    def __init__(
        self,
        runs: list[Run],
        pairs: list[Pair],
        names: Names,
        memory: Memory,
        examined: bool,
        lockstep: bool,
    ) -> None:
        """In `lockstep`, each stretch had the same real inputs on both sides."""
        self._runs, self._pairs, self._names = runs, pairs, names
        self._memory, self._examined, self._lockstep = memory, examined, lockstep
        self._graph = Graph(runs, pairs)
        self._anchors = {pair.ref(role).version for pair in pairs if pair.fits for role in _ROLES}
        self._wrong = [list(run.wrong) for run in runs]
        self._wrong_calls = {call for run in runs for call, _ in run.wrong}
        self._roundings: dict[Pair, Rounding] = {}
        # How far the real values of each pair that differs were allowed to.
        self.bounds: dict[Pair, Any] = {}
        self.near_ties = 0
        self.compared = 0

    def differences(
        self,
        tolerance: Callable[[Entry], tuple[float, float] | None],
        doubt: Callable[[Entry, str], None],
    ) -> Iterator[Difference]:
        pairs = [
            pair for pair in self._pairs if pair.point.phase == Phase.START or not pair.point.given
        ]
        rules = {pair: tolerance(pair.entry) for pair in pairs}
        plain = [p for p in pairs if p.fits and not p.point.given and not p.idle and not rules[p]]
        suspects = set() if self._examined else set(filter(self._is_suspect, plain))
        signatures = {
            pair: self._graph.signature(pair)
            for pair in plain
            if not self._graph.is_identical(pair)
        }
        asked = [
            pair
            for pair, signature in signatures.items()
            if self._examined or pair in suspects or signature not in self._memory.equal
        ]
        meaning = Meaning(self._graph, asked, self._memory.noise)
        self._memory.wary = bool(suspects)
        for pair in pairs:
            if pair in suspects:
                self._examine_again(pair)
            yield from self._wrong_up_to(pair, tolerance)
            self.compared += 1
            if not pair.fits:
                found = self._misfit(pair)
            elif (rule := rules[pair]) is not None:
                found = self._by_rule(pair, *rule)
            elif pair.point.given or pair.idle:
                found = self._at_start(pair)
            else:
                gap = meaning.gap(pair)
                found = self._judge(pair, gap, doubt)
                if pair in signatures:
                    self._memory.replayed.add(pair.entry.layer)
                    if gap is None:
                        self._memory.equal.add(signatures[pair])
            if not pair.same:
                self._memory.differing.add(pair.key)
            if found is not None:
                found.finding.layer = found.entry.layer
                found.finding.tensor = pair.entry.key.partition("@")[0]
                found.finding.phase = pair.entry.phase
                yield found
        yield from self._wrong_up_to(None, tolerance)

    def _rounding(self, pair: Pair) -> Rounding:
        if pair not in self._roundings:
            # Each holds its stretches' results, so one at a time.
            self._roundings = {pair: Rounding(pair, self._anchors, self._memory.noise)}
        return self._roundings[pair]

    def _is_comparable(self, pair: Pair) -> bool:
        """Whether the real values come from equal inputs."""
        if self._lockstep or pair.entry.phase != Phase.END:
            return self._lockstep
        calls = self._rounding(pair).calls
        return all(call.place.layer in (OPTIMIZER, LOSS) for each in calls for call in each)

    def _within_last_digits(self, pair: Pair) -> bool:
        if pair.same:
            return True
        own, theirs = pair.values()
        epsilon = max(tensors.epsilon_of(each.dtype) for each in (own, theirs))
        relative = 2 * epsilon if epsilon > FLOAT32_EPSILON else 16 * epsilon
        self.bounds[pair] = relative * tensors.largest(tensors.numbers(own))
        return tensors.mismatch(own, theirs, self.bounds[pair]) is None

    def _real_mismatch(
        self, pair: Pair, sizes: tuple[int, ...], roles: tuple[int, ...]
    ) -> _native.Finding | None:
        noise = self._rounding(pair)
        values = pair.values()
        bound = noise.bound(sizes, roles)
        finding = tensors.mismatch(*values, bound)
        self.bounds[pair] = bound if finding or isinstance(bound, float) else float(bound.max())
        rounds = any(choices.is_rounding(call.name) for calls in noise.calls for call in calls)
        if finding is None and rounds and pair.entry.phase == Phase.FORWARD:
            self.near_ties += int((tensors.gap(*values) > 2 * noise.floor(values[0])).sum())
        self._settled.add(pair)
        return finding

    @functools.cached_property
    def _settled(self) -> set[Pair]:
        return set()

    def _is_suspect(self, pair: Pair) -> bool:
        """In a step that was not examined: whether the cheap comparison fails to excuse a pair."""
        if pair.same:
            return False
        if pair.key not in self._memory.differing and self._graph.is_identical(pair):
            return True
        if self._within_last_digits(pair):
            return False
        if self._is_comparable(pair) and not self._real_mismatch(pair, rounding.USUAL, (FOLLOWER,)):
            return False
        self._settled.discard(pair)
        return True

    # Did each side compute its own program correctly?

    def _examine_again(self, pair: Pair) -> None:
        for role in _ROLES:
            calls = self._rounding(pair).calls[role]
            if self._examined_again.issuperset(calls):
                continue
            self._examined_again.update(calls)
            for call, examined in self._rounding(pair).wrong_calls(role):
                if call not in self._wrong_calls and examined.finding is not None:
                    self._wrong_calls.add(call)
                    self._wrong[role].append((call, examined.finding))
            self._wrong[role].sort(key=lambda each: each[0].time)

    @functools.cached_property
    def _examined_again(self) -> set[Call]:
        return set()

    def _wrong_up_to(self, pair: Pair | None, tolerance: Any) -> Iterator[Difference]:
        for role in _ROLES[::-1]:
            ref = None if pair is None else pair.refs[role]
            maker = ref and ref.version.call
            while self._wrong[role] and (
                pair is None or (maker and maker.time >= self._wrong[role][0][0].time)
            ):
                found = self._wrong_call(role, *self._wrong[role].pop(0))
                rule, (actual, _) = tolerance(found.entry), found.finding.values
                if rule is None or not abs(actual - found.finding.expected) <= rule[1] + rule[
                    0
                ] * abs(actual):
                    yield found

    def _wrong_call(self, role: int, call: Call, finding: _native.Finding) -> Difference:
        layer = self._names.layer(role, call.place.layer)
        twin = next(
            (
                each
                for each in self._wrong[1 - role]
                if (each[0].op, each[0].place.phase) == (call.op, call.place.phase)
                if self._names.layer(1 - role, each[0].place.layer) == layer
            ),
            None,
        )
        if layer == OPTIMIZER:
            layer = self._updated_by(role, call)
        entry = Entry(f"{layer}/{facts_of(call.op).short}", layer, call.place.phase)
        finding.against_oracle(role)
        finding.layer, finding.tensor, finding.phase = layer, entry.key, entry.phase
        finding.side = _SIDES[role] if twin is None else "both"
        finding.side_reason = "its result is not what its own operands give in float64"
        finding.explanation = finding.explanation or "no hypothesis explains the numbers"
        calls: list[Call | None] = [None, None]
        calls[role] = call
        if twin is not None:
            self._wrong[1 - role].remove(twin)
            finding.side_reason = "neither result is what its own operands give in float64"
        return Difference(entry, finding, None, Blame(calls), {call})

    def _updated_by(self, role: int, call: Call) -> str:
        for pair in self._pairs:
            if (
                pair.fits
                and pair.entry.phase == Phase.END
                and call in self._rounding(pair).calls[role]
            ):
                return pair.entry.layer
        return OPTIMIZER

    # Are the two programs the same function?

    def _judge(
        self, pair: Pair, gap: Gap | None, doubt: Callable[[Entry, str], None]
    ) -> Difference | None:
        why = ""
        if gap is not None:
            stretches = [stretch(root) for root in self._graph.roots[pair]]
            if opacity.draws_differently(stretches):
                doubt(
                    pair.entry,
                    f"{pair.entry.key} differs, but it depends on random numbers that the sides "
                    "draw in different ways; switch dropout off in before_step",
                )
                return None
            why = self._why_opaque(pair, gap, stretches)
            if not why:
                return self._other_meaning(pair, gap)
            self._memory.opaque.setdefault(pair.entry.layer, why)
        if self._within_last_digits(pair) if pair not in self._settled else not why:
            return None
        if self._wrong_calls and any(
            self._wrong_calls.intersection(each) for each in self._rounding(pair).calls
        ):
            return None
        if self._is_comparable(pair) or (why and pair.entry.layer == LOSS):
            sizes, roles = (rounding.USUAL, _ROLES) if why else (rounding.GENEROUS, (FOLLOWER,))
            finding = self._real_mismatch(pair, sizes, roles)
        else:
            self._memory.wary = True
            if why:
                doubt(
                    pair.entry,
                    f"{pair.entry.key} differs, and cannot be replayed, since {why}; give both "
                    "sides one step function",
                )
            # No rounding makes a number of an infinity.
            finding = tensors.mismatch(*pair.values(), 1e300)
            self.bounds[pair] = tensors.largest(tensors.gap(*pair.values()))
        return finding and self._other_values(pair, finding, gap, why)

    def _why_opaque(self, pair: Pair, gap: Gap, stretches: list[Any]) -> str:
        adopted = {id(point) for each in self._pairs for point in each.points}
        if why := opacity.why_opaque(stretches, self._runs, adopted):
            return why
        if gap.finding is None:
            return "a call cannot be made again, or rounded constants set off flips"
        if self._lockstep and not all(map(self._rounding(pair).is_faithful, _ROLES)):
            return "the calls do not account for the values"
        return ""

    def _other_meaning(self, pair: Pair, gap: Gap) -> Difference:
        assert gap.finding is not None
        noise, values = self._rounding(pair), pair.values()
        bound = noise.floor(values[0])
        # The real values, where they show it, are the ones that the user knows.
        finding = tensors.mismatch(*values, bound) if self._is_comparable(pair) else None
        self.bounds[pair] = bound
        if finding is None:
            finding = gap.finding
            size = tensors.largest(tensors.gap(*gap.values))
            size /= max(*(tensors.largest(tensors.numbers(each)) for each in gap.values), 1e-300)
            finding.scale = (
                f"the values are those of a replay in float64, and {size:.2g} of the largest apart; "
                f"one rounding in the working type is up to {noise.epsilon / 2:.2g}"
            )
        blame = Blamer(self._graph, pair, gap, _SIDES).blame()
        return self._blamed(pair, finding, blame)

    def _other_values(
        self, pair: Pair, finding: _native.Finding, gap: Gap | None, why: str
    ) -> Difference:
        noise = self._rounding(pair)
        if gap is not None and gap.finding is not None:
            blame = Blamer(self._graph, pair, gap, _SIDES).blame()
        else:
            blame = Blame(
                [next(iter(calls_in(stretch(root))), None) for root in self._graph.roots[pair]]
            )
        faithful = [noise.is_faithful(role) for role in _ROLES] if self._is_comparable(pair) else []
        if len(set(faithful)) == 2 and not why:
            role = faithful.index(False)
            finding.side = _SIDES[role]
            finding.side_reason = "its value is not what its own calls give in float64"
            blame = Blame(
                [pair.ref(each).version.call if each == role else None for each in _ROLES]
            )
        elif gap is None:
            blame.explanation = "in float64 the sides are equal, so one of them loses its digits"
        return self._blamed(pair, finding, blame)

    def _blamed(self, pair: Pair, finding: _native.Finding, blame: Blame) -> Difference:
        if not any(blame.calls):
            blame.calls = [ref and ref.version.call for ref in pair.refs]
        entry = pair.entry
        role = LEADER if blame.calls[LEADER] else FOLLOWER
        # A stretch of the backward pass may run through several layers, and without borders any may.
        if (call := blame.calls[role]) is not None and call.place.layer != OPTIMIZER:
            summing = call.name in ("aten.add", "aten.add_") and call.place.phase == Phase.BACKWARD
            if not summing and (entry.phase == Phase.BACKWARD or not self._lockstep):
                entry = Entry(entry.key, self._names.layer(role, call.place.layer), entry.phase)
        inputs: set[Any] = set()
        for node in (
            (node for nodes in self._rounding(pair).nodes for node in nodes) if pair.fits else ()
        ):
            inputs.add(node.call or node.version)
        return Difference(entry, finding, pair, blame, inputs)

    # Pairs that need no replay

    def _misfit(self, pair: Pair) -> Difference | None:
        shapes = [
            None if ref is None else list(pair.value(role).shape)
            for role, ref in enumerate(pair.refs)
        ]
        absent = "missing" if pair.point.at_border else "None"
        said = (
            f"{name} {absent if shape is None else shape}"
            for name, shape in zip(_SIDES, shapes, strict=True)
        )
        if pair.point.given and not self._was_read(pair):
            return None
        return self._blamed(pair, _native.Finding("   ".join(said)), Blame([None, None]))

    def _by_rule(self, pair: Pair, rtol: float, atol: float) -> Difference | None:
        if pair.same:
            return None
        own, theirs = map(tensors.numbers, pair.values())
        finding = tensors.mismatch(
            own, theirs, atol + rtol * torch.maximum(own.abs(), theirs.abs())
        )
        return finding and self._blamed(pair, finding, Blame([None, None]))

    def _was_read(self, pair: Pair) -> bool:
        return any(ref is not None and ref.version.touched for ref in pair.refs)

    def _at_start(self, pair: Pair) -> Difference | None:
        if pair.same:
            return None
        own, theirs = pair.values()
        if pair.idle or not self._was_read(pair):
            self.bounds[pair] = tensors.largest(tensors.gap(own, theirs))
            return None
        bound: Any = 0.0
        if own.dtype != theirs.dtype and own.is_floating_point() and theirs.is_floating_point():
            coarse = max((torch.finfo(each.dtype) for each in (own, theirs)), key=lambda t: t.eps)
            bound = self.bounds[pair] = coarse.eps * tensors.numbers(own).abs().clamp(
                min=coarse.tiny
            )
        finding = tensors.mismatch(own, theirs, bound)
        return finding and Difference(
            pair.entry, finding, pair, inputs={pair.ref(r).version for r in _ROLES}
        )
