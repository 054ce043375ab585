"""The dump that a run follows."""

from __future__ import annotations

import dataclasses
import errno
import json
import os
from pathlib import Path

from qparity import _native
from qparity._arrays import FLOAT32_EPSILON, Array
from qparity._dump import read
from qparity._keys import DIGEST, ROOT

# A property of the dump. One without it was recorded with a copy in the graph at each border, and
# has the sum of a parameter's gradients over the step.
GRADIENTS = {"gradients": "by pass"}
# A digest of the generator's state as a step found it. Its suffix keeps it out of comparisons.
GENERATOR = f"{ROOT}/generator@digest"


@dataclasses.dataclass
class LeaderStep:
    values: dict[str, Array] = dataclasses.field(default_factory=dict)
    # None in dump format 1, which has float32 in place of any.
    types: dict[str, str | None] = dataclasses.field(default_factory=dict)
    # Of the coarsest type that it was seen to work in.
    epsilon: float = FLOAT32_EPSILON
    generator: Array | None = None


class Leader:
    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        self.path = path
        self._reader = reader = _native.Reader(path)
        self._steps = reader.steps()
        keys = {key for step in self._steps for key, *_ in reader.list(step)}
        if f"{ROOT}/output" not in {key.partition(".")[0] for key in keys}:
            raise ValueError(f"to follow {path}, record both runs with layers=True")
        if any(key.endswith(DIGEST) for key in keys):
            raise ValueError(f"{path} holds only digests of some tensors; follow a Recorder's dump")
        if reader.rounded() and any(".low_digits" in key for key in keys):
            raise ValueError(f"{path} has rounded large integers; record it again")
        self.side, self.run_id = reader.side(), reader.run_id()
        self._properties = properties = reader.properties()
        self.sums_gradients = not properties.items() >= GRADIENTS.items()
        self.product_errors: dict[str, float] = json.loads(properties.get("product_errors", "{}"))

    def add_rules_to(self, rules: _native.Rules) -> None:
        """A comparison of two dumps goes by the rules of both."""
        stored = json.loads(self._properties["run"])["rules"]
        for rule in stored["tolerances"]:
            rules.tolerate(rule["pattern"], rule["rtol"], rule["atol"])
        for rule in stored["accepted"]:
            if not rule["cause"]:
                rules.accept(rule["pattern"], rule["reason"])

    def step(self, number: int) -> LeaderStep:
        if number not in self._steps:
            raise ValueError(f"{self.path} has no step {number} to follow; stop there")
        step = LeaderStep()
        for key, shape, epsilon, dtype in self._reader.list(number):
            # As Side.to_array has it.
            held = "float32" if dtype == "float16" else dtype
            value = read(self._reader, number, key, held).reshape(shape)
            if key == GENERATOR:
                step.generator = value
            elif "@" not in key or key.endswith(("@before", "@after")):
                step.values[key] = value
                step.types[key] = None if self._reader.rounded() else dtype
                step.epsilon = max(step.epsilon, epsilon)
        return step
