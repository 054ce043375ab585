"""Holds each of a model's quantizers to what a quantizer is for."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from qparity._calls.coverage import counted, some
from qparity._causes.case import Cause
from qparity._checkup.outcome import Outcome
from qparity._checkup.quantizers import kinds
from qparity._checkup.quantizers.census import Census
from qparity._checkup.quantizers.flow import Rounding, flows
from qparity._checkup.quantizers.taps import Effect, Visit
from qparity._checkup.records import Step, worded
from qparity._checkup.subject import Subject
from qparity._keys import ROOT, ancestors_of, is_within, layer_of, name_of, parent_of
from qparity._native import Entry, Phase

SIDES = "the model", "its quantizers"
_STRAIGHT = "pass it straight through, as in x + (rounded - x).detach()"


@dataclasses.dataclass
class Fault:
    layer: str
    detail: str
    cause: Cause
    step: int = 0
    rounding: Rounding | None = None
    # A gradient that is lost after a quantizer may be lost in a later one.
    indirect: bool = False


def run(subject: Subject, outcome: Outcome) -> None:
    steps = {n: each for n, each in enumerate(flows(subject.trained())) if each is not None}
    if not steps:
        outcome.doubt("every step ran in eval mode; let before_step leave some in training mode")
        return
    judge = _Judge(Census(subject, steps))
    faults = sorted(judge.faults(), key=lambda each: subject.position(each.layer))
    direct = any(each.cause.id == "gradient-dropped" and not each.indirect for each in faults)
    indirect = [each for each in faults if each.indirect][-1 : 0 if direct else None]
    for fault in faults:
        if fault.indirect and fault not in indirect:
            continue
        backward = fault.cause.id == "gradient-dropped"
        key = f"{fault.layer}/{'input.grad' if backward else 'output'}"
        entry = Entry(key, fault.layer, Phase.BACKWARD if backward else Phase.FORWARD)
        finding = worded(entry, fault.detail, Step(fault.step))
        if fault.rounding is not None:
            finding.call = fault.rounding.site
        outcome.add(finding, fault.cause)
    for layer, reason in [] if outcome.findings else judge.doubts:
        entry = Entry(f"{layer}/output", layer, Phase.FORWARD)
        if not outcome.accepts(worded(entry, reason, Step(0)), Cause("", reason)):
            outcome.doubt(reason)
    if subject.recipe.loss is None and subject.recipe.step is None and not outcome.findings:
        outcome.doubt("without a loss no gradient can be followed; pass loss= or step=")
    if not judge.count and not outcome.findings:
        outcome.doubt("no quantizer could be tested; make each a module of its own")
    outcome.verdict.steps = len(subject.recipe.batches)
    outcome.verdict.compared = max(judge.count, len(faults))
    outcome.summary = (
        f"{counted(judge.count, 'quantizer')}: each is called, rounds and passes a gradient"
    )
    if judge.without_gradient:
        outcome.gaps.append(f"the gradient of {some(judge.without_gradient)} (none is needed)")


def _late(steps: Iterable[int]) -> list[int]:
    """The second half. A warm-up may end within the batches, but rounding may not."""
    ordered = sorted(set(steps))
    return ordered[len(ordered) // 2 :]


class _Judge:
    def __init__(self, census: Census) -> None:
        self._census = census
        self.count = 0
        self.doubts: list[tuple[str, str]] = []
        self.without_gradient: list[str] = []

    def faults(self) -> Iterator[Fault]:
        layers = self._census.layers()
        for path in self._census.quantizers + layers:
            if not self._census.visits(path) and (caller := self._census.taps.callers.get(path)):
                # Its roundings count as its caller's own.
                if (
                    kinds.switch_of(self._census.modules[path])
                    or caller not in self._census.roundings
                ):
                    yield self._in_float(path, [], None)
            elif not self._census.visits(path) and not self._census.roundings.get(path):
                yield from self._never_called(path)
            elif path in layers:
                yield from self._of_layer(path)
            elif (fault := self._of_module(path)) is not None:
                yield fault
        if self._census.quantizers or layers:
            return
        if others := [
            each for _, each in self._census.within(ROOT) if each.reaches and each.size > 1
        ]:
            where = f"{others[0].site.op} in {others[0].layer}"
            said = f"no quantizer was found, though {where} rounds; make each a module of its own"
            self.doubts.append((ROOT, said))
        else:
            said = "the model has no quantizer; prepare it for QAT, or leave this check out"
            yield Fault(ROOT, "nothing in it rounds", Cause("left-in-float", said))

    def _never_called(self, path: str) -> Iterator[Fault]:
        self.count += 1
        ran = {each for layer in self._census.taps.visits for each in ancestors_of(layer)}
        idle = next((each for each in reversed(ancestors_of(path)) if each not in ran), path)
        read = {key for flow in self._census.steps.values() for key in flow.read}
        said = "no step calls it; call it, or remove it"
        if bypassed := [
            key for key in self._census.parameters if key in read and is_within(layer_of(key), idle)
        ]:
            name = f"{layer_of(bypassed[0])}.{name_of(bypassed[0])}"
            said = f"{name} is used, but {idle} is never called, so it stays in float"
        elif idle not in self._census.quantizers and self._is_one_of_many(idle, ran):
            said = f"no batch reaches {idle}, so {path} was not tested; give batches that do"
            self.doubts.append((path, f"{said}, or name it in `accept`"))
            return
        yield Fault(path, "it never runs", Cause("quantizer-not-called", said))

    def _is_one_of_many(self, path: str, ran: set[str]) -> bool:
        """As an expert is: its like, in the same list, have run."""
        parent, kind = parent_of(path), type(self._census.modules[path])
        siblings = (each for each in ran if each != ROOT and parent_of(each) == parent)
        return not self._census.visits(parent) and any(
            type(self._census.modules[x]) is kind for x in siblings
        )

    def _of_module(self, path: str) -> Fault | None:
        self.count += 1
        visits, roundings = self._census.visits(path), self._census.within(path)
        late = _late(each.step for each in visits)
        size = max((each.size for _, each in roundings), default=0)
        main = [(step, each) for step, each in roundings if each.size == size]
        rounding = next((each for _, each in reversed(main)), None)
        reached = [
            flow.reaching[path] for flow in self._census.steps.values() if path in flow.reaching
        ]
        reached = reached or [each.reaches for _, each in main]
        if reached and not any(reached) and not any(each.arrived for each in visits):
            return _discarded(path, rounding)
        if (last := [x for step, x in main if step in late]) and all(x.cancelled for x in last):
            return _discarded(path, rounding)
        if kinds.has_no_range(self._census.modules[path]):
            said = "its observer has never run, so its scale fits nothing; let it observe first"
            return Fault(path, "it has no range", Cause("", said), 0, rounding)
        if fault := self._no_longer_called(path):
            return fault
        if all(each.effect == Effect.WIPES for each in visits if each.step in late):
            said = "its scale is far from its input's range; let its observer run, or set the scale"
            return Fault(path, "it wipes its input out", Cause("", said), 0, rounding)

        # A zero point is rounded too, and has few elements.
        covered: collections.Counter[int] = collections.Counter()
        for step, each in main:
            covered[step] += each.size * (each.reaches and not each.too_fine)
        with_op = {each.step for each in visits if 2 * covered[each.step] >= max(each.size, 1)}
        # Paddle 2's own make no call that can be seen.
        unseen = not main and kinds.only_rounds(self._census.modules[path])

        def rounds(effect: Effect, step: int) -> bool:
            # So few values may each be a level of the scale that they set.
            moves = effect != Effect.NONE or 0 < visits[-1].size < 4
            return effect == Effect.MERGES or (moves and (unseen or step in with_op))

        rounded = [each for each in visits if rounds(each.effect, each.step)]
        if not any(each.step in late for each in rounded):
            effect = visits[-1].effect
            if effect == Effect.NONE:
                effect = self._census.taps.effect_off_the_grid(path)
            if not rounds(effect, visits[-1].step):
                return self._in_float(path, [each.step for each in rounded], rounding)
            rounded = [each for each in visits if each.step in late]
        return self._gradient_of_module(path, rounded, main)

    def _no_longer_called(self, path: str) -> Fault | None:
        """Though its layer is. An expert that gets no more tokens is left out with its layer."""
        late, parent = _late(self._census.steps), parent_of(path)
        last = max((each.step for each in self._census.visits(path)), default=late[0])
        if last >= late[0] or not any(each.step in late for each in self._census.visits(parent)):
            return None
        said = f"{path} is called up to step {last}, and no longer"
        weight = f"{parent}/weight"
        trained = late[-1] in self._census.taps.richness.get(weight, ())
        if trained and any(weight in each.sources for _, each in self._census.within(path)):
            cause = Cause("quantizer-not-called", f"{said}, though its weight is still trained")
            return Fault(path, "it stops running", cause, last + 1)
        self.doubts.append(
            (path, f"{said}; give later batches that reach it, or name it in `accept`")
        )
        return None

    def _in_float(self, path: str, rounded: list[int], rounding: Rounding | None) -> Fault:
        if rounded:
            said = f"it rounds up to step {max(rounded)}, and no longer"
            return Fault(path, "it stops rounding", Cause("left-in-float", said), max(rounded) + 1)
        said = "nothing in it rounds"
        if rounding is not None:
            said = "its rounding leaves no trace: the scale is too small, or the result is not used"
        said = kinds.switch_of(self._census.modules[path]) or said
        if not kinds.only_observes(self._census.modules[path]):
            said += "; any warm-up has to end within the batches"
        return Fault(path, "its result is not rounded", Cause("left-in-float", said), 0, rounding)

    def _gradient_of_module(
        self, path: str, visits: list[Visit], main: list[tuple[int, Rounding]]
    ) -> Fault | None:
        rounding = next((each for _, each in main), None)
        # Its caller may take the gradient round it.
        bridged = any(not is_within(layer, path) for _, each in main for layer in each.bridges)
        if bridged and not any(each.asked for each in visits):
            return None
        needing = [each for each in visits if each.input_needs and each.graphed]
        if not needing:
            graphed = {each.step for each in visits if each.graphed}
            return self._starved(
                path, [(step, each) for step, each in main if step in graphed], True
            )
        # As with rounding, it is the second half that counts.
        telling = [each for each in needing if each.arrived or not each.output_needs]
        late = _late(each.step for each in telling)
        if any(each.passed for each in needing):
            needing = [each for each in telling if each.step in late] or needing
        step = needing[0].step
        # A 0 tests nothing, as behind a weight that starts at 0.
        if any(each.asked for each in needing) and not any(each.arrived for each in needing):
            needing = self._census.taps.visits_alone(path) or needing
        starving = _starve([x for x in main if x[0] in late])
        starving |= bool(late) and all(path in self._census.steps[each].spreading for each in late)
        if any(each.passed for each in needing) and not starving:
            return None
        if any(each.arrived or not each.output_needs for each in needing):
            said = Cause("gradient-dropped", f"its input gets no gradient through it; {_STRAIGHT}")
            return Fault(path, "the gradient stops here", said, step, rounding)
        if not any(each.asked for each in needing) and self._has_a_backward_pass():
            said = Cause(
                "gradient-dropped", "no gradient comes back to it; look for a detach() after it"
            )
            return Fault(path, "the gradient does not arrive", said, step, rounding, indirect=True)
        self.doubts.append((path, _only_zeros(path)))
        return None

    def _has_a_backward_pass(self) -> bool:
        return any(each.asked for visits in self._census.taps.visits.values() for each in visits)

    def _of_layer(self, path: str) -> Iterator[Fault]:
        own = [
            (step, each) for step, each in self._census.roundings.get(path, ()) if each.quantizes
        ]
        called = [each.step for each in self._census.visits(path)] or [step for step, _ in own]
        late = _late(called)
        if other := self._census.kin_that_rounds(path):
            said = Cause("left-in-float", f"{other}, of the same class, rounds its own")
            yield Fault(path, "its weight is not rounded", said)
        if not any(step in late for step, _ in own):
            others = [
                x
                for step, x in self._census.within(path)
                if step in late and x.reaches and x.size > 1
            ]
            if others:
                what = f"{others[0].site.op} in {path} rounds, but not as a quantizer is known to"
                self.doubts.append((path, f"{what}; make it a module, or name it in `accept`"))
            elif not other:
                self.count += 1
                yield self._in_float(path, [step for step, _ in own], None)
            return
        # Roundings of one tensor are one quantizer.
        groups: dict[Any, list[tuple[int, Rounding]]] = collections.defaultdict(list)
        for step, each in own:
            groups[each.sources[0] if each.sources else each.site.source].append((step, each))
        visits = self._census.visits(path)
        ungraphed = {x.step for x in visits} - {x.step for x in visits if x.graphed}
        for group in groups.values():
            self.count += 1
            used = [(step, each) for step, each in group if each.reaches]
            if not used:
                yield _discarded(path, group[0][1])
            elif all(each.too_fine for _, each in used):
                said = Cause(
                    "left-in-float", "its scale is so small that float32 has no finer steps"
                )
                yield Fault(path, "its result is not rounded", said, 0, used[0][1])
            elif fault := self._starved(path, [x for x in used if x[0] not in ungraphed], False):
                yield fault

    def _starved(
        self, path: str, roundings: list[tuple[int, Rounding]], whole: bool
    ) -> Fault | None:
        """Whether what is rounded goes without its gradient. `whole` is for a module whose input
        is outside the graph already."""
        richness = self._census.taps.richness
        needy = [
            (step, each, source)
            for step, each in roundings
            if (source := next((x for x in each.sources if step in richness.get(x, ())), ""))
        ]
        if not needy:
            self.without_gradient += [] if path in self.without_gradient else [path]
            return None
        visits = self._census.visits(path)
        late = _late(each.step for each in visits if each.arrived or not each.output_needs)
        needy = [each for each in needy if each[0] in late] or needy
        step, rounding, source = needy[0]
        fed = any(richness[key][number] > 2 * each.scales for number, each, key in needy)
        zeroed = all(each.derived and not each.bridges for _, each, _ in needy)
        if fed and not zeroed and not _starve([each[:2] for each in needy]):
            if all(each.masked for _, each, _ in needy):
                what = f"{source} is tied, so whether {path} passes it a gradient was not tested"
                self.doubts.append((path, f"{what}; make the quantizer a module of its own"))
            return None
        cut = whole or not any(each.output_needs for each in visits)
        if not (fed or cut or any(each.arrived for each in visits)):
            self.doubts.append((path, _only_zeros(path)))
            return None
        said = f"{source} gets no gradient through it; {_STRAIGHT}"
        if whole:
            said = (
                f"{source} is cut from the graph before it is rounded; look for detach() or .data"
            )
        return Fault(
            path, "the gradient stops here", Cause("gradient-dropped", said), step, rounding
        )


def _starve(roundings: list[tuple[int, Rounding]]) -> bool:
    known = [each.starves for _, each in roundings if each.quantizes]
    return bool(known) and all(known)


def _discarded(path: str, rounding: Rounding | None) -> Fault:
    said = "its result does not reach the loss"
    if rounding is not None and rounding.cancelled:
        said = "its result cancels or is passed over, so that the float value goes on"
    return Fault(path, "its result is not used", Cause("left-in-float", said), 0, rounding)


def _only_zeros(path: str) -> str:
    return (
        f"no gradient but 0 came back to {path}, so whether it passes one was not tested; "
        "train for more steps, or name it in `accept`"
    )
