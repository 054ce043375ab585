"""Which kernels round to a half type on the way. Most work in float32 and round once."""

from __future__ import annotations

from typing import Any

import torch

from qparity._aten.oracles.call import Call

# Their formulas say where, with `Near.stored`. Most do so only in the tail of the vector loop.
_STORE = frozenset(
    """
    add sub rsub pow rsqrt _softmax _safe_softmax _log_softmax mse_loss nll_loss_backward
    nll_loss2d_backward sigmoid_backward mse_loss_backward
    """.split()
)
# Of the pointwise ops and those with a formula, the ones that may round after every operation.
_ROUND_INSIDE = frozenset(
    """
    logit logit_backward mvlgamma special_i0e
    _fused_adagrad
    """.split()
)
# These only multiply what they have rounded, so each rounding moves the result by a share of it.
ROUNDED_FACTORS = {"xlogy": 1, "special_xlog1py": 1, "special_entr": 1, "polygamma": 2}
# Of all other ops, those that are known not to.
_ROUND_ONCE = frozenset(
    """
    cumsum cumprod logcumsumexp avg_pool2d _adaptive_avg_pool2d bucketize
    searchsorted isin glu hardswish hardswish_backward hardsigmoid_backward elu_backward
    mish_backward softplus_backward log_sigmoid_forward log_sigmoid_backward _prelu_kernel
    _prelu_kernel_backward rrelu_with_noise_backward smooth_l1_loss_backward
    upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
    _upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward
    _upsample_nearest_exact3d_backward upsample_linear1d_backward upsample_bilinear2d_backward
    upsample_bicubic2d_backward upsample_trilinear3d_backward
    """.split()
)
# The lists above were made on CPUs. On CUDA only these are taken to round once.
_ROUND_ONCE_ON_CUDA = frozenset(
    """
    add sub rsub mul div neg abs sqrt rsqrt reciprocal exp log sin cos tanh sigmoid silu gelu
    sum mean
    """.split()
)


def stores_on_some_paths(call: Call) -> bool:
    return call.name in _STORE and call.in_half


def inner_type(call: Call, known: bool = True) -> Any:
    """The half type that the kernel may round to after any operation; None if it does not. `known`
    says that the op has a formula, which would show where the kernel does."""
    if not call.in_half:
        return None
    if call.on_cuda:
        once = call.name in _ROUND_ONCE_ON_CUDA
    elif known or torch.Tag.pointwise in call.op.tags:
        once = call.name not in _ROUND_INSIDE
    else:
        once = call.name in _ROUND_ONCE
    return None if once else call.narrowest
