"""The faults, their clean twins and the harmless differences. Most come from tests/python.

A fault is planted in an otherwise identical copy, so that no noise hides it from a tolerance.
"""

import copy
import dataclasses
import functools
import importlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import torch
import torch.nn.functional as F
from tool import Arguments, Build

# isort: split
import onnx
import paddle

# By name, since the tests have no annotations for mypy to follow.
sys.path.append(str(Path(__file__).resolve().parents[2] / "tests/python"))
models, faults, low_bit, deployed, deployed_faults = map(
    importlib.import_module,
    ["models", "faults", "low_bit_models", "deployed_models", "deployed_faults"],
)

Plant = Callable[[Any], object]
SEED = 7  # Not that of the tests.


@dataclasses.dataclass
class Case:
    group: str
    name: str
    kind: Literal["fault", "twin", "harmless"]
    build: Build
    twin: str | None = None
    layer: str | None = None
    # The true cause. "other" is one that has no id, and None one that is not on record.
    cause: str | None = None


def nothing(model: Any) -> None:
    pass


def training(reference: Any, candidate: Any, batches: Any, **others: Any) -> Arguments:
    usual = {"loss": F.cross_entropy, "optimizer": partial(torch.optim.SGD, lr=0.01)}
    return {"reference": reference, "candidate": candidate, "batches": batches, **usual, **others}


def qat_pair(
    plant: Plant,
    quantizer: Any = models.HomeMade,
    dtype: Any = torch.float32,
    make: Any = models.Net,
    shape: tuple[int, ...] = (8, 1, 8, 8),
) -> Arguments:
    reference, candidate = (each.to(dtype) for each in models.twins(make, quantizer, seed=SEED))
    plant(candidate)
    batches = [(x.to(dtype), target) for x, target in models.batches(5, shape, SEED)]
    return training(reference, candidate, batches, before_step=models.one_eval_step)


def qat_faults() -> Iterator[tuple[str, Plant, str, str]]:
    def override(methods: dict[str, Any], model: Any) -> None:
        faults.override(model.get_submodule(faults.AT), **methods)

    for name, (plant, _, layer, cause) in faults.ANY_QUANTIZER.items():
        yield name, plant, layer, cause
    for name, (methods, _, cause) in faults.HOME_MADE.items():
        yield name, partial(override, methods), faults.AT, cause


def compiled_pair() -> Arguments:
    def make(quantizer: Any) -> Any:
        layers = models.QLinear(quantizer, 32, 64), models.QLinear(quantizer, 64, 10)
        return torch.nn.Sequential(layers[0], torch.nn.GELU(), layers[1])

    pair = qat_pair(nothing, models.Traceable, make=make, shape=(32, 32))
    return pair | {"candidate": torch.compile(pair["candidate"]), "before_step": None}


def in_pytorch() -> Iterator[Case]:
    case = partial(Case, "QAT in PyTorch")
    yield case("copy", "twin", partial(qat_pair, nothing))
    for name, plant, layer, cause in qat_faults():
        yield case(name, "fault", partial(qat_pair, plant), "copy", layer, cause)
    reordered: dict[str, dict[str, Any]] = {
        "8 bits": {},
        "4 bits": {"quantizer": partial(models.HomeMade, 4)},
        "stock quantizers": {"quantizer": models.stock},
        "bfloat16": {"dtype": torch.bfloat16},
        "float16": {"dtype": torch.float16},
        # With this many values, some lie so near a tie that the order decides their level.
        "wide": {"make": models.wide, "shape": (4, 32, 16, 16)},
    }
    for name, options in reordered.items():
        build = partial(qat_pair, models.reorder_sums, **options)
        yield case(f"another order, {name}", "harmless", build)
    yield case("compiled", "harmless", compiled_pair)


class PaddleQuantizer(paddle.nn.Layer):  # type: ignore[misc]
    """A port of models.HomeMade."""

    def __init__(self) -> None:
        super().__init__()
        for name in ("state", "accum", "scale"):
            self.register_buffer(name, paddle.ones([]))

    def forward(self, x: Any) -> Any:
        value = x.detach()
        if self.training:
            paddle.assign(self.state * 0.9 + 1, self.state)
            paddle.assign(self.accum * 0.9 + value.abs().max(), self.accum)
            paddle.assign(self.accum / self.state, self.scale)
        level = (value / self.scale * 127).round().clip(-127, 127)
        return PaddleThrough.apply(x, level * self.scale / 127)


class PaddleThrough(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Any, rounded: Any) -> Any:
        return rounded.clone()

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return gradient, None


class PaddleProduct(paddle.nn.Layer):  # type: ignore[misc]
    """A port of a models.QConv or QLinear, with its weights."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        for name in ("weight", "bias"):
            value = getattr(original, name).detach().numpy()
            self.add_parameter(name, self.create_parameter(value.shape)).set_value(value)
        self.input_quant, self.weight_quant = PaddleQuantizer(), PaddleQuantizer()

    def forward(self, x: Any) -> Any:
        x, weight = self.input_quant(x), self.weight_quant(self.weight)
        if weight.ndim == 4:
            return paddle.nn.functional.conv2d(x, weight, self.bias, padding=1)
        return paddle.nn.functional.linear(x, weight.T, self.bias)


class PaddleNet(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.conv = PaddleProduct(original.conv)
        self.fc1, self.fc2 = PaddleProduct(original.fc1), PaddleProduct(original.fc2)

    def forward(self, x: Any) -> Any:
        functional = paddle.nn.functional
        x = functional.max_pool2d(functional.relu(self.conv(x)), 2)
        return self.fc2(functional.relu(self.fc1(x.flatten(1))))


class PortedNet(torch.nn.Module):  # type: ignore[misc]
    """models.Net without its norm and its dropout, which the two frameworks define differently."""

    def __init__(self, quantizer: Any) -> None:
        super().__init__()
        self.conv = models.QConv(quantizer, 1, 4, 3, padding=1)
        self.fc1, self.fc2 = models.QLinear(quantizer, 64, 16), models.QLinear(quantizer, 16, 10)

    def forward(self, x: Any) -> Any:
        return self.fc2(F.relu(self.fc1(F.max_pool2d(F.relu(self.conv(x)), 2).flatten(1))))


def ported_pair(plant: Plant, batch: int = 8) -> Arguments:
    pair = qat_pair(plant, make=PortedNet, shape=(batch, 1, 8, 8))
    return pair | {
        "reference": PaddleNet(pair["reference"]),
        "loss": (paddle.nn.functional.cross_entropy, pair["loss"]),
        "optimizer": (partial(paddle.optimizer.SGD, 0.01), pair["optimizer"]),
        "before_step": lambda model, step: (
            model.eval() if step == models.EVAL_STEP else model.train()
        ),
    }


def across_frameworks() -> Iterator[Case]:
    case = partial(Case, "Paddle against PyTorch")
    yield case("port", "twin", partial(ported_pair, nothing))
    for name, plant, layer, cause in qat_faults():
        if layer.startswith("fc1"):
            yield case(name, "fault", partial(ported_pair, plant), "port", layer, cause)
    for batch in (8, 512):
        build = partial(ported_pair, models.reorder_sums, batch)
        yield case(f"another order, batches of {batch}", "harmless", build)


def low_bit_pair(one: Any, other: Any, dtype: Any = torch.float32) -> Arguments:
    """A quantizer is a function, or the options of one with a delayed scale."""
    quantizers = (low_bit.Delayed(**q) if isinstance(q, dict) else q for q in (one, other))
    reference, candidate = (low_bit.net(low_bit.WithModules, q, dtype) for q in quantizers)
    return training(reference, candidate, low_bit.batches(4, dtype))


def float8_by_inverse(x: Any) -> Any:
    gain = 448 / x.abs().amax(-1, keepdim=True).clamp(min=1e-12)
    return low_bit.to_float8(x * gain) / gain


def in_low_bits() -> Iterator[Case]:
    case = partial(Case, "Float8, MX, NVFP4 and int4")
    rows = {name: row[:3] for name, row in low_bit.FAULTS.items()}
    rows |= {name: ({}, *row[:2]) for name, row in low_bit.DELAYED_FAULTS.items()}
    for name, (sound, faulty, cause) in rows.items():
        twin = f"{name}, twin"
        yield case(twin, "twin", partial(low_bit_pair, sound, sound))
        yield case(name, "fault", partial(low_bit_pair, sound, faulty), twin, "2.quant", cause)
    for name, pair in {
        "frexp for log2": (low_bit.mx(4), low_bit.mx(4, "frexp")),
        "an inverse scale": (low_bit.float8_rows(), float8_by_inverse),
    }.items():
        yield case(name, "harmless", partial(low_bit_pair, *pair))
        yield case(f"{name}, bfloat16", "harmless", partial(low_bit_pair, *pair, torch.bfloat16))


def export(model: Any, example: Any) -> Path:
    """The ONNX file of a model, which is converted first if torch.ao prepared it."""
    if hasattr(model, "qconfig"):
        model = deployed.convert(model)
    path = Path(tempfile.mkdtemp()) / "model.onnx"
    deployed.export(model, path, (example,))
    return path


@functools.cache
def trained_and_exported() -> tuple[Any, Path]:
    model = deployed.trained()
    return model, export(model, deployed.images()[0][0])


def onnx_pair(plant: Any = None, optimize: bool = False) -> Arguments:
    """The optimizer is off for the faults, since it happens to undo two of them."""
    model, sound = trained_and_exported()
    file, path = deployed_faults.File(sound), Path(tempfile.mkdtemp()) / "model.onnx"
    if plant:
        plant(model, file)
    onnx.save(file.model, path)
    return {
        "reference": copy.deepcopy(model),
        "candidate": deployed.session(path, optimize),
        "batches": deployed.images(3, seed=SEED),
    }


def in_onnx_files() -> Iterator[Case]:
    case = partial(Case, "ONNX files")
    yield case("export", "twin", onnx_pair)
    for name, (plant, layer, cause) in deployed_faults.FILES.items():
        yield case(name, "fault", partial(onnx_pair, plant), "export", layer, cause or "other")
    yield case("integer kernels", "harmless", partial(onnx_pair, optimize=True))


def planted() -> list[Case]:
    return [*in_pytorch(), *across_frameworks(), *in_low_bits(), *in_onnx_files()]


def from_folder(folder: Path) -> Iterator[Case]:
    """Each module has `build(faulty)`, and `EXPECT_LAYER`, which is None if it is harmless."""
    case = partial(Case, "Public bug reports")
    for path in sorted(folder.rglob("*.py")):
        sys.path.append(str(path.parent))
        with mock.patch.object(sys, "dont_write_bytecode", True):  # The folder is not ours.
            module = importlib.import_module(path.stem)
        build, layer, twin = module.build, module.EXPECT_LAYER, f"{path.stem}, twin"
        if layer is None:
            yield case(path.stem, "harmless", partial(build, False))
        else:
            yield case(twin, "twin", partial(build, False))
            yield case(path.stem, "fault", partial(build, True), twin, layer)
