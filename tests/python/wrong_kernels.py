"""Wrong kernels, planted underneath a check, and the line that made a call."""

import inspect
import os

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class WrongKernel(TorchDispatchMode):
    """Scales the first result of `op`, in the steps of the given models only."""

    def __init__(self, op, error, models, sound, after=0):
        """`after` steps pass first."""
        super().__init__()
        self.op, self.error, self.on = op, error, False
        self.steps = {model: -after for model in models}
        for model in [*models, *sound]:
            model.register_forward_pre_hook(self._switch)

    def _switch(self, model, _):
        self.on = self.steps.get(model, -1) >= 0
        if model in self.steps:
            self.steps[model] += 1

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not self.on or str(op.overloadpacket) != self.op:
            return op(*args, **kwargs)
        # As a kernel would, it works in float32 and rounds once.
        wide = [each.float() if _is_half(each) else each for each in args]
        result = op(*wide, **kwargs)
        dtype = next(each.dtype for each in args if torch.is_tensor(each))
        if isinstance(result, tuple):
            rest = [each if each is None else each.to(dtype) for each in result[1:]]
            return ((result[0] * (1 + self.error)).to(dtype), *rest)
        result = (result * (1 + self.error)).to(dtype)
        return args[0].copy_(result) if self.op.endswith("_") else result


def _is_half(value):
    return torch.is_tensor(value) and value.dtype in (torch.float16, torch.bfloat16)


def line_of(function, text):
    """As a finding's `source`: the one line of a function that holds the text."""
    lines, first = inspect.getsourcelines(function)
    (index,) = [i for i, line in enumerate(lines) if text in line]
    return f"{os.path.basename(inspect.getsourcefile(function))}:{first + index}"
