"""Fused attention and its gradients: the CPU's flash attention, and CUDA's three kernels."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
import torch

from qparity._aten import fused
from qparity._aten.oracles.arrays import stored, values
from qparity._aten.oracles.call import Call
from qparity._aten.oracles.formula import accumulator, hold
from qparity._aten.oracles.judging import Oracle
from qparity._aten.oracles.near import Near
from qparity._aten.oracles.precision import operand_loss
from qparity._aten.oracles.softmax import peak, shares
from qparity._trace import Examined

# The kernel's exponential is a fast one, good to this many epsilons.
_EXP = 20
# It takes at least this many queries, and this many keys, at a time.
_QUERIES, _KEYS = 32, 512
# In float32, CUDA's kernel splits each operand into two TF32 numbers, which leaves 2^-21 of it out,
# and does not multiply the two small ones.
_SPLIT = 2 * 2.0**-21 + 2.0**-20
_LAST = (4,)
_LARGEST = 1e9


def _heads(call: Call, array: Any) -> Any:
    """As batch, key head, the query heads that share it, rows and columns."""
    groups = call["key"].shape[1] if array.shape[1] > 1 else 1
    return array.reshape(len(array), groups, -1, *array.shape[2:])


def _mask(call: Call) -> Any:
    mask = None if call["attn_mask"] is None else values(call["attn_mask"])
    if call["is_causal"]:
        sizes = call["query"].shape[2], call["key"].shape[2]
        seen = np.tri(*sizes, fused.last_key_seen(call.name, *sizes), dtype=bool)
        mask = np.where(seen, 0 if mask is None else mask, -np.inf)
    return None if mask is None else _heads(call, mask[(None,) * (4 - mask.ndim)])


def _scale(call: Call) -> float:
    return float(call.get("scale", call["query"].shape[-1] ** -0.5))


def _product(call: Call, left: Near, right: Near, roundings: int = 0) -> Near:
    """`roundings` is how often the terms, or sums of some, are rounded to the half type."""
    loss = 2.1 * operand_loss(call, "matmul")
    loss += call.in_half * roundings * torch.finfo(call.narrowest).eps / 2
    loss += _SPLIT * (call.on_cuda and not call.in_half)
    product = left @ right
    if not loss:
        return product
    info = torch.finfo(call.narrowest)
    size = np.abs(left.value) + left.bound + info.tiny
    return product.widened(loss * (size @ np.abs(right.value) + info.tiny))


def _scores(call: Call, query: Near, key: Near, mask: Near | None) -> Near:
    scores = _product(call, query, key.transposed()) * _scale(call)
    return scores if mask is None else (scores + mask).where(mask.value != -np.inf, -np.inf)


def _weights(call: Call, scores: Near, shift: Near) -> Near:
    weights = (scores - shift).exp().where(scores.value != -np.inf, 0)
    # For half types it is faster still.
    loss = 2.0**-11 if call.in_half else _EXP * torch.finfo(accumulator(call.narrowest)).eps
    return weights.widened(weights.value * loss)


def _arrays(call: Call, tensors: list[Any]) -> list[Any]:
    return [
        None if each is None else _heads(call, stored(each).reshape(*each.shape[:3], -1))
        for each in tensors
    ]


def _is_determined(call: Call) -> bool:
    """What an infinity, a NaN or an overflow leads to depends on the kernel's blocks."""
    sizes = {len(call[name]) for name in ("query", "key", "value")}
    if len(sizes) > 1 or not all(each.numel() for each in call.operands):
        return False
    for name, tensor in call.arguments.items():
        if isinstance(tensor, torch.Tensor):
            x = values(tensor)
            if not (x if name in ("attn_mask", "logsumexp") else np.abs(x)).max() < _LARGEST:
                return False
    return True


def _forward(call: Call) -> Examined | None:
    def formula(query: Near, key: Near, value: Near, mask: Near | None) -> Any:
        scores = _scores(call, query, key, mask)
        top = peak(scores, _LAST)
        # A row that sees no key gives 0.
        seeing = top.value != -np.inf
        weights, total = shares(_weights(call, scores, top), _LAST)
        output = _product(call, weights, value, roundings=1)
        totals = (total.log() + top).where(seeing, 0)
        if call.on_cuda:
            # Each kernel marks such a row in its own way.
            totals = totals.widened(np.where(seeing, 0, np.inf))
        return output.where(seeing, 0), totals

    if not _is_determined(call):
        return Examined("none")
    operands = _arrays(call, [call["query"], call["key"], call["value"]])
    return hold(call, formula, [*operands, _mask(call)], _arrays(call, call.results), [0, 1])


def _backward(call: Call) -> Examined | None:
    def formula(
        grad: Near, query: Near, key: Near, value: Near, out: Near, total: Near, mask: Near | None
    ) -> Any:
        weights = _weights(call, _scores(call, query, key, mask), total)
        to_weights = _product(call, grad, value.transposed())
        to_scores = weights * (to_weights - (grad * out).rounded_to(call.narrowest).sum(_LAST))
        # Each block of the other axis is added to the gradient in its own type.
        by_keys = 1 + math.ceil(key.value.shape[3] / _KEYS)
        by_queries = 1 + math.ceil(query.value.shape[3] / _QUERIES) * query.value.shape[2]
        to_bias, to_scores = [to_scores] * (len(call.results) > 3), to_scores * _scale(call)
        return (
            _product(call, to_scores, key, by_keys),
            _product(call, to_scores.transposed(), query, by_queries).sum((2,)),
            _product(call, weights.transposed(), grad, by_queries).sum((2,)),
            *to_bias,
        )

    if not _is_determined(call):
        return Examined("none")
    names = ("grad_out", "query", "key", "value", "out", "logsumexp")
    operands = _arrays(call, [call[name] for name in names])
    return hold(call, formula, [*operands, _mask(call)], _arrays(call, call.results), [0, 1])


def _on_cuda(call: Call) -> Examined | None:
    """In the terms of the CPU's kernel, without seeds and padding."""
    if call["dropout_p"] or call.get("cum_seq_q", torch.empty(0)).numel():
        return Examined("none")

    def rows(totals: Any) -> Any:
        given = totals is not None and totals.numel()
        return totals.flatten(2)[:, :, : call["query"].shape[2]] if given else None

    names = "query", "key", "value", "is_causal", "scale"
    arguments = {name: call[name] for name in names} | {"attn_mask": call.get("attn_bias")}
    if "out" not in call.arguments:
        return _forward(Call(call.op, call.name, arguments, [call.result, rows(call.results[1])]))
    arguments["grad_out"] = call.get("grad_out", call.get("grad_out_"))
    arguments |= {"out": call["out"], "logsumexp": rows(call["logsumexp"])}
    return _backward(dataclasses.replace(call, arguments=arguments))


ORACLES: dict[str, Oracle] = {
    **{name + part: _on_cuda for name in fused.ATTENTIONS for part in ("", "_backward")},
    "_scaled_dot_product_flash_attention_for_cpu": _forward,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _backward,
}
