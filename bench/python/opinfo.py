"""PyTorch's own OpInfo and ModuleInfo samples under the oracles, forward and backward.

Each sample runs as it is, where any finding is a false alarm or a fault of PyTorch's. Then every
call of the entry that gives floating-point numbers is made again with its results 1% too large,
until one that this changes is found. An entry counts as sensitive if, for every op that it calls,
some such call is found. It exits with 1 if a finding is not explained, and needs expecttest.
"""

import argparse
import collections
import contextlib
import dataclasses
import functools
import itertools
import random
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from qparity._aten.oracles import examine
from qparity._trace import Examined

ERROR = 0.01
_QUOTIENT = ("[nan,", "the vector code gives NaN where the quotient overflows float32")
# Findings that are PyTorch's fault: what the finding's words hold, and why. They count like others.
FAULTS = {
    "fmod": _QUOTIENT,
    "remainder": _QUOTIENT,
    "soft_margin_loss": ("[inf,", "it stores an exponential, which overflows float16"),
    "soft_margin_loss_backward": ("[nan,", "it stores an exponential, which overflows float16"),
    "linalg_matrix_exp": ("float16[", "it accepts half types, and gives arbitrary numbers"),
}


def tensors_in(value: Any) -> list[Any]:
    return [each for each in _pytree.tree_leaves(value) if isinstance(each, torch.Tensor)]


def is_dense(tensor: Any) -> bool:
    return bool(tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized)


def scale_results(op: Any, args: Any, returned: Any, error: float) -> bool:
    """Scales what the op returned, or else its first operand, in place. Did that change it?"""
    changed = False
    for tensor in tensors_in(returned if op._schema.returns else args[:1]):
        inexact = tensor.is_floating_point() or tensor.is_complex()
        if inexact and is_dense(tensor) and tensor.data_ptr() and tensor.element_size() > 1:
            tensor = tensor.data
            # An expanded tensor has each of its values once.
            once = tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
            wide = once.to(torch.promote_types(once.dtype, torch.float64))
            scaled = (wide * (1 + error)).to(once.dtype)
            changed |= bool(((scaled != once) & once.isfinite()).any())
            once.copy_(scaled)
    return changed


@dataclasses.dataclass
class Tally:
    calls: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    # For each op, its first finding.
    alarms: dict[str, str] = dataclasses.field(default_factory=dict)
    # For each op whose result a planted error changed, whether one was found.
    planted: dict[str, bool] = dataclasses.field(default_factory=dict)
    # What the oracles raised.
    crashes: list[Exception] = dataclasses.field(default_factory=list)


def described(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [described(each) for each in value[:4]]
    return (
        f"{str(value.dtype)[6:]}{list(value.shape)}" if isinstance(value, torch.Tensor) else value
    )


class Examining(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, tally: Tally, error: float) -> None:
        super().__init__()
        self._tally, self._error = tally, error

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tally, name = self._tally, op.overloadpacket.__name__
        viewing = op.is_view or torch.Tag.inplace_view in op.tags
        if viewing or not all(map(is_dense, tensors_in((args, kwargs)))):
            return op(*args, **kwargs)
        if self._error and (tally.planted.get(name) or "empty" in name):
            return op(*args, **kwargs)
        made: list[Any] = []
        changed = False

        def run() -> Any:
            nonlocal changed
            returned = op(*args, **kwargs)
            # A result that shares an operand's memory would take the operand with it.
            if self._error and (op._schema.is_mutable or not _shares(returned, (args, kwargs))):
                changed = scale_results(op, args, returned, self._error)
            made.append(returned)
            return returned

        try:
            returned, examined = examine(op, args, kwargs, run)
        except Exception as error:
            if made:
                tally.crashes.append(error)
            raise
        if not self._error:
            self._note(name, examined, args, kwargs)
        elif changed and examined.oracle != "random":
            tally.planted[name] = examined.finding is not None
        return returned

    def _note(self, name: str, examined: Examined, args: Any, kwargs: Any) -> None:
        self._tally.calls[examined.oracle] += 1
        if (found := examined.finding) and name not in self._tally.alarms:
            numbers = f"{found.differing} x {list(found.values)} may differ by {found.bound:.2g}"
            self._tally.alarms[name] = f"{found.detail or numbers} {described(args)} {kwargs or ''}"


def _shares(results: Any, operands: Any) -> bool:
    def storages(value: Any) -> set[int]:
        return {each.untyped_storage().data_ptr() for each in tensors_in(value) if is_dense(each)}

    return bool(storages(results) & storages(operands) - {0})


def backward(output: Any) -> None:
    outputs = [each for each in tensors_in(output) if each.requires_grad and is_dense(each)]
    if outputs:
        torch.autograd.backward(outputs, [torch.randn_like(each) for each in outputs])


Run = Callable[[], Any]


def op_runs(info: Any, device: str, dtype: Any) -> Iterator[Run]:
    if dtype not in info.supported_dtypes(device):
        return
    grad = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
    for sample in info.sample_inputs(device, dtype, requires_grad=grad):
        yield lambda s=sample: info(s.input, *s.args, **s.kwargs)  # type: ignore[misc]


def module_runs(info: Any, device: str, dtype: Any) -> Iterator[Run]:
    for training in (True, False) if info.train_and_eval_differ else (True,):
        for sample in info.module_inputs_func(info, device, dtype, True, training):
            if sample.forward_input is None:
                continue
            made, given = sample.constructor_input, sample.forward_input
            module = info.module_cls(*made.args, **made.kwargs).to(device, dtype).train(training)
            yield lambda m=module, g=given: m(*g.args, **g.kwargs)  # type: ignore[misc]


def entries(device: str = "cpu") -> dict[str, Callable[[Any], Iterator[Run]]]:
    # Importing these freezes PyTorch's global flags, and seeds its generator.
    with torch.backends.__allow_nonbracketed_mutation(), torch.random.fork_rng():
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db
    found = {info.full_name: functools.partial(op_runs, info, device) for info in op_db}
    return found | {info.name: functools.partial(module_runs, info, device) for info in module_db}


def sweep(runs: Callable[[Any], Iterator[Run]], dtype: Any, limit: int, seed: int) -> Tally:
    tally = Tally()
    for error in (0.0, ERROR):
        torch.manual_seed(seed)
        samples = list(itertools.islice(runs(dtype), 500))
        for run in random.Random(seed).sample(samples, min(limit, len(samples))):
            # PyTorch refuses some samples in some types, and some after an error was planted.
            with contextlib.suppress(Exception), Examining(tally, error):
                backward(run())
    return tally


def report(dtype: Any, tallies: dict[str, Tally]) -> None:
    calls = sum((each.calls for each in tallies.values()), collections.Counter[str]())
    changed = [each.planted for each in tallies.values() if each.planted]
    sensitive = sum(all(each.values()) for each in changed)
    blind = collections.Counter(op for each in changed for op, found in each.items() if not found)
    print(f"{dtype}: {sum(bool(each.calls) for each in tallies.values())} entries make calls")
    print(f"  calls      {calls.total()}:", end="")
    print(",".join(f" {name} {count / calls.total():.1%}" for name, count in calls.most_common()))
    print(f"  findings   in {sum(bool(each.alarms) for each in tallies.values())} entries")
    print(f"  crashes    in {sum(bool(each.crashes) for each in tallies.values())} entries")
    print(f"  1% shows   in {sensitive} of {len(changed)} ({sensitive / max(len(changed), 1):.1%})")
    print(
        "  missed in ", ", ".join(f"{op} {count}" for op, count in blind.most_common()), flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="entries; all if none is given")
    parser.add_argument("--sample", type=int, help="only this many entries, drawn by the seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--limit", type=int, default=10, help="samples for each entry")
    parser.add_argument("--dtypes", default="float32,bfloat16")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    known = entries(options.device)
    names = options.names or list(known)
    if options.sample:
        names = random.Random(options.seed).sample(names, min(options.sample, len(names)))
    unexplained = 0
    for dtype in (getattr(torch, each) for each in options.dtypes.split(",")):
        tallies = {}
        for name in names:
            tallies[name] = tally = sweep(known[name], dtype, options.limit, options.seed)
            for op, words in tally.alarms.items():
                print(f"FINDING {name}, {op}: {words}", flush=True)
                if op in FAULTS and FAULTS[op][0] in words:
                    print(f"        PyTorch's fault: {FAULTS[op][1]}")
                else:
                    unexplained += 1
            unexplained += len(tally.crashes)
            for error in tally.crashes[:1]:
                place = traceback.extract_tb(error.__traceback__)[-3:]
                lines = " ".join(f"{Path(each.filename).name}:{each.lineno}" for each in place)
                print(f"CRASH {name}: {error!r} at {lines}", flush=True)
        report(dtype, tallies)
    sys.exit(bool(unexplained))


if __name__ == "__main__":
    main()
