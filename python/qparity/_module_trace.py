"""One side's step by its modules, as the referee, the probes and the hypotheses take it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, MutableMapping
from typing import Any

from qparity._arrays import Array
from qparity._frameworks.side import Stock
from qparity._keys import ROOT, numbered
from qparity._native import Entry


@dataclasses.dataclass
class StockCall:
    """A stock quantizer as one call found it, and its state by the referee's names."""

    stock: Stock
    training: bool
    state: dict[str, Array]


@dataclasses.dataclass
class Trace:
    """What one run gave."""

    # The side's own values, and what it went on from where that was another.
    values: MutableMapping[str, Array] = dataclasses.field(default_factory=dict)
    adopted: MutableMapping[str, Array] = dataclasses.field(default_factory=dict)
    # Causes before effects. What a module is handed is its caller's work, so the entry for
    # `fc/input` is named `(model)/fc.input`.
    entries: dict[str, Entry] = dataclasses.field(default_factory=dict)
    # By the side's own paths.
    calls: dict[str, int] = dataclasses.field(default_factory=dict)
    transposed_calls: set[str] = dataclasses.field(default_factory=set)
    # What the follower's modules were called with, by path.
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    # By the side's own path and the call's number.
    stock_calls: dict[tuple[str, int], StockCall] = dataclasses.field(default_factory=dict)
    # By the side's own path, for a module that a program has taken the place of: what gives its
    # output from an input and a factor for its state, or None if nothing does.
    stand_ins: dict[str, Callable[[Array, float], Array] | None] = dataclasses.field(
        default_factory=dict
    )
    # The modules whose state may have changed outside their calls, as under a checkpoint.
    unframed: set[str] = dataclasses.field(default_factory=set)
    # The keys of all that the model returned.
    outputs: list[str] = dataclasses.field(default_factory=list)
    # The keys of the tensors in a type coarser than float32.
    coarse: set[str] = dataclasses.field(default_factory=set)

    def used(self, key: str) -> Array | None:
        return self.adopted.get(key, self.values.get(key))

    def input_key(self, layer: str, call: int = 1) -> str:
        """Of a module's first argument, which may have come by keyword."""
        key = f"{layer}/{numbered('input', call)}"
        if key in self.values or layer == ROOT:
            return key
        named = re.compile(re.escape(f"{layer}/input.") + numbered(r"[^\W\d]\w*", call))
        return next(filter(named.fullmatch, self.values), key)
