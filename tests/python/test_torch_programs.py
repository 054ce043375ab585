"""Programs that are unusual, each beside the fault that their oddity must not hide."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from faults import override
from models import batches, check, found, sgd, twins
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import qparity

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


def rate(lr):
    return lambda parameters: torch.optim.SGD(parameters, lr)


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("optimizer", [sgd, None])
def test_no_gradient_against_zeros(optimizer, swap):
    models = glued(lambda self, h: h, lambda self, h: h + 0 * self.spare)[:: -1 if swap else 1]
    result = check(*models, DATA, optimizer=optimizer)
    assert result.first.tensor == "(model)/spare.grad"
    assert "has no gradient where the other has zeros" in result.first.explanation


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


def test_one_float8_tensor_widens_nothing():
    def prepare(model):
        model.register_buffer("table", torch.ones(10).to(torch.float8_e5m2))

    both_ways(lambda self, h: h + self.table.float(), prepare=prepare)


def test_an_unused_bfloat16_buffer_widens_nothing():
    models = twins(Glued)
    for model in models:
        model.register_buffer("unused", torch.ones(3, dtype=torch.bfloat16))
    result = check(*models, DATA, optimizer=(rate(0.1), rate(0.100001)))
    assert (result.first.cause, result.first.op) == ("optimizer-setting", "aten.add_")


@pytest.mark.parametrize("precision", ["medium", "high"])
def test_products_of_lower_precision(precision):
    class Halved(nn.Linear):
        def forward(self, x):
            return x[:, :64] @ self.weight[:, :64].T + x[:, 64:] @ self.weight[:, 64:].T + self.bias

    reference, candidate = twins(lambda: nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 10)))
    candidate[0].__class__ = Halved
    data = batches(2, shape=(64, 128))
    torch.set_float32_matmul_precision(precision)
    try:
        check(reference, candidate, data).assert_agree()
        candidate[0].register_forward_hook(lambda module, args, y: y * 1.00001)
        assert found(check(reference, candidate, data))[:2] == (0, "0")
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_hook_that_changes_a_gradient_a_little_after_accumulation():
    def shrink(parameter):
        parameter.grad.mul_(0.999)

    reference, candidate = (each.bfloat16() for each in twins(Glued))
    candidate.fc.bias.register_post_accumulate_grad_hook(shrink)
    first = check(reference, candidate, [(x.bfloat16(), y) for x, y in DATA]).first
    assert (first.tensor, first.op, first.cause) == ("fc/bias.grad", "aten.mul_", "gradient-scaled")


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("place", ["start", "update", "output"])
def test_packed_words_are_compared_to_the_last_bit(place, dtype):
    class Packed(nn.Module):
        def forward(self, x):
            self.words += self.step
            return x, self.words ^ self.flip

    def run(difference):
        models = Packed(), Packed()
        for model, extra in zip(models, (0, difference), strict=True):
            word = torch.iinfo(dtype).max - 64 + extra * (place == "start")
            model.register_buffer("words", torch.full((4,), word, dtype=dtype))
            model.step, model.flip = 2 + extra * (place == "update"), extra * (place == "output")
        return qparity.check(*models, DATA)

    run(0).assert_agree()
    assert run(1).first.tensor == ("(model)/output.1" if place == "output" else "(model)/words")


@pytest.mark.parametrize("alias", [lambda x: (x, x), lambda x: (x[:, :6], x[:, 4:])])
def test_inputs_that_alias_each_other(alias, either_judge):
    class Careful(nn.Module):
        def forward(self, a, b):
            return 2 * a + b

    class InPlace(nn.Module):
        def forward(self, a, b):
            return a.mul_(2) + b

    x = DATA[0][0].clone()
    apart = [(tuple(each.clone() for each in alias(x)),)]
    qparity.check(Careful(), InPlace(), apart).assert_agree()
    assert qparity.check(Careful(), InPlace(), [(alias(x),)]).verdict == "diverge"
    assert torch.equal(x, DATA[0][0])


@pytest.mark.parametrize("copies", [True, False])
def test_state_that_comes_to_alias_other_state(copies):
    def remembering(keep):
        def glue(self, h):
            self.now.add_(1)
            change = self.now - self.last
            self.last = keep(self.now)
            return h * change

        return glue

    models = glued(remembering(torch.clone), remembering(torch.clone if copies else torch.detach))
    for model in models:
        model.register_buffer("now", torch.zeros(()))
        model.register_buffer("last", torch.zeros(()))
    result = check(*models, DATA)
    assert result if copies else result.first.step == 1


def test_a_workspace_that_both_sides_write_to():
    workspace = torch.empty(8, 10)

    def run(factor):
        def into_workspace(self, h):
            workspace.copy_(h).numpy()[...] *= self.factor
            return workspace

        models = glued(into_workspace)
        models[0].factor, models[1].factor = 1, factor
        return qparity.check(*models, DATA)

    run(1).assert_agree()
    assert found(run(1.001))[:2] == (0, "")


def test_a_buffer_that_differs_matters_once_it_is_read():
    models = glued(lambda self, h: h if self.training else h + self.offset)
    for value, model in enumerate(models):
        model.register_buffer("offset", torch.full((10,), float(value)))
    check(*models, DATA, before_step=None).assert_agree()
    assert found(check(*models, DATA * 2))[:2] == (3, "")


def test_torchaos_tensor_subclass():
    def run(error):
        models = glued(lambda self, h: h, lambda self, h: h * (1 + error))
        for model in models:
            quantize_(model, Int8WeightOnlyConfig())
        return qparity.check(*models, DATA)

    run(0).assert_agree()
    assert found(run(1e-5))[:2] == (0, "")


def test_the_values_inside_a_tensor_subclass():
    reference, candidate = twins(Glued)
    candidate.head.weight.data[0, 0] *= -1
    for model in (reference, candidate):
        quantize_(model, Int8WeightOnlyConfig())
    assert found(qparity.check(reference, candidate, DATA)) == (0, "head", "start-values")


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors(layout):
    def glue(self, h):
        rows = torch.nested.as_nested_tensor([h[:3], h[3:]], layout=layout)
        return torch.cat(F.gelu(self.fc(rows)).unbind())

    both_ways(glue)


@pytest.mark.parametrize("training", [False, True])
def test_a_transformer_encoder_with_a_padding_mask(training):
    def make():
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
        return nn.TransformerEncoder(layer, 2).train(training)

    reference, candidate = twins(make)
    padding = torch.arange(5) >= torch.tensor([[5], [3], [2]])
    data = [({"src": torch.randn(3, 5, 8), "src_key_padding_mask": padding},)]
    qparity.check(reference, candidate, data).assert_agree()
    candidate.layers[1].norm2.eps *= 1.1
    assert found(qparity.check(reference, candidate, data))[1].startswith("layers.1")


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adagrad])
@pytest.mark.parametrize("sparse", [(True, True), (False, True)])
def test_sparse_gradients(sparse, optimizer):
    def run(factor):
        models = twins(lambda: nn.Sequential(nn.Embedding(10, 10), nn.Linear(10, 10)))
        for model, each in zip(models, sparse, strict=True):
            model[0].sparse = each
        models[1][0].weight.register_hook(lambda gradient: gradient * factor)
        return check(*models, [(y.flip(0), y) for _, y in DATA], optimizer=optimizer)

    run(1).assert_agree()
    assert run(1.0001).first.tensor == "0/weight.grad"


def test_lbfgs():
    def lbfgs(lr):
        return lambda parameters: torch.optim.LBFGS(parameters, lr, max_iter=3)

    models = glued(lambda self, h: h.tanh(), lambda self, h: 2 * torch.sigmoid(2 * h) - 1)
    check(*models, DATA, optimizer=lbfgs(0.5)).assert_agree()
    assert check(*models, DATA, optimizer=(lbfgs(0.5), lbfgs(0.501))).verdict == "diverge"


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


@pytest.mark.parametrize(
    "glue",
    [
        lambda self, h: h + h[h > 0].sum() + h.nonzero().shape[0],
        lambda self, h: torch.fft.irfft(torch.fft.rfft(h).conj() * 1j, 10),
        lambda self, h: h + (h.detach().view(torch.int32) & -(2**16)).view(torch.float32),
        lambda self, h: torch.vmap(torch.tanh)(h),
        lambda self, h: torch.func.grad(lambda x: x.sin().sum())(h),
        lambda self, h: h.scatter(1, h.topk(3).indices, 0.0),
        lambda self, h: h.expand(2, 8, 10).sum(0),
    ],
)
def test_other_kinds_of_call(glue):
    both_ways(glue)


def test_a_recurrent_layer():
    reference, candidate = twins(nn.LSTM, 10, 10)
    options = {"loss": lambda y, target: F.cross_entropy(y[0], target)}
    check(reference, copy.deepcopy(candidate).double(), DATA, **options).assert_agree()
    candidate.weight_hh_l0.register_hook(lambda gradient: gradient * 1.001)
    assert check(reference, candidate, DATA, **options).first.tensor == "(model)/weight_hh_l0.grad"
