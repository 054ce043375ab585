"""Noise of the size of rounding errors."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Mapping

import numpy as np

from qparity._arrays import Array, is_whole

# Drawing numbers costs more than the step that they shake, so a long tensor reuses them. The
# period is a prime, and so fits no axis.
PERIOD = 65521


@dataclasses.dataclass(frozen=True)
class Shake:
    # Relative. A negative size gives the opposite noise.
    size: float
    seed: int
    # As Side.product_errors gives them.
    product_errors: Mapping[str, float] = dataclasses.field(default_factory=dict)
    # Whether each element moves by all of `size`, and not by up to that.
    full: bool = False

    def __call__(self, key: str, array: Array) -> Array:
        if is_whole(array):
            return array
        random = np.random.default_rng([self.seed, zlib.crc32(key.encode())])
        noise = random.random(min(array.size, PERIOD), np.float32) - 0.5
        if self.full:
            noise = np.copysign(0.5, noise)
        factors = 1 + 2 * self.size * noise.astype(array.dtype)
        flat = array.reshape(-1)
        shaken = np.empty_like(flat)
        with np.errstate(over="ignore"):
            for start in range(0, flat.size, PERIOD):
                part = flat[start : start + PERIOD]
                np.multiply(part, factors[: part.size], out=shaken[start : start + PERIOD])
        return shaken.reshape(array.shape)
