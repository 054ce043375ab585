"""Records a run's tensors at the modules' borders, and makes it go on from the other side's.

With every border adopted, each piece of code has equal inputs on both sides, and a difference can
only have arisen in the piece that it comes out of.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from qparity._arrays import FLOAT32_EPSILON, Array, same, shaped_like
from qparity._frameworks.side import Side
from qparity._keys import (
    LOSS,
    LOSS_KEY,
    ROOT,
    layer_of,
    map_fields,
    map_inputs,
    name_of,
    numbered,
)
from qparity._lockstep.pairing import FOLLOWER, LEADER, Pairing
from qparity._lockstep.trace import StockCall, Trace
from qparity._native import Entry, Phase
from qparity._outputs import leaves
from qparity._shake import Shake


class Tap:
    """Serves one run of one side."""

    def __init__(
        self,
        side: Side,
        pairing: Pairing,
        role: int,
        statistics: list[str],
        *,
        leader: Trace | None = None,
        known: Trace | None = None,
        masks: Trace | None = None,
        shake: Shake | None = None,
        inner: bool | Collection[str] = True,
        wanted: Collection[str] | None = None,
        aliases: bool = True,
    ) -> None:
        """
        Args:
            statistics: The keys of the state that a forward pass may move.
            leader: The run whose values are adopted.
            known: A run whose arrays are likely to come again.
            masks: The run whose dropout masks are adopted.
            inner: Whether modules are tapped, or which. Of the others only the order is noted.
            wanted: The only borders to record, if the run is just for those.
        """
        self.trace = Trace()
        self._side = side
        self._pairing = pairing
        self._role = role
        self._leader = leader.values if leader else {}
        self._known = leader or known or Trace()
        # By shape. What one module gives is mostly what the next one takes.
        self._latest: dict[tuple[int, ...], Array] = {}
        self._shake = shake
        self._all_inner = inner is True
        self._tapped = {ROOT} if isinstance(inner, bool) else {ROOT, *inner}
        self._aliases = aliases and side.keeps_aliases
        self._masks = masks.values if masks else {}
        self._wanted = wanted
        # The innermost first: an observer before its quantizer.
        self._unplaced = sorted(statistics, key=lambda key: -layer_of(key).count("."))
        self._statistics = statistics
        self._weights = {id(each): key for key, each in side.tensors().items()}
        # For each open call: its path, its number, and (original, copy, version) of its inputs.
        self._stack: list[tuple[str, int, list[tuple[Any, Any, int]]]] = []
        self._open = contextlib.ExitStack()

    def close(self) -> None:
        self._open.close()

    def hooks(self, path: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
        def enter(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            given = self.enter(path, args, kwargs)
            plain = self._shake is None and self._wanted is None
            if plain and (stock := self._side.stock(module)) is not None:
                state = self._side.stock_state(module, stock, "@before")
                self.trace.stock_calls[self._stack[-1][:2]] = StockCall(
                    stock, module.training, state
                )
            return given

        def leave(module: Any, args: Any, output: Any) -> Any:
            if (call := self.trace.stock_calls.get(self._stack[-1][:2])) is not None:
                call.state |= self._side.stock_state(module, call.stock, "")
            return self.leave(path, output, self._side.dropout_rate(module))

        return enter, leave

    def enter(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self.trace.calls[path] = self.trace.calls.get(path, 0) + 1
        inputs: list[tuple[Any, Any, int]] = []
        caller = self._stack[-1][0] if self._stack else path
        self._stack.append((path, call, inputs))

        def visit(name: str, value: Any) -> Any:
            if not self._side.is_tensor(value):
                return value
            if not (self._side.epsilon(value) or self._side.level(value)):
                return value
            for original, copy, _ in inputs:
                if original is value:
                    return copy
            if self._pairing.is_transposed(self._weights.get(id(value), "")):
                self.trace.transposed_calls.add(path)
            copy = self._cross(path, numbered(name, call), value, caller, None)
            inputs.append((value, copy, self._side.version(copy)))
            return copy

        self.trace.epsilon = max(self.trace.epsilon, self._side.autocast_epsilon())
        given = map_inputs(visit, args, kwargs)
        if self._leader and self._wanted is None:
            self.trace.arguments[path] = given
        return given

    def leave(self, path: str, output: Any, dropout: float = 0.0) -> Any:
        _, call, inputs = self._stack.pop()
        for original, copy, version in inputs:
            if self._aliases and copy is not original and self._side.version(copy) != version:
                self._side.write_back(original, copy)
        if dropout and self._masks:
            output = self._with_leaders_mask(path, call, inputs[0][1], output, dropout)
        self._place_statistics(path)
        caller = self._stack[-1][0] if self._stack else LOSS

        def visit(name: str, value: Any) -> Any:
            if not self._side.is_tensor(value):
                return value
            return self._cross(path, numbered(name, call), value, None, caller)

        output = map_fields(visit, output)
        if path == ROOT:
            self._record_outputs(output, call)
        return output

    def _record_outputs(self, output: Any, call: int) -> None:
        """With those that cannot be adopted: numbers, arrays, and tensors inside other objects."""
        for name, value in leaves(output, self._side.is_tensor):
            key = f"{ROOT}/{numbered(name, call)}"
            self.trace.outputs.append(key)
            if key not in self.trace.entries:
                self.trace.entries[key] = Entry(key, ROOT, Phase.FORWARD)
                if self._side.is_tensor(value):
                    self._record(key, value)
                else:
                    self.trace.values[key] = value

    def _place_statistics(self, path: str) -> None:
        prefixes = ("",) if path == ROOT else (f"{path}.", f"{path}/")
        for key in [key for key in self._unplaced if key.startswith(prefixes)]:
            self._unplaced.remove(key)
            self.trace.entries[key] = Entry(key, layer_of(key), Phase.OBSERVE)

    def _cross(self, path: str, name: str, tensor: Any, maker: str | None, user: str | None) -> Any:
        """`maker` and `user` name the modules that give the value and its gradient, where that is
        not the module at `path`."""
        side = self._side
        self.trace.sizes[path] = max(self.trace.sizes.get(path, 0), math.prod(tensor.shape))
        self.trace.epsilon = max(self.trace.epsilon, side.epsilon(tensor))
        layer = self._pairing.site(self._role, path, name)
        if layer is None or not (self._all_inner or path in self._tapped):
            return tensor
        key = f"{layer}/{name}"
        replacement = self._meet(key, _entry(key, maker, Phase.FORWARD), tensor)
        if side.level(tensor) or (replacement is None and not side.needs_gradient(tensor)):
            return tensor
        # A copy, since the gradient of the tensor itself has its other uses in it.
        copy = tensor.clone()
        if replacement is not None:
            side.assign(copy, replacement)
        if side.needs_gradient(copy):
            entry = _entry(f"{key}.grad", user, Phase.BACKWARD)
            copy.register_hook(self._gradient_hook(f"{key}.grad", entry))
        return copy

    def _gradient_hook(self, key: str, entry: Entry) -> Callable[[Any], Any]:
        def hook(gradient: Any) -> Any:
            replacement = None if gradient is None else self._meet(key, entry, gradient)
            return gradient if replacement is None else self._side.from_array(replacement, gradient)

        return hook

    def _meet(self, key: str, entry: Entry, tensor: Any) -> Array | None:
        """Records a tensor, and gives the value to go on from if that is another."""
        passing = self._wanted is not None and key not in self._wanted
        own = self._side.peek(tensor) if passing else self._record(key, tensor)
        self.trace.entries.setdefault(key, entry)
        if self._role == LEADER:
            return None
        used = self._leader.get(key, self._leader.get(entry.key, own))
        used = shaped_like(used, own)
        if used.shape != own.shape:
            used = own
        elif used is not own and same(used, own):
            own = used
        if used is not own:
            self.trace.adopted[key] = used
        if self._shake is not None:
            used = self._shake(key, used)
        return None if used is own else used

    def _record(self, key: str, tensor: Any) -> Array:
        shape = tuple(tensor.shape)
        array = self._side.keep(tensor, self._known.values.get(key), self._latest.get(shape))
        self._latest[shape] = array
        turned = self._role == LEADER and layer_of(key) in self._pairing.transposed_calls
        self.trace.values[key] = array.T if turned and array.ndim == 2 else array
        self.trace.types[key] = self._side.narrow_type(tensor)
        self.trace.epsilon = max(self.trace.epsilon, self._side.epsilon(tensor))
        if self._side.epsilon(tensor) > FLOAT32_EPSILON:
            self.trace.coarse.add(key)
        if level := self._side.level(tensor):
            self.trace.levels[key] = level
        return array

    def _with_leaders_mask(self, path: str, call: int, x: Any, own: Any, rate: float) -> Any:
        """Dropout for sides with different generators, if the leader drops as many as it should."""
        y = self._masks.get(f"{path}/{numbered('output', call)}")
        if y is None or y.shape != tuple(x.shape) or rate >= 1:
            return own
        given = self._masks.get(f"{path}/{numbered('input', call)}")
        telling = (self._side.to_array(x) if given is None else given.reshape(y.shape)) != 0
        dropped, count = int((telling & (y == 0)).sum()), int(telling.sum())
        if abs(dropped - rate * count) > 6 * math.sqrt(count * rate * (1 - rate)) + 1:
            return own
        kept = y != 0
        gradient = self._masks.get(f"{path}/{numbered('input', call)}.grad")
        if gradient is not None:
            kept |= gradient != 0
        return x * self._side.from_array(np.where(kept, 1 / (1 - rate), 0), x)

    def loss(self, tensor: Any) -> None:
        self._record(LOSS_KEY, tensor)
        self.trace.entries[LOSS_KEY] = Entry(LOSS_KEY, LOSS, Phase.FORWARD)

    def backward(self, loss: Any) -> None:
        """From cleared gradients."""
        # The user's hook may change a gradient after ours has seen it.
        late = {
            key: tensor
            for key, tensor in self._side.tensors().items()
            if getattr(tensor, "_post_accumulate_grad_hooks", None)
        }
        self.watch_parameters(late)
        self._side.backward([loss])
        for key, tensor in late.items():
            self._parameter_hook(key)(tensor.grad)

    def watch_parameters(self, but: Collection[str] = ()) -> None:
        for key, tensor in self._side.tensors().items():
            if self._side.needs_gradient(tensor) and key not in but:
                self._open.callback(tensor.register_hook(self._parameter_hook(key)).remove)

    def _parameter_hook(self, key: str) -> Callable[[Any], Any]:
        def hook(gradient: Any) -> Any:
            if gradient is None:
                return None
            name = f"{key}.grad"
            own = self._side.keep(gradient, self._known.values.get(name))
            earlier = self.trace.gradients.get(key)
            self.trace.gradients[key] = own if earlier is None else earlier + own
            self.trace.types[name] = self._side.narrow_type(gradient) if earlier is None else None
            if self._role == FOLLOWER:
                self.trace.entries[name] = Entry(name, layer_of(key), Phase.BACKWARD)
            other = self._leader.get(name)
            if other is None or other is own or earlier is not None or other.shape != own.shape:
                return gradient
            return self._side.from_array(other, gradient)

        return hook

    def record_statistics(self) -> None:
        tensors = self._side.tensors()
        wanted = set(self._statistics)
        keys = self._pairing.state if self._role == LEADER else {key: key for key in wanted}
        state = {
            own: self._side.keep(tensors[own], self._known.values.get(key))
            for own, key in keys.items()
            if key in wanted and own in tensors
        }
        self.trace.values.update(self._pairing.as_follower(self._role, state))
        self.trace.types.update({keys[own]: self._side.narrow_type(tensors[own]) for own in state})

    def finish(self) -> Trace:
        gradients = self._pairing.as_follower(self._role, self.trace.gradients)
        self.trace.values.update({f"{key}.grad": array for key, array in gradients.items()})
        return self.trace


def _entry(key: str, author: str | None, phase: Phase) -> Entry:
    path = layer_of(key)
    if author is None or author == path:
        return Entry(key, path, phase)
    return Entry(f"{author}/{path.removeprefix(author + '.')}.{name_of(key)}", author, phase)
