"""Which oracle answers for which op: the first that knows the call."""

from __future__ import annotations

import torch

from qparity._aten.oracles import convolution, moves, pointwise, products, rerun
from qparity._aten.oracles.arrays import is_common
from qparity._aten.oracles.call import Call
from qparity._aten.oracles.judging import Examined, Oracle
from qparity._aten.oracles.unspecified import is_random

_FORMULAS: dict[str, Oracle] = {
    **pointwise.ORACLES,
    **products.ORACLES,
    **convolution.ORACLES,
}


def answer(call: Call) -> Examined:
    if is_random(call):
        return Examined("random")
    oracle = moves.ORACLES.get(call.name)
    if oracle is None and all(map(is_common, call.tensors)):
        oracle = _FORMULAS.get(call.name)
    examined = oracle(call) if oracle else None
    # Running such an op again might draw from the user's generator.
    if examined is None and torch.Tag.nondeterministic_seeded not in call.op.tags:
        examined = rerun.exactly(call) if call.narrowest is None else rerun.by_sensitivity(call)
    return examined or Examined("none")
