"""Which modules are meant to quantize, by their classes and names. No package is imported."""

from __future__ import annotations

import functools
import re
from types import FunctionType
from typing import Any

from qparity._reach import is_users

_LIBRARIES = ("torch", "torchao", "brevitas", "paddle")
_STOCK = re.compile(
    r"FakeQuantizeBase|FakeQuantizerBase|BaseQuanter|LinearQuanterDequanter|FakeQuant\w*(AbsMax|LSQPlus)"
)
_OBSERVERS = re.compile(r"ObserverBase|BaseObserver")
# These stand where there is to be no quantizer.
_PLACEHOLDERS = re.compile(r"(Placeholder|Noop|Recording|ReuseInput)Observer|DerivedObserver\w*")
_QUANTIZES = re.compile(r"quant(?!il|um|it)|lsq|(?<![a-z])pact|dorefa|binariz|(^|_)fq($|_)")
# As pre_quant_norm: the last word says what it is.
_STANDS_BESIDE = re.compile(r"(norm|_ln|drop(out)?|pool|scaler?|rotation|transform)_?\d*$")
_HELPS = re.compile(r"observer|stub|dequant|identity|wrapper|loss|config")


def _is_a_librarys(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _LIBRARIES


def _derives(module: Any, names: re.Pattern[str] | str) -> bool:
    return any(_is_a_librarys(c) and re.fullmatch(names, c.__name__) for c in type(module).__mro__)


def is_home_made(module: Any) -> bool:
    return not _is_a_librarys(type(module))


def is_stock(module: Any) -> bool:
    """An observer counts, since one that stands alone has taken a quantizer's place."""
    if _derives(module, "QuantProxyFromInjector"):
        return _has_work(module)
    return (_derives(module, _STOCK) or only_observes(module)) and not _derives(
        module, _PLACEHOLDERS
    )


def only_rounds(module: Any) -> bool:
    """Whether a library vouches that it changes its input in no other way."""
    return not is_home_made(module) and _derives(module, _STOCK)


def only_observes(module: Any) -> bool:
    return _derives(module, _OBSERVERS)


def has_no_range(module: Any) -> bool:
    """Whether its observer has seen nothing, and nobody has set its scale in that one's place."""
    lowest = getattr(getattr(module, "activation_post_process", None), "min_val", None)
    if lowest is None or not _derives(module, "FakeQuantize") or switch_of(module):
        return False
    # The fused kind takes its scale from its range at every call.
    unset = _derives(module, r"Fused\w+") or bool((module.scale == 1).all())
    return unset and bool(lowest.isinf().all())


def _has_work(proxy: Any) -> bool:
    """Brevitas gives every layer a proxy for each of its tensors, most of them empty."""
    if _derives(proxy, r"BiasQuantProxy\w*"):
        if all(getattr(each, "bias", None) is None for each in proxy.tracked_module_list):
            return False
    return bool(getattr(proxy, "_is_quant_enabled", proxy.tensor_quant is not None))


def is_named_so(path: str, module: Any) -> bool:
    names = [type(module).__name__.lower(), path.rpartition(".")[2].lower()]
    said = [each for each in names if not _STANDS_BESIDE.search(each)]
    return any(map(_QUANTIZES.search, said)) and not any(map(_HELPS.search, names))


def has_code_to_round(module: Any) -> bool:
    """Whether its methods, or what they call, round and take a gradient round that."""
    kind: type = type(module)
    names = _names_in(kind)
    if any(each.startswith("fake_quantize") for each in names):
        return True
    return bool(names & {"round", "round_"} and names & {"detach", "apply"})


@functools.lru_cache(maxsize=256)
def _names_in(kind: type) -> set[str]:
    names: set[str] = set()
    waiting: list[Any] = list(kind.__mro__)
    for code in waiting:
        if not is_users(str(code.__module__)):
            continue
        if isinstance(code, type):
            used = [
                getattr(x, "__func__", x) for name, x in vars(code).items() if name != "__init__"
            ]
        else:
            names.update(code.__code__.co_names)
            used = [code.__globals__.get(name) for name in code.__code__.co_names]
        used = [each for each in used if type(each) is FunctionType or isinstance(each, type)]
        waiting += [x for x in used if x not in waiting and not hasattr(x, "named_parameters")]
    return names


def has_a_matrix(module: Any) -> bool:
    """Then it is a layer, though it may quantize too."""
    return any(sum(n > 1 for n in each.shape) > 1 for each in module.parameters())


def switch_of(module: Any) -> str:
    """Words for the setting that has turned it off, if there is one that we know."""
    if only_observes(module):
        return "it is an observer; prepare the model with a QAT configuration"
    for name, off in (("fake_quant_enabled", False), ("enabled", False), ("disable_quant", True)):
        if bool(getattr(module, name, not off)) == off:
            return f"its {name} is {off}"
    return ""
