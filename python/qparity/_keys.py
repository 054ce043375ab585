"""A tensor's key is `<module path>/<name>`, as in every dump."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

# The model itself, whose path in named_modules() is empty, and the loss function.
ROOT = "(model)"
LOSS = "(loss)"
LOSS_KEY = f"{LOSS}/output"
# The suffixes of what a dump holds beside the tensors that were compared: the bytes of a JSON text,
# a call's operand or result, a scale that no buffer holds, and what stands for a large tensor.
JSON = "@json"
CALL_VALUE = "@value"
COMPUTED = "@computed"
DIGEST = "@stats"

Visit = Callable[[str, Any], Any]


def state_key(dotted: str) -> str:
    path, _, name = dotted.rpartition(".")
    return f"{path or ROOT}/{name}"


def layer_of(key: str) -> str:
    return key.rpartition("/")[0]


def name_of(key: str) -> str:
    return key.rpartition("/")[2]


def parent_of(path: str) -> str:
    return path.rpartition(".")[0] or ROOT


def ancestors_of(path: str) -> list[str]:
    """With itself, from the inside out."""
    return [path] if path == ROOT else [path, *ancestors_of(parent_of(path))]


def is_within(path: str, outer: str) -> bool:
    return outer in (ROOT, path) or path.startswith(outer + ".")


def numbered(name: str, call: int) -> str:
    """A further call of a module has tensors of its own: `output#2`."""
    return name if call == 1 else f"{name}#{call}"


def replayed_key(key: str) -> str:
    """Of what the replay in float64 made of a tensor."""
    name, at, moment = key.partition("@")
    return f"{name}.float64{at}{moment}"


def unescaped(key: str) -> str:
    return key.replace("%40", "@")


# The compiler traces the functions below, so they keep to plain Python.


def escaped(name: Any) -> str:
    """In a dump `@` begins a suffix, such as `@after`, so a name of the user's cannot hold one."""
    return f"{name}".replace("@", "%40")


def map_outputs(visit: Visit, value: Any, name: str = "output") -> Any:
    """Replaces each leaf by visit(name, leaf). The names are `output`, `output.0`, `output.a`."""
    if isinstance(value, (tuple, list)):
        items = [map_outputs(visit, each, f"{name}.{i}") for i, each in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        mapped = {
            key: map_outputs(visit, each, f"{name}.{escaped(key)}") for key, each in value.items()
        }
        if type(value) is dict:
            return mapped
        for key, each in mapped.items():
            value[key] = each
        return value
    return visit(name, value)


def map_fields(visit: Visit, value: Any) -> Any:
    """As map_outputs, and into a dataclass too."""
    if isinstance(value, (dict, type)) or not dataclasses.is_dataclass(value):
        return map_outputs(visit, value)
    for field in dataclasses.fields(value):
        mapped = map_outputs(visit, getattr(value, field.name), f"output.{field.name}")
        object.__setattr__(value, field.name, mapped)
    return value


def map_inputs(visit: Visit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The names are `input`, `input2`, `input.mask`. A list or dict is left as it is, since the
    module may be meant to change it."""

    def descend(name: str, value: Any) -> Any:
        if type(value) is tuple:
            return tuple([descend(f"{name}.{i}", each) for i, each in enumerate(value)])
        return visit(name, value)

    return (
        tuple([descend(f"input{i + 1}" if i else "input", each) for i, each in enumerate(args)]),
        {key: descend(f"input.{escaped(key)}", each) for key, each in kwargs.items()},
    )
