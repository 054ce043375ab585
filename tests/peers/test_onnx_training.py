"""An imported model must train as the PyTorch model that it was exported from, or be refused."""

import copy

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.nn import functional as F

from tests.peers.dumps import Dump
from tests.peers.test_onnx_import import assert_output, export, scenario

EXPORTERS = {
    "new": {"dynamo": True},
    "new, plain": {"dynamo": True, "optimize": False},
    "old": {"dynamo": False},
    "old, plain": {"dynamo": False, "do_constant_folding": False},
}
STEPS = 3
RATE = 0.3


def training(qparity, x, keys=""):
    rest = f"{keys}\n[optimizer]\nlearning_rate = {RATE}\nweight_decay = 0.1"
    path = scenario(qparity, x, rest=rest, evaluate=False)
    with open(qparity.folder / path, "a") as file:
        file.write("shuffle = false\n")
    return path


def assert_trains_alike(qparity, net, x, keys=""):
    """Each step's output shows every update before it."""
    dump = Dump(qparity, training(qparity, x, keys), STEPS)
    optimizer = torch.optim.SGD(net.train().parameters(), RATE, weight_decay=0.1)
    for step in range(STEPS):
        y = net(x)
        wanted = y.detach().numpy()
        ours = dump.used(dump.graph["output"], step)
        np.testing.assert_allclose(ours, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())
        optimizer.zero_grad()
        F.cross_entropy(y, torch.arange(len(x)) % 3).backward()
        optimizer.step()
    return dump


def refusal(qparity, x, keys=""):
    return qparity("run", training(qparity, x, keys), code=2).stderr


class Buffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(torch.randn(4))
        self.gain = nn.Parameter(torch.tensor(2.0))
        for name, shape in {"mean": 4, "std": 4, "projection": (4, 4), "bias": 4}.items():
            self.register_buffer(name, torch.rand(shape) + 0.5)
        self.plain = torch.randn(4, 4)
        self.fc = nn.Linear(4, 3)

    def forward(self, x):
        x = ((x - self.mean) / self.std) @ self.projection
        x = (x.tanh() + self.bias) @ self.plain + self.position
        return self.fc(x.tanh() * self.gain)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_buffers_stay_and_parameters_train(qparity, exporter):
    torch.manual_seed(0)
    net, x, keys = Buffers(), torch.randn(6, 4), ""
    export(qparity, net, x, **EXPORTERS[exporter])
    if exporter.startswith("old"):
        error = refusal(qparity, x)
        for name in ("position", "gain", "mean", "std", "projection", "bias"):
            assert f'"{name}", which' in error
        assert 'Sub "/Sub"' in error and "`buffers`" in error and "fc." not in error
        assert 'did you mean "mean"' in refusal(qparity, x, 'buffers = ["means"]')
        keys = 'parameters = ["*"]\nbuffers = ["mean", "std", "proj*", "bias"]'
    assert_trains_alike(qparity, net, x, keys)


class Equal(nn.Module):
    """Layers that are equal and apart, and one that is called twice."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.first, self.twice = (nn.Linear(4, 4) for _ in range(4))
        for zeros in (*self.a.parameters(), *self.b.parameters(), self.twice.bias):
            nn.init.zeros_(zeros)
        self.second = copy.deepcopy(self.first)

    def forward(self, x):
        x = x + self.a(x)
        x = x.tanh() + self.b(x.sigmoid())
        x = self.twice(self.twice(self.second(self.first(x).tanh())).tanh())
        return x.mean(1) if x.ndim == 3 else x


@pytest.mark.parametrize("shape", [(6, 4), (6, 2, 4)])
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_equal_layers_part_and_a_layer_called_twice_does_not(qparity, exporter, shape):
    torch.manual_seed(0)
    net, x = Equal(), torch.randn(shape)
    export(qparity, net, x, **EXPORTERS[exporter])
    if exporter == "old" and len(shape) == 3:
        error = refusal(qparity, x)
        assert "layer b: its weight equals that of a" in error and "twice" not in error
        assert "layer second" in error and "do_constant_folding=False" in error
    else:
        assert_trains_alike(qparity, net, x)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 4)
        self.cell, self.head = nn.Linear(4, 4, bias=False), nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.cell(self.cell(self.embed(ids)).tanh())).mean(1)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_tied_weights_stay_tied(qparity, exporter):
    torch.manual_seed(0)
    net, x = Tied(), torch.randint(5, (6, 3))
    export(qparity, net, x, **EXPORTERS[exporter])
    assert_trains_alike(qparity, net, x)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_weight_that_is_tied_to_its_transpose_is_refused(qparity, exporter):
    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encode = nn.Linear(4, 2, bias=False)

        def forward(self, x):
            return self.encode(x).tanh() @ self.encode.weight

    x = torch.ones(6, 4)
    export(qparity, Autoencoder(), x, **EXPORTERS[exporter])
    assert "might train unlike the model" in refusal(qparity, x)


def test_a_padding_row_is_refused(qparity):
    net, x = nn.Sequential(nn.Embedding(5, 2, padding_idx=0), nn.Flatten()), torch.eye(3).long()
    export(qparity, net, x, dynamo=True)
    assert "0.weight has a padding row" in refusal(qparity, x)
    net[0].padding_idx = None
    assert_trains_alike(qparity, net, x, 'parameters = ["0.weight"]')


@pytest.mark.parametrize("exporter", ["new", "old, plain"])
def test_a_position_table_trains_and_a_mask_does_not(qparity, exporter):
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.places, self.embed = nn.Embedding(7, 4), nn.Embedding(5, 4)
            self.register_buffer("mask", torch.ones(7, 7).tril())

        def forward(self, ids):
            x = self.embed(ids) + self.places(torch.arange(3))
            return (x * self.mask[:3, :4] + x.tanh()).mean(1)

    torch.manual_seed(0)
    net, x = Positions(), torch.randint(5, (6, 3))
    export(qparity, net, x, **EXPORTERS[exporter])
    assert_trains_alike(qparity, net, x, "" if exporter == "new" else 'buffers = ["mask"]')


class Lacking(nn.Module):
    """Layers without a bias or a weight, and with a bias of zeros."""

    def __init__(self):
        super().__init__()
        self.bare, self.zeros = nn.Conv2d(2, 2, 1, bias=False), nn.Conv2d(2, 2, 1)
        nn.init.zeros_(self.zeros.bias)
        self.norms = nn.ModuleList(
            [nn.LayerNorm(3), nn.LayerNorm(3, bias=False), nn.LayerNorm([2, 3, 3], bias=False)]
        )
        self.fc = nn.Linear(18, 3, bias=False)

    def forward(self, x):
        x = self.zeros(self.bare(x).tanh())
        for norm in self.norms:
            x = norm(x).tanh() + x
        return self.fc(x.flatten(1))


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_missing_bias_stays_missing(qparity, exporter):
    torch.manual_seed(0)
    net, x = Lacking(), torch.randn(6, 2, 3, 3)
    export(qparity, net, x, **EXPORTERS[exporter])
    assert_trains_alike(qparity, net, x)


@pytest.mark.parametrize("exporter", ["new", "old"])
def test_norms_without_parameters_get_none(qparity, exporter):
    torch.manual_seed(0)
    norms = nn.BatchNorm1d(4, affine=False, momentum=0.3), nn.LayerNorm(4, elementwise_affine=False)
    net, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), *norms, nn.Linear(4, 3)), torch.randn(6, 4)
    export(qparity, net, x, **EXPORTERS[exporter])
    dump = assert_trains_alike(qparity, net, x)
    [norm] = (node for node in dump.graph["nodes"] if node["op"] == "batch_norm")
    np.testing.assert_allclose(
        dump.used(norm["buffers"][0], STEPS - 1), norms[0].running_mean, atol=1e-6
    )


class Worked(nn.Module):
    """`use` computes with the parameter `p`."""

    def __init__(self, start, use):
        super().__init__()
        self.p, self.use, self.fc = nn.Parameter(start), use, nn.Linear(4, 3)

    def forward(self, x):
        return self.fc(self.use(x, self.p))


HIDDEN = {
    "folded": (torch.arange(4.0), lambda x, p: x * p.sigmoid(), "worked out from it"),
    "dropped": (torch.zeros(()), lambda x, p: x + p, "left it out"),
}


@pytest.mark.parametrize("case", HIDDEN)
def test_a_parameter_that_the_optimizer_hides_is_refused(qparity, case):
    start, use, words = HIDDEN[case]
    torch.manual_seed(0)
    net, x = Worked(start.clone(), use), torch.randn(6, 4)
    export(qparity, net, x, dynamo=True)
    error = refusal(qparity, x)
    assert words in error and "optimize=False" in error
    export(qparity, net, x, dynamo=True, optimize=False)
    assert_trains_alike(qparity, net, x)


def test_arithmetic_on_a_parameter_trains_through_it_unless_it_was_folded(qparity):
    torch.manual_seed(0)
    net, x = Worked(torch.randn(4), lambda x, p: x * (2 * p + 1)), torch.randn(6, 4)
    export(qparity, net, x, **EXPORTERS["old"])
    assert "do_constant_folding=False" in refusal(qparity, x, 'parameters = ["*"]')
    export(qparity, net, x, **EXPORTERS["old, plain"])
    assert_trains_alike(qparity, net, x, 'parameters = ["p"]')


@pytest.mark.parametrize("use", [F.linear, lambda x, p: x @ p.T, lambda x, p: x @ (2 * p)])
def test_a_folded_matrix_outside_any_layer_may_be_a_buffer(qparity, use):
    torch.manual_seed(0)
    net, x = Worked(torch.randn(4, 4), use), torch.randn(6, 4)
    net.p.requires_grad = False
    export(qparity, net, x, **EXPORTERS["old"])
    assert "do_constant_folding=False" in refusal(qparity, x)
    assert_trains_alike(qparity, net, x, 'buffers = ["onnx::*"]')


def test_a_divisor_cannot_train(qparity):
    torch.manual_seed(0)
    net, x = Worked(torch.tensor([2.0]), torch.div), torch.randn(6, 4)
    export(qparity, net, x, dynamo=True)
    assert 'Div "node_div": the engines cannot train p' in refusal(qparity, x)
    net.p.requires_grad = False
    assert_trains_alike(qparity, net, x, 'buffers = ["p"]')


def test_a_quantized_weight_trains_from_its_floats(qparity):
    class Quantized(nn.Linear):
        def forward(self, x):
            weight = torch.fake_quantize_per_tensor_affine(self.weight, 0.005, 64, 0, 127)
            return F.linear(x, weight, self.bias)

    torch.manual_seed(0)
    net, x = Quantized(4, 3), torch.randn(6, 4)
    export(qparity, net, x, dynamo=False, opset_version=13)
    assert_trains_alike(qparity, net, x)


def by_hand(qparity, x, nodes, stored, opset=21):
    """`nodes` are (op, inputs, output, attributes). Gives ONNX's own output for x."""
    make = onnx.helper
    shapes = {"x": ["N", *x.shape[1:]], "y": None}
    graph = make.make_graph(
        [make.make_node(op, ins.split(), [out], out, **more) for op, ins, out, more in nodes],
        "g",
        *([make.make_tensor_value_info(name, 1, shape)] for name, shape in shapes.items()),
        [
            each
            if isinstance(each, onnx.TensorProto)
            else onnx.numpy_helper.from_array(np.asarray(each), name)
            for name, each in stored.items()
        ],
    )
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", opset)])
    onnx.save(model, qparity.folder / "model.onnx")
    return ReferenceEvaluator(model).run(None, {"x": np.asarray(x)})[0]


@pytest.mark.parametrize(
    ("axis", "scale", "bias"),
    [(-1, (3, 1), None), (-1, (3,), (3, 1)), (1, (3,), (3,)), (1, (3, 1), (1,)), (-1, (3,), None)],
)
def test_a_layer_norms_scale_and_bias_broadcast(qparity, axis, scale, bias):
    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.s = nn.Parameter(torch.randn(scale))
            self.b = nn.Parameter(torch.randn(bias)) if bias else 0

        def forward(self, x):
            return (F.layer_norm(x, x.shape[axis:]) * self.s + self.b).flatten(1)

    torch.manual_seed(0)
    net, x = Norm(), torch.randn(6, 3, 3)
    stored = net.state_dict()
    nodes = [("LayerNormalization", " ".join(["x", *stored]), "n", {"axis": axis})]
    by_hand(qparity, x, [*nodes, ("Flatten", "n", "y", {})], stored)
    assert_trains_alike(qparity, net, x)


def test_one_matrix_of_zeros_for_two_layers_is_refused(qparity):
    x = torch.ones(6, 4)
    nodes = [("MatMul", "x w", "a", {}), ("MatMul", "a w", "y", {})]
    by_hand(qparity, x, nodes, {"w": torch.zeros(4, 4)})
    assert "layer y: its weight is w, as is a/weight" in refusal(qparity, x)


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize(
    ("kind", "lowest", "highest"),
    [("INT4", -8, 7), ("UINT4", 0, 15), ("INT2", -2, 1), ("UINT2", 0, 3)],
)
def test_packed_levels_in_blocks(qparity, kind, lowest, highest, raw):
    random = np.random.default_rng(0)

    def packed(name, *shape):
        values = random.integers(lowest, highest + 1, shape)
        tensor = onnx.helper.make_tensor(name, getattr(onnx.TensorProto, kind), shape, values)
        return (
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), name)
            if raw
            else tensor
        )

    # The last block is short, and the last byte is not full.
    x, scales = (random.uniform(0.5, 1, shape).astype("f") for shape in [(6, 5), (3, 3)])
    stored = {"q": packed("q", 5, 3), "s": scales, "z": packed("z", 3, 3)}
    nodes = [("DequantizeLinear", "q s z", "w", {"axis": 0, "block_size": 2})]
    wanted = by_hand(qparity, x, [*nodes, ("MatMul", "x w", "y", {})], stored, opset=25)
    settings = assert_output(qparity, scenario(qparity, x), wanted)["y.weight_quant"]["settings"]
    assert (settings["quant_min"], settings["quant_max"]) == (lowest, highest)


@pytest.mark.parametrize("opset", range(26, 30))
def test_recent_opsets(qparity, opset):
    x, w = (np.random.default_rng(0).normal(size=shape).astype("f") for shape in [(6, 4), (3, 4)])
    by_hand(qparity, x, [("Gemm", "x w", "y", {"transB": 1})], {"w": w}, opset)
    assert_output(qparity, scenario(qparity, x), x @ w.T)
