"""Compares the optimizers' part of a step."""

from __future__ import annotations

from qparity._arrays import Array, same
from qparity._lockstep.noise import update_bound
from qparity._lockstep.pairing import FOLLOWER, LEADER
from qparity._lockstep.player import Player
from qparity._lockstep.snapshot import Snapshot
from qparity._lockstep.step import Step, state_rows
from qparity._native import Phase


def compare_update(step: Step, after: list[Snapshot]) -> None:
    """Both optimizers get the leader's gradients, and then the follower takes its state. `after`
    is each side's state after the passes."""
    follower, leader = step.players
    own, other = step.traces
    pairing = step.pairing
    paired = set(pairing.state.values())
    unpaired = {key: each for key, each in own.gradients.items() if key not in paired}
    settled = pairing.as_follower(LEADER, after[LEADER].state)

    # The sides may share their tensors, so each is read before the other is restored.
    after[LEADER].restore()
    _optimize(leader, other.gradients)
    their_end = pairing.as_follower(LEADER, leader.side.state())
    their_slots = leader.slots()

    after[FOLLOWER].restore()
    follower.side.load(settled)
    _optimize(follower, unpaired | pairing.as_follower(LEADER, other.gradients))
    own_end = pairing.as_follower(FOLLOWER, follower.side.state(like=their_end))
    own_slots = follower.slots(like=their_slots)

    rows = state_rows([own_slots, their_slots], Phase.END)
    rows |= state_rows([own_end, their_end], Phase.END)
    for key, row in rows.items():
        value = row.values[FOLLOWER]
        if value.shape == row.values[LEADER].shape and not same(*row.values):
            row.bound = update_bound(value, settled.get(key), step.state_epsilon, step.alike)
    step.judge(rows)

    tensors = follower.side.tensors() | follower.side.slots(follower.optimizer)
    for key, row in rows.items():
        if row.values[FOLLOWER] is not row.values[LEADER]:
            follower.side.assign(tensors[key], row.values[LEADER])
    astray = [*unpaired, *(key for key in other.gradients if key not in pairing.state)]
    if astray and follower.optimizer is not None:
        step.give_up(
            f"the passes agreed, but {astray[0]} is trained and has no counterpart, so the "
            "models cannot start another step from one state; keep it alike in both models"
        )


def _optimize(player: Player, gradients: dict[str, Array]) -> None:
    player.clear_gradients()
    if player.optimizer is None or not player.training:
        return
    for key, tensor in player.side.tensors().items():
        if key in gradients and player.side.needs_gradient(tensor):
            player.side.set_gradient(tensor, gradients[key])
    player.optimizer.step()
    player.clear_gradients()
