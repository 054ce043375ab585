"""What `qparity export` writes, held to onnx.checker and ONNX Runtime."""

import gzip
import re

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.peers.dumps import Dump

TEST_IMAGES = "/usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz"
# The first eval step of the shipped scenarios. It starts from the state that 12 steps leave.
EVAL_STEP = 12


def session(model, optimize=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def exported(qparity, scenario, *words):
    qparity("export", scenario, *words, "-o", "model.onnx", code=0)
    model = onnx.load(qparity.folder / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    return model


def stored(model):
    return {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}


@pytest.mark.parametrize(
    "length", ["steps = 200", pytest.param("epochs = 1", marks=pytest.mark.slow)]
)
def test_lenet_gives_our_classes(qparity, scenarios, length):
    text = (scenarios / "lenet.toml").read_text().replace("epochs = 1", length)
    (qparity.folder / "lenet.toml").write_text(text)
    model = exported(qparity, "lenet.toml")
    sizes = model.graph.input[0].type.tensor_type.shape.dim
    assert [size.dim_param or size.dim_value for size in sizes] == ["N", 1, 28, 28]
    assert stored(model)["fc1.weight"].dtype == np.int8

    with gzip.open(TEST_IMAGES) as file:
        images = np.frombuffer(file.read(), np.uint8, offset=16).reshape(-1, 1, 28, 28)
    batches = np.array_split(images.astype(np.float32) / 255, 7)
    runtime = session(model)
    classes = np.concatenate([runtime.run(None, {"input": x})[0].argmax(1) for x in batches])
    assert len(classes) == 10_000 and len(set(classes)) == 10

    # With the runtime's classes as the labels, our accuracy is the share that we agree on.
    np.save(qparity.folder / "classes.npy", classes)
    text = re.sub(r"test_target = .*", 'test_target = "classes.npy"', text)
    (qparity.folder / "same.toml").write_text(text)
    agreement = qparity.json("run", "same.toml", code=0)["accuracy"]["static"]
    print(f"the same class for {agreement:.2%} of the test images")
    assert agreement >= 0.995


@pytest.mark.parametrize("optimize", [False, True])
def test_each_lenet_layer_is_within_one_level(qparity, scenarios, optimize):
    model = exported(qparity, scenarios / "lenet.toml", "--steps", EVAL_STEP)
    dump = Dump(qparity, scenarios / "lenet.toml", EVAL_STEP + 1)
    parts = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(model))
    sources = {"conv1": "input", "conv2": "pool1/output", "fc1": "flatten/output"}
    sources["fc2"] = "relu3/output"
    # From a layer's float input to the levels that the next layer takes.
    for layer, following in zip(sources, ["conv2", "fc1", "fc2", "fc3"], strict=True):
        source, result = sources[layer], f"{following}.input_quant/output"
        x = dump.used("data/input" if source == "input" else source, EVAL_STEP)
        [theirs] = session(parts.extract_model([source], [result]), optimize).run(None, {source: x})
        spacing = stored(model)[f"{following}.input_quant.scale"]
        levels = np.round(np.abs(theirs - dump.used(result, EVAL_STEP)) / spacing)
        print(f"{layer}: {np.count_nonzero(levels)} of {levels.size} values on another level")
        assert levels.max() <= 1


@pytest.mark.parametrize(("highest", "zero"), [(255, -10), (127, -10), (255, 300)])
def test_a_zero_point_beyond_the_levels(qparity, highest, zero):
    (qparity.folder / "s.toml").write_text(
        '[model]\nlayers = [{ name = "same", op = "identity" }]\n'
        '[data]\nkind = "generated"\nshape = [4]\nclasses = 4\n[[quantize]]\nlayers = ["same"]\n'
        f'input = {{ kind = "onnx.qdq", scale = 0.5, quant_max = {highest}, zero_point = {zero} }}'
    )
    x = np.arange(-200, 200, 0.2, dtype="f").reshape(-1, 4)
    [y] = session(exported(qparity, "s.toml", "--steps", 0)).run(None, {"input": x})
    np.testing.assert_array_equal(y, (np.clip(np.rint(x * 2) + zero, 0, highest) - zero) / 2)


def layer_by_layer(model, dump):
    """Yields (key, theirs, ours), where each layer of the runtime had our inputs."""
    graph = model.graph
    made = [name for node in graph.node for name in node.output]
    keys = {name: name for name in made if name.endswith("/output")}
    keys["output"] = dump.graph["output"]
    ours = {name: dump.used(key, EVAL_STEP) for name, key in keys.items()}
    x = dump.used("data/input", EVAL_STEP)
    takes_ids = graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.INT64
    feeds = {"input": x.astype(np.int64) if takes_ids else x}
    for node in graph.node:
        feeds.update({"our " + name: ours[name] for name in node.input if name in ours})
        node.input[:] = ["our " + name if name in ours else name for name in node.input]

    def port(name):
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)

    graph.input.extend(port(name) for name in feeds if name != "input")
    graph.output.extend(port(name) for name in ours if name != "output")
    results = session(model, optimize=False).run(list(ours), feeds)
    yield from zip(keys.values(), results, ours.values(), strict=True)


def exportable(root, name):
    """The scenario, with what an export would freeze or refuse switched off."""
    folder = "tests/peers" if name == "every_op" else "fixtures/scenarios"
    text = (root / folder / f"{name}.toml").read_text()
    text = re.sub(
        r'kind = "torch.(fused|fake_quantize)"(?!.*observe_in_eval)',
        r"\g<0>, observe_in_eval = false",
        text,
    )
    return re.sub(r'input = \{ kind = "torchao.per_token".*', "", text)


NAMES = ["lenet", "transformer", "dorefa", "recurrent", "every_op"]
NAMES += [pytest.param(name, marks=pytest.mark.slow) for name in ("resnet20", "mobilenet")]


@pytest.mark.parametrize("name", NAMES)
def test_every_layer_equals_ours_and_imports_again(qparity, root, name):
    text = exportable(root, name)
    (qparity.folder / "s.toml").write_text(text)
    model = exported(qparity, "s.toml", "--steps", EVAL_STEP)
    dump = Dump(qparity, "s.toml", EVAL_STEP + 1)
    constants = stored(model)
    activations = {n.input[1] for n in model.graph.node if n.op_type == "QuantizeLinear"}
    compared = 0
    for key, theirs, ours in layer_by_layer(model, dump):
        scale = key.replace("/output", ".scale")
        wrong = ~np.isclose(theirs, ours, rtol=0, atol=1e-5 * np.abs(ours).max())
        if scale in activations:
            # Only a value within rounding error of a tie may take the other level.
            assert np.abs(theirs - ours).max() < 1.5 * constants[scale].max(), key
            assert wrong.mean() < 0.01, key
        else:
            assert not wrong.any(), key
        compared += 1
    assert compared > 10

    data = re.search(r"^\[data\].*?(?=^\[|\Z)", text, re.MULTILINE | re.DOTALL)[0]
    (qparity.folder / "again.toml").write_text(f'[model]\nonnx = "model.onnx"\n{data}')
    assert qparity.json("run", "again.toml", "--steps", 2, code=0)["verdict"] == "agree"
