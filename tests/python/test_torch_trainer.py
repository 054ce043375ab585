"""qparity.RecorderCallback under the real Trainer, on a Llama with torchao's QAT."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from models import found
from transformers import Trainer, TrainerCallback

import qparity

sys.path.insert(0, str(Path(__file__).parents[2] / "bench/python"))
import llama_trainer  # noqa: E402
from llama_trainer import recorded, trainer  # noqa: E402

STEPS = 3


def llama(attention="sdpa"):
    return llama_trainer.llama(attention, layers=1)


@pytest.fixture(scope="module")
def leader(tmp_path_factory):
    """A short run's dump, with a checkpoint after each step beside it."""
    folder = tmp_path_factory.mktemp("leader")
    saving = {"save_strategy": "steps", "save_steps": 1}
    recorded(trainer(llama(), folder, max_steps=STEPS, **saving), folder / "a.h5")
    return folder / "a.h5"


class At(TrainerCallback):
    """Does something after the first micro-batch of a step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_substep_end(self, args, state, control, **given):
        if state.global_step == self.step:
            self.action(control)


class StopAfter(TrainerCallback):
    def __init__(self, steps):
        self.steps = steps

    def on_step_end(self, args, state, control, **given):
        control.should_training_stop |= state.global_step == self.steps


def follow(leader, folder, model=None, steps=STEPS, resume=None, **options):
    own = trainer(model or llama(), folder, max_steps=STEPS, **options)
    own.add_callback(StopAfter(steps))
    result = recorded(own, folder / "b.h5", resume, follow=leader)
    assert qparity.diff(leader, folder / "b.h5").to_dict() == result.to_dict()
    return result


def test_qparity_imports_no_transformers():
    code = "import sys; from qparity import *; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("steps", [STEPS, pytest.param(20, marks=pytest.mark.slow)])
def test_a_run_follows_its_own_recording(tmp_path, steps):
    def make(model):
        return trainer(model, tmp_path, max_steps=steps, eval_strategy="steps", eval_steps=2)

    make(plain := llama()).train()
    recorded(make(first := llama()), tmp_path / "a.h5")
    assert all(map(torch.equal, plain.parameters(), first.parameters()))
    result = recorded(make(llama()), tmp_path / "b.h5", follow=tmp_path / "a.h5")
    assert (result.verdict, result.steps) == ("agree", steps)


def test_other_attention_kernels_agree(leader, tmp_path):
    follow(leader, tmp_path, llama("eager")).assert_agree()


@pytest.mark.parametrize(
    ("fault", "layer", "cause"),
    [
        (llama_trainer.scale_attention, "self_attn", None),
        pytest.param(
            llama_trainer.scale_norms_eps,
            "post_attention_layernorm",
            "attribute-changed",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            llama_trainer.scale_a_gradient, "mlp.act_fn", "gradient-scaled", marks=pytest.mark.slow
        ),
    ],
)
def test_a_fault_far_below_bfloat16s_rounding(leader, tmp_path, fault, layer, cause):
    fault(model := llama("eager"), 1.001)
    first = follow(leader, tmp_path, model, steps=1).first
    assert (first.step, first.layer) == (0, f"model.layers.0.{layer}")
    assert cause in (None, first.cause)


def mean_loss(outputs, labels, num_items_in_batch=None):
    return F.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()) / 2


def summed_loss(outputs, labels, num_items_in_batch):
    logits, labels = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return F.cross_entropy(logits, labels, reduction="sum") / num_items_in_batch


class WithoutTheCount(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss / 2


class TakesNoCount(Trainer):
    """As for a model whose forward has no **kwargs."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.model_accepts_loss_kwargs = False


@pytest.mark.parametrize(
    "kind", [TakesNoCount, pytest.param(WithoutTheCount, marks=pytest.mark.slow)]
)
def test_a_mean_of_the_micro_batches_means(leader, tmp_path, kind):
    first = follow(leader, tmp_path, steps=1, kind=kind).first
    assert (first.step, first.tensor) == (0, "(model)/output.loss")


@pytest.mark.slow
def test_such_a_mean_in_a_loss_function(tmp_path):
    right = {"compute_loss_func": summed_loss}
    recorded(trainer(llama(), tmp_path, given=right, max_steps=1), tmp_path / "a.h5")
    result = follow(tmp_path / "a.h5", tmp_path, steps=1, given={"compute_loss_func": mean_loss})
    assert found(result) == (0, "(loss)", "gradient-scaled")


@pytest.mark.slow
def test_a_resumed_run(leader, tmp_path):
    checkpoint = leader.with_name("checkpoint-2")
    result = follow(leader, tmp_path, resume=checkpoint)
    assert result and "steps 2 to 2" in str(result)
    recorded(trainer(llama(), tmp_path, max_steps=STEPS), tmp_path / "c.h5", checkpoint)
    assert qparity.open(tmp_path / "c.h5").steps == [2]


@pytest.mark.slow
def test_a_checkpoint_that_has_lost_the_optimizer(leader, tmp_path):
    (checkpoint := tmp_path / "checkpoint-2").mkdir()
    for each in leader.with_name("checkpoint-2").iterdir():
        if each.name != "optimizer.pt":
            (checkpoint / each.name).symlink_to(each)
    result = follow(leader, tmp_path, resume=checkpoint)
    assert found(result)[::2] == (2, "start-values")


def assert_nothing_is_left(own, call):
    assert not torch._C._len_torch_dispatch_stack()
    assert torch.nn.Module._call_impl is call and "training_step" not in vars(own)
    assert not any(each._backward_hooks for each in own.model.parameters())


@pytest.mark.parametrize("error", [KeyboardInterrupt, pytest.param(None, marks=pytest.mark.slow)])
def test_a_run_that_ends_within_a_step(leader, tmp_path, error):
    def end(control):
        if error:
            raise error
        control.should_training_stop = True

    own, call = trainer(llama(), tmp_path, max_steps=STEPS), torch.nn.Module._call_impl
    own.add_callback(callback := qparity.RecorderCallback(tmp_path / "b.h5", follow=leader))
    own.add_callback(At(1, end))
    if error:
        pytest.raises(error, own.train)
    else:
        own.train()
    assert_nothing_is_left(own, call)
    assert callback.result.verdict == "inconclusive"
    assert qparity.open(tmp_path / "b.h5").steps == [0]
    assert qparity.diff(tmp_path / "b.h5", tmp_path / "b.h5").verdict == "inconclusive"


@pytest.mark.slow
def test_a_compiled_model_is_refused_before_it_trains(tmp_path):
    own = trainer(llama(), tmp_path, torch_compile=True, torch_compile_backend="eager")
    with pytest.raises(ValueError, match="layers=False"):
        recorded(own, tmp_path / "a.h5")


@pytest.mark.slow
def test_a_leader_that_stopped_early(tmp_path):
    own = trainer(llama(), tmp_path, max_steps=STEPS, given={"callbacks": [StopAfter(1)]})
    recorded(own, tmp_path / "a.h5")
    follow(tmp_path / "a.h5", tmp_path, steps=1).assert_agree()
    callback = qparity.RecorderCallback(tmp_path / "c.h5", follow=tmp_path / "a.h5")
    own = trainer(llama(), tmp_path, max_steps=STEPS, given={"callbacks": [callback]})
    assert own.train().global_step == STEPS
    assert "no step 1" in callback.result.reason


@pytest.mark.slow
def test_two_ranks_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = Path(__file__).with_name("trainer_ranks.py")
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*torchrun, *local, script, tmp_path], check=True, timeout=600, env=settings)
    for rank in (0, 1):
        assert json.loads((tmp_path / f"verdicts{rank}.json").read_text()) == [
            ["agree", None, None],
            ["diverge", "model.layers.0.self_attn", None],
        ]


@pytest.mark.slow
def test_a_model_that_is_too_large_for_borders_in_every_step(tmp_path, monkeypatch):
    class WrongLater(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            if self.state.global_step < 2:
                return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
            return model(**inputs).loss / 2

    monkeypatch.setattr("qparity._recording.steps.MOST_BORDER_BYTES", 1000)
    recorded(trainer(llama(), tmp_path, max_steps=STEPS), leader := tmp_path / "a.h5")
    follow(leader, tmp_path).assert_agree()
    assert "layers=True" in follow(leader, tmp_path, llama("eager")).reason
    assert follow(leader, tmp_path, kind=WrongLater).first.step == 2
