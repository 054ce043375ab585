"""Which of Paddle's layers are deployed models, and what runs them."""

from __future__ import annotations

import paddle

from qparity._deployed.runner import Runner
from qparity._deployed.runners.forms import Form
from qparity._deployed.runners.paddle_dygraph import DygraphRunner
from qparity._frameworks.side import Side
from qparity._native import Error
from qparity._paddle import patches


def _is_loaded(side: Side) -> bool:
    return hasattr(side.root, "_program_holder_dict")


def form_of(side: Side) -> Form:
    converted = any(type(each).__name__ == "LinearDequanter" for each in side.modules().values())
    if _is_loaded(side) and patches.SHOWS_PROGRAMS:
        converted = any(
            "quantize_linear" in op.name() for op in side.root.program().global_block().ops
        )
    return Form.INTEGER_KERNELS if converted and patches.SHOWS_PROGRAMS else Form.TRAINED


def paddle_runner(side: Side) -> Runner:
    if not patches.SHOWS_PROGRAMS:
        raise Error(
            f"to check a deployed model qparity needs Paddle 3, and this is {paddle.__version__}"
        )
    if not _is_loaded(side):
        return DygraphRunner(side)
    from qparity._deployed.runners.paddle_loaded import LoadedRunner

    return LoadedRunner(side)
