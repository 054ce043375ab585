"""Hypotheses about how the modules are wired and set up."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from qparity._arrays import same
from qparity._causes.case import Case, Cause, close
from qparity._keys import ROOT, parent_of
from qparity._native import Phase
from qparity._pairing import class_name
from qparity._quantizers.audit import SideRun

_BOOKKEEPING = r".*name.*|inplace|_built|_is_full_backward_hook|_cast_to_low_precision"
_BY_ATTRIBUTE = {
    r".*(rate|averaging_constant|momentum|decay)": "moving-rate",
    r".*(q(uant)?_?(min|max)|bits?|bit_length|reduce_range)": "level-range",
}


def _hooks_of(side_run: SideRun, layer: str) -> list[tuple[str, str]]:
    """Each hook's name, and whether it runs before or after the module."""
    module = side_run.module(layer)
    found = side_run.side.forward_hooks(module) if module is not None else ([], [])
    return [
        (getattr(hook, "__name__", type(hook).__name__), when)
        for when, each in zip(("before", "after"), found, strict=True)
        for hook in each
    ]


def hooks(case: Case) -> Cause | None:
    if None in case.modules or not all(each.side.shows_hooks for each in case.side_runs):
        return None
    own, other = (_hooks_of(each, case.layer) for each in case.side_runs)
    if [when for _, when in own] == [when for _, when in other]:
        return None

    def drop_hooks() -> None:
        for each in case.side_runs:
            each.side.drop_forward_hooks()

    if not case.vanishes(drop_hooks):
        return None
    if moved := _moved_hook(case):
        return moved
    if len(own) != len(other) and set(own) == set(other):
        side = int(len(other) > len(own))
        return Cause("hook-ran-twice", f"{case.names[side]} has a forward hook twice", side)
    said = f"{len(own)} in {case.names[0]} and {len(other)} in {case.names[1]}"
    return Cause("hook-lost", f"the module's forward hooks number {said}")


def _moved_hook(case: Case) -> Cause | None:
    """Each side has a hook of one name in a place where the other has not, and one is here."""
    places = [
        {(*hook, path) for path in case.side_runs[0].modules for hook in _hooks_of(side_run, path)}
        for side_run in case.side_runs
    ]
    for own, other in itertools.product(
        sorted(places[0] - places[1]), sorted(places[1] - places[0])
    ):
        if own[0] == other[0] and case.layer in (own[2], other[2]):
            said = [f"{when} {path}" for _, when, path in (own, other)]
            text = f"a hook runs {said[0]} in {case.names[0]}, and {said[1]} in {case.names[1]}"
            return Cause("hook-moved", text)
    return None


def merged_calls(case: Case) -> Cause | None:
    calls = [each.calls(case.layer) for each in case.side_runs]
    if case.phase != Phase.OBSERVE or 0 in calls or calls[0] == calls[1]:
        return None
    said = f"{calls[0]} in {case.names[0]} and {calls[1]} in {case.names[1]}"
    return Cause("stateful-calls-merged", f"the module's calls in a step number {said}")


def bypassed(case: Case) -> Cause | None:
    """A quantizer that one side calls and the other does not, or that hands its input on."""
    if case.phase not in (Phase.OBSERVE, Phase.FORWARD) or case.is_norm_or_dropout:
        return None
    for side, side_run in enumerate(case.side_runs):
        other = case.side_runs[1 - side]
        for path in other.trace.calls if side_run.side.tappable else ():
            near = case.layer in (path, parent_of(path)) or parent_of(case.layer) == path
            if not near or not re.search(
                "(?i)quant", class_name(other.modules.get(path)) + path.rpartition(".")[2]
            ):
                continue
            module = other.modules.get(path)
            switched_on = bool(getattr(module, "fake_quant_enabled", True))
            if path == ROOT or f"{path}/weight" in other.side.tensors() or not switched_on:
                continue
            if path not in side_run.trace.calls and (
                path in side_run.modules or _is_alone(path, side_run, other)
            ):
                return case.left_in_float(side, f"never calls {path}")
            x, y = side_run.trace.used(f"{path}/input"), side_run.trace.values.get(f"{path}/output")
            theirs = other.trace.values.get(f"{path}/output")
            if x is not None and y is not None and theirs is not None:
                if same(x, y) and not close(x, theirs) and path == case.layer:
                    return case.left_in_float(side, "hands the input on as it is")
    return None


def _is_alone(path: str, lacking: SideRun, having: SideRun) -> bool:
    """No module of the other side could be the same under another name."""
    siblings = {each for each in lacking.trace.calls if parent_of(each) == parent_of(path)}
    return siblings <= set(having.modules)


def settings_of(module: Any, *ignored: str) -> dict[str, object]:
    return {
        name: value
        for name, value in (vars(module) if module is not None else {}).items()
        if isinstance(value, (bool, int, float, str))
        and name not in ignored
        and not re.fullmatch(_BOOKKEEPING, name)
    }


def _shown(setting: object) -> str:
    """A verdict is stored and passed around, so it leaves out the folders of this machine."""
    return re.sub(r"(?<![\w.])/.*/", ".../", repr(setting))


def _related(case: Case) -> Iterator[str]:
    """The layer, what was fused into it, and parts that it reads without calling them."""
    own = case.side_runs[0]
    yield case.layer
    yield from sorted(own.pairing.fused.get(case.layer, ()))
    for path in own.modules:
        if path != ROOT and parent_of(path) == case.layer and not own.calls(path):
            yield path


def kept_outside_the_checkpoint(case: Case) -> Cause | None:
    """The same code holds other tensors in plain attributes, which only its past can explain."""
    (own, other), side = case.modules, case.side_runs[0].side
    if own is None or type(own) is not type(other) or not all(r.side.eager for r in case.side_runs):
        return None
    held = {name: each for name, each in vars(own).items() if side.is_tensor(each)}
    differing = {
        name: each
        for name, each in held.items()
        if not side.is_tensor(theirs := vars(other).get(name))
        or not same(side.to_array(each), side.to_array(theirs))
    }
    if not differing or settings_of(own) != settings_of(other):
        return None
    copies = {name: side.from_array(side.to_array(each), each) for name, each in differing.items()}
    if not case.vanishes(partial(vars(other).update, copies)):
        return None
    names = " and ".join(f"{case.layer}.{name}" for name in differing)
    text = f"the sides differ in {names}, which state_dict() leaves out, so a checkpoint loses it"
    return Cause("not-in-checkpoint", text)


def attributes(case: Case) -> Cause | None:
    first, second = case.names
    for path in _related(case):
        modules = [each.module(path) for each in case.side_runs]
        # A rewrite may leave a new module in training mode, to no effect.
        ignored = () if class_name(modules[0]) == class_name(modules[1]) else ("training",)
        own, other = (settings_of(each, *ignored) for each in modules)
        differing = [name for name in own if other.get(name, own[name]) != own[name]]
        constants = [name for name in differing if (own[name], other[name]) in case.constants]
        # A program that has been built no longer reads its attributes.
        side = 0 if case.side_runs[0].side.eager else 1
        taken = {name: (other, own)[side][name] for name in differing}
        if not constants:
            if not (taken and case.vanishes(partial(vars(modules[side]).update, taken))):
                continue
        text = "; ".join(
            f"{path}.{name} is {_shown(own[name])} in {first} and {_shown(other[name])} in {second}"
            for name in differing
        )
        if "training" in differing:
            return Cause("mode-frozen", text)
        patterns = {} if "Norm" in class_name(modules[0]) else _BY_ATTRIBUTE
        known = (cause for each, cause in patterns.items() if re.fullmatch(each, differing[0]))
        return Cause(next(known, "attribute-changed"), text)
    return None
