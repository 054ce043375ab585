"""What a step's calls say of its roundings: where they are, and where their results go."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from qparity import _native
from qparity._calls import arrays
from qparity._calls.stepper import Mode
from qparity._calls.tally import Tally
from qparity._checkup.quantizers import traces
from qparity._checkup.quantizers.taps import Effect
from qparity._checkup.trainee import Trainee
from qparity._evidence.quantizers import Quantizer, quantizers_in
from qparity._evidence.values import Values
from qparity._keys import LOSS, ROOT, is_within, layer_of
from qparity._names import Names
from qparity._native import Error, Phase
from qparity._pairing import Pairing
from qparity._trace import Call, Grid, Origin, Point, Run, Version

# From here on every float32 is a whole number or half of one.
_WHOLE = 2.0**22
_CASTS = ("_to_copy", "cast")
# A quantizer may take its levels from these, but so do other things.
_CHOICES = ("sign", "argmin", "bucketize", "searchsorted")
_COMPARISONS = ("gt", "ge", "lt", "le", "greater_than", "greater_equal", "less_than", "less_equal")


@dataclasses.dataclass
class Rounding:
    layer: str
    size: int
    site: _native.CallSite
    # Whether its result leads to the loss, or to the model's output if there is none.
    reaches: bool
    # Whether it is scaled as a quantizer is, and is no part of another's scale or zero point.
    quantizes: bool = False
    # For one that quantizes: the parameters, inputs and outputs that its operand is made from,
    # element by element, the nearest first.
    sources: list[str] = dataclasses.field(default_factory=list)
    # The layers in which its result is joined with its operand again, as in x + (y - x).detach().
    bridges: set[str] = dataclasses.field(default_factory=set)
    # Whether the backward pass took its own derivative, which is 0.
    derived: bool = False
    # Whether its operand has a gradient only through its scale, only where it is clipped, or only
    # by a residual path.
    starves: bool = False
    # Whether it shows no way back, and other layers give its weight a gradient in any case.
    masked: bool = False
    # Whether its result is lost again, as in rounded + (x - rounded).
    cancelled: bool = False
    too_fine: bool = False
    # How many scales it has, if they are tensors.
    scales: int = 0


@dataclasses.dataclass
class Flow:
    roundings: list[Rounding]
    # The layers whose outputs lead to the model's, of those that have their borders seen.
    reaching: dict[str, bool]
    # The keys of the state that some call reads.
    read: set[str]
    # The layers whose first input has a gradient only through something smaller, such as a scale.
    spreading: set[str]


def flows(trainee: Trainee) -> Iterator[Flow | None]:
    """Trains, and gives one for each step; None for a step in eval mode."""
    side, recipe = trainee.side, trainee.recipe
    stepper = trainee.framework.stepper(
        side, recipe.loss, recipe.optimizer and (lambda _: trainee.optimizer), recipe.step
    )
    for number, batch in enumerate(recipe.batches):
        with trainee.naming.applied():
            trainee.prepare(number)
            state = {key: side.peek(each) for key, each in stepper.state().items()}
            names = Names(Pairing([side, side], [state, state]))
            mode = Mode(bool(side.root.training), examined=False, lockstep=True)
            with stepper.run(names, None, batch, mode, Tally()) as run:
                pass
            try:
                if run.error is not None or run.failure:
                    raise run.error or Error(run.failure)
                trainee.framework.complete(run)
                stepper.dialect.mark_quantizing_casts(run.calls)
                with arrays.quietly():
                    flow = _Graph(run).flow() if mode.training else None
            finally:
                run.release()
        yield flow


def _closure(starts: Iterable[Any], onward: Callable[[Any], Iterable[Any]]) -> set[Any]:
    found = set(starts)
    waiting = list(found)
    while waiting:
        new = set(onward(waiting.pop())) - found
        found |= new
        waiting += new
    return found


def _is_a_cut(call: Call) -> bool:
    """It loses digits on purpose, though it is no op that rounds."""
    if not call.reads or not call.outputs or not call.reads[0].dtype.is_floating_point:
        return False
    name, made = call.dialect.short_name(call), call.outputs[0].dtype
    to_integer = name in _CASTS and not made.is_float and made.name != "bool"
    whole = name == "floor_divide" or bool(call.kwargs.get("rounding_mode"))
    return call.quantizes or to_integer or whole


def _rounds(call: Call) -> bool:
    if not call.reads or not call.outputs:
        return False
    to_float8 = call.outputs[0].dtype.itemsize == 1 and call.outputs[0].dtype.is_floating_point
    chooses = call.dialect.short_name(call) in _CHOICES
    return call.dialect.rounds(call) or to_float8 or chooses or _is_a_cut(call)


def _compares(call: Call) -> bool:
    return bool(call.reads) and traces.name_of(call) in _COMPARISONS


def _size(call: Call) -> int:
    return max(each.size for each in call.outputs)


def _is_elementwise(call: Call) -> bool:
    return traces.is_arithmetic(call) or _rounds(call)


class _Graph:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._calls = [each for each in run.forward_calls() if each.outputs]
        self._readers: dict[Version, list[Call]] = collections.defaultdict(list)
        for call in self._calls:
            for version in call.reads:
                self._readers[version].append(call)
        self._names: dict[Version, list[str]] = collections.defaultdict(list)
        # What goes to NumPy may come back unseen.
        ends = [
            x.point.ref.version for x in run.leaks if x.point.ref and x.point.ref.version.size > 1
        ]
        self._gradients: dict[str, Point] = {}
        self._state: set[Version] = set()
        outputs: dict[str, list[Version]] = {ROOT: [], LOSS: []}
        for point in run.points:
            if point.ref is None:
                continue
            name = point.name.partition("#")[0].partition(".")[0]
            if point.name == "@before":
                self._names[point.ref.version].append(point.owner)
                self._state.add(point.ref.version)
            elif point.at_border and point.phase == Phase.FORWARD and name in ("input", "output"):
                self._names[point.ref.version].append(f"{point.owner}/{name}")
                if name == "output" and point.owner in outputs:
                    outputs[point.owner].append(point.ref.version)
            elif point.name.endswith(".grad"):
                key = f"{point.owner}/{name}" if point.at_border else point.owner
                self._gradients.setdefault(key, point)
        self._named = {name: x for x, names in self._names.items() for name in names}
        backward = [x for x in run.calls if x.place.phase == Phase.BACKWARD and x.outputs]
        # A checkpoint's second pass is among them, and its sums are no gradients.
        self._backward = backward
        again = self._again = run.recomputed | {
            each.place.layer for each in backward if each.dialect.rounds(each)
        }
        self._sums = {
            (f"{each.place.layer}/input", _size(each)): each.outputs[0]
            for each in backward
            if each.dialect.adds(each) and each.place.layer not in again
        }
        self._ends = {*ends, *(outputs[LOSS] or outputs[ROOT])}
        self._leading = _closure(self._ends, self._made_from)
        self._values = Values(run, self._calls)
        self._tails: dict[Call, traces.Tail] = {}

    def _tail(self, call: Call) -> traces.Tail:
        if call not in self._tails:
            self._tails[call] = traces.tail_of(call, self._readers, self._values, self._ends)
        return self._tails[call]

    def _made_from(self, version: Version) -> list[Version]:
        """What no call has made comes from the last result of its size that no call has read."""
        if (call := version.call) is not None:
            off = call.dialect.arithmetic(call) == "mul" and call.dialect.factor(call) == 0
            return [] if off else call.reads
        if version.origin != Origin.OUTSIDE or version.size == 1:
            return [version.previous] if version.previous else []
        time = min((each.time for each in self._readers.get(version, ())), default=np.inf)
        earlier = (made for each in self._calls if each.time < time for made in each.outputs)
        return [x for x in earlier if x.size == version.size and not self._readers.get(x)][-1:]

    def flow(self) -> Flow:
        calls = [each for each in self._calls if each.place.layer != LOSS]
        found = {call: self._rounding(call) for call in filter(_rounds, calls)}
        quantizers = [
            each
            for each in quantizers_in(calls, _is_a_cut)
            if each.rounding in found and not self._serves_another(each.rounding)
        ]
        known = {each.rounding for each in quantizers}
        for call in calls:
            if call not in known and (call in found or _compares(call)):
                if self._discretizes_a_weight(call):
                    found.setdefault(call, self._rounding(call))
                    quantizers.append(Quantizer(call, Grid(call.args[0], None, 1.0)))
        derived = {
            (each.place.layer, each.place.line, _size(each))
            for each in self._run.calls
            if each.place.phase == Phase.BACKWARD
            and each.outputs
            and traces.is_zero_derivative(each)
        }
        for each in quantizers:
            call, rounding = each.rounding, found[each.rounding]
            rounding.quantizes, rounding.sources = True, self._sources(call)
            rounding.derived = (call.place.layer, call.place.line, rounding.size) in derived
            rounding.too_fine = _is_too_fine(each, self._values)
            rounding.starves = self._starves(call, rounding.sources)
            rounding.scales = max((ref.version.size for ref in each.scale_refs()), default=0)
        backward = (each.place for each in self._run.calls if each.place.phase == Phase.BACKWARD)
        lines = {(each.layer, each.line) for each in backward}
        for call, rounding in found.items():
            rounding.bridges = self._bridges(call)
            rounding.masked = rounding.quantizes and self._is_masked(call, rounding, lines)
        reaching: dict[str, bool] = collections.defaultdict(bool)
        for version, names in self._names.items():
            for layer in (
                name.removesuffix("/output") for name in names if name.endswith("/output")
            ):
                reaching[layer] |= version in self._leading
        read = {name for each in self._readers for name in self._names.get(each, ())}
        return Flow(list(found.values()), dict(reaching), read, self._spreading())

    def _spreading(self) -> set[str]:
        inputs = {key: x for key, x in self._named.items() if key.endswith("/input")}
        return {
            layer_of(key)
            for key, version in inputs.items()
            if (gradient := self._gradient(key)) is not None
            if traces.is_only_spread(gradient, min(version.size, gradient.size), layer_of(key))
        }

    def _gradient(self, key: str) -> Version | None:
        """An input with several uses has no point for it: it is the layer's last sum."""
        if (point := self._gradients.get(key)) is not None:
            return point.ref.version if point.ref else None
        return self._sums.get((key, self._named[key].size))

    def _rounding(self, call: Call) -> Rounding:
        rounding = Rounding(call.place.layer, _size(call), call.site(), self._reaches(call))
        if rounding.reaches and (tail := self._tail(call)).cancels:
            rounding.cancelled = self._leading.isdisjoint(tail.exits)
            rounding.reaches = not rounding.cancelled
        return rounding

    def _reaches(self, call: Call) -> bool:
        return not self._leading.isdisjoint(ref.version for ref in call.results()[:1])

    def _discretizes_a_weight(self, call: Call) -> bool:
        """With or without a scale. A sign or a comparison is mostly part of some other formula."""
        weights = (self._named[x] for x in self._sources(call) if x.endswith("/weight"))
        if (weight := next(weights, None)) is None or weight.size != _size(call):
            return False
        tail = self._tail(call)
        effects = traces.effects_on(weight, tail, self._values)
        if _compares(call) or traces.name_of(call) == "sign":
            return Effect.MERGES in effects
        return bool(effects - {Effect.NONE})

    def _goes_round(self, call: Call, sources: list[str]) -> bool:
        """Whether an activation's gradient has not come through the products that take its levels,
        but at most by a residual path. One that has is made from their weights."""
        layer, source = call.place.layer, next(iter(sources), "")
        named = source.endswith(("/input", "/output")) and is_within(layer_of(source), layer)
        if not named or any(is_within(each, layer) for each in self._again):
            return False

        def is_between(each: Call) -> bool:
            return is_within(each.place.layer, layer) and not traces.is_a_product(each)

        def onward(version: Version) -> list[Version]:
            return [x for r in self._readers.get(version, ()) if is_between(r) for x in r.outputs]

        def back(version: Version) -> list[Version]:
            maker = version.call
            if maker is None or not is_within(maker.place.layer, layer):
                return []
            return maker.reads if maker.place.phase == Phase.BACKWARD or is_between(maker) else []

        levels = _closure(call.outputs, onward)
        outputs = {self._named.get(f"{layer}/output"), *self._ends}
        takers = {r for x in levels for r in self._readers.get(x, ()) if not is_between(r)}
        if not levels.isdisjoint(outputs) or not all(
            is_within(x.place.layer, layer) for x in takers
        ):
            return False
        others = {x for each in filter(self._reaches, takers) for x in each.reads} - levels
        weights = {x for x in _closure(others, back) if x in self._state and x.size > 1}
        # With several uses, any of these may be a share of its gradient.
        made = (x for r in self._backward if is_within(r.place.layer, layer) for x in r.outputs)
        used = _closure((x for x in made if x.size == self._named[source].size), back)
        # NumPy or an extension may have made it from anything.
        unseen = any(x.origin == Origin.OUTSIDE and x not in self._names for x in used)
        return bool(weights) and weights.isdisjoint(used) and not unseen

    def _starves(self, call: Call, sources: list[str]) -> bool:
        if self._goes_round(call, sources):
            return True
        source = next(filter(self._gradient, sources), "")
        if not source or (gradient := self._gradient(source)) is None:
            return False
        size, layer = _size(call), call.place.layer
        if source.endswith("/weight") and gradient.held and gradient.size == size:
            given = self._gradients[source].value()
            if traces.is_only_at_the_ends(given, self._tail(call), self._values):
                return True

        def onward(each: Call) -> list[Call]:
            readers = (r for version in each.outputs for r in self._readers.get(version, ()))
            near = (r for r in readers if is_within(r.place.layer, layer))
            return [r for r in near if not traces.is_a_product(r)]

        # If its result is pooled, its own gradient is spread from a small one too.
        pooled = any(_size(each) < size for each in _closure([call], onward))
        return not pooled and traces.is_only_spread(gradient, size, layer)

    def _is_masked(self, call: Call, rounding: Rounding, lines: set[Any]) -> bool:
        """`lines` are those of the backward pass."""
        weights = (self._named[each] for each in rounding.sources if each.endswith("/weight"))
        layers = {x.place.layer for each in weights for x in self._readers.get(each, ())}
        own = {(each.place.layer, each.place.line) for each in (call, *self._tail(call).calls)}
        return len(layers) > 1 and not rounding.bridges and own.isdisjoint(lines)

    def _serves_another(self, call: Call) -> bool:
        def onward(each: Call) -> list[Call]:
            readers = (r for version in each.outputs for r in self._readers.get(version, ()))
            near = [r for r in readers if r.place.layer == call.place.layer]
            return [r for r in near if _size(r) <= _size(call) or _is_elementwise(r)]

        later = _closure([call], onward)
        return _size(call) == 1 or any(_rounds(x) and _size(x) > _size(call) for x in later)

    def _sources(self, call: Call) -> list[str]:
        sources: list[str] = []
        maker: Call | None = call
        while maker is not None and maker.reads:
            version = max(maker.reads, key=lambda each: each.size)
            names = self._names.get(version, [])
            sources += reversed(names)
            made_elsewhere = any(not each.endswith("/input") for each in names)
            maker = None if made_elsewhere or version.size < _size(call) else version.call
        return sources

    def _bridges(self, call: Call) -> set[str]:
        size = _size(call)

        def back(version: Version) -> list[Version]:
            maker = version.call
            if maker is None or maker is call or not _is_elementwise(maker):
                return []
            near = abs(maker.time - call.time) <= traces.MOST_CALLS_BETWEEN * 4
            return [each for each in maker.reads if each.size >= size and near]

        def onward(version: Version) -> list[Version]:
            readers = filter(_is_elementwise, self._readers.get(version, ()))
            near = (each for each in readers if each.time - call.time <= traces.MOST_CALLS_BETWEEN)
            return [made for each in near for made in each.outputs if made.size == size]

        before = _closure([each for each in call.reads if each.size >= size], back)
        after = _closure(call.outputs, onward)

        def joins(reader: Call) -> bool:
            others = set(reader.reads) - after
            names = [c.dialect.short_name(c) for c in (reader, *(x.call for x in others)) if c]
            # A residual connection only adds.
            if not any(each.startswith(("sub", "rsub")) for each in names):
                return False
            return self._reaches(reader) and not before.isdisjoint(_closure(others, back))

        readers = {each for version in after for each in self._readers.get(version, ())}
        return {each.place.layer for each in filter(_is_elementwise, readers) if joins(each)}


def _is_too_fine(quantizer: Quantizer, values: Values) -> bool:
    call = quantizer.rounding
    whole = call.dialect.grid(call) is not None
    refs = quantizer.scale_refs() + [quantizer.grid.input] if whole else call.results()[:1]
    rows = dict(zip(refs, values.rows([each.version for each in refs]), strict=True))
    if any(each is None for each in rows.values()):
        return False
    levels = np.abs(refs[-1].view(rows[refs[-1]]).astype(np.float64))
    if whole:
        scale = quantizer.scale(lambda ref: ref.view(rows[ref]))
        levels = levels / (np.inf if scale is None else scale.max())
    return bool(levels.any() and np.median(levels[levels > 0]) >= _WHOLE)
