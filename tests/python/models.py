"""Small QAT models in PyTorch, with home-made and with stock quantizers."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as ao

import qparity


class Round(torch.autograd.Function):
    """Rounds to the levels of `owner`, whose methods say how."""

    @staticmethod
    def forward(ctx, x, scale, owner):
        ctx.owner = owner
        ctx.save_for_backward(x, scale)
        return owner.rounded(x, scale) * scale / owner.levels

    @staticmethod
    def backward(ctx, dy):
        return ctx.owner.gradient(dy, *ctx.saved_tensors), None, None


class HomeMade(nn.Module):
    """A moving average of the largest magnitude, and a straight-through gradient."""

    def __init__(self, bits=8, rate=0.9):
        super().__init__()
        self.levels = 2 ** (bits - 1) - 1
        self.rate = rate
        for name in ("state", "accum", "scale"):
            self.register_buffer(name, torch.ones(()))

    def observe(self, x):
        self.state.mul_(self.rate).add_(1)
        self.accum.mul_(self.rate).add_(x.detach().abs().max())
        self.scale.data.copy_(self.accum / self.state)

    def position(self, x, scale):
        return x / scale * self.levels

    def rounded(self, x, scale):
        return self.position(x, scale).round().clamp(-self.levels, self.levels)

    def gradient(self, dy, x, scale):
        return dy

    def forward(self, x):
        if self.training:
            self.observe(x)
        return Round.apply(x, self.scale.detach().clone(), self)


class Reciprocal(HomeMade):
    def position(self, x, scale):
        return x * (1 / scale) * self.levels


class Traceable(HomeMade):
    """The same without an autograd function, for torch.export and TorchScript."""

    def forward(self, x):
        if self.training:
            self.state.mul_(self.rate).add_(1)
            self.accum.mul_(self.rate).add_(x.detach().abs().max())
            self.scale.copy_(self.accum / self.state)
        level = (x / self.scale * self.levels).round().clamp(-self.levels, self.levels)
        return x + (level * self.scale / self.levels - x).detach()


def stock(bits=8, kind=ao.FakeQuantize, **settings):
    half = 2 ** (bits - 1)
    defaults = {"dtype": torch.qint8, "qscheme": torch.per_tensor_symmetric}
    return kind(quant_min=-half, quant_max=half - 1, **defaults | settings)


def fused(bits=8):
    return stock(bits, ao.FusedMovingAvgObsFakeQuantize)


class QConv(nn.Conv2d):
    def __init__(self, quantizer, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.input_quant = quantizer()
        self.weight_quant = quantizer()

    def forward(self, x):
        x, weight = self.input_quant(x), self.weight_quant(self.weight)
        return F.conv2d(x, weight, self.bias, padding=self.padding)


class QLinear(nn.Linear):
    def __init__(self, quantizer, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.input_quant = quantizer()
        self.weight_quant = quantizer()

    def forward(self, x):
        return F.linear(self.input_quant(x), self.weight_quant(self.weight), self.bias)


class UnfoldedConv(QConv):
    def forward(self, x):
        x, weight = self.input_quant(x), self.weight_quant(self.weight)
        y = weight.flatten(1) @ F.unfold(x, self.kernel_size, padding=self.padding)
        side = round(y.shape[-1] ** 0.5)
        return (y + self.bias[:, None]).unflatten(-1, (side, side))


class HalvedLinear(QLinear):
    def forward(self, x):
        x, weight = self.input_quant(x), self.weight_quant(self.weight)
        half = x.shape[-1] // 2
        return x[:, half:] @ weight[:, half:].T + x[:, :half] @ weight[:, :half].T + self.bias


class Net(nn.Module):
    def __init__(self, quantizer=HomeMade):
        super().__init__()
        self.conv = QConv(quantizer, 1, 4, 3, padding=1)
        self.bn = nn.BatchNorm2d(4, eps=1e-3, momentum=0.03)
        self.fc1 = QLinear(quantizer, 64, 16)
        self.drop = nn.Dropout(0.25)
        self.fc2 = QLinear(quantizer, 16, 10)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.bn(self.conv(x))), 2)
        return self.fc2(self.drop(F.relu(self.fc1(x.flatten(1)))))


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def twins(make=Net, *args, seed=0):
    torch.manual_seed(seed)
    model = make(*args)
    return model, copy.deepcopy(model)


def reorder_sums(model):
    for module in model.modules():
        other = {QConv: UnfoldedConv, QLinear: HalvedLinear, HomeMade: Reciprocal}
        module.__class__ = other.get(type(module), type(module))
    return model


def batches(count=6, shape=(8, 1, 8, 8), seed=1):
    random = torch.Generator().manual_seed(seed)
    return [
        (torch.randn(shape, generator=random), torch.randint(10, shape[:1], generator=random))
        for _ in range(count)
    ]


def wide(quantizer=HomeMade):
    """Wide enough that cuDNN and cuBLAS choose their tensor-core kernels."""
    return nn.Sequential(
        *(QConv(quantizer, 32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)),
        *(QConv(quantizer, 64, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(QLinear(quantizer, 1024, 128), nn.ReLU(), nn.Dropout(0.25), QLinear(quantizer, 128, 10)),
    )


WIDE = batches(shape=(16, 32, 16, 16))


def sgd(params):
    return torch.optim.SGD(params, lr=0.01, momentum=0.9, weight_decay=1e-4)


EVAL_STEP = 3


def one_eval_step(model, step):
    model.train(step != EVAL_STEP)


def check(reference, candidate, data=None, **options):
    defaults = {"loss": F.cross_entropy, "optimizer": sgd, "before_step": one_eval_step}
    data = batches() if data is None else data
    return qparity.check(reference, candidate, data, **defaults | options)


def train(model, path=None, steps=6, seed=5, autocast=False, data=None, **options):
    torch.manual_seed(seed)
    optimizer = sgd(model.parameters())

    def step(x, target):
        device = next(model.parameters()).device
        with torch.autocast(device.type, enabled=autocast):
            loss = F.cross_entropy(model(x.to(device)), target.to(device))
        if model.training:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    if path is None:
        for number, batch in enumerate(data or batches(steps)):
            one_eval_step(model, number)
            step(*batch)
        return None
    with qparity.Recorder(path, model, optimizer, **options) as recorder:
        for number, batch in enumerate(data or batches(steps)):
            one_eval_step(model, number)
            with recorder.step():
                step(*batch)
    return recorder.result


class Last:
    """Batches that note something of the models after the last step, before check restores them."""

    def __init__(self, data, look):
        self.data, self.look = data, look

    def __iter__(self):
        yield from self.data
        self.seen = copy.deepcopy(self.look())


def found(result):
    assert result.verdict == "diverge", result
    return result.first.step, result.first.layer, result.first.cause
