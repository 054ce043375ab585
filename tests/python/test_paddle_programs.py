"""The program that Paddle really runs: how it is watched, and what can be wrong with it."""

import copy

import numpy as np
import pytest
from paddle_models import (
    EVAL_STEP,
    F,
    Quantizer,
    Residual,
    batches,
    check,
    found,
    nn,
    paddle,
    start_afresh,
    static,
    stock,
    through,
)

import qparity

MODES = pytest.mark.parametrize("full_graph", [True, False], ids=["full", "default"])
FLAT = batches(shape=(8, 10))


@pytest.fixture(autouse=True)
def afresh():
    start_afresh()


def around(middle):
    return nn.Sequential(nn.Linear(10, 16), middle, nn.LayerNorm(16), nn.Linear(16, 10))


@MODES
def test_a_watched_run_has_the_ops_and_the_bits_of_an_unwatched_one(full_graph, monkeypatch):
    seen = []

    def spy(run, inputs, parameters, attributes):
        runnable, outputs = run.__self__.program, run(inputs, parameters, attributes)
        blocks = runnable.forward_program.global_block(), runnable.backward_program.global_block()
        names = [op.name() for block in blocks for op in block.ops]
        seen.append((names, [each.numpy().tobytes() for each in (*outputs, *parameters)]))
        return outputs

    runner = paddle.jit.dy2static.pir_partial_program.PartialProgramLayer
    monkeypatch.setattr(runner, "HOOKED_RUN_IMPL", staticmethod(spy))
    model, functions = Residual(4), dict(vars(paddle._C_ops)) | dict(vars(paddle.Tensor))
    candidates = static(model, full_graph), static(model, full_graph)
    start_afresh()
    check(model, candidates[0], before_step=None).assert_agree()
    watched, seen[:] = seen[:], []
    assert functions == dict(vars(paddle._C_ops)) | dict(vars(paddle.Tensor))
    start_afresh()
    optimizer = paddle.optimizer.Momentum(0.01, parameters=candidates[1].parameters())
    for x, target in batches():
        F.cross_entropy(candidates[1](paddle.to_tensor(x)), paddle.to_tensor(target)).backward()
        optimizer.step()
        optimizer.clear_grad()
    assert watched and [(ops, sorted(bits)) for ops, bits in watched] == [
        (ops, sorted(bits)) for ops, bits in seen
    ]


@pytest.mark.parametrize("gradients", [True, False])
def test_a_program_that_was_cached_without_gradients(gradients):
    model = around(Quantizer())
    candidate = static(model)
    with paddle.set_grad_enabled(gradients):
        model(paddle.to_tensor(FLAT[0][0])), candidate(paddle.to_tensor(FLAT[0][0]))
    result = check(model, candidate, FLAT, before_step=None)
    if gradients:
        result.assert_agree()
    else:
        assert found(result) == (0, "", "gradient-dropped")
        assert "cached it under no_grad" in result.first.explanation


@MODES
def test_a_check_without_a_loss_caches_no_such_program(full_graph):
    model = around(Quantizer())
    candidate = static(model, full_graph)
    qparity.check(model, candidate, FLAT).assert_agree()
    assert not candidate(paddle.to_tensor(FLAT[0][0])).stop_gradient


@MODES
def test_an_average_that_has_come_to_rest(full_graph):
    model = stock()
    for layer in (model[0].weight_quanter, model[4].activation_quanter):
        for _ in range(200):
            layer(paddle.ones([2]))
    check(model, static(model, full_graph), before_step=None).assert_agree()


@pytest.mark.parametrize("error", [0, 1e-4])
def test_a_quantizers_kernel_is_held_to_its_formula(error, monkeypatch):
    """Of a million values, some lie within a rounding error of a tie."""
    name = "fake_quantize_dequantize_abs_max"
    own = getattr(paddle._C_ops, name)

    def kernel(x, bits, round_type):
        y, scale = own(x, bits, round_type)
        return y * (1 + error), scale

    class Stock(nn.Layer):
        def forward(self, x):
            return getattr(paddle._C_ops, name)(x, 8, 1)[0]

    monkeypatch.setattr(paddle._C_ops, name, kernel)
    result = qparity.check(Stock(), Stock(), batches(1, (1000, 1000)))
    assert result.first.side == "both" if error else result


def test_a_recurrent_layer_in_both_modes():
    class Last(nn.LSTM):
        def forward(self, x):
            return super().forward(x.unsqueeze(1))[0][:, -1]

    def make():
        paddle.seed(0)
        return around(Last(16, 16))

    check(make(), make(), FLAT).assert_agree()


def test_ties_in_a_program_that_stays_closed_do_not_pass():
    class Halves(nn.Layer):
        def forward(self, x):
            x = (x * 8).round() / 2
            return x.round() if paddle.in_dynamic_mode() else (x + 0.5).floor()

    class Last(nn.GRU):
        def forward(self, x):
            return super().forward(x.unsqueeze(1))[0][:, -1]

    def make():
        paddle.seed(0)
        return nn.Sequential(Halves(), Last(10, 10))

    result = check(make(), paddle.jit.to_static(make(), full_graph=True), FLAT, before_step=None)
    assert result.verdict == "inconclusive" and "at ties" in result.reason


def test_ops_that_end_the_process_if_they_get_other_arguments():
    class Picks(nn.Layer):
        def forward(self, x):
            x = paddle.index_put(x, (paddle.to_tensor([2, 0, 1]),), x[:3] * 2)
            return x * F.one_hot(x.argmax(1), 16) + x.argmin().astype("float32")

    model = around(Picks())
    check(model, static(model), FLAT).assert_agree()


def test_a_sound_model_with_a_graph_break():
    class ThroughNumpy(nn.Layer):
        def forward(self, x):
            return through(x, paddle.to_tensor(np.round(x.numpy() * 4) / 4))

    model = nn.Sequential(around(Quantizer()), nn.ReLU(), ThroughNumpy(), around(Quantizer()))
    check(model, static(model, False), FLAT).assert_agree()


def test_a_gradient_with_a_share_from_unseen_code():
    class Unseen(nn.Layer):
        def forward(self, x):
            print("this breaks the graph")
            return x.tanh()

    class Forks(nn.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.third = Quantizer(), Quantizer(4), Unseen()

        def forward(self, x):
            return self.first(x) * 0.3 + self.second(x) * 0.7 + self.third(x)

    # The bias before the norm gets a gradient of rounding errors alone, which differ.
    model = around(nn.Sequential(nn.BatchNorm1D(16), Forks()))
    check(model, static(model, False), FLAT).assert_agree()


def test_an_accepted_difference_is_let_through():
    class Floors(Quantizer):
        def rounded(self, position):
            return position.floor()

    model = around(Quantizer())
    other = copy.deepcopy(model)
    other[1] = Floors()
    check(model, static(other), FLAT, accept={"1": "meant"}).assert_agree()


def test_a_setting_that_the_cached_program_has_baked_in():
    def before_step(model, step):
        model[1].top = 127 if step < 3 else 7

    model = around(Quantizer())
    result = check(model, static(model), FLAT, before_step=before_step)
    assert found(result)[:2] == (3, "1") and result.first.side == "candidate"


def test_an_update_in_place_that_is_dropped():
    class InPlace(Quantizer):
        def update(self, x, rate):
            self.peak.lerp_(x.detach().abs().max().reshape([1]), 1 - rate)

    model = around(InPlace())
    result = check(model, static(model), FLAT)
    assert found(result) == (0, "1", "observer-not-updated")
    assert (result.first.op, result.first.side) == ("pd_op.lerp_", "candidate")


def test_an_update_in_place_that_the_executor_adds():
    """It divides the buffer by 127 where it lies."""

    class Sliced(Quantizer):
        def update(self, x, rate):
            self.peak[:] = rate * self.peak + (1 - rate) * x.detach().abs().max()

    model = around(Sliced())
    result = check(model, static(model), FLAT)
    assert found(result) == (0, "1", None)
    assert result.first.side == "candidate" and "executor" in result.first.explanation


def test_paddles_own_error_in_eval_mode():
    model = stock()
    result = check(model, static(model))
    assert found(result)[:2] == (EVAL_STEP, "0.activation_quanter")
    assert (result.first.op, result.first.side) == ("pd_op.assign_out_", "candidate")
    assert "Tensor not initialized" in str(result)


def test_an_error_while_the_program_is_built():
    class SetsValue(Quantizer):
        def update(self, x, rate):
            self.peak.set_value(x.detach().abs().max().reshape([1]))

    model = around(SetsValue())
    result = check(model, static(model), FLAT)
    assert found(result)[:2] == (0, "1")
    assert result.first.source.startswith("test_paddle_programs.py:")


def test_an_op_of_the_backward_program_with_another_attribute():
    model = around(nn.LeakyReLU(0.1))
    candidate = static(model)
    _, layer = candidate.forward.get_concrete_program(paddle.to_tensor(FLAT[0][0]), is_train=True)
    block = layer.train_program.backward_program.global_block()
    (op,) = [each for each in block.ops if each.name() == "pd_op.leaky_relu_grad"]
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(paddle.static.Program()):
        other = F.leaky_relu(paddle.static.data("x", [1]), 0.101).get_defining_op()
        op.copy_attrs_from(other)
    result = check(model, candidate, FLAT, before_step=None)
    assert found(result)[:2] == (0, "1")
    assert (result.first.op, result.first.side) == ("pd_op.leaky_relu_grad", "candidate")


class Rounds(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x, factor)
        return (x * 7).round().clip(-7, 7) / 7

    @staticmethod
    def backward(ctx, gradient):
        x, factor = ctx.saved_tensor()
        return gradient * (x.abs() <= 1).astype(x.dtype) * factor, None


class Custom(nn.Layer):
    factor = 1.0

    def forward(self, x):
        return Rounds.apply(x, paddle.full([1], self.factor))


class ShortCustom(Custom):
    factor = 0.99


@pytest.mark.parametrize("make", [copy.deepcopy, static], ids=["dygraph", "static"])
def test_a_py_layer(make):
    model = around(Custom())
    result = check(model, make(model), FLAT)
    assert result and "opaque" not in str(result)
    other = copy.deepcopy(model)
    other[1] = ShortCustom()
    assert found(check(model, make(other), FLAT)) == (0, "1", "gradient-scaled")


class Branches(Quantizer):
    def observe(self, x):
        seen = x.detach().abs().max().reshape([1])
        if seen > self.peak:
            paddle.assign(seen, self.peak)


class Learns(nn.Layer):
    def __init__(self):
        super().__init__()
        self.step = self.create_parameter([1], default_initializer=nn.initializer.Constant(0.2))

    def forward(self, x):
        position = paddle.clip(x / self.step, -8, 7)
        return through(position, position.round()) * self.step


class Keeps(nn.Layer):
    def __init__(self):
        super().__init__()
        self.last = paddle.zeros([16])

    def forward(self, x):
        y = x + self.last
        self.last = y.detach().mean(0)
        return y


@pytest.mark.parametrize("kind", [Branches, Learns, Keeps])
def test_other_ways_to_write_a_layer_are_seen_through(kind):
    model = around(kind())
    result = check(model, static(model), FLAT)
    assert result and "opaque" not in str(result), result


def test_another_formula_agrees_and_a_slightly_wrong_one_does_not():
    class Multiplies(Quantizer):
        error = 1.0

        def quantized(self, x):
            level = self.clipped(self.rounded(x * self.top / self.peak))
            return through(x, level * self.peak * (self.error / self.top))

    class Wrong(Multiplies):
        error = 1.00001

    model = Residual(4)
    for kind in (Multiplies, Wrong):
        other = copy.deepcopy(model)
        other.conv.input_quant = kind(4)
        result = check(model, static(other), batches(6))
        assert result if kind is Multiplies else found(result)[:2] == (0, "conv.input_quant")


def test_what_the_default_mode_leaves_to_dygraph_is_named():
    class Prints(Quantizer):
        def forward(self, x):
            print("this breaks the graph")
            return super().forward(x)

    model = around(Prints())
    assert "ran them in dygraph" in " ".join(str(check(model, static(model, False), FLAT)).split())


def test_weight_norm():
    def make():
        paddle.seed(0)
        return around(nn.utils.weight_norm(nn.Linear(16, 16)))

    check(make(), make(), FLAT).assert_agree()
    other = make()
    other[1].register_forward_post_hook(lambda layer, args, y: y * 1.0001)
    assert found(check(make(), other, FLAT))[:2] == (0, "1")


def test_sparse_gradients():
    def make(factor=1.0):
        paddle.seed(0)
        model = nn.Sequential(nn.Embedding(20, 4, sparse=True), nn.Flatten(), nn.Linear(20, 10))
        model[0].register_forward_post_hook(lambda layer, args, y: through(y * factor, y))
        return model

    random = np.random.default_rng(0)
    data = [(random.integers(20, size=(4, 5)), random.integers(10, size=4)) for _ in range(3)]
    check(make(), make(), data).assert_agree()
    assert found(check(make(), make(0.99), data))[:2] == (0, "0")


def test_the_static_side_as_the_reference():
    model = around(Custom())
    other = copy.deepcopy(model)
    other[1] = ShortCustom()
    check(static(model), model, FLAT).assert_agree()
    result = check(static(other), model, FLAT)
    assert found(result)[:2] == (0, "1") and result.first.side == "reference"


def test_the_dumps_hold_the_layers_calls_and_the_quantizers_state(tmp_path, command):
    model = stock()
    other = static(model)

    def before_step(model, step):
        if model is not other and step == 2:
            model[4].activation_quanter._moving_rate = 0.91

    result = check(model, other, before_step=before_step, out=tmp_path)
    assert found(result) == (2, "4.activation_quanter", "moving-rate")
    for side, rate in (("reference", 0.91), ("candidate", 0.9)):
        dump = qparity.open(tmp_path / f"{side}.h5")
        call = dump.calls()["4.activation_quanter"][0]
        assert call["op"] == "pd_op.fake_quantize_dequantize_moving_average_abs_max"
        assert call["arguments"]["moving_rate"] == rate
        x, accum = call["arguments"]["x"], dump["4.activation_quanter/_accum"]
        np.testing.assert_allclose(accum[2], rate * accum[1] + np.abs(x).max(), rtol=1e-6)
        for name in ("_scale", "_state"):
            assert dump.steps_of(f"0.weight_quanter/{name}") == [0, 1, 2]
    again = command("diff", tmp_path / "reference.h5", tmp_path / "candidate.h5")
    assert again["first"] == result.to_dict()["first"]


def test_an_unsupported_release(monkeypatch):
    monkeypatch.setattr(paddle, "__version__", "2.5.2")
    with pytest.raises(ValueError, match="Paddle 3 or 2.6, and this is 2.5.2"):
        check(nn.Linear(10, 10), nn.Linear(10, 10), FLAT)
