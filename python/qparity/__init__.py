"""Do two implementations of one model train alike? If not: at which step, in which layer, why.

result = qparity.check(model, torch.compile(model), batches, loss=F.cross_entropy)
result.assert_agree()
"""

from typing import TYPE_CHECKING, Any

from qparity._check import check
from qparity._checkup.report import Report
from qparity._checkup.run import checkup
from qparity._dump import Dump, diff, open
from qparity._native import Error
from qparity._recorder import Recorder
from qparity._result import Finding, Layer, Result

if TYPE_CHECKING:
    from qparity._trainer import RecorderCallback as RecorderCallback

__version__ = "0.1.0"
__all__ = [
    "Dump",
    "Error",
    "Finding",
    "Layer",
    "Recorder",
    "Report",
    "Result",
    "check",
    "checkup",
    "diff",
    "open",
]


def __getattr__(name: str) -> Any:
    """RecorderCallback needs transformers, which is imported only for it."""
    if name != "RecorderCallback":
        raise AttributeError(f"module 'qparity' has no attribute {name!r}")
    from qparity._trainer import RecorderCallback

    return RecorderCallback
