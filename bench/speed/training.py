"""A training step of each engine, and a whole check, beside PyTorch on the same model."""

import tempfile
from collections.abc import Iterator

import torch
import torch_models
from timing import command, our_seconds, print_table, seconds
from torch._dynamo.utils import counters

# By the name of the PyTorch twin: the scenario and its batch size.
MODELS = {
    "lenet": ("bench/speed/lenet.toml", 32),
    "resnet20": ("fixtures/scenarios/resnet20.toml", 8),
}


class Wrapped(torch.nn.Module):  # type: ignore[misc]
    """torch.compile may compile nothing of a bare Sequential."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)


def row(work: str, ours: float, peer: str, theirs: float) -> list[str]:
    return [work, f"{ours * 1e3:.2f}", peer, f"{theirs * 1e3:.2f}", f"{theirs / ours:.2f}x"]


def pytorch_step(model: torch.nn.Module, batch_size: int, threads: int) -> float:
    torch.set_num_threads(threads)
    return seconds(torch_models.training_step(model, batch_size))


def step_rows() -> Iterator[list[str]]:
    ours = {}
    for name, (_, batch_size) in MODELS.items():
        theirs = pytorch_step(getattr(torch_models, name)(), batch_size, 1)
        for engine in ("static", "eager"):
            ours[name, engine] = our_seconds("training_bench", f"{name}_{engine}")["seconds"]
            yield row(f"{name}, {engine}", ours[name, engine], "eager", theirs)
    theirs = pytorch_step(torch.compile(Wrapped(torch_models.lenet())), 32, 1)
    if not counters["stats"]["unique_graphs"]:
        raise SystemExit("torch.compile compiled nothing")
    yield row("lenet, static", ours["lenet", "static"], "`torch.compile`", theirs)


def run_rows(out: str) -> Iterator[list[str]]:
    """A step's cost is what more steps add, so it has its share of the referee's."""
    for name, threads, steps in (("lenet", 1, 1000), ("lenet", 2, 1000), ("resnet20", 2, 100)):
        scenario, batch_size = MODELS[name]
        run = ["run", scenario, "--out", out, "--threads", threads, "--steps"]
        short, long = (command(*run, count, rounds=3).seconds for count in (20, 20 + steps))
        theirs = pytorch_step(getattr(torch_models, name)(), batch_size, threads)
        yield row(f"`run` of {name}, threads: {threads}", (long - short) / steps, "eager", theirs)


def main() -> None:
    print(f"PyTorch {torch.__version__}\n")
    with tempfile.TemporaryDirectory() as out:
        rows = [*step_rows(), *run_rows(out)]
        print_table(["Step", "Ours, ms", "PyTorch", "PyTorch, ms", "Faster by"], rows)
        lenet = "fixtures/scenarios/lenet.toml"
        loaded = command("ops", lenet, rounds=9)
        whole = command("run", lenet, "--out", out, "--threads", 2, "--steps", 1, rounds=9)
        print(f"Loading and compiling LeNet: {loaded.seconds:.2f} s")
        print(f"A whole run of one step: {whole.seconds:.2f} s\n")


if __name__ == "__main__":
    main()
