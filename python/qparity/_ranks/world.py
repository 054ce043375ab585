"""Whether this process is one of several. It imports no framework."""

from __future__ import annotations

import sys
from typing import Any


def torch_distributed() -> Any:
    """The package if it has a process group, or else None."""
    package = sys.modules.get("torch.distributed")
    return package if package and package.is_available() and package.is_initialized() else None


def own_rank() -> int | None:
    """Under PyTorch or Paddle. None if there is no other."""
    for package in (torch_distributed(), sys.modules.get("paddle.distributed")):
        if package and package.is_initialized() and package.get_world_size() > 1:
            return int(package.get_rank())
    return None
