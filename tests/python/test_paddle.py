"""Paddle in dygraph mode, and against its static graph."""

import copy

import numpy as np
import pytest
from paddle_models import EVAL_STEP, F, batches, check, found, nn, paddle, with_stock_quantizers

# isort: split
from paddle.nn.quant import quant_layers
from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver
from paddle_models import program_of

import qparity


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv = quant_layers.QuantizedConv2D(
            nn.Conv2D(1, 4, 3, padding=1),
            weight_quantize_type="channel_wise_abs_max",
            activation_quantize_type="moving_average_abs_max",
        )
        self.bn = nn.BatchNorm2D(4)
        self.fc = quant_layers.QuantizedLinear(
            nn.Linear(64, 10), activation_quantize_type="moving_average_abs_max"
        )

    def forward(self, x):
        return self.fc(F.max_pool2d(F.relu(self.bn(self.conv(x))), 2).flatten(1))


def twins(make=Net):
    reference, candidate = make(), make()
    candidate.set_state_dict(reference.state_dict())
    return reference, candidate


@pytest.fixture(autouse=True)
def seeded():
    paddle.seed(0)


def test_twins_agree_and_are_audited():
    reference, candidate = twins()
    start = reference.fc.weight.numpy()
    result = check(reference, candidate)
    result.assert_agree()
    assert "4 audited" in str(result)
    np.testing.assert_array_equal(reference.fc.weight.numpy(), start)
    assert not any(each._forward_post_hooks for each in reference.sublayers())


def test_the_quantization_api():
    model = nn.Sequential(nn.Linear(10, 10), nn.Dropout(0.5), nn.Linear(10, 10))
    result = check(
        with_stock_quantizers(model), with_stock_quantizers(model), batches(shape=(8, 10))
    )
    result.assert_agree()
    assert "4 audited" in str(result)


def test_a_fixed_moving_rate():
    reference, candidate = twins()
    candidate.fc._fake_quant_input._moving_rate = 0.99
    assert found(check(reference, candidate)) == (0, "fc._fake_quant_input", "moving-rate")


def test_is_test_ignored():
    reference, candidate = twins()

    def before_step(model, step):
        model.eval() if step == EVAL_STEP else model.train()
        candidate.fc._fake_quant_input.training = True

    result = check(reference, candidate, before_step=before_step)
    assert found(result) == (EVAL_STEP, "fc._fake_quant_input", "observer-updated-in-eval")
    assert result.first.side == "candidate"


class Halved(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return dy / 2


def test_a_wrong_grad_functor():
    reference, candidate = twins()
    quantizer = candidate.fc._fake_quant_input
    forward = quantizer.forward
    quantizer.forward = lambda x: forward(Halved.apply(x))
    result = check(reference, candidate)
    assert found(result) == (0, "fc._fake_quant_input", "gradient-scaled")
    assert result.first.side == "candidate"


def test_other_sums_agree():
    class Split(nn.Linear):
        def forward(self, x):
            return x[:, 5:] @ self.weight[5:] + x[:, :5] @ self.weight[:5] + self.bias

    def make(linear):
        return nn.Sequential(
            linear(10, 10), quant_layers.FakeQuantMovingAverageAbsMax(), linear(10, 10)
        )

    reference, candidate = make(nn.Linear), make(Split)
    candidate.set_state_dict(reference.state_dict())
    check(reference, candidate, batches(8, (32, 10))).assert_agree()


def float_model():
    layers = nn.Conv2D(1, 2, 3), nn.BatchNorm2D(2), nn.ReLU(), nn.Flatten(), nn.Linear(72, 10)
    return nn.Sequential(*layers)


def test_a_float_model_against_its_static_graph():
    reference, candidate = twins(float_model)
    check(reference, paddle.jit.to_static(candidate, full_graph=True)).assert_agree()


@pytest.mark.parametrize("full_graph", [True, False])
def test_qat_against_its_static_graph(full_graph):
    """In training only: Paddle 3.3.1 cannot run its quantizer's static graph in eval mode."""
    reference, candidate = twins(lambda: with_stock_quantizers(float_model()))
    static = paddle.jit.to_static(candidate, full_graph=full_graph)
    check(reference, static, before_step=None).assert_agree()


def test_a_fault_that_only_the_static_graph_has():
    class TwoFaced(nn.Layer):
        def forward(self, x):
            return x if paddle.in_dynamic_mode() else x * 1.01

    reference, candidate = twins(lambda: nn.Sequential(nn.Linear(10, 10), TwoFaced()))
    static = paddle.jit.to_static(candidate, full_graph=True)
    result = check(reference, static, batches(shape=(8, 10)))
    assert found(result) == (0, "1", "operand-scaled")
    assert (result.first.op, result.first.side) == ("pd_op.scale", "candidate")


def test_a_saved_program(tmp_path):
    reference = float_model()
    reference.eval()
    paddle.jit.save(
        copy.deepcopy(reference), str(tmp_path / "m"), [paddle.static.InputSpec([None, 1, 8, 8])]
    )
    loaded = paddle.jit.load(str(tmp_path / "m"))
    check(reference, loaded, optimizer=None, before_step=None).assert_agree()


def test_a_raw_program_is_trained_and_put_back():
    reference = float_model()
    program, _ = program_of(float_model)
    (name,) = (
        each.name for each in program.global_block().all_parameters() if each.shape == [72, 10]
    )
    seen = []

    def look():
        variable = paddle.static.global_scope().find_var(name)
        seen.append((np.array(variable.get_tensor()), reference[4].weight.numpy()))

    def data():
        yield from batches()
        look()

    look()
    result = check(reference, program, data())
    look()
    result.assert_agree()
    assert not result.notes
    start, trained, end = seen
    np.testing.assert_array_equal(*trained)
    assert not np.array_equal(trained, start)
    np.testing.assert_array_equal(end, start)


def with_quantizers(rate=0.9):
    def quantizer(rate):
        return FakeQuanterWithAbsMaxObserver(moving_rate=rate)._instance(None)

    return nn.Sequential(nn.Linear(10, 10), quantizer(0.9), nn.Linear(10, 10), quantizer(rate))


@pytest.mark.parametrize("rate", [0.9, 0.99])
def test_qat_against_a_raw_program(rate):
    reference = with_quantizers()
    program = program_of(lambda: with_quantizers(rate), [10])
    result = check(reference, program, batches(shape=(8, 10)), before_step=None)
    if rate == 0.9:
        result.assert_agree()
    else:
        assert found(result)[:2] == (0, "3")


def test_a_raw_program_with_a_wrong_gradient():
    class Leaky(nn.Layer):
        def forward(self, x):
            return x if paddle.in_dynamic_mode() else x / 2 + (x / 2).detach()

    def make():
        return nn.Sequential(nn.Linear(10, 10), Leaky(), nn.Linear(10, 10))

    result = check(make(), program_of(make, [10]), batches(shape=(8, 10)))
    assert found(result) == (0, "1", "gradient-scaled")


def test_dropout_in_a_raw_program():
    def make():
        return nn.Sequential(nn.Linear(10, 10), nn.Dropout(0.5), nn.Linear(10, 10))

    check(make(), program_of(make, [10]), batches(shape=(8, 10))).assert_agree()


def test_programs_that_cannot_be_checked():
    with pytest.raises(ValueError, match="empty"):
        check(float_model(), paddle.static.Program())
    program, output = program_of(float_model)
    with pytest.raises(ValueError, match=r"takes \['x'\]"):
        qparity.check(program, program.clone(), [((np.ones(1), np.ones(1)), None)])
    paddle.enable_static()
    try:
        with pytest.raises(ValueError, match="disable_static"):
            qparity.check(program, program.clone(), [])
        with paddle.static.program_guard(program, paddle.static.Program()):
            paddle.optimizer.SGD(0.1).minimize(output.mean())
    finally:
        paddle.disable_static()
    with pytest.raises(ValueError, match="trains itself"):
        check(float_model(), program)


def test_nothing_made_static_is_inconclusive():
    reference = nn.Linear(10, 10)
    candidate = paddle.jit.to_static(copy.deepcopy(reference), full_graph=True)
    paddle.jit.enable_to_static(False)
    try:
        result = check(reference, candidate, batches(shape=(8, 10)))
    finally:
        paddle.jit.enable_to_static(True)
    assert result.verdict == "inconclusive"


def fingerprint(model):
    def of(tensor):
        gradient = None if tensor.grad is None else tensor.grad.numpy().tobytes()
        flags = tensor.stop_gradient, tensor.is_leaf, tensor.name, tensor.persistable
        return id(tensor), tensor.data_ptr(), tensor.numpy().tobytes(), gradient, flags

    layers = [
        (layer.training, getattr(layer, "calls", None), list(layer._forward_post_hooks))
        for layer in model.sublayers(include_self=True)
    ]
    return layers, [of(each) for each in (*model.parameters(), *model.buffers())]


@pytest.mark.parametrize("optimizer", [True, False])
@pytest.mark.parametrize("ending", ["agree", "diverge", KeyboardInterrupt])
def test_the_models_end_as_they_began(ending, optimizer):
    reference, candidate = twins()
    x, target = map(paddle.to_tensor, batches()[0])
    for model in (reference, candidate):
        F.cross_entropy(model(x), target).backward()
        model.eval()
    reference.bn.bias.clear_gradient(False)
    hooked = []

    def before_step(model, step):
        model.train()
        model.calls = step
        model.bn.weight.stop_gradient = step > 0
        model.bn.bias.register_hook(lambda gradient: hooked.append(step))
        if step == 2 and ending == "diverge" and model is candidate:
            model.fc.register_forward_post_hook(lambda layer, args, y: y * 1.01)
        if step == 2 and ending is KeyboardInterrupt:
            raise ending

    before = fingerprint(reference), fingerprint(candidate)
    options = {"before_step": before_step} | ({} if optimizer else {"optimizer": None})
    if ending is KeyboardInterrupt:
        with pytest.raises(ending):
            check(reference, candidate, **options)
    else:
        assert check(reference, candidate, **options).verdict == ending
    assert (fingerprint(reference), fingerprint(candidate)) == before
    hooked.clear()
    F.cross_entropy(reference(x), target).backward()
    assert not hooked


def test_fresh_quantizers_end_as_they_began():
    models = twins(lambda: with_stock_quantizers(float_model()))
    static = paddle.jit.to_static(models[1], full_graph=True)
    before = [*map(fingerprint, models)]
    check(models[0], static, before_step=None).assert_agree()
    assert [*map(fingerprint, models)] == before


@pytest.mark.parametrize("sign", [1, -1])
def test_the_imaginary_part(sign, tmp_path):
    class Rotates(nn.Layer):
        def __init__(self, sign):
            super().__init__()
            self.sign = sign

        def forward(self, x):
            return paddle.complex(x, self.sign * x)

    models = [nn.Sequential(Rotates(each)) for each in (1, sign)]
    data = batches(1, (8, 10))
    result = qparity.check(*models, data)
    assert result if sign == 1 else result.first.layer == "0"
    with qparity.Recorder(tmp_path / "a.h5", models[1]) as recorder, recorder.step():
        models[1](paddle.to_tensor(data[0][0]))
    stored = qparity.open(tmp_path / "a.h5").step(0)["0/output"]
    np.testing.assert_array_equal(stored[..., 1], sign * data[0][0])


def test_an_optimizer_in_eval_mode_is_inconclusive():
    result = check(*twins(float_model), before_step=lambda model, step: model.eval())
    assert "no gradient was compared" in result.reason


def test_a_shallow_copy_is_inconclusive():
    model = float_model()
    assert "shallow copy" in check(model, copy.copy(model)).reason


def test_a_quantizer_that_is_called_twice_is_audited():
    class Twice(nn.Layer):
        def __init__(self):
            super().__init__()
            self.quant, self.fc = quant_layers.FakeQuantMovingAverageAbsMax(), nn.Linear(10, 10)

        def forward(self, x):
            return self.quant(self.fc(self.quant(x)))

    result = check(*twins(Twice), batches(shape=(8, 10)))
    assert result and "1 audited" in str(result)
