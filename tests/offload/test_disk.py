"""The disk tier on real folders: its format, its limit, and what damage, a full disk and a kill leave."""

import fcntl
import os
import resource
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from atomlike.kv_transfer.offload.tiers import BlockKey, TierError, disk_folder
from atomlike.kv_transfer.offload.tiers.disk import DiskTier
from atomlike.kv_transfer.offload.tiers.header import HEADER_BYTES
from tests.offload.rig import GIB, block_files, block_of, key_of
from tests.support.processes import environment, wait_until

FILE_BYTES = HEADER_BYTES + 1000


def tier_for(folder, files=None):
    return DiskTier(str(folder), disk_folder.USAGE_BYTES + files * FILE_BYTES if files else GIB)


def put(tier, numbers, namespace=b"n", nbytes=1000):
    return tier.put([key_of(n, namespace) for n in numbers], [block_of(n, nbytes) for n in numbers])


def readable(tier, numbers=range(100), nbytes=1000):
    """The blocks that can be read, each of which must have its own bytes."""
    blocks = zip(numbers, tier.get(list(map(key_of, numbers)), nbytes), strict=True)
    found = {number: block for number, block in blocks if block is not None}
    assert all(np.array_equal(block, block_of(number, nbytes)) for number, block in found.items())
    return list(found)


def file_of(folder, number):
    [path] = folder.rglob(f"{key_of(number).block_hash.hex()}-*")
    return path


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


VERSION_1_KEY = BlockKey(b"\x11" * 32, b"\xab" * 32)
VERSION_1_PATH = f"atomlike-kv/ab/{'ab' * 32}-{'11' * 32}.kv"
VERSION_1_FILE = (
    b"atomlike-kv\0"
    + bytes.fromhex("01000000 0500000000000000 fddc625c55e85595")
    + b"\x11" * 32
    + b"\xab" * 32
) + b"hello"


def test_a_file_of_version_1_keeps_its_name_and_its_bytes(tmp_path):
    tier_for(tmp_path).put([VERSION_1_KEY], [np.frombuffer(b"hello", np.uint8)])
    assert (tmp_path / VERSION_1_PATH).read_bytes() == VERSION_1_FILE
    assert tier_for(tmp_path).get([VERSION_1_KEY], 5)[0].tobytes() == b"hello"


def test_only_the_owner_can_read_the_files(tmp_path):
    put(tier_for(tmp_path), [1])
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o600, 0o700}


DAMAGE = {
    "empty": lambda own, other: b"",
    "cut in the header": lambda own, other: own[:40],
    "cut by a byte": lambda own, other: own[:-1],
    "longer": lambda own, other: own + b"\0",
    "a flipped bit": lambda own, other: own[:500] + bytes([own[500] ^ 1]) + own[501:],
    "zeros": lambda own, other: own[:HEADER_BYTES] + bytes(1000),
    "another block's": lambda own, other: other,
    "a future version": lambda own, other: own[:12] + b"\2" + own[13:],
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_file_is_a_miss_and_can_be_written_again(name, tmp_path):
    tier = tier_for(tmp_path)
    put(tier, [1, 2, 3])
    path = file_of(tmp_path, 2)
    path.write_bytes(DAMAGE[name](path.read_bytes(), file_of(tmp_path, 3).read_bytes()))
    assert readable(tier) == [1, 3] and tier.damaged_blocks == 1 and not path.exists()
    put(tier, [2])
    assert readable(tier) == [1, 2, 3]


def test_the_order_of_eviction_survives_a_restart_and_counts_other_weights(tmp_path):
    first = tier_for(tmp_path, 9)
    put(first, [0, 1, 2])
    put(first, [10, 11, 12], b"o")
    put(first, [20, 21, 22])
    first.contains([key_of(0), key_of(1), key_of(2)])
    second = tier_for(tmp_path, 9)
    stored, evicted = put(second, [30, 31, 32, 33])
    assert all(stored) and evicted == [key_of(12, b"o"), key_of(11, b"o"), key_of(10, b"o"), key_of(22)]
    assert readable(second) == [0, 1, 2, 20, 21, 30, 31, 32, 33]
    assert second.used_bytes == size_of(tmp_path) == second.limit_bytes


def test_a_block_that_another_server_has_just_used_is_kept(tmp_path):
    put(reader := tier_for(tmp_path, 2), [1, 2])
    writer = tier_for(tmp_path, 2)
    reader.contains([key_of(2)])
    put(writer, [3])
    assert readable(reader) == [2, 3]


def test_a_lower_limit_holds_from_the_start_and_keeps_the_head_of_a_prefix(tmp_path):
    put(tier_for(tmp_path), range(10))
    tier = tier_for(tmp_path, 4)
    assert readable(tier) == [0, 1, 2, 3]
    assert put(tier, range(20, 26))[0] == [True] * 4 + [False] * 2


def test_writers_that_share_a_folder_share_its_limit(tmp_path):
    def write(writer):
        tier = tier_for(tmp_path, 30)
        for start in range(0, 60, 3):
            put(tier, range(writer * 20 + start, writer * 20 + start + 3))  # Some blocks are everyone's.

    with ThreadPoolExecutor() as threads:
        list(threads.map(write, range(3)))
    assert 27 <= len(block_files(tmp_path)) <= 30
    assert len(readable(tier_for(tmp_path))) == len(block_files(tmp_path))


def test_a_folder_too_large_to_list_still_evicts_old_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_folder, "SAMPLE_FILES", 64)
    tier = tier_for(tmp_path, 300)
    for start in range(0, 400, 20):
        put(tier, range(start, start + 20))
    assert size_of(tmp_path) == tier.limit_bytes
    assert len(readable(tier, range(200, 400))) == 200


@pytest.mark.parametrize("lost", ["the accounts", "some files", "the folder"])
def test_the_limit_holds_after_a_user_has_deleted(lost, tmp_path):
    tier = tier_for(tmp_path / "kv", 6)
    put(tier, range(6))
    if lost == "the accounts":
        (tmp_path / "kv/atomlike-kv/usage").write_bytes(b"nonsense" * 1000)
    elif lost == "some files":
        for path in block_files(tmp_path)[:3]:
            path.unlink()
    else:
        shutil.rmtree(tmp_path / "kv")
    for number in range(10, 18):
        put(tier, [number])
    assert readable(tier) == list(range(12, 18)) and size_of(tmp_path) == tier.limit_bytes


def test_no_file_of_anyone_elses_is_deleted(tmp_path):
    put(tier_for(tmp_path), [1])
    ours = file_of(tmp_path, 1)
    theirs = [tmp_path / "a.kv", tmp_path / ours.name, ours.parent / "a.tmp", ours.with_suffix(".kv.bak")]
    for path in theirs:
        path.write_bytes(bytes(5000))
        os.utime(path, (0, 0))
    put(tier_for(tmp_path, 1), [2])
    assert not ours.exists() and all(path.exists() for path in theirs)


def test_a_process_that_keeps_the_lock_stops_only_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_folder, "LOCK_S", 0)
    put(tier_for(tmp_path), [1, 3])
    file_of(tmp_path, 3).write_bytes(b"damaged")
    with (tmp_path / "atomlike-kv/usage").open() as usage:
        fcntl.flock(usage, fcntl.LOCK_EX)
        tier = tier_for(tmp_path)
        assert readable(tier) == [1]
        monkeypatch.setattr(disk_folder, "LOCK_S", 3600)  # Only the first attempt waits that long.
        with pytest.raises(TierError, match="usage locked"):
            put(tier, [2])
    put(tier, [2])
    assert readable(tier) == [1, 2]


def test_a_write_that_is_cut_short_leaves_nothing(tmp_path):
    tier, limits = tier_for(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            put(tier, [1, 2], nbytes=1 << 20)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert size_of(tmp_path) == disk_folder.USAGE_BYTES


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("a tmpfs cannot be mounted here")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_disk_that_is_smaller_than_the_limit_keeps_the_newest_blocks(small_disk):
    tier, evicted = tier_for(small_disk), []
    for number in range(40):
        stored, gone = put(tier, [number], nbytes=20_000)
        evicted += gone
        assert stored == [True]
    kept = readable(tier, range(40), 20_000)
    assert len(kept) > 8 and kept == list(range(40 - len(kept), 40))
    assert evicted == list(map(key_of, range(kept[0])))


def test_a_disk_that_others_have_filled_is_used_once_it_has_room(small_disk):
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(1 << 20))
    tier = tier_for(small_disk)
    with pytest.raises(OSError, match="No space"):
        put(tier, [1])
    (small_disk / "filler").unlink()
    put(tier, [2])
    assert readable(tier) == [2]


# It stops in the middle of its second batch, with one file whole and one half written.
STALLED_WRITER = """
import os, sys, time
import numpy as np
from atomlike.kv_transfer.offload.tiers import BlockKey
from atomlike.kv_transfer.offload.tiers.disk import DiskTier

def writev(descriptor, parts, real=os.writev, calls=[]):
    calls.append(descriptor)
    if len(calls) == 4:
        real(descriptor, [parts[0], parts[1][:500]])
        open(sys.argv[1] + "/stalled", "w").close()
        time.sleep(600)
    return real(descriptor, parts)

os.writev = writev
tier = DiskTier(sys.argv[1], 1 << 30)
keys = [BlockKey(b"n" * 32, bytes.fromhex(each)) for each in sys.argv[2:]]
blocks = [np.random.default_rng(number).integers(0, 256, 1000, np.uint8) for number in range(4)]
tier.put(keys[:2], blocks[:2])
tier.put(keys[2:], blocks[2:])
"""


def test_what_a_killed_writer_leaves_is_cleaned_up_but_a_live_writers_files_are_not(tmp_path):
    hashes = [key_of(number).block_hash.hex() for number in range(4)]
    writer = subprocess.Popen([sys.executable, "-c", STALLED_WRITER, tmp_path, *hashes], env=environment())
    try:
        wait_until((tmp_path / "stalled").exists, "the writer")
        put(tier_for(tmp_path), [9])
        assert len(list(tmp_path.rglob("*.tmp"))) == 2
    finally:
        writer.kill()
        writer.wait()
    tier = tier_for(tmp_path)
    assert readable(tier) == [0, 1, 9] and tier.damaged_blocks == 0
    assert tier.used_bytes == size_of(tmp_path) and not list(tmp_path.rglob("*.tmp"))
