"""A DDP, FSDP2 or tensor-parallel candidate against one plain model, with gloo on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import rank_cases
import torch

import qparity

SCRIPT = Path(__file__).with_name("on_each_rank.py")
LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
KINDS = ("ddp", "fsdp", "tp")


def outcomes(folder, size, cases):
    """By rank, and then by case."""
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*launch, SCRIPT, folder, *cases], env=LOOPBACK, check=True, timeout=1200)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]


def verdicts(folder, size, cases):
    first, *others = outcomes(folder, size, cases)
    assert all(each == first for each in others)
    return first


def places(results):
    """Of each finding: the layer, the rank and the cause."""
    return {
        case: tuple(map(first.get, ("layer", "rank", "cause")))
        if (first := each["first"])
        else each["verdict"]
        for case, each in results.items()
    }


def first_rank_without_the_largest(kind, size):
    """In the input of the observer that is not synchronized, by the plain model."""
    model, seen = rank_cases.twins()[0], []
    model.down.input_quant.register_forward_pre_hook(lambda _, args: seen.append(args[0].abs()))
    seeds = [0] if kind == "tp" else range(size)
    model(torch.cat([rank_cases.data(seed)[0][0] for seed in seeds]))
    parts = seen[0].chunk(size, dim=int(kind == "tp"))
    return next(rank for rank, part in enumerate(parts) if part.max() < seen[0].max())


@pytest.mark.parametrize("size", [2, 4])
def test_sound_candidates_agree_and_faults_have_their_layer_and_rank(tmp_path, size):
    last, expected = size - 1, {}
    for kind in KINDS:
        blind = first_rank_without_the_largest(kind, size)
        expected |= {
            kind: "agree",
            f"{kind} observer": ("down.input_quant", blind, "not-synchronized"),
            f"{kind} floor": ("up.input_quant", last, "rounding-mode"),
            f"{kind} weight gradient": ("up.weight_quant", last, "gradient-scaled"),
        }
    if size == 4:
        expected["two ways"] = "agree"
        expected["two ways floor"] = "down.weight_quant", last, "rounding-mode"
    assert places(verdicts(tmp_path, size, expected)) == expected
    for rank in range(size):
        folder = tmp_path / "fsdp floor" / f"rank{rank}"
        first = qparity.diff(folder / "reference.h5", folder / "candidate.h5").first
        assert (first.layer, first.rank) == ("up.input_quant", last)


def test_gradients_that_are_reduced_wrongly_and_their_sound_twins(tmp_path):
    expected = {
        "ddp accumulates": "agree",
        "ddp bucket views": "agree",
        "ddp unequal weighted": "agree",
        "ddp bfloat16": "agree",
        "ddp bfloat16 slight": ("down.input_quant", 1, "operand-scaled"),
        "fsdp accumulates": "agree",
        "fsdp mixed": "agree",
        "ddp summed": ("head", 0, "gradient-scaled"),
        "fsdp summed": ("down", 0, "gradient-scaled"),
        "ddp ignored": ("up", 0, "gradient-not-reduced"),
        "ddp ignored and clipped": ("up", 0, None),
        "ddp unequal": ("(loss)", 0, "gradient-scaled"),
        "tp unreduced": ("down", 0, None),
        "tp other masks": ("drop", 1, "not-synchronized"),
    }
    results = verdicts(tmp_path, 2, [*expected, "ddp never syncs"])
    assert results.pop("ddp never syncs")["first"]["cause"] == "gradient-not-reduced"
    assert places(results) == expected
    assert "unequal numbers of examples" in results["ddp unequal"]["first"]["explanation"]


def test_each_ranks_reference_has_to_stand_for_one_process(tmp_path):
    expected = {
        "calibrated apart": ("down.input_quant", 1, "not-synchronized"),
        "ddp rate by rank": ("stem", 1, "not-synchronized"),
        "ddp shared sum": "inconclusive",
        "ddp shared mean": "agree",
        "replicate": "agree",
        "replicate observer": ("down.input_quant", 0, "not-synchronized"),
        "ddp loss fails": ("(loss)", 1, None),
    }
    results = verdicts(tmp_path, 2, expected)
    assert places(results) == expected
    assert "a pair of losses" in results["ddp shared sum"]["reason"]


def test_what_a_check_on_ranks_cannot_see_does_not_pass_in_silence(tmp_path):
    alone = "by hand on both sides", "each alone", "ddp on both sides"
    expected = dict.fromkeys((*alone, "ddp waits", "ddp overwrites on both sides"), "agree")
    expected |= dict.fromkeys(("by hand", "by hand races", "ddp races"), "inconclusive")
    expected["ddp sends too soon"] = "inconclusive"
    expected["ddp overwrites"] = "(batch)", 0, "operand-scaled"
    for results in outcomes(tmp_path, 2, expected):
        assert places(results) == expected
        assert all("each rank was checked alone" in results[case]["text"] for case in alone)
        assert "only the candidate" in results["by hand"]["reason"]
        for case in ("by hand races", "ddp races"):
            assert "aten.copy_" in results[case]["reason"] and "wait()" in results[case]["reason"]


def test_no_rank_is_left_waiting_and_the_models_train_on(tmp_path):
    going_on = [f"{kind} raises" for kind in (*KINDS, "ddp static graph")]
    going_on += ["fsdp", "ddp static graph", "ddp static graph raises later"]
    going_on = [f"{each}, then trains" for each in going_on]
    reasons = {
        "ddp short": "rank 1 has no batch for step 2",
        "ddp other shapes": "pad it to one shape",
        "fsdp on both sides": "the reference is distributed",
        "ddp batches fail": "rank 1 has left the check with OSError: planted",
    }
    first, second = outcomes(tmp_path, 2, [*going_on, "ddp lone collective", *reasons])
    assert second.pop("ddp batches fail") == {"raised": "planted"}
    assert all(first[case] == each for case, each in second.items())
    assert all(first[case]["unharmed"] for case in going_on)
    found = list(places(first).values())
    assert found[:6] == [("act", 1, None)] * 4 + ["agree"] * 2
    assert found[6][1] == 1 and found[7][0] == "up.input_quant"
    for case, reason in reasons.items():
        assert first[case]["verdict"] == "inconclusive" and reason in first[case]["reason"]


DYING = """
import os, sys, torch.distributed as dist, rank_cases, qparity
rank, store = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=3)
def plant(model):
    model.act.register_forward_pre_hook(lambda *_: os._exit(0) if rank == 2 else None)
print(qparity.check(**rank_cases.arguments("ddp", plant)).reason, flush=True)
sys.stdin.read()
"""


def test_a_rank_that_dies_does_not_hang_the_others(tmp_path):
    """Nothing ends the others here, and each stays until both have a verdict."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command, options = [sys.executable, "-c", DYING], {"cwd": SCRIPT.parent, "env": LOOPBACK}
    ranks = [
        subprocess.Popen([*command, str(rank), tmp_path / "store"], **pipes, **options)
        for rank in range(3)
    ]
    try:
        for each in ranks[:2]:
            assert any("a rank's process has ended" in line for line in each.stdout)
    finally:
        for each in ranks:
            each.kill()
            each.communicate()
