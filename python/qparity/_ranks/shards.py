"""Fits the ranks' tensors to the reference's, as it comes to each of its points.

The reference goes on from what the ranks hold together, and each rank compares its own part. All
ranks come to the same points, and decide by shapes alone whether to exchange their values.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from qparity import _native
from qparity._aten import tensors
from qparity._aten.tensors import HeldTensor
from qparity._calls import arrays
from qparity._calls.pairs import BATCH
from qparity._keys import LOSS, ROOT
from qparity._names import Names
from qparity._native import Phase
from qparity._pairing import FOLLOWER, LEADER
from qparity._ranks.meetings import Meetings
from qparity._ranks.windows import Layout, Part, Tiling, Window, tilings
from qparity._trace import (
    ITEM,
    RANDOM,
    Joint,
    Origin,
    Point,
    Ref,
    Run,
    Version,
    coarsest_type,
    versions_behind,
)

_REDUCTIONS = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin}


def parts_of(run: Run, names: Names) -> dict[str, Part]:
    """What the other ranks have to know of this one's points."""
    points = names.by_key(LEADER, run).items()
    return {key: Part(each.shape(), _placement(each)) for key, each in points if each.ref}


def _placement(point: Point) -> Any:
    declared = point.placement
    return declared if declared and len(declared.whole) == len(point.shape()) else None


@dataclasses.dataclass
class Fit:
    """How this rank's tensor stands to the reference's."""

    # What the reference is to go on from.
    whole: Any
    window: Window
    # Where it takes several ranks' terms to make this rank's part: that part.
    combined: Any = None
    factor: int = 1


class Shards:
    """Serves one step."""

    def __init__(self, meetings: Meetings) -> None:
        self._meetings, self.rank = meetings, meetings.rank
        self._theirs: dict[str, Point] = {}
        # As references.apart gives them.
        self.apart: dict[str, _native.Finding] = {}
        self._latest: tuple[str, Fit | None] = ("", None)
        # By key, for the points that correspond. The tensors are not kept.
        self.fits: dict[str, Fit] = {}
        # By key: the reference's whole tensor, and this rank's own term of a combined one.
        self.wholes: dict[str, Ref] = {}
        self.terms: dict[str, Point] = {}
        # By key: the rank that drew other numbers than this one, for a tensor that both hold.
        self.other_draws: dict[str, int] = {}
        # How many times the reference's gradients those in the ranks' backward passes are.
        self.factor = 0

    def begin(
        self, own: dict[str, Point], parts: list[dict[str, Part]], layout: Layout, sizes: list[int]
    ) -> None:
        """Once the candidate has run. `sizes` has the examples in each batch."""
        self._theirs, self._parts, self.layout, self._sizes = own, parts, layout, sizes

    def whole(self, key: str, point: Point, tensor: Any) -> Any:
        if key != self._latest[0]:
            self._latest = key, self._fit(key, point, tensor)
        if (fit := self._latest[1]) is None:
            return None
        own = tensors.real_value(self._theirs[key]) if fit.combined is None else fit.combined
        own = own if fit.factor == 1 else own / fit.factor
        part = tensor[fit.window]
        point.same = tensors.same_bits(part, own.reshape(part.shape)) and fit.factor == 1
        self.fits[key] = dataclasses.replace(fit, whole=None)
        mixed = fit.whole.dtype != tensor.dtype
        return tensors.fitted(fit.whole, tensor, False, mixed)

    def _fit(self, key: str, point: Point, tensor: Any) -> Fit | None:
        if not all(key in each for each in self._parts) or (point.owner == BATCH and point.given):
            return None
        parts, shape = [each[key] for each in self._parts], tuple(tensor.shape)
        own = tensors.real_value(self._theirs[key])
        if tensors.is_float(own.dtype) != tensors.is_float(tensor.dtype):
            return None
        # Such as a loss that is logged.
        if point.owner == LOSS and point.name.startswith(ITEM) and len(parts) > 1:
            return None
        backward = point.phase == Phase.BACKWARD
        in_a_pass = point.at_border and not point.name.startswith((ITEM, "mask"))
        # The ranks' terms of a loss each have a gradient of their own.
        if backward and in_a_pass and not shape and self.layout.batches > 1:
            return None
        declared = any(each.placement and each.placement.reduction for each in parts)
        everything = tuple(slice(0, n) for n in shape)
        if all(arrays.fits(each.shape, shape, False) for each in parts):
            returned = point.owner in (ROOT, LOSS) or tensor.numel() == 1
            if not (declared or point.owner == RANDOM or (in_a_pass and (backward or returned))):
                return Fit(own.reshape(shape), everything)
            found = [Tiling([everything] * len(parts), False, False)]
        elif not (found := list(tilings(shape, parts, self.layout))):
            return None
        world = tuple(range(len(parts)))
        values = self._meetings.enter(key, world, own.to("cpu", copy=True))
        values = [each.to(tensor.device) for each in values]
        values = [_reduced(values, rank, part) for rank, part in enumerate(parts)]
        if point.owner == RANDOM:
            return self._of_draw(key, found[0], values, shape)
        options = [
            option
            for tiling in found
            for option in self._options(point, in_a_pass, tiling, values, tensor, parts)
        ]
        best = min(options, key=lambda each: _distance(each.whole, tensor))
        if declared and best.combined is None:
            best.combined = values[self.rank]
        inner = point.at_border and not point.required and best.window != everything
        return None if inner and _is_shuffled(best.whole, tensor) else best

    def _of_draw(
        self, key: str, tiling: Tiling, values: list[Any], shape: tuple[int, ...]
    ) -> Fit | None:
        """One process draws once for a tensor, however many ranks hold it."""
        rank = self.rank
        window, first = tiling.windows[rank], tiling.windows.index(tiling.windows[rank])
        if not tensors.same_bits(values[rank], values[first]):
            self.other_draws[key] = first
        return Fit(_assembled(shape, tiling.windows, values, first), window)

    def _options(
        self,
        point: Point,
        in_a_pass: bool,
        tiling: Tiling,
        values: list[Any],
        tensor: Any,
        parts: list[Part],
    ) -> list[Fit]:
        layout, rank, shape = self.layout, self.rank, tuple(tensor.shape)
        windows = tiling.windows
        plain = Fit(_assembled(shape, windows, values, rank), windows[rank])
        # The gradient of a batch that needs one is no parameter's.
        if point.phase != Phase.BACKWARD or not (in_a_pass or tiling.by_batch):
            if not in_a_pass or any(each.numel() != tensor.numel() for each in values):
                return [plain]
            combined = self._of_a_loss(point, plain, values, tensor)
            # A rank's own loss may be the nearest by chance.
            return combined if combined and tensor.is_floating_point() else [plain, *combined]
        # A tensor that several ranks use has a term of its gradient on each.
        over_batches = not tiling.by_batch and layout.batches > 1
        may_be_terms = not (tiling.by_peer or parts[rank].placement) and max(layout.peer) > 0
        options = []
        for over_peers in (False, True) if may_be_terms else (False,):
            sums = [
                _sum(
                    values[other]
                    for other in range(len(values))
                    if over_batches or layout.batch[other] == layout.batch[each]
                    if over_peers or layout.peer[other] == layout.peer[each]
                )
                for each in range(len(values))
            ]
            whole = _assembled(shape, windows, sums, rank)
            factor = self._factor(whole, tensor)
            own = sums[rank] if over_batches or over_peers else None
            options.append(Fit(whole / factor, windows[rank], own, factor))
        return options

    def _factor(self, whole: Any, tensor: Any) -> int:
        """Each rank's loss is usually a mean over its own batch, which the averaging of the
        parameters' gradients makes up for. Those are compared as they are."""
        own, theirs = (float(each.double().norm()) for each in (tensor, whole))
        if not self.factor and 0 < own < math.inf and 0 < theirs < math.inf:
            choices = (1, self.layout.averaged, self.layout.batches)
            self.factor = min(choices, key=lambda each: abs(math.log(theirs / own / each)))
        return self.factor or 1

    def _of_a_loss(self, point: Point, plain: Fit, values: list[Any], tensor: Any) -> list[Fit]:
        """A loss or a metric is the mean or the sum of the ranks'."""
        rank, batch = self.rank, self.layout.batch
        terms = [
            values[rank if batch[each] == batch[rank] else each] for each in self.layout.firsts()
        ]
        if len(terms) == 1:
            return []
        weights = [[1.0] * len(terms)]
        if tensor.is_floating_point():
            weights += [[1 / len(terms)] * len(terms), [n / sum(self._sizes) for n in self._sizes]]
        options = []
        for each in weights:
            value = _sum(term.double() * weight for term, weight in zip(terms, each, strict=True))
            value = value.to(plain.whole.dtype).reshape(tensor.shape)
            options.append(Fit(value, plain.window, value))
        if point.owner == LOSS:
            return options
        # Otherwise a mean would spread one rank's fault over all.
        furthest = max(_distance(each.reshape(tensor.shape), tensor) for each in terms)
        is_loss = point.owner == ROOT and not tensor.ndim
        return [o for o in options if is_loss or 16 * _distance(o.whole, tensor) < furthest]

    def narrow(self, runs: list[Run], names: Names) -> None:
        """Once the reference has run: leaves of its points what this rank has a part in."""
        unpaired = set()
        for point in runs[FOLLOWER].points:
            key = names.key(FOLLOWER, point) or ""
            fit, theirs = self.fits.get(key.removesuffix("@given")), self._theirs.get(key)
            if fit is None or point.ref is None or theirs is None or key in self.other_draws:
                # A tensor that must be there is a finding, in whatever shape it has.
                # One that another rank lacks is that rank's finding.
                elsewhere = key in self._parts[self.rank] and not all(key in p for p in self._parts)
                is_state = point.phase in (Phase.START, Phase.END) and not key.endswith("@given")
                is_state &= point.owner != BATCH
                if not is_state and (elsewhere or not point.required):
                    unpaired.add(key)
            elif fit.combined is not None and key.endswith("@given"):
                unpaired.add(key)
            else:
                self.wholes[key] = point.ref
                _narrow(point, fit.window)
                theirs.factor = fit.factor
                if fit.combined is not None and key not in self.terms:
                    self.terms[key] = dataclasses.replace(theirs)
                    theirs.ref = _leaf(fit.combined, theirs, runs[LEADER])
                    theirs.own = theirs.own_type = None
        for role, run in enumerate(runs):
            run.points = [each for each in run.points if names.key(role, each) not in unpaired]
        _doubt_exact(runs)


def _doubt_exact(runs: list[Run]) -> None:
    """A replay computes anew what has turned out to be no pair, with digits that were not sent."""
    for run in runs:
        paired = {each.ref.version for each in run.points if each.ref}
        for joint in (v.joint for call in run.calls for v in call.reads if v.joint):
            if any(each.call and each not in paired for each in joint.exact_from or ()):
                joint.exact_from = None


def _narrow(point: Point, window: Window) -> None:
    assert point.ref is not None and point.ref.geometry is not None
    geometry = point.ref.geometry
    steps = zip(window, geometry.stride, strict=True)
    geometry = geometry._replace(
        shape=tuple(each.stop - each.start for each in window),
        offset=geometry.offset + sum(each.start * step for each, step in steps),
    )
    point.ref = dataclasses.replace(point.ref, geometry=geometry)
    if point.own is not None:
        point.own = point.own[window]


def _leaf(value: Any, term: Point, run: Run) -> Ref:
    assert term.ref is not None
    value = value.clone(memory_format=torch.contiguous_format)
    run.held.append(held := HeldTensor(value.reshape(-1)))
    version = Version(tensors.type_of(value.dtype), value.numel(), None, Origin.OUTSIDE, held)
    version.joint = Joint(
        "other", 1, term.owner, coarsest_type(versions_behind([term.ref.version]))
    )
    return tensors.ref_to(value, version)


def _reduced(values: list[Any], rank: int, part: Part) -> Any:
    if part.placement is None or not part.placement.reduction:
        return values[rank]
    terms = torch.stack([values[each] for each in part.placement.terms])
    if (reduction := part.placement.reduction) not in _REDUCTIONS:
        raise ValueError(f"a DTensor is a partial {reduction}, which is not known")
    return _REDUCTIONS[reduction](terms.double(), 0).to(terms.dtype)


def _sum(terms: Any) -> Any:
    first, *rest = terms
    return sum(rest, first.double()).to(first.dtype) if rest else first


def _assembled(shape: tuple[int, ...], windows: list[Window], values: list[Any], own: int) -> Any:
    """Of ranks that hold the same part, `own` counts, or else the first."""
    whole = values[own].new_zeros(shape)
    for rank in (*reversed(range(len(values))), own):
        whole[windows[rank]] = values[rank].reshape(whole[windows[rank]].shape)
    return whole


def _distance(a: Any, b: Any) -> float:
    return float((a.double() - b.double()).nan_to_num(0, 0, 0).norm())


def _is_shuffled(whole: Any, tensor: Any) -> bool:
    """The parts do not lie side by side, as when sequences come before examples in one axis."""
    apart = _distance(whole, tensor)
    if not apart > _distance(tensor, tensor.new_zeros(())) / 4:
        return False
    return 16 * _distance(*(each.flatten().sort().values for each in (whole, tensor))) < apart
