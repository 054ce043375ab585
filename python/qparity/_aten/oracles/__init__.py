"""Did a kernel compute its call correctly? Each is held to float64, on its own operands."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qparity._aten.oracles import table
from qparity._aten.oracles.arrays import is_readable
from qparity._aten.oracles.call import before, kept, leaves, signature, tensors_in
from qparity._aten.oracles.judging import NOTHING_TO_SCALE
from qparity._aten.oracles.unspecified import has_no_oracle
from qparity._aten.widen import in_float64
from qparity._trace import Examined


def examine(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]
) -> tuple[Any, Examined]:
    """Makes the call by `run`, once, and gives what that returned. Nothing else is changed."""
    if getattr(op, "namespace", None) != "aten":
        return run(), Examined("none")
    call = before(op, args, kwargs)
    if has_no_oracle(call) or not all(map(is_readable, call.operands)):
        return run(), Examined("none")
    call = kept(call, [kwargs.get(name) for name in signature(op).outs])
    returned = run()
    call.results = leaves(returned)
    made = tensors_in([call.results, *call.after.values()])
    if not (made or call.name == "_local_scalar_dense") or not all(map(is_readable, made)):
        return returned, Examined("none")
    with in_float64(), np.errstate(all="ignore"):
        examined = table.answer(call)
    if examined.smallest_error == NOTHING_TO_SCALE:
        examined.smallest_error = math.inf
    return returned, examined
