"""Vector moves, integer arithmetic and bit operations, against the ISA guide's descriptions."""

import operator

import pytest

from tests.emulator.formats import signed
from tests.emulator.lanewise import Expectation, check, one_half, opcodes_in, table


def limited(x: int, name: str) -> int:
    size = 2 ** int(name[1:])
    lowest = -size // 2 if name[0] == "i" else 0
    return min(max(x, lowest), lowest + size - 1)


def permuted(a: int, b: int, selectors: int) -> int:
    data = (a << 32 | b).to_bytes(8, "little")
    choices = [*data, *(255 * (data[index] >> 7) for index in (1, 3, 5, 7)), 0, 255]
    return int.from_bytes([choices[min(each, 13)] for each in selectors.to_bytes(4, "little")], "little")


def by_truth_table(rows: int, a: int, b: int, c: int) -> int:
    result = 0
    for row in range(8):
        if rows >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


EXPECTATIONS = [
    *table("u32 -> u32", {
        "v_mov_b32": lambda a: a,
        "v_accvgpr_write_b32 a3, {a}\nv_accvgpr_read_b32 {d}, a3": lambda a: a,
        "v_not_b32": lambda a: ~a,
        "v_bfrev_b32": lambda a: int(f"{a:032b}"[::-1], 2),
        "v_ffbh_u32": lambda a: f"{a:032b}".find("1"),
        "v_ffbh_i32": lambda a: f"{a:032b}".find("0" if a >> 31 else "1"),
        "v_ffbl_b32": lambda a: f"{a:032b}"[::-1].find("1"),
        # An accumulator is not the vector register of the same number.
        "v_accvgpr_write_b32 a0, {a}\nv_accvgpr_mov_b32 a10, a0\nv_mov_b32 v0, 0\n"
        "v_accvgpr_read_b32 {d}, a10": lambda a: a,
    }),
    *table("u64 -> u64", {"v_mov_b64": lambda a: a}),
    *table("u32 u32 -> u32", {
        "v_and_b32": operator.and_,
        "v_or_b32": operator.or_,
        "v_xor_b32": operator.xor,
        "v_xnor_b32": lambda a, b: ~(a ^ b),
        "v_bfm_b32": lambda a, b: (2 ** (a & 31) - 1) << (b & 31),
        "v_bcnt_u32_b32": lambda a, b: a.bit_count() + b,
        "v_mul_lo_u32": operator.mul,
        "v_mul_hi_u32": lambda a, b: a * b >> 32,
        "v_mul_u32_u24": lambda a, b: (a % 2**24) * (b % 2**24),
        "v_mul_hi_u32_u24": lambda a, b: (a % 2**24) * (b % 2**24) >> 32,
    }),
    *table("i32 i32 -> i32", {
        "v_mul_hi_i32": lambda a, b: a * b >> 32,
        "v_mul_i32_i24": lambda a, b: signed(a, 24) * signed(b, 24),
        "v_mul_hi_i32_i24": lambda a, b: signed(a, 24) * signed(b, 24) >> 32,
    }),
    *table("u32 u32 u32 -> u32", {
        "v_or3_b32": lambda a, b, c: a | b | c,
        "v_and_or_b32": lambda a, b, c: a & b | c,
        "v_add3_u32": lambda a, b, c: a + b + c,
        "v_xad_u32": lambda a, b, c: (a ^ b) + c,
        "v_bfi_b32": lambda a, b, c: a & b | ~a & c,
        "v_bfe_u32": lambda a, b, c: (a >> (b & 31)) % 2 ** (c & 31),
        "v_bfe_i32": lambda a, b, c: signed(signed(a, 32) >> (b & 31), c & 31) if c & 31 else 0,
        "v_alignbit_b32": lambda a, b, c: (a << 32 | b) >> (c & 31),
        "v_alignbyte_b32": lambda a, b, c: (a << 32 | b) >> 8 * (c & 3),
        "v_perm_b32": permuted,
        "v_lshl_or_b32": lambda a, b, c: a << (b & 31) | c,
        "v_lshl_add_u32": lambda a, b, c: (a << (b & 31)) + c,
        "v_add_lshl_u32": lambda a, b, c: a + b << (c & 31),
        "v_mad_u32_u24": lambda a, b, c: (a % 2**24) * (b % 2**24) + c,
        "v_mad_i32_i24": lambda a, b, c: signed(a, 24) * signed(b, 24) + c,
    }),
    *table("u32 u32 u32 -> u32", {
        f"v_bitop3_b32 {{d}}, {{a}}, {{b}}, {{c}} bitop3:{rows:#x}":
            lambda a, b, c, rows=rows: by_truth_table(rows, a, b, c)
        for rows in (0xF0, 0xCC, 0xAA, 0x96, 0x01)
    }),
    *table("u64 u32 u64 -> u64", {"v_lshl_add_u64": lambda a, b, c: (a << (b & 7)) + c}),
    *table("u32 u32 bit -> u32", {"v_cndmask_b32": lambda a, b, c: b if c else a}),
    *table("u16 u16 -> u16", {"v_mul_lo_u16": operator.mul}),
    *table("u16 u16 u16 -> u16", {"v_mad_legacy_u16": lambda a, b, c: a * b + c}),
    *one_half("v_mad_u16", "u16", 3, lambda a, b, c: a * b + c),
    *one_half("v_bitop3_b16", "u16", 3, lambda a, b, c: by_truth_table(0x6C, a, b, c), " bitop3:0x6c"),
    *one_half("v_add_i16", "i16", 2, operator.add),
    *one_half("v_sub_i16", "i16", 2, operator.sub),
    *one_half("v_add_i16", "i16", 2, lambda a, b: limited(a + b, "i16"), " clamp"),
    *one_half("v_sub_i16", "i16", 2, lambda a, b: limited(a - b, "i16"), " clamp"),
]  # fmt: skip

for width in (16, 32, 64):
    count = "u16" if width == 16 else "u32"
    EXPECTATIONS += [
        Expectation(f"v_lshlrev_b{width}", f"{count} u{width} -> u{width}", lambda n, a, w=width: a << n % w),
        Expectation(f"v_lshrrev_b{width}", f"{count} u{width} -> u{width}", lambda n, a, w=width: a >> n % w),
        Expectation(f"v_ashrrev_i{width}", f"{count} i{width} -> i{width}", lambda n, a, w=width: a >> n % w),
    ]

for name in ("u16", "i16", "u32", "i32"):
    EXPECTATIONS += table(f"{name} {name} -> {name}", {f"v_min_{name}": min, f"v_max_{name}": max})
for name in ("u32", "i32"):
    EXPECTATIONS += table(
        f"{name} {name} {name} -> {name}",
        {f"v_min3_{name}": min, f"v_max3_{name}": max, f"v_med3_{name}": lambda *three: sorted(three)[1]},
    )

SUMS = {"add": operator.add, "sub": operator.sub, "subrev": lambda a, b: b - a}
for stem, exact in SUMS.items():
    for name in ("u16", "u32") if stem == "subrev" else ("u16", "u32", "i32"):
        EXPECTATIONS += table(f"{name} {name} -> {name}", {
            f"v_{stem}_{name}": exact,
            f"v_{stem}_{name} {{d}}, {{a}}, {{b}} clamp": lambda a, b, f=exact, n=name: limited(f(a, b), n),
        })  # fmt: skip

# These have a second result, which is the bit above those of the first: a carry, a borrow or a sign.
TWO_RESULTS = {
    **{f"v_{stem}_co_u32": ("u32 u32", "u32", exact) for stem, exact in SUMS.items()},
    "v_addc_co_u32": ("u32 u32 bit", "u32", lambda a, b, carry: a + b + carry),
    "v_subb_co_u32": ("u32 u32 bit", "u32", lambda a, b, borrow: a - b - borrow),
    "v_subbrev_co_u32": ("u32 u32 bit", "u32", lambda a, b, borrow: b - a - borrow),
    "v_mad_u64_u32": ("u32 u32 u64", "u64", lambda a, b, c: a * b + c),
    "v_mad_i64_i32": ("i32 i32 i64", "i64", lambda a, b, c: a * b + c),
}
for opcode, (sources, result, exact) in TWO_RESULTS.items():
    operands = "{a}, {b}, {c}" if len(sources.split()) == 3 else "{a}, {b}"
    width = int(result[1:])
    spare = "v[2:3]" if width == 64 else "v2"
    EXPECTATIONS += [
        Expectation(f"{opcode} {{d}}, vcc, {operands}", f"{sources} -> {result}", exact),
        Expectation(
            f"{opcode} {spare}, {{d}}, {operands}",
            f"{sources} -> bit",
            lambda *values, f=exact, width=width: f(*values) >> width,
        ),
    ]

OPCODES = opcodes_in(EXPECTATIONS)


@pytest.mark.parametrize("expectation", EXPECTATIONS, ids=str)
def test_instruction(expectation):
    check(expectation)
