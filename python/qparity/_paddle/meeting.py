"""Completes the runs of a step together, since a program's layers are known from the other side."""

from __future__ import annotations

import collections

import numpy as np

from qparity._arrays import FLOAT32_EPSILON
from qparity._calls import arrays
from qparity._keys import is_within, layer_of, numbered
from qparity._names import Names
from qparity._native import Phase
from qparity._paddle import tensors
from qparity._paddle.alignment import Alignment
from qparity._paddle.recorder import Visit
from qparity._paddle.stand_ins import StandIn
from qparity._paddle.timeline import Timeline, gradient_point
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import Origin, Point, Ref, Run

_ROLES = FOLLOWER, LEADER


def are_plainly_equal(timelines: list[Timeline], names: Names) -> bool:
    """To their last digits. An update may be smaller than those, so weights need the same bits."""
    own, theirs = (names.by_key(role, timelines[role].run) for role in _ROLES)
    required = [{key for key, p in each.items() if p.required and p.ref} for each in (own, theirs)]
    if required[FOLLOWER] != required[LEADER] or any(each.run.error for each in timelines):
        return False
    trained = {point.owner for point in own.values() if point.name == ".grad" and point.ref}

    def is_equal(point: Point, other: Point) -> bool:
        exact = point.phase == Phase.START or (point.phase == Phase.END and point.owner in trained)
        if point.same or exact or other.ref is None:
            return point.same
        values = point.value(), other.value()
        alike = values[0].shape == values[1].shape and point.dtype() is other.dtype()
        return alike and arrays.is_nearer(*values, arrays.last_digits(FLOAT32_EPSILON))

    return all(is_equal(p, theirs[key]) for key, p in own.items() if p.ref and key in theirs)


def complete_alone(timeline: Timeline, role: int, names: Names) -> None:
    timeline.open_programs()
    _place_by_state(timeline, role, names)
    timeline.complete()


def complete(timelines: list[Timeline], names: Names) -> None:
    role = min((LEADER, FOLLOWER), key=lambda each: len(timelines[each].visits))
    subject, guide = timelines[role], timelines[1 - role]
    complete_alone(guide, 1 - role, names)
    if subject.executions and len(subject.visits) < len(guide.visits):
        _infer_borders(subject, guide, role, names)
    else:
        complete_alone(subject, role, names)
    mark_same(timelines[FOLLOWER].run, timelines[LEADER].run, names)


def mark_same(follower: Run, leader: Run, names: Names) -> None:
    theirs = names.by_key(LEADER, leader)
    for key, point in names.by_key(FOLLOWER, follower).items():
        if point.ref is not None and (other := theirs.get(key)) and other.ref is not None:
            own, transposed = point.value(), names.is_transposed(point, follower)
            point.same = (
                point.ref.dtype is other.ref.dtype
                and arrays.fits(other.shape(), own.shape, transposed)
                and arrays.same_bits(own, arrays.fitted(other.value(), own, transposed))
            )


def _starts(timeline: Timeline, role: int, names: Names) -> dict[str, Ref]:
    points = names.by_key(role, timeline.run).items()
    given = {key: p.ref for key, p in points if p.given and p.phase != Phase.BACKWARD and p.ref}
    return {key.removesuffix("@before"): ref for key, ref in given.items()}


def _place_by_state(timeline: Timeline, role: int, names: Names) -> None:
    """With nothing else to go by, a call is in the last layer whose state was read."""
    keys = {ref.version: key for key, ref in _starts(timeline, role, names).items()}
    layer = ""
    for call in timeline.steps:
        read = (layer_of(keys[v]) for v in call.reads if v in keys and not keys[v].startswith("(b"))
        if (found := next(read, None)) is not None:
            layer = names.pairing.path_on(role, found) if role == LEADER else found
        if layer and is_within(layer, call.place.layer):
            call.place = call.place._replace(layer=layer)


def _infer_borders(subject: Timeline, guide: Timeline, role: int, names: Names) -> None:
    subject.open_programs()
    for time, call in enumerate(subject.forward_calls()):
        call.time = time
    starts = [_starts(subject, role, names), _starts(guide, 1 - role, names)]
    alignment = Alignment(subject, guide, starts, lambda path: names.pairing.path_on(role, path))
    visits = list(alignment.find_borders())
    subject.inferred = [own for _, own in visits]
    run, native = subject.run, set(subject.run.points)
    subject.complete()
    state = {p.ref.version: p.owner for p in native if p.name == "@before" and p.ref}
    for _, own in visits:
        calls = [each for each in alignment.calls_in(own) if each.outputs]
        if calls or own.outputs:
            run.counts[own.path] = own.number
            run.points += _border_points(own, [each.time for each in calls], run.exits)
        if calls and own.number == 1:
            given, made = [*own.inputs.values()], own.outputs.get("output")
            if len(given) != 1 or made is None:
                run.stand_ins[own.path] = None
            elif _is_whole(given[0], made):
                run.stand_ins[own.path] = StandIn(given[0], made, subject.side, state)
    if run.unseen:
        _pair_between_programs(subject, guide, alignment)
        _drop_partial_gradients(subject, visits, alignment)
    if subject.shows_all_calls() and run.error is None:
        run.points += _missing_gradients(subject, guide, visits, alignment)
    # Where some calls are unseen, others may have been lined up with their counterparts.
    firm = {point for point in run.points if point.ref in alignment.firm and not run.unseen}
    _drop_doubtful(subject, guide, role, names, native | firm)


def _pair_between_programs(subject: Timeline, guide: Timeline, alignment: Alignment) -> None:
    """Inside a layer too, since its borders may lie where nothing is seen."""
    named = {point.ref.version for point in guide.run.points if point.ref is not None}
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    for own, theirs in alignment.between_programs():
        maker = theirs.version.call
        if maker is None or theirs.version in named or guide.where[maker] not in alignment.visits:
            continue
        named.add(theirs.version)
        counts[maker.place.layer, maker.op.name] += 1
        name = numbered(maker.op.name, counts[maker.place.layer, maker.op.name])
        visits = alignment.visits[guide.where[maker]], guide.where[maker]
        for timeline, visit, ref in zip((subject, guide), visits, (own, theirs), strict=True):
            timeline.run.points.append(Point(visit.path, name, True, Phase.FORWARD, ref, 0).date())


def _drop_partial_gradients(
    subject: Timeline, visits: list[tuple[Visit, Visit]], alignment: Alignment
) -> None:
    """A sum of the shares that were seen lacks those of unseen code, unless Paddle gave it."""
    real = {ref for each in subject.executions for ref in each.output_gradients.values()}
    partial = {
        (own.path, f"{name}.grad")
        for theirs, own in visits
        for name in own.inputs | own.outputs
        if not alignment.sees_all_readers(theirs, name)
    }
    subject.run.points = [
        point
        for point in subject.run.points
        if (point.owner, point.name) not in partial
        or (point.ref in real and point.name.startswith("output"))
    ]


def _is_whole(given: Ref, made: Ref) -> bool:
    """Whether no part of the layer ran in dygraph mode, unseen, between two programs."""
    waiting, seen = [made.version], {given.version}
    while waiting:
        if (version := waiting.pop()) not in seen:
            seen.add(version)
            if version.origin == Origin.OUTSIDE:
                return False
            waiting += version.call.reads if version.call else ()
    return True


def _border_points(visit: Visit, times: list[int], exits: dict[str, float]) -> list[Point]:
    def made_at(ref: Ref) -> float:
        return -1 if ref.version.call is None else ref.version.call.time

    author = visit.caller.path if visit.caller else None
    start = min(times, default=max(map(made_at, visit.inputs.values()), default=-1) + 1) - 0.5
    end = max([*times, start - 0.5, *map(made_at, visit.outputs.values())]) + 0.5
    exits[visit.path] = end - 0.25
    points = [
        Point(visit.path, name, True, Phase.FORWARD, ref, start, author)
        for name, ref in visit.inputs.items()
    ]
    for name, ref in visit.outputs.items():
        points.append(Point(visit.path, name, True, Phase.FORWARD, ref, end))
        ref.version.observed = True
    return points


def _missing_gradients(
    subject: Timeline, guide: Timeline, visits: list[tuple[Visit, Visit]], alignment: Alignment
) -> list[Point]:
    """Zeros, at the borders to which the program takes no gradient."""
    theirs = {(each.owner, each.name): each for each in guide.run.points}
    modules = subject.side.modules()
    remark = "stop_gradient is set in the static program, and not in dygraph mode"
    if subject.loss is None:
        remark = (
            "stop_gradient is set on the static program's outputs, as when to_static has cached "
            "it under no_grad"
        )
    points = []
    for other, own in (each for each in visits if alignment.calls_in(each[1])):
        for name, value in (own.inputs | own.outputs).items():
            reached = bool(subject.gradients.shares.get(value.version))
            if name in own.inputs:
                reached = (
                    bool(subject.shares_within(own, value)[0]) or value in own.outputs.values()
                )
            # Such a value follows the place at which the gradient was stopped.
            step = subject.steps.get(value.version.call) if value.version.call else None
            follows = step is not None and step.stopped and subject.loss is not None
            if not reached and not follows and (other.path, f"{name}.grad") in theirs:
                zeros = np.zeros_like(tensors.content(value))
                points.append(
                    gradient_point(own, name, tensors.leaf(zeros, value.dtype, Origin.GIVEN))
                )
                points[-1].remark = remark
                module = modules.get(own.path)
                if any(each.detaches_in(module, value) for each in subject.executions):
                    points[-1].author = theirs[other.path, f"{name}.grad"].author = None
    return points


def _drop_doubtful(
    subject: Timeline, guide: Timeline, role: int, names: Names, firm: set[Point]
) -> None:
    """A border that is not firm places a difference, and is not enough to make one."""
    theirs = names.by_key(1 - role, guide.run)

    def differs(key: str, point: Point) -> bool:
        other = theirs.get(key)
        if other is None or point.ref is None or other.ref is None:
            return other is not None and point.ref is not other.ref
        return not subject.is_near(point.ref, guide, other.ref)

    points = names.by_key(role, subject.run)
    doubtful = {point for key, point in points.items() if point not in firm and differs(key, point)}
    if not subject.run.error and not any(differs(k, p) for k, p in points.items() if p in firm):
        subject.run.points = [each for each in subject.run.points if each not in doubtful]
    # Beside unseen code they are wrong too often for a difference of rounding to vouch for them.
    for point in doubtful if subject.run.unseen else ():
        point.doubtful = True
