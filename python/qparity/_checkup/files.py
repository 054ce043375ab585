"""Keeps a model that believes itself at a much later step from touching the user's files."""

from __future__ import annotations

import builtins
import contextlib
import functools
import gc
import io
import os
import queue
import socket
import stat
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any
from unittest import mock

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Python's audit events. What another process or a new thread would do cannot be followed.
_REFUSED = {
    *(f"os.{each}" for each in ("remove", "rename", "rmdir", "mkdir", "truncate", "link")),
    *(f"os.{each}" for each in ("symlink", "chmod", "chown", "utime", "system", "exec", "fork")),
    *("os.posix_spawn", "subprocess.Popen", "shutil.rmtree", "sqlite3.connect"),
    *("_thread.start_new_thread", "_thread.start_joinable_thread"),
    *("socket.connect", "socket.sendto"),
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
_STREAMS = (
    *(("io", each) for each in ("TextIOWrapper", "BufferedWriter", "BufferedRandom", "FileIO")),
    *(("gzip", "GzipFile"), ("bz2", "BZ2File"), ("lzma", "LZMAFile")),
)
# These hand work to a process that already runs.
_TO_A_PROCESS = (
    ("multiprocessing.queues", "Queue", "put"),
    ("multiprocessing.connection", "Connection", "_send_bytes"),
    ("multiprocessing.pool", "Pool", "_check_running"),
)
# The user's other threads go on writing.
_thread = threading.local()
# It is given the Writes, the real function, and that one's arguments.
_Instead = Callable[..., Any]


class Writes:
    """The usual ways to write go nowhere, so that the step can end. Any other raises."""

    def __init__(self, scratch: int) -> None:
        # A descriptor that may be written to.
        self.scratch = scratch
        self.dropped: list[str] = []
        self.dropped_a_job = False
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


def _diverted(owner: Any, name: str, instead: _Instead) -> Any:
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


# Files that are already open


def _is_a_file(descriptor: int) -> bool:
    """The standard streams are the model's own logging, wherever they lead."""
    return descriptor > 2 and stat.S_ISREG(os.fstat(descriptor).st_mode)


def _is_written_to(stream: Any) -> bool:
    try:
        return bool(stream.writable()) and _is_a_file(stream.fileno())
    except (AttributeError, OSError, ValueError):
        # It is closed, detached, or only in memory.
        return False


def open_files() -> list[Any]:
    """Each layer of each that can be written to. A logger's is beyond the model's reach."""
    kinds = {getattr(sys.modules.get(module), name, None) for module, name in _STREAMS}
    return [each for each in gc.get_objects() if type(each) in kinds and _is_written_to(each)]


def _drop(_: Writes, __: Any, data: Any) -> int:
    return len(data) if isinstance(data, str) else memoryview(data).nbytes


def _os_write(writes: Writes, real: Any, descriptor: int, *args: Any) -> Any:
    return real(writes.scratch if _is_a_file(descriptor) else descriptor, *args)


@contextlib.contextmanager
def _sealed(stream: Any) -> Iterator[None]:
    ways: dict[str, _Instead] = dict.fromkeys(("flush", "truncate", "seek", "close"), _skip)
    ways |= {"write": _drop, "fileno": lambda writes, _: writes.scratch}
    # A csv.writer has its `write` already, so the text has to reach the next layer at once.
    holds_back = isinstance(stream, io.TextIOWrapper) and not stream.write_through
    with contextlib.ExitStack() as stack:
        if holds_back:
            stream.reconfigure(write_through=True)
            stack.callback(lambda: stream.closed or stream.reconfigure(write_through=False))
        for name, instead in ways.items():
            stack.enter_context(_diverted(stream, name, instead))
        yield


# Threads and processes that already run


def _drop_job(writes: Writes, *_: Any, **__: Any) -> None:
    writes.dropped_a_job = True


def _wait(writes: Writes, real: Any, *args: Any, **kwargs: Any) -> Any:
    if writes.dropped_a_job:
        writes.refuse("waiting for another thread's work")
    return real(*args, **kwargs)


def _run_here(_: Writes, __: Any, ___: Any, job: Any, /, *args: Any, **kwargs: Any) -> Any:
    future: futures.Future[Any] = futures.Future()
    try:
        future.set_result(job(*args, **kwargs))
    except Exception as error:
        future.set_exception(error)
    return future


def _refuse_sending(writes: Writes, *_: Any, **__: Any) -> None:
    writes.refuse("sending to another process")


def _ways() -> list[tuple[Any, str, _Instead]]:
    modules = sys.modules
    return [
        (builtins, "open", _open),
        (io, "open", _open),
        *((os, name, _skip) for name in _SKIPPED),
        *((os, name, _os_write) for name in ("write", "pwrite", "writev")),
        *((modules.get(module), name, _skip) for module, name in _NATIVE.items()),
        (modules.get("torch.serialization"), "_open_zipfile_writer", _torch_writer),
        (modules.get("h5py._hl.files"), "make_fid", _h5py_file),
        (queue.Queue, "put", _drop_job),
        (threading.Condition, "wait", _wait),
        (futures.ThreadPoolExecutor, "submit", _run_here),
        (futures.ProcessPoolExecutor, "submit", _run_here),
        *((socket.socket, name, _refuse_sending) for name in ("send", "sendall")),
        *(
            (getattr(modules.get(module), kind, None), name, _refuse_sending)
            for module, kind, name in _TO_A_PROCESS
        ),
    ]


@contextlib.contextmanager
def without_writes(files: list[Any]) -> Iterator[Writes]:
    """`files` are from open_files."""
    _listen()
    with tempfile.TemporaryFile() as scratch, contextlib.ExitStack() as stack:
        writes = Writes(scratch.fileno())
        for owner, name, instead in _ways():
            if hasattr(owner, name):
                stack.enter_context(_diverted(owner, name, instead))
        for each in filter(_is_written_to, files):
            each.flush()
            stack.enter_context(_sealed(each))
        stack.callback(setattr, _thread, "writes", None)
        _thread.writes = writes
        yield writes
