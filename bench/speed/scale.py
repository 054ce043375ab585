"""How `qparity run` grows with steps, layers and parameters. It takes about 12 GB of memory."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from timing import Cost, command, print_table

SCENARIO = """
[model]
layers = [{layers} {{ name = "head", op = "linear", out_features = 10 }}]
[[quantize]]
input = "paddle.moving_average_abs_max"
weight = "paddle.abs_max"
[data]
kind = "generated"
shape = [{width}]
[optimizer]
kind = "sgd"
learning_rate = 0.001
momentum = 0.9
[schedule]
batch_size = 8
steps = 1
"""


def perceptron(folder: Path, layers: int, width: int) -> Path:
    """Half of the layers are linear, each with two quantizers."""
    pairs = "".join(
        f'{{ name = "fc{i}", op = "linear", out_features = {width} }}, {{ op = "tanh" }},\n'
        for i in range(layers // 2)
    )
    path = folder / f"{layers}x{width}.toml"
    path.write_text(SCENARIO.format(layers=pairs, width=width))
    return path


def costs(folder: Path) -> Iterator[tuple[str, Cost]]:
    def run(scenario: object, steps: int) -> Cost:
        # Replacing a large dump takes seconds.
        shutil.rmtree(folder / "run", ignore_errors=True)
        return command("run", scenario, "--steps", steps, "--out", folder / "run", "--threads", 2)

    for steps in (1000, 10_000):
        yield f"LeNet, {steps:,} steps", run("fixtures/scenarios/lenet.toml", steps)
    deep = {layers: perceptron(folder, layers, 32) for layers in (100, 1000)}
    for layers, scenario in deep.items():
        yield f"{layers:,} layers, compiled (`ops`)", command("ops", scenario, rounds=3)
    for layers, scenario in deep.items():
        yield f"{layers:,} layers, 20 steps", run(scenario, 20)
    yield "101M parameters in 24 matrices, 3 steps", run(perceptron(folder, 48, 2048), 3)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        print_table(
            ["Run", "Time, s", "Peak memory, MiB"],
            (
                [name, f"{cost.seconds:.2f}", f"{cost.mib:,.0f}"]
                for name, cost in costs(Path(folder))
            ),
        )


if __name__ == "__main__":
    main()
