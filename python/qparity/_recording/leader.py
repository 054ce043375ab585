"""The dump that a run follows."""

from __future__ import annotations

import dataclasses
import enum
import errno
import json
import os
from pathlib import Path
from typing import Any

from qparity import _native
from qparity._arrays import FLOAT32_EPSILON, Array
from qparity._dump import read
from qparity._keys import CALL_VALUE, DIGEST, JSON, ROOT, name_of

# A digest of the generator's state as a step found it. Its suffix keeps it out of comparisons.
GENERATOR = f"{ROOT}/generator@digest"
# The names of a step's JSON texts.
PROGRAM, SETTINGS = "program", "settings"


class Layout(enum.Enum):
    """What a recording takes, which its follower has to take too. The dump's properties say."""

    # With the batch's integers, frozen state and calls, and without a checkpoint's second pass.
    CALLS = {"gradients": "by pass", "recording": "with calls"}
    BY_PASS = {"gradients": "by pass"}
    # With a copy in the graph at each border, and the sum of a parameter's gradients over the step.
    SUMMED = dict[str, str]()


@dataclasses.dataclass
class LeaderStep:
    values: dict[str, Array] = dataclasses.field(default_factory=dict)
    # None in dump format 1, which has float32 in place of any.
    types: dict[str, str | None] = dataclasses.field(default_factory=dict)
    # Of the coarsest type that it was seen to work in.
    epsilon: float = FLOAT32_EPSILON
    generator: Array | None = None
    # By name, its JSON texts, and by key the operands of its calls that are no other tensor.
    texts: dict[str, Any] = dataclasses.field(default_factory=dict)
    operands: dict[str, Array] = dataclasses.field(default_factory=dict)


class NoSuchStep(ValueError):
    pass


class Leader:
    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        self.path = path
        self._reader = reader = _native.Reader(path)
        self.steps = reader.steps()
        keys = {key for step in self.steps for key, *_ in reader.list(step)}
        if f"{ROOT}/output" not in {key.partition(".")[0] for key in keys}:
            raise ValueError(f"to follow {path}, record both runs with layers=True")
        if any(key.endswith(DIGEST) for key in keys):
            raise ValueError(f"{path} holds only digests of some tensors; follow a Recorder's dump")
        if reader.rounded() and any(".low_digits" in key for key in keys):
            raise ValueError(f"{path} has rounded large integers; record it again")
        self.side, self.run_id = reader.side(), reader.run_id()
        self._properties = properties = reader.properties()
        if "begins_late" in properties or json.loads(properties.get("verdict", "{}")).get("first"):
            raise ValueError(
                f"{path} is of a follower that began late or diverged; follow the first run's dump"
            )
        self.layout = next(each for each in Layout if properties.items() >= each.value.items())
        self.product_errors: dict[str, float] = json.loads(properties.get("product_errors", "{}"))

    def add_rules_to(self, rules: _native.Rules) -> None:
        """A comparison of two dumps goes by the rules of both."""
        stored = json.loads(self._properties["run"])["rules"]
        for rule in stored["tolerances"]:
            rules.tolerate(rule["pattern"], rule["rtol"], rule["atol"])
        for rule in stored["accepted"]:
            if not rule["cause"]:
                rules.accept(rule["pattern"], rule["reason"])

    def require(self, number: int) -> None:
        if number not in self.steps:
            first, last = min(self.steps), max(self.steps)
            raise NoSuchStep(
                f"{self.path} has no step {number} to follow; keep to its steps, {first} to {last}"
            )

    def step(self, number: int, suffix: str = "") -> LeaderStep:
        """Those of its tensors whose keys end so."""
        self.require(number)
        step = LeaderStep()
        for key, shape, epsilon, dtype in self._reader.list(number):
            if not key.endswith(suffix):
                continue
            # As Side.to_array has it.
            held = "float32" if dtype == "float16" else dtype
            value = read(self._reader, number, key, held).reshape(shape)
            if key == GENERATOR:
                step.generator = value
            elif key.endswith(JSON):
                step.texts[name_of(key).removesuffix(JSON)] = json.loads(value.tobytes())
            elif key.endswith(CALL_VALUE):
                step.operands[key] = value
            elif "@" not in key or key.endswith(("@before", "@after")):
                step.values[key] = value
                step.types[key] = None if self._reader.rounded() else dtype
                step.epsilon = max(step.epsilon, epsilon)
        return step
