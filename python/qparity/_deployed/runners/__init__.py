"""The front ends for deployed models. A framework or runtime is imported only once it is in use."""

from __future__ import annotations

import os
import sys
from typing import Any

from qparity._deployed.runner import Runner
from qparity._deployed.runners.forms import Form, holds_merged_adapters
from qparity._frameworks import side_for
from qparity._frameworks.side import Side


def _runtime(model: Any, name: str) -> Runner | None:
    runtime, inference = sys.modules.get("onnxruntime"), sys.modules.get("paddle.inference")
    if isinstance(model, (str, os.PathLike)) or (
        runtime and isinstance(model, runtime.InferenceSession)
    ):
        from qparity._deployed.runners.onnx_sessions import onnx_runner

        return onnx_runner(model, name)
    if inference and isinstance(model, (inference.Predictor, inference.Config)):
        from qparity._deployed.runners.paddle_predictor import PredictorRunner

        return PredictorRunner(model, name)
    return None


def model_for(model: Any, name: str) -> Side | Runner:
    return _runtime(model, name) or side_for(model, name)


def _form(side: Side) -> Form:
    if side.framework == "paddle":
        from qparity._deployed.runners import paddle_layers

        return paddle_layers.form_of(side)
    from qparity._deployed.runners import torch_modules

    return torch_modules.form_of(side)


def _runner(model: Side | Runner) -> Runner:
    if isinstance(model, Runner):
        return model
    if model.framework == "torch":
        from qparity._deployed.runners.torch_modules import TorchRunner

        return TorchRunner(model)
    from qparity._deployed.runners.paddle_layers import paddle_runner

    return paddle_runner(model)


def _trainable(side: Side) -> set[str]:
    return {key for key, each in side.tensors().items() if side.needs_gradient(each)}


def _forms(models: list[Side | Runner], trains: bool) -> list[Form] | None:
    """None for two models that are judged call by call."""
    forms = [Form.RUNTIME if isinstance(each, Runner) else _form(each) for each in models]
    if max(forms) >= Form.INTEGER_KERNELS:
        return forms
    a, b = models
    assert isinstance(a, Side) and isinstance(b, Side)
    # Frozen integer weights beside adapters that train, as in QLoRA.
    frozen = any(not a.needs_gradient(each) for each in a.root.parameters())
    if trains and frozen and _trainable(a) and _trainable(a) == _trainable(b):
        return None
    if forms[0] != forms[1]:
        return forms
    if not trains and holds_merged_adapters(a, b):
        return [Form.TRAINED, Form.CONVERTED]
    return None


def trained_and_deployed(models: list[Side | Runner], trains: bool) -> tuple[Runner, Runner] | None:
    """None if neither is a deployed form of the other. `trains` says whether there is a loss."""
    if (forms := _forms(models, trains)) is None:
        return None
    trained, deployed = map(_runner, models[:: -1 if forms[0] > forms[1] else 1])
    if not trained.follows:
        trained, deployed = deployed, trained
    if not trained.follows:
        raise TypeError(
            "neither model can be run layer by layer; pass the one that was trained, in dygraph "
            "mode, as the reference"
        )
    return trained, deployed
