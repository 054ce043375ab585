"""Which layer each call of a static program belongs to, and which values lie at its borders.

A program does not say: what Paddle notes of an op's layer is often wrong in its default mode. But
the other side has run the same code in dygraph mode, so the two lists of calls are lined up.
"""

from __future__ import annotations

import collections
import difflib
import functools
from collections.abc import Iterator
from typing import Any

from qparity._keys import LOSS, layer_of
from qparity._paddle import lines, ops
from qparity._paddle.recorder import Border, Visit
from qparity._paddle.tensors import shape_of
from qparity._paddle.timeline import Timeline
from qparity._trace import Call, Origin, Ref, Version

# Dygraph mode's name for an op, and a program's.
_SYNONYMS = {"linear": "matmul", "linear_v2": "matmul", "set_value": "set_value_with_tensor"}


def _tokens(calls: list[Call], keys: dict[Version, str]) -> tuple[Any, ...]:
    """The first call to read some state has its key, which tells one layer from the next."""
    unread, tokens = dict(keys), []
    for call in calls:
        name = call.op.name.removesuffix("_")
        shape = shape_of(call.made[0][1]) if call.made else None
        state = tuple(unread.pop(each) for each in call.reads if each in unread)
        constants = tuple(each for each in call.numbers() if isinstance(each, float))
        tokens.append((_SYNONYMS.get(name, name), shape, constants, state[:1]))
    return tuple(tokens)


@functools.lru_cache(maxsize=8)
def _matches(own: tuple[Any, ...], theirs: tuple[Any, ...]) -> list[tuple[int, int]]:
    """Whole tokens first; and in between, those that have the same op and shape."""
    found: list[tuple[int, int]] = []
    for kind, i, i_end, j, j_end in difflib.SequenceMatcher(None, own, theirs, False).get_opcodes():
        size = 4 if kind == "equal" else 2
        rough = [each[:size] for each in own[i:i_end]], [each[:size] for each in theirs[j:j_end]]
        for a, b, count in difflib.SequenceMatcher(None, *rough, False).get_matching_blocks():
            found += [(i + a + k, j + b + k) for k in range(count)]
    return found


class Alignment:
    def __init__(
        self, subject: Timeline, guide: Timeline, starts: list[dict[str, Ref]], paths: Any
    ) -> None:
        """`starts` has each side's state and batch by their common keys, the subject's first.
        `paths` gives the subject's name for a layer of the guide's."""
        self._subject, self._guide = subject, guide
        self._keys = [{ref.version: key for key, ref in each.items()} for each in starts]
        self._values = {
            r.version: starts[0][key] for key, r in starts[1].items() if key in starts[0]
        }
        self._modules = subject.side.modules(), guide.side.modules()
        self._twins: dict[Call, Call] = {}
        # The guide's calls whose twins have their constants too.
        self._alike: set[Call] = set()
        # The subject's values at borders that such a twin reads in place of the guide's.
        self.firm: set[Ref] = set()
        self._ties = {tie for each in subject.executions for tie in each.ties}
        native = {(each.path, each.number): each for each in subject.visits}
        # The subject's visit for each of the guide's.
        self.visits: dict[Visit, Visit] = {}
        for visit in guide.visits:
            path = paths(visit.path)
            caller = self.visits.get(visit.caller) if visit.caller else None
            self.visits[visit] = native.get((path, visit.number)) or Visit(
                path, visit.number, caller
            )
        self._native = set(subject.visits)
        self._line_up()

    def _line_up(self) -> None:
        own = [each for each in self._subject.forward_calls() if each not in self._ties]
        events: list[Any] = [e for e in self._guide.events if isinstance(e, (Call, Border))]
        forward = set(self._guide.forward_calls())
        places = [
            at for at, each in enumerate(events) if isinstance(each, Call) and each in forward
        ]
        tokens = _tokens(own, self._keys[0]), _tokens([events[at] for at in places], self._keys[1])
        pairs = _matches(*tokens)
        matches = [(i, places[j]) for i, j in pairs]
        self._alike = {events[places[j]] for i, j in pairs if tokens[0][i][:3] == tokens[1][j][:3]}
        last_i, last_j = -1, -1
        for i, j in [*matches, (len(own), len(events))]:
            if i > last_i + 1:
                before = own[last_i] if last_i >= 0 else None
                self._place_between(own[last_i + 1 : i], events[max(last_j, 0) : j + 1], before)
            if i < len(own):
                self._twins[events[j]] = own[i]
                self._place(own[i], self._guide.where[events[j]], events[j])
            last_i, last_j = i, j

    def _place(self, call: Call, visit: Visit, twin: Call | None = None) -> None:
        own = self.visits.get(visit)
        if call in self._subject.steps and own and own.is_within(self._subject.where[call]):
            self._subject.where[call] = own
            line = call.place.line or (twin.place.line if twin else None)
            call.place = call.place._replace(layer=own.path, line=line)

    def _place_between(self, calls: list[Call], events: list[Any], before: Call | None) -> None:
        """For calls that the guide does not make. `events` are what it did meanwhile."""
        options: list[Visit] = []
        for event in events:
            if isinstance(event, Border):
                options += [event.visit.caller or event.visit] if event.leaving else [event.visit]
            else:
                options.append(self._guide.where[event])
        options = [each for each in options if each in self.visits]
        spare = [self._guide.where[each] for each in events[1:-1] if isinstance(each, Call)]
        spare = [each for each in spare if each.path != LOSS]
        at, last = 0, self._frame_in(before, options[0]) if options else 0
        for index, call in enumerate(calls if options else ()):
            if (found := self._by_frames(call, options, at, last)) is not None:
                at, last = found
                self._place(call, options[at])
                continue
            owners = {layer_of(self._keys[0][each]) for each in call.reads if each in self._keys[0]}
            owner = next((each for each in options if each.path in owners), options[at])
            self._place(call, spare[index * len(spare) // len(calls)] if spare else owner)

    def _frame_in(self, call: Call | None, visit: Visit) -> int:
        """The line of the layer's `forward` at which the call was made, or 0."""
        step = self._subject.steps.get(call) if call else None
        return next((f.number for f in step.frames if self._holds(visit, f)), 0) if step else 0

    def _holds(self, visit: Visit, frame: lines.Frame) -> bool:
        own = self._modules[0].get(self.visits[visit].path)
        return lines.lies_in_forward(frame, own or self._modules[1].get(visit.path))

    def _by_frames(
        self, call: Call, options: list[Visit], at: int, last: int
    ) -> tuple[int, int] | None:
        step = self._subject.steps.get(call)
        for frame in step.frames if step else ():
            found = [k for k in range(at, len(options)) if self._holds(options[k], frame)]
            # Where the lines start again, so does another layer of the same class.
            others = [k for k in found if options[k] is not options[at]]
            if found:
                return (others if others and frame.number < last else found)[0], frame.number
        return None

    # Borders

    def find_borders(self) -> Iterator[tuple[Visit, Visit]]:
        """Gives the guide's visits for which the subject had none, each with the subject's."""
        self._members: dict[Visit, set[Call]] = collections.defaultdict(set)
        self._readers: dict[Version, list[Call]] = collections.defaultdict(list)
        for call in self._subject.forward_calls() + self._guide.forward_calls():
            for version in call.reads:
                self._readers[version].append(call)
            visit = self._subject.where.get(call)
            while visit is not None:
                self._members[visit].add(call)
                visit = visit.caller
        for border in (each for each in self._guide.events if isinstance(each, Border)):
            theirs, own = border.visit, self.visits[border.visit]
            if own in self._native:
                continue
            for name, value in (theirs.outputs if border.leaving else theirs.inputs).items():
                found = (
                    self._output(theirs, own, value) if border.leaving else self._input(own, value)
                )
                if (found := self._confirmed(found, value)) is not None:
                    (own.outputs if border.leaving else own.inputs)[name] = found
                    if border.leaving:
                        self._values[value.version] = found
            if border.leaving:
                yield theirs, own

    def between_programs(self) -> Iterator[tuple[Ref, Ref]]:
        """Each value that goes from a program to unseen code or back, with the guide's."""
        executors = {
            key: ref for each in self._subject.executions for key, ref in each.results.items()
        }
        for theirs, own in self._twins.items():
            for value, twin in zip(ops.refs_in(theirs), ops.refs_in(own), strict=False):
                if twin.version.origin == Origin.OUTSIDE and shape_of(twin) == shape_of(value):
                    yield twin, value
            for _, value in theirs.made:
                if (made := self._twin(value)) is not None and made.version in executors:
                    yield executors[made.version], value

    def sees_all_readers(self, theirs: Visit, name: str) -> bool:
        """Whether each call that gives to the gradient at this border is in a program."""
        value = (theirs.inputs | theirs.outputs)[name]
        readers = (each.reader for each in self._guide.gradients.shares.get(value.version, ()))
        return all(
            reader in self._twins
            for reader in readers
            if name in theirs.outputs or self._guide.where[reader].is_within(theirs)
        )

    def calls_in(self, visit: Visit) -> list[Call]:
        return sorted(self._members[visit], key=lambda each: each.time)

    def _twin(self, value: Ref) -> Ref | None:
        maker = value.version.call
        twin = self._twins.get(maker) if maker is not None else None
        if value.version in self._values or maker is None or twin is None:
            return self._values.get(value.version)
        alike = [
            [ref for _, ref in call.made if shape_of(ref) == shape_of(value)]
            for call in (maker, twin)
        ]
        return dict(zip(*alike, strict=False)).get(value)

    def _in_place_of(self, value: Ref) -> list[tuple[Call, Ref]]:
        """Each call of the guide's that reads it, with what its twin reads instead."""
        return [
            (reader, own)
            for reader in self._readers[value.version]
            if (twin := self._twins.get(reader)) is not None
            for theirs, own in zip(ops.refs_in(reader), ops.refs_in(twin), strict=False)
            if theirs is value and shape_of(own) == shape_of(value)
        ]

    def _as_it_is_read(self, value: Ref) -> Ref | None:
        return next((own for _, own in self._in_place_of(value)), None)

    def _confirmed(self, found: Ref | None, value: Ref) -> Ref | None:
        """A value that differs is not the border if the calls after it read one that does not."""
        if found is None or self._subject.is_near(found, self._guide, value):
            return found
        read = self._in_place_of(value)
        if read and all(self._subject.is_near(own, self._guide, value) for _, own in read):
            return read[0][1]
        if any(own is found and reader in self._alike for reader, own in read):
            self.firm.add(found)
        return found

    def _input(self, visit: Visit, value: Ref) -> Ref | None:
        twin, members = self._twin(value), self._members[visit]
        read = [ref for call in self.calls_in(visit) for ref in ops.refs_in(call)]
        read = [r for r in read if r.version.call not in members and shape_of(r) == shape_of(value)]
        if twin is None or twin in read:
            return twin or self._as_it_is_read(value)
        return next((each for each in read if _comes_from(each, twin)), twin)

    def _output(self, theirs: Visit, visit: Visit, value: Ref) -> Ref | None:
        handed_on = (
            visit.inputs.get(name) for name, each in theirs.inputs.items() if each is value
        )
        twin, members = next(handed_on, None) or self._twin(value), self._members[visit]
        leaving = [
            ref
            for call in self.calls_in(visit)
            for _, ref in call.made
            if shape_of(ref) == shape_of(value)
            and not members.issuperset(self._readers[ref.version])
        ]
        if twin is None:
            found = self._as_it_is_read(value)
            return found if found in leaving or not leaving else leaving[-1]
        if twin in leaving:
            return twin
        return next((each for each in reversed(leaving) if _comes_from(each, twin)), twin)


def _comes_from(value: Ref, source: Ref) -> bool:
    since = -1 if source.version.call is None else source.version.call.time
    waiting, seen = [value.version], set()
    while waiting:
        if (version := waiting.pop()) is source.version:
            return True
        if (call := version.call) is not None and call not in seen and call.time > since:
            seen.add(call)
            waiting += call.reads
    return False
