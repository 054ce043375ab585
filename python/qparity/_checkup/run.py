"""qparity.checkup"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from qparity import _folder, _interrupts, _progress
from qparity._calls.coverage import counted
from qparity._check import Loss, Optimizer, Step, check, make_rules, require_recipe
from qparity._checkup import evaluation, recompute, repeat, resume
from qparity._checkup.outcome import Outcome
from qparity._checkup.quantizers import judge
from qparity._checkup.report import Report
from qparity._checkup.subject import Subject
from qparity._checkup.trainee import Recipe
from qparity._dump import PathLike
from qparity._errors import first_line
from qparity._result import Result

_log = logging.getLogger("qparity")
_DEFAULT = {"repeat": repeat, "resume": resume, "eval": evaluation, "quantizers": judge}
_ALL = (*_DEFAULT, "recompute", "compile")


def checkup(
    make_model: Callable[[], Any],
    batches: Iterable[Any],
    *,
    loss: Loss | None = None,
    optimizer: Optimizer | None = None,
    step: Step | None = None,
    before_step: Callable[[Any, int], object] | None = None,
    checks: Iterable[str] | None = None,
    out: PathLike | None = None,
    tolerance: Mapping[str, tuple[float, float]] | None = None,
    accept: Mapping[str, str] | None = None,
) -> Report:
    """Checks one model, against sides that it builds itself.

    The process's generators and the batches end as they began.

    Args:
        make_model: Gives a new torch.nn.Module or paddle.nn.Layer each time that it is called.
        batches: As for `check`. They are read once, and kept.
        loss, optimizer, step, tolerance, accept: As for `check`, but never a pair.
        before_step: Is called with the model and the step's number, and in eval mode before an
            evaluation.
        checks: By default "repeat", "resume", "eval" and "quantizers". There are also "recompute"
            and "compile".
        out: A folder, which gets one for each check.
    """
    names = _names(checks)
    if hasattr(make_model, "named_parameters") and not isinstance(make_model, type):
        raise TypeError("make_model is a model; pass a function, as lambda: copy.deepcopy(model)")
    given = {"make_model": make_model, "loss": loss, "optimizer": optimizer, "step": step}
    for name, function in given.items():
        if not callable(function) and (function is not None or name == "make_model"):
            raise TypeError(f"{name} is a {type(function).__name__}; it must be one function")
    require_recipe(batches, loss, optimizer, step)
    make_rules(tolerance, accept)
    folders = {name: None if out is None else Path(out) / name for name in names}
    for folder in filter(None, folders.values()):
        _folder.require_replaceable(folder)

    with _interrupts.guarded(), _progress.shown("checkup"), contextlib.ExitStack() as stack:
        subject = Subject(
            make_model, Recipe([], loss, optimizer, step, before_step), batches, stack
        )
        subject.rehearse()
        runner = _Checks(subject, tolerance, accept)
        done = {name: runner.run(name, folder) for name, folder in folders.items()}
    return Report(done)


def _names(checks: Iterable[str] | None) -> list[str]:
    if isinstance(checks, str):
        raise TypeError(f"checks is a text; pass a list, as [{checks!r}]")
    names = list(dict.fromkeys(_DEFAULT if checks is None else checks))
    unknown = [each for each in names if each not in _ALL]
    if unknown or not names:
        what = f"there is no check {unknown[0]!r}" if unknown else "checks is empty"
        raise ValueError(f"{what}; choose from {', '.join(_ALL)}")
    return names


class _Checks:
    def __init__(
        self,
        subject: Subject,
        tolerance: Mapping[str, tuple[float, float]] | None,
        accept: Mapping[str, str] | None,
    ) -> None:
        self._subject, recipe = subject, subject.recipe
        self._rules = make_rules(tolerance, accept)
        self._check = functools.partial(
            check,
            batches=recipe.batches,
            loss=recipe.loss,
            optimizer=recipe.optimizer,
            step=recipe.step,
            before_step=recipe.before_step,
            tolerance=tolerance,
            accept=accept,
        )

    def run(self, name: str, folder: Path | None) -> tuple[Result, str]:
        """Gives what it has covered too."""
        subject = self._subject
        outcome = Outcome(self._rules, _DEFAULT.get(name, recompute).SIDES)
        _progress.stage(name)
        try:
            if not subject.recipe.batches:
                outcome.doubt("there was no batch")
            elif name in _DEFAULT:
                _DEFAULT[name].run(subject, outcome)
                outcome.doubt("" if outcome.findings else subject.doubt)
            elif name == "compile":
                return self._compile(folder)
            elif (done := self._recompute(outcome, folder)) is not None:
                return done
        except Exception as error:
            _interrupts.catch_up()
            _log.debug("the check %s could not be done", name, exc_info=True)
            outcome.doubt(f"it could not be done ({first_line(error)})")
        return outcome.result(folder), outcome.summary

    def _pair(self) -> list[Any]:
        self._subject.restore()
        return [self._subject.another(own_names=False) for _ in range(2)]

    def _compile(self, folder: Path | None) -> tuple[Result, str]:
        plain, other = (each.side.model for each in self._pair())
        result = self._check(plain, self._subject.framework.compiled(other), out=folder)
        return result, f"eager against compiled, {counted(result.steps, 'step')}"

    def _recompute(self, outcome: Outcome, folder: Path | None) -> tuple[Result, str] | None:
        """None if the outcome has the answer. The lockstep names an op and a line, but sees no
        plain attribute."""
        way = recompute.Recomputation(self._subject)
        if way.home_made:
            way.hold_home_made(outcome)
            return None
        plain, other = self._pair()
        with way.plain(plain), way.checkpointed(other):
            step = way.step_for(plain)
            result = self._check(plain.side.model, other.side.model, step=step, out=folder)
        # What a second run does shows first in the gradient of a later layer.
        if result.first is None or result.first.cause != "observer-updated-twice":
            way.explain(outcome, None if result.first is None else result.first.step)
            if result and not way.ran_again():
                outcome.doubt(recompute.NOTHING_RAN_AGAIN)
            if outcome.findings or (result and outcome.verdict.reason):
                return None
        blocks = "its own checkpoints" if way.has_its_own else "the model as one checkpoint"
        return result, f"{blocks} against none, {counted(result.steps, 'step')}"
