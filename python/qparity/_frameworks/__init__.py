"""All that knows PyTorch or Paddle. Neither is imported until the user hands us its model."""

from __future__ import annotations

import re
import sys
from typing import Any

from qparity._frameworks.side import Side
from qparity._native import Error

_OLDEST_TORCH = (2, 7)


def side_for(model: Any, name: str) -> Side:
    torch, paddle = sys.modules.get("torch"), sys.modules.get("paddle")
    if torch and isinstance(model, (torch.nn.Module, torch.export.ExportedProgram)):
        if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST_TORCH:
            oldest = ".".join(map(str, _OLDEST_TORCH))
            raise Error(f"qparity needs PyTorch {oldest} or later, and this is {torch.__version__}")
        from qparity._frameworks.torch_compiled import torch_side

        return torch_side(model, name)
    if paddle and isinstance(model, paddle.nn.Layer):
        from qparity._frameworks.paddle_side import PaddleSide

        return PaddleSide(model, name)
    program, outputs = model if isinstance(model, tuple) and len(model) == 2 else (model, None)
    if paddle and isinstance(program, paddle.static.Program):
        from qparity._frameworks.paddle_program import ProgramSide

        return ProgramSide(program, outputs, name)
    raise TypeError(
        f"the {name} is a {type(model).__name__}; pass a torch.nn.Module, a paddle.nn.Layer or a "
        "paddle.static.Program (of a compiled model, the module and not its forward method)"
    )
