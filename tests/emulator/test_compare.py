"""Vector comparisons, against the ISA guide's descriptions."""

import math
import operator

import pytest

from tests.emulator.formats import SIGNALLING
from tests.emulator.lanewise import Expectation, check, opcodes_in, table

ORDERS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}
INTEGER_TESTS = {**ORDERS, "ne": operator.ne}
FLOAT_TESTS = {**ORDERS, "lg": lambda a, b: a < b or a > b}
FLOAT_TESTS |= {f"n{name}": lambda a, b, test=test: not test(a, b) for name, test in FLOAT_TESTS.items()}
FLOAT_TESTS |= {
    "u": lambda a, b: math.isnan(a) or math.isnan(b),
    "o": lambda a, b: not math.isnan(a) and not math.isnan(b),
}


def class_bit(x: float) -> int:
    if math.isnan(x):
        return 0 if x is SIGNALLING else 1
    negative, positive = (2, 9) if math.isinf(x) else (3, 8) if abs(x) >= 2**-126 else (4, 7) if x else (5, 6)
    return negative if math.copysign(1, x) < 0 else positive


EXPECTATIONS = [Expectation("v_cmp_class_f32", "f32 u32 -> bit", lambda x, wanted: wanted >> class_bit(x))]
for name in ("u16", "i16", "u32", "i32", "u64", "i64", "f16", "f32", "f64"):
    tests = FLOAT_TESTS if name[0] == "f" else INTEGER_TESTS
    EXPECTATIONS += table(f"{name} {name} -> bit", {f"v_cmp_{key}_{name}": f for key, f in tests.items()})

OPCODES = opcodes_in(EXPECTATIONS)


@pytest.mark.parametrize("expectation", EXPECTATIONS, ids=str)
def test_instruction(expectation):
    check(expectation)
