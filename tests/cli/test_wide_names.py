"""Columns line up after characters that take two."""

import unicodedata

import pytest

SCENARIO = """
[model]
layers = [
  { name = "卷积层一", op = "linear", out_features = 4 },
  { name = "fc", op = "linear", out_features = 3 },
]
[data]
kind = "generated"
shape = [4]
classes = 3
"""


@pytest.mark.parametrize(("command", "mark"), [("plan", "linear"), ("ops", "  %")])
def test_the_column_after_a_layers_name(qparity, command, mark):
    (qparity.folder / "s.toml").write_text(SCENARIO)
    lines = qparity(command, "s.toml", code=0).stdout.splitlines()
    starts = [line.partition(mark)[0] for line in lines if mark in line]
    assert {"卷" in start for start in starts} == {True, False}
    widths = {sum(1 + (unicodedata.east_asian_width(c) == "W") for c in start) for start in starts}
    assert len(widths) == 1
