"""Expressions for a script's inputs. A made-up one tells only a sign and an order of magnitude."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Mapping

import numpy as np

from qparity._arrays import Array
from qparity._reduce.script import Draft, Input, Spelling, number

_SMOOTH_TRIES, _GRID_TRIES = 12, 36


def shape_of(given: Input, sizes: Mapping[int, int]) -> list[int]:
    return [sizes.get(each, each) for each in given.real.shape]


def made_up(draft: Draft, sizes: Mapping[int, int], grids: bool) -> Iterator[list[str]]:
    """One set after another, the likeliest first. With `grids`, also values that lie on ties."""
    options = [_options(draft.spelling, each, shape_of(each, sizes)) for each in draft.inputs]
    for given, (smooth, _) in zip(draft.inputs, options, strict=True):
        if draft.infinite and given.real.size > 1 and given.real.dtype.kind == "f":
            smooth.insert(0, f"{draft.spelling.module}.randn({shape_of(given, sizes)}) / 0")
    chance, seen = random.Random(0), set()
    for attempt in range(_SMOOTH_TRIES + _GRID_TRIES * grids):
        wide = attempt >= _SMOOTH_TRIES
        chosen = tuple(
            chance.choice(grid if wide else smooth) if attempt else smooth[0]
            for smooth, grid in options
        )
        if chosen not in seen:
            seen.add(chosen)
            yield [
                _finished(draft.spelling, *each) for each in zip(draft.inputs, chosen, strict=True)
            ]


def _options(spelling: Spelling, given: Input, shape: list[int]) -> tuple[list[str], list[str]]:
    module, real = spelling.module, given.real
    normal, uniform = f"{module}.randn({shape})", f"{module}.rand({shape})"
    if given.made:
        return ([given.made.format(shape=shape)],) * 2
    if real.dtype.kind == "b":
        return ([f"({uniform} < 0.5)"],) * 2
    if real.dtype.kind in "iu":
        # It may be an index.
        top = min(int(real.max(initial=0)) + 1, 4)
        return ([f"{module}.randint(0, {max(each, 1)}, {shape})" for each in (top, 2)],) * 2
    sizes = np.abs(real[np.isfinite(real)])
    usual = 10.0 ** round(math.log10(sizes.max() / 2)) if sizes.any() else 1.0
    scaled = [f" * {each:g}" * (each != 1) for each in (usual, 10 * usual, usual / 10)]
    if real.size == 1:
        sign = -1 if real.real.item() < 0 else 1
        numbers = (usual, usual / 10, 0.3 * usual, 2 * usual, 0.5, 1.0)
        values = [f"{module}.full({shape}, {float(f'{sign * x:.3g}')})" for x in numbers]
        return values[:4], values
    smooth = [normal + each for each in scaled] + [uniform + each for each in scaled]
    if (real.real >= 0).all():
        smooth = [f"({uniform} + 0.5){scaled[0]}", *smooth[3:]]
    low = 1 if (real.real >= 0).all() else -8
    whole = spelling.cast(f"{module}.randint({low}, 9, {shape})", "float32")
    return smooth, [f"{whole} / 2", f"{whole} / 2", f"{whole} / 10", whole, smooth[0]]


def _finished(spelling: Spelling, given: Input, expression: str) -> str:
    plain = given.dtype.name in ("float32", "int64", "bool") and given.device == "cpu"
    whole = not any(each in expression for each in (" * ", " / "))
    expression = expression if whole or (plain and not given.gradient) else f"({expression})"
    if not plain:
        expression = spelling.cast(expression, given.dtype.name, given.device)
    return expression + ".requires_grad_()" * given.gradient


def of_values(spelling: Spelling, given: Input, values: str, shape: list[int]) -> str:
    """`values` is an expression for a flat list."""
    kind = {"f": "float64", "c": "complex128", "b": "bool"}.get(given.real.dtype.kind, "int64")
    tensor = f"{spelling.tensor}({values}, dtype={spelling.module}.{kind}).reshape({shape})"
    return (
        spelling.cast(tensor, given.dtype.name, given.device) + ".requires_grad_()" * given.gradient
    )


def listed(real: Array, dtype: str) -> str:
    """With the fewest digits that give the same numbers."""
    if real.dtype.kind == "f" and dtype != "float64":
        return (
            f"[{', '.join(number(float(str(each))) for each in real.astype(np.float32).ravel())}]"
        )
    return f"[{', '.join(map(number, real.ravel().tolist()))}]"
