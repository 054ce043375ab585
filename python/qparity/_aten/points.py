"""Takes a run's points, at each of which the reference goes on from the candidate's value.

With every border adopted, each stretch of code has equal inputs on both sides: a rounding flip
cannot spread, and what Python computes from a tensor's values is the same on both.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import torch

from qparity._aten import tensors
from qparity._aten.draws import Draws
from qparity._aten.storages import Storages
from qparity._aten.tensors import HeldTensor
from qparity._calls import arrays
from qparity._calls.masks import Masks
from qparity._calls.stepper import Ranks
from qparity._keys import numbered
from qparity._names import Names
from qparity._native import Phase
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import (
    ITEM,
    OPTIMIZER,
    RANDOM,
    Call,
    Leak,
    Origin,
    Place,
    Point,
    Ref,
    Run,
    Version,
)
from qparity._types import epsilon_of

# Is told a call that has drawn random numbers, and those of its results that are nothing but noise.
Drawn = Callable[[Call, list[tuple[Any, Ref]]], None]


class Points:
    """All its methods expect to run unseen by the recorder."""

    def __init__(
        self,
        run: Run,
        storages: Storages,
        names: Names,
        leader: Run | None,
        masks: Masks,
        ranks: Ranks | None = None,
    ) -> None:
        self._masks, self._ranks = masks, ranks
        self._draw_names: dict[Any, str] = {}
        self._flat = run.flat or (leader is not None and leader.flat)
        self.draws = Draws(leader if self._flat else None)
        self._points_of: dict[Version, list[Point]] = {}
        self._storages = storages
        self._run = run
        self._names = names
        self._theirs = names.by_key(LEADER, leader) if leader else {}
        self._counts: collections.Counter[Any] = collections.Counter()
        # Each number that item() gave, and the tensor that it came from.
        self.items: dict[float, Ref] = {}

    def new(self, owner: str, name: str, phase: Phase, **options: Any) -> Point:
        options.setdefault("at_border", False)
        time = len(self._run.calls) - 0.5
        point = Point(owner, name, phase=phase, ref=None, time=time, **options)
        self._run.points.append(point)
        return point

    def counterpart(self, point: Point) -> Point | None:
        key = self._names.key(FOLLOWER, point) if self._theirs else None
        return self._theirs.get(key or "")

    def take(self, point: Point, tensor: Any) -> Any:
        """Gives the candidate's value, if that is another."""
        ref = point.ref = self._storages.ref(tensor)
        self._storages.hold(tensor, ref.version)
        if self._ranks is not None and self._theirs:
            value = self._ranks.whole(self._names.key(FOLLOWER, point) or "", point, tensor)
            return None if value is None or tensors.same_bits(tensor, value) else value
        theirs = self.counterpart(point)
        value = None
        if theirs is not None and theirs.ref is not None:
            transposed = self._names.is_transposed(point, self._run)
            mixed = theirs.ref.dtype != ref.dtype
            value = tensors.fitted(tensors.real_value(theirs), tensor, transposed, mixed)
            if value is None or tensors.is_float(value.dtype) != tensors.is_float(tensor.dtype):
                value = None
            elif tensors.same_bits(tensor, value):
                point.same, value = True, None
                alike = ref.geometry == theirs.ref.geometry and not transposed
                alike &= ref.version.device == theirs.ref.version.device
                held = theirs.ref.version.held
                if alike and ref.covers() and theirs.ref.covers() and isinstance(held, HeldTensor):
                    self._storages.share(tensor, ref.version, held)
        return value

    def adopt(self, point: Point, tensor: Any) -> Any:
        """Writes the candidate's value into the tensor, which so keeps its aliases. Gives the value
        instead if it is quite another, and the tensor is state or has another name already."""
        value = self.take(point, tensor)
        assert point.ref is not None
        version = point.ref.version
        named, version.observed = version.observed or version.call is None, True
        earlier = self._points_of.setdefault(version, [])
        earlier.append(point)
        if value is None:
            return None
        if tensors.same_bits(tensor, value.to(tensor.dtype)):
            return None
        if tensors.repeats_elements(tensor) or (named and not _is_close(tensor, value)):
            return value
        if version.call is not None:
            for each in earlier:
                each.own = tensors.real_value(each).clone()
            self._storages.overwrite(tensor, value)
        return None

    def restart(self, taken: list[tuple[Point, Any, Any]]) -> None:
        """Whatever follows starts from these tensors as they are, or from the values beside them.
        Their points have been taken."""
        for _, tensor, value in taken:
            if value is not None:
                self._storages.protect(tensor)
        for tensor in {self._storages.address(each): each for _, each, _ in taken}.values():
            previous = self._storages.version_of(tensor)
            self._storages.restart(tensor, Origin.GIVEN).version.previous = previous
        for point, tensor, value in taken:
            if value is not None and not tensors.repeats_elements(tensor):
                self._storages.overwrite(tensor, value)
            given = self.new(point.owner, point.name + "@given", point.phase, given=True)
            given.ref = self._storages.ref(tensor)
            given.ref.version.observed = True

    def leaks(self, tensor: Any, place: Place) -> None:
        if not tensors.is_dense(tensor):
            return
        ref = self._storages.ref(tensor)
        ref.version.touched = True
        # A flag or a count is the same in a replay, and so is an optimizer's setting.
        if tensor.numel() == 1 and not tensor.is_floating_point():
            self._run.flags.append(ref.version)
            return
        if place.layer == OPTIMIZER and _is_of_scalars(ref.version):
            return
        point = self._adopt_if_close(ITEM, tensor, place)
        self._run.leaks.append(Leak(place, len(self._run.calls), point))
        if tensor.numel() == 1:
            self.items[float(tensor)] = ref

    def counts(self, tensor: Any, place: Place) -> None:
        self._adopt_if_close("mask", tensor, place)

    def _adopt_if_close(self, name: str, tensor: Any, place: Place) -> Point:
        """These are paired by their order alone, and so may be quite different things."""
        self._counts[place.layer, name] += 1
        name = numbered(name, self._counts[place.layer, name])
        point = self.new(place.layer, name, place.phase, at_border=True)
        value = self.take(point, tensor)
        if self._theirs and not point.same:
            self._run.points.pop()
            if value is not None and self._flat and _is_like(tensor, value):
                # Flips have spread, so only the replay can tell whether they are one thing.
                assert point.ref is not None
                if point.ref.version.call is not None:
                    point.own = tensor.clone()
                    self._storages.overwrite(tensor, value)
                    self._run.points.append(point)
            elif (
                value is not None and _is_close(tensor, value) and self.adopt(point, tensor) is None
            ):
                self._run.points.append(point)
        return point

    def drawing(self, generator: Any, device: Any) -> Drawn:
        """From one state of a generator, another type or layout gets other numbers. So the
        reference takes the candidate's."""
        source = generator or _default_generator(device)
        state = source.get_state()
        if generator is not None:
            self._run.generators.setdefault(generator._cdata, (generator, state))

        def share(tensor: Any, ref: Ref, layer: str) -> None:
            identity = ref.version.draw, tuple(tensor.shape), tensors.to_array(state).tobytes()
            point = self.new(RANDOM, self._name_of_draw(identity, layer), Phase.FORWARD, given=True)
            if (value := self.take(point, tensor)) is not None:
                self._storages.overwrite(tensor, value)
            ref.version.observed = True
            if (theirs := self.counterpart(point)) is not None:
                source.set_state(theirs.generator_state)
                self.draws.taken(ref, theirs.ref)
            elif (value := self.draws.in_place_of(ref, identity)) is not None:
                self._storages.overwrite(tensor, value)
            point.generator_state = source.get_state()

        def drawn(call: Call, noise: list[tuple[Any, Ref]]) -> None:
            for tensor, ref in noise:
                share(tensor, ref, call.place.layer)
                if (kept := self._masks.in_place_of(ref, call.place.layer)) is not None:
                    self._storages.overwrite(tensor, torch.tensor(kept))
            self._run.draws[tensors.to_array(source.get_state()).tobytes()] = call

        return drawn

    def _name_of_draw(self, identity: Any, layer: str) -> str:
        """Each rank has a generator of its own, and a part of the shape. So there the draws of a
        layer go by their order, but for those that a checkpoint makes again."""
        if self._ranks is None:
            return f"/{hash(identity)}"
        if identity not in self._draw_names:
            kind = " ".join(str(each) for each in identity[0] if not isinstance(each, int))
            self._counts[layer, kind] += 1
            self._draw_names[identity] = numbered(f"/{layer}/{kind}", self._counts[layer, kind])
        return self._draw_names[identity]


def _is_of_scalars(version: Version) -> bool:
    call = version.call
    if call is None or version.size > 1:
        return version.size == 1
    return call.place.layer == OPTIMIZER and all(map(_is_of_scalars, call.reads))


def _is_close(own: Any, theirs: Any) -> bool:
    """Within a few roundings; or for a mask or indices, equal but for some near-ties."""
    if not tensors.is_float(own.dtype):
        return bool(8 * int((own != theirs.to(own.device)).sum()) <= own.numel())
    epsilon = max(epsilon_of(tensors.type_of(each.dtype)) for each in (own, theirs))
    a, b = tensors.to_array(own), tensors.to_array(theirs)
    with arrays.quietly():
        return arrays.mismatch(a, b, arrays.last_digits(epsilon) * arrays.size_of(a)) is None


def _is_like(own: Any, theirs: Any) -> bool:
    if not tensors.is_float(own.dtype):
        return _is_close(own, theirs)
    return tensors.largest(own - theirs.to(own)) <= tensors.largest(own) / 4


def _default_generator(device: Any) -> Any:
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device.type)
    return module.default_generators[device.index or module.current_device()]
