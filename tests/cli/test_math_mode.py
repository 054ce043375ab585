"""Few CPUs act on oneDNN's math mode, so these tests read the mode from oneDNN's own log."""

import re

import pytest

CONVOLUTIONS = """
[model]
layers = [
  { name = "first", op = "conv2d", out_channels = 16, kernel = 3 },
  { op = "conv2d", out_channels = 16, kernel = 3 },
  { op = "flatten" },
]
[data]
kind = "generated"
shape = [16, 5, 5]
[schedule]
steps = 1
batch_size = 2
"""


@pytest.mark.parametrize("name", ["ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE"])
@pytest.mark.parametrize("mode", ["BF16", "any"])
def test_the_environment_cannot_lower_onednns_precision(qparity, name, mode):
    (qparity.folder / "s.toml").write_text(CONVOLUTIONS)
    log = qparity("run", "s.toml", code=0, env={name: mode, "ONEDNN_VERBOSE": "1"}).stdout
    for kind in ("forward_training", "backward_data", "backward_weights"):
        assert kind in log
    assert re.findall(r"attr-fpmath(?!\S*strict)\S*", log) == []
