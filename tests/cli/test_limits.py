"""The limits of docs/limits.md on scenarios and data. Those on ONNX are in test_onnx_files.py."""

import gzip
import json
import os
import struct
import subprocess

import pytest

RELU = '{ op = "relu" }'
DATA = '[data]\nkind = "generated"\nshape = [10]\n'


def model(*layers):
    return f"[model]\nlayers = [{', '.join(layers)}]\n"


def plan(qparity, text, code):
    (qparity.folder / "s.toml").write_text(text)
    return qparity("plan", "s.toml", code=code, timeout=120).stderr


def nested_blocks(depth, calls=1, argument='"$a"'):
    text = model('{ block = "b0" }') + DATA
    for level in range(depth):
        inner = [
            f'{{ name = "c{call}", block = "b{level + 1}", a = {argument} }}'
            for call in range(calls)
        ]
        layers = RELU if level == depth - 1 else ", ".join(inner)
        text += f'[blocks.b{level}]\narguments = {{ a = "{"x" * 2000}" }}\nlayers = [{layers}]\n'
    return text


def dotted(part, count):
    return model(RELU) + DATA + ".".join([part] * count) + " = 1"


OVER = {
    "axes": (model(RELU) + DATA.replace("[10]", str([1] * 9)), "limit of 8 axes"),
    "elements of data": (model(RELU) + DATA.replace("10", "65536, 32769"), "2147483648 elements"),
    "elements of a weight": (
        model('{ op = "embedding", count = 65536, size = 32769 }') + DATA,
        "2147483648 elements",
    ),
    "attribute": (model('{ op = "linear", out_features = 16777217 }') + DATA, "to 16777216"),
    "name": (model(f'{{ op = "relu", name = "{"n" * 4001}" }}') + DATA, "limit of 4000 bytes"),
    "nesting": ("a = " + "[" * 33 + "]" * 33, "limit of 32 levels"),
    "nesting past the parser": ("a = " + "[" * 100_000, "nested"),
    "key": (dotted("a", 33), "s.toml:6: a key is over the limit of 32 parts"),
    "key with commas": (dotted('","', 200_000), "limit of 32 parts"),
    "key after odd strings": (
        'a = ["""""x""""", "\\"", \'\\\', "#"] # "\n' + dotted("','", 200_000),
        "s.toml:7: a key is over the limit of 32 parts",
    ),
    "blocks": (nested_blocks(17), "nest over 16"),
    "layers": (nested_blocks(3, calls=100), "limit of 10000 layers"),
    "arguments": (nested_blocks(16, argument=json.dumps(["$a"] * 10)), "limit of 256 MiB"),
    "stages": (model(RELU) + DATA + '[[stage]]\nkind = "train"\n' * 1001, "limit of 1000 stages"),
    "steps": (model(RELU) + DATA + "[schedule]\nsteps = 1000000001", "at most 1000000000"),
}


@pytest.mark.parametrize("case", OVER)
def test_a_scenario_over_a_limit_is_refused(qparity, case):
    text, message = OVER[case]
    assert message in plan(qparity, text, code=2)


def test_a_scenario_at_the_limits_is_read(qparity):
    plan(qparity, nested_blocks(16), code=0)
    dots = "." * 2000
    plan(qparity, f"# {dots}\n" + model(f'{{ op = "relu", name = "a{dots}" }}') + DATA, code=0)


def test_extends_goes_16_deep(qparity):
    (qparity.folder / "0.toml").write_text(model(RELU) + DATA)
    for level in range(1, 17):
        (qparity.folder / f"{level}.toml").write_text(f"extends = '{level - 1}.toml'")
    plan(qparity, "extends = '15.toml'", code=0)
    assert "over 16 deep" in plan(qparity, "extends = '16.toml'", code=2)


def test_a_gzipped_scenario_is_unpacked_only_up_to_the_limit(qparity):
    (qparity.folder / "s.toml").write_bytes(gzip.compress(b"\n" * 2**20) * 4096)
    assert "limit of 67108864 bytes" in qparity("plan", "s.toml", code=2).stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            gzip.compress(b"\0\0\x08\x01\0\0\0\x01") + gzip.compress(bytes(2**20)) * 4096,
            "more than its shape [1] needs",
        ),
        (gzip.compress(b"\0\0\x08\x02\0\x01\0\0\0\0\x80\x01"), "2147483648 elements"),
        (b"\0\0\x08\x09" + b"\0\0\0\x01" * 9, "limit of 8 axes"),
        (b"\x93NUMPY\x02\0" + struct.pack("<I", 2**20 + 1), "limit of 1048576 bytes"),
    ],
    ids=["unpacked size", "elements", "axes", "header"],
)
def test_an_array_over_a_limit_is_refused(qparity, content, message):
    (qparity.folder / "x").write_bytes(content)
    assert message in plan(qparity, model(RELU) + "[data]\ninput = 'x'\ntarget = [0]", code=2)


@pytest.mark.parametrize("files", [["large"], ["half", "half"], ["half", "packed"]], ids=str)
def test_text_over_the_limit_is_refused_before_it_is_in_memory(qparity, files):
    for name, size in {"large": 2**31 + 1, "half": 2**30 + 1}.items():
        with (qparity.folder / name).open("wb") as file:
            file.truncate(size)
    (qparity.folder / "packed").write_bytes(gzip.compress(bytes(2**20)) * 1024)
    (qparity.folder / "s.toml").write_text(model(RELU) + f"[data]\nkind = 'text'\nfiles = {files}")
    words = [qparity.binary, "plan", "s.toml"]
    with subprocess.Popen(words, cwd=qparity.folder, stderr=subprocess.PIPE, text=True) as process:
        error = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) == 2
    assert f"{files[-1]}: " in error and "limit of 2147483648 bytes" in error
    assert usage.ru_maxrss * 1024 < 2**29


def test_a_safetensors_header_over_the_limit_is_refused(qparity):
    (qparity.folder / "w").write_bytes(struct.pack("<Q", 10**8 + 1) + b"{")
    error = plan(qparity, model(RELU) + "weights = 'w'\n" + DATA, code=2)
    assert "limit of 100000000 bytes" in error
