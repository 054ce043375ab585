"""The key that a point has on both sides."""

from __future__ import annotations

from qparity._keys import LOSS, ROOT, layer_of, name_of, parent_of
from qparity._native import Entry
from qparity._pairing import LEADER, Pairing
from qparity._trace import OPTIMIZER, Point, Run


class Names:
    """Keys and layers go by the reference's names."""

    def __init__(self, pairing: Pairing) -> None:
        self.pairing = pairing
        self._unpaired = [set(keys) for keys in pairing.unpaired]

    def key(self, role: int, point: Point) -> str | None:
        """None if the other side cannot have it."""
        if point.at_border:
            outside = point.owner in (LOSS, OPTIMIZER)
            layer = point.owner if outside else self.pairing.site(role, point.owner, point.name)
            return None if layer is None else f"{layer}/{point.name}"
        if point.owner in self._unpaired[role]:
            return None
        owner = self.pairing.state.get(point.owner) if role == LEADER else None
        return (owner or point.owner) + point.name

    def by_key(self, role: int, run: Run) -> dict[str, Point]:
        return {key: point for point in run.points if (key := self.key(role, point)) is not None}

    def is_transposed(self, point: Point, run: Run) -> bool:
        """For a point of the reference's."""
        if point.at_border:
            return point.owner in run.transposed_calls
        return self.pairing.is_transposed(point.owner)

    def layer(self, role: int, path: str) -> str:
        """For a module that the reference lacks, the nearest that it has."""
        if role != LEADER or path in (LOSS, OPTIMIZER):
            return path
        while path != ROOT and path not in self.pairing.twins:
            path = parent_of(path)
        return self.pairing.twins.get(path, ROOT)

    def entry(self, key: str, point: Point) -> Entry:
        """What a module is handed is its caller's work: `fc/input` is named `(model)/fc.input`."""
        path, author = layer_of(key), point.author
        if author is None or author == path:
            return Entry(key, path, point.phase)
        inner = path.removeprefix(author + ".")
        return Entry(f"{author}/{inner}.{name_of(key)}", author, point.phase)
