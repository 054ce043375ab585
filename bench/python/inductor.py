"""Eager PyTorch against inductor on real models, which must agree.

Usage: inductor.py lenet8|lenet4|resnet18|distilgpt2 ...
The last two download their weights, and need transformers and torchao.
"""

import copy
import sys
import time
from typing import Any

import fashion_mnist
import qat_resnet
import torch
import torch.nn.functional as F
from torch import nn

import qparity


def lenet(bits: int) -> tuple[Any, Any, dict[str, Any]]:
    features = [nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)]
    features += [nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    head = [nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)]
    options = {"before_step": lambda model, step: model.train(step % 20 != 19)}
    return (
        qat_resnet.prepared(nn.Sequential(*features, *head), bits),
        fashion_mnist.batches("train", 100),
        options,
    )


def resnet18() -> tuple[Any, Any, dict[str, Any]]:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = qat_resnet.resnet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    data = [
        (F.interpolate(torch.from_numpy(x), 64).repeat(1, 3, 1, 1), target)
        for x, target in fashion_mnist.batches("train", 5, size=4)
    ]
    return qat_resnet.prepared(model, 8).train(), data, {}


def distilgpt2() -> tuple[Any, Any, dict[str, Any]]:
    import transformers
    from torchao.quantization.qat import Int8DynActInt4WeightQATQuantizer

    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    model.config.use_cache = False
    # torchao quantizes nn.Linear, and GPT-2 has a transposed one of its own.
    for path, layer in list(model.named_modules()):
        if type(layer).__name__ == "Conv1D":
            linear = nn.Linear(*layer.weight.shape)
            linear.weight, linear.bias = nn.Parameter(layer.weight.T.contiguous()), layer.bias
            model.set_submodule(path, linear)
    Int8DynActInt4WeightQATQuantizer(groupsize=32).prepare(model.transformer)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(qparity.check.__doc__)["input_ids"]
    data = [(row[None, :-1], row[1:]) for row in torch.tensor(tokens[: 5 * 17]).view(5, 17)]
    options = {
        "loss": lambda output, target: F.cross_entropy(output.logits[0], target),
        "optimizer": lambda params: torch.optim.SGD(params, lr=1e-4),
    }
    return model.train(), data, options


MODELS = {
    "lenet8": lambda: lenet(8),
    "lenet4": lambda: lenet(4),
    "resnet18": resnet18,
    "distilgpt2": distilgpt2,
}


def main(names: list[str]) -> int:
    results = []
    for name in names:
        torch.manual_seed(0)
        torch.compiler.reset()
        model, data, options = MODELS[name]()
        options.setdefault("loss", F.cross_entropy)
        options.setdefault("optimizer", lambda params: torch.optim.SGD(params, 0.01, momentum=0.9))
        start = time.process_time()
        results.append(qparity.check(model, torch.compile(copy.deepcopy(model)), data, **options))
        seconds = time.process_time() - start
        print(f"{name}, PyTorch {torch.__version__}, {seconds:.0f} s\n{results[-1]}\n", flush=True)
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
