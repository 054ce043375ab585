"""Calls whose results their operands do not determine."""

from __future__ import annotations

import math
import re

import torch

from qparity._aten.oracles.arrays import HALVES
from qparity._aten.oracles.call import Call

_UNINITIALISED = """
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize resize_as set
    _resize_output _efficientzerotensor
"""
# They read memory outside their operand, which a copy lacks.
_OF_STORAGE = "as_strided_copy as_strided_scatter _reshape_alias_copy from_file"
# Signs, pivots and bases may be chosen freely.
_NOT_UNIQUE = """
    linalg_eig _linalg_eigvals linalg_eigvals linalg_qr geqrf linalg_lu linalg_lu_factor_ex
    linalg_ldl_factor_ex linalg_lstsq qr linalg_lu_factor linalg_ldl_factor _lu_with_info
"""
# They return workspaces, or act on the world.
_OPAQUE = """
    mkldnn_rnn_layer mkldnn_rnn_layer_backward _cudnn_rnn _cudnn_rnn_backward _cudnn_ctc_loss
    _cudnn_init_dropout_state _cudnn_rnn_flatten_weight record_stream _pin_memory
    _convert_weight_to_int4pack _convert_weight_to_int4pack_for_cpu
"""
# What they compute depends on the type.
_OF_THE_TYPE = " nextafter"
# In a half type they work out places and bins so coarsely that the operands do not decide them.
_COARSE = re.compile("grid_sampler|histc|histogram")
_NAMES = frozenset((_UNINITIALISED + _OF_STORAGE + _NOT_UNIQUE + _OPAQUE + _OF_THE_TYPE).split())
# The other results are bases, pivots or workspaces.
_DETERMINED = {
    "_linalg_svd": (1,),
    "linalg_svd": (1,),
    "svd": (1,),
    "_linalg_eigh": (0,),
    "linalg_eigh": (0,),
    "_linalg_det": (0,),
    "_linalg_slogdet": (0, 1),
    "_linalg_solve_ex": (0,),
    "_ctc_loss": (0,),
    "_embedding_bag": (0,),
    "_embedding_bag_forward_only": (0,),
    "log_sigmoid_forward": (0,),
    "_batch_norm_impl_index": (0, 5, 6),
}


def has_no_oracle(call: Call) -> bool:
    if call.name in _NAMES or torch.Tag.inplace_view in call.op.tags:
        return True
    if call.name in ("_cdist_backward", "_pdist_backward"):
        # It looks for the difference that equals the rounded distance.
        return bool(call["p"] == math.inf)
    return bool(_COARSE.search(call.name)) and any(t.dtype in HALVES for t in call.operands)


def is_random(call: Call) -> bool:
    if torch.Tag.nondeterministic_seeded not in call.op.tags:
        return "generator" in call.arguments
    return bool(call.get("dropout_p", 1))


def determined_results(call: Call) -> tuple[int, ...] | None:
    """The positions of the results that can be judged; None for all."""
    return _DETERMINED.get(call.name)
