"""Each class of bound passes the sound kernel, and finds the smallest error that it should."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree

from qparity._aten import fused
from qparity._aten.oracles import examine

aten = torch.ops.aten
GOALS = {torch.float32: 1e-5, torch.bfloat16: 1e-3, torch.float16: 1e-3}


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def mapped(change, value):
    return _pytree.tree_map_only(torch.Tensor, change, value)


def floats_in(value):
    leaves = _pytree.tree_leaves(value)
    return [each for each in leaves if isinstance(each, torch.Tensor) and each.is_floating_point()]


def sound(op, *args, **kwargs):
    return examine(op, args, kwargs, lambda: op(*args, **kwargs))[1]


def giving(result, op, *args, **kwargs):
    """The verdict on a kernel that returns `result`."""
    return examine(op, args, kwargs, lambda: result)[1]


def too_large(error, op, *args, **kwargs):
    """The verdict on a kernel whose first result is too large before it is rounded."""

    def first(returned, args):
        return floats_in(returned if op._schema.returns else args)[0]

    def run():
        wide = mapped(lambda t: t.float().clone() if t.is_floating_point() else t.clone(), args)
        wrong = first(op(*wide, **kwargs), wide).double() * (1 + error)
        returned = op(*args, **kwargs)
        first(returned, args).copy_(wrong)
        return returned

    return examine(op, args, kwargs, run)[1]


def convolution(x, weight, bias=None):
    return aten.convolution.default, x, weight, bias, [1, 1], [1, 1], [1, 1], False, [0, 0], 1


def batch_norm(r):
    x, *others = r(8, 6, 9, 9), r(6), r(6), r(6), r(6).abs()
    return aten.native_batch_norm.default, x, *(t.float() for t in others), True, 0.1, 1e-5


def batch_norm_backward(r):
    _, x, weight, bias, mean, var, *settings = batch_norm(r)
    saved = aten.native_batch_norm(x, weight, bias, mean, var, *settings)[1:]
    op = aten.native_batch_norm_backward.default
    return op, r(*x.shape), x, weight, mean, var, *saved, True, 1e-5, [True] * 3


def layer_norm_backward(r):
    x, weight, bias = r(16, 96), r(96), r(96)
    saved = aten.native_layer_norm(x, [96], weight, bias, 1e-5)[1:]
    op = aten.native_layer_norm_backward.default
    return op, r(16, 96), x, [96], *saved, weight, bias, [True] * 3


def attention_backward(r):
    operands = [r(1, 2, 8, 8) for _ in range(3)]
    results = aten._scaled_dot_product_flash_attention_for_cpu(*operands, 0.0, True)
    op = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    return op, r(1, 2, 8, 8), *operands, *results, 0.0, True


def max_pool_backward(r):
    x, window = r(2, 3, 12, 12), ([3, 3], [2, 2], [1, 1], [1, 1], False)
    pooled, indices = aten.max_pool2d_with_indices(x, *window)
    return aten.max_pool2d_with_indices_backward.default, r(*pooled.shape), x, *window, indices


def observer(x):
    on = torch.ones(1, dtype=torch.long)
    state = torch.tensor([-1.0]), torch.tensor([2.0]), torch.ones(1), torch.zeros(1).int()
    return aten._fused_moving_avg_obs_fq_helper.default, x, on, on, *state, 0.01, 0, 255, 0


def fake_quantize(x, scale=0.0173):
    return aten.fake_quantize_per_tensor_affine_cachemask.default, x, scale, 0, -128, 127


# From a maker of random tensors, to an op and its arguments.
ROUND_ONCE = {
    "add with alpha": lambda r: (aten.add_.Scalar, r(4099), 0.3, 0.7),
    "division by a number": lambda r: (aten.div.Tensor, r(4099), 0.3),
    "lerp": lambda r: (aten.lerp_.Scalar, r(4099), r(4099), 0.999),
    "addcmul": lambda r: (aten.addcmul.default, r(4099), r(4099), r(4099)),
    "rsqrt": lambda r: (aten.rsqrt.default, r(4099).abs()),
    "gelu backward": lambda r: (aten.gelu_backward.default, r(4099), r(4099)),
    "silu backward": lambda r: (aten.silu_backward.default, r(4099), r(4099)),
    "an op without a formula": lambda r: (aten.atan2.default, r(4099), r(4099)),
    "foreach": lambda r: (aten._foreach_mul_.Scalar, [r(4099), r(3)], 0.9),
    "sum": lambda r: (aten.sum.dim_IntList, r(300, 500), [0]),
    "cumsum": lambda r: (aten.cumsum.default, r(40, 50), 1),
    "addmm": lambda r: (aten.addmm.default, r(40), r(30, 2000), r(2000, 40)),
    "bmm": lambda r: (aten.bmm.default, r(3, 20, 64), r(3, 64, 20)),
    "convolution": lambda r: convolution(r(2, 64, 8, 8), r(16, 64, 3, 3)),
    "softmax": lambda r: (aten._softmax.default, r(16, 300), 1, False),
    "log softmax": lambda r: (aten._log_softmax.default, r(16, 300), 1, False),
    "batch norm": batch_norm,
    "batch norm backward": batch_norm_backward,
    "layer norm": lambda r: (aten.native_layer_norm.default, r(16, 96), [96], r(96), r(96), 1e-5),
    "average pool": lambda r: (aten.avg_pool2d.default, r(2, 3, 30, 30), [3, 3]),
    "fake quantize": lambda r: fake_quantize(r(4099)),
}
ROUND_INSIDE = {
    "convolution backward": lambda r: (
        aten.convolution_backward.default,
        *(r(2, 16, 8, 8), r(2, 8, 8, 8), r(16, 8, 3, 3), [16]),
        *convolution(None, None)[4:],
        [True] * 3,
    ),
    "layer norm backward": layer_norm_backward,
    "attention": lambda r: (
        aten._scaled_dot_product_flash_attention_for_cpu.default,
        *(r(1, 4, 20, 16), r(1, 2, 20, 16), r(1, 2, 20, 16), 0.0, True),
    ),
    "attention backward": attention_backward,
    "max pool backward": max_pool_backward,
    "embedding backward": lambda r: (
        aten.embedding_dense_backward.default,
        *(r(40, 8), torch.randint(20, (40,)), 30, 3, False),
    ),
    "loss": lambda r: (
        aten.nll_loss_forward.default,
        *(r(8, 5).abs(), torch.randint(5, (8,)), None, 1, -100),
    ),
}


def made(case, dtype):
    return case(lambda *shape: torch.randn(shape).to(dtype))


@pytest.mark.parametrize("dtype", GOALS, ids=str)
@pytest.mark.parametrize("name", ROUND_ONCE | ROUND_INSIDE)
def test_passes_the_kernel_and_finds_a_small_error(name, dtype):
    case = (ROUND_ONCE | ROUND_INSIDE)[name]
    error = 0.1 if name in ROUND_INSIDE and dtype != torch.float32 else GOALS[dtype]
    examined = sound(*made(case, dtype))
    assert examined.finding is None
    assert examined.smallest_error < 2 * max(error, torch.finfo(dtype).eps)
    assert too_large(error, *made(case, dtype)).finding


@pytest.mark.parametrize("dtype", GOALS, ids=str)
def test_fused_adam(dtype):
    def arguments():
        tensors = [[torch.randn(4099).abs().to(dtype)] for _ in range(4)]
        return aten._fused_adamw_.default, *tensors, [], [torch.tensor(3.0)]

    settings = dict(lr=0.1, beta1=0.9, beta2=0.999, weight_decay=0.1, eps=1e-8)
    settings |= dict(amsgrad=False, maximize=False)
    assert sound(*arguments(), **settings).finding is None
    assert too_large(GOALS[dtype], *arguments(), **settings).finding


def test_a_fused_optimizer_that_skips_the_update():
    settings = dict(weight_decay=0.0, momentum=0.0, lr=0.1, dampening=0.0)
    settings |= dict(nesterov=False, maximize=False, is_first_step=False)
    arguments = aten._fused_sgd_.default, [torch.randn(70)], [torch.randn(70)], []
    assert sound(*arguments, **settings).finding is None
    assert giving(None, *arguments, **settings).finding.differing == 70


def test_state_that_the_schema_does_not_declare():
    op, *args = made(batch_norm, torch.float32)

    def run():
        results = op(*args)
        args[4].mul_(1 + 1e-5)
        return results

    assert examine(op, tuple(args), {}, run)[1].finding


@pytest.mark.parametrize("position", [4, 5, 6, 7], ids=["min", "max", "scale", "zero point"])
def test_the_fused_observers_state(position):
    op, *args = call = observer(torch.randn(999))
    assert sound(*call).finding is None

    def run():
        results = op(*args)
        state = call[position]
        state.copy_(state * (1 + 1e-5) if state.is_floating_point() else state + 1)
        return results

    assert examine(op, tuple(args), {}, run)[1].finding


def test_a_long_sum_of_equal_terms_may_drift():
    left, right = torch.full((2, 200_000), 0.1), torch.ones(200_000, 3)
    one_by_one = torch.tensor(left[0].numpy().cumsum()[-1]).expand(2, 3).contiguous()
    assert abs(one_by_one[0, 0] / 20_000 - 1) > 1e-3
    assert giving(one_by_one, aten.mm.default, left, right).finding is None
    assert giving(one_by_one * 1.05, aten.mm.default, left, right).finding
    assert giving(one_by_one[:, 0], aten.sum.dim_IntList, left, [1]).finding is None


@pytest.mark.parametrize("name", ROUND_ONCE | ROUND_INSIDE)
@pytest.mark.parametrize("special", [1e-39, 3e19, torch.inf, torch.nan])
def test_special_values(name, special):
    def some_special(*shape):
        x = torch.randn(shape)
        return torch.where(torch.rand(shape) < 0.05, x.sign() * special, x)

    assert sound(*(ROUND_ONCE | ROUND_INSIDE)[name](some_special)).finding is None


def test_a_nan_that_is_lost_or_made_up():
    x = torch.tensor([1.0, torch.nan, 2.0])
    assert giving(x.nan_to_num(), aten.relu.default, x).finding.index == 1
    assert giving(x, aten.mul.Tensor, x.nan_to_num(), 1.0).finding.index == 1


def test_moves_and_integers_are_exact():
    x = torch.randn(5, 4)
    off = x.clone()
    off[3, 2] = torch.nextafter(off[3, 2], torch.tensor(9.0))
    assert sound(aten.clone.default, x).oracle == "exact"
    assert giving(off, aten.clone.default, x).finding.index == 14
    assert giving(off.flip(0), aten.flip.default, x, [0]).finding
    words = torch.tensor([2**62 + 1])
    assert sound(aten.add.Tensor, words, 2).finding is None
    assert giving(words + 1, aten.add.Tensor, words, 2).finding


def test_a_cast_that_truncates():
    x = torch.randn(99)
    cut = (x.view(torch.int32) & -65536).view(torch.float32).bfloat16()
    assert sound(aten._to_copy.default, x, dtype=torch.bfloat16).finding is None
    assert giving(cut, aten._to_copy.default, x, dtype=torch.bfloat16).finding


def test_a_kernel_that_rounds_ties_away_from_zero():
    a, b = torch.randn(2, 300).bfloat16()
    for op in (aten.add.Tensor, aten.sub.Tensor):
        exact = op(a.float(), b.float())
        away = ((exact.view(torch.int32) + 32768) & -65536).view(torch.float32).bfloat16()
        assert sound(op, a, b).finding is None
        assert giving(away, op, a, b).finding
        assert giving(away, aten._to_copy.default, exact, dtype=torch.bfloat16).finding


def test_any_index_of_an_equal_value_is_right():
    x, at = torch.tensor([3.0, 1.0, 3.0, 2.0]), torch.tensor
    assert giving(at(2), aten.argmax.default, x).finding is None
    assert giving(at(3), aten.argmax.default, x).finding
    top = at([3.0, 3.0])
    for indices, right in (([2, 0], True), ([0, 2], True), ([0, 0], False), ([0, 3], False)):
        assert (giving((top, at(indices)), aten.topk.default, x, 2).finding is None) == right
    plane, ones = torch.ones(1, 2, 4), torch.ones(1, 1, 2)
    pool = aten.max_pool2d_with_indices.default, plane, [2, 2]
    assert giving((ones, at([[[5, 7]]])), *pool).finding is None
    assert giving((ones, at([[[2, 7]]])), *pool).finding


def test_either_level_is_right_only_near_a_tie():
    op, *args = fake_quantize(torch.tensor([0.25, 0.2501, 0.7]), 0.1)
    mask = torch.ones(3, dtype=torch.bool)
    verdicts = [
        giving((torch.tensor(levels) * 0.1, mask), op, *args)
        for levels in ([2, 3, 7], [3, 3, 7], [2, 2, 7])
    ]
    assert [each.finding is None for each in verdicts] == [True, True, False]
    assert verdicts[0].near_ties + verdicts[1].near_ties == 1
    assert giving((op(*args)[0], ~mask), op, *args).finding


def test_dropout_is_held_to_its_own_mask():
    call = aten.native_dropout.default, torch.randn(99), 0.3, True
    examined = sound(*call)
    assert (examined.oracle, examined.finding) == ("random", None)
    output, mask = call[0](*call[1:])
    assert giving((output * (1 + 1e-5), mask), *call).finding


def test_causes():
    a, b, bias = torch.randn(20, 50), torch.randn(50, 30), torch.randn(30)
    addmm = aten.addmm.default, bias, a, b
    halves, x = torch.arange(20) + 0.5, torch.randn(99)
    quantizer = fake_quantize(torch.cat([halves, x * 9]) / 4, 0.25)
    steps, mask = quantizer[1] * 4, torch.ones(119, dtype=torch.bool)
    for cause, result, call in [
        ("bias-dropped", a @ b, addmm),
        ("operand-scaled", a * 1.01 @ b + bias, addmm),
        ("low-precision", a.bfloat16().float() @ b.bfloat16().float() + bias, addmm),
        ("", a @ b + bias * 1.01, addmm),
        ("tie-rounding", (steps + 0.5).floor(), (aten.round.default, steps)),
        # Rounding everything up would give the same.
        ("", halves + 0.5, (aten.round.default, halves)),
        ("rounding-mode", x.floor(), (aten.round.default, x)),
        ("tie-rounding", ((steps + 0.5).floor() / 4, mask), quantizer),
        ("rounding-mode", (steps.trunc() / 4, mask), quantizer),
        ("gradient-scaled", 0.9 * aten.silu_backward(x, x), (aten.silu_backward.default, x, x)),
        ("", 0.9 * x.exp(), (aten.exp.default, x)),
    ]:
        assert giving(result, *call).finding.cause == cause


def test_declared_precision_widens_only_its_products():
    a, b = torch.randn(20, 50), torch.randn(50, 30)
    coarse = a.bfloat16().float() @ b.bfloat16().float()
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        assert giving(coarse, aten.mm.default, a, b).finding is None
        assert giving(coarse * 1.2, aten.mm.default, a, b).finding
        for name in ("convolution", "sum"):
            assert too_large(1e-5, *made(ROUND_ONCE[name], torch.float32)).finding
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.mark.filterwarnings("ignore:.*[Oo]verrid")
def test_a_kernel_that_is_wrong_in_float64_too():
    x, right = torch.randn(99), torch.randn(99)
    product = x * right
    with torch.library._scoped_library("aten", "IMPL") as library:
        wrong = lambda a, b: torch.div(a, torch.div(0.9999, b))  # noqa: E731
        library.impl("mul.Tensor", wrong, "CPU")
        assert sound(aten.mul.Tensor, x, right).finding
        assert giving(product + x, aten.addcmul.default, x, x, right).finding is None


def test_nothing_is_changed():
    x, drawn = torch.randn(6, 5).t(), torch.get_rng_state()
    expected, runs = x + x.flip(0), []

    def run():
        runs.append(1)
        return x.add_(other)

    other = x.flip(0)
    returned, examined = examine(aten.add_.Tensor, (x, other), {}, run)
    assert returned is x and examined.finding is None and runs == [1]
    assert torch.equal(x, expected) and x._version == 1 and x.stride() == (1, 5)
    assert x.untyped_storage().resizable()
    assert sound(aten.mul_.Tensor, x, x).finding is None
    assert sound(aten.atan2_.default, x, other).finding is None
    assert x._version == 3 and torch.equal(torch.get_rng_state(), drawn)
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("name", ["addcmul", "sum", "addmm", "softmax", "an op without a formula"])
def test_a_result_of_the_wrong_shape(name):
    op, *args = made(ROUND_ONCE[name], torch.float32)
    assert "shape" in giving(op(*args)[1:], op, *args).finding.detail


def test_the_ops_own_exception_passes():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        sound(aten.mm.default, torch.ones(2, 3), torch.ones(2, 3))


def test_calls_without_an_oracle():
    assert sound(aten.empty_like.default, torch.ones(3)).oracle == "none"
    assert sound(aten.linalg_qr.default, torch.randn(3, 3)).oracle == "none"
    assert sound(torch.ops.prims.neg.default, torch.ones(3)).oracle == "none"
    assert sound(aten.randn.default, [3]).oracle == "random"


def test_a_sample_of_pytorchs_own_cases():
    # In a process of its own, since importing the cases changes PyTorch's settings.
    script = Path(__file__).parents[2] / "bench/python/opinfo.py"
    words = [sys.executable, script, "--sample", "80", "--limit", "4"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    shares = [float(each) for each in re.findall(r"1% shows .*\((.*)%\)", done.stdout)]
    assert len(shares) == 2 and min(shares) > 80


@pytest.mark.parametrize(("kind", "shift"), [("flash", 2), ("efficient", 0), ("cudnn", 0)])
def test_the_formula_for_cudas_attention_is_pytorchs(kind, shift):
    query, key, value = (
        torch.randn(2, heads, rows, 8, dtype=torch.float64, requires_grad=True)
        for heads, rows in ((4, 5), (2, 7), (2, 7))
    )
    mask = torch.ones(5, 7, dtype=torch.bool).tril(shift)
    meant = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, enable_gqa=True
    )
    grad = torch.randn_like(meant)
    name = f"_scaled_dot_product_{kind}_attention"
    named = {"query": query, "key": key, "value": value, "is_causal": True, "dropout_p": 0.0}
    out, totals, *_ = fused.results({1: (2, 4, 32)}, getattr(aten, name).default, (), named)
    named |= {"out": out, "logsumexp": totals, "grad_out": grad}
    grads = fused.results({}, getattr(aten, f"{name}_backward").default, (), named)
    torch.testing.assert_close(out, meant)
    torch.testing.assert_close(grads[:3], torch.autograd.grad(meant, (query, key, value), grad))


@pytest.mark.parametrize(
    ("kind", "rows"), [("flash", (2, 4, 5)), ("efficient", (2, 4, 32)), ("cudnn", (2, 4, 5, 1))]
)
def test_the_oracle_for_cudas_attention_takes_each_kernels_arguments(kind, rows):
    query, key, value, grad = (torch.randn(2, 4, count, 8) for count in (5, 7, 7, 5))
    named = {"query": query, "key": key, "value": value, "is_causal": True, "dropout_p": 0.0}
    named |= {"attn_bias": torch.randn(2, 4, 5, 7), "grad_out": grad, "grad_out_": grad}
    shapes = {1: rows, 3: (2, 4, 5, 7)}
    for part in ("", "_backward"):
        op = getattr(aten, f"_scaled_dot_product_{kind}_attention{part}").default
        given = {a.name: named.get(a.name) for a in op._schema.arguments}
        made = fused.results(shapes, op, (), mapped(torch.Tensor.double, given))
        made = [None if x is fused.SCRATCH else x.float() for x in made[: len(op._schema.returns)]]
        examined = giving(made, op, **given)
        assert (examined.oracle, examined.finding) == ("formula", None)
        assert giving([made[0] * 1.001, *made[1:]], op, **given).finding
        named |= {"out": made[0], "logsumexp": made[1]}


@pytest.mark.parametrize("error", [0, 1e-4])
def test_cudnns_batch_norm_has_the_formula_of_pytorchs_own(error):
    x, grad, scratch = torch.randn(8, 3, 5), torch.randn(8, 3, 5), torch.empty(0, dtype=torch.uint8)
    weight, bias, *running = torch.rand(4, 3).unbind()
    saved = []

    def examined(op, *args):
        def run():
            first, *rest = fused.results({}, op, args, {})
            saved[:] = rest[:2]
            return first * (1 + error), *rest[:2]

        return examine(op, args, {}, run)[1]

    forward = examined(aten.cudnn_batch_norm.default, x, weight, bias, *running, True, 0.1, 1e-5)
    backward = examined(
        aten.cudnn_batch_norm_backward.default, x, grad, weight, *running, *saved, 1e-5, scratch
    )
    for each in (forward, backward):
        assert (each.oracle, bool(each.finding)) == ("formula", bool(error))
