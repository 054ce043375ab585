"""Lines up the two sides' calls, as the stops of the debugger."""

from __future__ import annotations

import collections
import dataclasses
import difflib
from typing import Any

import numpy as np

from qparity._calls import arrays
from qparity._calls.difference import Difference
from qparity._calls.graph import Graph
from qparity._evidence.program import Program
from qparity._evidence.quantizers import Quantizer, quantizers_in, result_of
from qparity._keys import numbered
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import Call, Ref

_ROLES = FOLLOWER, LEADER
INNER_NAMES = {"scale": "scaled", "clip": "clipped", "round": "level", "dequantize": "dequantized"}
# Beyond this share of their norm, two results of one op are not taken for each other's twins.
_FARTHEST = 0.5


@dataclasses.dataclass(eq=False)
class Stop:
    calls: list[Call | None]
    layer: str
    # Among the reference's calls.
    time: tuple[float, int]
    key: str = ""
    stage: str = ""
    # The number of the finding that blames it.
    finding: int | None = None

    @property
    def call(self) -> Call:
        return next(each for each in self.calls if each is not None)


class Stops:
    def __init__(self, sides: list[Program], graph: Graph, found: list[Difference]) -> None:
        self.sides, self._graph = sides, graph
        # A rank's tensors have other sizes than the reference's, so only the ops can tell twins.
        self._by_op_alone = sides[LEADER].is_part
        self.quantizers = [quantizers_in(each.forward_calls()) for each in sides]
        # By call: the quantizer that it is a part of, or all of.
        self.parts: dict[Call, Quantizer] = {
            call: each
            for side in self.quantizers
            for each in side
            for call in (each.rounding, *each.stages)
        }
        # The result in which a call was found wrong, if it has several.
        self._results: dict[Call, Ref] = {}
        self._twins: dict[Call, Call] = {}
        for each in found:
            self._take(each)
        self._align()
        self.all = self._in_order()
        self._stops = {call: stop for stop in self.all for call in stop.calls if call}
        for number, each in reversed(list(enumerate(found))):
            for role, call in [
                *enumerate(each.blame.calls),
                *((r, each.wrong) for r in _ROLES if each.blame.calls[r]),
            ]:
                if (stop := self._stop_of(role, call)) is not None:
                    stop.finding, stop.layer = number, each.finding.layer
        self._name()

    def key_of(self, role: int, call: Call) -> str:
        return stop.key if (stop := self._stop_of(role, call)) else ""

    def twin(self, role: int, call: Call) -> Call | None:
        return stop.calls[1 - role] if (stop := self._stop_of(role, call)) else None

    def result(self, role: int, call: Call) -> Ref:
        """The one that its stop shows."""
        if (own := self._results.get(call)) is not None:
            return own
        if (theirs := self._results.get(self._twins.get(call))) is not None:  # type: ignore[arg-type]
            at = self._twins[call].outputs.index(theirs.version)
            alike = (ref for ref in call.results() if ref.version in call.outputs[at : at + 1])
            return next(alike, result_of(call))
        return result_of(call)

    def _listed(self, role: int, call: Call | None) -> Call | None:
        """A finding may show a call under its graph's name for it."""
        number = self.sides[role].numbers.get(call.time) if call and call.outputs else None
        return None if number is None else self.sides[role].calls[number]

    def _stop_of(self, role: int, call: Call | None) -> Stop | None:
        return self._stops.get(self._listed(role, call))  # type: ignore[arg-type]

    def _take(self, found: Difference) -> None:
        own, theirs = (self._listed(role, found.blame.calls[role]) for role in _ROLES)
        for listed, shown in zip((own, theirs), found.blame.calls, strict=True):
            if listed and shown:
                listed.kernel = shown.kernel
        if own and theirs and found.blame.extra is None and own.place.phase == theirs.place.phase:
            firsts = [
                next((x for x in each.leaves() if isinstance(x, Ref)), None)
                for each in (own, theirs)
            ]
            if self._are_near(*map(result_of, (own, theirs))) or (
                own.name == theirs.name and self._are_near(*firsts)
            ):
                self._join(own, theirs)
        role, wrong = LEADER if theirs else FOLLOWER, found.wrong
        for ref in wrong.results() if wrong and not found.finding.detail else ():
            value, index = self.sides[role].result(ref), found.finding.index
            if (
                value is not None
                and index < value.size
                and value.flat[index] == found.finding.values[0]
            ):
                self._results.setdefault(wrong, ref)  # type: ignore[arg-type]

    def _join(self, own: Call, theirs: Call) -> None:
        if own not in self._twins and theirs not in self._twins:
            self._twins |= {own: theirs, theirs: own}

    # Which calls are twins

    def _align(self) -> None:
        groups: dict[Any, list[list[Call]]] = collections.defaultdict(lambda: [[], []])
        for role, side in enumerate(self.sides):
            for call in side.calls:
                groups[side.layer(call), call.place.phase][role].append(call)
                if (
                    (value := self._graph.made(call.outputs[0]))
                    and value[0].shared
                    and value[0].call
                ):
                    groups[value][role].append(call)
        for identity, (own, theirs) in groups.items():
            for a, b in zip(own, theirs, strict=False) if not isinstance(identity[0], str) else ():
                self._join(a, b)
        for identity, group in groups.items():
            if isinstance(identity[0], str):
                self._align_by_op(*([c for c in each if c not in self._twins] for each in group))

    def _align_by_op(self, own: list[Call], theirs: list[Call]) -> None:
        # A decomposition may make two calls of one clamp, and the last has the same result.
        own, theirs = own[::-1], theirs[::-1]
        matcher = difflib.SequenceMatcher(
            None, [*map(self._token, own)], [*map(self._token, theirs)], False
        )
        for first, second, count in matcher.get_matching_blocks():
            for a, b in zip(
                own[first : first + count], theirs[second : second + count], strict=True
            ):
                if (
                    self._by_op_alone
                    or self._stage(a)
                    or self._are_near(result_of(a), result_of(b))
                ):
                    self._join(a, b)

    def _are_near(self, own: Ref | None, theirs: Ref | None) -> bool:
        if own is None or theirs is None:
            return own is theirs
        a, b = self.sides[FOLLOWER].result(own), self.sides[LEADER].result(theirs)
        if a is None or b is None:
            return own.version.size == theirs.version.size
        a, b = (np.nan_to_num(arrays.numbers(each).ravel(), posinf=0, neginf=0) for each in (a, b))
        size = max(np.linalg.norm(a), np.linalg.norm(b))
        return a.shape == b.shape and bool(np.linalg.norm(a - b) <= _FARTHEST * size)

    def _stage(self, call: Call) -> str:
        quantizer = self.parts.get(call)
        return "" if quantizer is None else quantizer.stages.get(call, "dequantize")

    def _token(self, call: Call) -> tuple[str, int]:
        size = 0 if self._by_op_alone else call.outputs[0].size
        return self._stage(call) or call.dialect.short_name(call).rstrip("_"), size

    # Their order and names

    def _in_order(self) -> list[Stop]:
        """The reference's, with each call that only the candidate makes beside its neighbours."""
        own, theirs = self.sides
        stops = [Stop([c, self._twins.get(c)], own.layer(c), (c.time, 0)) for c in own.calls]
        spans: dict[Any, list[int]] = collections.defaultdict(list)
        for call in own.calls:
            spans[own.layer(call), call.place.phase].append(call.time)
        # By layer and phase, and under None for any: the time of the last twin so far.
        last: dict[Any, float] = {None: -1}
        for call in theirs.calls:
            group = theirs.layer(call), call.place.phase
            if (twin := self._twins.get(call)) is not None:
                last[group] = last[None] = twin.time
                continue
            time = last.get(group, spans[group][0] - 0.25 if spans[group] else last[None])
            stops.append(Stop([None, call], group[0], (time, call.time + 1)))
            last[None] = time
        return sorted(stops, key=lambda each: each.time)

    def _name(self) -> None:
        counts: collections.Counter[str] = collections.Counter()
        for stop in self.all:
            calls = [each for each in stop.calls if each is not None]
            stop.stage = next(filter(None, map(self._stage, calls)), "")
            # Of two clamps, the first is not yet what `clipped` means.
            whole = any(self._ends_its_stage(each) for each in calls)
            name = f"{stop.layer}/{INNER_NAMES[stop.stage] if whole else stop.call.name}"
            counts[name] += 1
            stop.key = numbered(name, counts[name])

    def _ends_its_stage(self, call: Call) -> bool:
        if (quantizer := self.parts.get(call)) is None:
            return False
        stage = self._stage(call)
        return all(c.time <= call.time for c, own in quantizer.stages.items() if own == stage)
