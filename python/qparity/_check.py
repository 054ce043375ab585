"""qparity.check"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from qparity import _folder, _native
from qparity._calls.lockstep import CallLockstep
from qparity._calls.stepper import Stepper
from qparity._dump import PathLike
from qparity._frameworks import side_for
from qparity._frameworks.side import Side
from qparity._keys import escaped
from qparity._lockstep.coverage import counted, some
from qparity._lockstep.doubts import COPY_ADVICE
from qparity._lockstep.journal import Journal
from qparity._lockstep.lockstep import Lockstep
from qparity._lockstep.narrow import narrow_down
from qparity._lockstep.pairing import class_name
from qparity._lockstep.player import Player
from qparity._restore import restoring
from qparity._result import Result

T = TypeVar("T")
Loss = Callable[[Any, Any], Any]
Optimizer = Callable[[list[Any]], Any]
Step = Callable[[Any, Any, Any], Any]
_EXAMPLES = {
    "loss": "cross_entropy",
    "optimizer": "lambda params: SGD(params, lr=0.01)",
    "step": "step(model, optimizer, batch)",
}


def check(
    reference: Any,
    candidate: Any,
    batches: Iterable[Any],
    *,
    loss: Loss | tuple[Loss, Loss] | None = None,
    optimizer: Optimizer | tuple[Optimizer, Optimizer] | None = None,
    step: Step | tuple[Step, Step] | None = None,
    before_step: Callable[[Any, int], object] | None = None,
    out: PathLike | None = None,
    tolerance: Mapping[str, tuple[float, float]] | None = None,
    accept: Mapping[str, str] | None = None,
    keep_going: bool = False,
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
        step: Your whole step in place of `loss`, as step(model, optimizer, batch), which returns
            the loss. It gets what `optimizer` made and the batch as given, and may be a pair too.
        before_step: Is called with each model and the step's number. A step in which the
            reference is in eval mode has no backward pass.
        out: A folder for the two dumps and verdict.json.
        tolerance: (rtol, atol) in place of the derived bound, by pattern of a key or a layer.
        accept: Differences that you know of, as patterns with a reason. "PATTERN[CAUSE]" accepts
            that cause alone. The verdict lists what each let through.
        keep_going: Goes on after a finding, to every other that does not follow from it.
    """
    sides = [side_for(reference, "reference"), side_for(candidate, "candidate")]
    sides[0].other, sides[1].other = sides[1], sides[0]
    losses, optimizers = _for_each_side(loss, "loss"), _for_each_side(optimizer, "optimizer")
    steps = _for_each_side(step, "step")
    if step is not None and loss is not None:
        raise ValueError("a step computes its own loss; pass step= or loss=, not both")
    if optimizer is not None and loss is None and step is None:
        raise ValueError("an optimizer needs a loss to minimize; pass loss= or step=")
    frameworks = {side.framework for side in sides}
    by_calls = all(side.shows_calls for side in sides) and (
        len(frameworks) == 1 or _meet_by_calls(sides)
    )
    if step is not None and not (by_calls and frameworks == {"torch"}):
        raise ValueError("step= needs two eager PyTorch models; for any other pair pass loss=")
    if keep_going and not by_calls:
        raise ValueError("keep_going= needs models that are judged by their calls; leave it out")
    # Only on the CPU is it known that every kernel stays within its oracle's bound.
    by_calls &= step is not None or keep_going or all(map(_is_on_cpu, sides))
    if sides[0].is_tensor(batches) or sides[1].is_tensor(batches):
        raise TypeError("batches is a tensor; pass a list of (input, target) pairs")
    rules = make_rules(tolerance, accept)
    folder = None if out is None else Path(out)
    if folder is not None:
        _folder.require_replaceable(folder)

    with restoring(sides):
        # Only eager code in floats can adopt the other side's values.
        adopts = [side.eager and side.trains() for side in sides]
        swapped = adopts[1] and not adopts[0] and not by_calls
        order = slice(None, None, -1 if swapped else 1)
        journal = None if folder is None else Journal(folder, sides[order], rules)
        lockstep: Lockstep | CallLockstep
        if by_calls:
            steppers = [
                _stepper(*each) for each in zip(sides, losses, optimizers, steps, strict=True)
            ]
            lockstep = CallLockstep(steppers, rules, before_step, journal, keep_going)
        else:
            players = [Player(*each) for each in zip(sides, losses, optimizers, strict=True)]
            lockstep = Lockstep(players[order], rules, before_step, journal)
        if reference is candidate:
            reason = f"the reference and the candidate are one object; {COPY_ADVICE}"
            lockstep.verdict.reason, batches = reason, ()
        try:
            lockstep.run(batches, must_train=optimizer is not None)
            whole = not (by_calls or sides[order][1].tappable)
            if lockstep.verdict.first is not None and isinstance(lockstep, Lockstep) and whole:
                narrow_down(lockstep, players[order], rules)
            lines = _summary(lockstep, sides[order], optimizer is not None)
            result = Result(lockstep.verdict, folder, lines, not whole)
            if journal is not None:
                journal.close(lockstep.verdict)
        finally:
            if journal is not None:
                journal.abandon()
    if folder is not None:
        _folder.write_verdict(folder, result)
    return result


def _stepper(
    side: Side, loss: Loss | None, optimizer: Optimizer | None, step: Step | None
) -> Stepper:
    if side.framework == "paddle":
        from qparity._paddle.stepper import PaddleStepper

        return PaddleStepper(side, loss, optimizer)
    from qparity._aten.stepper import TorchStepper

    return TorchStepper(side, loss, optimizer, step)


def _meet_by_calls(sides: list[Side]) -> bool:
    """For two frameworks. A static program gets its layers from its model in dygraph mode, and
    cannot take the candidate's dropout masks."""
    names = map(class_name, sides[0].modules().values())
    follows = sides[0].eager or "Dropout" not in names
    return follows and all(side.tappable and _is_on_cpu(side) for side in sides)


def _is_on_cpu(side: Side) -> bool:
    return side.device() in ("cpu", "Place(cpu)")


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
        raise TypeError(f"{name} must be a function, such as {_EXAMPLES[name]}, or a pair of them")
    return pair


def _summary(
    lockstep: Lockstep | CallLockstep, sides: list[Side], optimized: bool
) -> list[tuple[str, str]]:
    """Adds notes to the verdict, and gives lines on what was covered and what was not."""
    verdict, seen = lockstep.verdict, lockstep.seen
    if verdict.steps == 0:
        return []
    for side, keys in zip(sides, lockstep.pairing.unpaired, strict=True):
        if keys and sides[1].trains():
            verdict.note(f"only the {side.name} has {some(keys)}")
    if verdict.first is not None:
        return []
    covered = [
        counted(len(seen.modules), "module") + " tapped",
        counted(verdict.near_ties, "near-tie") + " excused",
        counted(len(seen.prober.probed), "quantizer") + " probed",
        f"{len(seen.audited)} audited by the referee",
    ]
    tested = {
        "gradients": seen.gradients_compared,
        "the optimizer": seen.gradients_compared and optimized,
        "eval steps": seen.steps_by_mode[False] > 0,
    }
    gaps = [name for name, done in tested.items() if not done]
    if seen.lone_tensors_outside:
        gaps.append("some tensors outside the models that the steps change")
    if seen.never_called:
        gaps.append(f"{some(sorted(seen.never_called))} (never called)")
    lines = [*lockstep.lines(), ("covered", ", ".join(covered))]
    return lines + [("gaps", "not tested: " + ", ".join(gaps))] if gaps else lines
