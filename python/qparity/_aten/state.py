"""Takes the points of all that outlives a pass: state, gradients and the optimizer's slots."""

from __future__ import annotations

import collections
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from qparity._aten import tensors
from qparity._aten.placements import placement_of
from qparity._aten.points import Points
from qparity._aten.storages import Storages
from qparity._aten.tensors import unseen
from qparity._calls import arrays
from qparity._calls.pairs import BATCH
from qparity._frameworks.side import Side
from qparity._keys import ROOT, map_inputs, numbered
from qparity._native import Phase
from qparity._reach import reachable
from qparity._trace import ELSEWHERE, Origin, Placement, Point, Run


def plain_state(side: Side) -> dict[str, Any]:
    """Parameters and buffers, with a subclass as the tensors that it wraps."""
    return {
        key + suffix: part
        for key, tensor in side.tensors().items()
        for suffix, part in tensors.parts(tensor)
    }


def _dense(tensor: Any) -> Any:
    return tensor if tensors.is_dense(tensor) else tensors.densified(tensor)


def _is_plain(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    return not tensors.is_wrapper(type(value)) and tensors.is_dense(value)


class StatePoints:
    def __init__(
        self, side: Side, stepped: list[Any], run: Run, storages: Storages, points: Points
    ) -> None:
        """`stepped` has the side's optimizers."""
        self._side, self._stepped, self._run = side, stepped, run
        self._storages, self._points = storages, points
        self._inputs: dict[str, Any] = {}
        self._starts: dict[str, Point] = {}
        self._batch: list[tuple[Point, Any]] = []
        self._placements: dict[str, Placement | None] = {}
        self._rounds = 0

    def _state(self) -> Iterator[tuple[str, str, Any]]:
        """The key of a parameter or buffer, a suffix for an optimizer's slot, and the tensor."""
        for key, tensor in self._side.tensors().items():
            self._placements[key] = placement_of(tensor)
            yield from ((key + at, "", part) for at, part in tensors.parts(tensor))
        for optimizer in self._stepped:
            for key, tensor in self._side.tensors().items():
                for name, slot in tensors.by_name(optimizer.state.get(tensor, {}), ""):
                    self._placements[key + name] = placement_of(slot)
                    yield from ((key, name + at, t) for at, t in tensors.parts(slot))

    def _attributes(self) -> list[Any]:
        return [each for module in self._side.modules().values() for each in vars(module).values()]

    def _take_as_given(self, values: list[Any], origin: Origin = Origin.GIVEN) -> list[Any]:
        """Gives those that are new."""
        new = []
        for each in filter(_is_plain, values):
            if self._storages.version_of(each) is None:
                self._storages.restart(each, origin)
                new.append(each)
        return new

    def take_start(self, batch: list[Any], optimizer: Any) -> None:
        """`optimizer` is whatever the user has made, with whatever it keeps."""
        with unseen():
            state = [each for each in self._state() if tensors.is_dense(each[2])]
            given = [part for each in batch for _, part in tensors.parts(each)]
            given = [each for each in given if tensors.is_dense(each)]
            self._take_as_given(given + [tensor for _, _, tensor in state] + self._attributes())
            taken = []
            for key, slot, tensor in state:
                point = self._points.new(key, f"{slot}@before", Phase.START, given=True)
                point.placement = self._placements.get(key + slot)
                self._starts[key + slot] = point
                taken.append((point, tensor))
            self._batch = [
                (self._points.new(BATCH, f"/{index}", Phase.FORWARD, given=True), tensor)
                for index, tensor in enumerate(given)
            ]
            for point, tensor in taken + self._batch:
                self._points.take(point, tensor)
                self._storages.ref(tensor).version.observed = True
            self._take_left_over(optimizer)

    def _take_left_over(self, optimizer: Any) -> None:
        """What earlier steps have computed, and no name is known for."""
        gradients = [each.grad for each in self._side.tensors().values() if each.is_leaf]
        kept = reachable([optimizer], torch.Tensor)
        for tensor in self._take_as_given(gradients) + self._take_as_given(kept, Origin.FOREIGN):
            self._storages.ref(tensor).version.observed = True
            self._storages.follow(tensor)

    def know(self, constants: list[Any]) -> None:
        """Most are never used, and so are not taken before they are."""
        with unseen():
            self._storages.constants.update(
                map(self._storages.address, filter(_is_plain, constants))
            )

    def take_settings(self, optimizer: Any) -> None:
        """A learning rate may be a tensor."""
        with unseen():
            self._take_as_given(
                [each for group in optimizer.param_groups for each in group.values()]
            )

    def take_constants(self, module: Any) -> None:
        """Of a module that is no part of the model, such as a loss with weights or a teacher."""
        with unseen():
            self._take_as_given([*module.parameters(False), *module.buffers(False)], Origin.FOREIGN)

    def name_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Their gradients are then compared."""
        map_inputs(self._inputs.setdefault, args, kwargs)

    def keep(self) -> None:
        """Before the state is changed by other means than calls."""
        with unseen():
            for each in [*plain_state(self._side).values(), *self._attributes()]:
                if isinstance(each, torch.Tensor) and not tensors.is_wrapper(type(each)):
                    self._storages.protect(each)

    def expose(self) -> None:
        """To writes that no call shows."""
        with unseen():
            batch = [tensor for _, tensor in self._batch]
            for each in filter(_is_plain, [*plain_state(self._side).values(), *batch]):
                self._storages.expose(each, read=False)

    def has_trained(self) -> bool:
        with unseen():
            return any(
                start.ref.version is not self._storages.version_of(tensor)
                for key, tensor in self._side.tensors().items()
                if tensor.requires_grad and (start := self._starts.get(key)) and start.ref
            )

    def take_gradients(self) -> None:
        self._rounds += 1
        suffix = numbered(".grad", self._rounds)
        inputs = {f"{ROOT}/{name}": each for name, each in self._inputs.items()}
        taken = []
        for key, tensor in (self._side.tensors() | inputs).items():
            if not torch.is_tensor(tensor) or not tensor.is_leaf:
                continue
            if tensor.grad is None:
                self._points.new(key, suffix, Phase.BACKWARD, required=True)
                continue
            for at, part in tensors.parts(tensor.grad):
                dense = _dense(part)
                point = self._points.new(key, suffix + at, Phase.BACKWARD, required=not at)
                point.placement = placement_of(tensor.grad)
                with unseen():
                    value = self._points.take(point, dense)
                point.date()
                if dense is part:
                    taken.append((point, part, value))
        with unseen():
            self._points.restart(taken)

    def take_end(self) -> None:
        taken, state = [], list(self._state())
        for key, slot, tensor in state:
            dense = _dense(tensor)
            point = self._points.new(key, f"{slot}@after", Phase.END)
            point.placement = self._placements.get(key + slot)
            with unseen():
                value = self._points.take(point, dense)
            start, theirs = self._starts.get(key + slot), self._points.counterpart(point)
            if start is not None and start.ref is not None and point.ref is not None:
                version = point.ref.version
                point.idle = version is start.ref.version and not version.touched
            # State that nothing reads stays as it is, until something does.
            if value is not None and dense is tensor and theirs is not None:
                if not (point.idle and theirs.idle):
                    taken.append((point, tensor, value))
        with unseen():
            self._take_changed_batch()
            self._take_others([tensor for _, _, tensor in state])
            self._points.restart(taken)

    def _take_changed_batch(self) -> None:
        """The caller sees such a change, as in the next epoch."""
        for start, tensor in self._batch:
            end = self._points.new(BATCH, f"{start.name}@after", Phase.END)
            changed = start.ref and self._storages.ref(tensor).version is not start.ref.version
            if changed or self._points.counterpart(end):
                self._points.take(end, tensor)
            else:
                self._run.points.pop()

    def _take_others(self, state: list[Any]) -> None:
        """What the step has changed outside the model has no name, and goes by what it held."""
        gradients = [each.grad for each in self._side.tensors().values() if each.is_leaf]
        known = [each for each in state + gradients if each is not None]
        addresses = {self._storages.address(p) for each in known for _, p in tensors.parts(each)}
        counts: collections.Counter[int] = collections.Counter()
        self._run.written = self._storages.written()
        for address, each in list(self._run.outside.items()):
            if each.tensor is None or address in addresses:
                continue
            assert each.found.held is not None
            before = each.found.held.flat
            row = torch.empty_like(before[:0]).set_(each.storage)
            each.moved = row.shape != before.shape or not tensors.same_bits(row, before)
            with arrays.quietly():
                flat = arrays.numbers(tensors.to_array(before))
            # All counters and sums start alike.
            if each.tensor.requires_grad or (flat.size > 1 and flat.min() != flat.max()):
                mark = zlib.crc32(flat.data)
                counts[mark] += 1
                name = numbered(f"/{mark:08x}", counts[mark]) + "@after"
                point = self._points.new(ELSEWHERE, name, Phase.END)
                self._points.take(point, each.tensor if each.tensor.numel() == len(row) else row)
