"""Vector floating-point arithmetic and division, against the ISA guide and IEEE 754."""

import math
import operator

import numpy as np
import pytest

from tests.emulator.formats import FORMATS, SIGNALLING, fma, held, random_bits, samples
from tests.emulator.harness import execute
from tests.emulator.lanewise import SATURATE, check, one_half, opcodes_in, table


def extreme(choose, a: float, b: float) -> float:
    """A signalling NaN gives a quiet one, a quiet one gives way to the other value, and -0 is below +0."""
    if a is SIGNALLING or b is SIGNALLING:
        return math.nan
    numbers = [x for x in (a, b) if not math.isnan(x)]
    return choose(numbers, key=lambda x: (x, math.copysign(1, x)), default=math.nan)


def extreme3(choose, a: float, b: float, c: float) -> float:
    return extreme(choose, extreme(choose, a, b), c)


def any_nan(*values: float) -> bool:
    return any(map(math.isnan, values))


def median(a: float, b: float, c: float) -> float:
    if any_nan(a, b, c):
        return extreme3(min, a, b, c)
    others = [a, b, c]
    others.remove(max(others))
    return extreme(max, *others)


EXPECTATIONS = [
    *table("f32 -> f32", {
        "v_rndne_f32": np.rint,
        "v_floor_f32": np.floor,
        "v_ceil_f32": np.ceil,
        "v_trunc_f32": np.trunc,
        "v_fract_f32": lambda a: min(a % 1, 1 - 2**-24) if math.isfinite(a) else math.nan,
        "v_frexp_mant_f32": lambda a: math.frexp(a)[0],
    }),
    *table("f32 -> i32", {"v_frexp_exp_i32_f32": lambda a: math.frexp(a)[1]}),
    *table("f32 f32 -> f32", {
        "v_add_f32": operator.add,
        "v_sub_f32": operator.sub,
        "v_subrev_f32": lambda a, b: b - a,
        "v_mul_f32": operator.mul,
        "v_min_f32": lambda a, b: extreme(min, a, b),
        "v_max_f32": lambda a, b: extreme(max, a, b),
        "v_fmaak_f32 {d}, {a}, {b}, 0x40400000": lambda a, b: fma(a, b, 3),
        "v_fmamk_f32 {d}, {a}, 0x40400000, {b}": lambda a, b: fma(a, 3, b),
    }),
    *table("f32 i32 -> f32", {"v_ldexp_f32": lambda a, n: math.ldexp(a, min(max(n, -500), 500))}),
    *table("f32 f32 f32 -> f32", {
        "v_fma_f32": fma,
        "v_fmac_f32 {c}, {a}, {b}": fma,
        "v_min3_f32": lambda *three: extreme3(min, *three),
        "v_max3_f32": lambda *three: extreme3(max, *three),
        "v_med3_f32": median,
        "v_minimum3_f32": lambda *three: math.nan if any_nan(*three) else extreme3(min, *three),
        "v_maximum3_f32": lambda *three: math.nan if any_nan(*three) else extreme3(max, *three),
    }),
    *table("f64 f64 -> f64", {"v_add_f64": operator.add, "v_mul_f64": operator.mul}),
    *table("f64 f64 f64 -> f64", {"v_fma_f64": lambda a, b, c: fma(a, b, c, final=True)}),
    *table("f16 f16 -> f16", {
        "v_add_f16": operator.add,
        "v_sub_f16": operator.sub,
        "v_mul_f16": operator.mul,
        "v_min_f16": lambda a, b: extreme(min, a, b),
        "v_max_f16": lambda a, b: extreme(max, a, b),
        SATURATE + "v_add_f16": lambda a, b: held(a + b),
        SATURATE + "v_sub_f16": lambda a, b: held(a - b),
        SATURATE + "v_mul_f16": lambda a, b: held(a * b),
    }),
    *one_half("v_fma_f16", "f16", 3, fma),
    *one_half(SATURATE + "v_fma_f16", "f16", 3, lambda *three: held(fma(*three)))[:1],
]  # fmt: skip

TRANSCENDENTAL = {
    "v_rcp_f32": np.reciprocal,
    "v_rcp_iflag_f32": np.reciprocal,
    "v_sqrt_f32": np.sqrt,
    "v_rsq_f32": lambda a: 1 / np.sqrt(a),
    "v_exp_f32": np.exp2,
    "v_log_f32": np.log2,
}

# How LLVM computes v1 / v2.
DIVISION = """
v_div_scale_f32 v4, s[4:5], v2, v2, v1
v_rcp_f32 v5, v4
v_div_scale_f32 v6, vcc, v1, v2, v1
v_fma_f32 v7, -v4, v5, 1.0
v_fmac_f32 v5, v7, v5
v_mul_f32 v7, v6, v5
v_fma_f32 v8, -v4, v7, v6
v_fmac_f32 v7, v8, v5
v_fma_f32 v4, -v4, v7, v6
v_div_fmas_f32 v4, v4, v5, v7
v_div_fixup_f32 v3, v4, v2, v1
"""

OPCODES = {*opcodes_in(EXPECTATIONS), *TRANSCENDENTAL, "v_div_scale_f32", "v_div_fmas_f32", "v_div_fixup_f32"}


def canonical(values: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), np.float32("nan"), values).view(np.int32)


@pytest.mark.parametrize("expectation", EXPECTATIONS, ids=str)
def test_instruction(expectation):
    check(expectation)


@pytest.mark.parametrize("opcode", TRANSCENDENTAL)
def test_transcendental_is_within_one_last_place_and_has_no_subnormals(opcode):
    def flushed(x):
        return np.where(abs(x) < 2.0**-126, np.copysign(0, x), x)

    [bits] = samples([FORMATS["f32"]])
    bits = np.concatenate([bits, FORMATS["f32"].encode(np.linspace(-150, 130, 128))]).astype(np.uint32)
    result = execute(f"{opcode} v1, v1", {"v1": bits.reshape(-1, 64)})["v1"].ravel().view(np.float32)
    with np.errstate(all="ignore"):
        exact = TRANSCENDENTAL[opcode](flushed(bits.view(np.float32).astype(np.float64)))
        expected = flushed(exact.astype(np.float32)).astype(np.float32)
    allowed = np.isfinite(expected) & (expected != 0)
    assert (abs(canonical(result).astype(np.int64) - canonical(expected)) <= allowed).all()


def test_division_sequence_gives_the_ieee_quotient():
    """Over edge values, every pair of exponents, and quotients that lie halfway between two subnormals."""
    edges = np.array(samples([FORMATS["f32"]] * 2), np.uint32)
    exponents = np.tile(np.indices((256, 256), np.uint32).reshape(2, -1), 8)
    spread = exponents << 23 | random_bits(0, *exponents.shape) & 0x807FFFFF
    # A power of two, divided by the number just below another, gives a quotient that is very near a tie.
    near_ties = exponents[:, : 256 * 256] << 23 | np.array([[0], [0x7FFFFF]], np.uint32)
    divisors = np.arange(1, 4097, dtype=np.float32)
    ties = np.array([np.ldexp(divisors * (2 * divisors[::-1] + 1), -140), 1024 * divisors]).view(np.uint32)
    numerators, denominators = np.concatenate([edges, spread, near_ties, ties], axis=1).reshape(2, -1, 64)

    result = execute(DIVISION, {"v1": numerators, "v2": denominators, "v3": 0})["v3"].view(np.float32)
    with np.errstate(all="ignore"):
        expected = numerators.view(np.float32) / denominators.view(np.float32)
    np.testing.assert_array_equal(canonical(result), canonical(expected))


def test_half_precision_multiply_add_rounds_once():
    # 683 * 3 = 2049 lies halfway between two f16 values, and an f32 sum would lose the small addend.
    a, b, c, expected = FORMATS["f16"].encode([683, 3, 2**-24, 2050])
    after = execute("v_fma_f16 v3, v1, v2, v3", {"v1": a, "v2": b, "v3": c})
    assert (after["v3"] == expected).all()
