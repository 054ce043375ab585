"""Holds the frameworks' own quantizers against the float64 referee."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from qparity import _native
from qparity._arrays import FLOAT32_EPSILON, Array, floats
from qparity._frameworks.side import Side, Stock
from qparity._keys import ROOT, numbered, state_key
from qparity._module_trace import Trace
from qparity._pairing import LEADER, Pairing

# Is told the key of a tensor that could not be tested, and why.
Doubt = Callable[[str, str], None]


@dataclasses.dataclass
class SideRun:
    """One side's part in a step. State goes by the follower's keys."""

    side: Side
    role: int
    pairing: Pairing
    start: Mapping[str, Array]
    trace: Trace

    def __post_init__(self) -> None:
        self.modules = self.side.modules()

    @functools.cached_property
    def tensors(self) -> dict[str, Any]:
        return self.side.tensors()

    def own_path(self, layer: str) -> str | None:
        return self.pairing.leader_path(layer) if self.role == LEADER else layer

    def module(self, layer: str) -> Any:
        return self.modules.get(self.own_path(layer) or "")

    def calls(self, layer: str) -> int:
        return self.trace.calls.get(self.own_path(layer) or "", 0)

    def has_half_state(self, layer: str) -> bool:
        module = self.module(layer)
        state = [] if module is None else [*module.parameters(), *module.buffers()]
        return any(self.side.epsilon(each) > FLOAT32_EPSILON for each in state)


@dataclasses.dataclass
class _Call:
    stock: Stock
    training: bool
    tensors: dict[str, Array]
    # The key of each of the referee's buffers.
    keys: dict[str, str]

    def native(self) -> Any:
        return self.stock.kind, self.stock.settings, self.training, self.tensors


def _call_of(side_run: SideRun, layer: str, number: int = 1, whole: bool = True) -> _Call | None:
    module, trace = side_run.module(layer), side_run.trace
    stock = None if module is None else side_run.side.stock(module)
    if stock is None or side_run.calls(layer) < number or side_run.has_half_state(layer):
        return None
    if not (whole or stock.state):
        return None
    x, y = trace.input_key(layer, number), f"{layer}/{numbered('output', number)}"
    if not trace.coarse.isdisjoint([x, y]):
        return None
    tensors = {"input": trace.used(x), "output": trace.values.get(y)}
    keys = {}
    for name, dotted in stock.state.items():
        key = state_key(dotted if layer == ROOT else f"{layer}.{dotted}")
        plain = key.replace("/_", "/")
        keys[name] = key if key in side_run.start else plain
        tensors[f"{name}@before"] = side_run.start.get(keys[name])
        tensors[name] = trace.values.get(keys[name])
    training = module.training
    # The start and the end of a step frame a single call, and also show an update outside it.
    unframed = side_run.own_path(layer) in trace.unframed
    if side_run.calls(layer) > 1 or unframed:
        seen = trace.stock_calls.get((side_run.own_path(layer) or "", number))
        if seen is None:
            return None
        tensors |= seen.state
        stock = dataclasses.replace(seen.stock, unmodified=stock.unmodified)
        training = seen.training
    known = {name: each for name, each in tensors.items() if each is not None}
    if len(known) < len(tensors) or any(each.dtype == np.float64 for each in known.values()):
        return None
    if whole and stock.same_gradient and not unframed:
        dy, dx = trace.used(f"{y}.grad"), trace.values.get(f"{x}.grad")
        if dy is not None and dx is not None:
            known |= {"output.grad": dy, "input.grad": dx}
    if side_run.role == LEADER and layer in side_run.pairing.transposed_calls:
        known = {name: each.T if each.ndim == 2 else each for name, each in known.items()}
    if not whole and known["input"].size:
        known |= _at_the_extremes(known["input"], known["output"], stock)
    # The frameworks agree with the referee on finite numbers only.
    if not np.isfinite(known["input"]).all():
        return None
    if not _native.referee_knows(stock.kind, stock.settings, known["input"].shape):
        return None
    return _Call(stock, training, {name: floats(each) for name, each in known.items()}, keys)


def _at_the_extremes(x: Array, y: Array, stock: Stock) -> dict[str, Array]:
    """The two elements of each channel that its state depends on."""
    per_channel = stock.settings.get("per_channel", "axis" in stock.settings)
    axis = int(stock.settings["axis"]) if per_channel else None
    x, y = (
        each.reshape(1, -1) if axis is None else each.swapaxes(0, axis).reshape(x.shape[axis], -1)
        for each in (x, y)
    )
    ends = np.stack([x.argmin(1), x.argmax(1)], 1)
    shape = (1,) * (axis or 0) + ends.shape
    return {
        name: np.take_along_axis(each, ends, 1).reshape(shape)
        for name, each in (("input", x), ("output", y))
    }


def _referee(calls: list[_Call | None], names: list[str], layer: str) -> _native.Finding | None:
    present = [call or next(each for each in calls if each) for call in calls]
    names = [name if call else "" for name, call in zip(names, calls, strict=True)]
    finding = _native.audit_quantizer(present[0].native(), present[1].native(), names)
    if finding is not None:
        finding.tensor = present[0].keys.get(finding.tensor, f"{layer}/{finding.tensor}")
        finding.layer = finding.tensor.rpartition("/")[0]
    return finding


def audit(
    side_runs: list[SideRun], audited: set[str], doubt: Doubt, whole: bool = True
) -> Iterator[_native.Finding]:
    """Finds what no comparison can: a fault that both sides share. Adds layers to `audited`.
    Unless `whole`, only scales and states are checked, which is far cheaper."""
    names = [side_run.side.name for side_run in side_runs]
    counts = side_runs[0].trace.calls
    for layer, number in [(path, i + 1) for path in counts for i in range(counts[path])]:
        # A compiler may use another formula, which is right but not the referee's to the bit.
        calls = [
            _call_of(each, layer, number, whole)
            if each.side.eager or each.trace.stand_ins.get(each.own_path(layer) or "")
            else None
            for each in side_runs
        ]
        calls = [call if call and call.stock.unmodified else None for call in calls]
        if not any(calls):
            continue
        try:
            finding = _referee(calls, names, layer)
        except _native.Error as error:
            doubt(
                f"{layer}/output",
                f"the referee failed on the quantizer {layer} ({error}); name it in `accept` to "
                "go without",
            )
            continue
        audited.add(layer)
        if finding is not None:
            yield finding


def consult(side_runs: list[SideRun], layer: str) -> _native.Finding | None:
    """Where the sides differ in a stock quantizer: the referee's finding, if just one is wrong."""
    calls = [_call_of(side_run, layer) for side_run in side_runs]
    if not all(calls) or any(side_run.calls(layer) != 1 for side_run in side_runs):
        return None
    names = [side_run.side.name for side_run in side_runs]
    try:
        finding = _referee(calls, names, layer)
    except _native.Error:  # The finding stands, without the referee's word on the side.
        return None
    return finding if finding is not None and finding.side in names else None
