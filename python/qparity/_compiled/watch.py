"""Puts the compiled graphs that run in one side's step into its trace."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from qparity import _native
from qparity._aten import tensors, widen
from qparity._aten.dialect import ATEN
from qparity._aten.ops import results_in, tensors_in
from qparity._aten.oracles.judging import judge
from qparity._aten.places import Places
from qparity._aten.recorder import Recorder
from qparity._aten.storages import Storages
from qparity._aten.tensors import unseen
from qparity._calls.tally import Tally
from qparity._compiled import culprit, inductor, interpreter, randomness
from qparity._compiled.execution import Execution, Stored
from qparity._compiled.inductor import Capture
from qparity._compiled.kernels import Fault, KernelCheck
from qparity._compiled.program import Opaque
from qparity._frameworks.side import Side
from qparity._native import Phase
from qparity._trace import Call, Origin, Place, Ref, Run, Version

_log = logging.getLogger("qparity")
# By model, since a later check finds its graphs compiled already.
_captures: weakref.WeakKeyDictionary[Any, list[Capture]] = weakref.WeakKeyDictionary()


class CompilerWatch:
    def __init__(
        self,
        side: Side,
        run: Run,
        places: Places,
        storages: Storages,
        recorder: Recorder,
        tally: Tally,
        examined: bool,
    ) -> None:
        self._side, self._run, self._places = side, run, places
        self._storages, self._recorder = storages, recorder
        self._tally, self._examined = tally, examined
        self._captures = _captures.setdefault(side.model, [])
        self._earlier_captures = len(self._captures)
        self.hooks = inductor.Hooks(self._execute, self._captures)
        self._executions: list[Execution] = []
        # Those that have not been examined.
        self._waiting: list[Execution] = []
        self._unfused: dict[Version, Stored] = {}
        self._faults: dict[Call, tuple[Execution, Fault]] = {}
        self._calls: list[Call] = []
        self.graphs = 0

    @functools.cached_property
    def _modules(self) -> Mapping[str, Any]:
        return self._side.modules()

    @functools.cached_property
    def _stored(self) -> dict[Version, Stored]:
        """Once the step has run."""
        return {k: v for each in self._executions for k, v in _whole(each.stored).items()}

    def is_inductor(self) -> bool:
        """Any other back end may write to the state with no call that shows it."""
        return bool(self._captures) and all(inductor.is_backend(x.backend) for x in self._captures)

    def _execute(self, compiled: Any, inputs: list[Any], call: Callable[[list[Any]], Any]) -> Any:
        recorder, storages = self._recorder, self._storages
        if not recorder.is_recording() or self._run.failure:
            return call(inputs)
        self.graphs += 1
        place, kept, why = self._places.now(), list(inputs), ""
        execution = None
        with recorder.guard("a compiled graph"), unseen():
            try:
                execution = Execution(inductor.program_of(compiled), place, self._run, storages)
            except Opaque as error:
                why = str(error)
            written = inductor.written_inputs(compiled)
            given = [
                self._take(each, written is None or i in written) for i, each in enumerate(kept)
            ]
        if self._run.failure:
            return call(inputs)
        state = torch.get_rng_state()
        # A copy of ours would be captured into a CUDA graph, or be left in its pool of memory.
        external = None if not execution or inductor.is_cuda_graph(compiled) else execution.external
        with (
            recorder.standing_by(external),
            execution.watching() if execution else contextlib.nullcontext(),
        ):
            outputs = call(inputs)
        with recorder.guard("a compiled graph"):
            if execution is not None:
                why = self._record(execution, kept, given, results_in(outputs))
            with unseen():
                if why:
                    changed = [t for i, t in enumerate(kept) if written is None or i in written]
                    self._take_as_opaque(why, place, tensors_in(kept), changed, tensors_in(outputs))
                if not state.equal(now := torch.get_rng_state()):
                    self._run.draws[tensors.to_array(now).tobytes()] = self._named(place)
        return outputs

    def _take(self, value: Any, written: bool) -> Any:
        if not torch.is_tensor(value):
            return value
        ref = self._storages.ref(value)
        ref.version.touched = True
        self._storages.hold(value, ref.version)
        if self._examined:
            self._require_unchanged(value, ref.version.call)
        if written or self._examined:
            self._storages.protect(value)
        return ref

    def _require_unchanged(self, tensor: Any, blamed: Call | None) -> None:
        """A kernel may write where its graph does not, as over a tensor that is still needed."""
        ref = self._storages.ref(tensor)
        if blamed is None or ref.version.held is None or ref.geometry is None:
            return
        before = tensors.view(ref.version.held.flat, ref)
        if before.data_ptr() != tensor.data_ptr() and not tensors.same_bits(before, tensor):
            if finding := judge(tensor, tensors.to_array(before)).finding:
                finding.explanation = "its memory was written over, and no op of a graph does that"
                finding.compiler_pass = "code generation"
                finding.pass_reason = "the graphs leave this tensor as it is"
                self._run.wrong.append((blamed, finding))

    def _record(
        self, execution: Execution, inputs: list[Any], given: list[Any], outputs: list[Any]
    ) -> str:
        """Gives the reason if the graph is opaque."""
        count, fresh = len(self._run.calls), not execution.program.templates
        try:
            execution.prepare(given)
            with unseen():
                execution.record(inputs, outputs, self._modules)
        except Exception as error:
            if len(self._run.calls) > count:
                raise
            _log.debug("a compiled graph is opaque", exc_info=True)
            return str(error) if isinstance(error, Opaque) else inductor.failure(error)
        self._check_draws(execution)
        self._executions.append(execution)
        self._waiting.append(execution)
        self._calls += execution.calls
        self._examined |= fresh
        if execution.place.phase == Phase.FORWARD:
            self._tally.compiled_ops += len(execution.calls)
        # A backward graph is free to use up what was saved for it.
        with unseen():
            for each in tensors_in(inputs) if self._examined and execution.calls else ():
                if execution.place.phase != Phase.BACKWARD or isinstance(each, torch.nn.Parameter):
                    self._require_unchanged(each, execution.calls[-1])
        return ""

    def _check_draws(self, execution: Execution) -> None:
        for draw in (each for each in execution.template.draws if each.seed and self._examined):
            version = execution.ref(draw.ref).version
            reader = next((call for call in execution.calls if version in call.reads), None)
            if reader and version.draw and version.held is not None:
                with unseen():
                    flaw = randomness.flaw_in(version.draw[0], version.held.flat)
                if flaw:
                    finding = _native.Finding(flaw)
                    finding.explanation = f"they are not what {version.draw[0]} draws"
                    finding.compiler_pass = f"lowering of {interpreter.name_of(draw.node)}"
                    finding.pass_reason = "the op gives these numbers when compiled unfused"
                    self._run.wrong.append((reader, finding))

    def _named(self, place: Place) -> Call:
        return Call(ATEN, None, "a compiled graph", (), {}, place, len(self._run.calls), [])

    def _take_as_opaque(
        self, why: str, place: Place, inputs: list[Any], changed: list[Any], outputs: list[Any]
    ) -> None:
        storages = self._storages
        self._run.unseen = self._run.unseen or f"a compiled graph is opaque: {why}"
        self._tally.by_oracle["none"] += 1
        self._tally.without_oracle.add(self._named(place).name)
        self._tally.compiled_ops += 1
        done = set(map(storages.address, inputs)) - set(map(storages.address, tensors_in(changed)))
        for each in (*tensors_in(changed), *outputs):
            if (address := storages.address(each)) not in done:
                done.add(address)
                storages.restart(each, Origin.OUTSIDE)
                storages.protect(each)

    # What the judge asks

    def examine(self, suspected: bool) -> str:
        doubt = ""
        while self._waiting and (suspected or self._examined):
            execution = self._waiting.pop(0)
            check = KernelCheck(execution.calls, execution.stored, self._tally, execution)
            with widen.in_float64():
                for fault in check.faults():
                    self._faults.setdefault(fault.call, (execution, fault))
                    self._run.wrong.append((fault.call, fault.finding))
            if (call := check.unchecked) is not None:
                doubt = doubt or (
                    f"nothing bounds what a kernel made of {call.name} in {call.place.layer}, so "
                    "an error could hide in it"
                )
        self._run.wrong.sort(key=lambda each: each[0].time)
        return doubt

    def culprit(self, call: Call) -> Call:
        if call not in self._faults:
            return call
        with widen.apart():
            blamed = culprit.blame(*self._faults[call])
        self._unfused |= _whole(self._faults[call][1].unfused)
        return blamed

    def has_stored(self, version: Version) -> bool:
        return version in self._stored or version in self._unfused

    def is_unfused(self, version: Version) -> bool:
        return version in self._unfused and version not in self._stored

    def stored_row(self, version: Version) -> Any:
        stored = self._stored.get(version) or self._unfused.get(version)
        with unseen():
            return stored and tensors.to_row(stored.row())

    def kernel_code(self, name: str) -> str:
        """Two graphs may each have a kernel of that name. The one with a fault comes first."""
        executions = [*(each for each, _ in self._faults.values()), *self._executions]
        wrappers = filter(None, (each.program.wrapper for each in executions))
        return next((each.codes[name] for each in wrappers if name in each.codes), "")

    def has_made(self, calls: set[Any]) -> bool:
        return not calls.isdisjoint(self._calls)

    def has_captured(self) -> bool:
        return len(self._captures) > self._earlier_captures

    def name_stage(self, finding: _native.Finding, calls: list[Call]) -> bool | None:
        from qparity._compiled.stages import Look, Stages

        sites = {f'", line {call.place.line.number}, ' for call in calls if call.place.line}

        def is_elsewhere(capture: Capture) -> bool:
            stacks = (node.meta.get("stack_trace") or "" for node in capture.graph.graph.nodes)
            return not any(site in stack for stack in stacks for site in sites)

        tried = bool(self._captures)
        captures = sorted(reversed(self._captures), key=is_elsewhere)
        for look, capture in itertools.product(Look, captures):
            try:
                stage = Stages(capture, look).first_wrong()
            except Exception:
                _log.debug("the stages of a graph could not be tried", exc_info=True)
                tried = False
                continue
            if stage is not None:
                finding.compiler_pass, finding.pass_reason = stage.name, stage.reason
                return True
        return False if tried else None

    def late_hooks(self, module: Any, phase: Phase) -> list[Any]:
        first = min((each.first_unknown_hook for each in self._captures), default=0)
        tables = [module._forward_pre_hooks, module._forward_hooks]
        if phase == Phase.BACKWARD:
            tables = [module._backward_pre_hooks, module._backward_hooks]
        return [hook for each in tables for number, hook in each.items() if number >= first]

    def guards_hooks(self, phase: Phase) -> str:
        module, calls = torch.nn.Identity(), list[None]()

        def model(x: Any) -> Any:
            return module(x) + 1

        with widen.apart(), inductor.uncounted(), torch.enable_grad():
            with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
                model.__code__ = model.__code__.replace()
                compiled = torch.compile(model, backend="eager")
                compiled(x := torch.zeros(1, requires_grad=True))
                add = "full_backward" if phase == Phase.BACKWARD else "forward"
                getattr(module, f"register_{add}_hook")(lambda *_: calls.append(None))
                compiled(x).backward()
        return "; torch._dynamo.config.skip_nnmodule_hook_guards = False avoids it" if calls else ""

    @contextlib.contextmanager
    def reducing(
        self,
        finding: _native.Finding,
        wrong: Call | None,
        blamed: list[Call],
        real: Callable[[Ref], Any],
        shows: Callable[[Any], bool],
    ) -> Iterator[str]:
        from qparity._compiled.reduction import Reduction

        reduction = Reduction(self._captures, shows)
        with reduction.trials():
            kernel = wrong is not None and wrong in self._faults
            if not (kernel and reduction.of_kernel(*self._faults[wrong], blamed[0], real)):  # type: ignore[index]
                backward = finding.phase == Phase.BACKWARD
                reduction.of_capture(blamed, finding.layer, self._modules, backward)
            yield reduction.note()

    def switched_off(self) -> contextlib.AbstractContextManager[Any]:
        return getattr(self._side, "uncompiled", contextlib.nullcontext)()

    def release(self) -> None:
        self._executions, self._waiting, self._faults = [], [], {}
        self._stored, self._unfused = {}, {}


def _whole(stored: dict[Version, list[Stored]]) -> dict[Version, Stored]:
    return {
        version: each
        for version, found in stored.items()
        for each in reversed(found)
        if each.needed and each.ref.covers()
    }
