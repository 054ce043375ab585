"""Random numbers are shared between the sides, and widen no bound."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from glued import DATA, Glued, both_ways, glued
from models import check, found, twins
from torch.utils.checkpoint import checkpoint

SHARED = torch.Generator()


@pytest.mark.parametrize(
    "noise",
    [
        lambda self, h: torch.randn(h.shape, generator=self.random),
        lambda self, h: torch.randn(h.shape, generator=SHARED),
        lambda self, h: torch.from_numpy(np.random.randn(*h.shape)).float(),
        lambda self, h: torch.tensor(self.numpy.random(h.shape), dtype=h.dtype),
        lambda self, h: torch.bernoulli(h.detach().sigmoid()),
    ],
)
def test_random_numbers_widen_nothing(noise):
    def prepare(model):
        model.random, model.numpy = torch.Generator().manual_seed(3), np.random.default_rng(3)

    both_ways(lambda self, h: h + noise(self, h), prepare=prepare)


def test_an_optimizer_that_draws_noise():
    def noisy(size):
        class Langevin(torch.optim.SGD):
            def step(self):
                super().step()
                for parameter in self.param_groups[0]["params"]:
                    parameter.data.add_(torch.randn_like(parameter), alpha=size)

        return Langevin

    check(*twins(Glued), DATA, optimizer=noisy(0.01)).assert_agree()
    result = check(*twins(Glued), DATA, optimizer=(noisy(0.01), noisy(0.010001)))
    assert result.first.cause == "optimizer-setting"


def test_a_before_step_that_draws_random_numbers():
    def before_step(model, step):
        model.gain = np.random.rand() + torch.rand(()).item()
        model.fc.bias.data.normal_()

    both_ways(lambda self, h: F.dropout(h) * self.gain, before_step=before_step)


@pytest.mark.parametrize("seeds", [(1, 2), (None, 1)])
def test_a_shared_generator_that_is_seeded_otherwise(seeds):
    def noisy(seed):
        def glue(self, h):
            generator = SHARED if seed is None else SHARED.manual_seed(seed)
            return h + torch.randn(h.shape, generator=generator)

        return glue

    assert found(check(*glued(*map(noisy, seeds)), DATA))[1] == ""


def dropped(self, h):
    return F.dropout(h)


def forked(self, h):
    with torch.random.fork_rng():
        return F.dropout(h)


def reseeded(self, h):
    h = F.dropout(h)
    torch.manual_seed(0)
    return h


@pytest.mark.parametrize("stuck", [forked, reseeded])
def test_a_side_that_would_draw_the_same_numbers_in_every_step(stuck):
    check(*glued(stuck), DATA).assert_agree()
    check(
        *glued(dropped, lambda self, h: checkpoint(F.dropout, h, use_reentrant=False)), DATA
    ).assert_agree()
    for models in (glued(dropped, stuck), glued(stuck, dropped)):
        assert check(*models, DATA).first.tensor == "(model)/random_state"


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_generator_of_pythons_or_numpys_that_both_sides_share(make):
    shared, drawn = make(0), []

    def glue(self, h):
        drawn.append(float(shared.random()))
        return h * drawn[-1]

    check(*glued(glue), DATA).assert_agree()
    fresh = make(0)
    assert drawn[::2] == drawn[1::2] == [fresh.random() for _ in DATA]
    both_ways(glue)


def test_the_same_noise_in_other_units():
    def run(width):
        def own(self, h):
            return h + (torch.rand_like(h) - 0.5) * 0.1

        return check(
            *glued(own, lambda _, h: h + torch.empty_like(h).uniform_(-width, width)), DATA
        )

    run(0.05).assert_agree()
    assert found(run(0.05001))[:2] == (0, "")


@pytest.mark.parametrize("library", [np.random, random])
def test_a_side_that_seeds_a_global_generator(library):
    def noisy(self, h):
        return h * float(library.random())

    def seeding(self, h):
        h = noisy(self, h)
        library.seed(0)
        return h

    assert check(*glued(noisy, seeding), DATA).first.tensor == "(model)/random_state"


def test_generators_in_before_step_and_in_an_autograd_function():
    own, noise = random.Random(0), np.random.default_rng(0)

    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            return h * float(noise.random())

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    def before_step(model, step):
        model.share = own.random()

    both_ways(lambda self, h: Noisy.apply(h) * self.share, before_step=before_step)
