"""Did each side compute its own program correctly? The calls whose oracles say no, as findings."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from qparity import _native
from qparity._calls import replay
from qparity._calls.difference import SIDES, Blame, Difference
from qparity._calls.graph import Node
from qparity._calls.pairs import Pair
from qparity._calls.rounding import Rounding
from qparity._names import Names
from qparity._native import Entry, Phase
from qparity._pairing import FOLLOWER, LEADER
from qparity._trace import OPTIMIZER, Call, Run, Version


class WrongCalls:
    def __init__(
        self,
        runs: list[Run],
        pairs: list[Pair],
        names: Names,
        real: Callable[[Pair], Rounding],
        shown: Callable[[int, Call], Call],
    ) -> None:
        self._runs, self._pairs, self._names = runs, pairs, names
        self._real, self._shown = real, shown
        self._examined_again: set[Call] = set()

    @functools.cached_property
    def _waiting(self) -> list[list[tuple[Call, _native.Finding]]]:
        """Not before it is needed, since kernels are examined late."""
        return [list(run.wrong) for run in self._runs]

    @functools.cached_property
    def _wrong(self) -> set[Call]:
        return {call for run in self._runs for call, _ in run.wrong}

    def lead_to(self, pair: Pair) -> bool:
        return bool(self._wrong) and not all(map(self._wrong.isdisjoint, self._real(pair).calls))

    def examine_again(self, pair: Pair, roles: tuple[int, ...] = (FOLLOWER, LEADER)) -> None:
        """For a step that was not examined as it ran: makes the calls that lead to a pair again."""
        real = self._real(pair)
        for role in roles:
            if not self._examined_again.issuperset(real.calls[role]):
                self._examined_again.update(real.calls[role])
                next(replay.replay([[real.roots[role]]], self._examining))
                self._waiting[role].sort(key=lambda each: each[0].time)

    def _examining(self, node: Node, operands: dict[Version, Any]) -> list[Any]:
        call = node.call
        if call is None:
            assert node.version is not None and node.version.held is not None
            return [node.version.held.row()]
        results, finding = call.dialect.examine(call, operands)
        if finding is not None and call not in self._wrong:
            self._wrong.add(call)
            self._waiting[node.role].append((call, finding))
        return results

    def up_to(
        self, pair: Pair | None, roles: tuple[int, ...] = (LEADER, FOLLOWER)
    ) -> Iterator[Difference]:
        """Those that were made before the pair's tensors, or all that are left."""
        for role in roles:
            ref = None if pair is None else pair.refs[role]
            last = -1 if ref is None or ref.version.call is None else ref.version.call.time
            waiting = self._waiting[role]
            while waiting and (pair is None or waiting[0][0].time <= last):
                yield self._difference(role, *waiting.pop(0))

    def _difference(self, role: int, call: Call, finding: _native.Finding) -> Difference:
        shown = self._shown(role, call)
        layer = self._names.layer(role, shown.place.layer)
        finding.against_oracle(role)
        finding.side = SIDES[role]
        finding.side_reason = "its result is not what its own operands give in float64"
        finding.explanation = finding.explanation or "no hypothesis explains the numbers"
        for index, (twin, _) in enumerate(self._waiting[1 - role]):
            alike = (twin.op, twin.place.phase) == (call.op, call.place.phase)
            if alike and self._names.layer(1 - role, twin.place.layer) == layer:
                del self._waiting[1 - role][index]
                finding.side = "both"
                finding.side_reason = "neither result is what its own operands give in float64"
                break
        if layer == OPTIMIZER:
            ends = (each for each in self._pairs if each.fits and each.entry.phase == Phase.END)
            moved = (each for each in ends if call in self._real(each).calls[role])
            layer = next((each.entry.layer for each in moved), layer)
        entry = Entry(f"{layer}/{call.dialect.short_name(shown)}", layer, call.place.phase)
        return Difference(entry, finding, Blame.of(role, shown), inputs={call}, wrong=call)
