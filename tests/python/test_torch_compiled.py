"""Eager against torch.compile, torch.export and TorchScript."""

import copy

import pytest
import torch
from models import (
    EVAL_STEP,
    HomeMade,
    Last,
    Net,
    QLinear,
    Traceable,
    batches,
    check,
    found,
    fused,
    sgd,
    stock,
    twins,
)
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.ao import quantization as ao
from torch.nn.utils import prune

import qparity


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def small(quantizer=Traceable):
    return nn.Sequential(nn.Linear(10, 10), nn.ReLU(), QLinear(quantizer, 10, 10))


torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="PyTorch has dropped TorchScript"
)
FLAT = batches(4, shape=(8, 10))


def test_a_compiled_model_that_shares_the_references_tensors():
    model, alone = twins(Net, Traceable)
    data = Last(batches(), model.state_dict)
    result = check(model, torch.compile(model, backend="aot_eager"), data)
    result.assert_agree()
    assert "12 modules compared" in str(result)
    # Both sides' runs of each step left the state where one does.
    expected = 1.0
    for _ in range(5):
        expected = 0.9 * expected + 1
    assert float(data.seen["fc1.input_quant.state"]) == pytest.approx(expected)
    assert not torch.equal(data.seen["fc1.weight"], alone.fc1.weight)
    torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=0)


def test_inductor():
    reference, candidate = twins(small)
    result = check(reference, torch.compile(candidate), FLAT, before_step=None)
    result.assert_agree()
    assert "6 modules compared" in str(result)


def test_stock_quantizers_that_break_the_graph():
    reference, candidate = twins(Net, stock)
    candidate.fc1.input_quant.activation_post_process.averaging_constant = 0.1
    result = check(reference, torch.compile(candidate, backend="aot_eager"), before_step=None)
    assert found(result) == (1, "fc1.input_quant.activation_post_process", "moving-rate")


def test_a_model_that_was_compiled_and_run_before():
    reference, candidate = twins(small, HomeMade)
    compiled = torch.compile(candidate, backend="aot_eager")
    for model in (reference, compiled):
        model(FLAT[0][0])
    check(reference, compiled, FLAT, before_step=None).assert_agree()


def test_nothing_compiled_is_inconclusive():
    reference, candidate = twins(lambda: nn.Sequential(fused(), nn.Linear(10, 10)))
    with torch.compiler.set_stance("force_eager"):
        result = check(reference, torch.compile(candidate, backend="aot_eager"), FLAT)
    assert result.verdict == "inconclusive"
    assert "no compiled graph" in result.reason


def test_stock_fused_quantizers_in_a_sequential_are_compiled_or_inconclusive():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    reference, candidate = twins(lambda: nn.Sequential(fused(), nn.Linear(10, 10), fused()))
    torch.compile(copy.deepcopy(candidate), backend=backend)(FLAT[0][0])
    expected = "agree" if graphs else "inconclusive"
    assert check(reference, torch.compile(candidate, backend=backend), FLAT).verdict == expected


def rewriting(rewrite):
    """A compiler with a fault."""

    def compiler(graph, inputs):
        rewrite(graph.graph)
        graph.recompile()
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    return aot_autograd(fw_compiler=compiler, bw_compiler=lambda graph, inputs: graph)


def nodes(graph, name):
    return [node for node in graph.nodes if str(node.target).startswith(name)]


def test_a_compiler_fault_is_found_in_its_layer():
    def truncate(graph):
        nodes(graph, "aten.round")[-1].target = torch.ops.aten.trunc.default

    reference, candidate = twins(small)
    result = check(reference, torch.compile(candidate, backend=rewriting(truncate)), FLAT)
    assert found(result)[:2] == (0, "2.weight_quant")


def test_a_back_end_that_swaps_an_op_across_modules():
    def drop_relu(graph):
        nodes(graph, "aten.relu")[0].target = torch.ops.aten.abs.default

    reference, candidate = twins(small)
    result = check(reference, torch.compile(candidate, backend=rewriting(drop_relu)), FLAT)
    assert found(result)[:2] == (0, "1")
    assert (result.first.side, result.first.compiler_pass) == ("candidate", "back end")


def test_a_back_end_with_kernels_of_its_own_is_held_to_noise():
    def through_numpy(error):
        def backend(graph, inputs):
            def run(*args):
                with torch._C._DisableTorchDispatch():
                    return [torch.from_numpy(x.numpy() * (1 + error)) for x in graph(*args)]

            return run

        torch.compiler.reset()
        reference, candidate = twins(lambda: nn.Sequential(nn.Linear(10, 10), nn.Tanh()))
        return qparity.check(reference, torch.compile(candidate, backend=backend), FLAT)

    clean = through_numpy(0)
    assert clean and "opaque" in str(clean)
    assert through_numpy(1e-4).first.side == "candidate"


def test_what_ran_eagerly_is_counted():
    class Partly(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.act = nn.Linear(10, 10), nn.Tanh()
            self.act.forward = torch.compiler.disable(torch.tanh)

        def forward(self, x):
            return self.act(self.fc(x))

    reference, candidate = twins(Partly)
    result = check(reference, torch.compile(candidate, backend="eager"), FLAT)
    result.assert_agree()
    worth = result.to_dict()["worth"]
    assert (worth["compiled_ops"], worth["eager_ops"]) == (4, 4)
    assert "4 eagerly: in act" in str(result)


def test_a_hook_that_is_added_after_compiling():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc1, self.fc2 = nn.Linear(10, 10), nn.Linear(10, 10)

        def forward(self, x):
            return self.fc2(self.fc1(x).relu())

    def run(start):
        def before_step(model, step):
            if step == start:
                model.fc1.register_forward_hook(lambda module, args, y: y.clamp(-0.5, 0.5))

        torch.compiler.reset()
        reference, candidate = twins(Two)
        compiled = torch.compile(candidate, backend="aot_eager")
        return check(reference, compiled, FLAT, before_step=before_step)

    run(0).assert_agree()
    late = run(2)
    assert found(late) == (2, "fc1", "hook-lost")
    assert (late.first.side, late.first.compiler_pass) == ("candidate", "Dynamo's guards")
    assert "skip_nnmodule_hook_guards = False avoids it" in " ".join(str(late).split())


def test_pruning_with_its_pre_hook():
    def pruned():
        torch.manual_seed(0)
        model = small()
        prune.l1_unstructured(model[0], "weight", 0.3)
        return model

    check(pruned(), torch.compile(pruned(), backend="aot_eager"), FLAT).assert_agree()


def test_a_difference_of_the_users_own_has_no_side_and_no_pass():
    reference, candidate = twins(small)
    candidate[2].weight_quant.levels = 63
    first = check(reference, torch.compile(candidate, backend="aot_eager"), FLAT).first
    assert (first.layer, first.side, first.compiler_pass) == ("2.weight_quant", None, None)


def test_what_is_accepted_hides_nothing_behind_it():
    def run(factor, **options):
        torch.compiler.reset()
        reference, candidate = twins(lambda: nn.Sequential(*small(), nn.Linear(10, 10)))
        candidate[2].weight_quant.levels = 63
        candidate[3].register_forward_hook(lambda module, args, y: y * factor)
        return check(reference, torch.compile(candidate, backend="aot_eager"), FLAT, **options)

    run(1, accept={"2.weight_quant": "fewer levels"}).assert_agree()
    assert run(1.0001, accept={"2.weight_quant": "fewer levels"}).first.layer == "3"
    assert [each.layer for each in run(1.0001, keep_going=True).findings] == ["2.weight_quant", "3"]


def test_a_tolerance_holds_for_a_layer_inside_a_graph():
    def run(factor):
        torch.compiler.reset()
        reference, candidate = twins(small)
        candidate[0].register_forward_hook(lambda module, args, y: y * factor)
        compiled = torch.compile(candidate, backend="aot_eager")
        return check(reference, compiled, FLAT, tolerance={"0": (1e-3, 1e-4)})

    run(1.00001).assert_agree()
    assert run(1.01).first.layer == "0"


def test_a_step_of_the_users_own():
    def step(model, optimizer, batch):
        optimizer.zero_grad()
        for x, target in zip(*(each.chunk(2) for each in batch), strict=True):
            (loss := nn.functional.cross_entropy(model(x), target)).backward()
        optimizer.step()
        return loss

    def truncate(graph):
        nodes(graph, "aten.round")[-1].target = torch.ops.aten.trunc.default

    def run(backend):
        torch.compiler.reset()
        reference, candidate = twins(small)
        compiled = torch.compile(candidate, backend=backend)
        return qparity.check(reference, compiled, FLAT, step=step, optimizer=sgd)

    run("aot_eager").assert_agree()
    assert found(run(rewriting(truncate))) == (0, "2.weight_quant", "rounding-mode")


def test_compiled_in_place():
    reference, candidate = twins(Net, Traceable)
    candidate.fc1.compile(backend="aot_eager")
    check(reference, candidate, batches(2)).assert_agree()


def test_the_compiled_side_may_be_the_reference():
    reference, candidate = twins(small)
    candidate[2].input_quant.rate = 0.99
    result = check(torch.compile(reference, backend="aot_eager"), candidate, FLAT)
    assert found(result) == (0, "2.input_quant", "moving-rate")


def exported(model):
    return torch.export.export(model, (batches()[0][0],))


def test_export():
    reference, candidate = twins(Net, Traceable)
    result = check(reference, exported(candidate), before_step=None)
    result.assert_agree()
    assert "12 modules compared" in str(result)


@pytest.mark.parametrize(
    "freeze",
    [
        exported,
        pytest.param(
            lambda model: torch.jit.trace(model, batches()[0][0], check_trace=False),
            marks=torchscript,
        ),
    ],
)
def test_a_mode_frozen_into_the_graph(freeze):
    reference, candidate = twins(Net, lambda: nn.Identity())
    candidate = freeze(candidate)
    reference.load_state_dict(
        candidate.state_dict if hasattr(candidate, "module") else candidate.state_dict()
    )
    assert found(check(reference, candidate)) == (EVAL_STEP, "bn", "mode-frozen")


def test_an_exported_dropout_at_another_rate():
    def run(rate):
        reference, candidate = twins(lambda: nn.Sequential(nn.Linear(10, 10), nn.Dropout(0.1)))
        candidate[1].p = rate
        return check(reference, torch.export.export(candidate, FLAT[0][:1]), FLAT, before_step=None)

    run(0.1).assert_agree()
    assert found(run(0.5)) == (0, "1", "attribute-changed")


@torchscript
def test_a_traced_conversion_to_integers(monkeypatch):
    # Without VNNI, the x86 kernels saturate on the full range.
    monkeypatch.setattr(torch.backends.quantized, "engine", "qnnpack")

    def run(shift):
        torch.manual_seed(0)
        layers = ao.QuantStub(), nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 10), ao.DeQuantStub()
        model = nn.Sequential(*layers)
        model.qconfig = ao.QConfig(
            ao.FakeQuantize.with_args(quant_min=0, quant_max=255), ao.default_weight_fake_quant
        )
        ao.prepare_qat(model, inplace=True)
        for x, _ in FLAT:
            model(x)
        model.eval().apply(ao.disable_observer)
        shifted = copy.deepcopy(model)
        shifted[3].bias.data += shift
        traced = torch.jit.trace(ao.convert(shifted), FLAT[0][0])
        return qparity.check(model, traced, FLAT)

    run(0).assert_agree()
    assert run(0.1).verdict == "diverge"


@torchscript
def test_torchscript():
    reference, candidate = twins(Net, Traceable)
    check(reference, torch.jit.script(candidate)).assert_agree()


@torchscript
def test_a_fault_without_state_in_torchscript_is_placed():
    reference, candidate = twins(Net, Traceable)
    candidate.fc1.weight_quant.levels = 7
    assert found(check(reference, torch.jit.script(candidate)))[:2] == (0, "fc1.weight_quant")


@torchscript
def test_torchscript_is_put_back():
    reference, candidate = twins(Net, Traceable)
    start = copy.deepcopy(reference.state_dict())
    scripted = torch.jit.script(candidate)
    check(reference, scripted, batches(4)).assert_agree()
    assert all(each.training for each in scripted.modules())
    torch.testing.assert_close(dict(scripted.state_dict()), dict(start), rtol=0, atol=0)


@torchscript
def test_the_referee_sees_a_reference_whose_candidate_is_a_graph(monkeypatch):
    real = torch.fake_quantize_per_tensor_affine

    def run():
        reference, candidate = twins(lambda: nn.Sequential(stock(), nn.Linear(10, 10)))
        for model in (reference, candidate):
            model(FLAT[0][0])
            model.apply(ao.disable_observer)
        return check(reference, torch.jit.trace(candidate, FLAT[0][0]), FLAT)

    run().assert_agree()
    monkeypatch.setattr(
        torch, "fake_quantize_per_tensor_affine", lambda *args: real(*args[:3], -100, 100)
    )
    assert found(run())[:2] == (0, "0")


def test_a_compiled_model_with_a_quantizer_that_is_called_twice():
    model = nn.Sequential(*[QLinear(stock, 10, 10)] * 2)
    result = check(model, torch.compile(model, backend="eager"), FLAT[:2])
    assert result and "2 audited" in str(result)
