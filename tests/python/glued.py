"""A small model with one function between its layers, which a test replaces on each side."""

import torch
from faults import override
from models import batches, check, found, twins
from torch import nn

DATA = batches(3, shape=(8, 10))


class Glued(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.head = nn.Linear(10, 10), nn.Linear(10, 10)
        self.spare = nn.Parameter(torch.ones(10))

    def glue(self, h):
        return h

    def forward(self, x):
        return self.head(self.glue(self.fc(x)))


def glued(own, theirs=None):
    models = twins(Glued)
    for model, glue in zip(models, (own, theirs or own), strict=True):
        override(model, glue=glue)
    return models


def both_ways(glue, error=1e-5, data=DATA, prepare=lambda model: None, **options):
    def run(factor):
        models = glued(glue, lambda self, h: glue(self, h) * factor)
        for model in models:
            prepare(model)
        return check(*models, data, **options)

    run(1).assert_agree()
    assert found(run(1 + error))[:2] == (0, "")


HALF_DATA = [(x.bfloat16(), target) for x, target in DATA]


def in_bfloat16(own, theirs, **options):
    return check(*(each.bfloat16() for each in glued(own, theirs)), HALF_DATA, **options)
