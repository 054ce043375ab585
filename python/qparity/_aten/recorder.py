"""Records the ATen calls of a step from underneath it, and has each examined as it returns."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from qparity import _heap, _progress
from qparity._aten import collectives, ops, oracles
from qparity._aten.dialect import ATEN
from qparity._aten.draws import Draws
from qparity._aten.evaluate import plainly
from qparity._aten.ops import Facts, tensors_in
from qparity._aten.oracles.precision import declared_loss
from qparity._aten.placements import is_pretended
from qparity._aten.places import Places
from qparity._aten.points import Drawn
from qparity._aten.prims import IN_ATEN
from qparity._aten.storages import Storages
from qparity._aten.tensors import Handle, is_dense, is_wrapper, type_of, unseen
from qparity._calls.tally import Tally
from qparity._errors import first_line
from qparity._keys import LOSS
from qparity._native import Phase
from qparity._trace import (
    OPTIMIZER,
    Call,
    Examined,
    Origin,
    Place,
    Ref,
    Run,
    Version,
)
from qparity._types import Device

_TRUSTED = ("aten", "prims", "quantized", "quantized_decomposed", "c10d", "_c10d_functional")


class Listener(Protocol):
    def leaks(self, tensor: Any, place: Place) -> None:
        """Just before Python gets its values."""

    def counts(self, tensor: Any, place: Place) -> None:
        """Just before its values decide a shape."""

    def drawing(self, generator: Any, device: Any) -> Drawn:
        """Just before random numbers are drawn."""


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise a compiled function that the model calls would run uncompiled."""
        return True

    def __init__(
        self,
        run: Run,
        places: Places,
        storages: Storages,
        listener: Listener,
        tally: Tally,
        known: set[Any] | None,
        draws: Draws | None = None,
    ) -> None:
        """Every call is examined, or with `known` only those of a kind that is not in it yet."""
        super().__init__()
        self._storages = storages
        self.kinds: set[Any] = set()
        self._run = run
        self._places = places
        self._listener = listener
        self._tally = tally
        self._known, self._draws = known, draws
        self._in_its_place: Callable[..., Any] | None = None

    def is_recording(self) -> bool:
        """It is off the stack while it, or anything of ours, is at work."""
        modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
        hidden = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)
        return not hidden and not self._in_its_place and any(mode is self for mode in modes)

    @contextlib.contextmanager
    def standing_by(self, make: Callable[..., Any] | None) -> Iterator[None]:
        """While a compiled graph runs. `make` gets each op with its arguments, and calls it."""
        self._in_its_place = make or plainly
        try:
            yield
        finally:
            self._in_its_place = None

    @contextlib.contextmanager
    def guard(self, what: str) -> Iterator[None]:
        """Keeps an error of ours from the user's code."""
        try:
            yield
        except Exception as error:
            self.fail(what, error)

    def fail(self, what: str, error: Exception) -> None:
        """The step runs on unrecorded, and the check is inconclusive."""
        reason = first_line(error)
        logging.getLogger("qparity").debug("a call could not be recorded", exc_info=error)
        self._run.failure = self._run.failure or (
            f"{what} in {self._places.layer} could not be recorded ({reason})"
        )

    # After a graph break, Dynamo would compile it.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._in_its_place is not None:
            return self._in_its_place(op, args, kwargs)
        if op is torch.ops.aten.equal.default and not all(map(torch.is_tensor, args)):
            # TorchScript compares its constants, some of which reach a mode as plain numbers.
            return bool(args[0] == args[1])
        if self._run.failure or not isinstance(op, torch._ops.OpOverload) or is_pretended():
            return op(*args, **kwargs)
        if any(map(is_wrapper, types)):
            # The subclass goes first, and we see what it makes of the call.
            return NotImplemented
        facts = ops.facts_of(op)
        if facts.is_composite and all(map(is_dense, tensors_in(args))):
            with self:
                return ops.decompose(op, args, kwargs)
        if op.namespace == "fsdp" and (kernel := collectives.python_kernel(op)) is not None:
            with self:
                return op._op_dk(kernel, *args, **kwargs)
        formula = IN_ATEN.get(facts.name)
        if self._draws and args and (formula := formula or self._draws.from_uniform(op, args[0])):
            with self:
                return formula(*args, **kwargs)
        place = self._places.now()
        _progress.at(place.layer)
        returned: list[Any] = []

        def run() -> Any:
            try:
                returned.append(op(*args, **kwargs))
            except Exception as error:
                self._run.error, self._run.error_place = error, place
                self._run.error_op = facts.name
                raise
            return returned[0]

        try:
            self._record(op, facts, args, kwargs, place, run)
        except Exception as error:
            if error is self._run.error:
                raise
            self.fail(facts.name, error)
        return returned[0] if returned else op(*args, **kwargs)

    def _record(
        self,
        op: Any,
        facts: Facts,
        args: Any,
        kwargs: dict[str, Any],
        place: Place,
        run: Callable[[], Any],
    ) -> None:
        if facts.is_view and all(map(is_dense, tensors_in(args))) and "nested" not in facts.short:
            if facts.short.startswith("resize"):
                with unseen():
                    self._storages.protect(args[0])
            elif facts.short == "lift_fresh":
                # It is a constant, unless Python has had a tensor's values to make it from.
                time = len(self._run.calls)
                computed = any(each.may_reach(place.layer, time) for each in self._run.leaks)
                with unseen():
                    if self._storages.version_of(args[0]) is None:
                        self._storages.restart(
                            args[0], Origin.OUTSIDE if computed else Origin.GIVEN
                        )
            run()
            return
        if facts.is_collective and collectives.is_collective(op):
            self._communicate(op, args, kwargs, place, run)
            return
        named = facts.named(args, kwargs)
        targets = [each for name in facts.written(named) for each in tensors_in(named[name])]
        with unseen():
            if facts.short == "_local_scalar_dense":
                self._listener.leaks(args[0], place)
            call, refs = self._begin(op, facts, args, kwargs, named, place)
            for tensor in targets:
                self._storages.protect(tensor)
                self._storages.follow(tensor)
            # An op of the user's may write where it has not said so.
            for tensor in tensors_in(args) if op.namespace not in _TRUSTED else ():
                if is_dense(tensor) and not any(tensor is each for each in targets):
                    self._storages.expose(tensor)
            drawn = None
            if facts.draws(named):
                device = named.get("device") or getattr(args[0], "device", "cpu")
                drawn = self._listener.drawing(named.get("generator"), torch.device(device))

        dense = all(ref.geometry is not None for ref in refs.values())
        kind = op, place.layer, place.phase, *(ref.dtype for ref in refs.values())
        self.kinds.add(kind)
        examined = None
        if facts.is_empty or (self._known is not None and kind in self._known):
            result = run()
        elif dense:
            result, examined = oracles.examine(op, args, kwargs, run)
        else:
            result, examined = run(), Examined("none")

        with unseen():
            made = self._finish(call, refs, targets, result)
            if drawn is not None and facts.short == "native_dropout":
                self._take_mask(call, named, result, drawn)
            elif drawn is not None or facts.is_collective:
                self._take_as_it_came(call, made, drawn)
        if not made:
            # These answer in Python, so whatever they read is as good as a flag.
            self._run.flags += call.reads if facts.short in ("equal", "allclose") else ()
            return
        first = made[0][0]
        call.operand_loss = declared_loss(facts.short, first.dtype, first.device)
        if self._run.flat:
            graphed = self._places.in_graph()
            call.placed = self._run.compiler is not None and not graphed
            call.in_graph = not call.placed and place.layer not in (LOSS, OPTIMIZER)
            if graphed and place.phase == Phase.FORWARD:
                self._tally.compiled_ops += 1
            elif call.placed and place.phase == Phase.FORWARD and place.layer != LOSS:
                self._tally.eager_ops[place.layer] += 1
        self._run.calls.append(call)
        work = sum(version.size for version in call.outputs)
        self._run.work += work
        _heap.made(work)
        if examined is not None:
            self._tally.add(call, examined)
            if examined.finding is not None:
                self._run.wrong.append((call, examined.finding))
                # For the dumps: a second try of the call may well be right.
                with unseen():
                    for tensor, ref in made:
                        self._storages.hold(tensor, ref.version)

    def _communicate(
        self, op: Any, args: Any, kwargs: dict[str, Any], place: Place, run: Callable[[], Any]
    ) -> None:
        """What other ranks have had a hand in stands as it came."""
        storages, targets = self._storages, collectives.written(op, args, kwargs)
        with unseen():
            sent = [storages.ref(t, read=False).version for t in collectives.sent(op, args)]
            for version in sent:
                version.touched = True
            for tensor in targets:
                storages.protect(tensor)
        result = run()
        with unseen():
            collectives.wait(op, result)
            named = ops.facts_of(op).named(args, kwargs)
            for tensor in targets or tensors_in(result):
                storages.receive(tensor, collectives.joint_of(op, named, sent, place.layer))

    def _begin(
        self,
        op: Any,
        facts: Facts,
        args: Any,
        kwargs: dict[str, Any],
        named: dict[str, Any],
        place: Place,
    ) -> tuple[Call, dict[int, Ref]]:
        """Gives the call without its results, and its operands by their ids."""
        refs: dict[int, Ref] = {}
        reads: dict[Version, None] = {}
        for tensor in filter(is_dense, facts.counted(named)):
            self._listener.counts(tensor, place)
            refs[id(tensor)] = self._storages.frozen(tensor)

        def convert(value: Any, name: str) -> Any:
            if isinstance(value, (list, tuple)):
                return tuple([convert(each, name) for each in value])
            if isinstance(value, torch.dtype):
                return type_of(value)
            if isinstance(value, torch.device):
                return Device(value)
            if isinstance(value, torch.ScriptObject):
                return Handle(value)
            if not isinstance(value, torch.Tensor):
                return value
            read = name not in facts.ignores
            needed = read and not (facts.fills and name == "self")
            ref = refs[id(value)] = refs.get(id(value)) or self._storages.ref(value, needed)
            written = name in facts.writes
            ref.version.touched |= read or written
            if read or ref.geometry is None or (written and not ref.covers()):
                reads[ref.version] = None
            return ref

        positional = tuple(map(convert, args, facts.arguments))
        keywords = {name: convert(each, name) for name, each in kwargs.items()}
        time = len(self._run.calls)
        return Call(ATEN, op, facts.name, positional, keywords, place, time, list(reads)), refs

    def _finish(
        self, call: Call, refs: dict[int, Ref], targets: list[Any], result: Any
    ) -> list[tuple[Any, Ref]]:
        """Gives each tensor that the call made or changed."""
        storages = self._storages
        versions: dict[int, Version] = {}
        made = []

        def advance(tensor: Any) -> Ref:
            if (address := storages.address(tensor)) in versions:
                ref = storages.ref(tensor, read=False)
            else:
                ref = storages.advance(tensor, call)
                versions[address] = ref.version
            made.append((tensor, ref))
            return ref

        for tensor in targets:
            call.written.append((refs[id(tensor)], advance(tensor)))
        operands = {ref.version for ref in refs.values()}
        for index, tensor in enumerate(ops.results_in(result)):
            if not isinstance(tensor, torch.Tensor) or id(tensor) in refs:
                continue
            if storages.version_of(tensor) not in operands:
                call.made.append((index, advance(tensor)))
        call.outputs = list(versions.values())
        return made

    def _take_as_it_came(
        self, call: Call, made: list[tuple[Any, Ref]], drawn: Drawn | None
    ) -> None:
        call.made, call.written, call.outputs = [], [], []
        # Numbers that are drawn around a tensor, as by bernoulli(p), are more than noise.
        noise = drawn is not None and len(made) == 1 and not call.reads
        origin = Origin.DRAWN if noise else Origin.OUTSIDE
        taken = [(tensor, self._storages.restart(tensor, origin)) for tensor, _ in made]
        if drawn is not None:
            for _, ref in taken:
                ref.version.draw = call.name, *call.numbers()
            drawn(call, taken if noise else [])

    def _take_mask(self, call: Call, named: dict[str, Any], result: Any, drawn: Drawn) -> None:
        """The fused dropout counts as a draw and a product, as the plain one is."""
        (output, mask), rate = result, named["p"]
        own, ref = mask.clone(), self._storages.restart(mask, Origin.DRAWN)
        ref.version.draw = "aten.bernoulli_", 1 - rate
        drawn(call, [(mask, ref)])
        scale = 1 / (1 - rate) if rate < 1 else 0.0
        call.op, call.args = (
            torch.ops.aten.native_dropout_backward.default,
            (call.args[0], ref, scale),
        )
        if not mask.equal(own):
            output.copy_(call.op(named["input"], mask, scale))
        call.kwargs, call.made, call.outputs = {}, call.made[:1], call.outputs[:1]
        call.reads.append(ref.version)
