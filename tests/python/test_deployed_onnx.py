"""PyTorch models against their ONNX files, in ONNX Runtime."""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from deployed_faults import FILES, File
from deployed_models import Net, calibrated, convert, export, images, qconfig, session, trained
from torch import nn

# isort: split
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

import qparity
from qparity._deployed import referee

NEW = images()
OPTIMIZED = pytest.mark.parametrize("optimize", [False, True], ids=["plain", "optimized"])


@pytest.fixture(autouse=True)
def own_engine(monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", "x86")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model = trained()
    return model, export(convert(model), tmp_path_factory.mktemp("onnx") / "model.onnx")


def outputs(own, x):
    return own.run(None, {own.get_inputs()[0].name: x.numpy()})[0]


def blame(result):
    return result.first.layer, result.first.cause


def test_the_referee_passes_onnxs_own_node_tests():
    cases = [each for each in load_model_tests(kind="node") if len(each.model.graph.node) == 1]
    cases = [each for each in cases if each.model.graph.node[0].op_type in referee.OPS]
    assert {each.model.graph.node[0].op_type for each in cases} == set(referee.OPS)
    for case in cases:
        (node,) = case.model.graph.node
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        for data in case.data_sets:
            given, expected = (
                [
                    numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
                    for x in part
                ]
                for part in data
            )
            named = dict(zip(filter(None, node.input), given, strict=True))
            results = referee.OPS[node.op_type](attributes, *map(named.get, node.input))
            for own, theirs in zip(
                results if isinstance(results, list) else [results], expected, strict=True
            ):
                assert (own.dtype, own.shape) == (theirs.dtype, theirs.shape), case.name
                assert np.array_equal(own.astype("f8"), theirs.astype("f8")), case.name
    print(len(cases), "node tests")


@pytest.mark.parametrize("form", [str, Path, session, lambda path: session(path, optimize=False)])
def test_a_converted_models_file_agrees(exported, form):
    model, path = exported
    result = qparity.check(model, form(path), NEW)
    result.assert_agree()
    assert {"conv", "left", "right", "fc", "head"} <= {
        each.layer for each in result.layers if each.quantized
    }


def test_the_reference_may_be_converted_or_a_file_too(exported):
    model, path = exported
    for models in ((convert(model), path), (path, model), (path, session(path))):
        qparity.check(*models, NEW).assert_agree()


def test_a_model_that_is_exported_with_its_fake_quantizers(tmp_path):
    model = trained(fuse=(), config=qconfig(top=127))
    qparity.check(model, session(export(model, tmp_path / "model.onnx"), False), NEW).assert_agree()


@OPTIMIZED
@pytest.mark.parametrize("name", FILES)
def test_a_planted_fault(exported, name, optimize):
    (model, path), (plant, *expected) = exported, FILES[name]
    plant(model, file := File(path))
    faulty, x = session(file.model, optimize), NEW[0][0]
    result = qparity.check(model, faulty, NEW)
    # The optimizer drops a second quantizer, and its product takes no notice of an axis.
    if optimize and name in ("a_second_quantizer", "scales_along_the_other_axis"):
        assert np.array_equal(outputs(faulty, x), outputs(session(path), x)) and result
    else:
        assert [*blame(result), result.first.compiler_pass] == [*expected, None]


def eight_bits(x, scale):
    return torch.fake_quantize_per_tensor_affine(x, scale, 128, 0, 255)


class Calling(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.function(self, x)


@OPTIMIZED
def test_a_sum_whose_every_other_value_is_a_tie(tmp_path, optimize):
    torch.manual_seed(0)
    block = Calling(
        lambda m, x: eight_bits(eight_bits(x, 0.05) + eight_bits(m.fc(x), 0.05), 0.1),
        fc=nn.Linear(12, 12),
    )
    result = qparity.check(
        block.eval(), session(export(block, tmp_path / "model.onnx"), optimize), NEW
    )
    assert result and (result.near_ties > 100 or not optimize)


def test_the_pass_that_quantizes_a_float_weight_is_named(tmp_path):
    torch.manual_seed(0)
    model = Calling(
        lambda m, x: eight_bits(m.conv(eight_bits(x, 0.03)), 0.02), conv=nn.Conv2d(3, 4, 3)
    ).eval()
    path = export(model, tmp_path / "model.onnx")
    first = qparity.check(model, path, NEW).first
    assert (first.layer, first.cause) == ("conv", "extra-quantizer")
    assert first.compiler_pass == "WeightBiasQuantization"
    # A session does not say what it was made without.
    fixed = session(path, disabled=[first.compiler_pass])
    assert np.abs(outputs(fixed, NEW[0][0]) - model(NEW[0][0]).detach().numpy()).mean() < 1e-5
    qparity.check(model, fixed, NEW).assert_agree()


def test_sums_that_saturate(tmp_path):
    model = trained(config=qconfig(top=127))
    path, x = export(convert(model), tmp_path / "model.onnx"), NEW[0][0]
    exact = session(path, x64quantprecision="1")
    qparity.check(model, exact, NEW).assert_agree()
    result = qparity.check(model, path, NEW)
    # A processor with VNNI does not.
    if np.array_equal(outputs(session(path), x), outputs(exact, x)):
        result.assert_agree()
    else:
        assert (*blame(result), result.first.op) == ("conv", "int8-saturation", "QLinearConv")
        assert "x64quantprecision" in str(result)


def test_the_session_is_left_as_it_was(exported):
    model, path = exported
    own = session(path)
    names = "graph_optimization_level", "optimized_model_filepath", "log_severity_level"
    before = [getattr(own.get_session_options(), name) for name in names], outputs(own, NEW[0][0])
    qparity.check(model, own, NEW)
    assert [getattr(own.get_session_options(), name) for name in names] == before[0]
    assert np.array_equal(outputs(own, NEW[0][0]), before[1])
    assert [*path.parent.iterdir()] == [path]


@pytest.mark.parametrize("error", [0, 1e-4])
@pytest.mark.parametrize("dynamo", [False, True])
def test_a_float_model_with_blocked_channels_and_external_data(tmp_path, dynamo, error):
    torch.manual_seed(0)
    model = calibrated(Net(stubs=False), NEW).eval()
    other = copy.deepcopy(model)
    other.left.weight.data[2] *= 1 + error
    path = export(other, tmp_path / "model.onnx", dynamo=dynamo, opset_version=18, verbose=False)
    result = qparity.check(model, path, NEW)
    assert blame(result) == ("left", "operand-scaled") if error else result


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(50, 32), nn.LayerNorm(32)
        self.qkv, self.up, self.down = nn.Linear(32, 96), nn.Linear(32, 64), nn.Linear(64, 32)
        self.form = "none"

    def forward(self, ids, mask):
        x = self.table(ids)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, mask[:, None, None])
        x = x + y.transpose(1, 2).flatten(2)
        x = x + self.down(F.gelu(self.up(x), approximate=self.form))
        x[:, 0] *= 2
        return {"values": x, "best": x.argmax(-1)}


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_a_transformer_with_named_inputs_and_outputs(tmp_path, form):
    torch.manual_seed(0)
    model = Block().eval()
    batch = {"mask": torch.arange(6).expand(2, 6) < 5, "ids": torch.randint(50, (2, 6))}
    other = copy.deepcopy(model)
    other.form = form
    path = export(other, tmp_path / "model.onnx", (batch["ids"], batch["mask"]), opset_version=20)
    result = qparity.check(model, path, [(batch, None)] * 2)
    assert result if form == "none" else (result.first.layer, result.first.op) == ("", "Gelu")


def of_nodes(nodes, constants, shape):
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "model", [x], [y], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


@OPTIMIZED
@pytest.mark.parametrize("wrong", [False, True])
def test_four_bits_in_blocks(optimize, wrong):
    torch.manual_seed(0)
    levels, scales = torch.randint(-7, 8, (64, 16)), torch.rand(2, 16) / 10 + 0.01
    layer = Calling(lambda m, x: x @ (m.levels.view(2, 32, 16) * m.scales[:, None]).view(64, 16))
    layer.register_buffer("levels", levels.to(torch.int8))
    layer.register_buffer("scales", scales.clone())
    scales[1, 3] *= 1 + 0.01 * wrong
    nodes = [
        helper.make_node("DequantizeLinear", ["levels", "scales"], ["w"], axis=0, block_size=32),
        helper.make_node("MatMul", ["x", "w"], ["y"]),
    ]
    constants = [
        helper.make_tensor("levels", onnx.TensorProto.INT4, (64, 16), levels.flatten().tolist()),
        numpy_helper.from_array(scales.numpy(), "scales"),
    ]
    # By default the fused kernel quantizes its input too.
    own = session(of_nodes(nodes, constants, (5, 64)), optimize, qdq_matmulnbits_accuracy_level="1")
    result = qparity.check(nn.Sequential(layer), own, images(shape=(5, 64)))
    assert blame(result) == ("0", "scale-formula") if wrong else result


def test_a_layer_that_cannot_be_seen_is_not_passed():
    """All of the file lies in a subgraph, so a level may flip where nothing shows it."""
    torch.manual_seed(0)
    layers = [nn.Linear(64, 64, bias=False) for _ in range(4)]
    model = nn.Sequential(
        *(Calling(lambda m, x: eight_bits(m.fc(x), 0.02), fc=each) for each in layers)
    ).eval()
    constants = [
        numpy_helper.from_array(np.array(each), name)
        for name, each in (("s", np.float32(0.02)), ("z", np.uint8(128)))
    ]
    nodes = []
    for at, layer in enumerate(layers):
        constants.append(numpy_helper.from_array(layer.weight.detach().numpy().T.copy(), f"w{at}"))
        nodes += [
            helper.make_node("MatMul", [f"d{at - 1}" if at else "x", f"w{at}"], [f"m{at}"]),
            helper.make_node("QuantizeLinear", [f"m{at}", "s", "z"], [f"q{at}"]),
            helper.make_node("DequantizeLinear", [f"q{at}", "s", "z"], [f"d{at}"]),
        ]
    last = helper.make_tensor_value_info("d3", onnx.TensorProto.FLOAT, None)
    inner = helper.make_graph(nodes, "inner", [], [last])
    constants.append(numpy_helper.from_array(np.array(True), "yes"))
    file = of_nodes(
        [helper.make_node("If", ["yes"], ["y"], then_branch=inner, else_branch=inner)],
        constants,
        None,
    )
    with torch.no_grad():
        layers[1].weight *= 1.002
    assert qparity.check(model, session(file, False), images(shape=(64, 64))).verdict != "agree"


def test_the_file_of_the_command_against_the_runtime(tmp_path):
    scenario = Path(__file__).resolve().parents[2] / "fixtures/scenarios/resnet20.toml"
    path = tmp_path / "model.onnx"
    subprocess.run(
        [sys.executable, "-m", "qparity", "export", scenario, "--steps", "3", "-o", path],
        check=True,
    )
    own = session(path, disabled=["QDQSelectorActionTransformer"])
    result = qparity.check(path, own, images(shape=(2, *own.get_inputs()[0].shape[1:])))
    result.assert_agree()
    assert sum(each.quantized for each in result.layers) > 20


def test_bad_input_is_named(exported, tmp_path):
    model, path = exported
    (tmp_path / "cut.onnx").write_bytes(path.read_bytes()[:999])
    for candidate, batches, words in (
        (tmp_path / "none.onnx", NEW, "none.onnx: no such file"),
        (tmp_path / "cut.onnx", NEW, "cut.onnx: ONNX Runtime cannot load it"),
        (path, images(shape=(2, 3, 12, 12)), "model.onnx does not run on this batch"),
        (path, [((NEW[0][0], NEW[0][0]), None)], "and a batch has 2"),
    ):
        with pytest.raises(qparity.Error, match=words):
            qparity.check(model, candidate, batches)


def test_an_output_that_the_file_lacks(exported):
    model, path = exported
    more = Calling(lambda m, x: (m.net(x), x.sum()), net=model)
    assert qparity.check(more, path, NEW).first.tensor == "(model)/output.1"
    qparity.check(more, path, NEW, accept={"(model)/output.1": "not exported"}).assert_agree()
