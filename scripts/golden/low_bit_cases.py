"""Records torchao's float8, MX, NVFP4 and int4 code, and the casts of ml_dtypes.

It writes low_bit.golden.gz and ml_dtypes.txt.gz in fixtures/golden/. Needs
requirements-torchao.txt and a CPU with AVX2.
"""

from __future__ import annotations

import gzip
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import common
import ml_dtypes
import numpy as np
import torch
import torch_cases
import torchao
from common import Case, Step
from torchao.float8 import float8_utils
from torchao.prototype.mx_formats import nvfp4_tensor
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.quantization import qat, quant_primitives
from torchao.quantization.qat.fake_quantize_config import Int4WeightFakeQuantizeConfig
from torchao.quantization.qat.fake_quantizer import Int4WeightFakeQuantizer
from torchao_cases import VERSION

if TYPE_CHECKING:
    from common import Floats

Quantize = Callable[[Any], Any]
SHAPE = (4, 64)
FLOAT8 = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2fnuz": torch.float8_e5m2fnuz,
}
MX = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e3m2": "fp6_e3m2",
    "e2m3": "fp6_e2m3",
    "e2m1": torch.float4_e2m1fn_x2,
}
NUMPY_TYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}


def edge_inputs(largest: float) -> Iterator[Floats]:
    """For an element type with this largest value."""
    x = common.normal(0, SHAPE)
    # With few digits, many values meet ties.
    coarse = np.asarray(x.view(np.uint32) & 0xFFFC0000).view(np.float32)
    wide = coarse * np.exp2(np.random.RandomState(1).randint(-24, 1, SHAPE)).astype(np.float32)
    yield from (x, coarse, wide, x * np.float32(1e-3), np.abs(x) + np.float32(0.5), 0 * x)
    yield common.with_constant_channels(x)
    yield from (x * np.float32(size) for size in (1e-42, 1e-37, 1e-34, 1e-13, 1e37))
    yield from (common.planted(x, [each]) for each in (np.inf, -np.inf, np.nan))
    # Each 32 values have a largest one at, or a few floats from, where a scale's rule steps.
    for top in (largest, 1.0, 1.75, 1.875, 1.9375):
        for exponent in (-9, 0):
            peak = np.float32(np.ldexp(top, exponent))
            peaks = peak.view(np.int32) + np.array([-9, -2, -1, 0, 1, 2, 5, 40], np.int32)
            blocks = np.clip(wide, -1, 1).reshape(-1, 32) * (peak / 2)
            blocks[:, 0] = peaks.view(np.float32)
            yield blocks.reshape(SHAPE)


def case(name: str, kind: str, quantize: Quantize, **settings: Any) -> Case:
    element = settings.get("element", {"nvfp4": "e2m1"}.get(kind, kind))
    largest = float(ml_dtypes.finfo(NUMPY_TYPES[element]).max) if element in NUMPY_TYPES else 7.5
    with torch.no_grad():
        steps = [Step(True, x, quantize(torch.tensor(x)).numpy()) for x in edge_inputs(largest)]
    return Case(f"{kind}_{name}", kind, settings, "weight", steps)


def mx(dtype: Any, mode: str, size: int, x: Any) -> Any:
    scale, codes = to_mx(x, dtype, size, ScaleCalculationMode(mode))
    return to_dtype(codes, scale, dtype, size, torch.float32)


def nvfp4(two_scales: bool, x: Any) -> Any:
    scale = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max()) if two_scales else None
    return nvfp4_tensor.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale).dequantize()


def float8(dtype: Any, block: list[int], x: Any, **options: Any) -> Any:
    scale = quant_primitives._choose_scale_float8(x, block, dtype, **options)
    codes = quant_primitives._quantize_affine_float8(x, scale, dtype)
    return quant_primitives._dequantize_affine_float8(codes, scale)


def float8_training(dtype: Any, amax: Any, x: Any, power_of_two: bool = False) -> Any:
    scale = float8_utils.amax_to_scale(amax, dtype, power_of_two)
    return float8_utils.to_fp8_saturated(x * scale, dtype).float() / scale


def delayed_case() -> Case:
    """torchao has dropped its delayed scaling, so the history is kept here."""
    history, amax, steps = [0.0] * 3, 0.0, []
    for step in range(20):
        x = common.normal(step, (2, 16), spread=1.0 + step * 7 % 11)
        if training := common.is_training(step):
            amax = max(history) or float(np.abs(x).max())
            history = [float(np.abs(x).max()), *history[:-1]]
        y = float8_training(torch.float8_e4m3fn, torch.tensor(amax), torch.tensor(x))
        steps.append(Step(training, x, y.numpy(), buffers={"amax_history": history, "amax": amax}))
    return Case("float8_delayed", "float8", {"history": 3, "arithmetic": "inverse"}, "input", steps)


def float8_cases() -> Iterator[Case]:
    for element, dtype in FLOAT8.items():
        for per, granularity in (("tensor", torchao.quantization.PerTensor()), ("row", None)):
            config = qat.Float8FakeQuantizeConfig(dtype, *filter(None, [granularity]))
            module = qat.FakeQuantizerBase.from_config(config)
            yield case(f"{element}_{per}", "float8", module, element=element, per=per, zeros="nan")
    e4m3 = torch.float8_e4m3fn
    for name, block, settings in (
        ("blocks", [1, 16], {"block_size": 16}),
        ("columns", [4, 1], {"per": "row", "axis": 0}),
        ("column_blocks", [2, 1], {"block_size": 2, "axis": 0}),
        ("tiles", [2, 2], {"per": "tile", "block_size": 2}),
    ):
        quantize = partial(float8, e4m3, block, hp_value_lb=1e-12)
        yield case(name, "float8", quantize, element="e4m3", min_amax=1e-12, **settings)
    training = {"element": "e4m3", "arithmetic": "inverse", "min_amax": 1e-12}

    def by_tensor(x: Any) -> Any:
        return float8_training(e4m3, x.abs().max(), x)

    def by_blocks(x: Any) -> Any:
        blocks = x.view(-1, 32)
        return float8_training(e4m3, blocks.abs().amax(1, True), blocks, True).view(SHAPE)

    yield case("training", "float8", by_tensor, **training)
    yield case("powers_of_two", "float8", by_blocks, **training, block_size=32, scale="rceil_log2")
    yield delayed_case()


def affine(mapping: str, lowest: int, highest: int, x: Any) -> Any:
    ends = {"quant_min": lowest, "quant_max": highest}
    kind = quant_primitives.MappingType[mapping]
    scale, zero = quant_primitives.choose_qparams_affine(x, kind, (1, 32), torch.int8, **ends)
    zero = zero.float().masked_fill(~scale.isfinite(), torch.nan)
    return quant_primitives._fake_quantize_affine(x, (1, 32), scale, zero, torch.int8, **ends)


def int4_cases() -> Iterator[Case]:
    for scale in ("float32", "bfloat16", "float16"):
        precision = getattr(torch, scale)
        config = qat.IntxFakeQuantizeConfig(torch.int4, group_size=32, scale_precision=precision)
        yield case(scale, "int4", qat.IntxFakeQuantizer(config), scale=scale)
        config = qat.IntxFakeQuantizeConfig(
            torch.uint4,
            group_size=16,
            is_symmetric=False,
            scale_precision=precision,
            zero_point_precision=precision,
            zero_point_domain=quant_primitives.ZeroPointDomain.FLOAT,
        )
        settings = {"element": "uint4", "block_size": 16, "arithmetic": "divide", "min_scale": 1e-6}
        module = qat.IntxFakeQuantizer(config)
        yield case(
            f"tinygemm_{scale}", "int4", module, zero_point="tinygemm", scale=scale, **settings
        )
    yield case("narrow", "int4", partial(affine, "SYMMETRIC", -7, 7), element="int4_narrow")
    unsigned = partial(affine, "ASYMMETRIC", 0, 15)
    yield case("integer_zero", "int4", unsigned, element="uint4", zero_point="integer")
    module = Int4WeightFakeQuantizer(Int4WeightFakeQuantizeConfig(32, torch.bfloat16))
    settings = {"zero_point": "float", "arithmetic": "divide", "min_amax": 1e-6, "min_scale": 0.0}
    yield case("float_zero", "int4", module, **settings)


def cases() -> Iterator[Case]:
    for element, dtype in MX.items():
        for mode in ("floor", "ceil", "even", "rceil"):
            scale = "rceil_log2" if mode == "rceil" else mode
            quantize = partial(mx, dtype, mode, 32)
            yield case(f"{element}_{mode}", "mx", quantize, element=element, scale=scale)
    yield case("of_8", "mx", partial(mx, MX["e2m1"], "floor", 8), element="e2m1", block_size=8)
    yield case("two_scales", "nvfp4", partial(nvfp4, True), zeros="nan")
    yield case("one_scale", "nvfp4", partial(nvfp4, False), tensor_scale="none")
    yield from float8_cases()
    yield from int4_cases()


def casts() -> Iterator[str]:
    """A line "ELEMENT SOURCE FIRST RESULT" says that the 16-bit patterns from FIRST up to the next
    line's give the float32 with the bits RESULT."""
    patterns = np.arange(1 << 16, dtype=np.uint16)
    for element, dtype in NUMPY_TYPES.items():
        for source in (np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)):
            with np.errstate(all="ignore"):
                results = patterns.view(source).astype(dtype).astype(np.float32).view(np.uint32)
            for first in np.flatnonzero(np.diff(results.astype(np.int64), prepend=-1)):
                yield f"{element} {source} {first:x} {results[first]:x}\n"


if __name__ == "__main__":
    torch_cases.require_pinned_torch()
    if torchao.__version__ != VERSION:
        raise SystemExit(f"found torchao {torchao.__version__}; install torchao=={VERSION}")
    common.write("low_bit", "torchao", VERSION, cases())
    packed = gzip.compress("".join(casts()).encode(), mtime=0)
    (common.GOLDEN_FOLDER / "ml_dtypes.txt.gz").write_bytes(packed)
