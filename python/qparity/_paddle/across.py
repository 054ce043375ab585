"""What a Paddle model needs when the other side is of another framework."""

from __future__ import annotations

from typing import Any

from qparity._frameworks.side import Side
from qparity._names import Names
from qparity._native import Phase
from qparity._paddle import meeting
from qparity._paddle.timeline import Timeline
from qparity._pairing import FOLLOWER, LEADER, Pairing
from qparity._trace import Run

# PyTorch's names for the optimizers' slots that mean the same.
_SLOTS = {
    "velocity": "momentum_buffer",
    "moment1": "exp_avg",
    "moment2": "exp_avg_sq",
    "moment2_max": "max_exp_avg_sq",
    "inf_norm": "exp_inf",
    "mean_square": "square_avg",
    "mean_grad": "grad_avg",
    "_avg_squared_grad": "square_avg",
    "_avg_squared_update": "acc_delta",
}


def slot_name(optimizer: Any, slot: str) -> str:
    if slot == "moment":
        return "exp_avg" if "inf_norm" in optimizer._accumulators else "sum"
    return _SLOTS.get(slot, slot)


def date_slots(run: Run, updates: int) -> None:
    """A slot that the other side lacks is never adopted, so its roundings add up."""
    for point in run.points:
        if point.phase == Phase.START and point.name != "@before" and point.ref is not None:
            point.ref.version.age = updates


def _own_names(side: Side) -> Names:
    """For two runs of one model."""
    state = {key: side.peek(each) for key, each in side.tensors().items()}
    return Names(Pairing([side, side], [state, state]))


def complete(timeline: Timeline, guide: Timeline | None, names: Names, leader: Run | None) -> None:
    """`guide` is the same step in dygraph mode, from which a program gets its layers."""
    if guide is None or guide.run.error or guide.run.failure:
        meeting.complete_alone(timeline, LEADER if leader is None else FOLLOWER, names)
    else:
        # It has made no update.
        guide.run.points = [each for each in guide.run.points if each.phase != Phase.END]
        meeting.complete([guide, timeline], _own_names(timeline.side))
        timeline.run.transposed_calls |= guide.run.transposed_calls
    if leader is not None:
        meeting.mark_same(timeline.run, leader, names)
