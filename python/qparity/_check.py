"""qparity.check"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from qparity import _folder, _interrupts, _native, _progress
from qparity._calls.coverage import counted, some
from qparity._calls.doubts import COPY_ADVICE
from qparity._calls.lockstep import CallLockstep
from qparity._calls.reference_first import ReferenceFirst
from qparity._calls.stepper import Stepper
from qparity._deployed.check import Options, check_deployed
from qparity._deployed.runner import Runner
from qparity._deployed.runners import model_for, trained_and_deployed
from qparity._deployed.runners.modules import is_foreign
from qparity._dump import PathLike
from qparity._evidence.keeper import Keeper
from qparity._frameworks.side import Side
from qparity._journal import conclude
from qparity._keys import escaped
from qparity._ranks import world
from qparity._restore import restoring
from qparity._result import Result

if TYPE_CHECKING:
    from qparity._ranks.job import Job

T = TypeVar("T")
Loss = Callable[[Any, Any], Any]
Optimizer = Callable[[list[Any]], Any]
Step = Callable[[Any, Any, Any], Any]
_ONE_OBJECT = f"the reference and the candidate are one object; {COPY_ADVICE}"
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
    capture: Literal["all"] | None = None,
) -> Result:
    """Trains two models in lockstep, one step for each batch, and says whether they agree.

    Both models end as they began, whatever the verdict, and after an exception too.

    Args:
        reference: A torch.nn.Module or a paddle.nn.Layer.
        candidate: The same model compiled, exported, rewritten, converted, on another device, in
            the other framework, or implemented again. A Paddle static Program may come in a pair
            with its outputs. Also the path of an ONNX file, an ONNX Runtime session, or a Paddle
            predictor; of such a deployed model only forward passes are compared.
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
        capture: "all" stores every tensor of every step whole, and every step's calls. By default
            the largest tensors of a large model become digests.
    """
    if capture not in (None, "all"):
        raise ValueError(f'capture is {capture!r}; give "all", or leave it out')
    if capture and out is None:
        raise ValueError('capture="all" says what the dumps hold; give out= a folder for them')
    models = [model_for(reference, "reference"), model_for(candidate, "candidate")]
    sides = [each for each in models if isinstance(each, Side)]
    if (job := _job_for(sides)) is not None:
        sides = job.sides
    for side, other in itertools.permutations(sides, 2):
        side.other = other
    losses, optimizers = _for_each_side(loss, "loss"), _for_each_side(optimizer, "optimizer")
    steps = _for_each_side(step, "step")
    require_recipe(batches, loss, optimizer, step)
    trains = loss is not None or step is not None
    runners = None if job else trained_and_deployed(models, trains)
    if step is not None and (runners or any(side.framework != "torch" for side in sides)):
        raise ValueError("step= needs two PyTorch models that can train; for any other pass loss=")
    rules = make_rules(tolerance, accept)
    folder = None if out is None else Path(out)
    rank = world.own_rank()
    if folder is not None and (job or rank is not None):
        folder /= f"rank{rank or 0}"
    alone = job is None and rank is not None

    together = job.running() if job else contextlib.nullcontext()
    with _interrupts.guarded(), _progress.shown("check"), together, restoring(sides):
        if folder is not None:
            _folder.require_replaceable(folder)
        if runners is not None:
            reason = _why_not_deployed(runners[1], optimizer is not None, reference is candidate)
            options = Options(rules, before_step, folder, keep_going, capture == "all")
            return check_deployed(*runners, batches, options, reason)

        keeper = Keeper(folder, sides, rules, capture == "all")
        steppers = [_stepper(*each) for each in zip(sides, losses, optimizers, steps, strict=True)]
        make = job.lockstep if job else _kind_of_lockstep(sides, alone)
        lockstep = make(steppers, rules, before_step, keeper, keep_going)
        if reason := _why_not_run(sides, reference is candidate) or (job.reason if job else ""):
            lockstep.verdict.reason, batches = reason, ()

        def run() -> list[tuple[str, str]]:
            lockstep.run(batches, must_train=optimizer is not None)
            return _summary(lockstep, sides, optimizer is not None, alone)

        return conclude(keeper, lockstep.verdict, run)


def require_recipe(batches: Any, loss: Any, optimizer: Any, step: Any) -> None:
    if step is not None and loss is not None:
        raise ValueError("a step computes its own loss; pass step= or loss=, not both")
    if optimizer is not None and loss is None and step is None:
        raise ValueError("an optimizer needs a loss to minimize; pass loss= or step=")
    if is_foreign(batches):
        raise TypeError("batches is a tensor; pass a list of (input, target) pairs")


def _job_for(sides: list[Side]) -> Job | None:
    if len(sides) < 2 or not world.torch_distributed():
        return None
    from qparity._ranks.job import Job

    return Job.of(sides)


def _stepper(
    side: Side, loss: Loss | None, optimizer: Optimizer | None, step: Step | None
) -> Stepper:
    if side.framework == "paddle":
        from qparity._paddle.stepper import PaddleStepper

        return PaddleStepper(side, loss, optimizer)
    from qparity._aten.stepper import TorchStepper

    return TorchStepper(side, loss, optimizer, step)


def _kind_of_lockstep(sides: list[Side], alone: bool) -> Callable[..., CallLockstep]:
    """`alone` says that this is one of several ranks, each with a check of its own."""
    reference, candidate = sides
    # Two Paddle models draw the same masks, and need adopt none.
    if not (candidate.framework == "torch" and candidate.eager):
        return CallLockstep
    if not reference.eager:
        return ReferenceFirst
    if alone and reference.framework == "torch" and world.torch_distributed():
        from qparity._ranks.alone import AloneLockstep

        return AloneLockstep
    return CallLockstep


def _why_not_run(sides: list[Side], one_object: bool) -> str:
    if one_object:
        return _ONE_OBJECT
    return sides[0].why_unseen() or sides[1].why_unseen()


def _why_not_deployed(deployed: Runner, optimized: bool, one_object: bool) -> str:
    if one_object:
        return _ONE_OBJECT
    why = f"since the {deployed.name} runs in integers, or was made for inference"
    said = f"an optimizer was given, but no gradient can be compared, {why}"
    return f"{said}; leave out the optimizer" if optimized else ""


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
            raise ValueError(f"a Recorder accepts by place, so leave the cause out of {pattern!r}")
    return rules


def _as_stored(pattern: str) -> str:
    return re.sub(r"@(?!(before|after)$)", escaped("@"), pattern)


def _for_each_side(given: T | tuple[T, T] | None, name: str) -> tuple[T | None, T | None]:
    pair = given if isinstance(given, tuple) else (given, given)
    if given is not None and (len(pair) != 2 or not all(map(callable, pair))):
        raise TypeError(f"{name} must be a function, such as {_EXAMPLES[name]}, or a pair of them")
    return pair


def _summary(
    lockstep: CallLockstep, sides: list[Side], optimized: bool, alone: bool
) -> list[tuple[str, str]]:
    """Adds notes to the verdict, and gives lines on what was covered and what was not."""
    verdict, seen = lockstep.verdict, lockstep.seen
    if verdict.steps == 0:
        return []
    for side, keys in zip(sides, lockstep.pairing.unpaired, strict=True):
        if keys:
            verdict.note(f"only the {side.name} has {some(keys)}")
    if verdict.first is not None:
        return []
    covered = [
        counted(len(seen.modules), "module") + " compared",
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
    if alone:
        gaps.append("the ranks against one process (each rank was checked alone)")
    if seen.lone_tensors_outside:
        gaps.append("some tensors outside the models that the steps change")
    if seen.never_called:
        gaps.append(f"{some(sorted(seen.never_called))} (never called)")
    lines = [*lockstep.lines(), ("covered", ", ".join(covered))]
    return lines + [("gaps", "not tested: " + ", ".join(gaps))] if gaps else lines
