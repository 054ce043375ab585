"""A model and all its state at one moment, to which it can be taken back any number of times."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from qparity import _restore
from qparity._checkup.randomness import Randomness
from qparity._checkup.slots import ABSENT, Alias, Slot, Slots, renewed
from qparity._checkup.trainee import Trainee


class Moment:
    def __init__(self, trainee: Trainee, randomness: Randomness | None = None) -> None:
        self.trainee = trainee
        self.randomness = randomness or Randomness(trainee.recipe.generators)
        self.found = Slots(trainee)
        self.slots = self.found.slots
        self._values = [(slot, renewed(slot.get())) for slot in self.slots.values()]
        holders = self.found.holders.values()
        self._classes = [(each, set(vars(each))) for each in holders if isinstance(each, type)]
        held = [trainee.naming.counts, *holders, *(value for _, value in self._values)]
        self._steps = _restore.save([trainee.side], [*held, trainee.side.model])

    def restore(self, changes: Iterable[Change] = ()) -> Trainee:
        for step in reversed(self._steps):
            step()
        for kind, names in self._classes:
            for name in vars(kind).keys() - names:
                delattr(kind, name)
        for slot, value in self._values:
            slot.put(renewed(value))
        self.randomness.restore()
        for change in changes:
            change.apply(self)
        return self.trainee

    def differing(self, other: Moment) -> list[str]:
        """The keys of the outermost slots that do."""
        keys = []
        for key in self.slots | other.slots:
            own, theirs = self.slots.get(key), other.slots.get(key)
            if own is not None and theirs is not None:
                keys += [key] if own.mark != theirs.mark else []
            elif (lone := own or theirs) and all(
                each.found.holders.get(lone.parent) is not None for each in (self, other)
            ):
                keys.append(key)
        return keys

    def changes_for(self, other: Moment, keys: Iterable[str]) -> list[Change]:
        """That give the other what this one has under these keys."""
        self.restore()
        changes = []
        for key in keys:
            own = self.slots.get(key)
            value = ABSENT if own is None else own.get()
            if (
                own is not None
                and isinstance(own.mark, Alias)
                and own.mark.key in other.found.objects
            ):
                value = own.mark
            elif own is not None and own.kind in ("parameter", "buffer") and value is not None:
                value = value.detach().clone()
            else:
                value = self.found.translated(value, other.found)
            if (slot := other.slots.get(key)) is None:
                assert own is not None
                name = self.found.translated(own.name, other.found)
                slot = dataclasses.replace(own, holder=other.found.holders[own.parent], name=name)
            changes.append(Change(key, slot, value))
        return changes


@dataclasses.dataclass
class Change:
    key: str
    slot: Slot
    value: Any

    def apply(self, moment: Moment) -> None:
        side, now = moment.trainee.side, self.slot.get()
        # An optimizer goes on with the parameter that it has.
        if self.slot.kind == "parameter" and side.is_tensor(now) and side.is_tensor(self.value):
            side.assign(now, side.to_array(self.value))
        elif isinstance(self.value, Alias):
            self.slot.put(moment.found.objects[self.value.key])
        else:
            self.slot.put(moment.found.translated(self.value, moment.found))
