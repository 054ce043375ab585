"""Plants a wrong kernel in each distinct call of one training step, one at a time, and counts how
often the check names its op, line and side."""

import argparse
import copy
from typing import Any

import qat_llama
import qat_resnet
import torch
import torch.nn.functional as F
from planter import Lister, Planter

import qparity

ERRORS = {torch.float32: 1e-5, torch.bfloat16: 1e-3}
# What a result that is too large by a factor may be called.
RIGHT_CAUSES = (None, "operand-scaled", "gradient-scaled")


def case(name: str, dtype: Any, width: int) -> tuple[Any, Any, dict[str, Any]]:
    if name == "llama":
        model = qat_llama.llama(qat_llama.SMALL, "sdpa", dtype)
        (batch,) = qat_llama.batches(1, (2, 16), 96)
        return model, batch, {"loss": qat_llama.loss, "optimizer": torch.optim.AdamW}
    torch.manual_seed(0)
    model = qat_resnet.prepared(qat_resnet.resnet18(width), 8).to(dtype)
    batch = torch.randn(4, 3, 32, 32).to(dtype), torch.randint(10, (4,))
    options = {"momentum": 0.9, "weight_decay": 1e-4}
    return (
        model,
        batch,
        {"loss": F.cross_entropy, "optimizer": lambda p: torch.optim.SGD(p, 0.1, **options)},
    )


def measure(name: str, dtype: Any, width: int) -> str:
    reference, batch, options = case(name, dtype, width)
    candidate, listed = copy.deepcopy(reference), copy.deepcopy(reference)
    optimizer = options["optimizer"](listed.parameters())
    with torch.autograd.set_detect_anomaly(True, check_nan=False), Lister(__file__) as lister:
        options["loss"](listed(batch[0]), batch[1]).backward()
        optimizer.step()
    qparity.check(reference, candidate, [batch], **options).assert_agree()
    changed = found = placed = miscalled = 0
    for (op, line, _, _), target in lister.targets.items():
        with Planter(candidate, reference, target, ERRORS[dtype]) as planter:
            first = qparity.check(reference, candidate, [batch], **options).first
        if not planter.changed:
            continue
        changed += 1
        found += first is not None
        right = first is not None and (first.op, first.source, first.side) == (
            op,
            line,
            "candidate",
        )
        placed += right
        miscalled += first is not None and first.cause not in RIGHT_CAUSES
        if not right or (first is not None and first.cause not in RIGHT_CAUSES):
            print(f"<!-- {name}, {dtype}: {target} at {line} gave {first} -->", flush=True)
    counts = len(lister.targets), changed, found, f"{placed} ({placed / changed:.0%})", miscalled
    return " | ".join(map(str, ("", name, str(dtype).removeprefix("torch."), *counts, ""))).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "llama"])
    parser.add_argument("--width", type=int, default=64, help="of ResNet-18's first stage")
    parser.add_argument("--types", default="float32,bfloat16")
    arguments = parser.parse_args()
    print("| Model | Type | Calls | Changed | Found | Right op, line and side | Wrong cause |")
    print("|---|---|---|---|---|---|---|")
    for name in arguments.models:
        for dtype in (getattr(torch, each) for each in arguments.types.split(",")):
            print(measure(name, dtype, arguments.width), flush=True)


if __name__ == "__main__":
    main()
