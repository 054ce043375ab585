"""Goes through one step's pairs, and gives each difference that nothing excuses."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from qparity import _native, _progress
from qparity._arrays import FLOAT32_EPSILON
from qparity._calls import arrays, budget, opacity, rounding, stuck
from qparity._calls.blame import Blamer
from qparity._calls.difference import SIDES, Blame, Difference
from qparity._calls.graph import Graph, calls_in, stretch
from qparity._calls.inputs import Inputs
from qparity._calls.meaning import Gap, Meaning
from qparity._calls.pairs import Anchors, Pair
from qparity._calls.replay import Noise
from qparity._calls.rounding import Rounding
from qparity._calls.stepper import Mode
from qparity._calls.wrong_calls import WrongCalls
from qparity._formats.survey import Survey
from qparity._keys import LOSS, ROOT
from qparity._names import Names
from qparity._native import Entry, Phase
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import OPTIMIZER, Call, Run, Version
from qparity._types import epsilon_of

_ROLES = FOLLOWER, LEADER
# One rounding in float32 of a ratio by which a kernel multiplies an index of up to 512.
_KERNEL_CONSTANTS = 2.0**-15


class Rules(Protocol):
    def tolerance(self, entry: Entry) -> tuple[float, float] | None: ...
    def cannot_compare(self, entry: Entry, reason: str) -> None: ...


@dataclasses.dataclass
class Memory:
    """What the steps so far have shown."""

    noise: Noise = dataclasses.field(default_factory=Noise)
    survey: Survey = dataclasses.field(default_factory=Survey)
    # The signatures of the stretches that were shown to be the same function, and how far apart
    # their real values were then. A part that was switched off has not been tried.
    equal: dict[int, float] = dataclasses.field(default_factory=dict)
    # The keys of the pairs whose bits have differed.
    differing: set[str] = dataclasses.field(default_factory=set)
    # The layers whose stretches differ in their calls, and why those that are opaque are so.
    replayed: set[str] = dataclasses.field(default_factory=set)
    opaque: dict[str, str] = dataclasses.field(default_factory=dict)
    # By key, where no value is adopted: how far apart the real values were in an examined step.
    drift: dict[str, float] = dataclasses.field(default_factory=dict)
    # The same, where rounding was shown to explain it.
    explained_drift: dict[str, float] = dataclasses.field(default_factory=dict)
    # Where the sides' types were seen to differ.
    retyped: set[str | int] = dataclasses.field(default_factory=set)
    # Whether the last step had a difference that the cheap comparison could not excuse.
    wary: bool = False
    # What the last step has left to the next.
    postponed: str = ""


class StepJudge:
    def __init__(
        self, runs: list[Run], pairs: list[Pair], names: Names, memory: Memory, mode: Mode
    ) -> None:
        self._runs, self._names = runs, names
        self._memory, self._mode = memory, mode
        self._adopts = all(run.adopts for run in runs)
        self._take_pairs(pairs)
        self._wrong = WrongCalls(runs, pairs, names, self._real, self._wrong_call)
        # The keys of the pairs that have been gone through.
        self._done: set[str] = set()
        # How far the real values of each pair that differs were allowed to.
        self._bounds: dict[Pair, Any] = {}
        self._judged: dict[tuple[Version, ...], Pair] = {}
        self._excused: set[Pair] = set()
        self.near_ties = 0
        self.compared = 0

    def _take_pairs(self, pairs: list[Pair]) -> None:
        self.pairs = pairs
        self._graph = Graph(self._runs, pairs)
        self._anchors = Anchors(pairs)
        self._inputs = Inputs(self._runs, self._graph, self._anchors, self._mode, self._real)
        self._latest: tuple[Pair, Rounding] | None = None

    def differences(self, rules: Rules) -> Iterator[Difference]:
        graph, memory = self._graph, self._memory
        pairs = [p for p in self.pairs if p.point.phase == Phase.START or not p.point.given]
        pairs = [pair for pair in pairs if pair.key not in self._done]
        tolerances = {pair: rules.tolerance(pair.entry) for pair in pairs}
        made = [p for p in pairs if p.fits and not (p.point.given or p.idle or tolerances[p])]
        suspects = self._suspects(made)
        memory.wary, memory.postponed = self._is_wary(suspects), ""
        for run in self._runs:
            if run.compiler and (doubt := run.compiler.examine(bool(suspects))):
                rules.cannot_compare(Entry(f"{ROOT}/kernels", ROOT, Phase.FORWARD), doubt)
        replayable = made if all(run.has_calls for run in self._runs) else []
        signatures = {p: graph.signature(p) for p in replayable if not graph.is_identical(p)}
        asked = {
            pair: distance
            for pair, signature in signatures.items()
            if (distance := self._distance(pair)) > 2 * memory.equal.get(signature, -1)
            or self._mode.examined
            or pair in suspects
        }
        meaning = Meaning(graph, list(asked), memory.noise)
        for pair in pairs:
            _progress.at(pair.entry.layer)
            if pair in suspects:
                self._examine_again(pair)
            yield from _beyond_tolerance(self._wrong.up_to(pair), rules)
            if pair.idle or (pair.point.given and not pair.was_read()):
                found = self._never_read(pair)
            elif not pair.fits:
                found = self._misfit(pair)
            elif (tolerance := tolerances[pair]) is not None:
                found = self._by_tolerance(pair, *tolerance)
            elif pair.point.given:
                found = self._at_start(pair)
            else:
                gap = meaning.gap(pair)
                found = self._judge(pair, gap, rules)
                if found is None and pair.entry.phase == Phase.OBSERVE and not pair.same:
                    if reason := stuck.why_stuck(pair, self._runs, self._real(pair)):
                        rules.cannot_compare(pair.entry, reason)
                if pair in signatures:
                    if any(pair.ref(role).version.call for role in _ROLES):
                        memory.replayed.add(pair.entry.layer)
                    if gap is None and pair in asked and not self._has_other_limits(pair):
                        known = memory.equal.get(signatures[pair], 0)
                        memory.equal[signatures[pair]] = max(known, asked[pair])
            self.compared += 1
            self._done.add(pair.key)
            if not pair.same:
                memory.differing.add(pair.key)
            if found is not None:
                yield found
        yield from _beyond_tolerance(self._wrong.up_to(None), rules)

    @property
    def graph(self) -> Graph:
        return self._graph

    def wrong_calls_left(self, role: int, rules: Rules) -> Iterator[Difference]:
        """Those that `differences` has not come to."""
        return _beyond_tolerance(self._wrong.up_to(None, (role,)), rules)

    def bound(self, pair: Pair) -> Any:
        """For the dumps, also of a pair after the first finding."""
        if pair.fits and not pair.same and not pair.point.given and pair not in self._bounds:
            return self._real(pair).floor(pair.value(FOLLOWER))
        return self._bounds.get(pair)

    def _judge(self, pair: Pair, gap: Gap | None, rules: Rules) -> Difference | None:
        why, key = "", pair.entry.key
        if self._is_judged(pair):
            return None
        if gap is not None:
            # On a CPU the same step gets the same numbers.
            on_cpu = all(pair.ref(role).version.device == "cpu" for role in _ROLES)
            alike = self._mode.lockstep and on_cpu
            chance = self._names.pairing.across and opacity.may_be_chance(self._graph, pair)
            if chance or (not alike and opacity.draws_differently(self._graph, pair)):
                self._by_chance(pair, rules)
                return None
            if not (why := self._why_opaque(pair, gap)):
                return self._other_meaning(pair, gap)
            if self._mode.misled:
                self._memory.postponed = (
                    f"{key} could not be judged in the step that showed which modules correspond; "
                    "give one more batch"
                )
                return None
            self._memory.opaque.setdefault(pair.entry.layer, why)
            if not pair.same and self._needs_a_tight_bound(pair):
                if not arrays.shows_a_percent(pair.value(FOLLOWER), self.bound(pair)):
                    self._could_hide(pair, why, rules)
        if pair in self._excused or self._within_last_digits(pair) or self._wrong.lead_to(pair):
            return None
        if why and (self._inputs.are_equal(pair) or self._starts_near(pair)):
            ties = self.near_ties
            finding = self._real_mismatch(pair, rounding.USUAL, _ROLES)
            # With the other side's rounding unseen, a near-tie may as well be another rule.
            if self.near_ties > ties and self._unseen():
                reason = f"{key} differs where values lie at ties, and {self._unseen()}"
                rules.cannot_compare(pair.entry, reason)
        elif self._inputs.are_equal(pair):
            finding = self._real_mismatch(pair, rounding.GENEROUS, (FOLLOWER,))
        elif not why and not self._adopts and (found := self._unfaithful(pair)) is not None:
            return found
        elif why and not self._adopts and self._inputs.are_all_seen(pair):
            finding = self._real(pair).on_their_inputs(self._inputs.own(pair))
            self._bounds[pair] = arrays.largest(arrays.gap(*pair.values())) * (finding is None)
        else:
            if why:
                advice = "give both sides one step function"
                if self._mode.lockstep:
                    advice = "its inputs differ by rounding too, so write it with tensor ops"
                reason = f"{key} differs, and cannot be replayed, since {why}; {advice}"
                rules.cannot_compare(pair.entry, reason)
            self._memory.wary |= self._adopts
            self._bounds[pair] = arrays.largest(arrays.gap(*pair.values()))
            # Flips have spread, but no rounding makes a number of an infinity.
            finding = arrays.mismatch(*pair.values(), 1e300)
        return None if finding is None else self._other_values(pair, finding, gap)

    def _is_judged(self, pair: Pair) -> bool:
        """Where nothing is adopted, what was let through differs under its next name too."""
        versions = tuple(pair.ref(role).version for role in _ROLES)
        if self._adopts or self._judged.setdefault(versions, pair).key == pair.key:
            return False
        if (first := self._judged[versions]).key not in self._done:
            self._judged[versions] = pair
            return False
        self._bounds[pair] = self._bounds.get(first)
        return True

    def _needs_a_tight_bound(self, pair: Pair) -> bool:
        """For an opaque stretch. In float32 a loose one means that the tensor is only noise."""
        if any(run.unseen and run.compiler for run in self._runs):
            return True
        # Gradients that were summed over ranks are always opaque.
        return self._mode.ranks is None and self._real(pair).epsilon > FLOAT32_EPSILON

    def _could_hide(self, pair: Pair, why: str, rules: Rules) -> None:
        reason = f"an error of 1% could hide in {pair.key}, since {why}; check in float32"
        rules.cannot_compare(pair.entry, reason)

    def _by_chance(self, pair: Pair, rules: Rules) -> None:
        rules.cannot_compare(
            pair.entry,
            f"{pair.entry.key} differs, but it depends on random numbers that the sides draw in "
            "different ways; switch dropout off in before_step",
        )

    def _has_other_limits(self, pair: Pair) -> bool:
        """Such stretches may be equal on one step's data, and not on the next's."""
        own, theirs = (self._graph.limits(root) for root in self._graph.roots[pair])
        return own != theirs

    def _why_opaque(self, pair: Pair, gap: Gap) -> str:
        if why := opacity.why_opaque(self._graph, pair, self._runs, self._names):
            return why
        # A value from there is in float32, though the replay may take it for a border's own.
        if (unseen := self._unseen()) and self._within_last_digits(pair):
            return unseen
        if gap.finding is None:
            return "a call cannot be made again, or only one side has a constant that was rounded"
        if self._names.pairing.across and self._may_be_in_a_kernel(pair, gap):
            return "a kernel may hold a constant of its own in float32, as Paddle's pools do"
        if self._mode.lockstep and not self._wrong.lead_to(pair):
            if not all(map(self._real(pair).is_faithful, _ROLES)):
                return "the calls do not account for the values"
        return ""

    def _unseen(self) -> str:
        return self._runs[LEADER].unseen or self._runs[FOLLOWER].unseen

    def _may_be_in_a_kernel(self, pair: Pair, gap: Gap) -> bool:
        """Whether the gap is slight, and no argument accounts for it."""
        # An update is far smaller than its weight.
        if pair.entry.phase == Phase.END:
            return False
        size = _KERNEL_CONSTANTS * arrays.size_of(gap.values[FOLLOWER])
        if not arrays.is_float(gap.values[FOLLOWER]) or arrays.mismatch(*gap.values, size):
            return False
        return not Blamer(self._graph, pair, gap).blame().cause

    # The values that the sides really computed

    def _real(self, pair: Pair) -> Rounding:
        # It holds its stretches' results, so there is one at a time.
        if self._latest is None or self._latest[0] is not pair:
            self._latest = pair, Rounding(pair, self._anchors, self._memory.noise)
        return self._latest[1]

    def _starts_near(self, pair: Pair) -> bool:
        if self._mode.lockstep:
            return all(map(self._within_last_digits, self._inputs.own(pair)))
        return pair.entry.layer == LOSS

    def _unfaithful(self, pair: Pair) -> Difference | None:
        """Where the real values cannot be held to each other, each is held to its own calls."""
        real = self._real(pair)
        loose = (role for role in _ROLES if pair.ref(role).version in self._runs[role].loose)
        if not (astray := [role for role in loose if not real.is_faithful(role)]):
            return None
        if (finding := arrays.mismatch(*pair.values(), real.floor(pair.value(FOLLOWER)))) is None:
            return None
        finding.side = SIDES[astray[0]] if len(astray) == 1 else "both"
        finding.side_reason = "its value is not what its own calls give in float64"
        return self._blamed(pair, finding, Blame.of(astray[0], pair.ref(astray[0]).version.call))

    def _within_last_digits(self, pair: Pair) -> bool:
        if pair.same:
            return True
        own, theirs = pair.values()
        relative = arrays.last_digits(max(map(epsilon_of, pair.dtypes())))
        bound = self._bounds[pair] = relative * arrays.size_of(own)
        return arrays.is_nearer(own, theirs, relative) or not arrays.mismatch(own, theirs, bound)

    def _real_mismatch(
        self, pair: Pair, sizes: tuple[int, ...], roles: tuple[int, ...]
    ) -> _native.Finding | None:
        real, values = self._real(pair), pair.values()
        bound = real.bound(sizes, roles)
        if (finding := arrays.mismatch(*values, bound)) is not None:
            self._bounds[pair] = bound
            return finding
        self._bounds[pair] = bound if isinstance(bound, float) else float(bound.max())
        rounds = any(call.dialect.rounds(call) for calls in real.calls for call in calls)
        if rounds and pair.entry.phase == Phase.FORWARD:
            ties = int((arrays.gap(*values) > 2 * real.floor(values[0])).sum())
            self.near_ties += ties
            if ties and real.ends_in_a_choice():
                return budget.exceeded(*values, f"the {SIDES[LEADER]}'s calls")
        return None

    def _suspects(self, pairs: list[Pair]) -> set[Pair]:
        return set() if self._mode.examined else set(filter(self._is_suspect, pairs))

    def _is_wary(self, suspects: set[Pair]) -> bool:
        return bool(suspects)

    def _distance(self, pair: Pair) -> float:
        return pair.distance()

    def _examine_again(self, pair: Pair) -> None:
        self._wrong.examine_again(pair)

    def _starts_equal(self, pair: Pair) -> bool:
        return self._inputs.are_equal(pair)

    def _is_suspect(self, pair: Pair) -> bool:
        """In a step that was not examined: whether the cheap comparison fails to excuse a pair."""
        if pair.same:
            return False
        # The same calls gave the same bits until now.
        if pair.key not in self._memory.differing and self._graph.is_identical(pair):
            return True
        if self._within_last_digits(pair) or (
            self._inputs.are_equal(pair)
            and not self._real_mismatch(pair, rounding.USUAL, (FOLLOWER,))
        ):
            self._excused.add(pair)
        return pair not in self._excused

    # Findings

    def _wrong_call(self, role: int, call: Call) -> Call:
        """The one to show for a call whose result is wrong."""
        compiler = self._runs[role].compiler
        return call if compiler is None else compiler.culprit(call)

    def _other_meaning(self, pair: Pair, gap: Gap) -> Difference:
        assert gap.finding is not None
        real, values = self._real(pair), pair.values()
        bound = self._bounds[pair] = real.floor(values[0])
        # The real values, where they show it, are the ones that the user knows.
        finding = arrays.mismatch(*values, bound) if self._starts_equal(pair) else None
        replayed = None
        if finding is None or 8 * finding.differing < gap.finding.differing:
            finding, replayed = gap.finding, (*gap.values, gap.bound)
            size = arrays.largest(arrays.gap(*gap.values))
            size /= max(*map(arrays.largest, gap.values), 1e-300)
            finding.scale = (
                f"replayed in float64, where they differ by {size:.2g} of the largest element; one "
                f"rounding in the working type is up to {real.epsilon / 2:.2g}"
            )
        found = self._blamed(pair, finding, Blamer(self._graph, pair, gap).blame())
        return dataclasses.replace(found, replayed=replayed)

    def _other_values(self, pair: Pair, finding: _native.Finding, gap: Gap | None) -> Difference:
        if gap is not None and gap.finding is not None:
            return self._blamed(pair, finding, Blamer(self._graph, pair, gap).blame())
        firsts = [next(iter(calls_in(stretch(root))), None) for root in self._graph.roots[pair]]
        blame = Blame(firsts)
        if gap is None:
            blame.explanation = "the sides are equal in float64, so one of them loses its digits"
        if gap is None and self._inputs.are_equal(pair):
            astray = [role for role in _ROLES if not self._real(pair).is_faithful(role)]
            if len(astray) == 1:
                finding.side = SIDES[astray[0]]
                finding.side_reason = "its value is not what its own calls give in float64"
                blame = Blame.of(astray[0], pair.ref(astray[0]).version.call)
        return self._blamed(pair, finding, blame)

    def _blamed(self, pair: Pair, finding: _native.Finding, blame: Blame) -> Difference:
        if not any(blame.calls):
            blame.calls = [None if ref is None else ref.version.call for ref in pair.refs]
        entry, role = pair.entry, LEADER if blame.calls[LEADER] else FOLLOWER
        # A stretch may run through several layers: without borders, and in the backward pass.
        if (call := blame.calls[role]) is not None and call.place.layer != OPTIMIZER:
            summing = call.dialect.adds(call) and call.place.phase == Phase.BACKWARD
            placed = any(each and each.remark for each in pair.points)
            placed |= not (pair.fits or self._adopts) or self._is_unaccounted(pair)
            if not (summing or placed) and (
                entry.phase == Phase.BACKWARD or not self._mode.lockstep
            ):
                entry = Entry(entry.key, self._names.layer(role, call.place.layer), entry.phase)
        nodes = self._real(pair).nodes if pair.fits else []
        inputs = {node.call or node.version for each in nodes for node in each}
        return Difference(entry, finding, blame, pair, inputs)

    def _is_unaccounted(self, pair: Pair) -> bool:
        """Whether a side's calls do not lead to its gradient, so that none can be blamed."""
        made = [(run, ref.version) for run, ref in zip(self._runs, pair.refs, strict=True) if ref]
        unseen = not pair.point.at_border and any(run.unseen and not v.call for run, v in made)
        return unseen or any(version in run.loose for run, version in made)

    # Pairs that need no replay

    def _never_read(self, pair: Pair) -> Difference | None:
        if pair.fits and not pair.same:
            self._bounds[pair] = arrays.largest(arrays.gap(*pair.values()))
        return None

    def _misfit(self, pair: Pair) -> Difference:
        absent = "missing" if pair.point.at_border else "None"
        shapes = [list(each.shape()) if each and each.ref else absent for each in pair.points]
        detail = "   ".join(f"{name} {shape}" for name, shape in zip(SIDES, shapes, strict=True))
        return self._blamed(pair, _native.Finding(detail), Blame())

    def _by_tolerance(self, pair: Pair, rtol: float, atol: float) -> Difference | None:
        if pair.same:
            return None
        values = self._values_to_tolerate(pair)
        sizes = np.maximum(*map(arrays.magnitudes, values))
        self._bounds[pair] = atol + rtol * sizes if rtol else atol
        finding = arrays.mismatch(*values, self._bounds[pair])
        calls = [None if ref is None else ref.version.call for ref in pair.refs]
        return None if finding is None else self._blamed(pair, finding, Blame(calls))

    def _values_to_tolerate(self, pair: Pair) -> tuple[Any, Any]:
        return pair.values()

    def _at_start(self, pair: Pair) -> Difference | None:
        if pair.same:
            return None
        own, theirs = pair.values()
        bound: Any = 0.0
        types = pair.dtypes()
        if types[FOLLOWER] != types[LEADER] and all(each.is_floating_point for each in types):
            coarse = max(types, key=lambda each: each.eps)
            sizes = np.maximum(arrays.magnitudes(own), coarse.tiny)
            bound = self._bounds[pair] = coarse.eps * sizes
        if (finding := arrays.mismatch(own, theirs, bound)) is None:
            return None
        versions = {pair.ref(role).version for role in _ROLES}
        return Difference(pair.entry, finding, Blame(), pair, versions)


def _beyond_tolerance(wrong: Iterator[Difference], rules: Rules) -> Iterator[Difference]:
    for found in wrong:
        tolerance, actual = rules.tolerance(found.entry), found.finding.values[0]
        gap = abs(actual - found.finding.expected)
        if tolerance is None or not gap <= tolerance[1] + tolerance[0] * abs(actual):
            yield found
