"""Turns a batch into a model's arguments and its target."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any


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
