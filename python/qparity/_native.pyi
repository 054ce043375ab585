"""The comparison layer, from python/native/module.cc. Arrays are in C order."""

import enum
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, TypeAlias, overload

from qparity._arrays import Array

_Path: TypeAlias = str | PathLike[str]
_Settings: TypeAlias = Mapping[str, bool | int | float | str]
# A quantizer's kind and settings, whether it trains, and its tensors by name.
_Call: TypeAlias = tuple[str, _Settings, bool, Mapping[str, Array]]

# What a report of ours holds near its start.
REPORT_MARK: str

class Error(ValueError): ...

class Phase(enum.Enum):
    START = ...
    OBSERVE = ...
    FORWARD = ...
    BACKWARD = ...
    OPTIMIZER = ...
    END = ...

class Entry:
    key: str
    layer: str
    phase: Phase
    def __init__(self, key: str, layer: str, phase: Phase, /) -> None: ...

class Rules:
    def tolerate(self, pattern: str, rtol: float, atol: float, /) -> None: ...
    def accept(self, pattern: str, reason: str, /) -> str:
        """Gives the cause that the pattern names, if any."""
    def use_tolerance(self, entry: Entry, verdict: Verdict, /) -> tuple[float, float] | None:
        """(rtol, atol), if a rule gives them. The verdict then names that rule."""
    def has_tolerances(self) -> bool: ...
    def tolerances_alone(self) -> Rules: ...
    def covers(self, entry: Entry, /) -> bool: ...

class FloatType:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, epsilon: float, smallest_normal: float, largest: float, /) -> None: ...

class CallSite:
    op: str
    source: str
    def __init__(self, op: str, source: str, code: str, kernel: str, /) -> None: ...

class Worth:
    def __init__(
        self,
        examined_steps: int,
        calls: Mapping[str, int],
        without_oracle: set[str],
        median_error: float,
        smallest_error: float,
        layer: str,
        op: str,
        compiled_ops: int,
        eager_ops: int,
        /,
    ) -> None: ...

class Finding:
    step: int
    values: Sequence[float]
    index: int
    # Its coordinates, as text.
    element: str
    bound: float
    differing: int
    phase: Phase
    detail: str
    scale: str
    rank: int | None
    expected: float
    call: CallSite
    other_call: CallSite
    layer: str
    tensor: str
    probe: bool
    side: str
    side_reason: str
    compiler_pass: str
    pass_reason: str
    cause: str
    explanation: str
    def __init__(self, detail: str, /) -> None:
        """One that has words in place of values."""
    def against_oracle(self, side: int, /) -> None:
        """Its values, from judge_call, are that side's and an oracle's."""
    def place(self, step: int, training: bool, /) -> None: ...

class LayerGap:
    def __init__(
        self, layer: str, levels_off: float, quantized: bool, sqnr_db: float, /
    ) -> None: ...

class OutputGap:
    def __init__(
        self, largest: float, sqnr_db: float, same_class: int, predictions: int, /
    ) -> None: ...

class Verdict:
    sides: Sequence[str]
    steps: int
    compared: int
    near_ties: int
    first: Finding | None
    later: Sequence[Finding]
    steps_after: int
    worth: Worth | None
    layers: Sequence[LayerGap]
    outputs: OutputGap | None
    reason: str
    notes: Sequence[str]
    def note(self, note: str, /) -> None: ...
    def list_rules(self, rules: Rules, /) -> None: ...
    def accept(self, rules: Rules, entry: Entry, finding: Finding, /) -> bool: ...
    def assign(self, other: Verdict, /) -> None: ...
    def count(self, layer: str, format: str, values: int, overflowed: int, flushed: int, /) -> None:
        """Adds to what the verdict says of a quantizer."""
    def conclude(self) -> None: ...
    def judge(
        self,
        rules: Rules,
        step: int,
        training: bool,
        entry: Entry,
        first: Array | None,
        second: Array | None,
        bound: Array | None,
    ) -> Finding | None:
        """Compares arrays of any real type to their last digit."""
    def json(self) -> str: ...
    def stored(self) -> str:
        """As a dump keeps it, and as read_verdict takes it."""
    def text(self, more: Sequence[tuple[str, str]], next: str, /) -> str: ...

class Writer:
    def __init__(
        self, path: _Path, side: str, run_id: str, rules: Rules, more: Mapping[str, str], /
    ) -> None: ...
    def append(
        self,
        step: int,
        training: bool,
        tensors: Sequence[tuple[str, Array, str]],
        coarser: Mapping[str, float] = ...,
    ) -> None:
        """Takes what journal.stored makes. `coarser` gives, by key, the epsilon of a coarser type
        that a float was computed in."""
    def keep(self, verdict: Verdict, /) -> None: ...
    def keep_audit(self, audit: Verdict, summary: str, /) -> None: ...
    def abandon(self) -> None: ...
    def close(self) -> None: ...

class Reader:
    def __init__(self, path: _Path, /) -> None: ...
    def side(self) -> str: ...
    def run_id(self) -> str: ...
    def plain(self) -> bool: ...
    def rounded(self) -> bool:
        """Whether it has dump format 1, which holds float32 alone."""
    def properties(self) -> dict[str, str]: ...
    def steps(self) -> dict[int, bool]: ...
    def list(self, step: int, /) -> Sequence[tuple[str, Sequence[int], float, str]]:
        """Each tensor's key, shape, epsilon and type. Plain HDF5 counts as float64."""
    def read(self, step: int, key: str, /) -> Array:
        """As float32."""
    def read_exact(self, step: int, key: str, /) -> Array:
        """As float64."""
    def read_integers(self, step: int, key: str, /) -> Array:
        """As int64, around which a uint64 wraps."""

class CallChange:
    """See compare/tools/debug/call_change.h."""

    sides: Sequence[bool]
    tensor: Sequence[str]
    indices: list[int]
    calls: Sequence[int]
    argument: str
    value: float | None

class Debugger:
    def __init__(
        self,
        folder: _Path,
        name: str,
        layer: str | None,
        runner: Callable[[int, Sequence[CallChange]], object],
    ) -> None: ...
    def execute(self, line: str, repeat: bool, /) -> None: ...
    def printed(self) -> Sequence[str]:
        """Its output and its errors, since it was last asked."""
    def ended(self) -> bool: ...

KINDS_OF_BLOCK: int

class FormatTally:
    elements: int
    misfits: int
    overflowed: int
    flushed: int
    lost_zeros: int
    # For a format with a history: what the scale was taken from.
    amax: float

class Contrast:
    cause: str
    explanation: str
    wrong: int | None

class Answers:
    """A quantizer's finite inputs and its outputs, in float32 and all in one shape."""

    def __init__(
        self, calls: Sequence[tuple[Array, Array]], epsilon: float, draws: bool, /
    ) -> None: ...
    def format(self, likely: Sequence[_Settings], /) -> dict[str, Any] | None:
        """The plainest that explains every element."""
    def with_tie_rule(self, format: _Settings, /) -> dict[str, Any]: ...
    def tally(self, format: _Settings, /) -> FormatTally: ...
    def bias(self, format: _Settings, /) -> str | None:
        """How stochastic rounding leans, if that is beyond chance."""
    def contrast(
        self, other: Answers, names: Sequence[str], likely: Sequence[_Settings], /
    ) -> Contrast | None:
        """How two that had the same inputs differ, unless by rounding errors or chance."""

def format_text(format: _Settings, /) -> str: ...
def telling_input(format: _Settings, shape: Sequence[int], seed: int, amax: float, /) -> Array: ...
def inside_format(format: _Settings, x: Array, amax: float, /) -> list[Array]:
    """For each element: its block's scale, the scaled value, the code and the output."""

def judge_call(
    actual: Array, expected: Array, bound: Array, type: FloatType
) -> tuple[Finding | None, float]:
    """Is each element a rounding to `type` of a value within `bound` of `expected`? Also gives the
    smallest relative error that would have shown. `actual` is float32 or float64 and `expected`
    float64, or both are int64. `bound` is float64, for each element or one for all."""

def referee_knows(kind: str, settings: _Settings, shape: Sequence[int], /) -> bool: ...
def audit_quantizer(first: _Call, second: _Call, names: Sequence[str], /) -> Finding | None: ...
def diff(a: _Path, b: _Path, /) -> Verdict: ...
def write_file(path: _Path, text: str, /) -> None:
    """Replaces the file whole, or not at all."""

def check_target(path: _Path, /) -> None: ...
def read_verdict(text: str, /) -> Verdict: ...
def digest(array: Array, /) -> list[float]: ...
def without_local_paths(text: str, /) -> str: ...
def new_run_id() -> str: ...
