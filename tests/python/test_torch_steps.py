"""The user's own training step, candidates that raise, and every finding of a run."""

import dataclasses
import types

import pytest
import torch
import torch.nn.functional as F
from faults import AT, override, with_gradient
from models import HomeMade, Net, batches, check, found, sgd, twins
from torch import nn
from torch.ao import quantization as ao
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from wrong_kernels import WrongKernel, line_of

import qparity

DATA = batches(3, shape=(16, 12))


def mlps(dtype=torch.float32):
    def make():
        return nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 10)).to(dtype)

    return twins(make)


def whole_batch(model, optimizer, batch):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(batch[0]), batch[1])
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    return loss


def in_parts(parts, divisor, as_number=False):
    def step(model, optimizer, batch):
        total = 0
        for x, target in zip(batch[0].chunk(parts), batch[1].chunk(parts), strict=True):
            loss = F.cross_entropy(model(x), target) / divisor
            loss.backward()
            total += loss.item() if as_number else loss.detach()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        return total

    return step


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-3)])
def test_four_micro_batches_against_one_large_batch(dtype, error):
    data = [(x.to(dtype), target) for x, target in DATA]

    def run(divisor):
        steps = whole_batch, in_parts(4, divisor)
        return qparity.check(*mlps(dtype), data, step=steps, optimizer=torch.optim.AdamW)

    run(4).assert_agree()
    first = run(4 * (1 + error)).first
    assert (first.step, first.op, first.source) == (0, "aten.div", line_of(in_parts, "/ divisor"))


def test_a_loss_that_is_added_up_in_python():
    def run(divisor):
        steps = whole_batch, in_parts(4, divisor, as_number=True)
        return qparity.check(*mlps(), DATA, step=steps, optimizer=sgd)

    run(4).assert_agree()
    assert run(4.01).verdict == "diverge"


def test_an_observer_sees_micro_batches():
    models = twins(lambda: nn.Sequential(HomeMade(), nn.Linear(12, 10)))
    result = qparity.check(*models, DATA, step=(whole_batch, in_parts(4, 4)), optimizer=sgd)
    assert found(result)[:2] == (0, "0")


@dataclasses.dataclass
class Training:
    optimizer: torch.optim.Optimizer
    scheduler: torch.optim.lr_scheduler.LRScheduler
    scaler: torch.amp.GradScaler


def training(gamma=0.5, scale=2.0**10, **options):
    def make(parameters):
        optimizer = torch.optim.AdamW(parameters, lr=0.01, **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma)
        return Training(optimizer, scheduler, torch.amp.GradScaler("cpu", init_scale=scale))

    return make


def mixed(model, training, batch):
    for x, target in zip(batch["x"].chunk(2), batch["y"].chunk(2), strict=True):
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), target)
        training.scaler.scale(loss).backward()
    training.scaler.unscale_(training.optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    training.scaler.step(training.optimizer)
    training.scaler.update()
    training.scheduler.step()
    training.optimizer.zero_grad()
    return loss


NAMED = [{"x": x, "y": target} for x, target in DATA]


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_accumulation_clipping_a_scaler_and_a_scheduler(options):
    def run(gamma):
        optimizers = training(), training(gamma, **options)
        return qparity.check(*mlps(), NAMED, step=mixed, optimizer=optimizers)

    run(0.5).assert_agree()
    assert found(run(0.5001))[0] == 1


def test_a_step_that_the_scaler_skips():
    data = NAMED * 2
    qparity.check(*mlps(), data, step=mixed, optimizer=training(scale=2.0**19)).assert_agree()


def test_accumulation_across_steps():
    def step(model, optimizer, batch):
        x, target, last = batch
        F.cross_entropy(model(x), target).backward()
        if last:
            optimizer.step()
            optimizer.zero_grad()

    data = [(*batch, i % 2) for i, batch in enumerate(DATA * 2)]
    qparity.check(*mlps(), data, step=step, optimizer=sgd).assert_agree()
    faster = sgd, lambda parameters: torch.optim.SGD(parameters, 0.0101, 0.9, weight_decay=1e-4)
    result = qparity.check(*mlps(), data, step=step, optimizer=faster)
    assert found(result) == (1, "0", "optimizer-setting")


def test_an_update_by_hand():
    def by_hand(rate):
        def step(model, optimizer, batch):
            loss = F.cross_entropy(model(batch[0]), batch[1])
            gradients = torch.autograd.grad(loss, list(model.parameters()))
            with torch.no_grad():
                for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                    parameter -= rate * gradient
            return loss

        return step

    def plain(model, optimizer, batch):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(batch[0]), batch[1])).backward()
        optimizer.step()
        return loss

    def run(rate):
        options = {"optimizer": lambda parameters: torch.optim.SGD(parameters, 0.1)}
        return qparity.check(*mlps(), DATA, step=(plain, by_hand(rate)), **options)

    run(0.1).assert_agree()
    assert run(0.10001).first.source == line_of(by_hand, "rate * gradient")


def test_a_wrong_kernel_in_a_step():
    reference, candidate = mlps()
    with WrongKernel("aten.linalg_vector_norm", 1e-4, [candidate], [reference]):
        first = qparity.check(reference, candidate, DATA, step=whole_batch, optimizer=sgd).first
    assert (first.side, first.source) == ("candidate", line_of(whole_batch, "clip_grad_norm_"))


def test_an_average_of_the_weights_that_the_step_keeps():
    def run(decay):
        def averaging(model, decay):
            average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay))

            def step(model, optimizer, batch):
                loss = whole_batch(model, optimizer, batch)
                average.update_parameters(model)
                return loss

            return step

        models = mlps()
        steps = averaging(models[0], 0.9), averaging(models[1], decay)
        return qparity.check(*models, DATA, step=steps, optimizer=sgd)

    run(0.9).assert_agree()
    assert run(0.91).first.source == line_of(run, "update_parameters")


def test_an_average_that_one_side_does_not_update():
    def run(count):
        def make(count):
            return lambda p: (sgd(p), [each.detach().clone() for each in p], count)

        def step(model, kept, batch):
            loss = whole_batch(model, kept[0], batch)
            for average, parameter in zip(kept[1][: kept[2]], model.parameters(), strict=False):
                average.lerp_(parameter.detach(), 0.1)
            return loss

        return qparity.check(*mlps(), DATA, step=step, optimizer=(make(4), make(count)))

    run(4).assert_agree()
    assert run(3).first.source == line_of(run, "lerp_")


def distilling(teacher, update=lambda model: None):
    def step(model, optimizer, batch):
        optimizer.zero_grad()
        loss = F.mse_loss(model(batch[0]), teacher(batch[0]).detach())
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            update(model)
        return loss

    return step


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_teacher_whose_observer_both_sides_move(per_channel):
    def teacher():
        torch.manual_seed(1)
        observer = ao.MovingAveragePerChannelMinMaxObserver if per_channel else ao.MinMaxObserver
        return nn.Sequential(nn.Linear(12, 10), ao.FakeQuantize(observer))

    shared, plain = teacher(), teacher()
    result = qparity.check(*mlps(), DATA, step=distilling(shared), optimizer=sgd)
    assert result.verdict == "inconclusive" and "give each side its own" in result.reason
    # It is left as two plain runs would leave it.
    for x, _ in DATA:
        plain(x), plain(x)
    torch.testing.assert_close(shared.state_dict(), plain.state_dict(), rtol=0, atol=0)
    steps = distilling(teacher()), distilling(teacher())
    qparity.check(*mlps(), DATA, step=steps, optimizer=sgd).assert_agree()


@pytest.mark.parametrize("updating", [(0,), (1,), (0, 1)])
def test_a_mean_teacher_that_both_sides_share_cannot_pass(updating):
    teacher = mlps()[0]

    def update(model):
        for average, parameter in zip(teacher.parameters(), model.parameters(), strict=True):
            average.lerp_(parameter + 1, 0.1)

    steps = [distilling(teacher, update) if i in updating else distilling(teacher) for i in (0, 1)]
    result = qparity.check(*mlps(), DATA, step=tuple(steps), optimizer=sgd)
    assert result.verdict == "inconclusive" and "give each side its own" in result.reason


def test_a_shared_teacher_whose_batch_norm_trains():
    teacher = nn.Sequential(nn.Linear(12, 10), nn.BatchNorm1d(10))
    qparity.check(*mlps(), DATA, step=distilling(teacher), optimizer=sgd).assert_agree()


def test_a_shared_log_a_cache_and_a_lazy_teacher_are_no_obstacle():
    log, table, lazy, calls = torch.zeros(6), torch.zeros(10), nn.LazyLinear(10), []

    def teacher(x):
        if not calls:
            table.copy_(torch.arange(10))
        log[len(calls)] = 1
        calls.append(lazy(x))
        return table.expand(len(x), 10)

    qparity.check(*mlps(), DATA, step=distilling(teacher), optimizer=sgd).assert_agree()
    assert log.all() and table.any()


def test_a_forgotten_zero_grad():
    def forgetful(model, optimizer, batch):
        return whole_batch(model, types.SimpleNamespace(zero_grad=int, step=optimizer.step), batch)

    result = qparity.check(*mlps(), DATA, step=(whole_batch, forgetful), optimizer=sgd)
    assert result.first.step == 1 and result.first.tensor.endswith(".grad")


def test_gradients_that_change_after_the_backward_pass():
    def step(model, optimizer, batch):
        model.zero_grad()
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), model.limit)

    def run(limit):
        models = mlps()
        models[0].limit, models[1].limit = 0.1, limit
        return qparity.check(*models, DATA, step=step)

    run(0.1).assert_agree()
    assert run(0.1001).first.source == line_of(step, "clip_grad_norm_")


def test_two_steps_that_return_little_of_what_the_model_does():
    def accuracy():
        return lambda model, _, batch: (model(batch[0]).argmax(1) == batch[1]).float().mean()

    reference, candidate = mlps()
    qparity.check(reference, candidate, DATA, step=(accuracy(), accuracy())).assert_agree()
    candidate[2].register_forward_hook(lambda module, args, y: 2 * y)
    assert found(qparity.check(reference, candidate, DATA, step=(accuracy(), accuracy())))[1] == "2"


def test_a_step_that_does_nothing_is_inconclusive():
    result = qparity.check(*mlps(), DATA, step=lambda *_: None, optimizer=sgd)
    assert result.verdict == "inconclusive"


def test_what_a_step_cannot_go_with():
    with pytest.raises(ValueError, match="not both"):
        qparity.check(*mlps(), DATA, step=whole_batch, loss=F.cross_entropy)


def test_a_candidate_that_raises():
    def forward(self, x):
        if not self.training:
            x = x @ torch.ones(3, 3)
        return HomeMade.forward(self, x)

    reference, candidate = twins()
    override(candidate.get_submodule(AT), forward=forward)
    result = check(reference, candidate)
    first = result.first
    assert (first.step, first.layer, first.side, first.op) == (3, AT, "candidate", "aten.mm")
    assert first.source == line_of(forward, "ones")
    with pytest.raises(RuntimeError, match="3x3") as raised:
        check(candidate, reference)
    assert f"candidate raised RuntimeError: {raised.value}" in " ".join(str(result).split())


def test_a_candidate_that_raises_in_its_backward_pass():
    def rule(dy, x):
        raise NotImplementedError("no gradient yet")

    reference, candidate = twins()
    with_gradient(rule)(candidate)
    result = check(reference, candidate)
    assert (*found(result)[:2], result.first.source) == (0, AT, line_of(rule, "raise"))


def test_a_difference_before_an_error_comes_first():
    reference, candidate = twins()
    candidate.bn.eps = 0.1
    override(candidate.fc2, forward=lambda self, x: 1 / 0)
    assert found(check(reference, candidate))[:2] == (0, "bn")


def test_keep_going_gives_each_fault_once():
    reference, candidate = twins(Net)
    candidate.bn.eps = 0.1
    candidate.fc2.input_quant.rate = 0.99
    with_gradient(lambda dy, x: dy / 2)(candidate)

    def before_step(model, step):
        if model is candidate and step == 2:
            model.conv.weight_quant.levels = 63

    assert len(check(reference, candidate).findings) == 1
    result = check(reference, candidate, before_step=before_step, keep_going=True)
    assert [(each.step, each.layer) for each in result.findings] == [
        (0, "bn"),
        (0, "fc2.input_quant"),
        (0, AT),
        (2, "conv.weight_quant"),
    ]
    assert result.first == result.findings[0] and result.steps == 6
    assert len(result.to_dict()["findings"]) == 4 and str(result).count("  also ") == 3


def test_keep_going_through_a_fault_that_reaches_every_parameter():
    faster = sgd, lambda parameters: torch.optim.SGD(parameters, 0.02, 0.9, weight_decay=1e-4)
    result = check(*twins(), optimizer=faster, keep_going=True)
    assert [each.cause for each in result.findings] == ["optimizer-setting"]
    reference, candidate = twins()
    candidate.fc2.register_forward_pre_hook(lambda module, args: args[0].detach())
    assert len(check(reference, candidate, keep_going=True).findings) == 1
    assert check(*twins(), keep_going=True).findings == []
