"""A QAT model under DDP, FSDP2 and tensor parallelism, sound and with planted faults. Each case
gives check's arguments for the rank that calls it."""

import contextlib
import copy
import functools
import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP


def local(x):
    return x.to_local() if isinstance(x, DTensor) else x


class Quantizer(nn.Module):
    """A moving average of the largest magnitude, and a straight-through gradient."""

    def __init__(self):
        super().__init__()
        self.synchronized, self.rounding, self.gain, self.error = False, torch.round, 1.0, 1.0
        self.register_buffer("scale", torch.tensor(0.05))

    def forward(self, x):
        if self.training:
            largest = local(x).detach().abs().max()
            if self.synchronized:
                dist.all_reduce(largest, dist.ReduceOp.MAX)
            local(self.scale).mul_(0.5).add_(largest / 62)
        scale = local(self.scale).to(x.dtype, copy=True)
        if isinstance(x, DTensor):
            scale = DTensor.from_local(scale, x.device_mesh, [Replicate()] * x.device_mesh.ndim)
        rounded = self.rounding(x / scale).clamp(-31, 31) * scale
        if self.error != 1:
            rounded = rounded * self.error
        passed = x if self.gain == 1 else x * self.gain
        return rounded.detach() + (passed - passed.detach())


class QLinear(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.input_quant, self.weight_quant = Quantizer(), Quantizer()

    def forward(self, x):
        return F.linear(self.input_quant(x), self.weight_quant(self.weight), self.bias)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Linear(12, 16), nn.LayerNorm(16)
        self.up, self.act, self.down = QLinear(16, 32), nn.GELU(), QLinear(32, 16)
        # Five rows make uneven shards, and an empty one on four ranks.
        self.drop, self.head = nn.Dropout(0.25), QLinear(16, 5)

    def forward(self, x):
        x = self.stem(x)
        x = x + self.drop(self.down(self.act(self.up(self.norm(x)))))
        return self.head(x)


def twins(make=Net):
    torch.manual_seed(0)
    reference = make()
    candidate = copy.deepcopy(reference)
    for module in candidate.modules():
        if isinstance(module, Quantizer):
            module.synchronized = True
    return reference, candidate


def data(seed, size=6, steps=3):
    random = torch.Generator().manual_seed(seed)
    return [
        (
            torch.randn(size, 12, generator=random),
            torch.randint(5, (size,), generator=random),
        )
        for _ in range(steps)
    ]


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


@functools.cache
def mesh(*shape):
    names = ("data", "tensor")[: len(shape)] if shape else None
    return init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=names)


def fsdp(model, on=None, **options):
    for each in (model.up, model.down, model):
        fully_shard(each, mesh=on or mesh(), **options)
    return model


class Rowwise(RowwiseParallel):
    """PyTorch's takes every submodule for a linear layer."""

    def _partition_linear_fn(self, name, module, mesh):
        if isinstance(module, nn.Linear):
            super()._partition_linear_fn(name, module, mesh)


def tp(model, on=None, down=None):
    plan = {"up": ColwiseParallel(), "down": down or Rowwise()}
    return parallelize_module(model, on or mesh(), plan)


WRAPPERS = {"ddp": DDP, "fsdp": fsdp, "tp": tp}


def arguments(kind, plant=None, after=None, wrap=None, seed=None, dtype=torch.float32, **options):
    """`plant` changes the candidate before it is wrapped, and `after` changes the wrapped one."""
    reference, candidate = (each.to(dtype) for each in twins())
    if plant:
        plant(candidate)
    candidate = (wrap or WRAPPERS[kind])(candidate)
    if after:
        after(candidate)
    if seed is None:
        seed = 0 if kind == "tp" else dist.get_rank()
    torch.manual_seed(seed)
    defaults = {
        "batches": [(x.to(dtype), target) for x, target in data(seed)],
        "optimizer": lambda params: torch.optim.AdamW(params, lr=0.01),
        "before_step": lambda model, step: model.train(step != 1),
    }
    if "step" not in options:
        defaults["loss"] = F.cross_entropy
    return {"reference": reference, "candidate": candidate, **defaults, **options}


def setting(path, name, value, only_last=True):
    def plant(model):
        if is_last() or not only_last:
            setattr(model.get_submodule(path), name, value)

    return plant


def unsynchronized(path):
    return setting(path, "synchronized", False, only_last=False)


def summing(model):
    def hook(group, bucket):
        bucket.buffer().mul_(dist.get_world_size())
        return allreduce_hook(group, bucket)

    model.register_comm_hook(None, hook)


def undivided(model):
    model.down.set_force_sum_reduction_for_comms(True)
    model.down.set_gradient_divide_factor(1)


def accumulating(model, optimizer, batch, syncs=True):
    """Two micro-batches, clipped."""
    optimizer.zero_grad()
    for number, (x, target) in enumerate(zip(*(each.chunk(2) for each in batch), strict=True)):
        alone = isinstance(model, DDP) and not (number and syncs)
        if hasattr(model, "set_requires_gradient_sync"):
            model.set_requires_gradient_sync(number == 1)
        with model.no_sync() if alone else contextlib.nullcontext():
            loss = F.cross_entropy(model(x), target) / 2
            loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    return loss.item()


class Unreduced(Rowwise):
    @staticmethod
    def _prepare_output_fn(layouts, local, module, outputs, mesh):
        return outputs.to_local()


def raising(model):
    def hook(module, args):
        if is_last():
            raise KeyError("planted")

    model.act.register_forward_pre_hook(hook)


def raising_in_backward(model):
    """In the second pass, once the reducer has learnt the graph."""
    passes = itertools.count()

    def fail(gradient):
        if is_last():
            raise KeyError("planted")

    def hook(module, args):
        if module.training and next(passes) == 1:
            args[0].register_hook(fail)

    model.act.register_forward_pre_hook(hook)


def ignoring(name):
    return lambda model: DDP._set_params_and_buffers_to_ignore_for_model(model, [name])


def by_count_over_all(output, target):
    count = torch.tensor(float(len(target)))
    dist.all_reduce(count)
    return F.cross_entropy(output, target, reduction="sum") / count * dist.get_world_size()


def unequal():
    return data(dist.get_rank(), size=3 if is_last() else 7)


def checkpointing(model):
    model.norm = checkpoint_wrapper(model.norm)


def two_ways(model):
    return fsdp(tp(model, mesh(2, 2)["tensor"]), mesh(2, 2)["data"])


def failing_batches():
    """The last rank loads each batch, and sends it to the others."""
    for number, (x, target) in enumerate(data(0)):
        if number and is_last():
            raise OSError("planted")
        dist.broadcast(x, dist.get_world_size() - 1)
        yield x, target


def calibrated_apart():
    """On both sides, so that each rank's two models are alike."""
    given = arguments("fsdp")
    for side in ("reference", "candidate"):
        given[side].down.input_quant.scale.add_(dist.get_rank() / 100)
    return given


def averaging_observers():
    """Both sides have the same code, whose mean over the ranks does the reference no harm."""

    def hook(module, args, output):
        total = output.detach().mean()
        dist.all_reduce(total)
        module.mean.copy_(total / dist.get_world_size())

    def plant(model):
        model.act.register_buffer("mean", torch.zeros(()))
        model.act.register_forward_hook(hook)

    given = arguments("ddp", plant)
    plant(given["reference"])
    return given


def failing_loss(output, target):
    if is_last():
        raise KeyError("planted")
    return F.cross_entropy(output, target)


def unwrapped(plant=None, both=False):
    """Every rank has the same batches, on which no observer needs the others."""
    given = arguments("ddp", plant, wrap=lambda model: model, seed=0)
    return given | {"reference": copy.deepcopy(given["candidate"])} if both else given


def unsynchronized_all(model):
    for module in model.modules():
        module.synchronized = False


def asynchronous(early, wrapped=True):
    """Both sides keep a maximum over the ranks, and the candidate may read it too soon."""

    def hook(module, args, output, early=False):
        tops = output.detach().amax().repeat(2)
        work = dist.all_reduce(tops[0], dist.ReduceOp.MAX, async_op=True)
        tops[1].zero_()
        if early == "sends":
            dist.broadcast(tops[0], 0)
        if early is not True:
            work.wait()
        module.top.copy_(tops[0])
        work.wait()

    def plant(model, early=False):
        model.act.register_buffer("top", torch.zeros(()))
        model.act.register_forward_hook(functools.partial(hook, early=early))

    given = arguments("ddp") if wrapped else unwrapped(both=True)
    plant(given["reference"])
    plant(getattr(given["candidate"], "module", given["candidate"]), early)
    return given


def static(model):
    model = DDP(model, static_graph=True)
    summing(model)
    return model


def overwriting(both):
    given = arguments("ddp")
    stems = given["reference"].stem, given["candidate"].module.stem
    stems[0].register_forward_pre_hook(lambda _, args: args[0].mul_(2) if both else args[0] * 2)
    stems[1].register_forward_pre_hook(lambda _, args: args[0].mul_(2))
    return given


CASES = {}
for each in WRAPPERS:
    case = functools.partial(functools.partial, arguments, each)
    CASES |= {
        f"{each}": case(),
        f"{each} bfloat16": case(dtype=torch.bfloat16),
        f"{each} observer": case(unsynchronized("down.input_quant")),
        f"{each} floor": case(setting("up.input_quant", "rounding", torch.floor)),
        f"{each} weight gradient": case(setting("up.weight_quant", "gain", 1.001)),
        f"{each} raises": case(raising),
    }
CASES |= {
    "ddp summed": lambda: arguments("ddp", after=summing),
    "ddp bucket views": lambda: arguments(
        "ddp",
        wrap=functools.partial(DDP, gradient_as_bucket_view=True, find_unused_parameters=True),
    ),
    "ddp static graph": lambda: arguments("ddp", wrap=functools.partial(DDP, static_graph=True)),
    "ddp static graph raises": lambda: arguments("ddp", raising, wrap=static),
    "ddp static graph raises later": lambda: arguments(
        "ddp", raising_in_backward, wrap=functools.partial(DDP, static_graph=True)
    ),
    "by hand": unwrapped,
    "by hand on both sides": lambda: unwrapped(both=True),
    "by hand races": lambda: asynchronous(early=True, wrapped=False),
    "each alone": lambda: unwrapped(unsynchronized_all),
    "ddp on both sides": lambda: arguments("ddp", reference=DDP(twins()[1])),
    "ddp races": lambda: asynchronous(early=True),
    "ddp sends too soon": lambda: asynchronous(early="sends"),
    "ddp waits": lambda: asynchronous(early=False),
    "ddp overwrites": lambda: overwriting(both=False),
    "ddp overwrites on both sides": lambda: overwriting(both=True),
    "ddp other shapes": lambda: arguments(
        "ddp", batches=[(torch.ones(2, 1 + is_last(), 12), None)], loss=lambda y, _: y.mean()
    ),
    "replicate": lambda: arguments("ddp", wrap=replicate),
    "replicate observer": lambda: arguments(
        "ddp", unsynchronized("down.input_quant"), wrap=replicate
    ),
    "calibrated apart": calibrated_apart,
    "ddp rate by rank": lambda: arguments(
        "ddp", optimizer=lambda params: torch.optim.SGD(params, 0.1 + dist.get_rank() / 100)
    ),
    "ddp shared sum": lambda: arguments("ddp", loss=by_count_over_all),
    "ddp shared mean": averaging_observers,
    "ddp loss fails": lambda: arguments("ddp", loss=(F.cross_entropy, failing_loss)),
    "ddp bfloat16 slight": lambda: arguments(
        "ddp", setting("down.input_quant", "error", 1 + 1e-4), dtype=torch.bfloat16
    ),
    "ddp ignored": lambda: arguments("ddp", ignoring("up.bias")),
    "ddp accumulates": lambda: arguments("ddp", step=accumulating, before_step=None),
    "ddp never syncs": lambda: arguments(
        "ddp", step=functools.partial(accumulating, syncs=False), before_step=None
    ),
    "ddp ignored and clipped": lambda: arguments(
        "ddp", ignoring("up.weight"), step=accumulating, before_step=None
    ),
    "ddp unequal": lambda: arguments("ddp", batches=unequal()),
    "ddp unequal weighted": lambda: arguments(
        "ddp", batches=unequal(), loss=(F.cross_entropy, by_count_over_all)
    ),
    "ddp lone collective": lambda: arguments(
        "ddp", setting("up.input_quant", "synchronized", False)
    ),
    "ddp short": lambda: arguments("ddp", batches=data(0, steps=3 - is_last())),
    "ddp batches fail": lambda: arguments("ddp", batches=failing_batches()),
    "fsdp summed": lambda: arguments("fsdp", after=undivided),
    "fsdp accumulates": lambda: arguments(
        "fsdp", checkpointing, step=accumulating, before_step=None
    ),
    "fsdp mixed": lambda: arguments(
        "fsdp",
        wrap=functools.partial(fsdp, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)),
    ),
    "fsdp on both sides": lambda: arguments("fsdp", reference=fsdp(twins()[1])),
    "tp unreduced": lambda: arguments("tp", wrap=functools.partial(tp, down=Unreduced())),
    "tp other masks": lambda: arguments("tp", seed=dist.get_rank(), batches=data(0)),
    "two ways": lambda: arguments("tp", wrap=two_ways, seed=dist.get_rank() // 2),
    "two ways floor": lambda: arguments(
        "tp",
        setting("down.weight_quant", "rounding", torch.floor),
        wrap=two_ways,
        seed=dist.get_rank() // 2,
    ),
}
