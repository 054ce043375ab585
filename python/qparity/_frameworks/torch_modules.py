"""Comes between PyTorch and the calls of a model's modules. Hooks would cost several times as much,
keep some modules off their fused path, and not see a call that an exception ends."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from qparity._frameworks.side import Visitor

# By the id of a module: who watches it and its path there, the outermost first. Two recorders may
# end in any order, so they share one patch.
_watched: dict[int, list[tuple[Visitor, str]]] = {}
_unpatched: list[Any] = []


def _call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not (visitors := _watched.get(id(module))):
        return _unpatched[0](module, *args, **kwargs)
    for visitor, path in visitors:
        args, kwargs = visitor.enter(path, module, args, kwargs)
    try:
        output = _unpatched[0](module, *args, **kwargs)
    except BaseException:
        for visitor, _ in visitors:
            visitor.unwind()
        raise
    for visitor, path in reversed(visitors):
        output = visitor.leave(path, module, output)
    return output


@contextlib.contextmanager
def visiting(modules: dict[str, Any], visitor: Visitor) -> Iterator[None]:
    own = {id(m): path for path, m in modules.items() if not isinstance(m, torch.jit.ScriptModule)}
    if not _watched and torch.nn.Module._call_impl is not _call:
        _unpatched[:] = [torch.nn.Module._call_impl]
        torch.nn.Module._call_impl = _call
    for identity, path in own.items():
        _watched[identity] = [*_watched.get(identity, ()), (visitor, path)]
    try:
        yield
    finally:
        for identity in own:
            if others := [each for each in _watched.pop(identity) if each[0] is not visitor]:
                _watched[identity] = others
        if not _watched:
            torch.nn.Module._call_impl = _unpatched[0]
