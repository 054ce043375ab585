"""Our low-bit kernels beside torchao's code, eager and under torch.compile, on one thread."""

import ctypes
from collections.abc import Callable, Iterator
from unittest import mock

import torch
import torchao
from timing import our_seconds, print_table, seconds
from torchao.prototype.mx_formats import nvfp4_tensor
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.quantization import PerRow, PerTensor, qat
from torchao.quantization.qat.fake_quantize_config import Int4WeightFakeQuantizeConfig

Quantize = Callable[[torch.Tensor], torch.Tensor]
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def mx(dtype: torch.dtype) -> Quantize:
    def quantize(x: torch.Tensor) -> torch.Tensor:
        scale, codes = to_mx(x, dtype, 32)
        return to_dtype(codes, scale, dtype, 32, x.dtype)

    return quantize


def nvfp4(x: torch.Tensor) -> torch.Tensor:
    scale = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
    return nvfp4_tensor.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale).dequantize()


def peers() -> dict[str, Quantize]:
    """By the names of our benchmarks."""
    configs = {
        "float8_tensor": qat.Float8FakeQuantizeConfig(granularity=PerTensor()),
        "float8_row": qat.Float8FakeQuantizeConfig(granularity=PerRow()),
        "per_group_forward": qat.IntxFakeQuantizeConfig(torch.int4, group_size=32),
        "int4_zero_point": Int4WeightFakeQuantizeConfig(32, torch.bfloat16),
    }
    blocks = {"mxfp8": mx(torch.float8_e4m3fn), "mxfp4": mx(torch.float4_e2m1fn_x2), "nvfp4": nvfp4}
    return blocks | {name: qat.FakeQuantizerBase.from_config(c) for name, c in configs.items()}


def row(name: str, side: int, eager: Quantize) -> list[str]:
    torch.compiler.reset()
    x, compiled = torch.randn(side, side), torch.compile(eager, dynamic=False)
    compiled(x)
    ours = our_seconds("quantizer_bench", f"{name}/{side}")
    theirs = seconds(lambda: eager(x)), seconds(lambda: compiled(x))
    return [
        name.removesuffix("_forward").replace("_", " "),
        f"{side * side:,}",
        f"{ours['seconds'] / side**2 * 1e9:.2f}",
        *(f"{each / ours['seconds']:.1f}x" for each in theirs),
        f"{ours['times_memcpy']:.2f}x",
    ]


def rows() -> Iterator[list[str]]:
    for side in (512, 4096):
        yield from (row(name, side, peer) for name, peer in peers().items())


def main() -> None:
    torch.set_num_threads(1)
    # Our kernels write into memory that is there, so the peer should not pay for page faults.
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)
    ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
    print(f"PyTorch {torch.__version__}, torchao {torchao.__version__}\n")
    header = [
        "Format",
        "Floats",
        "Ours, ns",
        "Faster than eager",
        "Than compiled",
        "Times `memcpy`",
    ]
    # Inductor's CPU code lacks the type of MX scales, whose bits torchao only passes on.
    with torch.no_grad(), mock.patch.object(torch, "float8_e8m0fnu", torch.uint8):
        print_table(header, rows())


if __name__ == "__main__":
    main()
