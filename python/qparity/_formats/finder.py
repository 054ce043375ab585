"""Finds where a side quantizes coarsely: by the values, whether in a module or amid other code."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from qparity._arrays import Array
from qparity._evidence.values import Values
from qparity._formats.site import Site, chooses, elements_of, factor_of, lined_up, replayed, rounds
from qparity._keys import is_within
from qparity._native import Phase
from qparity._trace import Call, Origin, Point, Ref, Run, Version

_PRODUCT = re.compile(r"mm$|mm_|matmul|conv(?!ert)|linear$|attention|embedding|einsum")
_LEAST_ELEMENTS = 16
_MOST_CALLS = 400
# Of the largest magnitude: a low-bit format moves some element by more, and int8 none.
_COARSE = 1 / 128


def _is_by_columns(ref: Ref) -> bool:
    stride = ref.geometry.stride if ref.geometry else ()
    return len(stride) > 1 and stride[-2] < stride[-1]


def _holds_values(ref: Ref) -> bool:
    dtype = ref.dtype
    real = dtype.is_floating_point and dtype.itemsize > 1 and dtype == ref.version.dtype
    return real and _LEAST_ELEMENTS <= elements_of(ref) <= ref.version.size


def _refs(call: Call) -> Iterator[Ref]:
    return (each for each in call.leaves() if isinstance(each, Ref))


def _only_moves(call: Call) -> bool:
    widens = all(each.dtype.itemsize <= call.outputs[0].dtype.itemsize for each in call.reads)
    return widens and call.dialect.short_name(call) in ("_to_copy", "clone", "cast", "assign")


def _only_limits(call: Call) -> bool:
    """Other than as a rectifier does."""
    if not call.dialect.clamps(call):
        return _only_moves(call)
    low, high = call.dialect.limits(call)
    return low < 0 < high


def _distance(x: Array, y: Array) -> float:
    """Relative to the input, in the elements that stay finite."""
    kept = np.isfinite(y)
    a, b = (each[kept].astype(np.float64) for each in (x, y))
    return float(np.linalg.norm(a - b) / (np.linalg.norm(a) or 1))


def _may_belong(site: Site, added: list[Call], large: list[Call]) -> bool:
    """Whether the calls before a site may be a part of it: casts, clamps and scalings."""
    if any(_only_moves(each) for each in large) and all(map(_only_moves, added)):
        return True
    scaling = (each.dialect.arithmetic(each) or _only_limits(each) for each in large)
    return all(scaling) and all(is_within(each.place.layer, site.layer) for each in added)


def _scalings_before(site: Site, added: list[Call]) -> list[Call]:
    """For a bare cast, whose scale is applied again only after a product."""
    if any(map(factor_of, site.calls)):
        return []
    scalings = [each for each in added if each.outputs[0].size == site.x.size and factor_of(each)]
    # A norm scales too, by something other than a maximum.
    reductions = [
        c
        for c in added
        if c.outputs[0].size < site.x.size and site.x.size in (v.size for v in c.reads)
    ]
    return scalings if all("max" in each.name for each in reductions) else []


def _is_as_near(site: Site, other: Site) -> bool:
    same = np.array_equal(site.x.ravel(), other.x.ravel())
    return same or _distance(site.x, site.y) <= _distance(other.x, other.y) or _undoes(site, other)


def _undoes(site: Site, other: Site) -> bool:
    """Whether it adds a scaling by what the other scales by, the other way."""
    used = {factor.version for each in other.calls if (factor := factor_of(each))}
    added = (factor_of(each) for each in site.calls if each not in other.calls)
    return any(each is not None and each.version in used for each in added)


class Finder:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._calls = run.forward_calls()
        self._values = Values(run, self._calls)
        self._points: dict[Version, list[Point]] = collections.defaultdict(list)
        for point in run.points:
            if point.ref is not None and point.phase in (Phase.START, Phase.FORWARD):
                self._points[point.ref.version].append(point)

    def sites(self, wanted: Callable[[str], bool]) -> Iterator[Site]:
        """In the layers that are wanted. One at a time, since each holds its tensors."""
        ends = [
            (point.time, ref)
            for points in self._points.values()
            for point in points
            if point.at_border and (ref := point.ref) and not point.given
        ]
        products = (call for call in self._calls if _PRODUCT.search(call.name))
        ends += [(call.time, ref) for call in products for ref in _refs(call)]
        done: set[Version] = set()
        waiting = [ref for _, ref in sorted(ends, key=lambda each: each[0])][::-1]
        while waiting:
            if (ref := waiting.pop()).version in done or not _holds_values(ref):
                continue
            done.add(ref.version)
            maker = ref.version.call
            if maker is not None and not wanted(maker.place.layer):
                continue
            site = self._ending_in(ref) or self._unseen_module(ref) or self._around(ref)
            if site is not None:
                yield site
                # One quantizer may hand on to another.
                waiting.append(site.input)
            elif maker is not None and self._adds_other_data(maker, ref):
                waiting += _refs(maker)

    def _around(self, part: Ref) -> Site | None:
        """One of whose result a product takes a part, as of the weights of all experts."""
        results = part.version.call.results() if part.version.call else []
        wholes = (each for each in results if each.version is part.version)
        whole = next((each for each in wholes if elements_of(each) > elements_of(part)), None)
        return self._ending_in(whole) if whole is not None and _holds_values(whole) else None

    def _adds_other_data(self, call: Call, end: Ref) -> bool:
        """Such as an adapter's weight or a residual path, to what may be a quantizer's result."""
        cone = self._cone(end) if call.dialect.short_name(call) in ("add", "add_") else []
        return any(map(rounds, cone)) and next(self._cuts(end, cone), None) is None

    def _cone(self, end: Ref) -> list[Call]:
        """The calls that lead to it from products, and from other modules' tensors as large."""
        size, calls, waiting = elements_of(end), set[Call](), [end.version]
        while waiting and len(calls) <= _MOST_CALLS:
            call = (version := waiting.pop()).call
            if call is None or call in calls or call.place.phase != Phase.FORWARD:
                continue
            handed = any(each.name == "input" for each in self._points.get(version, ()))
            if handed and version.size >= size and version is not end.version:
                if not self._is_handed_down(version, end):
                    continue
            if not _PRODUCT.search(call.name):
                calls.add(call)
                waiting += call.reads
        return sorted(calls, key=lambda each: each.time) if len(calls) <= _MOST_CALLS else []

    def _is_handed_down(self, version: Version, end: Ref) -> bool:
        """Whether the layer that makes `end` has made it, for a module of its own."""
        assert version.call is not None and end.version.call is not None
        return version.call.place.layer == end.version.call.place.layer

    def _cuts(self, end: Ref, cone: list[Call]) -> Iterator[tuple[Ref, list[Call]]]:
        """Each tensor as large through which all data flows to it, and the calls from there."""
        size = elements_of(end)
        made = {each for call in cone for each in call.outputs}
        sources = (each for call in cone for each in call.reads if each not in made)
        data = {each for each in sources if each.size >= size and each.origin != Origin.DRAWN}
        for call in cone:
            if not data.isdisjoint(call.reads):
                data.update(call.outputs)
        wanted, chain = {end.version}, list[Call]()
        for call in reversed(cone):
            if wanted.isdisjoint(call.outputs) or data.isdisjoint(call.outputs):
                continue
            chain.insert(0, call)
            wanted = wanted.difference(call.outputs) | data.intersection(call.reads)
            if len(wanted) != 1 or not any(chooses(each, size) for each in chain):
                continue
            (version,) = wanted
            refs = [each.ref for each in self._points.get(version, ()) if each.ref]
            refs += version.call.results() if version.call else []
            refs += [ref for each in chain for ref in _refs(each)]
            for ref in refs:
                if ref.version is version and elements_of(ref) == size and _holds_values(ref):
                    yield ref, list(chain)
                    break

    def _ending_in(self, end: Ref) -> Site | None:
        cone = self._cone(end)
        if not any(chooses(call, elements_of(end)) for call in cone):
            return None
        y, found = None, None
        for given, chain in self._cuts(end, cone):
            added = [each for each in chain if found is None or each not in found.calls]
            large = [each for each in added if each.outputs[0].size >= elements_of(end)]
            if found is not None and not _may_belong(found, added, large):
                break
            rows = self._rows_for(chain)
            if any(each is None for each in rows.values()):
                break
            # The reference's own, where it has gone on from the candidate's.
            if y is None and (y := replayed(chain, rows, [end.version])[0]) is None:
                break
            if found is not None and (scalings := _scalings_before(found, added)):
                site = found.with_scalings(given, chain, rows, scalings)
                if site is not None:
                    site.layer, site.name = self._place(given, end, chain)
                found = site or found
                continue
            site = self._site(given, given.view(rows[given.version]), end, end.view(y), chain, rows)
            if site is None or (found is not None and found.scalings):
                continue
            # A scale near 1 makes the scaled input look like the input too.
            if found is None or all(map(_only_limits, large)) or _is_as_near(site, found):
                found = site
        if found is not None:
            self._add_flags(found)
        return found

    def _rows_for(self, calls: list[Call]) -> dict[Version, Any]:
        made = {each for call in calls for each in call.outputs}
        read = [*dict.fromkeys(v for call in calls for v in call.reads if v not in made)]
        return dict(zip(read, self._values.rows(read), strict=True))

    def _add_flags(self, site: Site) -> None:
        """Those that depend on its input, and are made in its layer or before it is done."""
        last, derived, following = site.calls[-1].time, {site.input.version}, []
        for call in self._calls if self._run.flags else ():
            near = call.time <= last or call.place.layer == site.layer
            if near and not derived.isdisjoint(call.reads) and not _PRODUCT.search(call.name):
                derived.update(call.outputs)
                following.append(call)
        site.flags = [each for each in self._run.flags if each in derived]
        wanted = set(site.flags)
        for call in reversed(following):
            if not wanted.isdisjoint(call.outputs) and call not in site.calls:
                wanted.update(call.reads)
                site.tests.insert(0, call)
        if site.tests:
            site.rows = self._rows_for(site.calls + site.tests)

    def _unseen_module(self, end: Ref) -> Site | None:
        """One that quantizes in NumPy, or in an extension."""
        for output in (each for each in self._points.get(end.version, ()) if each.name == "output"):
            if not any(each.place.layer == output.owner for each in self._run.leaks):
                continue
            for given in self._run.points:
                if (given.owner, given.name) == (output.owner, "input") and given.ref is not None:
                    if _holds_values(given.ref) and elements_of(given.ref) == elements_of(end):
                        held = given.ref.version.held
                        assert held is not None
                        return self._site(
                            given.ref, held.read(given.ref), end, output.value(), [], {}
                        )
        return None

    def _site(
        self, given: Ref, x: Array, end: Ref, y: Array, calls: list[Call], rows: dict[Version, Any]
    ) -> Site | None:
        x = np.array(x, np.float32, order="C")
        if not np.isfinite(x).all():
            return None
        # Where the values cannot tell, as with zeros, the layouts do.
        likely = _is_by_columns(given) != _is_by_columns(end) and y.ndim > 1
        ways = {t: lined_up(y, x.shape, t) for t in (likely, not likely)[: min(y.ndim, 2)]}
        distances = {turned: _distance(x, each) for turned, each in ways.items()}
        transposed = min(distances, key=distances.__getitem__)
        y = ways[transposed]
        moved = not np.abs(x - y).max() <= _COARSE * np.abs(x).max()
        if distances[transposed] > 0.6 or not moved:
            return None
        layer, name = self._place(given, end, calls)
        start = calls[0].time if calls else math.inf
        leaks = any(
            each.place.layer == layer or (calls and start <= each.time <= calls[-1].time)
            for each in self._run.leaks
        )
        return Site(layer, name, x, y, given, end, transposed, [], calls, rows, leaks)

    def _place(self, given: Ref, end: Ref, calls: list[Call]) -> tuple[str, str]:
        sources = self._points.get(given.version, [])
        takers = {each.owner for each in sources if each.name.partition("#")[0] == "input"}
        for point in self._points.get(end.version, ()):
            if point.name.partition("#")[0] == "output" and point.owner in takers:
                return point.owner, ""
        layer = calls[-1].place.layer
        state = (each.owner.rpartition("/")[2] for each in sources if not each.at_border)
        return layer, "input" if layer in takers else next(state, "value")
