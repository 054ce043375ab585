"""Which version each storage is at, and the content of those that will be needed later."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from qparity._aten.ops import facts_of
from qparity._aten.tensors import (
    HeldTensor,
    geometry_of,
    is_dense,
    ref_to,
    row_of,
    same_bits,
    torch_type,
    type_of,
)
from qparity._trace import Call, Held, Joint, Origin, Outside, Ref, Run, Version


class Storages:
    def __init__(self, run: Run, earlier: Run | None) -> None:
        self._held = run.held
        self._versions: dict[int, Version] = {}
        # While these live, no other storage or tensor gets the address.
        self._pins: dict[int, Any] = {}
        self._weak_references: dict[int, int] = {}
        self._live = run.live
        # The sides may write to one tensor, such as a global workspace.
        self._theirs = earlier.live if earlier else {}
        # Those that NumPy can write to behind our back.
        self._exposed: set[int] = set()
        # Whether compiled code may write to any of them unseen.
        self.all_exposed = False
        # Those that were there before the step, outside the model.
        self.constants: set[int] = set()
        self._outside = run.outside
        # Those that serve as scratch space.
        self._resized: set[int] = set()

    def close(self) -> None:
        while self._weak_references:
            torch.UntypedStorage._free_weak_ref(self._weak_references.popitem()[1])
        self._pins.clear()

    def address(self, tensor: Any) -> int:
        if not is_dense(tensor):
            self._pins[tensor._cdata] = tensor
            return int(tensor._cdata)
        storage = tensor.untyped_storage()
        if (address := storage._cdata) not in self._weak_references:
            # Not a StorageWeakRef, whose finalizer may swallow a Ctrl-C.
            self._weak_references[address] = storage._weak_ref()
            if self.all_exposed or not storage.resizable():
                self._exposed.add(address)
        return int(address)

    def version_of(self, tensor: Any) -> Version | None:
        return self._versions.get(self.address(tensor))

    def ref(self, tensor: Any, read: bool = True) -> Ref:
        """Without `read`, its values do not matter."""
        address = self.address(tensor)
        version = self._versions.get(address)
        if version is None and address in self.constants and address not in self._exposed:
            return self.restart(tensor, Origin.FOREIGN)
        if version is None or not self._is_current(version, address, tensor, read):
            return self.restart(tensor, Origin.OUTSIDE)
        return ref_to(tensor, version)

    def _is_current(self, version: Version, address: int, tensor: Any, read: bool) -> bool:
        if not is_dense(tensor):
            return True
        if version.size != tensor.untyped_storage().nbytes() // version.dtype.itemsize:
            version.touched = True
            return False
        if address in self._exposed and version.held is not None:
            return same_bits(version.held.flat, row_of(tensor, torch_type(version.dtype)))
        # An extension fills an empty tensor without a call.
        return not (read and version.call is not None and facts_of(version.call.op).is_empty)

    def advance(self, tensor: Any, call: Call | None) -> Ref:
        """To a new version."""
        address = self.address(tensor)
        dense = is_dense(tensor)
        size = tensor.untyped_storage().nbytes() // tensor.dtype.itemsize if dense else 0
        version = self._versions[address] = Version(type_of(tensor.dtype), size, call)
        if not tensor.is_cpu:
            version.device = str(tensor.device)
        ref = Ref(version, version.dtype, geometry_of(tensor) if dense else None)
        if address in self._exposed:
            self.hold(tensor, version)
        return ref

    def restart(self, tensor: Any, origin: Origin) -> Ref:
        """To a version that stands as it is, whatever led to it."""
        new = self.version_of(tensor) is None and self.address(tensor) not in self._resized
        ref = self.advance(tensor, None)
        ref.version.origin = origin
        self.hold(tensor, ref.version)
        if new and origin in (Origin.OUTSIDE, Origin.FOREIGN) and is_dense(tensor):
            self._outside[self.address(tensor)] = Outside(tensor.untyped_storage(), ref.version)
        return ref

    def receive(self, tensor: Any, joint: Joint) -> None:
        """After a collective has filled it."""
        self.restart(tensor, Origin.OUTSIDE).version.joint = joint
        self._outside.pop(self.address(tensor), None)

    def before_resize(self, storage: Any) -> None:
        """No call shows it. FSDP frees its gathered weights in this way."""
        self._protect(storage._cdata)
        self._outside.pop(storage._cdata, None)
        self._resized.add(storage._cdata)

    def written(self) -> set[int]:
        """The addresses of the storages that calls have made or changed."""
        return {address for address, version in self._versions.items() if version.call is not None}

    def follow(self, tensor: Any) -> None:
        """If it lies outside the model, it is to be compared at the end of the step."""
        if (outside := self._outside.get(self.address(tensor))) is not None:
            outside.tensor = tensor

    def frozen(self, tensor: Any) -> Ref:
        ref = self.ref(tensor)
        version = ref.version
        self.hold(tensor, version)
        version.touched = True
        frozen = Version(version.dtype, version.size, None, Origin.FROZEN, version.held)
        frozen.previous, frozen.device = version, version.device
        return dataclasses.replace(ref, version=frozen)

    def hold(self, tensor: Any, version: Version) -> None:
        if version.held is not None:
            return
        if not is_dense(tensor):
            version.held = self._keep(tensor.detach().clone())
            return
        address, flat = self.address(tensor), row_of(tensor, torch_type(version.dtype))
        if address in self._exposed:
            version.held = self._keep(flat.clone())
            return
        live = self._live.get(address)
        if live is None or live.flat.dtype != flat.dtype or live.flat.shape != flat.shape:
            if live is not None:
                self.protect(tensor)
            live = self._live[address] = self._keep(flat)
        version.held = live

    def _keep(self, flat: Any) -> Held:
        self._held.append(HeldTensor(flat))
        return self._held[-1]

    def share(self, tensor: Any, version: Version, held: Held) -> None:
        """Holds the other side's equal content, and not one more copy of it."""
        if not version.observed and (version.call is not None or not version.touched):
            own = self._live.pop(self.address(tensor), None)
            if own is not None and self.address(tensor) not in self._theirs:
                own.flat = held.flat
            version.held = held

    def protect(self, tensor: Any) -> None:
        """Before it is written to."""
        self._protect(self.address(tensor))

    def _protect(self, address: int) -> None:
        for live in (self._live, self._theirs):
            if (held := live.pop(address, None)) is not None:
                held.flat = held.flat.clone()

    def expose(self, tensor: Any, read: bool = True) -> None:
        version = self.ref(tensor).version
        version.touched |= read
        self.hold(tensor, version)
        self.protect(tensor)
        self._exposed.add(self.address(tensor))

    def overwrite(self, tensor: Any, value: Any) -> None:
        """Within its present version."""
        address = self.address(tensor)
        row_of(tensor, tensor.dtype).as_strided(*geometry_of(tensor)[:3]).copy_(
            value.conj() if tensor.is_conj() else value
        )
        version = self._versions[address]
        if address not in self._live:
            version.held = None
            self.hold(tensor, version)
