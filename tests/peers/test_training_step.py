"""Training steps of the ResNet and the transformer, against PyTorch from the same weights.

PyTorch runs each step whole: its layers, its quantizer modules, its autograd and its optimizer.
Every tensor that it makes is held to ours, within a bound derived for that op as in
docs/verdicts.md, and is then overwritten by ours. So it adopts our choices at near-ties.
"""

import copy
from collections import Counter

import pytest
import torch
from torch.ao import quantization as ao
from torch.nn import functional as F
from torchao.quantization.qat.linear import Int8DynActInt4WeightQATLinear

from tests.peers.dumps import Dump

EPS = 2.0**-23
# The second step has moments, running statistics and norm weights that are not at their start.
STEPS = 2


def sum_bound(terms, magnitude, value):
    return EPS * ((terms**0.5 + 2) * magnitude + terms / 4 * abs(value))


def multilinear_bounds(function, inputs, dy):
    """For sums of products. Run on ones, the op counts its terms; on magnitudes, it adds them."""

    def run(change):
        leaves = [change(x).double().requires_grad_() for x in inputs]
        y = function(*leaves)
        return [y.detach(), *torch.autograd.grad(y, leaves, change(dy).double())]

    runs = zip(run(torch.ones_like), run(torch.abs), run(torch.clone), strict=True)
    return [sum_bound(*each) for each in runs]


def norm_bounds(x, weight, bias, dy, axes, eps):
    """Gives the bounds of y, dx, dweight and dbias, then of the mean and the variance."""
    shape = (1, -1, 1, 1) if len(axes) > 1 else (-1,)
    others = axes if len(axes) > 1 else tuple(range(x.ndim - 1))
    weight, bias = weight.view(shape), bias.view(shape)

    def mean(t):
        return t.mean(axes, keepdim=True)

    n = x.numel() / mean(x).numel()
    variance = mean((x - mean(x)) ** 2)
    sigma = (variance + eps).sqrt()
    unit = (x - mean(x)) / sigma
    d_mean = sum_bound(n, mean(x.abs()), mean(x))
    d_variance = sum_bound(n, variance, variance) + 4 * EPS * variance + d_mean**2
    relative = d_variance / sigma**2 / 2 + 8 * EPS
    d_unit = (d_mean + 2 * EPS * (x.abs() + mean(x).abs())) / sigma + unit.abs() * relative
    g = dy * weight
    d_dot = sum_bound(n, mean((g * unit).abs()), mean(g * unit)) + mean(g.abs() * d_unit)
    dx = sum_bound(n, mean(g.abs()), mean(g)) + d_unit * mean(g * unit).abs() + unit.abs() * d_dot
    dx += relative * (g.abs() + mean(g).abs() + (unit * mean(g * unit)).abs())

    def total(t):
        return sum_bound(t.numel() / weight.numel(), t.abs().sum(others), t.sum(others))

    y = weight.abs() * d_unit + 2 * EPS * ((weight * unit).abs() + bias.abs())
    dweight = total(dy * unit) + (dy.abs() * d_unit).sum(others)
    return [y, dx / sigma, dweight, total(dy)], d_mean.flatten(), d_variance.flatten()


def softmax_error(x):
    """Relative: the shift, exp and division of one term, and the same again in their sum."""
    spread = x.amax(-1, keepdim=True) - x.amin(-1, keepdim=True)
    return 2 * EPS * (spread + 10) + sum_bound(x.shape[-1], 1, 1)


def make_quantizer(settings):
    kind = settings["kind"]
    if kind.startswith("torchao."):
        linear = Int8DynActInt4WeightQATLinear(32, 2, groupsize=settings.get("group_size", 32))
        return linear.weight_fake_quantizer if "group" in kind else linear.activation_fake_quantizer
    if settings["scheme"] == "float_qparams":
        scheme = torch.per_channel_affine_float_qparams
        return ao.FakeQuantize(ao.MovingAveragePerChannelMinMaxObserver, 0, 255, qscheme=scheme)
    if settings["per_channel"]:
        return ao.default_fused_per_channel_wt_fake_quant()
    return ao.default_fused_act_fake_quant()


class Trainer:
    def __init__(self, dump, graph):
        self.dump, self.graph, self.step = dump, graph, 0
        self.worst, self.compared = 0.0, 0
        self.state = {v["key"]: self.ours(v["key"] + "@before") for v in graph["variables"]}
        self.trained = {
            k: v.requires_grad_() for k, v in self.state.items() if dump.has(k + ".grad")
        }
        self.quantizers = {}
        settings = graph["optimizer"]["settings"]
        self.rate, self.decay = settings["learning_rate"], settings["weight_decay"]
        self.adam = "beta1" in settings
        own = {} if self.adam else {"momentum": settings["momentum"]}
        self.optimizer = (torch.optim.Adam if self.adam else torch.optim.SGD)(
            self.trained.values(), lr=self.rate, weight_decay=self.decay, **own
        )

    def ours(self, key):
        return torch.tensor(self.dump.used(key, self.step))

    def meet(self, key, theirs, bound=0.0):
        own = torch.tensor(self.dump.own(key, self.step)).reshape(theirs.shape)
        gap = (own.double() - theirs.detach().double()).abs()
        assert (gap <= bound).all(), f"{key} at step {self.step} is off by {gap.max()}"
        self.worst = max(self.worst, (gap / (bound + 1e-300)).max().item())
        self.compared += 1
        return self.ours(key).reshape(theirs.shape)

    def adopt(self, key, theirs, bound=0.0):
        theirs.data.copy_(self.meet(key, theirs, bound))

    def part_key(self, node, port):
        """The name of the gradient that one use of a value gives."""
        key = node["inputs"][port]
        if key in self.state and self.uses[key] == 1:
            return key + ".grad"
        return f"{node['name']}/input{port + 1 if port else ''}.grad"

    def parts(self, key):
        nodes = self.graph["nodes"]
        uses = [(n, port) for n in nodes for port, each in enumerate(n["inputs"]) if each == key]
        return [self.ours(self.part_key(*use)) for use in uses]

    def gradient_of(self, key):
        if key == self.graph["loss"]:
            return torch.tensor(1.0)
        return self.ours(key + ".grad") if self.uses[key] > 1 else self.parts(key)[0]

    def apply(self, node, inputs, dy):
        """Gives PyTorch's output, and the bounds of that and of each input's gradient."""
        op, s, name = node["op"], node["settings"], node["name"]
        x = inputs[0].detach().double()
        exact = [0.0] * (1 + len(inputs))
        moves = {
            "relu": F.relu,
            "parameter": torch.clone,
            "flatten": lambda x: x.flatten(1),
            "reshape": lambda x: x.reshape([n or x.shape[i] for i, n in enumerate(s["shape"])]),
            "transpose": lambda x: x.permute(s["order"]),
        }
        sums = {
            "conv2d": lambda x, w: F.conv2d(x, w, None, s["stride"], s["padding"]),
            "linear": F.linear,
            "matmul": torch.matmul,
            "add": torch.add,
            "scale": lambda x: x * s["factor"],
            "global_avg_pool": lambda x: F.adaptive_avg_pool2d(x, 1),
            "embedding": lambda ids, w: F.embedding(x.long(), w) + 0 * ids.unsqueeze(-1),
            # The mask is a choice too.
            "dropout": lambda x: x * (self.ours(name + "/output") != 0) / (1 - s["rate"]),
        }
        if op in moves:
            return moves[op](*inputs), exact
        if op in sums:
            bounds = multilinear_bounds(sums[op], [each.detach() for each in inputs], dy)
            if op == "global_avg_pool":
                bounds[0] = sum_bound(x[0, 0].numel(), sums[op](x.abs()), sums[op](x))
            return sums[op](*inputs), bounds
        if op == "quantize":
            module = self.quantizers.setdefault(name, make_quantizer(s))
            y = module(inputs[0])
            for buffer in ("scale", "zero_point") if node["buffers"] else ():
                self.meet(f"{name}/{buffer}", getattr(module, buffer))
            return y, exact
        if op.endswith("_norm"):
            return self.normalize(node, inputs, dy)
        if op == "gelu":
            # 1 + erf is good to a few eps, absolutely, and so is x times the density.
            return F.gelu(inputs[0]), [8 * EPS * x.abs(), 12 * EPS * dy.abs()]
        p, relative = x.softmax(-1), softmax_error(x)
        if op == "softmax":
            reach = dy.abs() + (p * dy).abs().sum(-1, keepdim=True)
            return inputs[0].softmax(-1), [p * relative, 3 * relative * p * reach]
        assert op == "cross_entropy"
        labels = inputs[1].long()
        loss = F.cross_entropy(inputs[0], labels)
        relative = relative + 4 * EPS * x.abs().max()
        dx = (p * relative + 3 * EPS * F.one_hot(labels, x.shape[-1])) / len(x)
        return loss, [relative.mean() + sum_bound(len(x), loss.item(), loss.item()), dx, 0.0]

    def normalize(self, node, inputs, dy):
        x, weight, bias = inputs
        s = node["settings"]
        axes = (0, 2, 3) if node["buffers"] else (-1,)
        doubles = (each.detach().double() for each in (*inputs, dy))
        bounds, *moment_bounds = norm_bounds(*doubles, axes, s["eps"])
        if not node["buffers"]:
            return F.layer_norm(x, weight.shape, weight, bias, s["eps"]), bounds
        moments = [self.state[key] for key in node["buffers"]]
        before = [each.abs() for each in moments]
        y = F.batch_norm(x, *moments, weight, bias, True, s["momentum"], s["eps"])
        for key, old, bound in zip(node["buffers"], before, moment_bounds, strict=True):
            rounding = 4 * EPS * (old + self.state[key].abs())
            self.adopt(key, self.state[key], s["momentum"] * bound + rounding)
        return y, bounds

    def on_gradient(self, tensor, key, bound):
        if tensor.requires_grad:
            return tensor.register_hook(lambda theirs: self.meet(key, theirs, bound))

    def run_step(self):
        nodes = self.graph["nodes"]
        self.uses = Counter(key for node in nodes for key in node["inputs"])
        values = {key: self.ours(key) for key in ("data/input", "data/target")} | self.state
        for node in nodes:
            key = node["name"] + "/output"
            inputs = [values[each].clone() for each in node["inputs"]]
            learns = any(each.requires_grad for each in inputs)
            y, bounds = self.apply(node, inputs, self.gradient_of(key) if learns else None)
            self.adopt(key, y, bounds[0])
            for port, each in enumerate(inputs):
                self.on_gradient(each, self.part_key(node, port), bounds[1 + port])
            if self.uses[key] > 1 and learns:
                parts = torch.stack(self.parts(key))
                bound = sum_bound(len(parts), parts.abs().sum(0), parts.sum(0))
                self.on_gradient(y, key + ".grad", bound)
            values[key] = y
        self.optimizer.zero_grad()
        values[self.graph["loss"]].backward()
        self.update()
        self.step += 1

    def update(self):
        bounds = {}
        for key, weight in self.trained.items():
            assert torch.equal(weight.grad, self.ours(key + ".grad")), key
            momentum = self.optimizer.state[weight].get("momentum_buffer", 0)
            # Adam's step is at most a few times the learning rate, and takes about ten roundings.
            reach = (
                8 if self.adam else abs(momentum) + weight.grad.abs() + self.decay * weight.abs()
            )
            bounds[key] = EPS * (2 * weight.detach().abs() + 6 * self.rate * reach)
        self.optimizer.step()
        for key, weight in self.trained.items():
            self.adopt(key, weight, bounds[key])


@pytest.fixture(scope="module", params=["resnet20", "transformer"])
def dump(request, shared_qparity, scenarios):
    dump = Dump(shared_qparity, scenarios / f"{request.param}.toml", STEPS)
    yield dump
    dump.file.close()


def test_steps_equal_pytorchs(dump):
    trainer = Trainer(dump, dump.graph)
    for _ in range(STEPS):
        trainer.run_step()
    print(f"{trainer.compared} tensors; the worst uses {trainer.worst:.0%} of its bound")
    assert trainer.compared > 2 * STEPS * len(dump.graph["nodes"])


@pytest.mark.parametrize("fault", ["eps", "learning_rate"])
def test_a_small_difference_would_show(dump, fault):
    graph = copy.deepcopy(dump.graph)
    if fault == "eps":
        next(n for n in graph["nodes"] if n["op"].endswith("_norm"))["settings"]["eps"] = 1e-4
    else:
        graph["optimizer"]["settings"]["learning_rate"] *= 1.001
    with pytest.raises(AssertionError, match="is off by"):
        Trainer(dump, graph).run_step()
