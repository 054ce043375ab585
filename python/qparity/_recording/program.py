"""A PyTorch leader's calls as JSON, and the run that a follower makes of that.

A version's content is one of the step's tensors if that is all of it, and is stored beside them
otherwise. What is read is only data: an op is looked up by its name, among those that compute.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch

from qparity import _journal as journal
from qparity._arrays import Array
from qparity._aten import tensors
from qparity._aten.dialect import ATEN
from qparity._calls import arrays
from qparity._keys import CALL_VALUE, ROOT
from qparity._native import Phase
from qparity._recording.leader import PROGRAM, LeaderStep
from qparity._recording.taps import Taken
from qparity._recording.torch_calls import leak_at
from qparity._trace import Call, Geometry, Held, Line, Origin, Place, Ref, Run, Version
from qparity._types import Device, DType

_NAMESPACES = ("aten", "prims", "quantized_decomposed")
# No call that makes a tensor from others names a file.
_WITH_FILES = re.compile("file|save|print")
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


class _Unstorable(Exception):
    """Such as a sparse tensor, packed weights, or an op that this PyTorch lacks."""


@dataclasses.dataclass
class Program:
    run: Run
    # By key: each tensor among the calls, and when it was taken.
    points: dict[str, tuple[Ref, float]]


def stored(run: Run, taken: list[Taken]) -> list[journal.Stored]:
    """Nothing, unless all the calls that lead to these tensors can be stored."""
    try:
        return [] if run.failure else _Writer(run, taken).stored()
    except _Unstorable:
        return []


def load(step: LeaderStep, own: Run) -> Program | None:
    """`own` is the follower's run. Its ops may be made again too, whoever defined them."""
    try:
        return _Reader(step, own).program()
    except _Unstorable:
        return None


class _Writer:
    def __init__(self, run: Run, taken: list[Taken]) -> None:
        self._run = run
        self._points = {
            each.entry.key: (each.ref, each.time)
            for each in taken
            if each.ref and each.ref.geometry
        }
        self._whole = {ref.version: key for key, (ref, _) in self._points.items() if ref.covers()}
        self._versions: dict[Version, int] = {}
        self._refs: dict[Ref, int] = {}
        self._places: dict[Place, int] = {}
        self._operands: list[journal.Stored] = []

    def stored(self) -> list[journal.Stored]:
        needed = {ref.version for ref, _ in self._points.values()}
        calls = []
        for call in reversed(self._run.calls):
            if not needed.isdisjoint(call.outputs):
                calls.append(call)
                needed.update(call.reads)
                needed.update(filter(None, (each.previous for each in call.reads)))
        program: dict[str, Any] = {
            "calls": list(map(self._call, reversed(calls))),
            "points": {
                key: [self._ref(ref), max(time, -1)] for key, (ref, time) in self._points.items()
            },
            "leaks": [[self._place(each.place), each.time] for each in self._run.leaks],
        }
        program["refs"] = [
            [self._version(ref.version), ref.dtype.name, ref.geometry] for ref in self._refs
        ]
        program["versions"] = [self._described(each, each in needed) for each in self._versions]
        program["places"] = [
            [layer, phase.name, line and _words_of(line)] for layer, phase, line in self._places
        ]
        return [journal.stored_json(PROGRAM, program), *self._operands]

    def _call(self, call: Call) -> list[Any]:
        return [
            str(call.op),
            call.name,
            self._value(call.args),
            {name: self._value(each) for name, each in call.kwargs.items()},
            self._place(call.place),
            call.time,
            list(map(self._version, call.reads)),
            [[index, self._ref(ref)] for index, ref in call.made],
            [list(map(self._ref, refs)) for refs in call.written],
            list(map(self._version, call.outputs)),
            call.operand_loss,
        ]

    def _value(self, value: Any) -> Any:
        if isinstance(value, Ref):
            return {"ref": self._ref(value)}
        if isinstance(value, tuple):
            return list(map(self._value, value))
        if isinstance(value, Device):
            return {"device": str(value)}
        if isinstance(value, DType):
            return {"type": value.name}
        if isinstance(value, _CONSTANTS):
            return {"constant": str(value).removeprefix("torch.")}
        if isinstance(value, complex):
            return {"complex": repr(value)}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, (int, float, str)):
            return value
        raise _Unstorable

    def _place(self, place: Place) -> int:
        return self._places.setdefault(place, len(self._places))

    def _ref(self, ref: Ref) -> int:
        if ref.geometry is None:
            raise _Unstorable
        return self._refs.setdefault(ref, len(self._refs))

    def _version(self, version: Version) -> int:
        if version not in self._versions and version.previous is not None:
            self._version(version.previous)
        return self._versions.setdefault(version, len(self._versions))

    def _described(self, version: Version, needed: bool) -> list[Any]:
        content = self._whole.get(version)
        if content is None and needed and version.held is not None:
            content = f"{ROOT}/{len(self._operands)}{CALL_VALUE}"
            narrow = version.dtype.is_floating_point and version.dtype.itemsize < 4
            row = arrays.plain(version.held.row())
            self._operands.append(journal.stored(content, row, version.dtype.name * narrow or None))
        previous = version.previous and self._versions[version.previous]
        origin = version.origin and version.origin.name
        draw = self._value(version.draw)
        return [version.dtype.name, version.size, origin, previous, draw, content]


def _words_of(line: Line) -> list[Any]:
    return [line.code.co_filename.rpartition("/")[2], line.number, line.text()]


@dataclasses.dataclass(frozen=True)
class _StoredLine:
    """Stands for a Line, and for its code. The file may have changed since, or be elsewhere."""

    co_filename: str
    number: int
    words: str

    @property
    def code(self) -> _StoredLine:
        return self

    def text(self) -> str:
        return self.words


def _constant(name: str) -> Any:
    if not isinstance(constant := vars(torch).get(name), _CONSTANTS):
        raise _Unstorable
    return constant


def _type(name: str) -> DType:
    return tensors.type_of(_constant(name))


class _Reader:
    def __init__(self, step: LeaderStep, own: Run) -> None:
        self._step, self._text = step, step.texts[PROGRAM]
        self._ops: dict[str, Any] = {str(call.op): call.op for call in own.calls if call.outputs}
        self._places = [
            Place(layer, Phase[phase], line and cast(Line, _StoredLine(*line)))
            for layer, phase, line in self._text["places"]
        ]
        self._versions: list[Version] = []
        for dtype, size, origin, previous, draw, _ in self._text["versions"]:
            version = Version(_type(dtype), size, None, origin and Origin[origin])
            version.previous = None if previous is None else self._versions[previous]
            version.draw = self._value(draw)
            self._versions.append(version)
        self._refs = [
            tensors.ref_in(
                self._versions[version], _type(dtype), Geometry(tuple(shape), tuple(steps), *rest)
            )
            for version, dtype, (shape, steps, *rest) in self._text["refs"]
        ]

    def program(self) -> Program:
        text = self._text
        points = {key: (self._refs[ref], time) for key, (ref, time) in text["points"].items()}
        for version, (*_, content) in zip(self._versions, text["versions"], strict=True):
            if content is not None:
                version.held = Held(self._row(version, content, points))
        run = Run([self._call(*each) for each in text["calls"]])
        run.leaks = [leak_at(self._places[place], time) for place, time in text["leaks"]]
        return Program(run, points)

    def _row(self, version: Version, key: str, points: Mapping[str, tuple[Ref, float]]) -> Array:
        value = self._step.values[key] if key in points else self._step.operands[key]
        if version.dtype.is_complex:
            value = value[..., 0] + 1j * value[..., 1]
        if key not in points:
            return value.reshape(version.size)
        ref = points[key][0]
        assert ref.geometry is not None
        value = value.conj() if ref.geometry.conjugate else value
        ref = dataclasses.replace(ref, geometry=ref.geometry._replace(conjugate=False))
        if ref.view(row := value.reshape(version.size)).flags.c_contiguous:
            return row
        ref.view(row := np.empty_like(row))[...] = value
        return row

    def _call(
        self,
        op: str,
        name: str,
        args: list[Any],
        kwargs: dict[str, Any],
        place: int,
        time: int,
        reads: list[int],
        made: list[list[int]],
        written: list[list[int]],
        outputs: list[int],
        operand_loss: float,
    ) -> Call:
        versions, refs = self._versions, self._refs
        keywords = {each: self._value(value) for each, value in kwargs.items()}
        call = Call(
            ATEN,
            self._op(op),
            name,
            self._value(args),
            keywords,
            self._places[place],
            time,
            [versions[each] for each in reads],
            [(index, refs[ref]) for index, ref in made],
            [(refs[before], refs[after]) for before, after in written],
            [versions[each] for each in outputs],
            operand_loss,
        )
        for version in call.outputs:
            version.call = call
        return call

    def _op(self, name: str) -> Any:
        if name not in self._ops:
            namespace, packet, overload = name.split(".")
            if namespace not in _NAMESPACES or _WITH_FILES.search(packet):
                raise _Unstorable
            op = getattr(getattr(getattr(torch.ops, namespace), packet, None), overload, None)
            if not isinstance(op, torch._ops.OpOverload):
                raise _Unstorable
            self._ops[name] = op
        return self._ops[name]

    def _value(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(self._value, value))
        match value:
            case {"ref": ref}:
                return self._refs[ref]
            case {"device": _}:
                # This machine need not have the leader's.
                return Device("cpu")
            case {"type": name}:
                return _type(name)
            case {"constant": name}:
                return _constant(name)
            case {"complex": text}:
                return complex(text)
            case {"float": text}:
                return float(text)
        return value
