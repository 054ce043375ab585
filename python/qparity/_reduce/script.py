"""A script that shows a fault, as parts that can be changed, and as text."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from qparity._arrays import Array
from qparity._trace import Call, Ref
from qparity._types import DType

# The command replaces only a file that starts with this.
MARK = "Written by qparity reduce"
_SIZE = re.compile("\0([0-9]+)\0")
_OTHER_SIZE = "a.flatten().shape != b.flatten().shape"
_MAIN = r"""if __name__ == "__main__":
    wrong = [pair for pair in zip(results(reference), results(candidate)) if differs(*pair)]
    print("reference {}\ncandidate {}".format(*wrong[0]) if wrong else "they agree")
    sys.exit(1 if wrong else 0)"""


class Unwritable(Exception):
    """A call has no spelling that needs only the framework."""


class Spelling(Protocol):
    """How a script says things in one framework. `module` has randn, rand, randint, full,
    nan_to_num and allclose, with the same arguments in each."""

    module: str
    seed: str
    tensor: str

    def cast(self, expression: str, dtype: str, device: str = "cpu") -> str: ...

    def permuted(self, expression: str, axes: list[int]) -> str: ...

    def strided(self, row: str, ref: Ref) -> str:
        """The tensor as a view of its whole storage."""

    def literal(self, value: Any) -> str:
        """Of an argument that is no tensor, number, text or list. Raises Unwritable."""

    def call(self, call: Call, text: Callable[[Any], str]) -> tuple[str, bool]:
        """With whether it gives several results. `text` spells an argument."""

    def changed(self, call: Call) -> list[tuple[Ref, Ref]]:
        """The operands that it writes to, before and after."""

    def helpers(self, code: str) -> list[str]:
        """The lines that define what this code uses."""


@dataclasses.dataclass(eq=False)
class Input:
    real: Array
    dtype: DType
    device: str = "cpu"
    gradient: bool = False
    # No other values mean anything, since only one side reads it.
    fixed: bool = False
    # An expression in place of the real values, which are then nobody's data.
    made: str = ""


@dataclasses.dataclass
class Body:
    # They read x0, x1 and so on. A size in them is marked, so that it can shrink with the inputs.
    statements: list[str]
    results: list[str]


@dataclasses.dataclass
class Draft:
    spelling: Spelling
    inputs: list[Input]
    reference: Body
    # Or an expression that makes it from the reference, by a compiler.
    candidate: Body | str
    remarks: list[str]
    backward: bool = False
    # Lines that set the framework up as the user has.
    settings: list[str] = dataclasses.field(default_factory=list)
    # Whether a number in its statements came out of a tensor.
    holds_data: bool = False
    # Whether they draw random numbers, and whether they make choices.
    draws: bool = False
    rounds: bool = False
    # Whether the fault shows on infinite inputs.
    infinite: bool = False
    # Whether both sides use the same kernels.
    exact: bool = True

    def __post_init__(self) -> None:
        self.exact &= not self.compiles

    @property
    def compiles(self) -> bool:
        return isinstance(self.candidate, str)

    def bodies(self) -> Iterator[tuple[str, Body]]:
        yield "reference", self.reference
        if isinstance(self.candidate, Body):
            yield "candidate", self.candidate

    def ops(self) -> int:
        return max(len(body.statements) for _, body in self.bodies())

    def tolerance(self) -> float:
        """Of the largest element: well above what sound kernels differ by."""
        code = " ".join(each for _, body in self.bodies() for each in body.statements)
        epsilons = [each.dtype.eps for each in self.inputs if each.dtype.itemsize > 1]
        epsilons += [
            eps
            for name, eps in (("bfloat16", 2**-7), (".float16", 2**-10))
            if name in code and self.compiles
        ]
        coarsest = max([2.0**-23, *epsilons])
        return float(f"{coarsest * (4 if coarsest > 2**-23 else 8 if self.exact else 64):.0e}")

    def text(self, inputs: list[str], sizes: Mapping[int, int]) -> str:
        """`inputs` are expressions. `sizes` has the new size for some of the old."""
        module, spelling = self.spelling.module, self.spelling
        names = ", ".join(f"x{at}" for at in range(len(inputs)))
        blocks = []
        for name, body in self.bodies():
            lines = [*body.statements, f"return [{', '.join(body.results)}]"]
            blocks.append([f"def {name}({names}):", *(f"    {each}" for each in lines)])
        if isinstance(self.candidate, str):
            blocks[-1] += ["", f"candidate = {self.candidate}"]
        code = "\n".join(line for block in blocks for line in block)
        head = [f"# {MARK}. It exits with 1 while the fault is there, and with 0 once it is gone."]
        head += [f"# {comment(each)}" for each in self.remarks]
        head += ["import operator"] * ("operator." in code) + [
            "import sys",
            f"import {module}",
            *self.settings,
        ]
        outcome = ["return function(*given)" + " + given" * self.compiles]
        if self.backward:
            outcome = [
                "made = function(*given)",
                "ramps = [torch.arange(y.numel()).cos().view(y.shape).to(y.device) for y in made]",
                "sum((y * ramp).sum() for y, ramp in zip(made, ramps)).backward()",
                "return [y.detach() for y in made] + [x.grad for x in given if x.grad is not None]",
            ]
        widened = ", ".join(spelling.cast(name, "float64") + ".flatten()" for name in "ab")
        unlike = "a.dtype != b.dtype or a.shape != b.shape"
        largest = f"float({module}.nan_to_num(a, 0.0, 0.0, 0.0).abs().max())"
        tail = [
            f"def inputs():\n    return [{', '.join(inputs)}]",
            "\n    ".join(
                ["def results(function):", f"{spelling.seed}(0)", "given = inputs()", *outcome]
            ),
            "\n    ".join(
                [
                    "def differs(a, b):",
                    f"unlike = {unlike if self.compiles else _OTHER_SIZE}",
                    f"a, b = {widened}",
                    f"allowed = {self.tolerance():g} * {largest}",
                    f"return unlike or not {module}.allclose(a, b, 0.0, allowed, True)",
                ]
            ),
            _MAIN,
        ]
        parts = [head, spelling.helpers(code), *blocks]
        text = "\n\n".join(["\n".join(each) for each in parts if each] + tail) + "\n"
        return _SIZE.sub(lambda found: str(sizes.get(int(found[1]), found[1])), text)


def comment(text: str) -> str:
    """A name of the user's stays within its line, and declares no encoding."""
    printable = "".join(each if each.isprintable() else "?" for each in text)
    return re.sub(r"coding(?=[:=])", "coding ", printable)


def size(number: int) -> str:
    return f"\0{number}\0" if number >= 0 else str(number)


def number(value: bool | int | float | complex) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value)


def plain(value: Any, other: Callable[[Any], str]) -> str:
    """An argument. `other` spells what is no plain value of Python's."""
    if value is None or value is Ellipsis or type(value) is str:
        return repr(value)
    if type(value) in (bool, int, float, complex):
        return number(value)
    if isinstance(value, (list, tuple)) and not hasattr(value, "_fields"):
        items = [size(each) if type(each) is int else plain(each, other) for each in value]
        return f"[{', '.join(items)}]"
    return other(value)
