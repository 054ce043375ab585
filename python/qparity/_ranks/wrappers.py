"""What DDP, FSDP2 and tensor parallelism have made of a model."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._composable.replicate import DDP as Replicated
from torch.distributed._composable.replicate import replicate
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from qparity._aten.placements import is_dtensor
from qparity._frameworks.side import Side, Stock
from qparity._frameworks.torch_side import TorchSide


@dataclasses.dataclass
class Spread:
    rank: int
    # The ranks that train the model together.
    ranks: set[int]
    # Those among them that share each example with this one, under tensor parallelism.
    peers: set[int]
    sharded: bool


def spread_of(model: Any) -> Spread | None:
    """None for a plain model."""
    if not isinstance(model, torch.nn.Module):
        return None
    rank = dist.get_rank()
    found = Spread(rank, {rank}, {rank}, False)
    # The ranks that FSDP or DDP average over.
    averaged: set[int] = set()
    tensors = [*model.parameters(), *model.buffers()]
    for module in model.modules():
        if isinstance(module, (DistributedDataParallel, FullyShardedDataParallel)):
            averaged.update(dist.get_process_group_ranks(module.process_group))
        if _is_replicated(module):
            averaged.update(_replicas(module))
        for group in _parameter_groups(module):
            averaged.update(group.mesh_info.mesh.mesh.flatten().tolist())
            tensors += [each.sharded_param for each in group.fsdp_params]
    for mesh in {each.device_mesh for each in tensors if is_dtensor(each)}:
        found.sharded = True
        found.ranks.update(mesh.mesh.flatten().tolist())
        axes = (dist.get_process_group_ranks(each) for each in mesh.get_all_groups())
        place = zip(axes, mesh.get_coordinate(), strict=True)
        line = tuple(at if averaged.issuperset(axis) else slice(None) for axis, at in place)
        found.peers.update(mesh.mesh[line].flatten().tolist())
    found.ranks |= averaged
    return found if found.sharded or len(found.ranks) > 1 else None


def _is_replicated(module: Any) -> bool:
    return isinstance(module, Replicated)


def _replicas(module: Any) -> list[int]:
    """`replicate` makes its DDP in the first forward pass."""
    state = replicate.state(module)
    group = state._init_kwargs.get("process_group")
    if state.has_initialized:
        group = state._ddp.process_group
    elif (mesh := state._init_kwargs.get("device_mesh")) is not None:
        group = mesh.get_group(0)
    return list(dist.get_process_group_ranks(group or dist.group.WORLD))


def _parameter_groups(module: Any) -> list[Any]:
    if not isinstance(module, FSDPModule):
        return []
    state = module._get_fsdp_state()
    # Newer releases give a module several.
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [each for each in groups if each is not None]


def why_unsupported(reference: Spread | None, candidate: Spread, sides: list[Side]) -> str:
    if reference is not None:
        return "the reference is distributed; give a plain model, and that one as the candidate"
    if any(isinstance(each, FullyShardedDataParallel) for each in sides[1].model.modules()):
        return "the candidate uses FullyShardedDataParallel; shard it with fully_shard"
    if candidate.sharded and any(map(_is_replicated, sides[1].model.modules())):
        return "replicate() takes the place of the candidate's DTensors; use fully_shard for it"
    if not all(each.eager and each.framework == "torch" for each in sides):
        return (
            "a distributed candidate and its reference must be eager PyTorch models; check what is "
            "compiled in one process"
        )
    if len(candidate.ranks) < dist.get_world_size():
        return "the candidate is spread over only some of the ranks; start as many as it uses"
    return ""


def reshard(model: Any) -> None:
    """After a forward pass alone, FSDP keeps the root's gathered weights in place of its shards."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def abandon_step(model: Any) -> None:
    """After an error the wrappers still wait for the rest of the step, and refuse any other."""
    for ddp in _ddps(model):
        if not ddp.static_graph:
            ddp.reducer._reset_state()
    for module in model.modules():
        if isinstance(module, FSDPModule):
            _abandon_fsdp(module)


def renew_static_graphs(model: Any) -> None:
    """After an error such reducers cannot be brought into step again. Each DDP gets a new one, as
    when it is unpickled, which needs no other rank."""
    for ddp in (each for each in _ddps(model) if each.static_graph):
        hook = ddp._get_ddp_logging_data().get("comm_hook")
        ddp._remove_autograd_hooks()
        parameters, sparse = ddp._build_params_for_reducer()
        names = ddp._build_debug_param_to_name_mapping(parameters)
        ddp._ddp_init_helper(parameters, sparse, names, True)
        ddp.reducer._set_static_graph()
        ddp._static_graph_delay_allreduce_enqueued = ddp._has_rebuilt_buckets = False
        for function, state in ddp._comm_hooks:
            dist._register_comm_hook(ddp.reducer, state, function)
        for kind in dist.BuiltinCommHookType.__members__.values():
            if str(kind) == hook:
                ddp._register_builtin_comm_hook(kind)


def _ddps(model: Any) -> list[Any]:
    found = (
        getattr(replicate.state(each), "_ddp", None) if _is_replicated(each) else each
        for each in model.modules()
    )
    return [each for each in found if isinstance(each, DistributedDataParallel)]


def _abandon_fsdp(module: Any) -> None:
    state = module._get_fsdp_state()
    if hasattr(module, "reset_iter_state"):
        if state._is_root:
            module.reset_iter_state()
        return
    # What that does, for the releases without it.
    state._training_state = idle = type(state._training_state).IDLE
    state._state_ctx.iter_forward_root = None
    state._state_ctx.post_backward_final_callback_queued = False
    getattr(state._comm_ctx, "post_forward_order", []).clear()
    for group in _parameter_groups(module):
        group._training_state, group._all_gather_result = idle, None
        group._post_forward_indices.clear()
        for each in group.fsdp_params:
            each.unsharded_accumulated_grad = None
            if hasattr(each, "_unsharded_param"):
                each._unsharded_param.grad = None


class RankSide(TorchSide):
    """A side on one rank. Its parameters are the shards, even while FSDP has put the gathered
    weights in their place."""

    def __init__(self, model: Any, name: str) -> None:
        self._shards: dict[str, Any] = {}
        reshard(model)
        super().__init__(model, name)
        managed = {
            id(each.sharded_param)
            for module in model.modules()
            for group in _parameter_groups(module)
            for each in group.fsdp_params
        }
        self._shards = {key: each for key, each in self.tensors().items() if id(each) in managed}

    def plain_path(self, dotted: str) -> str:
        parts = super().plain_path(dotted).split(".")
        return ".".join(each for each in parts if each != "_checkpoint_wrapped_module")

    def tensors(self) -> dict[str, Any]:
        return super().tensors() | self._shards

    def stock(self, module: Any) -> Stock | None:
        """The referee would need a quantizer's whole input."""
        return None
