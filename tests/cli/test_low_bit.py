"""Float8, MX, NVFP4 and int4 in scenarios. Their planted faults are in test_faults.py."""

import numpy as np
import pytest

ONE_QUANTIZER = """
[model]
layers = [{{ name = "fc", op = "linear", out_features = 2 }}]

[[quantize]]
input = {quantizer}

[data]
input = "x.npy"
target = "y.npy"

[schedule]
steps = 2
batch_size = 1
"""
# Under MXFP4 its scale is 2^(floor(log2(14)) - 2) = 2. So 14 overflows, 0.4 becomes 0, 5 and -7
# are ties, and the zeros count as neither.
ROW = [14, 0.4, 5, -7, 2.2, 0, 0, 12]


def one_quantizer(qparity, quantizer):
    np.save(qparity.folder / "x.npy", np.array([ROW], np.float32))
    np.save(qparity.folder / "y.npy", np.array([1]))
    (qparity.folder / "s.toml").write_text(ONE_QUANTIZER.format(quantizer=quantizer))
    return "s.toml"


@pytest.mark.parametrize("name", ["float8", "mxfp8", "mxfp4", "nvfp4", "int4"])
def test_a_transformer_agrees_and_learns(qparity, scenarios, name):
    run = qparity.json("run", scenarios / f"transformer_{name}.toml", "--steps", 200, code=0)
    assert run["steps"] == 200
    assert run["loss"]["last"] < 0.8 * run["loss"]["first"]
    assert len(run["quantizers"]) == (14 if name == "int4" else 28)
    assert all(each["format"] for each in run["quantizers"] + run["conventions"])


def test_the_verdict_gives_the_shares_that_overflow_and_flush(qparity):
    scenario = one_quantizer(qparity, '{ kind = "mx", element = "e2m1" }')
    (use,) = qparity.json("run", scenario, code=0)["quantizers"]
    assert (use["layer"], use["format"]) == ("fc.input_quant", "e2m1 in blocks of 32, scale floor")
    assert use["values"] == 8 * use["overflowed"] == 8 * use["flushed"] > 0
    assert "fc.input_quant: 12.5% overflow, 12.5% flush to zero" in qparity("run", scenario).stdout


def test_the_debugger_stops_at_the_scale_the_scaled_value_and_the_code(qparity):
    scenario = one_quantizer(qparity, '{ kind = "mx", element = "e2m1" }')
    codes = [6, 0, 2, -4, 1, 0, 0, 6]
    due = {
        "block_scale": [2] * 8,
        "scaled": np.divide(ROW, 2),
        "clipped": np.clip(np.divide(ROW, 2), -6, 6),
        "code": codes,
        "output": np.multiply(codes, 2),
    }
    script = ["step"] * 5 + [f"save eager fc.input_quant/{name} {name}.npy" for name in due]
    words = "debug", scenario, "--layer", "fc.input_quant", "--step", 0
    printed = qparity(*words, input="\n".join([*script, "hist fc.input_quant/code"]), code=0).stdout
    for name, values in due.items():
        assert f"  fc.input_quant/{name}" in printed
        np.testing.assert_allclose(np.load(qparity.folder / f"{name}.npy")[0], values, rtol=1e-7)


@pytest.mark.parametrize("kind", ["float8", "mx", "nvfp4", "int4"])
def test_export_refuses_a_format_by_name(qparity, kind):
    scenario = one_quantizer(qparity, f'"{kind}"')
    error = qparity("export", scenario, "-o", "a.onnx", code=2).stderr
    assert f"fc.input_quant: {kind} is a low-bit format" in error
    assert not (qparity.folder / "a.onnx").exists()


def test_a_setting_that_does_not_fit_is_refused_at_its_line(qparity):
    error = qparity("run", one_quantizer(qparity, '{ kind = "mx", history = 4 }'), code=2).stderr
    assert "s.toml:6" in error and 'history needs per = "tensor"' in error
