"""`qparity export`, and scenarios that name an ONNX file or safetensors."""

import json
import struct

import h5py
import numpy as np
import pytest

LAYERS = """layers = [
  { name = "conv", op = "conv2d", out_channels = 2, kernel = 3 },
  { name = "act", op = "relu" },
  { name = "flat", op = "flatten" },
  { name = "head.fc", op = "linear", out_features = 10 },
]
"""
RULE = """[[quantize]]
input = { kind = "torch.fake_quantize", bits = 4, observe_in_eval = false }
weight = "paddle.channel_wise_abs_max"
"""
DATA = """[data]
kind = "generated"
shape = [1, 4, 4]
test_examples = 32
"""


def write(qparity, name, model, rest=""):
    (qparity.folder / name).write_text(f"[model]\n{model}\n{rest}\n{DATA}")
    return name


def last(qparity, scenario, key, steps):
    qparity("run", scenario, "--steps", steps, "--capture", "all", "--out", "run", code=0)
    with h5py.File(qparity.folder / "run" / "eager.h5") as dump:
        return dump[key][steps - 1]


def test_an_export_imports_with_its_names_and_gives_the_same_output(qparity):
    trained = write(qparity, "a.toml", LAYERS, RULE + "[schedule]\neval_at = [5]")
    qparity("export", trained, "--steps", 5, "-o", "a.onnx", code=0)
    again = write(qparity, "b.toml", 'onnx = "a.onnx"', "[schedule]\neval_at = [0]")
    for key in ("head.fc.input_quant/output", "head.fc/output"):
        np.testing.assert_allclose(
            last(qparity, again, key, 1), last(qparity, trained, key, 6), atol=1e-5
        )


def test_rules_apply_to_an_imported_model_from_another_folder(qparity):
    qparity("export", write(qparity, "a.toml", LAYERS), "--steps", 1, "-o", "a.onnx", code=0)
    write(qparity, "base.toml", 'onnx = "a.onnx"')
    (qparity.folder / "sub").mkdir()
    (qparity.folder / "sub" / "b.toml").write_text('extends = "../base.toml"\n' + RULE)
    assert len(np.unique(last(qparity, "sub/b.toml", "conv.input_quant/output", 2))) <= 16


def test_an_imported_quantizer_can_be_excluded_or_hooked(qparity):
    qparity("export", write(qparity, "a.toml", LAYERS, RULE), "--steps", 2, "-o", "a.onnx", code=0)
    plain = write(qparity, "b.toml", 'onnx = "a.onnx"')
    rest = '[exclude]\nlayers = ["conv"]\n[[hook]]\nlayer = "act"'
    changed = write(qparity, "c.toml", 'onnx = "a.onnx"', rest)
    key = "head.fc.input_quant/scale"
    assert last(qparity, changed, key, 1) == last(qparity, plain, key, 1) != 1
    assert "conv.input_quant" not in qparity("ops", changed, code=0).stdout
    assert "conv.input_quant" in qparity("ops", plain, code=0).stdout


def test_a_fused_convolution_exports_with_its_batch_norm(qparity):
    layers = LAYERS.replace(
        '  { name = "act"', '  { name = "bn", op = "batch_norm" },\n  { name = "act"'
    )
    trained = write(qparity, "a.toml", layers + "fuse = true", RULE + "[schedule]\neval_at = [5]")
    qparity("export", trained, "--steps", 5, "-o", "a.onnx", code=0)
    again = write(qparity, "b.toml", 'onnx = "a.onnx"', "[schedule]\neval_at = [0]")
    ours = last(qparity, trained, "bn/output", 6)
    np.testing.assert_allclose(last(qparity, again, "bn/output", 1), ours, atol=1e-5)


@pytest.mark.parametrize(
    "weight",
    [
        '{ kind = "torchao.per_group", group_size = 2 }',
        '{ kind = "torch.fake_quantize", per_channel = true, scheme = "float_qparams", bits = 2 }',
    ],
)
def test_an_imported_weight_stays_on_its_levels_as_it_trains(qparity, weight):
    rule = f'[[quantize]]\nlayers = ["head.fc"]\nweight = {weight}\n'
    qparity("export", write(qparity, "a.toml", LAYERS, rule), "--steps", 1, "-o", "a.onnx", code=0)
    again = write(qparity, "b.toml", 'onnx = "a.onnx"', "[optimizer]\nlearning_rate = 0.5")
    start, end = (last(qparity, again, "head.fc.weight_quant/output", steps) for steps in (1, 4))
    scale = last(qparity, again, "head.fc.weight_quant/scale", 1)
    moves = (end - start).reshape(len(scale), -1) / scale[:, None]
    assert np.abs(moves).max() > 0.5
    np.testing.assert_allclose(moves, moves.round(), atol=1e-4)


def test_export_lists_what_onnx_cannot_hold_and_writes_nothing(qparity):
    scenario = write(qparity, "a.toml", LAYERS, '[[quantize]]\ninput = "torchao.per_token"')
    error = qparity("export", scenario, "--steps", 1, "-o", "a.onnx", code=2).stderr
    assert "conv.input_quant: torchao.per_token" in error and "head.fc.input_quant" in error
    assert [path.name for path in qparity.folder.iterdir()] == ["a.toml"]


def test_export_replaces_only_an_earlier_export(qparity):
    scenario = write(qparity, "a.toml", LAYERS, RULE)
    text = (qparity.folder / scenario).read_text()
    assert "did not export it" in qparity("export", scenario, "-o", scenario, code=2).stderr
    assert (qparity.folder / scenario).read_text() == text
    assert "folder" in qparity("export", scenario, "-o", "no/a.onnx", code=2).stderr
    versions = set()
    for steps in (1, 2, 2):
        qparity("export", scenario, "--steps", steps, "-o", "a.onnx", code=0)
        versions.add((qparity.folder / "a.onnx").read_bytes())
    assert len(versions) == 2


def test_a_bad_onnx_file_is_named_with_its_line(qparity):
    qparity("export", write(qparity, "a.toml", LAYERS), "--steps", 0, "-o", "a.onnx", code=0)
    whole = (qparity.folder / "a.onnx").read_bytes()
    scenario = write(qparity, "b.toml", 'onnx = "b.onnx"')
    assert "b.toml:2: b.onnx: cannot read it" in qparity("run", scenario, code=2).stderr
    for content in (b"", b"hello", whole[: len(whole) // 2]):
        (qparity.folder / "b.onnx").write_bytes(content)
        assert "b.toml:2: b.onnx: it is not an ONNX file" in qparity("run", scenario, code=2).stderr
    (qparity.folder / "c.toml").write_text('[model]\nonnx = "a.onnx"\n' + DATA.replace("1, 4", "4"))
    assert "takes [-1, 1, 4, 4]" in qparity("run", "c.toml", code=2).stderr


SHAPES = {
    "conv.weight": [2, 1, 3, 3],
    "conv.bias": [2],
    "head.fc.weight": [10, 8],
    "head.fc.bias": [10],
}


def safetensors(shapes=SHAPES, **changes):
    """Each tensor counts up from 0. `changes` go into the first one's entry."""
    header, body = {}, b""
    for name, shape in shapes.items():
        data = np.arange(np.prod(shape), dtype="<f4").tobytes()
        offsets = [len(body), len(body) + len(data)]
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        body += data
    next(iter(header.values())).update(changes)
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + body


def with_weights(qparity, content, keys=""):
    (qparity.folder / "w.safetensors").write_bytes(content)
    return write(qparity, "a.toml", f'{LAYERS}weights = "w.safetensors"\n{keys}', RULE)


def test_weights_come_from_safetensors_by_dotted_names(qparity):
    weight = last(qparity, with_weights(qparity, safetensors()), "head.fc/weight@before", 1)
    assert weight.tolist() == np.arange(80).reshape(10, 8).tolist()
    some = safetensors({"conv.bias": [2], "other": [1]})
    scenario = with_weights(qparity, some, "partial_weights = true")
    assert last(qparity, scenario, "conv/bias@before", 1).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a safetensors file"),
        (b"PK\x03\x04 a pickle", "not a safetensors file"),
        (struct.pack("<Q", 2) + b"[]", "not a safetensors file"),
        (struct.pack("<Q", 2) + b"{}", "has no weights"),
        (safetensors()[:-1], "tensor head.fc.bias: it is cut off"),
        (safetensors() + b"\0", "more than its header lists"),
        (safetensors(dtype="F8_E4M3"), "its dtype is F8_E4M3"),
        (safetensors(dtype="F16"), "do not fit its shape"),
        (safetensors(shape=[-2, -9]), "not a list of counts"),
        (safetensors(shape=[2**40, 2**40]), "over the limit"),
        (safetensors(data_offsets=[4, 76]), "overlaps"),
        (safetensors(shape=[1, 2, 3, 3]), "conv.weight as [1, 2, 3, 3]"),
        (safetensors({**SHAPES, "conv.bais": [2]}), 'did you mean "conv.bias"'),
        (safetensors({"conv.bias": [2]}), "lacks conv.weight, head.fc.weight, head.fc.bias"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_safetensors_are_refused(qparity, content, message):
    error = qparity("run", with_weights(qparity, content), code=2).stderr
    assert "a.toml:8: w.safetensors" in error and message in error
