import functools
import re

import torch

from qparity._aten.oracles import precision as p


@functools.cache
def _kinds(name):
    return [kind for kind, parts in p._PRODUCTS_INSIDE.items() if re.search(parts, name)]


def declared_loss(name, tensor):
    if tensor.dtype != torch.float32:
        return 0.0
    on = p._on_cuda if tensor.is_cuda else p._on_cpu
    return max((p._LOSS.get(on(kind) or "", 0.0) for kind in _kinds(name)), default=0.0)
