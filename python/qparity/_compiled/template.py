"""A program's calls for one geometry of its inputs. They are recorded once, from a run op by op."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import torch

from qparity._aten import tensors
from qparity._aten.ops import facts_of, results_in
from qparity._aten.places import Places
from qparity._aten.recorder import Recorder
from qparity._aten.storages import Storages
from qparity._aten.tensors import unseen
from qparity._aten.widen import apart
from qparity._calls.tally import Tally
from qparity._compiled import interpreter
from qparity._compiled.program import Opaque, Program
from qparity._trace import Call, Origin, Ref, Run, Version

_MOST_KEPT = 16
_MASKS = ("aten.native_dropout", "aten.bernoulli")


@dataclasses.dataclass
class Draw:
    """Random numbers, which each run has to fill in."""

    node: Any
    ref: Ref
    # For those that a kernel makes from a seed: the op's arguments, and where the seed is.
    args: tuple[Any, ...] = ()
    seed: Ref | None = None


@dataclasses.dataclass
class Template:
    calls: list[Call] = dataclasses.field(default_factory=list)
    # The node that made each of those.
    nodes: list[Any] = dataclasses.field(default_factory=list)
    # By node: its tensor as it was made, or the number that it is.
    values: dict[Any, Any] = dataclasses.field(default_factory=dict)
    inputs: list[Ref | None] = dataclasses.field(default_factory=list)
    # The same, and the outputs, as the graph leaves them.
    ends: list[Ref | None] = dataclasses.field(default_factory=list)
    outputs: list[Ref | None] = dataclasses.field(default_factory=list)
    draws: list[Draw] = dataclasses.field(default_factory=list)
    # Whether its calls hold a number or a shape that came from a tensor's values.
    reads_values: bool = False
    # By the layer that the graph runs in: the place and the kernel of each call.
    places: dict[Any, Any] = dataclasses.field(default_factory=dict)


class _Everything(set[Any]):
    def __contains__(self, _: object) -> bool:
        return True


class _Quiet:
    def __init__(self, template: Template) -> None:
        self._template = template

    def leaks(self, *_: Any) -> None:
        self._template.reads_values = True

    counts = leaks

    def drawing(self, *_: Any) -> Any:
        raise Opaque("an op draws random numbers inside")


def template_for(program: Program, inputs: list[Any], items: list[Any]) -> Template:
    """`inputs` has a Ref for each tensor. `items` are the numbers that Python took from tensors."""
    versions = {each.version: None for each in inputs if isinstance(each, Ref)}
    numbers = {version: index for index, version in enumerate(versions)}
    key = tuple(
        (numbers[each.version], each.version.size, each.dtype, each.geometry)
        if isinstance(each, Ref)
        else each
        for each in inputs
    )
    if (template := program.templates.get(key)) is None:
        template = _Recording(items).run(program.graph, inputs)
        if not template.reads_values:
            program.templates[key] = template
            if len(program.templates) > _MOST_KEPT:
                del program.templates[next(iter(program.templates))]
    found: Template = template
    return found


class _Recording:
    def __init__(self, items: list[Any]) -> None:
        self._template, self._run = Template(), Run()
        self._storages = Storages(self._run, None)
        self._items = list(items)

    def run(self, graph: Any, inputs: list[Any]) -> Template:
        template, run = self._template, self._run
        recorder = Recorder(
            run, Places({}), self._storages, _Quiet(template), Tally(), _Everything()
        )
        with contextlib.closing(self._storages), apart():
            given = self._copies(inputs)
            template.inputs = list(map(self._ref, given))
            holders = (each for each in graph.graph.nodes if each.op == "placeholder")
            template.values |= dict(zip(holders, map(self._value, given), strict=True))
            for node in (each for each in graph.graph.nodes if each.op == "get_attr"):
                if torch.is_tensor(constant := getattr(graph, node.target)):
                    self._leaf(constant, Origin.GIVEN)
                    template.values[node] = self._ref(constant)
            with recorder:
                outputs = interpreter.run(graph, given, self._call)
            template.outputs = list(map(self._ref, results_in(outputs)))
            template.ends = list(map(self._ref, given))
        if run.failure:
            raise Opaque(run.failure)
        for ref in (*template.inputs, *(each.ref for each in template.draws)):
            if ref is not None:
                ref.version.held = None
        template.calls = run.calls
        return template

    def _copies(self, inputs: list[Any]) -> list[Any]:
        rows: dict[Version, Any] = {}
        given = []
        for each in inputs:
            if isinstance(each, Ref):
                assert each.version.held is not None
                if each.version not in rows:
                    rows[each.version] = each.version.held.flat.clone()
                    self._leaf(rows[each.version], Origin.GIVEN)
                each = tensors.view(rows[each.version], each)
            given.append(each)
        return given

    def _leaf(self, tensor: Any, origin: Origin) -> Ref:
        with unseen():
            return self._storages.restart(tensor, origin)

    def _ref(self, value: Any) -> Ref | None:
        if not torch.is_tensor(value):
            return None
        if not tensors.is_dense(value):
            raise Opaque("it has a sparse, nested or packed tensor")
        with unseen():
            return self._storages.ref(value, read=False)

    def _value(self, value: Any) -> Any:
        return self._ref(value) if torch.is_tensor(value) else value

    def _call(self, node: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        template = self._template
        result = self._result(node, args, kwargs)
        template.nodes += [node] * (len(self._run.calls) - len(template.nodes))
        if not isinstance(result, (list, tuple)):
            template.values[node] = self._value(result)
        return result

    def _result(self, node: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, op = interpreter.name_of(node), node.target
        if name == "aten._local_scalar_dense" and self._items:
            self._template.reads_values = True
            return self._items.pop(0)
        if name == "prims.inductor_lookup_seed":
            return args[0][args[1]]
        if name == "prims.convert_element_type" and self._is_drawn_for(node):
            # The numbers are as their type holds them, which is what an eager draw can take on.
            with unseen():
                rounded = args[0].to(args[1])
            draw = self._template.draws[-1]
            description = draw.ref.version.draw
            draw.ref = self._leaf(rounded, Origin.DRAWN)
            draw.ref.version.draw = description
            return rounded
        seeded = name.startswith("prims.inductor_") and "stride" not in name
        if isinstance(op, torch._ops.OpOverload) and not seeded:
            seeded = facts_of(op).draws(facts_of(op).named(args, kwargs))
        return self._drawn(node, args, kwargs) if seeded else interpreter.apply(op, args, kwargs)

    def _is_drawn_for(self, node: Any) -> bool:
        draws, source = self._template.draws, node.args[0]
        last = draws[-1] if draws else None
        return bool(last and last.node is source and last.seed and len(source.users) == 1)

    def _drawn(self, node: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, op = interpreter.name_of(node), node.target
        with unseen(), torch.random.fork_rng(_devices(args)):
            made = op(*args, **kwargs)
        if name == "aten.native_dropout":
            made = made[1]
        elif not torch.is_tensor(made) or (name.startswith("prims") and "eager" in name):
            raise Opaque(f"{name} draws random numbers inside")
        named = facts_of(op).named(args, kwargs)
        draw = Draw(node, self._leaf(made, Origin.DRAWN))
        self._template.draws.append(draw)
        description: tuple[Any, ...] = (name, *(x for x in args if isinstance(x, (int, float))))
        if name in interpreter.SEEDED:
            draw.args, draw.seed = args, self._ref(named["seed"])
            description = (f"aten.{named.get('mode', 'randint')}", *description[1:])
        elif name == "aten.native_dropout":
            draw.ref.version.draw = "aten.bernoulli_", 1 - named["p"]
            scale = 1 / (1 - named["p"]) if named["p"] < 1 else 0.0
            return torch.ops.aten.native_dropout_backward(args[0], made, scale), made
        elif name.startswith(_MASKS):
            description = "aten.bernoulli_", *description[1:]
        draw.ref.version.draw = description
        return made


def _devices(args: Any) -> list[Any]:
    found = (getattr(each, "device", each) for each in args)
    return [each for each in found if isinstance(each, torch.device) and each.type == "cuda"]
