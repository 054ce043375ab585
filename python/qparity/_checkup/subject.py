"""The user's make_model and recipe, from which each check builds its own models."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from qparity import _interrupts, _progress, _restore
from qparity._arrays import Array
from qparity._batch import split_batch
from qparity._calls.doubts import no_gradients
from qparity._checkup.caches import StandIns
from qparity._checkup.elsewhere import Elsewhere
from qparity._checkup.framework import Framework, Naming
from qparity._checkup.moments import Moment
from qparity._checkup.randomness import Randomness, mark_of
from qparity._checkup.records import Record
from qparity._checkup.slots import Slots
from qparity._checkup.surroundings import Surroundings
from qparity._checkup.trainee import Inputs, Recipe, Trainee
from qparity._frameworks import side_for
from qparity._frameworks.side import Side
from qparity._keys import LOSS_KEY, ROOT, layer_of
from qparity._native import Phase

_ANEW = "let make_model build all of it anew, or return a copy.deepcopy"
# How many steps beyond the batches a trial may take.
_BEYOND = 4
_MOST_EVENTS = 12


def _framework(name: str) -> Framework:
    if name == "paddle":
        from qparity._checkup.paddle_framework import Paddle

        return Paddle()
    from qparity._checkup.torch_framework import Torch

    return Torch()


class Subject:
    def __init__(
        self,
        make_model: Callable[[], Any],
        recipe: Recipe,
        batches: Iterable[Any],
        stack: contextlib.ExitStack,
    ) -> None:
        """Fills the recipe with copies of the batches, since a loader may use its memory again.
        As `stack` ends, all that the user holds is put back."""
        self._make_model, self.recipe = make_model, recipe
        training = [recipe.loss, recipe.optimizer, recipe.step, recipe.before_step]
        code = self._code = Surroundings([make_model, *training])
        stack.callback(Randomness(code.generators()).restore)
        self.elsewhere = Elsewhere(code, stack)
        self._seeds = Randomness(code.generators())
        self._start: dict[str, Array] = {}
        self._frameworks: dict[str, Framework] = {}
        self._caches = StandIns()
        first = self._made(self._seeds)
        self._caches.put([*Slots(first).places(), *code.places], stack)
        self.framework = first.framework
        if recipe.step is not None and first.side.framework != "torch":
            raise ValueError("step= needs a PyTorch model; for any other pass loss=")
        # It holds what all of the models share: globals, class attributes and frozen parts.
        self._origin = Moment(first)
        stack.callback(self.restore)
        held = {id(each.get()) for each in self._origin.slots.values() if each.is_generator}
        recipe.generators = [each for each in code.generators() if id(each) not in held]
        self._seeds.keep_only(recipe.generators)
        for step in _restore.save([first.side], _trained_along(first, Surroundings(training))):
            stack.callback(step)
        with self.elsewhere.applied(building=True):
            second = self.build(self._seeds)
        _require_apart(first.side, second.side)
        self._start = _drawn_apart(first, second)
        recipe.batches = [self.framework.copy_of_batch(first.side, each) for each in batches]
        self._draws = Randomness(recipe.generators)
        spelt = {each for each in Surroundings([recipe.before_step]).values if type(each) is int}
        # The later steps at which before_step may do something new.
        self.events = sorted(each for each in spelt if each >= len(recipe.batches))[-_MOST_EVENTS:]
        # After how many steps training refuses to go on, as at the end of a schedule.
        self.most_steps: int | None = None
        # For each batch, how the model is called.
        self.calls: list[list[Inputs]] = []
        # Why steps that show no difference still show nothing.
        self.doubt = ""
        # The generators that training draws from and no model holds, each with its name.
        self.generators: list[tuple[str, Any]] = []
        # By layer, when it first returns.
        self._order: dict[str, int] = {}

    def restore(self) -> None:
        with _interrupts.deferred():
            self._origin.restore()

    def build(self, seeds: Randomness | None, own_names: bool = True) -> Trainee:
        """Without `seeds` it starts from whatever make_model draws."""
        trainee = self._made(seeds, own_names)
        self._caches.put(Slots(trainee).places())
        return trainee

    def _made(self, seeds: Randomness | None, own_names: bool = True) -> Trainee:
        if seeds is not None:
            seeds.restore()
        naming = Naming()
        with naming.applied() if own_names else contextlib.nullcontext():
            model = self._make_model()
        if not hasattr(model, "named_parameters"):
            raise TypeError(
                f"make_model gave a {type(model).__name__}; it must return a torch.nn.Module or a "
                "paddle.nn.Layer"
            )
        side = side_for(model, "model")
        if side.framework not in self._frameworks:
            self._frameworks[side.framework] = _framework(side.framework)
        trainee = Trainee(side, self._frameworks[side.framework], naming, self.recipe)
        if not trainee.framework.runs_its_modules(side):
            raise ValueError(
                'make_model gave a compiled model; return the plain one, and name "compile" in '
                "`checks`"
            )
        if not side.root.training:
            trainee.framework.set_mode(side, True)
        state = side.tensors() if seeds is not None and self._start else {}
        for key in self._start.keys() & state.keys():
            side.assign(state[key], self._start[key])
        return trainee

    def another(self, own_names: bool = True) -> Trainee:
        """Like every other at its start, in the process as it is by now."""
        trainee = self.build(self._seeds, own_names)
        self._draws.restore()
        return trainee

    def trained(self, steps: int = 0) -> Trainee:
        """The first model, from its start and with a new optimizer: building may take long."""
        trainee = self._origin.restore()
        self._draws.restore()
        trainee.make_optimizer()
        for number in range(steps):
            trainee.step(number)
        return trainee

    def stops(self) -> list[int]:
        """After how many steps to look: a warm-up may be under way, or over."""
        count = len(self.recipe.batches)
        return sorted({(count + 1) // 2, count})

    def position(self, layer: str) -> int:
        """In running order. One that is never called goes with the layer around it."""
        while layer not in self._order and "." in layer:
            layer = layer.rpartition(".")[0]
        return self._order.get(layer, len(self._order))

    def rehearse(self) -> None:
        """Trains once. What goes wrong here is the user's own mistake, and is raised."""
        trainee = self.trained()
        side, recipe = trainee.side, self.recipe
        start = {key: trainee.bits(each) for key, each in trainee.parameters().items()}
        training, marks = 0, list(map(mark_of, recipe.generators))
        _progress.stage("training")
        for number, batch in enumerate(recipe.batches):
            record = Record(trainee, whole=False)
            self.calls.append(calls := [])
            with contextlib.ExitStack() as stack:
                if recipe.step is None:
                    parts = split_batch(batch, side.root.forward)
                    calls.append((parts.args, parts.kwargs))
                else:
                    tap = self.framework.tapped(side.root, _noting(side, calls), lambda *_: None)
                    stack.enter_context(tap)
                record.train(number)
            step = record.steps[0]
            training += step.training
            for key in (key for key, each in step.values.items() if each.phase == Phase.FORWARD):
                self._order.setdefault(layer_of(key), len(self._order))
            for key, what in ((LOSS_KEY, "the loss"), (f"{ROOT}/output", "the output")):
                content = getattr(step.values.get(key), "content", None)
                if isinstance(content, np.ndarray) and not np.isfinite(content).any():
                    self.doubt = self.doubt or (
                        f"{what} has no finite number in step {number}, which so tests nothing; "
                        "look for NaN in the data, or lower the learning rate"
                    )
        self.generators = [
            (self._code.name_of(each), each)
            for each, mark in zip(recipe.generators, marks, strict=True)
            if mark_of(each) != mark
        ]
        trained = {k: each for k, each in trainee.parameters().items() if side.needs_gradient(each)}
        moved = any(trainee.bits(each) != start.get(key) for key, each in trained.items())
        if recipe.optimizer is not None and not moved:
            self.doubt = self.doubt or no_gradients(training)
        for number in range(len(recipe.batches), len(recipe.batches) + _BEYOND):
            try:
                trainee.step(number)
            except Exception:
                _interrupts.catch_up()
                self.most_steps = number
                break


def _trained_along(trainee: Trainee, code: Surroundings) -> list[Any]:
    """Such as a teacher, or a loss's own parameters."""
    side, kind = trainee.side, trainee.framework.module_type
    return [
        each
        for each in code.values
        if issubclass(type(each), kind) or (side.is_tensor(each) and side.needs_gradient(each))
    ]


def _noting(side: Side, calls: list[Inputs]) -> Callable[..., None]:
    return lambda _, args, kwargs: calls.append(side.copy_of_inputs((args, kwargs)))


def _require_apart(first: Side, second: Side) -> None:
    """Training would change what the user still holds. A frozen part may serve every model."""
    if first.root is second.root:
        raise ValueError(f"make_model returns the same object each time; {_ANEW}")
    theirs = {second.memory(each) for each in second.root.parameters()}
    for name, parameter in first.root.named_parameters():
        if first.needs_gradient(parameter) and first.memory(parameter) in theirs:
            raise ValueError(f"the models that make_model returns share {name}; {_ANEW}")


def _drawn_apart(first: Trainee, second: Trainee) -> dict[str, Array]:
    """The start values that come from a generator which we cannot seed."""
    side, theirs = first.side, second.saved_tensors()
    return {
        key: side.to_array(each)
        for key, each in first.saved_tensors().items()
        if key in theirs and first.bits(each) != second.bits(theirs[key])
    }
