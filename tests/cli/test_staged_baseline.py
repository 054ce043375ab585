"""A baseline with stages, each of which starts from what the kernels made of the last."""

import shutil

import pytest

MODEL = """
[model]
layers = [
  { name = "conv", op = "conv2d", out_channels = 4, kernel = 3 },
  { name = "bn", op = "batch_norm" },
  { name = "relu", op = "relu" },
  { name = "flatten", op = "flatten" },
  { name = "fc", op = "linear", out_features = 10 },
]
[data]
kind = "generated"
shape = [3, 8, 8]
examples = 64
[schedule]
steps = 3
batch_size = 4
"""
QUANTIZE = '[[quantize]]\ninput = "paddle.moving_average_abs_max"\nweight = "paddle.abs_max"\n'
OTHER_KERNELS = '[eager]\nkernels = "plain"\n[static]\nkernels = "plain"\n'


def stages(*kinds):
    return "".join(f'[[stage]]\nkind = "{kind}"\n' for kind in kinds)


QAT = QUANTIZE + stages("train", "prepare", "train")


def run(qparity, text, *flags, code):
    (qparity.folder / "s.toml").write_text(MODEL + text)
    return qparity.json("run", "s.toml", *flags, code=code)


@pytest.mark.parametrize(
    "text", [QAT, QAT + stages("convert"), stages("train", "calibrate"), stages("calibrate")]
)
def test_it_travels_to_other_kernels(qparity, text):
    run(qparity, text, "--capture", "all", "--out", "saved", code=0)
    for baseline in ("saved", "saved/eager.h5"):
        run(qparity, text + OTHER_KERNELS, "--baseline", baseline, code=0)
    qparity("diff", "saved/static.h5", "runs/s/static.h5", "--rtol", 0, code=1)


@pytest.mark.parametrize(
    ("text", "flags", "stage"),
    [
        (QAT, ("--seed", 4), "1-train"),
        (QAT, ("--bits", 7), "2-prepare"),
        (QAT + "[optimizer]\nlearning_rate = 0.010001\n", (), "1-train"),
        (QAT, ("--fault", "weight-error-1e-4,side=both", "--audit-every", 0), "1-train"),
    ],
)
def test_it_still_finds_a_change_in_any_stage(qparity, text, flags, stage):
    run(qparity, QAT, "--capture", "all", "--out", "saved", code=0)
    changed = run(qparity, text + OTHER_KERNELS, *flags, "--baseline", "saved", code=1)
    assert changed["notes"][-1].endswith(f"in stage {stage}")


def test_a_later_stage_alone_cannot_tell_drift_from_a_fault(qparity):
    run(qparity, QAT, "--capture", "all", "--out", "saved", code=0)
    shutil.rmtree(qparity.folder / "saved/1-train")
    run(qparity, QAT, "--baseline", "saved", code=0)
    alone = run(qparity, QAT + OTHER_KERNELS, "--baseline", "saved", code=3)
    assert "earlier stages" in alone["reason"]
    qparity("diff", "saved/static.h5", "runs/s/static.h5", code=3)


def test_another_calibration_is_not_taken_for_drift(qparity):
    text = stages("train", "calibrate")
    run(qparity, text, "--capture", "all", "--out", "saved", code=0)
    run(qparity, text + 'method = "entropy"\n', "--baseline", "saved", code=1)
    run(qparity, text + 'method = "entropy"\n' + OTHER_KERNELS, "--baseline", "saved", code=3)
