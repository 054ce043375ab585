"""The spans of a call's results, from those of its operands."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from qparity._aten import evaluate, tensors
from qparity._aten.ops import facts_of, results_in
from qparity._aten.oracles import summation
from qparity._aten.oracles.precision import declared_loss
from qparity._aten.tensors import torch_type
from qparity._aten.widen import wide_type
from qparity._compiled import pointwise
from qparity._compiled.spans import HALVES, Operation, Span, epsilon_in, hull, parts
from qparity._trace import Call, Ref, Version
from qparity._types import Device, DType, epsilon_of

_MOVES = {"cat", "stack", "constant_pad_nd", "flip", "roll", "repeat", "tril", "triu", "any", "all"}
_MOVES |= {f"{each}_scatter" for each in ("slice", "select", "as_strided", "diagonal")}
_MOVES |= {"amax", "amin", "max", "min", "scatter", "index_put", "_unsafe_index_put", "zero"}
_MOVES |= {f"{kind}_pad{axes}d" for kind in ("reflection", "replication") for axes in (1, 2, 3)}
_GATHERS = {"index", "_unsafe_index", "_unsafe_masked_index", "gather", "index_select", "embedding"}
_MOVES |= _GATHERS | {f"upsample_nearest{axes}d" for axes in (1, 2, 3)}
_SCATTERED = {"index_put", "_unsafe_index_put", "_unsafe_masked_index_put_accumulate", "index_add"}
_SCATTERED |= {"scatter_add", "embedding_dense_backward", "max_pool2d_with_indices_backward"}
_SUMS = {"sum", "mean", "cumsum", "upsample_nearest2d_backward"}
_SUMS |= {
    f"{kind}avg_pool{axes}d{direction}"
    for kind in ("", "_adaptive_")
    for axes in (2, 3)
    for direction in ("", "_backward")
}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "dot", "convolution", "convolution_backward"}
_INDICES = ("index", "indices", "mask")
_SAMPLES = 4


def is_known(call: Call) -> bool:
    """Whether a formula gives its spans, and not the op's response to a few changes."""
    name = facts_of(call.op).short.removesuffix("_")
    tables = _MOVES, _SCATTERED, _SUMS, _PRODUCTS, ("var_mean", "var", "argmax", "argmin")
    known = any(name in each for each in tables) or name.startswith("max_pool")
    return known or not call.reads or pointwise.knows(call.op, name)


def spans_of(call: Call, rows: Mapping[Version, Span], careful: bool) -> list[Span]:
    """A row for each of the call's outputs."""
    operation = _operation(call, rows, careful)
    if facts_of(call.op).is_empty:
        return [Span.of(_blank(version)) for version in call.outputs]
    results = _results(operation)
    outputs: dict[Version, Span] = {}
    for index, ref in call.made:
        span = results[index]
        if call.quantizes:
            span = span.rounded(torch_type(ref.dtype))
        outputs[ref.version] = written(outputs.get(ref.version), ref, span)
    for (before, after), span in zip(call.written, results[-len(call.written) :], strict=False):
        start = outputs.get(after.version) or rows.get(before.version)
        outputs[after.version] = written(start, after, span)
    return [outputs[version] for version in call.outputs]


def of_complex_numbers(call: Call, rows: Mapping[Version, Span]) -> list[Span]:
    """How far the call's results move for operands at some corners of their spans."""
    generator = torch.Generator().manual_seed(0)

    def corner(span: Span) -> Any:
        low, high = parts(span.low), parts(span.high)
        upper = torch.rand(low.shape, generator=generator).to(low.device) < 0.5
        return torch.where(upper, high, low).view(-1).view(span.low.dtype)

    samples = [
        evaluate.in_float64(call, {version: corner(span) for version, span in rows.items()})
        for _ in range(2 * _SAMPLES)
    ]
    found = []
    for version, *values in zip(call.outputs, *samples, strict=True):
        span = hull(list(map(parts, values)))
        if version.dtype.is_float:
            floor = 32 * epsilon_of(version.dtype) * tensors.largest(span.high)
            span = span.plus_or_minus(4 * (span.radius() + span.radius().nanmean()) + floor)
        found.append(span.mapped(torch.view_as_complex) if version.dtype.is_complex else span)
    return found


def _blank(version: Version) -> Any:
    dtype = wide_type(torch_type(version.dtype))
    return torch.zeros(version.size, dtype=dtype, device=version.device)


def seen_as(row: Span, ref: Ref) -> Span:
    """The span of the tensor that `ref` makes of a version's."""
    span = row.mapped(lambda each: tensors.view(each, ref))
    own, seen = ref.version.dtype, ref.dtype
    if own == seen or own.is_complex or seen.is_complex or row.exact:
        return span
    if own.itemsize != seen.itemsize:
        return span.unknown_at(span.low != span.high)
    # Bit patterns are in the order of their floats, or in the opposite one, within a sign.
    loose = (row.low.signbit() != row.high.signbit()) | row.low.isnan()
    if (unknown := row.unknown()) is not None:
        loose |= unknown
    return hull([span.low, span.high]).unknown_at(loose.as_strided(*ref.geometry[:3]))  # type: ignore[index]


def written(row: Span | None, ref: Ref, span: Span) -> Span:
    """The row, with `span` in the place of `ref`."""

    def write(old: Any, value: Any) -> Any:
        if ref.covers():
            if tensors.geometry_of(value) == ref.geometry and value.dtype == dtype:
                return value.as_strided((ref.version.size,), (1,))
            old = None
        new = _blank(ref.version) if old is None else old.clone()
        target = tensors.view(new, ref)
        first = tuple(slice(None) if step else slice(1) for step in target.stride())
        target[first] = value.expand(target.shape)[first]
        return new

    dtype = wide_type(torch_type(ref.dtype))
    low = write(row and row.low, span.low)
    if span.exact and (row is None or row.exact or ref.covers()):
        return Span(low, low)
    return Span(low, write(row and row.high, span.high), span.tied)


def _operation(call: Call, rows: Mapping[Version, Span], careful: bool) -> Operation:
    def operand(value: Any) -> Any:
        if isinstance(value, tuple):
            return list(map(operand, value))
        if isinstance(value, Ref):
            row = rows[value.version] if value.version in call.reads else None
            return seen_as(row or Span.of(_blank(value.version)), value)
        if isinstance(value, DType):
            return wide_type(torch_type(value))
        return torch.device(value) if isinstance(value, Device) else value

    op, facts = call.op, facts_of(call.op)
    name, named = facts.short.removesuffix("_"), facts.named(call.args, call.kwargs)
    results = call.results()
    if call.written and is_known(call):
        op = getattr(getattr(torch.ops.aten, name), op._overloadname)
    types = {key: torch_type(each.dtype) for key, each in named.items() if isinstance(each, Ref)}
    arguments = {key: operand(each) for key, each in named.items()}
    return Operation(op, name, arguments, types, [torch_type(r.dtype) for r in results], careful)


def _results(operation: Operation) -> list[Span]:
    name, arguments = operation.name, operation.arguments
    if pointwise.knows(operation.op, name):
        return [pointwise.span_of(operation)]
    selects = name in ("max", "min") and "dim" in arguments
    if selects or name in ("argmax", "argmin") or name.endswith("_with_indices"):
        return _choice(operation)
    if name in _PRODUCTS:
        found = _products(operation)
    elif name in ("var_mean", "var"):
        found = _variance(operation)
    elif name in _MOVES | _SUMS | _SCATTERED or not operation.spans():
        found = [_by_indices(operation)]
    else:
        found = _sampled(operation)
    dtype = operation.results[0]
    if dtype in HALVES and (name not in _MOVES or arguments.get("accumulate")):
        return [each and each.maybe_rounded(dtype) for each in found]
    return found


def _by_indices(operation: Operation) -> Span:
    """An index may be either of two neighbours, as at the edge of a bin."""
    named = {key: each for key, each in operation.arguments.items() if key in _INDICES}
    indices = dataclasses.replace(operation, arguments=named).spans()
    loose = [each for each in indices if not each.exact and not each.low.equal(each.high)]

    def with_indices(pick: Any, others: dict[str, Span] | None = None) -> Span:
        def one(each: Any) -> Any:
            if isinstance(each, list):
                return list(map(one, each))
            return pick(each) if isinstance(each, Span) else each

        picked = operation.arguments | {key: one(each) for key, each in named.items()}
        picked |= others or {}
        return _rising(dataclasses.replace(operation, arguments=picked))

    if not loose:
        return with_indices(lambda span: span.low)
    first = loose[0]
    if operation.name in _GATHERS and len(loose) == 1 and first.unknown() is None:
        if (first.high.long() - first.low.long()).max() == 1:
            a, b = with_indices(lambda span: span.low), with_indices(lambda span: span.high)
            found = hull([a.low, a.high, b.low, b.high])
            return dataclasses.replace(found, tied=first.tied)
    found = with_indices(_sure_or(0))
    if operation.name in _GATHERS and all(each.low.dtype != torch.bool for each in indices):
        found.tied = any(each.tied for each in loose)
        return found.unknown_at(_read_loosely(operation, with_indices))
    return found.unknown_at(torch.ones((), dtype=torch.bool, device=found.low.device))


def _sure_or(index: int) -> Callable[[Span], Any]:
    return lambda span: span.low.masked_fill(span.low != span.high, index)


def _read_loosely(operation: Operation, with_indices: Callable[..., Span]) -> Any:
    """Which elements of a gather's result have an index that is not known."""
    key = "weight" if operation.name == "embedding" else "self"
    source = operation.arguments[key].low
    places = {key: Span.of(torch.arange(source.numel(), device=source.device).view(source.shape))}
    first = with_indices(_sure_or(0), places).low
    try:
        return first != with_indices(_sure_or(1), places).low
    except (IndexError, RuntimeError):
        # An axis has one element.
        return torch.ones_like(first, dtype=torch.bool)


def _rising(operation: Operation) -> Span:
    name, dtype, span = operation.name, operation.results[0], operation.rising()
    adds = name in _SCATTERED and operation.arguments.get("accumulate", "index_put" not in name)
    adds = adds or name.endswith("accumulate")
    if not dtype.is_floating_point:
        return span
    if not operation.spans():
        if name.endswith(("_window", "space")):
            return span.plus_or_minus(16 * epsilon_in(dtype) * tensors.largest(span.low))
        return span.off_by(2.0**-22) if name == "arange" else span.maybe_rounded(dtype)
    if not adds and name not in _SUMS:
        span.tied = name not in ("amax", "amin") and any(x.tied for x in operation.spans())
        return span
    epsilon = epsilon_in(dtype)
    magnitude = operation.at(lambda each: each.magnitude().double())
    if adds:
        count = operation.at(lambda each: torch.ones_like(each.low))
        unit = torch.finfo(dtype).eps / 2 if dtype in HALVES else epsilon
        return span.plus_or_minus(magnitude * count * unit)
    terms = operation.spans()[0]
    count = terms.low.numel() // max(span.low.numel(), 1)
    if name == "cumsum":
        count = terms.low.shape[operation.arguments["dim"]] if terms.low.ndim else 1
    error = _of_a_sum(span.magnitude(), magnitude, count, epsilon)
    if operation.careful and name in ("sum", "mean") and terms.low.ndim:
        axes = operation.arguments.get("dim") or range(terms.low.ndim)
        axes = tuple(each % terms.low.ndim for each in axes)
        drift = summation.drift_along(terms.middle().double().cpu().numpy(), axes, dtype)
        drift = torch.as_tensor(np.broadcast_to(drift, np.shape(drift) or error.shape).copy())
        error += drift.to(error).reshape(error.shape) / (count if name == "mean" else 1)
    elif operation.careful:
        error += magnitude * (min(count, 4096) * epsilon / 4)
    return span.plus_or_minus(error)


def _of_a_sum(size: Any, magnitude: Any, count: int, epsilon: float) -> Any:
    return (size * min(math.sqrt(count), 32) + 4 * magnitude) * epsilon


def _products(operation: Operation) -> list[Span]:
    factors = {k: abs(v) for k, v in operation.arguments.items() if k in ("alpha", "beta")}
    dtype = operation.results[0]
    middles = results_in(operation.at(Span.middle))
    if not dtype.is_floating_point:
        return [Span(middles[0], middles[0])]
    inner = results_in(operation.at(lambda each: each.middle().abs(), **factors))
    outer = results_in(operation.at(Span.magnitude, **factors))
    device = operation.spans()[0].low.device
    share = 16 * epsilon_in(dtype) + 2.1 * declared_loss(operation.name, dtype, device)
    return [
        None if middle is None else Span(middle, middle).plus_or_minus(b - a + share * b)  # type: ignore[misc]
        for middle, a, b in zip(middles, inner, outer, strict=True)
    ]


def _variance(operation: Operation) -> list[Span]:
    arguments, x = operation.arguments, operation.arguments["self"]
    named = {"self": x, "dim": arguments.get("dim"), "keepdim": arguments["keepdim"], "dtype": None}
    average = dataclasses.replace(
        operation, op=torch.ops.aten.mean.dim, name="mean", arguments=named
    )
    mean, variance = _rising(average), results_in(operation.at(Span.middle))[0]
    count = x.low.numel() // max(variance.numel(), 1)
    correction = arguments.get("correction")
    epsilon = epsilon_in(operation.results[0])
    factor = count / max(count - (1 if correction is None else correction), 1)
    # Each deviation has the error of its element, and a few roundings of the running mean.
    moved = average.at(lambda each: each.radius().square_()).mul_(factor).sqrt_()
    moved += mean.magnitude() * (8 * epsilon)
    share = (min(count, 4096) / 4 if operation.careful else 0) + 8 + min(math.sqrt(count), 32)
    span = Span(
        (variance.sqrt() - moved).clamp_(min=0).square_(), (variance.sqrt() + moved).square_()
    )
    return [span.off_by(share * epsilon), mean]


def _choice(operation: Operation) -> list[Span]:
    """An index is unknown where another element may have won."""
    name, arguments, x = operation.name, operation.arguments, operation.arguments["self"]
    lows = results_in(operation.at(lambda span: span.low))
    if x.exact or not x.low.ndim:
        return [Span(each, each) for each in lows]
    highs = results_in(operation.at(lambda span: span.high))
    if name.endswith("_with_indices"):
        axes = int(name.removeprefix("max_pool")[0])
        sizes, steps = (list(arguments[key]) * axes for key in ("kernel_size", "dilation"))
        unknown = torch.zeros_like(lows[-1], dtype=torch.bool)
        # No two elements of a window are of one class.
        for kind in itertools.product(*map(range, sizes[:axes])):
            raised = torch.ones(x.low.shape[-axes:], dtype=torch.bool, device=x.low.device)
            for axis, rest in enumerate(kind):
                places = torch.arange(raised.shape[axis], device=raised.device) // steps[axis]
                raised &= (places % sizes[axis] == rest).view(-1, *[1] * (axes - axis - 1))
            rival = operation.at(Span.middle, self=torch.where(raised, x.high, x.low))
            unknown |= rival[1] != lows[1]
    else:
        low, high = (-x.high, -x.low) if "min" in name else (x.low, x.high)
        along = () if arguments["dim"] is None else arguments["dim"]
        rivals = high >= low.amax(along, keepdim=True)
        loose = (rivals & (low != high)).sum(along) > 0
        unknown = ((rivals.sum(along) > 1) & loose).view(lows[-1].shape)
    index = Span(lows[-1], lows[-1]).unknown_at(unknown)
    index.tied = int(unknown.sum()) > pointwise.MANY_TIES * unknown.numel()
    return [Span(lows[0], highs[0]), index] if len(lows) == 2 else [index]


def _sampled(operation: Operation) -> list[Span]:
    """For an op without a formula: how far it moves for operands anywhere in their spans."""
    writes = facts_of(operation.op).writes

    def results(pick: Any) -> list[Any]:
        targets = {key: pick(operation.arguments[key]).clone() for key in writes}
        return [*results_in(operation.at(pick, **targets)), *targets.values()]

    generator = torch.Generator().manual_seed(0)
    coarsest = max(
        (torch.finfo(each).eps for each in operation.results if each.is_floating_point), default=0
    )

    def corner(span: Span) -> Any:
        upper = torch.rand(span.low.shape, generator=generator).to(span.low.device) < 0.5
        return torch.where(upper, span.high, span.low)

    middles = results(Span.middle)
    picks = [lambda span: span.low, lambda span: span.high] + [corner] * _SAMPLES
    samples = [results(each) for each in picks if not all(x.exact for x in operation.spans())]
    found: list[Any] = []
    for middle, *others in zip(middles, *samples, strict=True):
        if not torch.is_tensor(middle) or not middle.numel():
            found.append(Span(middle, middle) if torch.is_tensor(middle) else None)
        elif middle.is_floating_point():
            spread = hull([middle.double(), *others]).radius()
            # It may round to a half type inside, as attention does.
            floor = (2 * coarsest if coarsest > 2.0**-20 else 32 * coarsest) * tensors.largest(
                middle
            )
            found.append(Span.of(middle).plus_or_minus(4 * (spread + spread.nanmean()) + floor))
        else:
            moved = hull([middle, *others])
            found.append(Span(middle, middle).unknown_at(moved.low != moved.high))
    return found
