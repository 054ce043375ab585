"""A raw Paddle static Program, dressed as a layer so that lockstep can train it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

from qparity._frameworks.paddle_side import PaddleSide
from qparity._frameworks.side import Saved

# What the frameworks call a tensor that Paddle names `linear_0.w_0`.
_NAMES = {"w_0": "weight", "b_0": "bias"}
_NORM_NAMES = _NAMES | {"w_1": "_mean", "w_2": "_variance"}
_OPTIMIZERS = ("sgd", "momentum", "merged_", "adam", "adagrad", "adadelta", "rmsprop", "lamb")


@contextlib.contextmanager
def _static_mode() -> Iterator[None]:
    # enable_static() and back would make a new tracer, and lose the gradient mode with the old.
    with paddle.base.framework._dygraph_guard(None):
        yield


def _results(program: Any) -> list[Any]:
    """What a saved program fetches, and otherwise what its last op gives."""
    ops = program.global_block().ops
    fetched = [op.operand_source(0) for op in ops if op.name() == "pd_op.fetch"]
    computing = [op for op in ops if op.num_results() and op.name() != "pd_op.assign_out_"]
    if not computing:
        raise ValueError("the program is empty; build it under paddle.static.program_guard")
    return fetched or [computing[-1].result(0)]


def _is_trained(variable: Any) -> bool:
    # A quantizer's state loses its stop_gradient to the op that updates it.
    return bool(variable.trainable and not variable.stop_gradient)


@dataclasses.dataclass(eq=False)
class Variant:
    """The program in one mode, with or without its backward pass."""

    program: Any
    outputs: list[Any]
    # The ids of the ops of the forward pass.
    forward_ops: set[int]
    # The name under which each output's gradient is fed, and by name the parameters' gradients.
    output_gradients: list[str | None]
    gradients: dict[str, Any] = dataclasses.field(default_factory=dict)


class _Run(paddle.autograd.PyLayer):  # type: ignore[misc]
    """The backward program runs the forward ops again, so it starts from where they started."""

    @staticmethod
    def forward(ctx: Any, layer: ProgramLayer, feed: dict[str, Any], *weights: Any) -> Any:
        ctx.call = layer, feed, layer.moment()
        return tuple(layer.execute(feed))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        layer, feed, start = ctx.call
        end = layer.moment()
        layer.return_to(start)
        results = layer.execute(feed, gradients)
        layer.return_to(end)
        return tuple(results)


class ProgramLayer(paddle.nn.Layer):  # type: ignore[misc]
    """Its parameters share their memory with the program's variables in the global scope."""

    def __init__(self, program: Any, outputs: Any) -> None:
        super().__init__()
        ops = program.global_block().ops
        for op in ops:
            name = op.name().removeprefix("pd_op.")
            if name.endswith("_grad") or name.startswith(_OPTIMIZERS):
                raise ValueError(
                    f"the program trains itself ({op.name()}); pass a clone from before "
                    "minimize(), and give check the loss and the optimizer"
                )
        single = outputs is not None and not isinstance(outputs, (list, tuple))
        self._program = program
        self._outputs = _results(program) if outputs is None else [outputs] if single else outputs
        self._feeds = [
            op.attrs()["name"] for op in ops if op.name() in ("pd_op.data", "pd_op.feed")
        ]
        self._scope = paddle.static.global_scope()
        self._executor = paddle.static.Executor()
        # By mode, and whether it gives gradients.
        self._variants: dict[tuple[bool, bool], Variant] = {}
        self._variables = {
            each.name: (each, self._adopt(each)) for each in program.global_block().all_parameters()
        }

    def _adopt(self, value: Any) -> Any:
        variable = self._scope.find_var(value.name)
        if variable is None or not variable.get_tensor()._is_initialized():
            raise ValueError(f"{value.name} has no value; run the startup program first")
        path, _, name = value.name.rpartition(".")
        path = path.replace(".", "_") or "variables"
        if path not in self._sub_layers:
            self.add_sublayer(path, paddle.nn.Layer())
        tensor = paddle.base.framework.EagerParamBase.from_tensor(
            paddle.to_tensor(np.array(variable.get_tensor())),
            name=value.name,
            trainable=_is_trained(value),
        )
        variable.get_tensor()._share_data_with(tensor.get_tensor())
        names = _NORM_NAMES if "norm" in path else _NAMES
        self._sub_layers[path].add_parameter(names.get(name, name), tensor)
        return tensor

    def _trained(self) -> list[tuple[Any, Any]]:
        return [pair for pair in self._variables.values() if _is_trained(pair[0])]

    def moment(self) -> Any:
        state = [each.clone() for value, each in self._variables.values() if not _is_trained(value)]
        return paddle.get_rng_state(), state

    def return_to(self, moment: Any) -> None:
        paddle.set_rng_state(moment[0])
        state = [each for value, each in self._variables.values() if not _is_trained(value)]
        for tensor, saved in zip(state, moment[1], strict=True):
            tensor.detach().copy_(saved, True)

    def variant(self, backward: bool) -> Variant:
        if (kind := (self.training, backward)) not in self._variants:
            with _static_mode():
                self._variants[kind] = self._build(backward)
        return self._variants[kind]

    def _build(self, backward: bool) -> Variant:
        mapping = paddle.base.libpaddle.pir.IrMapping()
        program = self._program.clone(mapping)
        if not self.training:
            program.set_is_test_attr()
        outputs = [mapping.look_up(each) for each in self._outputs]
        names = [
            f"qparity.gradient_{index}" if backward and not each.stop_gradient else None
            for index, each in enumerate(outputs)
        ]
        variant = Variant(program, outputs, {op.id() for op in program.global_block().ops}, names)
        ends = {name: each for name, each in zip(names, outputs, strict=True) if name}
        if ends and self._trained():
            with paddle.static.program_guard(program):
                given = [
                    paddle.static.data(name, end.shape, end.dtype) for name, end in ends.items()
                ]
                weights = {value.name: mapping.look_up(value) for value, _ in self._trained()}
                found = paddle.static.gradients([*ends.values()], [*weights.values()], given)
            pairs = zip(weights, found, strict=True)
            variant.gradients = {name: each for name, each in pairs if each is not None}
        return variant

    def variables(self) -> dict[str, Any]:
        return {name: tensor for name, (_, tensor) in self._variables.items()}

    def share_with_scope(self) -> None:
        for name, (_, tensor) in self._variables.items():
            self._scope.find_var(name).get_tensor()._share_data_with(tensor.get_tensor())

    def execute(self, feed: dict[str, Any], gradients: tuple[Any, ...] = ()) -> list[Any]:
        """Gives the outputs; or, from their gradients, those of the trained parameters."""
        variant = self.variant(bool(gradients))
        given = zip(variant.output_gradients, gradients, strict=False)
        feed = feed | {name: each.numpy() for name, each in given if name}
        fetched = [*variant.gradients.values()] if gradients else variant.outputs
        self.share_with_scope()
        with _static_mode():
            results = self._executor.run(variant.program, feed, fetched, scope=self._scope)
        # An op may have given its variable new memory.
        for name, (_, tensor) in self._variables.items():
            tensor.get_tensor()._share_data_with(self._scope.find_var(name).get_tensor())
        return [paddle.to_tensor(each) for each in results]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._feeds, args, strict=False)) | kwargs
        if len(args) + len(kwargs) != len(self._feeds) or given.keys() != set(self._feeds):
            raise ValueError(
                f"the program takes {self._feeds}; give them as a tuple in that order, or as a dict"
            )
        outputs = self.run(given, self.variant(paddle.is_grad_enabled()))
        return outputs[0] if len(outputs) == 1 else outputs

    def run(self, given: dict[str, Any], variant: Variant) -> tuple[Any, ...]:
        feed = {name: each.numpy() for name, each in given.items()}
        outputs = _Run.apply(self, feed, *map(self.variables().get, variant.gradients))
        return tuple(outputs) if isinstance(outputs, (tuple, list)) else (outputs,)


class ProgramSide(PaddleSide):
    def __init__(self, program: Any, outputs: Any, name: str) -> None:
        if not paddle.in_dynamic_mode():
            raise ValueError("Paddle is in static mode; call paddle.disable_static() before check")
        super().__init__(ProgramLayer(program, outputs), name)
        self.eager = self.tappable = False
        self.shows_hooks = self.has_names = False

    def save(self, value: Any) -> Saved | None:
        return Saved(value.share_with_scope) if value is self.model else super().save(value)
