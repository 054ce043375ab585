"""The calls of a diverging layer and their operands, as tensors of a dump."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from qparity._calls import arrays
from qparity._calls.difference import SIDES
from qparity._keys import CALL_VALUE, CALLS
from qparity._names import Names
from qparity._native import Entry, Phase
from qparity._pairing import FOLLOWER
from qparity._row import ABSENT, Row
from qparity._trace import Call, Ref, Run


def rows_of(layer: str, role: int, run: Run, names: Names) -> list[Row]:
    """With the keys of one side only."""
    numbers: dict[Ref, int] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, Ref):
            return {"tensor": numbers.setdefault(value, len(numbers))}
        if type(value) is tuple:
            return list(map(plain, value))
        simple = value is None or isinstance(value, (bool, int, float, str))
        return value if simple else getattr(value, "name", repr(value))

    def described(call: Call) -> dict[str, Any]:
        return {
            "op": call.name,
            "phase": call.place.phase.name.lower(),
            "source": call.site().source or None,
            "arguments": {name: plain(each) for name, each in call.dialect.named(call).items()},
            "results": [plain(ref) for _, ref in call.made],
        }

    calls = [
        described(call)
        for call in run.calls
        if names.layer(role, call.place.layer) == layer and not call.dialect.is_move(call)
    ]
    found = {f"{layer}/{SIDES[role]}{CALLS}": np.frombuffer(json.dumps(calls).encode(), np.uint8)}
    for ref, number in numbers.items():
        assert ref.version.held is not None
        found[f"{layer}/{SIDES[role]}.{number}{CALL_VALUE}"] = arrays.plain(
            ref.version.held.read(ref)
        )
    return [
        Row(
            Entry(key, layer, Phase.FORWARD), (each, ABSENT) if role == FOLLOWER else (ABSENT, each)
        )
        for key, each in found.items()
    ]
