"""What follows a product and may have been folded into it: gains, shifts and batch norms."""

from __future__ import annotations

import dataclasses

import numpy as np

from qparity._arrays import Array
from qparity._deployed.graph import Kind, Op, Value
from qparity._deployed.quantizers import mapping_of
from qparity._deployed.weights import Weight

Readers = dict[Value, list[Op]]


@dataclasses.dataclass
class Stage:
    """A value that is gain * (weight @ x) + shift, with a gain and a shift for each channel."""

    value: Value
    gain: Array
    shift: Array
    # The batch norm on the way, if there is one.
    norm: Op | None = None


def _by_channel(array: Array, shape: tuple[int, ...], axis: int) -> Array | None:
    sizes = (1,) * (len(shape) - array.ndim) + array.shape
    if array.size not in (1, sizes[axis]):
        return None
    return np.broadcast_to(array.astype(np.float64).ravel(), shape[axis])


def stages_after(weight: Weight, readers: Readers) -> list[Stage]:
    op, value = weight.op, weight.op.outputs[0]
    if not weight.in_product or op.product is None:
        return [Stage(value, np.ones(1), np.zeros(1))]
    axis = op.product.axis
    channels = value.shape[axis]
    bias = op.inputs[2].array.ravel() if len(op.inputs) > 2 else np.zeros(1)
    shift = np.broadcast_to(bias if bias.size in (1, channels) else np.nan, channels)
    found = [Stage(value, np.ones(channels), shift.astype(np.float64))]
    while following := [
        each for each in readers.get(value, ()) if each.outputs[0].size == value.size
    ]:
        op, last, before = following[0], found[-1], value
        value = op.outputs[0]
        if op.kind in (Kind.VIEW, Kind.COPY):
            if value.shape != before.shape and (
                axis != -1 or value.shape[-1:] != before.shape[-1:]
            ):
                break
            continue
        mapping = mapping_of(op)
        if mapping is None or sum(not each.constant for each in op.inputs) != 1:
            break
        gain, shift = (_by_channel(each, value.shape, axis) for each in mapping[1]())
        if gain is None or shift is None:
            break
        norm = op if op.affine is not None and op.affine.terms is not None else last.norm
        found.append(Stage(value, last.gain * gain, last.shift * gain + shift, norm))
    return found
