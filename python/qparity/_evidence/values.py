"""The values that a side's calls really read and made."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from qparity._calls import arrays, replay
from qparity._calls.graph import Node, Value
from qparity._trace import Call, Run, Unreplayable, Version


class Values:
    """Few are kept as a step runs. The others are made again from those, in their own types."""

    def __init__(self, run: Run, calls: list[Call]) -> None:
        self._compiler = run.compiler
        self._replayed = {each.ref.version for each in run.points if each.replayed and each.ref}
        self._values: dict[Version, Value] = {}
        for call in calls:
            node = Node(0, call, {version: self._value(version) for version in call.reads})
            for index, version in enumerate(call.outputs):
                if not self.is_kept(version):
                    self._values[version] = node, index

    def is_kept(self, version: Version) -> bool:
        stored = self._compiler is not None and self._compiler.has_stored(version)
        return stored or self._is_held(version)

    def rows(self, versions: Sequence[Version]) -> Iterator[Any]:
        """None for one that cannot be had. A row may be the tensor's own memory."""
        for (row,) in replay.replay([[self._value(each)] for each in versions], self._compute):
            yield row if arrays.is_dense(row) else None

    def _is_held(self, version: Version) -> bool:
        return version.held is not None and version not in self._replayed

    def _value(self, version: Version) -> Value:
        if version not in self._values:
            self._values[version] = Node(0, version=version), 0
        return self._values[version]

    def _compute(self, node: Node, operands: dict[Version, Any]) -> list[Any]:
        if (version := node.version) is not None:
            if version.held is not None and (self._is_held(version) or not self.is_kept(version)):
                return [version.held.row()]
            return [self._compiler.stored_row(version) if self._compiler else None]
        assert node.call is not None
        return made_again(node.call, operands)


def made_again(call: Call, operands: dict[Version, Any]) -> list[Any]:
    """None for each output if it cannot be."""
    try:
        if not any(each is None for each in operands.values()):
            return call.dialect.in_own_types(call, operands)
    except Unreplayable:
        pass
    return [None] * len(call.outputs)
