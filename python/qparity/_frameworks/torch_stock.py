"""The quantizers of torch.ao and torchao, told to the referee.

Classes go by name, so that neither package is imported: both are on the move.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from qparity._arrays import FLOAT32_EPSILON
from qparity._frameworks.side import Stock

_OBSERVERS = {
    "MinMaxObserver": "min_max",
    "PerChannelMinMaxObserver": "min_max",
    "MovingAverageMinMaxObserver": "moving_average",
    "MovingAveragePerChannelMinMaxObserver": "moving_average",
}
_SCHEMES = {
    torch.per_tensor_affine: "affine",
    torch.per_channel_affine: "affine",
    torch.per_tensor_symmetric: "symmetric",
    torch.per_channel_symmetric: "symmetric",
    torch.per_channel_affine_float_qparams: "float_qparams",
}
_SIGNED = {"quint8": False, "uint8": False, "qint8": True, "int8": True}
_NEVER = 2**40


def _stock_class(module: Any) -> type | None:
    return next(
        (
            each
            for each in type(module).__mro__
            if each.__module__.startswith(("torch.ao", "torchao"))
        ),
        None,
    )


def _stock_name(module: Any) -> str:
    return getattr(_stock_class(module), "__name__", "")


def _unmodified(module: Any) -> bool:
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    patched = any(callable(getattr(type(module), name, None)) for name in vars(module))
    return type(module) is _stock_class(module) and not hooked and not patched


def describe(module: Any) -> Stock | None:
    name = _stock_name(module)
    if name in ("FakeQuantize", "FusedMovingAvgObsFakeQuantize"):
        return _fake_quantize(module, fused=name != "FakeQuantize")
    if name in ("IntxFakeQuantizer", "FakeQuantizer"):
        return _torchao(module)
    return None


def _fake_quantize(module: Any, fused: bool) -> Stock | None:
    observer = module.activation_post_process
    kind = _OBSERVERS.get(_stock_name(observer))
    signed = _SIGNED.get(str(module.dtype).removeprefix("torch."))
    if kind is None or signed is None or module.is_dynamic:
        return None
    settings: dict[str, bool | int | float | str] = {
        "signed": signed,
        "scheme": _SCHEMES[module.qscheme],
        "per_channel": bool(module.is_per_channel),
        "axis": int(module.ch_axis) if module.is_per_channel else 0,
        "observer_start": 0 if module.observer_enabled[0] == 1 else _NEVER,
        "fake_quant_start": 0 if module.fake_quant_enabled[0] == 1 else _NEVER,
    }
    levels = int(observer.quant_min), int(observer.quant_max)
    if observer.has_customized_qrange or levels not in ((0, 255), (-128, 127)):
        settings["quant_min"], settings["quant_max"] = levels
    if kind == "moving_average":
        settings["averaging_constant"] = float(observer.averaging_constant)
    if not fused:
        settings.update(observer=kind, eps=float(observer.eps))
    state = {
        name: name for name in ("scale", "zero_point", "observer_enabled", "fake_quant_enabled")
    }
    state |= {name: f"activation_post_process.{name}" for name in ("min_val", "max_val")}
    unmodified = _unmodified(module) and _unmodified(observer)
    return Stock("torch.fused" if fused else "torch.fake_quantize", settings, state, unmodified)


@functools.cache
def _clamp_passes_its_ends() -> bool:
    """torchao's gradient is clamp's, which at the two end levels is 0 in PyTorch 2.16."""
    # It may be asked within a checkpoint, which would count what is saved here as its own.
    kept = torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)
    with torch.inference_mode(False), torch.enable_grad(), kept:
        x = torch.ones((), requires_grad=True)
        return bool(torch.autograd.grad(torch.clamp(x, 0, 1), x)[0] == 1)


def _torchao(module: Any) -> Stock | None:
    config = module.config
    digits = str(config.dtype).lower().rpartition(".int")[2]
    plain = module.enabled and config.is_dynamic and not config.range_learning
    if not plain or not digits.isdigit() or config.scale_precision != torch.float32:
        return None
    granularity = type(config.granularity).__name__
    # The smallest scale. Only per group is its default the referee's.
    eps = config.eps or (FLOAT32_EPSILON if granularity == "PerGroup" else 0)
    trust = _unmodified(module) and eps == FLOAT32_EPSILON, _clamp_passes_its_ends()
    if granularity == "PerToken" and not config.is_symmetric:
        return Stock("torchao.per_token", {"bits": int(digits)}, {}, *trust)
    if granularity == "PerGroup" and config.is_symmetric:
        size = int(config.granularity.group_size)
        return Stock("torchao.per_group", {"bits": int(digits), "group_size": size}, {}, *trust)
    return None
