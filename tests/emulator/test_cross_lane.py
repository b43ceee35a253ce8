"""Instructions that move values between lanes, and DPP, which does so for another instruction's source."""

import numpy as np
import pytest

from tests.emulator.formats import random_bits
from tests.emulator.harness import ALL_LANES, LANES, execute
from tests.emulator.lanewise import lane_flags

OPCODES = {
    "v_readfirstlane_b32", "v_readlane_b32", "v_writelane_b32", "v_swap_b32", "v_permlane16_swap_b32",
    "v_permlane32_swap_b32", "ds_bpermute_b32", "ds_swizzle_b32", "v_mbcnt_lo_u32_b32", "v_mbcnt_hi_u32_b32",
}  # fmt: skip

MASKS = np.array([ALL_LANES, 0, 2**63, *random_bits(0, 5, dtype=np.uint64)], np.uint64)
ENABLED = lane_flags(MASKS)
A, B, OLD = random_bits(1, 3, 64)
REGISTERS = {"exec": MASKS, "v1": A, "v2": B, "v3": OLD}
NONE = -1


def in_groups(pattern) -> list[int]:
    """Repeats a pattern of source lanes in each group of its own length."""
    starts = range(0, 64, len(pattern))
    return [NONE if source == NONE else start + source for start in starts for source in pattern]


DPP_SOURCES = {
    "quad_perm:[2,0,3,3]": in_groups([2, 0, 3, 3]),
    **{f"row_shl:{n}": in_groups([*range(n, 16), *[NONE] * n]) for n in (1, 4, 15)},
    **{f"row_shr:{n}": in_groups([*[NONE] * n, *range(16 - n)]) for n in (1, 8, 15)},
    **{f"row_ror:{n}": in_groups([*range(16 - n, 16), *range(16 - n)]) for n in (1, 8, 13)},
    "row_mirror": in_groups(range(15, -1, -1)),
    "row_half_mirror": in_groups(range(7, -1, -1)),
    "row_newbcast:5": in_groups([5] * 16),
    "row_bcast:15": [NONE] * 16 + [15] * 16 + [31] * 16 + [47] * 16,
    "row_bcast:31": [NONE] * 32 + [31] * 32,
    "wave_shl:1": [*range(1, 64), NONE],
    "wave_shr:1": [NONE, *range(63)],
    "wave_rol:1": [*range(1, 64), 0],
    "wave_ror:1": [63, *range(63)],
}

SWIZZLE_SOURCES = {
    "offset:swizzle(QUAD_PERM,1,3,0,0)": in_groups([1, 3, 0, 0]),
    "offset:swizzle(SWAP,2)": in_groups([2, 3, 0, 1]),
    "offset:swizzle(SWAP,16)": in_groups([*range(16, 32), *range(16)]),
    "offset:swizzle(REVERSE,8)": in_groups(range(7, -1, -1)),
    "offset:swizzle(BROADCAST,4,3)": in_groups([3] * 4),
    "offset:swizzle(BROADCAST,32,7)": in_groups([7] * 32),
    'offset:swizzle(BITMASK_PERM,"10pip")': in_groups([18, 19, 16, 17, 22, 23, 20, 21] * 4),
    "": in_groups([0] * 32),  # an offset of zero clears all five bits of the lane's number
}


@pytest.mark.parametrize("bound_ctrl", [False, True])
@pytest.mark.parametrize(("rows", "banks"), [(0xF, 0xF), (0xA, 0x7)])
@pytest.mark.parametrize("control", DPP_SOURCES)
def test_dpp(control, rows, banks, bound_ctrl):
    """A lane whose source is missing or disabled is skipped, or with bound_ctrl reads zero."""
    modifiers = f"{control} row_mask:{rows:#x} bank_mask:{banks:#x}" + " bound_ctrl:1" * bound_ctrl
    result = execute(f"v_sub_u32_dpp v3, v1, v2 {modifiers}", REGISTERS)["v3"]
    sources = np.array(DPP_SOURCES[control])
    found = (sources != NONE) & ENABLED[:, sources]
    unmasked = [bool(rows >> row & banks >> bank & 1) for row in range(4) for bank in range(4)]
    written = ENABLED & np.repeat(unmasked, 4) & (found | bound_ctrl)
    np.testing.assert_array_equal(result, np.where(written, np.where(found, A[sources], 0) - B, OLD))


def test_dpp_reads_every_lane_before_it_writes_and_applies_signs():
    code = "v_add_f32_dpp v1, -v1, v1 row_ror:1 row_mask:0xf bank_mask:0xf"
    values = (LANES**2).astype(np.float32)
    result = execute(code, {"v1": values.view(np.uint32)})["v1"].view(np.float32)
    np.testing.assert_array_equal(result[0], values - values[DPP_SOURCES["row_ror:1"]])


def gathered(sources) -> np.ndarray:
    """A disabled source lane gives zero."""
    return np.where(ENABLED, np.where(ENABLED[:, sources], A[sources], 0), OLD)


@pytest.mark.parametrize("pattern", SWIZZLE_SOURCES)
def test_swizzle(pattern):
    result = execute(f"ds_swizzle_b32 v3, v1 {pattern}", REGISTERS)["v3"]
    np.testing.assert_array_equal(result, gathered(SWIZZLE_SOURCES[pattern]))


def test_backward_permute_takes_a_byte_address():
    result = execute("ds_bpermute_b32 v3, v2, v1 offset:22", REGISTERS)["v3"]
    np.testing.assert_array_equal(result, gathered((B + 22) // 4 % 64))


def test_read_first_lane_takes_lane_zero_when_none_is_enabled():
    result = execute("v_readfirstlane_b32 s4, v1", {**REGISTERS, "s4": 0})["s4"]
    np.testing.assert_array_equal(result, A[ENABLED.argmax(axis=1)])


def test_read_lane_and_write_lane_ignore_exec():
    chosen = np.array([0, 1, 31, 32, 63, 64, 65, 2**32 - 1])
    registers = {**REGISTERS, "s4": 0, "s5": chosen, "m0": chosen}
    after = execute("v_readlane_b32 s4, v1, s5\nv_writelane_b32 v3, s4, m0", registers)
    np.testing.assert_array_equal(after["s4"], A[chosen % 64])
    np.testing.assert_array_equal(after["v3"], np.where(chosen[:, None] % 64 == LANES, A, OLD))


def test_swap():
    after = execute("v_swap_b32 v1, v2", REGISTERS)
    np.testing.assert_array_equal(after["v1"], np.where(ENABLED, B, A))
    np.testing.assert_array_equal(after["v2"], np.where(ENABLED, A, B))


@pytest.mark.parametrize("row", [16, 32])
def test_permlane_swaps_the_first_operands_odd_rows_with_the_seconds_even_rows(row):
    after = execute(f"v_permlane{row}_swap_b32 v1, v2", {"v1": A, "v2": B})
    odd = LANES // row % 2 == 1
    np.testing.assert_array_equal(after["v1"][0], np.where(odd, B[LANES ^ row], A))
    np.testing.assert_array_equal(after["v2"][0], np.where(odd, B, A[LANES ^ row]))


@pytest.mark.parametrize(("half", "first_lane"), [("lo", 0), ("hi", 32)])
def test_mbcnt_counts_the_bits_of_lower_lanes(half, first_lane):
    result = execute(f"v_mbcnt_{half}_u32_b32 v3, v1, v2", REGISTERS)["v3"]
    counts = [(int(A[lane]) << first_lane & 2**lane - 1).bit_count() for lane in range(64)]
    np.testing.assert_array_equal(result, np.where(ENABLED, B + np.array(counts, np.uint32), OLD))
