"""Runs drafts of a script, to find the smallest that still shows the fault."""

from __future__ import annotations

import dataclasses
import linecache
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from qparity._arrays import Array
from qparity._reduce import inputs
from qparity._reduce.script import Draft

_log = logging.getLogger("qparity")
# A trial of a compiled draft takes seconds.
_MOST_COMPILED = 14
_LONGEST_AXES = 2, 4, 16, 64
# The last remarks come to 60.
_MOST_LINES = 58
_FILE = "qparity_repro.py"
_MOST_LISTED = 4096


@dataclasses.dataclass
class Found:
    draft: Draft
    sizes: Mapping[int, int]
    # None if it needs the real values.
    expressions: list[str] | None
    # Then, the first element that differs, if every input lines up with it.
    element: tuple[int, ...] | None = None

    def numbers(self) -> int:
        return sum(math.prod(inputs.shape_of(each, self.sizes)) for each in self.draft.inputs)

    def holds_data(self) -> bool:
        return self.expressions is None or self.draft.holds_data

    def text(self) -> str:
        spelled = self.expressions or _with_values(
            self.draft, self.sizes, lambda _, real, dtype: inputs.listed(real, dtype)
        )
        return self.draft.text(spelled, self.sizes)


def _cropped(real: Array, sizes: Mapping[int, int]) -> Array:
    return real[(..., *(slice(sizes.get(each, each)) for each in real.shape))]


def _with_values(
    draft: Draft, sizes: Mapping[int, int], spell: Callable[[int, Array, str], str]
) -> list[str]:
    found = []
    for at, each in enumerate(draft.inputs):
        real = _cropped(each.real, sizes)
        found.append(
            inputs.of_values(
                draft.spelling, each, spell(at, real, each.dtype.name), list(real.shape)
            )
        )
    return found


class _Trial:
    """The script's own functions, on one set of inputs after another."""

    def __init__(
        self, draft: Draft, sizes: Mapping[int, int], to_array: Callable[[Any], Array]
    ) -> None:
        self._draft, self._to_array = draft, to_array
        self.real = _with_values(draft, sizes, lambda at, *_: f"real[{at}]")
        self._names: dict[str, Any] = {}
        self._compiles = True
        self._names["real"] = [
            np.array(_cropped(each.real, sizes)).ravel() for each in draft.inputs
        ]
        # The text is ours: it has no name or text of the user's outside comments and literals.
        text = draft.text(self.real, sizes)
        # Dynamo wraps a function that has no source in one whose cache the user's models share.
        linecache.cache[_FILE] = len(text), None, text.splitlines(keepends=True), _FILE
        exec(compile(text, _FILE, "exec"), self._names)

    def _results(self, side: str, expressions: list[str], seed: int = 0) -> list[Any] | None:
        """None if it raises, as it does for sizes or values that an op refuses."""
        reseed = f"{self._draft.spelling.seed}({seed})"
        self._names["inputs"] = eval(
            f"lambda: ({reseed}, [{', '.join(expressions)}])[1]", self._names
        )
        try:
            return list(self._names["results"](self._names[side]))
        except Exception:
            _log.debug("a draft's %s raised", side, exc_info=True)
            return None

    def runs(self) -> bool:
        return self._results("reference", self.real) is not None

    def wrong(self, expressions: list[str], seed: int = 0) -> list[tuple[Any, Any]]:
        own = self._results("reference", expressions, seed)
        theirs = own and self._compiles and self._results("candidate", expressions, seed)
        # Each further try would take as long to fail.
        self._compiles &= theirs is not None or own is None or not self._draft.compiles
        pairs = zip(own or (), theirs or (), strict=False)
        return [(a, b) for a, b in pairs if math.prod(a.shape) and self._names["differs"](a, b)]

    def is_sound(self, expressions: list[str]) -> bool:
        """On made-up values a formula may lose its digits, and then any two kernels differ."""
        own = self._results("reference", expressions)
        if own is None or not all(np.isfinite(self._to_array(each)).all() for each in own):
            return False
        if not self._draft.compiles or self._draft.draws:
            return True
        spelling = self._draft.spelling
        wide = [
            spelling.cast(f"({text}).detach()", "float64") + ".requires_grad_()" * given.gradient
            if given.dtype.is_floating_point
            else text
            for given, text in zip(self._draft.inputs, expressions, strict=True)
        ]
        pairs = zip(own, self._results("reference", wide) or (), strict=False)
        share = self._draft.tolerance() / 2
        values = ((self._to_array(a) * 1.0, self._to_array(b) * 1.0) for a, b in pairs)
        return all(
            np.abs(a - b).max(initial=0) <= share * np.abs(b).max(initial=0) for a, b in values
        )


class Search:
    def __init__(self, to_array: Callable[[Any], Array]) -> None:
        self.best: Found | None = None
        self._to_array = to_array
        self._compiled = 0

    def shows(self, draft: Draft, sizes: Mapping[int, int] | None = None, spare: int = 3) -> bool:
        """If so it is the best from now on, so each must be smaller than those before it. `spare`
        compilations are left for later."""
        if draft.compiles and self._compiled + spare >= _MOST_COMPILED:
            return False
        sizes = sizes or {}
        trial = _Trial(draft, sizes, self._to_array)
        if not trial.runs():
            return False
        self._compiled += draft.compiles
        found = self._made_up(trial, draft, sizes) or self._real(trial, draft, sizes)
        if found is None or (self.best and found.holds_data() > self.best.holds_data()):
            return False
        self.best = found
        return True

    def _made_up(self, trial: _Trial, draft: Draft, sizes: Mapping[int, int]) -> Found | None:
        if any(each.fixed for each in draft.inputs):
            return None
        # Between two ops of a sound kernel, a value on a tie may fall either way.
        grids = not draft.compiles or draft.ops() == 1
        for expressions in inputs.made_up(draft, sizes, grids):
            # A near-tie that has flipped does not do so again with other values.
            if (
                trial.wrong(expressions)
                and trial.wrong(expressions, 1)
                and trial.is_sound(expressions)
            ):
                return Found(draft, sizes, expressions)
        return None

    def _real(self, trial: _Trial, draft: Draft, sizes: Mapping[int, int]) -> Found | None:
        if not (wrong := trial.wrong(trial.real)):
            return None
        own, theirs = (self._to_array(each) * 1.0 for each in wrong[0])
        if own.shape != theirs.shape:
            return Found(draft, sizes, None)
        apart = np.nan_to_num(np.abs(own - theirs), nan=math.inf)
        element = np.unravel_index(apart.argmax(), own.shape)
        # A few elements behind several compiled ops may be flips, and no part of the fault.
        flips = (
            draft.compiles
            and draft.ops() > 1
            and 16 * (apart > apart.max() / 64).sum() < apart.size
        )
        return (
            None if flips and draft.rounds else Found(draft, sizes, None, tuple(map(int, element)))
        )

    def shrink(self) -> Found | None:
        """Its tensors. None if it is too long to be of use."""
        if (found := self.best) is None:
            return None
        for draft, sizes in self._smaller(found):
            if self.shows(draft, sizes, spare=0):
                break
        assert self.best is not None
        if self.best.expressions is None and self.best.numbers() > _MOST_LISTED:
            return None
        return self.best if self.best.text().count("\n") <= _MOST_LINES else None

    def _smaller(self, found: Found) -> Iterator[tuple[Draft, Mapping[int, int]]]:
        draft = found.draft
        if found.element:
            yield _one_element(draft, found.element), {}
        lengths = sorted({n for each in draft.inputs for n in each.real.shape}, reverse=True)
        for longest in _LONGEST_AXES[draft.compiles :]:
            every = dict.fromkeys((each for each in lengths if each > longest), longest)
            sizes = every if self._runs(draft, every) else {}
            # Where one size is the product of others, as many as can shrink alone.
            for each in () if sizes else every:
                sizes = (
                    sizes | {each: longest} if self._runs(draft, sizes | {each: longest}) else sizes
                )
            if sizes:
                yield draft, sizes
            if longest == _LONGEST_AXES[1] and (fewer := _fewer_examples(draft)) is not None:
                yield fewer, {}

    def _runs(self, draft: Draft, sizes: Mapping[int, int]) -> bool:
        return _Trial(draft, sizes, self._to_array).runs()


def _fewer_examples(draft: Draft) -> Draft | None:
    """For a fault that needs the sizes of the last two axes, as that of a pool may."""
    leading = max((each.real.shape[:-2] for each in draft.inputs), key=len, default=())
    if math.prod(leading) <= 1:
        return None
    first = (slice(1),) * len(leading)
    cut = [
        dataclasses.replace(each, real=each.real[first])
        if each.real.shape[:-2] == leading
        else each
        for each in draft.inputs
    ]
    return dataclasses.replace(draft, inputs=cut)


def _one_element(draft: Draft, element: tuple[int, ...]) -> Draft:
    """For ops that work element by element."""

    def picked(real: Array) -> Array:
        places = zip(reversed(real.shape), reversed(element), strict=False)
        cuts = [slice(min(at, n - 1), min(at, n - 1) + 1) for n, at in places]
        return real[(..., *reversed(cuts))]

    cut = [dataclasses.replace(each, real=picked(each.real)) for each in draft.inputs]
    return dataclasses.replace(draft, inputs=cut)
