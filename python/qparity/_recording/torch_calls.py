"""A PyTorch follower's calls."""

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
from qparity._trace import OPTIMIZER, Place, Ref, Run


class _Deaf:
    """A dump holds neither the numbers that Python took nor those that were drawn."""

    def leaks(self, tensor: Any, place: Place) -> None:
        pass

    def counts(self, tensor: Any, place: Place) -> None:
        pass

    def drawing(self, generator: Any, device: Any) -> Drawn:
        return lambda call, noise: None


class TorchCalls:
    def __init__(self, side: Side, tally: Tally, known: set[Any] | None) -> None:
        self.run = Run()
        self._side, self._known = side, known
        state = side.tensors()
        self._state = set(map(side.memory, state.values()))
        self._places = Places({id(each): layer_of(key) for key, each in state.items()})
        self._storages = Storages(self.run, None)
        self._recorder = Recorder(self.run, self._places, self._storages, _Deaf(), tally, known)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            begin = optimizers.register_optimizer_step_pre_hook(lambda *_: self.enter(OPTIMIZER))
            stack.callback(begin.remove)
            end = optimizers.register_optimizer_step_post_hook(lambda *_: self.leave())
            stack.callback(end.remove)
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
        # As a call, so that what was held of it is kept, and the rest of its storage accounted for.
        self._side.assign(tensor, array)

    def masked(self, tensor: Any, factors: Array) -> Any:
        # A checkpoint counts the tensors that are saved within it.
        with torch.autograd.graph.saved_tensors_hooks(lambda each: each, lambda each: each):
            return tensor * self._side.from_array(factors, tensor)

    def complete(self) -> None:
        pass

    def close(self) -> None:
        self._storages.close()
        self.run.release()


def _is_plain(tensor: Any) -> bool:
    wrapped = tensors.is_wrapper(type(tensor)) or torch._C._functorch.is_functorch_wrapped_tensor(
        tensor
    )
    return not wrapped and tensors.is_dense(tensor)
