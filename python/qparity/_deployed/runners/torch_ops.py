"""What each of PyTorch's ops is, in a trace's terms."""

from __future__ import annotations

import dataclasses
import math
import re
from typing import Any

import numpy as np
import torch

from qparity._arrays import Array
from qparity._aten.ops import Facts, by_name, tensors_in
from qparity._aten.oracles.precision import declared_loss
from qparity._aten.tensors import unseen
from qparity._deployed import graph
from qparity._deployed.graph import Affine, Again, Kind, Op, Product, Value
from qparity._deployed.grids import Levels, along
from qparity._deployed.runners.torch_storages import to_array
from qparity._deployed.tracer import dequantizing, normalizing

_KINDS = {
    Kind.COPY: "clone _to_copy dequantize lift_fresh_copy contiguous",
    Kind.MOVE: r"cat stack index index_select gather embedding repeat flip roll tile amax amin max "
    r"min aminmax tril triu slice_scatter select_scatter pixel_(un)?shuffle channel_shuffle im2col "
    r"constant_pad_nd (reflection|replication)_pad\dd (quantized_|adaptive_)?max_pool\dd.* "
    r"_?upsample_nearest.* index_put masked_select repeat_interleave \w+_copy",
    Kind.AVERAGE: r"sum mean _?(adaptive_)?avg_pool\dd upsample_(bi|tri)?linear\dd",
    Kind.ROUND: "round",
    Kind.FLOOR: "floor ceil trunc",
    Kind.SELECT: "abs sign sgn where masked_fill maximum minimum clamp clamp_m(in|ax) eq ne "
    r"[lg][te] logical_\w+ bitwise_\w+ isnan isinf threshold",
    Kind.POINTWISE: "hardswish hardsigmoid _prelu_kernel log_sigmoid_forward floor_divide",
}
_PATTERNS = {kind: re.compile(names.replace(" ", "|")) for kind, names in _KINDS.items()}
_ARITHMETIC = {"add": Kind.ADD, "sub": Kind.SUB, "mul": Kind.MUL, "div": Kind.DIV}
# The names of the data, the weight and the bias.
_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "_int_mm"), ("self", "mat2")),
    **dict.fromkeys(("convolution", "_convolution"), ("input", "weight", "bias")),
    "addmm": ("mat1", "mat2", "self"),
    "baddbmm": ("batch1", "batch2", "self"),
}
_LIMITS = {"clamp": ("min", "max"), "hardtanh": ("min_val", "max_val")}


@dataclasses.dataclass
class Call:
    """One call, after it has returned."""

    op: Any
    facts: Facts
    # Its arguments, with the tensors as they are now.
    named: dict[str, Any]
    # By the tensors' ids, the values that it read, in their order.
    values: dict[int, Value]
    result: Any

    @property
    def short(self) -> str:
        return self.facts.name.partition(".")[2].removesuffix("_")

    def value(self, name: str) -> Value | None:
        return self.values.get(id(self.named.get(name)))

    def numbers(self, name: str) -> Array:
        """Of a small argument, as a copy."""
        given: Any = self.named.get(name)
        if torch.is_tensor(given):
            return np.array(given.detach().cpu().double().numpy())
        return np.asarray(0 if given is None else given, np.float64)

    def as_op(self, kind: Kind, inputs: list[Value] | None = None, **more: Any) -> Op:
        inputs = [*dict.fromkeys(self.values.values())] if inputs is None else inputs
        formula = more.keys() & {"affine", "levels", "limits"} or kind in graph.ARITHMETIC
        return Op(self.facts.name, kind, inputs, None if formula else _replay(self, inputs), **more)


@dataclasses.dataclass
class _Slot:
    """Stands for a tensor, so that a trace does not keep it."""

    index: int | None
    shape: tuple[int, ...]
    dtype: Any


def to_tensor(array: Array) -> Any:
    return torch.from_numpy(np.require(array, requirements="W"))


def _replay(call: Call, inputs: list[Value]) -> Again:
    op, writes, places = call.op, call.facts.writes, list(inputs)

    def slot(given: Any) -> Any:
        if isinstance(given, (list, tuple)):
            return [slot(each) for each in given]
        if isinstance(given, torch.device):
            return torch.device("cpu")
        if not isinstance(given, torch.Tensor):
            return torch.float32 if given is torch.float16 or given is torch.bfloat16 else given
        value = call.values.get(id(given))
        return _Slot(
            places.index(value) if value in places else None, tuple(given.shape), given.dtype
        )

    template = {name: slot(each) for name, each in call.named.items()}

    def again(arrays: list[Array]) -> list[Array]:
        def fill(given: Any, written: bool) -> Any:
            if isinstance(given, list):
                return [fill(each, written) for each in given]
            if not isinstance(given, _Slot):
                return given
            floats = given.dtype.is_floating_point or str(given.dtype).startswith("torch.q")
            dtype = torch.float32 if floats and given.dtype != torch.float64 else given.dtype
            if given.index is None:
                return torch.empty(given.shape, dtype=dtype)
            return to_tensor(arrays[given.index]).to(dtype, copy=written)

        with unseen():
            result = by_name(
                op, {name: fill(each, name in writes) for name, each in template.items()}
            )
        return [to_array(each) for each in tensors_in(result)]

    return again


def describe(call: Call) -> Op:
    """For any op that has no quantized tensor as its result."""
    short, x = call.short, next(iter(call.values.values()), None)
    if x is None:
        return Op(call.facts.name, Kind.OTHER, [])
    if call.op.namespace == "quantized_decomposed" and (op := _decomposed(call, x)):
        return op
    if "fake_quant" in short or "_fq_" in short:
        return _fake_quantizer(call, x)
    if short in _PRODUCTS and (op := _product(call)):
        return op
    if "batch_norm" in short and call.value("running_var") and not call.named.get("training"):
        return _norm(call, x)
    if op := _arithmetic(call, x) or _clamp(call, x):
        return op
    kind = next((each for each, names in _PATTERNS.items() if names.fullmatch(short)), None)
    if short == "copy":
        kind = Kind.COPY if x.shape == tuple(call.result.shape) else Kind.MOVE
    if kind == Kind.COPY and _cast_rounds(x, call.result):
        kind = Kind.SELECT if call.result.is_floating_point() else Kind.FLOOR
    if short in ("max", "min") and call.value("other"):
        kind = Kind.SELECT
    if kind == Kind.ROUND and call.named.get("decimals"):
        kind = Kind.SELECT
    return call.as_op(
        kind or (Kind.POINTWISE if torch.Tag.pointwise in call.op.tags else Kind.OTHER)
    )


def _cast_rounds(x: Value, result: Any) -> bool:
    if result.is_floating_point():
        return bool(result.itemsize == 1)
    return bool(x.eps) and (x.grid is None or result.dtype == torch.bool)


def _arithmetic(call: Call, x: Value) -> Op | None:
    short = call.short
    other: Any = call.named.get("other")
    if call.named.get("alpha", 1) != 1 or call.named.get("rounding_mode"):
        return None
    if short in _ARITHMETIC and (a := call.value("self")) and (b := call.value("other")):
        return call.as_op(_ARITHMETIC[short], [a, b])
    if short != "neg" and not (isinstance(other, (int, float)) and math.isfinite(other)):
        return None
    forms = {"add": (1, other), "rsub": (-1, other), "mul": (other, 0), "neg": (-1, 0)}
    if short == "sub" or (short == "div" and other):
        forms[short] = (1, -other) if short == "sub" else (1 / other, 0)
    if short not in forms:
        return None
    return call.as_op(
        Kind.AFFINE, [x], affine=Affine(*(np.asarray(each, np.float64) for each in forms[short]))
    )


def _clamp(call: Call, x: Value) -> Op | None:
    short = call.short
    if short == "relu":
        return call.as_op(Kind.CLAMP, [x], limits=(0.0, math.inf))
    if short == "where":
        return _clamp_by_where(call)
    names = {**_LIMITS, "clamp_min": ("min", ""), "clamp_max": ("", "max")}.get(short)
    names = names or {"maximum": ("other", ""), "minimum": ("", "other")}.get(short)
    given = [each for each in call.values.values() if each is not x]
    if names is None or not all(each.constant and each.size == 1 for each in given):
        return None
    low, high = (
        call.numbers(name).item() if call.named.get(name) is not None else end
        for name, end in zip(names, (-math.inf, math.inf), strict=True)
    )
    return (
        call.as_op(Kind.CLAMP, [x], limits=(low, high))
        if x.shape == tuple(call.result.shape)
        else None
    )


def _clamp_by_where(call: Call) -> Op | None:
    """Brevitas writes where(x > limit, limit, x)."""
    condition, limit, x = map(call.value, ("condition", "self", "other"))
    test = condition.op if condition else None
    if not (test and limit and x and limit.constant and limit.size == 1 and len(test.inputs) == 2):
        return None
    number, (tested, against) = limit.array.item(), test.inputs
    if (
        tested is not x
        or not against.constant
        or against.size != 1
        or against.array.item() != number
    ):
        return None
    limits = {"aten.gt": (-math.inf, number), "aten.lt": (number, math.inf)}.get(test.name)
    return None if limits is None else call.as_op(Kind.CLAMP, [x], limits=limits)


def _product(call: Call) -> Op | None:
    inputs = [value for name in _PRODUCTS[call.short] if (value := call.value(name))]
    if (
        len(set(inputs)) < len(inputs)
        or min(call.named.get("alpha", 1), call.named.get("beta", 1)) < 0
    ):
        return None
    product = Product(graph.by_columns, -1)
    if "convolution" in call.short:
        transposed = graph.of_transposed_convolution(call.result.shape[1])
        product = Product(transposed if call.named["transposed"] else graph.by_rows, 1)
    product.loss = declared_loss(call.facts.short, call.result.dtype, call.result.device)
    return call.as_op(Kind.PRODUCT, inputs, product=product)


def _norm(call: Call, x: Value) -> Op:
    weight, bias = (call.numbers(name) if call.value(name) else None for name in ("weight", "bias"))
    statistics = call.numbers("running_mean"), call.numbers("running_var")
    affine = normalizing(*statistics, weight, bias, call.named["eps"], 1, len(x.shape))
    return call.as_op(Kind.AFFINE, [x], affine=affine)


def _with_its_scale(call: Call, x: Value, names: tuple[str, ...]) -> list[Value]:
    return [x, *(each for name in names if (each := call.value(name)) and not each.constant)]


def _fake_quantizer(call: Call, x: Value) -> Op:
    named = call.named
    if not named.keys() >= {"scale", "zero_point", "quant_min"}:
        return call.as_op(Kind.SELECT)
    if any(
        name in named and not call.numbers(name).all()
        for name in ("fake_quant_on", "fake_quant_enabled")
    ):
        return Op(call.facts.name, Kind.COPY, [x])
    axis, limits = (
        named.get("axis", named.get("ch_axis", 0)),
        (named["quant_min"], named["quant_max"]),
    )
    scale, zero = (
        along(call.numbers(name), axis, len(x.shape)) for name in ("scale", "zero_point")
    )
    zero = np.asarray(np.rint(zero).clip(*limits)) if "learnable" in call.short else zero
    levels = Levels(np.asarray(scale.astype(np.float32), np.float64), zero, *limits)
    return call.as_op(Kind.QUANTIZE, _with_its_scale(call, x, ("scale",)), levels=levels)


def _decomposed(call: Call, x: Value) -> Op | None:
    """The ops that convert_pt2e leaves in a graph."""
    named, verb = call.named, call.short.partition("_per_")[0]
    if verb not in ("quantize", "dequantize") or named["dtype"].is_floating_point:
        return None
    names = ("scale", "zero_point") if "scale" in named else ("scales", "zero_points")

    def spread(array: Array) -> Array:
        if "group_size" in named and array.size > 1:
            return np.repeat(array.reshape(x.shape[0], -1), x.size // array.size, axis=-1)
        if call.short.endswith("token") and array.size > 1:
            return array.reshape(*x.shape[:-1], 1)
        return along(array, named.get("axis", 0), len(x.shape))

    scale, zero = (spread(call.numbers(name)) for name in names)
    inputs = _with_its_scale(call, x, names[:1])
    if verb == "dequantize":
        return call.as_op(Kind.AFFINE, inputs, affine=dequantizing(scale, zero))
    levels = Levels(scale, zero, named["quant_min"], named["quant_max"], raw=True)
    return call.as_op(Kind.QUANTIZE, inputs, levels=levels)
