"""The calls of a step that a Recorder is around, in PyTorch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from qparity._arrays import Array
from qparity._aten import tensors
from qparity._aten.places import Places
from qparity._aten.points import Drawn
from qparity._aten.recorder import Recorder
from qparity._aten.storages import Storages
from qparity._calls.tally import Tally
from qparity._frameworks.side import Side
from qparity._keys import layer_of
from qparity._trace import ITEM, OPTIMIZER, Leak, Place, Point, Ref, Run


class _Leaks:
    """Notes where Python took numbers, which may come back as constants of later calls."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def leaks(self, tensor: Any, place: Place) -> None:
        if place.layer != OPTIMIZER and (tensor.numel() != 1 or tensor.is_floating_point()):
            self._run.leaks.append(leak_at(place, len(self._run.calls)))

    def counts(self, tensor: Any, place: Place) -> None:
        pass

    def drawing(self, generator: Any, device: Any) -> Drawn:
        return lambda call, noise: None


def leak_at(place: Place, time: int) -> Leak:
    return Leak(place, time, Point(place.layer, ITEM, True, place.phase, None, time))


class _AllKinds(set[Any]):
    def __contains__(self, kind: object) -> bool:
        return True


class TorchCalls:
    def __init__(self, side: Side, tally: Tally, known: set[Any] | None) -> None:
        self.run = Run()
        self._side, self._known = side, known
        state = side.tensors()
        self._state = set(map(side.memory, state.values()))
        self._places = Places({id(each): layer_of(key) for key, each in state.items()})
        self._storages = Storages(self.run, None)
        self._leaks = _Leaks(self.run)
        self._recorder = Recorder(self.run, self._places, self._storages, self._leaks, tally, known)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # Dynamo would trace them in a compiled optimizer.
            ours = torch.compiler.disable
            begin, end = ours(lambda *_: self.enter(OPTIMIZER)), ours(lambda *_: self.leave())
            stack.callback(optimizers.register_optimizer_step_pre_hook(begin).remove)
            stack.callback(optimizers.register_optimizer_step_post_hook(end).remove)
            stack.enter_context(self._recorder)
            yield
        if self._known is not None:
            self._known |= self._recorder.kinds

    def unseen(self) -> contextlib.AbstractContextManager[None]:
        return tensors.unseen()

    def enter(self, path: str) -> None:
        self._places.enter(path)

    def leave(self) -> None:
        self._places.leave()

    def in_hook_of(self, parameter: Any, gradient: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def ref(self, tensor: Any) -> Ref | None:
        if not _is_plain(tensor):
            return None
        with tensors.unseen():
            ref = self._storages.ref(tensor)
            self._storages.hold(tensor, ref.version)
        return ref

    def is_writable(self, tensor: Any) -> bool:
        ref = self.ref(tensor)
        made = ref is not None and ref.version.call is not None
        return made and not (
            tensors.repeats_elements(tensor) or self._side.memory(tensor) in self._state
        )

    def overwrite(self, tensor: Any, array: Array) -> None:
        with tensors.unseen():
            self._storages.ref(tensor)
            self._storages.overwrite(tensor, self._side.from_array(array, tensor))

    def now(self) -> float:
        return len(self.run.calls) - 0.5

    def masked(self, tensor: Any, factors: Array) -> Any:
        # A checkpoint counts the tensors that are saved within it.
        with torch.autograd.graph.saved_tensors_hooks(lambda each: each, lambda each: each):
            return tensor * self._side.from_array(factors, tensor)

    def complete(self) -> None:
        pass

    def close(self) -> None:
        self._storages.close()
        self.run.release()


class CallsToStore(TorchCalls):
    """A leader's. None is examined, and no tensor is held that the dump has anyway."""

    def __init__(self, side: Side) -> None:
        super().__init__(side, Tally(), _AllKinds())

    def ref(self, tensor: Any) -> Ref | None:
        if not _is_plain(tensor):
            return None
        with tensors.unseen():
            ref = self._storages.ref(tensor)
        return ref if ref.covers() else super().ref(tensor)


def _is_plain(tensor: Any) -> bool:
    wrapped = tensors.is_wrapper(type(tensor)) or torch._C._functorch.is_functorch_wrapped_tensor(
        tensor
    )
    return not wrapped and tensors.is_dense(tensor)
