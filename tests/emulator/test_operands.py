"""Constants, and the modifiers that any vector instruction may carry: signs, clamp and SDWA."""

import itertools
import math

import pytest

from atomlike.emulator import KernelFault
from tests.emulator.formats import fma, signed
from tests.emulator.harness import assemble, execute
from tests.emulator.lanewise import Expectation, check, table

# The first bit and the width of each SDWA selector.
FIELDS = {
    "DWORD": (0, 32),
    "WORD_0": (0, 16),
    "WORD_1": (16, 16),
    **{f"BYTE_{n}": (8 * n, 8) for n in range(4)},
}


def field(x: int, name: str) -> int:
    first, width = FIELDS[name]
    return (x >> first) % 2**width


def sdwa(dst: str = "DWORD", unused: str = "PAD", src0: str = "DWORD", src1: str = "DWORD") -> str:
    return f" dst_sel:{dst} dst_unused:UNUSED_{unused} src0_sel:{src0} src1_sel:{src1}"


def selections(name: str) -> list[Expectation]:
    first, width = FIELDS[name]

    def placed(x: int) -> int:
        return x % 2**width << first

    return table("u32 u32 u32 -> u32", {
        "v_sub_u32_sdwa {d}, {a}, {b}" + sdwa(src0=name): lambda a, b, _: field(a, name) - b,
        "v_sub_u32_sdwa {d}, {a}, sext({b})" + sdwa(src1=name):
            lambda a, b, _: a - signed(field(b, name), width),
        "v_sub_u32_sdwa {c}, {a}, {b}" + sdwa(dst=name): lambda a, b, _: placed(a - b),
        "v_sub_u32_sdwa {c}, {a}, {b}" + sdwa(dst=name, unused="PRESERVE"):
            lambda a, b, old: old & ~placed(-1) | placed(a - b),
    })  # fmt: skip


EXPECTATIONS = [
    *itertools.chain.from_iterable(map(selections, FIELDS)),
    *table("u32 u32 -> u32", {
        "s_mov_b32 s4, 0x12345678\nv_xor_b32_sdwa {d}, s4, {b}" + sdwa(src0="BYTE_2"): lambda _, b: 0x34 ^ b,
        "v_add_co_u32_sdwa {d}, vcc, {a}, {b}" + sdwa(src0="BYTE_1", src1="WORD_1"):
            lambda a, b: field(a, "BYTE_1") + (b >> 16),
        "v_lshrrev_b16_sdwa {d}, {a}, sext({b})" + sdwa(src1="BYTE_1"):
            lambda n, b: signed(b >> 8, 8) % 2**16 >> n % 16,
    }),
    Expectation(
        "v_cmp_lt_u32_sdwa {d}, {a}, {b} src0_sel:BYTE_3 src1_sel:BYTE_0",
        "u32 u32 -> bit",
        lambda a, b: a >> 24 < b & 255,
    ),
    Expectation(
        "v_cndmask_b32_sdwa {d}, {a}, {b}, {c}" + sdwa(src1="WORD_1"),
        "u32 u32 bit -> u32",
        lambda a, b, c: b >> 16 if c else a,
    ),
    Expectation(
        "v_mul_f16_sdwa {d}, -{a}, |{b}|" + sdwa(dst="WORD_1", src0="WORD_1"),
        "f16x2 f16x2 -> f16x2",
        lambda a, b: (0, -a[1] * abs(b[0])),
    ),
    *table("f32 f32 f32 -> f32", {
        "v_fma_f32 {d}, -{a}, |{b}|, -|{c}|": lambda a, b, c: fma(-a, abs(b), -abs(c)),
        "v_fma_f32 {d}, {a}, neg(2.0), -0.5": lambda a, *_: fma(a, -2, -0.5),
        # A NaN is clamped to zero.
        "v_add_f32_e64 {d}, {a}, {b} clamp":
            lambda a, b, _: 0 if math.isnan(a + b) else min(max(0, a + b), 1),
    }),
    Expectation("v_add_f64 {d}, -{a}, |{b}|", "f64 f64 -> f64", lambda a, b: abs(b) - a),
    Expectation("v_add_f16_e64 {d}, -{a}, |{b}|", "f16 f16 -> f16", lambda a, b: abs(b) - a),
    Expectation(
        "v_fma_f16 {c}, -{a}, |{b}|, 0.5 op_sel:[1,0,0,0]",
        "f16x2 f16x2 f16x2 -> f16x2",
        lambda a, b, c: (fma(-a[1], abs(b[0]), 0.5), c[1]),
    ),
    Expectation("v_cmp_lt_f32_e64 {d}, |{a}|, -{b}", "f32 f32 -> bit", lambda a, b: abs(a) < -b),
    Expectation(
        "v_cndmask_b32_e64 {d}, -{a}, |{b}|, {c}", "f32 f32 bit -> f32", lambda a, b, c: abs(b) if c else -a
    ),
]  # fmt: skip

# What each line leaves in v[2:3], which was zero, when s[4:5] holds the f32 values 1 and 3.
CONSTANTS = {
    "v_mov_b32 v2, -16": 0xFFFFFFF0,
    "v_mov_b32 v2, 0xdeadbeef": 0xDEADBEEF,
    "v_mov_b32 v2, -4.0": 0xC0800000,
    "v_mov_b32 v2, 0.15915494": 0x3E22F983,  # 1 / (2 pi)
    "v_add_f32 v2, 5, v2": 5,  # an integer constant gives its bits, not its value
    # In 16 bits, a floating-point constant is an f16 only for a floating-point instruction.
    "v_add_f16 v2, 2.0, v2": 0x4000,
    "v_add_f16 v2, 0.15915494, v2": 0x3118,
    "v_add_f16 v2, 0x4248, v2": 0x4248,
    "v_add_u16 v2, -2, v2": 0xFFFE,
    "v_add_u16 v2, 0.15915494, v2": 0xF983,
    # In 64 bits, an inline constant is extended with its sign. A literal is the low half of an integer and
    # the high half of an f64.
    "v_mov_b64 v[2:3], -2": 2**64 - 2,
    "v_mov_b64 v[2:3], 0x80000000": 0x80000000,
    "v_mov_b64 v[2:3], 1.0": 0x3FF00000_00000000,
    "v_mov_b64 v[2:3], s[4:5]": 0x40400000_3F800000,
    "s_mov_b64 vcc, 0xffffffff\nv_mov_b64 v[2:3], vcc": 0xFFFFFFFF,
    "s_mov_b64 vcc, -16\nv_mov_b64 v[2:3], vcc": 2**64 - 16,
    "v_add_f64 v[2:3], v[2:3], 0.15915494309189532": 0x3FC45F30_6DC9C882,
    "v_add_f64 v[2:3], v[2:3], 64": 64,
    "v_cvt_f32_f64 v2, 0x40240000": 0x41200000,
    # A packed instruction does not repeat a constant. op_sel_hi makes both results use its low half.
    "v_pk_add_f16 v2, v2, 1.0": 0x0000_3C00,
    "v_pk_add_f16 v2, v2, 1.0 op_sel_hi:[1,0]": 0x3C00_3C00,
    "v_pk_add_u16 v2, v2, 7": 0x0000_0007,
    "v_pk_add_u16 v2, v2, -2": 0xFFFF_FFFE,
    "v_pk_add_u16 v2, v2, 1.0": 0x3F80_0000,
    "v_pk_add_u16 v2, v2, s5 op_sel:[0,1] op_sel_hi:[1,0]": 0x0000_4040,
    "v_pk_add_f32 v[2:3], v[2:3], 1.0 op_sel_hi:[1,0] neg_hi:[0,1]": 0xBF800000_3F800000,
    "v_pk_add_f32 v[2:3], v[2:3], s[4:5] op_sel:[0,1] op_sel_hi:[1,0]": 0x3F800000_40400000,
    "v_fma_mix_f32 v2, s5, 2.0, 0": 0x40C00000,
    "v_fma_mix_f32 v2, s5, 2.0, 0 op_sel_hi:[0,1,0]": 0x40C00000,
}


@pytest.mark.parametrize("expectation", EXPECTATIONS, ids=str)
def test_modifier(expectation):
    check(expectation)


@pytest.mark.parametrize("code", CONSTANTS)
def test_constant(code):
    after = execute(code, {"v[2:3]": 0, "s[4:5]": 0x40400000_3F800000})
    assert set(after["v[2:3]"].ravel().tolist()) == {CONSTANTS[code]}


@pytest.mark.parametrize(
    "line",
    [
        "v_sin_f32 v1, v2",
        "v_add_f32_e64 v1, v2, v3 mul:2",
        "v_add_f16_e64 v1, v2, v3 clamp",
        "v_pk_add_u16 v1, v2, v3 clamp",
        "v_add_u32_sdwa v1, v2, v3" + sdwa(dst="BYTE_0", unused="SEXT"),
        "v_mov_b64_dpp v[2:3], v[4:5] row_newbcast:1",
        "v_cmp_lt_f32 vcc, v1, v2 row_shr:1",
        "v_dot2c_f32_f16 v1, 1.0, v2",
        "v_mfma_f32_16x16x4_f32 a[0:3], v1, v2, 0 blgp:1",
        "ds_swizzle_b32 v1, v2 offset:swizzle(FFT,5)",
        "buffer_load_dword v1, v2, s[4:7], 0 idxen",
        "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 2), 3",
    ],
)
def test_what_would_not_be_honoured_is_refused(line):
    with pytest.raises(KernelFault, match="emulated"):
        assemble(line)
