"""The user's line that a call belongs to, from Python's stack or from an op's record of it."""

from __future__ import annotations

import functools
import inspect
import os
import re
import sysconfig
import types
from typing import Any, NamedTuple

import paddle
from paddle.jit.dy2static.origin_info import global_origin_info_map

from qparity._trace import Line

_HERE = os.path.dirname(__file__) + os.sep
_QPARITY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PADDLE = os.path.dirname(paddle.__file__) + os.sep
_STANDARD = sysconfig.get_paths()["stdlib"] + os.sep
_FRAME = re.compile(r'\s*File "(.*)", line (\d+), in ')


class Frame(NamedTuple):
    file: str
    number: int


@functools.cache
def _is_users(file: str) -> bool | None:
    """None for a frame beyond which the stack says nothing of the call."""
    if file.startswith(_QPARITY):
        return False if file.startswith(_HERE) and not file.endswith("stepper.py") else None
    if file.startswith(_PADDLE):
        return None if file.endswith("program_translator.py") else "vision" in file[len(_PADDLE) :]
    return not (file.startswith(("<", _STANDARD)) and "-packages" not in file) or (
        file.startswith(("<ipython", "<stdin", "<string"))
    )


def users_line(frame: types.FrameType | None) -> Line | None:
    while frame is not None and (users := _is_users(frame.f_code.co_filename)) is not None:
        if users:
            return Line(frame.f_code, frame.f_lineno)
        frame = frame.f_back
    return None


def frames_of(callstack: list[str]) -> list[Frame]:
    """The innermost first, as far as they lie inside the model."""
    frames = []
    for found in filter(None, map(_FRAME.match, reversed(callstack))):
        if _is_users(found[1]) is None:
            break
        frames.append(_as_written(Frame(found[1], int(found[2]))))
    return frames


@functools.cache
def _code_in(file: str) -> types.CodeType:
    return compile("", file, "exec")


def line_among(frames: list[Frame]) -> Line | None:
    frame = next((each for each in frames if _is_users(each.file)), None)
    return None if frame is None else Line(_code_in(frame.file), frame.number)


def _as_written(frame: Frame) -> Frame:
    """Of a function that `to_static` has rewritten into a file of its own."""
    origin = global_origin_info_map.get(frame)
    return frame if origin is None else Frame(origin.location.filepath, origin.location.lineno)


def line_at(file: str, number: int) -> Line | None:
    return line_among([_as_written(Frame(file, number))])


def lies_in_forward(frame: Frame, module: Any) -> bool:
    for forward in (type(module).forward, module.forward) if module is not None else ():
        plain = inspect.unwrap(getattr(forward, "dygraph_function", forward))
        code = getattr(plain, "__code__", None)
        if code is not None and code.co_filename == frame.file:
            if code.co_firstlineno <= frame.number <= max(n or 0 for _, _, n in code.co_lines()):
                return True
    return False
