"""One step of the user's own loop, in lockstep with a dump."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from qparity import _native
from qparity._arrays import Array
from qparity._frameworks.side import Side
from qparity._keys import ROOT, map_fields, numbered
from qparity._lockstep.noise import Noise, Row, rows_of
from qparity._lockstep.pairing import FOLLOWER, Pairing
from qparity._lockstep.player import shake_state
from qparity._lockstep.snapshot import Snapshot
from qparity._lockstep.tap import Tap
from qparity._lockstep.trace import Trace
from qparity._shake import Shake


def dropouts(side: Side) -> set[str]:
    return {path for path, module in side.modules().items() if side.dropout_rate(module)}


class Replay:
    """Taps one step of the user's loop, and runs the model's part of it again to measure noise."""

    def __init__(self, side: Side, leader: Trace, inner: bool) -> None:
        """Without `inner`, only the model's own border is tapped, and dropout for its masks."""
        self._side = side
        self._leader = leader
        self._inner = inner
        # Only a follower runs a step again.
        self._start = Snapshot(side) if leader.values else None
        tensors = side.tensors()
        self._pairing = Pairing([side, side], [dict.fromkeys(tensors, np.zeros(()))] * 2)
        self._statistics = [key for key, each in tensors.items() if side.is_statistic(key, each)]
        self.notes: list[str] = []
        self.doubts: list[str] = []
        self._dropouts = dropouts(side)
        self._calls: list[tuple[Any, Any, Callable[[], Any]]] = []

    def _tap(self, shake: Shake | None = None, wanted: list[str] | None = None) -> Tap:
        return Tap(
            self._side,
            self._pairing,
            FOLLOWER,
            self._statistics,
            leader=self._leader,
            shake=shake,
            masks=self._leader,
            inner=self._inner or shake is not None or self._dropouts,
            wanted=wanted,
        )

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        side, tap = self._side, self._tap()
        enter, leave = tap.hooks(ROOT)

        def enter_model(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            given = side.take((args, kwargs), side, False) if self._start else None
            self._calls.append((given, side.random_state(), side.autocast_now()))
            return enter(module, args, kwargs)

        def leave_model(module: Any, args: Any, output: Any) -> Any:
            tap.record_statistics()
            return leave(module, args, output)

        with contextlib.ExitStack() as stack:
            stack.callback(tap.close)
            stack.enter_context(side.hooked(tap))
            for handle in side.hook(side.root, enter_model, leave_model):
                stack.callback(handle.remove)
            tap.watch_parameters()
            yield
        if not self._calls:
            raise ValueError("the model was not called in this step; call model(x), not forward(x)")
        self.trace = tap.finish()

    def rows(self, rules: _native.Rules, product_errors: dict[str, dict[str, float]]) -> list[Row]:
        own = self.trace
        rows = rows_of(own, self._leader) if self._leader.values else {}
        if rows:
            side = self._side
            now, random = Snapshot(side, like=self._start), side.random_state()
            trained = [each for each in side.tensors().values() if side.needs_gradient(each)]
            gradients = [
                None if each.grad is None else side.to_array(each.grad) for each in trained
            ]
            noise = Noise(side, own, self._leader, rules, not self._inner, product_errors)
            try:
                noise.bound(rows, self._rerun)
                self.notes, self.doubts = noise.notes, [*noise.doubts.values()]
            finally:
                now.restore()
                side.set_random_state(random)
                for tensor, gradient in zip(trained, gradients, strict=True):
                    side.set_gradient(tensor, gradient)
        for key, row in rows.items():
            # The loss is outside the model, and so cannot be run again.
            if key.startswith(f"{ROOT}/output") and key.endswith(".grad") and row.bound is not None:
                row.bound = 16 * row.bound
        return [
            rows.get(key) or Row(entry, (own.values[key],) * 2)
            for key, entry in own.entries.items()
            if key in own.values
        ]

    def _rerun(self, shake: Shake, keys: list[str]) -> Mapping[str, Array]:
        side, tap = self._side, self._tap(shake, keys)
        assert self._start is not None
        self._start.restore()
        shake_state(side, self._start, shake)
        outputs, gradients = [], []
        with contextlib.ExitStack() as stack:
            stack.callback(tap.close)
            stack.enter_context(side.running(bool(self.trace.gradients)))
            stack.enter_context(side.shaking(shake))
            stack.enter_context(side.hooked(tap))
            for call, (given, random, autocast) in enumerate(self._calls, 1):

                def collect(name: str, value: Any, call: int = call) -> Any:
                    gradient = self.trace.used(f"{ROOT}/{numbered(name, call)}.grad")
                    if gradient is not None:
                        outputs.append(value)
                        gradients.append(side.from_array(gradient, value))
                    return value

                side.set_random_state(random)
                args, kwargs = tap.enter(ROOT, *side.take(given, side, False))
                with autocast():
                    output = side.root(*args, **kwargs)
                map_fields(collect, tap.leave(ROOT, output))
            tap.record_statistics()
            tap.watch_parameters()
            if outputs:
                side.backward(outputs, gradients)
        return tap.finish().values
