"""Sums of products of two operands, and perhaps a bias. Matrix products are the plainest."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from qparity._aten import grouped
from qparity._aten.oracles import causes, summation
from qparity._aten.oracles.arrays import as_tensor, numbers, rounded, stored, values
from qparity._aten.oracles.call import Call, before
from qparity._aten.oracles.formula import accumulator, blocks, least, part_of
from qparity._aten.oracles.judging import (
    NOTHING_TO_SCALE,
    Oracle,
    all_of,
    any_of,
    forgiving,
    judge,
)
from qparity._aten.oracles.precision import operand_loss
from qparity._trace import Examined

_SAMPLED = 8
# A cheap bound is enough if it would show an error of this size.
_GOAL, _GOAL_IN_HALF = 8e-6, 2e-4
_ROOM_IN_HALF = 2.0**-19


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
    # Two arrays whose product is no less than the magnitudes, by Cauchy and Schwarz.
    norms: Callable[[], list[Any]] | None = None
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


def _bound(call: Call, product: Product, bare: Any, bias: Any, magnitude: Any) -> tuple[Any, Any]:
    """The value and its bound, from the product without its bias and the product's magnitudes."""
    value = bare if bias is None else bare + bias
    magnitude = magnitude if bias is None else magnitude + np.abs(bias)
    bound = summation.bound(value, magnitude, product.count, accumulator(call.narrowest))
    rounding = torch.finfo(call.narrowest).eps / 2
    # A half type's own rounding dwarfs this, and it spares most sums the search for drift.
    relative = _ROOM_IN_HALF * call.in_half
    if relative := relative + product.loss + product.roundings * rounding:
        bound = bound + relative * magnitude
    if product.transformed:
        bound = bound + product.transformed * np.nanmax(magnitude, initial=0)
    if product.rounds_apart and call.in_half:
        bound = bound + (np.abs(bare) + (0 if bias is None else np.abs(bias))) * rounding
    return value, bound


def _screened(call: Call, product: Product, bare: Any, factors: list[Any]) -> Examined | None:
    """None unless all of it passes. The product of `factors` stands for the magnitudes."""
    actual, smallest = stored(product.result), NOTHING_TO_SCALE
    if bare.shape != actual.shape or product.transformed:
        return None
    for block in blocks(bare.shape, range(bare.ndim)):
        magnitude = functools.reduce(np.multiply, (part_of(each, block) for each in factors))
        parts = part_of(bare, block).astype(np.float64, copy=False), part_of(product.bias, block)
        examined = judge(part_of(actual, block), *_bound(call, product, *parts, magnitude))
        if examined.finding:
            return None
        smallest = least(smallest, examined.smallest_error)
    return Examined("formula", None, smallest)


def hold_product(call: Call, product: Product) -> Examined:
    """Tries cheap stand-ins first: norms for the magnitudes, and for a half type, whose products
    are exact in float32, a product in float32. They can only pass a result, never fail it."""
    left, right = product.left, product.right
    bare = product.of(left, right, np.float32 if call.in_half else np.float64)
    if product.norms and product.alpha == 1:
        examined = _screened(call, product, bare, product.norms())
        if examined and examined.smallest_error < (_GOAL_IN_HALF if call.in_half else _GOAL):
            return examined
    single = np.float64 if call.narrowest == torch.float64 else np.float32
    magnitude = product.of(np.abs(left), np.abs(right), single)
    magnitude = magnitude if product.alpha >= 0 else -magnitude
    if examined := _screened(call, product, bare, [magnitude]):
        return examined
    return _hold_carefully(
        call, product, product.of(left, right) if call.in_half else bare, magnitude
    )


def _hold_carefully(call: Call, product: Product, bare: Any, magnitude: Any) -> Examined:
    actual, left, right = stored(product.result), product.left, product.right
    if bare.shape != actual.shape:
        return judge(actual, bare)
    value, bound = _bound(call, product, bare, product.bias, magnitude)
    magnitude = magnitude if product.bias is None else magnitude + np.abs(product.bias)
    bound = forgiving(numbers(actual), value, bound + _underflow(call, product))
    if product.roundings:
        bound = np.where(magnitude > torch.finfo(call.narrowest).max, np.inf, bound)
    # Infinite operands give what they give, but a partial sum that overflows gives anything.
    bound = np.where(np.isfinite(value), bound, forgiving(numbers(actual), value, 0.0))
    if product.padded and not (np.isfinite(left).all() and np.isfinite(right).all()):
        bound = np.where(np.isfinite(value) & np.isfinite(numbers(actual)), bound, np.inf)
    if judge(actual, value, bound).finding and call.narrowest != torch.float64:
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
    worst = np.flatnonzero(excess > 0.5)
    worst = worst[np.argpartition(-excess[worst], min(_SAMPLED, len(worst)) - 1)[:_SAMPLED]]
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


_NARROWINGS: dict[str, Callable[[Any], Any]] = {
    "bfloat16": lambda x: rounded(x, torch.bfloat16),
    "float16 or TF32": lambda x: _cut(x, 11, nearest=True),
    "float16": lambda x: rounded(x, torch.float16),
    "TF32": lambda x: _cut(x, 11, nearest=False),
}


def _hypotheses(product: Product, bare: Any) -> Iterator[causes.Hypothesis]:
    left, right = product.left, product.right
    bias = 0.0 if product.bias is None else product.bias
    if product.bias is not None:
        yield "bias-dropped", "does not add the bias", bare
    if product.result.element_size() < 4:
        return
    for name, narrow in _NARROWINGS.items():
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

    def multiply(a: Any, b: Any) -> Any:
        both = values(as_tensor(a, result) @ as_tensor(b, result)) if result.is_cuda else a @ b
        return both.reshape(result.shape)

    def terms(index: tuple[int, ...]) -> Any:
        batch, row, column = np.unravel_index(
            np.ravel_multi_index(index, result.shape) if index else 0, shape
        )
        return left[batch, row].astype(np.float64) * right[batch, :, column]

    def norms() -> list[Any]:
        rows = np.sqrt(np.einsum("bik,bik->bi", left, left))[:, :, None]
        columns = np.sqrt(np.einsum("bkj,bkj->bj", right, right))[:, None]
        return [each if result.dim() == 3 else each[0] for each in (rows, columns)]

    def attempt(alpha: float, beta: float) -> Examined:
        count = left.shape[2]
        # With a beta of 0 the addend is not read, so it may hold NaN.
        bias = beta * values(added[0]).astype(np.float64) if added and beta else None
        loss = 2.1 * operand_loss(call, "matmul")
        product = Product(result, multiply, left, right, count, terms, bias, alpha, loss=loss)
        product.norms = norms if result.dim() > 1 else None
        product.roundings = _half_roundings(call, count)
        product.rounds_apart = call.name == "addmv"
        return hold_product(call, product)

    factors = (float(call.get("alpha", 1)), float(call.get("beta", 1)))
    narrow = tuple(float(rounded(each, call.narrowest)) for each in factors)
    return any_of(attempt(*each) for each in dict.fromkeys([factors, narrow]))


def _grouped_product(call: Call) -> Examined | None:
    parts = []
    for left, right, result in grouped.products(call.arguments, call.result):
        part = before(torch.ops.aten.mm.default, (left, right), {})
        part.results = [result]
        parts.append(_matrix_product(part))
    return all_of(filter(None, parts))


ORACLES: dict[str, Oracle] = dict.fromkeys(
    "mm bmm mv dot vdot addmm baddbmm addbmm addmv addr".split(), _matrix_product
) | {"_grouped_mm": _grouped_product}
