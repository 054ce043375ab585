"""What goes into and comes out of the modules as a model trains, in both passes."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import enum
import functools
from collections.abc import Iterable
from inspect import isfunction
from typing import Any, NamedTuple

import numpy as np

from qparity._arrays import FLOAT32_EPSILON, Array, largest
from qparity._checkup.framework import around_method
from qparity._checkup.trainee import Trainee

_SAMPLE = 1 << 16


class Effect(enum.Enum):
    """Of a module on its input."""

    NONE = enum.auto()
    # As by a quantizer, or by any other function.
    MOVES = enum.auto()
    # It takes many values to few.
    MERGES = enum.auto()
    # It leaves one value, or only tiny ones.
    WIPES = enum.auto()
    # Its result is another kind of thing.
    RESHAPES = enum.auto()


@dataclasses.dataclass(eq=False)
class Visit:
    step: int
    effect: Effect = Effect.NONE
    # Of its input, if it is watched closely.
    size: int = 0
    # Whether its caller was making a graph, and whether its input and its output are in one.
    graphed: bool = False
    input_needs: bool = False
    output_needs: bool = False
    # Of its output's gradient: whether there was one, and whether any of it was not 0.
    asked: bool = False
    arrived: bool = False
    passed: bool = False
    # Where a straight-through gradient cannot be 0: first by the values, then by the gradient too.
    open: Array | None = None


class _Open(NamedTuple):
    """A call that has not yet returned."""

    path: str
    # Whether it began with gradients on.
    enabled: bool
    visit: Visit | None = None
    # Its input, and the epsilon of that one's type.
    given: tuple[Array, float] | None = None


def inner_of(y: Array) -> Array:
    """What is neither clipped nor cut off by a ReLU."""
    # x + (level - x) misses the outermost levels by a rounding error.
    margin = 64 * FLOAT32_EPSILON * largest(y)
    return np.asarray((y > y.min() + margin) & (y < y.max() - margin) & (y != 0))


def effect_of(x: Array, y: Array, epsilon: float) -> Effect:
    if x.size != y.size:
        return Effect.RESHAPES
    x, y = (each.ravel()[:: 1 + each.size // _SAMPLE].astype(np.float64) for each in (x, y))
    finite = np.isfinite(x) & np.isfinite(y)
    x, y = x[finite], y[finite]
    if not x.any():
        return Effect.NONE
    kinds = len(np.unique(x)), len(np.unique(y))
    if kinds[0] >= 16 and (kinds[1] == 1 or largest(y) < 1e-3 * largest(x)):
        return Effect.WIPES
    inner = inner_of(y) & (x != 0)
    x, y = (x[inner], y[inner]) if inner.any() else (x, y)
    if np.mean(np.abs(y - x) > 4 * FLOAT32_EPSILON * largest(x)) <= 0.05:
        return Effect.NONE
    # x + (level - x) misses the level by a rounding error.
    levels = 1 + np.count_nonzero(np.diff(np.sort(y)) > 8 * FLOAT32_EPSILON * largest(x))
    merges = 1 < levels <= 0.75 * len(np.unique(x)) and np.corrcoef(x, y)[0, 1] > 0.5
    # In a half type, any flat function does that.
    merges &= epsilon <= FLOAT32_EPSILON or levels <= 16
    return Effect.MERGES if merges else Effect.MOVES


def _richness(gradient: Array) -> float:
    """How many elements are not 0; infinite unless they lie apart, as a range's extremes do."""
    some = gradient.ravel() != 0
    count = int(np.count_nonzero(some))
    return np.inf if 2 * np.count_nonzero(some[1:] & some[:-1]) >= max(count, 1) else count


class Taps:
    def __init__(self, trainee: Trainee, closely: Iterable[str], alone: Iterable[str]) -> None:
        """Those watched `closely` have their values read. For them, and those that are `alone`,
        an input's gradient is that of their own use of it."""
        self._trainee, self._side = trainee, trainee.side
        self._closely = set(closely)
        self._alone = self._closely | set(alone)
        self._step, self._watched, self._trained = 0, -1, False
        self.visits: dict[str, list[Visit]] = collections.defaultdict(list)
        # By the key of a parameter, an input or an output that needs a gradient, and by step.
        self.richness: dict[str, dict[int, float]] = collections.defaultdict(dict)
        # By a module that is watched closely: the layer in which a method of its first ran.
        self.callers: dict[str, str] = {}
        self._open: list[_Open] = []
        self._last: dict[str, tuple[Any, dict[str, Any]]] = {}
        self._stack = contextlib.ExitStack()

    def train(self) -> None:
        for number in range(len(self._trainee.recipe.batches)):
            self._step = number
            with self._stack:
                self._hook(modules := self._side.modules())
                for path in self._closely:
                    self._watch_methods(path, modules[path])
                self._trainee.step(number)
        self._trained = True

    def _watch_methods(self, path: str, module: Any) -> None:
        """As quantizer.forward(x), which no hook sees."""

        def noting(method: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if self._open and self._side.root.training and self._first(args) is not None:
                self.callers.setdefault(path, self._open[-1].path)
            return method(*args, **kwargs)

        common = set(dir(self._trainee.framework.module_type)) - {"forward"}
        own = {
            name for kind in type(module).__mro__ for name, x in vars(kind).items() if isfunction(x)
        }
        for name in own - common - vars(module).keys():
            self._stack.enter_context(around_method(module, name, noting))

    def _hook(self, modules: dict[str, Any]) -> None:
        self._open.clear()
        for path, module in modules.items():
            hooks = (functools.partial(each, path) for each in (self._enter, self._leave))
            self._stack.enter_context(self._trainee.framework.tapped(module, *hooks))

    def _first(self, value: Any) -> Any:
        """Brevitas has its values at the head of a tuple."""
        while isinstance(value, (tuple, list)) and value:
            value = value[0]
        return value if self._side.is_tensor(value) else None

    def _array(self, tensor: Any) -> Array:
        return self._trainee.framework.arrays(self._side, tensor)[0][1]

    def _on_gradient(self, tensor: Any, take: Any) -> None:
        def hook(gradient: Any) -> None:
            if gradient is not None:
                take(self._array(gradient))

        self._stack.callback(tensor.register_hook(hook).remove)

    def _watch(self, key: str, tensor: Any) -> None:
        step, seen = self._step, self.richness[key]
        seen.setdefault(step, 0)
        self._on_gradient(tensor, lambda g: seen.update({step: max(seen[step], _richness(g))}))

    def _enter(self, path: str, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        side, framework = self._side, self._trainee.framework
        x = self._first([*args, *kwargs.values()])
        enabled = framework.makes_a_graph()
        if not (side.root.training or self._trained) or (x is not None and 0 in x.shape):
            self._open.append(_Open(path, enabled))
            return None
        visit = Visit(self._step, graphed=enabled or any(each.enabled for each in self._open[-1:]))
        self.visits[path].append(visit)
        self._watch_parameters()
        visit.input_needs = x is not None and side.needs_gradient(x)
        if visit.input_needs and enabled:
            if path in self._alone and args and args[0] is x:
                args = (x := framework.alias(x), *args[1:])
            self._watch(f"{path}/input", x)
        elif visit.input_needs:
            self.richness[f"{path}/input"].setdefault(self._step, 0)
        given = None
        if path in self._closely and x is not None and side.epsilon(x):
            given = self._array(x), side.epsilon(x)
            self._last[path] = side.copy_of_inputs((args, kwargs))
            if visit.input_needs:
                self._on_gradient(x, functools.partial(_note_passed, visit))
        self._open.append(_Open(path, enabled, visit, given))
        return args, kwargs

    def _watch_parameters(self) -> None:
        """At the step's first call, since before_step may have frozen some."""
        if self._watched != self._step:
            self._watched = self._step
            for key, parameter in self._trainee.parameters().items():
                if self._side.needs_gradient(parameter):
                    self._watch(key, parameter)

    def _leave(self, path: str, module: Any, args: Any, output: Any) -> None:
        *_, visit, given = self._open.pop()
        y = self._first(list(output.values()) if isinstance(output, dict) else output)
        if visit is None:
            return
        visit.effect = Effect.RESHAPES
        if y is None:
            return
        if given is not None:
            made, visit.size = self._array(y), given[0].size
            visit.effect = effect_of(given[0], made, given[1])
            if visit.input_needs and visit.effect != Effect.RESHAPES:
                visit.open = inner_of(made.ravel())
        visit.output_needs = self._side.needs_gradient(y)
        if visit.output_needs:
            self._watch(f"{path}/output", y)
            self._on_gradient(y, functools.partial(_note_arrived, visit))

    def visits_alone(self, path: str) -> list[Visit]:
        """Its last call again, with a gradient of ones."""
        side, module = self._side, self._side.modules()[path]
        known = len(self.visits[path])
        args, kwargs = self._last[path]
        with self._stack, side.running(True):
            self._hook({path: module})
            y = self._first(module(*args, **kwargs))
            if y is not None and side.needs_gradient(y):
                side.backward([y.sum()])
        return self.visits[path][known:]

    def effect_off_the_grid(self, path: str) -> Effect:
        """A module that changed nothing may have been given its own levels, or zeros."""
        side, module = self._side, self._side.modules()[path]
        args, kwargs = self._last[path]
        if not args or not side.is_tensor(args[0]):
            return Effect.NONE
        x = self._array(args[0])
        noise = np.random.default_rng(0).uniform(-0.1, 0.1, x.shape)
        x = self._array(given := side.from_array(x + noise * (largest(x) or 1), args[0]))
        with side.running(False):
            y = self._first(module(given, *args[1:], **kwargs))
        return effect_of(x, self._array(y), side.epsilon(given))


def _note_arrived(visit: Visit, gradient: Array) -> None:
    some = gradient.ravel() != 0
    visit.asked, visit.arrived = True, visit.arrived or bool(some.any())
    if visit.open is not None:
        visit.open = visit.open & some


def _note_passed(visit: Visit, gradient: Array) -> None:
    """Through a scale that is taken from the input, its extremes get a gradient in any case."""
    some, wanted = gradient.ravel() != 0, visit.open
    if wanted is not None and wanted.sum() >= 8:
        visit.passed |= bool(some[wanted].mean() > 1 / 3)
    else:
        visit.passed |= bool(some.sum() > 2 or (some.any() and some.size < 16))
    visit.open = None
