"""CUDA's fused attention and batch norm in float64, for a replay. Attention has no such kernel,
and both return scratch space whose size goes with the type."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from qparity._aten.ops import facts_of

_aten = torch.ops.aten
# In place of a result that only the kernel's own backward call would read.
SCRATCH = object()
ATTENTIONS = [f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")]
# From the op's name, its arguments and the shapes that its results had, to those results.
_Formula = Callable[[str, dict[str, Any], dict[int, Any]], list[Any]]


def last_key_seen(name: str, queries: int, keys: int) -> int:
    """By the first query, under a causal mask. Flash attention aligns the ends of the two."""
    return keys - queries if name.removesuffix("_backward") == ATTENTIONS[0] else 0


def _for_each_head(named: dict[str, Any], name: str) -> Any:
    return named[name].repeat_interleave(named["query"].shape[1] // named[name].shape[1], 1)


def _scale(named: dict[str, Any]) -> float:
    return float(named["query"].shape[-1] ** -0.5 if named["scale"] is None else named["scale"])


def _scores(name: str, named: dict[str, Any]) -> Any:
    if named["dropout_p"]:
        raise ValueError("the kernel keeps its mask to itself")
    scores = named["query"] @ _for_each_head(named, "key").mT * _scale(named)
    if named.get("attn_bias") is not None:
        scores = scores + named["attn_bias"]
    if named["is_causal"]:
        seen = scores.new_ones(scores.shape[2:], dtype=torch.bool)
        scores = scores.where(seen.tril(last_key_seen(name, *seen.shape)), -math.inf)
    return scores


def _attention(name: str, named: dict[str, Any], shapes: dict[int, Any]) -> list[Any]:
    scores = _scores(name, named)
    # A row that sees no key gives 0.
    seeing = (scores != -math.inf).any(-1, keepdim=True)
    output = scores.softmax(-1).where(seeing, 0) @ _for_each_head(named, "value")
    if 1 not in shapes or not math.prod(shapes[1]):
        return [output]
    totals = scores.logsumexp(-1).where(seeing[..., 0], 0)
    padded = torch.nn.functional.pad(totals, (0, shapes[1][2] - totals.shape[2]))
    return [output, padded.view(shapes[1])]


def _attention_backward(name: str, named: dict[str, Any], shapes: dict[int, Any]) -> list[Any]:
    grad, query = named.get("grad_out", named.get("grad_out_")), named["query"]
    key, value = _for_each_head(named, "key"), _for_each_head(named, "value")
    totals = named["logsumexp"].flatten(2)[:, :, : query.shape[2], None]
    weights = (_scores(name, named) - totals).exp()
    to_scores = weights * (grad @ value.mT - (grad * named["out"]).sum(-1, keepdim=True))
    to_key, to_value = (
        each.unflatten(1, (named["key"].shape[1], -1)).sum(2)
        for each in (to_scores.mT @ query * _scale(named), weights.mT @ grad)
    )
    to_bias = [to_scores.sum_to_size(shapes[3])] if 3 in shapes else []
    return [to_scores @ key * _scale(named), to_key, to_value, *to_bias]


def _batch_norm(name: str, named: dict[str, Any], shapes: dict[int, Any]) -> list[Any]:
    results = _aten.native_batch_norm(*(named[each] for each in _names_in(name)))
    return list(results if named["training"] else results[:1])


def _batch_norm_backward(name: str, named: dict[str, Any], shapes: dict[int, Any]) -> list[Any]:
    x, grad, *state, eps, _ = (named[each] for each in _names_in(name))
    return list(_aten.native_batch_norm_backward(grad, x, *state, True, eps, [True] * 3))


def _names_in(name: str) -> tuple[str, ...]:
    return facts_of(getattr(_aten, name).default).arguments


_FORMULAS: dict[str, _Formula] = {
    **dict.fromkeys(ATTENTIONS, _attention),
    **{f"{name}_backward": _attention_backward for name in ATTENTIONS},
    "cudnn_batch_norm": _batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
}


def knows(op: Any) -> bool:
    return facts_of(op).short in _FORMULAS


def results(shapes: dict[int, Any], op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """`shapes` has those of the recorded results, by their position."""
    facts = facts_of(op)
    made = _FORMULAS[facts.short](facts.short, facts.named(args, kwargs), shapes)
    return made + [SCRATCH] * (len(op._schema.returns) - len(made))
