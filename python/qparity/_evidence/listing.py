"""A step's calls, stops and trails, as tensors of the two dumps; suffixes.h has the format."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from qparity import _native
from qparity._arrays import Array
from qparity._calls import arrays
from qparity._calls.difference import SIDES, Difference
from qparity._calls.graph import maker_of
from qparity._calls.pairs import Pair
from qparity._calls.review import Review
from qparity._evidence.parting import Parting
from qparity._evidence.program import Program
from qparity._evidence.quantizers import Quantizer
from qparity._evidence.stops import INNER_NAMES, Stop, Stops
from qparity._evidence.trail import trail_of
from qparity._journal import Stored, stored_json
from qparity._keys import is_within, layer_of, numbered, replayed_key
from qparity._native import Entry, Phase
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import Call, Ref

_MOST_FOLLOWED = 8
_MOST_OPERANDS = 32
# By stage: the name and the note.
_FORMAT_STOPS = {
    "block_scale": ("block_scale", "the scale of each element's block: {}"),
    "scale": ("scaled", "the input over its block's scale, worked out from each side's format"),
    "round": ("code", "each side's code is worked out from its output"),
    "dequantize": ("dequantized", "the code times its block's scale"),
}
Timed = tuple[tuple[float, float], dict[str, Any]]


class Listing:
    def __init__(self, review: Review, budget: int) -> None:
        """`budget` is each side's bytes."""
        self._review, self._found = review, review.found
        self.partings = [self._parting(each, budget // 4) for each in self._found[:_MOST_FOLLOWED]]
        self.sides = [Program(role, run, review.names) for role, run in enumerate(review.runs)]
        for role, side in enumerate(self.sides):
            refs = [each.pair.refs[role] for each in self._found[:1] if each.pair]
            side.choose(functools.partial(self._rank, role), budget, [r.version for r in refs if r])
        self._stops = Stops(self.sides, review.graph, self._found)
        # How often each name of a stop inside a quantizer is taken.
        self._names = collections.Counter(
            each.key.partition("#")[0] for each in self._stops.all if each.stage
        )

    def stored(self) -> list[list[Stored]]:
        verdict = _native.Verdict()
        verdict.sides, findings = SIDES, [each.finding for each in self._found]
        verdict.first, verdict.later = next(iter(findings), None), findings[1:]
        partings = [*self.partings, *[None] * len(self._found)]
        timed = [*self._format_stops(), *self._call_stops(), *self._tensor_stops()]
        joint = {
            "verdict": verdict.stored(),
            "trails": [
                dataclasses.asdict(trail_of(each, parting, self._stops))
                for each, parting in zip(self._found, partings, strict=False)
            ],
            "stops": [stop for _, stop in sorted(timed, key=lambda each: each[0])],
            "names": self._other_names(),
            "quantizers": self._figures(),
        }
        found = [[stored_json("calls", each.json()), *each.tensors] for each in self.sides]
        found[FOLLOWER].append(stored_json("stops", joint))
        return found

    def _parting(self, found: Difference, most: int) -> Parting | None:
        parting = Parting.of(self._review.graph, found.pair, most) if found.pair else None
        if parting is not None and found.replayed:
            parting.bound = np.maximum(parting.bound, found.replayed[2])
        return parting if parting and parting.mismatch(parting.rows, parting.rows) else None

    def _rank(self, role: int, call: Call) -> tuple[int, float]:
        """The calls to blame come first, and then those of their layer and those near them."""
        if not self._found:
            return 1, call.time
        first = self._found[0]
        blamed = [
            each.time
            for each in (first.blame.calls[role], first.wrong)
            if each and first.blame.calls[role]
        ]
        if call.time in blamed:
            return 0, 0
        inside = is_within(self.sides[role].layer(call), first.finding.layer)
        distance = abs(call.time - next(iter(blamed), 0))
        return 3 - inside - (inside and call.place.phase == first.entry.phase), distance

    def _numbers(self, calls: list[Call | None]) -> list[int | None]:
        both = zip(self.sides, calls, strict=True)
        return [side.numbers.get(call.time) if call else None for side, call in both]

    # Calls

    def _call_stops(self) -> Iterator[Timed]:
        for stop in self._stops.all:
            made = [(role, call) for role, call in enumerate(stop.calls) if call is not None]
            json: dict[str, Any] = {
                "key": stop.key,
                "layer": stop.layer,
                "phase": stop.call.place.phase.name.lower(),
                "stage": stop.stage or stop.call.place.phase.name.lower(),
                "calls": self._numbers(stop.calls),
                "values": ["", ""],
                "expected": ["", ""],
                "operands": collections.defaultdict(lambda: ["", ""]),
                "inside": stop.stage not in ("", "dequantize"),
                "notes": [],
            }
            yield from ((stop.time, json | each) for each in self._inside_one_call(stop))
            for role, call in made:
                self._add_call(json, stop, role, call)
            yield stop.time, json | ({} if stop.finding is None else {"finding": stop.finding})

    def _add_call(self, json: dict[str, Any], stop: Stop, role: int, call: Call) -> None:
        side, result = self.sides[role], self._stops.result(role, call)
        json["values"][role] = side.key(result, as_result=True)
        # The debugger has one column for it.
        if role == LEADER or stop.calls[LEADER] is None or stop.finding is not None:
            json["expected"][role] = side.add(side.in_float64(call, result))
        for name, ref in list(_operands(call))[:_MOST_OPERANDS]:
            json["operands"][name][role] = side.key(ref)
        if call.kernel and not side.is_kept(result.version):
            json["inside"] = True
            json["notes"].append(
                f"no kernel stores {SIDES[role]}'s value, so it was made again by eager's"
            )
        elif (compiler := self._review.runs[role].compiler) and compiler.is_unfused(result.version):
            json["inside"] = True
            json["notes"].append(
                f"{SIDES[role]}'s value is from its kernel's ops, compiled again unfused"
            )
        quantizer = self._stops.parts.get(call)
        if (
            quantizer is not None
            and call in quantizer.stages
            and call is stop.calls[LEADER if stop.calls[LEADER] else FOLLOWER]
        ):
            given = next((each for each in call.leaves() if isinstance(each, Ref)), None)
            facts = _facts(
                quantizer, stop.stage, given and side.read(given), quantizer.scale(side.read)
            )
            json |= facts | {"notes": facts["notes"] + json["notes"]}

    def _inside_one_call(self, stop: Stop) -> Iterator[dict[str, Any]]:
        """For a stock quantizer, whose kernel does it all."""
        whole = [self._stops.parts.get(each) if each else None for each in stop.calls]
        whole = [each if each and not each.stages else None for each in whole]
        insides = [
            q.inside(side.read) if q else {} for q, side in zip(whole, self.sides, strict=True)
        ]
        role = LEADER if insides[LEADER] else FOLLOWER
        for stage in insides[role]:
            quantizer = whole[role]
            assert quantizer is not None
            name = f"{stop.layer}/{INNER_NAMES[stage]}"
            self._names[name] += 1
            facts = _facts(
                quantizer, stage, insides[role]["scale"], quantizer.scale(self.sides[role].read)
            )
            origin = "from its result" if stage == "round" else "from its operands"
            facts["notes"].append(f"no kernel gives this; it is worked out {origin}")
            yield facts | {
                "key": numbered(name, self._names[name]),
                "stage": stage,
                "inside": True,
                "values": [s.add(x.get(stage)) for s, x in zip(self.sides, insides, strict=True)],
                "expected": ["", ""],
            }

    def _format_stops(self) -> Iterator[Timed]:
        """Inside the low-bit quantizers of the finding's layer, where no call need show these."""
        layers = [each.finding.layer for each in self._found[:1]]

        def is_related(at: str) -> bool:
            return any(is_within(at, layer) or is_within(layer, at) for layer in layers)

        for twins in self._review.formats.twins(is_related) if layers else ():
            subject, reading = twins.known
            key = (
                self._stops.key_of(twins.role, subject.site.calls[-1]) if subject.site.calls else ""
            )
            last = next((each for each in self._stops.all if each.key == key), None)
            if last is None:
                continue
            insides = self._review.formats.insides(twins)
            for stage, (own, note) in _FORMAT_STOPS.items():
                self._names[name := f"{subject.layer}/{own}"] += 1
                values = [s.add(x.get(own)) for s, x in zip(self.sides, insides, strict=True)]
                yield (
                    (last.time[0], last.time[1] - 0.5),
                    {
                        "key": numbered(name, self._names[name]),
                        "layer": subject.layer,
                        "phase": "forward",
                        "stage": stage,
                        "calls": self._numbers(last.calls),
                        "inside": True,
                        "values": values,
                        "expected": ["", ""],
                        "operands": {},
                        "notes": [note.format(_native.format_text(reading.format))],
                    },
                )

    # Tensors

    def _tensor_stops(self) -> Iterator[Timed]:
        found = {each.entry.key: (at, each) for at, each in reversed(list(enumerate(self._found)))}
        blamed = {each.finding for each in self._stops.all}
        for pair in self._review.pairs:
            if pair.point.given and pair.entry.phase != Phase.START:
                continue
            key, json = pair.entry.key, _tensor_stop(pair.entry)
            json["calls"] = self._numbers(list(map(maker_of, pair.refs)))
            if (marked := found.pop(key, None)) is not None:
                number, difference = marked
                if difference.replayed:
                    yield (pair.moment, math.inf), json
                    note = f"the calls were made again in float64; {key} has the real values"
                    json = json | {"key": replayed_key(key), "notes": [note]}
                layer = json["layer"] if number in blamed else difference.finding.layer
                json = json | {"finding": number, "layer": layer}
            yield (pair.moment, math.inf), json
        entries = {each.key: each for each in self._review.probed}
        entries |= {key: each.entry for key, (at, each) in found.items() if at not in blamed}
        for key, entry in entries.items():
            json = _tensor_stop(entry) | {"calls": [None, None]}
            if key in found:
                json |= {
                    "finding": found[key][0],
                    "calls": self._numbers(found[key][1].blame.calls),
                }
            yield (math.inf, 0), json

    def _other_names(self) -> dict[str, list[str]]:
        """What a layer is handed lies under its caller, or is just what its first call reads."""
        names, side = {}, self.sides[FOLLOWER]
        for call in reversed(side.calls):
            if call.place.phase == Phase.FORWARD and (first := next(_operands(call), None)):
                names[f"{side.layer(call)}/input"] = [side.key(first[1]), ""]
        for pair in self._review.pairs:
            if pair.key != pair.entry.key or layer_of(pair.key) + "/input" == pair.key:
                names[pair.key] = [pair.entry.key] * 2
        return names

    def _figures(self) -> list[dict[str, Any]]:
        rows: dict[str, dict[str, Any]] = {}
        for role, side in enumerate(self.sides):
            counts: collections.Counter[str] = collections.Counter()
            for quantizer in self._stops.quantizers[role]:
                counts[layer := side.layer(quantizer.rounding)] += 1
                kind = "" if quantizer.stages else quantizer.rounding.name
                row = {"layer": layer, "kind": kind, "sides": [{}, {}]}
                rows.setdefault(numbered(layer, counts[layer]), row)["sides"][role] = _errors(
                    quantizer, side
                )
        return list(rows.values())

    def refs(self, role: int) -> dict[str, Ref]:
        """By their keys in the side's dump."""
        pairs: list[Pair] = [
            each for each in self._review.pairs if each.fits and not each.transposed
        ]
        refs = {each.entry.key: each.ref(role) for each in pairs}
        return refs | self.sides[role].refs


def _tensor_stop(entry: Entry) -> dict[str, Any]:
    phase = entry.phase.name.lower()
    stage = "update" if entry.phase == Phase.OBSERVE else phase
    return {"key": entry.key, "layer": entry.layer, "phase": phase, "stage": stage}


def _operands(call: Call) -> Iterator[tuple[str, Ref]]:
    for name, value in call.dialect.named(call).items():
        for at, each in enumerate(value) if type(value) is tuple else [(None, value)]:
            if isinstance(each, Ref):
                yield name if at is None else f"{name}.{at}", each


def _share_beyond(position: Array, quantizer: Quantizer) -> float:
    return quantizer.beyond(position) / position.size if position.size else 0.0


def _facts(
    quantizer: Quantizer, stage: str, given: Array | None, scale: Array | None
) -> dict[str, Any]:
    """What the numbers of a stop inside it do not show. `given` is in units of levels."""
    grid = quantizer.grid
    facts: dict[str, Any] = {"notes": []}
    if stage != "dequantize" and math.isfinite(grid.highest - grid.lowest):
        facts["levels"] = grid.lowest, grid.highest
    if stage == "scale" and scale is not None and scale.size:
        low, high = f"{scale.min():.6g}", f"{scale.max():.6g}"
        facts["notes"].append(
            f"the input in units of one level, which is {low}" + f" to {high}" * (low != high)
        )
    elif stage == "clip" and given is not None and "levels" in facts:
        share = facts["clipped"] = _share_beyond(given, quantizer)
        facts["notes"].append(
            f"the lowest level is {grid.lowest:g} and the highest {grid.highest:g}; "
            f"{round(share * given.size)} of {given.size} elements clipped ({100 * share:.3g}%)"
        )
    elif stage == "round" and given is not None and given.dtype.kind == "f":
        ties = int((given - np.floor(given) == 0.5).sum())
        facts["notes"].append(f"{ties} of {given.size} elements exactly between two levels")
    return facts


def _errors(quantizer: Quantizer, side: Program) -> dict[str, float]:
    grid, figures = quantizer.grid, {}
    x, y = side.read(grid.input), side.result(grid.output) if grid.output else None
    if x is not None and y is not None and x.size == y.size > 0:
        x, y = (arrays.numbers(each).ravel() for each in (x, y))
        figures = {
            "error": np.sqrt(np.square(y - x).mean()),
            "signal": np.sqrt(np.square(x).mean()),
        }
    position = quantizer.position(side.read)
    if position is not None and math.isfinite(grid.highest - grid.lowest):
        figures["saturation"] = _share_beyond(position, quantizer)
    return {name: float(each) for name, each in figures.items() if math.isfinite(each)}
