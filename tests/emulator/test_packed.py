"""Instructions on two values at once, and those that mix f16 with f32, against the ISA guide."""

import math
import operator
from collections.abc import Callable
from functools import partial

import numpy as np
import pytest

from tests.emulator.formats import fma, held
from tests.emulator.lanewise import SATURATE, Expectation, check, opcodes_in, table


def single(x: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(x))


def packed(opcode: str, name: str, sources: int, function: Callable, **modifiers: list[int]) -> Expectation:
    """op_sel and neg_lo choose and negate the sources of the low result; op_sel_hi and neg_hi, the high."""

    def result(pairs, halves, negated):
        chosen = [pair[half] for pair, half in zip(pairs, halves, strict=False)]
        return function(*(-x if flag else x for x, flag in zip(chosen, negated, strict=False)))

    def expected(*pairs):
        low = result(pairs, modifiers.get("op_sel", [0] * 3), modifiers.get("neg_lo", [0] * 3))
        return low, result(pairs, modifiers.get("op_sel_hi", [1] * 3), modifiers.get("neg_hi", [0] * 3))

    words = [f"{key}:{str(flags).replace(' ', '')}" for key, flags in modifiers.items()]
    code = " ".join([opcode, "{d}, {a}, {b}" + ", {c}" * (sources == 3), *words])
    return Expectation(code, f"{name}x2 " * sources + f"-> {name}x2", expected)


def dot2(a, b, start: float) -> float:
    return single(single(start + single(a[0] * b[0])) + single(a[1] * b[1]))


def extreme_or_nan(choose: Callable, *values: float) -> float:
    return (
        math.nan if any(map(math.isnan, values)) else choose(values, key=lambda x: (x, math.copysign(1, x)))
    )


EXPECTATIONS = [
    packed("v_pk_add_u16", "u16", 2, operator.add),
    packed("v_pk_sub_u16", "u16", 2, operator.sub),
    packed("v_pk_sub_i16", "i16", 2, operator.sub),
    packed("v_pk_mul_lo_u16", "u16", 2, operator.mul),
    packed("v_pk_min_u16", "u16", 2, min),
    packed("v_pk_max_u16", "u16", 2, max),
    packed("v_pk_lshlrev_b16", "u16", 2, lambda n, a: a << (n & 15)),
    packed("v_pk_lshrrev_b16", "u16", 2, lambda n, a: a >> (n & 15)),
    packed("v_pk_lshrrev_b16", "u16", 2, lambda n, a: a >> (n & 15), op_sel=[1, 0], op_sel_hi=[0, 0]),
    packed("v_pk_ashrrev_i16", "i16", 2, lambda n, a: a >> (n & 15)),
    packed(SATURATE + "v_pk_add_f16", "f16", 2, lambda a, b: held(a + b)),
    packed(SATURATE + "v_pk_mul_f16", "f16", 2, lambda a, b: held(a * b)),
    packed(SATURATE + "v_pk_fma_f16", "f16", 3, lambda *three: held(fma(*three))),
    packed("v_pk_maximum3_f16", "f16", 3, partial(extreme_or_nan, max)),
    packed("v_pk_minimum3_f16", "f16", 3, partial(extreme_or_nan, min)),
    *table("u32x2 u32x2 -> u32x2", {
        "v_pk_mov_b32": lambda a, b: (a[0], b[0]),
        "v_pk_mov_b32 {d}, {a}, {b} op_sel:[0,1]": lambda a, b: (a[0], b[1]),
        "v_pk_mov_b32 {a}, {a}, {a} op_sel:[1,0]": lambda a, _: (a[1], a[0]),
    }),
    # The destination is a source too, and is read before either result is written.
    Expectation(
        "v_pk_mul_f32 {a}, {a}, {b} op_sel:[1,0] op_sel_hi:[0,1]",
        "f32x2 f32x2 -> f32x2",
        lambda a, b: (a[1] * b[0], a[0] * b[1]),
    ),
    Expectation("v_dot2_f32_f16", "f16x2 f16x2 f32 -> f32", dot2),
    Expectation("v_dot2_f32_bf16", "bf16x2 bf16x2 f32 -> f32", lambda a, b, c: dot2(a, b, -0.0) + c),
    Expectation("v_dot2c_f32_f16 {c}, {a}, {b}", "f16x2 f16x2 f32 -> f32", dot2),
    Expectation("v_dot2c_f32_bf16 {c}, {a}, {b}", "bf16x2 bf16x2 f32 -> f32", dot2),
    # op_sel_hi makes a source an f16, and op_sel then names its half.
    Expectation("v_fma_mix_f32", "f32 f32 f32 -> f32", fma),
    Expectation(
        "v_fma_mix_f32 {d}, {a}, {b}, {c} op_sel:[1,0,0] op_sel_hi:[1,1,0]",
        "f16x2 f16x2 f32 -> f32",
        lambda a, b, c: fma(a[1], b[0], c),
    ),
    Expectation(
        "v_fma_mix_f32 {d}, -{a}, |{b}|, -|{c}| op_sel:[0,0,1] op_sel_hi:[1,0,1]",
        "f16x2 f32 f16x2 -> f32",
        lambda a, b, c: fma(-a[0], abs(b), -abs(c[1])),
    ),
    *table("f32 f32 f16x2 -> f16x2", {
        "v_fma_mixlo_f16 {c}, {a}, {b}, {c} op_sel:[0,0,1] op_sel_hi:[0,0,1]":
            lambda a, b, c: (single(fma(a, b, c[1])), c[1]),
        "v_fma_mixhi_f16 {c}, {a}, {b}, {c} op_sel_hi:[0,0,1]":
            lambda a, b, c: (c[0], single(fma(a, b, c[0]))),
        SATURATE + "v_fma_mixlo_f16 {c}, {a}, {b}, 0": lambda a, b, c: (held(single(fma(a, b, 0))), c[1]),
    }),
]  # fmt: skip

for name in ("f16", "f32"):
    EXPECTATIONS += [
        packed(f"v_pk_add_{name}", name, 2, operator.add),
        packed(f"v_pk_add_{name}", name, 2, operator.add, op_sel_hi=[1, 0], neg_lo=[0, 1], neg_hi=[1, 0]),
        packed(f"v_pk_mul_{name}", name, 2, operator.mul),
        packed(f"v_pk_mul_{name}", name, 2, operator.mul, op_sel=[0, 1]),
        packed(f"v_pk_fma_{name}", name, 3, fma),
        packed(f"v_pk_fma_{name}", name, 3, fma, op_sel=[1, 0, 1], op_sel_hi=[0, 1, 0], neg_hi=[0, 0, 1]),
    ]

OPCODES = opcodes_in(EXPECTATIONS)


@pytest.mark.parametrize("expectation", EXPECTATIONS, ids=str)
def test_instruction(expectation):
    check(expectation)
