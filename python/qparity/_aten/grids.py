"""The levels that PyTorch's own fake quantizers round to."""

from __future__ import annotations

from qparity._aten.ops import facts_of
from qparity._trace import Call, Grid, Ref

# The functional form of the op that observes too returns its new state, in this order.
_RETURNED = {"scale": 4, "zero_point": 5}


def grid_of(call: Call) -> Grid | None:
    if not call.made or not ("fake_quant" in call.name or "_fq_" in call.name):
        return None
    named = facts_of(call.op).named(call.args, call.kwargs)
    if "backward" in call.name or not named.keys() >= {"scale", "zero_point", "quant_min"}:
        return None
    after = {before.version: now for before, now in call.written}
    made = dict(call.made) if call.name.endswith("_functional") else {}

    def used(name: str) -> Ref | float:
        given = named[name]
        if not isinstance(given, Ref):
            return float(given)
        return made.get(_RETURNED[name]) or after.get(given.version, given)

    axis = named.get("axis", named.get("ch_axis", 0))
    levels = named["quant_min"], named["quant_max"]
    return Grid(call.args[0], call.made[0][1], used("scale"), used("zero_point"), *levels, axis)
