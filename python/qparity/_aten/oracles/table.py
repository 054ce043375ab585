"""Which oracle answers for which op: the first that knows the call."""

from __future__ import annotations

import dataclasses

import torch

from qparity._aten.oracles import (
    attention,
    choices,
    convolution,
    foreach,
    moves,
    norms,
    optimizers,
    pointwise,
    products,
    quantizers,
    reductions,
    rerun,
    scattered,
    softmax,
)
from qparity._aten.oracles.arrays import is_common
from qparity._aten.oracles.call import Call
from qparity._aten.oracles.judging import Oracle, all_of
from qparity._aten.oracles.unspecified import determined_results, is_random
from qparity._trace import Examined

_FORMULAS: dict[str, Oracle] = {
    **attention.ORACLES,
    **choices.ORACLES,
    **convolution.ORACLES,
    **norms.ORACLES,
    **optimizers.ORACLES,
    **pointwise.ORACLES,
    **products.ORACLES,
    **quantizers.ORACLES,
    **reductions.ORACLES,
    **scattered.ORACLES,
    **softmax.ORACLES,
}


def _ask(oracle: Oracle, call: Call) -> Examined | None:
    try:
        return oracle(call)
    except ValueError:
        # NumPy's word for shapes that do not fit. Unless the kernel's is to blame, the bug is ours.
        if examined := rerun.wrong_shape(call):
            return examined
        raise


def answer(call: Call) -> Examined:
    common = all(map(is_common, call.tensors))
    if is_random(call):
        known = common and call.name == "native_dropout"
        given = pointwise.dropout_given_its_mask(call) if known else None
        return dataclasses.replace(given, oracle="random") if given else Examined("random")
    if parts := foreach.split(call):
        return all_of(map(answer, parts))
    oracle = moves.ORACLES.get(call.name) or (_FORMULAS.get(call.name) if common else None)
    examined = _ask(oracle, call) if oracle else None
    # Running such an op again might draw from the user's generator.
    if examined or torch.Tag.nondeterministic_seeded in call.op.tags:
        return examined or Examined("none")
    if call.narrowest is None:
        return rerun.exactly(call) or Examined("none")
    return rerun.by_sensitivity(call, determined_results(call)) or Examined("none")
