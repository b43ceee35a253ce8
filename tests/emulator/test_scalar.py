"""Scalar arithmetic and comparisons, against the ISA guide's descriptions. SCC is checked throughout."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

from tests.emulator.formats import FORMATS, samples, signed
from tests.emulator.harness import execute


class Expectation(NamedTuple):
    """`code` and `signature` are written as in lanewise.py. A "bit" source is SCC."""

    code: str
    signature: str
    function: Callable
    # SCC afterwards: "kept", "nonzero", "overflow" where the exact result does not fit, or a function.
    scc: str | Callable


def table(signature: str, scc: str | Callable, functions: dict[str, Callable]) -> list[Expectation]:
    return [Expectation(code, signature, function, scc) for code, function in functions.items()]


BITWISE = {
    "and": operator.and_, "or": operator.or_, "xor": operator.xor,
    "andn2": lambda a, b: a & ~b, "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b), "nor": lambda a, b: ~(a | b), "xnor": lambda a, b: ~(a ^ b),
}  # fmt: skip
ORDERS = {"lg": operator.ne, **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}}
CONSTANTS = (0x20, 0x8000, 0xFFFF)  # for the instructions that hold 16 bits of one


def of_width(width: int) -> list[Expectation]:
    u, i, b = f"u{width}", f"i{width}", f"b{width}"

    def digits(a: int) -> str:
        return f"{a:0{width}b}"

    def field(a: int, place: int) -> int:
        length, shifted = place >> 16 & 127, a >> place % width
        return 0 if length == 0 else shifted % 2**length

    def signed_field(a: int, place: int) -> int:
        return signed(field(a, place), place >> 16 & 127) if field(a, place) else 0

    return [
        *table(f"{u} -> {u}", "kept", {
            f"s_mov_{b}": lambda a: a,
            f"s_brev_{b}": lambda a: int(digits(a)[::-1], 2),
        }),
        *table(f"{u} -> i32", "kept", {
            f"s_ff1_i32_{b}": lambda a: digits(a)[::-1].find("1"),
            f"s_flbit_i32_{b}": lambda a: digits(a).find("1"),
        }),
        *table(f"{u} u32 -> {u}", "kept", {
            f"s_bitset0_{b} {{a}}, {{b}}": lambda a, n: a & ~(1 << n % width),
            f"s_bitset1_{b} {{a}}, {{b}}": lambda a, n: a | 1 << n % width,
        }),
        Expectation(f"s_bfm_{b}", f"u32 u32 -> {u}", lambda a, n: 2 ** (a % width) - 1 << n % width, "kept"),
        Expectation(f"s_cselect_{b}", f"{u} {u} bit -> {u}", lambda x, y, scc: x if scc else y, "kept"),
        Expectation(f"s_not_{b}", f"{u} -> {u}", operator.invert, "nonzero"),
        Expectation(f"s_bcnt1_i32_{b}", f"{u} -> i32", int.bit_count, "nonzero"),
        *table(f"{u} {u} -> {u}", "nonzero", {f"s_{name}_{b}": f for name, f in BITWISE.items()}),
        *table(f"{u} u32 -> {u}", "nonzero", {
            f"s_lshl_{b}": lambda a, n: a << n % width,
            f"s_lshr_{b}": lambda a, n: a >> n % width,
            f"s_bfe_{u}": field,
        }),
        *table(f"{i} u32 -> {i}", "nonzero", {
            f"s_ashr_{i}": lambda a, n: a >> n % width,
            f"s_bfe_{i}": signed_field,
        }),
        comparison(f"s_bitcmp0_{b} {{a}}, {{b}}", f"{u} u32", lambda a, n: not a >> n % width & 1),
        comparison(f"s_bitcmp1_{b} {{a}}, {{b}}", f"{u} u32", lambda a, n: a >> n % width & 1),
    ]  # fmt: skip


def comparison(code: str, sources: str, test: Callable) -> Expectation:
    """It sets SCC, and leaves its first operand as it was."""
    return Expectation(code, f"{sources} -> {sources.split()[0]}", lambda a, *_: a, test)


EXPECTATIONS = [
    *of_width(32),
    *of_width(64),
    *table("u32 u32 -> u32", "overflow", {
        "s_add_u32": operator.add,
        "s_sub_u32": operator.sub,
        **{f"s_lshl{n}_add_u32": lambda a, b, n=n: (a << n) + b for n in (1, 2, 3, 4)},
    }),
    *table("u32 u32 bit -> u32", "overflow", {
        "s_addc_u32": lambda a, b, carry: a + b + carry,
        "s_subb_u32": lambda a, b, borrow: a - b - borrow,
    }),
    *table("i32 i32 -> i32", "overflow", {"s_add_i32": operator.add, "s_sub_i32": operator.sub}),
    *table("i32 i32 -> i32", "kept", {"s_mul_i32": operator.mul, "s_mul_hi_i32": lambda a, b: a * b >> 32}),
    Expectation("s_mul_hi_u32", "u32 u32 -> u32", lambda a, b: a * b >> 32, "kept"),
    *table("u16x2 u16x2 -> u16x2", "kept", {
        "s_pack_ll_b32_b16": lambda a, b: (a[0], b[0]),
        "s_pack_lh_b32_b16": lambda a, b: (a[0], b[1]),
        "s_pack_hh_b32_b16": lambda a, b: (a[1], b[1]),
    }),
    *table("u32 -> i32", "kept", {f"s_sext_i32_i{n}": lambda a, n=n: signed(a, n) for n in (8, 16)}),
    Expectation("s_abs_i32", "i32 -> i32", abs, "nonzero"),
    *(comparison(f"s_cmp_{key}_u64 {{a}}, {{b}}", "u64 u64", ORDERS[key]) for key in ("eq", "lg")),
]  # fmt: skip

for name in ("u32", "i32"):
    EXPECTATIONS += [
        Expectation(f"s_min_{name}", f"{name} {name} -> {name}", min, operator.lt),
        Expectation(f"s_max_{name}", f"{name} {name} -> {name}", max, operator.ge),
    ]
    for key, order in ORDERS.items():
        EXPECTATIONS.append(comparison(f"s_cmp_{key}_{name} {{a}}, {{b}}", f"{name} {name}", order))
        for bits in CONSTANTS:
            k = signed(bits, 16) if name == "i32" else bits
            code = f"s_cmpk_{key}_{name} {{a}}, {bits:#x}"
            EXPECTATIONS.append(comparison(code, name, lambda a, order=order, k=k: order(a, k)))

for bits in CONSTANTS:
    k = signed(bits, 16)
    EXPECTATIONS += [
        Expectation(f"s_movk_i32 {{a}}, {bits:#x}", "i32 -> i32", lambda _, k=k: k, "kept"),
        Expectation(f"s_addk_i32 {{a}}, {bits:#x}", "i32 -> i32", lambda a, k=k: a + k, "overflow"),
        Expectation(f"s_mulk_i32 {{a}}, {bits:#x}", "i32 -> i32", lambda a, k=k: a * k, "kept"),
    ]

OPCODES = {each.code.split()[0] for each in EXPECTATIONS} | {f"s_{name}_saveexec_b64" for name in BITWISE}


def register(format_name: str, first: int) -> str:
    return f"s[{first}:{first + 1}]" if FORMATS[format_name].width == 64 else f"s{first}"


@pytest.mark.parametrize(
    ("code", "signature", "function", "scc"), EXPECTATIONS, ids=[e.code for e in EXPECTATIONS]
)
def test_instruction(code, signature, function, scc):
    *sources, _, result = signature.split()
    columns = samples([FORMATS[name] for name in sources])
    values = [FORMATS[name].decode(bits) for name, bits in zip(sources, columns, strict=True)]
    # The scalar unit ignores EXEC.
    before = {"scc": np.arange(len(columns[0])) % 2, "exec": 0, register(result, 16): 12345}
    names = {"d": register(result, 16)}
    for position, (name, bits) in enumerate(zip(sources, columns, strict=True)):
        if name == "bit":
            before["scc"] = bits
        else:
            names["ab"[position]] = register(name, 10 + 2 * position)
            before[names["ab"[position]]] = bits
    destination = names["a" if "{" in code else "d"]
    after = execute(code.format(**names) if "{" in code else f"{code} {', '.join(names.values())}", before)

    exact = list(map(function, *values))
    expected = FORMATS[result].encode(exact)
    np.testing.assert_array_equal(after[destination], expected)
    if callable(scc):
        flags = list(map(scc, *values))
    else:
        overflows = list(map(operator.ne, exact, FORMATS[result].decode(expected)))
        flags = {"kept": before["scc"], "nonzero": expected != 0, "overflow": overflows}[scc]
    np.testing.assert_array_equal(after["scc"], flags)


@pytest.mark.parametrize("name", BITWISE)
def test_saveexec_returns_the_old_mask_and_applies_the_operation(name):
    operand, old = samples([FORMATS["u64"]] * 2)
    after = execute(f"s_{name}_saveexec_b64 s[4:5], s[4:5]", {"s[4:5]": operand, "exec": old, "scc": 0})
    expected = BITWISE[name](operand, old)
    np.testing.assert_array_equal(after["s[4:5]"], old)
    np.testing.assert_array_equal(after["exec"], expected)
    np.testing.assert_array_equal(after["scc"], expected != 0)
