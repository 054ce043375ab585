"""A convolution and its two gradients. Each is a product, and gives the terms of the others."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from qparity._aten.oracles.arrays import as_tensor, stored, values, wide
from qparity._aten.oracles.call import Call
from qparity._aten.oracles.formula import accumulator, hold
from qparity._aten.oracles.judging import Oracle, all_of
from qparity._aten.oracles.near import Near
from qparity._aten.oracles.precision import operand_loss
from qparity._aten.oracles.products import Product, hold_product
from qparity._trace import Examined

_aten = torch.ops.aten
_SETTINGS = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
# cuDNN may choose a Winograd or FFT convolution, and NNPACK does. In epsilons:
_TRANSFORMED = 128


# How many elements to unfold at a time.
_UNFOLDED = 1 << 21


def _joined(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


@dataclasses.dataclass
class _Convolution:
    call: Call

    def _tensors(self, *arrays: Any) -> list[Any]:
        # Not every float64 kernel takes channels last.
        return [as_tensor(each, self.call["input"]).contiguous() for each in arrays]

    def _by_samples(self, compute: Callable[..., Any], *arrays: Any) -> list[Any]:
        """The float64 kernels unfold all that they are given, to many times its size."""
        unfolded = self.call["input"][0].numel() * math.prod(self.call["weight"].shape[2:])
        step = max(1, _UNFOLDED // unfolded)
        whole = arrays[0].dtype != np.float64 or self.call.on_cuda
        starts, step = ([0], len(arrays[0])) if whole else (range(0, len(arrays[0]), step), step)
        return [compute(*(each[start : start + step] for each in arrays)) for start in starts]

    def forward(self, x: Any, weight: Any) -> Any:
        return _joined(self._by_samples(lambda x: self._forward(x, weight), x))

    def _forward(self, x: Any, weight: Any) -> Any:
        settings = [self.call[name] for name in _SETTINGS]
        # One level below the op that is judged.
        flags = (False, True, torch.backends.cudnn.enabled, False)
        return values(_aten._convolution(*self._tensors(x, weight), None, *settings, *flags))

    def _backward(self, which: int, *arrays: Any) -> Any:
        call, tensors = self.call, self._tensors(*arrays)
        mask = [which == 0, which == 1, False]
        plain = call["groups"] == 1 and not call["transposed"] and set(call["dilation"]) == {1}
        grad, x, weight = tensors
        if plain and x.dim() == 4 and x.is_cpu and x.dtype == torch.float64 and x.numel():
            pairs = [(list(call[name]) * 2)[:2] for name in ("stride", "padding")]
            grads = _aten._slow_conv2d_backward.output_mask(
                *tensors, weight.shape[2:], *pairs, mask
            )
        else:
            settings = [call[name] for name in _SETTINGS]
            grads = _aten.convolution_backward(*tensors, None, *settings, mask)
        return values(grads[which])

    def to_input(self, grad: Any, weight: Any) -> Any:
        x = np.empty((len(grad), *self.call["input"].shape[1:]), grad.dtype)
        return _joined(self._by_samples(lambda g, x: self._backward(0, g, x, weight), grad, x))

    def to_weight(self, grad: Any, x: Any) -> Any:
        weight = np.empty(self.call["weight"].shape, grad.dtype)
        parts = self._by_samples(lambda g, x: self._backward(1, g, x, weight), grad, x)
        return functools.reduce(np.add, parts)

    @functools.cached_property
    def backend(self) -> str:
        call = self.call
        settings = [call[name] for name in _SETTINGS]
        x, weight = call["input"], call["weight"]
        return str(torch._C._select_conv_backend(x, weight, None, *settings, None).name)

    @property
    def adds_in_half(self) -> bool:
        """PyTorch's own kernels add up the samples, and the window's places, in the result."""
        return self.call.in_half and (self.call.on_cuda or self.backend.startswith("Slow"))

    def judge(self, product: Product, parts: int) -> Examined:
        """`parts` is how many partial sums such a kernel adds."""
        call = self.call
        product.padded = True
        product.loss = 2.1 * operand_loss(call, "conv")
        if call.on_cuda or self.backend.startswith(("Nnpack", "Winograd")):
            product.transformed = _TRANSFORMED * torch.finfo(accumulator(call.narrowest)).eps
        if self.adds_in_half:
            product.roundings = max(parts, 4) if call.on_cuda else parts * (parts > 1)
            product.rounds_apart = product.bias is not None
        return hold_product(call, product)


def _unit(like: Any, index: tuple[int, ...]) -> Any:
    array = np.zeros(like.shape, np.float32)
    array[index] = 1
    return array


def _forward(call: Call) -> Examined | None:
    result, convolution = call.result, _Convolution(call)
    if not result.is_floating_point() or not call["input"].numel():
        return None
    x, weight = values(call["input"]), values(call["weight"])
    bias = call["bias"]
    if bias is not None:
        bias = wide(bias).reshape(-1, *[1] * (x.ndim - 2))

    def terms(index: tuple[int, ...]) -> Any:
        return weight * convolution.to_weight(_unit(result, index), x).astype(np.float64)

    count = weight.size // result.shape[1]
    product = Product(result, convolution.forward, x, weight, count, terms, bias)
    return convolution.judge(product, math.prod(weight.shape[2:]) if call["transposed"] else 1)


def _gradients(call: Call) -> Iterator[Examined]:
    convolution = _Convolution(call)
    grad, x, weight = (values(call[name]) for name in ("grad_output", "input", "weight"))
    to_input, to_weight, to_bias = (
        each if wanted else None
        for each, wanted in zip(call.results, call["output_mask"], strict=True)
    )

    axes = (0, *range(2, grad.ndim))

    def input_terms(index: tuple[int, ...]) -> Any:
        return weight * convolution.to_weight(grad, _unit(x, index)).astype(np.float64)

    def weight_terms(index: tuple[int, ...]) -> Any:
        if call["groups"] == 1 and not call["transposed"]:
            unit = _unit(weight[:1, :1], (0, 0, *index[2:]))
            seen = convolution.forward(x[:, index[1], None], unit)
            return grad[:, index[0], None] * seen.astype(np.float64)
        return grad * convolution.forward(x, _unit(weight, index)).astype(np.float64)

    def bias_formula(grad: Near) -> Near:
        in_half = convolution.adds_in_half
        return grad.sum_in(call.narrowest, axes, len(x)) if in_half else grad.sum(axes)

    if to_input is not None:
        count = weight.size // x.shape[1]
        product = Product(to_input, convolution.to_input, grad, weight, count, input_terms)
        yield convolution.judge(product, 1 if call["transposed"] else math.prod(weight.shape[2:]))
    if to_weight is not None:
        count = len(x) * math.prod((x if call["transposed"] else grad).shape[2:])
        product = Product(to_weight, convolution.to_weight, grad, x, count, weight_terms)
        yield convolution.judge(product, len(x))
    if to_bias is not None:
        actual = stored(to_bias).reshape(1, -1, *[1] * (grad.ndim - 2))
        yield hold(call, bias_formula, [grad], [actual], [1])


def _backward(call: Call) -> Examined | None:
    return all_of(_gradients(call)) if call["input"].numel() else None


ORACLES: dict[str, Oracle] = {
    "convolution": _forward,
    "_convolution": _forward,
    "convolution_backward": _backward,
}
