"""What the steps of a check have covered."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from qparity._calls.blanks import Blanks
from qparity._quantizers.probes import Prober


@dataclasses.dataclass
class Seen:
    prober: Prober = dataclasses.field(default_factory=Prober)
    blanks: Blanks = dataclasses.field(default_factory=Blanks)
    # The quantizers that met the referee, and the modules whose borders were compared.
    audited: set[str] = dataclasses.field(default_factory=set)
    modules: set[str] = dataclasses.field(default_factory=set)
    never_called: set[str] | None = None
    steps_by_mode: dict[bool, int] = dataclasses.field(default_factory=lambda: {True: 0, False: 0})
    gradients_compared: bool = False
    lone_tensors_outside: bool = False


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
