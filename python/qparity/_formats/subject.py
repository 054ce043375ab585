"""One side's quantizer, to be asked what it makes of other inputs."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from qparity import _native
from qparity._arrays import FLOAT32_EPSILON, Array
from qparity._formats.history import LONGEST, History, history_of
from qparity._formats.site import Site
from qparity._keys import is_within
from qparity._outside import restoring_outside
from qparity._quantizers.audit import SideRun
from qparity._quantizers.bench import Bench, Layout

Format = dict[str, Any]
# Inputs, each with its output.
Calls = list[tuple[Array, Array]]
# Enough for each kind of block to come up several times.
_BLOCKS = 64
_DRAWS = 1 << 16
_MOST_ROUNDS = 64
_MOST_WORK = 1 << 29


def as_held(x: Array, epsilon: float) -> Array:
    """Rounded to the half type with this epsilon, if it is one's."""
    if epsilon <= FLOAT32_EPSILON:
        return x
    if epsilon == np.finfo(np.float16).eps:
        return x.astype(np.float16).astype(np.float32)
    return np.asarray((x.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)


class Subject:
    def __init__(self, site: Site, side_run: SideRun, follower: SideRun, layer: str) -> None:
        """`layer` is the reference's name for the site's."""
        self.site, self.layer, self._side_run, self._follower = site, layer, side_run, follower
        self.name = side_run.side.name
        # A convolution's weight may be cut into blocks as a matrix, or as one long row.
        own = site.x.shape
        self.shapes = [*dict.fromkeys([own, (own[0], site.x.size // own[0]), (site.x.size,)])]
        self._module = side_run.module(layer) if side_run.side.runs_modules else None
        if side_run.own_path(layer) != site.layer or site.name not in ("", "input"):
            self._module = None

    def answers(self, calls: Calls, shape: tuple[int, ...]) -> _native.Answers:
        shaped = [(x.reshape(shape), y.reshape(shape)) for x, y in calls]
        return _native.Answers(shaped, self.site.epsilon, self.draws)

    @property
    def real(self) -> Calls:
        return [(self.site.x, self.site.y)]

    @property
    def is_module(self) -> bool:
        return self._module is not None and not self.site.name

    @property
    def can_be_asked(self) -> bool:
        return self.is_module or not self.site.leaks

    def ask(self, x: Array, primer: Array | None = None) -> Array | None:
        """From the state that it had, or that `primer` leaves. None if it cannot be had."""
        shape = self.site.x.shape
        if not self.site.leaks and primer is None:
            if (y := self.site.answer(x.reshape(shape))) is not None:
                return y
        made = self._ask_module([each.reshape(shape) for each in (primer, x) if each is not None])
        if made and made[-1].size == x.size:
            return made[-1]
        # Code that branches at zeros does so to keep them.
        return x.reshape(shape) if self.site.flags and not x.any() else None

    def more_draws(self) -> Calls:
        """Its real input again and again, if each call draws anew."""
        x = self.site.x
        outputs = self._ask_module([x] * min(_DRAWS // x.size, _MOST_ROUNDS))
        distinct = {each.tobytes(): each for each in outputs if each.size == x.size}
        distinct.pop(self.site.y.tobytes(), None)
        return [(x, each) for each in distinct.values()]

    @functools.cached_property
    def draws(self) -> bool:
        """Python may have drawn where no call shows it."""
        if self.site.draws or not (self.site.leaks and self.is_module):
            return self.site.draws
        first, second = (self._ask_module([self.site.x]) for _ in range(2))
        return not np.array_equal(first, second, equal_nan=True)

    @property
    def identity(self) -> tuple[int, bool]:
        """Of its module, in its present mode."""
        return id(self._module), bool(self._module is not None and self._module.training)

    def history(self) -> History | None:
        if self._module is None:
            return None
        x = self.site.x
        # Far above all that it has seen.
        large = np.float32(37 * (1 + np.abs(x).max())) * np.sin(np.arange(x.size, dtype=np.float32))
        # A layer that quantizes in its own code goes through its weights in each call.
        weights = sum(math.prod(each.shape) for each in self._module.parameters())
        most = min(LONGEST, _MOST_WORK // (1 + weights))
        for shape in dict.fromkeys([(1,) * (x.ndim - 1) + x.shape[-1:], x.shape]):
            with self._in_turn(shape) as answer:
                return history_of(answer, large[: math.prod(shape)].reshape(shape), most)
        return None

    def _is_part(self, path: str) -> bool:
        return is_within(path, self.site.layer)

    def _ask_module(self, inputs: list[Array]) -> list[Array]:
        if self.is_module:
            with self._in_turn(self.site.x.shape) as answer:
                return [np.array(answer(each), np.float32, order="C") for each in inputs]
        return []

    @contextlib.contextmanager
    def _in_turn(self, shape: tuple[int, ...]) -> Iterator[Callable[[Array], Array]]:
        """The module ends as it began. If it raises, the block is left: it was built for the
        model's own inputs, and need not take ours."""
        side_run, side = self._side_run, self._side_run.side
        parts = (module for path, module in side_run.modules.items() if self._is_part(path))
        random = side.random_state()
        with contextlib.ExitStack() as stack:
            stack.callback(side.set_random_state, random)
            stack.enter_context(restoring_outside(side, parts))
            if side_run.has_half_state(self.layer):
                stack.enter_context(side.in_float32(self._module))
            bench = Bench(side_run, self._follower, self.layer, self.site.x, Layout(shape))
            stack.enter_context(contextlib.suppress(Exception))
            yield stack.enter_context(bench.in_turn())


def calls_of(subjects: list[Subject], inputs: list[Array], primer: Array | None) -> list[Calls]:
    """For each, its answers to those inputs that all of them have one for."""
    asked = [(x, [each.ask(x, primer) for each in subjects]) for x in inputs]
    answered = [(x, [y for y in ys if y is not None]) for x, ys in asked]
    complete = [(x, ys) for x, ys in answered if len(ys) == len(subjects)]
    return [[(x, ys[at]) for x, ys in complete] for at in range(len(subjects))]


def uneven(shape: tuple[int, ...]) -> Array:
    """Its sizes vary along every axis and over every distance, so that any blocks show."""
    random = np.random.RandomState(0)
    x = random.standard_normal(shape)
    for axis, length in enumerate(shape):
        exponents = sum(random.uniform(-1, 1, length)[np.arange(length) // n] for n in (4, 16, 64))
        x *= np.exp2(exponents / len(shape) ** 0.5).reshape(-1, *[1] * (len(shape) - axis - 1))
    return np.asarray(4 * x, np.float32)


def telling_inputs(
    format: Format, shape: tuple[int, ...], amax: float, epsilon: float, gain: float
) -> list[Array]:
    size = math.prod(shape)
    per_block = {"block": format["block_size"], "tile": format["block_size"] ** 2, "tensor": size}
    blocks = size // per_block.get(format["per"], shape[format["axis"]])
    seeds = min(max(_BLOCKS // max(blocks, 1), 2), _native.KINDS_OF_BLOCK)
    # Each has one scale for the tensor, and only some of those show the order of the two.
    seeds = _native.KINDS_OF_BLOCK if format["tensor_scale"] != "none" else seeds
    inputs = [_native.telling_input(format, shape, seed, amax) for seed in range(seeds)]
    inputs += [] if amax else [uneven(shape)]
    return [as_held(each * np.float32(gain), epsilon) for each in inputs] + [
        np.zeros(shape, np.float32)
    ]
