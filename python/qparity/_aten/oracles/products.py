"""Sums of products of two operands, and perhaps a bias. Matrix products are the plainest."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from qparity._aten.oracles import causes, summation
from qparity._aten.oracles.arrays import as_tensor, numbers, rounded, stored, values
from qparity._aten.oracles.call import Call
from qparity._aten.oracles.formula import accumulator
from qparity._aten.oracles.judging import Examined, Oracle, any_of, forgiving, judge
from qparity._aten.oracles.precision import operand_loss

_SAMPLED = 8


@dataclasses.dataclass
class Product:
    result: Any
    # Linear in each of two arrays, which are both float32 or both float64.
    multiply: Callable[[Any, Any], Any]
    left: Any
    right: Any
    count: int
    # The terms of the element with this index.
    terms: Callable[[tuple[int, ...]], Any]
    bias: Any = None
    alpha: float = 1.0
    # The relative error of each term from declared precision.
    loss: float = 0.0
    # The error of a Winograd or FFT convolution, as a share of the largest magnitude.
    transformed: float = 0.0
    # Whether the kernel may multiply by zeros that it pads with, which makes NaN of an infinity.
    padded: bool = False
    # Whether the sum and the bias may each be rounded to the half type before they are added.
    rounds_apart: bool = False
    # How often a partial sum may be rounded to the result's half type.
    roundings: float = 0

    def of(self, left: Any, right: Any, dtype: Any = np.float64) -> Any:
        value = self.multiply(left.astype(dtype, copy=False), right.astype(dtype, copy=False))
        return np.asarray(value if self.alpha == 1 else value * self.alpha)


def hold_product(call: Call, product: Product) -> Examined:
    dtype = accumulator(call.narrowest)
    left, right, bias = product.left, product.right, product.bias
    actual = stored(product.result)
    bare = product.of(left, right)
    value = bare if bias is None else bare + bias
    single = np.float64 if dtype == torch.float64 else np.float32
    magnitude = product.of(np.abs(left), np.abs(right), single)
    if product.alpha < 0:
        magnitude = -magnitude
    if bias is not None:
        magnitude = magnitude + np.abs(bias).astype(single)
    bound = summation.bound(value, magnitude, product.count, dtype)
    relative = product.loss + product.roundings * torch.finfo(call.narrowest).eps / 2
    if relative:
        bound = bound + relative * magnitude
    if product.transformed:
        bound = bound + product.transformed * magnitude.max(initial=0)
    if product.rounds_apart and call.in_half:
        sizes = np.abs(bare) + (0 if bias is None else np.abs(bias))
        bound = bound + sizes * torch.finfo(call.narrowest).eps / 2
    examined = judge(actual, value, bound)
    if not examined.finding or value.shape != actual.shape:
        return examined

    bound = forgiving(numbers(actual), value, bound + _underflow(call, product))
    if product.roundings:
        bound = np.where(magnitude > torch.finfo(call.narrowest).max, np.inf, bound)
    # Infinite operands give what they give, but a partial sum that overflows gives anything.
    bound = np.where(np.isfinite(value), bound, forgiving(numbers(actual), value, 0.0))
    if product.padded and not (np.isfinite(left).all() and np.isfinite(right).all()):
        bound = np.where(np.isfinite(value) & np.isfinite(numbers(actual)), bound, np.inf)
    if judge(actual, value, bound).finding and dtype == torch.float32:
        bound = bound + _drift(product, numbers(actual), value, magnitude, bound)
    examined = causes.judge_with_gain(call, actual, value, bound)
    if examined.finding and not examined.finding.cause:
        _explain(examined, product, bare, bound)
    return examined


def _underflow(call: Call, product: Product) -> Any:
    """Products may be flushed to 0, and bfloat16's instructions take subnormal operands for 0."""
    tiny = torch.finfo(accumulator(call.narrowest)).tiny
    lost = tiny * (product.count + 1) * max(1, abs(product.alpha))
    half = torch.finfo(call.narrowest)
    lost += product.roundings * half.tiny * half.eps
    left, right = np.abs(product.left), np.abs(product.right)
    if np.any((left < tiny) & (left > 0)):
        lost = lost + np.abs(product.of(np.where(left < tiny, left, 0), right))
    if np.any((right < tiny) & (right > 0)):
        lost = lost + np.abs(product.of(left, np.where(right < tiny, right, 0)))
    return lost


def _drift(product: Product, actual: Any, value: Any, magnitude: Any, bound: Any) -> Any:
    """What float32 loses on the terms of the elements that are furthest off."""
    usable = np.isfinite(actual) & np.isfinite(value) & np.isfinite(bound) & (magnitude > 0)
    error = np.where(usable, actual - value, 0)
    excess = np.where(usable, np.abs(error) / bound, 0).ravel()
    worst = [i for i in np.argsort(-excess)[:_SAMPLED] if excess[i] > 0]
    shares = []
    for index in (np.unravel_index(each, value.shape) for each in worst):
        terms = product.terms(tuple(map(int, index))).ravel() * product.alpha
        terms = terms[np.isfinite(terms) & (terms != 0)]
        if product.bias is not None:
            terms = np.append(np.broadcast_to(product.bias, value.shape)[index], terms)
        terms = np.pad(terms, (0, max(0, product.count + 1 - terms.size)))
        drifts = np.array(list(summation.drifts(terms)))
        shares.append(drifts * np.sign(error[index]) / magnitude[index])
    if not shares:
        return 0.0
    # Errors that follow the values are excused only by rounding that goes one way too.
    one_way = _follows(error[usable], value[usable])
    share = np.abs(np.mean(shares, 0) if one_way else shares).max()
    limit = product.count * torch.finfo(torch.float32).eps / 2
    return np.where(usable, min(summation.MARGIN * share, limit) * magnitude, 0)


def _follows(error: Any, value: Any) -> bool:
    if np.unique(value[:4096]).size < 64:
        return False
    return bool((error @ value) ** 2 > 0.8 * (error @ error) * (value @ value))


def _cut(array: Any, bits: int, nearest: bool) -> Any:
    fraction, exponent = np.frexp(array.astype(np.float64))
    return np.ldexp((np.rint if nearest else np.trunc)(fraction * 2.0**bits), exponent - bits)


def _hypotheses(product: Product, bare: Any) -> Iterator[causes.Hypothesis]:
    left, right = product.left, product.right
    bias = 0.0 if product.bias is None else product.bias
    if product.bias is not None:
        yield "bias-dropped", "does not add the bias", bare
    if product.result.element_size() < 4:
        return
    for name, narrow in {
        "bfloat16": lambda x: rounded(x, torch.bfloat16),
        "float16 or TF32": lambda x: _cut(x, 11, nearest=True),
        "float16": lambda x: rounded(x, torch.float16),
        "TF32": lambda x: _cut(x, 11, nearest=False),
    }.items():
        value = product.of(narrow(left), narrow(right)) + bias
        yield "low-precision", f"rounds its operands to {name}", value


def _explain(examined: Examined, product: Product, bare: Any, bound: Any) -> None:
    assert examined.finding
    actual = stored(product.result)
    if causes.explain(examined, actual, bound, _hypotheses(product, bare)):
        return
    if gain := causes.fitted_gain(
        actual, bare, 0.0 if product.bias is None else product.bias, bound
    ):
        examined.finding.cause = "operand-scaled"
        examined.finding.explanation = (
            f"the kernel behaves as if an operand were {gain:.9g} times itself"
        )


def _matrices(name: str, left: Any, right: Any) -> tuple[Any, Any]:
    """As batches of matrices."""
    if name == "addr":
        left, right = left[:, None], right[None]
    elif name == "addbmm":
        count = left.shape[0] * left.shape[2]
        left = left.transpose(1, 0, 2).reshape(left.shape[1], count)
        right = right.reshape(count, right.shape[2])
    left = left[None] if left.ndim == 1 else left
    right = right[:, None] if right.ndim == 1 else right
    return (left, right) if left.ndim == 3 else (left[None], right[None])


def _half_roundings(call: Call, count: int) -> float:
    if not call.in_half:
        return 0
    if call.on_cuda:
        # cuBLAS may split the sum, and add the parts in the half type.
        return count if getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", 0) else 2
    return {"addbmm": len(call.operands[1]) + 1, "addr": 4}.get(call.name, 0)


def _matrix_product(call: Call) -> Examined | None:
    result = call.result
    if not result.is_floating_point():
        return None
    *added, first, second = call.operands
    left, right = _matrices(call.name, values(first), values(second))
    shape = (*left.shape[:2], right.shape[2])
    if math.prod(shape) != result.numel():
        return None

    def multiply(a: Any, b: Any) -> Any:
        both = values(as_tensor(a, result) @ as_tensor(b, result)) if result.is_cuda else a @ b
        return both.reshape(result.shape)

    def terms(index: tuple[int, ...]) -> Any:
        batch, row, column = np.unravel_index(
            np.ravel_multi_index(index, result.shape) if index else 0, shape
        )
        return left[batch, row].astype(np.float64) * right[batch, :, column]

    def attempt(alpha: float, beta: float) -> Examined:
        count = left.shape[2]
        # With a beta of 0 the addend is not read, so it may hold NaN.
        bias = beta * values(added[0]).astype(np.float64) if added and beta else None
        loss = 2.1 * operand_loss(call, "matmul")
        product = Product(result, multiply, left, right, count, terms, bias, alpha, loss)
        product.roundings = _half_roundings(call, count)
        product.rounds_apart = call.name == "addmv"
        return hold_product(call, product)

    factors = (float(call.get("alpha", 1)), float(call.get("beta", 1)))
    narrow = tuple(float(rounded(each, call.narrowest)) for each in factors)
    return any_of(attempt(*each) for each in dict.fromkeys([factors, narrow]))


ORACLES: dict[str, Oracle] = dict.fromkeys(
    "mm bmm mv dot vdot addmm baddbmm addbmm addmv addr".split(), _matrix_product
)
