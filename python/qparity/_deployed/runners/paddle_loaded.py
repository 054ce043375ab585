"""A model from paddle.jit.load.

A copy of its program runs in Paddle's executor, with every value as an output. Dygraph mode would
not do: it may pick another kernel for an op.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle.jit.dy2static.pir_partial_program import PartialProgramLayer

from qparity._deployed.graph import Kind, Op, Value
from qparity._deployed.runners.modules import ModuleRunner
from qparity._deployed.runners.paddle_ops import LINEAR, describe, new_value
from qparity._deployed.tracer import Tracer
from qparity._paddle import ops, programs


class _Exposed:
    """Values go by their ids."""

    def __init__(self, layer: Any) -> None:
        holder, mapping = layer._program_holder_dict["forward"], paddle.pir.IrMapping()
        program = holder.infer_program.clone(mapping)
        block, ends = program.global_block(), (holder.input_vars, holder.output_vars)
        inputs, outputs = ([*map(mapping.look_up, each)] for each in ends)
        state = [*map(mapping.look_up, holder.persistable_vars)]
        # Their names would clash with those of the new outputs.
        for op in [each for each in block.ops if each.name() == programs.FETCH]:
            block.remove_op(op)
        own, names = {**layer._parameters, **layer._buffers}, layer._persistable_var_name_dict
        self.state = [own[names[holder._suffix_varname_dict[n]]] for n in holder.persistable_names]
        kernels = (op for op in block.ops if op.name().startswith(ops.PREFIX) and op.num_results())
        firsts = (op.result(0) for op in kernels if op.name() != "pd_op.data")
        shown = {programs.id_of(x): x for x in (*firsts, *outputs) if x.is_dense_tensor_type()}
        self.instructions = [*map(programs.instruction_of, block.ops)]
        self.fed, self.outputs = ([*map(programs.id_of, x)] for x in (inputs + state, outputs))
        self._shown = [*shown]
        self._run = PartialProgramLayer(program, inputs, [*shown.values()], (self.state, state))
        self._run.training = False

    def run(self, args: tuple[Any, ...]) -> dict[int | None, Any]:
        return dict(zip(self._shown, ops.flattened(self._run(list(args))), strict=True))


class LoadedRunner(ModuleRunner):
    follows = False

    @functools.cached_property
    def _program(self) -> _Exposed:
        return _Exposed(self.side.root)

    def _watch(
        self, tracer: Tracer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Callable[[Any], Value | None]]:
        output = self.side.call(args, kwargs)
        found: dict[int, Value] = {}
        with tracer.guard("its program"):
            program = self._program
            results = program.run(args)
            given = [tracer.given(new_value(each)) for each in args]
            given += [new_value(each, True) for each in program.state]
            values: dict[int | None, Any] = dict(zip(program.fed, given, strict=True))
            for op in program.instructions:
                _add(tracer, op, values, results)
            ends = zip(ops.flattened(output), program.outputs, strict=True)
            found = {id(each): values[at] for each, at in ends}
        return output, lambda tensor: found.get(id(tensor))


def _add(
    tracer: Tracer,
    op: programs.Instruction,
    values: dict[int | None, Any],
    results: dict[int | None, Any],
) -> None:
    operands, short = [values.get(each) for each in op.operands], op.name.removeprefix(ops.PREFIX)
    if not op.results or op.results[0] not in results:
        # Lists of tensors, as far as the flow of data goes.
        for each in (each for each in op.results if each not in values):
            values[each] = operands
        return
    value = values[op.results[0]] = new_value(results[op.results[0]])
    named = op.attributes | dict(zip(op.inputs, operands, strict=False))
    args = [named[name] for name in op.order]
    if short in LINEAR:
        args = [*operands, *map(named.get, ("quant_axis", "bit_length", "qmin", "qmax"))]
    if args and not short.startswith("fake_"):
        tracer.add(describe(tracer, short, args, [value], None), value)
    else:
        inputs = [each for each in ops.flattened(operands) if isinstance(each, Value)]
        tracer.add(Op(op.name, Kind.OTHER, inputs), value)
