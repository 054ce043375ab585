"""The precision that the user has declared for products."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch

from qparity._aten.oracles.call import Call

# What an operand may lose. Some kernels cut the digits off, so it is a whole epsilon.
_LOSS = {"tf32": 2.0**-10, "bf16": 2.0**-7}
_PRODUCTS_INSIDE = {
    "matmul": r"mm$|mv$|dot|matmul|^_?(bi|tri)?linear$|einsum|inner|attention|transformer|cov$"
    r"|linalg_(?!vector|cross)|cholesky|solve|inverse|matrix|ormqr|euclidean|corrcoef",
    "conv": r"conv(?!ert)",
    "rnn": r"rnn|lstm|gru",
}


def _declared(backend: Any, kind: str | None) -> str | None:
    # PyTorch 2.9 brought fp32_precision, and reading allow_tf32 raises once that has been set.
    return getattr(getattr(backend, kind, None) if kind else backend, "fp32_precision", None)


def _on_cuda(kind: str) -> str | None:
    backends = [(torch.backends.cuda.matmul, None)]
    # Without cuDNN a convolution is a matrix product.
    if kind != "matmul" and torch.backends.cudnn.enabled:
        backends.append((torch.backends.cudnn, kind))  # type: ignore[arg-type]
    for backend, part in backends:
        declared = _declared(backend, part)
        if backend.allow_tf32 if declared is None else declared == "tf32":
            return "tf32"
    return None


def _on_cpu(kind: str) -> str | None:
    if not torch.backends.mkldnn.enabled:
        return None
    matmul = _declared(torch.backends.mkldnn, "matmul")
    if matmul is None:
        medium = kind == "matmul" and torch.get_float32_matmul_precision() == "medium"
        return "bf16" if medium else None
    declared = matmul if kind == "matmul" else _declared(torch.backends.mkldnn, kind)
    # A CPU without the instructions stays with float32.
    if declared == "tf32" and not getattr(torch.cpu, "_is_amx_fp16_supported", lambda: True)():
        return None
    return declared


def _loss(kind: str, device: Any) -> float:
    if device.type != "cuda":
        return _LOSS.get(_on_cpu(kind) or "", 0.0)
    if torch.cuda.get_device_capability(device) < (8, 0):
        return 0.0
    return _LOSS.get(_on_cuda(kind) or "", 0.0)


def _device(call: Call) -> Any:
    return next((each for each in call.tensors if each.is_cuda), call.tensors[0]).device


def operand_loss(call: Call, kind: str) -> float:
    """The relative error that each factor may get. `kind` is "matmul", "conv" or "rnn"."""
    return _loss(kind, _device(call)) if call.narrowest == torch.float32 else 0.0


@functools.cache
def _kinds(name: str) -> list[str]:
    return [kind for kind, parts in _PRODUCTS_INSIDE.items() if re.search(parts, name)]


def declared_loss(name: str, dtype: Any, device: Any) -> float:
    """`operand_loss` by the name of an op, which may have products inside."""
    kinds = _kinds(name) if dtype == torch.float32 else []
    return max((_loss(kind, device) for kind in kinds), default=0.0)


def loss_inside(call: Call) -> float:
    return declared_loss(call.name, call.narrowest, _device(call))
