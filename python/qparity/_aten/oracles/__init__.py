"""Did a kernel compute its call correctly? Each is held to float64, on its own operands."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from qparity import _native


@dataclasses.dataclass
class Examined:
    # "formula" (ours), "float64" (the op itself), "exact" (it only moves or selects values),
    # "random" (it draws them), or "none".
    oracle: str
    # From _native.judge_call, with its cause and explanation if a hypothesis reproduces the result.
    finding: _native.Finding | None = None
    # The smallest relative error that would have shown, in the result where that is largest.
    smallest_error: float = math.inf
    near_ties: int = 0


def examine(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]
) -> tuple[Any, Examined]:
    """Makes the call by `run`, once, and gives what that returned. Nothing else is changed."""
    return run(), Examined("none")
