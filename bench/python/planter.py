"""A wrong kernel underneath a check. It knows nothing of qparity."""

import collections
import dataclasses
import os
import re
import traceback
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_NOT_THE_USERS = re.compile(r"/(torch|torchao|qparity)/|/python3\.\d+/\w+\.py|planter\.py")


@dataclasses.dataclass(frozen=True)
class Target:
    op: str
    # Which of the step's calls of that op, from 0. None is each of them.
    number: int | None = None


class Planter(TorchDispatchMode):  # type: ignore[misc]
    """The kernel works in float64, is off by `error`, and rounds once."""

    def __init__(self, wrong: Any, sound: Any, target: Target, error: float) -> None:
        super().__init__()
        self._target, self._error = target, error
        self._on, self._count = False, 0
        # Whether the error has outlived the rounding in any element.
        self.changed = False
        self._hooks = [
            model.register_forward_pre_hook(lambda *_, on=on: setattr(self, "_on", on))
            for model, on in ((wrong, True), (sound, False))
        ]

    def __exit__(self, *details: Any) -> None:
        for hook in self._hooks:
            hook.remove()
        super().__exit__(*details)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._on or str(op.overloadpacket) != self._target.op:
            return op(*args, **kwargs)
        self._count += 1
        if self._target.number not in (None, self._count - 1):
            return op(*args, **kwargs)
        wide_args, wide_kwargs = tree_map_only(torch.Tensor, _widened, (args, kwargs))
        try:
            exact = first_float(op(*wide_args, **wide_kwargs))
        except RuntimeError:  # It has no kernel for float64.
            exact = None
        result = op(*args, **kwargs)
        if (own := first_float(result)) is not None:
            exact = own.double() if exact is None else exact.double()
            wrong = (exact * (1 + self._error)).to(own.dtype)
            self.changed |= not torch.equal(wrong.nan_to_num(), exact.to(own.dtype).nan_to_num())
            own.data.copy_(wrong)
        return result


def _widened(tensor: Any) -> Any:
    return tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)


def first_float(result: Any) -> Any:
    floats = (t for t in tree_leaves(result) if torch.is_tensor(t) and t.is_floating_point())
    return next(floats, None)


class Lister(TorchDispatchMode):  # type: ignore[misc]
    """Finds the distinct calls of a step, each with its line. Anomaly mode must be on, which keeps
    the stack of a backward call's forward call."""

    def __init__(self, outside: str) -> None:
        """Lines of the file `outside` are no part of the model."""
        super().__init__()
        self._outside = outside
        self._counts: collections.Counter[str] = collections.Counter()
        # By op, line, whether it is in the backward pass, and the type of its result.
        self.targets: dict[tuple[str, str | None, bool, Any], Target] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs or {})), str(op.overloadpacket)
        self._counts[name] += 1
        own = first_float(result)
        moves = op.is_view or torch.Tag.inplace_view in op.tags or name == "aten._unsafe_view"
        if own is not None and not moves and "empty" not in name:
            node = torch._C._current_autograd_node()
            stack = (
                traceback.format_stack() if node is None else node.metadata.get("traceback_", [])
            )
            key = name, self._line(stack), node is not None, own.dtype
            self.targets.setdefault(key, Target(name, self._counts[name] - 1))
        return result

    def _line(self, stack: Iterable[str]) -> str | None:
        for file, number in re.findall(r'File "(.+?)", line (\d+)', "".join(stack))[::-1]:
            if not _NOT_THE_USERS.search(file):
                return None if file == self._outside else f"{os.path.basename(file)}:{number}"
        return None
