"""One workgroup hands a value to another. On weak memory it arrives only if the fences are right."""

import numpy as np
import pytest

from atomlike.emulator import Conditions
from tests.emulator.harness import assemble, launch

RELEASE, ACQUIRE = "buffer_wbl2 sc1\n s_waitcnt vmcnt(0)", "buffer_inv sc1"
LOAD, STORE = "global_load_dword v4, v1, s[6:7]", "global_store_dword v1, v3, s[6:7]"
SAME_XCD, OTHER_XCD = 8, 1  # the reader's number; the writer is workgroup 0

# The words at 0, 128, 256 and 384 are the value, the reader's signal, the writer's signal, and the result.
HAND_OVER = """
    s_load_dwordx2 s[6:7], s[0:1], 0
    s_mov_b64 exec, 1
    v_mov_b32 v1, 0
    v_mov_b32 v2, 1
    s_cmp_eq_u32 s2, {reader}
    s_cbranch_scc1 reader
    s_cmp_eq_u32 s2, 0
    s_cbranch_scc0 done
writer:
    global_load_dword v3, v1, s[6:7] offset:128 sc1
    v_cmp_eq_u32 vcc, 0, v3
    s_cbranch_vccnz writer
    v_mov_b32 v3, 42
    {store}
    {release}
    global_atomic_add v1, v2, s[6:7] offset:256
    s_branch done
reader:
    {load}
    global_atomic_add v1, v2, s[6:7] offset:128
poll:
    global_load_dword v3, v1, s[6:7] offset:256 sc1
    v_cmp_eq_u32 vcc, 0, v3
    s_cbranch_vccnz poll
    {acquire}
    {load}
    global_store_dword v1, v4, s[6:7] offset:384
done:
"""


def received(weak=True, reader=OTHER_XCD, **changes):
    """What the reader saw under several orders. It has read the old value, 7, before the writer starts."""
    parts = {"store": STORE, "release": RELEASE, "acquire": ACQUIRE, "load": LOAD} | changes
    kernel, seen = assemble(HAND_OVER.format(reader=reader, **parts), arguments=1), set()
    for seed in range(8):
        memory = np.zeros(128, np.uint32)
        memory[0] = 7
        launch(kernel, memory, workgroups=9, conditions=Conditions(weak_memory=weak, seed=seed))
        assert memory[0] == 42  # the end of a launch writes everything back
        seen.add(int(memory[96]))
    return seen


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"reader": SAME_XCD, "release": ""},
        {"store": STORE + " sc1", "release": ""},
        {"load": LOAD + " sc1", "acquire": ""},
        {"release": f"buffer_wbl2 sc1\n {LOAD}\n s_waitcnt vmcnt(1)"},
    ],
    ids=["both fences", "a shared L2", "a store of device scope", "a load of device scope", "a partial wait"],
)
def test_the_value_arrives(changes):
    assert received(**changes) == {42}


@pytest.mark.parametrize(
    "changes",
    [
        {"release": "s_waitcnt vmcnt(0)"},
        {"release": "buffer_wbl2 sc1"},
        {"release": "buffer_wbl2 sc1\n s_waitcnt vmcnt(1)"},
        {"release": "buffer_wbl2 sc1\n s_waitcnt lgkmcnt(0)"},
        {"release": "buffer_wbl2 sc0\n s_waitcnt vmcnt(0)"},
        {"store": f"buffer_wbl2 sc1\n {STORE}", "release": "s_waitcnt vmcnt(0)"},
        {"acquire": ""},
        {"acquire": "buffer_inv sc0"},
        {"acquire": "", "reader": SAME_XCD},
        {"load": "s_load_dword s8, s[6:7], 0\n v_mov_b32 v4, s8"},
    ],
    ids=[
        "no write-back", "no wait", "too short a wait", "a wait for another counter",
        "too narrow a write-back", "too early a write-back", "no invalidation", "too narrow an invalidation",
        "a stale L1", "the scalar cache",
    ],
)  # fmt: skip
def test_the_old_value_stays_on_weak_memory_only(changes):
    assert received(**changes) == {7}
    assert received(weak=False, **changes) == {42}


def test_xcds_that_write_different_bytes_of_a_line_lose_none():
    code = "s_load_dwordx2 s[6:7], s[0:1], 0\n v_mov_b32 v1, s2\n global_load_ubyte v2, v1, s[6:7]\n"
    code += "v_add_u32 v2, v2, v1\n global_store_byte v1, v2, s[6:7]"
    memory = np.full(200, 3, np.uint8)
    launch(assemble(code, arguments=1), memory, workgroups=200, conditions=Conditions(weak_memory=True))
    assert memory.tolist() == list(range(3, 203))


@pytest.mark.parametrize(("wait", "arrived"), [("s_waitcnt vmcnt(0)", True), ("s_waitcnt vmcnt(1)", False)])
def test_a_load_to_lds_arrives_only_when_it_is_waited_for(wait, arrived):
    code = f"""
        s_load_dwordx2 s[6:7], s[0:1], 0
        v_lshlrev_b32 v1, 2, v0
        s_mov_b32 m0, 0
        global_load_lds_dword v1, s[6:7]
        {wait}
        ds_read_b32 v2, v1
        global_store_dword v1, v2, s[6:7] offset:256
    """
    memory = np.arange(128, dtype=np.float32)
    launch(assemble(code, arguments=1, lds_bytes=256), memory)
    assert np.array_equal(memory[64:], memory[:64] if arrived else np.full(64, np.nan), equal_nan=True)
