"""An eager PyTorch model."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from qparity._arrays import FLOAT32_EPSILON, Array
from qparity._aten import batches, cuda, places
from qparity._frameworks import torch_modules, torch_precision, torch_saving, torch_stock
from qparity._frameworks.side import Saved, Side, Stock, Visitor

# Below this many elements, a copy costs less than avoiding one.
_SMALL = 4096


@functools.cache
def _epsilon_of(dtype: Any) -> float:
    return float(torch.finfo(dtype).eps) if dtype.is_floating_point else 0.0


def _quantized_like(values: Any, like: Any) -> Any:
    if like.qscheme() == torch.per_tensor_affine:
        return torch.quantize_per_tensor(values, like.q_scale(), like.q_zero_point(), like.dtype)
    grid = like.q_per_channel_scales(), like.q_per_channel_zero_points(), like.q_per_channel_axis()
    return torch.quantize_per_channel(values, *grid, like.dtype)


def _slots(optimizer: Any, tensors: dict[str, Any], kinds: Any) -> dict[str, Any]:
    state = getattr(optimizer, "state", {})
    return {
        f"{key}.{name}": slot
        for key, tensor in tensors.items()
        for name, slot in state.get(tensor, {}).items()
        if isinstance(slot, kinds)
    }


class TorchSide(Side):
    framework = "torch"
    keeps_aliases = True

    def __init__(self, model: Any, name: str) -> None:
        super().__init__(model, name)
        wrappers = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
        while isinstance(self.root, wrappers) or "_orig_mod" in self.root._modules:
            self.root = self.root.module if isinstance(self.root, wrappers) else self.root._orig_mod
        self._device = next((each.device for each in self.tensors().values()), torch.device("cpu"))

    def named_modules(self) -> Iterator[tuple[str, Any]]:
        yield from self.root.named_modules()

    def plain_path(self, dotted: str) -> str:
        if "_orig_mod" not in dotted:
            return dotted
        return ".".join(part for part in dotted.split(".") if part != "_orig_mod")

    def hidden_attributes(self, module: Any) -> dict[str, Any]:
        if not isinstance(module, torch.jit.ScriptModule):
            return {}
        attributes = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]
        plain = (bool, int, float, torch.Tensor)
        return {name: value for name, value in attributes if isinstance(value, plain)}

    def save(self, value: Any) -> Saved | None:
        return torch_saving.save(value)

    def stock(self, module: Any) -> Stock | None:
        found = torch_stock.describe(module)
        # The referee has the CPU's fused kernel, and CUDA's treats a small scale in another way.
        portable = found is not None and found.kind == "torch.fake_quantize"
        return found if self._device.type in (("cpu", "cuda") if portable else ("cpu",)) else None

    def forward_hooks(self, module: Any) -> tuple[list[Any], list[Any]]:
        before, after = (
            [h for h in hooks.values() if not getattr(h, "__module__", "").startswith("torch.")]
            for hooks in (module._forward_pre_hooks, module._forward_hooks)
        )
        return before, after

    def drop_forward_hooks(self) -> None:
        for module in self.root.modules():
            users = {id(hook) for hooks in self.forward_hooks(module) for hook in hooks}
            for hooks in (module._forward_pre_hooks, module._forward_hooks):
                for number in [number for number, hook in hooks.items() if id(hook) in users]:
                    del hooks[number]

    def dropout_rate(self, module: Any) -> float:
        return float(module.p) if type(module) is torch.nn.Dropout and module.training else 0.0

    def visiting(
        self, modules: dict[str, Any], visitor: Visitor
    ) -> contextlib.AbstractContextManager[None]:
        return torch_modules.visiting(modules, visitor)

    def on_made_up_values(self) -> contextlib.AbstractContextManager[Any]:
        return cuda.RefusingLikeACpu() if self._device.type == "cuda" else contextlib.nullcontext()

    def builds_graph(self) -> bool:
        return bool(torch.is_grad_enabled())

    def in_backward(self) -> bool:
        return places.in_backward()

    def running(self, gradients: bool) -> contextlib.AbstractContextManager[Any]:
        # Autocast keeps its casts of the weights, which an earlier run or step has outdated.
        torch.clear_autocast_cache()
        # The class takes effect as soon as it is made, and gives the old mode back at its exit.
        context: contextlib.AbstractContextManager[Any] = torch.set_grad_enabled(gradients)
        return context

    def autocast_epsilon(self) -> float:
        kind = self._device.type
        cast = torch.is_autocast_enabled(kind)
        return _epsilon_of(torch.get_autocast_dtype(kind)) if cast else 0.0

    def product_errors(self) -> dict[str, float]:
        return torch_precision.product_errors(self.root, self._device)

    def backward(self, outputs: list[Any], gradients: list[Any] | None = None) -> None:
        # Autocast is for forward passes only, and the user's may be around the whole check.
        with torch.autocast(self._device.type, enabled=False):
            torch.autograd.backward(outputs, gradients)

    def random_state(self) -> Any:
        if self._device.type == "cpu":
            return [torch.get_rng_state()]
        accelerator = torch.get_device_module(self._device.type)
        return [torch.get_rng_state(), accelerator.get_rng_state(self._device)]

    def set_random_state(self, state: Any) -> None:
        torch.set_rng_state(state[0])
        if len(state) > 1:
            torch.get_device_module(self._device.type).set_rng_state(state[1], self._device)

    def device(self) -> str:
        return str(self._device)

    def slots(self, optimizer: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        return _slots(optimizer, tensors, torch.Tensor)

    def plain_slots(self, optimizer: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        return _slots(optimizer, tensors, (int, float))

    def optimizer_settings(self, optimizer: Any) -> dict[str, Any]:
        return {
            name if number == 0 else f"{name} of group {number}": value
            for number, group in enumerate(getattr(optimizer, "param_groups", ()))
            for name, value in group.items()
            if name in ("lr", "momentum", "betas", "weight_decay")
        }

    def update_settings(self, optimizer: Any) -> list[tuple[dict[str, Any], list[Any]]]:
        names = ("lr", "momentum", "dampening", "betas", "alpha", "eps", "weight_decay")
        return [
            ({name: group[name] for name in names if name in group}, group["params"])
            for group in getattr(optimizer, "param_groups", ())
        ]

    def add_slot(
        self, optimizer: Any, parameter: Any, name: str, value: Any, dtype: str | None = None
    ) -> None:
        if dtype is not None:
            (group,) = (
                each for each in optimizer.param_groups if id(parameter) in map(id, each["params"])
            )
            # As load_state_dict places a count of steps.
            apart = name == "step" and not (group.get("fused") or group.get("capturable"))
            device = "cpu" if apart else parameter.device
            array = value
            if array.shape == parameter.shape or (parameter.is_complex() and array.ndim):
                own = parameter.dtype if parameter.is_complex() else getattr(torch, dtype)
                value = torch.empty_like(parameter, dtype=own, device=device)
            else:
                value = torch.empty(array.shape, dtype=getattr(torch, dtype), device=device)
            self.assign(value, array)
        optimizer.state[parameter][name] = value

    def frozen_state(self) -> dict[str, Array]:
        state = {}
        for path, module in self.modules().items():
            home = type(module).__module__
            if not (home.startswith("torch.ao.nn") and ".quantized" in home):
                continue
            for name in ("scale", "zero_point", "weight", "bias"):
                if name not in module._buffers and name not in module._parameters:
                    value = getattr(module, name, None)
                    if isinstance(value := value() if callable(value) else value, (int, float)):
                        state[f"{path}/{name}"] = np.array(value)
                    elif self.is_tensor(value):
                        state[f"{path}/{name}"] = self.to_array(value)
        return state

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def epsilon(self, tensor: Any) -> float:
        return _epsilon_of(tensor.dtype)

    def memory(self, tensor: Any) -> int:
        dense = tensor.layout == torch.strided and not tensor.is_nested
        dense = dense and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        return int(tensor.untyped_storage()._cdata) if dense else id(tensor)

    def level(self, tensor: Any) -> float:
        if not tensor.is_quantized:
            return 0.0
        if tensor.qscheme() == torch.per_tensor_affine:
            return float(tensor.q_scale())
        return float(tensor.q_per_channel_scales().max())

    def needs_gradient(self, tensor: Any) -> bool:
        return bool(tensor.requires_grad)

    def to_array(self, tensor: Any) -> Array:
        tensor = tensor.detach()
        if tensor.is_quantized:
            tensor = tensor.dequantize()
        elif tensor.is_complex():
            tensor = torch.view_as_real(tensor.resolve_conj())
        elif tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        if tensor.is_floating_point():
            # NumPy asks for huge pages, which fill several times as fast.
            array = np.empty(tensor.shape, "f8" if tensor.dtype == torch.float64 else "f4")
            torch.from_numpy(array).copy_(tensor)
            return array
        # numpy() on the tensor itself would make its storage refuse resize_() for ever.
        return np.asarray(tensor.to("cpu", copy=True).contiguous().numpy())

    def to_bits(self, tensor: Any) -> Array:
        if tensor.dtype is not torch.bfloat16 or tensor.layout is not torch.strided:
            return self.to_array(tensor)
        array = np.empty(tensor.shape, np.int16)
        torch.from_numpy(array).view(torch.bfloat16).copy_(tensor.detach())
        return array

    def peek(self, tensor: Any) -> Array:
        tensor = tensor.detach()
        form = type(tensor), tensor.device.type, tensor.dtype, tensor.layout
        if form != (torch.Tensor, "cpu", torch.float32, torch.strided) or (
            tensor.numel() < _SMALL or not tensor.is_contiguous() or tensor.is_neg()
        ):
            return self.to_array(tensor)
        view = np.from_dlpack(tensor).view()
        view.flags.writeable = False
        return view

    def from_array(self, array: Array, like: Any = None) -> Any:
        if like is None:
            return torch.from_numpy(np.array(array)).to(self._device)
        if like.is_quantized:
            return _quantized_like(self.from_array(array), like)
        tensor = torch.empty_like(like if like.layout == torch.strided else like.to_dense())
        self.assign(tensor, array)
        # A hook must give a gradient back in the layout that it came in.
        return tensor.to_sparse(like.sparse_dim()) if like.is_sparse else tensor

    def assign(self, tensor: Any, array: Array) -> None:
        source = torch.from_numpy(np.require(array, requirements="CW"))
        if tensor.is_complex():
            source = torch.view_as_complex(source)
        if tensor.numel() == source.numel():
            tensor.data.copy_(source.reshape(tensor.shape))
        else:
            tensor.data = source.to(tensor, copy=True)

    def version(self, tensor: Any) -> int:
        return 0 if tensor.is_inference() else int(tensor._version)

    def write_back(self, original: Any, changed: Any) -> None:
        (original.data if original.is_leaf and original.requires_grad else original).copy_(changed)

    def copy_of_inputs(self, batch: Any) -> Any:
        return batches.copied(batch, self._device, None, set(), arrays=True)

    @contextlib.contextmanager
    def in_float32(self, module: Any) -> Iterator[None]:
        state = [*module.parameters(), *module.buffers()]
        halves = [(each, each.data) for each in state if self.epsilon(each) > FLOAT32_EPSILON]
        try:
            for tensor, data in halves:
                tensor.data = data.float()
            yield
        finally:
            for tensor, data in halves:
                tensor.data = data

    def cast(self, tensor: Any, like: Any) -> Any:
        return tensor.to(like.dtype)
