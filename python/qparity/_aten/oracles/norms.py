"""Batch, layer and group norm, and their gradients.

Kernels fold the mean into a shift and a factor, which cancels where the mean is large. The
formulas do so too, and so allow for it.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from qparity._aten.oracles.arrays import shaped
from qparity._aten.oracles.call import Call
from qparity._aten.oracles.formula import arithmetic_of, hold
from qparity._aten.oracles.judging import Oracle, all_of
from qparity._aten.oracles.near import Arithmetic, Near
from qparity._trace import Examined

Axes = tuple[int, ...]
_BATCH = (0, 2)
_CUDNN_NAMES = {
    "exponential_average_factor": "momentum",
    "epsilon": "eps",
    "grad_output": "grad_out",
}


def _affine(x: Near, mean: Near, scale: Near, weight: Near | None, bias: Near | None) -> Near:
    factor = scale if weight is None else scale * weight
    shift = -mean * factor
    return x * factor + (shift if bias is None else shift + bias)


def _wanted(call: Call) -> list[Any]:
    return [
        r if wanted else None for r, wanted in zip(call.results, call["output_mask"], strict=True)
    ]


def _by_channel(x: Any) -> tuple[list[int], list[int]]:
    return [len(x), x.shape[1], math.prod(x.shape[2:])], [1, x.shape[1], 1]


def _arithmetic(call: Call) -> Arithmetic:
    """Unless all its tensors are dense in one layout, the CPU's kernel works in their own type."""
    tensors = [call.get(name, call["input"]) for name in ("input", "grad_out")]
    layouts = {4: [torch.channels_last], 5: [torch.channels_last_3d]}.get(tensors[0].dim(), [])
    for layout in (torch.contiguous_format, *layouts):
        if all(each.is_contiguous(memory_format=layout) for each in tensors) or not call.in_half:
            return arithmetic_of(call)
    return dataclasses.replace(arithmetic_of(call), inner=call.narrowest)


def _batch_norm(call: Call) -> Examined | None:
    if not call["input"].numel():
        return None
    whole, channels = _by_channel(call["input"])
    x, y = shaped(call["input"], whole), shaped(call.result, whole)
    names = ("weight", "bias", "running_mean", "running_var")
    weight, bias, *running = (shaped(call.get(name), channels) for name in names)
    after = [shaped(call.after.get(name), channels) for name in names[2:]]
    eps, momentum = call["eps"], call["momentum"]

    def frozen(x: Near, weight: Near, bias: Near, mean: Near, var: Near) -> Any:
        return _affine(x, mean, 1 / (var + eps).sqrt(), weight, bias), mean, var

    if not call.get("training", call.name == "_batch_norm_with_update"):
        return hold(call, frozen, [x, weight, bias, *running], [y, *after], [1], _arithmetic(call))

    # The CPU's kernel stores the mean and the sum of squares in the parameters' type, and reads
    # them back. Holding the output to the stored statistics keeps its bound tight.
    kept = call.results[1].dtype
    saved = [shaped(each, channels) for each in call.results[1:3]]

    def statistics(x: Near, old_mean: Near | None, old_var: Near | None) -> Any:
        mean, count = x.mean(_BATCH), x.count(_BATCH)
        mean_read = mean.rounded_to(kept)
        # About a mean that is off by d, the sum of squares grows by count * d^2.
        squares = (x - mean.value).square().sum(_BATCH).widened(count * mean_read.bound**2)
        squares = squares.widened(2 * mean.bound * (count * squares.value) ** 0.5).rounded_to(kept)
        rate = x.like(momentum).rounded_to(kept)
        rest = (1 - rate).rounded_to(kept)
        new = [
            old and (rate * seen).rounded_to(kept) + (rest * old).rounded_to(kept)
            for old, seen in ((old_mean, mean_read), (old_var, squares / (count - 1)))
        ]
        return mean, 1 / ((squares / count).rounded_to(kept) + eps).sqrt(), *new

    return all_of(
        hold(call, formula, operands, results, [1], _arithmetic(call))
        for formula, operands, results in (
            (statistics, [x, *running], [*saved, *after]),
            (_affine, [x, *saved, weight, bias], [y]),
        )
    )


def _batch_norm_backward(call: Call) -> Examined | None:
    if not call["input"].numel():
        return None
    whole, channels = _by_channel(call["input"])
    training = call.get("train", call.get("update"))
    spread = "save_invstd" if "save_invstd" in call.arguments else "save_var"
    names = ("save_mean", spread) if training else ("running_mean", "running_var")

    def formula(grad: Near, x: Near, weight: Near | None, mean: Near, spread: Near) -> Any:
        scale = spread if training else 1 / (spread + call["eps"]).sqrt()
        centred, count = x - mean, x.count(_BATCH)
        total, along = grad.sum(_BATCH), (grad * centred).sum(_BATCH)
        if training:
            grad = grad - total / count - centred * (along * scale * scale / count)
        return grad * (scale if weight is None else scale * weight), along * scale, total

    operands = [shaped(call[name], whole) for name in ("grad_out", "input")]
    operands += [shaped(call[name], channels) for name in ("weight", *names)]
    results = list(map(shaped, _wanted(call), (whole, channels, channels)))
    return hold(call, formula, operands, results, [1], _arithmetic(call))


def _layout(call: Call) -> tuple[list[int], list[int], list[int]]:
    """The input as samples, groups, channels and positions; then the shapes of the statistics and
    of the parameters. A layer norm has one group, and one position for each channel."""
    if "group" in call.arguments:
        whole = [call["N"], call["group"], call["C"] // call["group"], call["HxW"]]
    else:
        size = math.prod(call["normalized_shape"])
        whole = [call["input"].numel() // size, 1, size, 1]
    return whole, [*whole[:2], 1, 1], [1, *whole[1:3], 1]


def _group_norm(call: Call) -> Examined | None:
    if not call["input"].numel():
        return None
    whole, groups, channels = _layout(call)

    def formula(x: Near, weight: Near | None, bias: Near | None) -> Any:
        mean = x.mean((2, 3))
        var = (x - mean).square().mean((2, 3))
        if call.name == "native_group_norm" and not call["input"].is_contiguous():
            # With channels last, the kernel takes the square of the mean from the mean square.
            var = x.square().mean((2, 3)) - mean.square()
        scale = 1 / (var.maximum(0) + call["eps"]).sqrt()
        return _affine(x, mean, scale, weight, bias), mean, scale

    operands = [
        shaped(call["input"], whole),
        *(shaped(call[n], channels) for n in ("weight", "bias")),
    ]
    results = list(map(shaped, call.results, (whole, groups, groups)))
    return hold(call, formula, operands, results, [0, 1])


def _group_norm_backward(call: Call) -> Examined | None:
    if not call["input"].numel():
        return None
    whole, groups, channels = _layout(call)

    def to_input(grad: Near, x: Near, mean: Near, scale: Near, weight: Near | None) -> Near:
        grad = grad if weight is None else grad * weight
        total, along = grad.mean((2, 3)), (grad * x).mean((2, 3))
        slope = (total * mean - along) * scale * scale * scale
        return scale * grad + slope * x - (slope * mean + total * scale)

    def summed(terms: Near) -> Near:
        # The CPU's kernel adds row after row in the half type.
        return terms.sum((0,)) if call.on_cuda else terms.sum_in(call.narrowest, (0,), whole[0])

    def to_parameters(grad: Near, x: Near, mean: Near, scale: Near) -> Any:
        if "group" in call.arguments:
            along, total = (grad * x).sum((3,)), grad.sum((3,))
            return ((along - total * mean) * scale).sum((0,)), total.sum((0,))
        return summed(grad * (x * scale - mean * scale)), summed(grad)

    operands = [shaped(call[name], whole) for name in ("grad_out", "input")]
    operands += [shaped(call[name], groups) for name in ("mean", "rstd")]
    first, *others = map(shaped, _wanted(call), (whole, channels, channels))
    parts = []
    if first is not None:
        weight = shaped(call["weight"], channels)
        parts.append(hold(call, to_input, [*operands, weight], [first], [0, 1]))
    if any(each is not None for each in others):
        parts.append(hold(call, to_parameters, operands, others, [1, 2]))
    return all_of(parts)


def _cudnn(call: Call) -> Examined | None:
    """cuDNN's batch norm has other names for the same arguments."""
    arguments = {_CUDNN_NAMES.get(name, name): each for name, each in call.arguments.items()}
    arguments |= {"train": True, "output_mask": [True] * 3}
    oracle = _batch_norm_backward if "grad_out" in arguments else _batch_norm
    return oracle(dataclasses.replace(call, arguments=arguments))


ORACLES: dict[str, Oracle] = {
    "cudnn_batch_norm": _cudnn,
    "cudnn_batch_norm_backward": _cudnn,
    "native_batch_norm": _batch_norm,
    "_native_batch_norm_legit": _batch_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "_batch_norm_with_update": _batch_norm,
    "_batch_norm_no_update": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
    "batch_norm_backward": _batch_norm_backward,
    "native_layer_norm": _group_norm,
    "native_group_norm": _group_norm,
    "native_layer_norm_backward": _group_norm_backward,
    "native_group_norm_backward": _group_norm_backward,
}
