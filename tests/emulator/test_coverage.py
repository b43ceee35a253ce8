"""No opcode arrives without an expectation."""

from atomlike.emulator import library
from tests.emulator import (
    test_compare,
    test_control,
    test_convert,
    test_cross_lane,
    test_load_store,
    test_matrix,
    test_packed,
    test_scalar,
    test_vector_float,
    test_vector_integer,
)

MODULES = (
    test_compare, test_control, test_convert, test_cross_lane, test_load_store, test_matrix, test_packed,
    test_scalar, test_vector_float, test_vector_integer,
)  # fmt: skip


def test_every_opcode_has_an_expectation():
    assert set(library.opcodes()) == set().union(*(module.OPCODES for module in MODULES))
