"""Pretrained models with QAT against what their frameworks deploy, and what each check costs.

Usage: deployed.py [NAME...]
The cost is the median time of a batch after the first, over that of both models' forward passes.
deployed_findings.py shows without qparity that each finding here is real.
"""

import copy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

# isort: split
# conda's PyTorch needs a newer C++ library than the one that ONNX would load first.
import onnxruntime
import pretrained
import qat_resnet
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.ao import quantization as ao
from torch.ao.quantization.quantize_fx import convert_fx, prepare_qat_fx

BATCHES = 6
FOLDER = tempfile.TemporaryDirectory()
Case = tuple[Any, Any, list[Any]]


def images(seed: int) -> list[Any]:
    torch.manual_seed(seed)
    return [torch.randn(4, 3, 224, 224) for _ in range(BATCHES)]


def resnet18() -> Any:
    model = qat_resnet.resnet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model


@torch.no_grad()  # type: ignore[untyped-decorator]
def observed(model: Any) -> Any:
    for x in images(0)[:3]:
        model(x)
    return model


def through_fx(engine: str, version: int) -> Case:
    """Version 1 of the stock configuration has the fused quantizers."""
    torch.backends.quantized.engine = engine
    mapping = ao.get_default_qat_qconfig_mapping(engine, version)
    model = observed(prepare_qat_fx(resnet18(), mapping, (images(0)[0],)).eval())
    model.apply(ao.disable_observer)
    return model, convert_fx(copy.deepcopy(model)), images(1)


def through_pt2e(fused: bool) -> Case:
    from torchao.quantization import pt2e
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e
    from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack

    kind = pt2e.FusedMovingAvgObsFakeQuantize if fused else pt2e.FakeQuantize
    with mock.patch.object(xnnpack, "FusedMovingAvgObsFakeQuantize", kind):
        config = xnnpack.get_symmetric_quantization_config.__wrapped__(is_qat=True)
    graph = torch.export.export(resnet18(), (images(0)[0],), strict=True).module()
    graph = observed(prepare_qat_pt2e(graph, xnnpack.XNNPACKQuantizer().set_global(config)))
    graph.apply(pt2e.disable_observer)
    both = graph, convert_pt2e(copy.deepcopy(graph))
    return *map(pt2e.move_exported_model_to_eval, both), images(1)  # type: ignore[return-value]


def in_onnx_runtime(exact_sums: bool) -> Case:
    model, integers, batches = through_fx("qnnpack", 0)
    path = Path(FOLDER.name) / "resnet18.onnx"
    torch.onnx.export(integers, (batches[0],), path, dynamo=False, opset_version=17)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.x64quantprecision", str(int(exact_sums)))
    return model, onnxruntime.InferenceSession(path, options), batches


def distilgpt2() -> Case:
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
    from torchao.quantization.qat import QATConfig

    config = Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32))
    model = pretrained.with_linear_layers("sdpa", torch.float32).eval()
    quantize_(model.transformer, QATConfig(config, step="prepare"))
    integers = copy.deepcopy(model)
    quantize_(integers.transformer, QATConfig(config, step="convert"))
    return model, integers, [torch.randint(50257, (2, 64)) for _ in range(BATCHES)]


def lenet(saved: bool) -> Case:
    import fashion_mnist
    import paddle
    from paddle.quantization import QAT, QuantConfig
    from paddle.quantization.quanters import abs_max

    paddle.seed(0)
    quanter = abs_max.FakeQuanterWithAbsMaxObserver(moving_rate=0.9)
    qat = QAT(QuantConfig(activation=quanter, weight=quanter))
    model = qat.quantize(paddle.vision.models.LeNet())
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    for x, target in fashion_mnist.batches("train", 200):
        paddle.nn.functional.cross_entropy(
            model(paddle.to_tensor(x)), paddle.to_tensor(target)
        ).backward()
        optimizer.step()
        optimizer.clear_grad()
    # In 3.3.1, convert() raises on this quantizer's zero point, which is None.
    with mock.patch.object(
        abs_max.FakeQuanterWithAbsMaxObserverLayer, "zero_points", lambda _: [0.0]
    ):
        integers = qat.convert(model)
    if saved:
        paddle.jit.save(
            integers, f"{FOLDER.name}/lenet", [paddle.static.InputSpec([256, 1, 28, 28])]
        )
        integers = paddle.jit.load(f"{FOLDER.name}/lenet")
    model.eval(), integers.eval()
    return (
        model,
        integers,
        [paddle.to_tensor(x) for x, _ in fashion_mnist.batches("t10k", BATCHES, 256)],
    )


CASES: dict[str, Callable[[], Case]] = {
    "resnet18-qnnpack": lambda: through_fx("qnnpack", 0),
    "resnet18-x86": lambda: through_fx("x86", 1),
    "resnet18-pt2e": lambda: through_pt2e(fused=False),
    "resnet18-pt2e-fused": lambda: through_pt2e(fused=True),
    "resnet18-onnx-exact": lambda: in_onnx_runtime(exact_sums=True),
    "resnet18-onnx": lambda: in_onnx_runtime(exact_sums=False),
    "distilgpt2": distilgpt2,
    "lenet": lambda: lenet(saved=False),
    "lenet-saved": lambda: lenet(saved=True),
}


def forward(model: Any, x: Any) -> Any:
    if isinstance(model, onnxruntime.InferenceSession):
        return model.run(None, {model.get_inputs()[0].name: x.numpy()})[0]
    with sys.modules["torch" if torch.is_tensor(x) else "paddle"].no_grad():
        return model(x)


def timed(batches: list[Any], times: list[float]) -> Iterator[Any]:
    for each in batches:
        start = time.perf_counter()
        yield each
        times.append(time.perf_counter() - start)


def measure(name: str) -> None:
    # deployed_findings.py takes the models from here, and must do without it.
    import qparity

    trained, deployed, batches = CASES[name]()
    plain: list[float] = []
    checked: list[float] = []
    for x in timed(batches, plain):
        forward(trained, x), forward(deployed, x)
    result = qparity.check(trained, deployed, timed(batches, checked))
    print(f"{name}\n{str(result).partition('  layer  ')[0].rstrip()}")
    if result:
        unit = statistics.median(plain[1:])
        ratios = statistics.median(checked[1:]) / unit, checked[0] / unit
        print("  cost     {:.1f}x after the first batch, which took {:.0f}x".format(*ratios))
    print(flush=True)


if __name__ == "__main__":
    for each in sys.argv[1:] or CASES:
        measure(each)
