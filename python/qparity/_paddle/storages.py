"""Which value each of a dygraph step's tensors holds at present."""

from __future__ import annotations

from typing import Any

from qparity._calls.arrays import same_bits
from qparity._paddle import tensors
from qparity._paddle.ops import Unset
from qparity._trace import Origin, Ref


def _address(tensor: Any) -> tuple[Any, ...]:
    # Paddle aborts if it is asked for the strides of some empty tensors.
    if not tensor._is_initialized():
        return (id(tensor),)
    return tensor.data_ptr(), tensor.element_size(), *tensor.shape, *tensor.get_strides()


def memory_of(tensor: Any) -> int:
    """The same for all the views of one tensor."""
    return int((tensor.data_ptr() or 0) - tensor._offset())


class Storages:
    def __init__(self) -> None:
        # By memory, then by a tensor's id, or by its address for one that Paddle has wrapped anew.
        self._values: dict[int, dict[Any, Ref]] = {}
        # While these live, no other tensor gets the id or the memory.
        self._pins: list[Any] = []
        # The ids of those that were there before the step, outside the model.
        self.constants: set[int] = set()
        # An optimizer is at work, which keeps its learning rate in a tensor.
        self.updating = False
        # Whether each operand is checked, so that its call can be held to it.
        self.careful = False
        # Whether a tensor that needs a gradient has come from an op that was not seen.
        self.blind = False

    def close(self) -> None:
        self._values, self._pins = {}, []

    def known(self, tensor: Any) -> Ref | None:
        values = self._values.get(memory_of(tensor), {})
        address = _address(tensor)
        return values.get((id(tensor), address)) or values.get(address)

    def ref(self, tensor: Any) -> Any:
        if not tensors.has_values(tensor):
            return Unset(tensors.dtype_of(tensor.dtype))
        if (ref := self.known(tensor)) is not None:
            return self.checked(tensor) if self.careful else ref
        self.blind |= not (tensor.stop_gradient or tensor.is_leaf)
        constant = id(tensor) in self.constants or (self.updating and tensor.size == 1)
        origin = Origin.FOREIGN if constant else Origin.OUTSIDE
        return self.bind(tensor, tensors.copy_of(tensor, origin))

    def checked(self, tensor: Any) -> Ref:
        """For a tensor that is compared: a write that no call shows must not go unnoticed."""
        now = tensors.copy_of(tensor, Origin.OUTSIDE)
        if not tensor.is_dense():
            return now
        ref = self.known(tensor)
        if ref is not None and same_bits(tensors.content(ref), tensors.content(now)):
            return ref
        self.blind |= ref is None and not (tensor.stop_gradient or tensor.is_leaf)
        return self.rewrite(tensor, now) if ref is not None else self.bind(tensor, now)

    def bind(self, tensor: Any, ref: Ref) -> Ref:
        values, address = self._values.setdefault(memory_of(tensor), {}), _address(tensor)
        values[id(tensor), address] = ref
        values.setdefault(address, ref)
        self._pins.append(tensor)
        return ref

    def forget(self, memory: int) -> None:
        self._values.pop(memory, None)

    def rewrite(self, tensor: Any, ref: Ref) -> Ref:
        """Its other views then hold values that no call has made."""
        self.forget(memory_of(tensor))
        return self.bind(tensor, ref)
