"""Small real architectures with QAT, eager against Inductor. They need timm and transformers.

Usage: architectures.py [NAME...]
"""

import copy
import sys
import time
from typing import Any

import qat_resnet
import timm
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import qparity

_VIT = {"img_size": 32, "embed_dim": 32, "depth": 2, "num_heads": 2}
IMAGES: dict[str, dict[str, Any]] = {
    "test_resnet": {},
    "test_efficientnet": {},
    "test_convnext": {},
    "test_nfnet": {},
    "vit_tiny_patch16_224": _VIT | {"patch_size": 8, "drop_path_rate": 0.1},
    "swin_tiny_patch4_window7_224": {
        "img_size": 32,
        "embed_dim": 16,
        "depths": (2, 1),
        "num_heads": (2, 2),
        "window_size": 4,
    },
    "test_byobnet": {},
}
_SIZES = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_WIDE = _SIZES | {"intermediate_size": 64}
_GROUPED = _WIDE | {"num_key_value_heads": 1, "head_dim": 16}
TEXTS: dict[str, tuple[str, dict[str, Any]]] = {
    "bert": ("MaskedLM", _WIDE),
    "gpt2": ("CausalLM", _SIZES),
    "gpt_neox": ("CausalLM", _WIDE),
    "qwen3": ("CausalLM", _GROUPED),
    "gemma2": ("CausalLM", _GROUPED),
    "t5": ("Seq2SeqLM", {"vocab_size": 96, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1}),
}


class Quantizing(nn.Module):  # type: ignore[misc]
    """Around a layer of any class, which keeps its own way to use its weight."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer
        self.input_quant, self.weight_quant = qat_resnet.Quantizer(8), qat_resnet.Quantizer(8)

    @property
    def weight(self) -> Any:
        return self.layer.weight

    def forward(self, x: Any) -> Any:
        weight = {"weight": self.weight_quant(self.layer.weight)}
        return torch.func.functional_call(self.layer, weight, self.input_quant(x))


def prepared(model: Any) -> Any:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, (nn.Conv2d, nn.Linear)) or type(layer).__name__ == "Conv1D":
            model.set_submodule(name, Quantizing(layer))
    return model.train()


def case(name: str) -> tuple[Any, list[Any], Any]:
    if name in IMAGES:
        model = timm.create_model(name, num_classes=10, **IMAGES[name])
        images = [(torch.randn(4, 3, 32, 32), torch.randint(10, (4,))) for _ in range(3)]
        return model, images, F.cross_entropy
    task, sizes = TEXTS[name]
    config = transformers.AutoConfig.for_model(name, use_cache=False, **sizes)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    keys = ["input_ids"] + ["decoder_input_ids"] * config.is_encoder_decoder
    texts = [(dict.fromkeys(keys, x), x.roll(-1, 1)) for x in torch.randint(96, (3, 2, 16))]
    return model, texts, lambda y, target: F.cross_entropy(y.logits.transpose(1, 2), target)


def main(names: list[str]) -> int:
    results = []
    for name in names or [*IMAGES, *TEXTS]:
        torch.manual_seed(0)
        torch.compiler.reset()
        model, batches, loss = case(name)
        candidate, start = torch.compile(copy.deepcopy(prepared(model))), time.monotonic()
        result = qparity.check(
            model,
            candidate,
            batches,
            loss=loss,
            optimizer=torch.optim.AdamW,
            before_step=lambda model, step: model.train(step < 2),
        )
        results.append(result)
        seconds = time.monotonic() - start
        print(f"{name}, PyTorch {torch.__version__}, {seconds:.0f} s\n{result}\n", flush=True)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
