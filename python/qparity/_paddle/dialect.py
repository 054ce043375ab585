"""What the judge has to know of Paddle's ops, and how a call of one is put down."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle

from qparity import _native
from qparity._calls.arrays import same_bits
from qparity._calls.masks import Masks
from qparity._native import Phase
from qparity._paddle import evaluate, ops, oracle, tensors
from qparity._paddle.evaluate import ROUNDINGS
from qparity._paddle.ops import Op
from qparity._trace import Call, Grid, Origin, Place, Ref, Unreplayable, Version
from qparity._types import dtype_named

_CLAMPS = ("clip", "hardtanh", "minimum", "maximum")
_COMPARISONS = ("less_than", "less_equal", "greater_than", "greater_equal")
_MASK_LOGIC = ("cast", "logical_and", "logical_or", "logical_not", "bitwise_and", "bitwise_or")
_SETTINGS = ("is_test", "moving_rate", "bit_length", "round_type", "quant_axis", "use_global_stats")
_MASKING = ("where", "where_grad", "multiply", "multiply_grad")
_KEEPING = ("add", "subtract", "abs", "cast", "assign", "reshape", "where", "scale")


def _short(call: Call) -> str:
    return str(call.op.name).removesuffix("_")


def _is_range(ref: Ref) -> bool:
    """Whether it is a mask that comparisons have made."""
    call = ref.version.call
    if call is None or _short(call) not in _MASK_LOGIC:
        return call is not None and _short(call) in _COMPARISONS
    return all(map(_is_range, ops.refs_in(call)))


def _is_gradient(ref: Ref) -> bool:
    maker = ref.version.call
    return maker is not None and maker.place.phase == Phase.BACKWARD and not _is_range(ref)


class PaddleDialect:
    rounds_constants = True

    def in_float64(self, call: Call, rows: Mapping[Version, Any]) -> list[Any]:
        return evaluate.in_float64(call, rows)

    def examine(
        self, call: Call, rows: Mapping[Version, Any]
    ) -> tuple[list[Any], _native.Finding | None]:
        made = evaluate.in_own_types(call, lambda ref: ref.view(rows[ref.version]))
        actual = [each.reshape(-1) for each in made]
        return actual, oracle.examine(call, rows, actual).finding

    def in_own_types(self, call: Call, rows: Mapping[Version, Any]) -> list[Any]:
        try:
            made = evaluate.in_own_types(call, lambda ref: ref.view(rows[ref.version]))
        except evaluate.REFUSALS as error:
            raise Unreplayable(call.name) from error
        return [each.reshape(-1) for each in made]

    def is_move(self, call: Call) -> bool:
        if _short(call) == "cast" and not call.quantizes:
            return all(each.dtype.is_floating_point for each in (*call.reads, *call.outputs))
        return bool(call.op == ops.MOVE)

    def mark_quantizing_casts(self, calls: list[Call]) -> None:
        """A cast down and straight back up."""
        readers: dict[Version, list[Call]] = {}
        for call in calls:
            for version in call.reads:
                readers.setdefault(version, []).append(call)
        for call in calls:
            if _short(call) == "cast" and call.reads and call.outputs:
                (given,), (made,) = call.reads, call.outputs
                ends = [
                    each for each in readers.get(made, ()) if each.place.phase == call.place.phase
                ]
                narrower = made.dtype.eps > max(given.dtype.eps, 2.0**-23) and given.dtype.eps > 0
                call.quantizes = narrower and {*map(_short, ends)} == {"cast"}

    def short_name(self, call: Call) -> str:
        return str(call.op.name)

    def argument_name(self, call: Call, number: float) -> str:
        found = (n for n, x in ops.named(call).items() if type(x) is type(number) and x == number)
        return "" if (name := next(found, "")) in ("x", "y", "value") else name

    def named(self, call: Call) -> dict[str, Any]:
        return ops.named(call)

    def with_argument(self, call: Call, name: str, value: Any) -> Call:
        named = list((ops.named(call) | {name: value}).items())
        args = tuple(each for _, each in named[: len(call.args)])
        return dataclasses.replace(call, args=args, kwargs=dict(named[len(call.args) :]))

    def settings(self, call: Call) -> dict[str, Any]:
        return {name: each for name, each in ops.named(call).items() if name in _SETTINGS}

    def sets_levels(self, argument: str) -> bool:
        return argument == "bit_length"

    def rounds(self, call: Call) -> bool:
        return _short(call) in ROUNDINGS or "quantize" in call.op.name

    def rounding_mode(self, call: Call) -> str:
        return _short(call) if _short(call) in ROUNDINGS else ""

    def with_rounding(self, call: Call, mode: str) -> Call:
        made = [(0, ref) for _, ref in call.made]
        op = Op(mode, lambda x: getattr(x, mode)())
        return dataclasses.replace(call, op=op, args=call.args[:1], kwargs={}, made=made)

    def clamps(self, call: Call) -> bool:
        return _short(call) in _CLAMPS

    def limits(self, call: Call) -> tuple[float, float]:
        low, high = call.args[1:3] if _short(call) in ("clip", "hardtanh") else (None, None)
        return (
            low if isinstance(low, (int, float)) else -math.inf,
            high if isinstance(high, (int, float)) else math.inf,
        )

    def grid(self, call: Call) -> Grid | None:
        if "quantize_dequantize" not in call.name or _short(call).endswith("_grad"):
            return None
        named, made = ops.named(call), dict(call.made)
        # An op that works in place has its new scale where it had the old.
        scale = made.get(1) or made.get(-2) or named.get("in_scale")
        if scale is None or 0 not in made or "bit_length" not in named:
            return None
        top = 2 ** (named["bit_length"] - 1) - 1
        lowest = -top - (named.get("round_type") == 0)
        axis = named.get("quant_axis", 0)
        return Grid(call.args[0], made[0], scale, 0.0, lowest, top, axis, 1 / top)

    def arithmetic(self, call: Call) -> str:
        name = _short(call)
        if name == "multiply" or (name == "scale" and call.args[1] != 1):
            return "mul"
        if name == "divide" and call.op.variant != "__rtruediv__":
            return "div"
        return "keep" if name in _KEEPING else ""

    def has_limits(self, call: Call) -> bool:
        return _short(call).removesuffix("_grad") in _CLAMPS + _COMPARISONS

    def adds(self, call: Call) -> bool:
        return _short(call) == "add_n"

    def factor(self, call: Call) -> float | None:
        if _short(call) == "scale" and isinstance(call.args[1], (int, float)) and not call.args[2]:
            return float(call.args[1])
        return None

    def masked_gradient(self, call: Call) -> Ref | None:
        operands = ops.refs_in(call)
        masks = _short(call) in _MASKING and any(map(_is_range, operands))
        if call.place.phase != Phase.BACKWARD:
            return None
        if not masks and _short(call) not in ("clip_grad", "hardtanh_grad"):
            return None
        return next(filter(_is_gradient, operands), None)

    def passing(self, call: Call, operand: Ref) -> Call:
        op = Op("assign", lambda x: [x] * len(call.made), "passing")
        made = [(at, ref) for at, (_, ref) in enumerate(call.made)]
        return dataclasses.replace(
            call, op=op, args=(operand,), kwargs={}, made=made, quantizes=False
        )

    def idle_reads(self, call: Call) -> set[Version]:
        return set()


PADDLE = PaddleDialect()


def new_call(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], place: Place) -> Call:
    """Without its results, and without its time, which it gets once the run is complete."""
    call = Call(PADDLE, op, ops.PREFIX + op.name, args, kwargs, place, 0, [])
    call.reads = list({each.version: None for each in ops.refs_in(call)})
    for version in call.reads:
        version.touched = True
    return call


def give(call: Call, position: int, ref: Ref) -> Ref:
    """Makes a value that no call has made so far one of this call's results."""
    ref.version.call, ref.version.origin = call, None
    call.made.append((position, ref))
    call.outputs.append(ref.version)
    return ref


def move(source: Ref, target: Ref, place: Place) -> Call:
    call = new_call(ops.MOVE, (source,), {}, place)
    maker = source.version.call
    call.name = call.name if maker is None else maker.name
    give(call, 0, target)
    return call


def coming_mask(call: Call) -> Ref | None:
    """Of a dropout that is about to be run. In dygraph mode it does not give its mask."""
    known = ops.named(call) if call.op.name == "dropout" else {}
    if known.get("is_test", True):
        return None
    ones, state = np.ones(tensors.shape_of(known["x"])), paddle.get_rng_state()
    (kept, *_), _ = ops.apply(
        call, lambda r: tensors.to_tensor(ones if r is known["x"] else tensors.content(r), r.dtype)
    )
    paddle.set_rng_state(state)
    mask = np.asarray(tensors.to_array(kept) != 0, np.uint8)
    ref = tensors.leaf(mask, dtype_named("uint8"), Origin.DRAWN)
    ref.version.draw = call.name, known["p"]
    return ref


def with_their_mask(call: Call, mask: Ref, masks: Masks) -> Callable[..., Any] | None:
    """Stands in for a dropout, whose kernel cannot be handed a mask."""
    if (kept := masks.in_place_of(mask, call.place.layer)) is None:
        return None
    tensors.content(mask)[...] = kept
    known, given = ops.named(call), tensors.to_tensor(kept, mask.dtype)
    return lambda x, *_: ops.DROPOUT.function(x, given, known["p"], known["mode"])


def take_results(
    call: Call, results: list[Any], operands: list[Any], mask: Ref | None
) -> tuple[Call, list[Ref | None], dict[int, Ref]]:
    """Completes a call from what the op returned, and from its operands as it has left them. Gives
    the call to keep, a value for each result, and by position the operands that have changed."""
    if mask is not None:
        known = ops.named(call)
        call = new_call(ops.DROPOUT, (known["x"], mask, known["p"], known["mode"]), {}, call.place)
        return call, [give(call, 0, tensors.copy_of(results[0], None)), mask], {}
    changed = {}
    for at, (ref, tensor) in enumerate(zip(ops.refs_in(call), operands, strict=True)):
        if call.op.writes and tensors.has_values(tensor):
            now = tensors.copy_of(tensor, None)
            returned = any(tensor is each for each in results)
            if returned or not same_bits(tensors.content(now), tensors.content(ref)):
                changed[at] = give(call, -1 - at, now)
    values: list[Ref | None] = []
    for index, tensor in enumerate(results):
        written = next((ref for at, ref in changed.items() if operands[at] is tensor), None)
        if written is None and tensors.is_tensor(tensor) and tensors.has_values(tensor):
            values.append(give(call, index, tensors.copy_of(tensor, None)))
        else:
            values.append(written)
    if call.op.draws:
        for version in call.outputs:
            version.call, version.draw = None, (call.name, *call.numbers())
            # Numbers that are drawn around a tensor are more than noise.
            version.origin = Origin.OUTSIDE if call.reads else Origin.DRAWN
        call.made, call.outputs = [], []
    return call, values, changed


def run(call: Call) -> tuple[Call, list[Ref | None], dict[int, Ref]]:
    """Makes a new call, with Paddle's kernel and on the real values of its operands."""
    mask = coming_mask(call)
    made = ops.apply(call, lambda ref: tensors.to_tensor(tensors.content(ref), ref.dtype))
    return take_results(call, *made, mask)
