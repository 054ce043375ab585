"""All that knows PyTorch or Paddle. Neither is imported until the user hands us its model."""

from __future__ import annotations

import re
import sys
from typing import Any

from qparity._frameworks.side import Side
from qparity._native import Error

_OLDEST_TORCH = (2, 7)


def _require_paddle(version: str, wanted: str, *starts: str) -> None:
    # A build from source has no number.
    if not version.startswith((*starts, "0.0.0")):
        raise Error(f"qparity needs {wanted}, and this is {version}")


def side_for(model: Any, name: str) -> Side:
    torch, paddle = sys.modules.get("torch"), sys.modules.get("paddle")
    if torch and isinstance(model, (torch.nn.Module, torch.export.ExportedProgram)):
        if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST_TORCH:
            oldest = ".".join(map(str, _OLDEST_TORCH))
            raise Error(f"qparity needs PyTorch {oldest} or later, and this is {torch.__version__}")
        from qparity._frameworks.torch_compiled import torch_side

        return torch_side(model, name)
    if paddle and isinstance(model, paddle.nn.Layer):
        _require_paddle(paddle.__version__, "Paddle 3 or 2.6", "3.", "2.6.")
        from qparity._frameworks.paddle_side import PaddleSide

        return PaddleSide(model, name)
    program, outputs = model if isinstance(model, tuple) and len(model) == 2 else (model, None)
    if paddle and isinstance(program, paddle.static.Program):
        _require_paddle(paddle.__version__, "Paddle 3 for a static Program", "3.")
        from qparity._frameworks.paddle_program import ProgramSide

        return ProgramSide(program, outputs, name)
    raise TypeError(
        f"the {name} is a {type(model).__name__}; pass a torch.nn.Module, a paddle.nn.Layer or a "
        "paddle.static.Program (of a compiled model, the module and not its forward method), or to "
        "check an ONNX file's path, an ONNX Runtime session or a Paddle predictor"
    )
