"""What qparity.Recorder adds to a training step with QAT, in CPU time, as a Markdown table.

Recorded and plain steps take turns in one process. The steady state is the median of their ratios
after the first step, which records more. The whole run has that step too, and closing the dump.
"""

import argparse
import dataclasses
import functools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import qparity

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))
import qat_llama  # noqa: E402
import qat_resnet  # noqa: E402


@dataclasses.dataclass
class Training:
    model: Any
    optimizer: Any
    step: Callable[[], None]


def resnet() -> Training:
    torch.manual_seed(0)
    model = qat_resnet.prepared(qat_resnet.resnet18(), bits=8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    images, labels = torch.randn(8, 3, 224, 224), torch.randint(1000, [8])

    def step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return Training(model, optimizer, step)


def llama(sizes: dict[str, int], shape: tuple[int, int]) -> Training:
    """With what the Trainer does in llama_trainer.py: two micro-batches of this shape a step."""
    model = qat_llama.llama(sizes, "sdpa", torch.float32).train()
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    parts = qat_llama.batches(2, shape, sizes["vocab_size"])

    def step() -> None:
        for tokens, _ in parts:
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(input_ids=tokens, labels=tokens).loss
            (loss / len(parts)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    return Training(model, optimizer, step)


WORK: dict[str, tuple[str, Callable[[], Training]]] = {
    "resnet": ("ResNet-18, 8 images of 224 by 224", resnet),
    "small": ("Llama of 95K parameters, 4 by 32 tokens", lambda: llama(qat_llama.SMALL, (4, 32))),
    "long": ("The same, 8 by 128 tokens", lambda: llama(qat_llama.SMALL, (8, 128))),
    "large": ("Llama of 35M parameters, 2 by 64 tokens", lambda: llama(qat_llama.LARGE, (2, 64))),
}


def seconds_of(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def row(name: str, make: Callable[[], Training], steps: int) -> str:
    def step(recorder: qparity.Recorder) -> None:
        with recorder.step():
            own.step()

    other, own = make(), make()
    plain, recorded = [], []
    with tempfile.TemporaryDirectory() as folder:
        recorder = qparity.Recorder(Path(folder, "a.h5"), own.model, own.optimizer)
        for _ in range(steps):
            plain.append(seconds_of(other.step))
            recorded.append(seconds_of(functools.partial(step, recorder)))
        whole = (sum(recorded) + seconds_of(recorder.close)) / sum(plain)
        with qparity.open(recorder.path) as dump:
            keys = [dump.step(each).keys() for each in (0, steps - 1)]
    assert recorder.error is None, recorder.error
    assert all(map(torch.equal, own.model.parameters(), other.model.parameters()))
    outputs = [{key for key in each if key.endswith("/output")} for each in keys]
    usual = statistics.median(plain[1:])
    steady = statistics.median(b / a for a, b in zip(plain[1:], recorded[1:], strict=True))
    borders = "every step" if outputs[0] == outputs[1] else "first step"
    ratios = f"{steady:.2f} | {recorded[0] / usual:.1f} | {whole:.2f} over {steps} steps"
    return f"| {name} | {borders} | {usual:.2f} s | {ratios} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--steps", type=int, help="20 by default, and 5 for the large Llama")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(
        f"PyTorch {torch.__version__}, threads: {options.threads}\n\n"
        "| Work | Borders in | Plain step | Steady state | First step | Whole run |\n"
        "|---|---|---|---|---|---|"
    )
    for each in options.work:
        steps = options.steps or (5 if each == "large" else 20)
        print(row(*WORK[each], steps), flush=True)


if __name__ == "__main__":
    main()
