"""Runs one side's step, as often as lockstep asks."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from qparity._frameworks.side import Side
from qparity._keys import is_within, layer_of
from qparity._lockstep.snapshot import Snapshot
from qparity._shake import Shake


@dataclasses.dataclass
class Batch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any


def split_batch(batch: Any, forward: Callable[..., Any]) -> Batch:
    """A tuple or dict of inputs is spread over the arguments, unless forward takes it whole."""
    if isinstance(batch, (tuple, list)):
        if len(batch) not in (1, 2):
            raise ValueError(
                f"a batch has {len(batch)} parts; give (input, target), with several inputs as a "
                "tuple or a dict"
            )
        given, target = batch[0], batch[1] if len(batch) == 2 else None
    else:
        given, target = batch, None
    if isinstance(given, Mapping):
        spread, whole = Batch((), dict(given), target), Batch((dict(given),), {}, target)
    elif isinstance(given, (tuple, list)):
        spread, whole = Batch(tuple(given), {}, target), Batch((given,), {}, target)
    else:
        return Batch((given,), {}, target)
    try:
        inspect.signature(forward).bind(*spread.args, **spread.kwargs)
    except TypeError:
        return whole
    except ValueError:  # TorchScript has no signature to ask.
        pass
    return spread


def shake_state(side: Side, start: Snapshot, shake: Shake, paths: Collection[str] = ()) -> None:
    """Of the modules at `paths`, or of all."""
    elsewhere = {
        id(tensor)
        for key, tensor in (side.tensors() if paths else {}).items()
        if not any(is_within(layer_of(key), path) for path in paths)
    }
    for index, (tensor, array) in enumerate(start.tensors()):
        if id(tensor) in elsewhere:
            continue
        if side.epsilon(tensor) and (moved := shake(str(index), array)) is not array:
            # An expanded constant cannot be written to.
            with contextlib.suppress(RuntimeError):
                side.assign(tensor, moved)
