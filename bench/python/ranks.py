"""The smallest faults that a check of a distributed candidate finds, beside its clean twin.

Usage: PYTHONPATH=tests/python torchrun --nproc-per-node 2 bench/python/ranks.py
"""

from collections.abc import Callable
from typing import Any

import rank_cases
import torch
import torch.distributed as dist

import qparity

SIZES = (1e-1, 3e-2, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)


def scaling(factor: float) -> Callable[[Any], None]:
    def plant(model: Any) -> None:
        if rank_cases.is_last():
            model.act.register_forward_hook(lambda module, args, y: y * factor)

    return plant


FAULTS: dict[str, Callable[[float], dict[str, Any]]] = {
    "a layer's output": lambda size: {"plant": scaling(1 + size)},
    "a synchronized quantizer's output": lambda size: {
        "plant": rank_cases.setting("down.input_quant", "error", 1 + size)
    },
    "a weight's gradient": lambda size: {
        "plant": rank_cases.setting("up.weight_quant", "gain", 1 + size)
    },
}


def verdict(kind: str, dtype: Any, **fault: Any) -> str:
    return str(qparity.check(**rank_cases.arguments(kind, dtype=dtype, **fault)).verdict)


def main() -> None:
    dist.init_process_group("gloo")
    for dtype in (torch.float32, torch.bfloat16):
        for kind in rank_cases.WRAPPERS:
            row = [str(dtype), kind, f"clean: {verdict(kind, dtype)}"]
            for name, fault in FAULTS.items():
                missed = (verdict(kind, dtype, **fault(size)) != "diverge" for size in SIZES)
                found = next((at for at, each in enumerate(missed) if each), len(SIZES))
                row.append(f"{name}: {SIZES[found - 1] if found else 'none'}")
            if dist.get_rank() == 0:
                print(" | ".join(row), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
