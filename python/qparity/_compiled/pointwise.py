"""The spans of elementwise ops."""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import Any

import torch

from qparity._compiled.spans import HALVES, Operation, Span, epsilon_in, hull

_aten = torch.ops.aten
_UNTAGGED = {"_to_copy", "copy", "floor_divide", "masked_fill", "where", "fill"}
_UNTAGGED |= {"native_dropout_backward"}
_ROUNDINGS = {"round", "floor", "ceil", "trunc"}
_LIMITS = {"maximum", "minimum", "clamp", "clamp_min", "clamp_max", "relu"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_RISING = _ROUNDINGS | _LIMITS | {"_to_copy", "copy", "clone", "add", "sign", "fill"}
_RISING |= {"exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "tanh", "sigmoid", "erf"}
_EXACT = _ROUNDINGS | _LIMITS | {"_to_copy", "copy", "clone", "fill", "where", "masked_fill"}
_EXACT |= {"neg", "abs", "sign", "sgn", "copysign"}
# Every kernel gives the same bits for these.
ALWAYS_ALIKE = _EXACT | {"add", "sub", "amax", "amin"}
# In epsilons of the result.
_RELATIVE = {"div": 2, "reciprocal": 2, "sqrt": 2, "rsqrt": 4, "pow": 16, "sigmoid": 8}
_RELATIVE |= dict.fromkeys(("exp", "exp2", "log", "log2", "log10", "sin", "cos", "tan"), 4)
_RELATIVE |= {"native_dropout_backward": 4}
# Vector code computes these from 1, as exp(x) - 1.
FROM_ONE = {"expm1", "log1p", "erf", "erfc", "tanh"}
_MASKINGS = {"bitwise_and", "__and_"}
_SHIFTS = {"bitwise_right_shift", "bitwise_left_shift", "__rshift_", "__lshift_"}
# They jump, and so say nothing between two operands.
_JUMPING = ("remainder", "fmod", "frac", "bitwise_", "__", "nextafter")
# A kernel that has this share of near-ties is held to eager's own choices too.
MANY_TIES = 1 / 64


def knows(op: Any, name: str) -> bool:
    return (torch.Tag.pointwise in op.tags and len(op._schema.returns) == 1) or name in _UNTAGGED


def span_of(operation: Operation) -> Span:
    name, dtype = operation.name, operation.results[0]
    if name == "floor_divide" or operation.arguments.get("rounding_mode"):
        if dtype.is_floating_point:
            return _rounded_quotient(operation)
    operation = _as_computed(operation)
    span = _ends(operation)
    spans = operation.spans()
    if name not in ("where", "masked_fill"):
        floats = span.low.is_floating_point()
        for each in spans:
            if not (floats and each.low.is_floating_point()) or name in ("sign", "sgn"):
                span = span.unknown_at(each.unknown())
    if dtype.is_floating_point:
        span = _with_rounding(operation, span)
    span.tied = any(each.tied for each in spans)
    to_whole = name == "_to_copy" and spans[0].low.is_floating_point() > dtype.is_floating_point
    if (name in _ROUNDINGS | _COMPARISONS or to_whole) and not span.exact:
        least = 0 if name in _COMPARISONS else MANY_TIES * span.low.numel()
        span.tied |= int((span.low != span.high).sum()) > least
    return span


def _rounded_quotient(operation: Operation) -> Span:
    arguments = dict(operation.arguments)
    mode = arguments.pop("rounding_mode", None) or "floor"
    divide = dataclasses.replace(operation, op=_aten.div.Tensor, name="div", arguments=arguments)
    op, dtype = getattr(_aten, mode).default, operation.results[0]
    # Eager's kernel goes by the true quotient, and not by the rounded one.
    quotient = span_of(divide).off_by(epsilon_in(dtype))
    return span_of(Operation(op, mode, {"self": quotient}, {"self": dtype}, [dtype]))


def _as_computed(operation: Operation) -> Operation:
    """Each operand and number may first be rounded to the type that the op works in."""
    types = [each for each in operation.types.values() if each.is_floating_point]
    dtype = operation.results[0]
    if operation.name in _COMPARISONS and types:
        dtype = min(types, key=lambda each: each.itemsize)
    if not dtype.is_floating_point or dtype.itemsize not in (2, 4):
        return operation
    arguments = dict(operation.arguments)
    if operation.name in ("add", "sub") and arguments.get("alpha", 1) != 1:
        factors = {"self": arguments["other"], "other": arguments["alpha"]}
        if isinstance(factors["self"], Span):
            types_of = {"self": operation.types["other"]}
            arguments["other"] = span_of(
                Operation(_aten.mul.Tensor, "mul", factors, types_of, [dtype])
            )
        else:
            arguments["other"] = math.prod(factors.values())
        arguments["alpha"] = 1
    for key, value in arguments.items():
        if isinstance(value, Span):
            own = operation.types.get(key, dtype)
            if own != torch.bool and (own.itemsize > dtype.itemsize or not own.is_floating_point):
                arguments[key] = value.maybe_rounded(dtype)
        elif type(value) in (int, float) and key not in ("decimals", "exponent", "alpha"):
            rounded = (
                torch.tensor(value, dtype=torch.float64).to(each) for each in (torch.float32, dtype)
            )
            options = [value, *filter(math.isfinite, map(float, rounded))]
            if min(options) < max(options):
                arguments[key] = Span(min(options), max(options))
    return dataclasses.replace(operation, arguments=arguments)


def _ends(operation: Operation) -> Span:
    """Of the op's true result."""
    name, arguments = operation.name, operation.arguments
    loose = {k: v for k, v in arguments.items() if isinstance(v, Span) and not v.exact}
    to_flags = name == "_to_copy" and operation.results[0] == torch.bool
    if not loose or (name in _RISING and not to_flags):
        return operation.rising()
    if name == "where" and "condition" not in loose:
        return operation.rising()
    if name in ("eq", "ne") or to_flags:
        other = arguments.get("other", 0)
        a, b = arguments["self"], other if isinstance(other, Span) else Span(other, other)
        surely, maybe = (a.low == b.high) & (a.high == b.low), (a.low <= b.high) & (a.high >= b.low)
        return Span(surely, maybe) if name == "eq" else Span(~maybe, ~surely)
    corners = itertools.product(*((each.low, each.high) for each in loose.values()))
    values = [operation.at(lambda x: x.low, **dict(zip(loose, c, strict=True))) for c in corners]
    first = loose.get("self")
    if first is not None and len(operation.types) == 1 and torch.is_tensor(first.low):
        if (
            name not in ("mul", "sub", "div", "neg", *_COMPARISONS)
            and first.low.dtype != torch.bool
        ):
            # An even function turns at 0.
            turn = torch.zeros_like(first.low).clamp(first.low, first.high)
            values.append(operation.at(lambda x: x.low, self=turn))
    span = hull(values)
    if first is not None and name in ("sin", "cos"):
        return span.plus_or_minus(first.radius().square_())
    if first is not None and name == "tan":
        return span.unknown_at((values[0] > values[1]) | (first.radius() > 1))
    if (divisor := loose.get({"div": "other", "reciprocal": "self"}.get(name, ""))) is not None:
        return span.unknown_at(torch.as_tensor((divisor.low <= 0) & (divisor.high >= 0)))
    if name in _SHIFTS and list(loose) == ["self"]:
        return span
    if name in _MASKINGS and list(loose) == ["self"] and span.low.dtype != torch.bool:
        mask = (
            arguments["other"].low if isinstance(arguments["other"], Span) else arguments["other"]
        )
        kept = -(mask & -mask)
        # Up to a step of the mask's lowest bit apart, the ends are the only results.
        return span.unknown_at((first.high & kept) - (first.low & kept) > -kept)  # type: ignore[union-attr]
    if name.startswith(_JUMPING) and span.low.dtype != torch.bool:
        for each in (each for each in loose.values() if torch.is_tensor(each.low)):
            width = each.high - each.low
            jumps = span.high - span.low > 2 * width if span.low.is_floating_point() else True
            span = span.unknown_at((width != 0) & jumps)
    return span


def _is_plain_quotient(operation: Operation) -> bool:
    """A CPU's division is rounded correctly, and a GPU's is not."""
    x = operation.arguments["self"]
    single = {*operation.types.values(), *operation.results} == {torch.float32}
    return single and isinstance(x, Span) and x.exact and x.low.is_cpu


def _quotient(operation: Operation, span: Span) -> Span:
    """By division or by way of the reciprocal, and no wider: x / absmax meets its limit exactly."""
    x, y = operation.arguments["self"].low, operation.arguments["other"]
    ends = [y] if not isinstance(y, Span) else [y.low] if y.exact else [y.low, y.high]
    inverses = (torch.as_tensor(each, dtype=torch.float32).reciprocal().double() for each in ends)
    return hull([span.low, span.high, *(x * each for each in inverses)]).rounded(torch.float32)


def _with_rounding(operation: Operation, span: Span) -> Span:
    name, dtype = operation.name, operation.results[0]
    epsilon = epsilon_in(dtype)
    if dtype.itemsize == 1:
        return span.rounded(dtype)
    if name in ("add", "sub", "mul", "rsub"):
        # Levels and zero points stay exact, or every limit that they meet would be a tie.
        error = span.magnitude().mul_(epsilon)
        span = span.plus_or_minus(error.masked_fill_(span.high.float() == span.low, 0))
        span = span.maybe_overflowed()
    elif name == "div" and _is_plain_quotient(operation):
        span = _quotient(operation, span)
    elif name in _RELATIVE:
        span = span.off_by(_RELATIVE[name] * epsilon).maybe_overflowed()
        if name.startswith("exp"):
            span.low.masked_fill_(span.low < torch.finfo(torch.float32).tiny, 0)
    elif name in FROM_ONE:
        span = span.off_by(4 * epsilon).plus_or_minus(2 * epsilon)
    elif name not in _EXACT or operation.arguments.get("decimals"):
        sizes = [x.magnitude() for x in operation.spans() if x.low.is_floating_point()]
        span = span.plus_or_minus(sum(sizes, span.magnitude()) * (8 * epsilon))
        if operation.careful and {*operation.types.values()} == {torch.float32}:
            # A kernel calls ATen's own code for a special function, and so loses what that does.
            single = operation.at(
                lambda each: each.middle().float() if torch.is_tensor(each.low) else each.low
            )
            span = span.plus_or_minus(2 * (single - span.middle()).abs().nan_to_num_(0, 0))
    elif all(each == dtype or each == torch.bool for each in operation.types.values()):
        return span
    return span.maybe_rounded(dtype) if dtype in HALVES else span
