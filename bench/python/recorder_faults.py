"""The smallest faults that a following Recorder finds in the small Llama under the Trainer.

The leader has sdpa and the follower eager attention, so their rounding differs. A fault is planted
in the first step, whose calls the dump has, or in a later one, of which it has only the tensors.
"""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llama_trainer
from transformers import PrinterCallback, TrainerCallback

FAULTS = {
    "Attention's scale": llama_trainer.scale_attention,
    "A norm's eps": llama_trainer.scale_norms_eps,
    "A gradient": llama_trainer.scale_a_gradient,
}


class Planting(TrainerCallback):  # type: ignore[misc]
    """Ends the run with the step in which it plants the fault."""

    def __init__(self, step: int, fault: Callable[[Any], None]) -> None:
        self._step, self._fault = step, fault

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if state.global_step == self._step:
            self._fault(given["model"])

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        control.should_training_stop |= state.global_step > self._step


def run(path: Path, attention: str, planting: Planting, **options: Any) -> Any:
    trainer = llama_trainer.trainer(llama_trainer.llama(attention), path.parent)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(planting)
    return llama_trainer.recorded(trainer, path, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", type=int, default=0, help="in which the fault is planted")
    parser.add_argument("--sizes", type=float, nargs="+", default=[1e-3, 1e-6])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        leader, own = Path(folder, "sdpa.h5"), Path(folder, "eager.h5")
        harmless = Planting(options.step, lambda model: None)
        run(leader, "sdpa", harmless)
        print("No fault:", run(own, "eager", harmless, follow=leader).verdict, flush=True)
        for name, fault in FAULTS.items():
            for size in options.sizes:
                planting = Planting(options.step, functools.partial(fault, factor=1 + size))
                result = run(own, "eager", planting, follow=leader)
                where = result.first and f"{result.first.layer} [{result.first.cause}]"
                print(f"{name}, off by {size:g}:", result.verdict, where or "", flush=True)


if __name__ == "__main__":
    main()
