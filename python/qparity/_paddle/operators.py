"""The op that a dygraph call comes to. Operators such as `x * 2` are written in C++, and reach
their kernels without passing through Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from qparity._paddle import ops, tensors
from qparity._paddle.ops import Op, op_named

# Gives the op and its arguments, for those of a call.
Form = Callable[[tuple[Any, ...]], tuple[Op, tuple[Any, ...]]]

_BINARY = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide"},
    **{"floordiv": "floor_divide", "mod": "remainder", "pow": "pow", "matmul": "matmul"},
}
_COMPARISONS = {
    **{"lt": "less_than", "le": "less_equal", "gt": "greater_than", "ge": "greater_equal"},
    **{"eq": "equal", "ne": "not_equal"},
}
# With a number, these are one op: its factor and its bias.
_SCALINGS: dict[str, Callable[[float], tuple[float, float]]] = {
    **dict.fromkeys(("__add__", "__radd__"), lambda number: (1.0, number)),
    **dict.fromkeys(("__mul__", "__rmul__"), lambda number: (number, 0.0)),
    "__sub__": lambda number: (1.0, -number),
    "__rsub__": lambda number: (-1.0, number),
    "__truediv__": lambda number: (1 / number, 0.0),
}
_INDEXING = {"_getitem_dygraph": "slice", "_setitem_dygraph": "set_value_"}
_SCALE = op_named("scale")
# The op that is given a tensor and its new value.
STORE = Op("assign_out_", lambda target, value: value, "store")


def as_it_is(op: Op) -> Form:
    if op.name == "assign_out_":
        return lambda args: (STORE, args[1::-1])
    if op.name in ("assign", "share_data"):
        return lambda args: (ops.MOVE, args[:1])
    return lambda args: (op, args)


def _operator(method: str, name: str) -> Form:
    own = Op(name, getattr(paddle.Tensor, method), method)
    between_tensors = method in ("__add__", "__sub__", "__mul__", "__truediv__", "__matmul__")
    kernel = op_named(name) if between_tensors else own

    def form(args: tuple[Any, ...]) -> tuple[Op, tuple[Any, ...]]:
        x, y = args[:2]
        if tensors.is_tensor(y) and y.dtype == x.dtype and tensors.dtype_of(x.dtype).eps:
            return kernel, (*args, False, False) if method == "__matmul__" else args
        if method in _SCALINGS and type(y) in (int, float) and tensors.dtype_of(x.dtype).eps:
            if y or method != "__truediv__":
                return _SCALE, (x, *_SCALINGS[method](float(y)), True)
        return own, args

    return form


def _indexed(method: Any, x: Any, several: bool, index: Any, *value: Any) -> Any:
    result = method(x, tuple(index) if several else index, *value)
    return x if value else result


def _indexing(name: str, method: str) -> Form:
    """A tuple of indices means something else than a list, and a Call has only tuples."""
    op = Op(name, functools.partial(_indexed, getattr(paddle.Tensor, method)), method)
    return lambda args: (op, (args[0], isinstance(args[1], tuple), *args[1:]))


def _forms() -> Iterator[tuple[str, Form]]:
    names = {f"__{key}__": name for key, name in (_BINARY | _COMPARISONS).items()}
    names |= {f"__r{key}__": name for key, name in _BINARY.items()}
    # Older releases lack some.
    has = functools.partial(hasattr, paddle.Tensor)
    for method in filter(has, names):
        yield method, _operator(method, names[method])
    for method in filter(has, _INDEXING):
        yield method, _indexing(_INDEXING[method], method)
    for method in filter(has, ("clone", "contiguous", "_copy_to")):
        yield method, lambda args: (ops.MOVE, args[:1])
    for method in filter(has, ("copy_", "set_tensor")):
        yield method, lambda args: (STORE, args[:2])


# By the name of the tensor's method.
FORMS = dict(_forms())
