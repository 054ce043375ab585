"""A predictor of Paddle Inference. Hooks on a clone show each op that its passes have left."""

from __future__ import annotations

import copy
import functools
import tempfile
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import inference

from qparity._arrays import Array, same
from qparity._batch import Batch
from qparity._deployed.graph import Kind, Op, Trace, Value, value_of
from qparity._deployed.runner import Passes, Refusal, Runner
from qparity._deployed.runners.modules import ModuleRunner, is_foreign, named_inputs
from qparity._deployed.runners.paddle_ops import product_of
from qparity._deployed.tracer import Listener, Tracer
from qparity._outputs import leaves
from qparity._paddle import tensors

# Those for the CPU that `delete_pass` takes.
_PASSES = [
    f"{name}_pass"
    for name in """delete_quant_dequant_linear_op delete_weight_dequant_linear_op
    depthwise_conv_onednn squeeze_transpose_onednn_fuse conv2d_bn_onednn_fuse
    conv2d_bias_bn_onednn_fuse conv2d_bias_fuse conv2d_transpose_bn_fuse
    conv2d_transpose_bias_bn_fuse conv2d_transpose_bias_fuse conv3d_bias_fuse
    conv_elementwise_add_onednn_fuse conv_activation_mkldnn_fuse conv_concat_activation_mkldnn_fuse
    matmul_scale_fuse scale_matmul_fuse reshape_transpose_matmul_fuse matmul_transpose_reshape_fuse
    matmul_add_act_fuse matmul_reshape_add_fuse fc_onednn_enable matmul_elementwise_add_fuse
    matmul_activation_fuse fc_activation_fuse batch_norm_act_fuse softplus_activation_fuse
    shuffle_channel_detect elementwise_act_onednn_fuse operator_scale_onednn_fuse
    operator_unsqueeze_onednn_fuse operator_reshape_onednn_fuse onednn_placement""".split()
]
_RESHAPES = ("reshape", "flatten", "squeeze", "unsqueeze", "onednn_to_paddle_layout")


class _Hooks:
    """They give an op's name and tensors, in no order, and none of its attributes."""

    def __init__(self) -> None:
        self.tracer = Tracer(None, False)
        self.values: dict[str, Value] = {}
        self._op, self._read = "", dict[str, Value]()

    def read(self, op: str, name: str, tensor: Any) -> None:
        with self.tracer.guard(op):
            if op != self._op:
                self._op, self._read = op, {}
            if name not in self.values and tensors.has_values(tensor):
                self.values[name] = value_of(tensors.to_array(tensor))
            if name in self.values:
                self._read[name] = self.values[name]

    def write(self, op: str, name: str, tensor: Any) -> None:
        with self.tracer.guard(op):
            if tensors.has_values(tensor):
                # A copy takes it out of oneDNN's layout.
                value = self.values[name] = value_of(tensors.to_array(paddle.assign(tensor)))
                inputs = [*self._read.values()] if op == self._op else []
                self.tracer.add(_described(op.partition(":")[0], inputs, value), value)


def _described(name: str, inputs: list[Value], result: Value) -> Op:
    short, shape = name.partition(".")[2].removesuffix("_"), result.shape
    data = [each for each in inputs if not each.constant]
    constants = sorted(
        (each for each in inputs if each.constant and each.eps), key=lambda each: -each.size
    )
    if short in _RESHAPES and len(data) == 1 and data[0].size == result.size:
        return Op(name, Kind.VIEW, data, lambda arrays: [arrays[0].reshape(shape)])
    is_product = "conv" in short or "matmul" in short or short == "fc"
    if not (
        is_product
        and len(data) == 1
        and constants
        and len(constants[0].shape) > 1
        and len(shape) > 1
    ):
        return Op(name, Kind.OTHER, inputs)
    product = product_of(short, shape, by_rows=constants[0].shape[-1] != shape[-1])
    product.opaque = True
    bias = [each for each in constants[1:] if each.size == shape[product.axis]][:1]
    return Op(name, Kind.PRODUCT, [data[0], constants[0], *bias], product=product)


class PredictorRunner(Runner):
    def __init__(self, model: Any, name: str) -> None:
        self.name, self.framework = name, f"paddle {paddle.__version__}"
        self._config = model if isinstance(model, inference.Config) else None
        # A config can be used once, and hooks cannot be taken off a predictor.
        self._original = (
            inference.create_predictor(inference.Config(model)) if self._config else model
        )
        self._plain, self._watched = self._original.clone(), self._original.clone()
        hooks = self._hooks = _Hooks()
        self._watched.register_input_hook(hooks.read)
        self._watched.register_output_hook(hooks.write)
        self._uses_onednn = False

    def _feeds(self, batch: Batch) -> dict[str, Array]:
        return named_inputs(batch, self._plain.get_input_names(), "the predictor")

    def _run(self, predictor: Any, batch: Batch) -> dict[str, Array]:
        feeds = [paddle.to_tensor(each, place=tensors.CPU) for each in self._feeds(batch).values()]
        try:
            outputs = list(map(tensors.to_array, predictor.run(feeds)))
        except Exception as error:
            advice = "give batches that fit the InputSpec that it was saved with"
            raise Refusal(
                f"the predictor does not run on this batch ({str(error).strip()}); {advice}"
            ) from error
        return dict(leaves(outputs if len(outputs) > 1 else outputs[0], is_foreign))

    def run(self, batch: Batch) -> dict[str, Array]:
        return self._run(self._plain, batch)

    def trace(self, batch: Batch, listener: Listener | None, whole: bool) -> Trace:
        hooks, tracer = self._hooks, Tracer(None, whole)
        constants = {
            name: each for name, each in hooks.values.items() if each.constant and not each.op
        }
        hooks.tracer, hooks.values = tracer, constants
        hooks.values |= {
            name: tracer.given(value_of(each)) for name, each in self._feeds(batch).items()
        }
        for name, array in self._run(self._watched, batch).items():
            made = (each for each in reversed(tracer.trace.results) if each.shape == array.shape)
            tracer.trace.outputs[name] = next(
                (each for each in made if same(each.array, array)), value_of(array)
            )
        self._uses_onednn = any(op.name.startswith("onednn") for op in tracer.trace.ops)
        return tracer.trace

    @functools.cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="qparity-")

    def _own_config(self, trained: Runner, batch: Batch) -> Any:
        """A predictor does not show its config. One that is made from the trained model will do,
        if it gives the same bits."""
        if not isinstance(trained, ModuleRunner) or trained.side.framework != "paddle":
            return None
        path = f"{self._folder.name}/model"
        specs = [
            paddle.static.InputSpec(each.shape, each.dtype.name)
            for each in self._feeds(batch).values()
        ]
        paddle.jit.save(copy.deepcopy(trained.side.root), path, specs)
        config = inference.Config(f"{path}.json", f"{path}.pdiparams")
        config.disable_glog_info()
        config.enable_onednn() if self._uses_onednn else config.disable_onednn()
        outputs = PredictorRunner(config, self.name).run(batch).values()
        return config if all(map(same, outputs, self.run(batch).values())) else None

    def passes(self, trained: Runner, batch: Batch) -> Passes | None:
        if (config := self._config or self._own_config(trained, batch)) is None:
            return None

        def without(names: Sequence[str]) -> Runner:
            changed = inference.Config(config)
            changed.disable_glog_info()
            for name in names:
                changed.delete_pass(name)
            return PredictorRunner(changed, self.name)

        def setting(names: Sequence[str]) -> str:
            return " and ".join(f'config.delete_pass("{name}")' for name in names)

        return Passes(_PASSES, without, lambda: without(_PASSES), setting)
