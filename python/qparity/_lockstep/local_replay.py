"""Runs single modules of the follower again, which is far cheaper than the whole step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from qparity._arrays import Array, same
from qparity._keys import ROOT, is_within, map_fields
from qparity._lockstep.player import Player, shake_state
from qparity._lockstep.tap import Tap
from qparity._lockstep.trace import Trace
from qparity._shake import Shake


class LocalReplay:
    """A module on its own may miss a random number, or a gradient from elsewhere. So it only
    answers for the tensors that, without noise, it gives exactly as the whole step did."""

    def __init__(self, player: Player, own: Trace, make_tap: Callable[..., Tap]) -> None:
        self._player = player
        self._own = own
        self._make_tap = make_tap
        self._reproduced: dict[str, set[str]] = {}

    def __call__(self, shake: Shake, keys: list[str]) -> dict[str, Array]:
        layers = {key: self._own.entries[key].layer for key in keys}
        callable_ = {
            path
            for path in layers.values()
            if path != ROOT and self._own.calls.get(path) == 1 and path in self._own.arguments
        }
        # The outermost, each with the keys inside it.
        units = {
            path: {key for key in keys if is_within(layers[key], path)}
            for path in sorted(callable_)
            if not any(is_within(path, outer) for outer in callable_ - {path})
        }
        if new := [path for path in units if path not in self._reproduced]:
            plain = self._run(new, None, {key for path in new for key in units[path]})
            for path in new:
                self._reproduced[path] = {
                    key
                    for key in units[path] & plain.keys()
                    if same(plain[key], self._own.values[key])
                }
        units = {path: found & self._reproduced[path] for path, found in units.items()}
        wanted = set().union(*units.values())
        if not wanted:
            return {}
        values = self._run([path for path in units if units[path]], shake, wanted)
        return {key: values[key] for key in wanted & values.keys()}

    def _run(self, paths: list[str], shake: Shake | None, wanted: set[str]) -> Mapping[str, Array]:
        player, side = self._player, self._player.side
        tap, modules = self._make_tap(shake=shake, wanted=wanted), side.modules()
        # A module may not be callable on its own; the whole step is run again for it.
        with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
            stack.callback(side.set_random_state, side.random_state())
            stack.callback(tap.close)
            player.rewind()
            stack.enter_context(side.running(player.training))
            if shake is not None:
                shake_state(side, player.start, shake, paths)
                stack.enter_context(side.shaking(shake))
            stack.enter_context(side.hooked(tap))
            tap.watch_parameters()
            for path in paths:
                side.set_random_state(player.random)
                args, kwargs = side.take(self._own.arguments[path], side, False)
                self._backward(path, modules[path](*args, **kwargs))
            tap.record_statistics()
            return tap.finish().values
        return {}

    def _backward(self, path: str, output: Any) -> None:
        side, outputs, gradients = self._player.side, [], []

        def collect(name: str, value: Any) -> Any:
            gradient = self._own.used(f"{path}/{name}.grad")
            if gradient is not None and side.needs_gradient(value):
                outputs.append(value)
                gradients.append(side.from_array(gradient, value))
            return value

        map_fields(collect, output)
        if outputs:
            side.backward(outputs, gradients)
