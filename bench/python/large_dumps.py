"""What each step of a check adds to the dumps of a large model, and how fast they open.

Usage: large_dumps.py DIR
A Llama of 110M parameters with torchao's QAT agrees for three steps, and then one side's norm gets
another epsilon. It needs transformers and torchao, and about 12 GB of memory.
"""

import copy
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import qat_llama
import torch

import qparity

SIZES = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12}
VOCABULARY, STEPS = 16000, 4


def megabytes(folder: Path) -> float:
    return sum(each.stat().st_size for each in folder.glob("*.h5")) / 1e6


def main(folder: Path) -> None:
    reference = qat_llama.llama(SIZES | {"vocab_size": VOCABULARY}, "sdpa", torch.float32)
    candidate = copy.deepcopy(reference)
    sizes = [0.0]

    def batches() -> Iterator[Any]:
        for batch in qat_llama.batches(STEPS, (1, 32), VOCABULARY):
            yield batch
            sizes.append(megabytes(folder))

    def plant(model: Any, step: int) -> None:
        if model is candidate and step == STEPS - 1:
            model.model.layers[6].input_layernorm.variance_epsilon = 1e-4

    result = qparity.check(
        reference,
        candidate,
        batches(),
        loss=qat_llama.loss,
        optimizer=lambda params: torch.optim.AdamW(params, lr=1e-4),
        before_step=plant,
        out=folder,
    )
    print(result)
    print(f"{sum(each.numel() for each in reference.parameters()) / 1e6:.0f}M parameters")
    for step, size in enumerate([*sizes[1:], megabytes(folder)]):
        print(f"step {step} adds {size - sizes[step]:.1f} MB")
    for words in ([], ["--step", "1"]):
        start = time.perf_counter()
        command = [sys.executable, "-m", "qparity", "debug", str(folder), *words]
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True)
        print(f"qparity debug {' '.join(words)}: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
