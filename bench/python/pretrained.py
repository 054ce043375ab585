"""Pretrained models with QAT against a harmless rewrite of themselves, and then against the same
with a small fault. The weights come from the Hugging Face hub."""

import argparse
import copy
import time
from typing import Any

import qat_llama
import qat_resnet
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

import qparity

ERRORS = {torch.float32: 1e-5, torch.bfloat16: 1e-3}


def with_linear_layers(attention: str, dtype: Any) -> Any:
    options = {"attn_implementation": attention, "use_cache": False, "attn_pdrop": 0.0}
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=dtype, **options)
    # torchao prepares only nn.Linear.
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):
            linear = nn.Linear(*layer.weight.shape, dtype=dtype)
            linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
            model.set_submodule(name, linear)
    return model


def distilgpt2(attention: str, dtype: Any) -> Any:
    model = with_linear_layers(attention, dtype)
    qat_llama.prepared(model.transformer, dtype)
    return model.train()


def check_distilgpt2(dtype: Any, steps: int, error: float) -> qparity.Result:
    """The rewrite takes attention's kernel for its formula, and PyTorch's GELU for GPT-2's."""
    reference, candidate = distilgpt2("eager", dtype), distilgpt2("sdpa", dtype)
    for block in candidate.transformer.h:
        block.mlp.act = nn.GELU("tanh")
    candidate.transformer.h[3].ln_2.register_forward_hook(lambda _, x, y: y * (1 + error))
    batches = qat_llama.batches(steps, (1, 32), 50257)
    return qparity.check(reference, candidate, batches, loss=qat_llama.loss, optimizer=_sgd)


class Rewritten(qat_resnet.Quantizer):
    def position(self, x: Any) -> Any:
        return x * (self.levels / self.scale)


def check_resnet18(dtype: Any, steps: int, error: float) -> qparity.Result:
    """The rewrite multiplies by the scale's inverse, and keeps its channels last."""
    model = qat_resnet.resnet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    reference = qat_resnet.prepared(model, 8).to(dtype)
    candidate = copy.deepcopy(reference).to(memory_format=torch.channels_last)
    for module in candidate.modules():
        if isinstance(module, qat_resnet.Quantizer):
            module.__class__ = Rewritten
    candidate.layer3[0].bn1.register_forward_hook(lambda _, x, y: y * (1 + error))
    torch.manual_seed(0)
    batches = [
        (torch.randn(4, 3, 64, 64).to(dtype), torch.randint(1000, (4,))) for _ in range(steps)
    ]
    return qparity.check(reference, candidate, batches, loss=F.cross_entropy, optimizer=_sgd)


def _sgd(parameters: Any) -> Any:
    return torch.optim.SGD(parameters, 1e-4, 0.9)


def main() -> None:
    checks = {"distilgpt2": check_distilgpt2, "resnet18": check_resnet18}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=checks)
    parser.add_argument("type", choices=["float32", "bfloat16"])
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    dtype = getattr(torch, arguments.type)
    for steps, error in ((arguments.steps, 0.0), (1, ERRORS[dtype])):
        start = time.perf_counter()
        result = checks[arguments.model](dtype, steps, error)
        print(
            f"With an error of {error:g}, in {time.perf_counter() - start:.0f} s:\n{result}\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
