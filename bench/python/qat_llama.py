"""A Llama with torchao's QAT, and what trains it."""

from typing import Any

import torch
import torch.nn.functional as F
from torchao.quantization.qat import Int8DynActInt4WeightQATQuantizer
from transformers import LlamaConfig, LlamaForCausalLM

SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 96}
# 35M parameters.
LARGE = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8, "vocab_size": 8000}


def llama(sizes: dict[str, int], attention: str, dtype: Any) -> Any:
    heads = max(4, sizes["hidden_size"] // 64)
    config = LlamaConfig(num_attention_heads=heads, use_cache=False, **sizes)
    config._attn_implementation = attention
    torch.manual_seed(0)
    return prepared(LlamaForCausalLM(config).to(dtype), dtype)


def prepared(model: Any, dtype: Any) -> Any:
    quantizer = Int8DynActInt4WeightQATQuantizer(32, precision=dtype, scales_precision=dtype)
    return quantizer.prepare(model)


def loss(output: Any, target: Any) -> Any:
    return F.cross_entropy(output.logits.flatten(0, 1).float(), target.flatten())


def batches(count: int, shape: tuple[int, int], vocabulary: int) -> list[tuple[Any, Any]]:
    tokens = torch.randint(vocabulary, (count, *shape), generator=torch.Generator().manual_seed(1))
    return [(each, each.roll(-1, 1)) for each in tokens]
