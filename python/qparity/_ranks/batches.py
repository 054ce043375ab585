"""Makes the reference's batch of those of all the ranks."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
import torch

from qparity._aten import tensors
from qparity._aten.batches import mapped


class Unjoinable(Exception):
    """Its message says why, and what to do."""


def _counts(leaf: Any) -> bool:
    return isinstance(leaf, (torch.Tensor, np.ndarray, numbers.Number))


def leaves_of(batch: Any) -> list[Any]:
    """Its tensors, arrays and numbers, to be sent to the other ranks."""
    found: list[Any] = []
    mapped(lambda each: found.append(each) if _counts(each) else None, batch)
    for at, each in enumerate(found):
        if isinstance(each, np.ndarray):
            found[at] = torch.from_numpy(np.array(each))
        elif torch.is_tensor(each):
            if tensors.is_wrapper(type(each)):
                raise TypeError(f"a batch holds a {type(each).__name__}; pass plain tensors")
            # A view would take its whole data set along.
            found[at] = each.detach().to("cpu", copy=True)
    return found


def _same(a: Any, b: Any) -> bool:
    if not (torch.is_tensor(a) and torch.is_tensor(b)):
        return type(a) is type(b) and bool(a == b)
    return bool(a.shape == b.shape and tensors.same_bits(a, b))


def are_equal(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(_same, a, b))


def examples_in(leaves: list[Any]) -> int:
    return next((len(each) for each in leaves if torch.is_tensor(each) and each.ndim), 1)


def joined(batch: Any, parts: list[list[Any]], pieces: list[list[int]]) -> Any:
    """Tensors are joined along their first axis, and must be alike in the others. One that is the
    same on all ranks, and has no row for each example, is kept once.

    `batch` is this rank's, and gives the form. `pieces` has, for each part, the number of
    examples in each of its forward passes."""
    if len(parts) == 1:
        return batch
    if len({*map(len, parts)}) > 1:
        raise Unjoinable("the ranks' batches hold different numbers of tensors; give them one form")
    if not any(torch.is_tensor(each) and each.ndim for each in parts[0]):
        raise Unjoinable("the batches hold no tensor to join; pass the examples themselves")
    distinct = not all(are_equal(parts[0], each) for each in parts[1:])
    sizes = {examples_in(parts[0]), *pieces[0]}
    columns = enumerate(zip(*parts, strict=True))

    def join(own: Any) -> Any:
        if not _counts(own):
            return own
        at, column = next(columns)
        first, equal = column[0], all(_same(column[0], each) for each in column[1:])
        has_rows = all(torch.is_tensor(each) and each.ndim for each in column)
        # What the ranks agree on may serve all examples, as positions or a mask do.
        square = has_rows and first.shape == (len(first),) * 2
        if equal and (not (has_rows and len(first) in sizes) or (square and distinct)):
            return own
        if not has_rows:
            raise Unjoinable(
                f"value {at} of the batch is a single number that differs between the ranks; give "
                "it a first axis with a row for each example, or work it out in the step"
            )
        if len({(each.shape[1:], each.dtype) for each in column}) > 1:
            shapes = " and ".join(dict.fromkeys(str(list(each.shape)) for each in column))
            raise Unjoinable(
                f"tensor {at} of the batch is {shapes} on the ranks; pad it to one shape and type, "
                "with the examples on the first axis"
            )
        whole = _in_turns(column, pieces)
        if isinstance(own, np.ndarray):
            return whole.numpy()
        return whole.to(own.device).requires_grad_(own.requires_grad)

    return mapped(join, batch)


def _in_turns(column: tuple[Any, ...], pieces: list[list[int]]) -> Any:
    """A step that cuts its batch into micro-batches then finds all ranks' first ones together."""
    cut = all(sum(sizes) == len(each) for each, sizes in zip(column, pieces, strict=True))
    if not cut or len({*map(len, pieces)}) > 1:
        return torch.cat(column)
    splits = [each.split(sizes) for each, sizes in zip(column, pieces, strict=True)]
    return torch.cat([each for turn in zip(*splits, strict=True) for each in turn])
