"""Ops that move, select, cast or make up values, and so are exact."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from qparity._aten.oracles import rerun
from qparity._aten.oracles.arrays import HALVES, is_common, stored, values
from qparity._aten.oracles.call import Call
from qparity._aten.oracles.formula import hold
from qparity._aten.oracles.judging import Oracle, judge
from qparity._aten.oracles.near import Arithmetic
from qparity._trace import Examined

# The op itself answers for these.
_MOVES = """
    stack block_diag flip roll rot90 repeat repeat_interleave tril triu diag_embed index
    _unsafe_index _unsafe_masked_index gather take masked_select masked_scatter
    masked_scatter_backward index_fill select_scatter slice_scatter diagonal_scatter
    diagonal_backward constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d pixel_shuffle pixel_unshuffle
    channel_shuffle native_channel_shuffle im2col _unsafe_view unsafe_split unsafe_split_with_sizes
    split_with_sizes_copy split_copy unbind_copy alias_copy diagonal_copy expand_copy narrow_copy
    permute_copy select_copy slice_copy squeeze_copy t_copy transpose_copy unfold_copy
    unsqueeze_copy view_copy lift_fresh_copy _chunk_cat eye complex _conj_physical conj_physical
    nonzero nonzero_static count_nonzero any all isnan isinf isposinf isneginf signbit sign
    logical_and logical_or logical_xor logical_not fmax fmin copysign heaviside frac frexp
    _unique _unique2 unique_dim unique_consecutive max_unpool2d max_unpool3d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d
""".split()


def cast(call: Call, source: Any) -> Examined | None:
    result = call.result
    if source.is_complex() or result.is_complex():
        return None
    if not result.is_floating_point():
        return _to_integer(result, np.broadcast_to(values(source), result.shape))
    if not is_common(result):
        return _to_float8(result, np.broadcast_to(values(source), result.shape))
    operand, actual = stored(source), stored(result)
    axes = sorted(range(actual.ndim), key=lambda axis: -actual.strides[axis])
    readings = [[None]] + [[torch.float32]] * (result.dtype != torch.float64)
    examined = hold(
        call, lambda x: x, [operand], [actual], axes, Arithmetic(torch.float32), readings
    )
    examined.oracle = "exact"
    return examined


def _to_integer(result: Any, source: Any) -> Examined | None:
    if result.dtype == torch.bool:
        return judge(result, source != 0, 0.0, "exact")
    if not is_common(result):
        return None
    if source.dtype.kind != "f":
        return judge(result, source.astype(stored(result).dtype), 0.0, "exact")
    whole, limits = np.trunc(source), torch.iinfo(result.dtype)
    # C++ leaves the cast of a value that does not fit undefined.
    fits = (whole >= limits.min) & (whole < float(limits.max + 1))
    return judge(result, np.where(fits, whole, 0), np.where(fits, 0, np.inf), "exact")


def _to_float8(result: Any, source: Any) -> Examined | None:
    if "e8m0" in str(result.dtype):
        return None
    # Releases differ in whether a value beyond the range saturates or becomes NaN.
    fits = ~(np.abs(source) > torch.finfo(result.dtype).max)
    return judge(result, source.astype(np.float32), np.where(fits, 0, np.inf), "exact")


def _filled(number: Callable[[Call], Any]) -> Oracle:
    def oracle(call: Call) -> Examined | None:
        value = number(call)
        if isinstance(value, torch.Tensor):
            return cast(call, value)
        if isinstance(value, complex) or not -(2**63) <= value < 2**63 and type(value) is int:
            return None
        return cast(
            call, torch.tensor(value, dtype=torch.float64 if type(value) is float else None)
        )

    return oracle


def _item(call: Call) -> Examined:
    if not is_common(call["self"]):
        return Examined("none")
    return judge(np.asarray(call.result), values(call["self"]).ravel()[0], 0.0, "exact")


def _arange(call: Call) -> Examined | None:
    if call.result.dtype not in HALVES:
        return None
    step = call.get("step", 1)
    value = call.get("start", 0) + step * np.arange(call.result.numel())
    # The vector loop adds to a first value that it has rounded.
    first = np.abs(value) + np.minimum(np.arange(value.size), 31) * abs(step)
    return judge(call.result, value, first * (torch.finfo(call.result.dtype).eps / 2))


def _cat(call: Call) -> Any:
    # An empty tensor of one dimension may stand beside any others.
    parts = [values(each) for each in call["tensors"] if each.shape != (0,)]
    if len({each.dtype for each in call.tensors}) > 1 or not parts:
        return None
    return np.concatenate(parts, call["dim"])


def _scattered(call: Call, where: Any) -> Any:
    whole = np.zeros(call["input_sizes"])
    whole[(slice(None),) * (call["dim"] % whole.ndim) + (where,)] = values(call["grad_output"])
    return whole


def _index_select(call: Call) -> Any:
    if call["self"].dim() == 0:
        return None
    return np.take(values(call["self"]), values(call["index"]).reshape(-1), call["dim"])


def _moved(move: Callable[[Call], Any]) -> Oracle:
    def oracle(call: Call) -> Examined | None:
        plain = all(map(is_common, call.tensors)) and call.result.is_floating_point()
        value = move(call) if plain else None
        return rerun.exactly(call) if value is None else rerun.judge_moved(call.result, value)

    return oracle


# These also serve complex numbers and float8.
ORACLES: dict[str, Oracle] = {
    **dict.fromkeys(_MOVES, rerun.exactly),
    **dict.fromkeys(("clone", "_to_copy"), lambda call: cast(call, call["self"])),
    "copy": lambda call: cast(call, call["src"]),
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), _filled(lambda call: 0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), _filled(lambda call: 1)),
    **dict.fromkeys(("full", "full_like", "new_full"), _filled(lambda call: call["fill_value"])),
    "fill": _filled(lambda call: call["value"]),
    "scalar_tensor": _filled(lambda call: call["s"]),
    "_local_scalar_dense": _item,
    "arange": _arange,
    "cat": _moved(_cat),
    "embedding": _moved(lambda call: np.take(values(call["weight"]), values(call["indices"]), 0)),
    "index_select": _moved(_index_select),
    "select_backward": _moved(lambda call: _scattered(call, call["index"])),
    "slice_backward": _moved(
        lambda call: _scattered(call, slice(call["start"], call["end"], call["step"]))
    ),
}
