"""qparity.check"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from qparity import _folder, _native
from qparity._dump import PathLike
from qparity._frameworks import side_for
from qparity._keys import escaped
from qparity._lockstep.doubts import COPY_ADVICE
from qparity._lockstep.journal import Journal
from qparity._lockstep.lockstep import Lockstep
from qparity._lockstep.narrow import narrow_down
from qparity._lockstep.player import Player
from qparity._restore import restoring
from qparity._result import Result

T = TypeVar("T")
Loss = Callable[[Any, Any], Any]
Optimizer = Callable[[list[Any]], Any]


def check(
    reference: Any,
    candidate: Any,
    batches: Iterable[Any],
    *,
    loss: Loss | tuple[Loss, Loss] | None = None,
    optimizer: Optimizer | tuple[Optimizer, Optimizer] | None = None,
    before_step: Callable[[Any, int], object] | None = None,
    out: PathLike | None = None,
    tolerance: Mapping[str, tuple[float, float]] | None = None,
    accept: Mapping[str, str] | None = None,
) -> Result:
    """Trains two models in lockstep, one step for each batch, and says whether they agree.

    Both models end as they began, whatever the verdict, and after an exception too.

    Args:
        reference: A torch.nn.Module or a paddle.nn.Layer.
        candidate: The same model compiled, exported, rewritten, converted, on another device, in
            the other framework, or implemented again. A Paddle static Program may come in a pair
            with its outputs.
        batches: Pairs of input and target. An input may be a tuple or a dict.
        loss: Gives a scalar from output and target. Without it only forward passes are compared.
        optimizer: Makes an optimizer from a list of parameters. This and `loss` may be a pair,
            the reference's and the candidate's.
        before_step: Is called with each model and the step's number. A step in which the
            reference is in eval mode has no backward pass.
        out: A folder for the two dumps and verdict.json.
        tolerance: (rtol, atol) in place of the derived bound, by pattern of a key or a layer.
        accept: Differences that you know of, as patterns with a reason. "PATTERN[CAUSE]" accepts
            that cause alone. The verdict lists what each let through.
    """
    sides = [side_for(reference, "reference"), side_for(candidate, "candidate")]
    sides[0].other, sides[1].other = sides[1], sides[0]
    losses, optimizers = _for_each_side(loss, "loss"), _for_each_side(optimizer, "optimizer")
    if optimizer is not None and loss is None:
        raise ValueError("an optimizer needs a loss to minimize; pass loss=")
    if sides[0].is_tensor(batches) or sides[1].is_tensor(batches):
        raise TypeError("batches is a tensor; pass a list of (input, target) pairs")
    rules = make_rules(tolerance, accept)
    folder = None if out is None else Path(out)
    if folder is not None:
        _folder.require_replaceable(folder)

    with restoring(sides):
        players = [Player(*each) for each in zip(sides, losses, optimizers, strict=True)]
        # Only eager code in floats can adopt the other side's values.
        if sides[1].eager and sides[1].trains() and not (sides[0].eager and sides[0].trains()):
            players.reverse()
        journal = None if folder is None else Journal(folder, [p.side for p in players], rules)
        lockstep = Lockstep(players, rules, before_step, journal)
        if reference is candidate:
            reason = f"the reference and the candidate are one object; {COPY_ADVICE}"
            lockstep.verdict.reason, batches = reason, ()
        try:
            lockstep.run(batches, must_train=optimizer is not None)
            whole = not players[1].side.tappable
            if lockstep.verdict.first is not None and whole:
                narrow_down(lockstep, players, rules)
            result = Result(lockstep.verdict, folder, _summary(lockstep, players), not whole)
            if journal is not None:
                journal.close(lockstep.verdict)
        finally:
            if journal is not None:
                journal.abandon()
    if folder is not None:
        _folder.write_verdict(folder, result)
    return result


def make_rules(
    tolerance: Mapping[str, tuple[float, float]] | None,
    accept: Mapping[str, str] | None,
    causes: bool = True,
) -> _native.Rules:
    rules = _native.Rules()
    for pattern, pair in (tolerance or {}).items():
        if not isinstance(pair, tuple) or len(pair) != 2 or not all(each >= 0 for each in pair):
            raise ValueError(f"the tolerance for {pattern!r} must be (rtol, atol), neither below 0")
        rules.tolerate(_as_stored(pattern), *pair)
    for pattern, reason in (accept or {}).items():
        if rules.accept(_as_stored(pattern), reason) and not causes:
            raise ValueError(f"a Recorder names no causes, so leave the cause out of {pattern!r}")
    return rules


def _as_stored(pattern: str) -> str:
    return re.sub(r"@(?!(before|after)$)", escaped("@"), pattern)


def _for_each_side(given: T | tuple[T, T] | None, name: str) -> tuple[T | None, T | None]:
    pair = given if isinstance(given, tuple) else (given, given)
    if given is not None and (len(pair) != 2 or not all(map(callable, pair))):
        example = "lambda params: SGD(params, lr=0.01)" if name == "optimizer" else "cross_entropy"
        raise TypeError(f"{name} must be a function, such as {example}, or a pair of them")
    return pair


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _summary(lockstep: Lockstep, players: list[Player]) -> list[tuple[str, str]]:
    """Adds notes to the verdict, and gives lines on what was covered and what was not."""
    verdict = lockstep.verdict
    if verdict.steps == 0:
        return []
    if count := lockstep.steps_changed_by_taps:
        on_cpu = "cpu" in players[1].side.device()
        unsteady = "" if on_cpu else " (or its kernels vary from run to run)"
        verdict.note(
            f"taps changed the {players[1].side.name}'s result in {_counted(count, 'step')}"
            f"{unsteady}, so it was also judged untapped, against the noise that each step's "
            "near-ties allow"
        )
    for player, keys in zip(players, lockstep.pairing.unpaired, strict=True):
        if keys and players[1].side.trains():
            more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
            verdict.note(f"only the {player.side.name} has {', '.join(keys[:3])}{more}")
    if verdict.first is not None:
        return []
    covered = [
        _counted(len(lockstep.tapped), "module") + " tapped",
        _counted(verdict.near_ties, "near-tie") + " excused",
        _counted(len(lockstep.probed), "quantizer") + " probed",
        f"{len(lockstep.audited)} audited by the referee",
    ]
    tested = {
        "gradients": lockstep.gradients_compared,
        "the optimizer": lockstep.gradients_compared and players[0].optimizer is not None,
        "eval steps": lockstep.steps_by_mode[False] > 0,
    }
    gaps = [name for name, done in tested.items() if not done]
    lines = [("covered", ", ".join(covered))]
    return lines + [("gaps", "not tested: " + ", ".join(gaps))] if gaps else lines
