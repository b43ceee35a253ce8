"""The number formats of operands: how their bits are read and written, and which values to try."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch

# Stands for every signalling NaN. Test for it with `is`.
SIGNALLING = float("nan")


@dataclass(frozen=True)
class Format:
    width: int
    decode: Callable[[np.ndarray], list]  # from uint64 bits to Python values
    encode: Callable[[Sequence], np.ndarray]  # the reverse, which wraps integers and rounds floats
    edges: np.ndarray  # as bits
    ordinary: Callable[[np.random.Generator, int], np.ndarray]  # bits of values that are close to each other

    def canonical(self, bits: np.ndarray) -> np.ndarray:
        """`bits`, with every NaN made the same one."""
        return self.encode(self.decode(bits))


def _integer(width: int, signed: bool) -> Format:
    size = 2**width
    lowest = -size // 2 if signed else 0

    def encode(values: Sequence) -> np.ndarray:
        return np.array([int(value) % size for value in values], np.uint64)

    powers = [2**bit for bit in (4, 5, 6, 7, 15, 16, 23, 24, 31, 32, 63)]
    edges = [0, 1, 2, -1, -2, *powers, *(power - 1 for power in powers), size // 2 + 1]
    return Format(
        width,
        lambda bits: [(each - lowest) % size + lowest for each in bits.tolist()],
        encode,
        np.unique(encode(edges)),
        lambda random, count: encode(random.integers(-40, 70, count)),
    )


def _floating(dtype: torch.dtype, integer: type) -> Format:
    info = torch.finfo(dtype)
    quiet_bit = int(0.5 / info.eps)

    def decode(bits: np.ndarray) -> list:
        values = torch.from_numpy(bits.astype(integer)).view(dtype).tolist()
        return [
            value if value == value else math.nan if each & quiet_bit else SIGNALLING
            for value, each in zip(values, bits.tolist(), strict=True)
        ]

    def encode(values: Sequence) -> np.ndarray:
        wide = np.ascontiguousarray(values, np.float64)
        with np.errstate(over="ignore"):  # torch would go to f16 by way of f32, and round twice
            wide = wide.astype(np.float16) if dtype == torch.float16 else wide
        bits = torch.from_numpy(wide).to(dtype).view(torch.uint8).numpy().view(integer).astype(np.uint64)
        return np.where(np.isnan(wide), np.uint64(2 ** (info.bits - 1) - 1), bits)

    limits = [info.tiny * info.eps, info.tiny * (1 - info.eps), info.tiny, info.max, math.inf]
    magnitudes = [0, 0.5, 1, 1 + info.eps, 1.5, 2.5, 2**-25, 65504, 65520, 2**31, 2**32, *limits]
    numbers = encode([sign * magnitude for magnitude in magnitudes for sign in (1.0, -1.0)])
    infinity = int(encode([math.inf])[0])
    nans = np.array([infinity + 1, infinity + quiet_bit, 2**info.bits - 1], np.uint64)
    return Format(
        info.bits,
        decode,
        encode,
        np.union1d(numbers, nans),
        lambda random, count: encode(random.normal(size=count) * 2.0 ** random.integers(-4, 8, count)),
    )


def _pair(part: Format) -> Format:
    """Two values, as a tuple whose first lies in the low bits."""
    shift, mask = np.uint64(part.width), np.uint64(2**part.width - 1)
    return Format(
        2 * part.width,
        lambda bits: list(zip(part.decode(bits & mask), part.decode(bits >> shift & mask), strict=True)),
        lambda pairs: part.encode([p[0] for p in pairs]) | part.encode([p[1] for p in pairs]) << shift,
        part.edges | np.roll(part.edges, 3) << shift,
        lambda random, count: part.ordinary(random, count) | part.ordinary(random, count) << shift,
    )


FORMATS = {f"{kind}{width}": _integer(width, kind == "i") for kind in "ui" for width in (16, 32, 64)}
FORMATS |= {
    "bit": _integer(1, False),
    "f16": _floating(torch.float16, np.uint16),
    "bf16": _floating(torch.bfloat16, np.uint16),
    "f32": _floating(torch.float32, np.uint32),
    "f64": _floating(torch.float64, np.uint64),
}
FORMATS |= {f"{name}x2": _pair(FORMATS[name]) for name in ("u16", "i16", "f16", "bf16", "u32", "f32")}


def random_bits(seed: int, *shape: int, dtype: type = np.uint32) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def samples(formats: Sequence[Format]) -> list[np.ndarray]:
    """Bits for each operand: combinations of edge values, ordinary values, and random bits.

    All combinations of two operands' edges are there. The number of samples is a multiple of 64.
    """
    random = np.random.default_rng(0)
    if len(formats) <= 2:
        edges = np.array(list(itertools.product(*(each.edges for each in formats)))).T
    else:
        edges = [random.choice(each.edges, 1024) for each in formats]
    count = 256 + -len(edges[0]) % 64
    columns = []
    for seed, (each, column) in enumerate(zip(formats, edges, strict=True)):
        noise = random_bits(seed, 256, dtype=np.uint64) >> np.uint64(64 - each.width)
        columns.append(np.concatenate([column, each.ordinary(random, count), noise]))
    return columns


def signed(x: int, width: int) -> int:
    """The low `width` bits of x, in two's complement."""
    return (x + 2 ** (width - 1)) % 2**width - 2 ** (width - 1)


def fma(a: float, b: float, c: float, *, final: bool = False) -> float:
    """a * b + c. Unless the result is `final`, it is rounded to odd, so that a narrower format's rounding
    of it is that of the exact value."""
    if not (math.isfinite(a) and math.isfinite(b)) or a == 0 or b == 0:
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        nearest = float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf
    if final or nearest == exact or nearest / math.ulp(nearest) % 2:
        return nearest
    return math.nextafter(nearest, math.inf if exact > nearest else -math.inf)


def held(value: float, largest: float = 65504) -> float:
    """What MODE.FP16_OVFL does before rounding: a finite value stays within the format's range."""
    return math.copysign(min(abs(value), largest), value) if math.isfinite(value) else value
