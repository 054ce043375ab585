"""What the judge has to know of ATen's ops."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch

from qparity import _native
from qparity._aten import choices, evaluate, grids, oracles, tensors, widen
from qparity._aten.ops import facts_of
from qparity._trace import Call, Grid, Ref, Version

_CLAMPS = ("aten.clamp", "aten.hardtanh", "aten.minimum", "aten.maximum")
_MASKING = ("aten.where", "aten.mul", "aten.masked_fill")
_MASK_LOGIC = ("aten.logical_", "aten.bitwise_", "aten._to_copy")
_KEEPING = {"add", "sub", "abs", "_to_copy", "clone", "copy", "where", "copysign", "neg"}


def _is_range(value: Any) -> bool:
    """Whether it is a mask that comparisons have made."""
    call = value.version.call if isinstance(value, Ref) else None
    if call is None or not call.name.startswith(_MASK_LOGIC):
        return call is not None and value.dtype.name == "bool" and choices.has_limits(call.name)
    return all(_is_range(each) for each in call.leaves() if isinstance(each, Ref))


def _tensors(rows: Mapping[Version, Any]) -> dict[Version, Any]:
    return {version: tensors.from_row(row, version.device) for version, row in rows.items()}


class Aten:
    rounds_constants = False

    def in_float64(self, call: Call, rows: Mapping[Version, Any]) -> list[Any]:
        with widen.in_float64():
            return list(map(tensors.to_row, evaluate.in_float64(call, _tensors(rows))))

    def examine(
        self, call: Call, rows: Mapping[Version, Any]
    ) -> tuple[list[Any], _native.Finding | None]:
        finding = None

        def examine(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            nonlocal finding
            result, examined = oracles.examine(op, args, kwargs, lambda: op(*args, **kwargs))
            finding = examined.finding
            return result

        with widen.in_float64():
            results = evaluate.in_own_types(call, _tensors(rows), examine)
            return list(map(tensors.to_row, results)), finding

    def in_own_types(self, call: Call, rows: Mapping[Version, Any]) -> list[Any]:
        with widen.apart():
            return list(map(tensors.to_row, evaluate.as_it_was(call, _tensors(rows))))

    def is_move(self, call: Call) -> bool:
        return evaluate.is_move(call)

    def mark_quantizing_casts(self, calls: list[Call]) -> None:
        evaluate.mark_quantizing_casts(calls)

    def short_name(self, call: Call) -> str:
        return facts_of(call.op).short

    def argument_name(self, call: Call, number: float) -> str:
        named = self.named(call).items()
        name = next((name for name, x in named if type(x) is type(number) and x == number), "")
        return "" if name in ("other", "self") else name

    def named(self, call: Call) -> dict[str, Any]:
        return facts_of(call.op).named(call.args, call.kwargs)

    def with_argument(self, call: Call, name: str, value: Any) -> Call:
        if (at := facts_of(call.op).arguments.index(name)) < len(call.args):
            return dataclasses.replace(call, args=(*call.args[:at], value, *call.args[at + 1 :]))
        return dataclasses.replace(call, kwargs=call.kwargs | {name: value})

    def settings(self, call: Call) -> dict[str, Any]:
        return {}

    def sets_levels(self, argument: str) -> bool:
        return "quant_m" in argument

    def rounds(self, call: Call) -> bool:
        return bool(self.rounding_mode(call)) or "fake_quant" in call.name or "_fq_" in call.name

    def rounding_mode(self, call: Call) -> str:
        name = self.short_name(call).removesuffix("_")
        return name if name in choices.ROUNDINGS else ""

    def with_rounding(self, call: Call, mode: str) -> Call:
        op = getattr(torch.ops.aten, mode + "_" * bool(call.written)).default
        return dataclasses.replace(call, op=op)

    def clamps(self, call: Call) -> bool:
        return call.name.startswith(_CLAMPS)

    def limits(self, call: Call) -> tuple[float, float]:
        numbers = {k[:3]: x for k, x in self.named(call).items() if isinstance(x, (int, float))}
        return numbers.get("min", -math.inf), numbers.get("max", math.inf)

    def grid(self, call: Call) -> Grid | None:
        return grids.grid_of(call)

    def arithmetic(self, call: Call) -> str:
        name = self.short_name(call).removesuffix("_")
        if name in ("mul", "div"):
            return "" if call.kwargs.get("rounding_mode") else name
        return "keep" if name in _KEEPING else ""

    def has_limits(self, call: Call) -> bool:
        return choices.has_limits(call.name)

    def adds(self, call: Call) -> bool:
        return call.name in ("aten.add", "aten.add_")

    def factor(self, call: Call) -> float | None:
        name, numbers = self.short_name(call).removesuffix("_"), call.numbers()
        if name not in ("mul", "div") or len(numbers) != 1:
            return None
        return numbers[0] ** (1 if name == "mul" else -1)

    def masked_gradient(self, call: Call) -> Ref | None:
        others = [each for each in call.args if isinstance(each, Ref) and not _is_range(each)]
        masks = call.name in _MASKING and any(map(_is_range, call.args))
        if call.written or not others or not (masks or call.name == "aten.hardtanh_backward"):
            return None
        return max(others, key=lambda each: each.version.size)

    def passing(self, call: Call, operand: Ref) -> Call:
        op = torch.ops.aten.alias.default if call.written else torch.ops.aten.clone.default
        return dataclasses.replace(call, op=op, args=(operand,), kwargs={}, quantizes=False)

    def idle_reads(self, call: Call) -> set[Version]:
        statistics = call.written if "batch_norm" in call.name else ()
        return {before.version for before, _ in statistics}


ATEN = Aten()
