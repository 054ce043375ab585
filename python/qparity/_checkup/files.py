"""Keeps a model that believes itself at a much later step from touching the user's files."""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Python's audit events. What another process or a new thread would do cannot be followed.
_REFUSED = {
    *(f"os.{each}" for each in ("remove", "rename", "rmdir", "mkdir", "truncate", "link")),
    *(f"os.{each}" for each in ("symlink", "chmod", "chown", "utime", "system", "exec", "fork")),
    *("os.posix_spawn", "subprocess.Popen", "shutil.rmtree", "sqlite3.connect"),
    *("_thread.start_new_thread", "_thread.start_joinable_thread"),
}
_SKIPPED = "mkdir", "remove", "unlink", "rename", "replace"
# These write from native code, of which no audit hook hears.
_NATIVE = {
    "safetensors": "serialize_file",
    "safetensors.numpy": "serialize_file",
    "safetensors.paddle": "serialize_file",
    "safetensors.torch": "serialize_file",
    "torch.jit": "save",
}
# The user's other threads go on writing.
_thread = threading.local()


class Writes:
    """The usual ways to write go nowhere, so that the step can end. Any other raises."""

    def __init__(self) -> None:
        self.dropped: list[str] = []
        self.refused = ""

    def refuse(self, what: str) -> None:
        self.refused = self.refused or what
        raise PermissionError(f"qparity allows no {what} in a trial of a later step")


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event != "open" and event not in _REFUSED:
        return
    writes: Writes | None = getattr(_thread, "writes", None)
    path = str(args[0]) if writes and args else ""
    if writes is None or path == os.devnull or "__pycache__" in path:
        return
    if event != "open":
        writes.refuse(event)
    elif not isinstance(args[0], int) and (args[2] & _WRITING or path in writes.dropped):
        writes.refuse(f"opening of {path}")


@functools.cache
def _listen() -> None:
    """An audit hook cannot be removed."""
    sys.addaudithook(_audit)


def _diverted(owner: Any, name: str, instead: Callable[..., Any]) -> Any:
    real = getattr(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        writes = getattr(_thread, "writes", None)
        return real(*args, **kwargs) if writes is None else instead(writes, real, *args, **kwargs)

    return mock.patch.object(owner, name, call)


def _open(writes: Writes, real: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if isinstance(file, int) or not set(mode) & set("wax") or kwargs.get("opener"):
        return real(file, mode, *args, **kwargs)
    writes.dropped.append(str(file))
    return real(os.devnull, mode.replace("x", "w"), *args, **kwargs)


def _skip(writes: Writes, _: Any, *args: Any, **__: Any) -> None:
    writes.dropped += [str(each) for each in args if isinstance(each, (str, os.PathLike))]


def _torch_writer(writes: Writes, real: Any, file: Any, *args: Any) -> Any:
    if isinstance(file, (str, os.PathLike)):
        writes.dropped.append(str(file))
        file = io.BytesIO()
    return real(file, *args)


def _h5py_file(writes: Writes, real: Any, name: Any, mode: str, *args: Any, **kwargs: Any) -> Any:
    if mode != "r":
        writes.refuse(f"opening of {os.fsdecode(name)}")
    return real(name, mode, *args, **kwargs)


@contextlib.contextmanager
def without_writes() -> Iterator[Writes]:
    _listen()
    ways: list[tuple[Any, str, Callable[..., Any]]] = [
        (builtins, "open", _open),
        (io, "open", _open),
        *((os, name, _skip) for name in _SKIPPED),
        *((sys.modules.get(module), name, _skip) for module, name in _NATIVE.items()),
        (sys.modules.get("torch.serialization"), "_open_zipfile_writer", _torch_writer),
        (sys.modules.get("h5py._hl.files"), "make_fid", _h5py_file),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, instead in ways:
            if hasattr(owner, name):
                stack.enter_context(_diverted(owner, name, instead))
        stack.callback(setattr, _thread, "writes", None)
        _thread.writes = writes = Writes()
        yield writes
