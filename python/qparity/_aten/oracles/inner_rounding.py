"""Which kernels round to a half type on the way. Most work in float32 and round once."""

from __future__ import annotations

from typing import Any

import torch

from qparity._aten.oracles.call import Call

# Of the ops that have a formula or are pointwise, those that do so on a CPU.
ROUND_INSIDE = frozenset(
    """
    embedding_dense_backward max_pool2d_with_indices_backward
    """.split()
)
# Of all other ops, those that are known not to.
ROUND_ONCE = frozenset(
    """
    """.split()
)
# The lists above were made on CPUs. On CUDA only these are taken to round once.
_ROUND_ONCE_ON_CUDA = frozenset(
    """
    add sub rsub mul div neg abs sqrt rsqrt reciprocal exp log sin cos tanh sigmoid silu gelu
    sum mean
    """.split()
)


def inner_type(call: Call, has_formula: bool = True) -> Any:
    """The half type that the kernel may round to before its result; None if it does not."""
    if not call.in_half:
        return None
    if call.on_cuda:
        once = call.name in _ROUND_ONCE_ON_CUDA
    elif has_formula or torch.Tag.pointwise in call.op.tags:
        once = call.name not in ROUND_INSIDE
    else:
        once = call.name in ROUND_ONCE
    return None if once else call.narrowest
