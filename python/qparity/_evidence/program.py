"""One side's calls as its dump holds them: with source lines, operands and results."""

from __future__ import annotations

import collections
import linecache
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from qparity import _native
from qparity._arrays import Array
from qparity._calls import arrays, replay
from qparity._calls.graph import Node
from qparity._evidence.values import Values
from qparity._journal import Stored, stored
from qparity._keys import CALL_VALUE, ROOT
from qparity._names import Names
from qparity._trace import Call, Ref, Run, Version

_LINES_AROUND = 5
_MOST_AXES = 8
_LONGEST_TEXT = 200


class Program:
    def __init__(self, role: int, run: Run, names: Names) -> None:
        self._role, self._run, self._names = role, run, names
        self.is_part = run.is_part
        self._values = Values(run, run.calls)
        self.calls = [call for call in run.calls if call.outputs and not call.dialect.is_move(call)]
        self.numbers = {call.time: number for number, call in enumerate(self.calls)}
        # Copies of the versions that are stored, as later calls read them.
        self.rows: dict[Version, Array] = {}
        self.tensors: list[Stored] = []
        self.refs: dict[str, Ref] = {}
        self._keys: dict[Any, str] = {}
        self._chosen: set[Call] = set()
        # Where the side went on from the other's value.
        self._own = {
            (p.ref.version, p.ref.geometry): p for p in run.points if p.ref and p.own is not None
        }

    def layer(self, call: Call) -> str:
        return self._names.layer(self._role, call.place.layer)

    def is_kept(self, version: Version) -> bool:
        return self._values.is_kept(version)

    def choose(
        self, rank: Callable[[Call], tuple[int, float]], budget: int, also: list[Version]
    ) -> None:
        """The values of as many calls as fit into `budget` bytes, and of any whose rank is 0."""
        wanted: dict[Version, None] = {}
        for call in sorted(self.calls, key=rank):
            new = [each for each in (*call.reads, *call.outputs) if each not in wanted]
            cost = sum(each.size * each.dtype.itemsize for each in new) + 8 * call.outputs[0].size
            if cost <= budget or not rank(call)[0]:
                budget -= min(cost, budget)
                self._chosen.add(call)
                wanted |= dict.fromkeys(new)
        versions = sorted({*wanted, *also}, key=lambda each: each.call.time if each.call else -1)
        for version, row in zip(versions, self._values.rows(versions), strict=True):
            if row is not None:
                self.rows[version] = np.array(row)

    def forward_calls(self) -> list[Call]:
        """With the copies, which are not listed."""
        return self._run.forward_calls()

    def read(self, ref: Ref) -> Array | None:
        row = self.rows.get(ref.version)
        return None if row is None or ref.geometry is None else ref.view(row)

    def value(self, ref: Ref) -> Array | None:
        """Also of one that is not stored."""
        row = self.rows.get(ref.version)
        row = next(self._values.rows([ref.version])) if row is None else row
        return None if row is None else ref.view(row)

    def result(self, ref: Ref) -> Array | None:
        """As its call left it."""
        point = self._own.get((ref.version, ref.geometry))
        return self.read(ref) if point is None or ref.version not in self.rows else point.value()

    def key(self, ref: Ref, as_result: bool = False) -> str:
        """Stores it. Empty if it is not to be had."""
        as_result &= (ref.version, ref.geometry) in self._own
        if (identity := (ref.version, ref.geometry, ref.dtype, as_result)) not in self._keys:
            array = self.result(ref) if as_result else self.read(ref)
            key = self._keys[identity] = self.add(array, ref.dtype.name)
            self.refs[key] = ref
        return self._keys[identity]

    def add(self, array: Array | None, dtype: str = "") -> str:
        if array is None or array.ndim >= _MOST_AXES:
            return ""
        array, key = np.array(arrays.plain(array)), f"{ROOT}/{len(self.tensors)}{CALL_VALUE}"
        narrow = dtype == "bfloat16" and array.dtype == np.float32
        narrow = narrow and not (array.view(np.uint32) & 0xFFFF).any()
        self.tensors.append(stored(key, array, dtype if narrow else None))
        return key

    def in_float64(self, call: Call, ref: Ref) -> Array | None:
        """One of its results, from its real operands."""
        if call not in self._chosen or not self.rows.keys() >= set(call.reads):
            return None
        operands = {version: arrays.widened(self.rows[version]) for version in call.reads}
        row = replay.in_float64(Node(self._role, call), operands)[call.outputs.index(ref.version)]
        return ref.view(row) if arrays.is_dense(row) and not call.opaque else None

    def json(self) -> dict[str, Any]:
        labels, files = self._labels(), _Files()
        compiler = self._run.compiler
        kernels = {call.kernel for call in self.calls if call.kernel}
        codes = {name: compiler.kernel_code(name) for name in sorted(kernels)} if compiler else {}
        return {
            "calls": [self._described(call, labels, files) for call in self.calls],
            "files": files.json(),
            "kernels": {name: _native.without_local_paths(x) for name, x in codes.items() if x},
        }

    def _labels(self) -> dict[Version, str]:
        points = self._names.by_key(self._role, self._run).items()
        labels = {p.ref.version: key.partition("@")[0] for key, p in reversed(points) if p.ref}
        for call in self._run.calls:
            if call.time not in self.numbers:
                labels |= {each: labels.get(call.reads[0], "tensor") for each in call.outputs}
                continue
            name, several = f"%{self.numbers[call.time]}", len(call.outputs) > 1
            labels |= {v: name + f".{at}" * several for at, v in enumerate(call.outputs)}
        return labels

    def _described(self, call: Call, labels: dict[Version, str], files: _Files) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            if isinstance(value, Ref):
                return {"tensor": self.key(value) or None}
            return list(map(plain, value)) if type(value) is tuple else _setting(value)

        def text(value: Any) -> str:
            if isinstance(value, Ref):
                return labels.get(value.version, "tensor")
            if type(value) is tuple:
                return f"[{', '.join(map(text, value))}]"
            return str(_setting(value))

        arguments = [*map(text, call.args), *(f"{k}={text(v)}" for k, v in call.kwargs.items())]
        line = f"%{self.numbers[call.time]} = {call.name}({', '.join(arguments)})"
        results = call.results()
        return {
            "op": call.name,
            "layer": self.layer(call),
            "phase": call.place.phase.name.lower(),
            "source": call.site().source or None,
            **files.place_of(call),
            "text": line[:_LONGEST_TEXT],
            "kernel": call.kernel or None,
            "in_graph": call.in_graph,
            "oracle": call.examined and call.examined.oracle,
            "wrong": bool(call.examined and call.examined.finding),
            "arguments": {name: plain(each) for name, each in call.dialect.named(call).items()},
            "results": [{"tensor": self.key(ref, as_result=True) or None} for ref in results],
        }


def _setting(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    # The text of any other object may hold an address, or data.
    return str(
        getattr(
            value, "name", value if isinstance(value, (tuple, complex)) else type(value).__name__
        )
    )


class _Files:
    def __init__(self) -> None:
        self._lines: dict[str, set[int]] = collections.defaultdict(set)

    def place_of(self, call: Call) -> dict[str, int]:
        if (line := call.place.line) is None:
            return {}
        self._lines[line.code.co_filename].add(line.number)
        return {"file": list(self._lines).index(line.code.co_filename), "line": max(line.number, 0)}

    def json(self) -> list[dict[str, Any]]:
        files = []
        for file, numbers in self._lines.items():
            near = {n + by for n in numbers for by in range(-_LINES_AROUND, _LINES_AROUND + 1)}
            lines = [
                (n, text.rstrip()) for n in sorted(near) if (text := linecache.getline(file, n))
            ]
            files.append({"name": os.path.basename(file), "lines": lines})
        return files
