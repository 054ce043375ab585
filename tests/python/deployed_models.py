"""Models that trained with quantizers, and what the frameworks' own tools make of them."""

import copy
import warnings
from unittest import mock

import torch

# isort: split
# conda's PyTorch needs a newer C++ library than the one that ONNX would load first.
import onnx
import onnxruntime
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization.quantize_fx import convert_fx, prepare_qat_fx


def images(count=2, shape=(8, 3, 12, 12), seed=3):
    generator = torch.Generator().manual_seed(seed)
    return [(torch.randn(shape, generator=generator), None) for _ in range(count)]


class Net(nn.Module):
    def __init__(self, stubs=True):
        super().__init__()
        stub = (ao.QuantStub, ao.DeQuantStub) if stubs else (nn.Identity, nn.Identity)
        self.quant, self.dequant = stub[0](), stub[1]()
        self.conv, self.bn, self.relu = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()
        self.left, self.right = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)
        self.in_place = nn.ReLU(inplace=True)
        self.sum = nn.quantized.FloatFunctional() if stubs else None
        self.pool, self.fc = nn.AdaptiveAvgPool2d(2), nn.Linear(32, 32)
        self.head = nn.Linear(32, 10)
        nn.init.uniform_(self.bn.weight, 0.5, 1.5)
        nn.init.normal_(self.bn.bias, 0, 0.2)

    def forward(self, x):
        x = self.relu(self.bn(self.conv(self.quant(x))))
        x = (self.sum or torch).add(self.in_place(self.left(x)), self.right(x))
        return self.dequant(self.head(self.fc(self.pool(x).flatten(1))))


def qconfig(reduce_range=False, top=63):
    """With seven bits in the weights, x86's sums of 16 bits cannot saturate."""
    return ao.QConfig(
        activation=ao.FakeQuantize.with_args(reduce_range=reduce_range),
        weight=ao.default_per_channel_weight_fake_quant.with_args(
            observer=ao.PerChannelMinMaxObserver, quant_min=-top - 1, quant_max=top
        ),
    )


def calibrated(model, seen):
    with torch.no_grad():
        for x, _ in seen:
            model(x)
    return model


def trained(fx=False, config=None, make=Net, seen=None, fuse=(("conv", "bn", "relu"),)):
    torch.manual_seed(0)
    config, seen = config or qconfig(), seen or images(4, seed=1)
    if fx:
        mapping = ao.get_default_qat_qconfig_mapping("x86", 0).set_global(config)
        for kind, own in mapping.object_type_qconfigs.items():
            if own.weight is not ao.default_weight_fake_quant:
                mapping.set_object_type(kind, config)
        model = prepare_qat_fx(make(stubs=False), mapping, seen[0][:1])
    else:
        model = make()
        model = ao.fuse_modules_qat(model, [*map(list, fuse)]) if fuse else model
        model.qconfig = config
        model = ao.prepare_qat(model)
    # The weights' observers have to see what the last statistics make of them.
    return calibrated(calibrated(model, seen).eval(), seen[:1]).apply(ao.disable_observer)


def convert(model):
    return (convert_fx if isinstance(model, torch.fx.GraphModule) else ao.convert)(
        copy.deepcopy(model)
    )


def converted(fx=False, **options):
    model = trained(fx, **options)
    return model, convert(model)


def through_pt2e(fused=False):
    from torchao.quantization import pt2e
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e
    from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack

    torch.manual_seed(0)
    seen, kind = (
        images(4, seed=1),
        pt2e.FusedMovingAvgObsFakeQuantize if fused else pt2e.FakeQuantize,
    )
    with mock.patch.object(xnnpack, "FusedMovingAvgObsFakeQuantize", kind):
        config = xnnpack.get_symmetric_quantization_config.__wrapped__(
            is_per_channel=True, is_qat=True
        )
    graph = torch.export.export(Net(stubs=False), seen[0][:1], strict=True).module()
    graph = calibrated(prepare_qat_pt2e(graph, xnnpack.XNNPACKQuantizer().set_global(config)), seen)
    graph.apply(pt2e.disable_observer)
    integers = convert_pt2e(copy.deepcopy(graph))
    return pt2e.move_exported_model_to_eval(graph), pt2e.move_exported_model_to_eval(integers)


def export(model, path, example=None, **options):
    example = images()[0][:1] if example is None else example
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            copy.deepcopy(model), example, path, **{"dynamo": False, "opset_version": 17, **options}
        )
    return path


def session(model, optimize=True, disabled=(), **entries):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for name, value in entries.items():
        options.add_session_config_entry(f"session.{name}", value)
    model = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(model, options, disabled_optimizers=[*disabled])


class Adapted(nn.Module):
    """A quantized weight with a low-rank adapter beside it."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.base = nn.Linear(inputs, outputs)
        self.down, self.up = nn.Linear(inputs, 4, bias=False), nn.Linear(4, outputs, bias=False)
        self.register_buffer("scale", self.base.weight.detach().abs().amax(1) / 7)

    def quantized(self, weight):
        zero = torch.zeros(len(weight), dtype=torch.int32)
        return torch.fake_quantize_per_channel_affine(weight, self.scale, zero, 0, -8, 7)

    def update(self):
        return 0.25 * self.up.weight @ self.down.weight

    def forward(self, x):
        y = F.linear(x, self.quantized(self.base.weight), self.base.bias)
        return y + 0.25 * self.up(self.down(x))


class Stored(nn.Module):
    """A linear layer that keeps its weight as integers."""

    def __init__(self, weight, scale, bias):
        super().__init__()
        self.register_buffer("levels", (weight / scale[:, None]).round().to(torch.int8))
        self.register_buffer("scale", scale.clone())
        self.register_buffer("bias", bias.detach().clone())

    def forward(self, x):
        return F.linear(x, self.levels * self.scale[:, None], self.bias)
