"""Makes a recorded call again, on other values."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from qparity import _types
from qparity._aten import choices, cuda, fused, grouped, nearest, tensors, widen
from qparity._aten.ops import facts_of, results_in
from qparity._aten.tensors import torch_type
from qparity._aten.widen import wide_type
from qparity._trace import Call, Ref, Unreplayable, Version
from qparity._types import Device, DType, epsilon_of

Apply = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
# What PyTorch raises for operands that an op does not take.
_REFUSALS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError)
_CASTS = ("aten._to_copy", "aten.copy_")
# They round nothing.
_MOVES = (*_CASTS, "aten.clone", "aten.cat", "aten.clamp", "aten.clamp_", "aten.where")
# The second reads and writes the first's scratch space, and in a wider type beyond its end.
_BOUND_TO_THEIR_TYPE = ("aten._cudnn_rnn", "aten._cudnn_rnn_backward")
# Adding one of these in float32 is a way to round to integers.
_MAGIC = frozenset({2.0**23, 1.5 * 2.0**23})


def is_move(call: Call) -> bool:
    """Whether its result is its operand, to the place of each element, once both are widened."""
    if call.name not in ("aten._to_copy", "aten.clone") or call.quantizes or not call.made:
        return False
    given, made = call.args[0], call.made[0][1]
    if not isinstance(given, Ref) or given.geometry is None or given.geometry != made.geometry:
        return False
    if not given.covers() or not made.covers():
        return False
    return given.dtype == made.dtype or (
        _types.wide_type(given.dtype) == _types.wide_type(made.dtype) and made.dtype.itemsize > 1
    )


def _is_taken_back(addition: Call, readers: list[Call]) -> bool:
    """Whether it is (x + c) - c, with a c that was made so large that it pushes x's digits out."""
    taken = (each.args[1] for each in readers if each.name == "aten.sub")
    shifts = [c.version for c in taken if isinstance(c, Ref) and c.version in addition.reads]
    makers = [each.call for each in shifts if each.call is not None]
    return any(c.name == "aten.mul" and max(c.numbers(), default=0) >= 2**12 for c in makers)


def mark_quantizing_casts(calls: list[Call]) -> None:
    """A cast down and back up is a quantizer, unless arithmetic works in that type."""
    readers: dict[Version, list[Call]] = {}
    working = set()
    for call in calls:
        for version in call.reads:
            readers.setdefault(version, []).append(call)
        if call.reads and call.name not in _MOVES:
            made = [version.dtype for version in call.outputs]
            working |= {(layer, dtype) for dtype in made for layer in (call.place.layer, None)}
    for call in calls:
        if call.name in ("aten.add", "aten.add_") and not _MAGIC.isdisjoint(call.numbers()):
            call.quantizes = call.outputs[0].dtype.name == "float32"
        elif call.name == "aten.add" and _is_taken_back(call, readers.get(call.outputs[0], [])):
            call.quantizes = True
        source = call.args[call.name == "aten.copy_"] if call.name in _CASTS else None
        if not isinstance(source, Ref) or not source.dtype.is_floating_point or not call.outputs:
            continue
        narrow = call.outputs[0].dtype
        if epsilon_of(narrow) <= epsilon_of(source.dtype):
            continue
        ends, waiting = [], [call.outputs[0]]
        while waiting:
            for reader in readers.get(waiting.pop(), ()):
                if reader.name in _MOVES and reader.outputs[0].dtype == narrow:
                    waiting += reader.outputs
                elif reader.place.phase == call.place.phase:
                    ends.append(reader)
        # Where other layers work in the type, it has to come back within this one.
        here = all(each.place.layer == call.place.layer for each in ends)
        call.quantizes = (
            bool(ends)
            and all(each.name in _CASTS for each in ends)
            and (call.place.layer if here else None, narrow) not in working
        )


def in_float64(call: Call, flats: Mapping[Version, Any]) -> list[Any]:
    """Gives a row for each of the call's outputs. An op that cannot work in float64 does so in
    float32 or in its own types, and the call is then marked as opaque."""
    retyped = call.name.startswith("aten.") and call.name not in _BOUND_TO_THEIR_TYPE
    if not call.opaque and retyped:
        with contextlib.suppress(*_REFUSALS):
            apply: Apply = as_decomposed if call.faces_a_graph else _widely
            if fused.knows(call.op):
                shapes = {index: ref.geometry.shape for index, ref in call.made if ref.geometry}
                apply = functools.partial(fused.results, shapes)
            return _rounded(call, _evaluate(call, flats, wide_type, apply))
    call.opaque = True
    for cast in (_single_type, _own_type) if retyped else (_own_type,):
        with contextlib.suppress(*_REFUSALS):
            results = _evaluate(call, flats, cast, plainly)
            return [each.to(wide_type(each.dtype)) for each in results]
    raise Unreplayable(call.name)


def in_own_types(call: Call, flats: Mapping[Version, Any], apply: Apply) -> list[Any]:
    return _evaluate(call, flats, _own_type, apply)


def as_it_was(call: Call, flats: Mapping[Version, Any]) -> list[Any]:
    try:
        return in_own_types(call, flats, plainly)
    except _REFUSALS as error:
        raise Unreplayable(call.name) from error


def _own_type(dtype: Any) -> Any:
    return dtype


def _single_type(dtype: Any) -> Any:
    return torch.float32 if dtype.is_floating_point else dtype


def plainly(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)


def as_decomposed(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    resized = nearest.resized(op, args, kwargs)
    return _widely(op, args, kwargs) if resized is None else resized


def _widely(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if facts_of(op).short == "_grouped_mm":
        return grouped.multiply(facts_of(op).named(args, kwargs))
    # The kernels that work with a gradient scaler take its tensors in float32 only.
    if facts_of(op).short == "_amp_foreach_non_finite_check_and_unscale_":
        gradients, found_infinity, inverse_scale = args
        for each in gradients:
            found_infinity.masked_fill_(~each.mul_(inverse_scale).isfinite().all(), 1)
        return None
    for name in ("grad_scale", "found_inf"):
        if kwargs.get(name) is not None:
            kwargs[name] = kwargs[name].float()
    return widen.call(op, args, kwargs, choices.steadily)


def _rounded(call: Call, results: list[Any]) -> list[Any]:
    for index, version in enumerate(call.outputs):
        if call.quantizes or (version.dtype.is_floating_point and version.dtype.itemsize == 1):
            # Through float32, which puts a value that misses a tie by 1e-16 on it.
            results[index] = results[index].float().to(torch_type(version.dtype)).double()
    return results


def _evaluate(
    call: Call, flats: Mapping[Version, Any], change: Callable[[Any], Any], apply: Apply
) -> list[Any]:
    def cast(dtype: DType) -> Any:
        return change(torch_type(dtype))

    rows = {version: flat.to(cast(version.dtype)) for version, flat in flats.items()}
    types: dict[Version, DType] = {}
    resized: dict[int, Any] = {}

    def row(version: Version) -> Any:
        if version not in rows:
            rows[version] = torch.zeros(
                version.size, dtype=cast(version.dtype), device=version.device
            )
        return rows[version]

    for before, after in call.written:
        version = before.version
        if before.geometry != after.geometry or version.size != after.version.size:
            resized[id(before)] = tensors.view(row(version), before).clone()
        elif version not in types:
            types[version] = after.version.dtype
            changed = tensors.reinterpreted(row(version), version.dtype, types[version])
            rows[version] = changed.clone()

    def operand(value: Any) -> Any:
        if isinstance(value, Ref):
            if id(value) in resized:
                return resized[id(value)]
            found = tensors.view(row(value.version), value, types.get(value.version))
            # Floats that were put together from bits, whose row is one of integers.
            if value.dtype.is_float and not value.version.dtype.is_float:
                if value.dtype.itemsize > 1 and not call.written:
                    return found.to(cast(value.dtype))
            return found
        if isinstance(value, Device):
            return torch.device(value)
        if isinstance(value, tensors.Handle):
            return value.target
        return cast(value) if isinstance(value, DType) else value

    outputs: dict[Version, Any] = {}
    if not facts_of(call.op).is_empty:
        args, kwargs = call.mapped(operand)
        cuda.refuse_like_a_cpu(call.op, args, kwargs)
        results = results_in(apply(call.op, args, kwargs))
        for index, ref in call.made:
            if results[index] is not fused.SCRATCH:
                _store(outputs, ref, results[index], cast(ref.dtype))
    for before, after in call.written:
        if id(before) in resized:
            _store(outputs, after, resized[id(before)], cast(after.dtype))
        else:
            outputs[after.version] = rows[before.version]
    rows |= outputs
    return [row(version) for version in call.outputs]


def _store(outputs: dict[Version, Any], ref: Ref, tensor: Any, dtype: Any) -> None:
    """In the layout that the recorded result had, which later calls count on."""
    version = ref.version
    if ref.geometry is None:
        outputs[version] = tensor
        return
    if tensor is None or tensor.shape != ref.geometry.shape:
        raise ValueError("the result has another shape than it had")
    if ref.covers() and tensor.dtype == dtype and tensors.geometry_of(tensor) == ref.geometry:
        outputs[version] = tensor.as_strided((version.size,), (1,))
        return
    if version not in outputs:
        outputs[version] = torch.zeros(version.size, dtype=dtype, device=tensor.device)
    target = outputs[version].as_strided(*ref.geometry[:3])
    if tensors.repeats_elements(target):
        first = tuple(slice(None) if step else slice(1) for step in target.stride())
        target, tensor = target[first], tensor[first]
    target.copy_(tensor.conj() if ref.geometry.conjugate else tensor)
