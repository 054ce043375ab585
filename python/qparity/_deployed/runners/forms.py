"""How far a model has come from its training."""

from __future__ import annotations

import collections
import enum

from qparity._frameworks.side import Side


class Form(enum.IntEnum):
    TRAINED = 0
    # Its weights are stored as integers or merged, and its ops are those of any model.
    CONVERTED = 1
    # It has ops that only a deployed model has.
    INTEGER_KERNELS = 2
    RUNTIME = 3


def _matrices(side: Side) -> collections.Counter[tuple[int, ...]]:
    shapes = (tuple(each.shape) for each in side.root.parameters())
    return collections.Counter(tuple(sorted(each[:2])) for each in shapes if len(each) > 1)


def holds_merged_adapters(trained: Side, other: Side) -> bool:
    """Whether the other lacks pairs of thin matrices that fit one of its weights, or says that it
    has merged them."""
    flags = [
        any(getattr(each, "merged", None) is True for each in side.modules().values())
        for side in (trained, other)
    ]
    own, theirs = _matrices(trained), _matrices(other)
    thin = own - theirs
    fitting = (
        (a[0] == b[0] and (a != b or thin[a] > 1) and tuple(sorted((a[1], b[1]))) in theirs)
        for a in thin
        for b in thin
    )
    return flags == [False, True] or (not theirs - own and any(fitting))
