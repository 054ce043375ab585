"""Inductor's own graphs and kernels, as a user's torch.compile makes them."""

import contextlib
import copy
import re
from unittest import mock

import pytest
import torch
from compiler_faults import Blocks, aten, scaled_tanh, uncached, wrong_lowering, wrong_pass
from models import Last, Net, QLinear, Traceable, batches, check, found, sgd, stock, twins
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import decomposition, lowering
from torch._inductor.codecache import PyCodeCache
from torch._inductor.output_code import CompiledFxGraph

import qparity

FLAT = batches(3, shape=(8, 16))
TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def run(make=Blocks, dtype=torch.float32, data=FLAT, compile=torch.compile, **options):
    torch.compiler.reset()
    reference, candidate = (each.to(dtype) for each in twins(make))
    data = [(x.to(dtype), target) for x, target in data]
    return check(reference, compile(candidate), data, **{"before_step": None} | options)


def place(result):
    first = result.first
    return (*found(result)[:2], first.side, first.compiler_pass)


def plain(*middle):
    return lambda: nn.Sequential(nn.Linear(16, 16), *copy.deepcopy(middle), nn.Linear(16, 10))


def words(result):
    return " ".join(str(result).split())


@pytest.mark.parametrize("dtype", TYPES)
def test_sound_blocks_agree_from_a_cold_and_a_warm_cache(dtype):
    cold = run(dtype=TYPES[dtype])
    hits = counters["aot_autograd"]["autograd_cache_hit"]
    warm = run(dtype=TYPES[dtype])
    assert counters["aot_autograd"]["autograd_cache_hit"] > hits
    assert cold and "opaque" not in str(cold)
    assert warm.to_dict() == cold.to_dict()


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-4), ("bfloat16", 0.01)])
def test_a_wrong_pass_is_named(dtype, error):
    with wrong_pass(scaled_tanh(error)):
        result = run(dtype=TYPES[dtype])
    assert place(result) == (0, "blocks.1.act", "candidate", "post_grad_custom_post_pass")
    assert result.first.cause == "operand-scaled"
    assert "post_grad_custom_post_pass = None avoids it" in words(result)


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-4), ("bfloat16", 0.03)])
def test_a_wrong_lowering_is_named(dtype, error, tmp_path, command):
    with wrong_lowering(error):
        result = run(dtype=TYPES[dtype], out=tmp_path)
    assert place(result) == (0, "blocks.1.act", "candidate", "lowering of aten.tanh")
    assert result.first.op == "aten.tanh" and result.first.source.startswith("compiler_faults.py:")
    stored = command("diff", tmp_path / "reference.h5", tmp_path / "candidate.h5")["first"]
    assert stored["pass"] == "lowering of aten.tanh" and "fused" in stored["kernel"]


def test_a_wrong_decomposition_is_named():
    def silu(x):
        return x * torch.sigmoid(x * 1.001)

    table = decomposition.select_decomp_table() | {aten.silu.default: silu}
    with uncached(), mock.patch.dict(decomposition.select_decomp_table(), table):
        result = run(plain(nn.SiLU()))
    assert place(result) == (0, "1", "candidate", "decomposition of aten.silu")


def test_a_fault_of_the_backward_pass_alone():
    def rewrite(graph):
        for node in graph.find_nodes(op="call_function", target=aten.sub.Tensor):
            node.args = (1.001, node.args[1])

    with wrong_pass(rewrite):
        result = run(plain(nn.Tanh()))
    assert place(result) == (0, "1", "candidate", "post_grad_custom_post_pass")
    assert result.to_dict()["first"]["phase"] == "backward"


def compiled_before(model):
    compiled, state = torch.compile(model), copy.deepcopy(model.state_dict())
    compiled(FLAT[0][0]).sum().backward()
    model.load_state_dict(state)
    model.zero_grad()
    return compiled


def test_a_model_that_was_compiled_before_the_check():
    clean = run(compile=compiled_before)
    assert clean and "opaque" not in str(clean)
    with wrong_lowering(1e-4):
        result = run(compile=compiled_before)
    assert place(result) == (0, "blocks.1.act", "candidate", "lowering of aten.tanh")


def test_the_code_in_the_cache_is_what_is_checked(tmp_path, monkeypatch):
    """No key has the lowerings in it, so the wrong kernel outlives the wrong lowering."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with wrong_lowering(0.01, cached=True):
        torch.compile(twins(plain(nn.Tanh()))[1])(FLAT[0][0]).sum().backward()
    assert place(run(plain(nn.Tanh())))[:3] == (0, "1", "candidate")


def test_regional_compilation_and_dynamic_shapes():
    def regional(model):
        for block in model.blocks:
            block.compile(dynamic=True)
        return model

    data = [batches(1, (size, 16), size)[0] for size in (8, 5, 7)]
    run(data=data, compile=regional).assert_agree()
    with wrong_lowering(1e-4):
        assert place(run(data=data, compile=regional))[:3] == (0, "blocks.1.act", "candidate")


def test_stock_quantizers_between_graph_breaks():
    reference, candidate = twins(Net, stock)
    result = check(reference, torch.compile(candidate), batches(4))
    assert result and result.to_dict()["worth"]["eager_ops"] > 0


def test_dropout_takes_the_kernels_mask_and_its_gradient_must_too():
    run(plain(nn.GELU(), nn.Dropout(0.3))).assert_agree()

    def other_mask(graph):
        if any(node.name.startswith("tangents") for node in graph.nodes):
            (mask,) = (n for n in graph.find_nodes(op="placeholder") if n.name.startswith("gt"))
            with graph.inserting_before(next(iter(mask.users))):
                other = graph.call_function(torch.ops.prims.rev.default, (mask, [0]))
            mask.replace_all_uses_with(other, lambda user: user is not other)

    with wrong_pass(other_mask):
        result = run(plain(nn.GELU(), nn.Dropout(0.3)))
    assert place(result) == (0, "2", "candidate", "post_grad_custom_post_pass")


def test_a_compiled_reference_with_dropout():
    reference, candidate = twins(plain(nn.GELU(), nn.Dropout(0.3)))
    check(torch.compile(reference), candidate, FLAT, before_step=None).assert_agree()


def test_a_compiled_optimizer():
    def compiled_sgd(params):
        optimizer = sgd(params)
        optimizer.step = torch.compile(optimizer.step)
        return optimizer

    def again():
        return run(plain(), compile=lambda model: model, optimizer=(sgd, compiled_sgd))

    def less_momentum(graph):
        for node in graph.nodes:
            node.args = torch.fx.node.map_aggregate(node.args, lambda x: 0.8 if x == 0.9 else x)

    again().assert_agree()
    with wrong_pass(less_momentum):
        result = again()
    assert found(result)[0] == 1
    assert place(result)[2:] == ("candidate", "post_grad_custom_post_pass")


class Bins(nn.Module):
    def __init__(self, divide):
        super().__init__()
        self.divide = divide
        self.register_buffer("width", torch.tensor(0.1))

    def forward(self, x):
        return self.divide(x, self.width)


def readings(offset):
    grid = torch.arange(64).view(8, 8) % 8 * 0.5 + 0.5
    return [grid + offset]


def test_near_ties_have_a_budget_in_a_kernel():
    """1.0 // 0.1 is 9, and the floor of the rounded quotient is 10."""

    def floored(a, b, rounding_mode=None):
        return lowering.lowerings[aten.floor.default](lowering.lowerings[aten.div.Tensor](a, b))

    def again(offset):
        torch.compiler.reset()
        model = nn.Sequential(Bins(lambda x, w: torch.div(x, w, rounding_mode="floor")))
        return qparity.check(model, torch.compile(copy.deepcopy(model)), readings(offset))

    with uncached(), mock.patch.dict(lowering.lowerings, {aten.div.Tensor_mode: floored}):
        again(0.05).assert_agree()
        assert found(again(0)) == (0, "0", "tie-rounding")


def test_near_ties_have_a_budget_between_eager_models():
    models = [
        nn.Sequential(Bins(each)) for each in (torch.floor_divide, lambda x, w: (x / w).floor())
    ]
    qparity.check(*models, readings(0.05)).assert_agree()
    assert found(qparity.check(*models, readings(0))) == (0, "0", "tie-rounding")


@contextlib.contextmanager
def after_each_kernel(change):
    with contextlib.ExitStack() as stack:
        for module in PyCodeCache.modules:
            kernels = {k: v for k, v in vars(module).items() if k.startswith("cpp_fused")}
            for name, sound in kernels.items():

                def kernel(*args, name=name, sound=sound):
                    sound(*args)
                    with torch._C._DisableTorchDispatch():
                        change(name, args)

                stack.enter_context(mock.patch.object(module, name, kernel))
        yield


def test_a_fault_that_starts_in_a_step_which_is_not_examined(monkeypatch):
    monkeypatch.setattr("qparity._aten.stepper.TorchStepper.small_step", 0)
    reference, candidate = twins(plain(nn.Tanh()))
    compiled, now = torch.compile(candidate), []

    def change(name, args):
        if now[-1] == 5 and "tanh_0" in name:
            args[-1].mul_(1.0001)

    def again():
        return check(reference, compiled, FLAT * 3, before_step=lambda _, step: now.append(step))

    clean = again()
    assert clean and clean.to_dict()["worth"]["examined_steps"] == 1
    with after_each_kernel(change):
        assert place(again()) == (5, "1", "candidate", "code generation")


def test_watching_changes_nothing():
    def make():
        return nn.Sequential(nn.Linear(16, 10), nn.Dropout(0.2), QLinear(Traceable, 10, 10))

    def settings():
        configs = torch._dynamo.config, torch._inductor.config, torch._functorch.config
        return [each.get_config_copy() for each in configs], nn.Module._call_impl

    def compiled_by(train):
        torch.compiler.reset()
        counters.clear()
        reference, candidate = twins(make)
        sources, call = [], CompiledFxGraph.__call__

        def noting(graph, inputs):
            sources.append(re.sub("# .*", "", graph.source_code))
            return call(graph, inputs)

        with mock.patch.object(CompiledFxGraph, "__call__", noting):
            state = train(reference, torch.compile(candidate))
        return state, sources, dict(counters["stats"]), dict(counters["frames"])

    def alone(_, model):
        optimizer = sgd(model.parameters())
        for number, (x, target) in enumerate(FLAT):
            model.train(number != 1)
            torch.manual_seed(number)
            with torch.set_grad_enabled(model.training):
                loss = nn.functional.cross_entropy(model(x), target)
            if model.training:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        return model.state_dict()

    def watched(reference, model):
        def before_step(model, number):
            model.train(number != 1)
            torch.manual_seed(number)

        data = Last(FLAT, model.state_dict)
        check(reference, model, data, before_step=before_step).assert_agree()
        return data.seen

    with uncached():
        plain_state, *plain_graphs = compiled_by(alone)
        before = settings()
        watched_state, *watched_graphs = compiled_by(watched)
        assert settings() == before
    torch.testing.assert_close(dict(watched_state), dict(plain_state), rtol=0, atol=0)
    assert watched_graphs == plain_graphs and len(plain_graphs[0]) == 5


BROKEN = {
    "lowering": lambda: mock.patch("qparity._compiled.inductor._lowered", None),
    "every hook": lambda: mock.patch("qparity._compiled.inductor.Hooks._wrap", lambda *_: False),
}


@pytest.mark.parametrize("broken", BROKEN)
def test_without_the_private_interfaces_a_graph_is_opaque(broken):
    with BROKEN[broken]():
        clean = run(plain(nn.Tanh()))
        assert clean and "private interfaces failed" in words(clean)
        with wrong_lowering(1e-4):
            assert run(plain(nn.Tanh())).first.side == "candidate"
        half = run(plain(nn.Tanh(), nn.SiLU()), torch.bfloat16)
        assert half.verdict == "inconclusive" and "1% could hide" in half.reason
        drawn = run(plain(nn.Dropout(0.3)))
        assert drawn.verdict == "inconclusive" and "random numbers" in drawn.reason
