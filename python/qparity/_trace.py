"""What one side did in one step, as plain data.

Calls read and write versions of storages. So a view is no call, only another way to address a
version, and aliasing and writes in place need no rules of their own.

A version's content is a row: a contiguous array with one axis, in float32 for any narrower float.
That of a sparse or nested tensor is an object that only its dialect understands.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import linecache
import math
import os
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from qparity import _native
from qparity._arrays import Array
from qparity._keys import LOSS, ROOT, is_within, parent_of
from qparity._module_trace import StockCall
from qparity._native import Phase
from qparity._types import DType, epsilon_of

OPTIMIZER = "(optimizer)"
# The name of a point at which values leave the tensors for Python.
ITEM = "item"
# The owner of what a step changes outside the model, such as a moving average of its weights.
ELSEWHERE = "(elsewhere)"
# The owner of the numbers that were drawn.
RANDOM = "(random)"


class Origin(enum.Enum):
    """Of a version that no call made."""

    # State, a batch, a constant, or a gradient as the optimizer finds it.
    GIVEN = enum.auto()
    # A tensor in a closure, or the state of a module that is no part of the model.
    FOREIGN = enum.auto()
    DRAWN = enum.auto()
    # A mask or a count as it really was, since the shapes of later calls fit no other.
    FROZEN = enum.auto()
    # Whatever else turns up: it may be the work of NumPy or of an extension.
    OUTSIDE = enum.auto()


@dataclasses.dataclass(eq=False, slots=True)
class Held:
    """A storage's real content, as one row. It is the storage itself until that is written to.
    A front end that keeps its own tensors here, and in `Point.own`, overrides the methods."""

    flat: Any

    def row(self) -> Any:
        return self.flat

    def read(self, ref: Ref) -> Array:
        return ref.view(self.flat)

    def array_of(self, content: Any) -> Array:
        """For `flat`, a slice of it, or a point's `own`. What is sparse becomes dense."""
        return np.asarray(content)


@dataclasses.dataclass(eq=False, slots=True)
class Version:
    """A storage between two writes. A sparse or nested tensor counts as a storage of its own."""

    dtype: DType
    # 0 if it is sparse or nested.
    size: int
    call: Call | None = None
    origin: Origin | None = None
    held: Held | None = None
    # Whether a call has read or replaced it, and whether a point has been taken of it.
    touched: bool = False
    observed: bool = False
    # For one that is frozen, or given in the middle of a step: what it stands for.
    previous: Version | None = None
    # For random numbers: the op and its settings.
    draw: tuple[Any, ...] = ()
    device: str = "cpu"
    # For an optimizer's slot: in how many steps it was rounded, such as Adam's power of beta.
    age: int = 0
    joint: Joint | None = None

    def is_exact(self) -> bool:
        """Whether other ranks have only moved or selected what both sides start from."""
        return self.joint is not None and self.joint.exact_from is not None


@dataclasses.dataclass
class Joint:
    """Of a version that several ranks have made together."""

    # "sum", "gather", or "other" for one that leaves equal values as they are.
    kind: str
    ranks: int
    layer: str
    # Among the types in this rank's part of it.
    coarsest: DType
    # If nothing was rounded on the way: the points' versions that it was taken from.
    exact_from: set[Version] | None = None


def versions_behind(versions: list[Version]) -> set[Version]:
    """These, and all that leads to them from the last points."""
    found, waiting = set(versions), list(versions)
    while waiting:
        call = waiting.pop().call
        new = {each for each in (call.reads if call else ()) if each not in found}
        found |= new
        waiting += [each for each in new if not each.observed]
    return found


def coarsest_type(versions: set[Version]) -> DType:
    return max(
        (each.joint.coarsest if each.joint else each.dtype for each in versions), key=epsilon_of
    )


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    conjugate: bool = False


@dataclasses.dataclass(eq=False, slots=True)
class Ref:
    """A tensor at one moment. One that is not dense has no geometry."""

    version: Version
    dtype: DType
    geometry: Geometry | None
    # If its type is not its version's: turns a row of that type into one of this, bit for bit.
    reinterpret: Callable[[Array, DType, DType], Array] | None = None

    def view(self, row: Array) -> Array:
        """The tensor that it makes of a row of its version."""
        if self.geometry is None:
            return row
        if self.reinterpret is not None:
            row = self.reinterpret(row, self.version.dtype, self.dtype)
        shape, stride, offset, conjugate = self.geometry
        if 0 in shape:
            return np.empty(shape, row.dtype)
        strides = [step * row.itemsize for step in stride]
        array: Array = np.ndarray(shape, row.dtype, row.data, offset * row.itemsize, strides)
        return np.asarray(array.conj()) if conjugate else array

    def covers(self) -> bool:
        """Whether it is all of its version, each element once."""
        if self.geometry is None:
            return True
        shape, stride = self.geometry[:2]
        if self.dtype != self.version.dtype or math.prod(shape) != self.version.size:
            return False
        return 1 + sum((n - 1) * step for n, step in zip(shape, stride, strict=True)) == (
            self.version.size
        )


class Line(NamedTuple):
    code: types.CodeType
    number: int

    def text(self) -> str:
        return linecache.getline(self.code.co_filename, self.number).strip()


def site_of(op: str, line: Line | None, kernel: str = "") -> _native.CallSite:
    if line is None:
        return _native.CallSite(op, "", "", kernel)
    source = f"{os.path.basename(line.code.co_filename)}:{line.number}"
    return _native.CallSite(op, source, line.text(), kernel)


class Place(NamedTuple):
    # By the side's own names.
    layer: str
    phase: Phase
    line: Line | None


def is_short(number: float) -> bool:
    """Whether somebody typed it, as opposed to its being some result's digits."""
    return not math.isfinite(number) or float(f"{number:.6g}") == number or number % 2**-8 == 0


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is tuple:
        return tuple([_mapped(change, each) for each in value])
    return change(value)


@dataclasses.dataclass
class Grid:
    """What a quantizer rounds to."""

    input: Ref
    output: Ref | None
    # Times `factor` it is the distance between two levels.
    scale: Ref | float
    zero: Ref | float = 0.0
    lowest: float = -math.inf
    highest: float = math.inf
    # The one along which a single call's scale varies, if it does.
    axis: int = 0
    factor: float = 1.0


@dataclasses.dataclass
class Examined:
    """What an oracle made of a call."""

    # "formula" (ours), "float64" (the op itself), "exact" (it only moves or selects values),
    # "random" (it draws them), or "none".
    oracle: str
    # From _native.judge_call, with its cause and explanation if a hypothesis reproduces the result.
    finding: _native.Finding | None = None
    # The smallest relative error that would have shown, in the result where that is largest.
    smallest_error: float = math.inf
    near_ties: int = 0


class Unreplayable(Exception):
    """A call cannot be made again."""


class Dialect(Protocol):
    """All that the judge knows of a framework's ops. No method writes to a row that it is given."""

    # Whether its kernels round some constants to float32, even where they work in float64.
    rounds_constants: bool

    def in_float64(self, call: Call, rows: Mapping[Version, Any]) -> list[Any]:
        """From a row for each of `call.reads`, gives one for each of `call.outputs`, with floats
        in float64. Sets `call.opaque` if it had to work in another type, or raises Unreplayable."""

    def examine(
        self, call: Call, rows: Mapping[Version, Any]
    ) -> tuple[list[Any], _native.Finding | None]:
        """The same in the call's own types, with what its oracle finds."""

    def in_own_types(self, call: Call, rows: Mapping[Version, Any]) -> list[Any]:
        """The same with no oracle. Raises Unreplayable."""

    def is_move(self, call: Call) -> bool:
        """Whether its one output is its one read, to the place of each element, once widened."""

    def mark_quantizing_casts(self, calls: list[Call]) -> None:
        """Sets `quantizes` among all the calls of a run."""

    def short_name(self, call: Call) -> str:
        """Such as "floor"."""

    def argument_name(self, call: Call, number: float) -> str:
        """Of the argument that is this number. Empty if the name says nothing, as "other"."""

    def named(self, call: Call) -> dict[str, Any]:
        """Its arguments by name."""

    def with_argument(self, call: Call, name: str, value: Any) -> Call: ...

    def settings(self, call: Call) -> dict[str, Any]:
        """Its attributes by name, if a difference in one is to be named as such."""

    def sets_levels(self, argument: str) -> bool:
        """Whether an argument of this name sets a quantizer's range of levels."""

    def rounds(self, call: Call) -> bool:
        """To integers, or as a quantizer."""

    def rounding_mode(self, call: Call) -> str:
        """One of "round", "floor", "ceil" and "trunc" if that is all it does, or else empty."""

    def with_rounding(self, call: Call, mode: str) -> Call:
        """For a call that has a rounding mode."""

    def clamps(self, call: Call) -> bool: ...

    def limits(self, call: Call) -> tuple[float, float]:
        """Of a call that clamps. One that it lacks, or that is a tensor, is infinite."""

    def grid(self, call: Call) -> Grid | None:
        """If it is a whole fake quantizer."""

    def arithmetic(self, call: Call) -> str:
        """Gives "mul" or "div" if it is that of its first two arguments; "keep" for another op that
        may stand between a quantizer's rounding and its scalings; or else empty."""

    def has_limits(self, call: Call) -> bool:
        """Whether it clamps to its numbers, or compares with them."""

    def adds(self, call: Call) -> bool:
        """Whether it is the op by which a backward pass sums a tensor's gradients."""

    def factor(self, call: Call) -> float | None:
        """If it only multiplies or divides by a constant."""

    def masked_gradient(self, call: Call) -> Ref | None:
        """For a backward call that keeps a gradient within a range: that operand."""

    def passing(self, call: Call, operand: Ref) -> Call:
        """One with the same reads and outputs, which hands on the operand as it is."""

    def idle_reads(self, call: Call) -> set[Version]:
        """Those on which no new tensor depends, as batch norm's running statistics in training."""


@dataclasses.dataclass(eq=False, slots=True)
class Call:
    dialect: Dialect
    # Hashable, and equal for equal ops.
    op: Any
    # With the framework's prefix, and a "_" at the end if it works in place.
    name: str
    # With a Ref for each tensor, a tuple for each list, a DType for a type, a Device for a device.
    # The operand that an op works on comes first.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    place: Place
    # Its index in the run.
    time: int
    # The versions on which its results depend.
    reads: list[Version]
    # New tensors by their position among the results, and operands before and after their change.
    made: list[tuple[int, Ref]] = dataclasses.field(default_factory=list)
    written: list[tuple[Ref, Ref]] = dataclasses.field(default_factory=list)
    outputs: list[Version] = dataclasses.field(default_factory=list)
    # For a product: the relative error that a setting such as TF32 allows its operands.
    operand_loss: float = 0.0
    # A cast that is meant to lose digits.
    quantizes: bool = False
    # Learnt when it is replayed: it cannot be run in float64.
    opaque: bool = False
    # For an op of a compiled graph: the generated kernel that computes it, if that is known.
    kernel: str = ""
    # False if its layer is only that in which its graph ran.
    placed: bool = True
    # Whether the other side may have its decomposition in its place.
    faces_a_graph: bool = False
    # Whether it is an op of a static or compiled graph.
    in_graph: bool = False
    examined: Examined | None = None

    def mapped(self, change: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with each tensor, number and other leaf changed, in `leaves`' order."""
        args = _mapped(change, self.args)
        return args, {name: _mapped(change, each) for name, each in self.kwargs.items()}

    def leaves(self) -> Iterator[Any]:
        waiting = [*reversed(self.kwargs.values()), *reversed(self.args)]
        while waiting:
            if type(value := waiting.pop()) is tuple:
                waiting += reversed(value)
            else:
                yield value

    def results(self) -> list[Ref]:
        """What it makes, and then what it leaves in the operands that it writes to."""
        return [ref for _, ref in (*self.made, *self.written)]

    def numbers(self) -> tuple[float, ...]:
        return tuple(each for each in self.leaves() if isinstance(each, (int, float)))

    def site(self) -> _native.CallSite:
        return site_of(self.name, self.place.line, self.kernel)

    def code(self) -> str:
        return self.place.line.text() if self.place.line else ""


class Placement(NamedTuple):
    """Of a rank's part of a distributed tensor."""

    whole: tuple[int, ...]
    offset: tuple[int, ...]
    # Such as "sum", if it is one term of several, and the ranks that hold those.
    reduction: str = ""
    terms: tuple[int, ...] = ()


@dataclasses.dataclass(eq=False, slots=True)
class Point:
    """A tensor under a name that the other side may have too."""

    # A module's path and a name at its border. Or, if not `at_border`, a key and its suffix.
    owner: str
    name: str
    at_border: bool
    phase: Phase
    # None for a gradient that is None.
    ref: Ref | None
    time: float
    # The module whose code computed it, where that is not its owner.
    author: str | None = None
    # The sides are taken to start equal here: nothing leads up to it.
    given: bool = False
    # It is a difference if the other side lacks it.
    required: bool = False
    # For state at the end of a step: no call has read or written it.
    idle: bool = False
    # For the reference: the candidate had the same bits; or else its own, before it adopted them.
    same: bool = False
    own: Any = None
    # The type of that, if it is not the tensor's: as for a number that item() gave.
    own_type: DType | None = None
    # For random numbers: as their drawing left it.
    generator_state: Any = None
    # It may not be the other side's tensor of this name, and so only places a difference.
    doubtful: bool = False
    # What the front end knows of why it may differ.
    remark: str = ""
    # Its value comes from a replay, since no kernel need have stored it.
    replayed: bool = False
    placement: Placement | None = None
    # For a rank's gradient: how many times the reference's it is, since the ranks' are averaged.
    factor: int = 1

    def date(self) -> Point:
        """Causes come before effects, so a point goes by when its value was made."""
        if self.ref is not None and self.ref.version.call is not None:
            self.time = self.ref.version.call.time + 0.5
        return self

    def value(self) -> Array:
        """What the side itself computed."""
        assert self.ref is not None and self.ref.version.held is not None
        held = self.ref.version.held
        return held.read(self.ref) if self.own is None else held.array_of(self.own)

    def shape(self) -> tuple[int, ...]:
        """Of that value, which may be costly to fetch."""
        assert self.ref is not None
        if self.own is None and self.ref.geometry is not None:
            return self.ref.geometry.shape
        return self.value().shape if self.own is None else tuple(self.own.shape)

    def dtype(self) -> DType:
        assert self.ref is not None
        return self.own_type or self.ref.dtype


@dataclasses.dataclass
class Leak:
    """Numbers that left the tensors for Python, where no call shows what became of them."""

    place: Place
    time: int
    point: Point

    def may_reach(self, layer: str, time: int) -> bool:
        source = self.place.layer
        if self.time > time or source == layer or LOSS in (source, layer):
            return self.time <= time and source == layer
        siblings = parent_of(source) == parent_of(layer) != ROOT
        return siblings or is_within(layer, source) or is_within(source, layer)


@dataclasses.dataclass
class Outside:
    """A storage that a step found outside the model."""

    storage: Any
    found: Version
    # One of its tensors, if the step writes to it or the optimizer keeps it.
    tensor: Any = None
    # Whether the step left it with another content.
    moved: bool = False


class Compiler(Protocol):
    """What a front end knows of the compiler that made some of a run's calls."""

    def examine(self, suspected: bool) -> str:
        """Holds the kernels to their calls, if that is due or `suspected`, and adds the wrong ones
        to the run. Gives a reason if one could not be held to anything."""

    def culprit(self, call: Call) -> Call:
        """For a wrong call: the op within its kernel that is at fault. Sets its finding's pass."""

    def name_stage(self, finding: _native.Finding, calls: list[Call]) -> bool | None:
        """Sets the pass, if a stage changes the meaning of a captured graph. It looks first at the
        graphs with these calls' lines. None if it could not try every graph."""

    def has_stored(self, version: Version) -> bool: ...

    def is_unfused(self, version: Version) -> bool:
        """Whether only the search for a culprit has stored it."""

    def stored_row(self, version: Version) -> Any:
        """As a kernel left it, or None."""

    def kernel_code(self, name: str) -> str:
        """Empty if it is not known."""

    def has_made(self, calls: set[Any]) -> bool:
        """Whether any of these is an op of a compiled graph."""

    def has_captured(self) -> bool:
        """Whether a graph was captured in this step."""

    def late_hooks(self, module: Any, phase: Phase) -> list[Any]:
        """Those of the module's for that pass which a captured graph may not know."""

    def guards_hooks(self, phase: Phase) -> str:
        """Words for a setting under which a hook that is added late is called, if there is one."""

    def reducing(
        self,
        finding: _native.Finding,
        wrong: Call | None,
        blamed: list[Call],
        real: Callable[[Ref], Array | None],
        shows: Callable[[Any], bool],
    ) -> contextlib.AbstractContextManager[str]:
        """As it is entered, gives `shows` ever smaller drafts of a script that compiles what is to
        blame. More may be tried within it. Gives what the script's reader has to know."""

    def switched_off(self) -> contextlib.AbstractContextManager[Any]: ...

    def release(self) -> None: ...


@dataclasses.dataclass
class Run:
    calls: list[Call] = dataclasses.field(default_factory=list)
    points: list[Point] = dataclasses.field(default_factory=list)
    leaks: list[Leak] = dataclasses.field(default_factory=list)
    # The flags and counts that Python has read, and so may have branched on.
    flags: list[Version] = dataclasses.field(default_factory=list)
    # The calls whose results are not what their oracle allows.
    wrong: list[tuple[Call, _native.Finding]] = dataclasses.field(default_factory=list)
    # Whether the reference goes on from the candidate's value at each of its points.
    adopts: bool = True
    # False if it has only its points, since the front end has found them equal but for rounding.
    has_calls: bool = True
    # Whether a compiler made some of its calls from the user's code.
    compiled: bool = False
    compiler: Compiler | None = None
    # What tells apart the static programs that it ran.
    programs: tuple[int, ...] = ()
    # Whether it ran with no borders but the model's own, so that no side could adopt a value there.
    flat: bool = False
    # Whether it is one rank's part of a step, so that its points are parts of the reference's.
    is_part: bool = False
    # For a front end that has made its calls again: the real values that this did not reproduce.
    loose: set[Version] = dataclasses.field(default_factory=set)
    # The same for the results of a compiled program, each with the call that should have made it.
    astray: dict[Version, Call | None] = dataclasses.field(default_factory=dict)
    # Why tensors come from outside its calls, if the front end knows.
    unseen: str = ""
    # What the verdict should mention.
    note: str = ""
    # As Trace has them.
    stand_ins: dict[str, Any] = dataclasses.field(default_factory=dict)
    # How many numbers its calls made.
    work: int = 0
    # By a module's path: how often it was called, when it last returned, and with what.
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    exits: dict[str, float] = dataclasses.field(default_factory=dict)
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    stock_calls: dict[tuple[str, int], StockCall] = dataclasses.field(default_factory=dict)
    transposed_calls: set[str] = dataclasses.field(default_factory=set)
    # The modules that a checkpoint ran again.
    recomputed: set[str] = dataclasses.field(default_factory=set)
    updates: int = 0
    # By address: each of the framework's generators that the user made and it drew from, and its
    # state before that. They have get_state() and set_state().
    generators: dict[int, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    # Each state that a draw left one of the framework's generators in, with the draw.
    draws: dict[bytes, Call] = dataclasses.field(default_factory=dict)
    # The last state of each generator that it used.
    generator_ends: dict[int, bytes] = dataclasses.field(default_factory=dict)
    # By address: the storages outside the model that it used, and all that its calls wrote.
    outside: dict[int, Outside] = dataclasses.field(default_factory=dict)
    written: set[int] = dataclasses.field(default_factory=set)
    # The points at which it went on from a copy, since the tensor itself could not take the value.
    copies: list[Point] = dataclasses.field(default_factory=list)
    # What the user's code raised, and where.
    error: Exception | None = None
    error_place: Place | None = None
    error_op: str = ""
    # The line of its message that says most, if that is not the first.
    error_line: str = ""
    # Why the recording stopped early, if that was down to us.
    failure: str = ""
    # By a storage's address: what is held as the storage itself, and must be copied before a write.
    live: dict[int, Held] = dataclasses.field(default_factory=dict)
    held: list[Held] = dataclasses.field(default_factory=list)

    def forward_calls(self) -> list[Call]:
        """Also where it has only its points. Nothing may be judged after that."""
        return [each for each in self.calls if each.place.phase == Phase.FORWARD]

    def release(self) -> None:
        """Calls and versions refer to each other, and would keep their tensors until collected."""
        for each in self.held:
            each.flat = None
        for point in self.points:
            point.own = None
        if self.compiler is not None:
            self.compiler.release()
        self.arguments.clear()
        self.outside.clear()
