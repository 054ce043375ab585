"""Follows a rounding's result onward, and its operand's gradient back, element by element."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping

import numpy as np

from qparity._arrays import FLOAT32_EPSILON, Array, largest
from qparity._checkup.quantizers.taps import Effect, effect_of, inner_of
from qparity._evidence.values import Values, made_again
from qparity._keys import is_within
from qparity._native import Phase
from qparity._trace import Call, Version
from qparity._types import epsilon_of

MOST_CALLS_BETWEEN = 24
# Where a value can cancel, or be passed over.
_JOINS = ("add", "sub", "subtract", "rsub", "where", "lerp")
_PRODUCTS = re.compile(r"mm$|matmul|conv|linear|einsum|embedding|attention")
_LOOKUPS = ("index", "gather", "index_select", "take")
_REDUCTIONS = ("mean", "sum", "max", "min", "amax", "amin", "var", "std", "p_norm")
# What the derivative of a reduction is made of.
_SPREADS = {
    *(f"{each}_grad" for each in _REDUCTIONS),
    *("masked_fill", "expand", "scatter", "multiply_grad", "divide_grad"),
}
_ZERO_DERIVATIVES = (
    "zeros_like",
    *(f"{each}_grad" for each in ("round", "floor", "ceil", "trunc", "sign")),
)


def name_of(call: Call) -> str:
    return call.dialect.short_name(call).removesuffix("_")


def is_zero_derivative(call: Call) -> bool:
    return name_of(call) in _ZERO_DERIVATIVES


def is_a_product(call: Call) -> bool:
    return bool(_PRODUCTS.search(name_of(call)))


def is_arithmetic(call: Call) -> bool:
    return bool(call.dialect.arithmetic(call)) or call.dialect.clamps(call)


@dataclasses.dataclass
class Tail:
    """What is made of a rounding's result before its elements meet."""

    # Those that still depend on it, and go on to other calls or to none.
    exits: list[Version]
    # Whether it was lost somewhere, as in rounded + (x - rounded).
    cancels: bool
    calls: list[Call]


def tail_of(
    rounding: Call, readers: Mapping[Version, list[Call]], values: Values, ends: set[Version]
) -> Tail:
    start = rounding.results()[0].version

    def continues(call: Call) -> bool:
        own = is_arithmetic(call) or name_of(call) in (*_JOINS, *_LOOKUPS, "pow")
        near = call.time - rounding.time <= MOST_CALLS_BETWEEN
        return own and near and [each.size for each in call.outputs] == [start.size]

    made = [start]
    for version in made:
        onward = (each.outputs[0] for each in readers.get(version, ()) if continues(each))
        made += [each for each in dict.fromkeys(onward) if each not in made]
    calls = sorted((x.call for x in made[1:] if x.call), key=lambda each: each.time)
    alive = _dependents(start, calls, values)
    passing = {x for x in alive if readers.get(x) and all(map(continues, readers[x]))}
    exits = [each for each in alive if each in ends or each not in passing]
    return Tail(exits, len(alive) < len(made), calls)


def _dependents(start: Version, calls: list[Call], values: Values) -> list[Version]:
    """The calls are made again with its elements moved on by one, to see where that is lost."""
    everything = [start, *(each.outputs[0] for each in calls)]
    if not any(name_of(each) in _JOINS for each in calls):
        return everything
    wanted = list(dict.fromkeys(everything + [x for each in calls for x in each.reads]))
    real = dict(zip(wanted, values.rows(wanted), strict=True))
    if not all(isinstance(each, np.ndarray) for each in real.values()):
        return everything
    moved = {start: np.roll(real[start], 1)}

    def change(version: Version) -> float:
        return largest(moved[version].astype(np.float64) - real[version])

    for call in calls:
        if not (given := [each for each in call.reads if each in moved]):
            continue
        result = call.outputs[0]
        (moved[result],) = made_again(call, {x: moved.get(x, real[x]) for x in call.reads})
        if moved[result] is None:
            return everything
        if name_of(call) in _JOINS and all(x.dtype.is_floating_point for x in (*given, result)):
            epsilon = max(epsilon_of(each.dtype) for each in (*given, result))
            noise = 2 * epsilon * max(largest(real[each]) for each in (*given, result))
            if change(result) <= noise < max(map(change, given)) / 8:
                del moved[result]
    return list(moved)


def effects_on(weight: Version, tail: Tail, values: Values) -> set[Effect]:
    given, *made = values.rows([weight, *tail.exits])
    epsilon = max(epsilon_of(weight.dtype), FLOAT32_EPSILON)
    rows: list[Array] = [each for each in made if each is not None and given is not None]
    return {effect_of(given, each, epsilon) for each in rows}


def is_only_at_the_ends(gradient: Array, tail: Tail, values: Values) -> bool:
    """Whether only what is clipped has any, as under a mask that is the wrong way round."""
    some = gradient.ravel() != 0
    masks = [inner_of(row) for row in values.rows(tail.exits[-1:]) if row is not None]
    return bool(some.any()) and any(x.sum() >= 32 and not some[x].any() for x in masks)


def is_only_spread(gradient: Version, size: int, layer: str) -> bool:
    """Whether all of it has come through something smaller within the layer, as through a scale
    that is the tensor's mean. Then no element has a gradient of its own."""

    def is_backward(version: Version) -> bool:
        return version.call is not None and version.call.place.phase == Phase.BACKWARD

    found, spread = [gradient], False
    for version in found:
        if (call := version.call) is None:
            return False
        given = list(filter(is_backward, call.reads))
        if is_zero_derivative(call) or (call.reads and not given):
            continue
        whole = [each for each in given if each.size >= size]
        spreads = is_arithmetic(call) or call.dialect.adds(call) or name_of(call) in _SPREADS
        if is_a_product(call):
            return False
        if len(whole) < len(given):
            if not (spreads and is_within(call.place.layer, layer)):
                return False
            spread = True
        elif given and not is_within(call.place.layer, layer) and not spreads:
            return False
        found += [each for each in whole if each not in found]
    return spread
