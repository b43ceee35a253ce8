"""Conversions between number formats, against the ISA guide and torch's conversions."""

import math

import numpy as np
import pytest
import torch

from tests.emulator.formats import held, random_bits
from tests.emulator.harness import execute
from tests.emulator.lanewise import SATURATE, Expectation, check, opcodes_in, table

FP8_TYPES = {"gfx950": torch.float8_e4m3fn, "gfx942": torch.float8_e4m3fnuz}
FP8 = {arch: torch.arange(256, dtype=torch.uint8).view(dtype).tolist() for arch, dtype in FP8_TYPES.items()}
LARGEST = {"f16": torch.finfo(torch.float16).max, "bf16": torch.finfo(torch.bfloat16).max}
FP4 = [sign * magnitude for sign in (1.0, -1.0) for magnitude in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def to_integer(x: float, lowest: int) -> int:
    return 0 if math.isnan(x) else int(min(max(x, lowest), lowest + 2**32 - 1))


def towards_zero(x: float) -> float:
    """As an f16, which has 11 significant bits, and none below 2^-24."""
    if not math.isfinite(x):
        return x
    step = 2.0 ** max(math.frexp(x)[1] - 11, -24)
    return held(math.copysign(abs(x) // step * step, x))


def scale_of(bits: int) -> float:
    """Only the exponent of an f32 scale counts."""
    exponent = bits >> 23 & 255
    return math.nan if exponent == 255 else 2.0 ** (exponent - 127)


def op_sel(chosen: int) -> str:
    return f" op_sel:[{chosen & 1},{chosen >> 1},0]" if chosen else ""


EXPECTATIONS = [
    *(
        Expectation(f"v_cvt_{to}_{source}", f"{source} -> {to}", lambda a: a)
        for to, sources in {"f16": "f32 i16 u16", "f32": "f16 bf16 f64 i32 u32", "f64": "f32 i32 u32"}.items()
        for source in sources.split()
    ),
    Expectation(SATURATE + "v_cvt_f16_f32", "f32 -> f16", held),
    Expectation(SATURATE + "v_cvt_f16_u16", "u16 -> f16", held),
    Expectation("v_cvt_i32_f32", "f32 -> i32", lambda a: to_integer(a, -(2**31))),
    Expectation("v_cvt_i32_f64", "f64 -> i32", lambda a: to_integer(a, -(2**31))),
    Expectation("v_cvt_u32_f32", "f32 -> u32", lambda a: to_integer(a, 0)),
    *table("u32 -> f32", {f"v_cvt_f32_ubyte{n}": lambda a, n=n: a >> 8 * n & 255 for n in range(4)}),
    Expectation("v_pack_b32_f16", "f16 f16 -> f16x2", lambda a, b: (a, b)),
    Expectation("v_cvt_pk_bf16_f32", "f32 f32 -> bf16x2", lambda a, b: (a, b)),
    Expectation(
        SATURATE + "v_cvt_pk_bf16_f32",
        "f32 f32 -> bf16x2",
        lambda *two: [held(x, LARGEST["bf16"]) for x in two],
    ),
    *table("f32 f32 -> f16x2", {
        "v_cvt_pk_f16_f32": lambda a, b: (a, b),
        SATURATE + "v_cvt_pk_f16_f32": lambda a, b: (held(a), held(b)),
        "v_cvt_pkrtz_f16_f32": lambda a, b: (towards_zero(a), towards_zero(b)),
    }),
]  # fmt: skip

for arch, values in FP8.items():
    EXPECTATIONS += table("u32 -> f32", {
        "v_cvt_f32_fp8": lambda a, values=values: values[a & 255],
        "v_cvt_f32_fp8_sdwa {d}, {a} src0_sel:BYTE_2": lambda a, values=values: values[a >> 16 & 255],
    }, arch)  # fmt: skip
    EXPECTATIONS += table("u32 -> f32x2", {
        "v_cvt_pk_f32_fp8": lambda a, v=values: (v[a & 255], v[a >> 8 & 255]),
        "v_cvt_pk_f32_fp8_sdwa {d}, {a} src0_sel:WORD_1": lambda a, v=values: (v[a >> 16 & 255], v[a >> 24]),
    }, arch)  # fmt: skip


def scaled_widening(source: str, to: str, count: int, chosen: int, saturating: bool = False) -> Expectation:
    """A register holds several groups of `count` values, and op_sel chooses one."""
    values, width = (FP4, 4) if source == "fp4" else (FP8["gfx950"], 8)

    def expected(codes: int, scale: int):
        group = [codes >> width * (count * chosen + index) & 2**width - 1 for index in range(count)]
        results = [
            held(values[code] * scale_of(scale), LARGEST[to] if saturating else math.inf) for code in group
        ]
        return results if count == 2 else results[0]

    opcode = f"v_cvt_scalef32_{'pk_' * (count == 2)}{to}_{source}"
    code = SATURATE * saturating + opcode + " {d}, {a}, {b}" + op_sel(chosen)
    return Expectation(code, f"u32 u32 -> {to}{'x2' * (count == 2)}", expected)


EXPECTATIONS += [scaled_widening("fp8", "f32", 1, byte) for byte in range(4)]
EXPECTATIONS += [
    scaled_widening(name, to, 2, 0, saturating=True) for name in ("fp4", "fp8") for to in LARGEST
]
for to in ("f32", "f16", "bf16"):
    EXPECTATIONS += [scaled_widening("fp8", to, 2, half) for half in range(2)]
    EXPECTATIONS += [scaled_widening("fp4", to, 2, byte) for byte in range(4)]

OPCODES = {*opcodes_in(EXPECTATIONS), "v_cvt_pk_fp8_f32", "v_cvt_scalef32_pk_fp8_f32"}


@pytest.mark.parametrize("expectation", EXPECTATIONS, ids=str)
def test_instruction(expectation):
    check(expectation)


def fp8_codes(values: np.ndarray, arch: str, saturating: bool) -> np.ndarray:
    """What rounds above the largest value becomes NaN, or when saturating that value. So does infinity."""
    dtype = FP8_TYPES[arch]
    largest = torch.finfo(dtype).max
    # Halfway to the next value, OCP's 448 is the even neighbour, and FNUZ's 240 is the odd one.
    overflows = abs(values) > 464 if arch == "gfx950" else abs(values) >= 248
    nan = overflows & (not saturating)
    limited = np.where(nan, np.copysign(np.nan, values), values.clip(-largest, largest))
    return torch.from_numpy(limited).to(dtype).view(torch.uint8).numpy().astype(np.uint32)


@pytest.mark.parametrize("high", [False, True], ids=["low", "high"])
@pytest.mark.parametrize("saturating", [False, True], ids=["overflowing", "saturating"])
@pytest.mark.parametrize(
    ("arch", "scale"), [("gfx950", None), ("gfx942", None), ("gfx950", 1), ("gfx950", 2**-7), ("gfx950", -12)]
)
def test_narrowing_to_fp8_fills_the_half_that_op_sel_names(arch, scale, saturating, high):
    # Every bf16 value includes each tie between two FP8 values, and its f32 neighbours lie just off the ties.
    every_bf16 = np.arange(2**16, dtype=np.uint32).reshape(-1, 64) << 16
    first, second = np.concatenate([every_bf16, every_bf16 + 1]), np.concatenate([every_bf16 - 1, every_bf16])
    old = random_bits(0, 64)
    if scale is None:
        code, divisor = "v_cvt_pk_fp8_f32 v3, v1, v2" + " op_sel:[0,0,1]" * high, 1
    else:
        code = "v_cvt_scalef32_pk_fp8_f32 v3, v1, v2, s4" + " op_sel:[0,0,0,1]" * high
        divisor = 2.0 ** math.floor(math.log2(abs(scale)))
    registers = {"v1": first, "v2": second, "v3": old, "s4": np.float32(scale or 1).view(np.uint32)}
    result = execute(SATURATE * saturating + code, registers, arch=arch)["v3"]

    with np.errstate(invalid="ignore"):
        quotients = [bits.view(np.float32).astype(np.float64) / divisor for bits in (first, second)]
    pair = fp8_codes(quotients[0], arch, saturating) | fp8_codes(quotients[1], arch, saturating) << 8
    np.testing.assert_array_equal(result, old & 0xFFFF | pair << 16 if high else old & 0xFFFF0000 | pair)


def test_narrowing_to_bf16_rounds_ties_to_even():
    ties = np.arange(0x7F80, dtype=np.uint32).reshape(-1, 64) << 16 | 0x8000
    result = execute("v_cvt_pk_bf16_f32 v1, v1, 0", {"v1": ties})["v1"]
    expected = torch.from_numpy(ties.view(np.float32)).bfloat16().view(torch.uint16).numpy()
    np.testing.assert_array_equal(result, expected)
