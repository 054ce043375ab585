"""Reads each buffer of Inductor's generated Python code, just after the kernel that wrote it.

Extra outputs or hooks would change the kernels. So the same kernels are called in the same order,
by a copy of that code which reports in between.
"""

from __future__ import annotations

import ast
import contextlib
import re
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

_REPORT = "_qparity_report"
_BUFFER = re.compile(r"buf\d+")
_NO_KERNEL = re.compile(r"empty_strided|reinterpret_tensor|alloc_from_pool|assert_")
_EXTERNAL = ("extern_kernels.", "torch.ops.", "aten.")


def is_external(kernel: str) -> bool:
    return kernel.startswith(_EXTERNAL)


def _buffers_in(tree: ast.AST) -> list[str]:
    names = (each.id for each in ast.walk(tree) if isinstance(each, ast.Name))
    return list(dict.fromkeys(filter(_BUFFER.fullmatch, names)))


def _kernel_code(statement: ast.stmt) -> tuple[str, str] | None:
    if not isinstance(statement, ast.Assign) or not isinstance(statement.value, ast.Call):
        return None
    texts = (each.value for each in statement.value.args if isinstance(each, ast.Constant))
    code = next((each for each in texts if isinstance(each, str) and "\n" in each), None)
    return (ast.unparse(statement.targets[0]), code.strip("\n")) if code else None


class Wrapper:
    def __init__(self, function: Any, source: str) -> None:
        self._function = function
        # By buffer: the kernel that wrote it.
        self.kernels: dict[str, str] = {}
        # Those that a later statement uses. A kernel need not really store any other.
        self.needed: set[str] = set()
        self.returned: set[str] = set()
        whole = ast.parse(source)
        # By kernel: the C++ or Triton code that it is compiled from.
        self.codes = dict(filter(None, map(_kernel_code, whole.body)))
        (tree,) = (
            each
            for each in ast.walk(whole)
            if isinstance(each, ast.FunctionDef) and each.name == function.__name__
        )
        tree.body = list(self._reporting(tree.body))
        module = ast.fix_missing_locations(ast.Module([tree], []))
        constants = compile(module, function.__code__.co_filename, "exec").co_consts
        self._code = next(each for each in constants if isinstance(each, types.CodeType))

    def _reporting(self, body: list[ast.stmt]) -> Iterator[ast.stmt]:
        for statement in body:
            if isinstance(statement, ast.With):
                statement.body = list(self._reporting(statement.body))
            yield statement
            value = getattr(statement, "value", None)
            if isinstance(statement, ast.Return):
                self.needed.update(_buffers_in(statement))
                outputs = getattr(value, "elts", ())
                self.returned = {each.id for each in outputs if isinstance(each, ast.Name)}
                continue
            if isinstance(value, ast.Subscript):
                kernel = self.kernels.get(ast.unparse(value.value), "")
            elif isinstance(value, ast.Call):
                kernel = ast.unparse(value.func).removesuffix(".run")
            else:
                continue
            if kernel and not _NO_KERNEL.search(kernel.partition("fused")[0]):
                used = _buffers_in(statement)
                self.needed.update(self.kernels.keys() & used)
                if new := [each for each in used if each not in self.kernels]:
                    self.kernels |= dict.fromkeys(new, kernel)
                    listed = ", ".join(f"{each}={each}" for each in new)
                    (report,) = ast.parse(f"{_REPORT}({listed})").body
                    yield ast.increment_lineno(report, statement.lineno - 1)

    @contextlib.contextmanager
    def reporting(self, report: Callable[..., None]) -> Iterator[None]:
        """`report` gets the buffers as keywords."""
        function, code = self._function, self._function.__code__
        with mock.patch.dict(function.__globals__, {_REPORT: report}):
            function.__code__ = self._code
            try:
                yield
            finally:
                function.__code__ = code
