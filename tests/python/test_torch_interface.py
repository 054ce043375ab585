"""What check gives back and leaves behind, and what it says to bad input."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import EVAL_STEP, HomeMade, Last, Net, batches, check, reorder_sums, stock, twins
from torch import nn

import qparity


def hooks(model):
    return [
        (list(m._forward_pre_hooks), list(m._forward_pre_hooks_with_kwargs), list(m._forward_hooks))
        for m in model.modules()
    ], [list(p._backward_hooks or ()) for p in model.parameters()]


def test_our_hooks_are_gone_afterwards_even_after_an_error():
    reference, candidate = twins()
    reference.fc1.register_forward_hook(lambda *_: None)
    before = hooks(reference), hooks(candidate)
    check(reference, candidate).assert_agree()
    calls = []

    def failing_loss(output, target):
        calls.append(None)
        return F.cross_entropy(output, target) if len(calls) < 3 else 1 / 0

    with pytest.raises(ZeroDivisionError):
        check(reference, candidate, loss=failing_loss)
    assert (hooks(reference), hooks(candidate)) == before


@pytest.mark.parametrize("quantizer", [HomeMade, stock])
def test_the_models_get_as_far_as_a_plain_loop_would(quantizer):
    reference, candidate = twins(Net, quantizer)
    plain, _ = twins(Net, quantizer)
    torch.manual_seed(5)
    optimizer = torch.optim.Adam(plain.parameters())
    for x, target in batches():
        optimizer.zero_grad()
        F.cross_entropy(plain(x), target).backward()
        optimizer.step()
    torch.manual_seed(5)
    data = Last(batches(), lambda: [reference.state_dict(), candidate.state_dict()])
    check(reference, candidate, data, optimizer=torch.optim.Adam, before_step=None).assert_agree()
    for state in data.seen:
        torch.testing.assert_close(state, plain.state_dict(), rtol=0, atol=0)


def test_nothing_compared_is_inconclusive():
    result = check(*twins(), [])
    assert (result.verdict, result.first, result.compared) == ("inconclusive", None, 0)
    assert not result
    with pytest.raises(AssertionError, match="nothing was compared"):
        result.assert_agree()


def test_a_model_against_itself_is_inconclusive():
    model, _ = twins()
    assert check(model, model).verdict == "inconclusive"


def test_outputs_without_tensors_are_inconclusive():
    class Silent(nn.Linear):
        def forward(self, x):
            return None

    result = qparity.check(*twins(Silent, 2, 2), [(torch.ones(2), None)])
    assert result.verdict == "inconclusive"


def test_trained_parameters_without_a_counterpart_are_inconclusive():
    class Halves(nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.top, self.bottom = (
                nn.Parameter(w.clone()) for w in linear.weight.detach().chunk(2)
            )

        def forward(self, x):
            return x @ torch.cat([self.top, self.bottom]).T

    reference = nn.Linear(10, 10, bias=False)
    data = batches(shape=(8, 10))
    check(reference, Halves(reference), data, loss=None, optimizer=None).assert_agree()
    assert "no counterpart" in check(reference, Halves(reference), data, optimizer=None).reason
    assert "no counterpart" in check(reference, Halves(reference), data).reason


def test_what_was_not_tested_is_said():
    reference, candidate = twins()
    result = qparity.check(reference, candidate, batches(1))
    assert "not tested: gradients, the optimizer, eval steps" in str(result)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"candidate": lambda x: x}, TypeError, "torch.nn.Module"),
        ({"data": torch.ones(4, 2)}, TypeError, "list of"),
        ({"data": [(1, 2, 3)]}, ValueError, "3 parts"),
        ({"loss": None}, ValueError, "needs a loss"),
        ({"loss": lambda y, t: 1.0}, TypeError, "must be a tensor"),
        ({"optimizer": torch.optim.SGD([torch.ones(1)])}, TypeError, "lambda params"),
        ({"tolerance": {"*": 1e-3}}, ValueError, "rtol, atol"),
    ],
)
def test_bad_input(options, error, words):
    reference, candidate = twins()
    with pytest.raises(error, match=words):
        check(**{"reference": reference, "candidate": candidate} | options)


def test_rules():
    def pair():
        reference, candidate = twins()
        candidate.bn.eps = 1.1e-3
        return reference, candidate

    assert check(*pair()).first.layer == "bn"
    check(*pair(), tolerance={"bn": (0.1, 0.01)}).assert_agree()
    result = check(*pair(), accept={"bn": "a known difference"})
    assert result.verdict == "agree"
    assert "a known difference" in result.notes[0]


def test_the_dumps_of_an_agreeing_check(tmp_path, command):
    reference, candidate = twins()
    check(reference, reorder_sums(candidate), out=tmp_path).assert_agree()
    assert (
        command("diff", tmp_path / "reference.h5", tmp_path / "candidate.h5")["verdict"] == "agree"
    )
    with qparity.open(tmp_path / "candidate.h5") as dump:
        assert (dump.side, dump.steps) == ("candidate", [0, 1, 2, 3, 4, 5])
        state = dump["fc1.input_quant/state"]
        np.testing.assert_allclose(state, [1.9, 2.71, 3.439, 3.439, 4.0951, 4.68559], rtol=1e-6)
        assert dump["fc1/weight.grad"].shape == (5, 16, 64)
        assert EVAL_STEP not in dump.steps_of("fc1/weight.grad")
        with pytest.raises(KeyError, match="no tensor"):
            dump["fc1/wieght"]


def doubles_fc1(model):
    model.fc1.register_forward_hook(lambda module, args, output: 2 * output)


def changes_glue(model):
    model.forward = lambda x: Net.forward(model, 2 * x)


def moves_scale(model):
    model.fc2.input_quant.scale.add_(1)


@pytest.mark.parametrize("plant", [doubles_fc1, changes_glue, moves_scale])
def test_diff_reaches_the_finding_from_the_dumps(plant, tmp_path, command):
    reference, candidate = twins()
    reorder_sums(candidate)

    def before_step(model, step):
        if model is candidate and step == 2:
            plant(model)

    result = check(reference, candidate, before_step=before_step, out=tmp_path)
    live = result.to_dict()["first"]
    later = command("diff", tmp_path / "reference.h5", tmp_path / "candidate.h5")["first"]
    assert live["step"] == 2
    assert [later[key] for key in ("step", "layer", "tensor")] == [
        live[key] for key in ("step", "layer", "tensor")
    ]
    assert json.loads((tmp_path / "verdict.json").read_text()) == result.to_dict()
    # A step that starts from different state is not run.
    stored = qparity.open(tmp_path / "reference.h5").step(2)
    assert ("fc2/output" in stored) == (plant is not moves_scale)


def test_the_report_of_a_check_names_its_cause(tmp_path):
    reference, candidate = twins()
    candidate.fc1.input_quant.rate = 0.99
    check(reference, candidate, out=tmp_path)
    subprocess.run([sys.executable, "-m", "qparity", "report", tmp_path], check=True)
    assert "behaves as if rate were 0.99" in (tmp_path / "report.html").read_text()


def test_open_refuses_what_is_no_dump(tmp_path):
    with pytest.raises(FileNotFoundError):
        qparity.open(tmp_path / "absent.h5")
    (tmp_path / "text.h5").write_text("no dump")
    with pytest.raises(qparity.Error, match="text.h5"):
        qparity.open(tmp_path / "text.h5")


def test_a_layer_name_stays_text_in_a_notebook():
    reference, candidate = twins(lambda: nn.Sequential())
    reference.add_module("<b>", nn.ReLU())
    candidate.add_module("<b>", nn.Tanh())
    page = qparity.check(reference, candidate, batches(1))._repr_html_()
    assert "DIVERGE at step 0 (train), layer &lt;b&gt;" in page
    assert "<b>" not in page


def test_the_debugger_steps_through_a_check_and_says_where_what_ifs_work(tmp_path):
    reference, candidate = twins()
    candidate.fc1.input_quant.rate = 0.99
    check(reference, candidate, out=tmp_path)
    done = subprocess.run(
        [sys.executable, "-m", "qparity", "debug", tmp_path],
        input=f"save {tmp_path}/state.npy\nset state = 1\n",
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2
    assert "fc1.input_quant/state: DIVERGES" in done.stdout
    assert "behaves as if rate were 0.99" in done.stdout
    assert np.load(tmp_path / "state.reference.npy") == np.float32(1.9)
    assert np.load(tmp_path / "state.candidate.npy") == np.float32(1.99)
    assert "result.debug()" in done.stderr


def test_a_check_replaces_only_its_own_verdict(tmp_path):
    def run():
        models = [torch.nn.Identity(), torch.nn.Identity()]
        return qparity.check(*models, [(torch.ones(2, 3), torch.ones(2, 3))], out=tmp_path)

    assert run().verdict == run().verdict
    (tmp_path / "verdict.json").write_text('{"verdict": "faulty"}')
    with pytest.raises(qparity.Error, match="did not write it"):
        run()
    assert (tmp_path / "verdict.json").read_text() == '{"verdict": "faulty"}'
