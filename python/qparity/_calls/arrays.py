"""The judge's arithmetic. It meets infinities and NaN, and so expects to run within `quietly()`."""

from __future__ import annotations

from typing import Any

import numpy as np

from qparity import _native
from qparity._arrays import FLOAT32_EPSILON, Array

# Larger numbers stand for infinity in masks, and say nothing of a tensor's size.
HUGE = 1e30
LOWEST_HALF = -65504.0
# BERT's is -10000.
_HIGHEST_MASK = -9000
_SAMPLE = 1 << 15


def quietly() -> np.errstate:
    return np.errstate(all="ignore")


def is_dense(row: Any) -> bool:
    return isinstance(row, np.ndarray)


def is_float(array: Array) -> bool:
    return array.dtype.kind in "fc"


def widened(row: Any) -> Any:
    """One that is wide already is not copied."""
    if not is_dense(row) or not is_float(row):
        return row
    return row.astype(np.complex128 if row.dtype.kind == "c" else np.float64, copy=False)


def _parts(array: Array) -> Array:
    return np.stack((array.real, array.imag), -1) if array.dtype.kind == "c" else array


def plain(array: Array) -> Array:
    """As the dumps take it: contiguous, and with a complex number as its two parts."""
    return np.asarray(_parts(array), order="C")


def numbers(array: Array) -> Array:
    """In float64, with a complex number as its two parts."""
    return np.asarray(_parts(array), np.float64)


def magnitudes(array: Array) -> Array:
    """Of those numbers, in a new array."""
    return np.asarray(np.abs(_parts(array), dtype=np.float64))


def zeros_like(array: Array) -> Array:
    """One for each of those numbers."""
    return np.zeros_like(_parts(array), np.float64)


def fits(theirs: tuple[int, ...], own: tuple[int, ...], transposed: bool) -> bool:
    """Axes of length 1 are a matter of taste."""
    if transposed and len(theirs) == 2:
        theirs = theirs[::-1]
    return [n for n in theirs if n != 1] == [n for n in own if n != 1]


def fitted(theirs: Array, own: Array, transposed: bool) -> Array:
    """One side's tensor in the other's shape, which it fits."""
    return (theirs.T if transposed and theirs.ndim == 2 else theirs).reshape(own.shape)


def may_hold_masks(array: Array) -> bool:
    return bool(array.dtype.kind == "f" and array.size and array.min() <= LOWEST_HALF)


def is_mask(array: Array) -> Any:
    """Which elements stand for minus infinity."""
    return ((array <= -HUGE) | (array == LOWEST_HALF)) & np.isfinite(array)


def repeats_elements(array: Array) -> bool:
    return any(step == 0 and n > 1 for n, step in zip(array.shape, array.strides, strict=True))


def same_bits(a: Array, b: Array) -> bool:
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    if a.size <= 4096:
        # For small arrays, a copy costs less than NumPy's comparison.
        return bool(a.tobytes() == b.tobytes())
    a, b = _parts(a), _parts(b)
    return bool(np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}")))


def _extremes(array: Array) -> tuple[float, float]:
    return float(array.min()), float(array.max())


def _unmasked(array: Array) -> Any:
    """The elements that are no mask such as -1e9, far below all the others. None for all."""
    if not array.size or not (low := float(array.min())) < _HIGHEST_MASK:
        return None
    kept = array > _HIGHEST_MASK
    return kept if kept.any() and 64 * max(map(abs, _extremes(array[kept]))) < -low else None


def largest(array: Array) -> float:
    """The largest magnitude, but for what stands for infinity."""
    if not (array := _parts(array)).size:
        return 0.0
    low, high = _extremes(array)
    if low < _HIGHEST_MASK and (kept := _unmasked(array)) is not None:
        return largest(array[kept])
    if (top := max(-low, high)) < HUGE:
        return top
    sizes = np.abs(array)
    return float(np.max(sizes, where=sizes < HUGE, initial=0))


def _finite(sizes: Array) -> Array:
    """With 0 for what is not. None of them is negative."""
    return sizes if np.isfinite(sizes.max(initial=0)) else np.where(np.isfinite(sizes), sizes, 0)


def size_of(array: Array, least: float = 0.0) -> Any:
    """What its rounding errors are relative to: its largest magnitude, and at a mask that mask."""
    size = max(largest(array), least)
    if _unmasked(_parts(array)) is None:
        return size
    return np.maximum(_finite(magnitudes(array)), size)


def last_digits(epsilon: float) -> float:
    """The relative error of a few roundings."""
    return 2 * epsilon if epsilon > FLOAT32_EPSILON else 16 * epsilon


def upper_quartile(sizes: Array, of: Array) -> float:
    """Among the elements at which the tensor `of` holds no mask."""
    if (kept := _unmasked(_parts(of))) is not None:
        sizes = sizes[kept]
    # An odd stride, which fits no usual axis.
    sample = sizes.flat[:: (sizes.size // _SAMPLE) | 1]
    return float(np.quantile(_finite(sample), 0.75)) if sample.size else 0.0


def gap(a: Array, b: Array) -> Array:
    """|a - b|, and 0 where that is not finite."""
    apart = np.asarray(np.subtract(_parts(a), _parts(b), dtype=np.float64))
    return _finite(np.abs(apart, out=apart))


def is_nearer(a: Array, b: Array, share: float) -> bool:
    """A quick screen: whether no gap exceeds that share of a's largest element. Arrays that are
    not finite fail it, and so do those of two types."""
    if a.dtype != b.dtype or a.dtype.kind != "f" or not a.size:
        return False
    low, high = _extremes(a - b)
    return max(-low, high) <= share * largest(a)


def shows_a_percent(array: Array, bound: Any) -> bool:
    """Whether an error of 1% in every element would exceed the bound, if there is any to make."""
    sizes = magnitudes(array)
    return not sizes.any() or bool((sizes / 100 > bound).any())


def mismatch(a: Array, b: Array, bound: Any) -> _native.Finding | None:
    """The judge's word on two tensors of one shape. `bound` is a number or an array."""
    dtype = np.float64 if is_float(a) or is_float(b) else np.int64
    a, b = (np.asarray(_parts(each), dtype, order="C") for each in (a, b))
    bound = plain(_finite(np.asarray(bound, np.float64)))
    return _native.judge_call(a, b, bound, _native.FloatType())[0]
