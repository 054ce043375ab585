"""Makes a diverging step's calls again, with the debugger's changes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from qparity import _native
from qparity._arrays import Array
from qparity._calls import arrays
from qparity._calls.graph import Value
from qparity._calls.review import Review
from qparity._evidence.listing import Listing
from qparity._evidence.parting import Rows
from qparity._evidence.values import made_again
from qparity._keys import replayed_key
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import Call, Ref, Version

_ROLES = FOLLOWER, LEADER
_UNTOLD = (
    "The calls that follow were made again by eager's kernels. That does not tell whether the "
    "finding would stay."
)
_SPLIT = (
    "Another call reads an equal value that has not changed. Until it does, nothing tells whether "
    "the finding would stay."
)
_UNJUDGED = "What comes after it is not judged."


class _Refused(Exception):
    pass


@dataclasses.dataclass
class _Edit:
    ref: Ref
    indices: Sequence[int]
    # For the real values, and for the replay in float64.
    values: tuple[Any, Any]

    def applied(self, row: Array, wide: bool) -> Array:
        target = self.ref.view(row := row.copy())
        target.flat[self.indices] = self.values[wide]
        return row


class WhatIf:
    """It keeps the calls and copies of their operands, and nothing of the models."""

    def __init__(self, step: int, review: Review, listing: Listing) -> None:
        self._step, self._tensor = step, review.found[0].finding.tensor
        self._calls = [list(run.calls) for run in review.runs]
        self._listed = [each.calls for each in listing.sides]
        self._rows = [each.rows for each in listing.sides]
        self._refs = [listing.refs(role) for role in _ROLES]
        self._parting = parting = listing.partings[0]
        self._values: list[dict[Version, Value]] = [{}, {}]
        if parting is None:
            return
        for role in _ROLES:
            self._refs[role][replayed_key(parting.pair.entry.key)] = parting.pair.ref(role)
            made = ((v, review.graph.made(v)) for call in self._calls[role] for v in call.outputs)
            self._values[role] = {v: value for v, value in made if value in parting.rows}
            for node in parting.nodes[role]:
                self._values[role] |= node.operands
            self._values[role][parting.pair.ref(role).version] = parting.roots[role]

    def __call__(
        self, step: int, changes: Sequence[_native.CallChange]
    ) -> tuple[list[dict[str, Array]] | None, bool, str]:
        try:
            if step != self._step:
                raise _Refused(f"what-ifs work in the step of the first finding, step {self._step}")
            with arrays.quietly():
                return self._run(changes)
        except _Refused as error:
            return None, False, str(error)

    def _run(
        self, changes: Sequence[_native.CallChange]
    ) -> tuple[list[dict[str, Array]], bool, str]:
        tensors, replays, split = [], [], False
        for role in _ROLES:
            own = [each for each in changes if each.sides[role]]
            edits = [self._edit(role, each) for each in own if not each.argument]
            calls: dict[Call, Call] = {}
            for each in filter(lambda change: change.argument, own):
                call = self._listed[role][each.calls[role]]
                calls[call] = _with_argument(calls.get(call, call), each.argument, each.value)
            rows = self._again(role, edits, calls)
            refs = self._refs[role].items()
            tensors.append(
                {
                    k: arrays.plain(r.view(rows[r.version]))
                    for k, r in refs
                    if k and r.version in rows and r.geometry
                }
            )
            replays.append(self._replayed(role, edits, calls, rows))
            split |= self._splits_a_value(role, rows)
        if (parting := self._parting) is None:
            return tensors, False, _UNTOLD
        if split:
            return tensors, False, _SPLIT
        values = parting.values(*replays)
        for role in _ROLES:
            tensors[role][replayed_key(parting.pair.entry.key)] = arrays.plain(values[role])
        if (left := parting.mismatch(*replays)) is None:
            return tensors, True, f"The sides agree in {self._tensor} now. {_UNJUDGED}"
        share = f"{left.differing} of {values[0].size} elements"
        return tensors, False, f"The sides still differ in {self._tensor}, in {share}."

    def _splits_a_value(self, role: int, changed: dict[Version, Array]) -> bool:
        """The replay has one value for equal calls on equal operands, and would change them all."""
        values = self._values[role]
        moved = {values[each] for each in changed if each in values}
        own = set(self._parting.nodes[role]) if self._parting else set()
        for call in self._calls[role]:
            made = values.get(call.outputs[0]) if call.outputs else None
            if made is not None and made[0] in own:
                unchanged = (values.get(each) for each in call.reads if each not in changed)
                if any(each in moved and each != made for each in unchanged):
                    return True
        return False

    def _edit(self, role: int, change: _native.CallChange) -> _Edit:
        def ref_of(side: int) -> Ref:
            ref = self._refs[side].get(change.tensor[side])
            if ref is None or ref.version not in self._rows[side]:
                raise _Refused(
                    "no stored call reads or makes that tensor; change an operand of one"
                )
            if (
                ref.reinterpret
                or ref.dtype.is_complex
                or arrays.repeats_elements(ref.view(self._rows[side][ref.version]))
            ):
                raise _Refused("that tensor is a view whose elements cannot be set one by one")
            return ref

        if change.value is not None:
            if not (ref_of(role).dtype.is_float or float(change.value).is_integer()):
                raise _Refused(f"that tensor is {ref_of(role).dtype.name}; give a whole number")
            return _Edit(ref_of(role), change.indices, (np.float64(change.value),) * 2)
        theirs = ref_of(1 - role)
        real = wide = self._rows[1 - role][theirs.version]
        if self._parting is not None and theirs.version in self._values[1 - role]:
            wide = self._parting.rows[self._values[1 - role][theirs.version]]
        own, other = (theirs.view(each).flat[change.indices] for each in (real, wide))
        return _Edit(ref_of(role), change.indices, (own, other))

    def _again(
        self, role: int, edits: list[_Edit], calls: dict[Call, Call]
    ) -> dict[Version, Array]:
        """The rows that change, as far as the calls' other operands are stored."""
        known, rows = self._rows[role], dict[Version, Array]()
        for edit in edits:
            version = edit.ref.version
            rows[version] = edit.applied(rows.get(version, known[version]), False)
        for call in self._calls[role]:
            if call not in calls and rows.keys().isdisjoint(call.reads):
                continue
            operands = {each: rows.get(each, known.get(each)) for each in call.reads}
            made = made_again(calls.get(call, call), operands)
            if call in calls and any(each is None for each in made):
                raise _Refused(f"{call.name} cannot be made with that argument")
            for version, row in zip(call.outputs, made, strict=True):
                if arrays.is_dense(row):
                    rows[version] = _edited(version, edits, False, row)
        return rows

    def _replayed(
        self, role: int, edits: list[_Edit], calls: dict[Call, Call], real: dict[Version, Array]
    ) -> Rows:
        if (parting := self._parting) is None:
            return {}
        own, edited = set(parting.nodes[role]), {each.ref.version for each in edits}
        changes: dict[Value, Any] = {}
        for version, value in self._values[role].items():
            if version in edited:
                changes[value] = functools.partial(_edited, version, edits, True)
            elif version in real and value[0] not in own:
                changes.setdefault(value, lambda _, row=real[version]: arrays.widened(row))
        return parting.again(role, changes, calls)


def _edited(version: Version, edits: list[_Edit], wide: bool, row: Array) -> Array:
    for edit in edits:
        row = edit.applied(row, wide) if edit.ref.version is version else row
    return row


def _with_argument(call: Call, name: str, number: float | None) -> Call:
    old = call.dialect.named(call)[name]
    if number is None or not isinstance(old, (int, float)):
        raise _Refused(f"{name} is no number")
    whole = isinstance(old, int) and number.is_integer()
    return call.dialect.with_argument(call, name, type(old)(number) if whole else number)
