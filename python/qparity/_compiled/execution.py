"""One run of a compiled graph: what its kernels really gave, and the calls that it stands for."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from qparity._aten import tensors
from qparity._aten.dialect import ATEN
from qparity._aten.ops import facts_of, results_in, tensors_in
from qparity._aten.storages import Storages
from qparity._aten.tensors import HeldTensor, unseen
from qparity._aten.widen import apart
from qparity._compiled import inductor, interpreter, sources
from qparity._compiled.program import Opaque, Program
from qparity._compiled.template import Draw, Template, template_for
from qparity._compiled.wrapper import is_external
from qparity._trace import Call, Geometry, Place, Ref, Run, Version

_DRAWS_AS = {"prims.inductor_seeds": "aten.randint", "prims.inductor_seed": "aten.randint"}


@dataclasses.dataclass
class Stored:
    """A tensor of the graph, as a kernel really left it."""

    ref: Ref
    value: Any
    buffer: str = ""
    kernel: str = ""
    # False if nothing outside its kernel needs it, so that it may never have been written.
    needed: bool = True

    def row(self) -> Any:
        value, size = self.value, self.ref.version.size
        if tensors.geometry_of(value) == self.ref.geometry:
            return value.as_strided((size,), (1,))
        row = value.new_empty(size)
        tensors.view(row, self.ref).copy_(value)
        return row


@dataclasses.dataclass
class External:
    """A call that the generated code made through the dispatcher."""

    name: str
    shapes: list[Any]
    # None for those that are known otherwise.
    operands: list[Any]
    # The kernel that wrote each operand, if that is known.
    kernels: list[str]
    results: list[Any]


def _random_states() -> dict[str, Any]:
    generators = torch.default_generator, *torch.cuda.default_generators
    return {str(each.device): each.get_state() for each in generators}


class Execution:
    def __init__(self, program: Program, place: Place, run: Run, storages: Storages) -> None:
        self.program, self.place = program, place
        self._run, self._storages = run, storages
        self._buffers: dict[str, Any] = {}
        self._drawn: list[External] = []
        self._items: list[Any] = []
        self._random_states = _random_states()
        # The storages whose buffer is no node's, such as a copy in another layout, and the kernel
        # that wrote each.
        self._nameless: dict[int, str] = {}
        # Those that read one of these, and all where the buffers cannot be read.
        self.externals: list[External] = []
        self.calls: list[Call] = []
        self.stored: dict[Version, list[Stored]] = {}
        self.template = Template()
        self._versions: dict[Version, Version] = {}

    # While it runs

    def watching(self) -> contextlib.AbstractContextManager[None]:
        wrapper = self.program.wrapper
        return wrapper.reporting(self._report) if wrapper else contextlib.nullcontext()

    def _report(self, **buffers: Any) -> None:
        program = self.program
        with unseen():
            for name, each in buffers.items():
                if not torch.is_tensor(each) or not tensors.is_dense(each):
                    continue
                if name not in program.nodes:
                    self._nameless[each.untyped_storage()._cdata] = program.wrapper.kernels[name]
                else:
                    self._nameless.pop(each.untyped_storage()._cdata, None)
                    # What is returned is kept as an output.
                    self._buffers[name] = None if name in program.wrapper.returned else each.clone()

    def external(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not isinstance(op, torch._ops.OpOverload) or facts_of(op).is_view:
            return op(*args, **kwargs)
        facts = facts_of(op)
        draws = facts.draws(facts.named(args, kwargs))
        given = [each for each in tensors_in(args) if tensors.is_dense(each)]
        blind = self.program.wrapper is None
        kernels = [self._nameless.get(each.untyped_storage()._cdata, "") for each in given]
        operands = [x.clone() if blind or k else None for x, k in zip(given, kernels, strict=True)]
        result = op(*args, **kwargs)
        if facts.short == "_local_scalar_dense":
            self._items.append(result)
        elif draws or any(each is not None for each in operands):
            kept = draws or blind
            made = [x.clone() if kept and torch.is_tensor(x) else None for x in results_in(result)]
            external = External(facts.name, [each.shape for each in given], operands, kernels, made)
            (self._drawn if draws else self.externals).append(external)
        return result

    # Afterwards

    def prepare(self, given: list[Any]) -> None:
        """`given` are the inputs as the graph found them, with a Ref for each tensor."""
        template = self.template = template_for(self.program, given, self._items)
        for own, real in zip(template.inputs, given, strict=True):
            if own is not None:
                self._versions[own.version] = real.version
        with apart():
            for draw in template.draws:
                self._fill(draw)

    def record(self, inputs: list[Any], outputs: list[Any], modules: Mapping[str, Any]) -> None:
        template = self.template
        if len(outputs) != len(template.outputs):
            raise Opaque("it has other outputs than its graph")
        for call, (place, placed, kernel) in zip(
            template.calls, self._places(modules), strict=True
        ):
            self._add(call, place, placed, kernel)
        self._tie(inputs, outputs)
        wrapper = self.program.wrapper
        for name, value in self._buffers.items():
            own = template.values.get(node := self.program.nodes[name])
            if not isinstance(own, Ref) or own.version.call is None or "empty" in node.name:
                continue
            ref, kernel = self.ref(own), wrapper.kernels[name]
            if value is None:
                for each in self.stored.get(ref.version, ()):
                    each.buffer, each.kernel = name, kernel
            elif ref.geometry and ref.geometry.shape == value.shape:
                if ref.dtype is tensors.type_of(value.dtype):
                    needed = name in self.program.needed or is_external(kernel)
                    self._store(Stored(ref, value, name, kernel, needed))
        self._buffers.clear()

    def _store(self, stored: Stored) -> None:
        self.stored.setdefault(stored.ref.version, []).append(stored)

    def _places(self, modules: Mapping[str, Any]) -> list[tuple[Place, bool, str]]:
        template, outer = self.template, self.place
        if (key := outer[:2]) not in template.places:
            kernels, found = self.program.kernels(), {}
            for node in dict.fromkeys(template.nodes):
                layer = sources.layer_of(node, outer.layer, modules)
                place = Place(layer or outer.layer, outer.phase, sources.line_of(node))
                found[node] = place, layer is not None, kernels[node]
            template.places[key] = [found[node] for node in template.nodes]
        places: list[tuple[Place, bool, str]] = template.places[key]
        return places

    def _version(self, own: Version) -> Version:
        if (version := self._versions.get(own)) is None:
            version = self._versions[own] = Version(own.dtype, own.size, None, own.origin, own.held)
            version.draw, version.device = own.draw, own.device
            if own.previous is not None:
                version.previous = self._version(own.previous)
        return version

    def ref(self, own: Ref) -> Ref:
        """For one of the template's."""
        return Ref(self._version(own.version), own.dtype, own.geometry, own.reinterpret)

    def _add(self, own: Call, place: Place, placed: bool, kernel: str) -> None:
        refs: dict[Ref, Ref] = {}

        def real(value: Any) -> Any:
            if type(value) is not Ref:
                return value
            return refs.get(value) or refs.setdefault(value, self.ref(value))

        reads = list(map(self._version, own.reads))
        call = Call(ATEN, own.op, own.name, *own.mapped(real), place, len(self._run.calls), reads)
        call.made = [(index, real(ref)) for index, ref in own.made]
        call.written = [(real(before), real(after)) for before, after in own.written]
        call.outputs = list(map(self._version, own.outputs))
        call.operand_loss, call.kernel, call.placed = own.operand_loss, kernel, placed
        call.in_graph = True
        for version in reads:
            version.touched = True
        for version in call.outputs:
            version.call = call
            self._run.work += version.size
        self._run.calls.append(call)
        self.calls.append(call)

    def _fill(self, draw: Draw) -> None:
        if draw.seed is not None:
            seed = self.ref(draw.seed)
            assert seed.version.held is not None
            value = self._generator(draw)([tensors.view(seed.version.held.flat, seed).clone()])[0]
        else:
            value = self._drawn_by(draw)
        ref = self.ref(draw.ref)
        row = value.new_zeros(ref.version.size, dtype=tensors.torch_type(ref.dtype))
        tensors.view(row, ref).copy_(value)
        ref.version.held = HeldTensor(row)
        self._run.held.append(ref.version.held)

    def _drawn_by(self, draw: Draw) -> Any:
        assert draw.ref.geometry is not None
        name = interpreter.name_of(draw.node)
        name = _DRAWS_AS.get(name, name).removesuffix("_")
        for each in self._drawn:
            value = each.results[-1]
            if each.name.removesuffix("_") == name and value.shape == draw.ref.geometry.shape:
                self._drawn = [other for other in self._drawn if other is not each]
                return value
        if name == "aten.randint":
            # A wrapper in C++ draws its seeds unseen, and so does a CUDA graph.
            device, shape = draw.ref.version.device, draw.ref.geometry.shape
            generator = torch.Generator(device).set_state(self._random_states[device])
            seeds = torch.randint(-(2**63), 2**63 - 1, shape, generator=generator, device=device)
            if generator.get_state().equal(_random_states()[device]):
                return seeds
        raise Opaque(f"the random numbers of {name} were not seen")

    def _generator(self, draw: Draw) -> Callable[[list[Any]], Any]:
        """No kernel stores them, so the op is compiled on its own, and gets the same seed."""
        assert draw.seed is not None and draw.ref.geometry is not None
        key = draw.node.target, repr([each for each in draw.args if not torch.is_tensor(each)])
        if key not in self.program.generators:
            graph = torch.fx.Graph()
            seed = graph.placeholder("seed")
            args = tuple(seed if torch.is_tensor(each) else each for each in draw.args)
            graph.output((graph.call_function(draw.node.target, args, draw.node.kwargs),))
            example = torch.zeros((), dtype=torch.int64, device=draw.seed.version.device)
            module = torch.fx.GraphModule(torch.nn.Module(), graph)
            self.program.generators[key] = inductor.lower(module, [example])
        generator: Callable[[list[Any]], Any] = self.program.generators[key]
        return generator

    def _tie(self, inputs: list[Any], outputs: list[Any]) -> None:
        """The real tensors become copies of the graph's values."""
        storages, template = self._storages, self.template
        # By address: the version that each input ends at.
        ends: dict[int, Version] = {}
        for tensor, start, end in zip(inputs, template.inputs, template.ends, strict=True):
            if start is None or end is None or (address := storages.address(tensor)) in ends:
                continue
            ends[address] = self._version(end.version)
            if end.version is not start.version:
                whole = Geometry((end.version.size,), (1,), 0)
                ref = Ref(self._version(end.version), end.version.dtype, whole)
                row = tensors.row_of(tensor, tensors.torch_type(ref.dtype))
                storages.follow(tensor)
                self._copy(ref, row, False)
                self._store(Stored(ref, self._kept(row)))
        pairs = [(t, self.ref(r)) for t, r in zip(outputs, template.outputs, strict=True) if r]
        # Any other output in an input's memory has taken that over.
        covered = {
            storages.address(t) for t, r in pairs if ends.get(storages.address(t)) is r.version
        }
        started = set()
        for tensor, ref in sorted(pairs, key=lambda pair: -pair[0].numel()):
            if (address := storages.address(tensor)) not in covered:
                if self._copy(ref, tensor, address in started).covers():
                    covered.add(address)
                started.add(address)
        for tensor, ref in pairs:
            self._store(Stored(ref, self._kept(tensor)))

    def _copy(self, source: Ref, tensor: Any, into: bool) -> Ref:
        op = torch.ops.aten.copy_.default if into else torch.ops.aten.clone.default
        maker = source.version.call
        place, time = maker.place if maker else self.place, len(self._run.calls)
        call = Call(ATEN, op, facts_of(op).name, (source,), {}, place, time, [source.version])
        call.placed = maker is not None and maker.placed
        before = self._storages.ref(tensor, read=False) if into else None
        ref = self._storages.advance(tensor, call)
        if before is None:
            call.made = [(0, ref)]
        else:
            call.args, call.written = (before, source), [(before, ref)]
            call.reads.append(before.version)
        call.outputs = [ref.version]
        self._run.calls.append(call)
        return ref

    def _kept(self, tensor: Any) -> Any:
        """A backward graph may write over what the forward graph saved for it."""
        ref = self._storages.ref(tensor)
        self._storages.hold(tensor, ref.version)
        assert ref.version.held is not None
        self._storages.protect(tensor)
        return tensors.view(ref.version.held.flat, ref)
