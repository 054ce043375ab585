"""The graph that Inductor made its kernels from, and where their results lie in it."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Container
from typing import Any

from qparity._compiled.wrapper import is_external


@dataclasses.dataclass(eq=False)
class Program:
    # An fx.GraphModule, after all of Inductor's passes.
    graph: Any
    # By a buffer's name in the generated code: the node whose value it holds, and the buffers that
    # its kernel computes it from. Both are empty for code that was compiled before the check.
    nodes: dict[str, Any] = dataclasses.field(default_factory=dict)
    reads: dict[str, set[str]] = dataclasses.field(default_factory=dict)
    # The generated code, if its buffers can be read as it runs.
    wrapper: Any = None
    # By the geometry of its inputs: its calls.
    templates: dict[Any, Any] = dataclasses.field(default_factory=dict)
    # By node: what gives the numbers that it draws from a seed.
    generators: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def needed(self) -> set[str]:
        """The buffers that must really be stored. A kernel may read one under its result's name."""
        stores, found = self.wrapper.kernels, set(self.wrapper.needed)
        for name, kernel in stores.items():
            found |= {x for x in self.read_for(name, stores) if stores.get(x, kernel) != kernel}
        return found

    def read_for(self, buffer: str, known: Container[str]) -> set[str]:
        """The buffers that lead to it, back to those that are known."""
        found, waiting = set[str](), [buffer]
        while waiting:
            new = self.reads.get(waiting.pop(), set()) - found
            found |= new
            waiting += [each for each in new if each not in known]
        return found

    def kernels(self) -> dict[Any, str]:
        """For each node, a kernel that computes it. A cheap one may be computed in several."""
        stores = self.wrapper.kernels if self.wrapper else {}
        found = {node: stores[name] for name, node in self.nodes.items() if name in stores}
        for node in reversed(self.graph.graph.nodes):
            if node not in found:
                kernels = [found[each] for each in node.users if found[each]]
                # An external call computes one node, whose results others may take apart.
                apart = all(each.target is operator.getitem for each in node.users)
                found[node] = next((k for k in kernels if apart or not is_external(k)), "")
        return found


class Opaque(Exception):
    """A compiled graph's calls cannot be seen. The message says why."""
