"""Home-made low-bit quantizers as people write them, each with ways to get it wrong.

They take their options from closures, so that no attribute's name or value gives a fault away.
"""

import collections
import math

import torch
import torch.nn.functional as F
from torch import nn

E4M3, E5M2, FNUZ = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz
ROUNDINGS = {
    "even": torch.round,
    "away": lambda u: torch.floor(u.abs() + 0.5) * u.sign(),
    "truncate": torch.trunc,
    "stochastic": lambda u: torch.floor(u + torch.rand_like(u)),
    "biased": lambda u: torch.floor(u + 0.5 * torch.rand_like(u)),
    "half a step up": lambda u: torch.round(u + torch.rand_like(u)),
}


def to_float8(v, dtype=E4M3, clamp=True, flush=False):
    info = torch.finfo(dtype)
    codes = (v.clamp(-info.max, info.max) if clamp else v).to(dtype).to(v.dtype)
    return torch.where(codes.abs() < info.tiny, 0, codes) if flush else codes


def to_float4(v, rounding="even", clamp=True):
    step = torch.exp2(torch.floor(torch.log2(v.abs().clamp(min=1))) - 1)
    codes = ROUNDINGS[rounding](v / step) * step
    return codes.clamp(-6, 6) if clamp else codes


def float4_by_table(v):
    """Its ties go toward zero."""
    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=v.dtype)
    return table[(v.abs()[..., None] - table).abs().argmin(-1)] * v.sign()


def in_blocks(quantize, size, columns=False):
    def whole(x):
        x = x.T if columns else x
        y = quantize(x.reshape(-1, size)).reshape(x.shape)
        return y.T if columns else y

    return whole


def exponent_of(amax, rule, largest, mantissa_bits):
    top = math.floor(math.log2(largest))
    if rule == "floor":
        return torch.floor(torch.log2(amax)) - top
    if rule == "ceil":
        return torch.ceil(torch.log2(amax)) - top
    if rule == "rceil_log2":
        return torch.ceil(torch.log2(amax / largest))
    if rule == "rceil":
        fraction, exponent = torch.frexp(amax / largest)
        return (exponent - (fraction == 0.5).int()).to(amax.dtype)
    fraction, exponent = torch.frexp(amax)
    carries = rule == "even" and fraction >= 1 - 2.0 ** -(mantissa_bits + 2)
    return (exponent - 1 + carries - top).to(amax.dtype)


def mx(bits=8, rule="floor", size=32, columns=False, cast=None, **options):
    largest = torch.finfo(options.get("dtype", E4M3)).max if bits == 8 else 6
    cast = cast or (to_float8 if bits == 8 else to_float4)

    def quantize(blocks):
        amax = blocks.abs().amax(1, keepdim=True).clamp(min=2.0**-100)
        scale = torch.exp2(exponent_of(amax, rule, largest, 3 if bits == 8 else 1))
        return cast(blocks / scale, **options) * scale

    return in_blocks(quantize, size, columns)


def float8_rows(dtype=E4M3, guard=True):
    def quantize(x):
        amax = x.abs().amax(-1, keepdim=True)
        scale = (amax.clamp(min=1e-12) if guard else amax) / torch.finfo(dtype).max
        return to_float8(x / scale, dtype) * scale

    return quantize


def nvfp4(order="joint", guard=True):
    def quantize(blocks):
        amax = blocks.abs().amax(1, keepdim=True)
        outer = (amax.max().clamp(min=1e-12) if guard else amax.max()) / (448 * 6)
        outer = 1.0 if order == "none" else outer
        inner = (amax / 6 / outer).clamp(2.0**-6, 448).to(E4M3).float()
        if order == "first":
            return to_float4(blocks / outer / inner) * inner * outer
        return to_float4(blocks / (outer * inner)) * (outer * inner)

    return lambda x: in_blocks(quantize, 16)(x.float()).to(x.dtype)


def int4(lowest=-8, size=32, scale_type=None):
    def quantize(groups):
        scale = groups.abs().amax(1, keepdim=True).clamp(min=1e-8) / ((7 - lowest) / 2)
        scale = scale.to(scale_type).float() if scale_type else scale
        return torch.round(groups / scale).clamp(lowest, 7) * scale

    return in_blocks(quantize, size)


def uint4(whole_zero=True):
    def quantize(groups):
        low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
        if not whole_zero:
            scale = (high - low).clamp(min=1e-8) / 15
            return torch.round((groups - low) / scale) * scale + low
        low, high = low.clamp(max=0), high.clamp(min=0)
        scale = (high - low).clamp(min=1e-8) / 15
        zero = torch.round(-low / scale)
        return ((torch.round(groups / scale) + zero).clamp(0, 15) - zero) * scale

    return in_blocks(quantize, 32)


def straight_through(quantize, x):
    return x + (quantize(x.detach()) - x).detach()


class Quantizer(nn.Module):
    def __init__(self, quantize):
        super().__init__()
        self.quantize = quantize

    def forward(self, x):
        return straight_through(self.quantize, x)


class Delayed(nn.Module):
    """Float8 with its history in a buffer, of which `used` maxima count."""

    def __init__(self, length=8, used=None, delayed=True, clamp=True):
        super().__init__()
        self.register_buffer("maxima", torch.zeros(length))

        def quantize(x):
            before = self.maxima[:used].max()
            if self.training:
                self.maxima.copy_(torch.cat([x.abs().max()[None], self.maxima[:-1]]))
            amax = before if delayed else self.maxima.max()
            scale = torch.where(amax > 0, amax, x.abs().max().clamp(min=1e-12)) / 448
            return to_float8(x / scale, clamp=clamp) * scale

        self.quantize = quantize

    def forward(self, x):
        return straight_through(self.quantize, x)


class DelayedInPython(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.seen = collections.deque(maxlen=length)

    def forward(self, x):
        now = x.detach().abs().max().item()
        scale = max(self.seen or [now]) / 448
        self.seen.append(now)
        return straight_through(lambda x: to_float8(x / scale) * scale, x)


class WithModules(nn.Linear):
    def __init__(self, quantizer, *sizes):
        super().__init__(*sizes)
        self.quant = quantizer if isinstance(quantizer, nn.Module) else Quantizer(quantizer)

    def forward(self, x):
        return F.linear(self.quant(x), self.weight, self.bias)


class Inline(nn.Linear):
    """It quantizes its weight in its own code."""

    def __init__(self, quantize, *sizes):
        super().__init__(*sizes)
        self.quantize = quantize

    def forward(self, x):
        return F.linear(x, straight_through(self.quantize, self.weight), self.bias)


def net(layer, quantizer, dtype=torch.float32):
    torch.manual_seed(0)
    middle = layer(quantizer, 64, 64)
    return nn.Sequential(nn.Linear(16, 64), nn.GELU(), middle, nn.Linear(64, 4)).to(dtype)


def batches(count=3, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    draw = lambda: torch.randn(32, 16, generator=generator).to(dtype)  # noqa: E731
    return [(draw(), torch.randint(4, (32,), generator=generator)) for _ in range(count)]


# By the name of the fault that our own engines have for it: a sound quantizer, a faulty one, the
# cause, and words that its explanation must have.
FAULTS = {
    "e5m2-for-e4m3": (float8_rows(), float8_rows(E5M2), "element-type", "rounds to e5m2"),
    "fnuz-for-fn": (mx(), mx(dtype=FNUZ), "element-type", "rounds to e4m3fnuz"),
    "float4-unclamped": (mx(4), mx(4, clamp=False), "clamp-missing", "beyond"),
    "scale-ceil": (mx(4), mx(4, "ceil"), "scale-rounding", "(ceil)"),
    "scale-even": (mx(), mx(8, "even"), "scale-rounding", "(even)"),
    "rceil-through-log2": (mx(8, "rceil"), mx(8, "rceil_log2"), "scale-rounding", "rounded log2"),
    "blocks-of-16": (mx(4), mx(4, size=16), "group-size", "blocks of 16"),
    "blocks-along-columns": (mx(4), mx(4, columns=True), "scale-axis", "along axis 0"),
    "float4-ties-away": (mx(4), mx(4, rounding="away"), "tie-rounding", "away from zero"),
    "float4-truncated": (mx(4), mx(4, rounding="truncate"), "rounding-mode", "toward zero"),
    "subnormals-flushed": (mx(), mx(flush=True), "subnormals", "flushes"),
    "zeros-to-nan": (float8_rows(), float8_rows(guard=False), "zero-block", "into NaN"),
    "zero-tensor-to-nan": (nvfp4(), nvfp4(guard=False), "zero-block", "into NaN"),
    "tensor-scale-first": (nvfp4(), nvfp4("first"), "scaling-order", "and then by the block's"),
    "tensor-scale-lost": (nvfp4(), nvfp4("none"), "scale-formula", "no scale for the tensor"),
    "int4-narrow": (int4(), int4(-7), "level-range", "-7 to 7"),
    "int4-bfloat16-scale": (int4(), int4(scale_type=torch.bfloat16), "scale-type", "bfloat16"),
    "int4-float-zero-point": (uint4(), uint4(False), "zero-point", "float zero point"),
    "shared-group-size": (int4(size=16), int4(), "group-size", "blocks of 32"),
    "biased-noise": (
        mx(4, "rceil", rounding="stochastic"),
        mx(4, "rceil", rounding="biased"),
        "rounding-bias",
        "leans down",
    ),
}
# The same for those with state: the faulty one's options.
DELAYED_FAULTS = {
    "overflow-to-nan": ({"clamp": False}, "overflow-rule", "into NaN"),
    "history-of-2": ({"used": 2}, "amax-history", "candidate takes its scale from 2 maxima"),
    "scale-not-delayed": ({"delayed": False}, "stale-scale", "the present input's among them"),
}
