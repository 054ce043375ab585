"""What qparity.Recorder costs on ResNet-18 with QAT, as a Markdown table.

Watched and unwatched steps take turns in one process, and the table has their medians. The first
step, which records more, has a column of its own.
"""

import argparse
import contextlib
import copy
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import qparity

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))
import qat_resnet  # noqa: E402

Batch = tuple[Any, Any]


def sgd(parameters: Any) -> Any:
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9)


class Trainer:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.optimizer = sgd(model.parameters())

    def step(self, batch: Batch) -> None:
        self.optimizer.zero_grad()
        F.cross_entropy(self.model(batch[0]), batch[1]).backward()
        self.optimizer.step()


class Race:
    """Hands out batches, and times what is done with each beside a step of `unwatched`."""

    def __init__(self, batches: list[Batch], unwatched: Any) -> None:
        self._batches = batches
        self._trainer = Trainer(unwatched)
        self._plain: list[float] = []
        self._watched: list[float] = []

    def __iter__(self) -> Iterator[Batch]:
        for batch in self._batches:
            with timed(self._plain):
                self._trainer.step(batch)
            with timed(self._watched):
                yield batch

    def row(self, work: str, target: str) -> str:
        plain, watched = (statistics.median(each[1:]) for each in (self._plain, self._watched))
        times = f"{plain:.2f} s | {watched:.2f} s | {watched / plain:.2f}"
        return f"| {work} | {times} | {target} | {self._watched[0]:.1f} s |"


@contextlib.contextmanager
def timed(seconds: list[float]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds.append(time.perf_counter() - start)


def record(model: Any, batches: list[Batch]) -> str:
    race, trainer = Race(batches, copy.deepcopy(model)), Trainer(copy.deepcopy(model))
    with (
        tempfile.TemporaryDirectory() as folder,
        qparity.Recorder(Path(folder, "a.h5"), trainer.model, trainer.optimizer) as recorder,
    ):
        for batch in race:
            with recorder.step():
                trainer.step(batch)
    return race.row("`Recorder`, default capture", "1.10")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=4, help="after the first")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    model = qat_resnet.prepared(qat_resnet.resnet18(), bits=8)
    batches = [
        (torch.randn(options.batch, 3, 224, 224), torch.randint(1000, [options.batch]))
        for _ in range(options.steps + 1)
    ]
    print(
        f"PyTorch {torch.__version__}, batches of {options.batch} images of 224 by 224, "
        f"threads: {options.threads}\n\n"
        "| Work | Unwatched step | Watched step | Ratio | Target | First step |\n"
        "|---|---|---|---|---|---|"
    )
    print(record(model, batches))


if __name__ == "__main__":
    main()
