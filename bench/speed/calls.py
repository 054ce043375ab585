"""What judging call by call costs, beside the two sides' plain steps, as a Markdown table.

Plain and checked steps take turns in one process. Memory is measured in processes of their own, as
the peak above what the imports take.
"""

import argparse
import copy
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import qparity

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))
import qat_llama  # noqa: E402
import qat_resnet  # noqa: E402

CASES = {
    "resnet18": "ResNet-18 and a copy",
    "channels-last": "ResNet-18, channels first and last",
    "llama": "Llama 35M, `eager` and `sdpa`",
}


class Case:
    def __init__(self, name: str, steps: int) -> None:
        self._name = name
        torch.manual_seed(0)
        if name == "llama":
            self.loss, self.optimizer = qat_llama.loss, torch.optim.AdamW
            self.batches = qat_llama.batches(steps, (4, 128), qat_llama.LARGE["vocab_size"])
        else:
            self.loss, self.optimizer = F.cross_entropy, lambda p: torch.optim.SGD(p, 0.01, 0.9)
            self.batches = [(torch.randn(8, 3, 224, 224), torch.randint(1000, [8]))] * steps

    def model(self, candidate: bool) -> Any:
        if self._name == "llama":
            return qat_llama.llama(qat_llama.LARGE, "sdpa" if candidate else "eager", torch.float32)
        torch.manual_seed(0)
        model = qat_resnet.prepared(qat_resnet.resnet18(), bits=8)
        last = candidate and self._name == "channels-last"
        return model.to(memory_format=torch.channels_last) if last else model

    def plain_steps(self, model: Any) -> Iterator[None]:
        optimizer = self.optimizer(model.parameters())
        for x, target in self.batches:
            optimizer.zero_grad()
            self.loss(model(x), target).backward()
            optimizer.step()
            yield

    def check(self, models: list[Any], batches: Any) -> None:
        own, theirs = models
        qparity.check(own, theirs, batches, loss=self.loss, optimizer=self.optimizer).assert_agree()


def ratios(case: Case) -> tuple[float, float]:
    """Of a step in the steady state, and of the first, which is examined and probed."""
    models = [case.model(candidate) for candidate in (False, True)]
    trainers = [case.plain_steps(copy.deepcopy(each)) for each in models]
    plain, checked = [], []

    def race() -> Iterator[Any]:
        for batch in case.batches:
            start = time.process_time()
            for trainer in trainers:
                next(trainer)
            middle = time.process_time()
            yield batch
            plain.append(middle - start)
            checked.append(time.process_time() - middle)

    case.check(models, race())
    usual = statistics.median(plain[1:])
    return statistics.median(checked[2:]) / usual, checked[0] / usual


def peak(name: str, checked: bool) -> int:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    case = Case(name, 3)
    if checked:
        case.check([case.model(candidate) for candidate in (False, True)], case.batches)
    else:
        list(case.plain_steps(case.model(False)))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--peak", choices=["plain", "checked"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.peak:
        print(peak(options.cases[0], options.peak == "checked"))
        return
    # A child's peak starts at its parent's, so these come first.
    peaks = {
        (name, kind): int(subprocess.check_output([sys.executable, __file__, name, "--peak", kind]))
        for name in options.cases
        for kind in ("plain", "checked")
    }
    print("| Sides | Steady state | First step | Peak memory |\n|---|---|---|---|")
    for name in options.cases:
        steady, first = ratios(Case(name, 5))
        memory = peaks[name, "checked"] / peaks[name, "plain"]
        print(f"| {CASES[name]} | {steady:.1f} | {first:.0f} | {memory:.1f} |", flush=True)


if __name__ == "__main__":
    main()
