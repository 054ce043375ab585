"""How precisely PyTorch computes sums of products."""

from __future__ import annotations

from typing import Any

import torch

from qparity._arrays import FLOAT32_EPSILON, TF32_EPSILON

# cuDNN may choose a Winograd or FFT convolution, which has up to 8 times the error of a plain sum.
_TRANSFORMED = 8 * 16 * FLOAT32_EPSILON


def _allows_tf32(backend: Any, op: str | None = None) -> bool:
    # PyTorch 2.9 brought fp32_precision, and reading allow_tf32 raises once that has been set.
    precision = getattr(getattr(backend, op, None) if op else backend, "fp32_precision", None)
    return bool(backend.allow_tf32 if precision is None else precision == "tf32")


def product_errors(model: Any, device: Any) -> dict[str, float]:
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
