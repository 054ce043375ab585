"""The ways out of a model that without_writes cannot close, since they run in native code."""

from __future__ import annotations

import collections
import mmap
import queue
import tarfile
import threading
import zipfile
from typing import Any

import numpy as np

from qparity._checkup.surroundings import Surroundings
from qparity._checkup.trainee import Trainee
from qparity._reach import is_users

# A queue.Queue is not among them: what is put there goes nowhere.
_MAILBOXES = (
    *(queue.SimpleQueue, collections.deque, list),
    *(threading.Event, threading.Condition, threading.Semaphore),
)


def open_outlet(trainee: Trainee) -> str:
    """Words for one, or nothing."""
    recipe, modules = trainee.recipe, list(trainee.side.modules().values())
    roots = [*modules, *map(vars, modules), trainee.optimizer]
    own = Surroundings([*roots, recipe.loss, recipe.step, recipe.before_step]).values
    if stores := list(filter(_is_a_store, own)):
        return f"an open {type(stores[0]).__module__}.{type(stores[0]).__name__}"
    reached = set(map(id, own))
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            if not reached.isdisjoint(map(id, _watched_by(thread, trainee))):
                return f"the thread {thread.name}"
    return ""


def _watched_by(thread: threading.Thread, trainee: Trainee) -> list[Any]:
    """Where the user's code in it may find work."""
    target, *given = (vars(thread).get(name) for name in ("_target", "_args", "_kwargs"))
    values = Surroundings([thread, target, *given]).values
    kinds = (*_MAILBOXES, trainee.framework.module_type)
    owners = [thread, getattr(target, "__self__", thread)]
    return [
        *(each for each in values if issubclass(type(each), kinds)),
        *(each for each in owners if is_users(str(type(each).__module__))),
    ]


def _is_a_store(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, np.memmap):
        return bool(value.flags.writeable) and value.mode != "c"
    if issubclass(kind, mmap.mmap):
        return not value.closed and not memoryview(value).readonly
    # An archive would list what it was given, though the bytes went nowhere.
    if issubclass(kind, zipfile.ZipFile):
        return value.fp is not None and value.mode != "r"
    if issubclass(kind, tarfile.TarFile):
        return not value.closed and value.mode != "r"
    if str(kind.__module__).startswith("h5py._hl"):
        return bool(getattr(value, "id", None)) and value.file.mode != "r"
    return kind.__module__ == "sqlite3" and kind.__name__ in ("Connection", "Cursor")
