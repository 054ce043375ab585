"""Takes the trained side through one batch, until each deployed value has met its counterpart."""

from __future__ import annotations

import dataclasses
import functools
import logging

import numpy as np

from qparity._arrays import Array, same, shaped_like
from qparity._batch import Batch
from qparity._deployed import layers, pairs
from qparity._deployed.counterparts import Counterparts
from qparity._deployed.follower import Follower
from qparity._deployed.graph import Trace, Value
from qparity._deployed.pairs import Pair
from qparity._deployed.places import Places
from qparity._deployed.pool import Pool, Reading
from qparity._deployed.runner import Runner
from qparity._deployed.weights import Weights
from qparity._errors import first_line

# Each pass gets past one difference that is too large for values to say what belongs together.
_MOST_PASSES = 32


def paired_names(
    own: dict[str, tuple[int, ...]], theirs: dict[str, tuple[int, ...]]
) -> dict[str, str]:
    """Of outputs with these shapes. A file's have other names, and go by their order."""
    plain = {name.removeprefix("output."): name for name in theirs}
    found = {name: plain[short] for name in own if (short := name.removeprefix("output.")) in plain}
    rest = [name for name in theirs if name not in found.values()]
    lone = [name for name in own if name not in found]
    if any(name.startswith("output.") and not name[7:8].isdigit() for name in rest if found):
        return found
    for name in lone:
        fitting = (each for each in rest if len(lone) == len(theirs) or theirs[each] == own[name])
        if (other := next(fitting, None)) is not None:
            found[name] = other
            rest.remove(other)
    return found


@dataclasses.dataclass
class Meeting:
    own: Trace
    theirs: Trace
    follower: Follower
    # By the trained side's name, the outputs that have one shape; and the deployed side's names.
    outputs: dict[str, Pair]
    names: dict[str, str]

    @functools.cached_property
    def places(self) -> Places:
        return Places(self.own, self.theirs, self.follower)

    def is_clean(self, lone_products: int) -> bool:
        """Whether nothing is left to look into. So many products had no equal in a sound batch."""
        follower, outputs = self.follower, self.outputs.values()
        return (
            not (follower.weights.stale or self.own.unfit)
            and len(outputs) == len(self.own.outputs) == len(self.theirs.outputs)
            and all(each.passed and pairs.is_telling(each.own, each.error) for each in outputs)
            and not self.places.all()
            and self.places.lone_products() <= lone_products
        )

    def stands_for(self, real: dict[str, Array]) -> bool:
        """Whether the deployed side's real outputs are those that were traced, but for rounding."""
        if real.keys() != self.theirs.outputs.keys():
            return False
        for name, pair in self.outputs.items():
            traced, array = pair.theirs.array, real[self.names[name]]
            if not same(traced, array):
                bound = pairs.allowed(pair.own)
                if not pair.passed or traced.shape != array.shape:
                    return False
                if pairs.gap_between(pair.mine, array.reshape(pair.own.shape), bound, None).beyond:
                    return False
        return True


def _compare_outputs(own: Trace, theirs: Trace, follower: Follower) -> Meeting:
    names = paired_names(*({k: v.shape for k, v in each.outputs.items()} for each in (own, theirs)))
    outputs: dict[str, Pair] = {}
    for name, other in names.items():
        a, b = own.outputs[name], theirs.outputs[other]
        if shaped_like(b.array, a.array).shape == a.shape:
            outputs[name] = _compare(a, b)
            if outputs[name].passed and pairs.is_telling(a, outputs[name].error):
                follower.explained.add(b)
    return Meeting(own, theirs, follower, outputs, names)


def _compare(own: Value, theirs: Value) -> Pair:
    if same(own.array, theirs.array.reshape(own.shape)):
        return pairs.equal(own, Reading(theirs))
    return pairs.compare(own, Reading(theirs), pairs.allowed(own))


def meet(trained: Runner, theirs: Trace, batch: Batch, weights: Weights, whole: bool) -> Meeting:
    """Without `whole` it makes one pass, and keeps too little to explain a difference."""
    theirs.prune()
    pool, forced = Pool(theirs.results), dict[int, Reading]()
    for _ in range(_MOST_PASSES):
        follower = Follower(theirs, pool, weights, forced, whole)
        own = trained.trace(batch, follower, whole)
        meeting = Meeting(own, theirs, follower, {}, {})
        if own.unfit:
            break
        try:
            with np.errstate(all="ignore"):
                layers.place(own)
                meeting = _compare_outputs(own, theirs, follower)
                again = whole and weights.stale
                more = (
                    Counterparts(own, theirs, follower, meeting.places).propose(forced)
                    if whole and not again
                    else {}
                )
        except Exception as error:
            logging.getLogger("qparity").debug("the values could not be paired", exc_info=True)
            own.unfit = f"could not be paired with the other model ({first_line(error)})"
            break
        if not (again or more):
            break
        forced = forced | more
    return meeting
