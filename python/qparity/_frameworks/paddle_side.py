"""A Paddle model, in dygraph mode or under paddle.jit."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import paddle

from qparity._arrays import Array
from qparity._frameworks import paddle_saving
from qparity._frameworks.side import Saved, Side, Stock, Visitor
from qparity._keys import escaped, map_outputs

_EPSILONS = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}
_MOVING = ("state", "accum", "scale")
# By class: the kind, its state, and the attribute that holds each setting.
_STOCK: dict[str, tuple[str, tuple[str, ...], dict[str, str]]] = {
    "FakeQuantMovingAverageAbsMax": (
        "moving_average_abs_max",
        _MOVING,
        {"bits": "_quant_bits", "rate": "_moving_rate"},
    ),
    "FakeQuanterWithAbsMaxObserverLayer": (
        "moving_average_abs_max",
        _MOVING,
        {"bits": "_bit_length", "rate": "_moving_rate"},
    ),
    "FakeQuantAbsMax": ("abs_max", ("scale",), {"bits": "_quant_bits"}),
    "FakeQuantChannelWiseAbsMax": (
        "channel_wise_abs_max",
        ("scale",),
        {"bits": "_quant_bits", "axis": "_quant_axis"},
    ),
    "MovingAverageAbsMaxScale": ("output_scale", _MOVING, {"rate": "_moving_rate"}),
}


def _type_name(tensor: Any) -> str:
    return str(tensor.dtype).rpartition(".")[2].lower()


def _is_static(layer: Any) -> bool:
    return any(each.__name__ == "StaticFunction" for each in type(layer.forward).__mro__)


def dygraph_only() -> contextlib.AbstractContextManager[Any]:
    translator = paddle.jit.dy2static.program_translator.ProgramTranslator()
    return mock.patch.object(translator, "enable_to_static", False)


def nothing_made_static(name: str) -> str:
    return (
        f"paddle.jit.to_static ran no static graph for the {name}, so dygraph would be "
        "compared with dygraph; pass full_graph=True, and leave enable_to_static on"
    )


class PaddleSide(Side):
    framework = "paddle"

    def __init__(self, model: Any, name: str) -> None:
        super().__init__(model, name)
        if isinstance(model, paddle.DataParallel):
            self.root = model._layers
        loaded = hasattr(self.root, "program")  # From paddle.jit.load.
        self.eager = not (loaded or any(map(_is_static, self.modules().values())))
        self.tappable = self.shows_hooks = self.has_names = not loaded
        places = (each.place for each in self.tensors().values())
        self._place = next(places, None)

    def named_modules(self) -> Iterator[tuple[str, Any]]:
        yield from self.root.named_sublayers(include_self=True)

    def tensors(self) -> dict[str, Any]:
        """As Paddle lists them, in one walk through the layers."""
        layers = self.modules().items()
        found: dict[int, tuple[str, Any]] = {}
        for table in ("_parameters", "_buffers"):
            for path, layer in layers:
                for name, tensor in getattr(layer, table).items():
                    if tensor is not None:
                        found.setdefault(id(tensor), (f"{path}/{escaped(name)}", tensor))
        return dict(found.values())

    def origins(self) -> dict[str, tuple[str, int]]:
        # Paddle names a tensor after its layer's class, with a counter: `linear_3.w_0`.
        names = {key: each.name.partition("_deepcopy")[0] for key, each in self.tensors().items()}
        return {
            key: (found[1] + found[3], int(found[2]))
            for key, name in names.items()
            if (found := re.fullmatch(r"(.*?)_(\d+)((?:\..*)?)", name))
        }

    def save(self, value: Any) -> Saved | None:
        return paddle_saving.save(value)

    def stock(self, module: Any) -> Stock | None:
        classes = [each for each in type(module).__mro__ if each.__module__.startswith("paddle.")]
        if not classes or classes[0].__name__ not in _STOCK or "cpu" not in self.device():
            return None
        kind, state, attributes = _STOCK[classes[0].__name__]
        settings = {name: getattr(module, each) for name, each in attributes.items()}
        unmodified = (
            type(module) is classes[0]
            and not any(self.forward_hooks(module))
            and "forward" not in vars(module)
            and getattr(module, "_reduce_type", None) is None
        )
        return Stock(f"paddle.{kind}", settings, {name: f"_{name}" for name in state}, unmodified)

    def forward_hooks(self, module: Any) -> tuple[list[Any], list[Any]]:
        return [*module._forward_pre_hooks.values()], [*module._forward_post_hooks.values()]

    def drop_forward_hooks(self) -> None:
        for module in self.modules().values():
            module._forward_pre_hooks.clear()
            module._forward_post_hooks.clear()

    def dropout_rate(self, module: Any) -> float:
        if type(module) is not paddle.nn.Dropout or not module.training:
            return 0.0
        return float(module.p) if module.axis is None and module.mode == "upscale_in_train" else 0.0

    @contextlib.contextmanager
    def visiting(self, modules: dict[str, Any], visitor: Visitor) -> Iterator[None]:
        def leave(path: str, module: Any, args: Any, output: Any) -> Any:
            return visitor.leave(path, module, output)

        with contextlib.ExitStack() as stack:
            for path, module in modules.items():
                enter = functools.partial(visitor.enter, path)
                before = module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                stack.callback(before.remove)
                after = module.register_forward_post_hook(functools.partial(leave, path))
                stack.callback(after.remove)
            yield

    def why_unseen(self) -> str:
        if "cpu" in self.device():
            return ""
        return (
            f"the {self.name} is on {self.device()}, and Paddle's calls can be judged on the CPU "
            "only; call paddle.set_device('cpu') before you build it"
        )

    def running(self, gradients: bool) -> contextlib.AbstractContextManager[Any]:
        context: contextlib.AbstractContextManager[Any] = paddle.set_grad_enabled(gradients)
        return context

    def backward(self, outputs: list[Any], gradients: list[Any] | None = None) -> None:
        paddle.autograd.backward(outputs, gradients)

    def random_state(self) -> Any:
        return paddle.get_rng_state()

    def set_random_state(self, state: Any) -> None:
        paddle.set_rng_state(state)

    def device(self) -> str:
        return str(self._place or paddle.get_device())

    def slots(self, optimizer: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        return {
            f"{key}.{name}": by_parameter[tensor.name]
            for key, tensor in tensors.items()
            for name, by_parameter in getattr(optimizer, "_accumulators", {}).items()
            if tensor.name in by_parameter
        }

    def optimizer_settings(self, optimizer: Any) -> dict[str, Any]:
        return {"lr": optimizer.get_lr()} if hasattr(optimizer, "get_lr") else {}

    def update_settings(self, optimizer: Any) -> list[tuple[dict[str, Any], list[Any]]]:
        names = ("momentum", "beta1", "beta2", "epsilon", "weight_decay")
        own = {name: getattr(optimizer, f"_{name}", None) for name in names}
        numbers = {name: x for name, x in own.items() if isinstance(x, (int, float))}
        settings = self.optimizer_settings(optimizer) | numbers
        return [(settings, list(self.root.parameters()))] if settings else []

    def add_slot(
        self, optimizer: Any, parameter: Any, name: str, value: Any, dtype: str | None = None
    ) -> None:
        optimizer._accumulators[name][parameter.name] = self.from_array(value).astype(dtype)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, paddle.Tensor)

    def epsilon(self, tensor: Any) -> float:
        return _EPSILONS.get(_type_name(tensor), 0.0)

    def needs_gradient(self, tensor: Any) -> bool:
        # A quantizer's state loses its stop_gradient to the op that updates it.
        return not tensor.stop_gradient and (tensor.is_leaf or not tensor.persistable)

    def to_array(self, tensor: Any) -> Array:
        if not tensor._is_initialized():
            return np.zeros(0, np.float32)
        if _type_name(tensor) in ("float16", "bfloat16"):
            tensor = tensor.detach().astype("float32")
        array = np.asarray(tensor.numpy(), order="C")
        return np.stack([array.real, array.imag], axis=-1) if tensor.is_complex() else array

    def from_array(self, array: Array, like: Any = None) -> Any:
        if like is None:
            return paddle.to_tensor(np.asarray(array, order="C"), place=self._place)
        tensor = paddle.to_tensor(np.asarray(array, order="C"), place=like.place)
        if like.is_complex():
            tensor = paddle.as_complex(tensor)
        return tensor.astype(like.dtype).reshape(like.shape)

    def assign(self, tensor: Any, array: Array) -> None:
        with paddle.no_grad():
            if array.size == np.prod(tensor.shape) * (2 if tensor.is_complex() else 1):
                tensor.detach().copy_(self.from_array(array, tensor), True)
            else:
                self.from_array(array).astype(tensor.dtype)._share_buffer_to(tensor)

    def copy_of_inputs(self, batch: Any) -> Any:
        def copied(_: str, value: Any) -> Any:
            if not self.is_tensor(value):
                return value
            copy = value.detach().clone()
            copy.stop_gradient = value.stop_gradient
            return copy

        return map_outputs(copied, dict(batch) if isinstance(batch, dict) else batch)

    def cast(self, tensor: Any, like: Any) -> Any:
        return tensor.astype(like.dtype)
