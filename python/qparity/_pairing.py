"""Which tensor and which module of one side is which of the other."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from qparity._arrays import Array, same
from qparity._frameworks.side import Side
from qparity._keys import ROOT, layer_of, name_of, parent_of
from qparity._module_trace import Trace

# The leader runs first and adopts nothing. Keys and layers go by the follower's names.
FOLLOWER, LEADER = 0, 1

_SYNONYMS = {"mean": "running_mean", "variance": "running_var"}
# How Paddle ends the name of a layer's tensor.
_MADE_UP = {"w_0": "weight", "b_0": "bias", "w_1": "running_mean", "w_2": "running_var"}
_LAYER_STATE = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


def class_name(module: Any) -> str:
    return str(getattr(module, "original_name", type(module).__name__))


def _is_fusible(module: Any) -> bool:
    return bool(re.fullmatch(r"BatchNorm(\d[dD])?|ReLU|LeakyReLU|Tanh", class_name(module)))


def _plain_name(key: str) -> str:
    name = name_of(key).lstrip("_")
    return _SYNONYMS.get(name, name)


def _equal(a: Array, b: Array) -> bool:
    return same(a.squeeze(), b.squeeze()) or (a.ndim == 2 and same(a, b.T))


def _is_uniform(array: Array) -> bool:
    return array.size == 0 or bool((array == array.flat[0]).all())


class Pairing:
    def __init__(self, sides: list[Side], states: list[dict[str, Array]]) -> None:
        self._modules = [side.modules() for side in sides]
        self._states = states
        self.across = sides[FOLLOWER].framework != sides[LEADER].framework
        # The leader's key or path, to the follower's.
        self.state: dict[str, str] = {}
        self.twins = {path: path for path in self._modules[LEADER] if path in self._modules[0]}
        self._transposed: set[str] = set()
        # For each side, outputs that go under another name or none.
        self._outputs: list[dict[str, str | None]] = [{}, {}]
        self._pair_state(sides)
        self.unpaired = [self._left(FOLLOWER), self._left(LEADER)]
        self.keys = [set(state) for state in states]
        self._states = []

        # Learnt from running the two: modules whose calls do not correspond, those that get a
        # transposed weight, and those that were fused into a layer.
        self.untapped: set[str] = set()
        self.transposed_calls: set[str] = set()
        self.fused: dict[str, set[str]] = defaultdict(set)
        self._leader_paths = {own: other for other, own in self.twins.items()}

    def _pair_state(self, sides: list[Side]) -> None:
        own, other = self._states
        for key in other:
            if key in own:
                self._pair(key, key)
        self._pair_by(lambda side, key: (layer_of(key), _plain_name(key)))
        self._pair_by_values()
        nameless = [role for role in (FOLLOWER, LEADER) if not sides[role].has_names]
        if nameless and self.across:
            self._pair_by_layers(nameless[0], sides[nameless[0]].origins())
        else:
            if nameless:
                self._pair_by_origin([side.origins() for side in sides])
            self._pair_by(self._place_in_twin)
            self._pair_by(self._kind, in_order=True)
            self._pair_by(self._place_in_twin)
        self._unpair_folded()

    def _pair(self, key: str, other_key: str) -> None:
        self.state[other_key] = key
        a, b = self._states[FOLLOWER][key], self._states[LEADER][other_key]
        if a.ndim == 2 and a.shape == b.shape[::-1] and not same(a, b):
            if same(a, b.T) or a.squeeze().shape != b.squeeze().shape:
                self._transposed.add(key)
        path, other_path = layer_of(key), layer_of(other_key)
        free = other_path not in self.twins and path not in self.twins.values()
        modules = self._modules[FOLLOWER].get(path), self._modules[LEADER].get(other_path)
        if free and class_name(modules[0]).lower() == class_name(modules[1]).lower():
            self.twins[other_path] = path

    def _left(self, side: int) -> list[str]:
        taken = set(self.state if side == LEADER else self.state.values())
        return [key for key in self._states[side] if key not in taken]

    def _pair_by(self, label: Callable[[int, str], Hashable], in_order: bool = False) -> None:
        groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side in (FOLLOWER, LEADER):
            for key in self._left(side):
                groups[label(side, key)][side].append(key)
        for own, other in groups.values():
            if len(own) == len(other) and (len(own) == 1 or in_order):
                for key, other_key in zip(own, other, strict=True):
                    self._pair(key, other_key)

    def _pair_by_values(self) -> None:
        own, other = self._states
        left = self._left(LEADER)
        for key in self._left(FOLLOWER):
            if not _is_uniform(own[key]):
                match = next((each for each in left if _equal(own[key], other[each])), None)
                if match is not None:
                    left.remove(match)
                    self._pair(key, match)

    def _pair_by_origin(self, origins: list[dict[str, tuple[str, int]]]) -> None:
        """Code that builds a model twice makes its tensors in the same order."""
        groups: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side in (FOLLOWER, LEADER):
            for key, (kind, _) in sorted(origins[side].items(), key=lambda item: item[1][1]):
                if key in self._left(side):
                    groups[kind][side].append(key)
        for own, other in groups.values():
            for key, other_key in zip(own, other, strict=True) if len(own) == len(other) else ():
                self._pair(key, other_key)

    def _pair_by_layers(self, role: int, origins: dict[str, tuple[str, int]]) -> None:
        """For a program against another framework. Biases and norms start alike, so a tensor goes
        with a weight of its layer, or else its layer by the order in which those were made."""
        layers: list[dict[Any, dict[str, str]]] = [defaultdict(dict), defaultdict(dict)]
        for key in self._states[1 - role]:
            layers[1 - role][layer_of(key)][_plain_name(key)] = key
        for key, (kind, serial) in sorted(origins.items(), key=lambda item: item[1][1]):
            maker, _, name = kind.partition(".")
            # Loading adds a number of its own.
            layers[role][maker, serial][_MADE_UP.get(name[:3], name)] = key

        def label(side: int, tensors: dict[str, str]) -> Hashable:
            """A paired tensor of the layer, or else what it holds."""
            for name in _MADE_UP.values():
                key = tensors.get(name, "")
                if key in (self.state if side == LEADER else self.state.values()):
                    return self.state[key] if side == LEADER else key
            held = (name for name in _MADE_UP.values() if name in tensors)
            return tuple((name, self._states[side][tensors[name]].size) for name in held)

        groups: dict[Hashable, tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
        for side in (FOLLOWER, LEADER):
            for layer, tensors in layers[side].items():
                groups[label(side, tensors)][side].append(layer)
        left = [set(self._left(side)) for side in (FOLLOWER, LEADER)]
        for group in groups.values():
            # Each class of layer has a count of its own.
            if len(group[0]) != len(group[1]) or len({maker for maker, _ in group[role]}) > 1:
                continue
            for own, other in zip(*group, strict=True):
                for name in _MADE_UP.values():
                    keys = layers[FOLLOWER][own].get(name, ""), layers[LEADER][other].get(name, "")
                    if keys[FOLLOWER] in left[FOLLOWER] and keys[LEADER] in left[LEADER]:
                        self._pair(*keys)

    def _place_in_twin(self, side: int, key: str) -> Hashable:
        path = layer_of(key)
        if side == LEADER:
            outer = path
            while outer not in self.twins:
                outer = parent_of(outer)
            path = path if outer == ROOT else self.twins[outer] + path[len(outer) :]
        return path, _plain_name(key)

    def _kind(self, side: int, key: str) -> Hashable:
        # All quantizers start alike, so nothing but their names could tell which is which.
        if _plain_name(key) not in _LAYER_STATE:
            return side, key
        return _plain_name(key), tuple(sorted(self._states[side][key].shape))

    def _unpair_folded(self) -> None:
        """Folding a batch norm away changes the weights before it, and rightly so."""
        if any(_plain_name(key) == "running_var" for side in (0, 1) for key in self._left(side)):
            self.state = {
                other: own
                for other, own in self.state.items()
                if _plain_name(own) not in ("weight", "bias")
                or _equal(self._states[FOLLOWER][own], self._states[LEADER][other])
            }

    def is_transposed(self, key: str) -> bool:
        return key in self._transposed

    def leader_path(self, path: str) -> str | None:
        return self._leader_paths.get(path)

    def path_on(self, side: int, path: str) -> str:
        """For the other side's path. A program has no modules, and takes that one as its own."""
        own = (self._leader_paths if side == LEADER else self.twins).get(path)
        if own is None:
            self.twins[path] = self._leader_paths[path] = path
        return own or path

    def site(self, side: int, path: str, name: str) -> str | None:
        """The layer under which a module's tensor is compared; None if it is not."""
        if name.startswith("output") and path in self._outputs[side]:
            return self._outputs[side][path]
        shared = self.twins.get(path) if side == LEADER else path
        return shared if shared in self._leader_paths and shared not in self.untapped else None

    def revise(self, traces: list[Trace]) -> bool:
        """Learns from a run of both. True if it has to be repeated."""

        def learnt() -> Any:
            return set(self.untapped), set(self.transposed_calls), [*map(dict, self._outputs)]

        before = learnt()
        own, other = traces
        self.transposed_calls |= own.transposed_calls
        for side in (FOLLOWER, LEADER):
            self._find_fusions(side, list(traces[side].calls))
        if learnt() != before:
            return True
        for other_path, path in self.twins.items():
            counts = own.calls.get(path, 0), other.calls.get(other_path, 0)
            inputs = own.values.get(f"{path}/input"), other.values.get(f"{path}/input")
            shapes = {each.squeeze().shape for each in inputs if each is not None}
            if path != ROOT and ((0 not in counts and counts[0] != counts[1]) or len(shapes) > 1):
                self.untapped.add(path)
        return bool(learnt() != before)

    def _find_fusions(self, side: int, order: list[str]) -> None:
        """Where the other side has fused a batch norm or an activation into the layer before it,
        that layer's output is this side's output of the last of them."""
        modules, others = self._modules[side], self._modules[1 - side]
        counterpart = self.twins if side == LEADER else self._leader_paths
        heads: dict[str, str] = {}
        previous: dict[str, str] = {}
        for path in order:
            if path == ROOT:
                continue
            before = previous.get(parent_of(path))
            previous[parent_of(path)] = path
            other = others.get(path)
            # Renamed, and not merely moved into the fused module.
            if other is None and parent_of(counterpart.get(path, "")) != counterpart.get(
                before or ""
            ):
                other = others.get(counterpart.get(path, ""))
            gone = other is None or class_name(other) == "Identity"
            if before is None or not gone or not _is_fusible(modules.get(path)):
                continue
            head = heads.get(before, before)
            if head not in counterpart or not re.search(
                "Conv|Linear|Norm", class_name(modules[head])
            ):
                continue
            heads[path] = head
            layer = counterpart[head] if side == LEADER else head
            self.fused[layer].add(path)
            self.untapped.add(path)
            self._outputs[side][before] = None
            self._outputs[side][path] = None if other is None else layer
