"""A small model for checkups, with a quantizer of which a subclass can get one part wrong."""

import torch
import torch.nn.functional as F
from torch import nn

import qparity


def through(x, y):
    return x + (y - x).detach()


class Sound(nn.Module):
    """Its name says nothing, so it is known by what it does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.ones(()))

    def observe(self, x):
        if self.training:
            self.peak.lerp_(x.detach().abs().max().float(), 0.1)

    def scale(self):
        return self.peak / 127

    def rounded(self, x):
        scale = self.scale()
        return through(x, (x / scale).round().clamp(-127, 127) * scale)

    def forward(self, x):
        self.observe(x)
        return self.rounded(x)


class Net(nn.Module):
    """The quantizer under test has sound ones before and after it."""

    def __init__(self, make=Sound):
        super().__init__()
        self.first, self.fc1, self.early = Sound(), nn.Linear(16, 32), Sound()
        self.fc2, self.mid, self.drop = nn.Linear(32, 32), make(), nn.Dropout(0.1)
        self.fc3, self.last = nn.Linear(32, 4), Sound()

    def middle(self, x):
        return self.mid(x)

    def forward(self, x):
        x = self.fc2(self.early(self.fc1(self.first(x))))
        return self.last(self.fc3(self.drop(self.middle(x).relu())))


def rows(count=4):
    generator = torch.Generator().manual_seed(0)
    return [
        (torch.randn(8, 16, generator=generator), torch.randint(4, (8,), generator=generator))
        for _ in range(count)
    ]


def momentum(params):
    return torch.optim.SGD(params, lr=0.05, momentum=0.9)


def checkup(make_model, *checks, batches=None, **options):
    torch.manual_seed(0)
    defaults = {"optimizer": momentum, "checks": checks or None}
    defaults |= {} if "step" in options else {"loss": F.cross_entropy}
    return qparity.checkup(make_model, rows() if batches is None else batches, **defaults | options)


def result(make_model, check, **options):
    return checkup(make_model, check, **options).results[check]


def found(make_model, check, **options):
    first = (given := result(make_model, check, **options)).first
    assert first is not None, given
    return first.tensor, first.cause


def train(model, batches, optimizer=None):
    """With no part of qparity."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05)
    for x, target in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), target).backward()
        optimizer.step()
    return model
