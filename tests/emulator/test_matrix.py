"""Matrix instructions, in the register layouts that AMD's matrix instruction calculator gives."""

import numpy as np
import pytest

from tests.emulator.formats import FORMATS
from tests.emulator.harness import execute

SHAPES = {
    f"v_mfma_f32_{size}x{size}x{depth}_{name}": (name, size, depth)
    for name, shapes in {
        "f32": [(16, 4), (32, 2)],
        "f16": [(16, 16), (16, 32), (32, 8), (32, 16)],
        "bf16": [(16, 16), (16, 32), (32, 8), (32, 16)],
    }.items()
    for size, depth in shapes
}
OPCODES = set(SHAPES)


def input_registers(matrix: np.ndarray, name: str) -> np.ndarray:
    """For A, or the transpose of B: (size, depth) becomes (lanes, registers)."""
    size, depth = matrix.shape
    per_lane = size * depth // 64
    items = np.zeros((64, per_lane), np.uint32 if name == "f32" else np.uint16)
    rows, ks = np.indices(matrix.shape)
    items[rows + size * (ks // per_lane), ks % per_lane] = FORMATS[name].encode(matrix)
    return items.view(np.uint32)


def output_registers(matrix: np.ndarray) -> np.ndarray:
    """For C or D: (size, size) becomes (lanes, registers)."""
    size = len(matrix)
    groups = 64 // size
    items = np.zeros((64, size // groups), np.float32)
    rows, columns = np.indices(matrix.shape)
    items[columns + size * (rows // 4 % groups), rows // (4 * groups) * 4 + rows % 4] = matrix
    return items.view(np.uint32)


def place(file: str, first: int, words: np.ndarray) -> tuple[str, np.ndarray]:
    """A range of registers, and `words` as `execute` takes them for it."""
    count = words.shape[1]
    if count == 1:
        return f"{file}{first}", words[:, 0]
    return f"{file}[{first}:{first + count - 1}]", words.view(np.uint64)[:, 0] if count == 2 else words


@pytest.mark.parametrize("addend", ["in place", "elsewhere", "constant"])
@pytest.mark.parametrize("opcode", SHAPES)
def test_product(opcode, addend):
    # With small integers every order of summation gives the same result.
    name, size, depth = SHAPES[opcode]
    random = np.random.default_rng(0)
    a, b, c = (random.integers(-99, 100, shape) for shape in [(size, depth), (depth, size), (size, size)])
    operands = [
        place("v", 16, output_registers(c if addend == "in place" else 0 * c)),
        place("v", 4, input_registers(a, name)),
        place("a", 4, input_registers(b.T, name)),
        place("v", 32, output_registers(c)),
    ]
    d, first, second, other = (register for register, _ in operands)
    third = {"in place": d, "elsewhere": other, "constant": "2.0"}[addend]
    result = execute(f"{opcode} {d}, {first}, {second}, {third}", dict(operands))[d]
    np.testing.assert_array_equal(result[0], output_registers(a @ b + (2 if addend == "constant" else c)))
