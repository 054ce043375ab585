"""ONNX Runtime keeps the channels of a float convolution in blocks. This takes them out again."""

from __future__ import annotations

import functools

import numpy as np
import onnx
import onnxruntime

from qparity._arrays import Array
from qparity._deployed.runners.onnx_nodes import Node

DOMAIN = "com.microsoft.nchwc"


@functools.cache
def _block_size() -> int:
    """It depends on the processor, and is what the runtime pads a few channels to."""
    node = onnx.helper.make_node("ReorderInput", ["x"], ["y"], domain=DOMAIN)
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid(DOMAIN, 1)]
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], "", [x], [y]), opset_imports=opsets, ir_version=8
    )
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return int(session.run(None, {"x": np.zeros((1, 4, 1, 1), np.float32)})[0].shape[1])


def _plain_weight(weight: Array, blocked_input: bool) -> Array:
    """Without the rows of zeros that fill its last block."""
    block, (rows, depth, *kernel) = _block_size(), weight.shape
    inner = block if blocked_input and depth % block == 0 else 1
    parts = weight.reshape(rows // block, depth // inner, -1, inner, block)
    plain = parts.transpose(0, 4, 1, 3, 2).reshape(rows, depth, *kernel)
    used = np.flatnonzero(plain.any(axis=(1, 2, 3)))
    return plain[: max(rows - block, *used[-1:]) + 1]


class Blocks:
    def __init__(self) -> None:
        # By a blocked tensor's name, how many channels are its own.
        self._channels: dict[str, int] = {}

    def take_out(self, node: Node, arrays: dict[str, Array]) -> None:
        """Puts the plain forms of the node's weights and results in their places."""
        blocked = [self._channels[name] for name in node.inputs if name in self._channels]
        if node.type == "ReorderOutput" or not (blocked or node.domain == DOMAIN):
            return
        if node.type == "Conv":
            weight = _plain_weight(arrays[node.input(1)], bool(blocked))
            weight = weight[:, : blocked[0]] if node.input(0) in self._channels else weight
            channels, key = len(weight), f"{node.outputs[0]} weight"
            arrays[key], node.inputs[1] = weight, key
            if node.input(2):
                arrays[key + " bias"], node.inputs[2] = (
                    arrays[node.input(2)][:channels],
                    key + " bias",
                )
        elif node.type == "ReorderInput":
            channels = arrays[node.input(0)].shape[
                -1 if node.attributes.get("channels_last") else 1
            ]
        else:
            channels = sum(blocked) if node.type == "Concat" else max(blocked)
        for name in (each for each in node.outputs if arrays[each].ndim == 4):
            count, padded, *image = arrays[name].shape
            parts = arrays[name].reshape(count, padded // _block_size(), -1, _block_size())
            arrays[name] = parts.swapaxes(2, 3).reshape(count, padded, *image)[:, :channels]
            self._channels[name] = channels
