"""What Paddle's tensors hold outside their Python attributes, and how to put it back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from qparity._frameworks.side import Saved


def save(value: Any) -> Saved | None:
    if isinstance(value, paddle.Tensor):
        return _tensor(value)
    if isinstance(value, paddle.nn.Layer):
        # A layer's train() and eval() also set the mode of the whole process.
        tracer = paddle.base.framework._dygraph_tracer()
        # A program that is built meanwhile would keep what before_step has set.
        cache = getattr(value.forward, "_program_cache", None)
        mode = tracer.train_mode if tracer._train_mode else tracer.eval_mode
        return Saved(mode, [] if cache is None else [vars(cache)])
    return None


def _values(tensor: Any) -> Callable[[Any], None]:
    """Gives a way to hand a tensor this one's memory, with the values that it has at present."""
    if not tensor._is_initialized():
        return lambda target: target._clear_data() if target._is_initialized() else None
    saved = tensor.detach().clone()
    if not tensor.is_dense():
        return lambda target: target.copy_(saved, True)
    memory = type(tensor.get_tensor())()
    memory._share_data_with(tensor.get_tensor())

    def put(target: Any) -> None:
        target.get_tensor()._share_data_with(memory)
        # Through another tensor, since copy_ gives a view new memory.
        alias = paddle.to_tensor(0)
        alias.get_tensor()._share_data_with(memory)
        if alias.is_contiguous():
            alias.copy_(saved, True)
        else:
            alias[...] = saved

    return put


def _next_hook(tensor: Any) -> int:
    """Hooks cannot be listed, but they are numbered in order."""
    number = tensor._register_grad_hook(lambda gradient: gradient)
    tensor._remove_grad_hook(number)
    return int(number)


def _tensor(tensor: Any) -> Saved:
    leaf, stopped = tensor.is_leaf, tensor.stop_gradient
    put_values = _values(tensor)
    gradient = tensor.grad if leaf else None
    # Paddle frees a gradient's memory in place.
    kept = None if gradient is None else (gradient.clone(), _values(gradient))
    first_hook = _next_hook(tensor) if leaf and not stopped else None

    def restore() -> None:
        with paddle.no_grad():
            put_values(tensor)
            if not leaf:
                return
            # A quantizer's op makes its state part of the graph.
            if not tensor.is_leaf:
                tensor.detach_()
            tensor.stop_gradient = False
            if kept is not None:
                tensor.grad = kept[0]
                kept[1](tensor.grad)
            elif tensor.grad is not None:
                tensor.clear_gradient(False)
            for number in () if first_hook is None else range(first_hook, _next_hook(tensor)):
                tensor._remove_grad_hook(number)
            tensor.stop_gradient = stopped

    return Saved(restore)
