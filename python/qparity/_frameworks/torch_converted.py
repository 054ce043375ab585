"""What torch.ao.quantization makes of a model's quantizers when it converts it to integers."""

from __future__ import annotations

import collections
from typing import Any

import torch


def frozen_state(modules: dict[str, Any]) -> dict[str, Any]:
    """The grids that convert() froze, under the keys of the quantizers that they came from."""
    state: dict[str, Any] = {}

    def add(quantizer: str, scale: Any, zero_point: Any) -> None:
        # A scale is a double there, and so may differ from training's by one rounding.
        for name, value, dtype in (
            ("scale", scale, "float64"),
            ("zero_point", zero_point, "int32"),
        ):
            own = torch.as_tensor(value, dtype=getattr(torch, dtype), device="cpu")
            state[f"{quantizer}/{name}"] = own.detach().reshape(-1).clone()

    for path, module in modules.items():
        home = type(module).__module__
        if not home.startswith("torch.ao.nn") or ".quantized" not in home or "dynamic" in home:
            continue
        if hasattr(module, "scale") and hasattr(module, "zero_point"):
            add(f"{path}.activation_post_process", module.scale, module.zero_point)
        weight = module.weight() if callable(getattr(module, "weight", None)) else None
        if weight is None or not weight.is_quantized:
            continue
        if weight.qscheme() == torch.per_tensor_affine:
            add(f"{path}.weight_fake_quant", weight.q_scale(), weight.q_zero_point())
        else:
            grid = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
            add(f"{path}.weight_fake_quant", *grid)
    return state


def output_quantizers(model: Any) -> dict[str, tuple[str, bool]]:
    """As Side.output_quantizers, from the graph that prepare_qat_fx made."""
    if not isinstance(model, torch.fx.GraphModule):
        return {}
    # One quantizer may serve several places, each under a name of its own.
    paths = {id(module): path for path, module in model.named_modules()}
    nodes = [node for node in model.graph.nodes if node.op == "call_module"]
    called = {node: model.get_submodule(node.target) for node in nodes}
    counts = collections.Counter(map(id, called.values()))
    found, seen = {}, set()
    for node, module in called.items():
        if not hasattr(module, "fake_quant_enabled"):
            continue
        if (layer := called.get(node.args[0])) is not None:
            first = id(module) not in seen and counts[id(layer)] == 1
            found[paths[id(layer)]] = paths[id(module)], first
        seen.add(id(module))
    return found


def reduced_ceiling(quantizer: Any) -> float | None:
    observer: Any = getattr(quantizer, "activation_post_process", None)
    if not hasattr(quantizer, "fake_quant_enabled") or not getattr(observer, "reduce_range", False):
        return None
    if quantizer.scale.numel() != 1:
        return None
    return float((observer.quant_max - quantizer.zero_point) * quantizer.scale)
