"""An ONNX model in ONNX Runtime.

To ask for a tensor of the model as it was written would stop the fusions around it. So the runtime
saves the graph that it has optimized, and a second session runs that, with every tensor exposed.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qparity._arrays import Array, largest, same
from qparity._batch import Batch
from qparity._deployed.graph import Trace, value_of
from qparity._deployed.runner import Passes, Refusal, Runner
from qparity._deployed.runners.modules import named_inputs
from qparity._deployed.tracer import Listener, Tracer
from qparity._keys import escaped
from qparity._native import Error

# Those that `disabled_optimizers` takes, the most specific first.
_OPTIMIZERS = """QDQPropagationTransformer QDQS8ToU8Transformer DoubleQDQPairsRemover
WeightBiasQuantization ClipQuantRewrite ReluQuantRewrite DQMatMulNBitsFusion MatMulNBitsFusion
DynamicQuantizeMatMulFusion MatMulIntegerToFloatFusion QDQSelectorActionTransformer
QDQFinalCleanupTransformer Avx2WeightS8ToU8Transformer ConvBNFusion ConvAddFusion ConvMulFusion
MatMul_BatchNormalization_Fusion Pad_Fusion FuseReluClip DivMulFusion GemmSumFusion
GemmTransposeFusion NotWhereFusion NoopElimination CastElimination CastChainElimination
MatMulAddFusion ReshapeFusion GeluFusionL1 GeluFusionL2 LayerNormFusionL1 LayerNormFusionL2
SimplifiedLayerNormFusion SkipLayerNormFusion EmbedLayerNormFusion AttentionFusion BiasGeluFusion
FastGeluFusion QuickGeluFusion GeluApproximation BiasSoftmaxFusion MatmulTransposeFusion
MatMulScaleFusion MatMulActivationFusion GemmActivationFusion ConvActivationFusion
ConvAddActivationFusion GatherToSliceFusion GatherSliceToSplitFusion NhwcTransformer
NchwcTransformer TransposeOptimizer TransposeOptimizer_CPUExecutionProvider ConstantFolding
ConstantSharing CommonSubexpressionElimination""".split()
_FETCHED = "bool float16 float double int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()
_EXACT_KERNELS = "session.x64quantprecision", "session.qdq_matmulnbits_accuracy_level"
_CPU = ["CPUExecutionProvider"]
_TRIAL = """import sys
sys.path = sys.argv[2:]
import onnxruntime
options = onnxruntime.SessionOptions()
options.add_session_config_entry(sys.argv[1], "1")
onnxruntime.InferenceSession(sys.stdin.buffer.read(), options, ["CPUExecutionProvider"])
"""


def onnx_runner(model: Any, name: str) -> Runner:
    if missing := [each for each in ("onnx", "onnxruntime") if not importlib.util.find_spec(each)]:
        raise Error(f"to check an ONNX model, run `pip install {' '.join(missing)}`")
    import onnxruntime

    if isinstance(model, onnxruntime.InferenceSession):
        return OnnxRunner(model, name)
    if not Path(model).is_file():
        raise Error(
            f"{model}: no such file; the {name} must be a model, or the path of an .onnx file"
        )
    try:
        return OnnxRunner(onnxruntime.InferenceSession(model, providers=_CPU), name)
    except Exception as error:
        raise Error(f"{model}: ONNX Runtime cannot load it ({error}); export it again") from error


def _loads_with(model: bytes, entry: str) -> bool:
    """Tried in another process: the runtime refuses some models under a setting, and aborts on
    others."""
    command = [sys.executable, "-c", _TRIAL, entry, *sys.path]
    return not subprocess.run(command, input=model, capture_output=True, check=False).returncode


@contextlib.contextmanager
def _changed(options: Any, **settings: Any) -> Iterator[Any]:
    """The user's options cannot be copied: nothing lists their entries or their custom ops."""
    before = {name: getattr(options, name) for name in settings}
    try:
        for name, value in settings.items():
            setattr(options, name, value)
        yield options
    finally:
        for name, value in before.items():
            setattr(options, name, value)


class OnnxRunner(Runner):
    follows = True

    def __init__(self, session: Any, name: str, source: OnnxRunner | None = None) -> None:
        import onnxruntime

        self.name, self.framework = name, f"onnxruntime {onnxruntime.__version__}"
        self.device = session.get_providers()[0]
        self._session, self._source = session, source or self
        self._file = os.path.basename(
            getattr(self._source._session, "_model_path", None) or "the ONNX model"
        )
        # A session does not say which of its optimizers it was made without.
        self._disabled: Sequence[str] = ()
        self._last: tuple[Batch, dict[str, Array]] | None = None
        self._watched: tuple[Any, Any] | None = None
        self._unseen = ""

    @functools.cached_property
    def _model(self) -> bytes:
        """With its external data."""
        import onnx

        if self._source is not self:
            return self._source._model
        return bytes(
            self._session._model_bytes or onnx.load(self._session._model_path).SerializeToString()
        )

    def _new_session(self, model: bytes, disabled: Sequence[str], **settings: Any) -> Any:
        import onnxruntime

        providers = self._session.get_providers()
        options = [self._session.get_provider_options()[each] for each in providers]
        settings = {"optimized_model_filepath": "", "enable_profiling": False, **settings}
        with _changed(self._session.get_session_options(), log_severity_level=4, **settings) as own:
            return onnxruntime.InferenceSession(
                model, own, providers, options, disabled_optimizers=[*disabled]
            )

    def _watch(self) -> tuple[Any, Any]:
        import onnx
        import onnxruntime

        from qparity._deployed.runners.onnx_graphs import Graph

        with tempfile.TemporaryDirectory(prefix="qparity-") as folder:
            path = os.path.join(folder, "optimized.onnx")
            self._new_session(self._model, self._disabled, optimized_model_filepath=path)
            model = onnx.load(path)
        graph = Graph(model)
        inner = (
            name
            for node in model.graph.node
            for name in node.output
            if name and name not in graph.outputs
        )
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
        level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return graph, self._new_session(
            model.SerializeToString(), (), graph_optimization_level=level
        )

    def _feeds(self, batch: Batch) -> dict[str, Array]:
        wanted = self._session.get_inputs()
        given = named_inputs(batch, [each.name for each in wanted], self._file)
        feeds = {}
        for each, array in zip(wanted, given.values(), strict=True):
            dtype = np.dtype(
                each.type[7:-1].replace("float", "float32", each.type == "tensor(float)")
            )
            feeds[each.name] = np.array(
                array, dtype if dtype.kind == array.dtype.kind else None, order="C"
            )
        return feeds

    def _named(self, outputs: Sequence[Any]) -> dict[str, Any]:
        names = [f"output.{escaped(each.name)}" for each in self._session.get_outputs()]
        return dict(zip(names if len(names) > 1 else ["output"], outputs, strict=True))

    def run(self, batch: Batch) -> dict[str, Array]:
        if self._last is None or self._last[0] is not batch:
            feeds = self._feeds(batch)
            try:
                self._last = batch, self._named(self._session.run(None, feeds))
            except Exception as error:
                advice = "give batches like its example, or export it with dynamic shapes"
                raise Refusal(
                    f"{self._file} does not run on this batch ({str(error).strip()}); {advice}"
                ) from error
        return self._last[1]

    def _is_real(self, outputs: Sequence[Array], batch: Batch) -> bool:
        return all(map(same, outputs, self.run(batch).values()))

    def _find_the_disabled(self, batch: Batch) -> bool:
        def outputs(names: Sequence[str]) -> list[Array]:
            return list(self._new_session(self._model, names).run(None, self._feeds(batch)))

        usual, effective = outputs(()), []
        for name in _OPTIMIZERS:
            if self._is_real(own := outputs([name]), batch):
                self._disabled = [name]
                return True
            effective += [] if all(map(same, own, usual)) else [name]
        choices = [*itertools.combinations(effective, 2), effective, _OPTIMIZERS]
        self._disabled = next((each for each in choices if self._is_real(outputs(each), batch)), ())
        return bool(self._disabled)

    def _results(self, batch: Batch) -> dict[str, Array] | None:
        """Every tensor of the optimized graph, or None if its outputs are not the real ones."""
        graph, session = self._watched = self._watched or self._watch()
        names = [
            each.name
            for each in session.get_outputs()
            if each.type[7:-1] in _FETCHED
            and (each.name not in graph.arrays or each.name in graph.outputs)
        ]
        results = dict(zip(names, session.run(names, self._feeds(batch)), strict=True))
        return results if self._is_real([results[name] for name in graph.outputs], batch) else None

    def _is_of_its_file(self, batch: Batch) -> bool:
        """The file may have been written again, with a change that no batch shows."""
        if self._source is not self or not self._session._model_path or self._watched is None:
            return True
        generator, feeds = np.random.default_rng(0), self._feeds(batch)
        for each in feeds.values():
            # Smaller ones may be sizes.
            if each.dtype.kind == "f" and each.size > 16:
                each += 4 * generator.standard_normal(each.shape) * largest(each)
        graph, session = self._watched
        return all(map(same, session.run(graph.outputs, feeds), self._session.run(None, feeds)))

    @functools.cached_property
    def _written(self) -> Any:
        import onnx

        from qparity._deployed.runners.onnx_graphs import Graph

        return Graph(onnx.load_from_string(self._model))

    def trace(self, batch: Batch, listener: Listener | None, whole: bool) -> Trace:
        """With a listener, of the model as it was written."""
        real, tracer, feeds = self.run(batch), Tracer(listener, whole), self._feeds(batch)
        path = self._source._session._model_path
        if (
            path
            and "_model" not in vars(self._source)
            and not (os.path.isfile(path) and not path.endswith(".ort"))
        ):
            self._unseen = (
                f"cannot be looked into: {self._file} must be an .onnx file that is still there"
            )
        tracer.refuse(self._unseen)
        with tracer.guard("a node"):
            if listener is not None:
                tracer.trace.outputs = self._named(
                    [*self._written.trace(tracer, feeds, {}).values()]
                )
            elif not self._unseen:
                first = self._watched is None
                if (results := self._results(batch)) is None and self._find_the_disabled(batch):
                    self._watched = None
                    results = self._results(batch)
                if results is None or self._watched is None:
                    tracer.refuse("gives other outputs than a session that is built like it")
                elif first and not self._is_of_its_file(batch):
                    tracer.refuse(f"is not what {self._file} holds now; make the session again")
                else:
                    tracer.trace.outputs = self._named(
                        [*self._watched[0].trace(tracer, feeds, results).values()]
                    )
        if unfit := tracer.trace.unfit:
            self._unseen, tracer.trace.outputs = (
                unfit,
                {name: value_of(each) for name, each in real.items()},
            )
        return tracer.trace

    def _variant(self, disabled: Sequence[str], **settings: Any) -> OnnxRunner:
        disabled = [*self._disabled, *disabled]
        runner = OnnxRunner(
            self._new_session(self._model, disabled, **settings), self.name, self._source
        )
        runner._disabled = disabled
        return runner

    def passes(self, trained: Runner, batch: Batch) -> Passes | None:
        import onnxruntime

        def setting(names: Sequence[str]) -> str:
            if not names:
                return "graph_optimization_level = ORT_DISABLE_ALL in the session's options"
            return f"InferenceSession(..., disabled_optimizers={[*self._disabled, *names]})"

        level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if self._unseen or self._session.get_session_options().graph_optimization_level == level:
            return None
        return Passes(
            _OPTIMIZERS,
            self._variant,
            lambda: self._variant((), graph_optimization_level=level),
            setting,
        )

    def settings(self) -> Iterator[tuple[str, Runner]]:
        import onnxruntime

        for entry in (each for each in _EXACT_KERNELS if _loads_with(self._model, each)):
            options = onnxruntime.SessionOptions()
            options.add_session_config_entry(entry, "1")
            options.log_severity_level = 4
            providers = self._session.get_providers()
            session = onnxruntime.InferenceSession(self._model, options, providers)
            said = f'options.add_session_config_entry("{entry}", "1")'
            yield said, OnnxRunner(session, self.name, self._source)
