"""What work of ours has to know of a CUDA device."""

from __future__ import annotations

import contextlib
import re
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from qparity._aten.ops import by_name, facts_of, tensors_in

# Their kernels assert on an operand's values, such as an index or a probability.
_ASSERTING = re.compile(
    r"index|gather|scatter|embedding|^take|^put|unpool|nll_loss|margin_loss|multinomial"
    r"|^bernoulli|^poisson|^binary_cross_entropy$|^_assert_async|^repeat_interleave"
)


def refuse_like_a_cpu(op: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Before a call on values that we have changed. Where a CPU's kernel raises an error, a GPU's
    fails an assertion, after which the process can no longer use the device."""
    if not isinstance(op, torch._ops.OpOverload) or not _ASSERTING.search(facts_of(op).short):
        return
    if op.namespace == "aten" and any(t.is_cuda for t in tensors_in([args, [*kwargs.values()]])):
        named = facts_of(op).named(args, kwargs)
        named = _pytree.tree_map_only(torch.Tensor, lambda each: each.to("cpu", copy=True), named)
        with contextlib.suppress(NotImplementedError), torch.random.fork_rng([]):
            by_name(op, {key: each for key, each in named.items() if key != "generator"})


class RefusingLikeACpu(TorchDispatchMode):  # type: ignore[misc]
    """The same for the user's code."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not types:
            refuse_like_a_cpu(op, args, kwargs or {})
        return op(*args, **(kwargs or {}))
