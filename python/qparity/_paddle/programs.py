"""A static program as plain data. Each of its ops has a kernel that dygraph mode can call."""

from __future__ import annotations

import dataclasses
from typing import Any

from paddle.base import core

from qparity._frameworks.paddle_program import Variant
from qparity._paddle import lines, ops
from qparity._paddle.lines import Frame

# Paddle's name for a value that does not exist.
_NO_NAME = "Fake_var"
FEED, FETCH = "builtin.parameter", "builtin.shadow_output"
# Its inputs come after an attribute, and Paddle lists the sparse op's arguments.
_ORDERS = {
    "slice": ("input", "axes", "starts", "ends", "infer_flags", "decrease_axis"),
    "slice_grad": ("input", "out_grad", "axes", "starts", "ends", "infer_flags", "decrease_axis"),
}
# Paddle itself never calls a gradient's kernel from Python, and some of them crash if one does.
_SAFE_GRADIENTS = set(
    "abs add batch_norm clip conv2d depthwise_conv2d divide dropout exp flatten floor gelu "
    "hardsigmoid hardswish hardtanh leaky_relu log matmul max mean pool2d relu relu6 reshape round "
    "sigmoid slice softmax sqrt squeeze subtract sum swish tanh transpose unsqueeze where".split()
)


@dataclasses.dataclass
class Instruction:
    name: str
    # The ids of values. None for an operand that is left out, and for a result that is not made.
    operands: list[int | None]
    results: list[int | None]
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    frames: list[Frame] = dataclasses.field(default_factory=list)
    blocks: list[Block] = dataclasses.field(default_factory=list)
    # For a kernel: the names of its operands and results, those of its arguments in their order,
    # and the operands that stand for an attribute, such as a shape.
    inputs: list[str] = dataclasses.field(default_factory=list)
    outputs: list[str] = dataclasses.field(default_factory=list)
    order: tuple[str, ...] = ()
    settings: set[str] = dataclasses.field(default_factory=set)
    # The results that are lists of tensors, and their lengths.
    lengths: dict[int, int] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Block:
    arguments: list[int]
    instructions: list[Instruction]


@dataclasses.dataclass
class Program:
    """Values go in and out by name. None stands for one that the program does not have."""

    forward: Block
    backward: Block
    outputs: list[str | None]
    output_gradients: list[str | None]
    # For each input and each parameter.
    feeds: list[str]
    feed_gradients: list[str | None]


def id_of(value: Any) -> int | None:
    return int(value.hash()) if value.initialized() else None


def _order(name: str, inputs: list[str], attributes: list[str]) -> tuple[tuple[str, ...], set[str]]:
    declared, plain = ops.declared(name)
    own = inputs + attributes
    if name in _ORDERS or len(declared) != len(own):
        return _ORDERS.get(name, tuple(own)), plain.intersection(inputs)
    count = len(declared) - len(plain)
    # Some arguments have another name in dygraph mode.
    others = (each for each in own[count:] if each not in plain)
    rest = [each if each in own[count:] else next(others) for each in declared[count:]]
    return (*own[:count], *rest), set(inputs[count:])


def instruction_of(op: Any) -> Instruction:
    attributes = op.attrs()
    found = Instruction(
        op.name(),
        list(map(id_of, op.operands_source())),
        list(map(id_of, op.results())),
        attributes,
        lines.frames_of(attributes.pop("op_callstack", [])),
        [block_of(each) for each in op.blocks()],
    )
    short = found.name.removeprefix(ops.PREFIX)
    if short != found.name and not found.blocks and (kernel_of(short) or short.endswith("_grad")):
        found.inputs, found.outputs = op.get_input_names(), op.get_output_names()
        found.order, found.settings = _order(short, found.inputs, op.get_attr_names())
        for index, result in enumerate(op.results()):
            if result.initialized() and (vector := result.type().as_vec_type()) is not None:
                found.lengths[index] = len(vector.as_list())
    return found


def kernel_of(name: str) -> str:
    """Empty if dygraph mode has none."""
    if name.endswith("_grad") and not name.startswith("fake_"):
        safe = name.removesuffix("_grad") in _SAFE_GRADIENTS
        return name if safe and hasattr(core.eager.ops, name) else ""
    return next(
        (each for each in (name, name[:-1] * name.endswith("_")) if hasattr(core.eager.ops, each)),
        "",
    )


def block_of(block: Any) -> Block:
    given = [
        Instruction(FEED, [], [id_of(value)], {"parameter_name": name})
        for name, value in block.kwargs().items()
    ]
    arguments = [int(each.hash()) for each in block.args()]
    return Block(arguments, given + [instruction_of(op) for op in block.ops])


def translated(runnable: Any) -> Program:
    """What `to_static` or `jit.load` hands to the executor, after all its passes."""
    names = {
        key: [None if each == _NO_NAME else each for each in found]
        for key, found in runnable.program_name_attr.items()
    }
    feeds = [each or "" for each in names["fx"] + names["fp"]]
    gradients = names["bx_g"] + names["bp_g"]
    return Program(
        block_of(runnable.forward_program.global_block()),
        block_of(runnable.backward_program.global_block()),
        names["fo"],
        names["bo_g"],
        feeds,
        gradients if len(gradients) == len(feeds) else [None] * len(feeds),
    )


def raw(variant: Variant, feeds: list[str]) -> Program:
    """A paddle.static.Program, to which qparity has added the backward pass."""
    forward, backward = Block([], []), Block([], [])
    for op in variant.program.global_block().ops:
        block = forward if op.id() in variant.forward_ops else backward
        block.instructions.append(instruction_of(op))

    def fetched(block: Block, name: str, value: Any) -> str | None:
        if value is not None:
            block.instructions.append(Instruction(FETCH, [id_of(value)], [], {"output_name": name}))
        return None if value is None else name

    return Program(
        forward,
        backward,
        [fetched(forward, f"qparity.output_{at}", each) for at, each in enumerate(variant.outputs)],
        variant.output_gradients,
        feeds,
        [fetched(backward, f"{name}@GRAD", variant.gradients.get(name)) for name in feeds],
    )
