"""How precisely PyTorch computes sums of products, and noise of that size."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from qparity._arrays import FLOAT32_EPSILON, TF32_EPSILON
from qparity._shake import PERIOD, Shake

_KINDS = dict.fromkeys(("mm", "addmm", "bmm", "baddbmm", "mv", "addmv"), "matmul")
_KINDS |= dict.fromkeys(("convolution", "convolution_backward"), "convolution")
# Kernels with matrix products inside, under names that differ by device.
_FUSED = ("attention", "transformer_encoder", "rnn")
# cuDNN may choose a Winograd or FFT convolution, which has up to 8 times the error of a plain sum.
_TRANSFORMED = 8 * 16 * FLOAT32_EPSILON


def _allows_tf32(backend: Any, op: str | None = None) -> bool:
    # PyTorch 2.9 brought fp32_precision, and reading allow_tf32 raises once that has been set.
    precision = getattr(getattr(backend, op, None) if op else backend, "fp32_precision", None)
    return bool(backend.allow_tf32 if precision is None else precision == "tf32")


def errors(model: Any, device: Any) -> dict[str, float]:
    """By default cuDNN may round its operands to TF32, and cuBLAS may not."""
    if device.type != "cuda":
        return {}
    cudnn = torch.backends.cudnn
    found = {"convolution": _TRANSFORMED} if cudnn.enabled else {}
    if torch.cuda.get_device_capability(device) < (8, 0):
        return found
    matmul = _allows_tf32(torch.backends.cuda.matmul)
    recurrent = any(isinstance(each, torch.nn.RNNBase) for each in model.modules())
    # Without cuDNN, and in some compiled code, a convolution is a matrix product.
    if matmul or (cudnn.enabled and _allows_tf32(cudnn, "conv")):
        found["convolution"] = TF32_EPSILON
    if matmul or (cudnn.enabled and recurrent and _allows_tf32(cudnn, "rnn")):
        found["matmul"] = TF32_EPSILON
    return found


class ShakenProducts(TorchDispatchMode):  # type: ignore[misc]
    """Rounding to levels swallows the noise put on a module's input, so a product that follows it
    within the same module needs noise of its own."""

    def __init__(self, shake: Shake) -> None:
        super().__init__()
        self._shake = shake
        self._random = torch.Generator().manual_seed(shake.seed)

    def _shaken(self, value: Any, error: float) -> Any:
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            return value
        size, lowest = self._shake.size, -1
        if abs(size) < error:
            # Some kernels cut the digits off, so that all errors have one sign and add up.
            size, lowest = math.copysign(error, size), 0
        count = value.numel()
        noise = torch.empty(min(count, PERIOD), device="cpu")
        noise = noise.uniform_(lowest, 1, generator=self._random).to(value.device, value.dtype)
        noise = noise.repeat(math.ceil(count / PERIOD))[:count].view(value.shape)
        return torch.addcmul(value, value, noise, value=size)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        coarse = self._shake.product_errors
        if name in _KINDS:
            args = [self._shaken(each, coarse.get(_KINDS[name], 0)) for each in args]
        elif "matmul" in coarse and any(part in name for part in _FUSED):
            args = [self._shaken(each, coarse["matmul"]) for each in args]
        return op(*args, **(kwargs or {}))
