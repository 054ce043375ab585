"""What PyTorch's objects hold outside their Python attributes, and how to put it back."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch

from qparity._frameworks.side import Saved

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
# All that they hold is in their attributes.
_PLAIN = (
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.distributions.Distribution,
)


def save(value: Any) -> Saved | None:
    if isinstance(value, torch.Tensor):
        return _tensor(value)
    if isinstance(value, torch.UntypedStorage):
        return _storage(value)
    if isinstance(value, torch.Generator):
        return Saved(functools.partial(value.set_state, value.get_state()))
    if isinstance(value, torch.jit.ScriptModule):
        return _script(value)
    if isinstance(value, torch.fx.GraphModule):
        return _graph(value)
    if isinstance(value, torch.nn.parallel.DistributedDataParallel):
        return _ddp(value)
    if isinstance(value, torch.nn.Module):
        # Autocast would go on using its casts of the trained weights.
        return Saved(torch.clear_autocast_cache)
    return Saved() if isinstance(value, _PLAIN) else None


def _storage(storage: Any) -> Saved:
    """As bytes, which serve every type and stride, and all the tensors that share them."""

    def view() -> Any:
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    saved = view().to("cpu", copy=True)

    def restore() -> None:
        if storage.nbytes() != len(saved):
            storage.resize_(len(saved))
        # Memory that was mapped from a file may be read-only.
        if not torch.equal(view().cpu(), saved):
            view().copy_(saved)

    return Saved(restore)


def _place(tensor: Any) -> tuple[Any, ...]:
    memory = tensor.untyped_storage()._cdata, tensor.storage_offset()
    return *memory, tensor.dtype, tensor.shape, tensor.stride()


def _tensor(tensor: Any) -> Saved:
    leaf, trained = tensor.is_leaf, tensor.requires_grad
    gradient = tensor.grad if leaf else None
    hooks = {name: getattr(tensor, name) for name in _HOOKS}
    # A subclass that wraps other tensors has its values in its attributes.
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    data = None if wraps or tensor.is_meta else tensor.data
    dense = data is not None and tensor.layout == torch.strided and not tensor.is_nested
    if data is not None and not dense:
        data = data.clone()

    def restore() -> None:
        with torch.inference_mode(tensor.is_inference()):
            if leaf and not tensor.is_leaf:
                tensor.detach_()
            if data is not None and (not dense or _place(tensor) != _place(data)):
                tensor.data = data
            if leaf:
                tensor.requires_grad_(trained)
                tensor.grad = gradient
        for name, table in hooks.items():
            if table is None and getattr(tensor, name) is not None:
                getattr(tensor, name).clear()
        if hooks["_backward_hooks"] is None and tensor._backward_hooks is not None:
            tensor._backward_hooks = None

    return Saved(restore, [gradient, *hooks.values(), tensor.untyped_storage() if dense else None])


def _ddp(module: Any) -> Saved:
    """Its reducer cannot be taken back, so these flags have to stay in step with that."""
    flags = ("_has_rebuilt_buckets", "_static_graph_delay_allreduce_enqueued", "_lazy_init_ran")
    latest: dict[str, Any] = {}

    def note() -> None:
        latest.update({name: vars(module)[name] for name in flags if name in vars(module)})

    return Saved(lambda: vars(module).update(latest), before=note)


def _script(module: Any) -> Saved:
    found = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]
    attributes = {
        name: each
        for name, each in found
        if not isinstance(each, (torch.ScriptModule, torch.ScriptObject))
    }

    def restore() -> None:
        for name, each in attributes.items():
            module._c.setattr(name, each)

    return Saved(restore, [*attributes.values(), *module.children()])


def _graph(module: Any) -> Saved:
    """An exported model changes its mode by rewriting its graph."""
    graph, text = copy.deepcopy(module.graph), str(module.graph)
    forward = type(module).forward

    def restore() -> None:
        if str(module.graph) != text:
            module.graph = graph
        # The code is kept in the module's class, and may be that of a graph that has been dropped.
        if type(module).forward is not forward:
            module.recompile()

    return Saved(restore)
