"""Loads, stores and atomics, in every address space and every form of address."""

import operator
from typing import NamedTuple

import numpy as np
import pytest

from tests.emulator.formats import random_bits
from tests.emulator.harness import ALL_LANES, LANES, execute
from tests.emulator.lanewise import lane_flags

SIZE = 4096  # of the memory under test, in every space
MASK = 0xF7BD_0F0F_FFFF_5AFE
DATA = random_bits(0, 64, 4)  # v[4:7]
SLOTS = 16 * np.random.default_rng(0).permutation(64).astype(np.uint32)  # each lane's own 16 bytes

# LDS and scratch memory start as a copy of the array, and are copied back afterwards.
COPY_IN = {
    "ds": "global_load_dwordx4 v[20:23], v24, s[8:9] offset:{0}\nds_write_b128 v24, v[20:23] offset:{0}",
    "scratch": "global_load_dwordx4 v[20:23], v24, s[8:9] offset:{0}\n"
    "scratch_store_dwordx4 v24, v[20:23], off offset:{0}",
}
COPY_OUT = {
    "ds": "ds_read_b128 v[20:23], v24 offset:{0}\nglobal_store_dwordx4 v24, v[20:23], s[8:9] offset:{0}",
    "scratch": "scratch_load_dwordx4 v[20:23], v24, off offset:{0}\n"
    "global_store_dwordx4 v24, v[20:23], s[8:9] offset:{0}",
}


class Outcome(NamedTuple):
    before: np.ndarray  # the memory's bytes
    after: np.ndarray
    data: np.ndarray  # v[4:7] afterwards, as (lanes, 16) bytes


def run(code: str, space: str, offsets=SLOTS, mask: int = MASK, limit: int = SIZE) -> Outcome:
    """v1 holds `offsets`, and v[2:3] their addresses. s[8:11] describes the memory as a buffer of `limit`
    bytes, so that s[8:9] is its address. s12 is 1024."""
    before = random_bits(1, SIZE, dtype=np.uint8)
    memory = before.copy()
    address = memory.ctypes.data
    copy_in, copy_out = (
        [copies[space].format(start) for start in range(0, SIZE, 1024) if space in copies]
        for copies in (COPY_IN, COPY_OUT)
    )
    lines = [*copy_in, "s_mov_b64 exec, s[14:15]", code, "s_mov_b64 exec, -1", *copy_out]
    registers = {
        "v1": offsets, "v[2:3]": address + offsets.astype(np.uint64), "v[4:7]": DATA,
        "v24": SLOTS,  # a lane has scratch memory of its own, so it copies the slots that it may use
        "s[8:11]": [address % 2**32, address >> 32, limit, 0x27000], "s12": 1024, "s[14:15]": mask,
    }  # fmt: skip
    after = execute("\n".join(lines), registers, memory=[memory], lds_bytes=SIZE, scratch_bytes=SIZE)
    return Outcome(before, memory, after["v[4:7]"][0].view(np.uint8))


def enabled(mask: int = MASK) -> np.ndarray:
    return np.flatnonzero(lane_flags(mask))


def data_bytes() -> np.ndarray:
    return DATA.copy().view(np.uint8)


def data_registers(size: int, first: int = 4) -> str:
    return f"v{first}" if size <= 4 else f"v[{first}:{first + size // 4 - 1}]"


# A space's load and its store, and how far they reach beyond the lane's offset.
FORMS = [
    ("global", "{data}, v[2:3], off", "v[2:3], {data}, off", 0),
    ("global", "{data}, v1, s[8:9] offset:2048 sc0 sc1", "v1, {data}, s[8:9] offset:2048 nt", 2048),
    ("buffer", *["{data}, v1, s[8:11], s12 offen offset:2048"] * 2, 3072),
    ("scratch", "{data}, v1, s12 offset:1024", "v1, {data}, s12 offset:1024", 2048),
    ("ds", "{data}, v1 offset:1024", "v1, {data} offset:1024", 1024),
]
WORDS = {"dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
LDS_WORDS = {"b32": 4, "b64": 8, "b96": 12, "b128": 16}
LOAD_SIZES = {"ubyte": 1, "sbyte": 1, "ushort": 2, "sshort": 2, **WORDS}
STORE_SIZES = {"byte": 1, "byte_d16_hi": 1, "short": 2, "short_d16_hi": 2, **WORDS}
LDS_READ_SIZES = {"u8": 1, "i8": 1, "u16": 2, "i16": 2, **LDS_WORDS}
LDS_WRITE_SIZES = {"b8": 1, "b8_d16_hi": 1, "b16": 2, "b16_d16_hi": 2, **LDS_WORDS}

LOADS, STORES = [], []
for space, load, store, reach in FORMS:
    for width, size in (LDS_READ_SIZES if space == "ds" else LOAD_SIZES).items():
        opcode = f"ds_read_{width}" if space == "ds" else f"{space}_load_{width}"
        LOADS.append((f"{opcode} {load.format(data=data_registers(size))}", size, reach, width[0] in "si"))
    for width, size in (LDS_WRITE_SIZES if space == "ds" else STORE_SIZES).items():
        opcode = f"ds_write_{width}" if space == "ds" else f"{space}_store_{width}"
        STORES.append((f"{opcode} {store.format(data=data_registers(size))}", size, reach))

# With sc0, or "rtn", an atomic returns the old value. Here that goes to v5, except from a buffer.
OPERATIONS = {"add": operator.add, "and": operator.and_, "or": operator.or_, "swap": lambda _, new: new}
ATOMICS = []
for name in OPERATIONS:
    ATOMICS += [
        (f"global_atomic_{name} v[2:3], v4, off offset:8", name, None),
        (f"global_atomic_{name} v5, v1, v4, s[8:9] offset:8 sc0", name, 1),
        (f"buffer_atomic_{name} v4, v1, s[8:11], 0 offen offset:8 sc1", name, None),
        (f"buffer_atomic_{name} v4, v1, s[8:11], 0 offen offset:8 sc0", name, 0),
    ]
for name, kind in {"add": "u32", "and": "b32", "or": "b32"}.items():
    ATOMICS += [
        (f"ds_{name}_{kind} v1, v4 offset:8", name, None),
        (f"ds_{name}_rtn_{kind} v5, v1, v4 offset:8", name, 1),
    ]

# The size of each of the two values, and the unit of their offsets.
PAIRS = {"2_b32": (4, 4), "2_b64": (8, 8), "2st64_b32": (4, 256), "2st64_b64": (8, 512)}
TO_LDS = {
    "global_load_lds_dword v[2:3], off offset:16": 4,
    "global_load_lds_dwordx4 v1, s[8:9] offset:16": 16,
    "buffer_load_dword v1, s[8:11], 0 offen offset:16 lds": 4,
    "buffer_load_dwordx4 v1, s[8:11], 0 offen offset:16 lds": 16,
}
SCALAR_WORDS = {"s_load_dword": 1, **{f"s_load_dwordx{words}": words for words in (2, 4, 8, 16)}}
TRANSPOSING = {"ds_read_b64_tr_b8": np.uint8, "ds_read_b64_tr_b16": np.uint16}

OPCODES = {line.split()[0] for line in [*(row[0] for row in LOADS + STORES + ATOMICS), *TO_LDS]}
OPCODES |= {
    *SCALAR_WORDS,
    *TRANSPOSING,
    *(f"ds_{verb}{pair}" for verb in ("read", "write") for pair in PAIRS),
}


def space_of(code: str) -> str:
    return code.partition("_")[0]


@pytest.mark.parametrize("mask", [ALL_LANES, MASK], ids=["all", "some"])
@pytest.mark.parametrize(("code", "size", "reach", "is_signed"), LOADS, ids=[row[0] for row in LOADS])
def test_load(code, size, reach, is_signed, mask):
    # Lanes that share one address take a path of their own.
    for offsets in [SLOTS] if space_of(code) == "scratch" else [SLOTS, 0 * SLOTS + 48]:
        outcome, expected = run(code, space_of(code), offsets, mask), data_bytes()
        for lane in enabled(mask):
            value = outcome.before[offsets[lane] + reach :][:size]
            expected[lane, :4] = 255 * (is_signed and value[-1] >= 128)
            expected[lane, :size] = value
        np.testing.assert_array_equal(outcome.data, expected)


@pytest.mark.parametrize("mask", [ALL_LANES, MASK], ids=["all", "some"])
@pytest.mark.parametrize(("code", "size", "reach"), STORES, ids=[row[0] for row in STORES])
def test_store(code, size, reach, mask):
    outcome = run(code, space_of(code), mask=mask)
    expected = outcome.before.copy()
    for lane in enabled(mask):
        expected[SLOTS[lane] + reach :][:size] = data_bytes()[lane, 2 * ("d16_hi" in code) :][:size]
    np.testing.assert_array_equal(outcome.after, expected)


@pytest.mark.parametrize(("code", "name", "returned_in"), ATOMICS, ids=[row[0] for row in ATOMICS])
def test_atomic(code, name, returned_in):
    outcome = run(code, space_of(code))
    words, data, lanes = outcome.before.view(np.uint32).copy(), DATA.copy(), enabled()
    places = (SLOTS[lanes] + 8) // 4
    if returned_in is not None:
        data[lanes, returned_in] = words[places]
    words[places] = OPERATIONS[name](words[places], DATA[lanes, 0])
    np.testing.assert_array_equal(outcome.after.view(np.uint32), words)
    np.testing.assert_array_equal(outcome.data.view(np.uint32), data)


@pytest.mark.parametrize("code", ["global_atomic_add v[2:3], v4, off", "ds_add_u32 v1, v4"])
def test_atomics_of_all_lanes_on_one_word_take_effect(code):
    outcome = run(code, space_of(code), 0 * SLOTS)
    total = int(outcome.before.view(np.uint32)[0]) + int(DATA[enabled(), 0].sum())
    assert outcome.after.view(np.uint32)[0] == total % 2**32


def test_global_offsets_are_signed_and_vector_offsets_are_not():
    outcome = run("global_load_dword v4, v[2:3], off offset:-64", "global", SLOTS + 64, ALL_LANES)
    np.testing.assert_array_equal(
        outcome.data.view(np.uint32)[:, 0], outcome.before.view(np.uint32)[SLOTS // 4]
    )
    code = "s_sub_u32 s16, s8, 0x80000000\ns_subb_u32 s17, s9, 0\nglobal_load_dword v4, v1, s[16:17]"
    outcome = run(code, "global", SLOTS + 2**31, ALL_LANES)
    np.testing.assert_array_equal(
        outcome.data.view(np.uint32)[:, 0], outcome.before.view(np.uint32)[SLOTS // 4]
    )


def test_scratch_memory_is_private_to_a_lane():
    code = "scratch_store_dword off, v1, off offset:8\nscratch_load_dword v2, off, s4"
    after = execute(code, {"v1": LANES, "v2": 0, "s4": 8}, scratch_bytes=16)
    np.testing.assert_array_equal(after["v2"][0], LANES)


@pytest.mark.parametrize(
    ("offsets", "scalar", "immediate"),
    [
        pytest.param(SLOTS, 0, 0, id="vector"),
        pytest.param(np.where(LANES % 2, SLOTS, 2**31).astype(np.uint32), 0, 0, id="masked"),
        pytest.param(SLOTS, 0, 256, id="immediate"),
        pytest.param(SLOTS, 64, 0, id="scalar"),
        pytest.param(SLOTS - np.uint32(256), 0, 128, id="wrapping"),
    ],
)
def test_beyond_a_buffers_end_loads_give_zero_and_stores_are_dropped(offsets, scalar, immediate):
    """All three offsets count. The sum of the vector and immediate ones wraps at 32 bits."""
    operands = f"v4, v1, s[8:11], {scalar} offen offset:{immediate}"
    starts = (offsets + np.uint32(immediate)).astype(np.int64) + scalar
    inside = starts < 512
    loaded = run(f"buffer_load_dword {operands}", "buffer", offsets, ALL_LANES, limit=512)
    words = loaded.before.view(np.uint32).copy()
    np.testing.assert_array_equal(loaded.data.view(np.uint32)[:, 0], inside * words[inside * starts // 4])
    stored = run(f"buffer_store_dword {operands}", "buffer", offsets, ALL_LANES, limit=512)
    words[starts[inside] // 4] = DATA[inside, 0]
    np.testing.assert_array_equal(stored.after.view(np.uint32), words)


@pytest.mark.parametrize("pair", PAIRS)
def test_lds_pairs(pair):
    size, unit = PAIRS[pair]
    first, second = 1, 4 if unit > size else 255 - 16 * size
    offsets, modifiers = SLOTS // 4 * (size // 4), f"offset0:{first} offset1:{second}"
    read = run(f"ds_read{pair} {data_registers(2 * size)}, v1 {modifiers}", "ds", offsets)
    sources = f"{data_registers(size)}, {data_registers(size, 4 + size // 4)}"
    written = run(f"ds_write{pair} v1, {sources} {modifiers}", "ds", offsets)
    data, memory = data_bytes(), read.before.copy()
    for lane in enabled():
        for part, units in enumerate((first, second)):
            start = offsets[lane] + units * unit
            data[lane, part * size :][:size] = read.before[start:][:size]
            memory[start:][:size] = data_bytes()[lane, part * size :][:size]
    np.testing.assert_array_equal(read.data, data)
    np.testing.assert_array_equal(written.after, memory)


@pytest.mark.parametrize("opcode", TRANSPOSING)
def test_transposing_read(opcode):
    outcome = run(f"{opcode} v[4:5], v1 offset:8", "ds", mask=ALL_LANES)
    addressed = np.array([outcome.before[start + 8 :][:8] for start in SLOTS]).view(TRANSPOSING[opcode])
    # Within 16 lanes, each run of lanes that addresses 16 values supplies one value to every lane.
    per_lane = addressed.shape[1]
    lanes, items = np.indices(addressed.shape)
    suppliers = lanes // 16 * 16 + items * (16 // per_lane) + lanes % 16 // per_lane
    result = outcome.data[:, :8].copy().view(TRANSPOSING[opcode])
    np.testing.assert_array_equal(result, addressed[suppliers, lanes % per_lane])


@pytest.mark.parametrize("code", TO_LDS)
def test_load_to_lds_fills_consecutive_places_from_m0(code):
    """The immediate offset moves both ends. A lane beyond a buffer's end writes zeros."""
    size = TO_LDS[code]
    outcome = run(f"s_mov_b32 m0, 0x800\n{code}\ns_waitcnt vmcnt(0)", "ds", limit=512)
    expected = outcome.before.copy()
    for lane in enabled():
        start = SLOTS[lane] + 16
        inside = start < 512 or space_of(code) == "global"
        expected[0x800 + 16 + lane * size :][:size] = outcome.before[start:][:size] * inside
    np.testing.assert_array_equal(outcome.after, expected)


@pytest.mark.parametrize(
    ("offset", "start"), [("0x10", 20), ("-0x10", 12), ("s6 offset:0x8", 21), ("0x3", 16)]
)
@pytest.mark.parametrize("opcode", SCALAR_WORDS)
def test_scalar_load(opcode, offset, start):
    """The address's two low bits are ignored."""
    words, memory = SCALAR_WORDS[opcode], random_bits(2, 64)
    destination = "s16" if words == 1 else f"s[16:{15 + words}]"
    registers = {"s[4:5]": memory.ctypes.data + 64, "s6": 12, "s[16:32]": 7, "exec": 0}
    after = execute(f"{opcode} {destination}, s[4:5], {offset}", registers, memory=[memory])
    assert after["s[16:32]"][0].tolist() == [*memory[start : start + words], *[7] * (17 - words)]
