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
    stock,
    twins,
)
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.ao import quantization as ao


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
    assert "12 modules tapped" in str(result)
    # Four runs of each step left the state where one does.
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
    assert "6 modules tapped" in str(result)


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


def test_a_compiler_fault_that_taps_hide():
    def drop_relu_if_untapped(graph):
        if not nodes(graph, "qparity"):
            nodes(graph, "aten.relu")[0].target = torch.ops.aten.abs.default

    reference, candidate = twins(small)
    result = check(
        reference, torch.compile(candidate, backend=rewriting(drop_relu_if_untapped)), FLAT
    )
    assert found(result)[0] == 0
    assert "without taps" in str(result)


def test_rounding_that_taps_hide_is_noted():
    def nudge_if_untapped(graph):
        if not nodes(graph, "qparity"):
            nodes(graph, "aten.addmm")[0].kwargs = {"alpha": 1 + 2**-23}

    reference, candidate = twins(small)
    result = check(reference, torch.compile(candidate, backend=rewriting(nudge_if_untapped)), FLAT)
    result.assert_agree()
    assert any("taps changed" in note for note in result.notes)


def test_taps_that_a_compiler_deletes_are_inconclusive():
    def delete_taps(graph):
        for node in nodes(graph, "qparity"):
            node.target, node.args = torch.ops.aten.clone.default, node.args[:1]

    reference, candidate = twins(small)
    result = check(reference, torch.compile(candidate, backend=rewriting(delete_taps)), FLAT)
    assert result.verdict == "inconclusive"
    assert "did not come back" in result.reason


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
    assert "12 modules tapped" in str(result)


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


@torchscript
def test_torchscript():
    reference, candidate = twins(Net, Traceable)
    check(reference, torch.jit.script(candidate)).assert_agree()


@torchscript
def test_a_fault_without_state_in_torchscript_is_narrowed_down():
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
def test_the_referee_sees_a_reference_whose_candidate_takes_no_taps(monkeypatch):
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
