"""Finds a model's quantizers, and what each does as the model trains."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

from qparity._checkup.quantizers import kinds
from qparity._checkup.quantizers.flow import Flow, Rounding
from qparity._checkup.quantizers.taps import Effect, Taps, Visit
from qparity._checkup.subject import Subject
from qparity._keys import ROOT, ancestors_of, is_within


class Census:
    def __init__(self, subject: Subject, steps: dict[int, Flow]) -> None:
        self.steps = steps
        trainee = subject.trained()
        self.modules = modules = trainee.side.modules()
        self.parameters = list(trainee.parameters())
        # By layer, each with its step.
        self.roundings: dict[str, list[tuple[int, Rounding]]] = collections.defaultdict(list)
        for number, flow in steps.items():
            for rounding in flow.roundings:
                self.roundings[rounding.layer].append((number, rounding))
        stock = _outermost(path for path, each in modules.items() if kinds.is_stock(each))
        self._own = [
            path
            for path, module in modules.items()
            if kinds.is_home_made(module) and not any(is_within(path, each) for each in stock)
        ]
        light = [
            path
            for path in self._own
            if not kinds.has_a_matrix(modules[path]) and not any(is_within(x, path) for x in stock)
        ]
        self.taps = Taps(trainee, stock + light, self.roundings)
        self.taps.train()
        self.quantizers = stock + self._home_made(light)

    def visits(self, path: str) -> list[Visit]:
        return self.taps.visits.get(path, [])

    def within(self, path: str) -> list[tuple[int, Rounding]]:
        return [x for layer, own in self.roundings.items() if is_within(layer, path) for x in own]

    def _home_made(self, light: list[str]) -> list[str]:
        """By what they do; or else by their names, their code, or others of their class."""

        def effects(path: str) -> set[Effect]:
            return {each.effect for each in self.visits(path)}

        def acts(path: str) -> bool:
            rounds = any(each.quantizes for _, each in self.roundings.get(path, ()))
            merges = any(each.effect == Effect.MERGES for each in self.visits(path)[-1:])
            return Effect.RESHAPES not in effects(path) and (rounds or merges)

        def is_meant(path: str) -> bool:
            module = self.modules[path]
            named = kinds.is_named_so(path, module)
            return named or type(module) in classes or kinds.has_code_to_round(module)

        acting = _innermost(filter(acts, light))
        classes = {type(self.modules[path]) for path in acting}
        others = [
            path
            for path in light
            if Effect.RESHAPES not in effects(path) and is_meant(path)
            if not any(is_within(path, each) or is_within(each, path) for each in acting)
        ]
        # The helpers of one that does not act have its name, and do nothing of their own.
        named = [path for path in others if kinds.is_named_so("", self.modules[path])]
        wrappers = [path for path in named if any(x != path and is_within(x, path) for x in named)]
        return acting + _outermost(path for path in others if path not in wrappers)

    def layers(self) -> list[str]:
        """Those that quantize in their own code, or should."""
        modules = self.modules
        seen = [
            layer
            for layer, own in self.roundings.items()
            if layer in modules and any(each.quantizes for _, each in own)
            if not any(is_within(layer, each) for each in self.quantizers)
        ]
        classes = {type(modules[each]) for each in seen}
        known = {id(modules[each]) for each in (*self.quantizers, *seen)}
        meant = [
            path
            for path in self._own
            if path != ROOT and not any(is_within(path, each) for each in self.quantizers)
            if type(modules[path]) in classes
            or (kinds.has_code_to_round(modules[path]) and kinds.has_a_matrix(modules[path]))
            or (kinds.is_named_so("", modules[path]) and f"{path}/weight" in self.taps.richness)
            if known.isdisjoint(map(id, _subtree(modules[path])))
            or (path not in seen and self.kin_that_rounds(path))
        ]
        return seen + meant

    def kin_that_rounds(self, path: str) -> str:
        """One of its class that rounds its weight in its own code, where this one does not."""
        if any(f"{path}/weight" in each.sources for _, each in self.within(path)):
            return ""
        kin = (
            layer
            for layer, own in self.roundings.items()
            if type(self.modules.get(layer)) is type(self.modules[path])
            if any(f"{layer}/weight" in each.sources for _, each in own)
        )
        return next(kin, "")


def _subtree(module: Any) -> list[Any]:
    return [module, *(each for child in module.children() for each in _subtree(child))]


def _outermost(paths: Iterable[str]) -> list[str]:
    listed = dict.fromkeys(paths)
    return [each for each in listed if listed.keys().isdisjoint(ancestors_of(each)[1:])]


def _innermost(paths: Iterable[str]) -> list[str]:
    listed = list(paths)
    outer = {each for path in listed for each in ancestors_of(path)[1:]}
    return [each for each in listed if each not in outer]
