"""The layer and the user's line that a graph's node came from."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from qparity._aten.places import is_users
from qparity._keys import ROOT, escaped
from qparity._trace import Line

_FRAME = re.compile(r'File "(.+?)", line (\d+), in (\S+)')
_LOCAL = re.compile(r"[LG]\['\w+'\]|\bgetattr\(|\b_modules\b|\b_orig_mod\b")


@functools.cache
def _code_in(file: str) -> Any:
    return compile("", file, "exec")


def _package(file: str) -> str:
    roots = {os.path.dirname(module.__file__ or "") + os.sep: name for name, module in _packages()}
    return next((name for root, name in roots.items() if file.startswith(root)), "")


def _packages() -> list[tuple[str, Any]]:
    names = ("torch", "torchao", "brevitas")
    return [(name, sys.modules[name]) for name in names if name in sys.modules]


@functools.lru_cache(maxsize=4096)
def _line_in(stack: str) -> Line | None:
    for file, number, function in reversed(_FRAME.findall(stack)):
        if is_users(file, _package(file), function):
            return Line(_code_in(file), int(number))
    return None


def line_of(node: Any) -> Line | None:
    return _line_in(node.meta.get("stack_trace") or "")


def layer_of(node: Any, outer: str, modules: Mapping[str, Any]) -> str | None:
    """Dynamo's paths start from a variable of the compiled function, which ran in `outer`. None if
    the node does not say, or if what it says is no such module."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return None
    for source, kind in reversed(stack.values()):
        parts = re.findall(r"[^\s.,'\"\[\]()]+", _LOCAL.sub("", source))
        path = ".".join([outer] * (outer != ROOT) + list(map(escaped, parts))) or ROOT
        name = getattr(kind, "__name__", str(kind)).rpartition(".")[2]
        if type(modules.get(path)).__name__ == name:
            return path
    return None
