"""Can rounding explain what the sides really computed for a pair?

The replay shows that two stretches mean the same, but not that nothing else took part: a write that
no call shows, an opaque call, or a formula that loses its digits. So the real values are held to
the noise that rounding errors of the working type make in a replay from the real inputs.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from qparity import _native
from qparity._arrays import FLOAT32_EPSILON
from qparity._calls import arrays, replay
from qparity._calls.graph import Node, calls_in, real_stretch, stretch
from qparity._calls.pairs import Anchors, Pair
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import Call, Ref, Version
from qparity._types import epsilon_of

# The sizes of the noise, in turn. Each is tried with both signs, until all is explained.
USUAL = (1, 1, 1, 2, 2, 2, 2, 2)
GENEROUS = (1, 2, 4, 8, 8, 8, 8, 8)


class Rounding:
    def __init__(self, pair: Pair, anchors: Anchors, noise: replay.Noise) -> None:
        self._pair = pair
        self._noise = noise
        self.roots = [real_stretch(r, pair.ref(r), anchors.since) for r in (FOLLOWER, LEADER)]
        self.nodes = [stretch(root) for root in self.roots]
        self.calls = [calls_in(nodes) for nodes in self.nodes]
        calls = self.calls[FOLLOWER] + self.calls[LEADER]
        made = {version.dtype for call in calls for version in call.outputs if not call.quantizes}
        made |= {pair.ref(role).dtype for role in (FOLLOWER, LEADER)}
        leaves = {node.version for side in self.nodes for node in side if node.version}
        made |= anchors.rounded_types(leaves) | {v.joint.coarsest for v in leaves if v.joint}
        losses = (call.operand_loss for call in calls)
        self.epsilon = max(FLOAT32_EPSILON, *map(epsilon_of, made), *losses)
        self._across = len({call.dialect for call in calls}) > 1
        self._half = self.epsilon > FLOAT32_EPSILON
        self._longest = max([1, *(version.size for call in calls for version in call.reads)])
        self._plain: dict[int, Any] = {}
        # What stands in place of some versions' real content.
        self._rows: dict[Version, Any] = {}

    def is_in_one_type(self) -> bool:
        own, theirs = ([each.outputs[0].dtype for each in calls] for calls in self.calls)
        return own == theirs

    def ends_in_a_choice(self) -> bool:
        """Whether each near-tie reaches one element, in float32. A sum would spread one."""
        size = self._pair.ref(FOLLOWER).version.size
        later = [
            call
            for calls in self.calls
            for call in itertools.dropwhile(lambda each: not each.dialect.rounds(each), calls)
        ]
        return not self._half and all(_is_elementwise(call, size) for call in later)

    def floor(self, value: Any) -> Any:
        """A few rounding errors of the largest element, and those of summing in another order."""
        if not arrays.is_float(value):
            return 0.0
        terms = self._longest / max(value.shape[0], 1) if value.ndim else self._longest
        relative = (2 if self._half else 16) * self.epsilon + FLOAT32_EPSILON * math.sqrt(terms)
        # Small numbers in float16 are evenly spaced.
        least = 2.0**-14 if self.epsilon == 2.0**-10 else 0
        return relative * arrays.size_of(value, least)

    def bound(self, sizes: tuple[int, ...], roles: tuple[int, ...]) -> Any:
        """From the noise in those sides' stretches."""
        return self._bound(self._pair.values(), sizes, roles)

    def is_faithful(self, role: int) -> bool:
        """Whether a side's calls account for what it computed."""
        own = self._pair.values()[role]
        if (plain := self.exact(role)) is None:
            return False
        return arrays.mismatch(own, plain, self._bound((own, plain), GENEROUS, (role,))) is None

    def on_their_inputs(self, inputs: list[Pair]) -> _native.Finding | None:
        """Holds the candidate to what the reference's calls make of its values at these pairs."""
        rows = {}
        for pair in inputs:
            ref = pair.ref(FOLLOWER)
            assert ref.version.held is not None
            row = rows[ref.version] = arrays.widened(ref.version.held.row()).copy()
            ref.view(row)[...] = pair.values()[LEADER]
        return self.from_rows(rows).holds(self._pair.values()[LEADER])

    def from_rows(self, rows: dict[Version, Any]) -> Rounding:
        """The same stretches, with these contents in place of the real ones."""
        other = copy.copy(self)
        other._plain, other._rows = {}, rows
        return other

    def holds(self, value: Any) -> _native.Finding | None:
        """Holds a value to what the reference's calls make."""
        values = self.exact(FOLLOWER), value
        return arrays.mismatch(*values, self._bound(values, GENEROUS, (FOLLOWER,)))

    def exact(self, role: int) -> Any:
        """What the side's stretch makes of its real inputs in float64."""
        if role not in self._plain:
            self._plain[role] = self._replay(role, replay.in_float64)
        return self._plain[role]

    def _bound(
        self, values: tuple[Any, Any], sizes: tuple[int, ...], roles: tuple[int, ...]
    ) -> Any:
        floor = bound = self.floor(values[0])
        if self._across and arrays.mismatch(*values, bound) is not None:
            floor = bound = floor + self._of_rounded_constants()
        spread = arrays.zeros_like(values[0])
        for seed, size in enumerate(sizes):
            if arrays.mismatch(*values, bound) is None:
                break
            for role in roles:
                for sign in (1, -1) if self.exact(role) is not None else ():
                    if (shaken := self._shaken(role, sign * size, seed)) is not None:
                        np.maximum(spread, arrays.gap(self.exact(role), shaken), out=spread)
            # Where flips reach most elements, which of them a few samples spare is chance.
            usual = arrays.upper_quartile(spread, values[0])
            bound = floor + (2 if self._half else 4) * np.maximum(spread, usual)
        return bound

    def _of_rounded_constants(self) -> Any:
        """Where only one side's kernels round them, as that side's 1 - 0.999 is 1e-5 off."""

        def moved(value: Any) -> Any:
            inexact = isinstance(value, float) and float(np.float32(value)) != value
            return value * (1 + FLOAT32_EPSILON) if inexact else value

        def compute(node: Node, operands: dict[Version, Any]) -> list[Any]:
            if node.call is not None:
                args, kwargs = node.call.mapped(moved)
                call = dataclasses.replace(node.call, args=args, kwargs=kwargs)
                node = dataclasses.replace(node, call=call)
            return replay.in_float64(node, operands)

        role = next(r for r in (FOLLOWER, LEADER) if self.calls[r][0].dialect.rounds_constants)
        plain, other = self.exact(role), self._replay(role, compute)
        return 0.0 if plain is None or other is None else arrays.gap(plain, other)

    def _shaken(self, role: int, size: float, seed: int) -> Any:
        size *= self.epsilon * (1 if self._half else 4)
        places = {node: index for index, node in enumerate(self.nodes[role])}

        def compute(node: Node, operands: dict[Version, Any]) -> list[Any]:
            shaken = {
                version: self._noise.shaken(flat, size, seed, places[node], index)
                for index, (version, flat) in enumerate(operands.items())
            }
            return replay.in_float64(node, shaken)

        return self._replay(role, compute)

    def _replay(self, role: int, compute: replay.Compute[Any]) -> Any:
        def or_given(node: Node, operands: dict[Version, Any]) -> list[Any]:
            given = node.version is not None and node.version in self._rows
            return [self._rows[node.version]] if node.version and given else compute(node, operands)

        ((flat,),) = replay.replay([[self.roots[role]]], or_given)
        if flat is None:
            return None
        value = self._pair.ref(role).view(flat)
        return value if role == FOLLOWER else self._pair.fit(value, self._pair.value(FOLLOWER))


def _is_elementwise(call: Call, size: int) -> bool:
    shapes = [ref.geometry.shape for ref in call.leaves() if isinstance(ref, Ref) and ref.geometry]
    mixes = any(word in call.name for word in ("mm", "matmul", "conv", "norm", "softmax", "sum"))
    return not mixes and all(math.prod(shape) <= size for shape in shapes)
