"""What a check needs of a trained or a deployed model."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from qparity._arrays import Array
from qparity._batch import Batch
from qparity._deployed.graph import Trace
from qparity._deployed.tracer import Listener


@dataclasses.dataclass
class Passes:
    """A runtime's optimizations."""

    names: Sequence[str]
    # The same model without some of them, and without any.
    without: Callable[[Sequence[str]], Runner]
    unoptimized: Callable[[], Runner]
    # How a user switches some off.
    setting: Callable[[Sequence[str]], str]


class Refusal(Exception):
    """A runtime does not take the batch, which says nothing about the model."""


class Runner(abc.ABC):
    # "reference" or "candidate"
    name: str
    # With its version, and the device.
    framework: str
    device = "cpu"
    # Whether it can go on from another side's values.
    follows = False

    def prepare(self, before_step: Callable[[Any, int], object] | None, step: int) -> list[str]:
        """Before each batch. Gives notes."""
        return []

    def signature(self) -> Callable[..., Any]:
        """A function that takes what the model takes."""
        return lambda *args, **kwargs: None

    @abc.abstractmethod
    def run(self, batch: Batch) -> dict[str, Array]:
        """As in production. Only this moves the model's state on to the next batch."""

    @abc.abstractmethod
    def trace(self, batch: Batch, listener: Listener | None, whole: bool) -> Trace: ...

    def moved_state(self) -> dict[str, Array]:
        """By key, the former content of the buffers that the last trace changed."""
        return {}

    def unread(self) -> set[str]:
        """The layers whose weights no whole trace has read."""
        return set()

    def passes(self, trained: Runner, batch: Batch) -> Passes | None:
        return None

    def settings(self) -> Iterator[tuple[str, Runner]]:
        """Words for each setting that makes some kernels exact, and the model under it."""
        return iter(())
