"""Did the kernels compute their graph? Each tensor that one stored is held to the span that the
graph's ops give it, from the tensors that were stored before it."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from qparity import _native
from qparity._aten import evaluate, fused, oracles, tensors
from qparity._aten.ops import facts_of, results_in
from qparity._calls.tally import Tally
from qparity._compiled import pointwise, rules
from qparity._compiled.execution import Execution, External, Stored
from qparity._compiled.holding import is_unchecked, outside
from qparity._compiled.samples import Samples
from qparity._compiled.spans import HALVES, Span
from qparity._compiled.wrapper import is_external
from qparity._trace import Call, Examined, Ref, Version

# What PyTorch raises for operands that an op does not take.
_REFUSALS = (RuntimeError, TypeError, ValueError, IndexError)


@dataclasses.dataclass
class Fault:
    call: Call
    finding: _native.Finding
    # The calls that lead to the wrong tensor from those that were stored, and their real rows.
    region: list[Call]
    rows: dict[Version, Any]
    # Their results when they were compiled again with each one stored, if that showed the fault.
    unfused: dict[Version, list[Stored]] = dataclasses.field(default_factory=dict)


class KernelCheck:
    def __init__(
        self,
        calls: list[Call],
        stored: dict[Version, list[Stored]],
        tally: Tally,
        execution: Execution | None = None,
        rows: dict[Version, Any] | None = None,
    ) -> None:
        """`rows` has the real content of versions that are not held."""
        self._calls, self._stored, self._tally = calls, stored, tally
        self._program = execution.program if execution else None
        self._externals = list(execution.externals) if execution else []
        self._made = {version: call for call in calls for version in call.outputs}
        self._spans: dict[Version, Span] = {}
        self._rows = dict(rows or {})
        # What was stored of each version whose real row is known.
        self._sources: dict[Version, Stored] = {}
        # A call whose stored result could be anything.
        self.unchecked: Call | None = None

    def faults(self) -> Iterator[Fault]:
        uses = collections.Counter(version for call in self._calls for version in call.reads)
        for call in self._calls:
            yield from self._meet_external(call)
            if (examined := self._by_oracle(call)) is None:
                self._spans |= zip(call.outputs, self._evaluate(call, self._operand), strict=True)
                examined = Examined("kernel")
                for stored in (each for v in call.outputs for each in self._stored.get(v, ())):
                    examined, fault = self._hold(call, stored)
                    yield from filter(None, [fault])
            elif examined.finding is not None:
                wrong = self._blame_a_copy(call) or examined.finding
                yield Fault(call, wrong, [call], self._rows_for([call]))
            else:
                yield from self._wrong_copies(call)
            if not 0 < examined.smallest_error < 1e100:
                examined.smallest_error = math.inf
            self._tally.add(call, examined)
            uses.subtract(call.reads)
            for version in (*call.reads, *call.outputs):
                if not uses[version]:
                    self._spans.pop(version, None)
        # An output may be a view of an input.
        for version in self._stored.keys() - self._made.keys():
            for stored in self._stored[version] if self._calls else ():
                span = Span.of(tensors.view(self._row(version), stored.ref))
                if (finding := outside(stored.value, span).finding) is not None:
                    yield Fault(self._calls[-1], finding, [], {})

    def _row(self, version: Version) -> Any:
        """None if it is not known."""
        if version in self._rows or version in self._made:
            return self._rows.get(version)
        assert version.held is not None
        return version.held.flat

    def _rows_for(self, region: list[Call]) -> dict[Version, Any]:
        made = {version for call in region for version in call.outputs}
        return {v: self._row(v) for call in region for v in call.reads if v not in made}

    def _may_be_unrounded(self, version: Version, reader: Call, kernel: str) -> bool:
        """The kernel that stores a half type may go on from the float32 that it still has."""
        source = self._sources.get(version)
        if source is None or source.value.dtype not in HALVES or is_external(source.kernel):
            return False
        return source.kernel == kernel and not is_external(reader.kernel)

    def _operand(self, version: Version, reader: Call) -> Span:
        row = self._row(version)
        if row is None or self._may_be_unrounded(version, reader, reader.kernel):
            return self._spans[version]
        return Span.of(row)

    def _evaluate(
        self, call: Call, operand: Callable[[Version, Call], Span], careful: bool = False
    ) -> list[Span]:
        spans = {version: operand(version, call) for version in call.reads}
        if any(ref.dtype.is_complex for ref in _operands_of(call) + [r for _, r in call.made]):
            return rules.of_complex_numbers(call, spans)
        try:
            if rules.is_known(call) or (call.name.startswith("aten.") and not _takes_choices(call)):
                return rules.spans_of(call, spans, careful)
        except _REFUSALS:
            if rules.is_known(call):
                raise
        return _in_own_types(call, spans)

    def _hold(self, call: Call, stored: Stored) -> tuple[Examined, Fault | None]:
        version, fault = stored.ref.version, None
        span = rules.seen_as(self._spans[version], stored.ref)
        examined, unknown = outside(stored.value, span), span.unknown()
        if examined.finding is not None or span.tied or unknown is not None:
            region = self._region(call, stored)
            rows = self._rows_for(region)
            if examined.finding is not None:
                span = self._again(region, stored)
                examined = outside(stored.value, span)
            if examined.finding is None and (span.tied or unknown is not None):
                samples = Samples(region, rows, stored)
                examined.finding, unknown = samples.finding(span), samples.unknown(span)
            if examined.finding is not None:
                if not stored.needed:
                    return Examined("kernel"), None
                call.kernel = stored.kernel or call.kernel
                fault = Fault(call, examined.finding, region, rows)
        if unknown is not None and is_unchecked(stored.value, unknown):
            self.unchecked = self.unchecked or call
        self._adopt(stored, None if fault else span)
        return examined, fault

    def _adopt(self, stored: Stored, span: Span | None) -> None:
        ref, real = stored.ref, Span.of(stored.value)
        if ref.version in self._rows or stored.value.shape != ref.geometry.shape:  # type: ignore[union-attr]
            return
        if ref.dtype != ref.version.dtype:
            if ref.covers():
                self._rows[ref.version] = stored.row().view(tensors.torch_type(ref.version.dtype))
            return
        if stored.value.dtype in HALVES:
            near = _unrounded(stored.value)
            if span is not None:
                near = Span(torch.fmax(near.low, span.low), torch.fmin(near.high, span.high))
            real = Span(torch.minimum(near.low, real.low), torch.maximum(near.high, real.low))
        self._spans[ref.version] = rules.written(self._spans.get(ref.version), ref, real)
        if ref.covers():
            self._sources[ref.version] = stored
            self._rows[ref.version] = stored.row()

    # A second look. A stored value may also have been computed again, inside another kernel.

    def _region(self, last: Call, stored: Stored) -> list[Call]:
        named = (each.buffer for each in self._stored[stored.ref.version])
        read = self._buffers_read(next(filter(None, named), ""))
        found, waiting = {last}, [(last, False)]
        while waiting:
            call, beyond = waiting.pop()
            for version in call.reads:
                maker, source = self._made.get(version), self._sources.get(version)
                if maker is None or maker in found:
                    continue
                if source is not None:
                    cheap = pointwise.knows(maker.op, facts_of(maker.op).short)
                    if not cheap or (beyond if read is None else source.buffer in (*read, "")):
                        continue
                found.add(maker)
                waiting.append((maker, beyond or source is not None))
        return sorted(found, key=lambda each: each.time)

    def _buffers_read(self, buffer: str) -> set[str] | None:
        if self._program is None or buffer not in self._program.reads:
            return None
        return self._program.read_for(buffer, {each.buffer for each in self._sources.values()})

    def _again(self, region: list[Call], stored: Stored) -> Span:
        spans: dict[Version, Span] = {}
        uses = collections.Counter(version for call in region for version in call.reads)

        def operand(version: Version, reader: Call) -> Span:
            uses[version] -= 1
            if version in spans:
                return spans[version] if uses[version] else spans.pop(version)
            kernel = stored.kernel or region[-1].kernel
            loose = self._may_be_unrounded(version, reader, kernel)
            return (_unrounded if loose else Span.of)(self._row(version))

        for call in region:
            spans |= zip(call.outputs, self._evaluate(call, operand, careful=True), strict=True)
        return rules.seen_as(spans[stored.ref.version], stored.ref)

    # External calls are PyTorch's own kernels, and have its oracles.

    def _by_oracle(self, call: Call) -> Examined | None:
        results = {
            index: next((s for s in self._stored.get(ref.version, ()) if s.ref.covers()), None)
            for index, ref in call.made
        }
        kernels = [each.kernel for each in results.values() if each]
        if call.written or not (any(map(is_external, kernels)) or fused.knows(call.op)):
            return None
        rows = {version: self._row(version) for version in call.reads}
        if any(row is None for row in rows.values()):
            return None
        examined = Examined("none")

        def apply(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            nonlocal examined
            whole = len(op._schema.returns) == 1 == len(results) and 0 in results
            values = [None] if whole else results_in(op(*args, **kwargs))
            for index, ref in call.made:
                if (stored := results[index]) is not None:
                    values[index] = tensors.view(stored.row(), ref)
            examined = oracles.examine(op, args, kwargs, lambda: values)[1]
            return values

        made = evaluate.in_own_types(call, rows, apply)
        if examined.oracle == "none":
            return None
        self._spans |= zip(call.outputs, map(Span.of, made), strict=True)
        self._rows |= zip(call.outputs, made, strict=True)
        self._sources |= {each.ref.version: each for each in results.values() if each}
        return examined

    def _wrong_copies(self, call: Call) -> Iterator[Fault]:
        """Of an external call's results, which a kernel has put into another layout."""
        for version in (each for each in call.outputs if each in self._sources):
            for stored in (each for each in self._stored[version] if each.needed):
                known = tensors.view(self._rows[version], stored.ref)
                if stored is not self._sources[version] and not is_external(stored.kernel):
                    if (finding := outside(stored.value, Span.of(known)).finding) is not None:
                        call.kernel = stored.kernel
                        yield Fault(call, finding, [call], self._rows_for([call]))

    def _nearest_external(self, call: Call, needed: list[bool]) -> External | None:
        """Of those with its name and shapes that have one of the `needed` operands."""
        refs = _operands_of(call)
        shapes = [each.geometry and each.geometry.shape for each in refs]
        alike = [
            each
            for each in self._externals
            if (each.name, each.shapes) == (call.name, shapes)
            if any(n and x is not None for n, x in zip(needed, each.operands, strict=True))
        ]
        if not alike:
            return None
        middles = [tensors.view(self._operand(r.version, call).middle(), r) for r in refs]

        def distance(external: External) -> float:
            pairs = zip(external.operands, middles, strict=True)
            return sum(
                float((a.double() - b.double()).abs().nan_to_num(0, 0).sum())
                for a, b in pairs
                if a is not None
            )

        return min(alike, key=distance)

    def _blame_a_copy(self, call: Call) -> _native.Finding | None:
        """For a wrong external call: the kernel that put an operand into another layout for it."""
        refs = _operands_of(call)
        if (external := self._nearest_external(call, [True] * len(refs))) is None:
            return None
        for ref, value, kernel in zip(refs, external.operands, external.kernels, strict=True):
            known = tensors.view(self._row(ref.version), ref)
            # It may be another call's.
            if kernel and (value.double() - known).norm() < known.double().norm() / 2:
                if (finding := outside(value, Span.of(known)).finding) is not None:
                    call.kernel = kernel
                    return finding
        return None

    def _meet_external(self, call: Call) -> Iterator[Fault]:
        """Its operands, where no buffer of a node's holds them."""
        if not self._externals or (call.written and call.name.startswith("aten.")):
            return
        refs = _operands_of(call)
        blind = self._program is None or not self._program.reads
        needed = [blind or self._row(each.version) is None for each in refs]
        if (external := self._nearest_external(call, needed)) is None:
            return
        self._externals = [each for each in self._externals if each is not external]
        call.kernel = call.kernel or f"torch.ops.{call.name}"
        for ref, value, kernel in zip(refs, external.operands, external.kernels, strict=True):
            if value is not None and self._row(ref.version) is None:
                stored = Stored(ref, value, kernel=kernel)
                self._stored.setdefault(ref.version, []).append(stored)
                yield from filter(None, [self._hold(self._made[ref.version], stored)[1]])
        for index, ref in call.made:
            if external.results[index] is not None:
                stored = Stored(ref, external.results[index], kernel=call.kernel)
                self._stored.setdefault(ref.version, []).insert(0, stored)


def _operands_of(call: Call) -> list[Ref]:
    return [each for each in call.leaves() if isinstance(each, Ref)]


def _unrounded(value: Any) -> Span:
    """All that rounds to it."""
    limits, span = torch.finfo(value.dtype), Span.of(value)
    binade = torch.exp2(span.low.abs().clamp(limits.tiny, limits.max).log2_().floor_())
    return span.plus_or_minus(binade * (limits.eps / 2))


def _takes_choices(call: Call) -> bool:
    """PyTorch's fake quantizers work in float32 whatever they are given."""
    return call.dialect.rounds(call) or bool(call.written)


def _in_own_types(call: Call, spans: dict[Version, Span]) -> list[Span]:
    """The op itself is the external call. Nothing is known of it for operands that are not."""
    lows = {version: span.low for version, span in spans.items()}
    results = [Span.of(each) for each in evaluate.in_own_types(call, lows, evaluate.plainly)]
    exact = all(each.exact or each.low.equal(each.high) for each in spans.values())
    # CUDA's fused kernels leave some of their results unwritten.
    if exact and not fused.knows(call.op):
        return [x.off_by(2.0**-21) if x.low.is_floating_point() else x for x in results]
    return [each.unknown_at(torch.ones_like(each.low, dtype=torch.bool)) for each in results]
