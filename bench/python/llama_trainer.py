"""The small Llama under Hugging Face's Trainer, with all that a real run switches on."""

from pathlib import Path
from typing import Any

import qat_llama
import torch
from transformers import Trainer, TrainingArguments

import qparity


def llama(attention: str = "sdpa", layers: int = 2) -> Any:
    sizes = qat_llama.SMALL | {"num_hidden_layers": layers}
    return qat_llama.llama(sizes, attention, torch.float32)


def scale_attention(model: Any, factor: float) -> None:
    model.model.layers[-1].self_attn.scaling *= factor


def scale_norms_eps(model: Any, factor: float) -> None:
    model.model.layers[-1].post_attention_layernorm.variance_epsilon *= factor


def scale_a_gradient(model: Any, factor: float) -> None:
    def hook(module: Any, args: Any, y: Any) -> Any:
        if y.requires_grad:
            (y := y.clone()).register_hook(lambda gradient: gradient * factor)
        return y

    model.model.layers[-1].mlp.act_fn.register_forward_hook(hook)


def examples(count: int, length: int = 16) -> list[dict[str, Any]]:
    """Each has another number of labels, so that micro-batches are unequal."""
    random = torch.Generator().manual_seed(1)
    tokens = torch.randint(qat_llama.SMALL["vocab_size"], (count, length), generator=random)
    unlabelled = torch.randint(length - 2, (count, 1), generator=random)
    labels = tokens.masked_fill(torch.arange(length) < unlabelled, -100)
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


def trainer(
    model: Any, folder: Path, kind: Any = Trainer, given: Any = None, **settings: Any
) -> Any:
    """`given` has more arguments for the Trainer, and `settings` for its TrainingArguments."""
    defaults = {
        "max_steps": 20,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.5,
        "learning_rate": 1e-3,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 2,
        "bf16": True,
        "use_cpu": True,
        "gradient_checkpointing": True,
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
    }
    arguments = TrainingArguments(str(folder), **defaults | settings)
    data = {"train_dataset": examples(48), "eval_dataset": examples(4)}
    return kind(model, arguments, **data | (given or {}))


def recorded(own: Any, path: Path, resume: Path | None = None, **options: Any) -> Any:
    """Trains. Gives the result, if the run follows another."""
    callback = qparity.RecorderCallback(path, **options)
    own.add_callback(callback)
    own.train(resume_from_checkpoint=resume and str(resume))
    assert callback.error is None, callback.error
    return callback.result
