"""The state from which a follower's step starts: it is held to the leader's, and then is that."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from qparity import _native
from qparity._arrays import FLOAT32_EPSILON, Array, is_float, same, shaped_like
from qparity._calls import arrays
from qparity._calls.difference import SIDES, Difference
from qparity._calls.findings import Findings
from qparity._frameworks.side import Side
from qparity._keys import JSON
from qparity._native import Phase
from qparity._recording import settings, steps
from qparity._recording.bounds import DUMP, LIVE
from qparity._recording.leader import SETTINGS, Leader, LeaderStep
from qparity._recording.taps import Taken, is_border


def state_in(step: LeaderStep, suffix: str) -> dict[str, Array]:
    return {key.removesuffix(suffix): x for key, x in step.values.items() if key.endswith(suffix)}


def adopt(side: Side, optimizer: Any, theirs: Mapping[str, Array]) -> None:
    for key, tensor in steps.state_of(side, optimizer).items() if theirs else ():
        # A float, as in dump format 1, would spoil a large integer.
        if (other := theirs.get(key)) is not None and (side.epsilon(tensor) or not is_float(other)):
            if other.squeeze().shape == tuple(n for n in tensor.shape if n != 1):
                side.assign(tensor, other)


def restore(
    side: Side, optimizer: Any, state: Mapping[str, Array], types: Mapping[str, str], plain: Any
) -> None:
    """For a follower that begins late. `plain` has the slots that are numbers."""
    tensors, own = side.tensors(), steps.state_of(side, optimizer)
    for key, value in {**state, **plain}.items() if optimizer is not None else ():
        owner, _, name = key.rpartition(".")
        if key not in own and owner in tensors:
            side.add_slot(optimizer, tensors[owner], name, value, types.get(key))
    for key, tensor in tensors.items():
        # An observer gives its buffers their shapes when it first runs.
        if key in state and not side.needs_gradient(tensor) and len(tensor.shape) <= 1:
            side.assign(tensor, state[key])
    adopt(side, optimizer, state)


def at_first(own: list[Taken], theirs: Mapping[str, Array]) -> Iterator[Difference]:
    """Both runs must begin alike, to the bit. A float64 may have come by way of float32."""
    values = {each.entry.key.removesuffix("@before"): each.value for each in own}
    for key in values | dict(theirs):
        value = values.get(key)
        wide = value is not None and is_float(value) and value.itemsize > 4
        bound = FLOAT32_EPSILON * abs(value) if value is not None and wide else 0.0
        if (found := _difference(key, theirs.get(key), value, bound)) is not None:
            found.finding.cause = "start-values"
            found.finding.explanation = "the runs start from different state"
            yield found


def between_steps(
    own: list[Taken], theirs: Mapping[str, Array], left: Mapping[str, Array], findings: Findings
) -> Iterator[Difference]:
    """`left` is the state that the last step left on both sides."""
    for taken in own:
        key, value = taken.entry.key.removesuffix("@before"), taken.value
        if key not in theirs or key not in left or same(theirs[key], value):
            continue
        bound = arrays.last_digits(FLOAT32_EPSILON) * arrays.size_of(value) * is_float(value)
        if (found := _difference(key, theirs[key], value, bound)) is None:
            continue
        still = [same(shaped_like(left[key], each), each) for each in (theirs[key], value)]
        if any(still):
            name = SIDES[LIVE if still[DUMP] else DUMP]
            found.finding.explanation = f"only {name} has changed it since the step before"
            yield found
        else:
            findings.cannot_compare(
                found.entry,
                f"both runs change {key} before step {findings.verdict.steps}, and to different "
                "values; put what does that, such as an evaluation, inside a recorder.step()",
            )


def _difference(key: str, theirs: Array | None, own: Array | None, bound: Any) -> Difference | None:
    finding: _native.Finding | None
    if theirs is None or own is None or shaped_like(theirs, own).shape != own.shape:
        shapes = ("missing" if each is None else list(each.shape) for each in (theirs, own))
        finding = _native.Finding(
            "   ".join(f"{a} {b}" for a, b in zip(SIDES, shapes, strict=True))
        )
    elif same(theirs := shaped_like(theirs, own), own):
        return None
    elif (finding := arrays.mismatch(theirs, own, bound)) is None:
        return None
    finding.side_reason = "the numbers do not say which state is meant"
    return Difference(steps.entry_at(key, Phase.START), finding)


def accumulated(leader: Leader, number: int) -> set[str]:
    """The keys of the parameters whose gradients, as this step begins, no update has used yet."""

    def read(step: int, suffix: str) -> dict[str, Array]:
        return state_in(leader.step(step, suffix), suffix) if step in leader.steps else {}

    for earlier in sorted((each for each in leader.steps if each < number), reverse=True):
        gradients = read(earlier, ".grad").items()
        # An evaluation, which has none, may lie in between.
        if given := {key for key, each in gradients if not is_border(key) and each.any()}:
            before = read(earlier - 1, "@after") | read(earlier, "@before")
            return not_updated(given, before, read(earlier, "@after"))
    return set(leader.step(min(leader.steps), JSON).texts.get(SETTINGS, {}).get("gradients", ()))


def not_updated(
    keys: set[str], before: Mapping[str, Array], after: Mapping[str, Array]
) -> set[str]:
    """Those of the parameters of which neither the value nor a slot has moved."""
    moved = [key for key, each in after.items() if key not in before or not same(before[key], each)]
    return keys - {*moved, *(key.rpartition(".")[0] for key in moved)}


class Unrestored:
    """What a follower that began late has otherwise than the leader, and no dump could give it."""

    def __init__(self, theirs: LeaderStep, own: settings.Attributes) -> None:
        self._theirs = theirs.texts.get(SETTINGS)
        moved = self._theirs["attributes"] if self._theirs else {}
        self._attributes = [
            f"{name} is {own.now.get(name)} here, and was {moved.get(name, 'never changed')}"
            for name in sorted(moved.keys() | own.moved)
            if name not in moved or moved[name] != own.now.get(name)
        ]
        self.optimizer: list[dict[str, Any]] = []

    def may_explain(self, found: Difference, scaled: bool) -> str:
        """Words for it, if it may. `scaled` says that a gradient scaler is at work."""
        updated = found.entry.phase in (Phase.OPTIMIZER, Phase.END)
        if self._theirs is None:
            return "an earlier qparity made the recording, without its settings"
        if self._attributes:
            return self._attributes[0]
        if scaled and found.finding.cause == "gradient-scaled":
            return "a gradient scaler is at work"
        for theirs, own in zip(self._theirs["optimizer"], self.optimizer, strict=True):
            for name in own.keys() & theirs.keys() if updated else ():
                if own[name] != theirs[name]:
                    return f"the optimizer's {name} is {own[name]} here, and was {theirs[name]}"
        return ""
