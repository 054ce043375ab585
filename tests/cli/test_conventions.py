"""What the probes feed each kind of quantizer, and the convention that they read off."""

import pytest

SCENARIO = """
[model]
layers = [{{ name = "fc", op = "linear", out_features = 32 }}]
[[quantize]]
output = {{ kind = "{kind}", {settings} }}
[data]
kind = "generated"
shape = [32]
classes = 32
[schedule]
steps = 2
"""
AWAY, EVEN, THROUGH = "away from zero", "to even", "straight through"

# The conventions are those of the frameworks. A range that follows each tensor clips nothing, so
# its mask lets every gradient through, and an infinity can be fed only where no range is taken from
# it. The one tie of nni.bnn is 0, which becomes 1.
KINDS = [
    ("paddle.moving_average_abs_max", "", AWAY, THROUGH, "frozen", "clipped infinities"),
    ("paddle.range_abs_max", "window = 4", AWAY, THROUGH, "frozen", "clipped infinities"),
    ("paddle.abs_max", "", AWAY, THROUGH, "updated", ""),
    ("paddle.abs_max", 'rounding = "even", bits = 4', EVEN, THROUGH, "updated", ""),
    ("paddle.channel_wise_abs_max", "axis = 1", AWAY, THROUGH, "updated", ""),
    ("torch.fake_quantize", "", EVEN, "masked", "updated", "clipped"),
    ("torch.fake_quantize", "observe_in_eval = false", EVEN, "masked", "frozen", "infinities"),
    ("torch.fake_quantize", 'observer = "min_max"', EVEN, THROUGH, "updated", ""),
    ("torch.fake_quantize", 'observer = "histogram"', EVEN, THROUGH, "updated", ""),
    (
        "torch.fake_quantize",
        'scheme = "float_qparams", per_channel = true, axis = 1',
        EVEN,
        "masked",
        "updated",
        "clipped",
    ),
    ("torch.fused", "", EVEN, "masked", "updated", "clipped"),
    ("torch.learnable", "", EVEN, "masked", None, "clipped infinities"),
    ("torchao.per_group", "", EVEN, THROUGH, None, ""),
    ("torchao.per_token", "", EVEN, THROUGH, None, ""),
    ("nni.qat", "", EVEN, "masked", "frozen", "clipped infinities"),
    ("nni.dorefa", "", EVEN, THROUGH, None, ""),
    ("nni.bnn", "", AWAY, "masked", None, "clipped infinities"),
    ("mxnet.int8", "", EVEN, THROUGH, "updated", ""),
    ("mxnet.uint8", "", EVEN, THROUGH, "updated", "clipped"),
]


def convention_of(qparity, kind, settings):
    text = SCENARIO.format(kind=kind, settings=settings).replace(",  }", " }")
    (qparity.folder / "s.toml").write_text(text)
    (convention,) = qparity.json("run", "s.toml", code=0)["conventions"]
    return convention


@pytest.mark.parametrize(("kind", "settings", "ties", "gradient", "in_eval", "fed"), KINDS)
def test_each_kind_is_fed_its_hard_cases(qparity, kind, settings, ties, gradient, in_eval, fed):
    convention = convention_of(qparity, kind, settings)
    assert convention["fed"]["ties"] >= 50
    for what in fed.split():
        assert convention["fed"][what] > 0
    assert convention["eval"] == in_eval
    assert convention["ties"] == ties
    assert convention["gradient"] == gradient


def test_rate_levels_and_start_values_are_named(qparity):
    settings = "bits = 4, rate = 0.75, initial_state = 0"
    convention = convention_of(qparity, "paddle.moving_average_abs_max", settings)
    assert convention["levels"] == "-7 to 7"
    assert convention["rate"] == "rate 0.75"
    assert convention["start"] == "state 0, accum 1, scale 0.001"
    assert convention["scale"] == "new"


def test_a_rate_that_nothing_uses_is_not_named(qparity):
    assert convention_of(qparity, "torch.fake_quantize", 'observer = "min_max"')["rate"] is None


def test_quantizers_that_behave_alike_share_a_line(qparity, scenarios):
    text = qparity("run", scenarios / "lenet.toml", "--steps", 1, code=0).stdout
    assert "conv1.input_quant and 4 more: ties away from zero" in text
    assert "conv1.weight_quant and 4 more" in text
