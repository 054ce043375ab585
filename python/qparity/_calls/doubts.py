"""Reasons why models that showed no difference have still not been shown to agree."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from qparity._frameworks.side import Side
from qparity._keys import ROOT, is_within, layer_of, name_of, parent_of

COPY_ADVICE = "if the rewrite or compiler works in place, give it a copy.deepcopy of the model"


def shared_modules(sides: list[Side]) -> str:
    """An in-place rewrite of a shallow copy rewrites the original too. Other code around the same
    modules, such as a compiler, a wrapper or a trace, is worth comparing."""
    a, b = sides
    if a.root is b.root or a.eager != b.eager:
        return ""
    tables = [
        (vars(a.root).get(name), vars(b.root).get(name)) for name in ("_parameters", "_graph")
    ]
    if any(own is not None and own is other for own, other in tables):
        return f"one model is a shallow copy of the other; {COPY_ADVICE}"
    if _code(a.root) != _code(b.root):
        return ""
    theirs = {*map(_identity, b.modules().values())}
    inner = {path: module for path, module in a.modules().items() if path != ROOT}
    shared = [path for path, module in inner.items() if _identity(module) in theirs]
    # A frozen backbone or an activation may serve both.
    if len(shared) < len(inner):
        all_frozen = not any(map(a.needs_gradient, a.root.parameters()))
        shared = [
            path
            for path in shared
            if any(all_frozen or a.needs_gradient(each) for each in inner[path].parameters())
            or (parent_of(path) not in shared and _has_only_buffers(inner[path]))
        ]
    if not shared:
        return ""
    return f"{shared[0]} is one module in both models, and was compared with itself; {COPY_ADVICE}"


def _has_only_buffers(module: Any) -> bool:
    """As a quantizer has."""
    return bool([*module.buffers()]) and not [*module.parameters()]


def _code(module: Any) -> Any:
    """A subclass with no methods of its own is the same code."""
    return next(each for each in type(module).__mro__ if any(map(callable, vars(each).values())))


def _identity(module: Any) -> int:
    """Shallow copies of a module have the same."""
    return id(vars(module).get("_parameters", module))


def no_gradients(training_steps: int) -> str:
    """For a check with an optimizer in which no gradient was compared."""
    if not training_steps:
        why = "every step ran in eval mode; call train() on both models, or leave out the optimizer"
    else:
        why = (
            "the loss needs none, or all are 0; check outside inference_mode, with parameters "
            "that require gradients, or leave out the optimizer"
        )
    return f"an optimizer was given, but no gradient was compared, since {why}"


def lone_state(
    side: Side, keys: list[str], training: bool, changed: Callable[[str], bool]
) -> Iterator[tuple[str, str]]:
    """Of the `keys` that have no counterpart, those that matter, and why. A constant shows in the
    outputs. A gradient or an update does not."""
    tensors = side.tensors() if keys else {}
    for key in keys:
        if key not in tensors or name_of(key) == "num_batches_tracked":
            continue
        if training and side.needs_gradient(tensors[key]):
            what, lost = "is trained", "gradient"
        elif changed(key) and not _only_observes(side.modules(), key):
            what, lost = "changes", "update"
        else:
            continue
        yield (
            key,
            f"the {side.name}'s {key} {what} and has no counterpart, so its {lost} was not "
            "compared; keep it alike in both models, or name it in `accept`",
        )


def _only_observes(modules: dict[str, Any], key: str) -> bool:
    """The state of a stock quantizer that is switched off reaches nothing."""
    return any(
        is_within(layer_of(key), path) and not getattr(module, "fake_quant_enabled", True)
        for path, module in modules.items()
    )
