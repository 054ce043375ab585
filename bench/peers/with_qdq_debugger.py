"""ONNX Runtime's qdq_loss_debug, which gives each tensor's SQNR and no verdict.

It is made to compare a float file with what ONNX Runtime's own quantizer made of it. Here it gets
a better baseline: a sound export of the reference, whose tensors have the candidate's names. The
first tensor that is under the threshold is an alarm, and its scope the layer.
"""

import tempfile
from pathlib import Path
from typing import Any

from cases import export
from tool import Answer, Build, CannotTake, session_of

# isort: split
import onnx
from onnxruntime.quantization import qdq_loss_debug as debug

# Under float32's rounding errors, and above the mildest of the planted faults.
THRESHOLD_DB = 80


def activations(path: str | Path, feeds: list[dict[str, Any]], options: Any = None) -> Any:
    exposed = Path(tempfile.mkdtemp()) / "exposed.onnx"
    debug.modify_model_output_intermediate_tensors(path, exposed)
    return debug.collect_activations(str(exposed), feeds, options)


def layer_of(node: Any, makers: dict[str, Any]) -> str:
    # The exporter names a dequantizer after the layer that reads it, not the one that it serves.
    while (node.op_type in ("DequantizeLinear", "Cast") or not node.name) and node.input[
        0
    ] in makers:
        node = makers[node.input[0]]
    return ".".join(node.name.split("/")[1:-1])


def judge(nodes: Any, sound: Any, seen: Any) -> Answer:
    makers = {name: node for node in nodes for name in node.output}
    for name, node in makers.items():
        if name in sound and name in seen:
            sqnr = debug.compute_signal_to_quantization_noice_ratio(sound[name], seen[name])
            if sqnr < THRESHOLD_DB:
                return Answer("diverge", layer_of(node, makers), detail=f"{name}, {sqnr:.0f} dB")
    return Answer("agree")


def compare(build: Build) -> dict[str, Answer]:
    arguments = build()
    if not (session := session_of(arguments["candidate"])):
        raise CannotTake("the candidate is not an ONNX file")
    inputs = [x for x, _ in arguments["batches"]]
    feeds = [{session.get_inputs()[0].name: x.numpy()} for x in inputs]
    sound, path = activations(export(arguments["reference"], inputs[0]), feeds), session._model_path
    # By default it switches the optimizer off.
    settings = {
        "QDQ debugger, default": None,
        "QDQ debugger, the session's options": session.get_session_options(),
    }
    return {
        name: judge(onnx.load(path).graph.node, sound, activations(path, feeds, options))
        for name, options in settings.items()
    }
