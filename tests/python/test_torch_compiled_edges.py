"""What a float64 replay and an interval cannot tell: NaNs, ties, draws, types and shared memory."""

import copy

import pytest
import torch
import torch.nn.functional as F
from compiler_faults import aten, lowered_as, wrong_lowering, wrong_pass
from models import batches, sgd
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.lowering import lowerings
from torch.utils.checkpoint import checkpoint

import qparity

prims = torch.ops.prims
SOUND = dict(lowerings)
FLAT = batches(2, shape=(8, 16))
X = FLAT[0][0]


class Layer(nn.Module):
    def __init__(self, function, state=None):
        super().__init__()
        self.function = function
        self.register_buffer("state", state)

    def forward(self, x):
        return self.function(x) if self.state is None else self.function(x, self.state)


def compiled(model, backend):
    torch.compiler.reset()
    return torch.compile(copy.deepcopy(model), backend=backend)


def evaluate(layer, x=X, backend="inductor"):
    model = nn.Sequential(layer if isinstance(layer, nn.Module) else Layer(layer)).eval()
    return qparity.check(model, compiled(model, backend), [x])


def train(layer, backend="inductor", dtype=torch.float32, **options):
    torch.manual_seed(0)
    middle = layer if isinstance(layer, nn.Module) else Layer(layer)
    model = nn.Sequential(nn.Linear(16, 16), middle, nn.Linear(16, 10)).to(dtype)
    data = [(x.to(dtype), target) for x, target in FLAT]
    candidate = compiled(model, backend)
    return qparity.check(model, candidate, data, loss=F.cross_entropy, optimizer=sgd, **options)


def blamed(result):
    assert result.verdict == "diverge", result
    return result.first.side, result.first.compiler_pass


def rewriting(rewrite):
    def backend(graph, _):
        rewrite(graph.graph)
        graph.recompile()
        return graph

    return backend


def test_what_a_kernel_makes_of_a_nan():
    def cleaned(x):
        return (x + 1.5).log().nan_to_num(0.0)

    evaluate(cleaned).assert_agree()
    with lowered_as(aten.log.default, lambda x: SOUND[aten.log.default](SOUND[aten.abs](x))):
        assert blamed(evaluate(cleaned)) == ("candidate", "lowering of aten.log")


def test_one_tie_among_indices_excuses_no_other_row():
    layer = Layer(lambda x, table: table[(x.clamp(max=1.5) * 1.1).argmax(1)], torch.arange(16))
    tied = X.clone()
    tied[0, :2] = 2
    evaluate(layer, tied).assert_agree()
    with wrong_lowering(1, aten.index.Tensor):
        assert blamed(evaluate(layer, tied)) == ("candidate", "lowering of aten.index")


def test_an_exact_tie_is_no_near_tie():
    def away(x):
        return SOUND[aten.floor](SOUND[aten.add](x, 0.5))

    tied = X.clone()
    tied[0, 0] = 0.25
    with lowered_as(aten.round.default, away):
        evaluate(lambda x: (x / 0.5).round()).assert_agree()
        result = evaluate(lambda x: (x / 0.5).round(), tied)
    assert blamed(result) == ("candidate", "lowering of aten.round")


def straight_through(x):
    level = x / 0.3
    return (level + (level.round() - level).detach()).clamp(-2, 1) * 0.3


def test_the_top_level_keeps_its_gradient():
    def gated(x):
        level = x / 0.3
        level = level + (level.round() - level).detach()
        return torch.where(level <= 1, level, 1)

    train(straight_through).assert_agree()
    with lowered_as(aten.le.Scalar, SOUND[aten.lt.Scalar]):
        assert blamed(train(gated)) == ("candidate", "lowering of aten.le")


def test_two_draws_from_one_seed():
    def one_seed(graph):
        for node in graph.find_nodes(op="call_function", target=prims.inductor_lookup_seed.default):
            node.args = (node.args[0], 0)

    def twice(x):
        return F.dropout(x, 0.3) + F.dropout(x.tanh(), 0.3)

    train(twice).assert_agree()
    with wrong_pass(one_seed):
        assert blamed(train(twice))[0] == "candidate"


def test_random_numbers_of_another_width():
    op = prims.inductor_random.default
    with lowered_as(op, lambda *args, **kw: SOUND[aten.mul](SOUND[op](*args, **kw), 1.2)):
        result = evaluate(lambda x: x + torch.randn_like(x), X.repeat(32, 1))
    assert blamed(result) == ("candidate", "lowering of prims.inductor_random")


def test_stochastic_rounding_and_gumbel_noise():
    def noisy(x):
        rounded = x.floor() + torch.bernoulli((x - x.floor()).detach())
        return x + (rounded - x).detach() + F.gumbel_softmax(x)

    train(noisy).assert_agree()


def test_bits_complex_numbers_and_special_functions_agree():
    def mixed(x):
        truncated = ((x * 1.1).view(torch.int32) & -65536).view(torch.float32)
        turned = torch.view_as_real(torch.view_as_complex((x * 1.1).view(8, 8, 2)) * 1j)
        image = x[None, None]
        resized = F.interpolate(image, (26, 82)), F.interpolate(image * 1.1, (7, 9), mode="bicubic")
        window = x * torch.hann_window(16)
        return truncated, turned, torch.fft.rfft(x).abs(), torch.frexp(x * 1.1), resized, window

    evaluate(mixed).assert_agree()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decompositions_agree(dtype):
    def decomposed(x):
        return F.hardsigmoid(x) + x.frac() + x.flip(0).log_softmax(1)

    train(decomposed, "aot_eager_decomp_partition", dtype).assert_agree()


def test_a_decomposition_that_loses_its_range():
    def backend(graph, inputs):
        table = {aten.softplus.default: lambda x, *_: x.exp().log1p().clamp(max=1000)}
        return aot_autograd(fw_compiler=lambda g, _: g, decompositions=table)(graph, inputs)

    evaluate(nn.Softplus(threshold=200), X, backend).assert_agree()
    first = evaluate(nn.Softplus(threshold=88), X.abs() + 100, backend).first
    assert (first.side, first.layer, first.op) == ("candidate", "0", "aten.exp")


def test_a_compiler_keeps_the_types():
    def halved(graph):
        (output,) = graph.find_nodes(op="output")
        with graph.inserting_before(output):
            output.args = ((graph.call_method("long", output.args[0]),),)

    def under_autocast(graph, _):
        return torch.autocast("cpu", torch.bfloat16)(graph.forward)

    assert blamed(evaluate(torch.round, backend=rewriting(halved))) == ("candidate", "back end")
    model = nn.Sequential(nn.Linear(16, 16), Layer(lambda x: x.float()))
    first = evaluate(model, backend=under_autocast).first
    assert (first.side, first.layer, first.cause) == ("candidate", "0.0", "low-precision")


def test_the_user_may_mean_another_type():
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh())
    qparity.check(model, compiled(copy.deepcopy(model).bfloat16(), "aot_eager"), [X]).assert_agree()


@torch.library.custom_op("edges::reverse", mutates_args=("target",))
def reverse(source: torch.Tensor, target: torch.Tensor) -> None:
    for index in range(len(source)):
        target[-1 - index] = source[index]


@torch.library.custom_op("edges::observe", mutates_args=())
def observe(x: torch.Tensor, top: torch.Tensor) -> torch.Tensor:
    top.copy_(x.abs().max())
    return x.clone()


observe.register_fake(lambda x, top: torch.empty_like(x))


def test_a_copy_before_an_op_that_writes_is_needed():
    def without_clone(graph):
        (clone,) = graph.find_nodes(op="call_method", target="clone")
        clone.replace_all_uses_with(clone.args[0])

    def layer(source):
        return Layer(
            lambda x, state: (reverse(source(x, state), state), x + state)[1], X[0].clone()
        )

    evaluate(layer(lambda x, _: x.mean(0))).assert_agree()
    result = evaluate(layer(lambda _, state: state.clone()), backend=rewriting(without_clone))
    assert blamed(result) == ("candidate", "back end")


def test_a_write_that_is_not_declared_is_lost():
    layer = Layer(lambda x, top: (observe(x.detach(), top), x * 2)[1], torch.zeros(()))
    train(layer, "eager").assert_agree()
    assert train(layer, "aot_eager").first.tensor == "1/state"


def test_an_output_that_becomes_a_view_of_the_state():
    def without_product(graph):
        for node in graph.find_nodes(op="call_method", target="mul"):
            node.replace_all_uses_with(node.args[0])

    def breaks(x, state):
        copied, y = state.mul(1.0), x.tanh()
        torch._dynamo.graph_break()
        return y + copied.add_(1)

    result = evaluate(Layer(breaks, X[0].clone()), backend=rewriting(without_product))
    assert blamed(result) == ("candidate", "back end")


def test_a_backward_hook_that_is_added_after_compiling():
    def before_step(model, step):
        if step == 1:
            layer = model.get_submodule("1")
            layer.register_full_backward_hook(lambda module, given, _: (given[0] * 0.5,))

    class Outer(nn.Sequential):
        def forward(self, x):
            return super().forward(x)

    model = Outer(nn.Linear(16, 10), nn.Tanh())
    candidate = compiled(model, "aot_eager")
    first = qparity.check(
        model, candidate, FLAT, loss=F.cross_entropy, before_step=before_step
    ).first
    assert (first.step, first.layer, first.cause) == (1, "1", "hook-lost")


def test_a_checkpointed_norm_updates_twice_in_eager_alone():
    class Recomputed(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(16)

        def forward(self, x):
            return checkpoint(self.norm, x, use_reentrant=False)

    first = train(Recomputed(), "aot_eager").first
    assert (first.layer, first.cause) == ("1.norm", "observer-updated-twice")
